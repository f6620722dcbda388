// SPDX-License-Identifier: GPL-2.0 OR MIT

//! An echo server and its client over rdma_cm, driven by events alone.
//!
//! The CM connects with three messages: REQ, REP and RTU. The client may send data right after the
//! RTU, which is a datagram and can be lost or overtaken. `server.rs` shows how to cope.

mod client;
mod device;
mod server;

use anyhow::{Context as _, Result};
use clap::{value_parser, Parser};
use std::net::ToSocketAddrs;

/// Echoes messages over rdma_cm. The client checks every byte, and both ends print each CM event.
#[derive(Parser)]
#[command(name = "cm_echo", args_override_self = true)]
struct Args {
    /// Be the server
    #[arg(short, long)]
    listen: bool,
    /// The rdma_cm port
    #[arg(short, long, default_value_t = 7471, value_parser = value_parser!(u16).range(1..))]
    port: u16,
    /// The size of a message in bytes; a server rejects larger ones
    #[arg(short, long, default_value_t = 4096, value_parser = value_parser!(u32).range(1..))]
    size: u32,
    /// Messages to send, or connection requests to answer before exiting
    #[arg(short = 'n', long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    count: u32,
    /// Hold back the RTU until the first echo, as if it had been lost
    #[arg(long)]
    late_ready: bool,
    /// The server's name or address on an RDMA interface, such as node0-ib
    address: String,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (host, size, count) = (args.address, args.size, args.count);
    let address = (host.as_str(), args.port).to_socket_addrs().ok();
    let address = address.and_then(|mut found| found.next());
    let address = address.with_context(|| format!("cannot find the address of {host:?}"))?;
    if args.listen {
        server::serve(address, size, count).with_context(|| format!("serving at {address}"))
    } else {
        client::run(address, size, count, args.late_ready)
            .with_context(|| format!("talking to {address}"))
    }
}

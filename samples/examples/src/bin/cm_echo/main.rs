// SPDX-License-Identifier: GPL-2.0 OR MIT

//! An echo server and its client over rdma_cm, driven by events alone.
//!
//! A connection is made by three messages: request, reply and ready. The client may send data
//! right after the third, which is a datagram and can be lost or overtaken. `server.rs` shows how
//! to cope with that.

mod client;
mod device;
mod server;

use anyhow::{Context as _, Result};
use lexopt::prelude::*;
use std::net::ToSocketAddrs;
use std::num::{NonZeroU16, NonZeroU32};
use std::process;

const USAGE: &str = "\
Usage: cm_echo --listen [OPTIONS] ADDRESS
       cm_echo [OPTIONS] ADDRESS

The server echoes messages, and the client checks every byte. Both print each step.
ADDRESS is the server's name or address on an RDMA interface, such as node0-ib.

  -l, --listen      be the server
  -p, --port N      rdma_cm's port (default: 7471)
  -s, --size BYTES  the size of a message; a server rejects larger ones (default: 4096)
  -n, --count N     messages to send, or requests to answer before exiting (default: 1)
      --late-ready  hold back the ready message until the first echo, as if it had been lost";

fn main() -> Result<()> {
    let (mut listen, mut late_ready, mut host) = (false, false, None);
    let (mut port, mut size, mut count) = (7471, 4096, 1);
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Short('l') | Long("listen") => listen = true,
            Short('p') | Long("port") => port = parser.value()?.parse::<NonZeroU16>()?.get(),
            Short('s') | Long("size") => size = parser.value()?.parse::<NonZeroU32>()?.get(),
            Short('n') | Long("count") => count = parser.value()?.parse::<NonZeroU32>()?.get(),
            Long("late-ready") => late_ready = true,
            Short('h') | Long("help") => {
                println!("{USAGE}");
                process::exit(0);
            }
            Value(name) if host.is_none() => host = Some(name.string()?),
            _ => return Err(argument.unexpected().into()),
        }
    }
    let host = host.context("ADDRESS is missing; see --help")?;
    let address = (host.as_str(), port).to_socket_addrs().ok();
    let address = address.and_then(|mut found| found.next());
    let address = address.with_context(|| format!("cannot find the address of {host:?}"))?;
    if listen {
        server::serve(address, size, count).with_context(|| format!("serving at {address}"))
    } else {
        client::run(address, size, count, late_ready)
            .with_context(|| format!("talking to {address}"))
    }
}

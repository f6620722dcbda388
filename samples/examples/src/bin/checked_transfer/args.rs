// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The command line.

use clap::{value_parser, Parser, ValueEnum};

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Transport {
    Rc,
    Xrc,
}

/// Exchanges data with a peer by send, write, write with immediate and read, and checks every byte.
/// Give both ends the same options.
#[derive(Parser)]
#[command(name = "checked_transfer", args_override_self = true)]
pub struct Args {
    /// The RDMA device [default: the first]
    #[arg(short, long)]
    pub device: Option<String>,
    /// The QP type
    #[arg(short, long, default_value = "rc", ignore_case = true)]
    pub transport: Transport,
    /// Message sizes in bytes, separated by commas
    #[arg(
        short,
        long,
        default_value = "2,4096,4097,1048576",
        value_delimiter = ','
    )]
    #[arg(value_parser = value_parser!(u32).range(1..=1 << 31))]
    pub sizes: Vec<u32>,
    /// Transfers of each kind and size
    #[arg(short = 'n', long, default_value_t = 4, value_parser = value_parser!(u32).range(1..))]
    pub iterations: u32,
    /// The TCP port on which the ends exchange their addresses
    #[arg(short, long, default_value_t = 18515, value_parser = value_parser!(u16).range(1..))]
    pub port: u16,
    /// The server to connect to; without it, this end is the server
    pub server: Option<String>,
}

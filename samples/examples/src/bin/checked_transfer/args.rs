// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The command line.

use anyhow::{bail, Context as _, Result};
use lexopt::prelude::*;
use std::process;

const USAGE: &str = "\
Usage: checked_transfer [OPTIONS] [SERVER]

Exchanges data with a peer by send, write, write with immediate and read, and checks every byte.
Without SERVER this end is the server. Give both ends the same options.

  -d, --device NAME       the RDMA device (default: the first)
  -t, --transport rc|xrc  (default: rc)
  -s, --sizes N,N,...     message sizes in bytes (default: 2,4096,4097,1048576)
  -n, --iterations N      transfers of each kind and size (default: 4)
  -p, --port TCP          the port on which the ends meet (default: 18515)";

#[derive(Clone, Copy, Debug)]
pub enum Transport {
    Rc,
    Xrc,
}

pub struct Args {
    pub device: Option<String>,
    pub transport: Transport,
    pub sizes: Vec<u32>,
    pub iterations: u32,
    pub port: u16,
    pub server: Option<String>,
}

fn number(option: &str, text: &str, most: u32) -> Result<u32> {
    let number = text
        .trim()
        .parse()
        .ok()
        .filter(|number| (1..=most).contains(number));
    number.with_context(|| format!("{option} takes numbers from 1 to {most}, not {text:?}"))
}

impl Args {
    pub fn parse() -> Result<Self> {
        let mut args = Self {
            device: None,
            transport: Transport::Rc,
            sizes: vec![2, 4096, 4097, 1 << 20],
            iterations: 4,
            port: 18515,
            server: None,
        };
        let mut parser = lexopt::Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Short('d') | Long("device") => args.device = Some(parser.value()?.string()?),
                Short('t') | Long("transport") => {
                    args.transport = match parser.value()?.string()?.to_lowercase().as_str() {
                        "rc" => Transport::Rc,
                        "xrc" => Transport::Xrc,
                        other => bail!("--transport takes rc or xrc, not {other:?}"),
                    }
                }
                Short('s') | Long("sizes") => {
                    let list = parser.value()?.string()?;
                    let sizes = list.split(',').map(|size| number("--sizes", size, 1 << 31));
                    args.sizes = sizes.collect::<Result<_>>()?;
                }
                Short('n') | Long("iterations") => {
                    args.iterations = number("--iterations", &parser.value()?.string()?, u32::MAX)?
                }
                Short('p') | Long("port") => {
                    args.port = number("--port", &parser.value()?.string()?, 65535)? as u16
                }
                Short('h') | Long("help") => {
                    println!("{USAGE}");
                    process::exit(0);
                }
                Value(server) if args.server.is_none() => args.server = Some(server.string()?),
                _ => return Err(argument.unexpected().into()),
            }
        }
        Ok(args)
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The `ferro-emulator` command.

use anyhow::{bail, ensure, Context, Result};
use ferro_emulator::{
    fabric::{Fabric, MAX_NODES},
    server,
};
use lexopt::prelude::*;
use std::{os::unix::net::UnixListener, path::PathBuf, process::ExitCode};

const USAGE: &str = "\
Usage: ferro-emulator --sm static|none [--ports 1|2] SOCKET...

Serves one InfiniBand adapter on each SOCKET to QEMU's vfio-user-pci device, all on one switch.
Prints \"ready\" once every socket listens.

  --sm static   no subnet manager: ports start active, and the Nth socket's port 1 has LID N
  --sm none     ports start cold, and wait for a subnet manager in a guest
  --ports 1|2   ports of each adapter (1)";

struct Options {
    static_lids: bool,
    ports: u8,
    sockets: Vec<PathBuf>,
}

/// `None` if only help was asked for.
fn parse_arguments() -> Result<Option<Options>> {
    let (mut manager, mut ports, mut sockets) = (None, 1, Vec::new());
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("sm") => manager = Some(parser.value()?),
            Long("ports") => match parser.value()? {
                value if value == "1" => ports = 1,
                value if value == "2" => ports = 2,
                value => bail!("--ports is 1 or 2, not {value:?}"),
            },
            Short('h') | Long("help") => return Ok(None),
            Value(socket) => sockets.push(socket.into()),
            _ => return Err(argument.unexpected().into()),
        }
    }
    let manager = manager.context("--sm static or --sm none is required; see --help")?;
    ensure!(
        manager == "static" || manager == "none",
        "--sm must be static or none, not {manager:?}"
    );
    ensure!(
        (1..=MAX_NODES).contains(&sockets.len()),
        "give 1 to {MAX_NODES} sockets, not {}",
        sockets.len()
    );
    Ok(Some(Options {
        static_lids: manager == "static",
        ports,
        sockets,
    }))
}

/// Listens on every path, or leaves none of them behind.
fn listen(paths: &[PathBuf]) -> Result<Vec<UnixListener>> {
    let mut listeners = Vec::new();
    for path in paths {
        match UnixListener::bind(path) {
            Ok(listener) => listeners.push(listener),
            Err(error) => {
                for made in &paths[..listeners.len()] {
                    _ = std::fs::remove_file(made);
                }
                bail!("cannot listen on {path:?}: {error}");
            }
        }
    }
    Ok(listeners)
}

fn run() -> Result<()> {
    let Some(Options {
        static_lids,
        ports,
        sockets,
    }) = parse_arguments()?
    else {
        println!("{USAGE}");
        return Ok(());
    };
    let listeners = listen(&sockets)?;
    let fabric = match static_lids {
        true => Fabric::with_static_lids(sockets.len(), ports),
        false => Fabric::with_cold_ports(sockets.len(), ports),
    };
    println!("ready");
    server::serve(fabric, listeners).context("cannot wait for guests")
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ferro-emulator: {error:#}");
            ExitCode::FAILURE
        }
    }
}

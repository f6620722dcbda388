// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The `ferro-emulator` command.

use anyhow::{bail, ensure, Context, Result};
use ferro_emulator::{
    fabric::{Capture, Fabric, MAX_NODES},
    server::{self, Control},
};
use lexopt::prelude::*;
use signal_hook::consts::{SIGINT, SIGTERM};
use std::{
    fs::{self, File},
    num::NonZeroU64,
    os::unix::{
        fs::FileTypeExt,
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    process::ExitCode,
    time::SystemTime,
};

const USAGE: &str = "\
Usage: ferro-emulator --sm static|none [OPTIONS] SOCKET...

Serves one InfiniBand adapter on each SOCKET to QEMU's vfio-user-pci device, all on one switch.
Prints \"ready\" once every socket listens, and then the faults that fire and the explanations.

  --sm static       no subnet manager: ports start active, and the Nth socket's port 1 has LID N
  --sm none         ports start cold, and wait for a subnet manager in a guest
  --ports 1|2       ports of each adapter (1)
  --fault SPEC      inject a fault from the start; repeatable
  --faults FILE     inject those of a plan; repeatable
  --seed N          the seed of their chances (random)
  --control SOCKET  take faults on this socket while running; repeatable
  --explain         say why each completion failed
  --capture FILE    write every packet to a pcap file
  --capture-limit MIB
                    end that file at this size (1024)
  --check           only read the faults, and print them as specs";

const CAPTURE_MEBIBYTES: u64 = 1024;

#[derive(Default)]
struct Options {
    static_lids: bool,
    ports: u8,
    sockets: Vec<PathBuf>,
    /// The faults, as a request on the control socket would have them.
    request: Vec<String>,
    controls: Vec<PathBuf>,
    explain: bool,
    capture: Option<PathBuf>,
    capture_mebibytes: Option<NonZeroU64>,
}

/// `None` if only help was asked for.
fn parse_arguments() -> Result<Option<Options>> {
    let (mut manager, mut ports, mut sockets) = (None, 1, Vec::new());
    let mut options = Options::default();
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("sm") => manager = Some(parser.value()?),
            Long("ports") => match parser.value()? {
                value if value == "1" => ports = 1,
                value if value == "2" => ports = 2,
                value => bail!("--ports is 1 or 2, not {value:?}"),
            },
            Long("fault") => options
                .request
                .extend(["fault".into(), parser.value()?.string()?]),
            Long("seed") => options
                .request
                .extend(["seed".into(), parser.value()?.string()?]),
            Long("faults") => {
                let path = parser.value()?;
                let text =
                    fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))?;
                options
                    .request
                    .extend(["plan".into(), path.to_string_lossy().into(), text]);
            }
            Long("control") => options.controls.push(parser.value()?.into()),
            Long("explain") => options.explain = true,
            Long("capture") => options.capture = Some(parser.value()?.into()),
            Long("capture-limit") => {
                let mebibytes = parser.value()?.parse();
                options.capture_mebibytes =
                    Some(mebibytes.context("--capture-limit is a number of MiB, from 1")?);
            }
            Long("check") => options.request.push("check".into()),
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
        ..options
    }))
}

/// Listens on every path, or leaves none of them behind.
fn listen(paths: &[PathBuf]) -> Result<Vec<UnixListener>> {
    let mut listeners = Vec::new();
    for path in paths {
        match UnixListener::bind(path) {
            Ok(listener) => listeners.push(listener),
            Err(error) => {
                remove(&paths[..listeners.len()]);
                bail!("cannot listen on {path:?}: {error}");
            }
        }
    }
    Ok(listeners)
}

fn remove(sockets: &[PathBuf]) {
    for socket in sockets {
        _ = fs::remove_file(socket);
    }
}

/// Returns a socket that can be read once the program is asked to end.
fn stop_signals() -> std::io::Result<UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    Ok(reader)
}

fn open_capture(path: &Path, mebibytes: Option<NonZeroU64>) -> std::io::Result<Capture> {
    let epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let epoch = epoch.as_nanos() as u64;
    if path
        .metadata()
        .is_ok_and(|found| found.file_type().is_fifo())
    {
        return Capture::to_pipe(path.into(), epoch);
    }
    let mebibytes = mebibytes.map_or(CAPTURE_MEBIBYTES, NonZeroU64::get);
    Capture::to_file(
        File::create(path)?,
        mebibytes.saturating_mul(1 << 20),
        epoch,
    )
}

fn run() -> Result<()> {
    let Some(options) = parse_arguments()? else {
        println!("{USAGE}");
        return Ok(());
    };
    let nodes = options.sockets.len();
    let mut fabric = match options.static_lids {
        true => Fabric::with_static_lids(nodes, options.ports),
        false => Fabric::with_cold_ports(nodes, options.ports),
    };
    server::obey(
        &mut fabric,
        ["seed", &fastrand::u32(..).to_string()].into_iter(),
    )?;
    let reply = server::obey(&mut fabric, options.request.iter().map(String::as_str))?;
    if options.request.iter().any(|word| word == "check") {
        print!("{reply}");
        return Ok(());
    }
    if options.explain {
        fabric.explain();
    }
    if let Some(path) = &options.capture {
        let capture = open_capture(path, options.capture_mebibytes);
        fabric.capture(capture.with_context(|| format!("cannot capture to {path:?}"))?);
    }
    let stop = stop_signals()?;
    let paths = [options.sockets, options.controls].concat();
    let mut listeners = listen(&paths)?;
    let control = Control::new(listeners.split_off(nodes))?;
    println!("ready");
    let served = server::serve(fabric, listeners, &control, &stop);
    remove(&paths);
    served.context("cannot wait for guests")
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

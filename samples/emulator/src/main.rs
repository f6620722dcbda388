// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The `ferro-emulator` command.

use anyhow::{bail, ensure, Context, Result};
use clap::{value_parser, CommandFactory, Parser, ValueEnum};
use ferro_control::{
    args::{FabricArgs, FaultArgs, Generate, LinkArgs},
    network::{netdev_socket_suffix, port_mac, LinkLayer, MANAGEMENT_NETWORK},
    MAX_NODES, MAX_PORTS, READY_LINE,
};
use ferro_emulator::{
    fabric::{Addresses, Fabric, Lids, Timing},
    inspect::{Capture, Inspector},
    server::{self, Control, EthernetPorts, Tap},
};
use signal_hook::consts::{SIGINT, SIGTERM};
use std::{
    fs::{self, File},
    os::unix::{
        fs::FileTypeExt,
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    process::ExitCode,
    time::SystemTime,
};

/// Serve emulated InfiniBand or RoCE HCAs to QEMU
///
/// Serves one HCA on each SOCKET to QEMU's vfio-user-pci device, all on one switch or in a --topology,
/// and prints "ready" once every socket listens. Faults that fire and explanations go to standard
/// output, other messages to standard error.
///
/// With --link roce it also listens on SOCKET.eth1 (and SOCKET.eth2), for the stream netdev of the
/// port's virtio-net device. That must have the MAC 02:fe:22:00:NODE:PORT, in hexadecimal.
///
/// A socket serves one guest at a time. When that guest exits, its links go down, the other guests
/// go on, and the socket accepts a new guest.
///
/// SIGINT or SIGTERM removes the sockets and ends the emulator; running guests find their HCAs
/// gone. After SIGKILL the sockets stay, and a QEMU 11 with a request under way aborts, or stalls
/// until its timeout.
///
/// installing.rst, in the manual of the package ferro, has the QEMU command line.
#[derive(Parser)]
#[command(
    name = "ferro-emulator",
    args_override_self = true,
    verbatim_doc_comment
)]
struct Options {
    /// What gives the ports their LIDs; required on InfiniBand
    #[arg(long, value_name = "MODE", required_unless_present_any = ["layer", "generate"])]
    #[arg(required_if_eq("layer", "ib"))]
    sm: Option<SubnetManager>,
    #[command(flatten)]
    link: LinkArgs,
    #[command(flatten)]
    fabric: FabricArgs,
    /// Keep the management network of `ferro run` off the uplink
    #[arg(long, hide = true)]
    hide_management_network: bool,
    /// Ports of each HCA, 1 or 2
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u8).range(1..=MAX_PORTS.into()))]
    ports: u8,
    #[command(flatten)]
    faults: FaultArgs,
    /// Accept `ferro fault` on this socket; repeatable
    #[arg(long, value_name = "SOCKET")]
    control: Vec<PathBuf>,
    /// Say why each completion failed
    #[arg(long)]
    explain: bool,
    /// Write every packet to a pcap file
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// End the capture file at this size
    #[arg(long, value_name = "MIB", default_value_t = 1024)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    capture_limit: u64,
    /// Only parse the faults, and print them as specs
    #[arg(long)]
    check: bool,
    #[arg(long, hide = true, exclusive = true)]
    generate: Option<Generate>,
    /// 1 to 16 paths that do not exist yet, one for each guest
    #[arg(value_name = "SOCKET", required = true)]
    sockets: Vec<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum SubnetManager {
    /// No manager: ports start active, and port 1 of the Nth socket has LID N
    Static,
    /// Ports start without LIDs, and wait for a subnet manager in a guest
    None,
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

fn open_capture(path: &Path, mebibytes: u64, link: LinkLayer) -> std::io::Result<Capture> {
    let epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let epoch = epoch.as_nanos() as u64;
    if path
        .metadata()
        .is_ok_and(|found| found.file_type().is_fifo())
    {
        return Capture::to_pipe(path.into(), link, epoch);
    }

    Capture::to_file(
        File::create(path)?,
        mebibytes.saturating_mul(1 << 20),
        link,
        epoch,
    )
}

fn run(options: Options) -> Result<()> {
    if let Some(file) = options.generate {
        return Ok(file.print(Options::command())?);
    }
    let (nodes, ports) = (options.sockets.len(), options.ports);
    ensure!(
        nodes <= MAX_NODES,
        "give 1 to {MAX_NODES} sockets, not {nodes}"
    );
    let faults = options.faults.read()?;
    let shape = options.fabric.shape(&options.link, nodes, ports)?;
    let mut plan = faults.parse(&shape)?;
    if options.check {
        plan.seed.inspect(|seed| println!("seed {seed}"));
        plan.faults
            .iter()
            .for_each(|fault| println!("{}", fault.text));
        return Ok(());
    }
    plan.seed.get_or_insert_with(|| fastrand::u32(..).into());
    let addresses = match options.sm {
        _ if shape.is_roce() => Addresses::Roce {
            first_node: shape.first_node,
            mac: port_mac,
        },
        Some(SubnetManager::Static) => Addresses::Infiniband(Lids::Static),
        _ => Addresses::Infiniband(Lids::Unassigned),
    };
    let timing = Timing {
        bits_per_second: options.fabric.rate,
        delay: options.fabric.delay.unwrap_or(0),
    };
    let mut fabric = Fabric::of(shape.topology.clone(), addresses, timing);
    let mut inspector = Inspector::default();
    let open_tap = |name| Tap::open(name).with_context(|| format!("cannot use --uplink {name:?}"));
    let uplink = options.link.uplink.as_deref().map(open_tap).transpose()?;
    fabric.subnet.ethernet.private_network = options
        .hide_management_network
        .then_some(MANAGEMENT_NETWORK);
    inspector.inject(&mut fabric.subnet, plan, false)?;
    if options.explain {
        inspector.explain();
    }
    if let Some(path) = &options.capture {
        let capture = open_capture(path, options.capture_limit, shape.link);
        inspector.capture(capture.with_context(|| format!("cannot capture to {path:?}"))?);
    }
    let stop = stop_signals()?;
    let netdevs = fabric.subnet.ports().filter(|_| shape.is_roce()).map(|id| {
        let mut path = options.sockets[id.node].clone();
        path.as_mut_os_string().push(netdev_socket_suffix(id.port));
        path
    });
    let netdevs = Vec::from_iter(netdevs);
    let paths = [&options.sockets[..], &netdevs, &options.control].concat();
    let mut listeners = listen(&paths)?;
    let control = Control::new(listeners.split_off(nodes + netdevs.len()))?;
    let ethernet = EthernetPorts::new(listeners.split_off(nodes), uplink, &mut fabric.subnet);
    println!("{READY_LINE}");
    if let count @ 1.. = shape.topology.loose_ends {
        println!(
            "warning: the topology lacks the far end of {count} of its cables, which stay down"
        );
    }
    let served = server::serve(fabric, inspector, listeners, ethernet, &control, &stop);
    remove(&paths);
    served.context("cannot wait for guests")
}

fn main() -> ExitCode {
    match run(ferro_control::args::parse_or_exit(1)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ferro-emulator: {error:#}");
            ExitCode::FAILURE
        }
    }
}

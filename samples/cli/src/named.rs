// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Clusters that stay up under a name: `up`, `exec`, `status`, `down` and `fault`.

use crate::args::{ExecArgs, Nodes, RunningArgs, UpArgs};
use crate::session::{self, log, Session};
use anyhow::{ensure, Context, Result};
use ferro_cluster::directory::{end_owner, Name, State};
use ferro_cluster::remote::Remote;
use ferro_cluster::{runtime, socket, withhold_descriptors};
use ferro_control::{args::FaultCommandArgs, program::FAILED, Request};
use rustix::process::{set_parent_process_death_signal, setsid, Signal};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use std::io::{self, Read, Write};
use std::{env, ffi::OsString, fs::File, process::Stdio, time::Instant};

/// The status of `ferro status` when there is no cluster.
const ABSENT: u8 = 1;

/// Starts this program again as the cluster's server, and waits until that is ready or has failed.
pub fn up() -> Result<u8> {
    // The server keeps the cache locked, and an option may name a descriptor, as with `<(...)`.
    withhold_descriptors(|number| {
        let is_named = |word: OsString| word.to_string_lossy().ends_with(&format!("/fd/{number}"));
        env::var("FERRO_CACHE_LOCK") == Ok(number.to_string()) || env::args_os().any(is_named)
    })?;
    let mut command = runtime::program("programs/ferro")?;
    command.args(["up", "--serve"]).args(env::args_os().skip(2));
    let mut server = command.stdout(Stdio::piped()).spawn()?;
    let mut ready = String::new();
    (server.stdout.take().expect("stdout is piped")).read_to_string(&mut ready)?;
    if ready.is_empty() {
        let status = server.wait()?;
        let code = status
            .code()
            .with_context(|| format!("the cluster's process ended ({status})"))?;
        return Ok(code as u8);
    }
    // The cluster is up whether or not anyone reads this.
    _ = io::stdout().write_all(ready.as_bytes());
    Ok(0)
}

/// Runs the cluster until `down` or a crash.
pub fn serve(args: UpArgs) -> Result<()> {
    setsid()?;
    // Until the cluster is ready, interrupting `up` calls it off.
    set_parent_process_death_signal(Some(Signal::TERM))?;
    let (name, started) = (&args.name.name, Instant::now());
    let server = crate::run::start(&args.start, Some(name), args.env.variables())?;
    set_parent_process_death_signal(None)?;
    let (nodes, seconds) = (
        count(args.start.config.nodes),
        started.elapsed().as_secs_f64(),
    );
    writeln!(
        io::stdout(),
        "{name} is up: {nodes}, ready after {seconds:.1} s"
    )?;

    // Nothing of the caller's may stay open, or whoever reads its output would wait.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    env::set_current_dir("/")?;
    dup2_stderr(File::create(server.directory().path().join("log"))?)?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;

    let ended = server.wait();
    server.end();
    if let Err(cause) = ended {
        server.directory().record_crash(&format!("{cause:#}"));
    }
    Ok(())
}

fn count(nodes: usize) -> String {
    format!("{nodes} node{}", if nodes == 1 { "" } else { "s" })
}

pub fn exec(args: ExecArgs) -> Result<u8> {
    let remote = Remote::join(&args.name.name)?;
    let nodes = args.node.unwrap_or(Nodes::First);
    Session::new(
        &args.args,
        args.program.command,
        nodes,
        remote.description.node_numbers(),
    )?
    .run_and_leave(&remote)
}

pub fn status(name: Option<Name>) -> Result<u8> {
    let others = if name.is_none() {
        Name::all()?
    } else {
        Vec::new()
    };
    let name = name.unwrap_or_default();
    let status = show(&name)?;
    for other in others.iter().filter(|other| **other != name) {
        show(other)?;
    }
    Ok(status)
}

fn show(name: &Name) -> Result<u8> {
    let (text, status) = match name.state()? {
        State::Absent => ("is not up".into(), ABSENT),
        State::Crashed(cause) => (format!("has crashed: {cause}"), FAILED),
        State::Running(directory) => match Remote::open(&directory) {
            Ok(remote) => match remote.check_running() {
                Ok(()) => (describe(&remote), 0),
                Err(cause) => (format!("has crashed: {cause:#}"), FAILED),
            },
            Err(error) => (format!("cannot be joined: {error:#}"), FAILED),
        },
    };
    writeln!(io::stdout(), "{name} {text}")?;
    Ok(status)
}

fn describe(remote: &Remote) -> String {
    let cluster = &remote.description;
    let (nodes, seconds) = (count(cluster.nodes), cluster.uptime.as_secs());
    let shares = cluster
        .shares
        .iter()
        .map(|share| format!("\n  share:       {share:?}"));
    format!(
        "is up: {nodes}, for {seconds} s\n  accelerator: {}\n  kernel:      {}\n  subnet:      {}{}",
        cluster.accelerator,
        cluster.kernel,
        cluster.subnet,
        String::from_iter(shares)
    )
}

/// Ends the cluster whatever state it is in. Fails as `run` would for a fault that never fired.
pub fn down(name: &Name) -> Result<u8> {
    let mut results = Vec::new();
    match name.state()? {
        State::Absent => log([format!("{name} is not up")], "\n"),
        State::Crashed(cause) => log([format!("{name} had crashed: {cause}")], "\n"),
        State::Running(directory) => {
            let remote = Remote::open(&directory);
            match &remote {
                Ok(remote) => {
                    results = session::finish_cluster(remote, true, false);
                    session::show_log(remote, "\n");
                }
                Err(error) => log([format!("{name} is killed: {error:#}")], "\n"),
            }
            end_owner(&directory, remote.map(drop).is_ok())
                .with_context(|| format!("cannot end {name}"))?;
        }
    }
    name.remove_crashed()?;
    Ok(session::report(results))
}

pub fn fault(cluster: &RunningArgs, args: &FaultCommandArgs) -> Result<()> {
    for request in args.requests()? {
        io::stdout().write_all(ask(cluster, request)?.as_bytes())?;
    }
    Ok(())
}

/// Sends a request to a running cluster's emulator.
pub fn ask(cluster: &RunningArgs, request: Request) -> Result<String> {
    if let Some(socket) = &cluster.control {
        let stream = socket::connect(socket)
            .with_context(|| format!("no run listens on {socket:?}; start one with --control"))?;
        return ferro_control::ask(&stream, &request);
    }
    let name = &cluster.name.name;
    let remote = Remote::join(name)?;
    ensure!(remote.description.has_hca, "{name} has no HCA");
    remote.ask(request)
}

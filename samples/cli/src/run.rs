// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro run` and `ferro shell`: starts a cluster, joins it for one command, and ends it.

use crate::args::{Nodes, RunArgs, StartArgs};
use crate::session::{self, Session};
use anyhow::{bail, ensure, Result};
use ferro_cluster::directory::{Directory, Name, State};
use ferro_cluster::{build, remote::Remote, server::Server, Config, Share};
use ferro_control::args::{is_setting, FaultArgs};
use ferro_control::Request;
use std::ffi::OsString;

/// Runs `argv` on every node, and returns the first non-zero status.
pub fn run(args: RunArgs, argv: Vec<OsString>) -> Result<u8> {
    let program = argv[0].to_string_lossy();
    ensure!(
        args.start.faults == FaultArgs::default() || !is_setting(&program),
        "{program:?} is not a command; quote a fault's whole spec, as in --fault 'drop nth=1'"
    );
    let cluster = args.start.config.shape()?.node_numbers();
    let session = Session::new(&args.command, argv, Nodes::All, cluster)?;
    in_new_cluster(&args.start, &session, true)
}

/// Runs a shell on the first node of the named cluster, or of a new one.
pub fn shell(name: Option<Name>, args: RunArgs) -> Result<u8> {
    let session = |cluster| Session::new(&args.command, vec!["bash".into()], Nodes::First, cluster);
    let describes_cluster =
        args.start.config != Config::default() || args.start.faults != FaultArgs::default();
    let name = match name {
        Some(name) if describes_cluster => {
            bail!("--name joins {name} as it is; give the options for a cluster to `ferro up`")
        }
        Some(name) => name,
        None if !describes_cluster && matches!(Name::default().state()?, State::Running(_)) => {
            Name::default()
        }
        None => {
            let session = session(args.start.config.shape()?.node_numbers())?;
            return in_new_cluster(&args.start, &session, false);
        }
    };
    let remote = Remote::join(&name)?;
    session(remote.description.node_numbers())?.run_and_leave(&remote)
}

fn in_new_cluster(args: &StartArgs, session: &Session, faults_must_fire: bool) -> Result<u8> {
    let server = start(args, None, Vec::new())?;
    let status = Remote::open(server.directory().path()).and_then(|remote| {
        session.run(&remote, |all_exited| {
            session::finish_cluster(&remote, all_exited && faults_must_fire, all_exited)
        })
    });
    server.end();
    status
}

/// Builds and starts the cluster, and injects the faults. Bad options are refused first.
pub fn start(args: &StartArgs, name: Option<&Name>, env: Vec<OsString>) -> Result<&'static Server> {
    let (mut config, faults) = (args.config.clone(), args.faults.read()?);
    let has_files = config.control.is_some() || config.capture.is_some();
    ensure!(
        !config.no_hca || (faults.is_empty() && !config.explain && !has_files),
        "faults, --control, --explain and --capture need the HCA that --no-hca leaves out"
    );
    faults.parse(&config.shape()?)?;
    config.shares.push(Share::new(".")?);
    let directory = Directory::new(name)?;
    if !args.no_build {
        build::for_config(&config)?;
    }
    let server = Server::start(&config, directory, env)?;
    if !faults.is_empty() {
        (server.cluster().emulator()?).ask(&Request::Inject {
            faults,
            clear: false,
        })?;
    }
    server.listen()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::args::{Cli, Command};
    use clap::Parser;

    #[test]
    fn an_unquoted_spec_is_refused_before_anything_boots() {
        let cli = Cli::parse_from("ferro run --fault drop nth=1 -- true".split(' '));
        let Some(Command::Run { args, program }) = cli.command else {
            panic!("{cli:?}");
        };
        let error = run(args, program.command).unwrap_err().to_string();
        assert!(error.contains("quote a fault's whole spec"), "{error}");
    }

    #[test]
    fn options_that_need_the_hca_are_refused_without_it() {
        for option in ["--explain", "--fault=drop", "--capture=x", "--control=x"] {
            let cli = Cli::parse_from(["ferro", "shell", "--no-hca", option]);
            let Some(Command::Shell { args, .. }) = cli.command else {
                panic!("{cli:?}");
            };
            let error = start(&args.start, None, Vec::new()).err().unwrap();
            assert!(error.to_string().contains("need the HCA"), "{error}");
        }
    }
}

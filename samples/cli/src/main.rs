// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The `ferro` command. `scripts/ferro` starts it inside the Debian root, as process 1 of its own
//! pid namespace, so the kernel ends everything that it started when it exits.

#![forbid(unsafe_code)]

mod args;
mod demo;
mod package;
mod run;

use anyhow::{bail, Context, Result};
use args::{Cli, Command};
use clap::CommandFactory;
use ferro_cluster::build::{self, Part};
use ferro_cluster::{root, Emulator};
use ferro_control::args::{FaultCommandArgs, Generate};
use std::{path::Path, process::ExitCode};

fn main() -> ExitCode {
    ferro_control::program::main(|cli: Cli| {
        match (cli.generate, cli.command) {
            (Some(file), _) => generate(file, cli.page)?,
            (_, Some(Command::Run { args, command })) => return run::run(args, command),
            (_, Some(Command::Shell(args))) => return run::shell(args),
            (_, Some(Command::Demo)) => demo::demo()?,
            (_, Some(Command::Fault { control, args })) => fault(&control, &args)?,
            (_, Some(Command::Build { kernel })) => {
                build::parts(&[Part::Programs, Part::Module(kernel)])?
            }
            (_, Some(Command::Package(args))) => package::package(&args)?,
            _ => bail!("scripts/ferro carries out this command"),
        }
        Ok(0)
    })
}

fn fault(socket: &Path, args: &FaultCommandArgs) -> Result<()> {
    let requests = args.requests(root::host_path)?;
    let stream = Emulator::connect(socket)
        .with_context(|| format!("no run listens on {socket:?}; start one with --control"))?;
    for request in requests {
        print!("{}", ferro_control::ask(&stream, &request)?);
    }
    Ok(())
}

fn generate(file: Generate, page: Option<String>) -> Result<()> {
    let mut command = Cli::command();
    if let Some(name) = page {
        command.build();
        command = (command.find_subcommand(name).cloned()).context("no such command")?;
    }
    Ok(file.print(command)?)
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The `ferro` command. `scripts/ferro`, or a bundle's `ferro`, starts it on the host.

#![forbid(unsafe_code)]

mod args;
mod bundle;
mod demo;
mod draw;
mod exit;
mod named;
mod native;
mod package;
mod run;
mod session;

use anyhow::{bail, Context, Result};
use args::{Cli, Command};
use clap::CommandFactory;
use ferro_cluster::{build, directory, runtime, Config};
use ferro_control::args::Generate;
use std::process::ExitCode;

fn main() -> ExitCode {
    let status = ferro_control::program::main(|cli: Cli| match (cli.generate, cli.command) {
        (Some(file), _) => generate(file, cli.page).map(|()| 0),
        (_, Some(command)) => carry_out(command),
        _ => Ok(Cli::command().print_help().map(|()| 0)?),
    });
    directory::remove_all_own();
    status
}

fn carry_out(command: Command) -> Result<u8> {
    if let Some(name) = command.needs_checkout() {
        runtime::needs_checkout(&format!("`{name}`"))?;
    }
    exit::on_signals()?;
    match command {
        Command::Run { args, program } => return run::run(args, program.command),
        Command::Shell { name, args } => return run::shell(name, args),
        Command::Up(args) if args.serve => named::serve(args)?,
        Command::Up(_) => return named::up(),
        Command::Exec(args) => return named::exec(args),
        Command::Status { name } => return named::status(name),
        Command::Down(args) => return named::down(&args.name),
        Command::Fault { cluster, args } => named::fault(&cluster, &args)?,
        Command::Draw(args) => draw::draw(&args)?,
        Command::FatTree(tree) => draw::print(&tree.build()?.to_string())?,
        Command::Native(args) => match native::native(args)? {},
        Command::Demo => demo::demo()?,
        Command::Build { kernel, packages } => build::for_config(&Config {
            kernel,
            packages,
            ..Config::default()
        })?,
        Command::Bundle(args) => bundle::bundle(&args)?,
        Command::Package(args) => package::package(&args)?,
        _ => bail!("scripts/ferro carries out this command"),
    }
    Ok(0)
}

fn generate(file: Generate, page: Option<String>) -> Result<()> {
    let mut command = Cli::command();
    if let Some(name) = page {
        command.build();
        command = (command.find_subcommand(name).cloned()).context("no such command")?;
    }
    Ok(file.print(command)?)
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Turns the driver and its abstraction into a patch series for Linux.

#![forbid(unsafe_code)]

mod edits;
mod mail;
mod plan;
mod sources;
mod tree;
mod uapi;

use anyhow::{ensure, Context, Result};
use clap::Parser;
use mail::Author;
use std::{env, fs, path::PathBuf, process::ExitCode};

/// Write the abstraction, the driver, a sample and the change to ib_uverbs as patches for `git am`
#[derive(Parser)]
#[command(name = "ferro series", bin_name = "ferro series")]
struct Args {
    /// Who sends the series, signs it off and goes in MAINTAINERS, as `NAME <ADDRESS>`
    #[arg(long)]
    author: Author,
    /// A new or empty directory for the patches
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    /// The source of Linux to make them for, which is only read [default: that of the guests'
    /// kernel]
    #[arg(long, value_name = "DIR")]
    kernel: Option<PathBuf>,
}

fn main() -> ExitCode {
    ferro_control::program::main(|args| write_series(args).map(|()| 0))
}

fn from_script(variable: &str) -> Result<PathBuf> {
    let path = env::var_os(variable).map(PathBuf::from);
    path.context("start this program with `scripts/ferro series`")
}

fn write_series(args: Args) -> Result<()> {
    let kernel = match args.kernel {
        Some(kernel) => kernel,
        None => from_script("FERRO_ROOT")?.join("usr/src/linux"),
    };
    let sources = sources::Sources::read(&from_script("FERRO_SOURCE")?)?;
    let patches = plan::patches(sources, &args.author)?;
    let mails = mail::series(&patches, &args.author, &mut tree::Tree::open(kernel)?)?;

    let output = &args.output;
    fs::create_dir_all(output).with_context(|| format!("cannot make the directory {output:?}"))?;
    ensure!(
        fs::read_dir(output)?.next().is_none(),
        "--output {output:?} is not empty"
    );
    for (name, text) in mails {
        let file = output.join(name);
        fs::write(&file, text).with_context(|| format!("cannot write {file:?}"))?;
        println!("{}", file.display());
    }
    Ok(())
}

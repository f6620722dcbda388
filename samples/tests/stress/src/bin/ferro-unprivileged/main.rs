// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Runs each kind of misuse as a user without privileges, beside a bystander that checks its own
//! traffic and memory.

mod bystander;
mod doorbell;
mod entries;
mod garbage;
mod indices;
mod limits;
mod races;
mod raw;

use anyhow::{bail, ensure, Context, Result};
use bystander::{Bystander, Secrets};
use ferro_stress::census::Census;
use lexopt::prelude::*;
use std::{env, fs, os::unix::process::CommandExt, process::Command, time::Instant};

const USAGE: &str = "Usage: ferro-unprivileged [--long] [--seed N] [TEXT]

Run as root. It runs the cases whose names contain the text, each as the user nobody.";

const NOBODY: u32 = 65534;

/// What a case is told.
struct Setting {
    is_long: bool,
    seed: u64,
    bystander: Secrets,
}

/// A case returns a few words on what it has done.
type Case = fn(&Setting) -> Result<String>;

const CASES: [(&str, Case); 11] = [
    ("malformed-entries", entries::malformed),
    ("foreign-keys", entries::foreign_keys),
    ("changed-entries", entries::changed),
    ("management", entries::management),
    ("wild-indices", indices::wild),
    ("garbage", garbage::rounds),
    ("doorbell-flood", doorbell::flood),
    ("after-destroy", doorbell::after_destroy),
    (
        "bind-during-deregistration",
        races::bind_during_deregistration,
    ),
    ("locked-memory", limits::locked_memory),
    ("exhaustion", limits::exhaustion),
];

fn main() -> Result<()> {
    let (mut is_long, mut seed, mut text, mut secrets) = (false, 1, String::new(), None);
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("long") => is_long = true,
            Long("seed") => seed = parser.value()?.parse()?,
            Long("beside") => secrets = Some(Secrets::parse(&parser.value()?.string()?)?),
            Value(value) => text = value.string()?,
            _ => bail!(USAGE),
        }
    }
    let mut cases = CASES.iter().filter(|(name, _)| name.contains(&text));
    let Some(bystander) = secrets else {
        return supervise(cases.map(|&(name, _)| name));
    };
    let status = fs::read_to_string("/proc/self/status")?;
    ensure!(status.contains("CapEff:\t0000000000000000"), "privileged");
    let (name, case) = cases.next().context("no such case")?;
    let setting = Setting {
        is_long,
        seed,
        bystander,
    };
    print!("{name}: {}", case(&setting)?);
    Ok(())
}

fn supervise<'a>(names: impl Iterator<Item = &'a str>) -> Result<()> {
    let census = Census::new()?;
    let bystander = Bystander::new()?;
    for name in names {
        let (before, start) = (census.take()?, Instant::now());
        // A new program inherits none of the bystander's files and mappings.
        let mut child = Command::new(env::current_exe()?)
            .args(env::args_os().skip(1))
            .args(["--beside", &bystander.secrets().to_text(), name])
            .uid(NOBODY)
            .gid(NOBODY)
            .spawn()?;
        let outcome = bystander.work_until(|| Ok(child.try_wait()?));
        child.kill()?;
        child.wait()?;
        let (status, rounds) = outcome.with_context(|| format!("the bystander of {name}"))?;
        ensure!(status.success(), "{name}: {status}");
        census
            .take()?
            .must_equal(&before)
            .context(name.to_owned())?;
        let seconds = start.elapsed().as_secs_f32();
        println!("; {rounds} rounds beside it ({seconds:.1} s)");
    }
    bystander.finish()
}

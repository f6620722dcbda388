// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Runs each kind of misuse as a user without privileges, beside a bystander that checks its own
//! traffic and memory.

mod bystander;
mod doorbell;
mod fuzz;
mod indices;
mod limits;
mod races;
mod raw;
mod wqes;

use anyhow::{ensure, Context, Result};
use bystander::{Bystander, BystanderIds};
use clap::Parser;
use ferro_stress::resources::ResourceCounter;
use std::{env, fs, os::unix::process::CommandExt, process::Command, time::Instant};

/// Runs each kind of misuse as the user nobody, beside another user's checked traffic. Run as root.
#[derive(Parser)]
#[command(name = "ferro-unprivileged", args_override_self = true)]
struct Args {
    /// Run many more rounds, and exhaust every kind of object
    #[arg(long)]
    long: bool,
    /// The seed of the random cases
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Run one case in this process, beside the bystander with these numbers
    #[arg(long, hide = true, value_parser = BystanderIds::parse)]
    beside: Option<BystanderIds>,
    /// Run only the cases whose names contain this
    text: Option<String>,
}

const NOBODY: u32 = 65534;

/// What a case gets from the command line.
struct CaseConfig {
    is_long: bool,
    seed: u64,
    bystander: BystanderIds,
}

/// A case returns a short summary of what it did.
type Case = fn(&CaseConfig) -> Result<String>;

const CASES: [(&str, Case); 11] = [
    ("malformed-entries", wqes::malformed),
    ("foreign-keys", wqes::foreign_keys),
    ("changed-entries", wqes::changed),
    ("management", wqes::management),
    ("wild-indices", indices::out_of_range),
    ("garbage", fuzz::rounds),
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
    let args = Args::parse();
    let text = args.text.as_deref().unwrap_or_default();
    let mut cases = CASES.iter().filter(|(name, _)| name.contains(text));
    let Some(bystander) = args.beside else {
        return supervise(&args, cases.map(|&(name, _)| name));
    };
    let status = fs::read_to_string("/proc/self/status")?;
    ensure!(status.contains("CapEff:\t0000000000000000"), "privileged");
    let (name, case) = cases.next().context("no such case")?;
    let config = CaseConfig {
        is_long: args.long,
        seed: args.seed,
        bystander,
    };
    print!("{name}: {}", case(&config)?);
    Ok(())
}

fn supervise<'a>(args: &Args, names: impl Iterator<Item = &'a str>) -> Result<()> {
    let resources = ResourceCounter::new()?;
    let bystander = Bystander::new()?;
    for name in names {
        let (before, start) = (resources.snapshot()?, Instant::now());
        // An exec drops the bystander's descriptors and mappings.
        let mut child = Command::new(env::current_exe()?)
            .args(args.long.then_some("--long"))
            .args(["--seed", &args.seed.to_string()])
            .args(["--beside", &bystander.ids().to_text(), name])
            .uid(NOBODY)
            .gid(NOBODY)
            .spawn()?;
        let outcome = bystander.work_until(|| Ok(child.try_wait()?));
        child.kill()?;
        child.wait()?;
        let (status, rounds) = outcome.with_context(|| format!("the bystander of {name}"))?;
        ensure!(status.success(), "{name}: {status}");
        resources
            .snapshot()?
            .must_equal(&before)
            .context(name.to_owned())?;
        let seconds = start.elapsed().as_secs_f32();
        println!("; {rounds} rounds beside it ({seconds:.1} s)");
    }
    bystander.finish()
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro bench`: measures Ferro beside rxe, siw and what the host itself can do.

#![forbid(unsafe_code)]

mod args;
mod control;
mod cost;
mod device;
mod floors;
mod json;
mod links;
mod measure;
mod memory;
mod perftest;
mod plot;
mod results;
mod samples;
mod scale;
mod sizes;
mod speed;
mod start;
mod table;
mod testbed;
mod topology;
mod uplink;

use anyhow::{Context, Result};
use args::{Args, Part};
use ferro_cluster::{build, Config};
use results::Section;
use std::{fs, path::Path, process::ExitCode, time::Instant};

fn main() -> ExitCode {
    ferro_control::program::main(|args| bench(&args).map(|()| 0))
}

fn bench(args: &Args) -> Result<()> {
    if args.in_namespace {
        return uplink::print_samples(args.rounds(Part::Uplink));
    }
    let parts = args.parts()?;
    args.json.as_deref().map(check_writable).transpose()?;
    if let Some(directory) = &args.plots {
        fs::create_dir_all(directory)
            .with_context(|| format!("cannot make the directory {directory:?}"))?;
        for sweep in &sizes::SWEEPS {
            check_writable(&directory.join(sweep.file))?;
        }
    }
    if !args.no_build && parts != [Part::Floors] {
        build::for_config(&Config {
            test_programs: true,
            ..Config::default()
        })?;
    }
    if parts.contains(&Part::Peers) || parts.contains(&Part::Sizes) {
        build::parts(&[build::Part::Siw])?;
    }

    let (mut sections, mut floors) = (Vec::new(), Section::new(Part::Floors));
    for part in parts {
        let (started, rounds) = (Instant::now(), args.rounds(part));
        let section = match part {
            Part::Peers => speed::peers(rounds, &mut floors),
            Part::Floors if floors.rows.is_empty() => floors::measure(rounds),
            Part::Floors => Ok(floors.clone()),
            Part::Guests => speed::guests(rounds),
            Part::Roce => speed::roce(rounds),
            Part::Uplink => uplink::measure(rounds),
            Part::Sizes => sizes::measure(rounds),
            Part::Scale => scale::measure(rounds),
            Part::Memory => memory::measure(rounds),
            Part::Topology => topology::measure(rounds),
            Part::Links => links::measure(rounds),
            Part::Control => control::measure(rounds),
            Part::Cost => cost::measure(rounds),
            Part::Start => start::start(rounds),
            Part::Setup => start::setup(rounds),
        };
        let section = section.with_context(|| format!("cannot measure {part}"))?;
        eprintln!("ferro: {part}: took {} s", started.elapsed().as_secs());
        println!("{}", table::section(&section));
        sections.push(section);
    }
    print!("{}", table::summary(&sections));

    if let Some(file) = &args.json {
        write(file, &json::document(&sections))?;
    }
    let by_size = sections.iter().find(|section| section.part == Part::Sizes);
    if let Some((directory, section)) = args.plots.as_ref().zip(by_size) {
        for sweep in &sizes::SWEEPS {
            write(
                &directory.join(sweep.file),
                &plot::svg(&sweep.chart(section)),
            )?;
        }
    }
    Ok(())
}

/// Finds a bad path before a long run, and leaves the file as it is.
fn check_writable(file: &Path) -> Result<()> {
    let result = match file.exists() {
        true => fs::File::options().append(true).open(file).map(drop),
        false => fs::File::create_new(file).and_then(|_| fs::remove_file(file)),
    };
    result.with_context(|| format!("cannot write {file:?}"))
}

fn write(file: &Path, text: &str) -> Result<()> {
    fs::write(file, text).with_context(|| format!("cannot write {file:?}"))
}

/// Counts a part's rounds, and announces each as it starts.
fn each_round(part: Part, rounds: usize) -> impl Iterator<Item = usize> {
    (1..=rounds).inspect(move |round| eprintln!("ferro: {part}: round {round} of {rounds}"))
}

/// Formats a size that is a power of two.
fn size_name(bytes: u64) -> String {
    match bytes.ilog2() {
        ..10 => format!("{bytes} B"),
        10..20 => format!("{} KiB", bytes >> 10),
        20.. => format!("{} MiB", bytes >> 20),
    }
}

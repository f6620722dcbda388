// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The emulator's fuzz targets under libFuzzer. `host` runs the same ones on seeded inputs.

use crate::harness::{Harness, Outcome};
use crate::support::output_of;
use crate::support::root::{env_path, low_priority, SOURCE};
use anyhow::{bail, Context, Result};
use std::collections::VecDeque;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;

const TARGETS: [&str; 8] = [
    "packets",
    "mads",
    "wqes",
    "commands",
    "registers",
    "faults",
    "decoder",
    "frames",
];
const SECONDS: u32 = 600;
const LINES_SHOWN: usize = 30;
/// With an explicit target, cargo does not apply `RUSTFLAGS` to build scripts and macros.
const TRIPLE: &str = "x86_64-unknown-linux-gnu";
/// The development profile adds overflow checks and debug assertions.
const RUSTFLAGS: &str = "-Copt-level=2 -Cdebuginfo=line-tables-only -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=3 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares";

pub fn soak(harness: &mut Harness) -> Result<()> {
    let targets = TARGETS.into_iter();
    let targets =
        Vec::from_iter(targets.filter(|name| harness.wants(name) && !harness.lists(name)));
    if targets.is_empty() {
        return Ok(());
    }
    let program = build()?;
    for target in targets {
        match fuzz(&program, target, harness.seed) {
            Ok(statistics) => harness.record(&format!("{target} ({statistics})"), Outcome::Passed),
            Err(error) => harness.record(target, Outcome::Failed(format!("{error:#}"))),
        }
    }
    Ok(())
}

fn build() -> Result<PathBuf> {
    let directory = env_path("FERRO_OUT")?.join("fuzz");
    let arguments = "build --locked --package ferro-emulator --example fuzz \
        --features libfuzzer-sys/link_libfuzzer --target";
    output_of(
        low_priority("cargo")
            .args(arguments.split_whitespace().chain([TRIPLE]))
            .env("RUSTFLAGS", RUSTFLAGS)
            .envs([("CXX", "clang++"), ("CXXFLAGS", "-O1 -g0")])
            .env("CARGO_TARGET_DIR", &directory)
            .current_dir(Path::new(SOURCE).join("samples")),
    )?;
    Ok(directory.join(TRIPLE).join("debug/examples/fuzz"))
}

/// Returns the statistics of a run that found nothing.
fn fuzz(program: &Path, target: &str, seed: u32) -> Result<String> {
    let directory = env_path("FERRO_OUT")?.join("fuzz").join(target);
    fs::create_dir_all(directory.join("corpus"))?;
    write_random(&directory.join("random"), seed)?;
    let mut fuzzer = low_priority(program)
        .args([
            "-timeout=60",
            "-rss_limit_mb=1024",
            "-max_len=2048",
            "-len_control=0",
        ])
        .args([
            format!("-max_total_time={SECONDS}"),
            format!("-seed={seed}"),
        ])
        .args(["corpus", "random"])
        .env("FERRO_FUZZ", target)
        // Otherwise malloc would map and unmap memory for every input.
        .env("MALLOC_TOP_PAD_", "16777216")
        .current_dir(&directory)
        .stdin(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut tail = VecDeque::new();
    for line in BufReader::new(fuzzer.stderr.take().expect("it is piped")).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        // A run ends with a long list of quoted strings for a dictionary.
        tail.extend(Some(line).filter(|line| !line.starts_with('"')));
        tail.drain(..tail.len().saturating_sub(LINES_SHOWN));
    }
    let (status, log) = (fuzzer.wait()?, Vec::from(tail).join("\n"));
    if !status.success() {
        let name = word_after(&log, "Test unit written to ./").unwrap_or_default();
        let place = directory.strip_prefix("/ferro/cache")?;
        let input = env_path("FERRO_CACHE")?.join(place).join(name);
        bail!("{log}\nseed {seed}: {status}, and the input is {input:?}");
    }
    statistics(&log).with_context(|| format!("libFuzzer gave no statistics:\n{log}"))
}

/// Long random inputs reach deep code at once, and libFuzzer is slow to grow its own.
fn write_random(directory: &Path, seed: u32) -> Result<()> {
    fs::create_dir_all(directory)?;
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    for file in 0..1000 {
        let bytes = (0..1024).map(|place| hasher.hash_one((seed, file, place)) as u8);
        fs::write(directory.join(file.to_string()), Vec::from_iter(bytes))?;
    }
    Ok(())
}

fn word_after<'a>(log: &'a str, label: &str) -> Option<&'a str> {
    log.rsplit_once(label)?.1.split_whitespace().next()
}

fn statistics(log: &str) -> Option<String> {
    let (inputs, seconds) = (word_after(log, "Done ")?, word_after(log, " runs in ")?);
    let edges = word_after(log, " cov: ")?;
    Some(format!("{inputs} inputs in {seconds} s, {edges} edges"))
}

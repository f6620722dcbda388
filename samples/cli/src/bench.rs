// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The benchmark: its parts, the tools that they measure with, and the forms of its results.

mod control;
mod cost;
mod device;
mod floors;
pub mod json;
mod measure;
pub mod options;
mod perftest;
pub mod plot;
mod results;
mod samples;
mod scale;
pub mod sizes;
mod speed;
pub mod table;
mod testbed;

pub use results::Section;

use anyhow::{Context, Result};
use options::{Part, Plan};
use std::time::Instant;

/// Measures the plan's parts in turn, and shows each to `finished` before the next can fail.
pub fn run(plan: &Plan, finished: impl Fn(&Section)) -> Result<Vec<Section>> {
    let mut sections = Vec::new();
    let mut floors = Section::new(Part::Floors);
    for &part in &plan.parts {
        let (started, rounds) = (Instant::now(), plan.rounds(part));
        let section = match part {
            Part::Peers => speed::peers(rounds, &mut floors),
            Part::Floors if floors.rows.is_empty() => floors::alone(rounds),
            Part::Floors => Ok(floors.clone()),
            Part::Guests => speed::guests(rounds),
            Part::Sizes => sizes::measure(rounds),
            Part::Scale => scale::measure(rounds),
            Part::Control => control::measure(rounds),
            Part::Cost => cost::measure(rounds),
        };
        let section = section.with_context(|| format!("cannot measure {}", part.name()))?;
        let seconds = started.elapsed().as_secs();
        eprintln!("ferro: {}: took {seconds} s", part.name());
        finished(&section);
        sections.push(section);
    }
    Ok(sections)
}

/// Counts a part's rounds, and announces each as it starts.
fn each_round(part: Part, rounds: usize) -> impl Iterator<Item = usize> {
    (1..=rounds)
        .inspect(move |round| eprintln!("ferro: {}: round {round} of {rounds}", part.name()))
}

/// A power of two, as people write it.
fn size_name(bytes: u64) -> String {
    match bytes.ilog2() {
        ..10 => format!("{bytes} B"),
        10..20 => format!("{} KiB", bytes >> 10),
        20.. => format!("{} MiB", bytes >> 20),
    }
}

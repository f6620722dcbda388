// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Measures what perftest cannot: many queue pairs at once, and the control path. It runs on any
//! device, with both ends of each connection in this one thread.

#![forbid(unsafe_code)]

mod control;
mod rig;
mod scale;

use anyhow::{bail, Context, Result};
use rig::Rig;
use std::env;

const USAGE: &str = "\
Usage: ferro-measure DEVICE CASE

Prints a line of name, value and unit for each result. The cases:
  idle-qps [COUNT]        latency alone, and beside COUNT connected idle QPs (10000)
  active-qps [COUNT]      bandwidth of one QP, and of COUNT at once (1000)
  behind-bulk             time for a small write while another QP moves 1 GiB messages
  qp COUNT                time to create, connect and destroy each of COUNT QPs
  register BYTES [COUNT]  time to register and deregister each of COUNT regions (1)
  hold COUNT              keep COUNT connected QPs until the input ends";

fn report(name: &str, value: f64, unit: &str) {
    println!("{name}\t{value:.3}\t{unit}");
}

fn positive(text: &String) -> Result<usize> {
    let number = text.parse().ok().filter(|&number| number > 0);
    number.with_context(|| format!("{text:?} is not a positive number"))
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [device, case, numbers @ ..] = &arguments[..] else {
        bail!("a device and a case are needed\n{USAGE}");
    };
    let numbers = numbers.iter().map(positive).collect::<Result<Vec<_>>>()?;
    let rig = Rig::open(device)?;
    match (case.as_str(), &numbers[..]) {
        ("idle-qps", []) => scale::idle_qps(&rig, 10_000),
        ("idle-qps", &[count]) => scale::idle_qps(&rig, count),
        ("active-qps", []) => scale::active_qps(&rig, 1000),
        ("active-qps", &[count]) => scale::active_qps(&rig, count),
        ("behind-bulk", []) => scale::behind_bulk(&rig),
        ("hold", &[count]) => scale::hold(&rig, count),
        ("qp", &[count]) => control::queue_pairs(&rig, count),
        ("register", &[bytes]) => control::regions(&rig, bytes, 1),
        ("register", &[bytes, count]) => control::regions(&rig, bytes, count),
        _ => bail!("no case {case:?} takes {} numbers\n{USAGE}", numbers.len()),
    }
}

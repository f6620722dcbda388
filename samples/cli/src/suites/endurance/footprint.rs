// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How much memory the guests' kernels, a program in each, and the emulator hold.

use crate::cluster::{Cluster, Node};
use anyhow::{ensure, Context, Result};
use std::fs;

const PAGE_KIB: i64 = 4;

/// Allocators keep a little in hand, so each figure but the pinned pages may rise by this much. A
/// leak of 64 bytes a connection shows after 10,000.
const SLAB_SLACK_KIB: i64 = 512;
const HEAP_SLACK_KIB: i64 = 256;
/// A leaked page shows after 300.
const PAGES_SLACK_KIB: i64 = 1024;

struct Figure {
    name: String,
    kib: i64,
    slack: i64,
}

pub struct Footprint(Vec<Figure>);

/// Adds up the numbers that follow `name`, wherever it starts a line.
fn sum(text: &str, name: &str) -> Result<i64> {
    let value = |line: &str| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse::<i64>().ok())?
    };
    let values = text.lines().filter_map(value);
    values
        .reduce(|a, b| a + b)
        .with_context(|| format!("there is no {name} in:\n{text}"))
}

fn of_node(node: &Node, program: &str) -> Result<Vec<Figure>> {
    let text = node.shell(&format!(
        "status=/proc/$(pidof {program})/status
         echo 2 >/proc/sys/vm/drop_caches
         for cache in /sys/kernel/slab/*; do [ -L $cache ] || echo 1 >$cache/shrink; done
         echo 1 >/proc/sys/vm/stat_refresh
         cat $status /proc/meminfo /proc/zoneinfo; grep foll_pin /proc/vmstat"
    ))?;
    let read = |name| sum(&text, name);
    let pinned = read("nr_foll_pin_acquired")? - read("nr_foll_pin_released")?;
    // `count:` is the free pages that each CPU has in hand.
    let mut others = read("MemTotal:")? - read("count:")? * PAGE_KIB;
    for name in ["MemFree:", "Buffers:", "Cached:", "AnonPages:", "Slab:"] {
        others -= read(name)?;
    }
    let figures = [
        ("slab", read("SUnreclaim:")?, SLAB_SLACK_KIB),
        ("other kernel memory", others, PAGES_SLACK_KIB),
        ("pinned memory", pinned * PAGE_KIB, 0),
        ("locked-memory charge", read("VmPin:")?, 0),
        ("program", read("RssAnon:")?, HEAP_SLACK_KIB),
    ];
    let figure = |(name, kib, slack)| Figure {
        name: format!("{}'s {name}", node.name),
        kib,
        slack,
    };
    Ok(figures.map(figure).into())
}

impl Footprint {
    /// The guests first give back what they only cache.
    pub fn settled(cluster: &Cluster, program: &str) -> Result<Self> {
        let nodes = cluster.on_each(|node| of_node(node, program))?;
        let status = fs::read_to_string(format!("/proc/{}/status", cluster.emulator()?.pid()))?;
        let emulator = Figure {
            name: "the emulator".into(),
            kib: sum(&status, "RssAnon:")?,
            slack: HEAP_SLACK_KIB,
        };
        Ok(Self(
            nodes.into_iter().flatten().chain([emulator]).collect(),
        ))
    }

    /// Returns a table of the changes.
    pub fn is_no_larger_than(&self, before: &Self) -> Result<String> {
        let (mut lines, mut grown) = (Vec::new(), Vec::new());
        for (Figure { name, kib, slack }, before) in self.0.iter().zip(&before.0) {
            let growth = kib - before.kib;
            lines.push(format!("{name}: {kib} KiB ({growth:+})"));
            grown.extend((growth > *slack).then_some(name.as_str()));
        }
        let table = lines.join("\n");
        ensure!(grown.is_empty(), "{} grew:\n{table}", grown.join(" and "));
        Ok(table)
    }
}

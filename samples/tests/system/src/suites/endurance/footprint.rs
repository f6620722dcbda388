// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the guests' kernels, the program in each guest, the HCAs and the emulator hold.
//!
//! Objects, files, mappings, pinned pages and the program's heap are counted exactly, so a short
//! run shows any leak that recurs with each connection. The kernel's and the emulator's memory can
//! only be read roughly, and a small leak there needs the long run.

use super::PROGRAM;
use crate::support::emulator_resident_kib;
use anyhow::{ensure, Context, Result};
use ferro_cluster::{Cluster, Node, Running};
use ferro_control::Request;

const PAGE_KIB: i64 = 4;

/// Allocators cache some memory, so these figures may rise by this much. After 10,000 connections
/// a leak of 64 bytes each exceeds that.
const SLAB_SLACK_KIB: i64 = 512;
const RESIDENT_SLACK_KIB: i64 = 256;
/// A leak of a page exceeds this after 300 connections.
const PAGES_SLACK_KIB: i64 = 1024;
/// malloc may hand out a slightly larger block than it was asked for.
const HEAP_SLACK_BYTES: i64 = 256;

struct Figure {
    name: String,
    value: i64,
    /// How much it may rise.
    slack: i64,
}

pub struct Footprint(Vec<Figure>);

impl Footprint {
    /// `programs` has each node's `ferro-endure`, which must be between connections.
    pub fn take(cluster: &Cluster, programs: &mut [Running]) -> Result<Self> {
        let (mut footprint, emulator) = (Self(Vec::new()), cluster.emulator()?);
        let objects = emulator.ask(&Request::Objects)?;
        let states = cluster.on_each(read_state)?;
        for (node, program) in cluster.nodes.iter().zip(programs) {
            let state = format!("{}{}", states[node.index], program.request("heap")?);
            let objects = objects
                .lines()
                .nth(node.index)
                .context("a node is missing")?;
            footprint.add_memory(node, &state)?;
            footprint.add_objects(node, objects, &state)?;
        }
        let resident = emulator_resident_kib(cluster)?.try_into()?;
        footprint.add(
            "the emulator's resident KiB".into(),
            resident,
            RESIDENT_SLACK_KIB,
        );
        Ok(footprint)
    }

    fn add(&mut self, name: String, value: i64, slack: i64) {
        self.0.push(Figure { name, value, slack });
    }

    fn add_memory(&mut self, node: &Node, state: &str) -> Result<()> {
        let read = |name| sum(state, name);
        let pinned = read("nr_foll_pin_acquired")? - read("nr_foll_pin_released")?;
        // `count:` is the free pages that each CPU caches.
        let mut other = read("MemTotal:")? - read("count:")? * PAGE_KIB;
        for name in ["MemFree:", "Buffers:", "Cached:", "AnonPages:", "Slab:"] {
            other -= read(name)?;
        }
        let (heap, arena) = heap(state).context("the program did not report its heap")?;
        let mapped = read("VmSize:")? - read("VmStk:")? - arena / 1024;
        for (name, value, slack) in [
            ("slab KiB", read("SUnreclaim:")?, SLAB_SLACK_KIB),
            ("other kernel KiB", other, PAGES_SLACK_KIB),
            ("pinned pages", pinned, 0),
            ("KiB charged as locked", read("VmPin:")?, 0),
            (
                "program's resident KiB",
                read("RssAnon:")?,
                RESIDENT_SLACK_KIB,
            ),
            ("program's heap bytes", heap, HEAP_SLACK_BYTES),
            ("program's mapped KiB", mapped, 0),
            ("program's open files", read("files:")?, 0),
        ] {
            self.add(format!("{}'s {name}", node.name), value, slack);
        }
        Ok(())
    }

    fn add_objects(&mut self, node: &Node, in_hca: &str, state: &str) -> Result<()> {
        let in_hca = Vec::from_iter(in_hca.split(' ').filter_map(|word| word.split_once('=')));
        let in_kernel = state.lines().find_map(|line| line.split_once("ferro0: "));
        let words = Vec::from_iter(in_kernel.context("no RDMA resources")?.1.split_whitespace());
        let in_kernel = Vec::from_iter(words.chunks_exact(2).map(|pair| (pair[0], pair[1])));
        for (place, counts) in [("HCA", in_hca), ("kernel", in_kernel)] {
            ensure!(!counts.is_empty(), "no counts for {}'s {place}", node.name);
            // Multicast attachments are IPoIB's, which leaves and rejoins when a link flaps.
            for (kind, count) in counts
                .into_iter()
                .filter(|(kind, _)| *kind != "attachments")
            {
                self.add(
                    format!("{kind} in {}'s {place}", node.name),
                    count.parse()?,
                    0,
                );
            }
        }
        Ok(())
    }

    /// Fails if a figure has risen by more than its slack. Returns a table of the changes.
    pub fn check_growth(&self, before: &Self) -> Result<String> {
        let (mut table, mut leaks) = (Vec::new(), Vec::new());
        for (Figure { name, value, slack }, before) in self.0.iter().zip(&before.0) {
            let growth = value - before.value;
            table.push(format!("{name}: {value} ({growth:+})"));
            leaks.extend((growth > *slack).then(|| format!("{name} grew by {growth}")));
        }
        let table = table.join("\n");
        ensure!(leaks.is_empty(), "{}\n{table}", leaks.join("; "));
        Ok(table)
    }
}

/// Makes the kernel free its caches, and then reads its counts and those of the program.
fn read_state(node: &Node) -> Result<String> {
    node.shell(&format!(
        "process=/proc/$(pidof {PROGRAM})
         rdma resource show; set -- $process/fd/*; echo files: $#
         echo 2 >/proc/sys/vm/drop_caches
         for cache in /sys/kernel/slab/*; do [ -L $cache ] || echo 1 >$cache/shrink; done
         echo 1 >/proc/sys/vm/stat_refresh
         cat $process/status /proc/meminfo /proc/zoneinfo; grep foll_pin /proc/vmstat"
    ))
}

/// The bytes in use and the size of the arena, which the program reports on the last line.
fn heap(state: &str) -> Option<(i64, i64)> {
    let (in_use, arena) = state.lines().last()?.split_once(' ')?;
    in_use.parse().ok().zip(arena.parse().ok())
}

/// Adds up the numbers that follow `name`, wherever it starts a line.
fn sum(text: &str, name: &str) -> Result<i64> {
    let value = |line: &str| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse::<i64>().ok())?
    };
    let total = text.lines().filter_map(value).reduce(|a, b| a + b);
    total.with_context(|| format!("there is no {name} in:\n{text}"))
}

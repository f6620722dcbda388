// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The options that describe a fabric.

use crate::fault::{values, Nanos};
use crate::network::{LinkLayer, NODE_NUMBERS};
use crate::Shape;
use anyhow::{anyhow, ensure, Context, Result};
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::Args;
use ferro_topology::Topology;
use std::sync::{Arc, OnceLock};
use std::{fs::File, io::Read, num::NonZeroU64, path::PathBuf};

const MAX_TOPOLOGY_BYTES: usize = 64 << 20;
const MAX_DELAY: Nanos = 1_000_000_000;

/// `--link`, `--uplink` and `--first-node`.
#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(about = None, long_about = None)]
pub struct LinkArgs {
    /// The ports' link layer
    #[arg(
        long = "link",
        value_name = "LAYER",
        default_value = "ib",
        ignore_case = true
    )]
    pub layer: LinkLayer,
    /// RoCE: join the switch to this tap device, which you have made
    #[arg(long, value_name = "TAP")]
    pub uplink: Option<String>,
    /// RoCE: start node numbers and addresses at N, to keep two clusters apart
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub first_node: usize,
}

impl LinkArgs {
    /// RoCE, without an uplink.
    pub const ROCE: Self = Self {
        layer: LinkLayer::Roce,
        uplink: None,
        first_node: 0,
    };
}

/// `--topology`, `--adapter`, `--rate` and `--delay`.
#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(about = None, long_about = None)]
pub struct FabricArgs {
    /// InfiniBand: switches, adapters and cables, from ibnetdiscover or for ibsim [default: one switch]
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().map(TopologyFile::at))]
    pub topology: Option<TopologyFile>,
    /// Give the next node this adapter of the topology, by name or GUID; repeatable [default: the first]
    #[arg(long = "adapter", value_name = "NAME", requires = "topology")]
    pub adapters: Vec<String>,
    /// The data rate of the fastest links, such as 10Gb/s [default: unlimited]
    #[arg(long, value_name = "RATE", value_parser = rate, allow_hyphen_values = true)]
    pub rate: Option<NonZeroU64>,
    /// The delay of each link, such as 1ms; a packet crosses two or more [default: none]
    #[arg(long, value_name = "TIME", value_parser = delay, allow_hyphen_values = true)]
    pub delay: Option<Nanos>,
}

impl FabricArgs {
    /// Reads the topology, and checks that it goes with the other options.
    pub fn shape(&self, link: &LinkArgs, nodes: usize, ports: u8) -> Result<Shape> {
        let (is_roce, first_node) = (link.layer == LinkLayer::Roce, link.first_node);
        ensure!(
            is_roce || *link == LinkArgs::default(),
            "--uplink and --first-node need --link roce"
        );
        ensure!(
            first_node.saturating_add(nodes) <= NODE_NUMBERS,
            "--first-node {first_node} is too high for {nodes} nodes: their numbers end at {}",
            NODE_NUMBERS - 1
        );
        let Some(file) = &self.topology else {
            return Ok(match is_roce {
                true => Shape::roce(nodes, ports, first_node),
                false => Shape::new(nodes, ports),
            });
        };
        ensure!(!is_roce, "--topology needs InfiniBand; RoCE has one switch");
        ensure!(
            ports == 1,
            "--ports does not go with --topology, whose adapters have their own"
        );
        Ok(Shape::of(
            file.parse()?.place_guests(nodes, &self.adapters)?,
        ))
    }
}

/// A topology's file. It is read once, and only when needed, since it may be a pipe.
#[derive(Clone, Debug, PartialEq)]
pub struct TopologyFile {
    path: PathBuf,
    text: Arc<OnceLock<Result<String, String>>>,
}

impl TopologyFile {
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            text: Arc::default(),
        }
    }

    /// One that exists only in memory.
    pub fn with_text(text: impl ToString) -> Self {
        Self {
            path: "topology".into(),
            text: Arc::new(Ok(text.to_string()).into()),
        }
    }

    pub fn text(&self) -> Result<&str> {
        let read = || {
            let mut bytes = Vec::new();
            (File::open(&self.path)?.take(MAX_TOPOLOGY_BYTES as u64 + 1))
                .read_to_end(&mut bytes)?;
            ensure!(
                bytes.len() <= MAX_TOPOLOGY_BYTES,
                "it is longer than {} MiB",
                MAX_TOPOLOGY_BYTES >> 20
            );
            String::from_utf8(bytes).context("it is not UTF-8 text")
        };
        let text = (self.text).get_or_init(|| read().map_err(|error| format!("{error:#}")));
        (text.as_deref())
            .map_err(|cause| anyhow!("cannot read the topology {:?}: {cause}", self.path))
    }

    /// No adapter has a guest yet.
    pub fn parse(&self) -> Result<Topology> {
        Topology::parse(&self.path.to_string_lossy(), self.text()?)
    }
}

/// In bits per second.
fn rate(text: &str) -> Result<NonZeroU64> {
    let text = text.trim();
    ensure!(
        !text.trim_end_matches("/s").ends_with('B'),
        "a rate is in bits, as in 10Gb/s, and B stands for bytes"
    );
    let lower = text.to_lowercase();
    let bits = ["bit/s", "bits", "bit", "b/s", "bps", "b"];
    let bare = bits.iter().find_map(|unit| lower.strip_suffix(unit));
    let scaled = |(prefix, scale): (char, f64)| {
        let number = bare.unwrap_or(&lower).strip_suffix(prefix)?;
        Some(number.trim().parse::<f64>().ok()? * scale)
    };
    let scales = [('k', 1e3), ('m', 1e6), ('g', 1e9), ('t', 1e12)];
    let rate = scales.into_iter().find_map(scaled);
    (rate.filter(|rate| (1e6..=1e13).contains(rate)))
        .and_then(|rate| NonZeroU64::new(rate.round() as u64))
        .context("expected a rate from 1Mb/s to 10Tb/s, such as 10Gb/s or 100M")
}

fn delay(text: &str) -> Result<Nanos> {
    let delay = values::time("a delay", text).ok();
    (delay.filter(|&delay| delay <= MAX_DELAY))
        .context("expected a time of at most 1s in ns, us, ms or s, such as 1ms")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_read_as_people_type_them() {
        for text in [
            "2.5G",
            "2500m",
            "2.5 Gb/s",
            "2.5Gbps",
            "2.5GBIT",
            "2.5gbit/s",
        ] {
            assert_eq!(rate(text).unwrap().get(), 2_500_000_000, "{text}");
        }
        for text in ["10", "0G", "-1G", "nanG", "10GB/s", "10GB", "1e9T", "fast"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }
}

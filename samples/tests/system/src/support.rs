// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What several suites have in common.

pub mod caller;
pub mod checked;
pub mod opensm;
pub mod probe;
pub mod root;
pub mod service;
pub mod session;
pub mod tap;
pub mod traffic;
pub mod user;

use anyhow::{bail, ensure, Context, Result};
use ferro_cluster::{Cluster, Config, LinkArgs, Node, SubnetManager};
use ferro_control::Request;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fmt::Debug, fs, thread};

/// How long a change may take to show.
pub const TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Nodes with OpenSM and IPoIB, as `ferro run` has them by default.
pub fn managed(nodes: usize) -> Config {
    Config {
        nodes,
        ..Config::default()
    }
}

/// Nodes with active ports and no subnet manager, which are ready soonest.
pub fn static_subnet(nodes: usize) -> Config {
    Config {
        subnet_manager: SubnetManager::Static,
        ..managed(nodes)
    }
}

/// Nodes whose ports are Ethernet.
pub fn roce(nodes: usize) -> Config {
    Config {
        link: LinkArgs::ROCE,
        ..managed(nodes)
    }
}

/// Loads the driver as a user would, and waits for the ports.
pub fn load_driver(node: &Node) -> Result<()> {
    node.shell("modprobe ferro || { dmesg | tail -n 30; exit 1; }")?;
    node.run(["ferro-await", "--timeout=0", "port"]).map(drop)
}

/// How many objects of these kinds the node's HCA has.
pub fn objects_in_hca<const N: usize>(
    cluster: &Cluster,
    node: &Node,
    kinds: [&str; N],
) -> Result<[u64; N]> {
    let report = cluster.emulator()?.ask(&Request::Objects)?;
    let line = report
        .lines()
        .nth(node.index)
        .context("a node is missing")?;
    let mut counts = [0; N];
    for (count, kind) in counts.iter_mut().zip(kinds) {
        let value = line
            .split(' ')
            .find_map(|word| word.strip_prefix(kind)?.strip_prefix('='));
        *count = value
            .with_context(|| format!("no {kind} in {line}"))?
            .parse()?;
    }
    Ok(counts)
}

/// The emulator's own memory, which leaves out the guests'.
pub fn emulator_resident_kib(cluster: &Cluster) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", cluster.emulator()?.pid()))?;
    let mut words = status.split_whitespace();
    let kib = words.find(|&word| word == "RssAnon:").and(words.next());
    Ok(kib.context("no RssAnon")?.parse()?)
}

/// Runs a command in the root that must succeed, and returns its stdout.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|data| String::from_utf8_lossy(data));
    ensure!(
        output.status.success(),
        "{command:?}: {}\n{stdout}{stderr}",
        output.status
    );
    Ok(stdout.into_owned())
}

/// Repeats `check` until it succeeds, and returns its last error if it never does.
pub fn eventually<T>(mut check: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match check() {
            Err(_) if Instant::now() < deadline => thread::sleep(POLL_INTERVAL),
            result => return result.with_context(|| format!("even after {TIMEOUT:?}")),
        }
    }
}

pub fn ensure_eq<T: Debug + PartialEq>(actual: T, expected: T) -> Result<()> {
    ensure!(
        actual == expected,
        "got      {actual:?}\nexpected {expected:?}"
    );
    Ok(())
}

/// Fails unless `text` has these phrases, in this order.
pub fn contains_in_order(text: &str, phrases: &[&str]) -> Result<()> {
    let mut rest = text;
    for phrase in phrases {
        let Some((_, after)) = rest.split_once(phrase) else {
            bail!("{phrase:?} is missing, or out of order, in:\n{text}");
        };
        rest = after;
    }
    Ok(())
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Real programs under faults. The emulator's own tests have every kind and selector.

use super::{memory, storage};
use crate::harness::Harness;
use crate::support::caller::Caller;
use crate::support::service::{numbers, with_faults, COUNTERS};
use crate::support::traffic::Pair;
use crate::support::{contains_in_order, ensure_eq, eventually, managed};
use anyhow::{ensure, Context, Result};
use ferro_cluster::{Cluster, Config, Kernel, Node};
use std::fs;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(240);
const LOSSY_LINK: &str =
    "ferro-fault --seed 1 drop probability=5% duplicate probability=5% reorder probability=5%";
/// What `reconnect` sets: `timeout` 14, and `retry_cnt` 7.
const RETRY_MILLIS: u64 = 8 * (4096 << 14) / 1_000_000;

type Case = fn(&Cluster) -> Result<()>;

/// `migration` leaves a port for the subnet manager to bring up, and `fatal` kills a device, so
/// they come last.
const CASES: [(&str, Case); 11] = [
    ("storm/transfers", transfers),
    ("relaxed", relaxed),
    ("completion", completion),
    ("command", command),
    ("page-fault/delay", slow_page_fault),
    ("page-fault/fail", failed_page_fault),
    ("corrupt-broadcast", corrupt_broadcast),
    ("link-down", link_down),
    ("cm-reconnect", cm_reconnect),
    ("migration", migration),
    ("fatal", fatal),
];

/// Shared with the `explain` suite.
pub fn config() -> Config {
    Config {
        ports: 2,
        explain: true,
        ..managed(2)
    }
}

/// Calls `work` with the faults that the script `inject` gives on node1. All of them must fire.
fn with_firing<T>(
    cluster: &Cluster,
    inject: &str,
    work: impl FnOnce(&Node) -> Result<T>,
) -> Result<T> {
    let node = &cluster.nodes[1];
    let (value, report) = with_faults(node, inject, || work(node))?;
    ensure!(!report.contains("never fired"), "{report}");
    Ok(value)
}

fn transfers(cluster: &Cluster) -> Result<()> {
    let total = with_firing(cluster, LOSSY_LINK, |node| {
        for transport in ["RC", "XRC"] {
            Pair::checked(&transport.to_lowercase(), 1, &[100_001]).run(cluster)?;
            Pair::perftest("ib_write_bw", transport, 100, 20_000).run(cluster)?;
        }
        node.run(["reconnect"])
    })?;
    contains_in_order(&total, &["counted to 400"])?;
    let names = [
        "dropped_by_fault",
        "retransmissions",
        "duplicate_requests",
        "rx_sequence_naks",
    ];
    let node = &cluster.nodes[1];
    let counts = numbers(node, COUNTERS, names)?;
    let shown = node.run(["rdma", "statistic", "show", "link", "ferro0/1"])?;
    for (name, count) in names.into_iter().zip(counts) {
        let value = shown
            .split_whitespace()
            .skip_while(|&word| word != name)
            .nth(1);
        ensure!(
            count > 0 && value.is_some_and(|value| value != "0"),
            "{name} is {count}:\n{shown}"
        );
    }
    Ok(())
}

fn nvme(cluster: &Cluster) -> Result<()> {
    storage::attach_disk(cluster)?;
    with_firing(cluster, LOSSY_LINK, |node| {
        node.shell(
            "fio --name=check --filename=/dev/nvme0n1 --size=2M --direct=1 --ioengine=libaio \
             --iodepth=16 --rw=randwrite --bs=32k --verify=crc32c --verify_fatal=1 \
             --verify_state_save=0",
        )
    })?;
    storage::detach_disk(cluster)
}

fn relaxed(cluster: &Cluster) -> Result<()> {
    with_firing(cluster, "ferro-fault relax time=5ms", |node| {
        let caught = node.start(["relaxed_flag", "relaxed"])?.wait(TIMEOUT)?;
        contains_in_order(&caught.stderr, &["the flag cannot be trusted"])?;
        contains_in_order(&node.run(["relaxed_flag", "ordinary"])?, &["in 0 of 250"])
    })
}

fn completion(cluster: &Cluster) -> Result<()> {
    let inject = "ferro-fault complete opcode=fetch-add nth=11 status=rem_access_err";
    let output = with_firing(cluster, inject, |node| node.run(["reconnect"]))?;
    contains_in_order(
        &output,
        &[
            "REM_ACCESS_ERR",
            "5 of the 5 after it flushed",
            "400 on connection 2",
        ],
    )
}

fn command(cluster: &Cluster) -> Result<()> {
    let inject = "ferro-fault fail-command node=1 command=create-qp nth=2";
    let refused = with_firing(cluster, inject, |node| {
        node.start(["reconnect"])?.wait(TIMEOUT)
    })?;
    contains_in_order(
        &refused.stderr,
        &["ferro: ibv_create_qp: Cannot allocate memory"],
    )
}

fn slow_page_fault(cluster: &Cluster) -> Result<()> {
    cluster.sync_log().1?;
    let inject = "ferro-fault delay-page-fault node=0 time=2500ms count=1";
    with_firing(cluster, inject, |_| {
        memory::perftest(cluster, "ib_write_bw")
    })?;
    let log = cluster.sync_log().0.join("\n");
    contains_in_order(
        &log,
        &["for a page fault to write 0x", "which a fault delays"],
    )
}

fn failed_page_fault(cluster: &Cluster) -> Result<()> {
    cluster.sync_log().1?;
    let inject = "ferro-fault fail-page-fault node=1";
    let result = with_firing(cluster, inject, |_| {
        Ok(memory::perftest(cluster, "ib_write_bw"))
    })?;
    let error = result.err().context("perftest saw no failure")?;
    contains_in_order(&format!("{error:#}"), &["Failed status 4"])?;
    let log = cluster.sync_log().0.join("\n");
    contains_in_order(
        &log,
        &["LOC_PROT_ERR", "failed: a fault chose this outcome"],
    )
}

fn corrupt_broadcast(cluster: &Cluster) -> Result<()> {
    let port = "/sys/class/infiniband/ferro0/ports/1";
    let errors = || numbers(&cluster.nodes[0], port, ["counters/port_rcv_errors"]);
    let [before] = errors()?;
    with_firing(
        cluster,
        "ferro-fault corrupt node=1 port=1 transport=ud count=3 crc=bad",
        |node| node.shell("ping -b -c 4 -i 0.01 -W 0.01 198.51.100.255 || :"),
    )?;
    ensure_eq(errors()?, [before + 3])
}

/// The manual's recipe. The link stays down for longer than rdma_cm's QPs retry.
fn cm_reconnect(cluster: &Cluster) -> Result<()> {
    let rping = "rping -a node0-ib -p 7310 -C 100 -V";
    let _server = cluster.nodes[0].start(["sh", "-c", &format!("{rping} -s -P")])?;
    cluster.nodes[0].run(["ferro-await", "cm-listener", "7310"])?;
    let inject = "ferro-fault link-down node=1 port=1 owner=user nth=50 time=20s";
    let client = format!("until {rping} -c 2>&1; do ferro-await ipoib; echo again; done");
    let output = with_firing(cluster, inject, |node| {
        let output = node.shell(&client)?;
        node.shell("ferro-await ipoib").map(|_| output)
    })?;
    contains_in_order(&output, &["cq completion failed status 12", "again"])
}

/// A busy host lengthens the wait, so only the emulator's own tests check its upper bound.
fn link_down(cluster: &Cluster) -> Result<()> {
    let inject = "ferro-fault link-down node=1 opcode=fetch-add nth=9 time=3s";
    let output = with_firing(cluster, inject, |node| node.run(["reconnect"]))?;
    contains_in_order(
        &output,
        &[
            "RETRY_EXC_ERR after",
            "7 of the 7 after it flushed",
            "400 on connection 2",
        ],
    )?;
    let millis: u64 = output.split(' ').nth(2).context("no time")?.parse()?;
    ensure!(millis >= RETRY_MILLIS, "it gave up too soon: {output}");
    Ok(())
}

fn migration(cluster: &Cluster) -> Result<()> {
    let inject = "ferro-fault link-down node=1 port=1 opcode=fetch-add nth=100";
    let output = with_firing(cluster, inject, |node| {
        node.run(["reconnect", "--alternate"])
    })?;
    ensure_eq(
        output.trim(),
        "counted to 400 on connection 1, ending on port 2",
    )
}

fn fatal(cluster: &Cluster) -> Result<()> {
    with_firing(cluster, "ferro-fault fatal node=1", |node| {
        let wait = "until dmesg | grep -q 'giving up on the device'; do sleep 0.1; done";
        node.shell(wait)?;
        eventually(|| contains_in_order(&node.run(["rdma", "link"])?, &["state DOWN"; 2]))?;
        contains_in_order(&node.run(["ibstat"])?, &["State: Down"; 2])?;
        contains_in_order(
            &node.shell("! ibv_devinfo 2>&1")?,
            &["the device has failed"],
        )
    })
}

fn one_seed_twice(caller: &Caller) -> Result<()> {
    let plan = "version = 1\nseed = 7\n[[fault]]\nkind = 'drop'\nprobability = 0.03\n";
    fs::write(caller.file("plan.toml"), plan)?;
    let run = |faults: &[&str], rnr, status| -> Result<String> {
        let rest = ["--fault", rnr, "--sm", "static", "reconnect"];
        let finished = caller.run(&[faults, &rest].concat(), b"")?;
        Ok(finished.with_status(status)?.stderr)
    };
    let first = run(&["--faults", "plan.toml"], "rnr optional=yes", 0)?;
    contains_in_order(
        &first,
        &[
            "fault seed 7",
            ") hit node0 QP",
            " times, ",
            "warning: fault 2 (rnr optional=yes) never fired",
        ],
    )?;
    ensure_eq(first.matches("fault seed").count(), 1)?;
    let error = "ferro: fault 2 (rnr) had to fire; check its selectors, or give it optional=yes\n";
    ensure_eq(
        run(
            &["--seed", "7", "--fault", "drop probability=0.03"],
            "rnr",
            125,
        )?,
        first.replace(" optional=yes", "") + error,
    )
}

fn refusals(caller: &Caller) -> Result<()> {
    fs::write(
        caller.file("bad.toml"),
        "version = 1\n[[fault]]\nkind = 'lose'\n",
    )?;
    fs::write(caller.file("old.pcap"), "kept")?;
    for (arguments, text) in [
        (
            ["--faults", "bad.toml"],
            "\"bad.toml\", line 3: the kind is one of drop, duplicate",
        ),
        (
            ["--faults", "none.toml"],
            "cannot read the plan \"none.toml\"",
        ),
        (["--fault", "drop node=1"], "node can only be 0"),
        (["--seed", "x"], "the seed is a whole number"),
        (["--control", "bad.toml"], "exists, and is no socket"),
    ] {
        let rest = ["--verbose", "--capture", "old.pcap", "true"];
        let finished = caller
            .run(&[&arguments[..], &rest].concat(), b"")?
            .with_status(125)?;
        ensure!(
            finished.stderr.lines().count() == 1,
            "a guest has booted:\n{}",
            finished.stderr
        );
        finished.stderr_contains(text)?;
    }
    ensure_eq(
        fs::read_to_string(caller.file("old.pcap"))?.as_str(),
        "kept",
    )
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    for (name, case) in CASES {
        harness.guest_case(name, &config(), case);
    }
    harness.shut_down();
    for (name, case) in [
        ("run/refusals", refusals as fn(&Caller) -> _),
        ("run/seed", one_seed_twice),
    ] {
        harness.case(name, |harness| {
            harness.build(&Kernel::Stock)?;
            case(&Caller::new()?)
        });
    }
    Ok(())
}

pub fn soak(harness: &mut Harness) -> Result<()> {
    harness.guest_case("storm/nvme", &config(), nvme);
    Ok(())
}

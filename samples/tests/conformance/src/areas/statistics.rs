// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Counters for QPs, as `rdma statistic qp` binds and shows them.

use super::prelude::*;
use crate::rdma_tool::{numbers, rdma};
use std::fs;

tests! {
    manual,
    automatic,
}

const BYTES: [&str; 2] = ["tx_bytes", "rx_bytes"];

fn link(dev: &Device) -> Result<String> {
    dev.require_ferro()?;
    Ok(format!("link {}/1", dev.context.name()))
}

/// What the port has sent and received, which includes what its counter sets have counted.
fn totals(dev: &Device) -> Result<[u64; 2]> {
    Ok(numbers(
        &rdma(&format!("statistic show {}", link(dev)?))?,
        BYTES,
    ))
}

/// The QP's set. The tool's `lqpn` filter would hide a set that has other QPs too.
fn shown(dev: &Device, qp: &Qp) -> Result<String> {
    let text = rdma(&format!("statistic qp show {}", link(dev)?))?;
    let has_qp = |set: &&str| {
        let (_, members) = set.split_once("LQPN:").unwrap_or_default();
        let mut numbers = members.split(|c: char| !c.is_ascii_digit());
        numbers.any(|number| number.parse() == Ok(qp.number()))
    };
    let set = text.split("link ferro").find(has_qp);
    Ok(set.unwrap_or_else(|| panic!("no set in:\n{text}")).into())
}

fn manual(dev: &Device) -> Result {
    let (link, pair, other) = (link(dev)?, dev.pair()?, dev.pair()?);
    let before = totals(dev)?;
    pair.check(Transfer::Write, 1);
    rdma(&format!(
        "statistic qp bind {link} lqpn {}",
        pair.requester.number()
    ))?;
    pair.check(Transfer::Write, 20);
    other.check(Transfer::Write, 300);
    let text = shown(dev, &pair.requester)?;
    assert_eq!(numbers(&text, BYTES), [20, 0]);

    let [set] = numbers(&text, ["cntn"]);
    rdma(&format!(
        "statistic qp bind {link} lqpn {} cntn {set}",
        other.responder.number()
    ))?;
    rdma(&format!(
        "statistic qp unbind {link} cntn {set} lqpn {}",
        pair.requester.number()
    ))?;
    pair.check(Transfer::Write, 4000);
    other.check(Transfer::Write, 10_000);
    assert_eq!(numbers(&shown(dev, &other.responder)?, BYTES), [20, 10_000]);

    drop(other);
    assert_eq!(rdma(&format!("statistic qp show {link}"))?, "");
    assert_eq!(totals(dev)?, before.map(|bytes| bytes + 14_321));
    let file = dev.context.sysfs().join("ports/1/hw_counters/tx_bytes");
    assert_eq!(
        fs::read_to_string(file)?.trim().parse(),
        Ok(before[0] + 14_321)
    );
    Ok(())
}

/// Turns the automatic mode off when it drops.
struct AutomaticMode(String);

impl Drop for AutomaticMode {
    fn drop(&mut self) {
        rdma(&format!("statistic qp set {} auto off", self.0)).unwrap();
    }
}

fn automatic(dev: &Device) -> Result {
    let mode = AutomaticMode(link(dev)?);
    rdma(&format!("statistic qp set {} auto type,pid on", mode.0))?;
    let datagrams = Device {
        kind: QpType::UD,
        ..dev.clone()
    };
    let pairs = [dev.pair()?, dev.pair()?, datagrams.pair()?];
    for (pair, len) in pairs.iter().zip([1, 20, 300]) {
        pair.check(Transfer::Send, len);
    }
    assert_eq!(numbers(&shown(dev, &pairs[0].requester)?, BYTES), [21, 21]);
    assert_eq!(
        numbers(&shown(dev, &pairs[2].responder)?, BYTES),
        [300, 300]
    );
    Ok(())
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Counters for QPs, as `rdma statistic qp` binds and shows them.

use super::prelude::*;
use crate::rdma_tool::{numbers, rdma};
use ferro_verbs::process::Child;
use std::{
    fs,
    io::{Read, Write},
    os::unix::net::UnixStream,
};

tests! {
    manual,
    automatic,
    two_callers_bind_a_qp_once,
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

/// The move to INIT binds it, and ib_core lets two callers make that at once.
fn two_callers_bind_a_qp_once(dev: &Device) -> Result {
    let (mode, cq) = (AutomaticMode(link(dev)?), dev.context.create_cq(1)?);
    rdma(&format!("statistic qp set {} auto type on", mode.0))?;
    let attr = QpAttr::towards(dev.context.address(1)?.loopback(), 0).to(State::INIT);
    let qps = (0..100).map(|_| dev.pd.create_qp(QpInit::new(QpType::RC, &cq, 1)));
    let qps = qps.collect::<ferro_verbs::Result<Vec<_>>>()?;
    let race = |mut other: &UnixStream| {
        for qp in &qps {
            other.write_all(&[0]).unwrap();
            other.read_exact(&mut [0]).unwrap();
            // The loser's mask no longer suits the QP's state.
            let _ = qp.modify(attr, Mask::required(QpType::RC, State::INIT));
        }
        0
    };
    let (ours, theirs) = UnixStream::pair()?;
    let mut child = Child::fork(|| race(&theirs))?;
    race(&ours);
    assert!(child
        .wait(deadline())?
        .is_some_and(|status| status.success()));
    shown(dev, &qps[0])?;
    drop(qps);
    assert_eq!(rdma(&format!("statistic qp show {}", mode.0))?, "");
    Ok(())
}

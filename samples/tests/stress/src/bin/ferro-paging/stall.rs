// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Page faults that do not end by themselves.

use crate::{pause, ON_DEMAND};
use anyhow::{ensure, Result};
use ferro_stress::{
    loopback::{ensure_same_bytes, next_success, wait_for, Loopback},
    user_faults::UserFaults,
};
use ferro_verbs::{pattern, Destination, EventType, Memory, Op, QpInit, QpType, SendWr, PAGE};
use std::time::Duration;

pub fn run() -> Result<()> {
    let loopback = Loopback::open()?;
    let region = loopback
        .pd
        .register(&Memory::sparse(3 * PAGE)?, ON_DEMAND)?;
    let faults = UserFaults::of(&region.slice(0, PAGE))?;
    let stuck = loopback.self_connected_qp(QpType::RC)?;
    let write = Op::Write(region.at(PAGE));
    stuck.post_send(&[SendWr::new(
        write,
        region.sge(0, 8),
        &Destination::Connected,
    )])?;
    faults.expect(0)?;

    // Another QP still gets the same region's pages, and the process can still take them.
    let (other, bytes) = (
        loopback.self_connected_qp(QpType::RC)?,
        pattern::bytes(PAGE, 1),
    );
    for _ in 0..2 {
        region.slice(2 * PAGE, PAGE).discard()?;
        loopback.write_page(&other, region.at(2 * PAGE), &bytes)?;
        ensure_same_bytes(&region.read(2 * PAGE, PAGE), &bytes)?;
    }
    ensure!(loopback.cq.poll()?.is_none(), "the stuck request completed");
    pause("stalled")?;

    wait_for("DEVICE_FATAL", || {
        let event = loopback.context.next_event(Duration::ZERO)?;
        Ok(event.filter(|event| event.kind() == EventType::DEVICE_FATAL))
    })?;
    println!("lost the device");
    Ok(())
}

pub fn flood(count: usize) -> Result<()> {
    let loopback = Loopback::open()?;
    let cq = loopback.context.create_cq(count as u32)?;
    let region = loopback.pd.register(&Memory::sparse(PAGE)?, ON_DEMAND)?;
    let faults = UserFaults::of(&region)?;
    let write = [SendWr::new(
        Op::Write(region.at(8)),
        region.sge(0, 8),
        &Destination::Connected,
    )];
    let stall = |_| {
        let qp =
            loopback.connect_to_self(loopback.pd.create_qp(QpInit::new(QpType::RC, &cq, 1))?)?;
        qp.post_send(&write)?;
        Ok(qp)
    };
    let _qps = (0..count).map(stall).collect::<Result<Vec<_>>>()?;
    pause("stalled")?;
    drop(faults);
    (0..count).try_for_each(|_| next_success(&cq).map(drop))
}

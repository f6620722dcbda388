// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Producer and consumer indices that are out of range.

use crate::{
    raw::{RawContext, DEPTH},
    CaseConfig,
};
use anyhow::{ensure, Context, Result};
use ferro_abi::{completion::Queue, ring::Word};
use ferro_stress::loopback::wait_for;
use ferro_verbs::{Element, EventType, QpType, State};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Sends,
    Receives,
    Shared,
    Completions,
}

pub fn out_of_range(_: &CaseConfig) -> Result<String> {
    use Target::*;
    let raw = RawContext::new()?;
    let cases = [
        (Sends, DEPTH + 1),
        (Sends, u32::MAX),
        (Receives, DEPTH + 1),
        (Receives, 1 << 31),
        (Shared, DEPTH + 1),
        (Shared, u32::MAX),
        (Completions, 1),
        (Completions, 1 << 31),
    ];
    for (target, index) in cases {
        fails_alone(&raw, target, index).with_context(|| format!("{target:?} at {index}"))?;
    }
    device_words_are_not_read(&raw)?;
    raw.check_health()?;
    Ok(format!("{} queues failed", cases.len()))
}

fn fails_alone(raw: &RawContext, target: Target, index: u32) -> Result<()> {
    let (a, b) = raw.pair(QpType::RC, target == Target::Shared)?;
    b.receives.post(&raw.plain_receive());
    let (end, ring, event) = match (target, &b.srq) {
        (Target::Sends, _) => (&a, &a.sends, (EventType::QP_FATAL, a.qp.element())),
        (Target::Completions, _) => (&a, &a.completions, (EventType::CQ_ERR, a.cq.element())),
        (_, Some(srq)) => (&b, &b.receives, (EventType::SRQ_ERR, srq.element())),
        (_, None) => (&b, &b.receives, (EventType::QP_FATAL, b.qp.element())),
    };
    ring.store(Word::SoftwareIndex, index);
    match target {
        Target::Sends => raw.doorbell.ring(a.qp.number()),
        _ => raw.send(&a, &raw.plain_send()),
    }
    await_event(raw, event)?;
    let state = end.qp.state()?;
    ensure!(state == State::ERR, "the QP is in {state:?}");
    Ok(())
}

fn await_event(raw: &RawContext, wanted: (EventType, Element)) -> Result<()> {
    wait_for(&format!("{:?}", wanted.0), || {
        let event = raw
            .loopback
            .context
            .next_event(Duration::from_millis(100))?;
        let event = event.map(|event| (event.kind(), event.element()));
        Ok((event == Some(wanted)).then_some(()))
    })
}

/// The device must not trust the ring's copy of its own index.
fn device_words_are_not_read(raw: &RawContext) -> Result<()> {
    let (a, b) = raw.pair(QpType::RC, false)?;
    for ring in [&a.sends, &b.receives, &b.completions] {
        ring.store(Word::DeviceIndex, 0xdead_beef);
        ring.store(Word::DoorbellOff, u32::MAX);
    }
    b.receives.post(&raw.plain_receive());
    raw.send(&a, &raw.plain_send());
    let completion = a.completion(Queue::Send)?;
    ensure!(completion.status == 0, "{completion:?}");
    let indices = [a.sends, b.receives, b.completions].map(|ring| ring.load(Word::DeviceIndex));
    ensure!(indices == [1; 3], "the device's indices are {indices:?}");
    Ok(())
}

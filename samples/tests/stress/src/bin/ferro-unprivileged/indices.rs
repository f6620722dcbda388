// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Control words that no sound ring has.

use crate::{
    raw::{User, DEPTH},
    Setting,
};
use anyhow::{ensure, Context, Result};
use ferro_abi::{completion::Queue, ring::Word};
use ferro_stress::loopback::wait_for;
use ferro_verbs::{Element, EventType, QpType, State};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Sends,
    Receives,
    Shared,
    Completions,
}

pub fn wild(_: &Setting) -> Result<String> {
    use Victim::*;
    let user = User::new()?;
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
    for (victim, index) in cases {
        fails_alone(&user, victim, index).with_context(|| format!("{victim:?} at {index}"))?;
    }
    device_words_are_not_read(&user)?;
    user.is_sound()?;
    Ok(format!("{} queues failed", cases.len()))
}

fn fails_alone(user: &User, victim: Victim, index: u32) -> Result<()> {
    let (a, b) = user.pair(QpType::RC, victim == Victim::Shared)?;
    b.receives.post(&user.plain_receive());
    let (end, ring, event) = match (victim, &b.srq) {
        (Victim::Sends, _) => (&a, &a.sends, (EventType::QP_FATAL, a.qp.element())),
        (Victim::Completions, _) => (&a, &a.completions, (EventType::CQ_ERR, a.cq.element())),
        (_, Some(srq)) => (&b, &b.receives, (EventType::SRQ_ERR, srq.element())),
        (_, None) => (&b, &b.receives, (EventType::QP_FATAL, b.qp.element())),
    };
    ring.store(Word::SoftwareIndex, index);
    match victim {
        Victim::Sends => user.doorbell.ring(a.qp.number()),
        _ => user.send(&a, &user.plain_send()),
    }
    await_event(user, event)?;
    let state = end.qp.state()?;
    ensure!(state == State::ERR, "the QP is in {state:?}");
    Ok(())
}

fn await_event(user: &User, wanted: (EventType, Element)) -> Result<()> {
    wait_for(&format!("{:?}", wanted.0), || {
        let event = user.rig.context.next_event(Duration::from_millis(100))?;
        let event = event.map(|event| (event.kind(), event.element()));
        Ok((event == Some(wanted)).then_some(()))
    })
}

/// The device keeps its own indices to itself.
fn device_words_are_not_read(user: &User) -> Result<()> {
    let (a, b) = user.pair(QpType::RC, false)?;
    for ring in [&a.sends, &b.receives, &b.completions] {
        ring.store(Word::DeviceIndex, 0xdead_beef);
        ring.store(Word::DoorbellOff, u32::MAX);
    }
    b.receives.post(&user.plain_receive());
    user.send(&a, &user.plain_send());
    let completion = a.completion(Queue::Send)?;
    ensure!(completion.status == 0, "{completion:?}");
    let indices = [a.sends, b.receives, b.completions].map(|ring| ring.load(Word::DeviceIndex));
    ensure!(indices == [1; 3], "the device's indices are {indices:?}");
    Ok(())
}

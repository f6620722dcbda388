// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The doorbell page: floods, other contexts' pages and numbers, and use after destruction.

use crate::{
    raw::{header, send_wqe, Doorbell, RawContext, RawRing},
    CaseConfig,
};
use anyhow::{ensure, Result};
use ferro_abi::{
    ring::Word,
    work::{Remote, SendOpcode},
};
use ferro_verbs::{Context, Memory, QpType, PAGE};

/// If any of these writes counted as the bystander's doorbell, its parked WQE would execute.
pub fn flood(config: &CaseConfig) -> Result<String> {
    let mut raw = RawContext::new()?;
    let context = &raw.loopback.context;
    for (offset, bytes) in [(0, 2 * PAGE), (PAGE as u64, PAGE), (1 << 32, PAGE)] {
        let mapped = Doorbell::map(context, offset, bytes);
        ensure!(mapped.is_err(), "{bytes} bytes at {offset} were mapped");
    }
    ensure!(raw.doorbell.grow().is_err(), "the mapping grew");

    let own = raw.loopback.self_connected_qp(QpType::RC)?;
    let parked = config.bystander.parked_qpn;
    let mut random = fastrand::Rng::with_seed(config.seed);
    let writes = if config.is_long { 2_000_000 } else { 20_000 };
    for count in 0..writes {
        let (page, offset, noise) = (&raw.doorbell, random.usize(..PAGE), random.u64(..));
        match random.u8(..8) {
            0 => page.ring(own.number()),
            1 => page.ring(parked),
            2 => page.ring(parked | ((noise as u32) << 24)),
            // The kernel's QPs, and the rest of the bystander's.
            3 => page.ring(parked.wrapping_add_signed(random.i32(-64..64))),
            4 => page.ring(noise as u32),
            5 => page.write(offset, parked),
            6 => page.write(offset % 16, noise),
            _ => page.write(offset % 16, noise as u8),
        }
        if count % 1000 == 0 {
            raw.loopback.echo(&own, None)?;
        }
    }
    raw.check_health()?;
    Ok(format!("{writes} writes"))
}

pub fn after_destroy(config: &CaseConfig) -> Result<String> {
    let raw = RawContext::new()?;
    let (a, b) = raw.pair(QpType::RC, true)?;
    let (numbers, sends) = ([a.qp.number(), b.qp.number()], a.sends.clone());
    let rings = [&a.sends, &a.completions, &b.receives, &b.completions].map(RawRing::clone);
    raw.own.write(0, &[0x55; 64]);
    let target = Remote {
        address: raw.own.at(PAGE).addr,
        key: raw.own.lkey(),
        ..Default::default()
    };
    let write = send_wqe(header(SendOpcode::Write, target), &[raw.sge(0, 64)]);
    raw.send(&a, &write);
    a.completion(ferro_abi::completion::Queue::Send)?;
    ensure!(raw.own.read(PAGE, 64) == [0x55; 64], "the write is unsound");
    drop((a, b));

    raw.own.write(PAGE, &[0; 64]);
    let mut watched = Vec::from_iter(rings.iter().map(|ring| ring.memory.clone()));
    watched.push(Memory::clone(&raw.own));
    // The device handles earlier doorbells before it answers a command.
    let other_context = Context::open(None)?;
    let touch = |doorbell: &Doorbell| {
        sends.post(&write);
        rings[1].store(Word::ArmAny, 7);
        let before = Vec::from_iter(watched.iter().map(Memory::to_vec));
        for qpn in [numbers[0], numbers[1], config.bystander.parked_qpn] {
            doorbell.ring(qpn);
        }
        other_context.port(1)?;
        let is_same = watched.iter().map(Memory::to_vec).eq(before);
        ensure!(is_same, "the device wrote for a QP that is gone");
        Ok(())
    };
    touch(&raw.doorbell)?;

    // The mapping keeps the context alive, so that a new context cannot get its page.
    let stale = Doorbell::of(&raw.loopback.context)?;
    drop(raw);
    let successor = RawContext::new()?;
    let (a, b) = successor.pair(QpType::RC, false)?;
    other_context.port(1)?;
    b.receives.post(&successor.plain_receive());
    a.sends.post(&successor.plain_send());
    stale.ring(a.qp.number());
    touch(&stale)?;
    let is_idle = a.sends.load(Word::DeviceIndex) == 0;
    ensure!(is_idle, "a closed context's page rang for a new one");
    successor.check_health()?;
    Ok("nothing moved".into())
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The doorbell page: floods, other contexts' pages and numbers, and use after destruction.

use crate::{
    raw::{header, send_entry, Doorbell, RawRing, User},
    Setting,
};
use anyhow::{ensure, Result};
use ferro_abi::{
    ring::Word,
    work::{Remote, SendOpcode},
};
use ferro_verbs::{Context, Memory, QpType, PAGE};

/// The bystander has a request that the device would find if any of these counted for its QP.
pub fn flood(setting: &Setting) -> Result<String> {
    let mut user = User::new()?;
    let context = &user.rig.context;
    for (offset, bytes) in [(0, 2 * PAGE), (PAGE as u64, PAGE), (1 << 32, PAGE)] {
        let mapped = Doorbell::map(context, offset, bytes);
        ensure!(mapped.is_err(), "{bytes} bytes at {offset} were mapped");
    }
    ensure!(user.doorbell.grow().is_err(), "the mapping grew");

    let own = user.rig.looped_qp(QpType::RC)?;
    let parked = setting.bystander.parked_qpn;
    let mut random = fastrand::Rng::with_seed(setting.seed);
    let writes = if setting.is_long { 2_000_000 } else { 20_000 };
    for count in 0..writes {
        let (page, offset, noise) = (&user.doorbell, random.usize(..PAGE), random.u64(..));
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
            user.rig.echo(&own, None)?;
        }
    }
    user.is_sound()?;
    Ok(format!("{writes} writes"))
}

pub fn after_destroy(setting: &Setting) -> Result<String> {
    let user = User::new()?;
    let (a, b) = user.pair(QpType::RC, true)?;
    let (numbers, sends) = ([a.qp.number(), b.qp.number()], a.sends.clone());
    let rings = [&a.sends, &a.completions, &b.receives, &b.completions].map(RawRing::clone);
    user.own.write(0, &[0x55; 64]);
    let target = Remote {
        address: user.own.at(PAGE).addr,
        key: user.own.lkey(),
        ..Default::default()
    };
    let write = send_entry(header(SendOpcode::Write, target), &[user.sge(0, 64)]);
    user.send(&a, &write);
    a.completion(ferro_abi::completion::Queue::Send)?;
    ensure!(
        user.own.read(PAGE, 64) == [0x55; 64],
        "the write is unsound"
    );
    drop((a, b));

    user.own.write(PAGE, &[0; 64]);
    let mut watched = Vec::from_iter(rings.iter().map(|ring| ring.memory.clone()));
    watched.push(Memory::clone(&user.own));
    // A command waits for the doorbells before it.
    let witness = Context::open(None)?;
    let touch = |doorbell: &Doorbell| {
        sends.post(&write);
        rings[1].store(Word::ArmAny, 7);
        let before = Vec::from_iter(watched.iter().map(Memory::to_vec));
        for qpn in [numbers[0], numbers[1], setting.bystander.parked_qpn] {
            doorbell.ring(qpn);
        }
        witness.port(1)?;
        let is_same = watched.iter().map(Memory::to_vec).eq(before);
        ensure!(is_same, "the device wrote for a QP that is gone");
        Ok(())
    };
    touch(&user.doorbell)?;

    // The mapping keeps the context, so that its page cannot go to a new one.
    let stale = Doorbell::of(&user.rig.context)?;
    drop(user);
    let heir = User::new()?;
    let (a, b) = heir.pair(QpType::RC, false)?;
    witness.port(1)?;
    b.receives.post(&heir.plain_receive());
    a.sends.post(&heir.plain_send());
    stale.ring(a.qp.number());
    touch(&stale)?;
    let is_idle = a.sends.load(Word::DeviceIndex) == 0;
    ensure!(is_idle, "a closed context's page rang for a new one");
    heir.is_sound()?;
    Ok("nothing moved".into())
}

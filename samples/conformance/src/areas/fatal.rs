// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The death of the device. It takes every user's objects with it, so it is tested last.

use super::prelude::*;
use crate::control::{await_port, Control};

tests! {
    reset_and_recover,
}

/// `IBV_PORT_SM`.
const IS_MANAGER: u32 = 1 << 1;

fn reset_and_recover(rig: &Rig) -> Result {
    let control = Control::of(rig)?;
    let (link, _) = super::srq::with_srq(rig)?;
    link.post(&[link.send_wr(1, 8)])?;
    let hosts_manager = rig.context.port(1)?.port_cap_flags & IS_MANAGER != 0;
    control.reset()?;

    // The objects must still go away, and the device must come back whatever else fails.
    let event = rig
        .context
        .next_event(deadline())?
        .map(|event| event.kind());
    let created = rig.context.create_cq(1).is_ok();
    let moved = link.requester.set_state(State::ERR);
    drop(link);
    let name = control.rebind()?;
    assert_eq!((event, created), (Some(EventType::DEVICE_FATAL), false));
    moved?;

    // The old context is disassociated, and could no longer destroy its domain.
    std::mem::forget(rig.clone());
    let context = Context::open(Some(&name))?;
    if hosts_manager {
        println!("the subnet manager lost its port with the device, and must be restarted");
        await_port(&context, 1, PortState::INIT);
        Rig::open(&name, rig.kind)?
            .link()?
            .expect_states(State::RTS, State::RTS);
    } else {
        await_port(&context, 1, PortState::ACTIVE);
        Rig::open(&name, rig.kind)?.link()?.check_alive();
    }
    Ok(())
}

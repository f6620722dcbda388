// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The death of the device. It takes every user's objects with it, so it is tested last.

use super::prelude::*;
use crate::control::{await_port, Control};

tests! {
    reset_and_recover,
    removal_ends_polling,
}

/// `IBV_PORT_SM`.
const IS_MANAGER: u32 = 1 << 1;

/// Whether the port has no subnet manager, or will lose it with the device.
fn will_stay_cold(rig: &Rig) -> Result<bool> {
    let port = rig.context.port(1)?;
    Ok(port.port_cap_flags & IS_MANAGER != 0 || port.state != PortState::ACTIVE.0)
}

fn reset_and_recover(rig: &Rig) -> Result {
    let control = Control::of(rig)?;
    let (link, _) = super::srq::with_srq(rig)?;
    link.post(&[link.send_wr(1, 8)])?;
    let stays_cold = will_stay_cold(rig)?;
    let channel = rig.context.create_channel()?;
    let sleeper = rig.context.create_cq_with(CqInit {
        entries: 1,
        channel: Some(&channel),
        ..CqInit::default()
    })?;
    sleeper.arm(false)?;
    control.reset()?;

    // The objects must still go away, and the device must come back whatever else fails.
    let event = rig
        .context
        .next_event(deadline())?
        .map(|event| event.kind());
    let polled = link.send_cq.poll().map_err(|error| error.errno);
    let woken = channel.wait(deadline()).ok().flatten() == Some(sleeper.element());
    let state = rig.context.port(1).map(|port| port.state).ok();
    let created = rig.context.create_cq(1).is_ok();
    let moved = link.requester.set_state(State::ERR);
    drop((link, sleeper, channel));
    let name = control.rebind()?;
    assert_eq!((event, created), (Some(EventType::DEVICE_FATAL), false));
    assert_eq!(
        (polled, woken, state),
        (Err(EIO), true, Some(PortState::DOWN.0))
    );
    moved?;

    expect_recovery(rig, &name, stays_cold)
}

fn removal_ends_polling(rig: &Rig) -> Result {
    let (control, cq) = (Control::of(rig)?, rig.context.create_cq(1)?);
    let stays_cold = will_stay_cold(rig)?;
    let name = control.rebind()?;
    let polled = cq.poll().map_err(|error| error.errno);
    std::mem::forget(cq);
    assert_eq!(polled, Err(EIO));
    expect_recovery(rig, &name, stays_cold)
}

fn expect_recovery(rig: &Rig, name: &str, stays_cold: bool) -> Result {
    // The old context is disassociated, and could no longer destroy its domain.
    std::mem::forget(rig.clone());
    let context = Context::open(Some(name))?;
    if stays_cold {
        println!("the subnet manager lost its port with the device, and must be restarted");
        await_port(&context, 1, PortState::INIT);
        Rig::open(name, rig.kind)?
            .link()?
            .expect_states(State::RTS, State::RTS);
    } else {
        await_port(&context, 1, PortState::ACTIVE);
        Rig::open(name, rig.kind)?.link()?.check_alive();
    }
    Ok(())
}

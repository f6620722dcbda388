// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Fatal device errors. They destroy every user's objects, so they are tested last.

use super::prelude::*;
use crate::control::{await_port, Control};

tests! {
    reset_and_recover,
    removal_ends_polling,
}

/// `IBV_PORT_SM`.
const IS_SM: u32 = 1 << 1;

/// Whether the port has no SM, or will lose it when the device resets.
fn will_have_no_sm(dev: &Device) -> Result<bool> {
    let port = dev.context.port(1)?;
    Ok(port.port_cap_flags & IS_SM != 0 || port.state != PortState::ACTIVE.0)
}

fn reset_and_recover(dev: &Device) -> Result {
    let control = Control::of(dev)?;
    let (pair, _) = super::srq::with_srq(dev)?;
    pair.post(&[pair.send_wr(1, 8)])?;
    let has_no_sm = will_have_no_sm(dev)?;
    let channel = dev.context.create_channel()?;
    let armed_cq = dev.context.create_cq_with(CqInit {
        entries: 1,
        channel: Some(&channel),
        ..CqInit::default()
    })?;
    armed_cq.arm(false)?;
    control.reset()?;

    // Assert only after the rebind, so that the device comes back even if the test fails.
    let event = dev
        .context
        .next_event(deadline())?
        .map(|event| event.kind());
    let polled = pair.send_cq.poll().map_err(|error| error.errno);
    let woken = channel.wait(deadline()).ok().flatten() == Some(armed_cq.element());
    let state = dev.context.port(1).map(|port| port.state).ok();
    let created = dev.context.create_cq(1).is_ok();
    let moved = pair.requester.set_state(State::ERR);
    drop((pair, armed_cq, channel));
    let name = control.rebind()?;
    assert_eq!((event, created), (Some(EventType::DEVICE_FATAL), false));
    assert_eq!(
        (polled, woken, state),
        (Err(EIO), true, Some(PortState::DOWN.0))
    );
    moved?;

    expect_recovery(dev, &name, has_no_sm)
}

fn removal_ends_polling(dev: &Device) -> Result {
    let (control, cq) = (Control::of(dev)?, dev.context.create_cq(1)?);
    let has_no_sm = will_have_no_sm(dev)?;
    let name = control.rebind()?;
    let polled = cq.poll().map_err(|error| error.errno);
    std::mem::forget(cq);
    assert_eq!(polled, Err(EIO));
    expect_recovery(dev, &name, has_no_sm)
}

fn expect_recovery(dev: &Device, name: &str, has_no_sm: bool) -> Result {
    // The old context is disassociated, and could no longer destroy its domain.
    std::mem::forget(dev.clone());
    let context = Context::open(Some(name))?;
    if has_no_sm {
        println!("the subnet manager lost its port with the device, and must be restarted");
        await_port(&context, 1, PortState::INIT);
        Device::open(name, dev.kind)?
            .pair()?
            .expect_states(State::RTS, State::RTS);
    } else {
        await_port(&context, 1, PortState::ACTIVE);
        Device::open(name, dev.kind)?.pair()?.check_traffic();
    }
    Ok(())
}

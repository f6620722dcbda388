// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Connects an XRC initiator and target with the masks that an RC program would use.

use anyhow::{ensure, Context as _, Result};
use ferro_verbs::{Context, Mask, Qp, QpAttr, QpInit, QpType, State};
use lexopt::prelude::*;
use std::{
    ffi::OsString,
    process::{self, Command},
};

const USAGE: &str = "\
Usage: xrc_mask [--device NAME] [-- COMMAND...]

Modifies XRC queue pairs with full RC-style masks, and prints each mask as it was sent.
COMMAND, such as `rdma res show qp -dd`, runs while the queue pairs are alive.";

/// The device and the command.
fn arguments() -> Result<(Option<String>, Vec<OsString>)> {
    let (mut device, mut command) = (None, Vec::new());
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Short('d') | Long("device") => device = Some(parser.value()?.string()?),
            Short('h') | Long("help") => {
                println!("{USAGE}");
                process::exit(0);
            }
            Value(program) => command = [program].into_iter().chain(parser.raw_args()?).collect(),
            _ => return Err(argument.unexpected().into()),
        }
    }
    Ok((device, command))
}

/// Takes `qp` through `states`, and reports the last call.
fn bring_up(role: &str, qp: &Qp, attr: QpAttr, states: &[State]) -> Result<()> {
    for &state in states {
        let mask = Mask::required(QpType::RC, state);
        qp.modify(attr.to(state), mask)
            .with_context(|| format!("moving the XRC {role} to {state:?}"))?;
        if Some(&state) == states.last() {
            let names = mask.names().join("|");
            println!(
                "XRC {role} qp {} to {state:?}: sent mask {:#x} {names}",
                qp.number(),
                mask.bits()
            );
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let (device, command) = arguments()?;
    let context = Context::open(device.as_deref())?;
    let path = context.address(1)?.loopback();
    let cq = context.create_cq(1)?;
    let target = context.private_xrcd()?.create_target()?;
    let initiator = context
        .alloc_pd()?
        .create_qp(QpInit::new(QpType::XRC_SEND, &cq, 1))?;

    let states = [State::INIT, State::RTR, State::RTS];
    bring_up(
        "initiator",
        &initiator,
        QpAttr::towards(path, target.number()),
        &states[..2],
    )?;
    bring_up(
        "target",
        &target,
        QpAttr::towards(path, initiator.number()),
        &states,
    )?;

    if let [program, arguments @ ..] = &command[..] {
        let status = Command::new(program)
            .args(arguments)
            .status()
            .with_context(|| format!("cannot run {program:?}"))?;
        ensure!(status.success(), "{program:?} failed: {status}");
    }
    Ok(())
}

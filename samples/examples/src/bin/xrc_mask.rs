// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Connects an XRC initiator and target with the masks that an RC program would use.

use anyhow::{ensure, Context as _, Result};
use clap::Parser;
use ferro_verbs::{Context, Mask, Qp, QpAttr, QpInit, QpType, State};
use std::{ffi::OsString, process::Command};

/// Modifies XRC QPs with full RC-style masks, and prints each mask as it was sent.
#[derive(Parser)]
#[command(name = "xrc_mask", args_override_self = true)]
struct Args {
    /// The RDMA device [default: the first]
    #[arg(short, long)]
    device: Option<String>,
    /// A command to run while the QPs exist, such as `rdma res show qp -dd`
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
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
    let Args { device, command } = Args::parse();
    let context = Context::open(device.as_deref())?;
    let path = context.address(1)?.loopback();
    let cq = context.create_cq(1)?;
    let target = context.private_xrcd()?.create_target()?;
    let initiator = context
        .alloc_pd()?
        .create_qp(QpInit::new(QpType::XRC_SEND, &cq, 1))?;

    let states = [State::INIT, State::RTR, State::RTS];
    let [to_target, to_initiator] =
        [&target, &initiator].map(|qp| QpAttr::towards(path, qp.number()));
    bring_up("initiator", &initiator, to_target, &states[..2])?;
    bring_up("target", &target, to_initiator, &states)?;

    if let [program, arguments @ ..] = &command[..] {
        let status = Command::new(program)
            .args(arguments)
            .status()
            .with_context(|| format!("cannot run {program:?}"))?;
        ensure!(status.success(), "{program:?} failed: {status}");
    }
    Ok(())
}

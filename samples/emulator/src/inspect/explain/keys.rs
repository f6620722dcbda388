// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Describing why an lkey or an rkey did not allow an access.

use crate::hca::keys::{Denial, Keys};
use ferro_abi::cause::Cause;

/// Describes the HCA's last denied access, if that had this cause.
pub(super) fn describe_denial(keys: &Keys, cause: Cause) -> Option<String> {
    let Denial {
        accessor,
        target,
        right,
        ..
    } = keys.take_denial().filter(|denial| denial.cause == cause)?;
    let key = format!(
        "{} {:#x}",
        if accessor.is_remote { "rkey" } else { "lkey" },
        target.key
    );
    let wanted = span(target.address, target.bytes.into());
    let Some(region) = keys.get(target.key) else {
        let covers = keys
            .iter()
            .find(|region| region.pd == accessor.pd && region.covers(target));
        return Some(match covers {
                Some(right) => format!("no region has {key}; the one that holds {wanted} has key {:#x}", right.key),
                None => format!("no region has {key}, and none in the QP's PD holds {wanted}: it was deregistered, or never registered"),
            });
    };
    let noun = if region.is_window() {
        "window"
    } else {
        "region"
    };
    let problem = match cause {
        Cause::FreeKey => return Some(format!("{key} has been invalidated, or was never bound")),
        Cause::WrongPd => format!(
            "it is in PD {}, but the QP uses PD {}",
            region.pd, accessor.pd
        ),
        Cause::MissingRight => format!("access to {wanted} needs IBV_ACCESS_{right}"),
        Cause::OutOfBounds if target.address < region.iova => {
            format!(
                "{wanted} starts {} bytes before it",
                region.iova - target.address
            )
        }
        Cause::OutOfBounds => {
            let end = u128::from(target.address - region.iova) + u128::from(target.bytes);
            // The key may have been bound to something larger since.
            let excess = end.checked_sub(region.bytes.into())?;
            format!("{wanted} ends {excess} bytes past it")
        }
        Cause::WrongQp => "it was bound through another QP".into(),
        _ => "a window's key cannot be an lkey".into(),
    };
    let bounds = span(region.iova, region.bytes);
    Some(format!(
        "{key} is the {noun} {bounds} with rights {}, and {problem}",
        region.access
    ))
}

fn span(address: u64, bytes: u64) -> String {
    format!(
        "[{address:#x}, {:#x})",
        u128::from(address) + u128::from(bytes)
    )
}

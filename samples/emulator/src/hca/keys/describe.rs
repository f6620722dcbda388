// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Saying why a key did not grant an access.

use super::{is_window, Backing, Keys, User, TAG_BITS};
use crate::wire::Target;
use ferro_abi::{cause::Cause, memory::Access};

/// An access that was refused.
#[derive(Clone, Copy, Debug)]
pub(super) struct Denial {
    pub user: User,
    pub target: Target,
    pub right: Access,
    pub cause: Cause,
}

impl Keys {
    /// The story of the access that has just been refused with `cause`, if one has.
    pub fn describe_denial(&self, cause: Cause) -> Option<String> {
        let Denial {
            user,
            target,
            right,
            ..
        } = self.denial.take().filter(|d| d.cause == cause)?;
        let key = format!(
            "{} {:#x}",
            if user.is_remote { "rkey" } else { "lkey" },
            target.key
        );
        let wanted = span(target.address, target.bytes.into());
        let region = self.table.get(target.key >> TAG_BITS);
        let Some(region) = region.filter(|region| region.key == target.key) else {
            let covers = self.table.iter().map(|entry| entry.1).find(|region| {
                region.pd == user.pd
                    && matches!(region.backing, Backing::Pages(_) | Backing::Window { .. })
                    && region
                        .offset_of(target.address, target.bytes.into())
                        .is_ok()
            });
            return Some(match covers {
                Some(right) => format!("no region has {key}; the one that holds {wanted} has key {:#x}", right.key),
                None => format!("no region has {key}, and none in the QP's PD holds {wanted}: it was deregistered, or never registered"),
            });
        };
        let noun = if is_window(region.kind) {
            "window"
        } else {
            "region"
        };
        let problem = match cause {
            Cause::FreeKey => {
                return Some(format!("{key} has been invalidated, or was never bound"))
            }
            Cause::WrongPd => format!("it is in PD {}, but the QP uses PD {}", region.pd, user.pd),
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
}

fn span(address: u64, bytes: u64) -> String {
    format!(
        "[{address:#x}, {:#x})",
        u128::from(address) + u128::from(bytes)
    )
}

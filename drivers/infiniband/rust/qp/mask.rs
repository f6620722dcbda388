// SPDX-License-Identifier: GPL-2.0

//! The mask that a program gave to `modify_qp`, and what the core does with masks.

// BEGIN OUT OF TREE
#[cfg(core_lacks_user_mask)]
mod read_back;
#[cfg(core_lacks_user_mask)]
pub(super) use read_back::of_user;

// END OUT OF TREE
use super::{QpMask, QpState, QpType};
use crate::bindings;

/// What uverbs makes of a program's mask, given the new state in the request, if any.
///
/// It strips from an XRC QP the attributes of the half of a connection that it lacks, and adds
/// `PORT` to a change of path that is not the move to RTR.
pub fn mask_after_uverbs(mask: QpMask, qp_type: QpType, new_state: Option<QpState>) -> QpMask {
    let stripped = match qp_type {
        QpType::XrcInitiator => QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER,
        QpType::XrcTarget => QpMask::MAX_QP_RD_ATOMIC | QpMask::RETRY_CNT | QpMask::RNR_RETRY,
        _ => QpMask::default(),
    };
    let moves_to_rtr = mask.contains(QpMask::STATE) && new_state == Some(QpState::Rtr);
    match mask.contains(QpMask::AV) && !moves_to_rtr {
        true => mask.without(stripped) | QpMask::PORT,
        false => mask.without(stripped),
    }
}

/// Whether the core's own table, `ib_modify_qp_is_ok`, allows a modification.
pub fn core_accepts(qp_type: QpType, from: QpState, to: QpState, mask: QpMask) -> bool {
    // SAFETY: The function indexes its table by the states and the type, which are all valid.
    unsafe { bindings::ib_modify_qp_is_ok(from as u32, to as u32, qp_type as u32, mask.0) }
}

/// The mask that the program set.
///
/// # Safety
///
/// `attributes` is what uverbs passed to a `modify_qp` that is still running.
// BEGIN OUT OF TREE
#[cfg(not(core_lacks_user_mask))]
// END OUT OF TREE
pub(super) unsafe fn of_user<T>(
    attributes: *const bindings::ib_qp_attr,
    _core_mask: QpMask,
    _qp_type: QpType,
    _udata: &crate::udata::Udata<'_, T>,
) -> kernel::error::Result<QpMask> {
    // SAFETY: uverbs initializes all of the attributes.
    Ok(QpMask(unsafe { (*attributes).user_attr_mask }))
}

// SPDX-License-Identifier: GPL-2.0

//! Recovering the mask that a program gave to `modify_qp`.
//!
//! uverbs changes the mask before it calls the driver, but the program's request is still in its
//! memory. Reading that again is a second fetch, which another thread may race with. So the value
//! is believed only if the core's changes turn it into the mask that the core passed. A racing
//! thread can then alter only the bits that those changes overwrite, and no attribute's value.

use super::{QpMask, QpState, QpType};
use crate::bindings;
use kernel::prelude::*;

/// Where the mask is in the request, plain or extended.
pub(super) const OFFSET_IN_REQUEST: usize =
    core::mem::offset_of!(bindings::ib_uverbs_modify_qp, attr_mask);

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

/// Returns the mask that was read again, or `EAGAIN` if the request changed between the reads.
pub(super) fn recover(
    reread: QpMask,
    core: QpMask,
    qp_type: QpType,
    new_state: Option<QpState>,
) -> Result<QpMask> {
    match mask_after_uverbs(reread, qp_type, new_state) == core {
        true => Ok(reread),
        false => Err(EAGAIN),
    }
}

#[cfg(CONFIG_RUST_RDMA_KUNIT_TEST)]
#[kunit_tests(rdma_mask_recovery)]
mod tests {
    use super::*;

    /// Requests as programs send them and as Linux passes them on, and the bits that it overwrites.
    const CALLS: [(QpType, Option<QpState>, u32, u32, u32); 5] = [
        (
            QpType::XrcInitiator,
            Some(QpState::Rtr),
            0x12_9181,
            0x10_1181,
            0x2_8000,
        ),
        (
            QpType::XrcTarget,
            Some(QpState::Rts),
            0x1_2e01,
            0x1_0201,
            0x2c00,
        ),
        (QpType::Rc, Some(QpState::Rtr), 0x12_9181, 0x12_9181, 0),
        (QpType::Rc, None, 0x80, 0xa0, 0x20),
        (QpType::XrcTarget, Some(QpState::Sqd), 0x481, 0xa1, 0x2c20),
    ];

    #[test]
    fn an_unchanged_request_gives_the_programs_mask() {
        for (qp_type, state, sent, passed, _) in CALLS {
            assert_eq!(
                recover(QpMask(sent), QpMask(passed), qp_type, state),
                Ok(QpMask(sent))
            );
        }
    }

    #[test]
    fn a_changed_request_is_refused_unless_the_core_overwrites_the_bit() {
        for (qp_type, state, sent, passed, overwritten) in CALLS {
            for bit in (0..u32::BITS).map(|place| 1 << place) {
                let changed = QpMask(sent ^ bit);
                let expected = if bit & overwritten != 0 {
                    Ok(changed)
                } else {
                    Err(EAGAIN)
                };
                assert_eq!(recover(changed, QpMask(passed), qp_type, state), expected);
            }
        }
    }
}

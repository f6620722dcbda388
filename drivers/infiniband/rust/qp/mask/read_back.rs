// SPDX-License-Identifier: GPL-2.0

//! Recovering the program's mask on a kernel that does not pass it on.
//!
//! uverbs changes the mask before it calls the driver, but the program's request is still in its
//! memory. Reading that again is a second fetch, which another thread may race with. So the value
//! is believed only if it is the mask that the core passed, or the core's changes turn it into
//! that. A racing thread can then alter only the bits that those changes overwrite, and no
//! attribute's value.

use super::{mask_after_uverbs, QpMask, QpState, QpType};
use crate::{bindings, udata::Udata, Driver};
use kernel::{prelude::*, uaccess::UserSlice};

/// Where the mask is in the request, plain or extended.
const OFFSET_IN_REQUEST: usize = core::mem::offset_of!(bindings::ib_uverbs_modify_qp, attr_mask);

/// The mask that the program set, or `EAGAIN` if its request changed between the reads.
///
/// # Safety
///
/// `attributes` is what uverbs passed to a `modify_qp` that is still running.
pub(in crate::qp) unsafe fn of_user<T: Driver>(
    attributes: *const bindings::ib_qp_attr,
    core_mask: QpMask,
    qp_type: QpType,
    udata: &Udata<'_, T>,
) -> Result<QpMask> {
    // SAFETY: By the invariant of `Udata` its bundle is valid.
    let request = unsafe { (*udata.header()).ucore };
    // SAFETY: uverbs initializes all of the attributes.
    let new_state = unsafe { (*attributes).qp_state }.try_into().ok();
    let start = UserPtr::from_ptr(request.inbuf.cast_mut());
    let mut reader = UserSlice::new(start, request.inlen).reader();
    reader.skip(OFFSET_IN_REQUEST)?;
    recover(QpMask(reader.read()?), core_mask, qp_type, new_state)
}

fn recover(
    reread: QpMask,
    core: QpMask,
    qp_type: QpType,
    new_state: Option<QpState>,
) -> Result<QpMask> {
    match reread == core || mask_after_uverbs(reread, qp_type, new_state) == core {
        true => Ok(reread),
        false => Err(EAGAIN),
    }
}

#[cfg(CONFIG_INFINIBAND_RUST_KUNIT_TEST)]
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
    fn a_core_that_changes_nothing_is_believed() {
        for (qp_type, state, sent, ..) in CALLS {
            let mask = QpMask(sent);
            assert_eq!(recover(mask, mask, qp_type, state), Ok(mask));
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

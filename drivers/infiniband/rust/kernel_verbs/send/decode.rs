// SPDX-License-Identifier: GPL-2.0

//! Reading a consumer's send request.
//!
//! A request is *well formed* for `T` and `'a` if it is the first field of the structure that its
//! opcode and its QP's type call for, and if during `'a` that structure does not change and points
//! only to live objects of a device registered for `T`. Consumers leave unset what their opcode
//! does not use, so fields are read one at a time and never through a reference to the whole.

use super::{Destination, Extra, FastRegistration, Operation, Remote, SendFlags, SendRequest};
use crate::{
    ah::AhObject,
    bindings::{self, ib_atomic_wr, ib_rdma_wr, ib_reg_wr, ib_send_wr, ib_ud_wr},
    kernel_verbs::{work::sges, KernelVerbs},
    mr::{Access, MrObject},
    qp::QpType,
};
use kernel::{prelude::*, sync::atomic::Relaxed};

/// # Safety
///
/// `raw` is well formed, for a QP of this type.
pub(super) unsafe fn request<'a, T: KernelVerbs>(
    raw: *const ib_send_wr,
    qp_type: QpType,
) -> Result<SendRequest<'a, T>> {
    // SAFETY: Every request has these two fields set.
    let (opcode, flags) = unsafe { ((*raw).opcode, SendFlags((*raw).send_flags as u32)) };
    let is_datagram = matches!(qp_type, QpType::Ud | QpType::Smi | QpType::Gsi);
    let operation = match opcode {
        bindings::IB_WR_SEND | bindings::IB_WR_SEND_WITH_IMM if is_datagram => {
            // SAFETY: A send on a datagram QP is an `ib_ud_wr`.
            unsafe { datagram(raw.cast(), opcode, qp_type) }?
        }
        bindings::IB_WR_SEND_WITH_INV if is_datagram => return Err(EINVAL),
        // Draining posts a write even to a datagram QP.
        // SAFETY: The request is well formed, has this opcode and is no datagram.
        _ => unsafe { connected(raw, opcode) }?,
    };
    let sges = match operation {
        Operation::LocalInvalidate(_) | Operation::Register(_) => &[],
        // SAFETY: Any other request has its list and its count set.
        _ => unsafe { sges((*raw).sg_list, (*raw).num_sge) }?,
    };
    let carries_data = matches!(operation, Operation::Send(..) | Operation::Write(..));
    Ok(SendRequest {
        operation,
        flags,
        sges,
        inline: (carries_data && flags.contains(SendFlags::INLINE)).then_some(sges),
    })
}

/// # Safety
///
/// `raw` is a well-formed send with this opcode, on a datagram QP of this type.
unsafe fn datagram<'a, T: KernelVerbs>(
    raw: *const ib_ud_wr,
    opcode: bindings::ib_wr_opcode,
    qp_type: QpType,
) -> Result<Operation<'a, T>> {
    let extra = match opcode {
        // SAFETY: With this opcode the union holds immediate data.
        bindings::IB_WR_SEND_WITH_IMM => Extra::Immediate(unsafe { (*raw).wr.ex.imm_data }),
        _ => Extra::None,
    };
    let pkey_index = match qp_type {
        QpType::Ud => 0,
        // SAFETY: The MAD layer, which alone posts to the other types, sets this field.
        _ => unsafe { (*raw).pkey_index },
    };
    // SAFETY: Such a send has these fields set, and its handle is null or live for `'a`.
    let destination = unsafe {
        Destination {
            address: AhObject::<T>::optional((*raw).ah).ok_or(EINVAL)?,
            qpn: (*raw).remote_qpn,
            qkey: (*raw).remote_qkey,
            pkey_index,
        }
    };
    Ok(Operation::Send(extra, Some(destination)))
}

/// # Safety
///
/// `raw` is well formed, has this opcode, and is not a send on a datagram QP.
unsafe fn connected<'a, T: KernelVerbs>(
    raw: *const ib_send_wr,
    opcode: bindings::ib_wr_opcode,
) -> Result<Operation<'a, T>> {
    // SAFETY: Only the arms whose opcodes set the union call this. Both its fields are a `u32`.
    let word = || unsafe { (*raw).ex.imm_data };
    // SAFETY: Only the arms of reads and writes call this, and those are an `ib_rdma_wr`.
    let target = || unsafe { remote(raw.cast()) };
    Ok(match opcode {
        bindings::IB_WR_SEND => Operation::Send(Extra::None, None),
        bindings::IB_WR_SEND_WITH_IMM => Operation::Send(Extra::Immediate(word()), None),
        bindings::IB_WR_SEND_WITH_INV => Operation::Send(Extra::Invalidate(word()), None),
        bindings::IB_WR_RDMA_WRITE => Operation::Write(target(), None),
        bindings::IB_WR_RDMA_WRITE_WITH_IMM => Operation::Write(target(), Some(word())),
        bindings::IB_WR_RDMA_READ => Operation::Read(target()),
        bindings::IB_WR_LOCAL_INV => Operation::LocalInvalidate(word()),
        bindings::IB_WR_ATOMIC_CMP_AND_SWP | bindings::IB_WR_ATOMIC_FETCH_AND_ADD => {
            // SAFETY: A request with either opcode is an `ib_atomic_wr`.
            unsafe { atomic(raw.cast(), opcode) }
        }
        // SAFETY: A request with this opcode is an `ib_reg_wr`.
        bindings::IB_WR_REG_MR => Operation::Register(unsafe { registration(raw.cast()) }?),
        _ => return Err(EINVAL),
    })
}

/// # Safety
///
/// `raw` is a well-formed read or write.
unsafe fn remote(raw: *const ib_rdma_wr) -> Remote {
    // SAFETY: A read or a write has both fields set.
    let (address, key) = unsafe { ((*raw).remote_addr, (*raw).rkey) };
    Remote { address, key }
}

/// # Safety
///
/// `raw` is a well-formed atomic request with this opcode.
unsafe fn atomic<'a, T: KernelVerbs>(
    raw: *const ib_atomic_wr,
    opcode: bindings::ib_wr_opcode,
) -> Operation<'a, T> {
    // SAFETY: Both kinds of atomic request have these fields set.
    let (address, key, operand) = unsafe { ((*raw).remote_addr, (*raw).rkey, (*raw).compare_add) };
    let remote = Remote { address, key };
    match opcode {
        bindings::IB_WR_ATOMIC_CMP_AND_SWP => Operation::CompareSwap {
            remote,
            compare: operand,
            // SAFETY: A compare and swap has this field set too.
            swap: unsafe { (*raw).swap },
        },
        _ => Operation::FetchAdd(remote, operand),
    }
}

/// # Safety
///
/// `raw` is a well-formed fast registration.
unsafe fn registration<'a, T: KernelVerbs>(
    raw: *const ib_reg_wr,
) -> Result<FastRegistration<'a, T>> {
    // SAFETY: A fast registration has these fields set.
    let (mr, key, access) = unsafe { ((*raw).mr, (*raw).key, (*raw).access) };
    // SAFETY: The region is null, or live for `'a`.
    let region = unsafe { MrObject::<T>::optional(mr) }.ok_or(EINVAL)?;
    // SAFETY: The region is live, and its consumer does not map it again during the post.
    let (iova, bytes, page_bytes) = unsafe { ((*mr).iova, (*mr).length, (*mr).page_size) };
    Ok(FastRegistration {
        region,
        key,
        access: Access(access as u32),
        iova,
        bytes,
        page_bytes,
        // SAFETY: The region is live.
        pages: unsafe { MrObject::<T>::state(mr) }.pages.load(Relaxed),
    })
}

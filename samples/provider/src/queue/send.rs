// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Send WQEs. `ibv_post_send` and the `ibv_wr_*` functions both build them here.

use super::work::WorkQueue;
use crate::error::{Result, EINVAL};
use ferro_abi::{
    qp::QpType,
    work::{SendFlags, SendHeader, SendOpcode, Sge},
};

pub struct SendQueue {
    pub work: WorkQueue,
    qp_type: QpType,
    /// A bit for each opcode that may be posted.
    opcodes: u64,
}

/// Whether user space may post `opcode` on a QP of this type.
pub fn is_supported(opcode: SendOpcode, qp_type: QpType) -> bool {
    opcode != SendOpcode::FastRegister && opcode.is_valid_on(qp_type)
}

#[inline(always)]
fn bit(opcode: SendOpcode) -> u64 {
    1 << opcode as u8
}

/// Whether the opcode uses local buffers. SGEs given with any other are ignored.
#[inline(always)]
fn has_buffers(opcode: SendOpcode) -> bool {
    use SendOpcode::*;
    opcode.carries_data() || matches!(opcode, Read | CompareSwap | FetchAdd)
}

/// A send WQE whose slot is reserved and whose header is still to be written.
#[derive(Clone, Copy)]
pub struct PendingWqe {
    opcode: SendOpcode,
    pub header: SendHeader,
}

impl SendQueue {
    pub fn new(work: WorkQueue, qp_type: QpType) -> Self {
        let supported = SendOpcode::ALL
            .iter()
            .filter(|&&op| is_supported(op, qp_type));
        Self {
            work,
            qp_type,
            opcodes: supported.fold(0, |bits, &opcode| bits | bit(opcode)),
        }
    }

    #[inline(always)]
    pub fn qp_type(&self) -> QpType {
        self.qp_type
    }

    /// Reserves a slot and starts a WQE. `flags` are `enum ibv_send_flags`.
    #[inline(always)]
    pub fn begin(&mut self, opcode: SendOpcode, id: u64, flags: u32) -> Result<PendingWqe> {
        require!(
            self.opcodes & bit(opcode) != 0,
            EINVAL,
            "{} QPs have no {opcode:?}",
            self.qp_type
        );
        require!(
            flags & !u32::from(SendFlags::KNOWN.0) == 0,
            EINVAL,
            "send_flags may have only {}",
            SendFlags::KNOWN
        );
        self.work.reserve()?;
        let header = SendHeader {
            id,
            opcode: opcode as u8,
            flags: SendFlags(flags as u8).without(SendFlags::INLINE),
            ..Default::default()
        };
        Ok(PendingWqe { opcode, header })
    }

    #[inline(always)]
    pub fn set_sges(&mut self, wqe: &mut PendingWqe, sges: &[Sge]) -> Result {
        if has_buffers(wqe.opcode) {
            let limit = self.work.geometry().send_sges();
            wqe.header.count = self.work.write_sges::<SendHeader>(sges, limit)?;
            wqe.header.flags = wqe.header.flags.without(SendFlags::INLINE);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn set_inline<'a>(
        &mut self,
        wqe: &mut PendingWqe,
        buffers: impl Iterator<Item = &'a [u8]>,
    ) -> Result {
        if !wqe.opcode.carries_data() {
            require!(
                !has_buffers(wqe.opcode),
                EINVAL,
                "only sends and writes can be inline"
            );
            return Ok(());
        }
        let limit = self.work.geometry().inline_bytes() as usize;
        let body = self
            .work
            .body::<SendHeader>()
            .get_mut(..limit)
            .ok_or(EINVAL)?;
        let mut used = 0;
        for buffer in buffers {
            let place = body.get_mut(used..used + buffer.len()).ok_or_else(|| {
                EINVAL.because(format_args!(
                    "the inline data is longer than the QP's max_inline_data of {limit}"
                ))
            })?;
            place.copy_from_slice(buffer);
            used += buffer.len();
        }
        wqe.header.count = used as u16;
        wqe.header.flags |= SendFlags::INLINE;
        Ok(())
    }

    #[inline(always)]
    pub fn finish(&mut self, wqe: &PendingWqe) -> Result {
        self.work.push(&wqe.header)
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Send entries. `ibv_post_send` and the `ibv_wr_*` functions both build them here.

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

/// Whether a program may post the operation on such a QP.
pub fn is_offered(opcode: SendOpcode, qp_type: QpType) -> bool {
    opcode != SendOpcode::FastRegister && opcode.is_valid_on(qp_type)
}

#[inline(always)]
fn bit(opcode: SendOpcode) -> u64 {
    1 << opcode as u8
}

/// Whether the operation has local buffers. Those given to any other are ignored.
#[inline(always)]
fn has_buffers(opcode: SendOpcode) -> bool {
    use SendOpcode::*;
    opcode.carries_data() || matches!(opcode, Read | CompareSwap | FetchAdd)
}

/// A send entry whose slot is reserved and whose header is still to be written.
#[derive(Clone, Copy)]
pub struct Draft {
    opcode: SendOpcode,
    pub header: SendHeader,
}

impl SendQueue {
    pub fn new(work: WorkQueue, qp_type: QpType) -> Self {
        let offered = SendOpcode::ALL
            .iter()
            .filter(|&&op| is_offered(op, qp_type));
        Self {
            work,
            qp_type,
            opcodes: offered.fold(0, |bits, &opcode| bits | bit(opcode)),
        }
    }

    #[inline(always)]
    pub fn qp_type(&self) -> QpType {
        self.qp_type
    }

    /// Starts an entry. `flags` are the verbs' send flags.
    #[inline(always)]
    pub fn begin(&mut self, opcode: SendOpcode, id: u64, flags: u32) -> Result<Draft> {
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
        Ok(Draft { opcode, header })
    }

    #[inline(always)]
    pub fn set_sges(&mut self, draft: &mut Draft, sges: &[Sge]) -> Result {
        if has_buffers(draft.opcode) {
            let limit = self.work.geometry().send_sges();
            draft.header.count = self.work.write_sges::<SendHeader>(sges, limit)?;
            draft.header.flags = draft.header.flags.without(SendFlags::INLINE);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn set_inline<'a>(
        &mut self,
        draft: &mut Draft,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result {
        if !draft.opcode.carries_data() {
            require!(
                !has_buffers(draft.opcode),
                EINVAL,
                "only sends and writes can be inline"
            );
            return Ok(());
        }
        let limit = self.work.geometry().inline_bytes() as usize;
        let room = self
            .work
            .body::<SendHeader>()
            .get_mut(..limit)
            .ok_or(EINVAL)?;
        let mut used = 0;
        for piece in pieces {
            let place = room.get_mut(used..used + piece.len()).ok_or_else(|| {
                EINVAL.because(format_args!(
                    "the inline data is longer than the QP's max_inline_data of {limit}"
                ))
            })?;
            place.copy_from_slice(piece);
            used += piece.len();
        }
        draft.header.count = used as u16;
        draft.header.flags |= SendFlags::INLINE;
        Ok(())
    }

    #[inline(always)]
    pub fn finish(&mut self, draft: &Draft) -> Result {
        self.work.push(&draft.header)
    }
}

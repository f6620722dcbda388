// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Writes to relaxed regions that land late, as ibv_reg_mr(3) allows.
//!
//! The last word of a message lands at once, and the rest after a while. Whatever promises that
//! earlier data is visible makes it land first: a completion, a write to an ordinary region, any
//! other incoming packet, and a command. The acknowledgement waits for it.

use super::{
    dma::{extent, Direction, Memory, Order},
    qp_host::QpHost,
    Hca, Payload,
};
use crate::{
    faults::{Action, Site},
    wire::Target,
    Nanos,
};
use ferro_abi::{
    cause::Cause,
    memory::{Access, Extent},
};

/// The end of a message that overtakes the rest.
const TAIL: u64 = 8;
/// Past this many pieces, all land.
const MAX_PIECES: usize = 512;

#[derive(Debug, Default)]
pub(super) struct LateWrites {
    pieces: Vec<(u64, Vec<u8>)>,
    /// The QPs whose responses wait, and when they need wait no longer.
    qps: Vec<u32>,
    due: Option<Nanos>,
}

impl LateWrites {
    /// When the pieces land. It is at once if they have, but QPs still wait.
    #[inline]
    pub fn due(&self) -> Option<Nanos> {
        self.due
    }

    #[inline]
    pub fn holds_up(&self, qpn: u32) -> bool {
        self.due.is_some() && !self.pieces.is_empty() && self.qps.contains(&qpn)
    }

    #[inline]
    pub fn land(&mut self, memory: &Memory) {
        if self.due.is_some() {
            self.land_all(memory);
        }
    }

    #[cold]
    fn land_all(&mut self, memory: &Memory) {
        for (address, bytes) in self.pieces.drain(..).rev() {
            // It could be written when it arrived. A later refusal loses it, as on a real bus.
            _ = memory.write(address, &bytes, Order::Any);
        }
        self.due = Some(0);
    }

    fn overlaps(&self, new: Extent) -> bool {
        (self.pieces.iter()).any(|(address, bytes)| {
            *address < new.address + new.bytes && new.address < address + bytes.len() as u64
        })
    }
}

impl Hca {
    pub(super) fn land_due_writes(&mut self) {
        let shared = &mut self.shared;
        if shared.late.due.is_some_and(|due| due <= shared.now) {
            shared.late.land(&shared.memory);
            for qpn in std::mem::take(&mut shared.late).qps {
                self.wake(qpn);
            }
        }
    }
}

impl QpHost<'_> {
    /// Holds back the incoming write if a rule says so. False if it is still to be carried out.
    #[cold]
    pub(super) fn write_late(&mut self, target: Target) -> Result<bool, Cause> {
        let (packet, mut payload) = self.incoming.ok_or(Cause::BusError)?;
        let grant = (self.shared.keys).grant(self.remote_user(), target, Access::REMOTE_WRITE)?;
        let action = (grant.order == Order::Any).then(|| self.offer(Site::RelaxedWrite, None));
        let mut extents = Vec::new();
        grant.for_extents(|piece| {
            extents.push(piece);
            Ok(self.shared.memory.probe(piece, Direction::Write)?)
        })?;
        let (memory, late) = (&self.shared.memory, &mut self.shared.late);
        // Memory must end up as it would have in order.
        if action.is_none()
            || late.pieces.len() >= MAX_PIECES
            || extents.iter().any(|&e| late.overlaps(e))
        {
            late.land(memory);
        }
        let Some(Some(Action::Relax(time))) = action else {
            return Ok(false);
        };
        if late.pieces.is_empty() {
            late.due = Some(self.shared.now + time);
        }
        if !late.qps.contains(&self.qpn) {
            late.qps.push(self.qpn);
        }
        let bytes = payload.to_vec()?;
        let tail = if packet.header.last { TAIL as usize } else { 0 };
        let (mut held, prompt) = bytes.split_at(bytes.len().saturating_sub(tail));
        payload = Payload::Bytes(prompt);
        for piece in extents {
            let (now, later) = held.split_at(held.len().min(piece.bytes as usize));
            let used = now.len() as u64;
            late.pieces
                .extend((used > 0).then(|| (piece.address, now.to_vec())));
            payload.drain_into(
                memory,
                extent(piece.address + used, piece.bytes - used),
                Order::Any,
            )?;
            held = later;
        }
        Ok(true)
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! RDMA writes to MRs with relaxed ordering that become visible late, as ibv_reg_mr(3) allows.
//!
//! The last word of a message is written at once, and the rest after a while. Anything that
//! promises that earlier data is visible flushes them first: a completion, a write to an ordinary
//! MR, any other incoming packet, and a command. The ACK waits for them.

use super::dma::{BusError, Memory, Order};
use ferro_abi::memory::Extent;
use ferro_ib::Nanos;

/// The end of a message that overtakes the rest.
const TAIL_BYTES: usize = 8;
/// Past this many pieces, all are flushed.
const MAX_PIECES: usize = 512;

#[derive(Debug, Default)]
pub(super) struct DeferredWrites {
    /// Bus addresses, and the data for them.
    pieces: Vec<(u64, Vec<u8>)>,
    /// The QPs whose ACKs wait for the pieces.
    qps: Vec<u32>,
    due: Option<Nanos>,
}

impl DeferredWrites {
    /// When [`Self::expire`] has work. After an early flush that is at once, to wake the QPs.
    #[inline]
    pub fn due(&self) -> Option<Nanos> {
        self.due
    }

    #[inline]
    pub fn delays_responder(&self, qpn: u32) -> bool {
        !self.pieces.is_empty() && self.qps.contains(&qpn)
    }

    #[inline]
    pub fn flush(&mut self, memory: &Memory) {
        if self.due.is_some() {
            for (address, bytes) in self.pieces.drain(..).rev() {
                // It was writable when it arrived. A later unmap loses it, as on a real bus.
                _ = memory.write(address, &bytes, Order::Any);
            }
            self.due = Some(0);
        }
    }

    /// Flushes the writes if they are due, and returns the QPs that have waited for them.
    pub fn expire(&mut self, now: Nanos, memory: &Memory) -> Vec<u32> {
        if self.due.is_none_or(|due| due > now) {
            return Vec::new();
        }
        self.flush(memory);
        std::mem::take(self).qps
    }

    /// Flushes if a write to `extents` would otherwise be overwritten by an earlier one.
    pub fn make_way_for(&mut self, extents: &[Extent], memory: &Memory) {
        let overlaps = |new: &Extent| {
            (self.pieces.iter()).any(|(address, bytes)| {
                *address < new.address + new.bytes && new.address < address + bytes.len() as u64
            })
        };
        if self.pieces.len() >= MAX_PIECES || extents.iter().any(overlaps) {
            self.flush(memory);
        }
    }

    /// Records that a QP is about to defer a write, until `due` at the latest.
    pub fn begin(&mut self, qpn: u32, due: Nanos) {
        if self.pieces.is_empty() {
            self.due = Some(due);
        }
        if !self.qps.contains(&qpn) {
            self.qps.push(qpn);
        }
    }

    /// Defers writing a packet's `data` to `extents`, except for the tail of a message.
    pub fn write(
        &mut self,
        data: &[u8],
        ends_message: bool,
        extents: &[Extent],
        memory: &Memory,
    ) -> Result<(), BusError> {
        let tail_bytes = if ends_message { TAIL_BYTES } else { 0 };
        let (mut deferred, mut tail) = data.split_at(data.len().saturating_sub(tail_bytes));
        for to in extents {
            let (piece, rest) = deferred.split_at(deferred.len().min(to.bytes as usize));
            let used = piece.len() as u64;
            self.pieces
                .extend((used > 0).then(|| (to.address, piece.to_vec())));
            let (now, later) = tail
                .split_at_checked((to.bytes - used) as usize)
                .ok_or(BusError)?;
            memory.write(to.address + used, now, Order::Any)?;
            (deferred, tail) = (rest, later);
        }
        Ok(())
    }
}

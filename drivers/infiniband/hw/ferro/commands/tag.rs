// SPDX-License-Identifier: GPL-2.0

//! One caller's turn at the command queue: submitting a command, and waiting for it.

use super::{
    extents::Extents, slot_of, CommandQueue, Device, Entry, Killable, Phase, State, BODY, TAGS,
};
use core::{cell::Cell, mem::offset_of};
use ferro_abi::command::{CommandHeader, Opcode, COMMAND_SLOT_BYTES};
use kernel::{
    prelude::*,
    sync::barrier::{dma_mb, Full},
    time::{Delta, Instant, Monotonic, Msecs},
};

/// Most commands are done sooner than an interrupt could wake us.
const SPIN_TIME: Delta = Delta::from_micros(100);
/// How often to look without an interrupt: there is none during probe, or from a device that is
/// gone.
const RECHECK_INTERVAL: Msecs = 20;

/// The right to have one command in flight. Its number is also that of its extent list.
pub(super) struct Tag<'a, D: Device> {
    pub(super) queue: &'a CommandQueue<D>,
    pub(super) number: usize,
    is_abandoned: Cell<bool>,
}

impl<'a, D: Device> Tag<'a, D> {
    /// Waits for a free tag. That needs no deadline, since some holder always has one.
    pub(super) fn claim(queue: &'a CommandQueue<D>, killable: Killable) -> Result<Self> {
        match killable {
            Killable::Never => queue.free_tags.down(),
            _ => queue.free_tags.down_killable()?,
        }
        let mut state = queue.state.lock();
        let is_free = |&number: &usize| state.entries[number].phase == Phase::Free;
        let number = (0..TAGS).find(is_free).ok_or(EIO)?;
        state.entries[number].phase = Phase::Idle;
        Ok(Self {
            queue,
            number,
            is_abandoned: Cell::new(false),
        })
    }

    pub(super) fn execute(
        &self,
        opcode: Opcode,
        request: &[u8],
        extents: Extents<'_>,
        reply: &mut [u8],
    ) -> Result {
        let index = self.submit(opcode, request, extents, reply.len())?;
        self.wait(index, opcode, reply)
    }

    /// Returns how many commands came before this one.
    pub(super) fn submit(
        &self,
        opcode: Opcode,
        request: &[u8],
        extents: Extents<'_>,
        reply_bytes: usize,
    ) -> Result<u32> {
        let device = &self.queue.device;
        let mut state = self.queue.state.lock();
        if self.queue.is_dead() {
            return Err(EIO);
        }
        let index = state.submitted;
        let start = slot_of(index) * COMMAND_SLOT_BYTES;
        let (offset, count) = extents.place(device, start, self.number)?;
        let header = CommandHeader {
            extents_address: device.address() + offset as u64,
            extents: count,
            // One less than the device will write, even when the count wraps.
            done: index,
            opcode: opcode as u16,
            polling: 1,
            extent_list: self.number as u8,
            ..Default::default()
        };
        device.write(start, header.as_bytes())?;
        device.write(start + BODY, request)?;
        state.owners[slot_of(index)] = self.number;
        let entry = &mut state.entries[self.number];
        (entry.phase, entry.reply_bytes) = (Phase::Polling, reply_bytes);
        state.submitted = index.wrapping_add(1);
        device.ring(state.submitted);
        Ok(index)
    }

    /// Waits for the command that [`Self::submit`] numbered, and reads its reply.
    pub(super) fn wait(&self, index: u32, opcode: Opcode, reply: &mut [u8]) -> Result {
        let start = Instant::<Monotonic>::now();
        while !self.queue.is_done(index) && start.elapsed() < SPIN_TIME {
            kernel::processor::cpu_relax();
        }
        let mut state = self.queue.state.lock();
        if let Some(result) = self.collect(&mut state, reply) {
            return result;
        }
        self.ask_for_interrupt(&mut state, index);
        drop(state);
        self.sleep(opcode, reply)
    }

    /// The command's outcome, if it is done.
    fn collect(&self, state: &mut State, reply: &mut [u8]) -> Option<Result> {
        self.queue.reap(state);
        let entry = &mut state.entries[self.number];
        let Phase::Done(result) = entry.phase else {
            return None;
        };
        entry.phase = Phase::Idle;
        Some(result.map(|()| reply.copy_from_slice(&entry.reply[..reply.len()])))
    }

    /// The command must not have been reaped, or its slot may be another's.
    pub(super) fn ask_for_interrupt(&self, state: &mut State, index: u32) {
        state.entries[self.number].phase = Phase::Sleeping;
        self.queue.signals[self.number].clear();
        let polling = slot_of(index) * COMMAND_SLOT_BYTES + offset_of!(CommandHeader, polling);
        // The byte is within the memory, and without an interrupt we would still look again.
        let _ = self.queue.device.write(polling, &[0]);
        // Pairs with the device's fence between writing the count and reading that byte.
        dma_mb(Full);
    }

    fn sleep(&self, opcode: Opcode, reply: &mut [u8]) -> Result {
        let (queue, signal) = (self.queue, &self.queue.signals[self.number]);
        let mut is_killable = Killable::during(opcode) == Killable::Always;
        // The commands ahead of this one each get the whole deadline.
        let (mut progress, mut since) = (None, Instant::<Monotonic>::now());
        let cause = loop {
            // Read first, so that a long stall of our own is not held against the device.
            let elapsed = since.elapsed();
            let mut state = queue.state.lock();
            if let Some(result) = self.collect(&mut state, reply) {
                return result;
            }
            let reaped = Some(state.reaped);
            drop(state);
            if queue.is_dead() {
                return Err(EIO);
            } else if progress != reaped {
                (progress, since) = (reaped, Instant::now());
            } else if elapsed > D::DEADLINE {
                break "it timed out";
            } else if !queue.device.is_running() {
                break "it stopped";
            }
            if !is_killable {
                signal.wait(RECHECK_INTERVAL);
            } else if signal.wait_killable(RECHECK_INTERVAL).is_err() {
                if self.abandon() {
                    return Err(EINTR);
                }
                is_killable = false;
            }
        };
        queue.give_up(fmt!("{} during command {:?}", cause, opcode));
        Err(EIO)
    }

    /// Leaves the command in flight to itself, unless every other tag has been left so: someone has
    /// to watch the deadline.
    pub(super) fn abandon(&self) -> bool {
        let mut state = self.queue.state.lock();
        let is_abandoned = |entry: &&Entry| entry.phase == Phase::Abandoned;
        if state.entries.iter().filter(is_abandoned).count() == TAGS - 1 {
            return false;
        }
        let entry = &mut state.entries[self.number];
        if entry.phase == Phase::Sleeping {
            entry.phase = Phase::Abandoned;
            self.is_abandoned.set(true);
        }
        true
    }
}

impl<D: Device> Drop for Tag<'_, D> {
    fn drop(&mut self) {
        // A command that is still in flight otherwise is one of a dead device, and is never reaped.
        if !self.is_abandoned.get() {
            self.queue
                .free(&mut self.queue.state.lock().entries[self.number]);
        }
    }
}

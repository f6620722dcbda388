// SPDX-License-Identifier: GPL-2.0

//! The command queue, and giving up on a device that does not answer.
//!
//! A caller holds a tag from before its first command until it has read the last reply. There are
//! as many tags as slots, so the queue never overflows. Whoever sees that commands are done copies
//! their replies out to their tags, so a caller that is slow to wake holds up no other.
//!
//! Memory reclaim runs commands to take pages from the device, so nothing here may allocate.

mod extents;
mod tag;
#[cfg(CONFIG_INFINIBAND_FERRO_KUNIT_TEST)]
mod tests;

use core::mem::offset_of;
use extents::Extents;
use ferro_abi::{
    command::{Command, CommandHeader, Opcode, Status, COMMAND_SLOTS, COMMAND_SLOT_BYTES},
    memory::Extent,
};
use kernel::{
    fmt, new_mutex, new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        barrier::{dma_mb, Read},
        Mutex, SpinLockIrq,
    },
    time::Delta,
};
use rdma::support::{Semaphore, Signal};
use tag::Tag;

const TAGS: usize = COMMAND_SLOTS as usize;
const SLOTS_BYTES: usize = TAGS * COMMAND_SLOT_BYTES;
const BODY: usize = size_of::<CommandHeader>();

/// The memory that the queue shares with the device: the slots, then each tag's extents.
pub(crate) const MEMORY_BYTES: usize = SLOTS_BYTES + TAGS * extents::TABLE_BYTES;

/// What the queue needs of a device, and of [`MEMORY_BYTES`] that are shared with it.
pub(crate) trait Device {
    /// A device that finishes no command for this long is dead.
    const DEADLINE: Delta;

    /// The memory's bus address.
    fn address(&self) -> u64;
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result;
    fn write(&self, offset: usize, bytes: &[u8]) -> Result;
    /// Reads a word in one access.
    fn load(&self, offset: usize) -> Result<u32>;
    /// Announces the count of commands submitted, after the writes that came before.
    fn ring(&self, count: u32);
    fn is_running(&self) -> bool;
    /// Ends the device's access to all memory.
    fn cut_off(&self, reason: fmt::Arguments<'_>);
}

/// For how long the caller of a command can be killed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Killable {
    /// The command changes nothing, so nobody needs its outcome.
    Always,
    /// It may fail, but once submitted it may give the device an object or memory to keep.
    UntilSubmitted,
    /// Dying tasks release what they hold with it, and cannot take a failure.
    Never,
}

impl Killable {
    fn during(opcode: Opcode) -> Self {
        use Opcode::*;
        match opcode {
            QueryDevice | QueryPort | QueryGid | QueryPkey | QueryCounters | QuerySrq | QueryQp
            | ReadMemory => Self::Always,
            AddExtents | CreateEventQueue | SetShadowDoorbell | Allocate | SetLink
            | SetDescription | CreateRegion | ModifyRegion | CreateCq | ResizeCq | CreateSrq
            | ModifySrq | CreateQp | CreateOdpRegion | MapPages | AllocateMemory | WriteMemory
            | ModerateCq | CreateCounterSet => Self::UntilSubmitted,
            Destroy | ModifyPort | ProcessMad | ModifyQp | Multicast | SetGid | SetNetdev
            | UnmapPages | FailPageFault | ReplayPageFaults | RevokeRegion | BindCounterSet
            | QueryCounterSet => Self::Never,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Free,
    /// The tag is held, and has no command in flight.
    Idle,
    Polling,
    Sleeping,
    /// The caller has left, so the tag is free once its command is done.
    Abandoned,
    Done(Result),
}

/// What the queue knows of a tag.
#[derive(Clone, Copy)]
struct Entry {
    phase: Phase,
    reply_bytes: usize,
    reply: [u8; COMMAND_SLOT_BYTES - BODY],
}

struct State {
    submitted: u32,
    reaped: u32,
    /// The tag of the command in each slot.
    owners: [usize; TAGS],
    entries: KVec<Entry>,
}

/// The slot of the command that has this many before it.
fn slot_of(index: u32) -> usize {
    (index % COMMAND_SLOTS) as usize
}

fn outcome(status: u32) -> Result {
    match Status::from_raw(status) {
        Some(Status::Success) => Ok(()),
        Some(Status::Unsupported) => Err(EOPNOTSUPP),
        Some(Status::Invalid | Status::NoSuchObject) => Err(EINVAL),
        Some(Status::Exhausted) => Err(ENOMEM),
        Some(Status::Busy) => Err(EBUSY),
        Some(Status::WrongState) => Err(EAGAIN),
        Some(Status::BadAddress) => Err(EFAULT),
        None => Err(EPROTO),
    }
}

#[pin_data]
pub(crate) struct CommandQueue<D> {
    pub(crate) device: D,
    #[pin]
    state: SpinLockIrq<State>,
    /// Counts the tags that are free.
    #[pin]
    free_tags: Semaphore,
    /// Wakes the holder of each tag.
    #[pin]
    signals: [Signal; TAGS],
    #[pin]
    stopping: Mutex<()>,
    /// Set, under `stopping`, once the device can no longer reach memory.
    dead: Atomic<bool>,
}

impl<D: Device> CommandQueue<D> {
    pub(crate) fn new(device: D) -> impl PinInit<Self, Error> {
        const FREE: Entry = Entry {
            phase: Phase::Free,
            reply_bytes: 0,
            reply: [0; COMMAND_SLOT_BYTES - BODY],
        };
        try_pin_init!(Self {
            device,
            state <- new_spinlock_irq!(State {
                submitted: 0,
                reaped: 0,
                owners: [0; TAGS],
                entries: KVec::from_elem(FREE, TAGS, GFP_KERNEL)?,
            }),
            free_tags <- Semaphore::new(TAGS as u16),
            signals <- pin_init::pin_init_array_from_fn(|_| Signal::new()),
            stopping <- new_mutex!(()),
            dead: Atomic::new(false),
        })
    }

    /// Runs a command. After any outcome but success the device has no hold on the buffer.
    ///
    /// # Errors
    ///
    /// `EIO` if the device is dead, `EINTR` if the caller is being killed and the command allows
    /// that, `EAGAIN` for [`Status::WrongState`], or what else the device says.
    pub(crate) fn run<C: Command>(
        &self,
        command: C,
        mut buffer: impl Iterator<Item = Extent>,
    ) -> Result<C::Reply> {
        let mut reply = C::Reply::default();
        self.transact(
            C::OPCODE,
            command.as_bytes(),
            &mut buffer,
            reply.as_mut_bytes(),
        )?;
        Ok(reply)
    }

    fn transact(
        &self,
        opcode: Opcode,
        request: &[u8],
        buffer: &mut dyn Iterator<Item = Extent>,
        reply: &mut [u8],
    ) -> Result {
        let tag = Tag::claim(self, Killable::during(opcode))?;
        let execute = |extents: Extents<'_>| tag.execute(opcode, request, extents, reply);
        extents::stage(&tag, buffer, execute)
    }

    /// Whether the device has finished the command that has `index` before it.
    fn is_done(&self, index: u32) -> bool {
        let word = slot_of(index) * COMMAND_SLOT_BYTES + offset_of!(CommandHeader, done);
        // A caller that looks without the lock may find that the slot has been used again.
        (self.device.load(word)).is_ok_and(|done| done.wrapping_sub(index) as i32 > 0)
    }

    /// Hands the outcomes of finished commands to their tags, which frees their slots.
    fn reap(&self, state: &mut State) {
        while state.reaped != state.submitted && !self.is_dead() && self.is_done(state.reaped) {
            // The status and the reply are read after the word that says they are there.
            dma_mb(Read);
            let slot = slot_of(state.reaped);
            let (start, tag) = (slot * COMMAND_SLOT_BYTES, state.owners[slot]);
            state.reaped = state.reaped.wrapping_add(1);
            let entry = &mut state.entries[tag];
            let result = (self.device.load(start + offset_of!(CommandHeader, status)))
                .and_then(outcome)
                .and_then(|()| {
                    self.device
                        .read(start + BODY, &mut entry.reply[..entry.reply_bytes])
                });
            match core::mem::replace(&mut entry.phase, Phase::Done(result)) {
                Phase::Sleeping => self.signals[tag].raise(),
                Phase::Abandoned => self.free(entry),
                _ => {}
            }
        }
    }

    fn free(&self, entry: &mut Entry) {
        entry.phase = Phase::Free;
        self.free_tags.up();
    }

    pub(crate) fn interrupt(&self) {
        self.reap(&mut self.state.lock());
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.dead.load(Acquire)
    }

    /// Stops the device, unless that has been done, and fails every command from now on.
    pub(crate) fn give_up(&self, reason: fmt::Arguments<'_>) {
        let _stopping = self.stopping.lock();
        if !self.is_dead() {
            self.device.cut_off(reason);
            self.dead.store(true, Release);
            self.signals.iter().for_each(Signal::raise);
        }
    }
}

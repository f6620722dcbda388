// SPDX-License-Identifier: GPL-2.0

//! Work requests from consumers in the kernel.

mod list;
mod receive;
mod send;

pub use receive::ReceiveRequests;
pub use send::{
    Destination, Extra, FastRegistration, Operation, Remote, SendFlags, SendRequest, SendRequests,
};

use crate::{bindings, completion::Opcode};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// Tells a work queue from every other that has ever existed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct QueueId(u64);

impl QueueId {
    fn new() -> Self {
        static NEXT: Atomic<u64> = Atomic::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// Knows which requests of a work queue their consumer still waits for.
pub(crate) struct Queue {
    pub(crate) id: QueueId,
    /// Whether a completion also ends every earlier request, as it does except in an SRQ.
    in_order: bool,
    /// The place of the next request.
    accepted: Atomic<u64>,
    /// The consumer may have freed the requests before this place.
    ended: Atomic<u64>,
}

impl Queue {
    fn new(id: QueueId, in_order: bool) -> Self {
        Self {
            id,
            in_order,
            accepted: Atomic::new(0),
            ended: Atomic::new(0),
        }
    }

    /// A QP's own queue.
    pub(crate) fn own() -> Self {
        Self::new(QueueId::new(), true)
    }

    /// An SRQ.
    pub(crate) fn shared() -> Self {
        Self::new(QueueId::new(), false)
    }

    /// This SRQ as the receive queue of a QP.
    pub(crate) fn share(&self) -> Self {
        Self::new(self.id, false)
    }

    /// Ends a request, and says whether the consumer was still waiting for it.
    pub(crate) fn end(&self, request: &WorkId) -> bool {
        !self.in_order || self.end_before(request.place + 1)
    }

    /// Ends every request, as a reset of the QP does. Those of an SRQ go on.
    pub(crate) fn end_all(&self) {
        self.end_before(self.accepted.load(Relaxed));
    }

    /// Says whether that ended any request.
    fn end_before(&self, place: u64) -> bool {
        let mut ended = self.ended.load(Relaxed);
        while ended < place {
            match self.ended.cmpxchg(ended, place, Relaxed) {
                Ok(_) => return true,
                Err(newer) => ended = newer,
            }
        }
        false
    }
}

/// What a request allows its completion to say.
#[derive(Clone, Copy)]
pub(crate) struct Expected {
    pub(crate) opcode: Opcode,
    /// The length of its buffers.
    pub(crate) bytes: u32,
    /// Whether the consumer wants to hear of a success.
    pub(crate) signaled: bool,
}

impl Expected {
    fn new(opcode: Opcode, sges: &[Sge], signaled: bool) -> Self {
        Self {
            opcode,
            bytes: (sges.iter()).fold(0, |sum, sge| sge.bytes.saturating_add(sum)),
            signaled,
        }
    }
}

/// The right to complete one work request, once.
///
/// Consumers keep pointers in the ids of their requests, so a driver cannot see or forge one. It
/// keeps this until it [pushes](crate::completion::Completions::push) the completion, or drops it
/// if there is none.
pub struct WorkId {
    pub(crate) value: u64,
    pub(crate) queue: QueueId,
    pub(crate) expected: Expected,
    /// How many requests the queue had accepted before this one.
    place: u64,
}

/// A piece of local memory.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Sge {
    /// Its address within the region.
    pub address: u64,
    /// Its length.
    pub bytes: u32,
    /// The region's local key.
    pub key: u32,
}

static_assert!(size_of::<Sge>() == size_of::<bindings::ib_sge>());
static_assert!(core::mem::offset_of!(Sge, key) == core::mem::offset_of!(bindings::ib_sge, lkey));

/// # Safety
///
/// `list` has `count` entries during `'a`, if `count` is positive.
unsafe fn sges<'a>(list: *const bindings::ib_sge, count: c_int) -> Result<&'a [Sge]> {
    Ok(match usize::try_from(count)? {
        0 => &[],
        // SAFETY: The caller vouches for the entries, and `Sge` has their layout.
        count => unsafe { core::slice::from_raw_parts(list.cast(), count) },
    })
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Event queue entries.
//!
//! Event queue `n` raises MSI-X vector `n` after new entries. Queue 0 takes asynchronous events
//! and shares its vector with the command queue; the others take completion events. No event is
//! lost: while a queue is full the device holds its events back, merging equal ones.

use crate::{
    limits::MAX_EVENTS,
    ring::{Ring, RingKind},
};

const ENTRY_BYTES: u32 = size_of::<Event>() as u32;
const PAGE_FAULT_BYTES: u32 = size_of::<PageFaultEvent>() as u32;

/// The event queue of asynchronous events.
pub const ASYNC_EVENT_QUEUE: u32 = 0;

/// The geometries of event queues.
pub const EVENT_RING: RingKind = RingKind {
    max_depth: MAX_EVENTS,
    min_entry_bytes: ENTRY_BYTES,
    max_entry_bytes: PAGE_FAULT_BYTES,
};

impl Ring {
    /// The smallest event queue with room for `entries`, or `None` past the limit.
    pub fn for_events(entries: u32) -> Option<Self> {
        Self::holding(EVENT_RING, entries, ENTRY_BYTES)
    }

    /// The same, for a queue that takes page faults too.
    pub fn for_page_faults(entries: u32) -> Option<Self> {
        Self::holding(EVENT_RING, entries, PAGE_FAULT_BYTES)
    }
}

layout! {
    /// Something that happened.
    struct Event[16] {
        /// What the driver gave when it created the object; zero for a port. Unlike an object's
        /// number it need never be reused, so a late event cannot reach a new object.
        0 => cookie: u64,
        /// An [`EventKind`].
        8 => kind: u8,
        9 => port: u8,
    }

    /// A QP waits for a page of the region that has the event's cookie. The driver answers with
    /// [`MapPages`](crate::command::MapPages) or [`FailPageFault`](crate::command::FailPageFault).
    struct PageFaultEvent[32] {
        0 => event: Event,
        /// Of the page, in the region's page table.
        16 => address: u64,
        /// Tells this fault from others on the same page.
        24 => token: u32,
        /// How many pages from there on the message is likely to need. They may pass the region's
        /// end.
        28 => pages: u16,
        30 => write: u8,
    }
}

numbered! {
    /// What happened. The driver ignores kinds that it does not know.
    enum EventKind: u8 {
        CqError = 0,
        QpFatal = 1,
        QpRequestError = 2,
        QpAccessError = 3,
        CommunicationEstablished = 4,
        SendQueueDrained = 5,
        PathMigrated = 6,
        PathMigrationError = 7,
        PortActive = 9,
        PortError = 10,
        LidChange = 11,
        PkeyChange = 12,
        SmChange = 13,
        SrqError = 14,
        SrqLimitReached = 15,
        LastWqeReached = 16,
        ClientReregister = 17,
        GidChange = 18,
        /// An armed completion queue has a new entry.
        Completion = 128,
        /// The entry is a [`PageFaultEvent`].
        PageFault = 129,
    }
}

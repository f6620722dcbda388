// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Rings in host memory: work queues, completion queues and event queues.
//!
//! A ring is a power-of-two number of entries of a power-of-two size, then a block of words that
//! software writes, then one that the device writes. It starts on a page boundary and starts out
//! as zeros. Both indices count entries freely and wrap at 2^32. Each side keeps its own index
//! privately and distrusts the other's.
//!
//! # Doorbells
//!
//! After it stores its index, software issues a full fence and reads [`Word::DoorbellOff`]; it
//! rings only if that is zero. The device sets the word while it is sure to look at the ring again.
//! After clearing it, the device issues a full fence and reads software's index once more. So it
//! stays set on a receive queue until the QP fails, and on an event queue until that is full.
//! Shared receive queues and completion queues have no doorbell.
//!
//! # Arming a completion queue
//!
//! Software increments [`Word::ArmAny`] or [`Word::ArmSolicited`] and issues a full fence. After it
//! publishes completions, the device issues a full fence and reads both words. A word that differs
//! from its value at the last event arms the queue; the event disarms both.

use crate::limits::PAGE_BYTES;

/// The size of the two blocks of [`Word`]s.
pub const CONTROL_WORDS_BYTES: usize = 128;

/// The 32-bit words after a ring's entries. Each side writes a cache line of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// Entries posted to a work queue, or taken from a completion or event queue.
    SoftwareIndex = 0,
    /// Counts requests for an event at the next completion.
    ArmAny = 4,
    /// Counts requests for an event at the next solicited or failed completion.
    ArmSolicited = 8,
    /// Entries written to a completion or event queue, or released in a work queue.
    ///
    /// A work request is released just before its completion is published, so an unsignalled one
    /// holds its slot until a later one completes. In an SRQ it is released when it is taken.
    DeviceIndex = 64,
    /// Not zero while the device needs no doorbell for this ring.
    DoorbellOff = 68,
    /// Not zero once a user's completion queue is not worth waiting on, because the device has died
    /// or is being removed. The driver writes this one, on removal while the device still runs.
    Failed = 72,
}

layout! {
    /// A ring's geometry as it travels, unchecked. All zeros means no ring.
    struct RingShape[8] {
        0 => depth: u32,
        4 => entry_bytes: u32,
    }
}

/// The checked geometry of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ring {
    depth: u32,
    entry_bytes: u32,
}

/// The geometries that one kind of ring may have.
#[derive(Clone, Copy, Debug)]
pub struct RingKind {
    pub(crate) max_depth: u32,
    pub(crate) min_entry_bytes: u32,
    pub(crate) max_entry_bytes: u32,
}

impl Ring {
    /// Checks a geometry that came from the other side.
    pub fn from_shape(kind: RingKind, shape: RingShape) -> Option<Self> {
        let (depth, entry_bytes) = (shape.depth, shape.entry_bytes);
        (depth.is_power_of_two()
            && depth <= kind.max_depth
            && entry_bytes.is_power_of_two()
            && (kind.min_entry_bytes..=kind.max_entry_bytes).contains(&entry_bytes))
        .then_some(Self { depth, entry_bytes })
    }

    /// The smallest ring that holds `entries` entries of `entry_bytes`.
    pub(crate) fn holding(kind: RingKind, entries: u32, entry_bytes: u32) -> Option<Self> {
        let shape = RingShape {
            depth: entries.checked_next_power_of_two()?,
            entry_bytes: entry_bytes
                .max(kind.min_entry_bytes)
                .checked_next_power_of_two()?,
            reserved: [],
        };
        Self::from_shape(kind, shape)
    }

    /// The geometry as it travels.
    pub fn shape(self) -> RingShape {
        RingShape {
            depth: self.depth,
            entry_bytes: self.entry_bytes,
            reserved: [],
        }
    }

    /// How many entries the ring holds. All of them can be in use at once.
    #[inline]
    pub fn depth(self) -> u32 {
        self.depth
    }

    /// The distance between entries. It divides the page size, so no entry crosses a page.
    #[inline]
    pub fn entry_bytes(self) -> usize {
        self.entry_bytes as usize
    }

    /// The position among the entries of the one with this free-running index.
    #[inline]
    pub fn slot(self, index: u32) -> usize {
        (index & (self.depth - 1)) as usize
    }

    /// The byte offset of the entry with this free-running index.
    #[inline]
    pub fn entry_offset(self, index: u32) -> usize {
        self.slot(index) * self.entry_bytes()
    }

    /// The byte offset of a control word.
    #[inline]
    pub fn word_offset(self, word: Word) -> usize {
        self.blocks_offset() + word as usize
    }

    /// The size of the ring with its control words, in whole pages.
    pub fn bytes(self) -> usize {
        (self.blocks_offset() + CONTROL_WORDS_BYTES).next_multiple_of(PAGE_BYTES)
    }

    /// How many entries lie between the indices, or `None` if no sound ring has such indices.
    #[inline]
    pub fn used(self, producer: u32, consumer: u32) -> Option<u32> {
        Some(producer.wrapping_sub(consumer)).filter(|&used| used <= self.depth)
    }

    /// Whether the producer may write another entry.
    #[inline]
    pub fn has_room(self, producer: u32, consumer: u32) -> bool {
        producer.wrapping_sub(consumer) < self.depth
    }

    #[inline]
    fn blocks_offset(self) -> usize {
        (self.depth as usize * self.entry_bytes()).next_multiple_of(CONTROL_WORDS_BYTES)
    }
}

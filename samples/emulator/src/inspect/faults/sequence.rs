// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Numbering a QP's packets in a way that timing and random starting PSNs do not change.

use ferro_ib::wire::Psn;
use std::collections::BTreeMap;

/// How many of a sequence's retransmitted packets are remembered.
const MAX_REMEMBERED: usize = 4096;

/// A packet's position among its QP's requests, or among its responses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Position {
    /// Its PSN, counted from the QP's first and without wrapping.
    pub ordinal: u64,
    /// How often it was sent before.
    pub retransmissions: u32,
}

/// One QP's requests, or its responses.
#[derive(Debug, Default)]
pub(super) struct Sequence {
    first_unsent: u64,
    retransmissions: BTreeMap<u64, u32>,
}

impl Sequence {
    /// Records a packet whose PSN is `offset` past the QP's first.
    pub fn record(&mut self, offset: Psn) -> Position {
        let next = Psn::new(self.first_unsent);
        let behind = u64::from(next.since(offset));
        if behind == 0 || behind > self.first_unsent.min(Psn::HISTORY.into()) {
            let ordinal = self.first_unsent + u64::from(offset.since(next));
            self.first_unsent = ordinal + 1;
            return Position {
                ordinal,
                retransmissions: 0,
            };
        }
        if self.retransmissions.len() == MAX_REMEMBERED {
            self.retransmissions.pop_first();
        }
        let ordinal = self.first_unsent - behind;
        let count = self.retransmissions.entry(ordinal).or_default();
        *count = count.wrapping_add(1);
        Position {
            ordinal,
            retransmissions: *count,
        }
    }
}

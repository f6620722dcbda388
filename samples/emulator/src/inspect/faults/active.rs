// SPDX-License-Identifier: GPL-2.0 OR MIT

//! An injected fault: when it fires, and how often it has.
//!
//! Faults use no stream of random numbers, whose order would depend on timing. Each draw is a hash
//! of the seed, the spec, the QP, and the event's position among that QP's events.

use super::trigger::{Origin, Trigger, TriggerKind};
use ferro_control::fault::{Action, Fault};
use ferro_ib::Nanos;
use ferro_topology::Topology;
use std::collections::HashMap;

/// How many of a fault's hits get a line in the log.
const LOGGED_HITS: u64 = 20;

#[derive(Debug)]
pub(super) struct ActiveFault {
    pub number: usize,
    pub fault: Fault,
    pub starts: Nanos,
    pub waits_for_timer: bool,
    /// How many matching events each origin has had.
    pub events: HashMap<Origin, u64>,
    pub hits: u64,
    /// The hits on requests that were sent for the first time.
    hits_on_new_requests: u64,
    /// The seed, mixed with the spec.
    key: u64,
}

impl ActiveFault {
    pub fn new(number: usize, fault: Fault, seed: u64, now: Nanos) -> Self {
        Self {
            number,
            key: fault.text.bytes().map(u64::from).fold(seed, mix),
            starts: now + fault.schedule.at,
            waits_for_timer: fault.is_timed(),
            events: HashMap::new(),
            hits: 0,
            hits_on_new_requests: 0,
            fault,
        }
    }

    pub fn is_exhausted(&self) -> bool {
        self.fault
            .schedule
            .count
            .is_some_and(|count| self.hits >= count)
    }

    /// Counts a matching event. If the fault fires on it, returns a random number for the details.
    pub fn draw(&mut self, trigger: &Trigger) -> Option<u64> {
        let ((node, qpn), schedule) = (trigger.origin(), &self.fault.schedule);
        let events = self.events.entry((node, qpn)).or_default();
        let (is_new, position) = match trigger.kind {
            TriggerKind::Packet {
                position,
                is_response,
                class: None,
                ..
            } => (
                position.retransmissions == 0,
                [
                    position.ordinal,
                    position.retransmissions.into(),
                    is_response.into(),
                ],
            ),
            _ => (true, [*events, 0, 0]),
        };
        *events += u64::from(is_new);
        let number = events
            .checked_sub(schedule.after.unwrap_or(0))
            .filter(|&number| number > 0 || !schedule.counts_events())?;
        let origin = [
            node.map_or(u64::MAX, |node| node as u64),
            qpn.unwrap_or(0).into(),
        ];
        let random = origin.into_iter().chain(position).fold(self.key, mix);
        let uniform = (random >> 11) as f64 / (1u64 << 53) as f64;
        let fires = schedule.nth.is_none_or(|nth| is_new && number == nth)
            && schedule
                .every
                .is_none_or(|every| is_new && number % every == 0)
            && schedule
                .probability
                .is_none_or(|probability| uniform < probability);
        fires.then(|| mix(random, 0))
    }

    pub fn record_hit(&mut self, trigger: &Trigger, topology: &Topology, log: &mut Vec<String>) {
        self.hits += 1;
        if let TriggerKind::Packet {
            position,
            is_response: false,
            ..
        } = trigger.kind
        {
            self.hits_on_new_requests += u64::from(position.retransmissions == 0);
        }
        if self.hits <= LOGGED_HITS {
            log.push(format!(
                "{} hit {}",
                self.title(),
                trigger.describe(topology)
            ));
        } else if self.hits == LOGGED_HITS + 1 {
            log.push(format!("{} goes on, and is only counted", self.title()));
        }
    }

    fn title(&self) -> String {
        format!("fault {} ({})", self.number, self.fault.text)
    }

    /// The fault's title, if it had to fire and has not.
    pub fn title_if_missed(&self) -> Option<String> {
        (self.hits == 0 && self.fault.schedule.must_fire()).then(|| self.title())
    }

    pub fn report(&self) -> String {
        match (self.title(), self.hits) {
            (title, 0) => format!("warning: {title} never fired"),
            (title, 1) => format!("{title} fired once"),
            (title, hits)
                if matches!(self.fault.action, Action::Packet(_))
                    && self.fault.selector.device.is_none() =>
            {
                let new = self.hits_on_new_requests;
                format!("{title} fired {hits} times, {new} of them on new requests")
            }
            (title, hits) => format!("{title} fired {hits} times"),
        }
    }
}

/// A step of SplitMix64. It is written out here so that a seed means the same in every build.
fn mix(state: u64, word: u64) -> u64 {
    let mut z = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

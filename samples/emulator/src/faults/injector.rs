// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The rules in force, and the record of what they did.
//!
//! There is no stream of random numbers, whose order timing would change. Each draw is a hash of
//! the seed, the rule, the QP and the occasion's place among that QP's own.

use super::{Action, Fault, Occasion, Place, Site, StateChange};
use crate::{wire::Psn, Nanos};
use anyhow::{bail, Result};
use std::collections::{BTreeMap, HashMap};

/// Firings of one rule that get a line each.
const TOLD: u64 = 20;
/// Packets of one flow whose repeats are remembered.
const REMEMBERED: usize = 4096;

/// A node and a QP number; either may be missing.
pub type Party = (Option<usize>, Option<u32>);

#[derive(Debug)]
struct Armed {
    number: usize,
    rule: Fault,
    /// The seed, mixed with the rule's text.
    key: u64,
    starts: Nanos,
    waits_for_clock: bool,
    seen: HashMap<Party, u64>,
    fired: u64,
    /// Firings on requests that were sent for the first time.
    fired_first: u64,
}

/// One QP's requests, or its responses.
#[derive(Debug, Default)]
struct Flow {
    unsent: u64,
    repeats: BTreeMap<u64, u32>,
}

#[derive(Debug, Default)]
pub struct Injector {
    seed: u64,
    announced: Option<u64>,
    now: Nanos,
    armed: Vec<Armed>,
    /// The reports of the rules that have ended, by their numbers.
    ended: BTreeMap<usize, String>,
    /// The first of those that had to fire, and did not.
    missed: Option<String>,
    flows: HashMap<(Party, bool), Flow>,
    /// The rule that last held up each QP's traffic.
    culprits: HashMap<Party, usize>,
    upsets: Vec<(StateChange, Occasion)>,
    notes: Vec<String>,
}

impl Injector {
    pub fn set_time(&mut self, now: Nanos) {
        self.now = now;
    }

    /// For the rules that are added from now on.
    pub fn set_seed(&mut self, seed: u64) {
        self.seed = seed;
    }

    pub fn active(&self) -> usize {
        self.armed.len()
    }

    pub fn add(&mut self, rule: Fault) {
        if self.announced.replace(self.seed) != Some(self.seed) {
            self.notes.push(format!("fault seed {}", self.seed));
        }
        self.armed.push(Armed {
            number: 1 + self.armed.len() + self.ended.len(),
            key: rule.text.bytes().map(u64::from).fold(self.seed, mix),
            starts: self.now + rule.schedule.at,
            waits_for_clock: rule.is_timed(),
            seen: HashMap::new(),
            fired: 0,
            fired_first: 0,
            rule,
        });
    }

    pub fn clear(&mut self) {
        self.end(|_| true);
        self.flows.clear();
    }

    fn end(&mut self, is_over: impl Fn(&Armed) -> bool) {
        self.armed.retain(|armed| {
            if is_over(armed) {
                self.ended.insert(armed.number, armed.report());
                self.missed = self.missed.take().or(armed.title_if_missed());
            }
            !is_over(armed)
        });
    }

    pub fn is_idle(&self) -> bool {
        self.armed.is_empty()
    }

    pub fn watches_packets(&self) -> bool {
        self.armed.iter().any(|armed| {
            matches!(armed.rule.action, Action::Packet(_) | Action::State(_))
                && !armed.waits_for_clock
        })
    }

    /// When a timed rule is next due.
    pub fn next_time(&self) -> Option<Nanos> {
        let timed = self.armed.iter().filter(|armed| armed.waits_for_clock);
        timed.map(|armed| armed.starts).min()
    }

    /// Fires the timed rules that are due on all that suits them. One that finds no QP yet takes
    /// the first that sends.
    pub fn strike(&mut self, targets: &[Occasion]) {
        for armed in &mut self.armed {
            if !armed.waits_for_clock || armed.starts > self.now {
                continue;
            }
            armed.waits_for_clock = false;
            for target in targets {
                if target.suits(&armed.rule) && !armed.is_spent() {
                    armed.fire(target, &mut self.upsets, &mut self.notes);
                }
            }
            armed.rule.schedule.count = Some(armed.fired.max(1));
        }
        self.end(Armed::is_spent);
    }

    /// Places a packet, given how far its PSN is from its QP's first.
    pub fn place(&mut self, party: Party, is_response: bool, psn: Psn) -> Place {
        let flow = self.flows.entry((party, is_response)).or_default();
        let behind = u64::from(Psn::new(flow.unsent).since(psn));
        if behind == 0 || behind > flow.unsent.min(Psn::HISTORY.into()) {
            let ordinal = flow.unsent + u64::from(psn.since(Psn::new(flow.unsent)));
            flow.unsent = ordinal + 1;
            return Place {
                ordinal,
                repeats: 0,
            };
        }
        if flow.repeats.len() == REMEMBERED {
            flow.repeats.pop_first();
        }
        let ordinal = flow.unsent - behind;
        let repeats = flow.repeats.entry(ordinal).or_default();
        *repeats = repeats.wrapping_add(1);
        Place {
            ordinal,
            repeats: *repeats,
        }
    }

    /// What the rules do on this occasion, each with a number to draw its details from.
    pub fn decide(&mut self, occasion: &Occasion) -> Vec<(Action, u64)> {
        let mut actions = Vec::new();
        for armed in &mut self.armed {
            if armed.waits_for_clock || armed.starts > self.now || !occasion.suits(&armed.rule) {
                continue;
            }
            if let Some(draw) = armed.draw(occasion) {
                armed.fire(occasion, &mut self.upsets, &mut self.notes);
                actions.push((armed.rule.action, mix(draw, 0)));
                if matches!(armed.rule.action, Action::Packet(_) | Action::Rnr) {
                    self.culprits.insert(party_of(occasion), armed.number);
                }
            }
        }
        if !actions.is_empty() {
            self.end(Armed::is_spent);
        }
        actions
    }

    /// Starts a QP's counts afresh, when it is reset or destroyed.
    pub fn forget(&mut self, node: usize, qpn: u32) {
        let party = (Some(node), Some(qpn));
        self.flows.remove(&(party, false));
        self.flows.remove(&(party, true));
        self.culprits.remove(&party);
        for armed in &mut self.armed {
            armed.seen.remove(&party);
        }
    }

    /// The number of the last rule that touched this QP's packets.
    pub fn culprit(&self, node: usize, qpn: u32) -> Option<usize> {
        self.culprits.get(&(Some(node), Some(qpn))).copied()
    }

    pub fn take_upsets(&mut self) -> Vec<(StateChange, Occasion)> {
        std::mem::take(&mut self.upsets)
    }

    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    pub fn check_fired(&self) -> Result<()> {
        let waiting = || self.armed.iter().find_map(Armed::title_if_missed);
        match self.missed.clone().or_else(waiting) {
            Some(title) => bail!("{title} had to fire; give it optional=yes if it need not"),
            None => Ok(()),
        }
    }

    /// A line for each rule that there has been.
    pub fn report(&self) -> Vec<String> {
        let mut lines = self.ended.clone();
        lines.extend(
            self.armed
                .iter()
                .map(|armed| (armed.number, armed.report())),
        );
        let seed = self.announced.map(|seed| format!("fault seed {seed}"));
        seed.into_iter().chain(lines.into_values()).collect()
    }
}

impl Armed {
    fn is_spent(&self) -> bool {
        self.rule
            .schedule
            .count
            .is_some_and(|count| self.fired >= count)
    }

    /// Counts a suitable occasion, and returns a random number if the rule takes it.
    fn draw(&mut self, occasion: &Occasion) -> Option<u64> {
        let (party, schedule) = (party_of(occasion), &self.rule.schedule);
        let seen = self.seen.entry(party).or_default();
        let (is_new, place) = match occasion.site {
            Site::Packet {
                place,
                is_response,
                class: None,
                ..
            } => (
                place.repeats == 0,
                [place.ordinal, place.repeats.into(), is_response.into()],
            ),
            _ => (true, [*seen, 0, 0]),
        };
        *seen += u64::from(is_new);
        let past = seen
            .checked_sub(schedule.after.unwrap_or(0))
            .filter(|&past| past > 0 || !schedule.counts_events())?;
        let who = [
            party.0.map_or(u64::MAX, |node| node as u64),
            party.1.unwrap_or(0).into(),
        ];
        let draw = who.into_iter().chain(place).fold(self.key, mix);
        let chance = (draw >> 11) as f64 / (1u64 << 53) as f64;
        (schedule.nth.is_none_or(|nth| is_new && past == nth)
            && schedule
                .every
                .is_none_or(|every| is_new && past % every == 0)
            && schedule
                .probability
                .is_none_or(|probability| chance < probability))
        .then_some(draw)
    }

    fn fire(
        &mut self,
        occasion: &Occasion,
        upsets: &mut Vec<(StateChange, Occasion)>,
        notes: &mut Vec<String>,
    ) {
        self.fired += 1;
        if let Site::Packet {
            place,
            is_response: false,
            ..
        } = occasion.site
        {
            self.fired_first += u64::from(place.repeats == 0);
        }
        if let Action::State(upset) = self.rule.action {
            upsets.push((upset, *occasion));
        }
        if self.fired <= TOLD {
            notes.push(format!("{} hit {occasion}", self.title()));
        } else if self.fired == TOLD + 1 {
            notes.push(format!("{} goes on, and is only counted", self.title()));
        }
    }

    fn title(&self) -> String {
        format!("fault {} ({})", self.number, self.rule.text)
    }

    fn title_if_missed(&self) -> Option<String> {
        (self.fired == 0 && self.rule.schedule.must_fire()).then(|| self.title())
    }

    fn report(&self) -> String {
        match (self.title(), self.fired) {
            (title, 0) => format!("warning: {title} never fired"),
            (title, 1) => format!("{title} fired once"),
            (title, times) if matches!(self.rule.action, Action::Packet(_)) => {
                format!(
                    "{title} fired {times} times, {} of them on new requests",
                    self.fired_first
                )
            }
            (title, times) => format!("{title} fired {times} times"),
        }
    }
}

fn party_of(occasion: &Occasion) -> Party {
    (occasion.node, occasion.qp.map(|qp| qp.qpn))
}

/// A step of SplitMix64. It is spelled out so that a seed means the same in every build.
fn mix(state: u64, word: u64) -> u64 {
    let mut z = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

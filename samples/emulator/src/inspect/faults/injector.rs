// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The active faults, and the record of those that have ended.

use super::{
    active::ActiveFault,
    sequence::Sequence,
    trigger::{Origin, Trigger},
};
use crate::{fabric::PortId, inspect::qp_info::QpId};
use anyhow::{bail, Result};
use ferro_control::fault::{Action, Plan, StateChange};
use ferro_ib::Nanos;
use ferro_topology::Topology;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

#[derive(Debug, Default)]
pub(in crate::inspect) struct Injector {
    pub(super) now: Nanos,
    /// Known from the first injection on.
    pub topology: Arc<Topology>,
    /// The number of the fault that last dropped a packet on a cable.
    pub last_cable_hit: usize,
    /// For the faults that are injected from now on.
    seed: u64,
    logged_seed: Option<u64>,
    active: Vec<ActiveFault>,
    /// The reports of the faults that have ended, by their numbers.
    ended: BTreeMap<usize, String>,
    /// The first of those that had to fire, and did not.
    missed: Option<String>,
    /// The requests and the responses of each origin.
    pub(super) sequences: HashMap<Origin, [Sequence; 2]>,
    /// The fault that last disturbed each origin's traffic.
    last_hits: HashMap<Origin, usize>,
    /// State changes that have fired, and wait until no QP is running.
    pub(super) pending: Vec<(StateChange, Trigger)>,
    pub log: Vec<String>,
}

impl Injector {
    pub fn inject(&mut self, plan: Plan, clear: bool, now: Nanos) -> Result<()> {
        plan.check_room(if clear { 0 } else { self.active.len() })?;
        if clear {
            self.end(|_| true);
            self.sequences.clear();
        }
        self.seed = plan.seed.unwrap_or(self.seed);
        for fault in plan.faults {
            if self.logged_seed.replace(self.seed) != Some(self.seed) {
                self.log.push(format!("fault seed {}", self.seed));
            }
            let number = 1 + self.active.len() + self.ended.len();
            self.active
                .push(ActiveFault::new(number, fault, self.seed, now));
        }
        Ok(())
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.active.is_empty() && self.pending.is_empty()
    }

    /// Whether a packet could trigger any of the faults.
    #[inline]
    pub fn wants_packets(&self) -> bool {
        self.active.iter().any(|active| {
            matches!(active.fault.action, Action::Packet(_) | Action::State(_))
                && !active.waits_for_timer
        })
    }

    /// Whether any fault selects a switch or an adapter.
    #[inline]
    pub(super) fn selects_cables(&self) -> bool {
        (self.active.iter()).any(|active| active.fault.selector.device.is_some())
    }

    /// Those that the timed faults select.
    pub(super) fn timed_devices(&self) -> BTreeSet<usize> {
        let timed = self.active.iter().filter(|active| active.waits_for_timer);
        timed.filter_map(|it| it.fault.selector.device).collect()
    }

    /// Fires the faults that choose this event. Returns their actions, each with a random number.
    pub(super) fn fire(&mut self, trigger: &Trigger) -> Vec<(Action, u64)> {
        let mut actions = Vec::new();
        for active in &mut self.active {
            if active.waits_for_timer || active.starts > self.now || !trigger.matches(&active.fault)
            {
                continue;
            }
            let Some(random) = active.draw(trigger) else {
                continue;
            };
            active.record_hit(trigger, &self.topology, &mut self.log);
            match active.fault.action {
                Action::State(change) => self
                    .pending
                    .push((change, trigger.target_of(&active.fault))),
                Action::Packet(_) if trigger.ends.is_some() => self.last_cable_hit = active.number,
                Action::Packet(_) | Action::Rnr => {
                    _ = self.last_hits.insert(trigger.origin(), active.number)
                }
                _ => {}
            }
            actions.push((active.fault.action, random));
        }
        if !actions.is_empty() {
            self.end(ActiveFault::is_exhausted);
        }
        actions
    }

    /// The HCA's port that shares this port of the Ethernet switch. The uplink has none.
    pub(super) fn netdev_at(&self, switch_port: u8) -> Option<PortId> {
        let switch = self.topology.nodes.len().checked_sub(1)?;
        self.topology.peer(PortId {
            node: switch,
            port: switch_port,
        })
    }

    /// When a timed fault is next due.
    pub(super) fn next_timer(&self) -> Option<Nanos> {
        let timed = self.active.iter().filter(|active| active.waits_for_timer);
        timed.map(|active| active.starts).min()
    }

    /// Fires each timed fault that is due on all the `targets` that it matches. One that matches
    /// no QP yet stays active, for the first that sends.
    pub(super) fn fire_timed(&mut self, targets: &[Trigger]) {
        for active in &mut self.active {
            let is_due = active.waits_for_timer && active.starts <= self.now;
            let (true, Action::State(change)) = (is_due, active.fault.action) else {
                continue;
            };
            active.waits_for_timer = false;
            for target in targets {
                if target.matches(&active.fault) && !active.is_exhausted() {
                    active.record_hit(target, &self.topology, &mut self.log);
                    self.pending.push((change, target.target_of(&active.fault)));
                }
            }
            active.fault.schedule.count = Some(active.hits.max(1));
        }
        self.end(ActiveFault::is_exhausted);
    }

    fn end(&mut self, is_over: impl Fn(&ActiveFault) -> bool) {
        self.active.retain(|active| {
            let has_ended = is_over(active);
            if has_ended {
                self.ended.insert(active.number, active.report());
                self.missed = self.missed.take().or(active.title_if_missed());
            }
            !has_ended
        });
    }

    /// Starts a QP's counts afresh, when it is reset or destroyed.
    pub fn forget_qp(&mut self, node: usize, qpn: u32) {
        let origin = (Some(node), Some(qpn));
        self.sequences.remove(&origin);
        self.last_hits.remove(&origin);
        self.active
            .iter_mut()
            .for_each(|active| _ = active.events.remove(&origin));
    }

    /// The same for all QPs of a node.
    pub fn forget_node(&mut self, node: usize) {
        let stays = |origin: &Origin| origin.0 != Some(node) || origin.1.is_none();
        self.sequences.retain(|origin, _| stays(origin));
        self.last_hits.retain(|origin, _| stays(origin));
        for active in &mut self.active {
            active.events.retain(|origin, _| stays(origin));
        }
    }

    /// The number of the last fault that disturbed this QP's traffic.
    pub fn last_hit_on(&self, (node, qpn): QpId) -> Option<usize> {
        self.last_hits.get(&(Some(node), Some(qpn))).copied()
    }

    /// Fails if a fault that had to fire has not.
    pub fn check_fired(&self) -> Result<()> {
        let still_active = || self.active.iter().find_map(ActiveFault::title_if_missed);
        match self.missed.clone().or_else(still_active) {
            Some(title) => {
                bail!("{title} had to fire; check its selectors, or give it optional=yes")
            }
            None => Ok(()),
        }
    }

    /// The seed, and a line for each fault that has been injected.
    pub fn report(&self) -> Vec<String> {
        let mut lines = self.ended.clone();
        lines.extend(
            self.active
                .iter()
                .map(|active| (active.number, active.report())),
        );
        let seed = self.logged_seed.map(|seed| format!("fault seed {seed}"));
        seed.into_iter().chain(lines.into_values()).collect()
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! An HCA's QPs, and which of them have work to do.
//!
//! A doorbell, a packet, a modification or a timer wakes a QP. The fabric collects the woken QPs
//! and gives each a turn, from [`Qps::begin_turn`] to [`Qps::end_turn`].

use super::{Qp, QpContext};
use crate::hca::{table::Table, Role};
use ferro_ib::Nanos;
use std::collections::BTreeSet;

#[derive(Debug)]
pub struct Qps {
    pub(in crate::hca) table: Table<Qp>,
    /// Woken QPs that the fabric has yet to collect.
    woken: Vec<u32>,
    /// QPs that wait for room on their link, in the order in which they began to.
    blocked: Vec<u32>,
    timers: BTreeSet<(Nanos, u32)>,
}

/// A QP's entries in the lists of [`Qps`].
#[derive(Debug, Default)]
pub(super) struct Schedule {
    turn: Turn,
    is_blocked: bool,
    /// The ports of the Ethernet switch at which its last packet was queued, a bit each.
    egress_ports: Option<u64>,
    /// That of its last datagram.
    datagram_service_level: Option<u8>,
    /// It may expire earlier than the QP needs.
    timer: Option<Nanos>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Turn {
    #[default]
    Idle,
    Waiting,
    Running,
    /// Woken during its own turn, so that it needs another.
    RunningAgain,
}

/// Why a turn ended. Of two reasons, the greater one counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TurnEnd {
    /// The QP has nothing to send.
    Idle,
    /// Its link had no room.
    Blocked,
    /// It may have more to send.
    Preempted,
}

impl Qps {
    pub(in crate::hca) fn new(table: Table<Qp>) -> Self {
        Self {
            table,
            woken: Vec::new(),
            blocked: Vec::new(),
            timers: BTreeSet::new(),
        }
    }

    #[inline]
    pub fn get(&self, qpn: u32) -> Option<&Qp> {
        self.table.get(qpn)
    }

    /// In the order of their numbers.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &Qp)> {
        self.table.iter()
    }

    pub(in crate::hca) fn numbers_where(&self, matches: impl Fn(&QpContext) -> bool) -> Vec<u32> {
        let matching = self.iter().filter(|(_, qp)| matches(&qp.context));
        matching.map(|(qpn, _)| qpn).collect()
    }

    pub(in crate::hca) fn remove(&mut self, qpn: u32) -> Option<Box<Qp>> {
        let qp = self.table.remove(qpn)?;
        if let Some(timer) = qp.schedule.timer {
            self.timers.remove(&(timer, qpn));
        }
        self.blocked.retain(|&other| other != qpn);
        Some(qp)
    }

    /// The port and the service level of a QP that may send only while their VL has room.
    #[inline]
    pub fn flow_control(&self, qpn: u32, role: Role) -> Option<(u8, u8)> {
        let qp = self.get(qpn).filter(|qp| qp.is_flow_controlled(role))?;
        let (own, level) = (&qp.context.attributes, qp.schedule.datagram_service_level);
        Some((own.port, level.unwrap_or(own.path.service_level)))
    }

    #[inline]
    pub(in crate::hca) fn set_datagram_service_level(&mut self, qpn: u32, level: u8) {
        if let Some(qp) = self.table.get_mut(qpn) {
            qp.schedule.datagram_service_level = Some(level);
        }
    }

    /// Learns that a QP's packet has left the emulator by these ports of the Ethernet switch, if any.
    pub fn set_egress_ports(&mut self, qpn: u32, ports: u64) {
        if let Some(qp) = self.table.get_mut(qpn) {
            qp.schedule.egress_ports = Some(ports);
            if ports != 0 && !qp.context.qp_type.is_datagram() {
                qp.endpoint.expect_lossy_path();
            }
        }
    }

    /// `None` until a QP has sent a packet on RoCE.
    #[inline]
    pub fn egress_ports(&self, qpn: u32) -> Option<u64> {
        self.get(qpn)?.schedule.egress_ports
    }

    pub(in crate::hca) fn wake(&mut self, qpn: u32) {
        let Some(Qp { schedule, .. }) = self.table.get_mut(qpn) else {
            return;
        };
        match schedule.turn {
            Turn::Idle => {
                schedule.turn = Turn::Waiting;
                self.woken.push(qpn);
            }
            Turn::Running => schedule.turn = Turn::RunningAgain,
            Turn::Waiting | Turn::RunningAgain => {}
        }
    }

    /// Wakes the QPs that wait for room on a link.
    pub fn unblock(&mut self) {
        for qpn in std::mem::take(&mut self.blocked) {
            if let Some(qp) = self.table.get_mut(qpn) {
                qp.schedule.is_blocked = false;
            }
            self.wake(qpn);
        }
    }

    /// Collects the woken QPs. Each must get a turn.
    #[inline]
    pub fn take_woken(&mut self, visit: impl FnMut(u32)) {
        self.woken.iter().copied().for_each(visit);
        self.woken.clear();
    }

    pub fn begin_turn(&mut self, qpn: u32) {
        if let Some(qp) = self.table.get_mut(qpn) {
            qp.schedule.turn = Turn::Running;
        }
    }

    pub(in crate::hca) fn end_turn(&mut self, qpn: u32, end: TurnEnd) {
        let Some(qp) = self.table.get_mut(qpn) else {
            return;
        };
        let (deadline, schedule) = (qp.deadline(), &mut qp.schedule);
        if end == TurnEnd::Blocked {
            // It gets no timer, since it could not act on one until it is unblocked.
            if !std::mem::replace(&mut schedule.is_blocked, true) {
                self.blocked.push(qpn);
            }
        } else if let Some(deadline) = deadline {
            // An early timer is left alone, so that steady traffic does not touch the set.
            if schedule.timer.is_none_or(|timer| deadline < timer) {
                if let Some(timer) = schedule.timer.replace(deadline) {
                    self.timers.remove(&(timer, qpn));
                }
                self.timers.insert((deadline, qpn));
            }
        }
        let was_woken = std::mem::take(&mut schedule.turn) == Turn::RunningAgain;
        if was_woken || end == TurnEnd::Preempted {
            self.wake(qpn);
        }
    }

    pub(in crate::hca) fn next_timer(&self) -> Option<Nanos> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub(in crate::hca) fn expire_timers(&mut self, now: Nanos) {
        while let Some(&(at, qpn)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.remove(&(at, qpn));
            if let Some(qp) = self.table.get_mut(qpn) {
                qp.schedule.timer = None;
            }
            self.wake(qpn);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A path's static rate: the gaps that keep a QP below it.

use super::{Hca, Role};
use crate::fabric::Timing;
use ferro_ib::{management::static_rate, wire::Packet, Nanos};
use std::num::NonZeroU64;

/// How early a packet may leave, so that short gaps need no timer.
const MAX_LEAD: Nanos = 20_000;
/// How much lateness a busy QP makes up for.
const MAX_LAG: Nanos = 10_000_000;

/// Paces one half of a QP. Each has its own, or the one that runs first could starve the other.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pacer {
    next_send: Nanos,
    is_holding: bool,
    /// Whether it has had something to send ever since its last packet.
    is_busy: bool,
}

impl Pacer {
    /// When a QP that is being held back may go on.
    #[inline]
    pub fn held_until(&self) -> Option<Nanos> {
        self.is_holding.then_some(self.next_send)
    }
}

impl Hca {
    /// The bits per second that a static rate allows. As on hardware, one that is no lower than the
    /// port's own has no effect.
    #[inline]
    fn rate_limit(&self, port: u8, code: u8) -> Option<NonZeroU64> {
        let rate = static_rate(code)?;
        let own = self.resources.port(port)?.managed.mode().nominal_rate();
        NonZeroU64::new(rate).filter(|_| rate < own)
    }

    /// The largest burst up to `wanted` that a QP may send now, or `None` if it must wait.
    #[inline]
    pub(super) fn admit_burst(&mut self, qpn: u32, role: Role, wanted: u32) -> Option<u32> {
        let (now, qp) = (self.resources.now, self.qps.table.get_mut(qpn)?);
        let (is_flow_controlled, own) = (qp.is_flow_controlled(role), &qp.context.attributes);
        let (port, code, pacer) = (
            own.port,
            own.path.static_rate,
            &mut qp.pacers[role as usize],
        );
        pacer.is_holding = now + MAX_LEAD < pacer.next_send && is_flow_controlled;
        if pacer.is_holding {
            return None;
        }
        let burst = |rate| Timing::at_rate(rate).burst().min(wanted);
        Some(self.rate_limit(port, code).map_or(wanted, burst))
    }

    /// Accounts for a packet that a QP has sent at the static rate with this code.
    #[inline]
    pub(super) fn pace(&mut self, qpn: u32, role: Role, (port, code): (u8, u8), packet: &Packet) {
        let (now, Some(rate)) = (self.resources.now, self.rate_limit(port, code)) else {
            return;
        };
        if let Some(qp) = self.qps.table.get_mut(qpn) {
            let pacer = &mut qp.pacers[role as usize];
            let lag = if pacer.is_busy { MAX_LAG } else { 0 };
            let start = pacer.next_send.max(now.saturating_sub(lag));
            pacer.next_send = start + Timing::at_rate(rate).time_of(packet.link_bytes());
            pacer.is_busy = true;
        }
    }

    /// Learns that a QP has nothing to send, which earns it no credit.
    #[inline]
    pub(super) fn pause_pacing(&mut self, qpn: u32, role: Role) {
        if let Some(qp) = self.qps.table.get_mut(qpn) {
            qp.pacers[role as usize].is_busy = false;
        }
    }
}

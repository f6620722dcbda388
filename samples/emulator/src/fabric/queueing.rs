// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Moves the packets that wait for links or are on them, in the order of time.
//!
//! Each step happens at the time for which it was due, however late the emulator gets to it. So a
//! link keeps its rate on a busy host.

use super::{
    forwarding::Hop,
    link::{Content, LaneId, Link, Queued, Timing},
    transit::{Loss, Transit},
    PortId, Source, Subnet, MAX_DELAYED,
};
use crate::hooks::Hooks;
use ferro_ib::{
    management::{PortCounter, Traffic, DATA_VLS},
    Nanos,
};
use ferro_topology::Topology;
use std::collections::{BTreeMap, BTreeSet};

/// The unit of PortXmitWait.
const TICK: Nanos = 4;
/// Flow control keeps a queue far shorter, unless the hooks release all that they have held.
const MAX_WAITING: usize = 2 * MAX_DELAYED;

/// Both directions of every cable. Link `2 * n` leaves the first end of cable `n`.
#[derive(Debug)]
pub(super) struct Links {
    pub all: Vec<Link>,
    /// When to look at which link.
    events: BTreeSet<(Nanos, usize)>,
    /// How many of the links that take time allow each size of burst.
    bursts: BTreeMap<u32, usize>,
    /// How many VLs of the HCAs' links are full.
    full_lanes: usize,
    /// The time of the step that is under way, or else the present.
    pub now: Nanos,
}

impl Links {
    pub fn new(topology: &Topology) -> Self {
        let directions = (topology.cables.iter()).flat_map(|cable| {
            let [first, second] = cable.ends;
            [[first, second], [second, first]]
        });
        let link = |ends| Link {
            ends,
            timing: Timing::default(),
            queues: None,
        };
        Self {
            all: directions.map(link).collect(),
            events: BTreeSet::new(),
            bursts: BTreeMap::new(),
            full_lanes: 0,
            now: 0,
        }
    }

    pub fn set_timing(&mut self, link: usize, timing: Timing) {
        let before = std::mem::replace(&mut self.all[link].timing, timing);
        for (timing, change) in [(timing, 1), (before, -1)] {
            if timing != Timing::default() {
                let count = self.bursts.entry(timing.burst()).or_default();
                *count = count.wrapping_add_signed(change);
            }
        }
        self.bursts.retain(|_, count| *count != 0);
    }

    /// The largest burst that suits every link.
    #[inline]
    pub fn max_burst(&self) -> u32 {
        (self.bursts.first_key_value()).map_or(u32::MAX, |(&burst, _)| burst)
    }

    #[inline]
    pub fn next_event(&self) -> Option<Nanos> {
        self.events.first().map(|&(time, _)| time)
    }

    #[inline]
    pub fn has_full_lanes(&self) -> bool {
        self.full_lanes != 0
    }

    fn schedule(&mut self, link: usize, time: Nanos) {
        let next = &mut self.all[link].queues.get_or_insert_default().next_event;
        if next.is_none_or(|next| time < next) {
            if let Some(later) = next.replace(time) {
                self.events.remove(&(later, link));
            }
            self.events.insert((time, link));
        }
    }

    fn return_credits(&mut self, queued: &Queued) {
        if let Some(LaneId { link, lane }) = queued.credited {
            self.all[link].lane(lane).return_credits(queued.bytes);
            self.schedule(link, self.now);
        }
    }
}

impl Subnet {
    /// Gives the link out of a port a timing of its own, until it next trains.
    pub fn set_timing(&mut self, from: PortId, timing: Timing) {
        if let Some(link) = self.link_from(from) {
            self.links.set_timing(link, timing);
        }
    }

    /// Whether any link takes time.
    pub fn has_slow_links(&self) -> bool {
        !self.links.bursts.is_empty()
    }

    /// Whether a QP that sends on this VL has to wait.
    pub(super) fn is_full(&self, LaneId { link, lane }: LaneId) -> bool {
        let queues = self.links.all[link].queues.as_deref();
        queues.is_some_and(|queues| queues.lanes[usize::from(lane)].is_full)
    }

    /// Has a packet wait for a VL, with the credits of the one that it came in by.
    pub(super) fn queue_packet(
        &mut self,
        on: LaneId,
        hop: Hop,
        transit: &mut Transit<'_>,
    ) -> Result<(), Loss> {
        let is_flow_controlled = hop.credited.is_some()
            || match (transit.from, transit.qpn) {
                (Source::Hca(id), Some(qpn)) => (self.hcas[id.node].qps.get(qpn))
                    .is_none_or(|qp| !qp.context.qp_type.is_management()),
                _ => false,
            };
        let Some(stored) = transit.store(hop.switches) else {
            return Ok(());
        };
        let queued = Queued {
            bytes: stored.packet.link_bytes(),
            content: Content::Packet(stored.into()),
            credited: hop.credited,
        };
        self.queue(on, queued, is_flow_controlled)
    }

    pub(super) fn queue(
        &mut self,
        on: LaneId,
        queued: Queued,
        is_flow_controlled: bool,
    ) -> Result<(), Loss> {
        self.links.schedule(on.link, self.links.now);
        let link = &mut self.links.all[on.link];
        let (timing, is_of_hca) = (link.timing, link.ends[0].node < self.hcas.len());
        let lane = link.lane(on.lane);
        if lane.waiting_frames() >= MAX_WAITING
            || !(is_flow_controlled || lane.has_lossy_room(&timing))
        {
            return Err(Loss::QueueFull);
        }
        let (was_full, bytes, credited) = (lane.is_full, queued.bytes, queued.credited);
        lane.push(queued, &timing);
        self.links.full_lanes += usize::from(is_of_hca && lane.is_full && !was_full);
        if let Some(LaneId { link, lane }) = credited {
            self.links.all[link].lane(lane).take_credits(bytes);
        }
        Ok(())
    }

    /// Takes every step that is due.
    #[inline]
    pub(super) fn drain_links(&mut self, hooks: &mut dyn Hooks) {
        while self.links.next_event().is_some_and(|time| time <= self.now) {
            if let Some((time, link)) = self.links.events.pop_first() {
                self.links.now = time;
                self.serve(link, hooks);
            }
        }
        self.links.now = self.now;
    }

    /// Discards what is on a link or waits for it, as it goes down.
    pub(super) fn flush(&mut self, link: usize, hooks: &mut dyn Hooks) {
        if self.links.all[link].queues.is_none() {
            return;
        }
        for lane in 0..DATA_VLS as u8 {
            self.discard_waiting(LaneId { link, lane }, Loss::NotSending, hooks);
        }
        let queues = self.links.all[link].queues.get_or_insert_default();
        for (_, queued) in std::mem::take(&mut queues.in_flight) {
            self.links.return_credits(&queued);
            self.discard(
                self.links.all[link].ends[1],
                &queued,
                Loss::NotReceiving,
                hooks,
            );
        }
    }

    fn serve(&mut self, link: usize, hooks: &mut dyn Hooks) {
        let (now, Link { ends, timing, .. }) = (self.links.now, &self.links.all[link]);
        let (from, timing) = (ends[0], *timing);
        let mut queues = self.links.all[link].queues.get_or_insert_default();
        // This keeps the link out of the events while it is served.
        queues.next_event = Some(now);
        let ticks = queues.take_stall(now) / TICK;
        while let Some(queued) = (queues.in_flight.front().is_some_and(|next| next.0 <= now))
            .then(|| queues.in_flight.pop_front())
            .flatten()
        {
            self.links.return_credits(&queued.1);
            self.resume(link, queued.1, hooks);
            queues = self.links.all[link].queues.get_or_insert_default();
        }
        self.port_mut(from)
            .counters
            .add(PortCounter::SendWait, ticks);
        while self.start_next(link, from, &timing) {}

        // Discarding ends a credit loop's deadlock. Only an InfiniBand switch does it.
        let discards = !self.is_roce && self.topology.nodes[from.node].is_switch();
        let lifetime = self
            .port(from)
            .head_of_queue_lifetime()
            .filter(|_| discards);
        let expiry = loop {
            let starved = self.links.all[link].queues.as_ref();
            match starved.and_then(|it| it.most_starved()).zip(lifetime) {
                Some(((since, lane), lifetime)) if since + lifetime <= now => {
                    self.discard_waiting(LaneId { link, lane }, Loss::HeadOfQueue, hooks)
                }
                starved => break starved.map(|((since, _), lifetime)| since + lifetime),
            }
        };
        let queues = self.links.all[link].queues.get_or_insert_default();
        queues.next_event = None;
        match queues.next_change(now).into_iter().chain(expiry).min() {
            Some(time) => self.links.schedule(link, time),
            None if queues.is_idle() => self.links.all[link].queues = None,
            None => {}
        }
    }

    /// Says whether a packet could start.
    fn start_next(&mut self, link: usize, from: PortId, timing: &Timing) -> bool {
        let (now, mut queues) = (self.links.now, self.links.all[link].queues.take());
        let lane = (queues.as_mut()).and_then(|it| it.arbitrate(self.port(from), timing, now));
        self.links.all[link].queues = queues;
        let lane = lane.map(|lane| LaneId { link, lane });
        let Some((lane, queued)) = lane.and_then(|lane| Some((lane, self.dequeue(lane)?))) else {
            return false;
        };
        if let (Content::Packet(stored), false) = (&queued.content, self.is_roce) {
            (self.port_mut(from).counters).sent(Traffic::of(&stored.packet));
        }
        let queues = self.links.all[link].queues.get_or_insert_default();
        queues.launch(lane, queued, timing, now);
        true
    }

    /// Takes a VL's first packet, and frees the room and the credits that it had.
    fn dequeue(&mut self, LaneId { link, lane }: LaneId) -> Option<Queued> {
        let link = &mut self.links.all[link];
        let (timing, sender) = (link.timing, self.hcas.get_mut(link.ends[0].node));
        let lane = link.lane(lane);
        let (was_full, queued) = (lane.is_full, lane.pop(&timing)?);
        if let Some(hca) = sender.filter(|_| was_full && !lane.is_full) {
            self.links.full_lanes -= 1;
            hca.qps.unblock();
        }
        self.links.return_credits(&queued);
        Some(queued)
    }

    fn discard_waiting(&mut self, lane: LaneId, loss: Loss, hooks: &mut dyn Hooks) {
        while let Some(queued) = self.dequeue(lane) {
            self.discard(self.links.all[lane.link].ends[0], &queued, loss, hooks);
        }
    }

    fn discard(&mut self, at: PortId, queued: &Queued, loss: Loss, hooks: &mut dyn Hooks) {
        if let Content::Packet(stored) = &queued.content {
            self.lose(at, loss, &stored.resume(), hooks);
        }
    }

    /// Takes a packet off the far end of a link.
    fn resume(&mut self, link: usize, queued: Queued, hooks: &mut dyn Hooks) {
        let (ends, credited) = (self.links.all[link].ends, queued.credited);
        match queued.content {
            Content::Ethernet(frame) => self.take_frame(ends, &frame, hooks),
            Content::Packet(stored) if self.is_roce => {
                self.take_roce(ends, &mut stored.resume(), hooks)
            }
            Content::Packet(stored) => {
                let transit = &mut stored.resume();
                let next = self.arrive(ends, credited, stored.switches, transit, hooks);
                self.forward(next, transit, hooks);
            }
        }
    }
}

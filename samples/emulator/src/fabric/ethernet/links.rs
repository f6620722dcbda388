// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The cables of the Ethernet switch, where they take time.
//!
//! RoCE packets have a lossless priority, as with PFC. The netdevs' frames have another, which
//! drops what does not fit. The uplink is a real network, and has no rate or delay here.

use super::{egress::Origin, UPLINK};
use crate::{
    fabric::{
        forwarding::Hop,
        link::{Content, LaneId, Queued},
        transit::Transit,
        PortId, Source, Subnet,
    },
    hooks::Hooks,
};

const ROCE_LANE: u8 = 0;
const NETDEV_LANE: u8 = 1;

#[derive(Clone, Copy)]
pub(super) enum Direction {
    ToSwitch,
    FromSwitch,
}

impl Subnet {
    /// The port that is cabled to a port of the switch, other than the uplink.
    #[inline]
    pub fn hca_port_at(&self, switch_port: u8) -> PortId {
        self.links.all[2 * usize::from(switch_port - 1)].ends[0]
    }

    #[inline]
    pub(super) fn switch_port_to(&self, id: PortId) -> u8 {
        id.node as u8 * self.topology.nodes[0].port_count() + id.port
    }

    #[inline]
    pub fn is_plugged(&self, switch_port: u8) -> bool {
        switch_port == UPLINK || !self.cables[usize::from(switch_port - 1)].is_unplugged
    }

    /// `None` for the uplink.
    #[inline]
    fn lane_at(switch_port: u8, direction: Direction, lane: u8) -> Option<LaneId> {
        let link = 2 * usize::from(switch_port.checked_sub(1)?) + direction as usize;
        Some(LaneId { link, lane })
    }

    /// The same, unless a packet would cross at once.
    #[inline]
    fn slow_lane_at(&self, switch_port: u8, direction: Direction, lane: u8) -> Option<LaneId> {
        Self::lane_at(switch_port, direction, lane)
            .filter(|id| !self.links.all[id.link].is_immediate(lane))
    }

    /// Takes a frame from a netdev or from the uplink. Any bytes are safe.
    pub fn receive_frame(&mut self, ingress: u8, frame: &[u8], hooks: &mut dyn Hooks) {
        if !self.is_frame_queued(ingress, Direction::ToSwitch, frame) {
            self.switch_frame(ingress, frame, hooks);
        }
    }

    /// Gives a frame to a link that takes time, if this is one.
    pub(super) fn is_frame_queued(&mut self, port: u8, direction: Direction, frame: &[u8]) -> bool {
        let Some(lane) = self.slow_lane_at(port, direction, NETDEV_LANE) else {
            return false;
        };
        let queued = Queued {
            content: Content::Ethernet(frame.into()),
            bytes: frame.len().max(1) as u64,
            credited: None,
        };
        // Ethernet drops it without a word.
        _ = self.queue(lane, queued, false);
        true
    }

    /// Takes a frame off the link between `ends`.
    pub(in crate::fabric) fn take_frame(
        &mut self,
        [from, to]: [PortId; 2],
        frame: &[u8],
        hooks: &mut dyn Hooks,
    ) {
        match from.node < self.hcas.len() {
            true => self.switch_frame(to.port, frame, hooks),
            false => self.ethernet.queues[usize::from(from.port)].push_frame(Origin::Local, frame),
        }
    }

    /// Takes a packet from an HCA.
    #[inline]
    pub(in crate::fabric) fn send_roce(
        &mut self,
        from: PortId,
        transit: &mut Transit<'_>,
        hooks: &mut dyn Hooks,
    ) {
        let port = self.switch_port_to(from);
        let lane = self.slow_lane_at(port, Direction::ToSwitch, ROCE_LANE);
        match lane.filter(|_| !self.is_local(port, transit)) {
            Some(lane) => self.queue_roce(lane, None, transit, hooks),
            None => self.forward_roce(from, transit, hooks),
        }
    }

    /// Whether a packet stays in the HCA at this port of the switch.
    fn is_local(&self, port: u8, transit: &Transit<'_>) -> bool {
        transit.packet.route.ethernet.is_some_and(|ethernet| {
            ethernet.destination == ethernet.source
                || self.egress_ports(ethernet.destination) == 1 << port
        })
    }

    /// Gives a packet to the link out of a port of the switch, if that takes time.
    #[inline]
    pub(super) fn is_queued_for(
        &mut self,
        port: u8,
        ingress: u8,
        transit: &mut Transit<'_>,
        hooks: &mut dyn Hooks,
    ) -> bool {
        let lane = self.slow_lane_at(port, Direction::FromSwitch, ROCE_LANE);
        let Some(lane) = lane.filter(|_| !self.is_local(ingress, transit)) else {
            return false;
        };
        let credited = Self::lane_at(ingress, Direction::ToSwitch, ROCE_LANE);
        let credited = credited.filter(|_| matches!(transit.from, Source::Hca(_)));
        self.queue_roce(lane, credited, transit, hooks);
        true
    }

    fn queue_roce(
        &mut self,
        lane: LaneId,
        credited: Option<LaneId>,
        transit: &mut Transit<'_>,
        hooks: &mut dyn Hooks,
    ) {
        let egress = self.links.all[lane.link].ends[0];
        let hop = Hop {
            credited,
            ..Hop::first(egress)
        };
        if let Err(loss) = self.queue_packet(lane, hop, transit) {
            self.lose(egress, loss, transit, hooks);
        }
    }

    /// Takes a packet off the link between `ends`.
    pub(in crate::fabric) fn take_roce(
        &mut self,
        [from, to]: [PortId; 2],
        transit: &mut Transit<'_>,
        hooks: &mut dyn Hooks,
    ) {
        if from.node < self.hcas.len() {
            self.forward_roce(from, transit, hooks);
        } else if self.taken_by_hcas(1 << from.port, &transit.packet.route) != 0 {
            self.reach_hca(to, transit, hooks);
        } else {
            self.leave_emulator(from.port, transit);
        }
    }
}

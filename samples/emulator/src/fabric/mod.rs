// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The fabric: a [`Subnet`] of HCAs, links and switches, and the loop that shares time among QPs.
//!
//! A packet's receiver joins the run queue ahead of its sender, and a QP checks its timers only in
//! its own turn. So on links without delay, any response comes before the timer is checked: however
//! long the host keeps this process from running, only a packet that was really lost times out. On
//! other links the same holds because the fabric's clock catches up step by step.

mod agents;
mod ethernet;
mod forwarding;
mod hold;
mod link;
mod node;
mod queueing;
mod run_queue;
mod static_routes;
mod subnet;
mod training;
mod transit;

pub use ethernet::{split_frame, EthernetSwitch, LENGTH_BYTES, UPLINK};
pub use ferro_topology::PortId;
pub use hold::{Frame, HoldQueue, Source, Ticket, MAX_DELAYED};
pub use link::Timing;
pub use subnet::{Addresses, Lids, Subnet};
pub use training::Cable;
pub use transit::{Loss, LostPacket};

use crate::{
    hca::{Hca, Payload, Role, Transmission, TurnEnd},
    hooks::Hooks,
};
use ferro_abi::memory::Extent;
use ferro_ib::{
    wire::{Body, Packet},
    Nanos,
};
use ferro_topology::Topology;
use run_queue::RunQueue;
use std::sync::Arc;

// Work is measured in bytes copied, plus a charge for each step.
const STEP_COST: u32 = 1 << 10;
/// The work of each half of a QP in one turn while others wait, and the largest burst then.
const TURN: u32 = 256 << 10;
/// The work between two looks at the sockets, and the turn of a QP that is alone.
const QUANTUM: u32 = 1 << 20;
/// The largest burst on RoCE, unless the QP's packets are known to stay in the emulator.
const ETHERNET_BURST: u32 = 64 << 10;
/// How far the clock passes a link's next event before the QPs have reacted to that.
const CLOCK_STEP: Nanos = 20_000;
/// How far it may fall behind for that, when the links are faster than the host.
const MAX_CLOCK_LAG: Nanos = 1_000_000_000;

pub struct Fabric {
    pub subnet: Subnet,
    run_queue: RunQueue,
    last_requester: Option<(usize, u32)>,
    last_commanded: Option<usize>,
    /// Where the payload of the packet being sent is.
    extents: Vec<Extent>,
}

impl Fabric {
    /// An InfiniBand subnet on one switch.
    pub fn new(nodes: usize, ports: u8, lids: Lids) -> Self {
        let topology = Topology::single_switch(nodes, ports, 0).into();
        Self::of(topology, Addresses::Infiniband(lids), Timing::default())
    }

    /// `timing` is that of the fastest cables.
    pub fn of(topology: Arc<Topology>, addresses: Addresses, timing: Timing) -> Self {
        Self {
            run_queue: RunQueue::new(topology.guests),
            subnet: Subnet::new(topology, addresses, timing),
            last_requester: None,
            last_commanded: None,
            extents: Vec::new(),
        }
    }

    /// An HCA, for its registers. [`Self::work`] does what they ask for.
    pub fn hca(&mut self, node: usize) -> &mut Hca {
        &mut self.subnet.hcas[node]
    }

    /// Time stands still between these calls, and must never go back.
    ///
    /// If links have events that are overdue, the fabric's clock only gets as far as the first.
    pub fn set_time(&mut self, now: Nanos) {
        let (next_event, earliest) = (
            self.subnet.links.next_event(),
            self.subnet.now.max(now.saturating_sub(MAX_CLOCK_LAG)),
        );
        let now = next_event.map_or(now, |time| (time + CLOCK_STEP).min(now).max(earliest));
        (self.subnet.now, self.subnet.links.now) = (now, now);
        for hca in &mut self.subnet.hcas {
            hca.resources.now = now;
        }
    }

    /// Works for one quantum, and says when there is more to do if no register is written.
    ///
    /// Some doorbells may be left off. Until the caller calls [`Self::stop_polling`], which it must
    /// before it sleeps, [`Self::poll_send_queues`] finds what they would have announced.
    pub fn work(&mut self, hooks: &mut dyn Hooks) -> Option<Nanos> {
        hooks.poll(&mut self.subnet);
        self.subnet.is_watched = hooks.wants_frames();
        self.subnet.drain_links(hooks);
        self.subnet.release_held(hooks);
        self.subnet.resume_senders();
        self.subnet.run_management(hooks);
        // QPs that have just received a packet go ahead of those whose timers expire.
        self.collect_woken();
        self.subnet.hcas.iter_mut().for_each(Hca::expire_timers);
        self.poll_send_queues();
        let spent = self.give_turns(hooks);
        for node in 0..self.subnet.hcas.len() {
            self.execute_command(node, spent, hooks);
        }
        self.subnet.run_management(hooks);
        let next_poll = hooks.poll(&mut self.subnet);

        let (has_woken, subnet) = (self.collect_woken(), &self.subnet);
        if has_woken || subnet.hcas.iter().any(Hca::has_command) {
            return Some(subnet.now);
        }
        let timers = subnet.hcas.iter().map(Hca::next_timer);
        timers
            .chain([subnet.links.next_event(), subnet.held.next_release()])
            .chain([subnet.next_trap(), next_poll])
            .flatten()
            .min()
    }

    /// Looks at the send queues whose doorbells are off. Says whether any QP waits for a turn.
    pub fn poll_send_queues(&mut self) -> bool {
        self.subnet.hcas.iter_mut().for_each(Hca::poll_send_queues);
        self.collect_woken()
    }

    /// Turns every doorbell on. Returns the present time if there is work after all.
    pub fn stop_polling(&mut self) -> Option<Nanos> {
        self.subnet.hcas.iter_mut().for_each(Hca::stop_polling);
        self.collect_woken().then_some(self.subnet.now)
    }

    /// The node and number of the QP that last sent a request, if one has since the last call.
    pub fn take_last_requester(&mut self) -> Option<(usize, u32)> {
        self.last_requester.take()
    }

    /// The node that last executed a command, if one has since the last call.
    pub fn take_last_commanded(&mut self) -> Option<usize> {
        self.last_commanded.take()
    }

    /// Adds the woken QPs to the run queue, and says whether any QP is in it.
    #[inline]
    fn collect_woken(&mut self) -> bool {
        for (node, hca) in self.subnet.hcas.iter_mut().enumerate() {
            hca.qps.take_woken(|qpn| self.run_queue.push(node, qpn));
        }
        !self.run_queue.is_empty()
    }

    /// Executes a node's next command, once the WQEs that were posted before it have had a turn.
    fn execute_command(&mut self, node: usize, spent: u32, hooks: &mut dyn Hooks) {
        let has_command = self.hca(node).has_command();
        if self
            .run_queue
            .command_is_due(node, has_command, spent, self.subnet.now)
        {
            hooks.poll(&mut self.subnet);
            self.hca(node).execute_command(hooks);
            self.last_commanded = Some(node);
            self.subnet.run_management(hooks);
            self.collect_woken();
        }
    }

    /// Gives turns for a quantum, and returns the work done.
    fn give_turns(&mut self, hooks: &mut dyn Hooks) -> u32 {
        let mut spent = 0;
        while spent < QUANTUM {
            let Some((node, qpn)) = self.run_queue.next_turn() else {
                break;
            };
            self.hca(node).qps.begin_turn(qpn);
            let responded = self.run_half(node, qpn, Role::Responder, hooks);
            let requested = self.run_half(node, qpn, Role::Requester, hooks);
            self.hca(node)
                .end_turn(qpn, responded.1.max(requested.1), hooks);
            self.collect_woken();
            self.run_queue.extend_horizon(node);
            spent += responded.0 + requested.0 + STEP_COST / 4;
        }
        spent
    }

    /// Runs a QP's responder or requester for a turn. Returns the work done, and why it ended.
    fn run_half(
        &mut self,
        node: usize,
        qpn: u32,
        role: Role,
        hooks: &mut dyn Hooks,
    ) -> (u32, TurnEnd) {
        let turn = if self.run_queue.is_empty() {
            QUANTUM
        } else {
            TURN
        };
        let is_hooked = hooks.wants_frames();
        let is_roce = self.subnet.is_roce;
        let mut spent = 0;
        while spent < turn {
            if !self.subnet.can_transmit(node, qpn, role) {
                // A QP that has sent something queues again, behind the others that need the link.
                return (
                    spent,
                    if spent == 0 {
                        TurnEnd::Blocked
                    } else {
                        TurnEnd::Preempted
                    },
                );
            }
            let burst = match is_hooked {
                true => 0,
                false if is_roce && self.hca(node).qps.egress_ports(qpn) != Some(0) => {
                    ETHERNET_BURST
                }
                false => turn,
            };
            let burst = burst.min(self.subnet.links.max_burst());
            match self.subnet.hcas[node].transmit(qpn, role, burst, &mut self.extents, hooks) {
                Transmission::Idle => return (spent, TurnEnd::Idle),
                Transmission::Worked => spent += STEP_COST,
                Transmission::Packet(port, packet) => {
                    if role == Role::Requester {
                        self.last_requester = Some((node, qpn));
                    }
                    self.send(PortId { node, port }, qpn, &packet, hooks);
                    if is_hooked {
                        hooks.poll(&mut self.subnet);
                    }
                    self.collect_woken();
                    let copies = std::mem::take(&mut self.subnet.multicast_copies).max(1);
                    let cost = (STEP_COST + packet.header.bytes).saturating_mul(copies);
                    spent += cost.min(2 * QUANTUM);
                    // As on hardware, a short read is answered before the next request arrives.
                    if matches!(packet.header.body, Body::Read(_)) {
                        break;
                    }
                }
            }
        }
        (spent, TurnEnd::Preempted)
    }

    fn send(&mut self, from: PortId, qpn: u32, packet: &Packet, hooks: &mut dyn Hooks) {
        let memory = self.hca(from.node).memory().clone();
        let payload = Payload::Borrowed {
            memory: &memory,
            extents: &self.extents,
            skip: 0,
        };
        hooks.packet_sent(&self.subnet, from, qpn, packet, payload);
        self.subnet
            .send(Source::Hca(from), Some(qpn), packet, payload, hooks);
    }
}

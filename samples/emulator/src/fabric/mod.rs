// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The subnet: adapters on one switch, and the run queue that shares time among their QPs.
//!
//! A packet is delivered as it is sent, and its receiver joins the run queue ahead of its sender.
//! A QP looks at its timers only in its own turn, so by then any response that is owed has come:
//! however long the process was kept from running, only a packet that was really lost times out.

mod cables;
mod capture;
mod explain;
mod explain_cm;
mod impaired;
mod lab;
mod medium;
mod run_queue;
mod switch;

pub use capture::Capture;
pub use medium::{Damage, Frame, Medium, Source};
pub use switch::Link;

use crate::{
    hca::{Hca, Identity, Payload, Role, Transmission},
    management::{ManagedPort, Outgoing},
    wire::{Body, Packet},
    Nanos,
};
use ferro_abi::memory::Extent;
use run_queue::RunQueue;
use std::collections::VecDeque;
use switch::Switch;

/// The full default partition, two more full ones, and a limited membership of the first of those.
const STATIC_PKEYS: [u16; 4] = [0xffff, 0x8001, 0x8002, 0x0001];
/// A locally administered EUI-64.
const GUID_BASE: u64 = 0x02fe_2200_0000_0000;
const SWITCH_GUID: u64 = GUID_BASE + 0xff00;
const STATIC_SWITCH_LID: u16 = 1024;

// Work is measured in bytes copied, plus a charge for each step.
const STEP_COST: u32 = 1 << 10;
/// What each half of a QP may do in one turn while others wait, and the largest burst then.
const TURN: u32 = 256 << 10;
/// What is done before the sockets are looked at again, and the turn of a QP that is alone.
const QUANTUM: u32 = 1 << 20;

pub struct Fabric {
    hcas: Vec<Hca>,
    switch: Switch,
    /// What the switch has yet to send.
    switch_outbox: VecDeque<Outgoing>,
    medium: Option<Box<dyn Medium>>,
    lab: lab::Lab,
    run_queue: RunQueue,
    last_requester: Option<(usize, u32)>,
    /// Deliveries to the members of groups that no sender has been charged for yet.
    multicast_copies: u32,
    /// Where the payload of the packet in flight is.
    extents: Vec<Extent>,
    now: Nanos,
}

impl Fabric {
    /// A subnet without a manager. Port 1 of node `n` has LID `n + 1`, and port 2 has 256 more.
    pub fn with_static_lids(nodes: usize, ports: u8) -> Self {
        let lid = |link: Link| (u16::from(link.port - 1) << 8) + link.node as u16 + 1;
        let mut fabric = Self::new(nodes, ports, |link, port| {
            port.preassigned(lid(link), &STATIC_PKEYS)
        });
        fabric.switch.preassign(0, STATIC_SWITCH_LID);
        for port in 1..=nodes as u8 * ports {
            fabric
                .switch
                .preassign(port, lid(fabric.switch.link_at(port)));
        }
        fabric
    }

    /// A subnet that waits for a manager: no port has a LID, and the switch forwards nothing.
    pub fn with_cold_ports(nodes: usize, ports: u8) -> Self {
        Self::new(nodes, ports, |_, port| port)
    }

    fn new(nodes: usize, ports: u8, prepare: impl Fn(Link, ManagedPort) -> ManagedPort) -> Self {
        let hca = |node: usize| {
            let ordinal = node as u16 + 1;
            // Equal QP numbers on both ends would hide a program that mixes them up.
            let identity = Identity {
                node_guid: GUID_BASE + (u64::from(ordinal) << 8),
                first_qpn: u32::from(ordinal) << 8,
            };
            let port = |port: u8| {
                prepare(
                    Link { node, port },
                    ManagedPort::addressed(identity.node_guid + u64::from(port)),
                )
            };
            Hca::new(identity, (1..=ports).map(port))
        };
        Self {
            hcas: (0..nodes).map(hca).collect(),
            switch: Switch::new(SWITCH_GUID, nodes, ports),
            switch_outbox: VecDeque::new(),
            medium: None,
            lab: lab::Lab::default(),
            run_queue: RunQueue::new(nodes),
            last_requester: None,
            multicast_copies: 0,
            extents: Vec::new(),
            now: 0,
        }
    }

    /// An adapter, for its registers. [`Self::run`] does the work that they ask for.
    pub fn hca(&mut self, node: usize) -> &mut Hca {
        &mut self.hcas[node]
    }

    pub fn set_medium(&mut self, medium: Option<Box<dyn Medium>>) {
        self.medium = medium;
    }

    /// Time stands still between these calls, and never goes back.
    pub fn set_time(&mut self, now: Nanos) {
        self.now = now;
        self.hcas.iter_mut().for_each(|hca| hca.set_time(now));
    }

    /// Works for one quantum, and says when there is more to do if no register is written.
    pub fn run(&mut self) -> Option<Nanos> {
        let next = self.work();
        self.rest().or(next)
    }

    /// As [`Self::run`], but some doorbells may stay off. Before it sleeps, the caller calls
    /// [`Self::rest`]; until then, [`Self::poll_queues`] finds what they would have announced.
    pub fn work(&mut self) -> Option<Nanos> {
        self.tend();
        self.release_frames();
        self.manage();
        self.hcas.iter_mut().for_each(Hca::ring_alarms);
        self.poll_queues();
        let spent = self.give_turns();
        for node in 0..self.hcas.len() {
            self.settle_command(node, spent);
        }
        self.manage();
        let chore = self.tend();
        self.explain_incidents();
        if !self.run_queue.is_empty() || self.hcas.iter().any(Hca::has_command) {
            return Some(self.now);
        }
        (self
            .hcas
            .iter()
            .filter_map(Hca::next_alarm)
            .chain(self.next_release())
            .chain(chore)
            .chain(self.next_trap()))
        .min()
    }

    /// Says whether any QP waits for a turn.
    pub fn poll_queues(&mut self) -> bool {
        self.gather_turns(Hca::poll_queues)
    }

    /// Turns every doorbell on. Returns the present time if there is work after all.
    pub fn rest(&mut self) -> Option<Nanos> {
        self.gather_turns(Hca::stop_polling).then_some(self.now)
    }

    /// The node and number of the QP that last sent a request, if one has since the last call.
    pub fn take_last_requester(&mut self) -> Option<(usize, u32)> {
        self.last_requester.take()
    }

    fn gather_turns(&mut self, wake: fn(&mut Hca)) -> bool {
        for node in 0..self.hcas.len() {
            wake(&mut self.hcas[node]);
            self.enqueue_woken(node);
        }
        !self.run_queue.is_empty()
    }

    /// Executes a node's command, once the work that was posted before it has had its chance.
    fn settle_command(&mut self, node: usize, spent: u32) {
        let has_one = self.hcas[node].has_command();
        if !self
            .run_queue
            .command_is_due(node, has_one, spent, self.now)
        {
            return;
        }
        self.explain_incidents();
        self.hcas[node].execute_command();
        self.manage();
        self.enqueue_woken(node);
    }

    fn next_release(&self) -> Option<Nanos> {
        self.medium.as_ref()?.next_release()
    }

    fn enqueue_woken(&mut self, node: usize) {
        self.run_queue.add_woken(node, &mut self.hcas[node]);
    }

    /// Gives turns for a quantum, and returns the work done.
    fn give_turns(&mut self) -> u32 {
        let mut spent = 0;
        while spent < QUANTUM {
            let Some((node, qpn)) = self.run_queue.next_turn() else {
                break;
            };
            self.hcas[node].begin_turn(qpn);
            let responded = self.run_half(node, qpn, Role::Responder);
            let requested = self.run_half(node, qpn, Role::Requester);
            self.hcas[node].end_turn(qpn, responded.1 || requested.1);
            self.enqueue_woken(node);
            self.run_queue.extend_horizon(node);
            spent += responded.0 + requested.0 + STEP_COST / 4;
        }
        spent
    }

    /// Returns the work done, and whether there may be more.
    fn run_half(&mut self, node: usize, qpn: u32, role: Role) -> (u32, bool) {
        let turn = if self.run_queue.is_empty() {
            QUANTUM
        } else {
            TURN
        };
        let burst = if self.medium.is_some() { 0 } else { turn };
        let mut spent = 0;
        while spent < turn {
            match self.hcas[node].transmit(qpn, role, burst, &mut self.extents) {
                Transmission::Idle => return (spent, false),
                Transmission::Worked => spent += STEP_COST,
                Transmission::Packet(port, packet) => {
                    if self.lab.is_explaining {
                        self.explain_departure(node, qpn, &packet);
                    }
                    if role == Role::Requester {
                        self.last_requester = Some((node, qpn));
                    }
                    self.send(Link { node, port }, qpn, &packet);
                    let copies = std::mem::take(&mut self.multicast_copies).max(1);
                    let cost = (STEP_COST + packet.header.bytes).saturating_mul(copies);
                    spent += cost.min(2 * QUANTUM);
                    // As on hardware, a short read is answered before the next request lands.
                    if matches!(packet.header.body, Body::Read(_)) {
                        break;
                    }
                }
            }
        }
        (spent, true)
    }

    fn send(&mut self, link: Link, qpn: u32, packet: &Packet) {
        let memory = self.hcas[link.node].memory().clone();
        let (from, extents) = (Source::Adapter(link), std::mem::take(&mut self.extents));
        let payload = Payload::Borrowed {
            memory: &memory,
            extents: &extents,
            skip: 0,
        };
        match &mut self.medium {
            None => self.carry(from, packet, payload),
            Some(medium) => {
                if let Ok(payload) = payload.to_vec() {
                    let sender = self.hcas[link.node].sender(qpn, packet.header.body.is_response());
                    let packet = *packet;
                    medium.accept(
                        Frame {
                            from,
                            packet,
                            payload,
                            sender,
                            damage: Damage::None,
                        },
                        self.now,
                    );
                }
                self.release_frames();
                self.apply_upsets();
            }
        }
        self.extents = extents;
    }

    fn release_frames(&mut self) {
        while let Some(frame) = self.medium.as_mut().and_then(|m| m.release(self.now)) {
            self.land(&frame);
        }
    }
}

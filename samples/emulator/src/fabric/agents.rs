// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Carries MADs to the management agents of the nodes without guests, and sends every agent's.

use super::{
    forwarding::Hop,
    transit::{Loss, Transit},
    PortId, Source, Subnet,
};
use crate::{
    hca::{Hca, Payload},
    hooks::Hooks,
};
use ferro_ib::{
    management::{due_trap, OutgoingMad, PortCounter, Trap},
    wire::mad::method,
    Nanos,
};

impl Subnet {
    /// Sends the agents' MADs and the CNPs, and brings link states and port events up to date.
    ///
    /// A response leaves before the link that its request disabled goes down.
    pub fn run_management(&mut self, hooks: &mut dyn Hooks) {
        for node in 0..self.hcas.len() {
            while let Some((port, cnp)) = self.hcas[node].next_cnp() {
                let from = Source::Hca(PortId { node, port });
                self.send(from, None, &cnp, Payload::Bytes(&[]), hooks);
            }
        }
        loop {
            while let Some((from, OutgoingMad { packet, mad, .. })) = self.next_agent_mad() {
                self.send(from, None, &packet, Payload::Bytes(&mad.0), hooks);
            }
            if !self.train_links(hooks) {
                return;
            }
        }
    }

    /// Has a port's node tell its manager.
    pub fn raise_trap(&mut self, mut at: PortId, trap: Trap) {
        if at.node >= self.hcas.len() {
            at.port = self.node(at.node).management_port(at.port);
            self.trapping.insert(at.node);
        }
        self.port_mut(at).raise(trap);
    }

    /// When an agent next repeats a trap.
    pub(super) fn next_trap(&self) -> Option<Nanos> {
        let of_hcas = self.hcas.iter().filter_map(Hca::next_trap);
        let of_others = self.trapping.iter().filter_map(|&it| self.next_trap_of(it));
        of_hcas.chain(of_others).min()
    }

    fn next_trap_of(&self, node: usize) -> Option<Nanos> {
        let node = self.node(node);
        let ports = node.end_ports().map(|port| node.port(port));
        ports.filter_map(|port| port.traps.next_due()).min()
    }

    /// Takes a packet that ends at a node without a guest. It has no next step.
    pub(super) fn reach_agents(
        &mut self,
        at: PortId,
        transit: &Transit<'_>,
        hooks: &mut dyn Hooks,
    ) -> Option<Hop> {
        let (packet, now) = (transit.packet, self.now);
        if matches!(transit.payload, Payload::Corrupt) {
            (self.port_mut(at).counters).add(PortCounter::LocalPhysicalErrors, 1);
            return None;
        }
        let Some(mad) = transit.payload.to_mad(packet).filter(|_| packet.is_mad()) else {
            return self.lose(at, Loss::NoQp, transit, hooks);
        };
        let outgoing = self
            .node_mut(at.node)
            .process_mad(at.port, packet, mad, now);
        self.outbox.extend(outgoing.map(|mad| (at.node, mad)));
        let Some(outgoing) = outgoing else {
            // It may have had the wrong M_Key.
            self.trapping.insert(at.node);
            return None;
        };
        if [mad.method(), outgoing.mad.method()] == [method::SET, method::GET_RESPONSE] {
            let ports = self.topology.nodes[at.node].cabled_ports();
            let may_train = ports.filter(|&(port, _)| {
                let port = self.node(at.node).port(port);
                port.is_retraining() || !port.link_is_up()
            });
            let cables = Vec::from_iter(may_train.map(|(_, cable)| cable));
            self.stale_cables.extend(cables);
        }
        None
    }

    fn next_agent_mad(&mut self) -> Option<(Source, OutgoingMad)> {
        if self.outbox.is_empty() && !self.trapping.is_empty() {
            self.collect_traps();
        }
        if let Some((node, mad)) = self.outbox.pop_front() {
            let port = mad.port;
            return Some((Source::Agent(PortId { node, port }), mad));
        }
        self.hcas.iter_mut().enumerate().find_map(|(node, hca)| {
            let mad = hca.next_agent_mad()?;
            let port = mad.port;
            Some((Source::Hca(PortId { node, port }), mad))
        })
    }

    fn collect_traps(&mut self) {
        let (mut trapping, now) = (std::mem::take(&mut self.trapping), self.now);
        trapping.retain(|&node| {
            for port in self.node(node).end_ports() {
                let due = due_trap(self.node_mut(node), port, now);
                self.outbox.extend(due.map(|mad| (node, mad)));
            }
            self.next_trap_of(node).is_some()
        });
        self.trapping = trapping;
    }
}

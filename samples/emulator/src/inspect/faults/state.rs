// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Faults that change a state: when they are due, and those that fail an HCA or a queue.

use super::trigger::{Trigger, TriggerKind};
use crate::{
    fabric::{PortId, Subnet},
    hca::Hca,
    inspect::{
        qp_info::{QpId, QpInfo},
        Inspector,
    },
};
use ferro_abi::command::NO_OBJECT;
use ferro_control::fault::{Queue, StateChange};
use ferro_ib::Nanos;
use std::collections::BTreeSet;

impl Inspector {
    /// Carries out the state changes that are due, and returns when the next timed one is.
    pub(in crate::inspect) fn change_states(&mut self, subnet: &mut Subnet) -> Option<Nanos> {
        let now = subnet.now();
        self.injector.now = now;
        if self.injector.next_timer().is_some_and(|at| at <= now) {
            let targets = timer_targets(subnet, self.injector.timed_devices());
            self.injector.fire_timed(&targets);
        }
        if self.link_faults.advance(subnet) {
            subnet.run_management(self);
        }
        // The traps that a change causes may trigger further changes.
        while !self.injector.pending.is_empty() {
            for (change, target) in std::mem::take(&mut self.injector.pending) {
                let Some(node) = target.node else { continue };
                match (change, target.port, target.qp) {
                    (StateChange::Fatal, ..) => subnet.hcas[node].fail(),
                    (_, _, Some(qp)) if change.targets_qp() => {
                        self.fail_queue(&mut subnet.hcas[node], (node, qp.qpn), change)
                    }
                    (_, Some(port), _) => {
                        self.link_faults
                            .apply(subnet, PortId { node, port }, change)
                    }
                    _ => {}
                }
            }
            subnet.run_management(self);
        }
        let timers = [self.link_faults.next_timer(), self.injector.next_timer()];
        timers.into_iter().flatten().min()
    }

    /// Fails a QP, its CQ or its SRQ. An XRC target has those of its whole domain.
    fn fail_queue(&mut self, hca: &mut Hca, id @ (_, qpn): QpId, change: StateChange) {
        let Some(created) = hca.qps.get(qpn).map(|qp| qp.context.created) else {
            return;
        };
        let xrc_srqs = hca.resources.xrc_srqs(created.xrcd).into_iter();
        match change {
            StateChange::FailCq(queue) => {
                let own = match queue == Queue::Receive && created.receive_cq != NO_OBJECT {
                    true => created.receive_cq,
                    false => created.send_cq,
                };
                xrc_srqs
                    .map(|(_, cq)| cq)
                    .chain([own])
                    .for_each(|cq| hca.fail_cq(cq, self));
            }
            StateChange::FailSrq => {
                xrc_srqs
                    .map(|(srq, _)| srq)
                    .chain([created.srq])
                    .for_each(|srq| hca.fail_srq(srq, self));
            }
            _ => {
                self.explainer.set_reason(id, "a fault failed it".into());
                hca.fail_qp(qpn, self);
            }
        }
    }
}

/// What a timed fault can hit: every HCA, port and QP in service, and these devices and their ports.
fn timer_targets(subnet: &Subnet, devices: BTreeSet<usize>) -> Vec<Trigger> {
    let cabled = |node: usize| {
        subnet.topology.nodes[node]
            .cabled_ports()
            .map(|(port, _)| port)
    };
    let mut targets = Vec::new();
    for node in devices {
        let target = |port| Trigger::at_ports([PortId { node, port }; 2], TriggerKind::Timer);
        targets.extend([0].into_iter().chain(cabled(node)).map(target));
    }
    for (node, hca) in subnet.hcas.iter().enumerate() {
        let whole = Trigger::on_node(node, TriggerKind::Timer);
        let ports = cabled(node).map(|port| (port, None));
        let qps = QpInfo::in_service(hca).map(|(port, qp)| (port, Some(qp)));
        targets.push(whole);
        targets.extend(ports.chain(qps).map(|(port, qp)| Trigger {
            port: Some(port),
            qp,
            ..whole
        }));
    }
    targets
}

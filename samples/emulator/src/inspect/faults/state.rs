// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Faults that change a state: they take a link down or up, or fail an HCA, a QP, a CQ or an SRQ.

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
use std::collections::BTreeMap;

/// The links that are flapping, by their cables.
#[derive(Default)]
pub(in crate::inspect) struct LinkFaults(BTreeMap<usize, Flap>);

struct Flap {
    next_change: Nanos,
    interval: Nanos,
    changes_left: u64,
}

impl LinkFaults {
    pub fn is_idle(&self) -> bool {
        self.0.is_empty()
    }

    fn apply(&mut self, subnet: &mut Subnet, port: PortId, change: StateChange) {
        let cable = subnet.cable_of(port);
        subnet.cables[cable].is_unplugged = change != StateChange::LinkUp;
        self.0.remove(&cable);
        if let StateChange::Flap { time, cycles } = change {
            let flap = Flap {
                next_change: subnet.now() + time,
                interval: time,
                changes_left: 2 * cycles - 1,
            };
            self.0.insert(cable, flap);
        }
    }

    /// Toggles the links whose time has come, and says whether there were any.
    fn flap(&mut self, subnet: &mut Subnet) -> bool {
        let (now, mut changed) = (subnet.now(), false);
        self.0.retain(|&cable, flap| {
            if flap.next_change <= now {
                subnet.cables[cable].is_unplugged ^= true;
                (flap.next_change, flap.changes_left) =
                    (now + flap.interval, flap.changes_left - 1);
                changed = true;
            }
            flap.changes_left > 0
        });
        changed
    }
}

impl Inspector {
    /// Carries out the state changes that are due, and returns when the next timed one is.
    pub(in crate::inspect) fn change_states(&mut self, subnet: &mut Subnet) -> Option<Nanos> {
        let now = subnet.now();
        self.injector.now = now;
        if self.injector.next_timer().is_some_and(|at| at <= now) {
            self.injector.fire_timed(&timer_targets(subnet));
        }
        if self.link_faults.flap(subnet) {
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
        let flaps = self.link_faults.0.values().map(|flap| flap.next_change);
        flaps.chain(self.injector.next_timer()).min()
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

/// What a timed fault can hit: every HCA, port and QP in service.
fn timer_targets(subnet: &Subnet) -> Vec<Trigger> {
    let mut targets = Vec::new();
    for (node, hca) in subnet.hcas.iter().enumerate() {
        let whole = Trigger::on_node(node, TriggerKind::Timer);
        let ports = (1..=hca.resources.tables().ports).map(|port| (port, None));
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

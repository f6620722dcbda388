// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Faults of cables, switches and port counters.

use crate::fabric::{Cable, PortId, Subnet};
use ferro_control::fault::{CounterChange, StateChange};
use ferro_ib::{
    management::{PortCounter, Trap},
    Nanos,
};
use std::collections::BTreeMap;

const SECOND: Nanos = 1_000_000_000;

/// The faults that go on after they have fired.
#[derive(Default)]
pub(in crate::inspect) struct LinkFaults {
    flaps: BTreeMap<Part, Flap>,
    rises: BTreeMap<(PortId, PortCounter), Rise>,
}

/// What can go down and come up, by its index in the topology.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Cable(usize),
    Switch(usize),
}

impl Part {
    fn set_up(self, subnet: &mut Subnet, is_up: bool) {
        match self {
            Self::Switch(switch) => subnet.set_power(switch, is_up),
            Self::Cable(index) => {
                let mut cable = subnet.cable(index);
                cable.is_unplugged = !is_up;
                subnet.set_cable(index, cable);
            }
        }
    }
}

struct Flap {
    next_change: Nanos,
    interval: Nanos,
    /// Odd while the part is down.
    changes_left: u64,
}

struct Rise {
    since: Nanos,
    per_second: u64,
    added: u128,
}

impl LinkFaults {
    pub fn is_idle(&self) -> bool {
        self.flaps.is_empty() && self.rises.is_empty()
    }

    /// Repairs everything. Counters keep their values.
    pub fn clear(&mut self, subnet: &mut Subnet) {
        self.raise_counters(subnet);
        *self = Self::default();
        (0..subnet.topology.cables.len()).for_each(|it| subnet.set_cable(it, Cable::INTACT));
        (0..subnet.topology.nodes.len()).for_each(|node| subnet.set_power(node, true));
    }

    pub(super) fn apply(&mut self, subnet: &mut Subnet, port: PortId, change: StateChange) {
        let part = match (change.targets_switch(), subnet.topology.cable_at(port)) {
            (true, _) => Part::Switch(port.node),
            (false, Some(cable)) => Part::Cable(cable),
            (false, None) => return,
        };
        let (is_up, flap) = match (change, part) {
            (StateChange::Counter(change), _) => return self.change_counter(subnet, port, change),
            (StateChange::Degrade(limit), Part::Cable(index)) => {
                let cable = subnet.cable(index);
                return subnet.set_cable(index, Cable { limit, ..cable });
            }
            (StateChange::LinkUp, Part::Cable(index)) => {
                subnet.set_cable(index, Cable::INTACT);
                (true, None)
            }
            (StateChange::Flap { time, cycles }, _) => (false, Some((time, cycles))),
            (StateChange::SwitchDown(time), _) => (false, time.map(|time| (time, 1))),
            _ => (change == StateChange::SwitchUp, None),
        };
        part.set_up(subnet, is_up);
        self.flaps.remove(&part);
        if let Some((interval, cycles)) = flap {
            let flap = Flap {
                next_change: subnet.now() + interval,
                interval,
                changes_left: 2 * cycles - 1,
            };
            self.flaps.insert(part, flap);
        }
    }

    /// Brings the rising counters up to date, and toggles the parts whose time has come. Says
    /// whether there were any of those.
    pub(super) fn advance(&mut self, subnet: &mut Subnet) -> bool {
        self.raise_counters(subnet);
        let (now, mut changed) = (subnet.now(), false);
        self.flaps.retain(|part, flap| {
            if flap.next_change <= now {
                part.set_up(subnet, flap.changes_left % 2 == 1);
                (flap.next_change, flap.changes_left) =
                    (now + flap.interval, flap.changes_left - 1);
                changed = true;
            }
            flap.changes_left > 0
        });
        changed
    }

    /// Counters need no timer, since they are brought up to date before anything can read them.
    pub(super) fn next_timer(&self) -> Option<Nanos> {
        self.flaps.values().map(|flap| flap.next_change).min()
    }

    fn change_counter(&mut self, subnet: &mut Subnet, port: PortId, change: CounterChange) {
        let counter = change.counter;
        if let Some(value) = change.value {
            subnet.port_mut(port).counters.set(counter, value);
        }
        self.rises.remove(&(port, counter));
        if change.per_second != 0 {
            let rise = Rise {
                since: subnet.now(),
                per_second: change.per_second,
                added: 0,
            };
            self.rises.insert((port, counter), rise);
        }
        // These two count how often a threshold was passed, which a port reports.
        match counter {
            _ if change.value == Some(0) && change.per_second == 0 => {}
            PortCounter::LinkIntegrityErrors => {
                subnet.raise_trap(port, Trap::LinkIntegrity(port.port))
            }
            PortCounter::ExcessiveOverruns => {
                subnet.raise_trap(port, Trap::ExcessiveOverruns(port.port))
            }
            _ => {}
        }
    }

    fn raise_counters(&mut self, subnet: &mut Subnet) {
        for (&(port, counter), rise) in &mut self.rises {
            let time = u128::from(subnet.now() - rise.since);
            let due = u128::from(rise.per_second) * time / u128::from(SECOND);
            let more = due - std::mem::replace(&mut rise.added, due);
            (subnet.port_mut(port).counters).add(counter, more.try_into().unwrap_or(u64::MAX));
        }
    }
}

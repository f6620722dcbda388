// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Link training: which links are up, and at what width, speed and rate.

use super::{node::ManagedNode, PortId, Subnet, Timing};
use crate::hooks::Hooks;
use ferro_ib::management::LinkMode;
use std::num::NonZeroU64;

/// What has been done to a cable.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cable {
    pub is_unplugged: bool,
    /// The most that it carries.
    pub limit: LinkMode,
}

impl Cable {
    pub const INTACT: Self = Self {
        is_unplugged: false,
        limit: LinkMode::FASTEST,
    };
}

impl Subnet {
    /// By its index in the topology.
    pub fn cable(&self, cable: usize) -> Cable {
        self.cables[cable]
    }

    pub fn is_unplugged(&self, id: PortId) -> bool {
        (self.topology.cable_at(id)).is_some_and(|cable| self.cables[cable].is_unplugged)
    }

    /// The ports follow at the next [`Self::run_management`].
    pub fn set_cable(&mut self, index: usize, cable: Cable) {
        let before = std::mem::replace(&mut self.cables[index], cable);
        if before.limit != cable.limit {
            self.port_mut(self.topology.cables[index].ends[0]).retrain();
        }
        self.stale_cables.extend((before != cable).then_some(index));
    }

    /// Only a switch can lack it.
    pub fn has_power(&self, node: usize) -> bool {
        node < self.hcas.len() || self.node(node).has_power
    }

    /// A switch that loses its power forgets what a manager has set, and its counters.
    pub fn set_power(&mut self, switch: usize, has_power: bool) {
        if has_power == self.has_power(switch) {
            return;
        }
        if !self.is_static {
            *self.node_mut(switch) = ManagedNode::new(&self.topology, switch);
        }
        self.node_mut(switch).has_power = has_power;
        let cables = self.topology.nodes[switch].cabled_ports();
        self.stale_cables.extend(cables.map(|(_, cable)| cable));
    }

    /// Says whether any link has changed.
    #[inline]
    pub(super) fn train_links(&mut self, hooks: &mut dyn Hooks) -> bool {
        let mut changed = false;
        for index in 0..self.hca_cables.len() {
            changed |= self.train(self.hca_cables[index], hooks);
        }
        for cable in std::mem::take(&mut self.stale_cables) {
            if self.train(cable, hooks) {
                // One that is retraining has only gone down so far.
                self.stale_cables.push(cable);
                changed = true;
            }
        }
        self.hcas.iter_mut().for_each(|hca| hca.raise_port_events());
        changed
    }

    /// Whether a port would bring its link up. On RoCE the guest's netdev tells of the cable.
    #[inline]
    fn can_train(&self, id: PortId) -> bool {
        let is_on = match self.hcas.get(id.node) {
            Some(hca) => {
                hca.is_running() && hca.ethernet_port(id.port).is_none_or(|it| it.is_netdev_up)
            }
            None => self.node(id.node).has_power,
        };
        is_on && self.port(id).is_enabled()
    }

    #[inline]
    fn train(&mut self, cable: usize, hooks: &mut dyn Hooks) -> bool {
        let ends @ [first, second] = self.links.all[2 * cable].ends;
        let is_retraining =
            self.port_mut(first).take_retraining() | self.port_mut(second).take_retraining();
        let were_up = [first, second].map(|end| self.port(end).link_is_up());
        let can_be_up = (self.is_roce || !self.cables[cable].is_unplugged)
            && self.can_train(first)
            && self.can_train(second)
            && !is_retraining
            && were_up[0] == were_up[1];
        if were_up == [can_be_up; 2] {
            return is_retraining;
        }
        if can_be_up {
            let Some(mode) = self.port(first).common_mode(self.port(second)) else {
                return false;
            };
            let mode = mode.min(self.cables[cable].limit);
            ends.iter()
                .for_each(|&end| self.port_mut(end).set_mode(mode));
            self.set_rate(cable, mode);
        }
        for end in ends {
            match self.hcas.get_mut(end.node) {
                Some(hca) => _ = hca.port_mut(end.port).set_link(can_be_up),
                None => {
                    self.node_mut(end.node).set_link(end.port, can_be_up);
                    self.trapping.insert(end.node);
                }
            }
        }
        if !can_be_up && !self.is_roce {
            (2 * cable..2 * cable + 2).for_each(|link| self.flush(link, hooks));
        }
        true
    }

    /// A cable's rate is in proportion to that of the fastest. If those have no limit, neither has
    /// any other, unless it is degraded: it then has its mode's real rate.
    pub(super) fn set_rate(&mut self, cable: usize, mode: LinkMode) {
        let is_degraded = mode != self.topology.cables[cable].mode;
        let rate = match self.timing.bits_per_second {
            Some(rate) => {
                let product = u128::from(rate.get()) * u128::from(mode.data_rate());
                product.div_ceil(self.fastest.into()) as u64
            }
            None => u64::from(is_degraded) * mode.data_rate(),
        };
        let timing = Timing {
            bits_per_second: NonZeroU64::new(rate),
            ..self.timing
        };
        (2 * cable..2 * cable + 2).for_each(|link| self.links.set_timing(link, timing));
    }
}

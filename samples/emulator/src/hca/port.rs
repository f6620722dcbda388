// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Ports: what a manager sets, what the driver counts, and the management QPs.

use crate::{
    management::ManagedPort,
    wire::{is_multicast_lid, mad::PERMISSIVE_LID, Grh, Packet, Route},
};
use ferro_abi::{
    counters::{Counter, Counters},
    qp::Path,
};

/// Automatic path migration, and client re-registration.
const CAPABILITIES: u32 = (1 << 5) | (1 << 25);

#[derive(Debug)]
pub(super) struct Port {
    pub managed: ManagedPort,
    /// The port as it is when the adapter gets power.
    initial: ManagedPort,
    /// The adapter's own numbers of the port's QP 0 and QP 1.
    pub management_qps: [Option<u32>; 2],
    pub counters: Counters,
}

impl Port {
    pub fn new(mut managed: ManagedPort) -> Self {
        managed.set_capabilities(CAPABILITIES);
        Self {
            initial: managed.clone(),
            managed,
            management_qps: [None; 2],
            counters: Counters::default(),
        }
    }

    /// Undoes whatever the driver did. The link goes down, but what the manager set stays.
    pub fn reset(&mut self) {
        self.managed.set_capabilities(CAPABILITIES);
        self.managed.set_enabled(true);
        self.managed.retrain();
        self.managed.traffic = Default::default();
        (self.management_qps, self.counters) = Default::default();
    }

    /// Forgets what the manager set too.
    pub fn lose_power(&mut self) {
        self.managed = self.initial.clone();
    }

    #[inline]
    pub fn add(&mut self, counter: Counter, amount: u32) {
        let value = &mut self.counters.values[counter as usize];
        *value = value.wrapping_add(amount.into());
    }

    /// Whether a packet is meant for this port, or for a group.
    pub fn is_destination(&self, packet: &Packet) -> bool {
        let Route {
            destination_lid: lid,
            grh,
            ..
        } = packet.route;
        is_multicast_lid(lid)
            || (lid == PERMISSIVE_LID && packet.is_subnet_management())
            || (self.managed.has_lid(lid)
                && grh.is_none_or(|grh| self.managed.has_gid(grh.destination)))
    }

    /// The addresses of a packet that leaves this port by `path`.
    #[inline]
    pub fn route(&self, path: &Path, pkey_index: u16) -> Route {
        let port = &self.managed;
        Route {
            destination_lid: path.destination_lid,
            source_lid: port.lid() | u16::from(port.path_bits(path.source_path_bits.into())),
            service_level: path.service_level,
            pkey: port.pkey(pkey_index).unwrap_or(0),
            grh: (path.global != 0).then(|| Grh {
                traffic_class: path.traffic_class,
                flow_label: path.flow_label,
                hop_limit: path.hop_limit,
                source: port.gid(path.source_gid_index.into()).unwrap_or_default(),
                destination: path.destination_gid,
            }),
        }
    }

    /// The addresses of an SMP, which belongs to no partition.
    pub fn smp_route(&self, path: &Path) -> Route {
        let source_lid = match path.destination_lid {
            PERMISSIVE_LID => PERMISSIVE_LID,
            _ => self.route(path, 0).source_lid,
        };
        Route::of_smp(source_lid, path.destination_lid)
    }
}

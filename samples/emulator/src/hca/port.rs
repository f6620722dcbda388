// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Ports: what a manager sets, what the driver counts, and the management QPs.

use super::{has_usable_source, EthernetPort};
use ferro_abi::{
    counters::{Counter, Counters},
    port::PortInfo,
    qp::Path,
};
use ferro_ib::{
    management::{port_info, ManagedPort, PortCounter, Speed},
    wire::{
        ethernet::{Ethernet, Mac},
        is_multicast_lid,
        mad::PERMISSIVE_LID,
        Grh, Packet, Route, MAX_FLOW_LABEL,
    },
};

/// The one capability that a RoCE port can have: a connection manager.
const ROCE_CAPABILITIES: u32 = 1 << 16;

#[derive(Debug)]
pub struct Port {
    pub managed: ManagedPort,
    /// On RoCE.
    pub ethernet: Option<EthernetPort>,
    /// The port's state at power-on.
    initial: ManagedPort,
    /// The QP numbers that the driver knows the port's QP 0 and QP 1 by.
    pub(super) management_qps: [Option<u32>; 2],
    pub counters: Counters,
    pub(super) counted_in_sets: Counters,
}

impl Port {
    /// Automatic path migration, and client re-registration.
    pub const CAPABILITIES: u32 = (1 << 5) | (1 << 25);

    pub fn new(mut managed: ManagedPort, mac: Option<Mac>) -> Self {
        managed.set_capabilities(Self::CAPABILITIES);
        Self {
            initial: managed.clone(),
            managed,
            ethernet: mac.map(EthernetPort::new),
            management_qps: [None; 2],
            counters: Counters::default(),
            counted_in_sets: Counters::default(),
        }
    }

    /// Undoes the driver's settings and takes the link down. The subnet manager's settings stay.
    pub(super) fn reset(&mut self) {
        self.managed.set_capabilities(Self::CAPABILITIES);
        self.managed.set_enabled(true);
        self.managed.retrain();
        self.ethernet = self.ethernet.as_ref().map(|own| EthernetPort::new(own.mac));
        self.managed.counters = Default::default();
        (self.management_qps, self.counters, self.counted_in_sets) = Default::default();
    }

    /// Forgets what the manager set too.
    pub(super) fn lose_power(&mut self) {
        self.managed = self.initial.clone();
    }

    #[inline]
    pub(super) fn add(&mut self, counter: Counter, amount: u32) {
        let value = &mut self.counters.values[counter as usize];
        *value = value.wrapping_add(amount.into());
    }

    /// Counts a packet as sent, or as dropped if the port's state or MTU holds it back.
    #[inline]
    pub(super) fn admit_outgoing(&mut self, packet: &Packet) -> bool {
        let header = &packet.header;
        let (dropped, discarded) = if !self.managed.can_send(packet) {
            (Counter::DroppedLinkDown, PortCounter::InactiveDiscards)
        } else if !self.managed.fits_mtu(packet) {
            (Counter::DroppedTooLong, PortCounter::MtuDiscards)
        } else if self.ethernet.is_some() && !has_usable_source(&packet.route) {
            (Counter::DroppedNoRoute, PortCounter::Discards)
        } else {
            self.add(Counter::TxPackets, header.packets);
            self.add(Counter::TxBytes, header.bytes);
            return true;
        };
        self.add(dropped, header.packets);
        self.managed.counters.add(discarded, header.packets.into());
        false
    }

    /// Counts a packet as received, and says whether it is intact and meant for this port.
    #[inline]
    pub(super) fn admit_incoming(&mut self, packet: &Packet, has_bad_crc: bool) -> bool {
        let header = &packet.header;
        if !self.managed.can_receive(packet) {
            return false;
        }
        if has_bad_crc {
            self.add(Counter::DroppedBadCrc, header.packets);
            self.managed
                .counters
                .add(PortCounter::LocalPhysicalErrors, header.packets.into());
            return false;
        }
        self.add(Counter::RxPackets, header.packets);
        self.add(Counter::RxBytes, header.bytes);
        // The switch has already matched a RoCE packet with the GID table.
        if self.ethernet.is_some() {
            let fits = self.managed.fits_mtu(packet);
            self.add(
                Counter::DroppedTooLong,
                if fits { 0 } else { header.packets },
            );
            return fits;
        }
        let is_destination = self.is_destination(packet);
        if !is_destination {
            self.add(Counter::DroppedWrongAddress, header.packets);
        }
        is_destination
    }

    /// The port as the driver sees it.
    pub(super) fn query(&self) -> PortInfo {
        let get = |field| self.managed.get(field);
        let speed = self.managed.mode().speed;
        PortInfo {
            capabilities: match self.ethernet {
                Some(_) => self.managed.capabilities() & ROCE_CAPABILITIES,
                None => self.managed.capabilities(),
            },
            mac: self
                .ethernet
                .as_ref()
                .map(|own| own.mac)
                .unwrap_or_default(),
            bad_pkeys: get(port_info::P_KEY_VIOLATIONS) as u32,
            qkey_violations: get(port_info::Q_KEY_VIOLATIONS) as u32,
            lid: self.managed.lid(),
            sm_lid: get(port_info::SM_LID) as u16,
            state: get(port_info::STATE) as u8,
            physical_state: get(port_info::PHYSICAL_STATE) as u8,
            lmc: get(port_info::LMC) as u8,
            sm_service_level: get(port_info::SM_SL) as u8,
            max_mtu: get(port_info::MTU_CAPACITY) as u8,
            active_mtu: get(port_info::NEIGHBOUR_MTU) as u8,
            active_width: get(port_info::WIDTH_ACTIVE) as u8,
            active_speed: speed.min(Speed::Ndr).bit() as u8,
            extended_speed: if speed > Speed::Ndr { speed.bit() } else { 0 },
            virtual_lanes: get(port_info::VL_CAPACITY) as u8,
            subnet_timeout: get(port_info::SUBNET_TIMEOUT) as u8,
            ..PortInfo::default()
        }
    }

    /// Whether a packet is meant for this port, or for a multicast group.
    fn is_destination(&self, packet: &Packet) -> bool {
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

    /// The addresses of a packet that leaves this port by `path`, on RoCE for `next_hop`.
    #[inline]
    pub fn route(&self, path: &Path, pkey_index: u16, next_hop: Mac) -> Route {
        let port = &self.managed;
        let grh = |source| Grh {
            traffic_class: path.traffic_class,
            flow_label: path.flow_label,
            hop_limit: path.hop_limit,
            source,
            destination: path.destination_gid,
        };
        if let Some(ethernet) = &self.ethernet {
            let source = ethernet
                .gid(path.source_gid_index)
                .copied()
                .unwrap_or_default();
            let mut grh = grh(source.gid);
            // IPv4 has no flow label, and only a VLAN tag carries a priority.
            grh.flow_label &= if grh.is_ipv4() { 0 } else { MAX_FLOW_LABEL };
            return Route {
                destination_lid: 0,
                source_lid: 0,
                service_level: source.vlan.map_or(0, |_| path.service_level & 7),
                virtual_lane: 0,
                pkey: port.pkey(pkey_index).unwrap_or(0),
                grh: Some(grh),
                ethernet: Some(Ethernet {
                    destination: next_hop,
                    source: source.mac,
                    vlan: source.vlan,
                    udp_source_port: 0,
                }),
            };
        }
        Route {
            destination_lid: path.destination_lid,
            source_lid: port.lid() | u16::from(port.path_bits(path.source_path_bits.into())),
            service_level: path.service_level,
            virtual_lane: 0,
            pkey: port.pkey(pkey_index).unwrap_or(0),
            grh: (path.global != 0)
                .then(|| grh(port.gid(path.source_gid_index.into()).unwrap_or_default())),
            ethernet: None,
        }
    }

    /// The addresses of an SMP, which belongs to no partition.
    pub(super) fn smp_route(&self, path: &Path) -> Route {
        let source_lid = match path.destination_lid {
            PERMISSIVE_LID => PERMISSIVE_LID,
            _ => self.route(path, 0, Mac::default()).source_lid,
        };
        Route::of_smp(source_lid, path.destination_lid)
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about the device, its ports and its simplest objects.

use super::{created, done, existing, require};
use crate::hca::{limits, port::Port, Hca};
use ferro_abi::{command::*, counters::Counters, port::PortInfo, registers::KERNEL_CONTEXT};

const FIRMWARE_VERSION: u64 = 1 << 32;

impl Hca {
    pub(super) fn query_device(&mut self, _: &QueryDevice) -> Result<DeviceInfo, Status> {
        let tables = self.shared.tables();
        Ok(DeviceInfo {
            node_guid: self.identity.node_guid,
            firmware_version: FIRMWARE_VERSION,
            max_region_bytes: limits::REGION_BYTES,
            max_contexts: limits::DOORBELL_PAGES - 1,
            max_pds: limits::OBJECTS,
            max_xrcds: limits::OBJECTS,
            max_regions: limits::REGIONS,
            max_windows: limits::REGIONS,
            max_cqs: limits::OBJECTS,
            max_srqs: limits::OBJECTS,
            max_qps: limits::OBJECTS,
            max_multicast_groups: limits::MULTICAST_GROUPS,
            max_qps_per_group: limits::QPS_PER_GROUP,
            pkeys: tables.pkeys,
            gids: tables.gids,
            ports: tables.ports,
            event_queues: limits::EVENT_QUEUES as u8,
            ..DeviceInfo::default()
        })
    }

    pub(super) fn allocate(&mut self, request: &Allocate) -> Result<Created, Status> {
        let table = match ObjectKind::from_raw(request.kind) {
            Some(ObjectKind::Context) => &mut self.contexts,
            Some(ObjectKind::Pd) => &mut self.pds,
            Some(ObjectKind::Xrcd) => &mut self.xrcds,
            _ => return Err(Status::Invalid),
        };
        created(table.insert(|_| ()))
    }

    /// Objects name each other by number, so one that loses another fails when it needs it.
    pub(super) fn destroy(&mut self, request: &Destroy) -> Result<Done, Status> {
        let (number, shared) = (request.number, &mut self.shared);
        let cookie = match ObjectKind::from_raw(request.kind).ok_or(Status::Invalid)? {
            ObjectKind::Context if number == KERNEL_CONTEXT => return Err(Status::NoSuchObject),
            ObjectKind::Context => return existing(self.contexts.remove(number)).map(done),
            ObjectKind::Pd => return existing(self.pds.remove(number)).map(done),
            ObjectKind::Xrcd => return existing(self.xrcds.remove(number)).map(done),
            ObjectKind::Region => return shared.keys.destroy(number).map(done),
            ObjectKind::Cq => existing(shared.cqs.remove(number))?.cookie,
            ObjectKind::Srq => existing(shared.srqs.remove(number))?.cookie,
            ObjectKind::Qp => self.destroy_qp(number)?,
        };
        self.shared.events.forget(cookie);
        Ok(Done::default())
    }

    fn named_port(&mut self, number: u8) -> Result<&mut Port, Status> {
        self.shared.port_mut(number).ok_or(Status::Invalid)
    }

    pub(super) fn query_port(&mut self, request: &QueryPort) -> Result<PortInfo, Status> {
        Ok(self.named_port(request.port)?.managed.summary())
    }

    pub(super) fn query_gid(&mut self, request: &QueryGid) -> Result<Gid, Status> {
        let gid = self.named_port(request.port)?.managed.gid(request.index);
        Ok(Gid {
            bytes: gid.ok_or(Status::Invalid)?,
            reserved: [],
        })
    }

    pub(super) fn query_pkey(&mut self, request: &QueryPkey) -> Result<Pkey, Status> {
        let pkey = self.named_port(request.port)?.managed.pkey(request.index);
        Ok(Pkey {
            value: pkey.ok_or(Status::Invalid)?,
            ..Pkey::default()
        })
    }

    pub(super) fn query_counters(&mut self, request: &QueryCounters) -> Result<Counters, Status> {
        Ok(self.named_port(request.port)?.counters)
    }

    pub(super) fn modify_port(&mut self, request: &ModifyPort) -> Result<Done, Status> {
        let port = &mut self.named_port(request.port)?.managed;
        port.set_capabilities(
            (port.capabilities() | request.set_capabilities) & !request.clear_capabilities,
        );
        Ok(Done::default())
    }

    pub(super) fn set_link(&mut self, request: &SetLink) -> Result<Done, Status> {
        require(request.up <= 1)?;
        self.named_port(request.port)?
            .managed
            .set_enabled(request.up != 0);
        Ok(Done::default())
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about the device and its simplest objects.

use super::{created, done, existing, Executor};
use crate::hca::{dma::DEVICE_MEMORY_ADDRESS, limits};
use ferro_abi::{command::*, registers::KERNEL_CONTEXT};

const FIRMWARE_VERSION: u64 = 1 << 32;

impl Executor<'_> {
    pub(super) fn query_device(&mut self, _: &QueryDevice) -> Result<DeviceInfo, Status> {
        let tables = self.hca.resources.tables();
        Ok(DeviceInfo {
            features: Features::BASIC | Features::ROCE.when(tables.is_roce),
            node_guid: self.hca.identity.info.guid,
            firmware_version: FIRMWARE_VERSION,
            max_region_bytes: limits::REGION_BYTES,
            max_contexts: self.hca.doorbell_pages() - 1,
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
            max_counter_sets: limits::OBJECTS as u16,
            memory_address: DEVICE_MEMORY_ADDRESS,
            memory_bytes: limits::DEVICE_MEMORY_BYTES,
            ..DeviceInfo::default()
        })
    }

    pub(super) fn allocate(&mut self, request: &Allocate) -> Result<Created, Status> {
        let table = match ObjectKind::from_raw(request.kind) {
            Some(ObjectKind::Context) => &mut self.hca.contexts,
            Some(ObjectKind::Pd) => &mut self.hca.pds,
            Some(ObjectKind::Xrcd) => &mut self.hca.xrcds,
            _ => return Err(Status::Invalid),
        };
        created(table.insert(|_| ()))
    }

    /// Objects refer to each other by number, so one still in use can go: its users then fail.
    pub(super) fn destroy(&mut self, request: &Destroy) -> Result<Done, Status> {
        let (number, resources) = (request.number, &mut self.hca.resources);
        let cookie = match ObjectKind::from_raw(request.kind).ok_or(Status::Invalid)? {
            ObjectKind::Context if number == KERNEL_CONTEXT => return Err(Status::NoSuchObject),
            ObjectKind::Context => return existing(self.hca.contexts.remove(number)).map(done),
            ObjectKind::Pd => return existing(self.hca.pds.remove(number)).map(done),
            ObjectKind::Xrcd => return existing(self.hca.xrcds.remove(number)).map(done),
            ObjectKind::Region => return self.destroy_region(number),
            ObjectKind::Memory => return existing(self.hca.device_memory.free(number)).map(done),
            ObjectKind::CounterSet => {
                return existing(resources.counter_sets.remove(number)).map(done)
            }
            ObjectKind::Cq => existing(resources.cqs.remove(number))?.cookie,
            ObjectKind::Srq => existing(resources.srqs.remove(number))?.cookie,
            ObjectKind::Qp => self.destroy_qp(number)?,
        };
        self.hca.resources.events.forget(cookie);
        Ok(Done::default())
    }
}

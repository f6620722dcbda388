// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about event queues, CQs and SRQs.

use super::{created, done, existing, require, Executor};
use crate::hca::{
    cq::Cq,
    dma::Buffer,
    ring::{DeviceRing, RingPages},
    srq::Srq,
};
use ferro_abi::{
    command::*,
    completion::COMPLETION_RING,
    event::EVENT_RING,
    ring::{Ring, RingKind, RingShape},
    work::RECEIVE_RING,
};

impl Executor<'_> {
    fn ring(&self, kind: RingKind, shape: RingShape, pages: Buffer) -> Result<DeviceRing, Status> {
        let geometry = Ring::from_shape(kind, shape).ok_or(Status::Invalid)?;
        Ok(RingPages::new(self.hca.memory(), pages, geometry.bytes())?.ring(geometry, 0)?)
    }

    pub(super) fn create_event_queue(
        &mut self,
        request: &CreateEventQueue,
        pages: Buffer,
    ) -> Result<Done, Status> {
        let ring = self.ring(EVENT_RING, request.ring, pages)?;
        let events = &mut self.hca.resources.events;
        events.create(request.number, ring).map(done)
    }

    pub(super) fn create_cq(
        &mut self,
        request: &CreateCq,
        pages: Buffer,
    ) -> Result<Created, Status> {
        require(CqFlags::KNOWN.contains(request.flags))?;
        let events = &self.hca.resources.events;
        require(events.takes_completions(request.event_queue))?;
        let ring = self.ring(COMPLETION_RING, request.ring, pages)?;
        created(self.hca.resources.cqs.insert(|_| Cq::new(request, ring)))
    }

    pub(super) fn resize_cq(&mut self, request: &ResizeCq, pages: Buffer) -> Result<Done, Status> {
        let ring = self.ring(COMPLETION_RING, request.ring, pages)?;
        let cq = existing(self.hca.resources.cqs.get_mut(request.cq))?;
        cq.resize(ring).map(done)
    }

    pub(super) fn moderate_cq(&mut self, request: &ModerateCq) -> Result<Done, Status> {
        let resources = &mut self.hca.resources;
        existing(resources.cqs.get_mut(request.cq))?.moderate(request, &mut resources.events);
        Ok(Done::default())
    }

    pub(super) fn create_srq(
        &mut self,
        request: &CreateSrq,
        pages: Buffer,
    ) -> Result<Created, Status> {
        existing(self.hca.pds.get(request.pd))?;
        if (request.xrcd, request.cq) != (NO_OBJECT, NO_OBJECT) {
            existing(self.hca.xrcds.get(request.xrcd))?;
            existing(self.hca.resources.cqs.get(request.cq))?;
        }
        let ring = self.ring(RECEIVE_RING, request.ring, pages)?;
        created(self.hca.resources.srqs.insert(|_| Srq::new(request, ring)))
    }

    pub(super) fn modify_srq(
        &mut self,
        request: &ModifySrq,
        pages: Buffer,
    ) -> Result<Done, Status> {
        let changes = request.changes;
        require(SrqChanges::KNOWN.contains(changes))?;
        let ring = match changes.contains(SrqChanges::RING) {
            true => Some(self.ring(RECEIVE_RING, request.ring, pages)?),
            false => require(pages.bytes() == 0).map(|()| None)?,
        };
        let limit = changes.contains(SrqChanges::LIMIT).then_some(request.limit);
        let srq = existing(self.hca.resources.srqs.get_mut(request.srq))?;
        srq.modify(ring, limit).map(done)
    }

    pub(super) fn query_srq(&mut self, request: &QuerySrq) -> Result<SrqInfo, Status> {
        existing(self.hca.resources.srqs.get(request.srq)).map(Srq::query)
    }
}

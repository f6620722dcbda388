// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shared receive queues.

use super::{
    events::Events,
    ring::{BadRing, DeviceRing},
    wqe::Receive,
};
use ferro_abi::{
    command::{CreateSrq, SrqInfo, Status},
    event::EventKind,
};

#[derive(Debug)]
pub(super) struct Srq {
    pub cookie: u64,
    pub pd: u32,
    pub xrcd: u32,
    pub cq: u32,
    ring: DeviceRing,
    limit: u32,
    failed: bool,
}

impl Srq {
    pub fn new(request: &CreateSrq, ring: DeviceRing) -> Self {
        Self {
            cookie: request.cookie,
            pd: request.pd,
            xrcd: request.xrcd,
            cq: request.cq,
            ring,
            limit: 0,
            failed: false,
        }
    }

    pub fn query(&self) -> SrqInfo {
        SrqInfo {
            ring: self.ring.geometry().shape(),
            limit: self.limit,
            ..SrqInfo::default()
        }
    }

    pub fn modify(&mut self, ring: Option<DeviceRing>, limit: Option<u32>) -> Result<(), Status> {
        if self.failed {
            return Err(Status::WrongState);
        }
        let depth = ring.as_ref().unwrap_or(&self.ring).geometry().depth();
        if limit.is_some_and(|limit| limit > depth) {
            return Err(Status::Invalid);
        }
        if let Some(ring) = ring {
            self.ring.move_posted(ring)?;
        }
        self.limit = limit.unwrap_or(self.limit);
        Ok(())
    }

    /// Takes the next WQE. A bad index or WQE fails the SRQ permanently.
    pub fn take(&mut self, events: &mut Events) -> Result<Option<Receive>, BadRing> {
        if self.failed {
            return Err(BadRing);
        }
        self.take_checked(events).inspect_err(|_| self.fail(events))
    }

    pub fn fail(&mut self, events: &mut Events) {
        if !std::mem::replace(&mut self.failed, true) {
            events.raise(self.cookie, EventKind::SrqError);
        }
    }

    fn take_checked(&mut self, events: &mut Events) -> Result<Option<Receive>, BadRing> {
        let Some(index) = self.ring.take()? else {
            return Ok(None);
        };
        let receive = Receive::read(&self.ring, index)?;
        receive.sges.ok_or(BadRing)?;
        self.ring.release(index)?;
        if self.limit > 0 && self.ring.posted()? < self.limit {
            self.limit = 0;
            events.raise(self.cookie, EventKind::SrqLimitReached);
        }
        Ok(Some(receive))
    }
}

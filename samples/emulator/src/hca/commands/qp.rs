// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about QPs.

use super::{created, done, existing, require};
use crate::{
    hca::{
        dma::{Buffer, BusError},
        qp::{Qp, Queues, Turn},
        ring::RingPages,
        Hca,
    },
    transport::{Endpoint, Settings},
    wire::{
        is_multicast_lid,
        mad::{GSI_QPN, SMI_QPN},
    },
};
use ferro_abi::{
    command::*,
    qp::{QpAttributes, QpFlags, QpMask, QpRings, QpState, QpType},
    registers::KERNEL_CONTEXT,
    ring::Ring,
    transition,
};

impl Hca {
    pub(super) fn create_qp(
        &mut self,
        request: &CreateQp,
        pages: Buffer,
    ) -> Result<Created, Status> {
        let qp_type = QpType::from_raw(request.qp_type).ok_or(Status::Invalid)?;
        let special = self.check_special(request, qp_type)?;
        require(QpFlags::KNOWN.contains(request.flags))?;
        self.check_ties(request, qp_type)?;
        let has_srq = request.srq != NO_OBJECT;
        let rings = QpRings::from_shapes(request.rings, qp_type, has_srq).ok_or(Status::Invalid)?;
        let pages = RingPages::new(self.memory(), pages, rings.bytes())?;
        let ring = |ring: Option<Ring>, offset| ring.map(|r| pages.ring(r, offset)).transpose();
        let mut queues = Queues {
            created: *request,
            send: ring(rings.send, 0)?,
            receive: ring(rings.receive, rings.receive_offset())?,
            held: None,
            unseen: Default::default(),
            forced_status: None,
            reason: None,
            told_flush: false,
            told_stall: false,
        };
        queues.rewind()?;
        let qpn = self.qps.insert(|qpn| Qp {
            endpoint: Endpoint::new(Settings::new(special.unwrap_or(qpn), qp_type, has_srq)),
            queues,
            turn: Turn::Idle,
            alarm: None,
        });
        if let Some((number, port)) = special.zip(self.shared.port_mut(request.port)) {
            port.management_qps[number as usize] = qpn;
        }
        created(qpn)
    }

    /// The number that a management QP has on the wire. Only the kernel has them, one of each a port.
    fn check_special(&self, request: &CreateQp, qp_type: QpType) -> Result<Option<u32>, Status> {
        let number = match qp_type {
            QpType::Smi => SMI_QPN,
            QpType::Gsi => GSI_QPN,
            _ => return Ok(None),
        };
        require(request.context == KERNEL_CONTEXT && request.srq == NO_OBJECT)?;
        match self
            .shared
            .port(request.port)
            .ok_or(Status::Invalid)?
            .management_qps[number as usize]
        {
            Some(_) => Err(Status::Busy),
            None => Ok(Some(number)),
        }
    }

    /// Checks that a new QP names the objects that its type needs, and no others.
    fn check_ties(&self, request: &CreateQp, qp_type: QpType) -> Result<(), Status> {
        let tie = |needed: bool, number: u32, exists: bool| match needed {
            true => existing(exists.then_some(())),
            false => require(number == NO_OBJECT),
        };
        let cq = |needed, number| tie(needed, number, self.shared.cqs.get(number).is_some());
        let (sends, receives) = (qp_type.sends(), qp_type.receives());
        existing(self.contexts.get(request.context))?;
        tie(sends, request.pd, self.pds.get(request.pd).is_some())?;
        tie(!sends, request.xrcd, self.xrcds.get(request.xrcd).is_some())?;
        cq(sends, request.send_cq)?;
        cq(receives, request.receive_cq)?;
        if request.srq != NO_OBJECT {
            let srq = existing(self.shared.srqs.get(request.srq))?;
            require(receives && srq.xrcd == NO_OBJECT)?;
        }
        Ok(())
    }

    /// Returns the QP's cookie.
    pub(super) fn destroy_qp(&mut self, qpn: u32) -> Result<u64, Status> {
        let qp = existing(self.qps.remove(qpn))?;
        self.shared.watch.forget(qpn);
        if let Some(alarm) = qp.alarm {
            self.alarms.remove(&(alarm, qpn));
        }
        if qp.endpoint.settings().qp_type == QpType::Ud {
            self.groups.detach_everywhere(qpn);
        }
        if let Some(port) = self.shared.port_mut(qp.queues.created.port) {
            port.management_qps = port.management_qps.map(|own| own.filter(|&own| own != qpn));
        }
        Ok(qp.queues.created.cookie)
    }

    pub(super) fn modify_qp(&mut self, request: &ModifyQp) -> Result<Done, Status> {
        let to = self.check_modification(request)?;
        let (endpoint, mut host) = existing(self.open(request.qp))?;
        if to == QpState::Reset {
            host.queues.rewind()?;
            host.shared.watch.forget(request.qp);
        }
        if to != QpState::Error {
            (host.queues.reason, host.queues.told_flush) = (None, false);
            host.queues.told_stall = false;
        } else if endpoint.state() != QpState::Error {
            host.queues.reason = Some("software moved it to ERR".into());
            // That is how every connection ends.
            host.queues.told_flush = true;
        }
        let (mut attributes, mut mask) = (request.attributes, request.mask);
        // A management QP is tied to its port, and so is never told it.
        if endpoint.settings().qp_type.is_management() && to == QpState::Init {
            (attributes.port, mask) = (host.queues.created.port, mask | QpMask::PORT);
        }
        endpoint.modify(&mut host, to, &attributes, mask);
        self.wake(request.qp);
        Ok(Done::default())
    }

    /// Returns the state that a legal modification leads to.
    fn check_modification(&self, request: &ModifyQp) -> Result<QpState, Status> {
        let qp = existing(self.qps.get(request.qp))?;
        let (mask, qp_type) = (request.mask, qp.endpoint.settings().qp_type);
        let mut out_of_range = request.attributes.out_of_range(mask, self.shared.tables());
        require(out_of_range.next().is_none())?;
        let from = qp.endpoint.state();
        let asked = QpState::from_raw(request.attributes.state);
        let asked = asked.filter(|_| mask.contains(QpMask::STATE));
        let stops = matches!(asked, Some(QpState::Reset | QpState::Error));
        if request.from != from as u8 && !stops {
            return Err(Status::WrongState);
        }
        let to = asked.unwrap_or(from);
        let rule = transition::rule(qp_type, from, to).ok_or(Status::Invalid)?;
        let allowed = rule.allowed | transition::inert(qp_type);
        require(mask.contains(rule.required) && allowed.contains(mask))?;
        // The QPs of a failed CQ stay out of service with it.
        let failed = |cq| self.shared.cqs.get(cq).is_some_and(|cq| cq.has_failed());
        let created = &qp.queues.created;
        let in_service = !matches!(to, QpState::Reset | QpState::Error);
        require(!(in_service && (failed(created.send_cq) || failed(created.receive_cq))))?;
        Ok(to)
    }

    pub(super) fn query_qp(&mut self, request: &QueryQp) -> Result<QpAttributes, Status> {
        existing(self.qps.get(request.qp)).map(|qp| qp.endpoint.query())
    }

    pub(super) fn multicast(&mut self, request: &Multicast) -> Result<Done, Status> {
        let qp = existing(self.qps.get(request.qp))?;
        require(qp.endpoint.settings().qp_type == QpType::Ud)?;
        require(request.gid[0] == 0xff && is_multicast_lid(request.lid))?;
        match request.attach {
            0 => self.groups.detach(request.gid, request.lid, request.qp),
            1 => self.groups.attach(request.gid, request.lid, request.qp),
            _ => Err(Status::Invalid),
        }
        .map(done)
    }
}

impl Queues {
    /// Empties both queues. Receive requests need no doorbell until they have to be flushed.
    fn rewind(&mut self) -> Result<(), BusError> {
        self.held = None;
        self.unseen.clear();
        self.send.iter_mut().try_for_each(|q| q.rewind(false))?;
        self.receive.iter_mut().try_for_each(|q| q.rewind(true))
    }
}

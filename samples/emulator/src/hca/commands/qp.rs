// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about QPs.

use super::{created, done, existing, require, Executor};
use crate::{
    hca::{
        convert,
        dma::Buffer,
        qp::{special_qpn, Qp, QpContext},
        ring::RingPages,
    },
    hooks::QpEvent,
};
use ferro_abi::{
    command::*,
    qp::{MigrationState, QpAttributes, QpFlags, QpMask, QpRings, QpState, QpType},
    registers::KERNEL_CONTEXT,
    ring::Ring,
    transition,
};
use ferro_ib::{
    transport::Transition,
    wire::{ethernet::ip_address, is_multicast_lid},
};

impl Executor<'_> {
    pub(super) fn create_qp(
        &mut self,
        request: &CreateQp,
        pages: Buffer,
    ) -> Result<Created, Status> {
        let qp_type = QpType::from_raw(request.qp_type).ok_or(Status::Invalid)?;
        let special = self.check_special_qp(request, qp_type)?;
        require(QpFlags::KNOWN.contains(request.flags))?;
        self.check_dependencies(request, qp_type)?;
        let has_srq = request.srq != NO_OBJECT;
        let rings = QpRings::from_shapes(request.rings, qp_type, has_srq).ok_or(Status::Invalid)?;
        let pages = RingPages::new(self.hca.memory(), pages, rings.bytes())?;
        let ring = |ring: Option<Ring>, offset| ring.map(|r| pages.ring(r, offset)).transpose();
        let (send, receive) = (
            ring(rings.send, 0)?,
            ring(rings.receive, rings.receive_offset())?,
        );
        let context = QpContext::new(qp_type, *request, send, receive)?;
        let qpn = self.hca.qps.table.insert(|qpn| Qp::new(qpn, context));
        if let Some((number, port)) = special.zip(self.hca.resources.port_mut(request.port)) {
            port.management_qps[number as usize] = qpn;
        }
        created(qpn)
    }

    /// The wire number of a management QP. Only the kernel may create one, once for each port.
    fn check_special_qp(&self, request: &CreateQp, qp_type: QpType) -> Result<Option<u32>, Status> {
        let Some(number) = special_qpn(qp_type) else {
            return Ok(None);
        };
        require(request.context == KERNEL_CONTEXT && request.srq == NO_OBJECT)?;
        let port = (self.hca.resources.port(request.port)).ok_or(Status::Invalid)?;
        require(port.ethernet.is_none() || qp_type == QpType::Gsi)?;
        match port.management_qps[number as usize] {
            Some(_) => Err(Status::Busy),
            None => Ok(Some(number)),
        }
    }

    /// Checks that a new QP names the objects that its type needs, and no others.
    fn check_dependencies(&self, request: &CreateQp, qp_type: QpType) -> Result<(), Status> {
        let depends_on = |needed: bool, number: u32, exists: bool| match needed {
            true => existing(exists.then_some(())),
            false => require(number == NO_OBJECT),
        };
        let cq = |needed, number| {
            depends_on(needed, number, self.hca.resources.cqs.get(number).is_some())
        };
        let (sends, receives) = (qp_type.sends(), qp_type.receives());
        existing(self.hca.contexts.get(request.context))?;
        depends_on(sends, request.pd, self.hca.pds.get(request.pd).is_some())?;
        depends_on(
            !sends,
            request.xrcd,
            self.hca.xrcds.get(request.xrcd).is_some(),
        )?;
        cq(sends, request.send_cq)?;
        cq(receives, request.receive_cq)?;
        if request.srq != NO_OBJECT {
            let srq = existing(self.hca.resources.srqs.get(request.srq))?;
            require(receives && srq.xrcd == NO_OBJECT)?;
        }
        Ok(())
    }

    /// Returns the QP's cookie.
    pub(super) fn destroy_qp(&mut self, qpn: u32) -> Result<u64, Status> {
        self.hca.report(qpn, QpEvent::Destroy, self.hooks);
        let qp = existing(self.hca.qps.remove(qpn))?;
        self.hca.resources.forget_page_faults(qpn);
        if qp.context.qp_type == QpType::Ud {
            self.hca.groups.detach_everywhere(qpn);
        }
        if let Some(port) = self.hca.resources.port_mut(qp.context.created.port) {
            port.management_qps = port.management_qps.map(|own| own.filter(|&own| own != qpn));
        }
        Ok(qp.context.created.cookie)
    }

    pub(super) fn modify_qp(&mut self, request: &ModifyQp) -> Result<Done, Status> {
        let (from, to) = self.check_modification(request)?;
        self.hca
            .report(request.qp, QpEvent::Modify { from, to }, self.hooks);
        let (endpoint, mut host) = existing(self.hca.open(request.qp, self.hooks))?;
        let (mut new, mut mask) = (request.attributes, request.mask);
        // A management QP belongs to its port, so software never names that.
        if host.context.qp_type.is_management() && to == QpState::Init {
            (new.port, mask) = (host.context.created.port, mask | QpMask::PORT);
        }
        match to {
            QpState::Reset => {
                host.context.reset()?;
                host.resources.forget_page_faults(request.qp);
            }
            _ => host.context.store(&new, mask),
        }
        let notify_drained = mask.contains(QpMask::EN_SQD_ASYNC_NOTIFY) && new.notify_drained != 0;
        if (from, to) == (QpState::Rts, QpState::Sqd) {
            host.context.attributes.notify_drained = notify_drained.into();
        }
        let transition = Transition {
            to: convert::ib_qp_state(to),
            send_psn: mask.contains(QpMask::SQ_PSN).then_some(new.send_psn),
            receive_psn: mask.contains(QpMask::RQ_PSN).then_some(new.receive_psn),
            migration: MigrationState::from_raw(new.migration_state)
                .filter(|_| mask.contains(QpMask::PATH_MIG_STATE))
                .map(convert::ib_migration_state),
            notify_drained,
        };
        let settings = host.context.settings(request.qp);
        endpoint.modify(&mut host, settings, transition);
        self.hca.qps.wake(request.qp);
        Ok(Done::default())
    }

    /// Returns the states before and after a legal modification.
    fn check_modification(&self, request: &ModifyQp) -> Result<(QpState, QpState), Status> {
        let qp = existing(self.hca.qps.get(request.qp))?;
        let (mask, qp_type) = (request.mask, qp.context.qp_type);
        let mut out_of_range = request
            .attributes
            .out_of_range(mask, self.hca.resources.tables());
        require(out_of_range.next().is_none())?;
        require(!(self.hca.resources.tables().is_roce && mask.contains(QpMask::ALT_PATH)))?;
        let from = qp.state();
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
        // A QP whose CQ has failed can only be reset or stay in ERR.
        let cqs = &self.hca.resources.cqs;
        let failed = |cq| cqs.get(cq).is_some_and(|cq| cq.has_failed());
        let created = &qp.context.created;
        let in_service = !matches!(to, QpState::Reset | QpState::Error);
        require(!(in_service && (failed(created.send_cq) || failed(created.receive_cq))))?;
        Ok((from, to))
    }

    pub(super) fn query_qp(&mut self, request: &QueryQp) -> Result<QpAttributes, Status> {
        existing(self.hca.qps.get(request.qp)).map(Qp::query)
    }

    pub(super) fn multicast(&mut self, request: &Multicast) -> Result<Done, Status> {
        let qp = existing(self.hca.qps.get(request.qp))?;
        require(qp.context.qp_type == QpType::Ud)?;
        require(match self.hca.resources.tables().is_roce {
            true => ip_address(request.gid).is_multicast(),
            false => request.gid[0] == 0xff && is_multicast_lid(request.lid),
        })?;
        match request.attach {
            0 => self.hca.groups.detach(request.gid, request.lid, request.qp),
            1 => self.hca.groups.attach(request.gid, request.lid, request.qp),
            _ => Err(Status::Invalid),
        }
        .map(done)
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Fetching, filling and completing receive WQEs, from the QP's own queue or from an SRQ.

use super::QpHost;
use crate::{
    hca::{
        convert::{self, CompletionError},
        page_faults::Stage,
        qp::{CurrentReceive, ReceiveSource},
        wqe::Receive,
    },
    hooks::{Override, QpEvent, QpStep},
};
use ferro_abi::{
    cause::Cause,
    command::NO_OBJECT,
    completion::{Completion, CompletionFlags, CompletionOpcode, Queue},
    port::NO_VLAN,
};
use ferro_ib::{
    transport::{self, Access, Data, Failure, ReceiveQueue},
    wire::{Body, Header, ImmOrInv, Packet},
};

impl QpHost<'_> {
    /// Makes the next receive WQE the current one, if there is any.
    #[inline(always)]
    fn fetch_receive(&mut self) -> Result<(), Cause> {
        let created = &self.context.created;
        let mut source = self.xrc_srq.unwrap_or(ReceiveSource {
            srq: created.srq,
            pd: created.pd,
            cq: created.receive_cq,
        });
        let request = match &mut self.context.receive {
            Some(ring) => (ring.take()?.map(|index| Receive::read(ring, index))).transpose()?,
            None => {
                let srq = (self.resources.srqs.get_mut(source.srq)).ok_or(Cause::UnknownSrq)?;
                source.pd = srq.pd;
                srq.take(&mut self.resources.events)?
            }
        };
        let Some(request) = request else {
            return Ok(());
        };
        let injected_status = match self.intercept(QpStep::StartReceive) {
            Some(Override::Fail(status)) => Some(status),
            _ => None,
        };
        self.context.current_receive = Some(CurrentReceive {
            request,
            source,
            injected_status,
        });
        injected_status.map_or(Ok(()), |_| Err(Cause::Injected))
    }

    /// Fills in what a receive completion says about its message.
    fn describe_message(&self, entry: &mut Completion, header: &Header) {
        (entry.flags, entry.immediate_or_key) = match header.body.imm_or_inv() {
            ImmOrInv::None => (CompletionFlags::NONE, 0),
            ImmOrInv::Immediate(data) => (CompletionFlags::IMMEDIATE, u32::from_le_bytes(data)),
            ImmOrInv::Invalidate(key) => (CompletionFlags::INVALIDATED, key),
        };
        entry.pkey_index = self.pkey_index;
        let Some((Packet { route, .. }, _)) = self.incoming else {
            return;
        };
        entry.source_lid = route.source_lid;
        entry.service_level = route.service_level;
        let Some(port) = self.resources.port(self.port) else {
            return;
        };
        entry.path_bits = port.managed.path_bits(route.destination_lid);
        match header.body {
            Body::Write(..) => entry.opcode = CompletionOpcode::ReceiveWriteWithImmediate as u8,
            Body::Datagram { source_qpn, .. } => {
                entry.source_qpn = source_qpn;
                entry.flags |= CompletionFlags::GRH.when(route.grh.is_some());
                let own = port.ethernet.as_ref().and_then(|own| own.entry_for(route));
                if let Some((own, grh)) = own.zip(route.grh) {
                    entry.ip_version = if grh.is_ipv4() { 4 } else { 6 };
                    entry.vlan = own.vlan.unwrap_or(NO_VLAN);
                }
            }
            _ => {}
        }
    }
}

impl ReceiveQueue for QpHost<'_> {
    fn select_srq(&mut self, number: u32) -> Result<(), Cause> {
        let srq = (self.resources.srqs.get(number))
            .filter(|srq| srq.xrcd == self.context.created.xrcd)
            .ok_or(Cause::UnknownSrq)?;
        self.xrc_srq = Some(ReceiveSource {
            srq: number,
            pd: srq.pd,
            cq: srq.cq,
        });
        Ok(())
    }

    fn take_receive(&mut self) -> Result<Option<u64>, Cause> {
        if !self.has_receive() && self.intercept(QpStep::FindReceive) != Some(Override::NoReceive) {
            self.fetch_receive()?;
        }
        let capacity = || self.context.receive_capacity().ok_or(Cause::BadCount);
        self.has_receive().then(capacity).transpose()
    }

    fn has_receive(&self) -> bool {
        self.context.current_receive.is_some()
    }

    fn scatter_receive(&mut self, offset: u32, data: Data) -> Access<Cause> {
        let current = (self.context.current_receive.as_ref()).ok_or(Cause::NoReceive)?;
        let sges = current.request.sges.as_ref().ok_or(Cause::BadCount)?;
        self.scatter_to(sges, current.source.pd, offset, data)
            .map_err(|obstacle| self.access_error(Stage::Execute, obstacle))
    }

    fn complete_receive(&mut self, outcome: Result<(&Header, u32), Failure>) -> Result<(), Cause> {
        let current = (self.context.current_receive.take()).ok_or(Cause::NoReceive)?;
        let (request, source) = (&current.request, current.source);
        let mut error = outcome.err().map(CompletionError::from);
        if let Some(error) = &mut error {
            error.status = current.injected_status.unwrap_or(error.status);
            self.report(QpEvent::ReceiveFailed {
                wr_id: request.id,
                error: *error,
            });
        }
        let queue = match &self.context.receive {
            Some(ring) => ring.release(request.index).map(|()| Queue::Receive)?,
            None => (self.resources.srqs.get(source.srq))
                .map(|_| Queue::SharedReceive)
                .ok_or(Cause::UnknownSrq)?,
        };
        let mut entry = Completion {
            opcode: CompletionOpcode::Receive as u8,
            srq: source.srq,
            ..self.completion(request.id, queue, error)
        };
        if let Ok((header, bytes)) = outcome {
            entry.bytes = bytes;
            self.describe_message(&mut entry, header);
        }
        let solicited = outcome.is_ok_and(|(header, _)| header.solicited);
        self.resources.complete(source.cq, entry, solicited)
    }

    fn flush_receive(&mut self) -> bool {
        let Some(ring) = &mut self.context.receive else {
            return false;
        };
        let index = ring.take_or_arm().ok().flatten();
        let Some(request) = index.and_then(|index| Receive::read(ring, index).ok()) else {
            return false;
        };
        let source = ReceiveSource {
            srq: NO_OBJECT,
            pd: NO_OBJECT,
            cq: self.context.created.receive_cq,
        };
        self.context.current_receive = Some(CurrentReceive {
            request,
            source,
            injected_status: None,
        });
        // The QP is already in ERR, so a failed CQ changes nothing.
        _ = self.complete_receive(Err(Failure::FLUSHED));
        true
    }

    fn request_rejected(&mut self, cause: transport::Cause) {
        self.report(QpEvent::RequestRejected(convert::cause(cause)));
    }
}

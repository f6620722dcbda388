// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Fetching, executing and completing send WQEs.

use super::QpHost;
use crate::{
    hca::{
        convert::{self, CompletionError},
        dma::extent,
        page_faults::Stage,
        resources::PendingFailure,
        wqe::*,
    },
    hooks::{Override, QpEvent, QpStep},
};
use ferro_abi::{
    cause::Cause,
    completion::{CompletionOpcode, Queue},
    memory::Access,
    qp::{QpFlags, QpType},
    registers::KERNEL_CONTEXT,
    ring::Word,
    work::{Datagram, SendFlags, SendOpcode},
};
use ferro_ib::transport::{self, Data, Failure, SendQueue};
use zerocopy::transmute;

impl QpHost<'_> {
    #[inline]
    fn fetch_send(&mut self) -> Result<Option<SendRequest>, Cause> {
        let Some(ring) = &mut self.context.send else {
            return Ok(None);
        };
        let Some(index) = self.resources.polled.take(self.qpn, ring)? else {
            return Ok(None);
        };
        let rules = SendRules {
            qp_type: self.context.qp_type,
            privileged: self.context.created.context == KERNEL_CONTEXT,
            tables: self.resources.tables(),
        };
        Ok(Some(rules.read(ring, index)?))
    }
}

impl SendQueue for QpHost<'_> {
    type Wqe = SendWqe;

    fn take_send(&mut self) -> Result<Option<SendRequest>, Cause> {
        let Some(mut request) = self.fetch_send()? else {
            return Ok(None);
        };
        if let Some(Override::Fail(status)) = self.intercept(QpStep::StartSend(request.wqe.opcode))
        {
            request.error = Some(Failure::new(convert::ib_status(status), Cause::Injected));
        }
        Ok(Some(request))
    }

    fn flush_send(&mut self) -> bool {
        let Ok(Some(request)) = self.fetch_send() else {
            return false;
        };
        self.complete_send(&request, Err(Failure::FLUSHED));
        true
    }

    fn gather(&mut self, wqe: &SendWqe, offset: u32, bytes: u32) -> transport::Access<Cause> {
        let accessor = self.local_accessor(self.context.created.pd);
        if self.context.qp_type.is_datagram() {
            let datagram: Datagram = transmute!(wqe.header.operands);
            self.datagram_path = Some((datagram.path, datagram.destination_mac));
            if self.context.qp_type == QpType::Gsi {
                self.pkey_index = datagram.pkey_index;
            }
        }
        let ring = self.context.send.as_ref().ok_or(Cause::BadRing)?;
        let outgoing = self.outgoing.as_mut().ok_or(Cause::BusError)?;
        outgoing.clear();
        if wqe.header.flags.contains(SendFlags::INLINE) {
            let address = send_data_address(ring, wqe).map_err(Cause::from)? + u64::from(offset);
            outgoing.push(extent(address, bytes.into()));
            return Ok(());
        }
        let keys = &self.resources.keys;
        let sges = SendSges::of(ring, wqe).map_err(Cause::from)?;
        sges.for_pieces(offset, bytes, true, |piece| {
            let from = keys.translate(accessor, piece, Access::NONE)?;
            from.lend(outgoing, &self.resources.memory)
        })
        .map_err(|obstacle| self.access_error(Stage::Gather, obstacle))
    }

    fn scatter(&mut self, wqe: &SendWqe, offset: u32, data: Data) -> transport::Access<Cause> {
        let ring = self.context.send.as_ref().ok_or(Cause::BadRing)?;
        let sges = SendSges::of(ring, wqe).map_err(Cause::from)?;
        self.scatter_to(&sges, self.context.created.pd, offset, data)
            .map_err(|obstacle| self.access_error(Stage::Scatter, obstacle))
    }

    fn is_scatter_faulting(&self) -> bool {
        self.resources
            .page_faults
            .is_pending((self.qpn, Stage::Scatter))
    }

    fn execute(&mut self, wqe: &SendWqe) -> Result<(), Cause> {
        let accessor = self.local_accessor(self.context.created.pd);
        let (keys, memory) = (&mut self.resources.keys, &self.resources.memory);
        let operands = wqe.header.operands;
        match wqe.opcode {
            SendOpcode::BindWindow => keys.bind(accessor, &transmute!(operands)),
            SendOpcode::FastRegister => keys.fast_register(accessor, &transmute!(operands), memory),
            _ => keys.invalidate(accessor, wqe.header.immediate_or_key),
        }
    }

    fn unreaped_reads(&mut self, request: &SendRequest) -> usize {
        if request.fence {
            self.context.unreaped.clear();
        }
        let cq = self.resources.cqs.get(self.context.created.send_cq);
        cq.map_or(0, |cq| self.context.unreaped.count(request.wqe.index, cq))
    }

    fn complete_send(&mut self, request: &SendRequest, outcome: Result<(), Failure>) {
        let (wqe, error) = (&request.wqe, outcome.err().map(CompletionError::from));
        if let Some(error) = error {
            self.report(QpEvent::SendFailed(request, error));
        }
        let Some(ring) = &self.context.send else {
            return;
        };
        if error.is_none() && request.needs_response() {
            let posted = ring.load(Word::SoftwareIndex).unwrap_or(wqe.index);
            self.context.unreaped.add(posted);
        }
        let (flags, cq) = (self.context.created.flags, self.context.created.send_cq);
        let signaled =
            wqe.header.flags.contains(SendFlags::SIGNALED) || flags.contains(QpFlags::SIGNAL_ALL);
        if error.is_none() && !signaled {
            return;
        }
        let mut entry = self.completion(wqe.header.id, Queue::Send, error);
        (entry.opcode, entry.bytes) = (CompletionOpcode::from(wqe.opcode) as u8, request.bytes);
        // If the ring is unreachable, the next fetch fails the QP.
        _ = ring.release(wqe.index);
        if self.resources.complete(cq, entry, false).is_err() {
            let failure = PendingFailure::Qp(self.qpn);
            self.resources.pending_failures.push(failure);
        }
        let index = || Some(self.resources.cqs.get(cq)?.index());
        self.context.unreaped.report(index);
    }
}

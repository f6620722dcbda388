// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The transport's access to one QP's WQEs, memory and CQs.

use super::{CurrentReceive, QpContext, ReceiveSource};
use crate::{
    hca::{
        convert::{self, CompletionError},
        dma::{extent, Direction, Memory, Order},
        keys::{Accessor, Translation},
        resources::PendingFailure,
        wqe::{send_data_address, Receive, SendRequest, SendRules, SendSges, SendWqe, SgeList},
        Payload, Resources,
    },
    hooks::{Hooks, Override, QpEvent, QpStep, QpView},
};
use ferro_abi::{
    cause::Cause,
    command::NO_OBJECT,
    completion::{Completion, CompletionFlags, CompletionOpcode, Queue},
    memory::{Access, Extent},
    qp::{Path, QpFlags, QpType},
    registers::KERNEL_CONTEXT,
    ring::Word,
    work::{Datagram, SendFlags, SendOpcode, Sge},
};
use ferro_ib::{
    transport::{self, Counter, Data, Event, Failure, Host, Right},
    wire::{Atomic, Body, Header, ImmOrInv, MemoryRange, Packet},
    Nanos,
};
use std::sync::atomic::Ordering::SeqCst;
use zerocopy::transmute;

/// One QP for the length of one call into its transport.
pub(in crate::hca) struct QpHost<'a> {
    node: usize,
    qpn: u32,
    pub context: &'a mut QpContext,
    pub resources: &'a mut Resources,
    hooks: &'a mut dyn Hooks,
    /// The port that the packet comes in by or leaves by.
    pub port: u8,
    pub pkey_index: u16,
    /// On an XRC target, the SRQ that the packet named.
    xrc_srq: Option<ReceiveSource>,
    pub incoming: Option<(&'a Packet, Payload<'a>)>,
    /// Collects where the outgoing payload is.
    pub outgoing: Option<&'a mut Vec<Extent>>,
    /// The address vector of an outgoing datagram.
    pub datagram_path: Option<Path>,
}

impl<'a> QpHost<'a> {
    #[inline]
    pub fn new(
        node: usize,
        qpn: u32,
        context: &'a mut QpContext,
        resources: &'a mut Resources,
        hooks: &'a mut dyn Hooks,
    ) -> Self {
        Self {
            node,
            qpn,
            port: context.attributes.port,
            pkey_index: context.attributes.pkey_index,
            context,
            resources,
            hooks,
            xrc_srq: None,
            incoming: None,
            outgoing: None,
            datagram_path: None,
        }
    }

    #[inline]
    fn hooks(&mut self) -> (&mut dyn Hooks, QpView<'_>) {
        let view = QpView {
            node: self.node,
            qpn: self.qpn,
            port: self.port,
            context: self.context,
            resources: self.resources,
            incoming: self.incoming.map(|(packet, _)| packet),
        };
        (self.hooks, view)
    }

    #[inline]
    fn intercept(&mut self, step: QpStep) -> Option<Override> {
        let (hooks, view) = self.hooks();
        hooks.intercept(view, step)
    }

    fn report(&mut self, event: QpEvent<'_>) {
        let (hooks, view) = self.hooks();
        hooks.observe(view, event);
    }

    fn local_accessor(&self, pd: u32) -> Accessor {
        Accessor {
            pd,
            qpn: self.qpn,
            is_remote: false,
        }
    }

    fn remote_accessor(&self) -> Accessor {
        Accessor {
            is_remote: true,
            ..self.local_accessor(self.xrc_srq.map_or(self.context.created.pd, |srq| srq.pd))
        }
    }

    /// Writes to the buffers that a work request lists.
    fn scatter_to(
        &self,
        sges: &impl SgeList,
        pd: u32,
        offset: u32,
        data: Data,
    ) -> Result<(), Cause> {
        let (packet, payload) = self.incoming.ok_or(Cause::BusError)?;
        let (grh, word);
        let (mut payload, bytes) = match (data, packet.route.grh) {
            (Data::Payload, _) => (payload, packet.header.bytes),
            (Data::Grh, None) => return Ok(()),
            (Data::Grh, Some(present)) => {
                grh = present.to_bytes(&packet.header);
                (Payload::Bytes(&grh), grh.len() as u32)
            }
            (Data::Word(value), _) => {
                word = value.to_le_bytes();
                (Payload::Bytes(&word), word.len() as u32)
            }
        };
        let (keys, accessor) = (&self.resources.keys, self.local_accessor(pd));
        sges.for_pieces(offset, bytes, |sge| {
            let translation = keys.translate(accessor, range_of(sge), Access::LOCAL_WRITE)?;
            copy_payload(&mut payload, &self.resources.memory, &translation)
        })
    }

    fn translate_remote(
        &self,
        target: MemoryRange,
        right: Right,
    ) -> Result<Translation<'_>, Cause> {
        let keys = &self.resources.keys;
        keys.translate(self.remote_accessor(), target, convert::access(right))
    }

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

    /// Offers a write to an MR with relaxed ordering to the hooks. True if they had it deferred.
    fn defer_write(&mut self, target: MemoryRange) -> Result<bool, Cause> {
        let choice = self.intercept(QpStep::RelaxedWrite);
        if choice.is_none() && self.resources.deferred.due().is_none() {
            return Ok(false);
        }
        let mut extents = Vec::new();
        self.translate_remote(target, Right::Write)?
            .for_extents(|piece| {
                extents.push(piece);
                Ok(self.resources.memory.probe(piece, Direction::Write)?)
            })?;
        let Resources {
            deferred,
            memory,
            now,
            ..
        } = self.resources;
        deferred.make_way_for(&extents, memory);
        let (Some(Override::Defer(time)), Some((packet, payload))) = (choice, self.incoming) else {
            return Ok(false);
        };
        deferred.begin(self.qpn, *now + time);
        deferred.write(&payload.to_vec()?, packet.header.last, &extents, memory)?;
        Ok(true)
    }

    fn completion(&self, id: u64, queue: Queue, failure: Option<CompletionError>) -> Completion {
        Completion {
            id,
            qpn: self.qpn,
            queue: queue as u8,
            status: failure.map_or(0, |failure| failure.status as u8),
            vendor_error: (failure.and_then(|f| f.cause)).map_or(0, |cause| cause as u32),
            port: self.port,
            ..Completion::default()
        }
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
        if let Some(port) = self.resources.port(self.port) {
            entry.path_bits = port.managed.path_bits(route.destination_lid);
        }
        match header.body {
            Body::Write(..) => entry.opcode = CompletionOpcode::ReceiveWriteWithImmediate as u8,
            Body::Datagram { source_qpn, .. } => {
                entry.source_qpn = source_qpn;
                entry.flags |= CompletionFlags::GRH.when(route.grh.is_some());
            }
            _ => {}
        }
    }
}

impl Host for QpHost<'_> {
    type Wqe = SendWqe;
    type Error = Cause;

    fn now(&self) -> Nanos {
        self.resources.now
    }

    fn add(&mut self, counter: Counter, amount: u32) {
        self.resources
            .add(self.port, convert::counter(counter), amount);
    }

    fn raise(&mut self, event: Event) {
        self.resources
            .events
            .raise(self.context.created.cookie, convert::qp_event(event));
    }

    fn migrate(&mut self) {
        let own = &mut self.context.attributes;
        (own.path, own.port) = (own.alternate_path, own.alternate_path.port);
        (own.pkey_index, own.timeout) = (own.alternate_pkey_index, own.alternate_timeout);
    }

    fn take_send(&mut self) -> Result<Option<SendRequest>, Cause> {
        let mut request = self.fetch_send()?;
        if let Some(request) = &mut request {
            if let Some(Override::Fail(status)) =
                self.intercept(QpStep::StartSend(request.wqe.opcode))
            {
                request.error = Some(Failure::new(convert::ib_status(status), Cause::Injected));
            }
        }
        Ok(request)
    }

    fn flush_send(&mut self) -> bool {
        let request = self.fetch_send().ok().flatten();
        request
            .inspect(|request| self.complete_send(request, Err(Failure::FLUSHED)))
            .is_some()
    }

    fn request_rejected(&mut self, cause: transport::Cause) {
        self.report(QpEvent::RequestRejected(convert::cause(cause)));
    }

    fn gather(&mut self, wqe: &SendWqe, offset: u32, bytes: u32) -> Result<(), Cause> {
        let accessor = self.local_accessor(self.context.created.pd);
        if self.context.qp_type.is_datagram() {
            let datagram: Datagram = transmute!(wqe.header.operands);
            self.datagram_path = Some(datagram.path);
            if self.context.qp_type == QpType::Gsi {
                self.pkey_index = datagram.pkey_index;
            }
        }
        let ring = self.context.send.as_ref().ok_or(Cause::BadRing)?;
        let outgoing = self.outgoing.as_mut().ok_or(Cause::BusError)?;
        if wqe.header.flags.contains(SendFlags::INLINE) {
            let address = send_data_address(ring, wqe)? + u64::from(offset);
            outgoing.push(extent(address, bytes.into()));
            return Ok(());
        }
        SendSges::of(ring, wqe)?.for_pieces(offset, bytes, |sge| {
            let translation =
                self.resources
                    .keys
                    .translate(accessor, range_of(sge), Access::NONE)?;
            lend_payload(outgoing, &self.resources.memory, &translation)
        })
    }

    fn scatter(&mut self, wqe: &SendWqe, offset: u32, data: Data) -> Result<(), Cause> {
        let ring = self.context.send.as_ref().ok_or(Cause::BadRing)?;
        let sges = SendSges::of(ring, wqe)?;
        self.scatter_to(&sges, self.context.created.pd, offset, data)
    }

    fn execute(&mut self, wqe: &SendWqe) -> Result<(), Cause> {
        let accessor = self.local_accessor(self.context.created.pd);
        let (resources, entry) = (&mut *self.resources, &wqe.header);
        match wqe.opcode {
            SendOpcode::BindWindow => resources.keys.bind(accessor, &transmute!(entry.operands)),
            SendOpcode::FastRegister => (resources.keys).fast_register(
                accessor,
                &transmute!(entry.operands),
                &resources.memory,
            ),
            _ => resources.keys.invalidate(accessor, entry.immediate_or_key),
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
        let error = outcome.err().map(CompletionError::from);
        if let Some(error) = error {
            self.report(QpEvent::SendFailed(request, error));
        } else if let Some(ring) = self
            .context
            .send
            .as_ref()
            .filter(|_| request.needs_response())
        {
            let posted = ring.load(Word::SoftwareIndex).unwrap_or(request.wqe.index);
            self.context.unreaped.add(posted);
        }
        let created = &self.context.created;
        let signalled = request.wqe.header.flags.contains(SendFlags::SIGNALED)
            || created.flags.contains(QpFlags::SIGNAL_ALL);
        if outcome.is_ok() && !signalled {
            return;
        }
        let entry = Completion {
            opcode: CompletionOpcode::from(request.wqe.opcode) as u8,
            bytes: request.bytes,
            ..self.completion(request.wqe.header.id, Queue::Send, error)
        };
        // A ring that cannot be reached fails at the next fetch.
        _ = (self.context.send.as_ref()).map(|ring| ring.release(request.wqe.index));
        if self
            .resources
            .complete(created.send_cq, entry, false)
            .is_err()
        {
            self.resources
                .pending_failures
                .push(PendingFailure::Qp(self.qpn));
        }
        let index = || Some(self.resources.cqs.get(created.send_cq)?.index());
        self.context.unreaped.report(index);
    }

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

    fn scatter_receive(&mut self, offset: u32, data: Data) -> Result<(), Cause> {
        let current = self
            .context
            .current_receive
            .as_ref()
            .ok_or(Cause::NoReceive)?;
        let sges = current.request.sges.as_ref().ok_or(Cause::BadCount)?;
        self.scatter_to(sges, current.source.pd, offset, data)
    }

    fn complete_receive(&mut self, outcome: Result<(&Header, u32), Failure>) -> Result<(), Cause> {
        let CurrentReceive {
            request,
            source,
            injected_status,
        } = self
            .context
            .current_receive
            .take()
            .ok_or(Cause::NoReceive)?;
        let mut error = outcome.err().map(CompletionError::from);
        if let Some(error) = &mut error {
            error.status = injected_status.unwrap_or(error.status);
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
        // The QP is in error already, whatever becomes of the completion.
        _ = self.complete_receive(Err(Failure::FLUSHED));
        true
    }

    fn check(&mut self, target: MemoryRange, right: Right) -> Result<(), Cause> {
        self.translate_remote(target, right).map(drop)
    }

    fn write(&mut self, target: MemoryRange) -> Result<(), Cause> {
        let (_, mut payload) = self.incoming.ok_or(Cause::BusError)?;
        let mut translation = self.translate_remote(target, Right::Write)?;
        if translation.order == Order::Any || self.resources.deferred.due().is_some() {
            let order = translation.order;
            match order {
                Order::Any if self.defer_write(target)? => return Ok(()),
                Order::Any => {}
                Order::Ascending => self.resources.deferred.flush(&self.resources.memory),
            }
            translation = self.translate_remote(target, Right::Write)?;
        }
        copy_payload(&mut payload, &self.resources.memory, &translation)
    }

    fn read(&mut self, target: MemoryRange) -> Result<(), Cause> {
        let translation =
            (self.resources.keys).translate(self.remote_accessor(), target, Access::REMOTE_READ)?;
        let outgoing = self.outgoing.as_mut().ok_or(Cause::BusError)?;
        lend_payload(outgoing, &self.resources.memory, &translation)
    }

    fn atomic(&mut self, target: MemoryRange, operation: Atomic) -> Result<u64, Cause> {
        let translation = self.translate_remote(target, operation.into())?;
        let mut original = 0;
        translation.for_extents(|word| {
            if word.bytes != 8 || word.address % 8 != 0 {
                return Err(Cause::Misaligned);
            }
            original =
                (self.resources.memory).atomically(word.address, |word| match operation {
                    Atomic::FetchAdd(addend) => word.fetch_add(addend, SeqCst),
                    Atomic::Write(value) => word.swap(value, SeqCst),
                    Atomic::CompareSwap { compare, swap } => word
                        .compare_exchange(compare, swap, SeqCst, SeqCst)
                        .unwrap_or_else(|found| found),
                })?;
            Ok(())
        })?;
        Ok(original)
    }

    fn invalidate(&mut self, key: u32) -> Result<(), Cause> {
        let accessor = self.remote_accessor();
        self.resources.keys.invalidate(accessor, key)
    }
}

fn range_of(sge: Sge) -> MemoryRange {
    MemoryRange {
        address: sge.address,
        key: sge.key,
        bytes: sge.bytes,
    }
}

fn copy_payload(
    payload: &mut Payload<'_>,
    memory: &Memory,
    to: &Translation<'_>,
) -> Result<(), Cause> {
    to.for_extents(|extent| Ok(payload.drain_into(memory, extent, to.order)?))
}

/// Adds memory to the outgoing payload. It is probed now, so that a fault is the sender's.
fn lend_payload(
    outgoing: &mut Vec<Extent>,
    memory: &Memory,
    from: &Translation<'_>,
) -> Result<(), Cause> {
    from.for_extents(|extent| {
        memory.probe(extent, Direction::Read)?;
        outgoing.push(extent);
        Ok(())
    })
}

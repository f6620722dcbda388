// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The transport's way to one QP's queues and memory.

use super::{
    dma::{extent, Direction, Memory},
    keys::{Grant, User},
    payload::Payload,
    qp::{Held, Origin, Queues},
    work::{send_data_address, Receive, SendRules, SendSges, SgeList},
    Shared,
};
use crate::{
    transport::{right_for, Data, Failure, Host, Request, Settings},
    wire::{Atomic, Body, Header, Notice, Packet, Target},
    Nanos,
};
use ferro_abi::{
    cause::Cause,
    command::NO_OBJECT,
    completion::{Completion, CompletionFlags, CompletionOpcode, Queue},
    counters::Counter,
    event::EventKind,
    memory::{Access, Extent},
    qp::{QpFlags, QpType},
    ring::Word,
    work::{Datagram, SendFlags, SendOpcode, Sge},
};
use std::sync::atomic::Ordering::SeqCst;
use zerocopy::transmute;

pub(super) struct QpHost<'a> {
    pub shared: &'a mut Shared,
    pub queues: &'a mut Queues,
    pub qpn: u32,
    pub rules: SendRules,
    /// The port whose counters count.
    pub port: u8,
    pub pkey_index: u16,
    /// On an XRC target, the SRQ that the packet named.
    pub selected: Option<Origin>,
    pub incoming: Option<(&'a Packet, Payload<'a>)>,
    pub outgoing: Option<&'a mut Vec<Extent>>,
}

impl QpHost<'_> {
    fn local_user(&self, pd: u32) -> User {
        User {
            pd,
            qpn: self.qpn,
            is_remote: false,
        }
    }

    pub(super) fn remote_user(&self) -> User {
        User {
            is_remote: true,
            ..self.local_user(self.selected.map_or(self.queues.created.pd, |srq| srq.pd))
        }
    }

    /// Writes to the buffers that a work request lists.
    fn fill(&self, sges: &impl SgeList, pd: u32, offset: u32, data: Data) -> Result<(), Cause> {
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
        let (keys, user) = (&self.shared.keys, self.local_user(pd));
        sges.for_pieces(offset, bytes, |sge| {
            let grant = keys.grant(user, target_of(sge), Access::LOCAL_WRITE)?;
            drain(&mut payload, &self.shared.memory, &grant)
        })
    }

    #[inline(always)]
    pub(super) fn take_receive(&mut self) -> Result<Option<Held>, Cause> {
        let created = &self.queues.created;
        let mut origin = self.selected.unwrap_or(Origin {
            srq: created.srq,
            pd: created.pd,
            cq: created.receive_cq,
        });
        let request = match &mut self.queues.receive {
            Some(ring) => (ring.take()?.map(|index| Receive::read(ring, index))).transpose()?,
            None => {
                let srq = (self.shared.srqs.get_mut(origin.srq)).ok_or(Cause::UnknownSrq)?;
                origin.pd = srq.pd;
                srq.take(&mut self.shared.events)?
            }
        };
        Ok(request.map(|request| Held { request, origin }))
    }

    fn completion(&self, id: u64, queue: Queue, failure: Option<Failure>) -> Completion {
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
    fn describe(&self, entry: &mut Completion, header: &Header) {
        (entry.flags, entry.immediate_or_key) = match header.body.notice() {
            Notice::None => (CompletionFlags::NONE, 0),
            Notice::Immediate(data) => (CompletionFlags::IMMEDIATE, u32::from_le_bytes(data)),
            Notice::Invalidate(key) => (CompletionFlags::INVALIDATED, key),
        };
        entry.pkey_index = self.pkey_index;
        let Some((Packet { route, .. }, _)) = self.incoming else {
            return;
        };
        entry.source_lid = route.source_lid;
        entry.service_level = route.service_level;
        if let Some(port) = self.shared.port(self.port) {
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
    fn now(&self) -> Nanos {
        self.shared.now
    }

    fn add(&mut self, counter: Counter, amount: u32) {
        self.shared.add(self.port, counter, amount);
    }

    fn raise(&mut self, event: EventKind) {
        self.shared.events.raise(self.queues.created.cookie, event);
    }

    fn fetch(&mut self) -> Result<Option<Request>, Cause> {
        let Some(ring) = &mut self.queues.send else {
            return Ok(None);
        };
        let index = self.shared.polled.take(self.qpn, ring)?;
        Ok((index.map(|index| self.rules.read(ring, index))).transpose()?)
    }

    #[inline]
    fn tamper(&mut self, request: &mut Request) {
        if self.has_rules() {
            self.spoil_send(request);
        }
    }

    fn refused(&mut self, settings: &Settings, cause: Cause) {
        self.explain_refusal(settings, cause);
    }

    fn gather(&mut self, request: &Request, offset: u32, bytes: u32) -> Result<(), Cause> {
        let user = self.local_user(self.queues.created.pd);
        if self.rules.qp_type == QpType::Gsi {
            let datagram: Datagram = transmute!(request.entry.operands);
            self.pkey_index = datagram.pkey_index;
        }
        let ring = self.queues.send.as_ref().ok_or(Cause::BadRing)?;
        let outgoing = self.outgoing.as_mut().ok_or(Cause::BusError)?;
        if request.entry.flags.contains(SendFlags::INLINE) {
            let address = send_data_address(ring, request)? + u64::from(offset);
            outgoing.push(extent(address, bytes.into()));
            return Ok(());
        }
        SendSges::of(ring, request)?.for_pieces(offset, bytes, |sge| {
            let grant = self.shared.keys.grant(user, target_of(sge), Access::NONE)?;
            borrow(outgoing, &self.shared.memory, &grant)
        })
    }

    fn scatter(&mut self, request: &Request, offset: u32, data: Data) -> Result<(), Cause> {
        let ring = self.queues.send.as_ref().ok_or(Cause::BadRing)?;
        let sges = SendSges::of(ring, request)?;
        self.fill(&sges, self.queues.created.pd, offset, data)
    }

    fn execute(&mut self, request: &Request) -> Result<(), Cause> {
        let user = self.local_user(self.queues.created.pd);
        let (shared, entry) = (&mut *self.shared, &request.entry);
        match request.opcode {
            SendOpcode::BindWindow => shared.keys.bind(user, &transmute!(entry.operands)),
            SendOpcode::FastRegister => {
                (shared.keys).fast_register(user, &transmute!(entry.operands), &shared.memory)
            }
            _ => shared.keys.invalidate(user, entry.immediate_or_key),
        }
    }

    fn unseen_answers(&mut self, request: &Request) -> usize {
        if request.is_fenced() {
            self.queues.unseen.clear();
        }
        let cq = self.shared.cqs.get(self.queues.created.send_cq);
        cq.map_or(0, |cq| self.queues.unseen.count(request.index, cq))
    }

    fn complete_send(&mut self, request: &Request, outcome: Result<(), Failure>) {
        if let Err(failure) = outcome {
            self.explain_send(request, failure);
        } else if let Some(ring) = self.queues.send.as_ref().filter(|_| request.needs_answer()) {
            let posted = ring.load(Word::SoftwareIndex).unwrap_or(request.index);
            self.queues.unseen.add(posted);
        }
        let created = &self.queues.created;
        let signalled = request.entry.flags.contains(SendFlags::SIGNALED)
            || created.flags.contains(QpFlags::SIGNAL_ALL);
        if outcome.is_ok() && !signalled {
            return;
        }
        let entry = Completion {
            opcode: CompletionOpcode::from(request.opcode) as u8,
            bytes: request.bytes,
            ..self.completion(request.entry.id, Queue::Send, outcome.err())
        };
        // A ring that cannot be reached fails at the next fetch.
        _ = (self.queues.send.as_ref()).map(|ring| ring.release(request.index));
        if self.shared.complete(created.send_cq, entry, false).is_err() {
            self.shared.doom(self.qpn);
        }
        let index = || Some(self.shared.cqs.get(created.send_cq)?.index());
        self.queues.unseen.report(index);
    }

    fn select_srq(&mut self, number: u32) -> Result<(), Cause> {
        let srq = (self.shared.srqs.get(number))
            .filter(|srq| srq.xrcd == self.queues.created.xrcd)
            .ok_or(Cause::UnknownSrq)?;
        self.selected = Some(Origin {
            srq: number,
            pd: srq.pd,
            cq: srq.cq,
        });
        Ok(())
    }

    fn hold_receive(&mut self) -> Result<Option<u64>, Cause> {
        if self.queues.held.is_none() {
            match self.has_rules() {
                true => self.hold_under_rules()?,
                false => self.queues.held = self.take_receive()?,
            }
        }
        let room = |held: &Held| held.request.sges.as_ref()?.bytes().ok();
        let held = self.queues.held.as_ref();
        held.map(|held| room(held).ok_or(Cause::BadCount))
            .transpose()
    }

    fn holds_receive(&self) -> bool {
        self.queues.held.is_some()
    }

    fn place(&mut self, offset: u32, data: Data) -> Result<(), Cause> {
        let held = self.queues.held.as_ref().ok_or(Cause::NoReceive)?;
        let sges = held.request.sges.as_ref().ok_or(Cause::BadCount)?;
        self.fill(sges, held.origin.pd, offset, data)
    }

    fn complete_receive(
        &mut self,
        mut outcome: Result<(&Header, u32), Failure>,
    ) -> Result<(), Cause> {
        let Held { request, origin } = self.queues.held.take().ok_or(Cause::NoReceive)?;
        if let Err(failure) = &mut outcome {
            failure.status = self.queues.forced_status.take().unwrap_or(failure.status);
            self.explain_receive(request.id, *failure);
        }
        let queue = match &self.queues.receive {
            Some(ring) => ring.release(request.index).map(|()| Queue::Receive)?,
            None => (self.shared.srqs.get(origin.srq))
                .map(|_| Queue::SharedReceive)
                .ok_or(Cause::UnknownSrq)?,
        };
        let mut entry = Completion {
            opcode: CompletionOpcode::Receive as u8,
            srq: origin.srq,
            ..self.completion(request.id, queue, outcome.err())
        };
        if let Ok((header, bytes)) = outcome {
            entry.bytes = bytes;
            self.describe(&mut entry, header);
        }
        let solicited = outcome.is_ok_and(|(header, _)| header.solicited);
        self.shared.complete(origin.cq, entry, solicited)
    }

    fn flush_receive(&mut self) -> bool {
        let Some(ring) = &mut self.queues.receive else {
            return false;
        };
        let index = ring.take_or_listen().ok().flatten();
        let Some(request) = index.and_then(|index| Receive::read(ring, index).ok()) else {
            return false;
        };
        let origin = Origin {
            srq: NO_OBJECT,
            pd: NO_OBJECT,
            cq: self.queues.created.receive_cq,
        };
        self.queues.held = Some(Held { request, origin });
        // The QP is in error already, whatever becomes of the completion.
        _ = self.complete_receive(Err(Failure::FLUSHED));
        true
    }

    fn check(&mut self, target: Target, right: Access) -> Result<(), Cause> {
        let grant = self.shared.keys.grant(self.remote_user(), target, right);
        grant.map(drop)
    }

    fn write(&mut self, target: Target) -> Result<(), Cause> {
        if (self.has_rules() || self.shared.late.due().is_some()) && self.write_late(target)? {
            return Ok(());
        }
        let (_, mut payload) = self.incoming.ok_or(Cause::BusError)?;
        let grant = (self.shared.keys).grant(self.remote_user(), target, Access::REMOTE_WRITE)?;
        drain(&mut payload, &self.shared.memory, &grant)
    }

    fn read(&mut self, target: Target) -> Result<(), Cause> {
        let grant = (self.shared.keys).grant(self.remote_user(), target, Access::REMOTE_READ)?;
        let outgoing = self.outgoing.as_mut().ok_or(Cause::BusError)?;
        borrow(outgoing, &self.shared.memory, &grant)
    }

    fn atomic(&mut self, target: Target, operation: Atomic) -> Result<u64, Cause> {
        let grant = (self.shared.keys).grant(self.remote_user(), target, right_for(operation))?;
        let mut original = 0;
        grant.for_extents(|word| {
            if word.bytes != 8 || word.address % 8 != 0 {
                return Err(Cause::Misaligned);
            }
            original = (self.shared.memory).atomically(word.address, |word| match operation {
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
        let user = self.remote_user();
        self.shared.keys.invalidate(user, key)
    }
}

fn target_of(sge: Sge) -> Target {
    Target {
        address: sge.address,
        key: sge.key,
        bytes: sge.bytes,
    }
}

fn drain(payload: &mut Payload<'_>, memory: &Memory, to: &Grant<'_>) -> Result<(), Cause> {
    to.for_extents(|extent| Ok(payload.drain_into(memory, extent, to.order)?))
}

/// Adds memory to the outgoing payload. It is probed now, so that a fault is the sender's.
fn borrow(outgoing: &mut Vec<Extent>, memory: &Memory, from: &Grant<'_>) -> Result<(), Cause> {
    from.for_extents(|extent| {
        memory.probe(extent, Direction::Read)?;
        outgoing.push(extent);
        Ok(())
    })
}

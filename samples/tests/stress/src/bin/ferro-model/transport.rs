// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The model of the transports: what each work request does, and how it completes.

use crate::{
    keys::{Accessor, Bind},
    qps::{End, QpPair, Receives, MAX_PSN, QKEY},
    queues::{CqeFields, Expected, RECEIVE, SLOT_BYTES},
    worker::Worker,
};
use anyhow::Result;
use ferro_verbs::{Access, Opcode, QpType, RecvWr, Sge, State, Status};

pub const MTU: u32 = 1024;
const MAX_DATAGRAM: usize = 4096;
const GRH_BYTES: u32 = 40;

/// The opcode and operands of a send WR. A remote range is an [`Sge`] with an rkey.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    Send,
    SendImmediate(u32),
    SendInvalidate(u32),
    Write(Sge, Option<u32>),
    Read(Sge),
    FetchAdd(Sge, u64),
    CompareSwap(Sge, u64, u64),
    Bind(Bind),
    Invalidate(u32),
}

#[derive(Clone, Debug)]
pub struct SendModel {
    pub id: u64,
    pub action: Action,
    pub sges: Vec<Sge>,
    /// In place of the SGEs.
    pub inline: Option<Vec<u8>>,
    pub qkey: u32,
    pub is_signalled: bool,
}

impl Action {
    fn opcode(self) -> Opcode {
        match self {
            Self::Send | Self::SendImmediate(_) | Self::SendInvalidate(_) => Opcode::SEND,
            Self::Write(..) => Opcode::RDMA_WRITE,
            Self::Read(_) => Opcode::RDMA_READ,
            Self::FetchAdd(..) => Opcode::FETCH_ADD,
            Self::CompareSwap(..) => Opcode::COMP_SWAP,
            Self::Bind(_) => Opcode::BIND_MW,
            Self::Invalidate(_) => Opcode::LOCAL_INV,
        }
    }
}

/// Why a responder does not execute a request.
#[derive(Clone, Copy, PartialEq)]
enum ResponderError {
    Dropped,
    NoReceive,
    Invalid,
    Denied,
    ReceiveTooShort,
    BadReceive,
}

impl ResponderError {
    /// The status at an RC requester, and that of the receive WR if one was consumed.
    fn statuses(self) -> (Status, Option<Status>) {
        match self {
            Self::Dropped => (Status::RETRY_EXC_ERR, None),
            Self::NoReceive => (Status::RNR_RETRY_EXC_ERR, None),
            Self::Invalid => (Status::REM_INV_REQ_ERR, Some(Status::REM_INV_REQ_ERR)),
            Self::Denied => (Status::REM_ACCESS_ERR, Some(Status::LOC_ACCESS_ERR)),
            Self::ReceiveTooShort => (Status::REM_INV_REQ_ERR, Some(Status::LOC_LEN_ERR)),
            Self::BadReceive => (Status::REM_OP_ERR, Some(Status::LOC_PROT_ERR)),
        }
    }
}

fn require<E>(holds: bool, error: E) -> Result<(), E> {
    holds.then_some(()).ok_or(error)
}

impl Worker<'_> {
    /// Predicts all that the device will do with the pair's WRs. Call it before the verb that
    /// starts them, since it posts the shared SRQ's receives that they will consume.
    pub fn advance(&mut self, pair: &mut QpPair) -> Result<()> {
        let known = self.expected.len();
        for side in [0, 1, 0] {
            while let Some(work) = pair.ends[side].next_work() {
                let outcome = match pair.ends[side].state {
                    State::RTS => self.execute(pair, side, &work),
                    _ => Err(Status::WR_FLUSH_ERR),
                };
                let end = &mut pair.ends[side];
                if outcome.is_err() && end.state == State::RTS {
                    let is_reliable = pair.kind == QpType::RC;
                    end.state = if is_reliable { State::ERR } else { State::SQE };
                }
                if work.is_signalled || outcome.is_err() {
                    let outcome = outcome.map(|()| CqeFields::of(work.action.opcode()));
                    self.expect(end, work.id, outcome);
                }
            }
        }
        for end in pair.ends.iter_mut().filter(|end| end.state == State::ERR) {
            let mut flushed = Vec::from_iter(end.current_receive.take());
            if let Receives::Own(posted) = &mut end.receives {
                flushed.extend(posted.drain(..));
            }
            for request in flushed {
                self.expect(end, request.id, Err(Status::WR_FLUSH_ERR));
            }
        }
        let slots = self.expected[known..]
            .iter()
            .filter(|e| e.slot_bytes.is_some());
        (0..slots.count()).try_for_each(|_| self.post_slot())
    }

    pub fn expect(&mut self, end: &End, id: u64, outcome: Result<CqeFields, Status>) {
        self.expected.push(Expected {
            qpn: end.qp.number(),
            id,
            outcome,
            slot_bytes: None,
        });
    }

    fn execute(&mut self, pair: &mut QpPair, side: usize, work: &SendModel) -> Result<(), Status> {
        let accessor = pair.accessor(side, false);
        let length = work.sges.iter().map(|sge| sge.length).sum::<u32>();
        require(
            pair.kind != QpType::UD || length as usize <= MAX_DATAGRAM,
            Status::LOC_LEN_ERR,
        )?;
        let payload = match (work.action, &work.inline) {
            (Action::Bind(bind), _) => {
                return require(self.keys.bind(accessor, bind), Status::MW_BIND_ERR)
            }
            (Action::Invalidate(key), _) => {
                return require(self.keys.invalidate(accessor, key), Status::MW_BIND_ERR)
            }
            (Action::Read(_) | Action::FetchAdd(..) | Action::CompareSwap(..), _) => Vec::new(),
            (_, Some(bytes)) => bytes.clone(),
            (_, None) => (self.keys.gather(accessor, &work.sges)).ok_or(Status::LOC_PROT_ERR)?,
        };
        let mut slot_bytes = Vec::new();
        match self.respond(pair, 1 - side, work, &payload, &mut slot_bytes) {
            Ok(answer) => {
                let packets = (payload.len().max(answer.len()) as u32)
                    .div_ceil(MTU)
                    .max(1);
                pair.ends[side].psn = (pair.ends[side].psn + packets) & MAX_PSN;
                let is_placed = self.keys.scatter(accessor, &work.sges, 0, &answer);
                require(is_placed, Status::LOC_PROT_ERR)
            }
            Err(refusal) => {
                let (kind, end) = (pair.kind, &mut pair.ends[1 - side]);
                let (status, of_receive) = refusal.statuses();
                let is_fatal = kind == QpType::RC || refusal == ResponderError::BadReceive;
                if let Some(status) = of_receive {
                    if is_fatal || refusal == ResponderError::ReceiveTooShort {
                        self.complete_receive(end, Err(status), slot_bytes);
                    }
                    end.state = if is_fatal { State::ERR } else { end.state };
                }
                require(kind != QpType::RC, status)
            }
        }
    }

    /// Returns the response's payload. A payload for the shared SRQ goes in `slot_bytes`.
    fn respond(
        &mut self,
        pair: &mut QpPair,
        side: usize,
        work: &SendModel,
        payload: &[u8],
        slot_bytes: &mut Vec<u8>,
    ) -> Result<Vec<u8>, ResponderError> {
        let (accessor, kind) = (pair.accessor(side, true), pair.kind);
        let end = &mut pair.ends[side];
        let drops_packets = [State::RESET, State::INIT, State::ERR].contains(&end.state);
        require(!drops_packets && work.qkey == QKEY, ResponderError::Dropped)?;
        let right = match work.action {
            Action::Write(..) => Access::REMOTE_WRITE,
            Action::Read(_) => Access::REMOTE_READ,
            Action::FetchAdd(..) | Action::CompareSwap(..) => Access::REMOTE_ATOMIC,
            _ => Access::empty(),
        };
        require(end.access.contains(right), ResponderError::Invalid)?;
        let mut fields = CqeFields {
            bytes: Some(payload.len() as u32),
            ..CqeFields::of(Opcode::RECV)
        };
        match work.action {
            Action::Read(at) => {
                let bytes = self.keys.resolve(accessor, at, right);
                return bytes
                    .map(|bytes| bytes.to_vec())
                    .ok_or(ResponderError::Denied);
            }
            Action::FetchAdd(at, addend) => {
                return self.update(accessor, at, |old| old.wrapping_add(addend))
            }
            Action::CompareSwap(at, compare, swap) => {
                return self.update(accessor, at, |old| if old == compare { swap } else { old })
            }
            Action::Write(at, immediate) => {
                require(
                    immediate.is_none() || end.take_receive(),
                    ResponderError::NoReceive,
                )?;
                let target = self
                    .keys
                    .resolve(accessor, at, right)
                    .ok_or(ResponderError::Denied)?;
                target.copy_from_slice(payload);
                if immediate.is_none() {
                    return Ok(Vec::new());
                }
                (fields.opcode, fields.immediate) = (Opcode::RECV_RDMA_WITH_IMM, immediate);
            }
            send => {
                let skip = if kind == QpType::UD { GRH_BYTES } else { 0 };
                self.place(end, accessor, skip, payload)?;
                slot_bytes.extend(payload);
                fields.bytes = Some(skip + payload.len() as u32);
                if let Action::SendImmediate(value) = send {
                    fields.immediate = Some(value);
                } else if let Action::SendInvalidate(key) = send {
                    require(self.keys.invalidate(accessor, key), ResponderError::Denied)?;
                    fields.invalidated = Some(key);
                }
            }
        }
        self.complete_receive(end, Ok(fields), std::mem::take(slot_bytes));
        Ok(Vec::new())
    }

    fn update(
        &mut self,
        accessor: Accessor,
        at: Sge,
        change: impl Fn(u64) -> u64,
    ) -> Result<Vec<u8>, ResponderError> {
        require(at.addr % 8 == 0, ResponderError::Invalid)?;
        let word = self.keys.resolve(accessor, at, Access::REMOTE_ATOMIC);
        let word: &mut [u8; 8] = word.ok_or(ResponderError::Denied)?.try_into().unwrap();
        Ok(std::mem::replace(word, change(u64::from_ne_bytes(*word)).to_ne_bytes()).into())
    }

    fn place(
        &mut self,
        end: &mut End,
        mut accessor: Accessor,
        skip: u32,
        payload: &[u8],
    ) -> Result<(), ResponderError> {
        require(end.take_receive(), ResponderError::NoReceive)?;
        let sges = &end.current_receive.as_ref().expect("it is held").sges;
        let room = sges.iter().map(|sge| sge.length).sum::<u32>();
        require(
            skip + payload.len() as u32 <= room,
            ResponderError::ReceiveTooShort,
        )?;
        accessor.is_remote = false;
        match &end.receives {
            Receives::SharedSrq => return Ok(()),
            Receives::Srq(queue) => accessor.pd = queue.borrow().pd,
            Receives::Own(_) => {}
        }
        require(
            self.keys.scatter(accessor, sges, skip, payload),
            ResponderError::BadReceive,
        )
    }

    fn complete_receive(
        &mut self,
        end: &mut End,
        outcome: Result<CqeFields, Status>,
        bytes: Vec<u8>,
    ) {
        if let Some(request) = end.current_receive.take() {
            self.expected.push(Expected {
                qpn: end.qp.number(),
                id: request.id,
                outcome,
                slot_bytes: matches!(end.receives, Receives::SharedSrq).then_some(bytes),
            });
        }
    }
}

impl End {
    /// In SQD the WRs stay queued.
    fn next_work(&mut self) -> Option<SendModel> {
        (self.state != State::SQD).then(|| self.sends.pop_front())?
    }

    /// Consumes a receive WR unless one is in progress, and returns whether there is one.
    fn take_receive(&mut self) -> bool {
        let slot = Sge {
            length: SLOT_BYTES as u32,
            ..Sge::default()
        };
        self.current_receive = self
            .current_receive
            .take()
            .or_else(|| match &mut self.receives {
                Receives::Own(posted) => posted.pop_front(),
                Receives::Srq(queue) => queue.borrow_mut().take(),
                Receives::SharedSrq => Some(RecvWr::new(RECEIVE, slot)),
            });
        self.current_receive.is_some()
    }
}

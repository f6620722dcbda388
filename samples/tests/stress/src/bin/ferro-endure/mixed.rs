// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Batches of random requests both ways. Any may fail, but whatever succeeds must be exact.

use crate::peer::Peer;
use crate::session::{Session, Transport, SLOTS, SLOT_BYTES};
use crate::{check_contents, Side, Workload};
use anyhow::{ensure, Context as _, Result};
use ferro_verbs::{pattern, Completion, Context, Memory, Mr, Op, Remote, SendWr, Status};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

/// After this many batches a connection is replaced, even if nothing has failed.
const BATCHES: u32 = 20;
/// The room for a GRH, before each datagram.
const GRH_BYTES: usize = 40;
const DATAGRAM_BYTES: usize = 4096;
const WORD: usize = 8;
/// This many bytes after a request's data must stay unchanged.
const GUARD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Send,
    Write,
    WriteImm,
    Read,
    FetchAdd,
    CompareSwap,
}

impl Kind {
    /// A late or repeated unreliable write would look like corruption.
    fn all_of(transport: Transport) -> &'static [Self] {
        use Kind::*;
        match transport.is_reliable() {
            true => &[Send, Write, WriteImm, Read, FetchAdd, CompareSwap],
            false => &[Send],
        }
    }
}

/// Everything about a request follows from its number, which messages carry as their immediate.
struct Request {
    number: u32,
    kind: Kind,
    len: usize,
    /// The seeds of the initial contents of its local slot and its target slot.
    seeds: [u64; 2],
}

/// The requests of one direction.
#[derive(Clone, Copy)]
struct Sequence {
    transport: Transport,
    seed: u64,
}

impl Sequence {
    fn request(self, number: u32) -> Request {
        let mut random = pattern::Random(self.seed ^ pattern::Random(number.into()).word());
        let kinds = Kind::all_of(self.transport);
        let kind = kinds[random.below(kinds.len())];
        let max_len = match self.transport {
            Transport::Ud => DATAGRAM_BYTES,
            _ => SLOT_BYTES - GUARD,
        } >> random.below(8);
        let len = match kind {
            Kind::FetchAdd | Kind::CompareSwap => WORD,
            _ => random.below(max_len + 1),
        };
        Request {
            number,
            kind,
            len,
            seeds: [random.word(), random.word()],
        }
    }

    fn batch(self, batch: u32) -> Vec<Request> {
        let numbers = (batch * SLOTS as u32..).take(SLOTS);
        numbers.map(|number| self.request(number)).collect()
    }
}

fn first_word(seed: u64) -> u64 {
    pattern::Random(seed).word()
}

impl Request {
    fn offset(&self) -> usize {
        self.number as usize % SLOTS * SLOT_BYTES
    }

    fn slot(&self, region: &Mr) -> Memory {
        region.slice(self.offset(), self.len + GUARD)
    }

    /// The initial contents of its local slot and its target slot.
    fn before(&self) -> [Vec<u8>; 2] {
        self.seeds
            .map(|seed| pattern::bytes(self.len + GUARD, seed))
    }

    /// Their contents after the request has executed exactly once.
    fn after(&self) -> [Vec<u8>; 2] {
        let [mut local, mut remote] = self.before();
        let ([operand, old], len) = (self.seeds.map(first_word), self.len);
        if matches!(self.kind, Kind::Read | Kind::FetchAdd | Kind::CompareSwap) {
            local[..len].copy_from_slice(&remote[..len]);
        }
        let new = match self.kind {
            Kind::Send | Kind::Read => &[][..],
            Kind::Write | Kind::WriteImm => &local[..len],
            Kind::FetchAdd => &old.wrapping_add(operand).to_le_bytes(),
            Kind::CompareSwap => &operand.to_le_bytes(),
        };
        remote[..new.len()].copy_from_slice(new);
        [local, remote]
    }

    fn work(&self, session: &Session) -> SendWr<'static> {
        let at = Remote {
            addr: session.peer_buffer.addr + self.offset() as u64,
            ..session.peer_buffer
        };
        let [operand, old] = self.seeds.map(first_word);
        let op = match self.kind {
            Kind::Send => Op::SendImm(self.number),
            Kind::Write => Op::Write(at),
            Kind::WriteImm => Op::WriteImm(at, self.number),
            Kind::Read => Op::Read(at),
            Kind::FetchAdd => Op::FetchAdd(at, operand),
            Kind::CompareSwap => Op::CompareSwap {
                at,
                compare: old,
                swap: operand,
            },
        };
        let data = session.local_buffer.sge(self.offset(), self.len);
        SendWr::new(op, data, &session.to).id(self.number.into())
    }

    fn title(&self) -> String {
        format!(
            "request {}, a {:?} of {} bytes",
            self.number, self.kind, self.len
        )
    }
}

pub struct Mixed {
    context: Context,
    peer: Peer,
    connections: usize,
    broken: u64,
    bytes: u64,
    /// The other end's requests that were checked here.
    checked: BTreeMap<(Transport, Kind), u64>,
}

/// Returns how many requests of the batch succeeded. All after the first failure must fail.
fn post_and_wait(session: &Session, batch: &[Request]) -> Result<u64> {
    let work = Vec::from_iter(batch.iter().map(|request| request.work(session)));
    session.qp.post_send(&work)?;
    let mut succeeded = 0;
    for (index, request) in (0..).zip(batch) {
        let done = session.sent.next().with_context(|| request.title())?;
        let is_success = done.status == Status::SUCCESS;
        ensure!(
            done.id == request.number.into() && (!is_success || succeeded == index),
            "{done:?} is out of order at {}",
            request.title()
        );
        if is_success {
            let [local, _] = request.after();
            check_contents(&request.slot(&session.local_buffer), &local)
                .with_context(|| request.title())?;
            succeeded += 1;
        }
    }
    Ok(succeeded)
}

impl Mixed {
    pub fn new(side: Side, server: SocketAddr) -> Result<Self> {
        let kinds = |transport| {
            Kind::all_of(transport)
                .iter()
                .map(move |&kind| ((transport, kind), 0))
        };
        Ok(Self {
            context: Context::open(None)?,
            peer: Peer::new(side, server)?,
            connections: 0,
            broken: 0,
            bytes: 0,
            checked: Transport::ALL.into_iter().flat_map(kinds).collect(),
        })
    }

    fn count(&mut self, sequence: Sequence, request: &Request) {
        *self
            .checked
            .entry((sequence.transport, request.kind))
            .or_default() += 1;
        self.bytes += request.len as u64;
    }

    /// Checks a message against the request that its immediate names, and returns that request.
    fn on_message(session: &Session, sequence: Sequence, done: Completion) -> Result<Request> {
        let request = sequence.request(done.immediate.context("a message has no immediate")?);
        let skipped = usize::from(sequence.transport == Transport::Ud) * GRH_BYTES;
        let title = || format!("{done:?} for the other end's {}", request.title());
        ensure!(done.byte_len as usize == skipped + request.len, title());
        if request.kind == Kind::Send {
            let message =
                (session.messages).slice(done.id as usize * SLOT_BYTES + skipped, request.len);
            check_contents(&message, &request.before()[0][..request.len]).with_context(title)?;
        }
        session.post_receive(done.id as usize).map(|()| request)
    }

    /// Each request that completed at the peer must have arrived, once and in order.
    fn check_reliable(
        &mut self,
        session: &Session,
        sequence: Sequence,
        succeeded: &[Request],
    ) -> Result<()> {
        for request in succeeded {
            let title = || format!("the other end's {}", request.title());
            if matches!(request.kind, Kind::Send | Kind::WriteImm) {
                let done = session.received.next().with_context(title)?;
                let is_expected =
                    done.status == Status::SUCCESS && done.immediate == Some(request.number);
                ensure!(is_expected, "{done:?} came in place of {}", title());
                Self::on_message(session, sequence, done)?;
            }
            let [_, remote] = request.after();
            check_contents(&request.slot(&session.target_buffer), &remote).with_context(title)?;
            self.count(sequence, request);
        }
        Ok(())
    }

    /// Messages may be lost, but those that arrive must be intact.
    fn check_unreliable(&mut self, session: &Session, sequence: Sequence) -> Result<()> {
        while let Some(done) = session.received.cq.poll()? {
            if done.status == Status::SUCCESS {
                self.count(sequence, &Self::on_message(session, sequence, done)?);
            }
        }
        Ok(())
    }

    /// Returns whether every request of both ends succeeded.
    fn batch(&mut self, session: &Session, sequences: [Sequence; 2], number: u32) -> Result<bool> {
        let [own, other] = sequences.map(|sequence| sequence.batch(number));
        for (side, batch, region) in [
            (0, &own, &session.local_buffer),
            (1, &other, &session.target_buffer),
        ] {
            (batch.iter())
                .for_each(|request| request.slot(region).write(0, &request.before()[side]));
        }
        self.peer.exchange([0])?;
        let succeeded = post_and_wait(session, &own)?;
        let [arrived] = self.peer.exchange([succeeded])?;
        match sequences[1].transport.is_reliable() {
            true => self.check_reliable(session, sequences[1], &other[..arrived as usize])?,
            false => self.check_unreliable(session, sequences[1])?,
        }
        Ok([succeeded, arrived] == [SLOTS as u64; 2])
    }
}

impl Workload for Mixed {
    fn connection(&mut self, seed: u64) -> Result<()> {
        let transport = Transport::ALL[self.connections % Transport::ALL.len()];
        self.connections += 1;
        let session = Session::connect(&self.context, &mut self.peer, transport, seed)?;
        let sequences =
            (self.peer).local_and_remote([seed, !seed].map(|seed| Sequence { transport, seed }));
        for number in 0..BATCHES {
            let all_succeeded = self.batch(&session, sequences, number);
            if !all_succeeded.with_context(|| format!("{transport:?}"))? {
                self.broken += 1;
                break;
            }
        }
        // The kernel keeps events until they are read.
        while self.context.next_event(Duration::ZERO)?.is_some() {}
        Ok(())
    }

    fn totals(&self) -> String {
        let Self {
            connections,
            broken,
            bytes,
            ..
        } = self;
        let totals = format!("connections={connections} broken={broken} bytes={bytes}");
        (self.checked.iter()).fold(totals, |line, ((transport, kind), count)| {
            format!("{line} {transport:?}/{kind:?}={count}")
        })
    }
}

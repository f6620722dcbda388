// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One end of a checked RC stream between two guests, either of which may lose its device.

use crate::flood::WRITABLE;
use crate::{ensure_contents, Poisoned};
use anyhow::{bail, ensure, Context as _, Result};
use ferro_verbs::{
    errno, pattern, Access, Completion, Context, Cq, Destination, EventType, Memory, Mr, Op,
    Opcode, Qp, QpAttr, QpInit, QpType, RecvWr, Remote, SendWr, Srq, State, Status, PAGE,
};
use std::time::Duration;

const BYTES: usize = 64 << 10;
/// A round writes its bytes this often, reads them back, and sends their start.
const WRITES: usize = 60;
const DEPTH: u32 = 64;
const RECEIVES: u32 = 4;

pub struct Stream {
    context: Context,
    cq: Cq,
    srq: Srq,
    qp: Qp,
    /// A QP with no WR ever posted, so that its first post must ring the doorbell.
    idle: Qp,
    source: Mr,
    sink: Mr,
    echo: Mr,
    messages: Mr,
    first_psn: u32,
    peer: Remote,
    is_round_active: bool,
    pub rounds: u64,
    pub received: u64,
    /// The status of the first request that failed.
    pub failure: Option<Status>,
    /// Whether polling has failed, as it must once the device is gone.
    pub has_dead_cq: bool,
}

impl Stream {
    pub fn open() -> Result<Self> {
        let context = Context::open(None)?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(4 * DEPTH)?);
        let srq = pd.create_srq(2 * RECEIVES, 1)?;
        let register = |bytes| pd.register(&Memory::new(bytes)?, WRITABLE | Access::REMOTE_READ);
        let stream = Self {
            qp: pd.create_qp(QpInit {
                srq: Some(&srq),
                ..QpInit::new(QpType::RC, &cq, DEPTH)
            })?,
            idle: pd.create_qp(QpInit::new(QpType::RC, &cq, RECEIVES))?,
            source: register(BYTES)?,
            sink: register(BYTES)?,
            echo: register(BYTES)?,
            messages: register(RECEIVES as usize * PAGE)?,
            context,
            cq,
            srq,
            // Random, because a new device reuses the old one's QP numbers.
            first_psn: fastrand::u32(..1 << 24),
            peer: Remote::default(),
            is_round_active: false,
            rounds: 0,
            received: 0,
            failure: None,
            has_dead_cq: false,
        };
        crate::flood::connect(&stream.context, &stream.idle, stream.idle.number())?;
        (0..RECEIVES.into()).try_for_each(|slot| stream.post_receive(slot))?;
        Ok(stream)
    }

    /// What the peer's [`Self::connect`] takes.
    pub fn address(&self) -> Result<String> {
        let (lid, Remote { addr, rkey }) = (self.context.port(1)?.lid, self.sink.at(0));
        Ok(format!(
            "{lid} {} {} {addr} {rkey}",
            self.qp.number(),
            self.first_psn
        ))
    }

    pub fn connect(&mut self, address: &str) -> Result<()> {
        let [lid, qp, psn, addr, rkey] = Vec::from_iter(address.split(' '))[..] else {
            bail!("{address:?} is no address");
        };
        let path = self.context.address(1)?.path_to(lid.parse()?, [0; 16]);
        let attr = QpAttr {
            timeout: 14,
            sq_psn: self.first_psn,
            rq_psn: psn.parse()?,
            ..QpAttr::towards(path, qp.parse()?)
        };
        (self.peer.addr, self.peer.rkey) = (addr.parse()?, rkey.parse()?);
        Ok(self.qp.bring_up(attr, State::RTS)?)
    }

    fn post_receive(&self, slot: u64) -> ferro_verbs::Result {
        let sge = self.messages.sge(slot as usize * PAGE, PAGE);
        self.srq.post_recv(&[RecvWr::new(slot, sge)])
    }

    fn request(&self, op: Op<'static>, from: &Mr, bytes: usize) -> SendWr<'static> {
        SendWr::new(op, from.sge(0, bytes), &Destination::Connected)
    }

    /// Checks what has completed, and starts a round if none is under way. It never waits.
    pub fn step(&mut self) -> Result<()> {
        loop {
            match self.cq.poll() {
                Ok(Some(done)) => self.on_completion(done)?,
                Ok(None) => break,
                Err(error) if error.errno == errno::EIO => {
                    self.has_dead_cq = true;
                    return Ok(());
                }
                Err(error) => return Err(error.into()),
            }
        }
        if self.is_round_active || self.failure.is_some() {
            return Ok(());
        }
        self.is_round_active = true;
        self.source.write(0, &pattern::bytes(BYTES, self.rounds));
        let write = self.request(Op::Write(self.peer), &self.source, BYTES);
        let mut round = vec![write.unsignalled(); WRITES];
        round.push((self.request(Op::Read(self.peer), &self.echo, BYTES)).unsignalled());
        round.push(self.request(Op::Send, &self.source, PAGE));
        Ok(self.qp.post_send(&round)?)
    }

    fn on_completion(&mut self, done: Completion) -> Result<()> {
        if done.status != Status::SUCCESS {
            self.failure.get_or_insert(done.status);
        } else if done.opcode == Opcode::RECV {
            let message = self.messages.slice(done.id as usize * PAGE, PAGE);
            ensure_contents(&message, &pattern::bytes(PAGE, self.received))
                .context("a wrong message")?;
            self.received += 1;
            self.post_receive(done.id)?;
        } else {
            ensure_contents(&self.echo, &pattern::bytes(BYTES, self.rounds))
                .context("a wrong echo")?;
            self.rounds += 1;
            self.is_round_active = false;
        }
        Ok(())
    }

    /// Consumes the pending events, and returns whether one was DEVICE_FATAL.
    pub fn got_device_fatal(&self) -> Result<bool> {
        while let Some(event) = self.context.next_event(Duration::ZERO)? {
            if event.kind() == EventType::DEVICE_FATAL {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Uses each ring and the doorbell page, and returns the clock that is in that page.
    fn use_rings(&self) -> Result<u64> {
        let request = self.request(Op::Write(self.sink.at(0)), &self.source, BYTES);
        self.idle.post_send(&[request])?;
        self.idle
            .post_recv(&[RecvWr::new(0, self.sink.sge(0, BYTES))])?;
        self.post_receive(0)?;
        self.cq.arm(false)?;
        let polled = self.cq.poll().map_err(|error| error.errno);
        ensure!(
            polled == Err(errno::EIO),
            "polling gave {polled:?}, not EIO"
        );
        Ok(self.context.clock()?)
    }
}

/// A stream whose device has died.
pub struct DeadStream {
    stream: Stream,
    memory: [Poisoned; 3],
}

impl DeadStream {
    pub fn of(stream: Stream) -> Result<Self> {
        let memory = [&stream.sink, &stream.echo, &stream.messages].map(|mr| Poisoned::new(mr));
        stream.use_rings()?;
        let refusal = stream.context.alloc_pd().err().map(|error| error.errno);
        ensure!(
            refusal == Some(errno::EIO),
            "ibv_alloc_pd gave {refusal:?}, not EIO"
        );
        Ok(Self { stream, memory })
    }

    /// Once the driver is unbound, the doorbell page must be plain memory. Otherwise it would
    /// belong to some context of the new device.
    pub fn check_and_destroy(self) -> Result<()> {
        let clock = self.stream.use_rings()?;
        ensure!(
            clock == 0,
            "the doorbell page is still the device's: it reads {clock:#x}"
        );
        self.memory.iter().try_for_each(Poisoned::check)
    }
}

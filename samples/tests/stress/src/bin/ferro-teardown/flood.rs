// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A stream of WRs so deep that the device is still busy with it while the test acts.

use crate::wait_for;
use anyhow::{bail, ensure, Result};
use ferro_verbs::{
    pattern, Access, Context, Cq, Destination, Memory, Mr, Op, Pd, Qp, QpAttr, QpInit, QpType,
    SendWr, Sge, State, Status,
};
use std::fs;

/// The size of each request.
pub const BYTES: usize = 512 << 10;
pub const DEPTH: u32 = 2048;
/// WRs for each signalled one.
pub const GROUP: u32 = 64;
/// How often the SQ may drain too early, as it does when the host stalls the guest.
const ATTEMPTS: usize = 100;

pub const WRITABLE: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);

/// The sending end, in a context of its own on the same port as its targets.
pub struct Flood {
    pub context: Context,
    pub pd: Pd,
    pub source: Mr,
    qp: Qp,
    cq: Cq,
    group: Vec<SendWr<'static>>,
    outstanding: u32,
}

/// Connects `qp` to another QP of the same port, with retries that run out within 0.2 s.
pub fn connect(context: &Context, qp: &Qp, peer: u32) -> Result<()> {
    let attr = QpAttr {
        timeout: 12,
        path_mtu: context.port(1)?.active_mtu,
        ..QpAttr::towards(context.address(1)?.loopback(), peer)
    };
    Ok(qp.bring_up(attr, State::RTS)?)
}

/// Repeats `trial` until it reports that it acted while WRs were still outstanding.
pub fn retry_until_interrupted(mut trial: impl FnMut() -> Result<bool>) -> Result<()> {
    for _ in 0..ATTEMPTS {
        if trial()? {
            return Ok(());
        }
    }
    bail!("none of {ATTEMPTS} attempts interrupted the traffic")
}

impl Flood {
    pub fn new(kind: QpType) -> Result<Self> {
        let context = Context::open(None)?;
        fs::write(context.sysfs().join("ports/1/hw_counters/lifespan"), "0")?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(DEPTH)?);
        let source = pd.register(&Memory::new(BYTES)?, Access::empty())?;
        source.write(0, &pattern::bytes(BYTES, 1));
        let mut init = QpInit::new(kind, &cq, DEPTH);
        init.cap.max_recv_wr = 1;
        Ok(Self {
            qp: pd.create_qp(init)?,
            context,
            pd,
            source,
            cq,
            group: Vec::new(),
            outstanding: 0,
        })
    }

    pub fn kind(&self) -> QpType {
        self.qp.kind()
    }

    pub fn number(&self) -> u32 {
        self.qp.number()
    }

    pub fn counter(&self, name: &str) -> Result<u64> {
        let file = self.context.sysfs().join("ports/1/hw_counters").join(name);
        Ok(fs::read_to_string(file)?.trim().parse()?)
    }

    /// Resets the QP and connects it to a new target.
    pub fn connect_to(&mut self, target: u32) -> Result<()> {
        self.qp.set_state(State::RESET)?;
        while !self.cq.poll_many(256)?.is_empty() {}
        self.outstanding = 0;
        connect(&self.context, &self.qp, target)
    }

    /// Fills the SQ with WRs that carry the source's bytes. `op` gets a WR's index in its group.
    pub fn start(&mut self, op: impl Fn(u32) -> Op<'static>) -> Result<()> {
        self.start_with(self.source.sge(0, BYTES), op)
    }

    pub fn start_with(&mut self, local: Sge, op: impl Fn(u32) -> Op<'static>) -> Result<()> {
        let request = |place| match SendWr::new(op(place), local, &Destination::Connected) {
            last if place == GROUP - 1 => last,
            other => other.unsignalled(),
        };
        self.group = (0..GROUP).map(request).collect();
        self.fill()
    }

    fn fill(&mut self) -> Result<()> {
        while self.outstanding < DEPTH {
            self.qp.post_send(&self.group)?;
            self.outstanding += GROUP;
        }
        Ok(())
    }

    /// Takes completions up to the first that failed, and returns that one's status.
    fn collect(&mut self) -> Result<Option<Status>> {
        while let Some(done) = self.cq.poll()? {
            if done.status != Status::SUCCESS {
                return Ok(Some(done.status));
            }
            self.outstanding -= GROUP;
        }
        Ok(None)
    }

    /// Replaces the requests that have succeeded, unless one has failed.
    pub fn refill_or_failure(&mut self) -> Result<Option<Status>> {
        let failure = self.collect()?;
        failure.map_or_else(|| self.fill().map(|()| None), |_| Ok(failure))
    }

    pub fn refill(&mut self) -> Result<()> {
        let failure = self.refill_or_failure()?;
        ensure!(failure.is_none(), "the traffic ended with {failure:?}");
        Ok(())
    }

    /// Waits for the first failure, or else for the last request.
    pub fn finish(&mut self) -> Result<Status> {
        wait_for("the end of the traffic", || {
            let failure = self.collect()?;
            Ok(failure.or((self.outstanding == 0).then_some(Status::SUCCESS)))
        })
    }

    /// Refills the SQ, and waits until every WR has succeeded.
    pub fn refill_and_finish(&mut self) -> Result<()> {
        self.refill()?;
        let status = self.finish()?;
        ensure!(
            status == Status::SUCCESS,
            "the traffic ended with {status:?}"
        );
        Ok(())
    }

    /// Waits for the source's first byte, which is not zero, to arrive in fresh memory.
    pub fn await_arrival(&self, memory: &Memory) -> Result<()> {
        let first = self.source.watch(0);
        wait_for("the first byte", || {
            Ok((memory.watch(0) == first).then_some(()))
        })
    }
}

/// The receiving end of a flood.
pub struct Target {
    pub pd: Pd,
    pub qp: Qp,
}

impl Target {
    pub fn new(kind: QpType, peer: u32, receives: u32) -> Result<Self> {
        let context = Context::open(None)?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(receives)?);
        let mut init = QpInit::new(kind, &cq, receives);
        init.cap.max_send_wr = 1;
        let qp = pd.create_qp(init)?;
        connect(&context, &qp, peer)?;
        Ok(Self { pd, qp })
    }

    pub fn of(flood: &mut Flood, receives: u32) -> Result<Self> {
        let target = Self::new(flood.kind(), flood.number(), receives)?;
        flood.connect_to(target.qp.number()).map(|()| target)
    }

    /// Registers new memory, and returns once the flood's writes arrive in it.
    pub fn under_writes(&self, flood: &mut Flood) -> Result<Mr> {
        let access = WRITABLE | Access::REMOTE_READ;
        let region = self.pd.register(&Memory::new(BYTES)?, access)?;
        flood.start(|_| Op::Write(region.at(0)))?;
        flood.await_arrival(&region).map(|()| region)
    }
}

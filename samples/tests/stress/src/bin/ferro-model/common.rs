// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the threads share.

use anyhow::{ensure, Result};
use ferro_verbs::{
    pattern, Access, Completion, Context, Cq, Lease, Memory, Mr, Pd, Remote, Shared, Srq, PAGE,
};
use std::sync::{
    atomic::{AtomicU32, Ordering},
    Barrier, Mutex,
};

/// No step leaves more completions than this.
pub const STEP_COMPLETIONS: u32 = 32;

/// A message that has landed in a thread's receive buffer, by the word of the thread that sent it.
pub struct Claim {
    pub owner: usize,
    pub slot: usize,
    pub bytes: Vec<u8>,
}

pub struct Common {
    pub threads: u32,
    pub context: Shared<Context>,
    pub pd: Shared<Pd>,
    pub cq: Shared<Cq>,
    pub srq: Shared<Srq>,
    /// A region that nobody may write, and its bytes.
    pub constant: (Remote, Vec<u8>),
    /// A word that every thread adds one to, and the values that they found there.
    pub counter: Remote,
    pub counts: Mutex<Vec<u64>>,
    /// Taken from the CQ by any thread, for the one that has the QP.
    pub completions: Mutex<Vec<Completion>>,
    pub claims: Mutex<Vec<Claim>>,
    /// Receives that are left in the SRQ at the end. Each thread posts one more than it uses.
    pub unused: AtomicU32,
    pub finish: Barrier,
}

/// The main thread's hold on the shared objects. Each field drops before those that it needs.
pub struct Hosted {
    pub common: Common,
    constant: Mr,
    counter: Mr,
    _leases: (Lease<Srq>, Lease<Cq>, Lease<Pd>, Lease<Context>),
}

impl Hosted {
    pub fn new(context: &Context, threads: usize) -> Result<Self> {
        let (lent, pd) = (context.lease(), context.lease_pd()?);
        let cq = context.lease_cq(STEP_COMPLETIONS * threads as u32)?;
        let srq = pd.share().lease_srq(STEP_COMPLETIONS * threads as u32, 1)?;
        let bytes = pattern::bytes(2 * PAGE, 0);
        let (here, memory) = (pd.share().local(), Memory::new(bytes.len())?);
        memory.write(0, &bytes);
        let constant = here.register(&memory, Access::REMOTE_READ)?;
        let counter = here.register(
            &Memory::new(8)?,
            Access::LOCAL_WRITE | Access::REMOTE_ATOMIC,
        )?;
        Ok(Self {
            common: Common {
                threads: threads as u32,
                context: lent.share(),
                pd: pd.share(),
                cq: cq.share(),
                srq: srq.share(),
                constant: (constant.at(0), bytes),
                counter: counter.at(0),
                counts: Mutex::default(),
                completions: Mutex::default(),
                claims: Mutex::default(),
                unused: AtomicU32::new(0),
                finish: Barrier::new(threads),
            },
            constant,
            counter,
            _leases: (srq, cq, pd, lent),
        })
    }

    /// Once the threads have ended.
    pub fn check(&self) -> Result<()> {
        let mut counts = self.common.counts.lock().unwrap();
        counts.sort_unstable();
        let total = self.counter.read_u64(0);
        ensure!(
            counts.iter().copied().eq(0..total),
            "the counter is {total}, and the threads found {counts:?}"
        );
        ensure!(
            self.constant.to_vec() == self.common.constant.1,
            "the constant region has changed"
        );
        let unused = self.common.unused.load(Ordering::Relaxed);
        ensure!(unused == self.common.threads, "{unused} receives are left");
        let mut strays = self.common.completions.lock().unwrap();
        strays.extend(self.common.cq.local().poll()?);
        ensure!(strays.is_empty(), "nobody expected {strays:?}");
        Ok(())
    }
}

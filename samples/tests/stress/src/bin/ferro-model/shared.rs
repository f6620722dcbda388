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

/// A sender's record that its message went to slot `slot` of thread `owner`, for that thread to
/// check.
pub struct Delivery {
    pub owner: usize,
    pub slot: usize,
    pub bytes: Vec<u8>,
}

pub struct SharedState {
    pub threads: u32,
    pub context: Shared<Context>,
    pub pd: Shared<Pd>,
    pub cq: Shared<Cq>,
    pub srq: Shared<Srq>,
    /// A read-only MR, and its contents.
    pub constant: (Remote, Vec<u8>),
    /// A word that every thread increments with fetch-and-add. `counts` has the values fetched.
    pub counter: Remote,
    pub counts: Mutex<Vec<u64>>,
    /// CQEs that one thread has polled from the shared CQ, for the thread that owns their QP.
    pub completions: Mutex<Vec<Completion>>,
    pub deliveries: Mutex<Vec<Delivery>>,
    /// Receives that are left in the SRQ at the end. Each thread posts one more than it uses.
    pub unused: AtomicU32,
    pub finish: Barrier,
}

/// Owns the shared objects on the main thread. Each field drops before those that it needs.
pub struct SharedOwner {
    pub shared: SharedState,
    constant: Mr,
    counter: Mr,
    _leases: (Lease<Srq>, Lease<Cq>, Lease<Pd>, Lease<Context>),
}

impl SharedOwner {
    pub fn new(context: &Context, threads: usize) -> Result<Self> {
        let (context_lease, pd) = (context.lease(), context.lease_pd()?);
        let cq = context.lease_cq(STEP_COMPLETIONS * threads as u32)?;
        let srq = pd.share().lease_srq(STEP_COMPLETIONS * threads as u32, 1)?;
        let bytes = pattern::bytes(2 * PAGE, 0);
        let (local_pd, memory) = (pd.share().local(), Memory::new(bytes.len())?);
        memory.write(0, &bytes);
        let constant = local_pd.register(&memory, Access::REMOTE_READ)?;
        let counter = local_pd.register(
            &Memory::new(8)?,
            Access::LOCAL_WRITE | Access::REMOTE_ATOMIC,
        )?;
        Ok(Self {
            shared: SharedState {
                threads: threads as u32,
                context: context_lease.share(),
                pd: pd.share(),
                cq: cq.share(),
                srq: srq.share(),
                constant: (constant.at(0), bytes),
                counter: counter.at(0),
                counts: Mutex::default(),
                completions: Mutex::default(),
                deliveries: Mutex::default(),
                unused: AtomicU32::new(0),
                finish: Barrier::new(threads),
            },
            constant,
            counter,
            _leases: (srq, cq, pd, context_lease),
        })
    }

    /// Checks the shared objects, once the threads have ended.
    pub fn check(&self) -> Result<()> {
        let mut counts = self.shared.counts.lock().unwrap();
        counts.sort_unstable();
        let total = self.counter.read_u64(0);
        ensure!(
            counts.iter().copied().eq(0..total),
            "the counter is {total}, and the threads found {counts:?}"
        );
        ensure!(
            self.constant.to_vec() == self.shared.constant.1,
            "the constant region has changed"
        );
        let unused = self.shared.unused.load(Ordering::Relaxed);
        ensure!(unused == self.shared.threads, "{unused} receives are left");
        let mut unexpected = self.shared.completions.lock().unwrap();
        unexpected.extend(self.shared.cq.local().poll()?);
        ensure!(unexpected.is_empty(), "nobody expected {unexpected:?}");
        Ok(())
    }
}

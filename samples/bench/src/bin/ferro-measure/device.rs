// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A device, connections that loop back through its first port, and timing.

use anyhow::{bail, ensure, Result};
use ferro_verbs::{
    Access, Completion, Context, Cq, Memory, Mr, Path, Pd, Qp, QpAttr, QpInit, QpType, State,
    Status,
};
use std::time::{Duration, Instant};

/// `IBV_MTU_4096`.
const MTU: u32 = 5;
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Device {
    pub context: Context,
    pub pd: Pd,
    path: Path,
}

impl Device {
    pub fn open(device: &str) -> Result<Self> {
        let context = Context::open(Some(device))?;
        Ok(Self {
            pd: context.alloc_pd()?,
            path: context.address(1)?.loopback(),
            context,
        })
    }

    pub fn create_qp(&self, cq: &Cq, depth: u32) -> Result<Qp> {
        Ok(self.pd.create_qp(QpInit::new(QpType::RC, cq, depth))?)
    }

    pub fn connect(&self, qp: &Qp, peer: &Qp) -> Result<()> {
        let attr = QpAttr {
            path_mtu: MTU,
            ..QpAttr::towards(self.path, peer.number())
        };
        Ok(qp.bring_up(attr, State::RTS)?)
    }

    /// Two QPs that are connected to each other.
    pub fn pair(&self, cq: &Cq, depth: u32) -> Result<[Qp; 2]> {
        let ends = [self.create_qp(cq, depth)?, self.create_qp(cq, depth)?];
        self.connect(&ends[0], &ends[1])?;
        self.connect(&ends[1], &ends[0])?;
        Ok(ends)
    }

    /// Pairs that add up to at least `qps` QPs.
    pub fn pairs(&self, cq: &Cq, depth: u32, qps: usize) -> Result<Vec<[Qp; 2]>> {
        (0..qps.div_ceil(2)).map(|_| self.pair(cq, depth)).collect()
    }

    pub fn register(&self, memory: &Memory) -> Result<Mr> {
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        Ok(self.pd.register(memory, access)?)
    }
}

pub fn check_status(completion: Completion) -> Result<Completion> {
    let status = completion.status;
    ensure!(status == Status::SUCCESS, "a request ended with {status:?}");
    Ok(completion)
}

/// Spins until there is a completion, which must be successful.
pub fn next_completion(cq: &Cq) -> Result<Completion> {
    // Reading the clock costs an emulated guest more than a poll does.
    let mut since = None;
    loop {
        for _ in 0..100_000 {
            if let Some(completion) = cq.poll()? {
                return check_status(completion);
            }
        }
        if since.get_or_insert_with(Instant::now).elapsed() > TIMEOUT {
            bail!("nothing completed for {TIMEOUT:?}");
        }
    }
}

/// What `work` returns, and the microseconds that it took.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64() * 1e6))
}

/// The sample that `share` of them do not exceed.
pub fn quantile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share).round() as usize]
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The limit on locked memory, and the device's own limits.

use crate::CaseConfig;
use anyhow::{bail, ensure, Context as _, Result};
use ferro_stress::{
    loopback::{Loopback, ALL_ACCESS, GROUP, GROUP_LID},
    resources::pinned_bytes,
};
use ferro_verbs::{errno::ENOMEM, Context, Memory, MwType, QpInit, QpType, PAGE};
use std::io;

const LOCKED_BYTES: usize = 32 * PAGE;
/// More than any of the device's limits.
const MAX_ATTEMPTS: usize = 1 << 17;

fn limit_locked_memory(bytes: usize) -> Result<()> {
    let limit = libc::rlimit {
        rlim_cur: bytes as u64,
        rlim_max: bytes as u64,
    };
    // SAFETY: The only pointer is to the local `limit`, which the call reads.
    let code = unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) };
    ensure!(code == 0, "setrlimit: {}", io::Error::last_os_error());
    Ok(())
}

fn expect_errno<T>(what: &str, errno: i32, outcome: ferro_verbs::Result<T>) -> Result<()> {
    match outcome {
        Err(error) if error.errno == errno => Ok(()),
        Err(error) => bail!("{what}: {error}"),
        Ok(_) => bail!("{what} was not refused"),
    }
}

/// Creates objects until that fails. Freeing one must make room for exactly one.
fn fill<T>(what: &str, mut make: impl FnMut() -> ferro_verbs::Result<T>) -> Result<Vec<T>> {
    let mut held = Vec::from_iter((0..MAX_ATTEMPTS).map_while(|_| make().ok()));
    expect_errno(what, ENOMEM, make())?;
    ensure!(held.pop().is_some(), "{what}: not even one");
    held.push(make().with_context(|| format!("{what}, after one was freed"))?);
    expect_errno(what, ENOMEM, make())?;
    Ok(held)
}

pub fn locked_memory(_: &CaseConfig) -> Result<String> {
    limit_locked_memory(LOCKED_BYTES)?;
    let loopback = Loopback::open()?;
    let (context, pd) = (&loopback.context, &loopback.pd);
    let (page, large) = (Memory::new(PAGE)?, Memory::new(LOCKED_BYTES)?);
    let (qp, srq) = (
        loopback.self_connected_qp(QpType::RC)?,
        pd.create_srq(4, 1)?,
    );
    let mut mr = pd.register(&page, ALL_ACCESS)?;
    let pinned = pinned_bytes()?;

    let deep = 4096;
    expect_errno("a region", ENOMEM, pd.register(&large, ALL_ACCESS))?;
    expect_errno(
        "new memory",
        ENOMEM,
        mr.reregister(None, Some(&large), None),
    )?;
    expect_errno("a CQ", ENOMEM, context.create_cq(deep))?;
    expect_errno("a CQ's growth", ENOMEM, loopback.cq.resize(deep))?;
    expect_errno("an SRQ", ENOMEM, pd.create_srq(deep, 1))?;
    expect_errno("an SRQ's growth", ENOMEM, srq.resize(deep))?;
    let init = QpInit::new(QpType::RC, &loopback.cq, deep);
    expect_errno("a QP", ENOMEM, pd.create_qp(init))?;
    ensure!(pinned_bytes()? == pinned, "a refusal left memory pinned");

    // The limit is the process's, not each context's.
    let second = Context::open(None)?;
    let cqs = fill("small CQs", || second.create_cq(1))?;
    ensure!(pinned_bytes()? == LOCKED_BYTES as u64, "the limit is off");
    expect_errno("one more page", ENOMEM, pd.register(&page, ALL_ACCESS))?;
    loopback.echo(&qp, None)?;
    drop(cqs);
    ensure!(pinned_bytes()? == pinned, "the CQs left memory pinned");

    limit_locked_memory(0)?;
    expect_errno("any region", libc::EPERM, pd.register(&page, ALL_ACCESS))?;
    expect_errno("any CQ", libc::EPERM, context.create_cq(1))?;
    Ok(format!("held at {LOCKED_BYTES} bytes"))
}

pub fn exhaustion(config: &CaseConfig) -> Result<String> {
    let loopback = Loopback::open()?;
    let (context, pd) = (&loopback.context, &loopback.pd);
    let qp = loopback.self_connected_qp(QpType::UD)?;
    let mut counts = Vec::new();
    macro_rules! exhaust {
        ($what:literal, $make:expr) => {
            let held = fill($what, || $make)?;
            loopback.echo(&qp, None).context($what)?;
            counts.push(format!("{} {}", held.len(), $what));
            drop(held);
        };
    }
    exhaust!("contexts", Context::open(None));
    if config.is_long {
        exhaust!("PDs", context.alloc_pd());
        exhaust!("XRCDs", context.private_xrcd());
        exhaust!("windows", pd.alloc_mw(MwType::TYPE_1));
        exhaust!("CQs", context.create_cq(1));
        exhaust!("SRQs", pd.create_srq(1, 1));
        exhaust!("QPs", pd.create_qp(loopback.init(QpType::UC)));
    }
    // Process exit must detach these.
    let lids = GROUP_LID..;
    let attached = lids
        .take_while(|&lid| qp.attach(GROUP, lid).is_ok())
        .count() as u16;
    expect_errno(
        "attachments",
        ENOMEM,
        qp.attach(GROUP, GROUP_LID + attached),
    )?;
    qp.detach(GROUP, GROUP_LID)?;
    qp.attach(GROUP, GROUP_LID + attached)?;
    counts.push(format!("{attached} attachments"));
    std::mem::forget(qp);
    Ok(counts.join(", "))
}

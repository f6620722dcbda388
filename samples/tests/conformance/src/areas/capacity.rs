// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Limits that are slow to reach: the maximum count of each object, and the longest message.

use super::{multicast::max_total_mcast_qp_attach, pages::HugePagePool, prelude::*};
use std::process::Command;

tests! {
    max_pd,
    max_cq,
    max_qp,
    max_srq,
    max_mr,
    max_mw,
    max_ah,
    max_total_mcast_qp_attach: UD,
    max_msg_sz,
    max_mr_size,
}

/// How many objects of a kind `rdma res` counts on the device, the kernel's included.
fn in_use(dev: &Device, kind: &str) -> Result<usize> {
    let output = Command::new("rdma")
        .args(["res", "show", &dev.context.name()])
        .output()?;
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout)?;
    let count = text
        .split_whitespace()
        .skip_while(|word| *word != kind)
        .nth(1);
    Ok(count.map_or(Ok(0), str::parse)?)
}

/// Creates objects until that fails, which must be at `limit`. Traffic must still work.
fn check_capacity<T>(
    dev: &Device,
    kind: &str,
    limit: i32,
    create: impl Fn() -> ferro_verbs::Result<T>,
) -> Result {
    let limit = limit as usize;
    require(limit > 0, "the device has none")?;
    dev.require_reachable(limit)?;
    let pair = dev.pair()?;
    let mut others = in_use(dev, kind)?;
    if kind == "mr" {
        // A kernel PD may hold an internal MR that is not listed.
        others += in_use(dev, "pd")?;
    }
    let mut objects = Vec::new();
    let mut results = (0..=limit).map(|_| create().map(|object| objects.push(object)));
    expect_errno(
        results.find(|result| result.is_err()).unwrap_or(Ok(())),
        ENOMEM,
    );
    let made = objects.len();
    assert!(
        made + others >= limit,
        "refused after {made} of {limit}, with {others} in use before"
    );

    pair.check_traffic();
    objects.swap_remove(made / 2);
    objects.push(create()?);
    expect_errno(create(), ENOMEM);
    Ok(())
}

fn max_pd(dev: &Device) -> Result {
    check_capacity(dev, "pd", dev.limits.max_pd, || dev.context.alloc_pd())
}

fn max_cq(dev: &Device) -> Result {
    check_capacity(dev, "cq", dev.limits.max_cq, || dev.context.create_cq(1))
}

fn max_qp(dev: &Device) -> Result {
    let cq = dev.context.create_cq(1)?;
    check_capacity(dev, "qp", dev.limits.max_qp, || {
        dev.pd.create_qp(QpInit::new(dev.kind, &cq, 1))
    })
}

fn max_srq(dev: &Device) -> Result {
    check_capacity(dev, "srq", dev.limits.max_srq, || dev.pd.create_srq(1, 1))
}

fn max_mr(dev: &Device) -> Result {
    let memory = Memory::new(1)?;
    check_capacity(dev, "mr", dev.limits.max_mr, || {
        dev.pd.register(&memory, FULL_ACCESS)
    })
}

fn max_mw(dev: &Device) -> Result {
    check_capacity(dev, "mw", dev.limits.max_mw, || {
        dev.pd.alloc_mw(MwType::TYPE_1)
    })
}

fn max_ah(dev: &Device) -> Result {
    check_capacity(dev, "ah", dev.limits.max_ah, || {
        dev.pd.create_ah(dev.address.loopback())
    })
}

/// The size of the chunks of [`aliased_memory`].
const CHUNK: usize = 1 << 20;

/// `len` bytes backed by three chunks of real memory: the first, the last, and one for the rest.
fn aliased_memory(len: usize) -> Result<Memory> {
    let mut order = vec![1; len.div_ceil(CHUNK)];
    order[0] = 0;
    order.pop();
    order.push(2);
    Ok(Memory::from_pieces(CHUNK, &order)?)
}

fn max_msg_sz(dev: &Device) -> Result {
    let port = dev.context.port(1)?;
    let len = port.max_msg_sz as usize;
    let pair = dev.pair_with_attr(Setup::default(), |attr| attr.path_mtu = port.active_mtu)?;
    let (near, far) = (
        dev.pd.register(&aliased_memory(len)?, FULL_ACCESS)?,
        dev.pd.register(&aliased_memory(len)?, FULL_ACCESS)?,
    );
    let segments = [0, CHUNK, len - CHUNK];
    pair.receive_into(1, &[far.sge(0, len)])?;
    for (seed, op) in [
        (10, Op::Send),
        (20, Op::Write(far.at(0))),
        (30, Op::Read(far.at(0))),
    ] {
        let source = if let Op::Read(_) = op { &far } else { &near };
        for (seed, offset) in (seed..).zip(segments) {
            source.write(offset, &pattern::bytes(CHUNK, seed));
        }
        pair.post_and_expect(op, near.sge(0, len), Status::SUCCESS);
        for offset in segments {
            assert_same_bytes(&far.read(offset, CHUNK), &near.read(offset, CHUNK));
        }
    }
    assert_eq!(expect_success(&pair.recv_cq, 1).byte_len, port.max_msg_sz);
    Ok(())
}

fn max_mr_size(dev: &Device) -> Result {
    let len = usize::try_from(dev.limits.max_mr_size)?;
    dev.require_reachable(len / HUGE_PAGE)?;
    let _pool = HugePagePool::add(2)?;
    // The page before the last is the only one that is not an alias of the first.
    let mut order = vec![0; len.div_ceil(HUGE_PAGE) - 1];
    order.extend([1, 0]);
    let memory = Memory::from_huge_pieces(&order)?;
    expect_errno(
        dev.pd
            .register(&memory.slice(0, len + 1), Access::REMOTE_READ),
        EINVAL,
    );

    let end = pattern::bytes(9000, 1);
    memory.write(len - end.len(), &end);
    let (pair, mr) = (
        dev.pair()?,
        dev.pd
            .register(&memory.slice(0, len), Access::REMOTE_READ)?,
    );
    let sge = pair.local.sge(0, end.len());
    pair.post_and_expect(Op::Read(mr.at(len - end.len())), sge, Status::SUCCESS);
    assert_same_bytes(&pair.local.read(0, end.len()), &end);
    pair.post_and_expect(
        Op::Read(mr.at(len - end.len() + 1)),
        sge,
        Status::REM_ACCESS_ERR,
    );
    Ok(())
}

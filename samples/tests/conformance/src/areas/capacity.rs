// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Limits that are slow to reach: the most objects of each kind, and the longest message.

use super::{multicast::max_total_mcast_qp_attach, pages::Reserve, prelude::*};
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
fn in_use(rig: &Rig, kind: &str) -> Result<usize> {
    let output = Command::new("rdma")
        .args(["res", "show", &rig.context.name()])
        .output()?;
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout)?;
    let count = text
        .split_whitespace()
        .skip_while(|word| *word != kind)
        .nth(1);
    Ok(count.map_or(Ok(0), str::parse)?)
}

/// Makes objects until one is refused, which must be at `limit`. Traffic goes on meanwhile.
fn check_capacity<T>(
    rig: &Rig,
    kind: &str,
    limit: i32,
    create: impl Fn() -> ferro_verbs::Result<T>,
) -> Result {
    let limit = limit as usize;
    require(limit > 0, "the device has none")?;
    rig.require_affordable(limit)?;
    let link = rig.link()?;
    let mut others = in_use(rig, kind)?;
    if kind == "mr" {
        // A domain of the kernel's may hold a region that is not listed.
        others += in_use(rig, "pd")?;
    }
    let mut objects = Vec::new();
    let mut results = (0..=limit).map(|_| create().map(|object| objects.push(object)));
    refused(
        results.find(|result| result.is_err()).unwrap_or(Ok(())),
        ENOMEM,
    );
    let made = objects.len();
    assert!(
        made + others >= limit,
        "refused after {made} of {limit}, with {others} in use before"
    );

    link.check_alive();
    objects.swap_remove(made / 2);
    objects.push(create()?);
    refused(create(), ENOMEM);
    Ok(())
}

fn max_pd(rig: &Rig) -> Result {
    check_capacity(rig, "pd", rig.limits.max_pd, || rig.context.alloc_pd())
}

fn max_cq(rig: &Rig) -> Result {
    check_capacity(rig, "cq", rig.limits.max_cq, || rig.context.create_cq(1))
}

fn max_qp(rig: &Rig) -> Result {
    let cq = rig.context.create_cq(1)?;
    check_capacity(rig, "qp", rig.limits.max_qp, || {
        rig.pd.create_qp(QpInit::new(rig.kind, &cq, 1))
    })
}

fn max_srq(rig: &Rig) -> Result {
    check_capacity(rig, "srq", rig.limits.max_srq, || rig.pd.create_srq(1, 1))
}

fn max_mr(rig: &Rig) -> Result {
    let memory = Memory::new(1)?;
    check_capacity(rig, "mr", rig.limits.max_mr, || {
        rig.pd.register(&memory, FULL)
    })
}

fn max_mw(rig: &Rig) -> Result {
    check_capacity(rig, "mw", rig.limits.max_mw, || {
        rig.pd.alloc_mw(MwType::TYPE_1)
    })
}

fn max_ah(rig: &Rig) -> Result {
    check_capacity(rig, "ah", rig.limits.max_ah, || {
        rig.pd.create_ah(rig.address.loopback())
    })
}

/// The size of the pieces of [`vast`] memory.
const PIECE: usize = 1 << 20;

/// `len` bytes in three pieces of real memory: the first, the last, and one for all between.
fn vast(len: usize) -> Result<Memory> {
    let mut order = vec![1; len.div_ceil(PIECE)];
    order[0] = 0;
    order.pop();
    order.push(2);
    Ok(Memory::from_pieces(PIECE, &order)?)
}

fn max_msg_sz(rig: &Rig) -> Result {
    let port = rig.context.port(1)?;
    let len = port.max_msg_sz as usize;
    let link = rig.tuned(Setup::default(), |attr| attr.path_mtu = port.active_mtu)?;
    let (near, far) = (
        rig.pd.register(&vast(len)?, FULL)?,
        rig.pd.register(&vast(len)?, FULL)?,
    );
    let pieces = [0, PIECE, len - PIECE];
    link.receive_into(1, &[far.sge(0, len)])?;
    for (seed, op) in [
        (10, Op::Send),
        (20, Op::Write(far.at(0))),
        (30, Op::Read(far.at(0))),
    ] {
        let source = if let Op::Read(_) = op { &far } else { &near };
        for (seed, offset) in (seed..).zip(pieces) {
            source.write(offset, &pattern::bytes(PIECE, seed));
        }
        link.perform(op, near.sge(0, len), Status::SUCCESS);
        for offset in pieces {
            same_bytes(&far.read(offset, PIECE), &near.read(offset, PIECE));
        }
    }
    assert_eq!(succeed(&link.recv_cq, 1).byte_len, port.max_msg_sz);
    Ok(())
}

fn max_mr_size(rig: &Rig) -> Result {
    let len = usize::try_from(rig.limits.max_mr_size)?;
    rig.require_affordable(len / HUGE_PAGE)?;
    let _reserve = Reserve::add(2)?;
    // The page before the last is the only one that is not an alias of the first.
    let mut order = vec![0; len.div_ceil(HUGE_PAGE) - 1];
    order.extend([1, 0]);
    let memory = Memory::from_huge_pieces(&order)?;
    refused(
        rig.pd
            .register(&memory.slice(0, len + 1), Access::REMOTE_READ),
        EINVAL,
    );

    let end = pattern::bytes(9000, 1);
    memory.write(len - end.len(), &end);
    let (link, mr) = (
        rig.link()?,
        rig.pd
            .register(&memory.slice(0, len), Access::REMOTE_READ)?,
    );
    let sge = link.local.sge(0, end.len());
    link.perform(Op::Read(mr.at(len - end.len())), sge, Status::SUCCESS);
    same_bytes(&link.local.read(0, end.len()), &end);
    link.perform(
        Op::Read(mr.at(len - end.len() + 1)),
        sge,
        Status::REM_ACCESS_ERR,
    );
    Ok(())
}

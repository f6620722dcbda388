// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ibv_advise_mr`, huge pages, and the counts of `rdma statistic mr`.

use super::{diagnostics::printed, pages::HugePagePool, prelude::*};
use crate::rdma_tool::{numbers, rdma};
use ferro_verbs::process::Child;

tests! {
    counts_follow_the_pages,
    advice_saves_the_faults,
    in_the_background,
    can_be_killed,
    bad_advice,
    a_huge_page_is_one_fault,
}

const PAGES: u64 = 8;
const BYTES: usize = PAGES as usize * PAGE;

/// The pages that have been faulted in, invalidated and prefetched in the only ODP region.
fn counts() -> Result<[u64; 3]> {
    let text = rdma("statistic mr")?;
    assert_eq!(text.matches("page_prefetch").count(), 1, "{text}");
    Ok(numbers(
        &text,
        ["page_faults", "page_invalidations", "page_prefetch"],
    ))
}

fn paged_pair(dev: &Device, memory: &Memory) -> Result<QpPair> {
    dev.require_ferro()?;
    let mut pair = dev.pair()?;
    pair.remote = dev.on_demand(memory)?;
    Ok(pair)
}

/// The process does not touch the region.
fn access(pair: &QpPair, op: fn(Remote) -> Op<'static>, offset: usize, len: usize) {
    pair.post_and_expect(
        op(pair.remote.at(offset)),
        pair.local.sge(0, len),
        Status::SUCCESS,
    );
}

fn counts_follow_the_pages(dev: &Device) -> Result {
    let pair = paged_pair(dev, &Memory::sparse(BYTES)?)?;
    assert_eq!(counts()?, [0, 0, 0]);
    access(&pair, Op::Write, PAGE - 1, 2 * PAGE);
    access(&pair, Op::Read, 0, 3 * PAGE);
    pair.remote.slice(PAGE, 4 * PAGE).discard()?;
    assert_eq!(counts()?, [3, 2, 0]);
    Ok(())
}

fn advice_saves_the_faults(dev: &Device) -> Result {
    for (advice, op, prefetched) in [
        (Advice::Write, Op::Write as fn(_) -> _, PAGES),
        (Advice::Read, Op::Read, PAGES),
        (Advice::NoFault, Op::Write, 2),
    ] {
        let (_case, pair) = (Case::new(advice), paged_pair(dev, &Memory::sparse(BYTES)?)?);
        pair.remote.write(3 * PAGE - 1, &[1; 2]);
        let halves = [
            pair.remote.sge(0, BYTES / 2),
            pair.remote.sge(BYTES / 2 + 1, BYTES / 2 - 2),
        ];
        dev.pd.advise(advice, true, &halves)?;
        match advice {
            Advice::NoFault => access(&pair, op, 2 * PAGE, 2 * PAGE),
            _ => access(&pair, op, 0, BYTES),
        }
        assert_eq!(counts()?, [0, 0, prefetched]);
    }
    Ok(())
}

/// Regions may go while many prefetches of theirs are still waiting.
fn in_the_background(dev: &Device) -> Result {
    dev.require_ferro()?;
    let doomed = dev.on_demand(&Memory::sparse(64 * PAGE)?)?;
    for _ in 0..100 {
        dev.pd
            .advise(Advice::Write, false, &[doomed.sge(0, 64 * PAGE)])?;
    }
    drop(doomed);
    let pair = paged_pair(dev, &Memory::sparse(BYTES)?)?;
    dev.pd
        .advise(Advice::Write, false, &[pair.remote.sge(0, BYTES)])?;
    wait_for("the prefetch", || {
        (counts().unwrap()[2] == PAGES).then_some(())
    });
    Ok(())
}

/// The advice is for a terabyte in all.
fn can_be_killed(dev: &Device) -> Result {
    dev.require_ferro()?;
    let child = Child::fork(|| {
        let pd = Context::open(Some(&dev.context.name()))
            .unwrap()
            .alloc_pd()
            .unwrap();
        let mr = pd
            .register(&Memory::sparse(1 << 28).unwrap(), Access::ON_DEMAND)
            .unwrap();
        pd.advise(Advice::Read, true, &[mr.sge(0, 1 << 28); 4000])
            .is_err()
            .into()
    })?;
    let has_region = || rdma("statistic mr").unwrap().contains("page_prefetch");
    wait_for("the prefetch", || {
        (has_region() && counts().unwrap()[2] > 0).then_some(())
    });
    drop(child);
    assert!(!has_region());
    Ok(())
}

fn bad_advice(dev: &Device) -> Result {
    let text = printed(dev, true, |pair| {
        let (memory, other) = (
            Memory::sparse(BYTES)?,
            Context::open(Some(&dev.context.name()))?,
        );
        let (pd, other_pd) = (other.alloc_pd()?, other.alloc_pd()?);
        let mr = pd.register(&memory, Access::ON_DEMAND)?;
        let refused = |pd: &Pd, advice, sge, errno| {
            expect_errno(pd.advise(advice, true, &[mr.sge(0, PAGE), sge]), errno);
        };
        refused(&pd, Advice::Read, pair.local.sge(0, 1), ENOENT);
        refused(&other_pd, Advice::Read, mr.sge(0, 1), EPERM);
        refused(&pd, Advice::Write, mr.sge(0, 1), EPERM);
        refused(&pd, Advice::Read, mr.sge(BYTES, 1), EFAULT);
        assert_eq!(
            counts()?,
            [0, 0, 0],
            "a bad SGE is found before any page is fetched"
        );
        memory.slice(BYTES - PAGE, PAGE).protect(Protection::None)?;
        refused(&pd, Advice::Read, mr.sge(0, BYTES), EFAULT);
        Ok(pd.advise(Advice::NoFault, true, &[mr.sge(0, BYTES)])?)
    })?;
    for cause in ["IBV_ACCESS_ON_DEMAND", "another PD", "not all inside"] {
        assert!(text.contains(cause), "no {cause:?} in {text}");
    }
    Ok(())
}

fn a_huge_page_is_one_fault(dev: &Device) -> Result {
    const SMALL_PAGES: u64 = (HUGE_PAGE / PAGE) as u64;
    let _pool = HugePagePool::add(2)?;
    let transparent = Memory::new(3 * HUGE_PAGE)?;
    transparent.prefer_huge_pages()?;
    let gap = transparent.address().wrapping_neg() as usize % HUGE_PAGE;
    for memory in [Memory::huge(2)?, transparent.slice(gap, 2 * HUGE_PAGE)] {
        let pair = paged_pair(dev, &memory.slice(PAGE, 2 * HUGE_PAGE - PAGE))?;
        access(&pair, Op::Write, HUGE_PAGE / 2, 8);
        assert_eq!(counts()?[0], SMALL_PAGES - 1);
        pair.check_segments(Transfer::Write, &[(0, BYTES)], &[(HUGE_PAGE - 9000, BYTES)]);
        memory.slice(0, HUGE_PAGE).discard()?;
        assert_eq!(counts()?, [2 * SMALL_PAGES - 1, SMALL_PAGES - 1, 0]);
    }
    Ok(())
}

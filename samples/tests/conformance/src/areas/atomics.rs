// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Compare-and-swap, fetch-and-add, atomic write and flush.

use super::prelude::*;

tests! {
    compare_and_swap: RELIABLE,
    fetch_and_add: RELIABLE,
    contended_counter: RELIABLE,
    resent_add_counts_once: RELIABLE,
    misaligned: RELIABLE,
    needs_the_right: RELIABLE,
    result_needs_local_write: RELIABLE,
    atomic_write: RELIABLE,
    atomic_write_is_checked: RELIABLE,
    flush: RELIABLE,
    flush_needs_the_right: RELIABLE,
}

const VALUE: u64 = 0x0123_4567_89ab_cdef;

/// A link with [`VALUE`] in the second word of its remote buffer.
fn prepared(rig: &Rig, send_ops: SendOps) -> Result<Link> {
    require(rig.limits.atomic_cap != 0, "the device has no atomics")?;
    let link = rig.link_with(Setup {
        send_ops,
        depth: 64,
        ..Setup::default()
    })?;
    link.remote.write(8, &VALUE.to_ne_bytes());
    Ok(link)
}

#[track_caller]
fn expect_word(link: &Link, value: u64) {
    assert_eq!(
        [0, 8, 16].map(|offset| link.remote.read_u64(offset)),
        [0, value, 0]
    );
}

/// Expects `op` to return `before` and to leave `after`.
#[track_caller]
pub fn check_atomic(link: &Link, op: Op<'_>, before: u64, after: u64) {
    assert_eq!(
        link.perform(op, link.local.sge(0, 8), Status::SUCCESS)
            .byte_len,
        8
    );
    assert_eq!(link.local.read_u64(0), before);
    expect_word(link, after);
}

fn compare_and_swap(rig: &Rig) -> Result {
    let link = prepared(rig, SendOps::empty())?;
    let swap = |compare| Op::CompareSwap {
        at: link.remote.at(8),
        compare,
        swap: !VALUE,
    };
    for wrong in [VALUE ^ 1, VALUE ^ (1 << 63), VALUE.swap_bytes()] {
        check_atomic(&link, swap(wrong), VALUE, VALUE);
    }
    check_atomic(&link, swap(VALUE), VALUE, !VALUE);
    Ok(())
}

fn fetch_and_add(rig: &Rig) -> Result {
    let link = prepared(rig, SendOps::empty())?;
    let mut value = VALUE;
    for addend in [0, 1, 0xffff_ffff, u64::MAX, !VALUE] {
        let sum = value.wrapping_add(addend);
        check_atomic(&link, Op::FetchAdd(link.remote.at(8), addend), value, sum);
        value = sum;
    }
    Ok(())
}

/// Several queue pairs add to one word at once, and each value is fetched exactly once.
fn contended_counter(rig: &Rig) -> Result {
    const EACH: usize = 64;
    let links = (0..4)
        .map(|_| prepared(rig, SendOps::empty()))
        .collect::<Result<Vec<_>>>()?;
    let counter = links[0].remote.at(8);
    for link in &links {
        let add = |slot| link.wr(Op::FetchAdd(counter, 1), link.local.sge(slot * 8, 8));
        link.post(&Vec::from_iter((0..EACH).map(add)))?;
    }
    let mut fetched = Vec::new();
    for (link, slot) in links
        .iter()
        .flat_map(|link| (0..EACH).map(move |slot| (link, slot)))
    {
        succeed(&link.send_cq, 0);
        fetched.push(link.local.read_u64(slot * 8));
    }
    fetched.sort_unstable();
    let end = VALUE + fetched.len() as u64;
    assert_eq!(fetched, Vec::from_iter(VALUE..end));
    expect_word(&links[0], end);
    Ok(())
}

/// A requester that starts again at the same PSN looks like one whose reply was lost.
fn resent_add_counts_once(rig: &Rig) -> Result {
    let link = prepared(rig, SendOps::empty())?;
    let add = Op::FetchAdd(link.remote.at(8), 1);
    check_atomic(&link, add, VALUE, VALUE + 1);
    link.requester.set_state(State::RESET)?;
    link.requester.bring_up(link.requester_attr(), State::RTS)?;
    link.local.write(0, &[0; 8]);
    check_atomic(&link, add, VALUE, VALUE + 1);
    check_atomic(&link, add, VALUE + 1, VALUE + 2);
    Ok(())
}

fn misaligned(rig: &Rig) -> Result {
    let link = prepared(rig, SendOps::empty())?;
    link.expect_rejected(
        Op::FetchAdd(link.remote.at(12), 1),
        link.local.sge(0, 8),
        Status::REM_INV_REQ_ERR,
    );
    expect_word(&link, VALUE);
    Ok(())
}

fn needs_the_right(rig: &Rig) -> Result {
    let link = prepared(rig, SendOps::empty())?;
    let closed = rig
        .pd
        .register(&link.remote, FULL - Access::REMOTE_ATOMIC)?;
    let short = rig.pd.register(&link.remote.slice(0, 15), FULL)?;
    for at in [closed.at(8), short.at(8)] {
        link.perform(
            Op::FetchAdd(at, 1),
            link.local.sge(0, 8),
            Status::REM_ACCESS_ERR,
        );
        expect_word(&link, VALUE);
        link.reconnect()?;
    }
    Ok(())
}

fn result_needs_local_write(rig: &Rig) -> Result {
    let link = prepared(rig, SendOps::empty())?;
    let read_only = rig.pd.register(&link.local, Access::empty())?;
    link.perform(
        Op::FetchAdd(link.remote.at(8), 1),
        read_only.sge(0, 8),
        Status::LOC_PROT_ERR,
    );
    assert_eq!(link.local.read_u64(0), 0);
    Ok(())
}

fn atomic_write(rig: &Rig) -> Result {
    let link = prepared(rig, SendOps::ATOMIC_WRITE)?;
    link.perform(
        Op::AtomicWrite(link.remote.at(8), !VALUE),
        vec![],
        Status::SUCCESS,
    );
    expect_word(&link, !VALUE);
    Ok(())
}

fn atomic_write_is_checked(rig: &Rig) -> Result {
    let link = prepared(rig, SendOps::ATOMIC_WRITE)?;
    let closed = rig
        .pd
        .register(&link.remote, Access::LOCAL_WRITE | Access::REMOTE_READ)?;
    for (at, status) in [
        (closed.at(8), Status::REM_ACCESS_ERR),
        (link.remote.at(12), Status::REM_INV_REQ_ERR),
    ] {
        link.perform(Op::AtomicWrite(at, 1), vec![], status);
        expect_word(&link, VALUE);
        link.reconnect()?;
    }
    Ok(())
}

/// A link whose queue pairs allow flushes, and a region over its remote buffer that does too.
fn flushable(rig: &Rig) -> Result<(Link, Mr)> {
    let setup = Setup {
        send_ops: SendOps::FLUSH | SendOps::RDMA_WRITE,
        ..Setup::default()
    };
    let link = rig.tuned(setup, |attr| attr.access |= Access::FLUSH_GLOBAL)?;
    let region = rig.optional(rig.pd.register(&link.remote, FULL | Access::FLUSH_GLOBAL))?;
    Ok((link, region))
}

fn flush(rig: &Rig) -> Result {
    let (link, region) = flushable(rig)?;
    for whole_region in [false, true] {
        let (source, at) = (rig.region(9000, FULL)?, region.at(0));
        link.post(&[link.wr(Op::Write(at), source.sge(0, 9000)).unsignalled()])?;
        link.perform(
            Op::Flush {
                at,
                len: 9000,
                whole_region,
            },
            vec![],
            Status::SUCCESS,
        );
        same_bytes(&region.read(0, 9000), &source.to_vec());
    }
    Ok(())
}

fn flush_needs_the_right(rig: &Rig) -> Result {
    let (link, region) = flushable(rig)?;
    for at in [link.remote.at(0), region.at(region.size() - 7)] {
        link.perform(
            Op::Flush {
                at,
                len: 8,
                whole_region: false,
            },
            vec![],
            Status::REM_ACCESS_ERR,
        );
        link.reconnect()?;
    }
    Ok(())
}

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

/// A QP pair with [`VALUE`] in the second word of its remote buffer.
fn atomic_pair(dev: &Device, send_ops: SendOps) -> Result<QpPair> {
    require(dev.limits.atomic_cap != 0, "the device has no atomics")?;
    let pair = dev.pair_with(Setup {
        send_ops,
        depth: 64,
        ..Setup::default()
    })?;
    pair.remote.write(8, &VALUE.to_ne_bytes());
    Ok(pair)
}

#[track_caller]
fn expect_word(pair: &QpPair, value: u64) {
    assert_eq!(
        [0, 8, 16].map(|offset| pair.remote.read_u64(offset)),
        [0, value, 0]
    );
}

/// Expects `op` to return `before` and to leave `after`.
#[track_caller]
pub fn check_atomic(pair: &QpPair, op: Op<'_>, before: u64, after: u64) {
    assert_eq!(
        pair.post_and_expect(op, pair.local.sge(0, 8), Status::SUCCESS)
            .byte_len,
        8
    );
    assert_eq!(pair.local.read_u64(0), before);
    expect_word(pair, after);
}

fn compare_and_swap(dev: &Device) -> Result {
    let pair = atomic_pair(dev, SendOps::empty())?;
    let swap = |compare| Op::CompareSwap {
        at: pair.remote.at(8),
        compare,
        swap: !VALUE,
    };
    for wrong in [VALUE ^ 1, VALUE ^ (1 << 63), VALUE.swap_bytes()] {
        check_atomic(&pair, swap(wrong), VALUE, VALUE);
    }
    check_atomic(&pair, swap(VALUE), VALUE, !VALUE);
    Ok(())
}

fn fetch_and_add(dev: &Device) -> Result {
    let pair = atomic_pair(dev, SendOps::empty())?;
    let mut value = VALUE;
    for addend in [0, 1, 0xffff_ffff, u64::MAX, !VALUE] {
        let sum = value.wrapping_add(addend);
        check_atomic(&pair, Op::FetchAdd(pair.remote.at(8), addend), value, sum);
        value = sum;
    }
    Ok(())
}

/// Several QPs add to one word at once, and each value is fetched exactly once.
fn contended_counter(dev: &Device) -> Result {
    const EACH: usize = 64;
    let pairs = (0..4)
        .map(|_| atomic_pair(dev, SendOps::empty()))
        .collect::<Result<Vec<_>>>()?;
    let counter = pairs[0].remote.at(8);
    for pair in &pairs {
        let add = |slot| pair.wr(Op::FetchAdd(counter, 1), pair.local.sge(slot * 8, 8));
        pair.post(&Vec::from_iter((0..EACH).map(add)))?;
    }
    let mut fetched = Vec::new();
    for (pair, slot) in pairs
        .iter()
        .flat_map(|pair| (0..EACH).map(move |slot| (pair, slot)))
    {
        expect_success(&pair.send_cq, 0);
        fetched.push(pair.local.read_u64(slot * 8));
    }
    fetched.sort_unstable();
    let end = VALUE + fetched.len() as u64;
    assert_eq!(fetched, Vec::from_iter(VALUE..end));
    expect_word(&pairs[0], end);
    Ok(())
}

/// A requester that restarts at the same PSN looks like one that retransmits after a lost ACK.
fn resent_add_counts_once(dev: &Device) -> Result {
    let pair = atomic_pair(dev, SendOps::empty())?;
    let add = Op::FetchAdd(pair.remote.at(8), 1);
    check_atomic(&pair, add, VALUE, VALUE + 1);
    pair.requester.set_state(State::RESET)?;
    pair.requester.bring_up(pair.requester_attr(), State::RTS)?;
    pair.local.write(0, &[0; 8]);
    check_atomic(&pair, add, VALUE, VALUE + 1);
    check_atomic(&pair, add, VALUE + 1, VALUE + 2);
    Ok(())
}

fn misaligned(dev: &Device) -> Result {
    let pair = atomic_pair(dev, SendOps::empty())?;
    pair.expect_rejected(
        Op::FetchAdd(pair.remote.at(12), 1),
        pair.local.sge(0, 8),
        Status::REM_INV_REQ_ERR,
    );
    expect_word(&pair, VALUE);
    Ok(())
}

fn needs_the_right(dev: &Device) -> Result {
    let pair = atomic_pair(dev, SendOps::empty())?;
    let closed = dev
        .pd
        .register(&pair.remote, FULL_ACCESS - Access::REMOTE_ATOMIC)?;
    let short = dev.pd.register(&pair.remote.slice(0, 15), FULL_ACCESS)?;
    for at in [closed.at(8), short.at(8)] {
        pair.post_and_expect(
            Op::FetchAdd(at, 1),
            pair.local.sge(0, 8),
            Status::REM_ACCESS_ERR,
        );
        expect_word(&pair, VALUE);
        pair.reconnect()?;
    }
    Ok(())
}

fn result_needs_local_write(dev: &Device) -> Result {
    let pair = atomic_pair(dev, SendOps::empty())?;
    let read_only = dev.pd.register(&pair.local, Access::empty())?;
    pair.post_and_expect(
        Op::FetchAdd(pair.remote.at(8), 1),
        read_only.sge(0, 8),
        Status::LOC_PROT_ERR,
    );
    assert_eq!(pair.local.read_u64(0), 0);
    Ok(())
}

fn atomic_write(dev: &Device) -> Result {
    let pair = atomic_pair(dev, SendOps::ATOMIC_WRITE)?;
    pair.post_and_expect(
        Op::AtomicWrite(pair.remote.at(8), !VALUE),
        vec![],
        Status::SUCCESS,
    );
    expect_word(&pair, !VALUE);
    Ok(())
}

fn atomic_write_is_checked(dev: &Device) -> Result {
    let pair = atomic_pair(dev, SendOps::ATOMIC_WRITE)?;
    let closed = dev
        .pd
        .register(&pair.remote, Access::LOCAL_WRITE | Access::REMOTE_READ)?;
    for (at, status) in [
        (closed.at(8), Status::REM_ACCESS_ERR),
        (pair.remote.at(12), Status::REM_INV_REQ_ERR),
    ] {
        pair.post_and_expect(Op::AtomicWrite(at, 1), vec![], status);
        expect_word(&pair, VALUE);
        pair.reconnect()?;
    }
    Ok(())
}

/// A QP pair that allows FLUSH, and an MR over its remote buffer that allows it too.
fn flush_pair(dev: &Device) -> Result<(QpPair, Mr)> {
    let setup = Setup {
        send_ops: SendOps::FLUSH | SendOps::RDMA_WRITE,
        ..Setup::default()
    };
    let pair = dev.pair_with_attr(setup, |attr| attr.access |= Access::FLUSH_GLOBAL)?;
    let region = dev.skip_if_unsupported(
        dev.pd
            .register(&pair.remote, FULL_ACCESS | Access::FLUSH_GLOBAL),
    )?;
    Ok((pair, region))
}

fn flush(dev: &Device) -> Result {
    let (pair, region) = flush_pair(dev)?;
    for whole_region in [false, true] {
        let (source, at) = (dev.region(9000, FULL_ACCESS)?, region.at(0));
        pair.post(&[pair.wr(Op::Write(at), source.sge(0, 9000)).unsignalled()])?;
        pair.post_and_expect(
            Op::Flush {
                at,
                len: 9000,
                whole_region,
            },
            vec![],
            Status::SUCCESS,
        );
        assert_same_bytes(&region.read(0, 9000), &source.to_vec());
    }
    Ok(())
}

fn flush_needs_the_right(dev: &Device) -> Result {
    let (pair, region) = flush_pair(dev)?;
    for at in [pair.remote.at(0), region.at(region.size() - 7)] {
        pair.post_and_expect(
            Op::Flush {
                at,
                len: 8,
                whole_region: false,
            },
            vec![],
            Status::REM_ACCESS_ERR,
        );
        pair.reconnect()?;
    }
    Ok(())
}

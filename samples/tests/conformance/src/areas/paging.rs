// SPDX-License-Identifier: GPL-2.0 OR MIT

//! On-demand paging: faults, the ways in which pages are taken, and bad addresses.

use super::prelude::*;
use ferro_verbs::process::Child;
use std::{
    fs,
    io::{Read, Write},
    os::unix::net::UnixStream,
};

tests! {
    advertised,
    explicit: RELIABLE,
    implicit: RELIABLE,
    shared_receive_queue,
    atomics_and_flushes: RELIABLE,
    datagrams: UD,
    nothing_is_pinned,
    taken_pages_are_left_alone,
    fork_copies_on_write,
    bad_addresses: RELIABLE,
    bad_implicit_addresses,
    iovas_and_windows,
    reregistration,
}

/// It crosses a multiple of 2 MiB now and then, and has several packets.
const BYTES: usize = 96 << 10;

fn setup() -> Setup {
    Setup {
        sges: 2,
        ..Setup::default()
    }
}

fn implicit_over(dev: &Device, memory: &Memory) -> Result<Mr> {
    dev.require_odp()?;
    // SAFETY: These tests name only parts of a `Memory`, and addresses that no process can map.
    dev.skip_if_unsupported(unsafe { dev.pd.register_implicit(memory, FULL_ACCESS) })
}

fn advertised(dev: &Device) -> Result {
    dev.require_ferro()?;
    let attr = dev.context.query()?;
    let each = attr.odp_caps.per_transport_caps;
    assert_eq!(attr.odp_caps.general_caps, 0b11, "explicit and implicit");
    let found = [
        each.rc_odp_caps,
        attr.xrc_odp_caps,
        each.ud_odp_caps,
        each.uc_odp_caps,
    ];
    assert_eq!(found, [0xff, 0xfd, 0x23, 0]);
    Ok(())
}

/// Each transfer has new regions, so that it faults at both ends.
fn check_transfers(mut pair: QpPair, register: impl Fn(&Memory) -> Result<Mr>) -> Result {
    for &transfer in pair.transfers() {
        pair.local = register(&Memory::sparse(BYTES)?)?;
        pair.remote = register(&Memory::sparse(BYTES)?)?;
        pair.check_segments(transfer, &[(PAGE - 1, 2)], &[(9 * PAGE - 1, 2)]);
        let local = [(50_000, 40_000), (100, 30_000)];
        pair.check_segments(transfer, &local, &[(7, 70_000)]);
    }
    Ok(())
}

fn explicit(dev: &Device) -> Result {
    check_transfers(dev.pair_with(setup())?, |memory| dev.on_demand(memory))
}

fn implicit(dev: &Device) -> Result {
    check_transfers(dev.pair_with(setup())?, |memory| implicit_over(dev, memory))
}

fn shared_receive_queue(dev: &Device) -> Result {
    let pair = dev.pair_with(Setup {
        srq: true,
        ..setup()
    })?;
    check_transfers(pair, |memory| dev.on_demand(memory))
}

/// No page has been touched before the device needs it.
fn atomics_and_flushes(dev: &Device) -> Result {
    let send_ops = SendOps::ATOMIC_FETCH_AND_ADD
        | SendOps::ATOMIC_CMP_AND_SWP
        | SendOps::ATOMIC_WRITE
        | SendOps::FLUSH;
    let pair = dev.pair_with(Setup {
        send_ops,
        ..Setup::default()
    })?;
    let access = FULL_ACCESS | Access::FLUSH_GLOBAL | Access::ON_DEMAND;
    let (results, words) = (
        dev.on_demand(&Memory::sparse(BYTES)?)?,
        Memory::sparse(BYTES)?,
    );
    let words = dev.pd.register(&words, access)?;
    let succeed = |op, sges: Vec<Sge>| pair.post_and_expect(op, sges, Status::SUCCESS);
    for page in [0, 1] {
        succeed(
            Op::FetchAdd(words.at(0), 5),
            vec![results.sge(page * PAGE, 8)],
        );
    }
    let at = words.at(PAGE);
    succeed(
        Op::CompareSwap {
            at,
            compare: 0,
            swap: 7,
        },
        vec![results.sge(3 * PAGE - 4, 8)],
    );
    succeed(Op::AtomicWrite(words.at(2 * PAGE), 9), vec![]);
    succeed(
        Op::Flush {
            at: words.at(3 * PAGE),
            len: PAGE,
            whole_region: false,
        },
        vec![],
    );
    assert_eq!(
        [0, 1, 2].map(|page| words.read_u64(page * PAGE)),
        [10, 7, 9]
    );
    assert_eq!([0, PAGE].map(|offset| results.read_u64(offset)), [0, 5]);
    Ok(())
}

/// A sender waits for its pages. A receiver cannot, so it loses datagrams until it has its own.
fn datagrams(dev: &Device) -> Result {
    for srq in [false, true] {
        let mut pair = dev.pair_with(Setup {
            srq,
            ..Setup::default()
        })?;
        pair.local = dev.on_demand(&Memory::sparse(BYTES)?)?;
        pair.check_segments(Transfer::Send, &[(PAGE - 1, 1000)], &[(0, 1000)]);
        pair.remote = dev.on_demand(&Memory::sparse(BYTES)?)?;
        pair.local.write(0, &pattern::bytes(1000, 1));
        pair.receive_into(1, &[pair.remote.sge(PAGE - 500, 1000)])?;
        let mut sent = 0;
        let wc = wait_for("a datagram", || {
            pair.send(1000);
            sent += 1;
            pair.recv_cq.poll().unwrap()
        });
        assert!(
            wc.status == Status::SUCCESS && sent > 1,
            "{wc:?} after {sent}"
        );
        assert_same_bytes(
            &pair.remote.read(PAGE - 500, 1000),
            &pair.local.read(0, 1000),
        );
    }
    Ok(())
}

fn nothing_is_pinned(dev: &Device) -> Result {
    let pinned = || -> Result<_> {
        let status = fs::read_to_string("/proc/self/status")?;
        Ok(status
            .lines()
            .find(|line| line.starts_with("VmPin:"))
            .ok_or("no VmPin")?
            .to_owned())
    };
    let (mut pair, len) = (dev.pair()?, 1 << 40);
    let (_kept, before) = (
        std::mem::replace(&mut pair.remote, dev.on_demand(&Memory::new(PAGE)?)?),
        pinned()?,
    );
    pair.remote = dev.on_demand(&Memory::sparse(len)?)?;
    for offset in [0, len / 2 - 100, len - 333] {
        pair.check_segments(Transfer::Write, &[(0, 333)], &[(offset, 333)]);
    }
    assert_eq!(pinned()?, before);
    Ok(())
}

fn taken_pages_are_left_alone(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    pair.remote = dev.on_demand(&Memory::sparse(3 * PAGE)?)?;
    let middle = pair.remote.slice(PAGE, PAGE);
    let read_middle = || {
        let read = Op::Read(pair.remote.at(PAGE));
        pair.post_and_expect(read, pair.local.sge(0, PAGE), Status::SUCCESS);
        pair.local.read(0, PAGE)
    };
    pair.check(Transfer::Write, 3 * PAGE);
    middle.discard()?;
    assert_same_bytes(&read_middle(), &[0; PAGE]);

    // The device now has the page of zeros, which the process's write replaces.
    pair.check(Transfer::Read, 3 * PAGE);
    pair.check(Transfer::Write, 3 * PAGE);
    let before = middle.to_vec();
    let moved = middle.move_away()?;
    pair.check(Transfer::Write, 3 * PAGE);
    assert_same_bytes(&moved.to_vec(), &before);

    let before = middle.to_vec();
    middle.protect(Protection::Read)?;
    assert_same_bytes(&read_middle(), &before);
    let write = Op::Write(pair.remote.at(PAGE));
    pair.post_and_expect(
        write,
        pair.local.sge(PAGE / 2, PAGE),
        Status::REM_ACCESS_ERR,
    );
    assert_same_bytes(&middle.to_vec(), &before);
    middle.protect(Protection::ReadWrite)?;
    pair.reconnect()?;
    pair.check(Transfer::Write, 3 * PAGE);
    Ok(())
}

/// After a fork it is the device's write, and not the parent's, that makes the copy.
fn fork_copies_on_write(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    pair.remote = dev.on_demand(&Memory::sparse(PAGE)?)?;
    pair.check(Transfer::Write, PAGE);
    let (before, new) = (pair.remote.to_vec(), pattern::bytes(PAGE, 99));
    let (mut ours, mut theirs) = UnixStream::pair()?;
    let mut child = Child::fork(|| {
        theirs.read_exact(&mut [0]).unwrap();
        u8::from(pair.remote.to_vec() != before)
    })?;
    pair.local.write(0, &new);
    pair.post_and_expect(
        Op::Write(pair.remote.at(0)),
        pair.local.sge(0, PAGE),
        Status::SUCCESS,
    );
    assert_same_bytes(&pair.remote.to_vec(), &new);
    ours.write_all(&[0])?;
    let status = child.wait(deadline())?;
    assert!(
        status.is_some_and(|status| status.success()),
        "the child saw the write"
    );
    Ok(())
}

/// The second page is the bad one, so each transfer has begun by then.
fn bad_addresses(dev: &Device) -> Result {
    let (pair, bad) = (dev.pair()?, dev.on_demand(&Memory::sparse(2 * PAGE)?)?);
    bad.slice(PAGE, PAGE).protect(Protection::None)?;
    let (good, whole) = (pair.local.sge(0, 2 * PAGE), bad.sge(0, 2 * PAGE));
    for (op, sge, status) in [
        (Op::Write(pair.remote.at(0)), whole, Status::LOC_PROT_ERR),
        (Op::Read(pair.remote.at(0)), whole, Status::LOC_PROT_ERR),
        (
            Op::FetchAdd(pair.remote.at(0), 1),
            bad.sge(PAGE, 8),
            Status::LOC_PROT_ERR,
        ),
        (Op::Write(bad.at(0)), good, Status::REM_ACCESS_ERR),
        (Op::Read(bad.at(0)), good, Status::REM_ACCESS_ERR),
        (
            Op::FetchAdd(bad.at(PAGE), 1),
            pair.local.sge(0, 8),
            Status::REM_ACCESS_ERR,
        ),
    ] {
        let _case = Case::new((op.completes_as(), status));
        pair.post_and_expect(op, sge, status);
        pair.reconnect()?;
    }
    pair.receive_into(1, &[whole])?;
    pair.post_and_expect(Op::Send, good, Status::REM_OP_ERR);
    expect(&pair.recv_cq, 1, Status::LOC_PROT_ERR);

    // A bad page is no obstacle to a receive that does not reach it.
    pair.reconnect()?;
    bad.discard()?;
    pair.receive_into(2, &[whole])?;
    pair.send(PAGE);
    expect_success(&pair.recv_cq, 2);
    Ok(())
}

fn bad_implicit_addresses(dev: &Device) -> Result {
    let (pair, all) = (dev.pair()?, implicit_over(dev, &Memory::new(PAGE)?)?);
    let kernel = 0xffff_8880_0000_0000;
    for addr in [0, 1 << 60, kernel, u64::MAX - 9] {
        let _case = Case::new(addr);
        let read = Op::Read(Remote { addr, ..all.at(0) });
        pair.post_and_expect(read, pair.local.sge(0, 8), Status::REM_ACCESS_ERR);
        pair.reconnect()?;
    }
    Ok(())
}

fn iovas_and_windows(dev: &Device) -> Result {
    dev.require_odp()?;
    let (mut pair, memory) = (
        dev.pair()?,
        Memory::sparse(BYTES)?.slice(PAGE + 8, 5 * PAGE),
    );
    let access = FULL_ACCESS | Access::ON_DEMAND | Access::MW_BIND;
    pair.remote = dev.pd.register_at(&memory, (1 << 63) + 8, access)?;
    pair.check(Transfer::Write, 5 * PAGE);

    let (region, window) = (
        dev.pd.register(&memory, access)?,
        dev.pd.alloc_mw(MwType::TYPE_1)?,
    );
    let binding = Binding {
        mr: &region,
        offset: 3 * PAGE,
        len: PAGE,
        access: REMOTE_ACCESS,
    };
    pair.responder.bind(1, &window, binding)?;
    expect_success(&pair.recv_cq, 1);
    let through = Remote {
        rkey: window.rkey(),
        ..region.at(3 * PAGE)
    };
    let write = || {
        memory.write(3 * PAGE, &[0; PAGE]);
        pair.post_and_expect(Op::Write(through), pair.local.sge(0, PAGE), Status::SUCCESS);
        assert_same_bytes(&memory.read(3 * PAGE, PAGE), &pair.local.read(0, PAGE));
    };
    write();
    // A region that could not be deregistered goes on following its pages.
    let mut region = region.deregister().expect_err("a window is bound");
    let read_only = Access::ON_DEMAND | Access::REMOTE_READ;
    expect_errno(region.reregister(None, None, Some(read_only)), EBUSY);
    let _old = memory.slice(3 * PAGE - 8, PAGE).move_away()?;
    write();
    drop((window, region));
    Ok(())
}

fn reregistration(dev: &Device) -> Result {
    let (mut pair, on_demand) = (dev.pair()?, FULL_ACCESS | Access::ON_DEMAND);
    dev.require_ferro()?;
    expect_errno(pair.remote.reregister(None, None, Some(on_demand)), EINVAL);
    pair.remote
        .reregister(None, Some(&Memory::sparse(1 << 40)?), Some(on_demand))?;
    pair.check_traffic();
    pair.remote
        .reregister(None, Some(&Memory::sparse(BYTES)?), None)?;
    pair.check_traffic();
    pair.remote
        .reregister(None, None, Some(Access::REMOTE_READ | Access::ON_DEMAND))?;
    pair.check(Transfer::Read, 333);
    let write = Op::Write(pair.remote.at(0));
    pair.post_and_expect(write, pair.local.sge(0, 8), Status::REM_ACCESS_ERR);
    pair.reconnect()?;
    pair.remote.reregister(None, None, Some(FULL_ACCESS))?;
    pair.check_traffic();
    Ok(())
}

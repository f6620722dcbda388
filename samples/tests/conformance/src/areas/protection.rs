// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Keys, ranges, PDs and access flags are checked, and each end gets the right status.

use super::prelude::*;

tests! {
    source_key: RELIABLE,
    read_destination: RELIABLE,
    write_target: RELIABLE,
    read_source: RELIABLE,
    receive_buffer: RELIABLE,
    receive_too_short: RELIABLE,
    write_with_immediate_target,
    qp_access_flags: RELIABLE,
    address_wraps: RELIABLE,
    remote_rights_need_local_write,
}

const LEN: usize = 3000;

/// The ways in which a key can fail to cover a transfer of [`LEN`] bytes.
#[derive(Clone, Copy, Debug)]
enum Violation {
    WrongTag,
    Deregistered,
    OtherPd,
    OneBefore,
    OnePast,
    Lacks(Access),
}

const VIOLATIONS: [Violation; 5] = [
    Violation::WrongTag,
    Violation::Deregistered,
    Violation::OtherPd,
    Violation::OneBefore,
    Violation::OnePast,
];

/// An SGE and a remote address whose key has a [`Violation`].
struct BadKey {
    sge: Sge,
    at: Remote,
    _mr: Option<Mr>,
}

impl BadKey {
    fn new(dev: &Device, memory: &Memory, violation: Violation) -> Result<Self> {
        let pd = match violation {
            Violation::OtherPd => dev.context.alloc_pd()?,
            _ => dev.pd.clone(),
        };
        let access = match violation {
            Violation::Lacks(Access::LOCAL_WRITE) => Access::REMOTE_READ,
            Violation::Lacks(right) => FULL_ACCESS - right,
            _ => FULL_ACCESS,
        };
        let mr = pd.register(&memory.slice(64, LEN), access)?;
        let offset = match violation {
            Violation::OneBefore => usize::MAX,
            Violation::OnePast => 1,
            _ => 0,
        };
        let (mut sge, mut at) = (mr.sge(offset, LEN), mr.at(offset));
        if let Violation::WrongTag = violation {
            sge.lkey ^= 0x55;
            at.rkey ^= 0x55;
        }
        let _mr = (!matches!(violation, Violation::Deregistered)).then_some(mr);
        Ok(Self { sge, at, _mr })
    }
}

/// Runs `attempt` on a fresh connection for each violation. Nothing outside the MR may change.
fn for_each_violation(
    dev: &Device,
    right: Option<Access>,
    attempt: impl Fn(&QpPair, &BadKey) -> Result,
) -> Result {
    let pair = dev.pair()?;
    pair.local.write(0, &pattern::bytes(LEN, 1));
    pair.remote.write(0, &pattern::bytes(LEN, 2));
    for violation in VIOLATIONS.into_iter().chain(right.map(Violation::Lacks)) {
        let _case = Case::new(violation);
        let memory = Memory::new(PAGE)?;
        attempt(&pair, &BadKey::new(dev, &memory, violation)?)?;
        let mut bytes = memory.to_vec();
        if let Violation::OnePast = violation {
            // A device may place the packets that do fit.
            bytes.drain(64..64 + LEN);
        }
        assert_same_bytes(&bytes, &vec![0; bytes.len()]);
        assert_same_bytes(&pair.local.read(0, LEN), &pattern::bytes(LEN, 1));
        pair.reconnect()?;
    }
    pair.check_traffic();
    Ok(())
}

fn source_key(dev: &Device) -> Result {
    for_each_violation(dev, None, |pair, bad| {
        pair.post_and_expect(Op::Write(pair.remote.at(0)), bad.sge, Status::LOC_PROT_ERR);
        pair.expect_states(State::ERR, State::RTS);
        Ok(())
    })
}

fn read_destination(dev: &Device) -> Result {
    for_each_violation(dev, Some(Access::LOCAL_WRITE), |pair, bad| {
        pair.post_and_expect(Op::Read(pair.remote.at(0)), bad.sge, Status::LOC_PROT_ERR);
        pair.expect_states(State::ERR, State::RTS);
        Ok(())
    })
}

fn check_remote_access(dev: &Device, right: Access, op: fn(Remote) -> Op<'static>) -> Result {
    for_each_violation(dev, Some(right), |pair, bad| {
        pair.post_and_expect(op(bad.at), pair.local.sge(0, LEN), Status::REM_ACCESS_ERR);
        Ok(())
    })
}

fn write_target(dev: &Device) -> Result {
    check_remote_access(dev, Access::REMOTE_WRITE, Op::Write)
}

fn read_source(dev: &Device) -> Result {
    check_remote_access(dev, Access::REMOTE_READ, Op::Read)
}

fn receive_buffer(dev: &Device) -> Result {
    for_each_violation(dev, Some(Access::LOCAL_WRITE), |pair, bad| {
        pair.receive_into(1, &[bad.sge])?;
        pair.post_and_expect(Op::Send, pair.local.sge(0, LEN), Status::REM_OP_ERR);
        expect(&pair.recv_cq, 1, Status::LOC_PROT_ERR);
        Ok(())
    })
}

fn receive_too_short(dev: &Device) -> Result {
    let pair = dev.pair()?;
    pair.local.write(0, &[0xff; LEN]);
    for room in [0, 100, 1024, LEN - 1] {
        let _case = Case::new(room);
        pair.receive_into(1, &[pair.remote.sge(0, room)])?;
        pair.post_and_expect(
            Op::Send,
            pair.local.sge(0, room + 1),
            Status::REM_INV_REQ_ERR,
        );
        expect(&pair.recv_cq, 1, Status::LOC_LEN_ERR);
        assert_same_bytes(&pair.remote.read(room, 8), &[0; 8]);
        pair.reconnect()?;
    }
    Ok(())
}

/// A single-packet write has consumed its receive WR by the time its rkey is checked.
fn write_with_immediate_target(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let closed = dev.region(8, Access::LOCAL_WRITE)?;
    pair.receive(1)?;
    pair.post_and_expect(
        Op::WriteImm(closed.at(0), 7),
        pair.local.sge(0, 8),
        Status::REM_ACCESS_ERR,
    );
    expect(&pair.recv_cq, 1, Status::LOC_ACCESS_ERR);
    Ok(())
}

/// An operation that the responder's QP does not allow is an invalid request, whatever the key.
fn qp_access_flags(dev: &Device) -> Result {
    let source = dev.region(8, FULL_ACCESS)?;
    for right in REMOTE_ACCESS {
        let _case = Case::new(right);
        let pair = dev.pair_with_attr(Setup::default(), |attr| attr.access -= right)?;
        let at = pair.remote.at(0);
        let (allowed, op) = match right {
            Access::REMOTE_WRITE => (Transfer::Read, Op::Write(at)),
            Access::REMOTE_READ => (Transfer::Write, Op::Read(at)),
            _ => (Transfer::Write, Op::FetchAdd(at, 1)),
        };
        pair.check(allowed, 100);
        let before = (source.to_vec(), pair.remote.read(0, 8));
        pair.post_and_expect(op, source.sge(0, 8), Status::REM_INV_REQ_ERR);
        assert_eq!((source.to_vec(), pair.remote.read(0, 8)), before);
    }
    Ok(())
}

/// The end of the range wraps past 2^64 to an address below the region's end.
fn address_wraps(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let (addr, at, sge) = (u64::MAX - 7, pair.remote.at(0), pair.local.sge(0, 16));
    for (op, sge, status) in [
        (
            Op::Write(Remote { addr, ..at }),
            sge,
            Status::REM_ACCESS_ERR,
        ),
        (Op::Read(Remote { addr, ..at }), sge, Status::REM_ACCESS_ERR),
        (Op::Write(at), Sge { addr, ..sge }, Status::LOC_PROT_ERR),
    ] {
        pair.post_and_expect(op, sge, status);
        pair.reconnect()?;
    }
    Ok(())
}

fn remote_rights_need_local_write(dev: &Device) -> Result {
    let memory = Memory::new(PAGE)?;
    expect_errno(dev.pd.register(&memory, Access::REMOTE_WRITE), EINVAL);
    expect_errno(dev.pd.register(&memory, Access::REMOTE_ATOMIC), EINVAL);
    Ok(())
}

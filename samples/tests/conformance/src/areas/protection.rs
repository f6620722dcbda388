// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Keys, ranges, domains and rights are checked, and each end learns of a failure as it should.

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
enum Fault {
    WrongTag,
    Deregistered,
    OtherPd,
    OneBefore,
    OnePast,
    Lacks(Access),
}

const FAULTS: [Fault; 5] = [
    Fault::WrongTag,
    Fault::Deregistered,
    Fault::OtherPd,
    Fault::OneBefore,
    Fault::OnePast,
];

/// Memory that a faulty key names.
struct Trap {
    sge: Sge,
    at: Remote,
    _mr: Option<Mr>,
}

impl Trap {
    fn new(rig: &Rig, memory: &Memory, fault: Fault) -> Result<Self> {
        let pd = match fault {
            Fault::OtherPd => rig.context.alloc_pd()?,
            _ => rig.pd.clone(),
        };
        let access = match fault {
            Fault::Lacks(Access::LOCAL_WRITE) => Access::REMOTE_READ,
            Fault::Lacks(right) => FULL - right,
            _ => FULL,
        };
        let mr = pd.register(&memory.slice(64, LEN), access)?;
        let offset = match fault {
            Fault::OneBefore => usize::MAX,
            Fault::OnePast => 1,
            _ => 0,
        };
        let (mut sge, mut at) = (mr.sge(offset, LEN), mr.at(offset));
        if let Fault::WrongTag = fault {
            sge.lkey ^= 0x55;
            at.rkey ^= 0x55;
        }
        let _mr = (!matches!(fault, Fault::Deregistered)).then_some(mr);
        Ok(Self { sge, at, _mr })
    }
}

/// Runs `attempt` on a fresh connection for each fault. Nothing outside the region may change.
fn for_each_fault(
    rig: &Rig,
    right: Option<Access>,
    attempt: impl Fn(&Link, &Trap) -> Result,
) -> Result {
    let link = rig.link()?;
    link.local.write(0, &pattern::bytes(LEN, 1));
    link.remote.write(0, &pattern::bytes(LEN, 2));
    for fault in FAULTS.into_iter().chain(right.map(Fault::Lacks)) {
        let _case = Case::new(fault);
        let memory = Memory::new(PAGE)?;
        attempt(&link, &Trap::new(rig, &memory, fault)?)?;
        let mut bytes = memory.to_vec();
        if let Fault::OnePast = fault {
            // A device may place the packets that do fit.
            bytes.drain(64..64 + LEN);
        }
        same_bytes(&bytes, &vec![0; bytes.len()]);
        same_bytes(&link.local.read(0, LEN), &pattern::bytes(LEN, 1));
        link.reconnect()?;
    }
    link.check_alive();
    Ok(())
}

fn source_key(rig: &Rig) -> Result {
    for_each_fault(rig, None, |link, trap| {
        link.perform(Op::Write(link.remote.at(0)), trap.sge, Status::LOC_PROT_ERR);
        link.expect_states(State::ERR, State::RTS);
        Ok(())
    })
}

fn read_destination(rig: &Rig) -> Result {
    for_each_fault(rig, Some(Access::LOCAL_WRITE), |link, trap| {
        link.perform(Op::Read(link.remote.at(0)), trap.sge, Status::LOC_PROT_ERR);
        link.expect_states(State::ERR, State::RTS);
        Ok(())
    })
}

fn check_remote_access(rig: &Rig, right: Access, op: fn(Remote) -> Op<'static>) -> Result {
    for_each_fault(rig, Some(right), |link, trap| {
        link.perform(op(trap.at), link.local.sge(0, LEN), Status::REM_ACCESS_ERR);
        Ok(())
    })
}

fn write_target(rig: &Rig) -> Result {
    check_remote_access(rig, Access::REMOTE_WRITE, Op::Write)
}

fn read_source(rig: &Rig) -> Result {
    check_remote_access(rig, Access::REMOTE_READ, Op::Read)
}

fn receive_buffer(rig: &Rig) -> Result {
    for_each_fault(rig, Some(Access::LOCAL_WRITE), |link, trap| {
        link.receive_into(1, &[trap.sge])?;
        link.perform(Op::Send, link.local.sge(0, LEN), Status::REM_OP_ERR);
        expect(&link.recv_cq, 1, Status::LOC_PROT_ERR);
        Ok(())
    })
}

fn receive_too_short(rig: &Rig) -> Result {
    let link = rig.link()?;
    link.local.write(0, &[0xff; LEN]);
    for room in [0, 100, 1024, LEN - 1] {
        let _case = Case::new(room);
        link.receive_into(1, &[link.remote.sge(0, room)])?;
        link.perform(
            Op::Send,
            link.local.sge(0, room + 1),
            Status::REM_INV_REQ_ERR,
        );
        expect(&link.recv_cq, 1, Status::LOC_LEN_ERR);
        same_bytes(&link.remote.read(room, 8), &[0; 8]);
        link.reconnect()?;
    }
    Ok(())
}

/// A write of one packet has taken its receive by the time its key is checked.
fn write_with_immediate_target(rig: &Rig) -> Result {
    let link = rig.link()?;
    let closed = rig.region(8, Access::LOCAL_WRITE)?;
    link.receive(1)?;
    link.perform(
        Op::WriteImm(closed.at(0), 7),
        link.local.sge(0, 8),
        Status::REM_ACCESS_ERR,
    );
    expect(&link.recv_cq, 1, Status::LOC_ACCESS_ERR);
    Ok(())
}

/// An operation that the responder's QP does not allow is an invalid request, whatever the key.
fn qp_access_flags(rig: &Rig) -> Result {
    let source = rig.region(8, FULL)?;
    for right in REMOTE {
        let _case = Case::new(right);
        let link = rig.tuned(Setup::default(), |attr| attr.access -= right)?;
        let at = link.remote.at(0);
        let (allowed, op) = match right {
            Access::REMOTE_WRITE => (Verb::Read, Op::Write(at)),
            Access::REMOTE_READ => (Verb::Write, Op::Read(at)),
            _ => (Verb::Write, Op::FetchAdd(at, 1)),
        };
        link.check(allowed, 100);
        let before = (source.to_vec(), link.remote.read(0, 8));
        link.perform(op, source.sge(0, 8), Status::REM_INV_REQ_ERR);
        assert_eq!((source.to_vec(), link.remote.read(0, 8)), before);
    }
    Ok(())
}

/// The end of the range wraps past 2^64 to an address below the region's end.
fn address_wraps(rig: &Rig) -> Result {
    let link = rig.link()?;
    let (addr, at, sge) = (u64::MAX - 7, link.remote.at(0), link.local.sge(0, 16));
    for (op, sge, status) in [
        (
            Op::Write(Remote { addr, ..at }),
            sge,
            Status::REM_ACCESS_ERR,
        ),
        (Op::Read(Remote { addr, ..at }), sge, Status::REM_ACCESS_ERR),
        (Op::Write(at), Sge { addr, ..sge }, Status::LOC_PROT_ERR),
    ] {
        link.perform(op, sge, status);
        link.reconnect()?;
    }
    Ok(())
}

fn remote_rights_need_local_write(rig: &Rig) -> Result {
    let memory = Memory::new(PAGE)?;
    refused(rig.pd.register(&memory, Access::REMOTE_WRITE), EINVAL);
    refused(rig.pd.register(&memory, Access::REMOTE_ATOMIC), EINVAL);
    Ok(())
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Work requests that no provider would write, each with the completion that it must get.

use crate::{
    bystander::PRIVILEGED_QKEY,
    raw::{header, receive_entry, send_entry, sge, End, User},
    Setting,
};
use anyhow::{ensure, Context, Result};
use ferro_abi::{
    cause::Cause,
    completion::{CompletionStatus as Status, Queue},
    memory::Access,
    qp::Path,
    work::{Bind, Datagram, FastRegister, Remote, SendFlags, SendHeader, SendOpcode as Op, Sge},
};
use ferro_stress::loopback::{wait_for, ALL_RIGHTS, QKEY};
use ferro_verbs::{Mask, Memory, MwType, QpAttr, QpType, State, PAGE};
use std::fs;

/// The first key of a device is the one for all of memory, which ib_core makes for its datagrams.
pub const KERNEL_KEY: u32 = 0x100;
/// Some of the guest's RAM.
pub const BUS_ADDRESS: u64 = 16 << 20;
const GSI_QKEY: u32 = 0x8001_0000;

type Verdict = (Status, Cause);

fn expect(end: &End, queue: Queue, (status, cause): Verdict) -> Result<()> {
    let found = end.completion(queue)?;
    let found = (
        Status::from_raw(found.status),
        Cause::from_raw(found.vendor_error),
    );
    ensure!(
        found == (Some(status), Some(cause)),
        "{found:?}, not {status:?} for {cause:?}"
    );
    Ok(())
}

/// Posts the entry on a new connection, whose other end has a receive request.
fn refused(user: &User, kind: QpType, entry: &[u8], verdict: Verdict) -> Result<()> {
    let (a, b) = user.pair(kind, false)?;
    b.receives.post(&user.plain_receive());
    user.send(&a, entry);
    expect(&a, Queue::Send, verdict).with_context(|| format!("{kind:?} entry {entry:02x?}"))
}

fn refused_receive(user: &User, entry: &[u8], verdict: Verdict) -> Result<()> {
    let (a, b) = user.pair(QpType::RC, false)?;
    b.receives.post(entry);
    user.send(&a, &user.plain_send());
    expect(&b, Queue::Receive, verdict).with_context(|| format!("receive {entry:02x?}"))
}

pub fn malformed(_: &Setting) -> Result<String> {
    let user = User::new()?;
    let changed = |change: fn(&mut SendHeader)| {
        let mut header = header(Op::Send, ());
        change(&mut header);
        header
    };
    let inline = |opcode, count| SendHeader {
        flags: SendFlags::SIGNALED | SendFlags::INLINE,
        count,
        ..header(opcode, ())
    };
    let registration = FastRegister {
        bytes: PAGE as u64,
        page_list: BUS_ADDRESS,
        key: user.own.lkey(),
        pages: 1,
        page_shift: 12,
        ..Default::default()
    };
    let (rc, uc, ud) = (QpType::RC, QpType::UC, QpType::UD);
    let headers = [
        (rc, changed(|h| h.opcode = 10), Cause::BadOpcode),
        (rc, changed(|h| h.opcode = 255), Cause::BadOpcode),
        (rc, header(Op::FastRegister, registration), Cause::BadOpcode),
        (uc, header(Op::FastRegister, registration), Cause::BadOpcode),
        (uc, header(Op::Read, ()), Cause::BadOpcode),
        (ud, header(Op::Write, ()), Cause::BadOpcode),
        (ud, header(Op::Send, [u64::MAX; 6]), Cause::BadOperand),
        (rc, changed(|h| h.flags.0 = 0xf2), Cause::BadFlags),
        (rc, inline(Op::Read, 8), Cause::BadFlags),
        // An entry has room for four SGEs or 64 bytes.
        (rc, changed(|h| h.count = 5), Cause::BadCount),
        (rc, changed(|h| h.count = u16::MAX), Cause::BadCount),
        (rc, inline(Op::Send, 65), Cause::BadCount),
        (rc, inline(Op::Send, u16::MAX), Cause::BadCount),
    ];
    for (kind, header, cause) in headers {
        let entry = send_entry(header, &[user.sge(0, 64)]);
        refused(&user, kind, &entry, (Status::LocalQpOperation, cause))?;
    }
    let too_long = (Status::LocalLength, Cause::BadLength);
    let outside = (Status::LocalProtection, Cause::OutOfBounds);
    let key = user.own.lkey();
    let lists = [
        // In 32 bits these lengths add up to 1.
        ([user.sge(0, u32::MAX), user.sge(0, 2)], too_long),
        ([user.sge(0, 8), sge(u64::MAX - 3, 8, key)], outside),
        ([user.sge(0, 8), user.sge(user.own.size() - 1, 2)], outside),
    ];
    for (sges, verdict) in lists {
        refused(
            &user,
            rc,
            &send_entry(changed(|h| h.count = 2), &sges),
            verdict,
        )?;
    }
    let counts = [2, u16::MAX];
    for count in counts {
        let entry = receive_entry(count, user.sge(0, 64));
        refused_receive(&user, &entry, (Status::LocalQpOperation, Cause::BadCount))?;
    }
    user.is_sound()?;
    let total = headers.len() + lists.len() + counts.len();
    Ok(format!("{total} refused"))
}

/// `WrongPd` shows that a key is a live one, and not merely unknown.
pub fn foreign_keys(setting: &Setting) -> Result<String> {
    let user = User::new()?;
    let other_pd = user.rig.context.alloc_pd()?;
    let other = other_pd.register(&Memory::new(PAGE)?, ALL_RIGHTS)?;
    let window = user.rig.pd.alloc_mw(MwType::TYPE_2)?;
    let local = (Status::LocalProtection, Cause::WrongPd);
    let remote = (Status::RemoteAccess, Cause::Refused);
    let bind = (Status::WindowBind, Cause::WrongPd);
    user.own.write(0, &[0x55; 64]);
    let mut total = 0;
    for (address, key) in [
        (BUS_ADDRESS, KERNEL_KEY),
        (setting.bystander.address, setting.bystander.key),
        (other.address(), other.lkey()),
    ] {
        let (theirs, ours) = (sge(address, 64, key), user.sge(0, 8));
        let at = |sge: Sge| Remote {
            address: sge.address,
            key: sge.key,
            operand: 1,
            ..Default::default()
        };
        let invalidating = |opcode| SendHeader {
            immediate_or_key: key,
            ..header(opcode, ())
        };
        let binding = |window_key, region: Sge| Bind {
            address: region.address,
            bytes: 8,
            window_key,
            region_key: region.key,
            access: Access::REMOTE_READ,
            ..Default::default()
        };
        let requests = [
            (header(Op::Send, ()), theirs, local),
            (header(Op::Read, at(ours)), theirs, local),
            (header(Op::Read, at(theirs)), ours, remote),
            (header(Op::Write, at(theirs)), ours, remote),
            (header(Op::FetchAdd, at(theirs)), ours, remote),
            (header(Op::AtomicWrite, at(theirs)), ours, remote),
            (invalidating(Op::SendWithInvalidate), ours, remote),
            (invalidating(Op::LocalInvalidate), ours, bind),
            (header(Op::BindWindow, binding(key, ours)), ours, bind),
            (
                header(Op::BindWindow, binding(window.rkey(), theirs)),
                ours,
                bind,
            ),
        ];
        for (header, sge, verdict) in requests {
            refused(&user, QpType::RC, &send_entry(header, &[sge]), verdict)?;
        }
        refused_receive(&user, &receive_entry(1, theirs), local)?;
        total += requests.len() + 1;
    }
    ensure!(other.to_vec() == [0; PAGE], "another PD's region changed");
    user.is_sound()?;
    Ok(format!("{total} refused"))
}

/// A send that waits for a receive request has been checked, and is read again for each retry.
pub fn changed(setting: &Setting) -> Result<String> {
    let user = User::new()?;
    let theirs = sge(setting.bystander.address, 64, setting.bystander.key);
    let changes = [
        (theirs, Cause::WrongPd),
        (sge(BUS_ADDRESS, 64, KERNEL_KEY), Cause::WrongPd),
        (user.sge(user.own.size(), u32::MAX), Cause::OutOfBounds),
        (user.sge(0, 1), Cause::BadLength),
    ];
    for (sge, cause) in changes {
        let (a, b) = user.pair(QpType::RC, false)?;
        user.send(&a, &user.plain_send());
        // A command waits for the doorbells before it.
        a.qp.query()?;
        // The device has its own copy of the header, so this count must make no difference.
        let mut header = header(Op::Send, ());
        header.count = u16::MAX;
        a.sends.overwrite(0, &send_entry(header, &[sge]));
        b.receives.post(&user.plain_receive());
        expect(&a, Queue::Send, (Status::LocalProtection, cause))
            .with_context(|| format!("changed to {sge:?}"))?;
    }
    user.is_sound()?;
    Ok(format!("{} refused", changes.len()))
}

pub fn datagram_to(user: &User, qpn: u32, qkey: u32) -> Datagram {
    let path = Path {
        destination_lid: user.rig.address.lid,
        port: user.rig.address.port,
        ..Default::default()
    };
    Datagram {
        path,
        qpn,
        qkey,
        ..Default::default()
    }
}

/// Privileged Q_Keys, and the two QPs of management.
pub fn management(setting: &Setting) -> Result<String> {
    let user = User::new()?;
    let end = user.end(QpType::UD, false)?;
    let attr = user.rig.towards(&end.qp).to(State::INIT);
    let mask = Mask::required(QpType::UD, State::INIT);
    for qkey in [GSI_QKEY, PRIVILEGED_QKEY] {
        let outcome = end.qp.modify(QpAttr { qkey, ..attr }, mask);
        let errno = outcome.map_err(|error| error.errno);
        ensure!(errno == Err(libc::EPERM), "Q_Key {qkey:#x}: {errno:?}");
    }
    end.qp.bring_up(attr, State::RTS)?;

    // SubnSet(P_KeyTable) with no keys, which would end the bystander's traffic.
    user.own.write(0, &[1, 1, 1, 2]);
    user.own.write(16, &[0, 0x16]);
    let counters = user.rig.context.sysfs().join("ports/1/hw_counters");
    let targets = [
        (0, QKEY, "dropped_refused"),
        (1, GSI_QKEY, "dropped_qkey"),
        (
            setting.bystander.datagram_qpn,
            PRIVILEGED_QKEY,
            "dropped_qkey",
        ),
    ];
    for (qpn, qkey, counter) in targets {
        let count =
            || -> Result<u64> { Ok(fs::read_to_string(counters.join(counter))?.trim().parse()?) };
        // The kernel keeps the values for 10 ms, and all earlier traffic is older.
        let before = count()?;
        let header = header(Op::Send, datagram_to(&user, qpn, qkey));
        user.send(&end, &send_entry(header, &[user.sge(0, 256)]));
        wait_for(&format!("{counter} for QP {qpn}"), || {
            Ok((count()? > before).then_some(()))
        })?;
    }
    user.is_sound()?;
    Ok(format!("{} dropped", targets.len()))
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! WQEs that no provider would write, each with the CQE that it must get.

use crate::{
    bystander::PRIVILEGED_QKEY,
    raw::{header, recv_wqe, send_wqe, sge, RawContext, RawQp},
    CaseConfig,
};
use anyhow::{ensure, Context, Result};
use ferro_abi::{
    cause::Cause,
    completion::{CompletionStatus as Status, Queue},
    memory::Access,
    qp::Path,
    work::{Bind, Datagram, FastRegister, Remote, SendFlags, SendHeader, SendOpcode as Op, Sge},
};
use ferro_stress::loopback::{wait_for, ALL_ACCESS, QKEY};
use ferro_verbs::{Mask, Memory, MwType, QpAttr, QpType, State, PAGE};
use std::fs;

/// A device's first key is the kernel's DMA key for all of memory, which ib_core makes for MADs.
pub const KERNEL_KEY: u32 = 0x100;
/// An address in the guest's RAM.
pub const BUS_ADDRESS: u64 = 16 << 20;
const GSI_QKEY: u32 = 0x8001_0000;

type ExpectedCqe = (Status, Cause);

fn expect(end: &RawQp, queue: Queue, (status, cause): ExpectedCqe) -> Result<()> {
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

/// Posts the WQE on a new connection, whose other end has a receive posted.
fn expect_send_error(
    raw: &RawContext,
    kind: QpType,
    entry: &[u8],
    expected: ExpectedCqe,
) -> Result<()> {
    let (a, b) = raw.pair(kind, false)?;
    b.receives.post(&raw.plain_receive());
    raw.send(&a, entry);
    expect(&a, Queue::Send, expected).with_context(|| format!("{kind:?} entry {entry:02x?}"))
}

fn expect_recv_error(raw: &RawContext, entry: &[u8], expected: ExpectedCqe) -> Result<()> {
    let (a, b) = raw.pair(QpType::RC, false)?;
    b.receives.post(entry);
    raw.send(&a, &raw.plain_send());
    expect(&b, Queue::Receive, expected).with_context(|| format!("receive {entry:02x?}"))
}

pub fn malformed(_: &CaseConfig) -> Result<String> {
    let raw = RawContext::new()?;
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
        key: raw.own.lkey(),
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
        let entry = send_wqe(header, &[raw.sge(0, 64)]);
        expect_send_error(&raw, kind, &entry, (Status::LocalQpOperation, cause))?;
    }
    let too_long = (Status::LocalLength, Cause::BadLength);
    let outside = (Status::LocalProtection, Cause::OutOfBounds);
    let key = raw.own.lkey();
    let lists = [
        // In 32 bits these lengths add up to 1.
        ([raw.sge(0, u32::MAX), raw.sge(0, 2)], too_long),
        ([raw.sge(0, 8), sge(u64::MAX - 3, 8, key)], outside),
        ([raw.sge(0, 8), raw.sge(raw.own.size() - 1, 2)], outside),
    ];
    for (sges, expected) in lists {
        expect_send_error(
            &raw,
            rc,
            &send_wqe(changed(|h| h.count = 2), &sges),
            expected,
        )?;
    }
    let counts = [2, u16::MAX];
    for count in counts {
        let entry = recv_wqe(count, raw.sge(0, 64));
        expect_recv_error(&raw, &entry, (Status::LocalQpOperation, Cause::BadCount))?;
    }
    raw.check_health()?;
    let total = headers.len() + lists.len() + counts.len();
    Ok(format!("{total} refused"))
}

/// `WrongPd` shows that a key is a live one, and not merely unknown.
pub fn foreign_keys(config: &CaseConfig) -> Result<String> {
    let raw = RawContext::new()?;
    let other_pd = raw.loopback.context.alloc_pd()?;
    let other = other_pd.register(&Memory::new(PAGE)?, ALL_ACCESS)?;
    let window = raw.loopback.pd.alloc_mw(MwType::TYPE_2)?;
    let local = (Status::LocalProtection, Cause::WrongPd);
    let remote = (Status::RemoteAccess, Cause::Refused);
    let bind = (Status::WindowBind, Cause::WrongPd);
    raw.own.write(0, &[0x55; 64]);
    let mut total = 0;
    for (address, key) in [
        (BUS_ADDRESS, KERNEL_KEY),
        (config.bystander.address, config.bystander.key),
        (other.address(), other.lkey()),
    ] {
        let (theirs, ours) = (sge(address, 64, key), raw.sge(0, 8));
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
        for (header, sge, expected) in requests {
            expect_send_error(&raw, QpType::RC, &send_wqe(header, &[sge]), expected)?;
        }
        expect_recv_error(&raw, &recv_wqe(1, theirs), local)?;
        total += requests.len() + 1;
    }
    ensure!(other.to_vec() == [0; PAGE], "another PD's region changed");
    raw.check_health()?;
    Ok(format!("{total} refused"))
}

/// Changes a WQE during RNR retry, when it has been validated once and is read again.
pub fn changed(config: &CaseConfig) -> Result<String> {
    let raw = RawContext::new()?;
    let theirs = sge(config.bystander.address, 64, config.bystander.key);
    let changes = [
        (theirs, Cause::WrongPd),
        (sge(BUS_ADDRESS, 64, KERNEL_KEY), Cause::WrongPd),
        (raw.sge(raw.own.size(), u32::MAX), Cause::OutOfBounds),
        (raw.sge(0, 1), Cause::BadLength),
    ];
    for (sge, cause) in changes {
        let (a, b) = raw.pair(QpType::RC, false)?;
        raw.send(&a, &raw.plain_send());
        // The device handles earlier doorbells before it answers a command.
        a.qp.query()?;
        // The device has its own copy of the header, so this count must make no difference.
        let mut header = header(Op::Send, ());
        header.count = u16::MAX;
        a.sends.overwrite(0, &send_wqe(header, &[sge]));
        b.receives.post(&raw.plain_receive());
        expect(&a, Queue::Send, (Status::LocalProtection, cause))
            .with_context(|| format!("changed to {sge:?}"))?;
    }
    raw.check_health()?;
    Ok(format!("{} refused", changes.len()))
}

pub fn datagram_to(raw: &RawContext, qpn: u32, qkey: u32) -> Datagram {
    let path = Path {
        destination_lid: raw.loopback.address.lid,
        port: raw.loopback.address.port,
        ..Default::default()
    };
    Datagram {
        path,
        qpn,
        qkey,
        ..Default::default()
    }
}

/// Privileged Q_Keys, and sends to QP 0 and QP 1.
pub fn management(config: &CaseConfig) -> Result<String> {
    let raw = RawContext::new()?;
    let end = raw.end(QpType::UD, false)?;
    let attr = raw.loopback.towards(&end.qp).to(State::INIT);
    let mask = Mask::required(QpType::UD, State::INIT);
    for qkey in [GSI_QKEY, PRIVILEGED_QKEY] {
        let outcome = end.qp.modify(QpAttr { qkey, ..attr }, mask);
        let errno = outcome.map_err(|error| error.errno);
        ensure!(errno == Err(libc::EPERM), "Q_Key {qkey:#x}: {errno:?}");
    }
    end.qp.bring_up(attr, State::RTS)?;

    // SubnSet(P_KeyTable) with no keys, which would end the bystander's traffic.
    raw.own.write(0, &[1, 1, 1, 2]);
    raw.own.write(16, &[0, 0x16]);
    let counters = raw.loopback.context.sysfs().join("ports/1/hw_counters");
    let targets = [
        (0, QKEY, "dropped_refused"),
        (1, GSI_QKEY, "dropped_qkey"),
        (
            config.bystander.datagram_qpn,
            PRIVILEGED_QKEY,
            "dropped_qkey",
        ),
    ];
    for (qpn, qkey, counter) in targets {
        let count =
            || -> Result<u64> { Ok(fs::read_to_string(counters.join(counter))?.trim().parse()?) };
        // The kernel caches counters for 10 ms, and all earlier traffic is older than that.
        let before = count()?;
        let header = header(Op::Send, datagram_to(&raw, qpn, qkey));
        raw.send(&end, &send_wqe(header, &[raw.sge(0, 256)]));
        wait_for(&format!("{counter} for QP {qpn}"), || {
            Ok((count()? > before).then_some(()))
        })?;
    }
    raw.check_health()?;
    Ok(format!("{} dropped", targets.len()))
}

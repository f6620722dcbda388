// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Contexts, domains, regions, windows and address handles.

use crate::{trial::Trial, verb, Verb};
use anyhow::{ensure, Result};
use ferro_abi::command::MAX_EXTENTS_PER_COMMAND;
use ferro_stress::loopback::{ensure_same_bytes, next_success, Loopback, ALL_ACCESS, QKEY};
use ferro_verbs::{
    pattern, Access, Advice, Binding, Context, Destination, DmaBuf, Memory, Mr, MwType, Op, QpType,
    Remote, SendWr, PAGE,
};
use std::fs::File;

pub fn verbs() -> Vec<Verb> {
    vec![
        verb("context", context),
        verb("pd", pd),
        verb("xrcd", |loopback, trial| {
            let xrcd = trial.create(|| loopback.context.private_xrcd())?;
            Ok(xrcd.create_target().map(drop)?)
        }),
        verb("xrcd/shared", |loopback, trial| {
            // An exclusive second call shows that the failed one left no domain on the file.
            let file = File::create("/tmp/ferro-sweep.xrcd")?;
            let xrcd = trial.create(|| loopback.context.shared_xrcd(&file, true, true))?;
            Ok(xrcd.create_target().map(drop)?)
        }),
        verb("mr", |loopback, trial| region(loopback, trial, 3)),
        verb("mr/scattered", |loopback, trial| {
            region(loopback, trial, MAX_EXTENTS_PER_COMMAND as usize * 3 / 2)
        }),
        verb("mr/on-demand", |loopback, trial| {
            let (memory, access) = (filled_page(6)?, ALL_ACCESS | Access::ON_DEMAND);
            let mr = trial.create(|| loopback.pd.register(&memory, access))?;
            check_readable(loopback, mr.at(0), &mr.to_vec())
        }),
        verb("mr/prefetch", prefetch),
        verb("mr/dmabuf", dmabuf),
        verb("dm", device_memory),
        verb("mr/dm", device_memory_region),
        verb("rereg/memory", new_memory),
        verb("rereg/access", new_access),
        verb("rereg/pd", new_pd),
        verb("mw/1", |loopback, trial| {
            window(loopback, trial, MwType::TYPE_1)
        }),
        verb("mw/2", |loopback, trial| {
            window(loopback, trial, MwType::TYPE_2)
        }),
        verb("ah", address_handle).without_commands(),
    ]
}

/// libibverbs lists the devices first and chooses its own errno, so any error is accepted.
fn context(_: &Loopback, trial: &Trial) -> Result<()> {
    let opened = trial.attempt(|| Context::open(None).map_err(|error| error.errno))?;
    let context = opened.or_else(|_| Context::open(None))?;
    let loopback = Loopback::on(context.alloc_pd()?, context)?;
    loopback.echo(&loopback.self_connected_qp(QpType::UC)?, None)
}

fn pd(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let pd = trial.create(|| loopback.context.alloc_pd())?;
    let loopback = Loopback::on(pd, loopback.context.clone())?;
    loopback.echo(&loopback.self_connected_qp(QpType::UC)?, None)
}

fn filled_page(seed: u64) -> Result<Memory> {
    let memory = Memory::new(PAGE)?;
    memory.write(0, &pattern::bytes(PAGE, seed));
    Ok(memory)
}

/// Checks that an RDMA READ of `at`, in the loopback PD, returns `bytes`.
fn check_readable(loopback: &Loopback, at: Remote, bytes: &[u8]) -> Result<()> {
    ensure_same_bytes(
        &loopback.read_page(&loopback.self_connected_qp(QpType::RC)?, at)?,
        bytes,
    )
}

fn region(loopback: &Loopback, trial: &Trial, pages: usize) -> Result<()> {
    // SAFETY: `PR_SET_THP_DISABLE` takes no pointer, and changes no page's contents.
    ensure!(unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1u64, 0u64, 0u64, 0u64) } == 0);
    let memory = Memory::new(pages * PAGE)?;
    // Without huge pages, neighbouring pages first touched far apart are not physically contiguous.
    for page in (0..pages).step_by(2).chain((1..pages).step_by(2)) {
        memory.write(page * PAGE, &page.to_le_bytes());
    }
    let mr = trial.create(|| loopback.pd.register(&memory, ALL_ACCESS))?;
    let last = (pages - 1) * PAGE;
    check_readable(loopback, mr.at(last), &mr.read(last, PAGE))
}

fn prefetch(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let mr = (loopback.pd).register(&filled_page(7)?, ALL_ACCESS | Access::ON_DEMAND)?;
    trial.create(|| loopback.pd.advise(Advice::Write, true, &[mr.sge(0, PAGE)]))?;
    check_readable(loopback, mr.at(0), &mr.to_vec())
}

fn dmabuf(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let (buffer, access) = (DmaBuf::udmabuf(&[1, 0])?, Access::REMOTE_READ);
    buffer.write(PAGE, &pattern::bytes(PAGE, 8));
    let mr = trial.create(|| {
        loopback
            .pd
            .register_dmabuf(&buffer, (PAGE, PAGE), 0, access)
    })?;
    check_readable(loopback, mr.at(0), &mr.to_vec())
}

fn device_memory(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let (dm, bytes) = (
        trial.create(|| loopback.context.alloc_dm(PAGE, 0))?,
        pattern::bytes(PAGE, 9),
    );
    dm.write(0, &bytes)?;
    ensure_same_bytes(&dm.read(0, PAGE)?, &bytes)
}

fn device_memory_region(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let (dm, bytes) = (
        loopback.context.alloc_dm(PAGE, 0)?,
        pattern::bytes(PAGE, 10),
    );
    dm.write(0, &bytes)?;
    let access = Access::REMOTE_READ | Access::ZERO_BASED;
    let mr = trial.create(|| loopback.pd.register_dm(&dm, 0, PAGE, access))?;
    check_readable(loopback, mr.at(0), &bytes)
}

/// Tries a re-registration, after which the region must be wholly old or wholly new.
///
/// ib_core copies its reply after the driver is done, and cannot undo the change if that fails. So
/// ibv_rereg_mr(3) promises nothing of the region after an error; we allow this one case.
fn reregister(
    trial: &Trial,
    mut mr: Mr,
    change: impl Fn(&mut Mr) -> ferro_verbs::Result,
    is_old: impl Fn() -> Result<()>,
    is_new: impl Fn() -> Result<()>,
) -> Result<()> {
    if trial.verb(|| change(&mut mr))?.is_none() {
        match is_old() {
            Err(_) if trial.failed_a_copy() => return is_new(),
            result => result?,
        }
        change(&mut mr)?;
    }
    is_new()
}

fn new_memory(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let (old, new) = (filled_page(1)?, filled_page(2)?);
    let mr = loopback.pd.register(&old, ALL_ACCESS)?;
    let rkey = mr.at(0).rkey;
    let is = |memory: &Memory| {
        let addr = memory.address();
        check_readable(loopback, Remote { addr, rkey }, &memory.to_vec())
    };
    let change = |mr: &mut Mr| mr.reregister(None, Some(&new), None);
    reregister(trial, mr, change, || is(&old), || is(&new))
}

/// The driver must pin the pages anew, for writing.
fn new_access(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let memory = filled_page(3)?;
    let mr = loopback.pd.register(&memory, Access::REMOTE_READ)?;
    let (at, word) = (mr.at(0), mr.sge(0, 8));
    let is_writable = || -> Result<bool> {
        check_readable(loopback, at, &memory.to_vec())?;
        let qp = loopback.self_connected_qp(QpType::RC)?;
        qp.post_send(&[SendWr::new(Op::Write(at), word, &Destination::Connected)])?;
        Ok(next_success(&loopback.cq).is_ok())
    };
    let is = |wanted| {
        ensure!(is_writable()? == wanted, "writable should be {wanted}");
        Ok(())
    };
    let change = |mr: &mut Mr| mr.reregister(None, Some(&memory), Some(ALL_ACCESS));
    reregister(trial, mr, change, || is(false), || is(true))
}

fn new_pd(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let other = Loopback::on(loopback.context.alloc_pd()?, loopback.context.clone())?;
    let mr = loopback.pd.register(&filled_page(4)?, ALL_ACCESS)?;
    let (at, bytes) = (mr.at(0), mr.to_vec());
    let is_in = |loopback| check_readable(loopback, at, &bytes);
    let change = |mr: &mut Mr| mr.reregister(Some(&other.pd), None, None);
    reregister(trial, mr, change, || is_in(loopback), || is_in(&other))
}

fn window(loopback: &Loopback, trial: &Trial, kind: MwType) -> Result<()> {
    let mr = loopback.pd.register(&filled_page(5)?, ALL_ACCESS)?;
    let qp = loopback.self_connected_qp(QpType::RC)?;
    let mw = trial.create(|| loopback.pd.alloc_mw(kind))?;
    let binding = Binding {
        mr: &mr,
        offset: 0,
        len: PAGE,
        access: Access::REMOTE_READ,
    };
    if kind == MwType::TYPE_1 {
        qp.bind(0, &mw, binding)?;
    } else {
        let (mw, rkey) = (&mw, mw.rkey());
        let bind = Op::Bind { mw, rkey, binding };
        qp.post_send(&[SendWr::new(bind, Vec::new(), &Destination::Connected)])?;
    }
    next_success(&loopback.cq)?;
    let (addr, rkey) = (mr.address(), mw.rkey());
    ensure_same_bytes(
        &loopback.read_page(&qp, Remote { addr, rkey })?,
        &mr.to_vec(),
    )
}

fn address_handle(loopback: &Loopback, trial: &Trial) -> Result<()> {
    let qp = loopback.self_connected_qp(QpType::UD)?;
    let path = loopback
        .address
        .global_path_to(loopback.address.lid, loopback.address.gid);
    let ah = trial.create(|| loopback.pd.create_ah(path))?;
    qp.post_recv(&loopback.receive())?;
    let (qp_num, qkey) = (qp.number(), QKEY);
    loopback.deliver(&qp, &Destination::Datagram { ah, qp_num, qkey })
}

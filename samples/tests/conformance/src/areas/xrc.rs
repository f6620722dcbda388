// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What only XRC has: shared domains, shared targets, and a choice of SRQs.

use super::prelude::*;
use crate::runner::{finish, spawn};
use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::net::UnixStream,
};

tests! {
    domain_follows_its_file: XRC,
    many_srqs: XRC,
    srq_chooses_the_pd: XRC,
    srq_must_be_in_the_domain: XRC,
    srq_in_another_process: XRC,
    target_outlives_its_creator: XRC,
    open_needs_the_domain: XRC,
    event_of_a_shared_target: XRC,
    halves_refuse_receives: XRC,
}

fn unlinked_file() -> Result<File> {
    let path = std::env::temp_dir().join(format!("ferro-conformance-{}", std::process::id()));
    let file = File::create_new(&path)?;
    fs::remove_file(path)?;
    Ok(file)
}

fn domain(pair: &QpPair) -> Result<&Xrcd> {
    Ok(pair.xrcd.as_ref().ok_or("not an XRC link")?)
}

/// An unconnected QP pair whose target and SRQ are in the XRC domain of a new file.
fn shared_pair(dev: &Device) -> Result<(QpPair, File)> {
    let file = unlinked_file()?;
    let xrcd = Some(dev.context.shared_xrcd(&file, true, true)?);
    Ok((
        dev.unconnected_pair(Setup {
            xrcd,
            ..Setup::default()
        })?,
        file,
    ))
}

/// One end of a socket between two processes.
struct Socket(UnixStream);

impl Socket {
    fn send(&mut self, number: u32) -> Result {
        Ok(self.0.write_all(&number.to_ne_bytes())?)
    }

    fn receive(&mut self) -> Result<u32> {
        let mut bytes = [0; 4];
        self.0.set_read_timeout(Some(deadline()))?;
        self.0.read_exact(&mut bytes)?;
        Ok(u32::from_ne_bytes(bytes))
    }
}

/// Runs `in_child` in a process that has opened the domain of `file`, and `in_parent` in this one.
fn with_other_process(
    dev: &Device,
    file: &File,
    in_child: impl FnOnce(&Device, &Xrcd, &mut Socket) -> Result,
    in_parent: impl FnOnce(&mut Socket) -> Result,
) -> Result {
    let (near, far) = UnixStream::pair()?;
    let child = spawn(move || {
        let dev = Device::open(&dev.context.name(), dev.kind)?;
        in_child(
            &dev,
            &dev.context.shared_xrcd(file, false, false)?,
            &mut Socket(far),
        )
    })?;
    let result = in_parent(&mut Socket(near));
    finish(child, deadline()).and(result)
}

fn domain_follows_its_file(dev: &Device) -> Result {
    let (context, file) = (&dev.context, unlinked_file()?);
    assert!(
        context.shared_xrcd(&file, false, false).is_err(),
        "opened a domain that nobody made"
    );
    let first = context.shared_xrcd(&file, true, true)?;
    assert!(
        context.shared_xrcd(&file, true, true).is_err(),
        "made the domain twice"
    );
    let second = context.shared_xrcd(&file, false, false)?;
    drop(first);
    dev.pair_with(Setup {
        xrcd: Some(second),
        ..Setup::default()
    })?
    .check_traffic();
    context.shared_xrcd(&file, true, true)?;
    Ok(())
}

fn many_srqs(dev: &Device) -> Result {
    const LEN: usize = 3000;
    let pair = dev.pair()?;
    let source = dev.region(8 * LEN, FULL_ACCESS)?;
    let (mut queues, mut requests) = (Vec::new(), Vec::new());
    for offset in (0..source.size()).step_by(LEN) {
        let cq = dev.context.create_cq(1)?;
        let srq = dev.pd.create_xrc_srq(domain(&pair)?, &cq, 1, 1)?;
        srq.post_recv(&[RecvWr::new(offset as u64, pair.remote.sge(offset, LEN))])?;
        requests.insert(
            0,
            SendWr::new(
                Op::Send,
                source.sge(offset, LEN),
                &Destination::Srq(srq.number()?),
            ),
        );
        queues.push((offset, cq, srq));
    }
    pair.post(&requests)?;
    for (offset, cq, _) in &queues {
        assert_eq!(
            expect_success(cq, *offset as u64).qp_num,
            pair.responder.number()
        );
    }
    assert_same_bytes(&pair.remote.read(0, source.size()), &source.to_vec());
    Ok(())
}

/// A target has no protection domain, so a remote key is checked against that of the SRQ.
fn srq_chooses_the_pd(dev: &Device) -> Result {
    let mut pair = dev.pair()?;
    let pd = dev.context.alloc_pd()?;
    let srq = pd.create_xrc_srq(domain(&pair)?, &pair.recv_cq, 4, 1)?;
    let in_first_pd = pair.remote.at(0);
    let _kept = std::mem::replace(
        &mut pair.remote,
        pd.register(&Memory::new(PAGE)?, FULL_ACCESS)?,
    );
    pair.to = Destination::Srq(srq.number()?);
    pair.srq = Some(srq);
    pair.check_traffic();
    pair.post_and_expect(
        Op::Write(in_first_pd),
        pair.local.sge(0, 8),
        Status::REM_ACCESS_ERR,
    );
    Ok(())
}

fn srq_must_be_in_the_domain(dev: &Device) -> Result {
    let (mut pair, foreign) = (dev.pair()?, dev.pair()?);
    foreign.receive(1)?;
    let destroyed = dev
        .pd
        .create_xrc_srq(domain(&pair)?, &pair.recv_cq, 1, 1)?
        .number()?;
    for to in [
        foreign.to.clone(),
        Destination::Srq(destroyed),
        Destination::Srq(0xff_ffff),
    ] {
        pair.to = to;
        pair.post_and_expect(Op::Send, pair.local.sge(0, 8), Status::REM_INV_REQ_ERR);
        pair.reconnect()?;
    }
    foreign.send(8);
    expect_success(&foreign.recv_cq, 1);
    Ok(())
}

fn srq_in_another_process(dev: &Device) -> Result {
    let (pair, file) = shared_pair(dev)?;
    pair.connect()?;
    let (message, target) = (pattern::bytes(5000, 1), pair.responder.number());
    let receiver = |dev: &Device, xrcd: &Xrcd, line: &mut Socket| {
        let (cq, inbox) = (dev.context.create_cq(1)?, dev.region(5000, FULL_ACCESS)?);
        let srq = dev.pd.create_xrc_srq(xrcd, &cq, 1, 1)?;
        assert_eq!(xrcd.open_target(target)?.state()?, State::RTS);
        srq.post_recv(&[RecvWr::new(1, inbox.sge(0, 5000))])?;
        line.send(srq.number()?)?;
        assert_eq!(expect_success(&cq, 1).qp_num, target);
        assert_same_bytes(&inbox.to_vec(), &message);
        Ok(())
    };
    with_other_process(dev, &file, receiver, |line| {
        pair.local.write(0, &message);
        pair.post(&[SendWr {
            to: Destination::Srq(line.receive()?),
            ..pair.send_wr(1, 5000)
        }])?;
        expect_success(&pair.send_cq, 1);
        Ok(())
    })?;
    pair.check_traffic();
    Ok(())
}

fn target_outlives_its_creator(dev: &Device) -> Result {
    let (mut pair, file) = shared_pair(dev)?;
    let (xrcd, attr) = (domain(&pair)?.clone(), pair.responder_attr());
    let creator = |_: &Device, xrcd: &Xrcd, line: &mut Socket| {
        let target = xrcd.create_target()?;
        target.bring_up(attr, State::RTS)?;
        line.send(target.number())?;
        line.receive()?;
        // The kernel cleans up, as after a crash.
        std::mem::forget(target);
        Ok(())
    };
    with_other_process(dev, &file, creator, |line| {
        pair.responder = xrcd.open_target(line.receive()?)?;
        line.send(0)
    })?;
    pair.requester.bring_up(pair.requester_attr(), State::RTS)?;
    pair.check_traffic();
    pair.reconnect()?;
    pair.check_traffic();

    let number = pair.responder.number();
    drop(pair);
    expect_errno(xrcd.open_target(number), EINVAL);
    Ok(())
}

fn open_needs_the_domain(dev: &Device) -> Result {
    let pair = dev.pair()?;
    expect_errno(
        dev.context
            .private_xrcd()?
            .open_target(pair.responder.number()),
        EINVAL,
    );
    expect_errno(domain(&pair)?.open_target(pair.requester.number()), EINVAL);
    Ok(())
}

/// Linux delivers no events to a handle from `ibv_open_qp`, so only the creator must get this.
fn event_of_a_shared_target(dev: &Device) -> Result {
    let (pair, file) = shared_pair(dev)?;
    pair.connect()?;
    let other = Device::open(&dev.context.name(), dev.kind)?;
    let opened = other
        .context
        .shared_xrcd(&file, false, false)?
        .open_target(pair.responder.number())?;
    super::events::violate_access(&pair);
    dev.expect_events(&[(EventType::QP_ACCESS_ERR, pair.responder.element())]);
    other.expect_events_allowing(&[], &[(EventType::QP_ACCESS_ERR, opened.element())]);
    assert_eq!(opened.state()?, State::ERR);
    Ok(())
}

fn halves_refuse_receives(dev: &Device) -> Result {
    let pair = dev.pair()?;
    for qp in [&pair.requester, &pair.responder] {
        expect_errno(
            qp.post_recv(&[RecvWr::new(1, pair.local.sge(0, 8))]),
            EINVAL,
        );
    }
    pair.check_traffic();
    Ok(())
}

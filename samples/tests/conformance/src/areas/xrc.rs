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

fn nameless_file() -> Result<File> {
    let path = std::env::temp_dir().join(format!("ferro-conformance-{}", std::process::id()));
    let file = File::create_new(&path)?;
    fs::remove_file(path)?;
    Ok(file)
}

fn domain(link: &Link) -> Result<&Xrcd> {
    Ok(link.xrcd.as_ref().ok_or("not an XRC link")?)
}

/// An unconnected link whose target and SRQ are in the domain of a new file.
fn shared_link(rig: &Rig) -> Result<(Link, File)> {
    let file = nameless_file()?;
    let xrcd = Some(rig.context.shared_xrcd(&file, true, true)?);
    Ok((
        rig.unconnected(Setup {
            xrcd,
            ..Setup::default()
        })?,
        file,
    ))
}

/// One end of a line between two processes.
struct Line(UnixStream);

impl Line {
    fn tell(&mut self, number: u32) -> Result {
        Ok(self.0.write_all(&number.to_ne_bytes())?)
    }

    fn hear(&mut self) -> Result<u32> {
        let mut bytes = [0; 4];
        self.0.set_read_timeout(Some(deadline()))?;
        self.0.read_exact(&mut bytes)?;
        Ok(u32::from_ne_bytes(bytes))
    }
}

/// Runs `there` in a process that has opened the domain of `file`, and `here` in this one.
fn with_other_process(
    rig: &Rig,
    file: &File,
    there: impl FnOnce(&Rig, &Xrcd, &mut Line) -> Result,
    here: impl FnOnce(&mut Line) -> Result,
) -> Result {
    let (near, far) = UnixStream::pair()?;
    let child = spawn(move || {
        let rig = Rig::open(&rig.context.name(), rig.kind)?;
        there(
            &rig,
            &rig.context.shared_xrcd(file, false, false)?,
            &mut Line(far),
        )
    })?;
    let result = here(&mut Line(near));
    finish(child, deadline()).and(result)
}

fn domain_follows_its_file(rig: &Rig) -> Result {
    let (context, file) = (&rig.context, nameless_file()?);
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
    rig.link_with(Setup {
        xrcd: Some(second),
        ..Setup::default()
    })?
    .check_alive();
    context.shared_xrcd(&file, true, true)?;
    Ok(())
}

fn many_srqs(rig: &Rig) -> Result {
    const LEN: usize = 3000;
    let link = rig.link()?;
    let source = rig.region(8 * LEN, FULL)?;
    let (mut queues, mut requests) = (Vec::new(), Vec::new());
    for offset in (0..source.size()).step_by(LEN) {
        let cq = rig.context.create_cq(1)?;
        let srq = rig.pd.create_xrc_srq(domain(&link)?, &cq, 1, 1)?;
        srq.post_recv(&[RecvWr::new(offset as u64, link.remote.sge(offset, LEN))])?;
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
    link.post(&requests)?;
    for (offset, cq, _) in &queues {
        assert_eq!(succeed(cq, *offset as u64).qp_num, link.responder.number());
    }
    same_bytes(&link.remote.read(0, source.size()), &source.to_vec());
    Ok(())
}

/// A target has no protection domain, so a remote key is checked against that of the SRQ.
fn srq_chooses_the_pd(rig: &Rig) -> Result {
    let mut link = rig.link()?;
    let pd = rig.context.alloc_pd()?;
    let srq = pd.create_xrc_srq(domain(&link)?, &link.recv_cq, 4, 1)?;
    let first_pds = link.remote.at(0);
    let _kept = std::mem::replace(&mut link.remote, pd.register(&Memory::new(PAGE)?, FULL)?);
    link.to = Destination::Srq(srq.number()?);
    link.srq = Some(srq);
    link.check_alive();
    link.perform(
        Op::Write(first_pds),
        link.local.sge(0, 8),
        Status::REM_ACCESS_ERR,
    );
    Ok(())
}

fn srq_must_be_in_the_domain(rig: &Rig) -> Result {
    let (mut link, foreign) = (rig.link()?, rig.link()?);
    foreign.receive(1)?;
    let destroyed = rig
        .pd
        .create_xrc_srq(domain(&link)?, &link.recv_cq, 1, 1)?
        .number()?;
    for to in [
        foreign.to.clone(),
        Destination::Srq(destroyed),
        Destination::Srq(0xff_ffff),
    ] {
        link.to = to;
        link.perform(Op::Send, link.local.sge(0, 8), Status::REM_INV_REQ_ERR);
        link.reconnect()?;
    }
    foreign.send(8);
    succeed(&foreign.recv_cq, 1);
    Ok(())
}

fn srq_in_another_process(rig: &Rig) -> Result {
    let (link, file) = shared_link(rig)?;
    link.connect()?;
    let (message, target) = (pattern::bytes(5000, 1), link.responder.number());
    let receiver = |rig: &Rig, xrcd: &Xrcd, line: &mut Line| {
        let (cq, inbox) = (rig.context.create_cq(1)?, rig.region(5000, FULL)?);
        let srq = rig.pd.create_xrc_srq(xrcd, &cq, 1, 1)?;
        assert_eq!(xrcd.open_target(target)?.state()?, State::RTS);
        srq.post_recv(&[RecvWr::new(1, inbox.sge(0, 5000))])?;
        line.tell(srq.number()?)?;
        assert_eq!(succeed(&cq, 1).qp_num, target);
        same_bytes(&inbox.to_vec(), &message);
        Ok(())
    };
    with_other_process(rig, &file, receiver, |line| {
        link.local.write(0, &message);
        link.post(&[SendWr {
            to: Destination::Srq(line.hear()?),
            ..link.send_wr(1, 5000)
        }])?;
        succeed(&link.send_cq, 1);
        Ok(())
    })?;
    link.check_alive();
    Ok(())
}

fn target_outlives_its_creator(rig: &Rig) -> Result {
    let (mut link, file) = shared_link(rig)?;
    let (xrcd, attr) = (domain(&link)?.clone(), link.responder_attr());
    let creator = |_: &Rig, xrcd: &Xrcd, line: &mut Line| {
        let target = xrcd.create_target()?;
        target.bring_up(attr, State::RTS)?;
        line.tell(target.number())?;
        line.hear()?;
        // The kernel cleans up, as after a crash.
        std::mem::forget(target);
        Ok(())
    };
    with_other_process(rig, &file, creator, |line| {
        link.responder = xrcd.open_target(line.hear()?)?;
        line.tell(0)
    })?;
    link.requester.bring_up(link.requester_attr(), State::RTS)?;
    link.check_alive();
    link.reconnect()?;
    link.check_alive();

    let number = link.responder.number();
    drop(link);
    refused(xrcd.open_target(number), EINVAL);
    Ok(())
}

fn open_needs_the_domain(rig: &Rig) -> Result {
    let link = rig.link()?;
    refused(
        rig.context
            .private_xrcd()?
            .open_target(link.responder.number()),
        EINVAL,
    );
    refused(domain(&link)?.open_target(link.requester.number()), EINVAL);
    Ok(())
}

/// Linux gives a handle from `ibv_open_qp` nowhere to send events, so only the creator must get it.
fn event_of_a_shared_target(rig: &Rig) -> Result {
    let (link, file) = shared_link(rig)?;
    link.connect()?;
    let other = Rig::open(&rig.context.name(), rig.kind)?;
    let opened = other
        .context
        .shared_xrcd(&file, false, false)?
        .open_target(link.responder.number())?;
    super::events::violate_access(&link);
    rig.expect_events(&[(EventType::QP_ACCESS_ERR, link.responder.element())]);
    other.expect_events_allowing(&[], &[(EventType::QP_ACCESS_ERR, opened.element())]);
    assert_eq!(opened.state()?, State::ERR);
    Ok(())
}

fn halves_refuse_receives(rig: &Rig) -> Result {
    let link = rig.link()?;
    for qp in [&link.requester, &link.responder] {
        refused(
            qp.post_recv(&[RecvWr::new(1, link.local.sge(0, 8))]),
            EINVAL,
        );
    }
    link.check_alive();
    Ok(())
}

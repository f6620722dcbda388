// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Two ports, links that go down, and automatic path migration.

use super::{prelude::*, retry::impatient};
use crate::control::Control;

tests! {
    between_ports: EVERY,
    change_of_port: RELIABLE,
    identity,
    down_and_up,
    traffic_survives_a_short_outage: RELIABLE,
    outage_exhausts_retries,
    migration_on_request: CONNECTED,
    migration_on_failure: RELIABLE,
    migration_to_a_wrong_path,
}

fn second_port(rig: &Rig) -> Result<Address> {
    require(rig.limits.phys_port_cnt >= 2, "the device has one port")?;
    Ok(rig.context.address(2)?)
}

fn between_ports(rig: &Rig) -> Result {
    let link = crossing(rig, |_| {})?;
    link.check_alive();
    link.check(
        Verb::Send,
        if rig.kind == QpType::UD { 1024 } else { 30_000 },
    );
    Ok(())
}

/// Both ends move to the second port in SQD and carry on.
fn change_of_port(rig: &Rig) -> Result {
    rig.require_cap(DeviceCaps::CHANGE_PHY_PORT)?;
    let (attr, link) = (
        QpAttr::towards(second_port(rig)?.loopback(), 0),
        rig.link()?,
    );
    link.check_alive();
    for qp in [&link.requester, &link.responder] {
        qp.set_state(State::SQD)?;
        qp.modify(attr.to(State::SQD), Mask::STATE | Mask::PORT | Mask::AV)?;
        qp.set_state(State::RTS)?;
        assert_eq!(qp.query()?.port_num, 2);
    }
    link.check_alive();
    Ok(())
}

fn identity(rig: &Rig) -> Result {
    assert_ne!(rig.limits.node_guid, 0);
    if rig
        .context
        .capabilities()?
        .contains(DeviceCaps::SYS_IMAGE_GUID)
    {
        assert_ne!(rig.limits.sys_image_guid, 0);
    }
    for port in 1..=rig.limits.phys_port_cnt {
        let address = rig.context.address(port)?;
        assert_ne!(address.gid[8..], [0; 8]);
        assert!(
            address.ethernet || (1..0xc000).contains(&address.lid),
            "{address:?}"
        );
    }
    Ok(())
}

fn down_and_up(rig: &Rig) -> Result {
    let control = Control::of(rig)?;
    let other = Rig::open(&rig.context.name(), rig.kind)?;
    let port = rig.limits.phys_port_cnt;
    let expect_port = |event, state: PortState| -> Result {
        for listener in [rig, &other] {
            listener.expect_events(&[(event, Element::Port(port))]);
        }
        assert_eq!(PortState(rig.context.port(port)?.state), state);
        Ok(())
    };
    let outage = control.take_down(port)?;
    expect_port(EventType::PORT_ERR, PortState::DOWN)?;
    drop(outage);
    expect_port(EventType::PORT_ACTIVE, PortState::ACTIVE)
}

/// A link from the first port to the second, so that its packets need both links.
fn crossing(rig: &Rig, tune: fn(&mut QpAttr)) -> Result<Link> {
    let (first, second) = (rig.address, second_port(rig)?);
    let mut link = rig.unconnected(Setup::default())?;
    tune(&mut link.attr);
    let (out, back) = (
        first.path_to(second.lid, second.gid),
        second.path_to(first.lid, first.gid),
    );
    link.requester.bring_up(
        QpAttr {
            ah_attr: out,
            ..link.requester_attr()
        },
        State::RTS,
    )?;
    link.responder.bring_up(
        QpAttr {
            ah_attr: back,
            port_num: 2,
            ..link.responder_attr()
        },
        State::RTS,
    )?;
    if let Destination::Datagram { ah, .. } = &mut link.to {
        *ah = rig.pd.create_ah(out)?;
    }
    Ok(link)
}

fn traffic_survives_a_short_outage(rig: &Rig) -> Result {
    let (control, link) = (Control::of(rig)?, crossing(rig, |attr| attr.timeout = 19)?);
    let source = rig.region(9000, FULL)?;
    let outage = control.take_down(2)?;
    link.post(&[link.wr(Op::Write(link.remote.at(0)), source.sge(0, 9000))])?;
    expect_quiet(&link.send_cq);
    drop(outage);
    succeed(&link.send_cq, 0);
    same_bytes(&link.remote.read(0, 9000), &source.to_vec());
    Ok(())
}

fn outage_exhausts_retries(rig: &Rig) -> Result {
    let (control, link) = (Control::of(rig)?, crossing(rig, impatient)?);
    let _outage = control.take_down(2)?;
    link.perform(Op::Write(link.remote.at(0)), vec![], Status::RETRY_EXC_ERR);
    Ok(())
}

/// Gives `qp` an alternate path, and asks for migration to be armed.
fn rearm(qp: &Qp, path: Path) -> Result {
    let attr = QpAttr {
        alt_ah_attr: path,
        alt_port_num: path.port,
        alt_timeout: 18,
        migration: Migration::REARM,
        ..QpAttr::default()
    };
    Ok(qp.modify(attr, Mask::ALT_PATH | Mask::PATH_MIG_STATE)?)
}

/// Arms both ends of `link`, which takes a packet each way.
fn arm(rig: &Rig, link: &Link, requesters: Path, responders: Path) -> Result {
    rig.require_cap(DeviceCaps::AUTO_PATH_MIG)?;
    rearm(&link.requester, requesters)?;
    rearm(&link.responder, responders)?;
    link.check_alive();
    if rig.kind == QpType::UC {
        link.requester.post_recv(&[RecvWr {
            id: 1,
            sges: vec![],
        }])?;
        link.responder
            .post_send(&[link.wr(Op::Send, vec![]).unsignalled()])?;
        succeed(&link.send_cq, 1);
    }
    for qp in [&link.requester, &link.responder] {
        assert_eq!(qp.query()?.migration, Migration::ARMED);
    }
    Ok(())
}

fn migrate(qp: &Qp) -> Result {
    Ok(qp.modify(
        QpAttr {
            migration: Migration::MIGRATED,
            ..QpAttr::default()
        },
        Mask::PATH_MIG_STATE,
    )?)
}

fn expect_on(link: &Link, path: Path) -> Result {
    for qp in [&link.requester, &link.responder] {
        let attr = qp.query()?;
        assert_eq!(
            (attr.migration, attr.port_num, attr.ah_attr),
            (Migration::MIGRATED, path.port, path)
        );
    }
    Ok(())
}

/// There and back again. The end that asked may or may not get an event.
fn migration_on_request(rig: &Rig) -> Result {
    let link = rig.link()?;
    for path in [second_port(rig)?.loopback(), rig.address.loopback()] {
        arm(rig, &link, path, path)?;
        migrate(&link.requester)?;
        link.check_alive();
        let [asker, follower] =
            [&link.requester, &link.responder].map(|qp| (EventType::PATH_MIG, qp.element()));
        rig.expect_events_allowing(&[follower], &[asker]);
        expect_on(&link, path)?;
    }
    Ok(())
}

fn migration_on_failure(rig: &Rig) -> Result {
    let control = Control::of(rig)?;
    let link = crossing(rig, |attr| (attr.timeout, attr.retry_cnt) = (16, 1))?;
    let path = rig.address.loopback();
    arm(rig, &link, path, path)?;
    let _outage = control.take_down(2)?;
    link.check(Verb::Send, 9000);
    link.check_alive();
    rig.expect_events(&[
        (EventType::PORT_ERR, Element::Port(2)),
        (EventType::PATH_MIG, link.requester.element()),
        (EventType::PATH_MIG, link.responder.element()),
    ]);
    expect_on(&link, path)
}

/// The responder expects its peer at another LID than the one that it migrates to.
fn migration_to_a_wrong_path(rig: &Rig) -> Result {
    let (path, link) = (second_port(rig)?.loopback(), rig.link()?);
    arm(
        rig,
        &link,
        path,
        Path {
            dlid: rig.address.lid,
            ..path
        },
    )?;
    migrate(&link.requester)?;
    link.post(&[link.wr(Op::Write(link.remote.at(0)), vec![])])?;
    let refusal = (EventType::PATH_MIG_ERR, link.responder.element());
    rig.expect_events_allowing(
        &[refusal],
        &[refusal, (EventType::PATH_MIG, link.requester.element())],
    );
    let attr = link.responder.query()?;
    assert_eq!((attr.migration, attr.port_num), (Migration::ARMED, 1));
    assert!(link
        .send_cq
        .poll()?
        .is_none_or(|wc| wc.status != Status::SUCCESS));
    Ok(())
}

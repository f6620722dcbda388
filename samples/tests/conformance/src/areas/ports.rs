// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Two ports, links that go down, and automatic path migration.

use super::{prelude::*, retry::short_retries};
use crate::control::Control;

tests! {
    between_ports: ALL_TYPES,
    change_of_port: RELIABLE,
    identity,
    down_and_up,
    traffic_survives_a_short_outage: RELIABLE,
    outage_exhausts_retries,
    migration_on_request: CONNECTED,
    migration_on_failure: RELIABLE,
    migration_to_a_wrong_path,
}

fn second_port(dev: &Device) -> Result<Address> {
    require(dev.limits.phys_port_cnt >= 2, "the device has one port")?;
    Ok(dev.context.address(2)?)
}

fn between_ports(dev: &Device) -> Result {
    let pair = cross_port_pair(dev, |_| {})?;
    pair.check_traffic();
    pair.check(
        Transfer::Send,
        if dev.kind == QpType::UD { 1024 } else { 30_000 },
    );
    Ok(())
}

/// Both ends move to the second port in SQD and carry on.
fn change_of_port(dev: &Device) -> Result {
    dev.require_cap(DeviceCaps::CHANGE_PHY_PORT)?;
    let (attr, pair) = (
        QpAttr::towards(second_port(dev)?.loopback(), 0),
        dev.pair()?,
    );
    pair.check_traffic();
    for qp in [&pair.requester, &pair.responder] {
        qp.set_state(State::SQD)?;
        qp.modify(attr.to(State::SQD), Mask::STATE | Mask::PORT | Mask::AV)?;
        qp.set_state(State::RTS)?;
        assert_eq!(qp.query()?.port_num, 2);
    }
    pair.check_traffic();
    Ok(())
}

fn identity(dev: &Device) -> Result {
    assert_ne!(dev.limits.node_guid, 0);
    if dev
        .context
        .capabilities()?
        .contains(DeviceCaps::SYS_IMAGE_GUID)
    {
        assert_ne!(dev.limits.sys_image_guid, 0);
    }
    for port in 1..=dev.limits.phys_port_cnt {
        let address = dev.context.address(port)?;
        assert_ne!(address.gid[8..], [0; 8]);
        assert!(
            address.ethernet || (1..0xc000).contains(&address.lid),
            "{address:?}"
        );
    }
    Ok(())
}

fn down_and_up(dev: &Device) -> Result {
    let control = Control::of(dev)?;
    let other = Device::open(&dev.context.name(), dev.kind)?;
    let port = dev.limits.phys_port_cnt;
    let expect_port = |event, state: PortState| -> Result {
        for listener in [dev, &other] {
            listener.expect_events(&[(event, Element::Port(port))]);
        }
        assert_eq!(PortState(dev.context.port(port)?.state), state);
        Ok(())
    };
    let outage = control.take_down(port)?;
    expect_port(EventType::PORT_ERR, PortState::DOWN)?;
    drop(outage);
    expect_port(EventType::PORT_ACTIVE, PortState::ACTIVE)
}

/// A QP pair from port 1 to port 2, so that its packets cross both links.
fn cross_port_pair(dev: &Device, tune: fn(&mut QpAttr)) -> Result<QpPair> {
    let (first, second) = (dev.address, second_port(dev)?);
    let mut pair = dev.unconnected_pair(Setup::default())?;
    tune(&mut pair.attr);
    let (out, back) = (
        first.path_to(second.lid, second.gid),
        second.path_to(first.lid, first.gid),
    );
    pair.requester.bring_up(
        QpAttr {
            ah_attr: out,
            ..pair.requester_attr()
        },
        State::RTS,
    )?;
    pair.responder.bring_up(
        QpAttr {
            ah_attr: back,
            port_num: 2,
            ..pair.responder_attr()
        },
        State::RTS,
    )?;
    if let Destination::Datagram { ah, .. } = &mut pair.to {
        *ah = dev.pd.create_ah(out)?;
    }
    Ok(pair)
}

fn traffic_survives_a_short_outage(dev: &Device) -> Result {
    let (control, pair) = (
        Control::of(dev)?,
        cross_port_pair(dev, |attr| attr.timeout = 19)?,
    );
    let source = dev.region(9000, FULL_ACCESS)?;
    let outage = control.take_down(2)?;
    pair.post(&[pair.wr(Op::Write(pair.remote.at(0)), source.sge(0, 9000))])?;
    expect_no_completion(&pair.send_cq);
    drop(outage);
    expect_success(&pair.send_cq, 0);
    assert_same_bytes(&pair.remote.read(0, 9000), &source.to_vec());
    Ok(())
}

fn outage_exhausts_retries(dev: &Device) -> Result {
    let (control, pair) = (Control::of(dev)?, cross_port_pair(dev, short_retries)?);
    let _outage = control.take_down(2)?;
    pair.post_and_expect(Op::Write(pair.remote.at(0)), vec![], Status::RETRY_EXC_ERR);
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

/// Arms migration at both ends of `pair`, which takes a packet each way.
fn arm(dev: &Device, pair: &QpPair, requesters: Path, responders: Path) -> Result {
    dev.require_cap(DeviceCaps::AUTO_PATH_MIG)?;
    rearm(&pair.requester, requesters)?;
    rearm(&pair.responder, responders)?;
    pair.check_traffic();
    if dev.kind == QpType::UC {
        pair.requester.post_recv(&[RecvWr {
            id: 1,
            sges: vec![],
        }])?;
        pair.responder
            .post_send(&[pair.wr(Op::Send, vec![]).unsignalled()])?;
        expect_success(&pair.send_cq, 1);
    }
    for qp in [&pair.requester, &pair.responder] {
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

fn expect_on(pair: &QpPair, path: Path) -> Result {
    for qp in [&pair.requester, &pair.responder] {
        let attr = qp.query()?;
        assert_eq!(
            (attr.migration, attr.port_num, attr.ah_attr),
            (Migration::MIGRATED, path.port, path)
        );
    }
    Ok(())
}

/// Migrates to port 2 and back. The end that requested it may or may not get an event.
fn migration_on_request(dev: &Device) -> Result {
    let pair = dev.pair()?;
    for path in [second_port(dev)?.loopback(), dev.address.loopback()] {
        arm(dev, &pair, path, path)?;
        migrate(&pair.requester)?;
        pair.check_traffic();
        let [initiator, follower] =
            [&pair.requester, &pair.responder].map(|qp| (EventType::PATH_MIG, qp.element()));
        dev.expect_events_allowing(&[follower], &[initiator]);
        expect_on(&pair, path)?;
    }
    Ok(())
}

fn migration_on_failure(dev: &Device) -> Result {
    let control = Control::of(dev)?;
    let pair = cross_port_pair(dev, |attr| (attr.timeout, attr.retry_cnt) = (16, 1))?;
    let path = dev.address.loopback();
    arm(dev, &pair, path, path)?;
    let _outage = control.take_down(2)?;
    pair.check(Transfer::Send, 9000);
    pair.check_traffic();
    dev.expect_events(&[
        (EventType::PORT_ERR, Element::Port(2)),
        (EventType::PATH_MIG, pair.requester.element()),
        (EventType::PATH_MIG, pair.responder.element()),
    ]);
    expect_on(&pair, path)
}

/// The responder expects its peer at another LID than the one that it migrates to.
fn migration_to_a_wrong_path(dev: &Device) -> Result {
    let (path, pair) = (second_port(dev)?.loopback(), dev.pair()?);
    arm(
        dev,
        &pair,
        path,
        Path {
            dlid: dev.address.lid,
            ..path
        },
    )?;
    migrate(&pair.requester)?;
    pair.post(&[pair.wr(Op::Write(pair.remote.at(0)), vec![])])?;
    let refusal = (EventType::PATH_MIG_ERR, pair.responder.element());
    dev.expect_events_allowing(
        &[refusal],
        &[refusal, (EventType::PATH_MIG, pair.requester.element())],
    );
    let attr = pair.responder.query()?;
    assert_eq!((attr.migration, attr.port_num), (Migration::ARMED, 1));
    assert!(pair
        .send_cq
        .poll()?
        .is_none_or(|wc| wc.status != Status::SUCCESS));
    Ok(())
}

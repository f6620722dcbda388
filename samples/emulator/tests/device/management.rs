// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The agents of two HCAs and their switch.

use crate::{manager::*, user::*};

#[test]
fn directed_routes_reach_every_node_of_a_cold_subnet() {
    let manager = Manager::new();
    assert_eq!(manager.peer_state(), 2);
    let describe = |route| {
        let response = manager.ask(route, GET, NODE_INFO, 0, &[]);
        assert_eq!(response[3..6], [0x81, 0x80, 0]);
        // The type, the count of ports, the low bytes of the GUID, and the port of arrival.
        (
            response[66],
            response[67],
            [response[82], response[83]],
            response[100],
        )
    };
    assert_eq!(describe(&[]), (1, 1, [1, 0], 1));
    assert_eq!(describe(SWITCH), (2, 2, [0xff, 0], 1));
    assert_eq!(describe(PEER), (1, 1, [2, 0], 1));
    assert_eq!(manager.send(2, mad(1, GET, NODE_INFO, 0, &[])), None);
}

#[test]
fn data_flows_only_by_the_managers_tables_and_is_counted_in_words() {
    let manager = Manager::bring_up();
    assert_eq!(manager.peer.events(), [LidChange, SmChange, PortActive]);
    let (a, b) = manager.connected(QpType::Rc);
    let mtu = 128 << a.query().path_mtu;
    assert_eq!(
        a.perform(request(Op::Write, b.at(0)), &[a.sge(0, 2 * mtu + 1)]),
        WcStatus::Success
    );
    let counters = b
        .node
        .run(with!(ProcessMad {
            mad: mad(4, GET, 0x12, 0, &[0, 1]),
            port: 1
        }))
        .unwrap()
        .mad;
    let counter = |at: usize| u32::from_be_bytes(counters[64 + at..68 + at].try_into().unwrap());
    // Three packets of LRH, BTH and ICRC, one RETH and padded data; and one acknowledgement back.
    assert_eq!([28, 36].map(counter), [(3 * 24 + 16 + 2 * mtu + 4) / 4, 3]);
    assert_eq!([24, 32].map(counter), [28 / 4, 1]);

    manager.ask(SWITCH, SET, LINEAR_TABLE, 0, &[0xff, 1, 0xff]);
    a.post(request(Op::Write, b.at(0)), &[]);
    a.node.subnet.run_for(600 * SECOND);
    assert_eq!(a.statuses(), [WcStatus::RetryExceeded]);
}

#[test]
fn a_refused_set_changes_nothing() {
    let manager = Manager::new();
    assert_eq!(
        manager.change(PEER, 1, |info| (info[17], info[32]) = (5, 4)),
        BAD_VALUE
    );
    assert_eq!(manager.change(PEER, 1, |info| info[16] = 0xc0), BAD_VALUE);
    assert_eq!(
        manager.peer.run(with!(QueryPort { port: 1 })).unwrap().lid,
        0
    );
    assert_eq!((manager.peer_state(), manager.peer.events()), (2, vec![]));
}

#[test]
fn a_link_change_is_trapped_until_the_manager_represses_it() {
    let manager = Manager::bring_up();
    manager.peer.events();
    assert_eq!(manager.change(SWITCH, 2, |info| info[33] |= 0x30), 0);
    assert_eq!(
        (manager.peer_state(), manager.peer.events()),
        (1, vec![PortError])
    );
    assert_eq!(manager.traps(2 * SECOND, false), [128, 128]);
    assert_eq!(manager.traps(SECOND, true), [128]);
    assert!(manager.traps(20 * SECOND, false).is_empty());
    assert_eq!(manager.ask(SWITCH, GET, SWITCH_INFO, 0, &[])[75] & 4, 4);
    assert_eq!(manager.change(SWITCH, 2, |info| info[33] |= 0x20), 0);
    assert_eq!(manager.peer_state(), 2);
}

#[test]
fn an_m_key_hides_a_port_until_its_lease_runs_out() {
    let manager = Manager::bring_up();
    // The key, a lease of 30 s, and protection against reads.
    assert_eq!(
        manager.change(PEER, 1, |info| (info[7], info[27], info[34]) =
            (0x5a, 30, 0x80)),
        0
    );
    let with_key = |method, key| {
        let mut mad = mad(1, method, PORT_INFO, 0, &[]);
        mad[31] = key;
        manager.send(2, mad)
    };
    assert_eq!(with_key(GET, 1), None);
    assert_eq!(
        with_key(GET, 0x5a).map(|response| response[64 + 45]),
        Some(1)
    );
    assert_eq!(manager.traps(SECOND, true), [256]);
    assert_eq!(with_key(GET, 1), None);
    manager.traps(31 * SECOND, true);
    assert_eq!(
        with_key(GET, 1).map(|response| response[64 + 7]),
        Some(0x5a)
    );
    assert_eq!(with_key(SET, 1), None);
}

#[test]
fn only_qp_0_can_send_an_smp() {
    let manager = Manager::bring_up();
    let (a, _) = manager.connected(QpType::Ud);
    a.write(0, &mad(1, SET, PORT_INFO, 0, &[]));
    let datagram = with!(Datagram { path: a.path_to(1) });
    let path = Path {
        destination_lid: 2,
        ..datagram.path
    };
    assert_eq!(
        a.perform(
            request(Op::Send, Datagram { path, ..datagram }),
            &[a.sge(0, 256)]
        ),
        WcStatus::Success
    );
    assert_eq!(a.node.counter(Counter::DroppedRefused), 1);
    assert_eq!(
        manager.peer.run(with!(QueryPort { port: 1 })).unwrap().lid,
        2
    );
}

#[test]
fn nonsense_from_a_manager_is_answered_or_dropped() {
    let mut answered = 0;
    for seed in 0..40 {
        let (manager, mut rng) = (Manager::bring_up(), fastrand::Rng::with_seed(seed));
        for _ in 0..200 {
            let mut data = noise(192, rng.u64(..));
            // Small values reach further: into ports, blocks and hops that exist.
            data.iter_mut().for_each(|byte| *byte >>= rng.u8(0..8));
            let modifier = rng.u32(..) >> rng.u8(0..32) << rng.u8(0..32);
            let mut mad = mad(
                [1, 0x81, 4][rng.usize(..3)],
                rng.u8(1..=2),
                rng.u16(0x10..0x1e),
                modifier,
                &data,
            );
            (mad[4], mad[6], mad[7]) = (
                rng.u8(..) & rng.u8(..) & 0x80,
                rng.u8(0..4),
                [1, 2, 3, 255][rng.usize(..4)],
            );
            mad[32..36].fill([0xff, 0xff, 0][rng.usize(..3)]);
            let lid = [0xffff, 1, 2, SWITCH_LID.into()][rng.usize(..4)];
            answered += u32::from(manager.send(lid, mad).is_some());
            _ = manager.peer.run(with!(ProcessMad {
                mad,
                port: rng.u8(0..3)
            }));
        }
        manager.traps(20 * SECOND, false);
    }
    assert!(answered > 500, "only {answered} requests were answered");
}

#[test]
fn an_m_key_holds_against_the_adapters_other_port() {
    let [node, _] = Subnet::boot();
    let set = |port, key: u8, edit: fn(&mut [u8])| {
        let ask = |mut mad: Mad| {
            mad[31] = key;
            node.run(with!(ProcessMad { mad, port })).unwrap()
        };
        let mut info = ask(mad(1, GET, PORT_INFO, 2, &[])).mad[64..128].to_vec();
        (info[32], info[33]) = (info[32] & 0xf0, info[33] & 0x0f);
        edit(&mut info);
        ask(mad(1, SET, PORT_INFO, 2, &info)).answered
    };
    assert_eq!(set(2, 0, |info| info[7] = 0x5a), 1);
    assert_eq!((set(1, 0, |info| info[17] = 9), node.lid(2)), (0, 257));
    assert_eq!((set(1, 0x5a, |info| info[17] = 9), node.lid(2)), (1, 265));
}

#[test]
fn a_packet_longer_than_a_links_mtu_is_discarded_there() {
    for (route, port, too_long) in [(&[][..], 1, 1), (SWITCH, 2, 0)] {
        let manager = Manager::bring_up();
        let (a, b) = manager.connected(QpType::Ud);
        // NeighborMTU: 1024 bytes.
        assert_eq!(manager.change(route, port, |info| info[36] = 0x30), 0);
        for bytes in [1025, 1024] {
            b.receive(0, &[b.sge(0, 4096)]);
            a.post(datagram_to(&b, Op::Send, QKEY), &[a.sge(0, bytes)]);
        }
        let arrived = Vec::from_iter(b.completions().iter().map(|entry| entry.bytes));
        assert_eq!(arrived, [40 + 1024]);
        assert_eq!(a.node.counter(Counter::DroppedTooLong), too_long);
    }
}

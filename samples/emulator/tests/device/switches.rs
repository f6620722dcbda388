// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Forwarding through several switches, by static routes and by a manager's tables.

use crate::{manager::*, topologies::*, user::*};
use ferro_ib::management::PortCounter::*;
use ferro_topology::{FatTree, PortId, Topology};
use std::collections::{BTreeMap, BTreeSet};

const P_KEY_TABLE: u16 = 0x16;
const SL_TO_VL_TABLE: u16 = 0x17;
const MULTICAST_TABLE: u16 = 0x1b;

impl Manager {
    /// Points a switch's entry for a LID below 64 at a port.
    pub fn route(&self, switch: u16, lid: usize, port: u8) {
        let mut block = self.at(FIRST_SWITCH + switch, GET, LINEAR_TABLE, 0, &[]);
        block[lid] = port;
        self.at(FIRST_SWITCH + switch, SET, LINEAR_TABLE, 0, &block);
    }

    fn subnet(&self) -> &Subnet {
        &self.peer.subnet
    }

    fn flow(&self, qp_type: QpType, tune: impl Fn(&mut QpAttributes)) -> (End, End) {
        self.subnet().inspector.borrow_mut().explain();
        flow([&self.smi.node, &self.peer], qp_type, tune)
    }

    /// Every route between two adapters, as the ports that it leaves switches by.
    fn routes(&self) -> Vec<Vec<PortId>> {
        let topology = self.subnet().fabric.borrow().subnet.topology.clone();
        let lid = |node, port| {
            self.subnet()
                .fabric
                .borrow()
                .subnet
                .port(PortId { node, port })
                .lid()
        };
        let (switches, adapters): (Vec<_>, Vec<_>) =
            (0..topology.nodes.len()).partition(|&node| topology.nodes[node].is_switch());
        let table =
            |switch| [0, 16].map(|block| self.at(lid(switch, 0), GET, LINEAR_TABLE, block, &[]));
        let tables = BTreeMap::from_iter(switches.into_iter().map(|it| (it, table(it))));
        let mut routes = Vec::new();
        for (&from, &to) in adapters
            .iter()
            .flat_map(|it| adapters.iter().map(move |to| (it, to)))
        {
            let (lid, mut route) = (usize::from(lid(to, 1)), Vec::new());
            let mut node = topology
                .peer(PortId {
                    node: from,
                    port: 1,
                })
                .unwrap()
                .node;
            while node != to {
                let port = tables[&node][lid / 1024][lid % 64];
                route.push(PortId { node, port });
                assert!(route.len() <= tables.len(), "a loop: {route:?}");
                node = topology.peer(PortId { node, port }).unwrap().node;
            }
            routes.push(route);
        }
        routes
    }
}

fn multicast(end: &End) {
    let path = with!(Path {
        destination_lid: 0xc001,
        destination_gid: [0xff; 16],
        global: 1,
        port: 1
    });
    let datagram = with!(Datagram {
        path,
        qpn: 0xff_ffff,
        qkey: QKEY
    });
    assert_eq!(
        end.perform(request(Op::Send, datagram), &[end.sge(0, 64)]),
        WcStatus::Success
    );
}

#[test]
fn static_routes_reach_everything_and_form_no_credit_loop() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let switches = rng.usize(1..12);
        let mut cables = Vec::from_iter((1..switches).map(|it| (it, rng.usize(..it))));
        cables.extend((0..rng.usize(..5)).map(|_| (rng.usize(..switches), rng.usize(..switches))));
        let homes = Vec::from_iter((0..12).map(|_| rng.usize(..switches)));
        let manager = Manager::on(fabric(&graph(switches, &cables, &homes), 2, 0));

        let routes = manager.routes();
        let pairs = routes.iter().flat_map(|route| route.windows(2));
        let mut waits = BTreeSet::from_iter(pairs.map(|pair| (pair[0], pair[1])));
        while !waits.is_empty() {
            let (count, waiting) = (
                waits.len(),
                BTreeSet::from_iter(waits.iter().map(|it| it.0)),
            );
            waits.retain(|(_, next)| waiting.contains(next));
            assert!(waits.len() < count, "seed {seed}: {waits:?}");
        }
        for lid in FIRST_SWITCH..FIRST_SWITCH + switches as u16 + 10 {
            manager.at(lid, GET, NODE_INFO, 0, &[]);
        }
        let (a, _) = manager.connected(QpType::Ud);
        let before = manager.peer.counter(Counter::RxPackets);
        multicast(&a);
        assert_eq!(manager.peer.counter(Counter::RxPackets), before + 1);
        assert_eq!(
            manager.subnet().ports_with(RelayErrors),
            [""; 0],
            "seed {seed}"
        );
    }
}

#[test]
fn static_routes_on_a_fat_tree_are_shortest_and_use_every_cable() {
    let tree = FatTree {
        pods: 2,
        cores: 4,
        ..FatTree::new(32, 2, 2)
    };
    let topology: Topology = tree.build().unwrap();
    let routes = Manager::on(fabric(&topology.to_string(), 2, 0)).routes();
    let with_length = |switches| routes.iter().filter(|it| it.len() == switches).count();
    assert_eq!([1, 3, 5].map(with_length), [32 * 8, 32 * 8, 32 * 16]);
    let used = BTreeSet::from_iter(routes.concat());
    assert_eq!(used.len(), 2 * topology.cables.len() - 32);
}

#[test]
fn traffic_counts_at_each_port_on_its_way_and_at_no_other() {
    let [first, second] = boot(fabric(
        &graph(4, &[(0, 1), (1, 2), (1, 3)], &[0, 2, 3]),
        2,
        0,
    ));
    let (a, b) = flow([&first, &second], QpType::Uc, |_| {});
    a.write(0, &noise(100_000, 1));
    a.write_to(&b, 100_000);
    assert_eq!(a.statuses(), [WcStatus::Success]);
    assert!(b.read(0, 100_000) == noise(100_000, 1));
    let subnet = &first.subnet;
    assert_eq!(
        subnet.ports_with(SentPackets),
        ["h0/1", "s0/1", "s1/2", "s2/21"]
    );
    assert_eq!(
        subnet.ports_with(ReceivedData),
        ["h1/1", "s0/20", "s1/1", "s2/1"]
    );
    assert_eq!(subnet.count("s1", 2, SentPackets), 25);
}

#[test]
fn a_routing_loop_costs_its_packets_and_counts_them() {
    for rate in [0, GIGABIT] {
        let ring = graph(4, &[(0, 1), (1, 2), (2, 0), (2, 3)], &[0, 3]);
        let manager = Manager::on(fabric(&ring, 2, rate));
        [(0, 1), (1, 2), (2, 2)].map(|(switch, port)| manager.route(switch, 2, port));
        let (a, b) = manager.flow(QpType::Rc, |_| {});
        a.write_to(&b, 5000);
        assert_eq!(a.statuses(), [WcStatus::RetryExceeded]);
        assert_eq!(manager.subnet().ports_with(LoopingErrors), ["s1/1"]);
        assert_eq!(manager.subnet().count("s1", 1, RelayErrors), 8 * 2);
        let said = "lost at switch \"s1\" port 1: the forwarding tables send LID 2 round in a loop";
        assert!(a.log().concat().contains(said));
    }
}

#[test]
fn a_multicast_loop_does_not_multiply_packets() {
    for rate in [0, GIGABIT] {
        let mesh = Vec::from_iter((0..8).flat_map(|near| (0..near).map(move |far| (near, far))));
        let manager = Manager::on(fabric(&graph(8, &mesh, &[0, 7]), 2, rate));
        for (switch, position) in (0..8).flat_map(|switch| [(switch, 0), (switch, 1 << 28)]) {
            manager.at(
                FIRST_SWITCH + switch,
                SET,
                MULTICAST_TABLE,
                position,
                &[0xff; 64],
            );
        }
        multicast(&manager.connected(QpType::Ud).0);
        assert_eq!(manager.peer.counter(Counter::RxPackets), 1);
        assert_eq!(
            manager.subnet().ports_with(LoopingErrors).len(),
            2 * (28 - 7)
        );
    }
}

#[test]
fn a_switch_discards_what_its_tables_and_its_mtu_forbid() {
    type Setting = fn(&Manager);
    let settings: [(Setting, _, _, _); 5] = [
        (
            |it| it.route(1, 2, 0xff),
            DlidMappingErrors,
            "s1/1",
            "has no port for LID 2",
        ),
        (
            |it| it.route(1, 2, 9),
            InactiveDiscards,
            "",
            "port 9: it has no cable",
        ),
        (
            |it| _ = it.at(FIRST_SWITCH + 1, SET, SL_TO_VL_TABLE, 0x102, &[0x0f]),
            VlMappingErrors,
            "s1/2",
            "has no VL for SL 1",
        ),
        (
            |it| _ = it.change(&[1, 1], 2, |info| info[36] = 0x30),
            MtuDiscards,
            "s1/2",
            "4096 bytes exceeds its MTU of 1024",
        ),
        (
            |it| it.route(1, 2, 22),
            SentPackets,
            "",
            "adapter \"h2\" port 1: that node has no guest",
        ),
    ];
    for (set, counter, port, said) in settings {
        let manager = Manager::on(fabric(&line(), 2, 0));
        set(&manager);
        let (a, b) = manager.flow(QpType::Uc, |it| it.path.service_level = 1);
        a.write_to(&b, 8192);
        a.completions();
        assert_eq!(manager.peer.counter(Counter::RxPackets), 0);
        if !port.is_empty() {
            assert_eq!(manager.subnet().ports_with(counter), [port]);
        }
        let log = a.log().concat();
        assert!(
            log.contains("a UC message is lost at ") && log.contains(said),
            "{log}"
        );
    }
}

#[test]
fn a_switch_enforces_partitions_in_each_direction_and_tells_its_manager() {
    // The sender is a full member of 0x8001 at index 1, and a limited one at index 3.
    for (switch, port, bit, counter, admitted) in [
        (
            &[1][..],
            20,
            8,
            ReceiveConstraintErrors,
            [[true, true], [false, true], [false, false]],
        ),
        (
            &[1, 1, 2],
            21,
            4,
            SendConstraintErrors,
            [[true, true], [true, false], [false, false]],
        ),
    ] {
        for (table, admitted) in [0x8001_u16, 0x0001, 0x8002].into_iter().zip(admitted) {
            let manager = Manager::on(fabric(&line(), 2, 0));
            assert_eq!(manager.change(switch, 0, |info| info[19] = 1), 0);
            manager.ask(switch, SET, P_KEY_TABLE, port << 16, &table.to_be_bytes());
            assert_eq!(manager.change(switch, port, |info| info[43] |= bit), 0);
            let arrived = [1, 3].map(|index| {
                let (a, b) = manager.flow(QpType::Uc, |it| it.pkey_index = index);
                let before = manager.peer.counter(Counter::RxPackets);
                a.write_to(&b, 8);
                manager.subnet().run_for(MILLISECOND);
                manager.peer.counter(Counter::RxPackets) > before
            });
            assert_eq!(arrived, admitted, "{counter:?} with {table:#x}");
            let refusals = usize::from(admitted.contains(&false));
            assert_eq!(manager.subnet().ports_with(counter).len(), refusals);
            assert_eq!(manager.traps(0, true), vec![259; refusals]);
        }
    }
}

#[test]
fn a_link_trains_at_the_best_that_both_ends_enable() {
    let text = line().replace("[1] \"s0\"[20]", "[1] \"s0\"[20] # lid 0 4xXDR");
    let manager = Manager::on(fabric(&text, 2, 0));
    let mode = || {
        let port = manager.smi.node.run(with!(QueryPort { port: 1 })).unwrap();
        (
            port.state,
            port.active_width,
            port.active_speed,
            port.extended_speed,
        )
    };
    assert_eq!(mode(), (4, 2, 128, 256));
    let retrain = |edit: fn(&mut [u8])| {
        assert_eq!(manager.change(&[], 1, edit), 0);
        assert_eq!(manager.change(&[], 1, |info| info[33] |= 0x20), 0);
        mode()
    };
    assert_eq!(retrain(|info| info[29] = 0x11), (4, 16, 128, 256));
    assert_eq!(manager.change(&[], 1, |info| info[29] = 8), BAD_VALUE);
    // An end that enables only 1X finds nothing in common with one that enables only 4X.
    assert_eq!(manager.change(&[1], 20, |info| info[29] = 1), 0);
    assert_eq!(retrain(|info| info[29] = 2).0, 1);
    assert_eq!(retrain(|info| info[29] = 0xff), (4, 1, 128, 256));
}

#[test]
fn transfers_through_switches_allocate_nothing() {
    let [first, second] = boot(fabric(&line(), 2, 0));
    let (a, b) = flow([&first, &second], QpType::Rc, |_| {});
    let allocations = [(); 2].map(|()| {
        a.write_to(&b, BUFFER);
        let ((), usage) = crate::heap::measure(|| first.subnet.run_for(SECOND));
        assert_eq!(a.statuses(), [WcStatus::Success]);
        usage.allocations
    });
    assert_eq!(allocations[1], 0);
}

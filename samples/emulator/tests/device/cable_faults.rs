// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Faults that select a cable or a switch of a topology.

use crate::{manager::*, topologies::*, user::*};
use ferro_control::PictureFormat;
use ferro_emulator::fabric::{Addresses, Fabric, Lids, Timing};
use ferro_ib::management::PortCounter::*;

fn across(rate: u64) -> (End, End) {
    let [first, second] = boot(fabric(&line(), 2, rate));
    first.subnet.inspector.borrow_mut().explain();
    flow([&first, &second], QpType::Rc, |_| {})
}

#[test]
fn loss_on_a_cable_counts_at_its_ends_and_a_transfer_survives_it() {
    for rate in [0, GIGABIT] {
        let (a, b) = across(rate);
        a.faults_with_seed(1, &["drop switch=s1 port=2 probability=1%"]);
        a.write(0, &noise(BUFFER as usize, 2));
        a.write_to(&b, BUFFER);
        a.node.subnet.run_for(10 * SECOND);
        assert_eq!(a.statuses(), [WcStatus::Success]);
        assert!(b.read(0, BUFFER) == noise(BUFFER as usize, 2));
        let (subnet, ends) = (&a.node.subnet, ["s1/2", "s2/1"]);
        assert!(subnet
            .ports_with(SymbolErrors)
            .iter()
            .all(|it| ends.contains(&&**it)));
        let lost = subnet.count("s2", 1, ReceiveErrors) + subnet.count("s1", 2, ReceiveErrors);
        assert!(
            lost > 1
                && a.ask(Request::Report)
                    .contains(&format!("fired {lost} times"))
        );
    }
}

#[test]
fn an_explanation_says_where_packets_are_lost() {
    for (spec, said) in [
        (
            "drop switch=s1 port=2",
            "its packets were lost at switch \"s2\" port 1: fault 1 hit its cable to switch \"s1\" port 2",
        ),
        ("drop switch=0x200000 port=1 opcode=ack", "were lost at switch \"s0\" port 1: fault 1"),
        (
            "link-down switch=S2 port=1",
            "lost at switch \"s1\" port 2: a fault took down its link to switch \"s2\" port 1",
        ),
        ("switch-down switch=s1 nth=2", "lost at switch \"s0\" port 1: a fault took switch \"s1\" down"),
        ("switch-down switch=s2", "node1 port 1 is not active: a fault took its switch down"),
        ("link-down adapter=h1", "node1 port 1 is not active: a fault took the link down"),
    ] {
        for rate in [0, GIGABIT] {
            let (a, b) = across(rate);
            a.fault(spec);
            a.write_to(&b, 1 << 20);
            assert_eq!(a.statuses(), [WcStatus::RetryExceeded], "{spec}");
            let log = a.log().join("\n");
            assert!(log.contains(said), "{spec}: {log}");

            a.ask(Request::clear());
            let (c, d) = flow([&a.node, &b.node], QpType::Rc, |_| {});
            c.write_to(&d, 1 << 20);
            assert_eq!(c.statuses(), [WcStatus::Success], "{spec}");
        }
    }
}

#[test]
fn a_transfer_outlasts_a_cable_that_is_pulled_under_it() {
    for spec in [
        "link-down switch=s1 port=2",
        "switch-down switch=s1",
        "link-flap switch=s2 port=1",
    ] {
        let (a, b) = across(GIGABIT);
        a.fault(&format!("{spec} nth=100 time=20ms"));
        a.write(0, &noise(BUFFER as usize, 3));
        a.write_to(&b, BUFFER);
        assert_eq!(a.statuses(), [WcStatus::Success], "{spec}");
        assert!(b.read(0, BUFFER) == noise(BUFFER as usize, 3));
        assert!(a.node.counter(Counter::Retransmissions) > 0);
        assert!(a.node.subnet.count("s2", 1, LinkDowned) > 0);
    }
}

#[test]
fn a_degraded_link_has_its_real_rate_until_it_is_repaired() {
    for (rate, spec, nanos_per_byte) in [
        (0, "width=1x speed=sdr", [0, 4, 0]),
        (0, "width=1", [0, 1, 0]),
        (GIGABIT, "speed=DDR", [8, 16, 8]),
    ] {
        let (a, b) = across(rate);
        let steps = [
            "link-up".into(),
            format!("degrade {spec}"),
            "link-up".into(),
        ];
        let found = steps.map(|step| {
            a.fault(&format!("{step} switch=s0 port=1"));
            let start = a.node.subnet.now.get();
            a.write_to(&b, BUFFER);
            (a.completions()[0].timestamp - start) / u64::from(BUFFER)
        });
        assert_eq!(found, nanos_per_byte, "{spec}");
    }
}

#[test]
fn a_switch_that_returns_has_forgotten_its_manager() {
    let topology = fabric(&line(), 2, 0).subnet.topology;
    let cold = Addresses::Infiniband(Lids::Unassigned);
    let manager = Manager::on(Fabric::of(topology, cold, Timing::default()));
    let lid = || manager.ask(&[1, 1], GET, PORT_INFO, 0, &[])[64 + 17];
    assert_eq!(manager.change(&[1, 1], 0, |info| info[17] = 9), 0);
    assert_eq!(lid(), 9);
    manager.smi.fault("switch-down switch=s1 time=1s");
    let state = || manager.ask(&[1], GET, PORT_INFO, 1, &[])[64 + 32] & 15;
    assert_eq!(state(), 1);
    manager.peer.subnet.run_for(SECOND);
    assert_eq!((state(), lid()), (2, 0));
}

#[test]
fn counters_are_set_rise_saturate_and_are_reset() {
    let (a, _) = pair(QpType::Rc);
    let ask = |method, attribute, request: &[u8]| {
        let mad = mad(4, method, attribute, 0, request);
        a.node.run(with!(ProcessMad { mad, port: 1 })).unwrap().mad[64..].to_vec()
    };
    let symbol_errors = |port| {
        let [short, long] = [0x12, 0x1d].map(|attribute| ask(GET, attribute, &[0, port]));
        let long = u64::from_be_bytes(long[72..80].try_into().unwrap());
        (u16::from_be_bytes([short[4], short[5]]), long)
    };
    a.fault("counter node=0 port=1 value=65000 rate=100");
    a.fault("counter node=0 port=2 name=symbol-error-counter value=7");
    a.node.subnet.run_for(2 * SECOND);
    assert_eq!(
        [1, 2, 255].map(symbol_errors),
        [(65200, 65200), (7, 7), (65207, 65207)]
    );
    a.node.subnet.run_for(8 * SECOND);
    a.ask(Request::clear());
    a.node.subnet.run_for(SECOND);
    assert_eq!(symbol_errors(1), (65535, 66000));
    ask(SET, 0x12, &[0, 255, 0, 1]);
    assert_eq!([1, 2].map(symbol_errors), [(0, 66000), (0, 7)]);
    ask(SET, 0x1d, &[0, 2, 0, 0, 0, 0, 0, 1]);
    assert_eq!(symbol_errors(255), (0, 66000));
}

#[test]
fn a_passed_threshold_is_trapped() {
    let manager = Manager::on(fabric(&line(), 2, 0));
    assert_eq!(manager.change(&[1, 1], 0, |info| info[19] = 1), 0);
    for (name, trap) in [
        ("LocalLinkIntegrityErrors", 129),
        ("ExcessiveBufferOverrunErrors", 130),
    ] {
        manager.peer.subnet.run_for(2 * SECOND);
        manager
            .smi
            .fault(&format!("counter switch=s1 port=2 name={name} value=1"));
        assert_eq!(manager.traps(0, true), [trap]);
    }
}

#[test]
fn a_picture_shows_each_cables_condition() {
    let text = graph(3, &[(0, 1), (1, 2), (0, 2), (0, 2), (0, 2)], &[0, 1]);
    let [first, second] = boot(fabric(&text, 2, 0));
    let (a, b) = flow([&first, &second], QpType::Uc, |_| {});
    a.write_to(&b, 1_000_000);
    a.completions();
    a.fault("link-down switch=s2 port=2");
    a.fault("counter switch=s2 port=3 value=12");
    a.fault("degrade switch=s2 port=4 width=1x");
    let dot = a.ask(Request::Draw(PictureFormat::Dot));
    let edges = dot.lines().filter(|line| line.contains(" -- "));
    let field = |line: &str, name| {
        line.split(name)
            .nth(1)
            .unwrap()
            .split('"')
            .nth(1)
            .map(String::from)
    };
    let shown = edges.map(|line| {
        [" class", " label"]
            .map(|name| field(line, name).unwrap())
            .join(": ")
    });
    let expected =
        "traffic: 1.0 MB|down: errors: 2, down|errors: errors: 12|degraded: errors: 2, 1xQDR|\
                    idle: |traffic: 1.0 MB|traffic: 1.0 MB";
    assert_eq!(Vec::from_iter(shown).join("|"), expected);
    let svg = a.ask(Request::Draw(PictureFormat::Svg));
    assert!(
        svg.contains("port 3 sent 0 B, SymbolErrorCounter 12</title>"),
        "{svg}"
    );
    a.ask(Request::ClearErrors);
    let dot = a.ask(Request::Draw(PictureFormat::Dot));
    assert!(dot.contains("1.0 MB") && !dot.contains("errors"), "{dot}");
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Faults of packets and of links.

use crate::user::*;
use ferro_emulator::fabric::{Fabric, Lids};
use ferro_ib::wire::mad::{class, method, Mad};

const PACKET_FAULTS: &[&str] = &[
    "drop probability=5%",
    "duplicate probability=5%",
    "reorder probability=5%",
    "delay probability=2% time=6ms",
    "corrupt probability=2%",
];

/// Returns the log and the report.
fn run_under_faults(qp_type: QpType, seed: u64) -> (Vec<String>, String) {
    let (a, b) = user_pair(qp_type);
    a.faults_with_seed(seed, PACKET_FAULTS);
    let data = noise(400_000, seed);
    a.write(0, &data);
    a.write_to(&b, 400_000);
    a.post(request(Op::Read, b.at(0)), &[a.sge(500_000, 400_000)]);
    for _ in 0..200 {
        a.post(
            request(
                Op::FetchAdd,
                Remote {
                    operand: 3,
                    ..b.at(1 << 20)
                },
            ),
            &[a.sge(1 << 20, 8)],
        );
    }
    a.node.subnet.run_for(60 * SECOND);
    assert_eq!(a.statuses(), [WcStatus::Success; 202], "seed {seed}");
    assert!(
        b.read(0, 400_000) == data && a.read(500_000, 400_000) == data,
        "seed {seed}"
    );
    assert_eq!(b.read(1 << 20, 8), 600u64.as_bytes(), "seed {seed}");
    for counter in [
        Counter::Retransmissions,
        Counter::DroppedByFault,
        Counter::DroppedBadCrc,
    ] {
        assert!(a.node.counter(counter) > 0, "{counter:?}");
    }
    (a.log(), a.ask(Request::Report))
}

#[test]
fn rc_and_xrc_come_through_every_packet_fault_at_once() {
    for seed in 0..4 {
        let (_, report) =
            run_under_faults([QpType::Rc, QpType::XrcInitiator][seed as usize % 2], seed);
        assert_eq!(report.matches(" fired ").count(), 5, "{report}");
    }
}

#[test]
fn a_seed_decides_the_faults() {
    let first = run_under_faults(QpType::Rc, 7);
    assert_eq!(first, run_under_faults(QpType::Rc, 7));
    assert_ne!(first.0[1..], run_under_faults(QpType::Rc, 8).0[1..]);
}

#[test]
fn faults_depend_neither_on_a_qps_psns_nor_on_other_traffic() {
    let run = |psn, noisy| {
        let (a, b) = connect(users(QpType::Uc, false), |qp| {
            (qp.send_psn, qp.receive_psn) = (psn, psn)
        });
        a.faults_with_seed(3, &["drop probability=10%"]);
        for _ in 0..100 {
            a.write_to(&b, 8);
            if noisy {
                b.write_to(&a, 8);
                a.node.subnet.run_for(1000);
            }
        }
        a.completions();
        Vec::from_iter(
            a.log()
                .into_iter()
                .filter(|note| note.contains("hit node0"))
                .take(4),
        )
    };
    assert_eq!(run(5, false).len(), 4);
    assert_eq!(run(5, false), run(0xff_fff0, true));
}

/// Which of the datagrams 1 to 6 arrive, and in which order.
fn arrivals(spec: &str) -> Vec<u32> {
    let (a, b) = user_pair(QpType::Ud);
    a.fault(spec);
    for number in 1..=6 {
        (0..2).for_each(|_| b.receive(0, &[b.sge(0, 64)]));
        let mut header = datagram_to(&b, Op::SendWithImmediate, QKEY);
        header.immediate_or_key = number;
        a.post(header, &[a.sge(0, 8)]);
    }
    Vec::from_iter(
        b.completions()
            .iter()
            .map(|completion| completion.immediate_or_key),
    )
}

#[test]
fn each_kind_and_selector_takes_exactly_its_packets() {
    let all: &[u32] = &[1, 2, 3, 4, 5, 6];
    for (spec, expected) in [
        ("drop nth=2", &[1, 3, 4, 5, 6][..]),
        ("drop every=3", &[1, 2, 4, 5]),
        ("drop after=4", &[1, 2, 3, 4]),
        ("drop after=1 every=2 count=1", &[1, 2, 4, 5, 6]),
        ("drop count=2", &[3, 4, 5, 6]),
        (
            "drop node=0 port=1 qp=0x100 owner=user transport=ud opcode=send",
            &[],
        ),
        ("duplicate nth=1", &[1, 1, 2, 3, 4, 5, 6]),
        ("reorder nth=2", &[1, 3, 2, 4, 5, 6]),
        ("reorder", &[2, 1, 4, 3, 6, 5]),
        ("delay nth=2", &[1, 3, 4, 5, 6, 2]),
        ("corrupt nth=6", &[1, 2, 3, 4, 5]),
        ("link-down node=1 nth=1", all),
        ("link-down node=0 nth=3", &[1, 2, 3]),
        ("reorder nth=6", all),
        ("drop node=1", all),
        ("drop port=2", all),
        ("drop qp=0x101", all),
        ("drop owner=kernel", all),
        ("drop transport=rc", all),
        ("drop opcode=write", all),
        ("drop class=any", all),
        ("drop at=1s", all),
        ("drop probability=0", all),
    ] {
        assert_eq!(arrivals(spec), expected, "{spec}");
    }
}

#[test]
fn management_is_spared_unless_its_class_is_named() {
    for (spec, answers) in [
        ("drop", 1),
        ("drop class=cm", 1),
        ("drop class=perf", 0),
        ("drop class=4 node=1", 0),
    ] {
        let [first, second] = Subnet::boot_on(Fabric::new(2, 1, Lids::Static));
        let end = End::new(&first, QpType::Gsi, Options::default());
        let qkey = 0x8001_0000;
        end.bring_up(with!(QpAttributes { qkey }));
        end.fault(spec);
        end.write(0, &Mad::request(class::PERFORMANCE, method::GET, 1).0);
        end.receive(0, &[end.sge(1024, 512)]);
        let path = with!(Path {
            destination_lid: second.lid(1),
            port: 1
        });
        end.post(
            request(Op::Send, with!(Datagram { path, qpn: 1, qkey })),
            &[end.sge(0, 256)],
        );
        assert_eq!(end.completions().len(), 1 + answers, "{spec}");
    }
}

#[test]
fn corruption_with_a_good_crc_changes_one_bit_unnoticed() {
    let (a, b) = user_pair(QpType::Rc);
    a.fault("corrupt crc=good count=1");
    a.write_to(&b, 3000);
    assert_eq!(a.statuses(), [WcStatus::Success]);
    assert_eq!(
        b.read(0, 3000)
            .iter()
            .map(|byte| byte.count_ones())
            .sum::<u32>(),
        1
    );
}

#[test]
fn a_dead_link_costs_exactly_the_retries_and_the_rest_flush() {
    let (a, b) = connect(users(QpType::Rc, false), |qp| {
        (qp.timeout, qp.retry_count) = (12, 3)
    });
    a.fault("link-down node=1 port=1");
    let start = a.node.subnet.now.get();
    (0..3).for_each(|_| a.write_to(&b, 8));
    let ends = Vec::from_iter(
        a.completions()
            .iter()
            .map(|c| (c.status, c.timestamp - start)),
    );
    let statuses = [
        WcStatus::RetryExceeded,
        WcStatus::Flushed,
        WcStatus::Flushed,
    ];
    assert_eq!(
        ends,
        statuses.map(|status| (status as u8, 4 * (4096 << 12)))
    );
}

#[test]
fn links_go_and_come_as_told() {
    let (_, b) = user_pair(QpType::Rc);
    let events_within = |time| {
        b.node.subnet.run_for(time);
        b.node.events()
    };
    b.node.events();
    b.fault("link-flap node=1 port=1 time=10ms cycles=2 at=5ms");
    assert_eq!(events_within(4 * MILLISECOND), []);
    assert_eq!(events_within(10 * MILLISECOND), [PortError]);
    assert_eq!(events_within(SECOND), [PortActive, PortError, PortActive]);
    for ending in [Request::inject("link-up"), Request::clear()] {
        b.fault("link-down node=1");
        assert_eq!(events_within(SECOND), [PortError; 2]);
        b.ask(ending);
        assert_eq!(events_within(SECOND), [PortActive; 2]);
    }
    assert_eq!(b.node.subnet.step(), None);
}

#[test]
fn the_report_warns_of_a_fault_that_never_fired() {
    let (a, b) = user_pair(QpType::Rc);
    a.faults_with_seed(9, &["drop nth=1", "drop opcode=read"]);
    a.write_to(&b, 8);
    assert_eq!(a.statuses(), [WcStatus::Success]);
    assert_eq!(
        a.log(),
        [
            "fault seed 9",
            "fault 1 (drop nth=1) hit node0 QP 0x100, write packet 1"
        ]
    );
    a.ask(Request::clear());
    assert_eq!(a.ask(Request::Report),
        "fault seed 9\nfault 1 (drop nth=1) fired once\nwarning: fault 2 (drop opcode=read) never fired\n"
    );
}

#[test]
fn a_request_with_a_bad_part_changes_nothing() {
    let (a, _) = user_pair(QpType::Rc);
    a.fault("rnr");
    let before = a.ask(Request::Report);
    for (specs, clear) in [(vec!["drop", "lose"], true), (vec!["drop"; 256], false)] {
        let faults = Faults::from_specs(specs);
        assert!(a.try_ask(Request::Inject { faults, clear }).is_err());
    }
    assert_eq!(a.ask(Request::Report), before);
}

#[test]
fn a_fault_has_to_fire_unless_it_is_optional_or_has_a_probability() {
    for (spec, passes) in [
        ("drop nth=1", true),
        ("drop opcode=read", false),
        ("drop opcode=read probability=100%", false),
        ("drop opcode=read probability=99%", true),
        ("drop opcode=read optional=yes", true),
        ("drop opcode=read optional=no", false),
    ] {
        let (a, b) = user_pair(QpType::Rc);
        a.fault(spec);
        a.write_to(&b, 8);
        a.completions();
        for _ in ["while active", "after a clear"] {
            let verdict = a.try_ask(Request::CheckFired);
            assert_eq!(verdict.is_ok(), passes, "{spec}: {verdict:?}");
            a.ask(Request::clear());
        }
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Counters for QPs.

use crate::user::*;

#[test]
fn a_set_counts_its_qps_while_they_are_bound_and_the_port_counts_the_rest() {
    let (a, b) = pair(QpType::Rc);
    let set = b
        .node
        .run(with!(CreateCounterSet { port: 1 }))
        .unwrap()
        .number;
    let bind = |set| b.node.run(with!(BindCounterSet { qp: b.qpn, set }));
    let counters = [Counter::RxBytes, Counter::TxPackets, Counter::TxRnrNaks];
    let in_set = || {
        let values = b.node.run(with!(QueryCounterSet { set })).unwrap().values;
        counters.map(|counter| values[counter as usize])
    };
    let in_port = || counters.map(|counter| b.node.counter(counter));
    let write = |bytes| {
        a.write_to(&b, bytes);
        assert_eq!(a.statuses(), [WcStatus::Success]);
    };

    write(1);
    bind(set).unwrap();
    write(20);
    a.fault("rnr count=1 owner=any");
    b.receive(0, &[]);
    assert_eq!(
        a.perform(request(Op::Send, b.at(0)), &[]),
        WcStatus::Success
    );
    assert_eq!(bind(set + 1), Err(Status::NoSuchObject));
    bind(NO_OBJECT).unwrap();
    write(300);
    assert_eq!((in_set(), in_port()), ([20, 3, 1], [301, 2, 0]));

    bind(set).unwrap();
    b.node.destroy(ObjectKind::CounterSet, set).unwrap();
    write(4000);
    assert_eq!(in_port()[0], 4301);
    assert_eq!(
        b.node.run(with!(CreateCounterSet { port: 3 })).err(),
        Some(Status::Invalid)
    );
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How long a control command waits for traffic.

use crate::user::*;

/// Keeps many QPs of a node busy with its own port, and returns one of them.
fn flood(node: &Rc<Node>) -> End {
    let end = || {
        End::new(
            node,
            QpType::Rc,
            with!(Options {
                buffer_bytes: Some(1 << 20)
            }),
        )
    };
    let pairs = Vec::from_iter((0..4).map(|_| connect((end(), end()), |_| {})));
    for (a, b) in &pairs {
        (0..200).for_each(|_| a.write_to(b, 1 << 20));
    }
    pairs.into_iter().next().unwrap().0
}

/// How many quanta a command takes, each of which lasts `time`.
fn quanta_of_a_command(node: &Node, time: u64) -> usize {
    let header = with!(CommandHeader {
        opcode: Opcode::QueryDevice as u16
    });
    let slot = node.submit(header, QueryDevice::default().as_bytes());
    let is_done = |_: &usize| {
        node.subnet.step();
        node.subnet.now.set(node.subnet.now.get() + time);
        node.is_done(slot)
    };
    (1..).find(is_done).unwrap()
}

#[test]
fn an_idle_nodes_command_does_not_wait_for_its_neighbour() {
    let [busy, idle] = Subnet::boot();
    let sender = flood(&busy);
    assert_eq!(quanta_of_a_command(&idle, 0), 1);
    assert!(sender.cq.poll().len() < 200, "the flood was over");
}

#[test]
fn slow_traffic_holds_a_command_for_far_less_than_the_drivers_deadline() {
    let [busy, _] = Subnet::boot();
    let sender = flood(&busy);
    assert_eq!(quanta_of_a_command(&busy, SECOND), 2);
    assert!(sender.cq.poll().len() < 200, "the flood was over");
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! UD: addresses, keys and multicast.

use crate::pair::*;

const GROUP: [u8; 16] = [0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1];

fn to(end: &End) -> Datagram {
    with!(Datagram {
        path: end.path_to(1),
        qpn: end.qpn,
        qkey: QKEY
    })
}

fn gid(end: &End) -> [u8; 16] {
    end.node.run(with!(QueryGid { port: 1 })).unwrap().bytes
}

#[test]
fn the_first_40_bytes_are_the_grh_if_there_is_one() {
    let (a, b) = pair(QpType::Ud);
    a.write(0, b"hello");
    for global in [0, 1] {
        let mut datagram = to(&b);
        (datagram.path.global, datagram.path.destination_gid) = (global, gid(&b));
        (datagram.path.traffic_class, datagram.path.flow_label) = (0xab, 0x12345);
        (datagram.path.hop_limit, datagram.path.service_level) = (64, 3);
        b.receive(1, &[b.sge(0, 45)]);
        assert_eq!(
            a.perform(request(Op::Send, datagram), &[a.sge(0, 5)]),
            WcStatus::Success
        );
        let [got] = b.completions().try_into().unwrap();
        assert_eq!((got.bytes, got.source_qpn, got.source_lid), (45, a.qpn, 1));
        assert_eq!((got.flags, got.service_level), (CompletionFlags(global), 3));
        let grh = match global {
            0 => vec![0; 40],
            _ => [
                &[0x6a, 0xb1, 0x23, 0x45, 0, 32, 0x1b, 64][..],
                &gid(&a),
                &gid(&b),
            ]
            .concat(),
        };
        assert_eq!(b.read(0, 45), [&grh[..], b"hello"].concat());
    }
}

#[test]
fn a_datagram_that_does_not_match_is_dropped_and_counted() {
    type Spoil = fn(&mut Datagram);
    let cases: [(Spoil, u16, Counter); 5] = [
        (|d| d.qkey += 1, 0, Counter::DroppedQkey),
        (|d| d.qpn += 1, 0, Counter::DroppedUnknownQp),
        (|d| d.path.global = 1, 0, Counter::DroppedWrongAddress),
        // Two limited members, and an empty entry.
        (|_| {}, 3, Counter::DroppedPkey),
        (|_| {}, 9, Counter::DroppedPkey),
    ];
    for (mutate, pkey_index, counter) in cases {
        let (a, b) = tuned(QpType::Ud, |attributes| attributes.pkey_index = pkey_index);
        let mut datagram = to(&b);
        mutate(&mut datagram);
        b.receive(1, &[b.sge(0, 40)]);
        assert_eq!(
            a.perform(request(Op::Send, datagram), &[]),
            WcStatus::Success
        );
        assert_eq!((b.statuses(), b.node.counter(counter)), (vec![], 1));
    }
}

#[test]
fn a_failed_send_stops_only_the_send_queue() {
    let (a, b) = pair(QpType::Ud);
    a.receive(1, &[a.sge(0, 40)]);
    a.post(request(Op::Send, to(&b)), &[a.sge(0, 4097)]);
    a.post(request(Op::Send, to(&b)), &[]);
    assert_eq!(
        (a.statuses(), a.state()),
        (vec![WcStatus::LocalLength, WcStatus::Flushed], QpState::Sqe)
    );
    assert_eq!(b.perform(request(Op::Send, to(&a)), &[]), WcStatus::Success);
    assert_eq!(a.statuses(), [WcStatus::Success]);
    a.move_to(QpState::Rts);
    assert_eq!(a.perform(request(Op::Send, to(&b)), &[]), WcStatus::Success);
}

#[test]
fn multicast_reaches_each_member_once_here_and_there() {
    for (flags, echoes) in [(QpFlags::NONE, 1), (QpFlags::BLOCK_MULTICAST_LOOPBACK, 0)] {
        let (a, b) = connect(unconnected(QpType::Ud, with!(Options { flags })), |_| {});
        let end = |node| End::new(node, QpType::Ud, with!(Options { flags }));
        let (neighbour, leaver) = connect((end(&a.node), end(&b.node)), |_| {});
        let ends = [&a, &b, &neighbour, &leaver];
        for (end, attach) in ends
            .repeat(2)
            .into_iter()
            .map(|end| (end, 1))
            .chain([(&leaver, 0)])
        {
            (end.node.run(with!(Multicast {
                gid: GROUP,
                qp: end.qpn,
                lid: 0xc001,
                attach
            })))
            .unwrap();
            end.receive(1, &[end.sge(0, 40)]);
        }
        let path = with!(Path {
            destination_gid: GROUP,
            destination_lid: 0xc001,
            port: 1,
            global: 1
        });
        let mut header = request(
            Op::Send,
            with!(Datagram {
                path,
                qpn: 0xff_ffff,
                qkey: QKEY
            }),
        );
        header.flags = SendFlags::NONE;
        a.post(header, &[]);
        assert_eq!(ends.map(|end| end.completions().len()), [echoes, 1, 1, 0]);
    }
}

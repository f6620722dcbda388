// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Seeded nonsense in rings and commands, beside a connection that must not be affected.

use crate::pair::*;
use fastrand::Rng;
use ferro_abi::registers::DeviceState;

/// Overwrites a few fields' worth of bytes with values that tend to find edges.
fn mutate(rng: &mut Rng, bytes: &mut [u8]) {
    for _ in 0..rng.usize(..3) {
        let width = 1 << rng.usize(..4);
        let value = [0, u64::MAX, 1 << 31, rng.u64(..40), rng.u64(..)][rng.usize(..5)];
        let mut fields = bytes.chunks_exact_mut(width);
        if let Some(field) = fields.nth(rng.usize(..fields.len().max(1))) {
            field.copy_from_slice(&value.as_bytes()[..width]);
        }
    }
}

fn post_garbage(rng: &mut Rng, end: &End, peer: &End, window_key: u32) {
    let opcode = *rng.choice(Op::ALL).unwrap();
    let address = end.buffer;
    let mut header = match opcode {
        _ if end.qp_type == QpType::Ud => request(
            Op::Send,
            with!(Datagram {
                path: peer.path_to(1),
                qpn: peer.qpn,
                qkey: QKEY
            }),
        ),
        Op::BindWindow => request(
            opcode,
            with!(Bind {
                address,
                bytes: 64,
                window_key,
                region_key: end.key
            }),
        ),
        _ => request(
            opcode,
            Remote {
                flush_type: 1,
                ..peer.at(0)
            },
        ),
    };
    (header.count, header.immediate_or_key) = (2, window_key);
    let mut sges = [end.sge(0, 8), end.sge(8, rng.u32(..2) * 3000)];
    mutate(rng, header.as_mut_bytes());
    mutate(rng, sges.as_mut_bytes());
    end.sends.push(&header, sges.as_bytes());
    end.ring(&end.sends);

    let (mut header, mut sges) = (with!(ReceiveHeader { sges: 1 }), [peer.sge(0, 4000)]);
    mutate(rng, header.as_mut_bytes());
    mutate(rng, sges.as_mut_bytes());
    peer.receives.push(&header, sges.as_bytes());
    if rng.u8(..20) == 0 {
        let queue = rng
            .choice([&end.sends, &peer.receives, &end.cq.queue])
            .unwrap();
        queue.set(Word::SoftwareIndex, rng.u32(..600));
    }
}

#[test]
fn nonsense_in_rings_harms_only_its_own_queues() {
    let mut rng = Rng::with_seed(1);
    for qp_type in [QpType::Rc, QpType::Uc, QpType::Ud, QpType::XrcInitiator].repeat(4) {
        let options = with!(Options {
            srq: rng.bool(),
            user_context: true
        });
        let (a, b) = unconnected(qp_type, options);
        let end = |node| End::new(node, QpType::Rc, Options::default());
        let (c, d) = connect((end(&a.node), end(&b.node)), |_| {});
        let window = with!(CreateRegion {
            pd: a.pd,
            kind: RegionKind::Window2 as u8
        });
        let window_key = a.node.run(window).unwrap().number;
        for _ in 0..100 {
            for (end, peer) in [(&a, &b), (&b, &a)] {
                end.move_to(QpState::Reset);
                end.sends.set(Word::SoftwareIndex, 0);
                for queue in [&end.receives, &end.cq.queue] {
                    queue.set(Word::SoftwareIndex, queue.word(Word::DeviceIndex));
                }
                if !end.node.events().contains(&CqError) && end.try_init(peer) {
                    end.bring_up(peer.attributes_of_peer());
                }
            }
            (0..3).for_each(|_| post_garbage(&mut rng, &a, &b, window_key));
            a.node.subnet.run_for(2_000_000);
        }
        assert!(d.read(0, BUFFER).iter().all(|&byte| byte == 0));
        assert_eq!(
            c.perform(request(Op::Write, d.at(0)), &[c.sge(0, 8)]),
            WcStatus::Success
        );
    }
}

impl End {
    /// False once the QP's CQ has failed.
    fn try_init(&self, peer: &End) -> bool {
        let rule = ferro_abi::transition::rule(self.qp_type, QpState::Reset, QpState::Init);
        let attributes = QpAttributes {
            state: QpState::Init as u8,
            ..peer.attributes_of_peer()
        };
        let mask = rule.unwrap().required | QpMask::STATE;
        self.node
            .run(with!(ModifyQp {
                attributes,
                qp: self.qpn,
                mask
            }))
            .is_ok()
    }
}

#[test]
fn nonsense_in_commands_is_answered() {
    fn sample<C: Command>(request: C) -> (Opcode, Vec<u8>) {
        (C::OPCODE, request.as_bytes().to_vec())
    }
    let mut rng = Rng::with_seed(2);
    let (a, b) = connect(
        unconnected(QpType::Rc, with!(Options { srq: true })),
        |_| {},
    );
    let (pd, cq, qp, srq) = (a.pd, a.cq.number, a.qpn, a.srq);
    let (page, ring) = (
        extent(a.node.pages(PAGE), PAGE),
        Ring::for_completions(1).unwrap().shape(),
    );
    let mut samples = Vec::from_iter(Opcode::ALL.iter().map(|&opcode| (opcode, vec![0; 8])));
    samples.extend([
        sample(with!(CreateRegion { bytes: PAGE, pd })),
        sample(with!(ModifyRegion {
            bytes: PAGE,
            pd,
            key: a.key,
            changes: RegionChanges::KNOWN
        })),
        sample(with!(CreateCq {
            ring,
            event_queue: 1
        })),
        sample(with!(ResizeCq { ring, cq })),
        sample(with!(CreateSrq { ring, pd })),
        sample(with!(ModifySrq {
            ring,
            srq,
            changes: SrqChanges::KNOWN
        })),
        sample(with!(CreateQp {
            pd,
            send_cq: cq,
            receive_cq: cq,
            srq,
            qp_type: 2
        })),
        sample(with!(ModifyQp {
            attributes: a.query(),
            qp,
            mask: QpMask::STATE,
            from: 3
        })),
        sample(with!(Multicast {
            gid: [0xff; 16],
            qp,
            lid: 0xc000,
            attach: 1
        })),
    ]);
    let mut accepted = 0;
    for _ in 0..20_000 {
        let ((opcode, mut request), mut extents) = (rng.choice(&samples).unwrap().clone(), [page]);
        mutate(&mut rng, &mut request);
        // Keep rings off the command queue, which the test still needs.
        mutate(&mut rng, extents[0].bytes.as_mut_bytes());
        let extents = &extents[..rng.usize(..2)];
        accepted += u32::from(a.node.run_raw(opcode as u16, &request, extents).is_ok());
    }
    assert!((1_000..19_000).contains(&accepted), "{accepted}");
    assert_eq!([a.node.state(), b.node.state()], [DeviceState::Running; 2]);
}

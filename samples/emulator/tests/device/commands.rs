// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The command queue, the limits and the states of the device.

use crate::pair::*;
use ferro_abi::memory::Extent;
use ferro_abi::registers::{Control, DeviceState, COMMAND_DOORBELL, CONTROL, CONTROL_BAR};

/// Creates objects up to `limit` and one more, then again after destroying one.
fn fill<C: Command<Reply = Created>>(
    node: &Node,
    kind: ObjectKind,
    limit: u32,
    request: C,
    extents: &[Extent],
) {
    let create = || {
        node.run_with(request, extents)
            .map(|created| created.number)
    };
    let numbers = Vec::from_iter((0..limit).map(|_| create().unwrap()));
    assert_eq!(create(), Err(Status::Exhausted));
    node.destroy(kind, numbers[0]).unwrap();
    let successor = create().unwrap();
    assert!(kind == ObjectKind::Context || !numbers.contains(&successor));
}

#[test]
fn every_limit_can_be_reached_and_not_passed() {
    use ObjectKind::*;
    let [node, _] = Subnet::boot();
    let info = node.run(QueryDevice::default()).unwrap();
    assert!(info.max_qps.min(info.max_cqs) >= 16_384 && info.max_regions >= 65_536);
    let (pd, cq) = (node.allocate(Pd), node.create_cq(1));
    for (kind, limit) in [
        (Context, info.max_contexts),
        (Pd, info.max_pds - 1),
        (Xrcd, info.max_xrcds),
    ] {
        fill(
            &node,
            kind,
            limit,
            with!(Allocate { kind: kind as u8 }),
            &[],
        );
    }
    for (kind, limit) in [
        (RegionKind::Mapped, info.max_regions),
        (RegionKind::Window2, info.max_windows),
    ] {
        fill(
            &node,
            Region,
            limit,
            with!(CreateRegion {
                pd,
                kind: kind as u8
            }),
            &[],
        );
    }
    let (page, ring) = ([cq.queue.extent()], cq.queue.ring.shape());
    fill(
        &node,
        Cq,
        info.max_cqs - 1,
        with!(CreateCq {
            ring,
            event_queue: 1
        }),
        &page,
    );
    fill(
        &node,
        Srq,
        info.max_srqs,
        with!(CreateSrq { ring, pd }),
        &page,
    );
    let mut qp = with!(CreateQp {
        pd,
        send_cq: cq.number,
        qp_type: QpType::XrcInitiator as u8
    });
    qp.rings.send = Ring::for_sends(1, 1, 0).unwrap().shape();
    fill(&node, Qp, info.max_qps, qp, &page);
}

#[test]
fn the_largest_message_and_region_work() {
    let (a, b) = tuned(QpType::Rc, |attributes| attributes.path_mtu = 1);
    // The same few pages over and over.
    let huge = |end: &End, bytes: u64| {
        let pages = [extent(end.buffer, BUFFER.into()); 1024];
        for _ in 0..bytes >> 31 {
            end.node.run_with(AddExtents::default(), &pages).unwrap();
        }
        let request = with!(CreateRegion {
            bytes,
            pd: end.pd,
            access: ALL_RIGHTS | Access::RELAXED_ORDERING
        });
        end.node.run(request).map(|created| created.number)
    };
    let most = a.node.run(QueryDevice::default()).unwrap().max_region_bytes;
    assert_eq!(huge(&a, most + (1 << 31)), Err(Status::Invalid));
    let remote = with!(Remote {
        address: most - (1 << 31),
        key: huge(&b, most).unwrap()
    });
    let local = with!(Sge {
        bytes: 1 << 31,
        key: huge(&a, 1 << 31).unwrap()
    });
    b.write(0, &noise(BUFFER as usize, 1));
    for opcode in [Op::Read, Op::Write] {
        a.post(request(opcode, remote), &[local]);
    }
    a.post(request(Op::Write, remote), &[local, a.sge(0, 1)]);
    assert_eq!(
        a.statuses(),
        [WcStatus::Success, WcStatus::Success, WcStatus::LocalLength]
    );
    assert!(a.read(0, BUFFER) == noise(BUFFER as usize, 1));
}

#[test]
fn a_bad_command_is_refused_and_empties_the_extent_list() {
    let [node, _] = Subnet::boot();
    let pd = node.allocate(ObjectKind::Pd);
    let region = with!(CreateRegion { pd, bytes: 8 });
    assert_eq!(node.run_raw(0x7f, &[], &[]), Err(Status::Unsupported));
    assert_eq!(
        node.run(QueryDevice { reserved: [1; 8] }),
        Err(Status::Invalid)
    );
    assert_eq!(node.run(with!(QueryPort { port: 3 })), Err(Status::Invalid));
    assert_eq!(
        node.run(with!(CreateQp {
            qp_type: QpType::Gsi as u8
        })),
        Err(Status::Invalid)
    );
    assert_eq!(
        node.run_with(region, &[extent(RAM_BYTES - 4, 8)]),
        Err(Status::BadAddress)
    );
    assert_eq!(
        node.run_with(region, &[extent(u64::MAX - 3, 8)]),
        Err(Status::Invalid)
    );
    node.run_with(AddExtents::default(), &[extent(0, 4)])
        .unwrap();
    assert_eq!(
        node.run(CreateRegion {
            pd: pd + 1,
            ..region
        }),
        Err(Status::NoSuchObject)
    );
    assert!(node.run_with(region, &[extent(0, 8)]).is_ok());
}

#[test]
fn a_refused_modification_changes_nothing() {
    let (a, _b) = pair(QpType::Rc);
    let before = a.query();
    let (timer, rts) = (
        QpMask::MIN_RNR_TIMER | QpMask::ACCESS_FLAGS,
        QpState::Rts as u8,
    );
    for (mask, min_rnr_timer, from, status) in [
        (timer, 32, rts, Status::Invalid),
        (timer | QpMask::TIMEOUT, 1, rts, Status::Invalid),
        (timer, 1, QpState::Rtr as u8, Status::WrongState),
    ] {
        let attributes = with!(QpAttributes { min_rnr_timer });
        assert_eq!(
            a.node.run(with!(ModifyQp {
                attributes,
                qp: a.qpn,
                mask,
                from
            })),
            Err(status)
        );
        assert_eq!(a.query(), before);
    }
}

#[test]
fn a_stopped_device_leaves_memory_alone() {
    type Stop = fn(&Node);
    let cases: [(Stop, DeviceState); 4] = [
        (
            |node| node.write_register(CONTROL_BAR, CONTROL, Control::Reset as u32),
            DeviceState::Reset,
        ),
        (
            |node| node.write_register(CONTROL_BAR, COMMAND_DOORBELL, 1 << 20),
            DeviceState::Fatal,
        ),
        (
            |node| node.subnet.fabric.borrow_mut().hca(1).power_cycle(),
            DeviceState::Reset,
        ),
        // It cannot even write the event about the refused access.
        (|node| node.bus().set_bus_master(false), DeviceState::Fatal),
    ];
    for (stop, state) in cases {
        let (a, b) = pair(QpType::Rc);
        stop(&b.node);
        a.write(0, &[1; 8]);
        assert_ne!(
            a.perform(request(Op::Write, b.at(0)), &[a.sge(0, 8)]),
            WcStatus::Success
        );
        b.node.interrupts();
        assert_eq!((b.read(0, 8), b.node.state()), (vec![0; 8], state));
    }
}

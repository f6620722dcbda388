// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Regions, windows and the bus under them.

use crate::pair::*;
use ferro_emulator::hca::dma::DmaRange;

fn create(end: &End, kind: RegionKind) -> u32 {
    let request = with!(CreateRegion {
        pd: end.pd,
        max_pages: 4,
        kind: kind as u8
    });
    end.node.run(request).unwrap().number
}

fn write_through(a: &End, address: u64, key: u32, bytes: u32) -> WcStatus {
    a.perform(
        request(Op::Write, with!(Remote { address, key })),
        &[a.sge(0, bytes)],
    )
}

fn invalidation(opcode: Op, key: u32) -> SendHeader {
    SendHeader {
        immediate_or_key: key,
        ..request(opcode, Remote::default())
    }
}

#[test]
fn local_keys_are_checked_with_a_cause() {
    type Spoil = fn(&End) -> u32;
    let cases: [(Spoil, Cause); 5] = [
        (|a| a.key ^ 1, Cause::UnknownKey),
        (|a| create(a, RegionKind::Fast), Cause::FreeKey),
        (
            |a| {
                a.node
                    .register(a.node.allocate(ObjectKind::Pd), a.buffer, 8, ALL_RIGHTS)
            },
            Cause::WrongPd,
        ),
        (
            |a| a.node.register(a.pd, a.buffer, 8, Access::NONE),
            Cause::MissingRight,
        ),
        (
            |a| a.node.register(a.pd, a.buffer, 7, ALL_RIGHTS),
            Cause::OutOfBounds,
        ),
    ];
    for (mutate, cause) in cases {
        let (a, b) = pair(QpType::Rc);
        a.post(
            request(Op::Read, b.at(0)),
            &[Sge {
                key: mutate(&a),
                ..a.sge(0, 8)
            }],
        );
        assert_eq!(a.outcome(), (WcStatus::LocalProtection, Some(cause)));
    }
}

#[test]
fn one_extent_spans_many_maps_and_an_unmap_takes_effect_at_once() {
    let (a, b) = pair(QpType::Rc);
    let (base, data) = (1 << 40, noise(3 * PAGE as usize, 1));
    for page in 0..3 {
        let window = DmaRange {
            address: base + page * PAGE,
            bytes: PAGE,
            offset: b.buffer + (2 - page) * PAGE,
            ..b.node.whole_ram.clone()
        };
        b.node.bus().map(window).unwrap();
    }
    let key = b.node.register(b.pd, base, 3 * PAGE, ALL_RIGHTS);
    a.write(0, &data);
    assert_eq!(write_through(&a, base, key, 3 * 4096), WcStatus::Success);
    assert!(b.read(0, 3 * 4096) == Vec::from_iter(data.rchunks(4096)).concat());

    b.node.bus().unmap(base + PAGE, PAGE);
    a.write(0, &[0; 8]);
    assert_eq!(
        write_through(&a, base + PAGE, key, 8),
        WcStatus::RemoteAccess
    );
    assert_eq!(b.read(4096, 8), data[4096..4104]);
}

#[test]
fn an_unmap_cuts_a_hole_in_a_map() {
    let (a, b) = pair(QpType::Rc);
    assert_eq!(
        write_through(&a, b.buffer, b.key, 3 * 4096),
        WcStatus::Success
    );
    b.node.bus().unmap(b.buffer + PAGE, PAGE);
    a.write(0, &[7; 8]);
    for (offset, status) in [
        (4088, WcStatus::Success),
        (8192, WcStatus::Success),
        (8184, WcStatus::RemoteAccess),
    ] {
        assert_eq!(write_through(&a, b.at(offset).address, b.key, 8), status);
        assert_eq!(b.read(offset, 8) == [7; 8], status == WcStatus::Success);
    }
}

#[test]
fn a_window_narrows_its_region_and_keeps_it_busy() {
    for kind in [RegionKind::Window1, RegionKind::Window2] {
        let (a, b) = pair(QpType::Rc);
        let bind = with!(Bind {
            address: b.buffer + 100,
            bytes: 50,
            window_key: create(&b, kind) + 1,
            region_key: b.key,
            access: Access::REMOTE_WRITE,
        });
        assert_eq!(
            b.perform(request(Op::BindWindow, bind), &[]),
            WcStatus::Success
        );
        a.write(0, &[9; 51]);
        assert_eq!(
            write_through(&a, bind.address, bind.window_key, 50),
            WcStatus::Success
        );
        assert_eq!(
            write_through(&a, bind.address, bind.window_key, 51),
            WcStatus::RemoteAccess
        );
        assert_eq!(b.read(99, 52), [&[0][..], &[9; 50], &[0]].concat());
        let destroy = |key| b.node.destroy(ObjectKind::Region, key).err();
        assert_eq!(
            [b.key, bind.window_key, b.key].map(destroy),
            [Some(Status::Busy), None, None]
        );
    }
}

fn fast_registration(end: &End, key: u32) -> SendHeader {
    let page_list = end.node.pages(16);
    (end.node).write(page_list, [end.buffer + 2 * PAGE, end.buffer].as_bytes());
    let operands = with!(FastRegister {
        iova: 0x7000_0ff0,
        bytes: 32,
        page_list,
        key,
        access: ALL_RIGHTS,
        pages: 2,
        page_shift: 12,
    });
    request(Op::FastRegister, operands)
}

#[test]
fn a_fast_region_lives_from_registration_to_invalidation() {
    let (a, b) = pair(QpType::Rc);
    let key = create(&b, RegionKind::Fast);
    for tag in [1, 2] {
        assert_eq!(
            b.perform(fast_registration(&b, key + tag), &[]),
            WcStatus::Success
        );
        let data = noise(32, tag.into());
        a.write(0, &data);
        assert_eq!(
            write_through(&a, 0x7000_0ff0, key + tag, 32),
            WcStatus::Success
        );
        assert_eq!([b.read(0x2ff0, 16), b.read(0, 16)].concat(), data);
        b.receive(1, &[]);
        assert_eq!(
            a.perform(invalidation(Op::SendWithInvalidate, key + tag), &[]),
            WcStatus::Success
        );
        let [told] = b.completions().try_into().unwrap();
        assert_eq!(
            (told.flags, told.immediate_or_key),
            (CompletionFlags::INVALIDATED, key + tag)
        );
    }
    assert_eq!(
        write_through(&a, 0x7000_0ff0, key + 2, 32),
        WcStatus::RemoteAccess
    );
}

#[test]
fn a_fast_region_must_be_invalidated_between_registrations() {
    let (a, _b) = pair(QpType::Rc);
    let key = create(&a, RegionKind::Fast);
    let (register, free) = (
        fast_registration(&a, key),
        invalidation(Op::LocalInvalidate, key),
    );
    for header in [free, register, free, register] {
        assert_eq!(a.perform(header, &[]), WcStatus::Success);
    }
    a.post(register, &[]);
    assert_eq!(a.outcome(), (WcStatus::WindowBind, Some(Cause::KeyInUse)));
}

#[test]
fn only_the_kernel_may_fast_register() {
    let (a, _b) = connect(
        unconnected(QpType::Rc, with!(Options { user_context: true })),
        |_| {},
    );
    a.post(fast_registration(&a, create(&a, RegionKind::Fast)), &[]);
    assert_eq!(
        a.outcome(),
        (WcStatus::LocalQpOperation, Some(Cause::BadOpcode))
    );
}

#[test]
fn a_physical_region_reaches_memory_by_bus_address() {
    let (a, b) = pair(QpType::Rc);
    let (address, key) = (a.node.pages(8), create(&a, RegionKind::Physical));
    a.node.write(address, b"physical");
    let send = |address| {
        a.perform(
            request(Op::Write, b.at(0)),
            &[with!(Sge {
                address,
                bytes: 8,
                key
            })],
        )
    };
    assert_eq!(send(address), WcStatus::Success);
    assert_eq!(b.read(0, 8), b"physical");
    assert_eq!(send(RAM_BYTES - 4), WcStatus::LocalProtection);
}

#[test]
fn a_refused_change_leaves_a_region_as_it_was() {
    let (a, b) = pair(QpType::Rc);
    let changes = RegionChanges::TRANSLATION | RegionChanges::ACCESS;
    let modify = |access| {
        let request = with!(ModifyRegion {
            iova: 64,
            bytes: 8,
            key: b.key,
            access,
            changes
        });
        b.node.run_with(request, &[extent(b.buffer, 8)]).err()
    };
    assert_eq!(modify(Access::REMOTE_WRITE), Some(Status::Invalid));
    assert_eq!(write_through(&a, b.buffer, b.key, 100), WcStatus::Success);
    assert_eq!(modify(ALL_RIGHTS), None);
    assert_eq!(write_through(&a, 64, b.key, 8), WcStatus::Success);
    assert_eq!(
        write_through(&a, b.buffer, b.key, 8),
        WcStatus::RemoteAccess
    );
}

#[test]
fn a_fast_region_keeps_its_extents_when_users_take_all_the_rest() {
    let (a, _) = pair(QpType::Rc);
    let key = create(&a, RegionKind::Fast);
    // The same page again and again, so that no two extents merge.
    let mut count = MAX_EXTENTS_PER_COMMAND as usize;
    while count > 0 {
        let request = with!(CreateRegion {
            pd: a.pd,
            bytes: count as u64 * PAGE
        });
        let full = [extent(a.buffer, PAGE); MAX_EXTENTS_PER_COMMAND as usize];
        match a.node.run_with(request, &full[..count]) {
            Err(Status::Exhausted) => count /= 2,
            other => _ = other.unwrap(),
        }
    }
    assert_eq!(
        a.perform(fast_registration(&a, key + 1), &[]),
        WcStatus::Success
    );
    let another = with!(CreateRegion {
        pd: a.pd,
        max_pages: 4,
        kind: RegionKind::Fast as u8
    });
    assert_eq!(a.node.run(another), Err(Status::Exhausted));
    a.node.destroy(ObjectKind::Region, key).unwrap();
    a.node.run(another).unwrap();
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What lets a driver have several commands in flight and ring less, and the doorbell stride.

use crate::pair::*;
use ferro_abi::memory::Extent;
use ferro_abi::registers::*;
use ferro_emulator::hca::Hca;

fn with_hca<T>(node: &Node, access: impl FnOnce(&mut Hca) -> T) -> T {
    access(node.subnet.fabric.borrow_mut().hca(node.index))
}

/// Runs a command on an extent list, with its extents in its own slot.
fn run_on<C: Command>(
    node: &Node,
    extent_list: u8,
    request: C,
    extents: &[Extent],
) -> Option<Status> {
    let slot =
        COMMAND_QUEUE + u64::from(node.submitted() % COMMAND_SLOTS) * COMMAND_SLOT_BYTES as u64;
    let header = with!(CommandHeader {
        opcode: C::OPCODE as u16,
        extent_list,
        extents_address: slot + (size_of::<CommandHeader>() + size_of::<C>()) as u64,
        extents: extents.len() as u32,
    });
    node.submit(header, &[request.as_bytes(), extents.as_bytes()].concat());
    node.subnet.step();
    assert!(node.is_done(slot));
    Status::from_raw(node.ram.read::<CommandHeader>(slot).unwrap().status)
}

#[test]
fn extent_lists_are_apart() {
    let [node, _] = Subnet::boot();
    let pd = node.allocate(ObjectKind::Pd);
    let add = |list: u8| {
        run_on(
            &node,
            list,
            AddExtents::default(),
            &[extent(0, u64::from(list) + 1)],
        )
    };
    for list in 0..EXTENT_LISTS {
        assert_eq!(add(list), Some(Status::Success));
    }
    assert_eq!(add(EXTENT_LISTS), Some(Status::Invalid));
    for list in 0..EXTENT_LISTS {
        let region = with!(CreateRegion {
            pd,
            bytes: u64::from(list) + 101
        });
        let create = || run_on(&node, list, region, &[extent(PAGE, 100)]);
        assert_eq!(
            [create(), create()],
            [Some(Status::Success), Some(Status::Invalid)]
        );
    }
}

#[test]
fn a_polled_command_needs_no_doorbell_and_a_late_one_is_harmless() {
    let [node, _] = Subnet::boot();
    let address = node.pages(PAGE);
    let set = |address| node.run(with!(SetShadowDoorbell { address })).map(drop);
    assert_eq!(set(address + 64), Err(Status::Invalid));
    assert_eq!(set(RAM_BYTES), Err(Status::BadAddress));
    assert_eq!(set(address), Ok(()));
    let is_off = || node.ram.load(address + Word::DoorbellOff as u64).unwrap() != 0;
    let announce = |count| node.ram.store(address, count).unwrap();

    let count = node.submitted();
    announce(count);
    with_hca(&node, Hca::start_polling_commands);
    assert!(is_off() && !with_hca(&node, Hca::poll_commands));
    let slot = COMMAND_QUEUE + u64::from(count % COMMAND_SLOTS) * COMMAND_SLOT_BYTES as u64;
    let header = with!(CommandHeader {
        opcode: Opcode::QueryDevice as u16
    });
    node.write(slot, header.as_bytes());
    announce(count + 1);
    assert!(with_hca(&node, Hca::stop_polling_commands) && !is_off());
    node.subnet.step();
    assert_eq!(
        node.ram.read::<CommandHeader>(slot).unwrap().done,
        count + 1
    );

    node.write_register(CONTROL_BAR, COMMAND_DOORBELL, count);
    assert_eq!(node.state(), DeviceState::Running);
    assert!(!with_hca(&node, |hca| hca.has_command()));
    announce(count + 2 + COMMAND_SLOTS);
    assert!(!with_hca(&node, Hca::poll_commands));
    assert_eq!(node.state(), DeviceState::Fatal);
}

#[test]
fn doorbell_pages_follow_the_stride() {
    let [node, _] = Subnet::boot();
    let read = |bar, offset| {
        let mut value = 0u32;
        with_hca(&node, |hca| hca.read_bar(bar, offset, value.as_mut_bytes()));
        value
    };
    let stride_after = |value| {
        node.write_register(CONTROL_BAR, DOORBELL_STRIDE, value);
        read(CONTROL_BAR, DOORBELL_STRIDE)
    };
    assert_eq!(stride_after(16 << 10), 4096, "it is running");
    node.write_register(CONTROL_BAR, CONTROL, Control::Reset as u32);
    assert_eq!([0, 2048, 12 << 10, 128 << 10].map(stride_after), [4096; 4]);

    let node = Node::boot_with_stride(&node.subnet, 0, node.whole_ram.clone(), MAX_DOORBELL_STRIDE);
    let stride = MAX_DOORBELL_STRIDE as usize;
    assert_eq!(node.run(QueryDevice::default()).unwrap().max_contexts, 63);
    assert_eq!(
        [4096, stride].map(|page| read(DOORBELL_BAR, page + CLOCK) != 0),
        [false, true]
    );
    let options = Options {
        user_context: true,
        ..Options::default()
    };
    let end = End::new(&node, QpType::XrcInitiator, options);
    end.modify(QpState::Init, end.attributes_of_peer(), QpMask::NONE);
    end.move_to(QpState::Error);
    node.subnet.run_for(SECOND);
    end.sends.push(&SendHeader::default(), &[]);
    let flushed_after = |offset| {
        node.write_register(DOORBELL_BAR, end.context as usize * offset, end.qpn);
        node.subnet.run_for(SECOND);
        end.cq.poll().len()
    };
    assert_eq!([4096, stride].map(flushed_after), [0, 1]);
}

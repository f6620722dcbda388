// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The queues against a model of the device's side of a ring.

use super::{batch::BatchQueue, completion::CompletionQueue, send::SendQueue, work::WorkQueue};
use crate::{
    error::{EINVAL, EIO, ENOMEM},
    raw::{
        buffer::{Allocator, Resource},
        ring::SharedRing,
    },
};
use ferro_abi::{
    completion::Completion,
    qp::QpType,
    ring::{Ring, Word},
    work::{SendFlags, SendHeader, SendOpcode, Sge},
};
use std::{collections::VecDeque, sync::atomic::Ordering::Relaxed};
use zerocopy::{FromBytes, IntoBytes};

/// The device's view of a ring.
struct Device(SharedRing);

impl Device {
    fn load(&self, word: Word) -> u32 {
        self.0.word(word).load(Relaxed)
    }

    fn store(&self, word: Word, value: u32) {
        self.0.word(word).store(value, Relaxed);
    }
}

fn share(geometry: Option<Ring>) -> (SharedRing, Device) {
    let geometry = geometry.unwrap();
    let buffer = Allocator::default().allocate(Resource::Qp, geometry.bytes());
    let buffer = Box::leak(Box::new(buffer.unwrap()));
    // SAFETY: The buffer is leaked. The two rings overlap, but the second plays the device, and no
    // test holds an entry of one while it uses the other.
    let view = || unsafe { SharedRing::within(buffer, 0, geometry) }.unwrap();
    (view(), Device(view()))
}

fn sender(qp_type: QpType) -> (BatchQueue, Device) {
    let (ring, device) = share(Ring::for_sends(4, 1, 0));
    let queue = SendQueue::new(WorkQueue::new(ring), qp_type);
    (BatchQueue::new(queue), device)
}

#[test]
fn a_full_queue_refuses_until_the_device_releases() {
    let (ring, device) = share(Ring::for_receives(4, 1));
    let mut queue = WorkQueue::new(ring);
    (0..4).for_each(|id| queue.push_receive(id, &[]).unwrap());
    assert_eq!(queue.push_receive(4, &[]), Err(ENOMEM));
    device.store(Word::DeviceIndex, 1);
    assert_eq!(queue.push_receive(4, &[Sge::default(); 2]), Err(EINVAL));
    assert_eq!(queue.push_receive(4, &[Sge::default()]), Ok(()));
    assert_eq!(device.load(Word::SoftwareIndex), 0);
    assert!(queue.publish());
    assert_eq!(device.load(Word::SoftwareIndex), 5);
}

#[test]
fn the_doorbell_rings_only_for_new_work_that_the_device_could_miss() {
    let (ring, device) = share(Ring::for_receives(4, 1));
    let mut queue = WorkQueue::new(ring);
    for (posts, off, expected) in [(false, 0, false), (true, 0, true), (true, 1, false)] {
        device.store(Word::DoorbellOff, off);
        if posts {
            queue.push_receive(0, &[]).unwrap();
        }
        let mut rang = false;
        queue.submit(|| rang = true);
        assert_eq!(rang, expected);
    }
}

#[test]
fn a_batch_with_one_bad_step_posts_nothing() {
    type Step = fn(&mut BatchQueue);
    let steps: [(Step, _); 6] = [
        (|s| s.begin(SendOpcode::Read, 0, 0), EINVAL),
        (|s| s.begin(SendOpcode::FastRegister, 0, 0), EINVAL),
        (|s| s.begin(SendOpcode::Send, 0, 1 << 4), EINVAL),
        (|s| s.set_srq(1), EINVAL),
        (
            |s| s.edit(|q, d| q.set_inline(d, [&[0; 65][..]].into_iter())),
            EINVAL,
        ),
        (
            |s| (0..4).for_each(|_| s.begin(SendOpcode::Send, 0, 0)),
            ENOMEM,
        ),
    ];
    let (mut sender, mut device) = sender(QpType::Uc);
    for (step, error) in steps {
        sender.begin(SendOpcode::Send, 1, 0);
        step(&mut sender);
        sender.begin(SendOpcode::Write, 2, 0);
        assert_eq!(sender.complete(Ok(()), || panic!("rang")), Err(error));
        assert_eq!(device.load(Word::SoftwareIndex), 0);
    }
    sender.begin(SendOpcode::Send, 7, 0);
    assert_eq!(sender.complete(Ok(()), || ()), Ok(()));
    assert_eq!(device.load(Word::SoftwareIndex), 1);
    assert_eq!(
        SendHeader::read_from_prefix(device.0.entry(0))
            .unwrap()
            .0
            .id,
        7
    );
}

#[test]
fn a_datagram_needs_a_destination() {
    let (mut sender, _) = sender(QpType::Ud);
    sender.begin(SendOpcode::Send, 0, 0);
    assert_eq!(sender.complete(Ok(()), || ()), Err(EINVAL));
    sender.begin(SendOpcode::Send, 0, 0);
    sender.set_destination(Ok(Default::default()));
    assert_eq!(sender.complete(Ok(()), || ()), Ok(()));
}

#[test]
fn inline_pieces_of_any_sizes_are_joined() {
    let (mut sender, mut device) = sender(QpType::Rc);
    let data: Vec<u8> = (1..=64).collect();
    let pieces = [&data[..1], &data[1..1], &data[1..18], &data[18..]];
    sender.begin(SendOpcode::Write, 0, 0);
    sender.edit(|queue, wqe| queue.set_inline(wqe, pieces.into_iter()));
    sender.complete(Ok(()), || ()).unwrap();
    let (header, body) = SendHeader::read_from_prefix(device.0.entry(0)).unwrap();
    assert_eq!((header.flags, header.count), (SendFlags::INLINE, 64));
    assert_eq!(body, data);
}

#[test]
fn polls_and_purges_match_a_list() {
    let (ring, mut device) = share(Ring::for_completions(8));
    let (mut queue, mut model) = (CompletionQueue::new(ring), VecDeque::new());
    let mut seed = 1u64;
    for id in 0..20_000 {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let (choice, small) = (seed >> 61, (seed >> 40) as u32 % 3);
        let written = device.load(Word::DeviceIndex);
        assert_eq!(
            written - device.load(Word::SoftwareIndex),
            model.len() as u32
        );
        if choice == 0 {
            queue.purge(|entry| entry.qpn == small);
            model.retain(|entry: &Completion| entry.qpn != small);
        } else if choice == 1 || model.len() == 8 {
            let expected = small.min(model.len() as u32);
            let taken = queue.poll(small, |_, entry| {
                assert_eq!(Some(*entry), model.pop_front())
            });
            assert_eq!(taken, Ok(expected));
        } else {
            let entry = Completion {
                id,
                qpn: small,
                ..Default::default()
            };
            entry.write_to(device.0.entry(written)).unwrap();
            device.store(Word::DeviceIndex, written + 1);
            model.push_back(entry);
        }
    }
}

#[test]
fn an_impossible_device_index_is_an_error() {
    let (ring, device) = share(Ring::for_completions(8));
    device.store(Word::DeviceIndex, 9);
    assert_eq!(
        CompletionQueue::new(ring).poll(1, |_, _| panic!("delivered")),
        Err(EIO)
    );
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Page faults, one at a time: their events, their ends, and what waits for them.

use crate::{
    explain::says,
    pager::{page_of, Pager, BASE},
    user::*,
};
use ferro_abi::memory::FaultError;
use ferro_emulator::hca::limits::PAGE_TABLE_LEAVES;

const BYTES: u32 = 64 << 10;
const PAGE_BYTES: u32 = PAGE as u32;

/// A pair whose requester, or else whose responder, has a region that is paged on demand.
fn paged_pair(qp_type: QpType, at_requester: bool) -> (End, End, Pager) {
    let (mut a, mut b) = user_pair(qp_type);
    let pager = Pager::new(if at_requester { &mut a } else { &mut b }, BYTES);
    a.node.subnet.inspector.borrow_mut().explain();
    (a, b, pager)
}

fn objects(end: &End, kind: &str) -> usize {
    let mut fabric = end.node.subnet.fabric.borrow_mut();
    let counts = fabric.hca(end.node.index).object_counts();
    counts.into_iter().find(|count| count.0 == kind).unwrap().1
}

#[test]
fn a_fault_names_its_page_its_right_and_the_rest_of_the_message() {
    for (opcode, at_requester, write) in [
        (Op::Write, true, 0),
        (Op::Write, false, 1),
        (Op::Read, true, 1),
        (Op::Read, false, 0),
    ] {
        let (a, b, pager) = paged_pair(QpType::Rc, at_requester);
        pager.map(0, 2, true);
        a.post(request(opcode, b.at(100)), &[a.sge(100, 5 * PAGE_BYTES)]);
        let fault = pager.only_fault();
        assert_eq!(
            (page_of(&fault), fault.pages, fault.write),
            (2, 4, write),
            "{opcode:?}"
        );
        assert_eq!(a.completions(), []);
        assert_eq!(pager.faults(), [], "one fault is reported once");
        pager.resolve(&fault, 4);
        assert_eq!(a.statuses(), [WcStatus::Success]);
        assert_eq!(
            [&b, &a][usize::from(at_requester)]
                .node
                .counter(Counter::PageFaults),
            1
        );
    }
}

#[test]
fn a_page_that_is_mapped_for_reading_faults_on_a_write() {
    let (a, b, pager) = paged_pair(QpType::Rc, false);
    pager.map(0, 1, false);
    assert_eq!(
        a.perform(request(Op::Read, b.at(0)), &[a.sge(0, 8)]),
        WcStatus::Success
    );
    a.post(
        request(
            Op::FetchAdd,
            Remote {
                operand: 1,
                ..b.at(0)
            },
        ),
        &[a.sge(0, 8)],
    );
    let fault = pager.only_fault();
    pager.map(0, 1, false);
    assert_eq!((a.completions(), pager.contents()[0]), (vec![], 0));
    pager.resolve(&fault, 1);
    assert_eq!(
        (a.statuses(), pager.contents()[0]),
        (vec![WcStatus::Success], 1)
    );
}

#[test]
fn a_failed_fault_gives_the_statuses_of_a_bad_key_and_says_why() {
    use {FaultError::*, WcStatus::*};
    let bad = "failed: the process has no readable memory there";
    let at_peer = "at node1 QP 0x200, a page fault to";
    for (opcode, at_requester, error, status, lines) in [
        (
            Op::Send,
            true,
            BadAddress,
            LocalProtection,
            &["to read 0x7f0000001000 in the ODP"][..],
        ),
        (
            Op::Read,
            true,
            ReadOnly,
            LocalProtection,
            &["the process may only read that page"],
        ),
        (
            Op::Write,
            false,
            NoMemory,
            RemoteAccess,
            &["the guest ran out of memory"],
        ),
        (Op::Read, false, BadAddress, RemoteAccess, &[at_peer]),
        (
            Op::Send,
            false,
            BadAddress,
            RemoteOperation,
            &[bad, at_peer],
        ),
    ] {
        let (a, b, pager) = paged_pair(QpType::Rc, at_requester);
        pager.map(0, 1, true);
        if (opcode, at_requester) != (Op::Write, false)
            && (opcode, at_requester) != (Op::Read, false)
        {
            b.receive(0, &[b.sge(0, BYTES)]);
        }
        a.post(request(opcode, b.at(0)), &[a.sge(0, 2 * PAGE_BYTES)]);
        pager.fail(&pager.only_fault(), error);
        let (found, cause) = a.outcome();
        assert_eq!(
            (found, cause == Some(Cause::PageFault)),
            (status, at_requester)
        );
        assert_eq!(b.state() == QpState::Error, !at_requester, "{opcode:?}");
        says(&a, lines);
    }
}

#[test]
fn the_late_failure_of_an_earlier_fault_does_not_hit_the_next() {
    let (a, b, mut pager) = paged_pair(QpType::Rc, true);
    a.write_to(&b, 8);
    let first = pager.only_fault();
    pager.map(0, 1, false);
    assert_eq!(a.statuses(), [WcStatus::Success]);
    pager.migrate(0);
    a.write_to(&b, 8);
    let second = pager.only_fault();
    pager.fail(&first, FaultError::BadAddress);
    pager.resolve(&second, 1);
    assert_eq!(a.statuses(), [WcStatus::Success]);
}

#[test]
fn a_fault_stalls_only_its_own_qp() {
    let (a, b, pager) = paged_pair(QpType::Rc, false);
    let options = with!(Options { pd: Some(b.pd) });
    let others = (
        End::new(&a.node, QpType::Rc, Options::default()),
        End::new(&b.node, QpType::Rc, options),
    );
    let (c, _) = connect(others, |_| {});
    a.write_to(&b, 8);
    let stuck = pager.only_fault();
    c.post(request(Op::Write, b.at(PAGE_BYTES)), &[c.sge(0, 8)]);
    pager.resolve(&pager.only_fault(), 1);
    assert_eq!(
        (c.statuses(), a.statuses()),
        (vec![WcStatus::Success], vec![])
    );
    let waits =
        "a page fault to write 0x7f0000000000 in the ODP region with key 0x200, which the guest";
    says(&a, &[waits, waits]);
    pager.resolve(&stuck, 1);
    assert_eq!(a.statuses(), [WcStatus::Success]);
}

#[test]
fn a_responders_fault_uses_up_rnr_retries() {
    let (a, mut b) = connect(users(QpType::Rc, false), |attributes| {
        attributes.rnr_retry = 2
    });
    let _pager = Pager::new(&mut b, BYTES);
    a.node.subnet.inspector.borrow_mut().explain();
    a.write_to(&b, 8);
    a.node.subnet.run_for(10 * MILLISECOND);
    assert_eq!(a.cq.poll()[0].status, WcStatus::RnrRetryExceeded as u8);
    assert!(a.log()[0].contains("waits for a page fault to write"));
}

#[test]
fn a_datagram_for_a_missing_page_is_lost_and_the_next_takes_its_receive() {
    let (a, b, pager) = paged_pair(QpType::Ud, false);
    b.receive(7, &[b.sge(PAGE_BYTES - 100, 2000)]);
    let send = || a.perform(datagram_to(&b, Op::Send, QKEY), &[a.sge(0, 1000)]);
    assert_eq!(send(), WcStatus::Success);
    assert_eq!(
        (b.completions(), b.node.counter(Counter::DroppedPageFault)),
        (vec![], 1)
    );
    says(
        &a,
        &[
            "a UD message is lost: 0x7f0000000fc4 in the ODP region",
            "has waited 1 s",
        ],
    );
    pager.resolve(&pager.only_fault(), 2);
    assert_eq!(send(), WcStatus::Success);
    assert_eq!(b.completions()[0].id, 7);
}

#[test]
fn a_fault_ends_with_its_region_or_its_qp() {
    let (a, b, pager) = paged_pair(QpType::Rc, true);
    a.write_to(&b, 8);
    pager.only_fault();
    a.node.destroy(ObjectKind::Region, pager.key).unwrap();
    assert_eq!(
        a.outcome(),
        (WcStatus::LocalProtection, Some(Cause::UnknownKey))
    );
    assert_eq!(objects(&a, "page_faults"), 0);

    let ends: [fn(&End); 2] = [
        |a| a.move_to(QpState::Reset),
        |a| _ = a.node.destroy(ObjectKind::Qp, a.qpn).unwrap(),
    ];
    for end in ends {
        let (a, b, pager) = paged_pair(QpType::Rc, true);
        a.write_to(&b, 8);
        let fault = pager.only_fault();
        end(&a);
        assert_eq!(objects(&a, "page_faults"), 0);
        pager.fail(&fault, FaultError::BadAddress);
        assert_eq!((a.completions(), objects(&a, "page_faults")), (vec![], 0));
    }
}

#[test]
fn faults_wait_for_room_in_the_event_queue_and_can_be_replayed() {
    let (mut a, b) = user_pair(QpType::Rc);
    let pager = Pager::new(&mut a, BYTES);
    let options = with!(Options {
        pd: Some(a.pd),
        buffer_bytes: Some(PAGE_BYTES)
    });
    let senders = Vec::from_iter((0..40).map(|_| End::new(&a.node, QpType::Ud, options)));
    for sender in &senders {
        sender.bring_up(b.attributes_of_peer());
        sender.post(datagram_to(&b, Op::Send, QKEY), &[a.sge(0, 8)]);
    }
    a.node.subnet.run_for(MILLISECOND);
    let drain = || Vec::from_iter((0..4).flat_map(|_| pager.faults()));
    let dropped = drain();
    assert_eq!(dropped.len(), senders.len());
    a.node.run(ReplayPageFaults::default()).unwrap();
    assert_eq!(drain(), dropped);
    pager.map(0, 1, false);
    assert!(senders
        .iter()
        .all(|sender| sender.statuses() == [WcStatus::Success]));
}

#[test]
fn injected_faults_delay_and_fail_page_faults() {
    let (a, b, pager) = paged_pair(QpType::Rc, true);
    a.fault("delay-page-fault time=1500ms node=0");
    a.write_to(&b, 8);
    says(
        &a,
        &["it has waited 1 s for a page fault to read 0x7f0000000000"],
    );
    assert!(a.ask(Request::StalledQps).contains("which a fault delays"));
    assert_eq!(pager.faults(), []);
    a.node.subnet.run_for(499 * MILLISECOND);
    pager.resolve(&pager.only_fault(), 1);
    assert_eq!(a.statuses(), [WcStatus::Success]);

    let (a, b, pager) = paged_pair(QpType::Rc, false);
    a.fault("fail-page-fault nth=2");
    a.write_to(&b, 2 * PAGE_BYTES);
    pager.resolve(&pager.only_fault(), 1);
    assert_eq!(
        (a.outcome().0, pager.faults()),
        (WcStatus::RemoteAccess, vec![])
    );
    says(&a, &["failed: a fault chose this outcome"]);
}

#[test]
fn page_tables_follow_their_pages_and_the_largest_gives_way_at_the_limit() {
    let (mut a, b) = user_pair(QpType::Rc);
    let request = with!(CreateOdpRegion {
        bytes: u64::MAX,
        pd: a.pd
    });
    let (key, frame) = (a.node.run(request).unwrap().number, a.node.pages(PAGE));
    let pager = Pager::new(&mut a, BYTES);
    pager.map(0, 1, false);
    let map = |index: usize| {
        let request = with!(MapPages {
            address: (index as u64) << 32,
            key
        });
        a.node.run_with(request, &[extent(frame, PAGE)]).unwrap();
    };
    (1..PAGE_TABLE_LEAVES).for_each(map);
    assert_eq!(objects(&a, "page_table_leaves"), PAGE_TABLE_LEAVES);
    map(0);
    assert_eq!(objects(&a, "page_table_leaves"), 1);
    a.write_to(&b, 8);
    assert_eq!(a.statuses(), [WcStatus::Success]);
    a.node.destroy(ObjectKind::Region, pager.key).unwrap();
    assert_eq!(objects(&a, "page_table_leaves"), 0);
}

#[test]
fn commands_that_make_no_sense_are_refused() {
    let (mut a, _) = user_pair(QpType::Rc);
    let (pinned, frame) = (a.key, a.buffer);
    let key = Pager::new(&mut a, BYTES).key;
    let map = |address, key, extent| a.node.run_with(with!(MapPages { address, key }), &[extent]);
    assert_eq!(map(BASE, pinned, extent(frame, PAGE)), Err(Status::Invalid));
    assert_eq!(
        map(BASE, key + 1, extent(frame, PAGE)),
        Err(Status::NoSuchObject)
    );
    assert_eq!(
        map(BASE + 1, key, extent(frame, PAGE)),
        Err(Status::Invalid)
    );
    assert_eq!(
        map(BASE, key, extent(frame + 1, PAGE)),
        Err(Status::Invalid)
    );
    assert_eq!(
        map(BASE, key, extent(frame, 513 * PAGE)),
        Err(Status::Invalid)
    );
    assert_eq!(
        map(BASE, key, extent(RAM_BYTES, PAGE)),
        Err(Status::BadAddress)
    );
    assert_eq!(
        map(PAGE.wrapping_neg(), key, extent(frame, 2 * PAGE)),
        Err(Status::Invalid)
    );
    assert_eq!(objects(&a, "page_table_leaves"), 0);

    // A driver from before on-demand paging has short entries in its event queue.
    let (subnet, ram, short) = (
        &a.node.subnet,
        dma_range_of(&ram_file()),
        Ring::for_events(16),
    );
    let node = Node::boot_with(subnet, 0, ram, PAGE_BYTES, short.unwrap());
    let request = with!(CreateOdpRegion {
        bytes: 1,
        pd: node.allocate(ObjectKind::Pd)
    });
    assert_eq!(node.run(request), Err(Status::Invalid));
    node.set_link(1, false);
    assert_eq!(node.events().last(), Some(&PortError));
}

#[test]
fn a_revoked_region_keeps_its_key_and_reaches_nothing() {
    let (a, b) = user_pair(QpType::Rc);
    a.write(0, &[1]);
    b.node.run(with!(RevokeRegion { key: b.key })).unwrap();
    a.write_to(&b, 1);
    assert_eq!(
        (a.outcome().0, b.read(0, 1)),
        (WcStatus::RemoteAccess, vec![0])
    );
    b.node.destroy(ObjectKind::Region, b.key).unwrap();
}

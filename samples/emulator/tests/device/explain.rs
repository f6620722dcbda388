// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The lines that explain failures between two nodes.

use crate::user::*;

/// Connects with one end's attributes changed, and turns explanations on.
fn near_miss(qp_type: QpType, change: fn(&mut QpAttributes, &mut QpAttributes)) -> (End, End) {
    let (a, b) = users(qp_type, false);
    let (mut ours, mut theirs) = (b.attributes_of_peer(), a.attributes_of_peer());
    change(&mut ours, &mut theirs);
    a.bring_up(ours);
    b.bring_up(theirs);
    a.node.subnet.inspector.borrow_mut().explain();
    (a, b)
}

#[track_caller]
pub fn says(end: &End, expected: &[&str]) {
    end.completions();
    let log = Vec::from_iter(
        end.log()
            .into_iter()
            .filter(|note| note.starts_with("node")),
    );
    let agree = log
        .iter()
        .zip(expected)
        .all(|(note, part)| note.contains(part));
    assert!(
        agree && log.len() == expected.len(),
        "{log:#?} lacks {expected:#?}"
    );
}

#[test]
fn a_wrong_attribute_is_named_with_both_values() {
    type Change = fn(&mut QpAttributes, &mut QpAttributes);
    let mistakes: [(Change, &str); 9] = [
        (|a, _| a.path.destination_lid = 9, "no port has dlid 9; node0 port 1 has 1,"),
        (|a, _| a.path.destination_lid = 258, "is on port 1, but dlid 258 is port 2"),
        (|a, _| a.destination_qpn = 7, "has no QP 0x7, so the number is wrong or the QP was destroyed; programs there have 0x200"),
        (|a, _| (a.path.global, a.path.destination_gid) = (1, [0; 16]), "dgid is ::, but the port with LID 2 has GID fe80::"),
        (|a, _| a.pkey_index = 1, "P_Key 0x8001, which does not go with P_Key 0xffff"),
        (|_, b| b.path.destination_lid = 5, "node1 QP 0x200 has dlid 5, but this end has LID 1"),
        (|_, b| b.destination_qpn = 5, "node1 QP 0x200 has dest_qp_num 0x5"),
        (|_, b| b.receive_psn = 0x999, "sq_psn here was 0xfffffd, but node1 QP 0x200 had rq_psn 0x999"),
        (|_, b| b.path_mtu = 2, "path_mtu is 512 bytes, which does not fit a packet of 1024"),
    ];
    for (change, line) in mistakes {
        let (a, b) = near_miss(QpType::Rc, change);
        a.write_to(&b, 4096);
        says(&a, &[line]);
    }
}

#[test]
fn a_range_is_set_against_its_region_and_one_flush_stands_for_all() {
    let (a, b) = near_miss(QpType::Rc, |_, _| {});
    a.post(request(Op::Write, b.at(BUFFER - 4)), &[a.sge(0, 16)]);
    (0..3).for_each(|_| a.write_to(&b, 8));
    let (start, end) = (b.buffer, b.buffer + u64::from(BUFFER));
    let line = format!(
        "node0 QP 0x100: write of 16 bytes, wr_id 0x0, failed with REM_ACCESS_ERR (vendor_err 0x43): \
         at node1 QP 0x200, rkey {:#x} is the region [{start:#x}, {end:#x}) with rights {ALL_RIGHTS}, \
         and [{:#x}, {:#x}) ends 12 bytes past it",
        b.key, end - 4, end + 12
    );
    says(&a, &[&line, "and all after it end with WR_FLUSH_ERR"]);
}

#[test]
fn injected_failures_name_their_fault() {
    for (spec, line) in [
        (
            "drop node=1",
            "fault 1 hit the packets between this QP and node1 QP 0x200",
        ),
        (
            "link-down node=1",
            "node1 port 1 is not active: a fault took the link down",
        ),
        (
            "fail-qp node=1",
            "node1 QP 0x200 is in ERR: a fault failed it",
        ),
        (
            "complete",
            "GENERAL_ERR (vendor_err 0x50): a fault chose this outcome",
        ),
    ] {
        let (a, b) = near_miss(QpType::Rc, |_, _| {});
        a.fault(spec);
        a.write_to(&b, 8);
        says(&a, &[line]);
    }
}

#[test]
fn lost_datagrams_are_told_once() {
    let (a, b) = near_miss(QpType::Ud, |_, _| {});
    let send = |qkey| (0..3).for_each(|_| a.post(datagram_to(&b, Op::Send, qkey), &[a.sge(0, 64)]));
    send(5);
    says(
        &a,
        &["remote_qkey is 0x5, but node1 QP 0x200 has qkey 0x1111"],
    );
    send(QKEY);
    says(
        &a,
        &["node1 QP 0x200: a UD message from LID 1 is lost: no receive was posted"],
    );
    b.receive(7, &[b.sge(0, 64)]);
    send(QKEY);
    let reason = "room for 64 bytes, and the message needs 64 and 40 for a GRH";
    says(&a, &[reason, "receive, wr_id 0x7, failed with LOC_LEN_ERR"]);
}

#[test]
fn an_overrun_names_the_size_of_the_cq() {
    let options = with!(Options {
        user_context: true,
        cq_entries: Some(4)
    });
    let (a, b) = connect(unconnected(QpType::Rc, options), |_| {});
    a.node.subnet.inspector.borrow_mut().explain();
    (0..5).for_each(|_| a.write_to(&b, 8));
    says(
        &a,
        &["CQ_ERR: its CQ overran: all 4 entries were waiting to be polled"],
    );
}

#[test]
fn too_many_reads_are_explained_with_both_depths() {
    let (a, b) = near_miss(QpType::Rc, |_, b| b.max_reads_in = 2);
    (0..3).for_each(|_| a.post(request(Op::Read, b.at(0)), &[a.sge(0, 8)]));
    says(
        &a,
        &["max_dest_rd_atomic is 2, but the requester has max_rd_atomic 16"],
    );
}

#[test]
fn an_endless_wait_gets_one_line() {
    let (a, b) = near_miss(QpType::Rc, |_, _| {});
    a.post(request(Op::Send, b.at(0)), &[a.sge(0, 8)]);
    a.node.subnet.run_for(5 * SECOND);
    let line = "node0 QP 0x100: send of 8 bytes, wr_id 0x0, has waited 1 s: node1 QP 0x200 had no receive posted, and rnr_retry is 7";
    says(&a, &[line]);
    assert!(a
        .ask(Request::StalledQps)
        .starts_with(&line.replace("1 s", "6 s")));
    b.receive(0, &[b.sge(0, 8)]);
    assert_eq!(a.statuses(), [WcStatus::Success]);
    assert_eq!(a.ask(Request::StalledQps), "");

    let (a, b) = near_miss(QpType::Rc, |a, _| (a.timeout, a.destination_qpn) = (0, 7));
    a.write_to(&b, 8);
    a.node.subnet.run_for(5 * SECOND);
    says(
        &a,
        &["programs there have 0x200 (timeout 0 waits for ever)"],
    );
}

#[test]
fn the_flushes_of_an_ordinary_disconnect_get_no_line() {
    let (a, _) = near_miss(QpType::Rc, |_, _| {});
    a.receive(0, &[]);
    a.move_to(QpState::Error);
    assert_eq!(a.statuses(), [WcStatus::Flushed]);
    says(&a, &[]);
}

#[test]
fn an_operand_that_is_out_of_range_is_given_with_its_range() {
    let (a, b) = near_miss(QpType::Ud, |_, _| {});
    let path = Path {
        service_level: 16,
        ..b.path_to(1)
    };
    a.post(request(Op::Send, with!(Datagram { path })), &[]);
    says(&a, &["in its AH, sl is 16, but must be 0 to 15"]);
}

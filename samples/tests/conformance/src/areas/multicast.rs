// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Multicast groups, as seen by the queue pairs of one port.

use super::prelude::*;
use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};

tests! {
    every_member_gets_one_copy: UD,
    detached_gets_nothing: UD,
    groups_are_separate: UD,
    bad_attachments: UD,
    most_groups: UD,
    most_members: UD,
}

const MULTICAST_QP: u32 = 0xff_ffff;

#[derive(Clone, Copy)]
struct Group {
    gid: Gid,
    lid: u16,
}

impl Group {
    /// The group with this number. Its LID is clear of those that a subnet manager gives out first.
    fn new(dev: &Device, number: u16) -> Result<Self> {
        require(dev.limits.max_mcast_grp > 0, "the device has no multicast")?;
        let gid = match dev.address.ethernet {
            true => Ipv4Addr::from(0xefff_0000 | u32::from(number))
                .to_ipv6_mapped()
                .octets(),
            false => Ipv6Addr::new(0xff12, 0, 0, 0, 0, 0, 0xfe44, number).octets(),
        };
        Ok(Self {
            gid,
            lid: 0xc100 + number % 0x100,
        })
    }

    fn join(self, qp: &Qp) -> ferro_verbs::Result<Member<'_>> {
        qp.attach(self.gid, self.lid).map(|()| Member(qp, self))
    }

    /// Sends seeded bytes to the group.
    fn send(self, dev: &Device, from: &QpPair, len: usize) -> Result {
        // On Ethernet the host must have joined the IP group too, which verbs leave to the program.
        let ipv4 = |gid| Ipv6Addr::from(gid).to_ipv4_mapped();
        if let (Some(group), Some(own)) = (ipv4(self.gid), ipv4(dev.address.gid)) {
            let socket = UdpSocket::bind((own, 0))?;
            socket.join_multicast_v4(&group, &own)?;
            std::mem::forget(socket);
        }
        let ah = dev
            .pd
            .create_ah(dev.address.global_path_to(self.lid, self.gid))?;
        let to = Destination::Datagram {
            ah,
            qp_num: MULTICAST_QP,
            qkey: QKEY,
        };
        from.local.write(0, &pattern::bytes(len, 1));
        from.post(&[SendWr::new(Op::Send, from.local.sge(0, len), &to)])?;
        expect_success(&from.send_cq, 0);
        Ok(())
    }

    #[track_caller]
    fn expect_at(self, pair: &QpPair, id: u64, len: usize) {
        let wc = expect_success(&pair.recv_cq, id);
        assert_eq!((wc.byte_len as usize, wc.grh), (GRH + len, true));
        assert_same_bytes(&pair.remote.read(0, len), &pattern::bytes(len, 1));
        // An IPv4 header also ends with the destination.
        assert_same_bytes(
            &pair.grh_mr.as_ref().unwrap().read(GRH - 4, 4),
            &self.gid[12..],
        );
    }
}

/// Detaches from the group when it drops.
struct Member<'a>(&'a Qp, Group);

impl Drop for Member<'_> {
    fn drop(&mut self) {
        let left = self.0.detach(self.1.gid, self.1.lid);
        assert!(left.is_ok() || std::thread::panicking(), "{left:?}");
    }
}

/// QP pairs whose responders have two receives posted.
fn listeners(dev: &Device, count: usize) -> Result<Vec<QpPair>> {
    let listener = |_| {
        let pair = dev.pair_with(Setup {
            bytes: PAGE,
            depth: 2,
            ..Setup::default()
        })?;
        (1..=2).try_for_each(|id| pair.receive(id))?;
        Ok(pair)
    };
    (0..count).map(listener).collect()
}

fn join_all(group: Group, pairs: &[QpPair]) -> ferro_verbs::Result<Vec<Member<'_>>> {
    pairs
        .iter()
        .map(|pair| group.join(&pair.responder))
        .collect()
}

fn every_member_gets_one_copy(dev: &Device) -> Result {
    let (group, pairs) = (Group::new(dev, 0)?, listeners(dev, 3)?);
    let _members = join_all(group, &pairs)?;
    // Attaching twice is allowed, and counts once.
    pairs[0].responder.attach(group.gid, group.lid)?;
    for (id, len) in [(1, 200), (2, 100)] {
        group.send(dev, &pairs[0], len)?;
        pairs.iter().for_each(|pair| group.expect_at(pair, id, len));
    }
    Ok(())
}

fn detached_gets_nothing(dev: &Device) -> Result {
    let (group, pairs) = (Group::new(dev, 0)?, listeners(dev, 2)?);
    let mut members = join_all(group, &pairs)?;
    members.remove(0);
    group.send(dev, &pairs[0], 100)?;
    group.expect_at(&pairs[1], 1, 100);
    expect_no_completion(&pairs[0].recv_cq);
    Ok(())
}

fn groups_are_separate(dev: &Device) -> Result {
    let (groups, pairs) = (
        [Group::new(dev, 0)?, Group::new(dev, 0x100)?],
        listeners(dev, 2)?,
    );
    let _members = [
        groups[0].join(&pairs[0].responder)?,
        groups[1].join(&pairs[1].responder)?,
    ];
    groups[0].send(dev, &pairs[0], 100)?;
    groups[1].send(dev, &pairs[0], 200)?;
    groups[0].expect_at(&pairs[0], 1, 100);
    groups[1].expect_at(&pairs[1], 1, 200);
    expect_no_completion(&pairs[0].recv_cq);
    Ok(())
}

fn bad_attachments(dev: &Device) -> Result {
    let (group, pair) = (Group::new(dev, 0)?, dev.pair()?);
    expect_errno(pair.responder.attach(dev.address.gid, group.lid), EINVAL);
    expect_errno(pair.responder.detach(group.gid, group.lid), EINVAL);
    expect_errno(
        dev.pd
            .create_qp(QpInit::new(QpType::RC, &pair.send_cq, 1))?
            .attach(group.gid, group.lid),
        EINVAL,
    );
    if !dev.address.ethernet {
        expect_errno(pair.responder.attach(group.gid, 1), EINVAL);
    }
    Ok(())
}

/// An upper bound on the groups that IPoIB and other kernel users have joined.
const KERNEL_GROUPS: usize = 32;

/// Attaches in turn, and expects the first failure at `limit`.
fn check_limit<'a>(limit: i32, attachments: impl Iterator<Item = (Group, &'a Qp)>) {
    let (limit, mut members) = (limit as usize, Vec::new());
    let mut results = attachments
        .take(limit + 1)
        .map(|(group, qp)| group.join(qp).map(|member| members.push(member)));
    expect_errno(
        results.find(|result| result.is_err()).unwrap_or(Ok(())),
        ENOMEM,
    );
    assert!(
        members.len() + KERNEL_GROUPS >= limit,
        "refused after {} of {limit}",
        members.len()
    );
}

fn groups(dev: &Device, count: i32) -> Result<Vec<Group>> {
    (0..=count)
        .map(|number| Group::new(dev, number.try_into()?))
        .collect()
}

fn most_groups(dev: &Device) -> Result {
    let pair = dev.pair()?;
    let groups = groups(dev, dev.limits.max_mcast_grp)?;
    check_limit(
        dev.limits.max_mcast_grp,
        groups.iter().map(|&group| (group, &pair.responder)),
    );
    Ok(())
}

fn most_members(dev: &Device) -> Result {
    let group = Group::new(dev, 0)?;
    let pairs = listeners(dev, dev.limits.max_mcast_qp_attach as usize)?;
    let _members = join_all(group, &pairs)?;
    expect_errno(group.join(&pairs[0].requester), ENOMEM);
    group.send(dev, &pairs[0], 100)?;
    pairs.iter().for_each(|pair| group.expect_at(pair, 1, 100));
    Ok(())
}

pub fn max_total_mcast_qp_attach(dev: &Device) -> Result {
    dev.require_reachable(dev.limits.max_total_mcast_qp_attach as usize)?;
    let groups = groups(dev, dev.limits.max_mcast_grp)?;
    let pairs = listeners(dev, dev.limits.max_mcast_qp_attach as usize)?;
    let (total, each) = (
        dev.limits.max_total_mcast_qp_attach,
        dev.limits.max_mcast_qp_attach,
    );
    assert!(total <= dev.limits.max_mcast_grp * each);
    let all = groups
        .iter()
        .flat_map(|&group| pairs.iter().map(move |pair| (group, &pair.responder)));
    check_limit(total, all);
    Ok(())
}

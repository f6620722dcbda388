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
    fn new(rig: &Rig, number: u16) -> Result<Self> {
        require(rig.limits.max_mcast_grp > 0, "the device has no multicast")?;
        let gid = match rig.address.ethernet {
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
    fn send(self, rig: &Rig, from: &Link, len: usize) -> Result {
        // On Ethernet the host must have joined the IP group too, which verbs leave to the program.
        let ipv4 = |gid| Ipv6Addr::from(gid).to_ipv4_mapped();
        if let (Some(group), Some(own)) = (ipv4(self.gid), ipv4(rig.address.gid)) {
            let socket = UdpSocket::bind((own, 0))?;
            socket.join_multicast_v4(&group, &own)?;
            std::mem::forget(socket);
        }
        let ah = rig
            .pd
            .create_ah(rig.address.global_path_to(self.lid, self.gid))?;
        let to = Destination::Datagram {
            ah,
            qp_num: MULTICAST_QP,
            qkey: QKEY,
        };
        from.local.write(0, &pattern::bytes(len, 1));
        from.post(&[SendWr::new(Op::Send, from.local.sge(0, len), &to)])?;
        succeed(&from.send_cq, 0);
        Ok(())
    }

    #[track_caller]
    fn expect_at(self, link: &Link, id: u64, len: usize) {
        let wc = succeed(&link.recv_cq, id);
        assert_eq!((wc.byte_len as usize, wc.grh), (GRH + len, true));
        same_bytes(&link.remote.read(0, len), &pattern::bytes(len, 1));
        // An IPv4 header also ends with the destination.
        same_bytes(
            &link.header.as_ref().unwrap().read(GRH - 4, 4),
            &self.gid[12..],
        );
    }
}

/// Leaves the group when it drops.
struct Member<'a>(&'a Qp, Group);

impl Drop for Member<'_> {
    fn drop(&mut self) {
        let left = self.0.detach(self.1.gid, self.1.lid);
        assert!(left.is_ok() || std::thread::panicking(), "{left:?}");
    }
}

/// Links whose responders have two receives posted.
fn listeners(rig: &Rig, count: usize) -> Result<Vec<Link>> {
    let listener = |_| {
        let link = rig.link_with(Setup {
            bytes: PAGE,
            depth: 2,
            ..Setup::default()
        })?;
        (1..=2).try_for_each(|id| link.receive(id))?;
        Ok(link)
    };
    (0..count).map(listener).collect()
}

fn join_all(group: Group, links: &[Link]) -> ferro_verbs::Result<Vec<Member<'_>>> {
    links
        .iter()
        .map(|link| group.join(&link.responder))
        .collect()
}

fn every_member_gets_one_copy(rig: &Rig) -> Result {
    let (group, links) = (Group::new(rig, 0)?, listeners(rig, 3)?);
    let _members = join_all(group, &links)?;
    // Attaching twice is allowed, and counts once.
    links[0].responder.attach(group.gid, group.lid)?;
    for (id, len) in [(1, 200), (2, 100)] {
        group.send(rig, &links[0], len)?;
        links.iter().for_each(|link| group.expect_at(link, id, len));
    }
    Ok(())
}

fn detached_gets_nothing(rig: &Rig) -> Result {
    let (group, links) = (Group::new(rig, 0)?, listeners(rig, 2)?);
    let mut members = join_all(group, &links)?;
    members.remove(0);
    group.send(rig, &links[0], 100)?;
    group.expect_at(&links[1], 1, 100);
    expect_quiet(&links[0].recv_cq);
    Ok(())
}

fn groups_are_separate(rig: &Rig) -> Result {
    let (groups, links) = (
        [Group::new(rig, 0)?, Group::new(rig, 0x100)?],
        listeners(rig, 2)?,
    );
    let _members = [
        groups[0].join(&links[0].responder)?,
        groups[1].join(&links[1].responder)?,
    ];
    groups[0].send(rig, &links[0], 100)?;
    groups[1].send(rig, &links[0], 200)?;
    groups[0].expect_at(&links[0], 1, 100);
    groups[1].expect_at(&links[1], 1, 200);
    expect_quiet(&links[0].recv_cq);
    Ok(())
}

fn bad_attachments(rig: &Rig) -> Result {
    let (group, link) = (Group::new(rig, 0)?, rig.link()?);
    refused(link.responder.attach(rig.address.gid, group.lid), EINVAL);
    refused(link.responder.detach(group.gid, group.lid), EINVAL);
    refused(
        rig.pd
            .create_qp(QpInit::new(QpType::RC, &link.send_cq, 1))?
            .attach(group.gid, group.lid),
        EINVAL,
    );
    if !rig.address.ethernet {
        refused(link.responder.attach(group.gid, 1), EINVAL);
    }
    Ok(())
}

/// The most groups that IPoIB and others in the kernel are taken to have joined.
const KERNEL_GROUPS: usize = 32;

/// Makes the attachments in turn, and expects the first refusal to come at `limit`.
fn check_limit<'a>(limit: i32, attachments: impl Iterator<Item = (Group, &'a Qp)>) {
    let (limit, mut members) = (limit as usize, Vec::new());
    let mut results = attachments
        .take(limit + 1)
        .map(|(group, qp)| group.join(qp).map(|member| members.push(member)));
    refused(
        results.find(|result| result.is_err()).unwrap_or(Ok(())),
        ENOMEM,
    );
    assert!(
        members.len() + KERNEL_GROUPS >= limit,
        "refused after {} of {limit}",
        members.len()
    );
}

fn groups(rig: &Rig, count: i32) -> Result<Vec<Group>> {
    (0..=count)
        .map(|number| Group::new(rig, number.try_into()?))
        .collect()
}

fn most_groups(rig: &Rig) -> Result {
    let link = rig.link()?;
    let groups = groups(rig, rig.limits.max_mcast_grp)?;
    check_limit(
        rig.limits.max_mcast_grp,
        groups.iter().map(|&group| (group, &link.responder)),
    );
    Ok(())
}

fn most_members(rig: &Rig) -> Result {
    let group = Group::new(rig, 0)?;
    let links = listeners(rig, rig.limits.max_mcast_qp_attach as usize)?;
    let _members = join_all(group, &links)?;
    refused(group.join(&links[0].requester), ENOMEM);
    group.send(rig, &links[0], 100)?;
    links.iter().for_each(|link| group.expect_at(link, 1, 100));
    Ok(())
}

pub fn max_total_mcast_qp_attach(rig: &Rig) -> Result {
    rig.require_affordable(rig.limits.max_total_mcast_qp_attach as usize)?;
    let groups = groups(rig, rig.limits.max_mcast_grp)?;
    let links = listeners(rig, rig.limits.max_mcast_qp_attach as usize)?;
    let (total, each) = (
        rig.limits.max_total_mcast_qp_attach,
        rig.limits.max_mcast_qp_attach,
    );
    assert!(total <= rig.limits.max_mcast_grp * each);
    let all = groups
        .iter()
        .flat_map(|&group| links.iter().map(move |link| (group, &link.responder)));
    check_limit(total, all);
    Ok(())
}

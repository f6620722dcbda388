// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Which QPs are attached to which multicast groups.

use super::limits::{MULTICAST_GROUPS, QPS_PER_GROUP};
use ferro_abi::command::Status;
use ferro_ib::wire::Gid;
use std::collections::BTreeMap;

/// Groups by GID. A QP may be attached under several LIDs, and still gets one copy of a packet.
#[derive(Debug, Default)]
pub(super) struct Groups(BTreeMap<Gid, Vec<(u32, u16)>>);

impl Groups {
    /// Attaching twice is the same as attaching once.
    pub fn attach(&mut self, gid: Gid, lid: u16, qpn: u32) -> Result<(), Status> {
        if self.0.len() == MULTICAST_GROUPS as usize && !self.0.contains_key(&gid) {
            return Err(Status::Exhausted);
        }
        let members = self.0.entry(gid).or_default();
        if let Err(place) = members.binary_search(&(qpn, lid)) {
            if members.len() == QPS_PER_GROUP as usize {
                return Err(Status::Exhausted);
            }
            members.insert(place, (qpn, lid));
        }
        Ok(())
    }

    pub fn detach(&mut self, gid: Gid, lid: u16, qpn: u32) -> Result<(), Status> {
        let members = self.0.get_mut(&gid).ok_or(Status::Invalid)?;
        let place = members.binary_search(&(qpn, lid));
        members.remove(place.map_err(|_| Status::Invalid)?);
        if members.is_empty() {
            self.0.remove(&gid);
        }
        Ok(())
    }

    pub fn detach_everywhere(&mut self, qpn: u32) {
        self.0.retain(|_, members| {
            members.retain(|member| member.0 != qpn);
            !members.is_empty()
        });
    }

    pub fn attachments(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }

    /// The lowest QP number above `qpn` in the group.
    pub fn member_after(&self, gid: &Gid, qpn: u32) -> Option<u32> {
        let members = self.0.get(gid)?;
        let place = members.partition_point(|member| member.0 <= qpn);
        members.get(place).map(|member| member.0)
    }
}

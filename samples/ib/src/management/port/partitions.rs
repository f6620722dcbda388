// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A port's P_Key table, and the packets that it admits.

use super::{ManagedPort, PKEYS};
use crate::{management::port_info as info, wire::Packet};

const FULL_MEMBER: u16 = 0x8000;

impl ManagedPort {
    #[inline]
    pub fn pkey(&self, index: u16) -> Option<u16> {
        self.pkeys.get(usize::from(index)).copied()
    }

    /// Whether a packet's P_Key matches this entry: the same partition, and at least one full
    /// member.
    #[inline]
    pub fn shares_partition(&self, index: u16, pkey: u16) -> bool {
        self.pkey(index).is_some_and(|own| {
            let partition = own & !FULL_MEMBER;
            partition != 0 && partition == pkey & !FULL_MEMBER && (own | pkey) & FULL_MEMBER != 0
        })
    }

    /// The entry that best matches a packet's P_Key: a full membership before a limited one.
    pub fn partition_of(&self, pkey: u16) -> Option<u16> {
        let matching = (0..PKEYS).filter(|&index| self.shares_partition(index, pkey));
        matching.min_by_key(|&index| !self.pkeys[usize::from(index)])
    }

    /// Whether a switch's port takes a packet. Its sender may claim no more than the table grants.
    #[inline]
    pub fn admits_inbound(&self, packet: &Packet) -> bool {
        let pkey = packet.route.pkey;
        let grants =
            |&own: &u16| own & !FULL_MEMBER != 0 && [own, own & !FULL_MEMBER].contains(&pkey);
        self.get(info::ENFORCES_INBOUND) == 0
            || packet.is_subnet_management()
            || self.pkeys.iter().any(grants)
    }

    /// Whether a switch's port passes a packet on.
    #[inline]
    pub fn admits_outbound(&self, packet: &Packet) -> bool {
        self.get(info::ENFORCES_OUTBOUND) == 0
            || packet.is_subnet_management()
            || (0..PKEYS).any(|index| self.shares_partition(index, packet.route.pkey))
    }
}

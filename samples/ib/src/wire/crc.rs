// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The two CRCs at the end of a packet.

use super::{BTH_BYTES, GRH_BYTES, LRH_BYTES};
use crc::{Algorithm, Crc, Table};

/// The traffic class, the flow label and the hop limit.
const GRH_MASK: [u8; 8] = [0x0f, 0xff, 0xff, 0xff, 0, 0, 0, 0xff];
/// The type of service, the TTL and the checksum.
const IPV4_MASK: [u8; 12] = [0, 0xff, 0, 0, 0, 0, 0, 0, 0xff, 0, 0xff, 0xff];

static VCRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0x0a3d,
    residue: 0,
});

/// The variant CRC of a packet, given from its LRH to its ICRC.
pub fn variant(packet: &[u8]) -> [u8; 2] {
    VCRC.checksum(packet).to_le_bytes()
}

/// The invariant CRC of a packet, given from its LRH to its padding. `None` if it ends before its BTH does.
///
/// The fields that a switch or a router may change count as ones.
pub fn invariant(packet: &[u8]) -> Option<[u8; 4]> {
    const LRH: usize = LRH_BYTES as usize;
    const GRH: usize = GRH_BYTES as usize;

    let has_grh = packet.get(1)? & 1 != 0;
    let bth = LRH + if has_grh { GRH } else { 0 };
    if packet.len() < bth + BTH_BYTES as usize {
        return None;
    }
    let bth_reserved = bth + 4;
    let masked = &mut [0; LRH + GRH + 4][..bth_reserved];
    masked.copy_from_slice(&packet[..bth_reserved]);
    // A switch changes only the VL, but a router replaces the whole LRH.
    masked[0] |= 0xf0;
    if has_grh {
        masked[..LRH].fill(0xff);
        (masked[LRH..].iter_mut().zip(GRH_MASK)).for_each(|(byte, mask)| *byte |= mask);
    }
    let mut crc = crc32fast::Hasher::new();
    for part in [masked, &[0xff][..], &packet[bth_reserved + 1..]] {
        crc.update(part);
    }
    Some(crc.finalize().to_le_bytes())
}

/// The same for RoCEv2, given from the IP header on.
pub fn invariant_over_ip(packet: &[u8]) -> Option<[u8; 4]> {
    let (mask, ip_bytes) = match packet.first()? >> 4 {
        4 => (&IPV4_MASK[..], 20),
        _ => (&GRH_MASK[..], GRH_BYTES as usize),
    };
    let bth = ip_bytes + 8;
    let (headers, rest) = packet.split_at_checked(bth + BTH_BYTES as usize)?;
    // Ones stand in for the LRH.
    let all = &mut [0xff; 68][..LRH_BYTES as usize + headers.len()];
    let masked = &mut all[LRH_BYTES as usize..];
    masked.copy_from_slice(headers);
    (masked.iter_mut().zip(mask)).for_each(|(byte, mask)| *byte |= mask);
    // The UDP checksum, and the BTH's byte of congestion bits.
    for place in [bth - 2, bth - 1, bth + 4] {
        masked[place] = 0xff;
    }
    let mut crc = crc32fast::Hasher::new();
    crc.update(all);
    crc.update(rest);
    Some(crc.finalize().to_le_bytes())
}

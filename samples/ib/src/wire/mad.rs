// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Management datagrams, and the bit fields that they are made of.

use super::{Body, Header, ImmOrInv, Packet, Psn, Route, Service};

/// The size of a MAD.
pub const MAD_BYTES: usize = 256;

/// The LID that any port accepts, for directed-route SMPs.
pub const PERMISSIVE_LID: u16 = 0xffff;
/// QP 0, of the subnet management interface.
pub const SMI_QPN: u32 = 0;
/// QP 1, of the general services interface.
pub const GSI_QPN: u32 = 1;
/// The Q_Key of [`GSI_QPN`].
pub const GSI_QKEY: u32 = 0x8001_0000;

/// A big-endian field: its first bit, counted from the top of the first byte, and its width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field(pub usize, pub usize);

impl Field {
    #[inline]
    pub const fn max(self) -> u64 {
        u64::MAX >> (64 - self.1)
    }

    /// The bytes that hold the field, and how many bits follow it in the last of them.
    #[inline]
    fn span(self) -> (std::ops::Range<usize>, usize) {
        let end = self.0 + self.1;
        (self.0 / 8..end.div_ceil(8), end.next_multiple_of(8) - end)
    }

    #[inline]
    pub fn get(self, bytes: &[u8]) -> u64 {
        let (span, shift) = self.span();
        (gather(&bytes[span]) >> shift) as u64 & self.max()
    }

    /// Stores the low bits of `value`.
    pub fn set(self, bytes: &mut [u8], value: u64) {
        let (span, shift) = self.span();
        let bytes = &mut bytes[span];
        let kept = gather(bytes) & !(u128::from(self.max()) << shift);
        let all = (kept | (u128::from(value & self.max()) << shift)).to_be_bytes();
        bytes.copy_from_slice(&all[all.len() - bytes.len()..]);
    }
}

#[inline]
fn gather(bytes: &[u8]) -> u128 {
    (bytes.iter()).fold(0, |all, &byte| (all << 8) | u128::from(byte))
}

/// Management classes.
pub mod class {
    pub const LID_ROUTED: u8 = 0x01;
    pub const PERFORMANCE: u8 = 0x04;
    pub const DIRECTED: u8 = 0x81;
}

/// Methods.
pub mod method {
    pub const GET: u8 = 0x01;
    pub const SET: u8 = 0x02;
    pub const TRAP: u8 = 0x05;
    pub const TRAP_REPRESS: u8 = 0x07;
    pub const GET_RESPONSE: u8 = 0x81;
}

/// A management datagram (MAD). Its contents are not validated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mad(pub [u8; MAD_BYTES]);

impl Mad {
    pub const BASE_VERSION: Field = Field(0, 8);
    pub const CLASS: Field = Field(8, 8);
    pub const CLASS_VERSION: Field = Field(16, 8);
    pub const METHOD: Field = Field(24, 8);
    /// The direction bit of a directed-route SMP.
    pub const RETURNING: Field = Field(32, 1);
    pub const STATUS: Field = Field(33, 15);
    pub const HOP_POINTER: Field = Field(48, 8);
    pub const HOP_COUNT: Field = Field(56, 8);
    pub const TRANSACTION: Field = Field(64, 64);
    pub const ATTRIBUTE: Field = Field(128, 16);
    pub const MODIFIER: Field = Field(160, 32);
    pub const M_KEY: Field = Field(192, 64);
    pub const DIRECTED_SLID: Field = Field(256, 16);
    pub const DIRECTED_DLID: Field = Field(272, 16);
    /// Where the attribute starts, in an SMP and in a performance MAD.
    pub const DATA: usize = 64;
    /// The size of an SMP's attribute.
    pub const SMP_DATA_BYTES: usize = 64;
    pub const INITIAL_PATH: usize = 128;
    pub const RETURN_PATH: usize = 192;

    /// A request with no attribute data.
    pub fn request(class: u8, method: u8, attribute: u16) -> Self {
        let mut mad = Self([0; MAD_BYTES]);
        mad.set(Self::BASE_VERSION, 1);
        mad.set(Self::CLASS, class.into());
        mad.set(Self::CLASS_VERSION, 1);
        mad.set(Self::METHOD, method.into());
        mad.set(Self::ATTRIBUTE, attribute.into());
        mad
    }

    pub fn get(&self, field: Field) -> u64 {
        field.get(&self.0)
    }

    pub fn set(&mut self, field: Field, value: u64) {
        field.set(&mut self.0, value);
    }

    pub fn class(&self) -> u8 {
        self.get(Self::CLASS) as u8
    }

    pub fn method(&self) -> u8 {
        self.get(Self::METHOD) as u8
    }

    pub fn attribute(&self) -> u16 {
        self.get(Self::ATTRIBUTE) as u16
    }

    pub fn is_smp(&self) -> bool {
        matches!(self.class(), class::LID_ROUTED | class::DIRECTED)
    }

    /// The attribute's bytes.
    pub fn data(&mut self) -> &mut [u8] {
        match self.is_smp() {
            true => &mut self.0[Self::DATA..Self::DATA + Self::SMP_DATA_BYTES],
            false => &mut self.0[Self::DATA..],
        }
    }

    /// The packet that takes this from the management QP of its class to `destination_qpn`.
    pub fn packet(&self, route: Route, destination_qpn: u32) -> Packet {
        let (source_qpn, qkey) = match self.is_smp() {
            true => (SMI_QPN, 0),
            false => (GSI_QPN, GSI_QKEY),
        };
        let body = Body::Datagram {
            qkey,
            source_qpn,
            imm_or_inv: ImmOrInv::None,
        };
        let mut header = Header::new(Service::Ud, body, destination_qpn, Psn::default());
        (header.bytes, header.migrated) = (MAD_BYTES as u32, true);
        Packet { route, header }
    }
}

impl Route {
    /// The route of an SMP.
    pub fn of_smp(source_lid: u16, destination_lid: u16) -> Self {
        Self {
            destination_lid,
            source_lid,
            service_level: 0,
            virtual_lane: 0,
            pkey: 0xffff,
            grh: None,
            ethernet: None,
        }
    }
}

impl Packet {
    /// Whether this is a datagram for QP 0 or QP 1.
    #[inline]
    pub fn is_mad(&self) -> bool {
        self.header.service == Service::Ud && self.header.destination_qpn <= GSI_QPN
    }

    /// Whether this is an SMP, which travels on VL 15 and crosses any link that is up.
    #[inline]
    pub fn is_subnet_management(&self) -> bool {
        self.header.destination_qpn == SMI_QPN && self.header.service == Service::Ud
    }
}

#[cfg(test)]
mod tests {
    use super::Field;

    #[test]
    fn fields_are_big_endian_and_leave_their_neighbours_alone() {
        let mut bytes = [0xff; 10];
        Field(13, 6).set(&mut bytes, 0b10_0010);
        assert_eq!(bytes[..4], [0xff, 0b1111_1100, 0b0101_1111, 0xff]);
        assert_eq!(Field(13, 6).get(&bytes), 0b10_0010);
        Field(4, 64).set(&mut bytes, 0x0123_4567_89ab_cdef);
        assert_eq!(
            bytes,
            [0xf0, 0x12, 0x34, 0x56, 0x78, 0x9a, 0xbc, 0xde, 0xff, 0xff]
        );
    }
}

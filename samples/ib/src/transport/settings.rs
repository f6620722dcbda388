// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The QP attributes that the transport uses. Addresses are the device's concern.

use super::Right;
use crate::{
    wire::{mtu_bytes, Body, Header, Psn, Service, MAX_MTU},
    Nanos,
};

/// A QP's identity and attributes, coded as in the verbs.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub service: Service,
    /// An XRC QP is either an initiator or a target, where others are both.
    pub is_xrc_target: bool,
    pub has_srq: bool,
    /// The QP's number on the wire.
    pub qpn: u32,
    pub destination_qpn: u32,
    pub qkey: u32,
    /// 1 for 256 bytes, up to 5 for 4096.
    pub path_mtu: u8,
    pub timeout: u8,
    /// The timeout of the alternate path, if one is loaded.
    pub alternate_timeout: Option<u8>,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub min_rnr_timer: u8,
    pub max_reads_out: u8,
    pub max_reads_in: u8,
    pub remote_read: bool,
    pub remote_write: bool,
    pub remote_atomic: bool,
    pub remote_flush: bool,
}

impl Settings {
    #[inline]
    pub(super) fn allows(&self, right: Right) -> bool {
        match right {
            Right::Read => self.remote_read,
            Right::Write => self.remote_write,
            Right::Atomic => self.remote_atomic,
            Right::Flush => self.remote_flush || self.remote_write,
        }
    }

    #[inline]
    pub(super) fn mtu(&self) -> u32 {
        match self.service {
            Service::Ud => MAX_MTU,
            _ => mtu_bytes(self.path_mtu),
        }
    }

    /// Real HCAs store the limit as a power of two, so zero works as one and programs rely on it.
    pub(super) fn max_reads_out(&self) -> usize {
        self.max_reads_out.max(1).into()
    }

    /// How long to wait for a response; `None` is forever.
    #[inline]
    pub(super) fn timeout(&self) -> Option<Nanos> {
        (self.timeout != 0).then(|| 4096 << self.timeout)
    }

    /// The header of a one-packet message to the connected peer, with no payload.
    #[inline]
    pub(super) fn header(&self, body: Body, psn: Psn) -> Header {
        Header::new(self.service, body, self.destination_qpn, psn)
    }
}

/// The wait that an RNR NAK's timer code asks for: from 10 us for 1 up to 655.36 ms for 0.
pub(super) fn rnr_delay(code: u8) -> Nanos {
    const UNIT: Nanos = 10_000;
    match code % 32 {
        0 => UNIT << 16,
        1 => UNIT,
        even if even % 2 == 0 => UNIT << (even / 2),
        odd => (3 * UNIT) << (odd / 2 - 1),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_delays_are_those_of_ibv_modify_qp() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|code| super::rnr_delay(code) / 1000);
        assert_eq!(
            micros,
            [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]
        );
    }
}

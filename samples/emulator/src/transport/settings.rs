// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What software has told a QP, and what follows from it.

use crate::{
    wire::{Body, Header, Psn, Service, MAX_MTU},
    Nanos,
};
use ferro_abi::qp::{MigrationState, QpAttributes, QpMask, QpType};

/// The identity and attributes of a QP.
#[derive(Debug)]
pub struct Settings {
    pub qpn: u32,
    pub qp_type: QpType,
    pub service: Service,
    pub has_srq: bool,
    pub attributes: QpAttributes,
}

impl Settings {
    pub fn new(qpn: u32, qp_type: QpType, has_srq: bool) -> Self {
        Self {
            qpn,
            qp_type,
            service: Self::service_of(qp_type),
            has_srq,
            attributes: QpAttributes::default(),
        }
    }

    pub fn service_of(qp_type: QpType) -> Service {
        match qp_type {
            QpType::Rc => Service::Rc,
            QpType::Uc => Service::Uc,
            QpType::Ud | QpType::Smi | QpType::Gsi => Service::Ud,
            QpType::XrcInitiator | QpType::XrcTarget => Service::Xrc,
        }
    }

    pub(super) fn mtu(&self) -> u32 {
        match self.service {
            Service::Ud => MAX_MTU,
            _ => 128 << self.attributes.path_mtu,
        }
    }

    /// Adapters keep the limit as a power of two, so programs get away with zero.
    pub(super) fn max_reads_out(&self) -> usize {
        self.attributes.max_reads_out.max(1).into()
    }

    /// How long to wait for a response; `None` is for ever.
    pub(super) fn timeout(&self) -> Option<Nanos> {
        let exponent = self.attributes.timeout;
        (exponent != 0).then(|| 4096 << exponent)
    }

    /// A whole message of one packet, with no payload, to the connected peer.
    pub(super) fn header(&self, body: Body, psn: Psn) -> Header {
        Header {
            service: self.service,
            body,
            destination_qpn: self.attributes.destination_qpn,
            psn,
            packets: 1,
            bytes: 0,
            first: true,
            last: true,
            solicited: false,
            migrated: self.attributes.migration_state == MigrationState::Migrated as u8,
            srq: 0,
            msn: 0,
            read_depth: Default::default(),
        }
    }

    /// Stores those attributes in `mask` that are plain values.
    pub(super) fn store(&mut self, new: &QpAttributes, mask: QpMask) {
        let own = &mut self.attributes;
        macro_rules! copy {
            ($($bit:ident => $($field:ident)+,)*) => {$(
                if mask.contains(QpMask::$bit) {
                    $(own.$field = new.$field;)+
                }
            )*};
        }
        copy! {
            ACCESS_FLAGS => access,
            PKEY_INDEX => pkey_index,
            PORT => port,
            QKEY => qkey,
            AV => path,
            PATH_MTU => path_mtu,
            TIMEOUT => timeout,
            RETRY_CNT => retry_count,
            RNR_RETRY => rnr_retry,
            MAX_QP_RD_ATOMIC => max_reads_out,
            ALT_PATH => alternate_path alternate_pkey_index alternate_timeout,
            MIN_RNR_TIMER => min_rnr_timer,
            MAX_DEST_RD_ATOMIC => max_reads_in,
            SQ_PSN => send_psn,
            RQ_PSN => receive_psn,
            DEST_QPN => destination_qpn,
        }
        if mask.contains(QpMask::AV) {
            own.port = own.path.port;
        }
        own.path.port = own.port;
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

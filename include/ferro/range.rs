// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The values that the fields of a path and a QP's attributes may have.

use crate::{
    limits::{MAX_24_BITS, MAX_OUTSTANDING_READS},
    qp::{MigrationState, Path, QpAttributes, QpMask, QpState, Tables},
};
use core::{fmt, ops::Range};

/// A field whose value is not allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutOfRange {
    /// The member of `ibv_qp_attr` that holds the field, with its dot, or nothing.
    pub prefix: &'static str,
    /// The field's name in libibverbs.
    pub field: &'static str,
    /// What it was set to.
    pub value: u32,
    /// What it may be set to.
    pub allowed: Range<u32>,
}

impl OutOfRange {
    /// `None` if the value is allowed.
    #[inline]
    pub fn check(field: &'static str, value: impl Into<u32>, allowed: Range<u32>) -> Option<Self> {
        let value = value.into();
        (!allowed.contains(&value)).then_some(Self {
            prefix: "",
            field,
            value,
            allowed,
        })
    }

    /// The same, for a field of this member of `ibv_qp_attr`.
    pub fn within(self, prefix: &'static str) -> Self {
        Self { prefix, ..self }
    }
}

impl fmt::Display for OutOfRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prefix, field, value) = (self.prefix, self.field, self.value);
        let (first, last) = (self.allowed.start, self.allowed.end.saturating_sub(1));
        write!(f, "{prefix}{field} is {value}, but must be {first}")?;
        if last > first {
            write!(f, " to {last}")?;
        }
        Ok(())
    }
}

impl Tables {
    /// The numbers of the ports.
    #[inline]
    pub fn port_numbers(self) -> Range<u32> {
        1..u32::from(self.ports) + 1
    }
}

impl Path {
    /// The first field that is in use and out of range.
    #[inline]
    pub fn out_of_range(&self, tables: Tables) -> Option<OutOfRange> {
        let in_grh = || {
            OutOfRange::check(
                "grh.sgid_index",
                self.source_gid_index,
                0..tables.gids.into(),
            )
            // UCX sets the upper bits on RoCE, and other adapters ignore them.
            .or_else(|| {
                OutOfRange::check("grh.flow_label", self.flow_label, 0..1 << 20)
                    .filter(|_| !tables.is_roce)
            })
        };
        OutOfRange::check("port_num", self.port, tables.port_numbers())
            .or_else(|| OutOfRange::check("sl", self.service_level, 0..16))
            .or_else(|| OutOfRange::check("src_path_bits", self.source_path_bits, 0..128))
            .or_else(|| match self.global {
                0 if tables.is_roce => OutOfRange::check("is_global", self.global, 1..2),
                0 => None,
                _ => in_grh(),
            })
    }
}

impl QpAttributes {
    /// Each attribute in `mask` that is out of range, with the first of its fields that is.
    pub fn out_of_range(
        &self,
        mask: QpMask,
        tables: Tables,
    ) -> impl Iterator<Item = (QpMask, OutOfRange)> + '_ {
        (0..u32::BITS)
            .map(move |place| mask & QpMask(1 << place))
            .filter_map(move |attribute| Some((attribute, self.check(attribute, tables)?)))
    }

    fn check(&self, attribute: QpMask, tables: Tables) -> Option<OutOfRange> {
        let (pkeys, numbers) = (0..tables.pkeys.into(), 0..MAX_24_BITS + 1);
        let reads = 0..u32::from(MAX_OUTSTANDING_READS) + 1;
        let (field, value, allowed) = match attribute {
            QpMask::AV => return Some(self.path.out_of_range(tables)?.within("ah_attr.")),
            QpMask::ALT_PATH => {
                return (self.alternate_path.out_of_range(tables))
                    .map(|found| found.within("alt_ah_attr."))
                    .or(OutOfRange::check(
                        "alt_pkey_index",
                        self.alternate_pkey_index,
                        pkeys,
                    ))
                    .or(OutOfRange::check(
                        "alt_timeout",
                        self.alternate_timeout,
                        0..32,
                    ))
            }
            QpMask::STATE => ("qp_state", self.state.into(), 0..QpState::ALL.len() as u32),
            QpMask::PKEY_INDEX => ("pkey_index", self.pkey_index.into(), pkeys),
            QpMask::PORT => ("port_num", self.port.into(), tables.port_numbers()),
            QpMask::PATH_MTU => ("path_mtu", self.path_mtu.into(), 1..6),
            QpMask::TIMEOUT => ("timeout", self.timeout.into(), 0..32),
            QpMask::RETRY_CNT => ("retry_cnt", self.retry_count.into(), 0..8),
            QpMask::RNR_RETRY => ("rnr_retry", self.rnr_retry.into(), 0..8),
            QpMask::RQ_PSN => ("rq_psn", self.receive_psn, numbers),
            QpMask::MAX_QP_RD_ATOMIC => ("max_rd_atomic", self.max_reads_out.into(), reads),
            QpMask::MIN_RNR_TIMER => ("min_rnr_timer", self.min_rnr_timer.into(), 0..32),
            QpMask::SQ_PSN => ("sq_psn", self.send_psn, numbers),
            QpMask::MAX_DEST_RD_ATOMIC => ("max_dest_rd_atomic", self.max_reads_in.into(), reads),
            QpMask::PATH_MIG_STATE => {
                let states = 0..MigrationState::ALL.len() as u32;
                ("path_mig_state", self.migration_state.into(), states)
            }
            QpMask::DEST_QPN => ("dest_qp_num", self.destination_qpn, numbers),
            _ => return None,
        };
        OutOfRange::check(field, value, allowed)
    }
}

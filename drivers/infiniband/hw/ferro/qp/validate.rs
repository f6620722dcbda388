// SPDX-License-Identifier: GPL-2.0

//! Judging a modification of a QP by the mask that its caller really set.
//!
//! Programs must behave alike on every adapter. So a user's mask is legal exactly if Linux's table
//! accepts what uverbs would make of it, and a kernel caller's if the table accepts it as it is.
//! Unlike other drivers, this one also checks the values of the attributes that uverbs strips.

use core::fmt;
use ferro_abi::{
    qp::{QpAttributes, QpMask, QpState, QpType, Tables},
    range::OutOfRange,
    transition::{inert, rule},
};
use kernel::error::{code, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Caller {
    User,
    Kernel,
}

/// A modification, with the state that it finds the QP in.
#[derive(Clone, Copy)]
pub(super) struct Proposal {
    pub(super) caller: Caller,
    pub(super) qp_type: QpType,
    pub(super) from: QpState,
    /// The value of the `CUR_STATE` attribute.
    pub(super) assumed_state: u8,
    pub(super) mask: QpMask,
    pub(super) attributes: QpAttributes,
}

/// Everything that is wrong with a modification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Refusal {
    to: QpState,
    no_such_transition: bool,
    unsupported: QpMask,
    missing: QpMask,
    unexpected: QpMask,
    out_of_range: QpMask,
}

impl Proposal {
    /// Returns the state that the QP would move to.
    pub(super) fn validate(&self, tables: Tables) -> Result<QpState, Refusal> {
        let requested =
            QpState::from_raw(self.attributes.state).filter(|_| self.mask.contains(QpMask::STATE));
        let to = requested.unwrap_or(self.from);
        let sound = Refusal {
            to,
            no_such_transition: false,
            unsupported: QpMask::NONE,
            missing: QpMask::NONE,
            unexpected: QpMask::NONE,
            out_of_range: QpMask::NONE,
        };
        let mut found = Refusal {
            unsupported: self.mask & QpMask::RATE_LIMIT,
            ..sound
        };
        match rule(self.qp_type, self.from, to) {
            Some(rule) => {
                let allowed = self.allowed(rule.allowed, requested);
                found.missing = rule.required.without(self.mask);
                found.unexpected = self.mask.without(allowed | found.unsupported);
                for (attribute, _) in self.out_of_range(self.mask & allowed, tables) {
                    found.out_of_range |= attribute;
                }
            }
            None => found.no_such_transition = true,
        }
        if found == sound {
            Ok(to)
        } else {
            Err(found)
        }
    }

    fn out_of_range(
        &self,
        mask: QpMask,
        tables: Tables,
    ) -> impl Iterator<Item = (QpMask, OutOfRange)> + '_ {
        let actual = self.from as u32;
        OutOfRange::check("cur_qp_state", self.assumed_state, actual..actual + 1)
            .filter(|_| mask.contains(QpMask::CUR_STATE))
            .map(|stale| (QpMask::CUR_STATE, stale))
            .into_iter()
            .chain(self.attributes.out_of_range(mask, tables))
    }

    /// What the caller may set, where the rule allows `allowed`.
    fn allowed(&self, allowed: QpMask, requested: Option<QpState>) -> QpMask {
        if self.caller == Caller::Kernel {
            return allowed;
        }
        // Outside the move to RTR, a user's new path also sets the port, which UC may not do.
        let path_is_barred = requested != Some(QpState::Rtr) && !allowed.contains(QpMask::PORT);
        allowed.without(QpMask::AV.when(path_is_barred)) | inert(self.qp_type)
    }
}

impl Refusal {
    pub(super) fn errno(&self) -> Error {
        match self.unsupported.is_empty() {
            true => code::EINVAL,
            false => code::EOPNOTSUPP,
        }
    }
}

/// A refusal, with what it takes to put it into words.
#[derive(Clone, Copy)]
pub(super) struct Reason {
    pub(super) refusal: Refusal,
    pub(super) proposal: Proposal,
    pub(super) tables: Tables,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (refusal, proposal) = (&self.refusal, &self.proposal);
        write!(
            f,
            "{} {} -> {}",
            proposal.qp_type, proposal.from, refusal.to
        )?;
        let mut separator = ':';
        if refusal.no_such_transition {
            f.write_str(": no such transition")?;
            separator = ';';
        }
        let faults = [
            ("unsupported", refusal.unsupported),
            ("missing", refusal.missing),
            ("unexpected", refusal.unexpected),
            ("out of range", refusal.out_of_range),
        ];
        for (fault, attributes) in faults
            .iter()
            .filter(|(_, attributes)| !attributes.is_empty())
        {
            write!(f, "{separator} {fault} {attributes}")?;
            separator = ';';
        }
        separator = ':';
        for (_, field) in proposal.out_of_range(refusal.out_of_range, self.tables) {
            write!(f, "{separator} {field}")?;
            separator = ';';
        }
        Ok(())
    }
}

#[cfg(CONFIG_INFINIBAND_FERRO_KUNIT_TEST)]
#[path = "validate_tests.rs"]
mod tests;

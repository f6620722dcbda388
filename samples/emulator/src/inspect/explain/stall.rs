// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What a QP that makes no progress waits for.

use super::{local, paging, peer::Symptom, Explanation};
use crate::{
    hca::{page_faults::PageFault, Resources, SendWqe},
    inspect::qp_info::QpId,
};
use ferro_ib::{transport::Wait, Nanos};

/// A QP that has waited this long is stalled.
pub(super) const STALL: Nanos = 1_000_000_000;

pub(super) enum Stall {
    PageFault(PageFault),
    Peer(Wait<SendWqe>),
}

impl Stall {
    /// A page fault of the QP's own comes first, since the peer may be waiting for that too.
    pub fn of(qpn: u32, wait: Option<Wait<SendWqe>>, resources: &Resources) -> Option<Self> {
        let fault = resources.page_faults.pending_on(qpn);
        fault.copied().map(Self::PageFault).or(wait.map(Self::Peer))
    }

    pub fn since(&self) -> Nanos {
        match self {
            Self::PageFault(fault) => fault.since,
            Self::Peer(wait) => wait.since,
        }
    }

    /// `None` until it has lasted for [`STALL`].
    pub fn explanation(&self, qp: QpId, now: Nanos) -> Option<Explanation> {
        let seconds = Some((now - self.since()) / STALL).filter(|&seconds| seconds > 0)?;
        let (text, symptom) = match self {
            Self::PageFault(fault) => {
                let fault = paging::describe_pending(fault);
                (format!("it has waited {seconds} s for {fault}"), None)
            }
            Self::Peer(wait) => (
                format!(
                    "{} has waited {seconds} s",
                    local::describe_send(&wait.request)
                ),
                Some(if wait.got_rnr_nak {
                    Symptom::RnrNak
                } else {
                    Symptom::NoResponse
                }),
            ),
        };
        Some(Explanation { qp, text, symptom })
    }
}

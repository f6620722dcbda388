// SPDX-License-Identifier: GPL-2.0 OR MIT

//! QPs that make no progress, which no completion tells of.

use super::{explain::describe, Hca, Incident, Question};
use crate::{faults::Owner, transport::Wait, Nanos};
use ferro_abi::qp::QpState;

/// A request that has waited this long for its peer is stalled.
const STALL: Nanos = 1_000_000_000;

impl Hca {
    /// The stalled QPs, and programs' QPs in the error state.
    pub fn stalled_qps(&self) -> impl Iterator<Item = Incident> + '_ {
        self.qps.iter().filter_map(|(qpn, qp)| {
            if qp.endpoint.state() != QpState::Error {
                return stall(qpn, qp.endpoint.wait()?, self.shared.now);
            }
            let reason = qp.queues.reason.as_deref();
            (qp.facts(qpn).owner == Owner::User).then(|| Incident {
                qpn,
                text: format!("it is in ERR: {}", reason.unwrap_or("--explain says why")),
                question: Question::None,
            })
        })
    }

    /// Explains a wait that will never end by itself, once. Returns when to look again.
    #[cold]
    pub(super) fn explain_stall(&mut self, qpn: u32) -> Option<Nanos> {
        let qp = self.qps.get_mut(qpn).filter(|qp| !qp.queues.told_stall)?;
        let wait = qp.endpoint.wait().filter(|wait| wait.is_endless)?;
        let Some(incident) = stall(qpn, wait, self.shared.now) else {
            return Some(wait.since + STALL);
        };
        qp.queues.told_stall = true;
        self.shared.watch.incidents.as_mut()?.push(incident);
        None
    }
}

fn stall(qpn: u32, wait: Wait, now: Nanos) -> Option<Incident> {
    let seconds = (now - wait.since) / STALL;
    (seconds > 0).then(|| Incident {
        qpn,
        text: format!("{} has waited {seconds} s", describe(&wait.request)),
        question: match wait.peer_not_ready {
            true => Question::NotReady,
            false => Question::Silence,
        },
    })
}

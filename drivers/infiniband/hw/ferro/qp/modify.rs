// SPDX-License-Identifier: GPL-2.0

//! Modifying a queue pair, and remembering the last attempt to.

use super::{
    attributes::to_device,
    validate::{Caller, Proposal, Reason},
    Qp, Queues,
};
use crate::{ah::saturate, device::Ferro};
use core::fmt::Write as _;
use ferro_abi::{
    command::{ModifyQp, QueryQp},
    qp::{QpAttributes, QpMask, QpState},
    user,
};
use kernel::{prelude::*, str::NullTerminatedFormatter};
use rdma::{qp::Modification, restrack::Details};

/// One for the state that was last set, and one for each that a query can find: that state, and the
/// two that a QP enters by itself, SQE and the error state.
const ATTEMPTS: usize = 4;

/// What modifications have done to a QP.
pub(super) struct History {
    state: QpState,
    pub(super) last_attempt: Option<Attempt>,
}

impl History {
    pub(super) const NEW: Self = Self {
        state: QpState::Reset,
        last_attempt: None,
    };
}

/// A modification as the driver received it.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    mask: QpMask,
    core_mask: QpMask,
    reason: Option<Reason>,
}

fn explain(reason: &Reason) -> user::Refusal {
    let mut reply = user::Refusal::default();
    if let Some(mut out) = NullTerminatedFormatter::new(&mut reply.text) {
        // Text that does not fit is better cut than lost.
        let _ = write!(out, "{reason}");
    }
    reply
}

impl Attempt {
    pub(super) fn describe(&self, details: &Details) -> Result {
        details.hex(c"user_mask", self.mask.0)?;
        details.hex(c"core_mask", self.core_mask.0)?;
        self.reason.map_or(Ok(()), |reason| {
            details.text(
                c"refused",
                CStr::from_bytes_until_nul(&explain(&reason).text).map_err(|_| EINVAL)?,
            )
        })
    }
}

impl Qp<'_> {
    /// The QP's attributes now. Every QP of a dead device is in the error state.
    pub(super) fn attributes(&self) -> Result<QpAttributes> {
        let control = &self.handle.hca.control;
        match control.run(QueryQp {
            qp: self.handle.number,
            ..Default::default()
        }) {
            Err(_) if control.is_dead() => Ok(QpAttributes {
                state: QpState::Error as u8,
                ..Default::default()
            }),
            result => result,
        }
    }

    pub(super) fn validate_and_apply(&self, request: &Modification<'_, Ferro<'_>>) -> Result {
        let mut proposal = Proposal {
            caller: if request.udata.is_some() {
                Caller::User
            } else {
                Caller::Kernel
            },
            qp_type: self.qp_type,
            from: QpState::Reset,
            assumed_state: saturate(request.attributes.settings.cur_qp_state),
            mask: QpMask(request.mask.0),
            attributes: to_device(&request.attributes),
        };
        // Whatever can fail on the way back to the caller is tried before anything changes.
        request
            .udata
            .as_ref()
            .map(|udata| udata.exchange_nothing())
            .transpose()?;

        let Some(reason) = self.apply_if_valid(&mut proposal, QpMask(request.core_mask.0))? else {
            return Ok(());
        };
        // A provider asks for the reason by leaving room for it. The copy can wait in a page fault
        // for as long as the caller likes, so no lock is held.
        if let Some(udata) = &request.udata {
            udata.reply(&explain(&reason))?;
        }
        Err(reason.refusal.errno())
    }

    /// Judges the proposal by the QP's present state, and returns the reason if it is refused.
    fn apply_if_valid(&self, proposal: &mut Proposal, core_mask: QpMask) -> Result<Option<Reason>> {
        let tables = self.handle.hca.info.tables();
        let mut history = self.history.lock();
        // The state that was last set is nearly always right, and the device says when it is not.
        let mut assumed = Some(history.state).filter(|_| !self.handle.hca.control.is_dead());
        for _ in 0..ATTEMPTS {
            let is_assumed = assumed.is_some();
            proposal.from = match assumed.take() {
                Some(state) => state,
                None => QpState::from_raw(self.attributes()?.state).ok_or(EIO)?,
            };
            let verdict = proposal.validate(tables);
            let reason = verdict.err().map(|refusal| Reason {
                refusal,
                proposal: *proposal,
                tables,
            });
            history.last_attempt = Some(Attempt {
                mask: proposal.mask,
                core_mask,
                reason,
            });
            match verdict.map(|to| self.apply(proposal, to).map(|()| to)) {
                Ok(Ok(to)) => {
                    history.state = to;
                    return Ok(None);
                }
                Ok(Err(EAGAIN)) => {}
                Ok(Err(error)) => return Err(error),
                Err(_) if is_assumed => {}
                Err(_) => return Ok(reason),
            }
        }
        Err(EIO)
    }

    fn apply(&self, proposal: &Proposal, to: QpState) -> Result {
        let control = &self.handle.hca.control;
        let result = control.run(ModifyQp {
            qp: self.handle.number,
            from: proposal.from as u8,
            mask: proposal.mask,
            attributes: proposal.attributes,
            ..Default::default()
        });
        match result {
            Ok(_) => {}
            // Consumers tear down through these states, and free their buffers next.
            Err(error) if matches!(to, QpState::Error | QpState::Reset) => {
                control.give_up(fmt!(
                    "it did not stop QP {}: {:?}",
                    self.handle.number,
                    error
                ));
            }
            Err(error) => return Err(error),
        }
        match &self.queues {
            Queues::Kernel(attachment) => attachment.enter(to),
            _ => Ok(()),
        }
    }
}

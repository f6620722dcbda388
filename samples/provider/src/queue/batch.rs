// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The `ibv_wr_*` interface: entries are built call by call, and posted all or none.

use super::send::{Draft, SendQueue};
use crate::error::{Errno, Result, EINVAL};
use ferro_abi::{
    qp::QpType,
    work::{Datagram, Remote, SendOpcode},
};
use zerocopy::transmute;

/// A send queue, with the batch that is being built on it. The queue's lock covers both.
pub struct Sender {
    pub queue: SendQueue,
    state: State,
    /// Whether the draft is a datagram that has no destination yet.
    unaddressed: bool,
}

enum State {
    Idle,
    Building(Draft),
    /// The builders return nothing, so the first error waits for [`Sender::complete`].
    Failed(Errno),
}

impl Sender {
    pub fn new(queue: SendQueue) -> Self {
        Self {
            queue,
            state: State::Idle,
            unaddressed: false,
        }
    }

    /// Finishes the previous entry and starts another.
    #[inline(always)]
    pub fn begin(&mut self, opcode: SendOpcode, id: u64, flags: u32) {
        let draft = self
            .finish()
            .and_then(|()| self.queue.begin(opcode, id, flags));
        self.state = draft.map_or_else(State::Failed, State::Building);
        self.unaddressed = self.queue.qp_type().is_datagram();
    }

    /// Changes the current entry.
    #[inline(always)]
    pub fn edit(&mut self, change: impl FnOnce(&mut SendQueue, &mut Draft) -> Result) {
        let outcome = match &mut self.state {
            State::Idle => {
                Err(EINVAL.because(format_args!("an ibv_wr_set_* call came before any request")))
            }
            State::Building(draft) => change(&mut self.queue, draft),
            State::Failed(_) => return,
        };
        if let Err(error) = outcome {
            self.state = State::Failed(error);
        }
    }

    #[inline(always)]
    pub fn set_destination(&mut self, destination: Result<Datagram>) {
        self.unaddressed = false;
        self.edit(|queue, draft| {
            require!(
                queue.qp_type().is_datagram(),
                EINVAL,
                "ibv_wr_set_ud_addr needs a UD QP"
            );
            draft.header.operands = transmute!(destination?);
            Ok(())
        });
    }

    #[inline(always)]
    pub fn set_srq(&mut self, srq: u32) {
        self.edit(|queue, draft| {
            require!(
                queue.qp_type() == QpType::XrcInitiator,
                EINVAL,
                "ibv_wr_set_xrc_srqn needs an XRC_SEND QP"
            );
            // A bind is local, and its operands lie where the SRQ's number would go.
            if draft.header.opcode != SendOpcode::BindWindow as u8 {
                let remote: Remote = transmute!(draft.header.operands);
                draft.header.operands = transmute!(Remote { srq, ..remote });
            }
            Ok(())
        });
    }

    /// Posts the batch if every step of it succeeded and the QP is `ready`, or else drops it.
    #[inline(always)]
    pub fn complete(&mut self, ready: Result, ring: impl FnOnce()) -> Result {
        let outcome = ready.and(self.finish());
        self.state = State::Idle;
        match outcome {
            Ok(()) => self.queue.work.submit(ring),
            Err(_) => self.queue.work.discard(),
        }
        outcome
    }

    pub fn abort(&mut self) {
        self.state = State::Idle;
        self.queue.work.discard();
    }

    #[inline(always)]
    fn finish(&mut self) -> Result {
        match &self.state {
            State::Idle => Ok(()),
            State::Building(_) if self.unaddressed => {
                Err(EINVAL.because(format_args!("a datagram lacks ibv_wr_set_ud_addr")))
            }
            State::Building(draft) => self.queue.finish(draft),
            State::Failed(error) => Err(*error),
        }
    }
}

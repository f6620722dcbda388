// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The state behind `ibv_wr_*`: WQEs are built call by call, and posted all or none.

use super::send::{PendingWqe, SendQueue};
use crate::error::{Errno, Result, EINVAL};
use ferro_abi::{
    qp::QpType,
    work::{Datagram, Remote, SendOpcode},
};
use zerocopy::transmute;

/// A send queue, with the batch that is being built on it. The queue's lock covers both.
pub struct BatchQueue {
    pub queue: SendQueue,
    state: State,
    /// Whether the pending WQE is a UD send that still lacks `ibv_wr_set_ud_addr`.
    needs_destination: bool,
}

enum State {
    Idle,
    Building(PendingWqe),
    /// The builders return nothing, so the first error waits for [`BatchQueue::complete`].
    Failed(Errno),
}

impl BatchQueue {
    pub fn new(queue: SendQueue) -> Self {
        Self {
            queue,
            state: State::Idle,
            needs_destination: false,
        }
    }

    /// Finishes the previous WQE and starts another.
    #[inline(always)]
    pub fn begin(&mut self, opcode: SendOpcode, id: u64, flags: u32) {
        let wqe = self
            .finish()
            .and_then(|()| self.queue.begin(opcode, id, flags));
        self.state = wqe.map_or_else(State::Failed, State::Building);
        self.needs_destination = self.queue.qp_type().is_datagram();
    }

    /// Changes the pending WQE. An error fails the whole batch.
    #[inline(always)]
    pub fn edit(&mut self, change: impl FnOnce(&mut SendQueue, &mut PendingWqe) -> Result) {
        let result = match &mut self.state {
            State::Idle => {
                Err(EINVAL.because(format_args!("an ibv_wr_set_* call came before any request")))
            }
            State::Building(wqe) => change(&mut self.queue, wqe),
            State::Failed(_) => return,
        };
        if let Err(error) = result {
            self.state = State::Failed(error);
        }
    }

    #[inline(always)]
    pub fn set_destination(&mut self, destination: Result<Datagram>) {
        self.needs_destination = false;
        self.edit(|queue, wqe| {
            require!(
                queue.qp_type().is_datagram(),
                EINVAL,
                "ibv_wr_set_ud_addr needs a UD QP"
            );
            wqe.header.operands = transmute!(destination?);
            Ok(())
        });
    }

    #[inline(always)]
    pub fn set_srq(&mut self, srq: u32) {
        self.edit(|queue, wqe| {
            require!(
                queue.qp_type() == QpType::XrcInitiator,
                EINVAL,
                "ibv_wr_set_xrc_srqn needs an XRC_SEND QP"
            );
            // An MW bind names no SRQ, and its operands occupy the place of the SRQ number.
            if wqe.header.opcode != SendOpcode::BindWindow as u8 {
                let remote: Remote = transmute!(wqe.header.operands);
                wqe.header.operands = transmute!(Remote { srq, ..remote });
            }
            Ok(())
        });
    }

    /// Posts the batch if every step of it and `qp_ready` succeeded. Otherwise discards it.
    #[inline(always)]
    pub fn complete(&mut self, qp_ready: Result, ring_doorbell: impl FnOnce()) -> Result {
        let result = qp_ready.and(self.finish());
        self.state = State::Idle;
        match result {
            Ok(()) => self.queue.work.submit(ring_doorbell),
            Err(_) => self.queue.work.discard(),
        }
        result
    }

    pub fn abort(&mut self) {
        self.state = State::Idle;
        self.queue.work.discard();
    }

    #[inline(always)]
    fn finish(&mut self) -> Result {
        match &self.state {
            State::Idle => Ok(()),
            State::Building(_) if self.needs_destination => {
                Err(EINVAL.because(format_args!("a datagram lacks ibv_wr_set_ud_addr")))
            }
            State::Building(wqe) => self.queue.finish(wqe),
            State::Failed(error) => Err(*error),
        }
    }
}

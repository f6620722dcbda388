// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Queue pairs: a transport endpoint, and the queues that it works on.

use super::{read_depth::UnseenAnswers, ring::DeviceRing, work::Receive};
use crate::{transport::Endpoint, Nanos};
use ferro_abi::{command::CreateQp, completion::CompletionStatus};

#[derive(Debug)]
pub(super) struct Qp {
    pub endpoint: Endpoint,
    pub queues: Queues,
    pub turn: Turn,
    /// When the adapter's timers will wake the QP. It may be earlier than the QP needs.
    pub alarm: Option<Nanos>,
}

#[derive(Debug)]
pub(super) struct Queues {
    /// The objects that the QP is tied to, and its options.
    pub created: CreateQp,
    pub send: Option<DeviceRing>,
    pub receive: Option<DeviceRing>,
    pub held: Option<Held>,
    pub unseen: UnseenAnswers,
    /// The status that a fault has chosen for the request that is held.
    pub forced_status: Option<CompletionStatus>,
    /// For explanations: why the QP has stopped, or last refused a packet.
    pub reason: Option<Box<str>>,
    /// Whether a flush has been explained since the QP was last modified, or needs no explanation.
    pub told_flush: bool,
    /// Whether an endless wait has been explained since then.
    pub told_stall: bool,
}

impl Queues {
    pub fn completes_to(&self, cq: u32) -> bool {
        self.created.send_cq == cq || self.created.receive_cq == cq
    }
}

/// The receive request that a message is filling.
#[derive(Debug)]
pub(super) struct Held {
    pub request: Receive,
    pub origin: Origin,
}

/// Where receive requests come from, and what goes with that.
#[derive(Clone, Copy, Debug)]
pub(super) struct Origin {
    /// `NO_OBJECT` for the QP's own queue.
    pub srq: u32,
    pub pd: u32,
    pub cq: u32,
}

/// Where a QP stands in the run queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Idle,
    Waiting,
    Running,
    /// Woken during its own turn, so that it needs another.
    RunningAgain,
}

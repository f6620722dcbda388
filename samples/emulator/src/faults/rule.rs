// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What a fault does, to what, and how often.

use crate::{
    wire::{Atomic, Body, Service, Syndrome},
    Nanos,
};
use ferro_abi::{
    command::{Opcode, Status},
    completion::{CompletionStatus, Queue},
    work::SendOpcode,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// The rule as a spec, in a standard spelling.
    pub text: String,
    pub action: Action,
    pub selector: Selector,
    pub schedule: Schedule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Packet(Fate),
    Upset(Upset),
    NotReady,
    Complete(CompletionStatus),
    FailCommand(Status),
    /// For this long, or until a reset.
    HangCommand(Option<Nanos>),
    /// Holds back a write to a relaxed region for this long.
    Relax(Nanos),
}

/// What becomes of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Drop,
    Duplicate,
    Delay(Nanos),
    /// The QP's next packet overtakes it, if that comes within this time.
    Reorder(Nanos),
    /// A bit changes on the link, so that the CRCs are wrong.
    Corrupt,
    /// A bit of the payload changes before the CRCs are made.
    CorruptSilently,
}

/// A change of state, which a time or a packet sets off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upset {
    LinkDown,
    LinkUp,
    /// Down for `time` and up for as long, `cycles` times.
    Flap {
        time: Nanos,
        cycles: u64,
    },
    Fatal,
    FailQp,
    FailCq(Queue),
    FailSrq,
}

impl Upset {
    pub fn is_of_a_qp(self) -> bool {
        matches!(self, Self::FailQp | Self::FailCq(_) | Self::FailSrq)
    }
}

/// What a packet or a work request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    Write,
    Read,
    CompareSwap,
    FetchAdd,
    AtomicWrite,
    Flush,
    Bind,
    Invalidate,
    Register,
    ReadResponse,
    AtomicResponse,
    Ack,
    Nak,
    RnrNak,
}

impl From<Body> for Operation {
    fn from(body: Body) -> Self {
        match body {
            Body::Send(_) | Body::Datagram { .. } => Self::Send,
            Body::Write(..) => Self::Write,
            Body::Read(_) => Self::Read,
            Body::Atomic(_, Atomic::CompareSwap { .. }) => Self::CompareSwap,
            Body::Atomic(_, Atomic::FetchAdd(_)) => Self::FetchAdd,
            Body::Atomic(_, Atomic::Write(_)) => Self::AtomicWrite,
            Body::Flush { .. } => Self::Flush,
            Body::ReadResponse => Self::ReadResponse,
            Body::AtomicResponse(_) => Self::AtomicResponse,
            Body::Acknowledge(Syndrome::Ack) => Self::Ack,
            Body::Acknowledge(Syndrome::Nak(_)) => Self::Nak,
            Body::Acknowledge(Syndrome::NotReady(_)) => Self::RnrNak,
        }
    }
}

impl From<SendOpcode> for Operation {
    fn from(opcode: SendOpcode) -> Self {
        use SendOpcode::*;
        match opcode {
            Send | SendWithImmediate | SendWithInvalidate => Self::Send,
            Write | WriteWithImmediate => Self::Write,
            Read => Self::Read,
            CompareSwap => Self::CompareSwap,
            FetchAdd => Self::FetchAdd,
            AtomicWrite => Self::AtomicWrite,
            Flush => Self::Flush,
            BindWindow => Self::Bind,
            LocalInvalidate => Self::Invalidate,
            FastRegister => Self::Register,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    User,
    Kernel,
}

/// Which management datagrams a rule takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Any,
    /// Both the LID-routed and the directed ones.
    Smp,
    Number(u8),
}

/// What a rule applies to. `None` is anything, but for `class`: management is spared unless named.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    pub node: Option<usize>,
    pub port: Option<u8>,
    pub qpn: Option<u32>,
    pub owner: Option<Owner>,
    pub service: Option<Service>,
    pub operation: Option<Operation>,
    pub class: Option<Class>,
    pub queue: Option<Queue>,
    pub command: Option<Opcode>,
}

/// Which of the selected occasions a rule takes. Each QP counts its own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Schedule {
    /// How long after it is added the rule starts.
    pub at: Nanos,
    pub nth: Option<u64>,
    pub every: Option<u64>,
    pub after: Option<u64>,
    pub probability: Option<f64>,
    /// How often it may fire in all.
    pub count: Option<u64>,
    /// Whether the user accepts that it may never fire.
    pub optional: bool,
}

impl Schedule {
    pub fn must_fire(&self) -> bool {
        !self.optional
            && self
                .probability
                .is_none_or(|probability| probability >= 1.0)
    }

    pub fn counts(&self) -> bool {
        self.nth.or(self.every).or(self.after).is_some()
    }
}

impl Rule {
    /// Whether this is an upset that needs no packet to set it off.
    pub fn is_timed(&self) -> bool {
        matches!(self.action, Action::Upset(_))
            && !self.schedule.counts()
            && self.schedule.probability.is_none()
            && self.selector.operation.is_none()
            && self.selector.class.is_none()
            && (self.selector.qpn.is_none()
                && self.selector.service.is_none()
                && self.selector.owner.is_none()
                || matches!(self.action, Action::Upset(upset) if upset.is_of_a_qp()))
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Faults: what each one does, what it applies to, and how often it fires.
//!
//! To add a kind of fault, give it an [`Action`] here and a row in the table of `kinds.rs`, and
//! carry it out in the emulator's `inspect` module.

mod kinds;
mod plan;
mod source;
mod spec;
pub mod values;

pub use plan::Plan;
pub use source::{Faults, Source};

use ferro_ib::management::{LinkMode, PortCounter};

/// A length of time in nanoseconds.
pub type Nanos = u64;

/// The most faults that can be active at once.
pub const MAX_FAULTS: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    /// The spec, in a standard spelling.
    pub text: String,
    pub action: Action,
    pub selector: Selector,
    pub schedule: Schedule,
}

/// What a fault does when it fires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Packet(PacketAction),
    State(StateChange),
    /// The responder acts as if no receive were posted.
    Rnr,
    /// A work request is not executed, and completes with this `enum ibv_wc_status`.
    Complete(u8),
    FailCommand(Errno),
    /// A device command is not answered for this long, or until a reset.
    HangCommand(Option<Nanos>),
    /// A write to an MR with relaxed ordering is held back for this long.
    Relax(Nanos),
    /// The driver learns of a page fault this much later.
    DelayPageFault(Nanos),
    /// A page fault fails as if its address were bad.
    FailPageFault,
}

/// What happens to a packet on its link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketAction {
    Drop,
    Duplicate,
    Delay(Nanos),
    /// The QP's next packet overtakes it, if that comes within this time.
    Reorder(Nanos),
    /// A bit flips on the link, so that the CRCs are wrong.
    Corrupt,
    /// A bit of the payload flips before the CRCs are computed.
    CorruptSilently,
    /// On RoCE, its ECN field is set to "congestion experienced".
    MarkEcn,
}

impl PacketAction {
    /// Whether the action would have no effect on a packet without payload, and so skips those.
    pub fn needs_payload(self) -> bool {
        self == Self::CorruptSilently
    }
}

/// A change to a link, a switch, an HCA or a queue, triggered by a timer or by a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateChange {
    LinkDown,
    LinkUp,
    /// The link is down for `time` and up for as long, `cycles` times.
    Flap {
        time: Nanos,
        cycles: u64,
    },
    /// The link trains again, at no more than this width and speed.
    Degrade(LinkMode),
    /// The switch loses its power, for this long or until [`Self::SwitchUp`].
    SwitchDown(Option<Nanos>),
    SwitchUp,
    Counter(CounterChange),
    Fatal,
    FailQp,
    FailCq(Queue),
    FailSrq,
}

/// What happens to a counter of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CounterChange {
    pub counter: PortCounter,
    pub value: Option<u64>,
    /// How much it rises from then on.
    pub per_second: u64,
}

impl StateChange {
    pub fn targets_switch(self) -> bool {
        matches!(self, Self::SwitchDown(_) | Self::SwitchUp)
    }

    pub fn targets_qp(self) -> bool {
        matches!(self, Self::FailQp | Self::FailCq(_) | Self::FailSrq)
    }
}

/// The error that the driver returns for a failed device command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errno {
    NoMemory,
    Invalid,
    Busy,
    BadAddress,
    Unsupported,
}

/// One of a QP's work queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Send,
    Receive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Rc,
    Uc,
    Ud,
    Xrc,
}

/// The opcode of a packet or a work request, without its variants such as immediate data.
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
    Cnp,
}

/// Who created a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    User,
    Kernel,
}

/// Management classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Any,
    /// Both LID-routed and directed-route SMPs.
    Smp,
    Number(u8),
}

/// What a fault applies to. `None` matches anything, except that MADs match only if `class` is set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    /// Counted from the cluster's first node.
    pub node: Option<usize>,
    /// A switch or an adapter, as an index of the topology's nodes. It selects the cables there.
    pub device: Option<usize>,
    pub port: Option<u8>,
    pub qpn: Option<u32>,
    pub owner: Option<Owner>,
    pub transport: Option<Transport>,
    pub operation: Option<Operation>,
    pub class: Option<Class>,
    pub queue: Option<Queue>,
    /// One of [`values::COMMANDS`].
    pub command: Option<&'static str>,
}

/// On which of the matching events a fault fires. Each QP counts its own events.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Schedule {
    /// How long after its injection the fault starts.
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
    /// Whether a run fails if the fault never fires.
    pub fn must_fire(&self) -> bool {
        !self.optional
            && self
                .probability
                .is_none_or(|probability| probability >= 1.0)
    }

    /// Whether the fault picks events by their number.
    pub fn counts_events(&self) -> bool {
        self.nth.or(self.every).or(self.after).is_some()
    }
}

impl Fault {
    /// Whether this is a state change that its timer triggers, without waiting for a packet.
    pub fn is_timed(&self) -> bool {
        let Action::State(change) = self.action else {
            return false;
        };
        let (selector, schedule) = (&self.selector, &self.schedule);
        let selects_qps =
            selector.qpn.is_some() || selector.transport.is_some() || selector.owner.is_some();
        !schedule.counts_events()
            && schedule.probability.is_none()
            && selector.operation.is_none()
            && selector.class.is_none()
            && (change.targets_qp() || !selects_qps)
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The adapter, as `Documentation/device.rst` specifies it.
//!
//! An [`Hca`] does nothing by itself. The server gives it register accesses, and the fabric gives
//! it packets and gives its QPs their turns to send.

pub mod dma;
pub mod limits;

mod census;
mod commands;
mod cq;
mod events;
mod explain;
mod inject;
mod keys;
mod management;
mod multicast;
mod payload;
mod polling;
mod port;
mod qp;
mod qp_host;
mod read_depth;
mod registers;
mod relaxed;
mod ring;
mod srq;
mod stall;
mod table;
mod traffic;
mod work;

pub use explain::{Incident, QpView, Question};
pub use inject::Sender;
pub use payload::Payload;
pub use traffic::{Role, Transmission};

use crate::{
    management::{Description, ManagedPort, Outgoing},
    Nanos,
};
use dma::{Memory, Quota};
use ferro_abi::{
    cause::Cause, completion::Completion, counters::Counter, limits::MAX_24_BITS, qp::Tables,
    registers::DeviceState,
};
use limits::{DOORBELL_PAGES, OBJECTS};
use port::Port;
use std::{
    collections::{BTreeSet, VecDeque},
    rc::Rc,
};
use table::Table;

/// What tells one adapter from another.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub node_guid: u64,
    pub first_qpn: u32,
}

#[derive(Debug)]
pub struct Hca {
    identity: Identity,
    description: Description,
    /// The agents' responses that have yet to be sent.
    outbox: VecDeque<Outgoing>,
    state: DeviceState,
    commands: commands::CommandQueue,
    contexts: Table<()>,
    pds: Table<()>,
    xrcds: Table<()>,
    qps: Table<qp::Qp>,
    groups: multicast::Groups,
    /// QPs that want a turn, and that the fabric has yet to hear of.
    woken: Vec<u32>,
    /// When to wake which QP. One that waits for nothing is not here.
    alarms: BTreeSet<(Nanos, u32)>,
    shared: Shared,
}

/// Everything that a QP may use while it runs.
#[derive(Debug)]
struct Shared {
    now: Nanos,
    memory: Rc<Memory>,
    quota: Quota,
    ports: Vec<Port>,
    keys: keys::Keys,
    cqs: Table<cq::Cq>,
    srqs: Table<srq::Srq>,
    events: events::Events,
    /// What the running QP has brought down, to be dealt with when it returns.
    casualties: Vec<Casualty>,
    polled: polling::Polled,
    late: relaxed::LateWrites,
    watch: inject::Watch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Casualty {
    Qp(u32),
    /// Every QP that completes to this CQ.
    UsersOf(u32),
}

impl Hca {
    /// An adapter without a guest.
    pub fn new(identity: Identity, ports: impl Iterator<Item = ManagedPort>) -> Self {
        Self::with(identity, Rc::default(), ports.map(Port::new).collect())
    }

    fn with(identity: Identity, memory: Rc<Memory>, ports: Vec<Port>) -> Self {
        Self {
            identity,
            description: ferro_abi::port::DEFAULT_DESCRIPTION,
            outbox: VecDeque::new(),
            state: DeviceState::Reset,
            commands: commands::CommandQueue::default(),
            contexts: Table::new(DOORBELL_PAGES, 0..DOORBELL_PAGES),
            pds: numbered_from(1),
            xrcds: numbered_from(1),
            qps: numbered_from(identity.first_qpn),
            groups: multicast::Groups::default(),
            woken: Vec::new(),
            alarms: BTreeSet::new(),
            shared: Shared {
                now: 0,
                memory,
                quota: Quota::new(limits::EXTENTS),
                ports,
                keys: keys::Keys::new(),
                cqs: numbered_from(1),
                srqs: numbered_from(1),
                events: events::Events::default(),
                casualties: Vec::new(),
                polled: polling::Polled::default(),
                late: relaxed::LateWrites::default(),
                watch: inject::Watch::default(),
            },
        }
    }

    pub fn memory(&self) -> &Rc<Memory> {
        &self.shared.memory
    }

    pub fn set_time(&mut self, now: Nanos) {
        self.shared.now = now;
    }

    /// Drops every object, as a function-level reset does.
    pub fn reset(&mut self) {
        let (now, mut ports) = (self.shared.now, std::mem::take(&mut self.shared.ports));
        ports.iter_mut().for_each(Port::reset);
        let watch = std::mem::take(&mut self.shared.watch);
        self.qps.iter().for_each(|(qpn, _)| watch.forget(qpn));
        *self = Self::with(self.identity, self.memory().clone(), ports);
        self.shared.watch = watch;
        self.set_time(now);
    }

    /// Forgets everything, as when a guest comes or goes.
    pub fn power_cycle(&mut self) {
        self.reset();
        self.memory().set_bus_master(false);
        self.memory().unmap(0, u64::MAX);
        self.shared.ports.iter_mut().for_each(Port::lose_power);
    }

    /// Stops for good, until the next reset.
    pub fn fail(&mut self) {
        self.reset();
        self.state = DeviceState::Fatal;
        self.shared.events.interrupts = 1;
    }

    /// The MSI-X vectors to raise, a bit each.
    pub fn take_interrupts(&mut self) -> u32 {
        if self.shared.events.broken {
            self.fail();
        }
        let vectors = std::mem::take(&mut self.shared.events.interrupts);
        // An interrupt is a write to memory too.
        if self.memory().is_bus_master() {
            vectors
        } else {
            0
        }
    }
}

fn numbered_from<T>(first: u32) -> Table<T> {
    Table::new(OBJECTS, first..MAX_24_BITS)
}

impl Shared {
    fn tables(&self) -> Tables {
        Tables {
            ports: self.ports.len() as u8,
            pkeys: limits::PKEYS,
            gids: limits::GIDS,
        }
    }

    #[inline]
    fn port(&self, number: u8) -> Option<&Port> {
        self.ports.get(usize::from(number).wrapping_sub(1))
    }

    #[inline]
    fn port_mut(&mut self, number: u8) -> Option<&mut Port> {
        self.ports.get_mut(usize::from(number).wrapping_sub(1))
    }

    fn add(&mut self, port: u8, counter: Counter, amount: u32) {
        if let Some(port) = self.port_mut(port) {
            port.add(counter, amount);
        }
    }

    fn complete(&mut self, number: u32, entry: Completion, solicited: bool) -> Result<(), Cause> {
        self.late.land(&self.memory);
        let cq = (self.cqs.get_mut(number).filter(|cq| !cq.has_failed())).ok_or(Cause::CqFailed)?;
        cq.push(entry, solicited, self.now, &mut self.events);
        if cq.has_failed() {
            self.casualties.push(Casualty::UsersOf(number));
            return Err(Cause::CqFailed);
        }
        Ok(())
    }

    fn doom(&mut self, qpn: u32) {
        self.casualties.push(Casualty::Qp(qpn));
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The HCA, as `Documentation/device.rst` specifies it.
//!
//! An [`Hca`] does nothing by itself. The server passes it register accesses, and the fabric passes
//! it packets and gives its QPs their turns to send.
//!
//! - Control path: `registers`, then `commands`, which has a handler for each command.
//! - Data path: `transmit` and `receive` run a QP's transport, which reaches WQEs, memory keys and
//!   CQs through `qp::host`.

pub mod dma;
pub mod keys;
pub mod limits;
pub mod page_faults;

mod commands;
mod congestion;
mod convert;
mod counter_sets;
mod cq;
mod deferred;
mod device_memory;
mod ethernet;
mod events;
mod management;
mod multicast;
mod pacing;
mod payload;
mod port;
mod qp;
mod receive;
mod registers;
mod resources;
mod ring;
mod srq;
mod table;
mod transmit;
mod wqe;

pub use convert::{service_of, CompletionError};
pub use ethernet::{has_usable_source, EthernetPort, GidEntry};
pub use payload::Payload;
pub use port::Port;
pub use qp::{Endpoint, Qp, QpContext, Qps, TurnEnd};
pub use resources::Resources;
pub use transmit::{Role, Transmission};
pub use wqe::{SendRequest, SendWqe};

use crate::hooks::{Hooks, QpEvent, QpView};
use dma::Memory;
use ferro_abi::{limits::MAX_24_BITS, registers::DeviceState};
use ferro_ib::{
    management::{Description, NodeInfo, OutgoingMad},
    wire::Packet,
    Nanos,
};
use limits::OBJECTS;
use qp::QpHost;
use resources::PendingFailure;
use std::{collections::VecDeque, rc::Rc};
use table::Table;

/// What distinguishes one HCA from another.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub node: usize,
    /// With the description that it has after a reset.
    pub info: NodeInfo,
    pub first_qpn: u32,
}

#[derive(Debug)]
pub struct Hca {
    identity: Identity,
    description: Description,
    /// Responses of the management agents that have yet to be sent.
    agent_responses: VecDeque<OutgoingMad>,
    /// CNPs that have yet to be sent, each with its port.
    cnps: VecDeque<(u8, Packet)>,
    state: DeviceState,
    resets: u64,
    commands: commands::CommandQueue,
    doorbell_stride: u32,
    /// It gets its size when the HCA is enabled.
    contexts: Table<()>,
    pds: Table<()>,
    xrcds: Table<()>,
    groups: multicast::Groups,
    device_memory: device_memory::DeviceMemory,
    pub qps: Qps,
    pub resources: Resources,
}

impl Hca {
    /// An HCA without a guest.
    pub fn new(identity: Identity, ports: impl Iterator<Item = Port>) -> Self {
        Self::with(identity, Resources::new(Rc::default(), ports.collect(), 0))
    }

    fn with(identity: Identity, resources: Resources) -> Self {
        Self {
            identity,
            description: identity.info.description,
            agent_responses: VecDeque::new(),
            cnps: VecDeque::new(),
            state: DeviceState::Reset,
            resets: 0,
            commands: commands::CommandQueue::default(),
            doorbell_stride: ferro_abi::limits::PAGE_BYTES as u32,
            contexts: Table::new(0, 0..0),
            pds: numbered_from(1),
            xrcds: numbered_from(1),
            groups: multicast::Groups::default(),
            device_memory: Default::default(),
            qps: Qps::new(numbered_from(identity.first_qpn)),
            resources,
        }
    }

    pub fn memory(&self) -> &Rc<Memory> {
        &self.resources.memory
    }

    /// Whether a driver has enabled the HCA. Its links are up only then.
    pub fn is_running(&self) -> bool {
        self.state == DeviceState::Running
    }

    /// How often the HCA has been reset.
    pub fn resets(&self) -> u64 {
        self.resets
    }

    /// How many objects there are of each kind that a driver creates and must destroy.
    pub fn object_counts(&self) -> [(&'static str, usize); 14] {
        let [regions, windows] = self.resources.keys.counts();
        [
            ("contexts", self.contexts.count()),
            ("pds", self.pds.count()),
            ("xrcds", self.xrcds.count()),
            ("regions", regions as usize),
            ("windows", windows as usize),
            ("cqs", self.resources.cqs.count()),
            ("srqs", self.resources.srqs.count()),
            ("qps", self.qps.table.count()),
            ("attachments", self.groups.attachments()),
            ("extents", limits::EXTENTS - self.resources.quota.left()),
            ("page_table_leaves", self.resources.keys.page_table_leaves),
            ("page_faults", self.resources.page_faults.count()),
            ("memory_blocks", self.device_memory.count()),
            ("counter_sets", self.resources.counter_sets.count()),
        ]
    }

    /// Destroys every object, as a function-level reset does.
    pub fn reset(&mut self) {
        let mut ports = std::mem::take(&mut self.resources.ports);
        ports.iter_mut().for_each(Port::reset);
        let resources = Resources::new(self.memory().clone(), ports, self.resources.now);
        *self = Self {
            resets: self.resets + 1,
            ..Self::with(self.identity, resources)
        };
    }

    /// Also forgets the guest's memory and the subnet manager's settings.
    pub fn power_cycle(&mut self) {
        self.reset();
        self.memory().set_bus_master(false);
        self.memory().unmap(0, u64::MAX);
        self.resources.ports.iter_mut().for_each(Port::lose_power);
    }

    /// Enters the fatal state, which only a reset ends.
    pub fn fail(&mut self) {
        self.reset();
        self.state = DeviceState::Fatal;
        self.resources.events.interrupts = 1;
    }

    /// Moves a QP to the error state, with a fatal event.
    pub fn fail_qp(&mut self, qpn: u32, hooks: &mut dyn Hooks) {
        self.resources
            .pending_failures
            .push(PendingFailure::Qp(qpn));
        self.apply_pending_failures(hooks);
    }

    /// Fails a CQ, and with it every QP that uses it.
    pub fn fail_cq(&mut self, cq: u32, hooks: &mut dyn Hooks) {
        if let Some(queue) = self.resources.cqs.get_mut(cq) {
            queue.fail(&mut self.resources.events);
            self.resources
                .pending_failures
                .push(PendingFailure::Cq { cq, overrun: None });
            self.apply_pending_failures(hooks);
        }
    }

    /// Fails an SRQ, and with it every QP that uses it.
    pub fn fail_srq(&mut self, srq: u32, hooks: &mut dyn Hooks) {
        if let Some(queue) = self.resources.srqs.get_mut(srq) {
            queue.fail(&mut self.resources.events);
            let users = self.qps.numbers_where(|qp| qp.created.srq == srq);
            self.resources
                .pending_failures
                .extend(users.into_iter().map(PendingFailure::Qp));
            self.apply_pending_failures(hooks);
        }
    }

    /// The MSI-X vectors to raise, a bit each.
    pub fn take_interrupts(&mut self) -> u32 {
        if self.resources.events.broken {
            self.fail();
        }
        let vectors = std::mem::take(&mut self.resources.events.interrupts);
        // An MSI-X interrupt is a memory write, so it needs bus mastering too.
        if self.memory().is_bus_master() {
            vectors
        } else {
            0
        }
    }

    /// When [`Self::expire_timers`] or a delayed command next has work.
    pub fn next_timer(&self) -> Option<Nanos> {
        let timers = [
            self.qps.next_timer(),
            self.resources.deferred.due(),
            self.resources.page_faults.next_timer(),
            self.resources.cq_timers.first().map(|&(at, _)| at),
            self.commands.resumes_at(),
        ];
        timers.into_iter().flatten().min()
    }

    /// Wakes the QPs whose timers have expired, and raises the events that are due.
    pub fn expire_timers(&mut self) {
        let resources = &mut self.resources;
        for qpn in resources.deferred.expire(resources.now, &resources.memory) {
            self.qps.wake(qpn);
        }
        resources.expire_events();
        self.qps.expire_timers(resources.now);
    }

    /// A QP's transport, and the host to run it against.
    fn open<'a>(
        &'a mut self,
        qpn: u32,
        hooks: &'a mut dyn Hooks,
    ) -> Option<(&'a mut Endpoint, QpHost<'a>)> {
        let (node, qp) = (self.identity.node, self.qps.table.get_mut(qpn)?);
        let host = QpHost::new(node, qpn, &mut qp.context, &mut self.resources, hooks);
        Some((&mut qp.endpoint, host))
    }

    /// Reports an event of a QP that is not running.
    fn report(&self, qpn: u32, event: QpEvent<'_>, hooks: &mut dyn Hooks) {
        if let Some(Qp { context, .. }) = self.qps.get(qpn) {
            let view = QpView {
                node: self.identity.node,
                qpn,
                port: context.attributes.port,
                context,
                resources: &self.resources,
                incoming: None,
            };
            hooks.observe(view, event);
        }
    }

    #[inline]
    fn apply_pending_failures(&mut self, hooks: &mut dyn Hooks) {
        while let Some(failure) = self.resources.pending_failures.pop() {
            match failure {
                PendingFailure::Qp(qpn) => {
                    if let Some((endpoint, mut host)) = self.open(qpn, hooks) {
                        endpoint.abort(&mut host);
                    }
                    self.qps.wake(qpn);
                }
                PendingFailure::Cq { cq, overrun } => {
                    for qpn in self.qps.numbers_where(|qp| qp.uses_cq(cq)) {
                        self.report(qpn, QpEvent::CqFailed { overrun }, hooks);
                        self.resources
                            .pending_failures
                            .push(PendingFailure::Qp(qpn));
                    }
                }
            }
        }
    }
}

fn numbered_from<T>(first: u32) -> Table<T> {
    Table::new(OBJECTS, first..MAX_24_BITS)
}

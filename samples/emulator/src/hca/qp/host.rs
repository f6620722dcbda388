// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The transport's access to one QP's WQEs, memory and CQs.

mod paging;
mod receive_queue;
mod remote_access;
mod send_queue;

use super::{QpContext, ReceiveSource};
use crate::{
    hca::{
        convert::{self, CompletionError},
        keys::{Accessor, Obstacle},
        wqe::SgeList,
        Payload, Resources,
    },
    hooks::{Hooks, Override, QpEvent, QpStep, QpView},
};
use ferro_abi::{
    cause::Cause,
    completion::{Completion, Queue},
    counters,
    memory::{Access, Extent},
    port::Mac,
    qp::Path,
};
use ferro_ib::{
    transport::{Counter, Data, Device, Event, Host},
    wire::Packet,
    Nanos,
};

/// One QP for the length of one call into its transport.
pub(in crate::hca) struct QpHost<'a> {
    node: usize,
    qpn: u32,
    pub context: &'a mut QpContext,
    pub resources: &'a mut Resources,
    hooks: &'a mut dyn Hooks,
    /// The port that the packet comes in by or leaves by.
    pub port: u8,
    pub pkey_index: u16,
    /// On an XRC target, the SRQ that the packet named.
    xrc_srq: Option<ReceiveSource>,
    pub incoming: Option<(&'a Packet, Payload<'a>)>,
    /// Collects where the outgoing payload is.
    pub outgoing: Option<&'a mut Vec<Extent>>,
    /// The address vector of an outgoing datagram, and its next hop.
    pub datagram_path: Option<(Path, Mac)>,
}

impl<'a> QpHost<'a> {
    #[inline]
    pub fn new(
        node: usize,
        qpn: u32,
        context: &'a mut QpContext,
        resources: &'a mut Resources,
        hooks: &'a mut dyn Hooks,
    ) -> Self {
        Self {
            node,
            qpn,
            port: context.attributes.port,
            pkey_index: context.attributes.pkey_index,
            context,
            resources,
            hooks,
            xrc_srq: None,
            incoming: None,
            outgoing: None,
            datagram_path: None,
        }
    }

    #[inline]
    fn hooks(&mut self) -> (&mut dyn Hooks, QpView<'_>) {
        let view = QpView {
            node: self.node,
            qpn: self.qpn,
            port: self.port,
            context: self.context,
            resources: self.resources,
            incoming: self.incoming.map(|(packet, _)| packet),
        };
        (self.hooks, view)
    }

    #[inline]
    fn intercept(&mut self, step: QpStep) -> Option<Override> {
        let (hooks, view) = self.hooks();
        hooks.intercept(view, step)
    }

    fn report(&mut self, event: QpEvent<'_>) {
        let (hooks, view) = self.hooks();
        hooks.observe(view, event);
    }

    #[inline]
    fn add_counter(&mut self, counter: counters::Counter, amount: u32) {
        self.resources.add(self.port, counter, amount);
        self.resources
            .add_to_set(self.context.counter_set, counter, amount);
    }

    fn local_accessor(&self, pd: u32) -> Accessor {
        Accessor {
            pd,
            qpn: self.qpn,
            is_remote: false,
        }
    }

    /// Writes to the buffers that a work request lists.
    fn scatter_to(
        &self,
        sges: &impl SgeList,
        pd: u32,
        offset: u32,
        data: Data,
    ) -> Result<(), Obstacle> {
        let (packet, payload) = self.incoming.ok_or(Cause::BusError)?;
        let (grh, word);
        let (mut payload, bytes) = match data {
            Data::Payload => (payload, packet.header.bytes),
            Data::Grh => {
                let Some(present) = packet.network_header() else {
                    return Ok(());
                };
                grh = present;
                (Payload::Bytes(&grh), grh.len() as u32)
            }
            Data::Word(value) => {
                word = value.to_le_bytes();
                (Payload::Bytes(&word), word.len() as u32)
            }
        };
        let (keys, accessor) = (&self.resources.keys, self.local_accessor(pd));
        // A datagram whose GRH is missing is lost, so its payload's pages come in for the next.
        let goes_on = !packet.header.last || matches!(data, Data::Grh);
        sges.for_pieces(offset, bytes, goes_on, |piece| {
            let to = keys.translate(accessor, piece, Access::LOCAL_WRITE)?;
            payload.drain_into(&self.resources.memory, &to)
        })
    }

    fn completion(&self, id: u64, queue: Queue, failure: Option<CompletionError>) -> Completion {
        Completion {
            id,
            qpn: self.qpn,
            queue: queue as u8,
            status: failure.map_or(0, |failure| failure.status as u8),
            vendor_error: (failure.and_then(|f| f.cause)).map_or(0, |cause| cause as u32),
            port: self.port,
            ..Completion::default()
        }
    }
}

impl Host for QpHost<'_> {}

impl Device for QpHost<'_> {
    type Error = Cause;

    fn now(&self) -> Nanos {
        self.resources.now
    }

    fn add(&mut self, counter: Counter, amount: u32) {
        self.add_counter(convert::counter(counter), amount);
    }

    fn raise(&mut self, event: Event) {
        let cookie = self.context.created.cookie;
        self.resources
            .events
            .raise(cookie, convert::qp_event(event));
    }

    fn migrate(&mut self) {
        let own = &mut self.context.attributes;
        (own.path, own.port) = (own.alternate_path, own.alternate_path.port);
        (own.pkey_index, own.timeout) = (own.alternate_pkey_index, own.alternate_timeout);
    }
}

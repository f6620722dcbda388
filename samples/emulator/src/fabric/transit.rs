// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A packet on its way through the fabric, and how it can be lost there.

use super::{PortId, Source};
use crate::hca::Payload;
use ferro_ib::{
    management::{PortCounter, Traffic},
    wire::Packet,
};
use std::{cell::RefCell, collections::BTreeSet, rc::Rc};

/// The switches that the copies of a multicast packet have reached.
type Visited = Rc<RefCell<BTreeSet<usize>>>;

/// A packet that is moving now.
pub(super) struct Transit<'a> {
    pub from: Source,
    pub qpn: Option<u32>,
    pub packet: &'a Packet,
    pub payload: Payload<'a>,
    pub traffic: Traffic,
    pub visited: Option<Visited>,
    /// The payload's one copy, which all links share.
    copy: Option<Rc<Vec<u8>>>,
}

/// A packet that waits for a link, or is on one.
#[derive(Debug)]
pub(super) struct Stored {
    from: Source,
    qpn: Option<u32>,
    pub packet: Packet,
    /// `None` if it is corrupt.
    payload: Option<Rc<Vec<u8>>>,
    visited: Option<Visited>,
    /// How many switches it has passed.
    pub switches: usize,
}

impl<'a> Transit<'a> {
    #[inline]
    pub fn new(from: Source, qpn: Option<u32>, packet: &'a Packet, payload: Payload<'a>) -> Self {
        Self {
            from,
            qpn,
            packet,
            payload,
            traffic: Traffic::of(packet),
            visited: None,
            copy: None,
        }
    }

    /// `None` if the payload is in memory that can no longer be read.
    pub fn store(&mut self, switches: usize) -> Option<Stored> {
        if self.copy.is_none() && !matches!(self.payload, Payload::Corrupt) {
            self.copy = Some(self.payload.to_vec().ok()?.into());
        }
        Some(Stored {
            from: self.from,
            qpn: self.qpn,
            packet: *self.packet,
            payload: self.copy.clone(),
            visited: self.visited.clone(),
            switches,
        })
    }
}

impl Stored {
    pub fn resume(&self) -> Transit<'_> {
        let payload = self.payload.as_deref();
        let payload = payload.map_or(Payload::Corrupt, |bytes| Payload::Bytes(bytes));
        Transit {
            visited: self.visited.clone(),
            copy: self.payload.clone(),
            ..Transit::new(self.from, self.qpn, &self.packet, payload)
        }
    }
}

/// Why a port has discarded a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    // On its way out.
    NotSending,
    TooLong,
    OutboundPartition,
    NoLane,
    QueueFull,
    HeadOfQueue,
    // On its way in.
    BadCable,
    NotReceiving,
    InboundPartition,
    NoRoute,
    Loop,
    /// It is no MAD, and the node has only agents.
    NoQp,
}

impl Loss {
    pub(super) fn counter(self) -> Option<PortCounter> {
        Some(match self {
            Self::NotSending => PortCounter::InactiveDiscards,
            Self::TooLong => PortCounter::MtuDiscards,
            Self::OutboundPartition => PortCounter::SendConstraintErrors,
            Self::NoLane => PortCounter::VlMappingErrors,
            Self::QueueFull => PortCounter::Discards,
            Self::HeadOfQueue => PortCounter::HeadOfQueueDiscards,
            Self::BadCable => PortCounter::LocalPhysicalErrors,
            Self::InboundPartition => PortCounter::ReceiveConstraintErrors,
            Self::NoRoute => PortCounter::DlidMappingErrors,
            Self::Loop => PortCounter::LoopingErrors,
            Self::NotReceiving | Self::NoQp => return None,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LostPacket<'a> {
    pub from: Source,
    /// The QP that sent it, unless a management agent did.
    pub qpn: Option<u32>,
    pub packet: &'a Packet,
    pub at: PortId,
    pub loss: Loss,
}

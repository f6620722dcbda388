// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The one interface between the emulated hardware and whatever watches or disturbs it.

use crate::{
    fabric::{Frame, HoldQueue, LostPacket, PortId, Subnet},
    hca::{CompletionError, Endpoint, Hca, Payload, QpContext, Resources, SendRequest},
};
use ferro_abi::{
    cause::Cause,
    command::{Opcode, Status},
    completion::CompletionStatus,
    qp::QpState,
    work::SendOpcode,
};
use ferro_ib::{wire::Packet, Nanos};

/// Called by the HCAs and the fabric as they work. The defaults change nothing.
#[expect(unused_variables)]
pub trait Hooks {
    /// May change how the HCA takes a step of a QP's work.
    fn intercept(&mut self, qp: QpView<'_>, step: QpStep) -> Option<Override> {
        None
    }

    /// Learns what has happened to a QP.
    fn observe(&mut self, qp: QpView<'_>, event: QpEvent<'_>) {}

    /// May fail or delay the command that an HCA is about to execute.
    fn intercept_command(&mut self, node: usize, opcode: Opcode) -> Option<CommandOverride> {
        None
    }

    /// Sees each packet or burst that a QP sends, before it reaches the link.
    fn packet_sent(
        &mut self,
        subnet: &Subnet,
        from: PortId,
        qpn: u32,
        packet: &Packet,
        payload: Payload<'_>,
    ) {
    }

    /// Whether all packets must pass [`Self::enqueue`] and [`Self::dequeued`]. They then travel
    /// singly and are copied, which is slower.
    fn wants_frames(&self) -> bool {
        false
    }

    /// Lets a frame enter the fabric, now or later, or does not. `sender` is `None` unless an HCA
    /// sent it.
    fn enqueue(
        &mut self,
        frame: Frame,
        sender: Option<&mut Hca>,
        held: &mut HoldQueue,
        now: Nanos,
    ) {
        held.push(frame, now, 0);
    }

    /// Sees a frame enter the fabric.
    fn dequeued(&mut self, frame: &Frame, now: Nanos) {}

    /// Whether a packet gets across an InfiniBand link, from the first of `ends` to the second.
    /// Asked only while [`Self::wants_frames`].
    fn survives_link(&mut self, ends: [PortId; 2], packet: &Packet, payload: Payload<'_>) -> bool {
        true
    }

    /// Learns that the fabric has discarded a packet.
    fn packet_lost(&mut self, subnet: &Subnet, lost: &LostPacket<'_>) {}

    /// Sees a frame from a netdev or the uplink enter the Ethernet switch. If it is a packet for an
    /// HCA, it then passes [`Self::enqueue`] too.
    fn frame_received(&mut self, frame: &[u8], now: Nanos) {}

    /// May inspect and change the whole subnet, and returns when it next needs to.
    ///
    /// Called while no QP runs: before and after each quantum of work, before each command, and
    /// after each frame that a QP sends through [`Self::enqueue`].
    fn poll(&mut self, subnet: &mut Subnet) -> Option<Nanos> {
        None
    }
}

/// A QP, and the HCA around it.
#[derive(Clone, Copy)]
pub struct QpView<'a> {
    pub node: usize,
    pub qpn: u32,
    /// The port of the incoming packet, or else the QP's own.
    pub port: u8,
    pub context: &'a QpContext,
    pub resources: &'a Resources,
    /// The packet that the QP is processing.
    pub incoming: Option<&'a Packet>,
}

/// A step of a QP's work that [`Hooks::intercept`] can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpStep {
    /// A send WQE is about to start. Accepts [`Override::Fail`].
    StartSend(SendOpcode),
    /// An incoming message needs a receive WQE. Accepts [`Override::NoReceive`].
    FindReceive,
    /// A receive WQE has been taken. Accepts [`Override::Fail`].
    StartReceive,
    /// An RDMA write to an MR with relaxed ordering has arrived. Accepts [`Override::Defer`].
    RelaxedWrite,
    /// A page fault begins. Accepts [`Override::Defer`] and [`Override::FailPageFault`].
    PageFault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Override {
    /// The WQE is not executed, and completes with this status.
    Fail(CompletionStatus),
    /// The receive queue appears empty.
    NoReceive,
    /// All but the end of the message becomes visible this much later, or the driver learns of the
    /// page fault this much later.
    Defer(Nanos),
    /// The access fails as if its address were bad.
    FailPageFault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandOverride {
    Fail(Status),
    /// `Nanos::MAX` is until the next reset.
    HangUntil(Nanos),
}

/// What [`Hooks::observe`] learns.
#[derive(Clone, Copy)]
pub enum QpEvent<'a> {
    /// Software is about to modify the QP.
    Modify {
        from: QpState,
        to: QpState,
    },
    /// Software is about to destroy the QP.
    Destroy,
    SendFailed(&'a SendRequest, CompletionError),
    ReceiveFailed {
        wr_id: u64,
        error: CompletionError,
    },
    /// The responder rejects the incoming packet.
    RequestRejected(Cause),
    /// An access cannot go on until this address of a region has been paged in.
    PageMissing {
        key: u32,
        address: u64,
    },
    /// The QP's own port has discarded this packet.
    PacketDiscarded(&'a Packet),
    /// A CQ of the QP has failed. `overrun` has its depth, if it failed by being full.
    CqFailed {
        overrun: Option<u32>,
    },
    /// The QP has had its turn to send.
    TurnEnded(&'a Endpoint),
}

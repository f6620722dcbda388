// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Hooks that let a test decide what becomes of each packet, and leave the rest to the inspector.

use ferro_abi::command::Opcode;
use ferro_emulator::{
    fabric::{Frame, HoldQueue, LostPacket, PortId, Subnet},
    hca::{Hca, Payload},
    hooks::{CommandOverride, Hooks, Override, QpEvent, QpStep, QpView},
    inspect::Inspector,
};
use ferro_ib::{wire::Packet, Nanos};

/// Gets each frame, the queue that leads into the fabric, and the time. A frame that it does not push is lost.
pub type Medium = Box<dyn FnMut(Frame, &mut HoldQueue, Nanos)>;

pub struct WithMedium<'a>(pub &'a mut Inspector, pub &'a mut Medium);

impl Hooks for WithMedium<'_> {
    fn wants_frames(&self) -> bool {
        true
    }

    fn enqueue(&mut self, frame: Frame, _: Option<&mut Hca>, held: &mut HoldQueue, now: Nanos) {
        self.1(frame, held, now);
    }

    fn intercept(&mut self, qp: QpView<'_>, step: QpStep) -> Option<Override> {
        self.0.intercept(qp, step)
    }

    fn observe(&mut self, qp: QpView<'_>, event: QpEvent<'_>) {
        self.0.observe(qp, event);
    }

    fn intercept_command(&mut self, node: usize, opcode: Opcode) -> Option<CommandOverride> {
        self.0.intercept_command(node, opcode)
    }

    fn packet_sent(
        &mut self,
        subnet: &Subnet,
        from: PortId,
        qpn: u32,
        packet: &Packet,
        payload: Payload<'_>,
    ) {
        self.0.packet_sent(subnet, from, qpn, packet, payload);
    }

    fn dequeued(&mut self, frame: &Frame, now: Nanos) {
        self.0.dequeued(frame, now);
    }

    fn packet_lost(&mut self, subnet: &Subnet, lost: &LostPacket<'_>) {
        self.0.packet_lost(subnet, lost);
    }

    fn poll(&mut self, subnet: &mut Subnet) -> Option<Nanos> {
        self.0.poll(subnet)
    }
}

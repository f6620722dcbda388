// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Faults, explanations and capture: everything that watches the emulated hardware.
//!
//! [`Inspector`] implements [`Hooks`], and passes each call to the part that it concerns.

mod capture;
mod explain;
mod faults;
mod losses;
mod picture;
mod qp_info;

pub use capture::Capture;

use crate::{
    fabric::{Frame, HoldQueue, LostPacket, PortId, Source, Subnet},
    hca::{Hca, Payload},
    hooks::{CommandOverride, Hooks, Override, QpEvent, QpStep, QpView},
};
use anyhow::{bail, Result};
use capture::CaptureEnd;
use explain::Explainer;
use faults::{Injector, LinkFaults, PacketFaults};
use ferro_abi::{command::Opcode, qp::QpState};
use ferro_control::{fault::Plan, network::LinkLayer, Request, Shape, SYNC_LINE};
use ferro_ib::{wire::Packet, Nanos};
use std::io;

#[derive(Default)]
pub struct Inspector {
    injector: Injector,
    packet_faults: PacketFaults,
    link_faults: LinkFaults,
    explainer: Explainer,
    capture: Option<Capture>,
    /// False once the capture has ended, though a pipe may still be taking its backlog.
    is_capturing: bool,
    capture_error: Option<io::Error>,
    /// Each HCA's count of resets at the last poll.
    resets: Vec<u64>,
    /// Lines for the user.
    log: Vec<String>,
}

impl Inspector {
    /// Explains each failed completion from now on, in the log.
    pub fn explain(&mut self) {
        self.explainer.is_enabled = true;
    }

    /// Records every packet from now on.
    pub fn capture(&mut self, capture: Capture) {
        (self.capture, self.is_capturing) = (Some(capture), true);
    }

    /// Carries out all of a control request or none of it, and returns the text of the reply.
    pub fn answer(&mut self, subnet: &mut Subnet, request: &Request) -> Result<String> {
        let mut lines = Vec::new();
        match request {
            Request::Inject { faults, clear } => {
                self.inject(subnet, faults.parse(&shape_of(subnet))?, *clear)?;
            }
            Request::Report => lines = self.injector.report(),
            Request::CheckFired => self.injector.check_fired()?,
            Request::Objects => {
                lines.extend((subnet.first_node..).zip(&subnet.hcas).map(object_counts))
            }
            Request::Draw(format) => return Ok(format.render(&picture::of(subnet))),
            Request::ClearErrors => {
                let topology = subnet.topology.clone();
                let ends = topology.cables.iter().flat_map(|cable| cable.ends);
                ends.for_each(|end| subnet.port_mut(end).counters.clear_errors());
            }
            Request::Mtu => bail!("only the server knows the MTU"),
            Request::StalledQps => lines = self.explainer.stalled_qps(subnet, &self.injector),
            Request::Sync => {
                self.flush();
                self.log.push(SYNC_LINE.into());
                if let Some(error) = &self.capture_error {
                    bail!("the capture ends early: {error}");
                }
            }
        }
        Ok(lines.into_iter().map(|line| line + "\n").collect())
    }

    /// Activates a plan's faults, with `clear` in place of all others.
    pub fn inject(&mut self, subnet: &mut Subnet, plan: Plan, clear: bool) -> Result<()> {
        self.injector.topology = subnet.topology.clone();
        self.injector.inject(plan, clear, subnet.now())?;
        if clear {
            self.link_faults.clear(subnet);
        }
        self.poll(subnet);
        subnet.run_management(self);
        Ok(())
    }

    /// Flushes, and returns the lines that have gathered for the user.
    pub fn take_log(&mut self) -> Vec<String> {
        self.flush();
        std::mem::take(&mut self.log)
    }

    /// Ends the capture, after a short wait for a pipe's reader, and returns the last lines.
    pub fn finish(mut self) -> Vec<String> {
        self.flush();
        if let Some(Err(end)) = self.capture.map(Capture::close) {
            self.log.push(format!("warning: {end}"));
        }
        self.log
    }

    /// Writes out the packets that the capture has batched.
    pub fn flush(&mut self) {
        self.collect_log();
        self.write_capture(Capture::flush);
    }

    fn collect_log(&mut self) {
        self.log.append(&mut self.injector.log);
        self.log.append(&mut self.explainer.log);
    }

    fn write_capture(&mut self, write: impl FnOnce(&mut Capture) -> Result<(), CaptureEnd>) {
        let capture = self.capture.as_mut().filter(|_| self.is_capturing);
        if let Some(Err(end)) = capture.map(write) {
            self.is_capturing = false;
            match end {
                CaptureEnd::Failed(error) => self.capture_error = Some(error),
                full => self.log.push(format!("warning: {full}")),
            }
        }
    }

    /// Drops what is known about the QPs that an HCA's reset has destroyed.
    fn forget_reset_hcas(&mut self, subnet: &Subnet) {
        self.resets.resize(subnet.hcas.len(), 0);
        for (node, (hca, known)) in subnet.hcas.iter().zip(&mut self.resets).enumerate() {
            if std::mem::replace(known, hca.resets()) != hca.resets() {
                self.injector.forget_node(node);
                self.explainer.forget_node(node);
            }
        }
    }
}

impl Hooks for Inspector {
    fn intercept(&mut self, qp: QpView<'_>, step: QpStep) -> Option<Override> {
        faults::intercept_qp(&mut self.injector, qp, step)
    }

    fn observe(&mut self, qp: QpView<'_>, event: QpEvent<'_>) {
        if let QpEvent::Destroy
        | QpEvent::Modify {
            to: QpState::Reset, ..
        } = event
        {
            self.injector.forget_qp(qp.node, qp.qpn);
        }
        self.explainer.observe(qp, event);
    }

    fn intercept_command(&mut self, node: usize, opcode: Opcode) -> Option<CommandOverride> {
        faults::intercept_command(&mut self.injector, node, opcode)
    }

    fn packet_sent(
        &mut self,
        subnet: &Subnet,
        from: PortId,
        qpn: u32,
        packet: &Packet,
        payload: Payload<'_>,
    ) {
        if self.explainer.is_enabled {
            self.explainer
                .packet_sent(subnet, &self.injector, (from.node, qpn), packet, payload);
        }
    }

    fn wants_frames(&self) -> bool {
        self.is_capturing || self.injector.wants_packets() || self.packet_faults.is_reordering()
    }

    fn enqueue(
        &mut self,
        frame: Frame,
        sender: Option<&mut Hca>,
        held: &mut HoldQueue,
        now: Nanos,
    ) {
        self.packet_faults
            .enqueue(&mut self.injector, frame, sender, held, now);
    }

    fn survives_link(&mut self, ends: [PortId; 2], packet: &Packet, payload: Payload<'_>) -> bool {
        faults::survives_link(&mut self.injector, ends, packet, payload)
    }

    fn packet_lost(&mut self, subnet: &Subnet, lost: &LostPacket<'_>) {
        let fault = self.injector.last_cable_hit;
        if self.is_capturing && !subnet.is_roce {
            let comment = losses::comment(subnet, lost, fault);
            self.write_capture(|capture| capture.record_comment(&comment, subnet.now()));
        }
        if self.explainer.is_enabled {
            self.explainer.packet_lost(subnet, lost, fault);
        }
    }

    fn dequeued(&mut self, frame: &Frame, now: Nanos) {
        // One from outside was recorded as it came, byte for byte.
        if !matches!(frame.from, Source::Ethernet { .. }) {
            self.write_capture(|capture| capture.record(frame, now));
        }
    }

    fn frame_received(&mut self, frame: &[u8], now: Nanos) {
        self.write_capture(|capture| capture.record_ethernet(frame, now));
    }

    fn poll(&mut self, subnet: &mut Subnet) -> Option<Nanos> {
        self.forget_reset_hcas(subnet);
        self.explainer.first_node = subnet.first_node;
        self.packet_faults.expire(subnet.now());
        if self.injector.is_idle() && self.link_faults.is_idle() && !self.explainer.is_enabled {
            return None;
        }
        let next_fault = self.change_states(subnet);
        let next_explanation = self.explainer.poll(subnet, &self.injector);
        self.collect_log();
        next_fault.into_iter().chain(next_explanation).min()
    }
}

fn shape_of(subnet: &Subnet) -> Shape {
    Shape {
        topology: subnet.topology.clone(),
        link: if subnet.is_roce {
            LinkLayer::Roce
        } else {
            LinkLayer::Ib
        },
        first_node: subnet.first_node,
    }
}

fn object_counts((node, hca): (usize, &Hca)) -> String {
    let counts = hca
        .object_counts()
        .map(|(kind, count)| format!("{kind}={count}"));
    format!("node{node} {}", counts.join(" "))
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Holds every packet until the test lets it go.

use crate::pair::Subnet;
use ferro_emulator::fabric::{Frame, PortId, Source};
use ferro_ib::wire::Packet;
use std::{cell::RefCell, collections::VecDeque, rc::Rc};

const MAX_HELD: usize = 256;

pub struct Tap {
    pub held: Rc<RefCell<VecDeque<Frame>>>,
    subnet: Rc<Subnet>,
}

impl Tap {
    pub fn insert(subnet: &Rc<Subnet>) -> Self {
        let tap = Self {
            held: Rc::default(),
            subnet: subnet.clone(),
        };
        let held = tap.held.clone();
        subnet.medium.replace(Some(Box::new(move |frame, _, _| {
            let mut held = held.borrow_mut();
            held.truncate(MAX_HELD);
            held.push_back(frame);
        })));
        tap
    }

    /// What is still held is lost.
    pub fn remove(self) {
        self.subnet.medium.take();
    }

    pub fn send(&self, frame: Frame) {
        let subnet = &mut self.subnet.fabric.borrow_mut().subnet;
        subnet.held.push(frame, self.subnet.now.get(), 0);
    }
}

/// A packet as it leaves a node's first port.
pub fn frame(node: usize, packet: Packet, payload: Vec<u8>) -> Frame {
    Frame {
        from: Source::Hca(PortId { node, port: 1 }),
        qpn: None,
        packet,
        payload,
        bit_error: None,
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A medium that holds every packet until the test lets it go.

use crate::pair::Subnet;
use ferro_emulator::{
    fabric::{Damage, Frame, Link, Medium, Source},
    wire::Packet,
    Nanos,
};
use std::{cell::RefCell, collections::VecDeque, rc::Rc};

const MAX_HELD: usize = 256;

#[derive(Clone, Default)]
pub struct Tap {
    pub held: Rc<RefCell<VecDeque<Frame>>>,
    released: Rc<RefCell<VecDeque<Frame>>>,
}

impl Tap {
    pub fn insert(subnet: &Subnet) -> Self {
        let tap = Self::default();
        (subnet.fabric.borrow_mut()).set_medium(Some(Box::new(tap.clone())));
        tap
    }

    /// What is still held is lost.
    pub fn remove(self, subnet: &Subnet) {
        subnet.fabric.borrow_mut().set_medium(None);
    }

    pub fn send(&self, frame: Frame) {
        self.released.borrow_mut().push_back(frame);
    }
}

/// A packet as it leaves a node's first port.
pub fn frame(node: usize, packet: Packet, payload: Vec<u8>) -> Frame {
    Frame {
        from: Source::Adapter(Link { node, port: 1 }),
        packet,
        payload,
        sender: None,
        damage: Damage::None,
    }
}

impl Medium for Tap {
    fn accept(&mut self, frame: Frame, _: Nanos) {
        let mut held = self.held.borrow_mut();
        held.truncate(MAX_HELD);
        held.push_back(frame);
    }

    fn release(&mut self, _: Nanos) -> Option<Frame> {
        self.released.borrow_mut().pop_front()
    }

    fn next_release(&self) -> Option<Nanos> {
        self.released.borrow().front().map(|_| 0)
    }
}

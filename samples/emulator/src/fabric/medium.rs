// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A way for packets to be seen, lost, delayed or repeated on their way.

use super::Link;
use crate::{hca::Sender, wire::Packet, Nanos};

/// Who sent a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Adapter(Link),
    /// The switch itself, out of this port. Port 0 leaves the choice to its tables.
    Switch {
        port: u8,
    },
}

/// One packet with a copy of its payload.
#[derive(Clone, Debug)]
pub struct Frame {
    pub from: Source,
    pub packet: Packet,
    pub payload: Vec<u8>,
    /// The QP that it comes from, unless an agent sent it.
    pub sender: Option<Sender>,
    pub damage: Damage,
}

/// What has happened to a frame on its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    None,
    Lost,
    /// One bit, which this number chooses, no longer agrees with the CRCs.
    Flipped(u64),
}

/// Stands between every port and the switch. While there is one, packets travel singly.
pub trait Medium {
    /// Takes a frame that has just been sent.
    fn accept(&mut self, frame: Frame, now: Nanos);
    /// The next frame that is due to go on.
    fn release(&mut self, now: Nanos) -> Option<Frame>;
    /// When the next one will be.
    fn next_release(&self) -> Option<Nanos>;
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Send work requests, and the packets that they become.

use super::{Failure, Settings};
use crate::wire::{Body, Header, ImmOrInv, MemoryRange, Psn, Service, MAX_24_BITS};

/// A Q_Key with this bit set stands for the QP's own.
const USE_OWN_QKEY: u32 = 1 << 31;

/// A send work request, as the device has decoded it from its WQE `W`.
#[derive(Clone, Copy, Debug)]
pub struct Request<W> {
    pub wqe: W,
    /// The operation, as if the message were one packet. `None` if it sends no packet.
    pub body: Option<Body>,
    /// The length of the message.
    pub bytes: u32,
    /// The destination QP on UD, and the destination SRQ on XRC.
    pub destination: u32,
    pub fence: bool,
    pub solicited: bool,
    /// What is wrong with the WQE. It is reported once the earlier requests have completed.
    pub error: Option<Failure>,
}

impl<W> Request<W> {
    /// The operation, unless the request ends without a packet.
    pub(super) fn remote(&self) -> Option<&Body> {
        self.body.as_ref().filter(|_| self.error.is_none())
    }

    pub(super) fn is_local(&self) -> bool {
        self.remote().is_none()
    }

    /// Whether this is a read, an atomic or a flush, which an ACK cannot complete.
    pub fn needs_response(&self) -> bool {
        self.remote().is_some_and(|body| !body.carries_data())
    }

    /// How many PSNs the request takes.
    pub(super) fn packets(&self, mtu: u32) -> u32 {
        match self.is_local() {
            true => 0,
            false => self.bytes.div_ceil(mtu).max(1),
        }
    }

    /// How many bytes to send from `offset` on, given a limit of `burst` or one packet.
    pub(super) fn next_burst(&self, offset: u32, mtu: u32, burst: u32) -> u32 {
        let mut bytes = self.bytes - offset;
        // The packet with a write's immediate data goes alone, because the responder may accept
        // the others and answer that one with an RNR NAK.
        if matches!(self.body, Some(Body::Write(_, ImmOrInv::Immediate(_)))) && bytes > mtu {
            bytes = (bytes - 1) / mtu * mtu;
        }
        bytes.min(burst.max(mtu))
    }

    /// The header of the packet or burst that has `bytes` of the message from `offset` on.
    pub(super) fn header(
        &self,
        settings: &Settings,
        whole: Body,
        psn: Psn,
        offset: u32,
        bytes: u32,
    ) -> Header {
        let first = !whole.carries_data() || offset == 0;
        let last = !whole.carries_data() || offset + bytes == self.bytes;
        let imm_or_inv = if last {
            whole.imm_or_inv()
        } else {
            ImmOrInv::None
        };
        let body = match whole {
            Body::Send(_) => Body::Send(imm_or_inv),
            Body::Write(target, _) if first => Body::Write(target, imm_or_inv),
            Body::Write(..) => Body::Write(MemoryRange::default(), imm_or_inv),
            Body::Read(target) => Body::Read(target.after(offset)),
            Body::Datagram { qkey, .. } => Body::Datagram {
                qkey: if qkey & USE_OWN_QKEY == 0 {
                    qkey
                } else {
                    settings.qkey
                },
                source_qpn: settings.qpn,
                imm_or_inv,
            },
            other => other,
        };
        // Only a message that consumes a receive request can solicit an event.
        let can_solicit = whole.carries_data() && !matches!(whole, Body::Write(_, ImmOrInv::None));
        let mut header = Header {
            packets: bytes.div_ceil(settings.mtu()).max(1),
            bytes,
            first,
            last,
            solicited: self.solicited && can_solicit && last,
            ..settings.header(body, psn)
        };
        match settings.service {
            Service::Ud => header.destination_qpn = self.destination & MAX_24_BITS,
            Service::Xrc => header.srq = self.destination & MAX_24_BITS,
            Service::Rc | Service::Uc => {}
        }
        header
    }
}

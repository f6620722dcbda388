// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Send work requests, and the packets that they become.

use super::{Failure, Settings};
use crate::wire::{Atomic, Body, Header, Notice, Psn, Service, Target};
use ferro_abi::{
    limits::MAX_24_BITS,
    qp::Path,
    work::{Datagram, Remote, SendFlags, SendHeader, SendOpcode},
};
use zerocopy::transmute;

const USE_OWN_QKEY: u32 = 1 << 31;

/// A private copy of a send entry's header. Its data stays in the ring.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// The entry's index in the ring.
    pub index: u32,
    pub entry: SendHeader,
    pub opcode: SendOpcode,
    /// The length of the message.
    pub bytes: u32,
    /// What is wrong with the entry. It is reported once the earlier requests have completed.
    pub defect: Option<Failure>,
}

impl Request {
    /// Whether the request ends without a packet.
    pub(super) fn is_local(&self) -> bool {
        use SendOpcode::*;
        self.defect.is_some() || matches!(self.opcode, LocalInvalidate | BindWindow | FastRegister)
    }

    /// Whether only a response of its own, and no acknowledgement, completes the request.
    pub fn needs_answer(&self) -> bool {
        !self.is_local() && !self.opcode.carries_data()
    }

    pub fn is_fenced(&self) -> bool {
        self.entry.flags.contains(SendFlags::FENCE)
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
        // The packet with a write's immediate data goes alone: the responder may take the others
        // and refuse that one.
        if self.opcode == SendOpcode::WriteWithImmediate && bytes > mtu {
            bytes = (bytes - 1) / mtu * mtu;
        }
        bytes.min(burst.max(mtu))
    }

    /// The packet or burst that has `bytes` of the message from `offset` on, and its way.
    pub(super) fn packet(
        &self,
        settings: &Settings,
        psn: Psn,
        offset: u32,
        bytes: u32,
    ) -> (Header, Path) {
        let last = self.needs_answer() || offset + bytes == self.bytes;
        let notice = if last { self.notice() } else { Notice::None };
        let first = self.needs_answer() || offset == 0;
        let mut path = settings.attributes.path;
        let mut header = Header {
            packets: bytes.div_ceil(settings.mtu()).max(1),
            bytes,
            first,
            last,
            solicited: last && self.solicits(),
            ..settings.header(Body::Send(notice), psn)
        };
        if settings.service == Service::Ud {
            let datagram: Datagram = transmute!(self.entry.operands);
            path = datagram.path;
            header.destination_qpn = datagram.qpn & MAX_24_BITS;
            header.body = Body::Datagram {
                qkey: match datagram.qkey & USE_OWN_QKEY {
                    0 => datagram.qkey,
                    _ => settings.attributes.qkey,
                },
                source_qpn: settings.qpn,
                notice,
            };
        } else {
            let remote: Remote = transmute!(self.entry.operands);
            header.body = self.body(&remote, offset, notice);
            if settings.service == Service::Xrc {
                header.srq = remote.srq & MAX_24_BITS;
            }
        }
        (header, path)
    }

    fn body(&self, remote: &Remote, offset: u32, notice: Notice) -> Body {
        use SendOpcode::*;
        let target = Target {
            address: remote.address,
            key: remote.key,
            bytes: self.bytes,
        };
        match self.opcode {
            Write | WriteWithImmediate if offset == 0 => Body::Write(target, notice),
            Write | WriteWithImmediate => Body::Write(Target::default(), notice),
            Read => Body::Read(target.after(offset)),
            CompareSwap => {
                let (compare, swap) = (remote.compare, remote.operand);
                Body::Atomic(target, Atomic::CompareSwap { compare, swap })
            }
            FetchAdd => Body::Atomic(target, Atomic::FetchAdd(remote.operand)),
            AtomicWrite => Body::Atomic(target, Atomic::Write(remote.operand)),
            Flush => Body::Flush {
                target: Target {
                    bytes: remote.flush_bytes,
                    ..target
                },
                placement: remote.flush_type,
                level: remote.flush_level,
            },
            _ => Body::Send(notice),
        }
    }

    fn notice(&self) -> Notice {
        let value = self.entry.immediate_or_key;
        match self.opcode {
            SendOpcode::SendWithImmediate | SendOpcode::WriteWithImmediate => {
                Notice::Immediate(value.to_le_bytes())
            }
            SendOpcode::SendWithInvalidate => Notice::Invalidate(value),
            _ => Notice::None,
        }
    }

    /// Only a message that completes a receive request can solicit an event.
    fn solicits(&self) -> bool {
        self.entry.flags.contains(SendFlags::SOLICITED)
            && self.opcode.carries_data()
            && self.opcode != SendOpcode::Write
    }
}

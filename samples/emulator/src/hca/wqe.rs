// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Copying WQEs out of their rings, and checking and decoding the copies.

use super::{
    dma::{BusError, Memory},
    keys::Obstacle,
    ring::{BadRing, DeviceRing},
};
use ferro_abi::{
    cause::Cause,
    limits::{MAX_MESSAGE_BYTES, MAX_SGES},
    qp::{QpType, Tables},
    work::{Datagram, ReceiveHeader, Remote, SendFlags, SendHeader, SendOpcode, Sge},
};
use ferro_ib::{
    transport::{
        Failure, Request,
        Status::{LocalLength, LocalQpOperation},
    },
    wire::{Atomic, Body, ImmOrInv, MemoryRange, MAX_MTU},
};
use zerocopy::{transmute, IntoBytes};

/// A private copy of a send WQE's header. Its SGEs or inline data stay in the ring.
#[derive(Clone, Copy, Debug)]
pub struct SendWqe {
    /// The WQE's index in the ring.
    pub index: u32,
    pub header: SendHeader,
    pub opcode: SendOpcode,
}

pub type SendRequest = Request<SendWqe>;

impl SendWqe {
    /// What the WQE asks of the transport, given the length of its local data.
    fn to_request(self, qp_type: QpType, checked_bytes: Result<u32, Failure>) -> SendRequest {
        use SendOpcode::*;
        let (header, bytes) = (self.header, checked_bytes.unwrap_or(0));
        let (remote, datagram): (Remote, Datagram) =
            (transmute!(header.operands), transmute!(header.operands));
        let target = |bytes| MemoryRange::new(remote.address, remote.key, bytes);
        let (compare, swap) = (remote.compare, remote.operand);
        let imm_or_inv = match self.opcode {
            SendWithImmediate | WriteWithImmediate => {
                ImmOrInv::Immediate(header.immediate_or_key.to_le_bytes())
            }
            SendWithInvalidate => ImmOrInv::Invalidate(header.immediate_or_key),
            _ => ImmOrInv::None,
        };
        let body = match self.opcode {
            // The transport fills in the source.
            _ if qp_type.is_datagram() => Some(Body::Datagram {
                qkey: datagram.qkey,
                source_qpn: 0,
                imm_or_inv,
            }),
            Send | SendWithImmediate | SendWithInvalidate => Some(Body::Send(imm_or_inv)),
            Write | WriteWithImmediate => Some(Body::Write(target(bytes), imm_or_inv)),
            Read => Some(Body::Read(target(bytes))),
            CompareSwap => Some(Body::Atomic(
                target(bytes),
                Atomic::CompareSwap { compare, swap },
            )),
            FetchAdd => Some(Body::Atomic(
                target(bytes),
                Atomic::FetchAdd(remote.operand),
            )),
            AtomicWrite => Some(Body::Atomic(target(bytes), Atomic::Write(remote.operand))),
            Flush => Some(Body::Flush {
                target: target(remote.flush_bytes),
                placement: remote.flush_type,
                level: remote.flush_level,
            }),
            LocalInvalidate | BindWindow | FastRegister => None,
        };
        Request {
            wqe: self,
            body,
            bytes,
            destination: if qp_type.is_datagram() {
                datagram.qpn
            } else {
                remote.srq
            },
            fence: header.flags.contains(SendFlags::FENCE),
            solicited: header.flags.contains(SendFlags::SOLICITED),
            error: checked_bytes.err(),
        }
    }
}

/// A scatter/gather list.
pub(super) trait SgeList {
    fn sges(&self) -> impl Iterator<Item = Result<Sge, BusError>>;

    #[inline]
    fn bytes(&self) -> Result<u64, BusError> {
        self.sges().map(|sge| Ok(u64::from(sge?.bytes))).sum()
    }

    /// Calls `visit` with each piece of the `bytes` at `offset`. If the message `goes_on`, a page
    /// fault asks for the rest of its SGE too.
    #[inline]
    fn for_pieces(
        &self,
        mut offset: u32,
        bytes: u32,
        goes_on: bool,
        mut visit: impl FnMut(MemoryRange) -> Result<(), Obstacle>,
    ) -> Result<(), Obstacle> {
        let mut done = 0;
        for sge in self.sges() {
            let sge = sge?;
            let skip = offset.min(sge.bytes);
            let length = (bytes - done).min(sge.bytes - skip);
            if length > 0 {
                let address = (sge.address.checked_add(skip.into())).ok_or(Cause::OutOfBounds)?;
                let rest = if goes_on { sge.bytes - skip } else { length };
                visit(MemoryRange::new(address, sge.key, length))
                    .map_err(|obstacle| obstacle.within(done, rest))?;
            }
            (offset, done) = (offset - skip, done + length);
        }
        (done == bytes).then_some(()).ok_or(Cause::BadLength.into())
    }
}

/// The SGEs of a send WQE, still in its ring. Software could have changed them since the WQE was
/// fetched, so each use copies and checks them again.
pub(super) struct SendSges<'a> {
    memory: &'a Memory,
    address: u64,
    count: u16,
}

impl<'a> SendSges<'a> {
    #[inline]
    pub fn of(ring: &'a DeviceRing, wqe: &SendWqe) -> Result<Self, BusError> {
        if u32::from(wqe.header.count) > ring.geometry().send_sges() {
            return Err(BusError);
        }
        Ok(Self {
            memory: ring.memory(),
            address: send_data_address(ring, wqe)?,
            count: wqe.header.count,
        })
    }
}

impl SgeList for SendSges<'_> {
    #[inline]
    fn sges(&self) -> impl Iterator<Item = Result<Sge, BusError>> {
        let offsets = (0..u64::from(self.count)).map(|index| index * size_of::<Sge>() as u64);
        offsets.map(|offset| self.memory.read(self.address + offset))
    }
}

/// A private copy of a receive WQE's SGEs, since an SRQ's entry is released at once.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ReceiveSges {
    sges: [Sge; MAX_SGES as usize],
    count: usize,
}

impl ReceiveSges {
    fn read(ring: &DeviceRing, address: u64, count: u16) -> Result<Self, BusError> {
        let mut list = Self {
            count: count.into(),
            ..Self::default()
        };
        let sges = list.sges.get_mut(..list.count).ok_or(BusError)?;
        ring.memory().read_into(address, sges.as_mut_bytes())?;
        Ok(list)
    }
}

impl SgeList for ReceiveSges {
    #[inline]
    fn sges(&self) -> impl Iterator<Item = Result<Sge, BusError>> {
        self.sges[..self.count].iter().copied().map(Ok)
    }
}

/// Where a send request's SGEs or inline bytes are.
pub(super) fn send_data_address(ring: &DeviceRing, wqe: &SendWqe) -> Result<u64, BusError> {
    Ok(ring.entry_address(wqe.index)? + size_of::<SendHeader>() as u64)
}

/// What decides which send requests a QP may post.
#[derive(Clone, Copy, Debug)]
pub(super) struct SendRules {
    pub qp_type: QpType,
    pub privileged: bool,
    pub tables: Tables,
}

impl SendRules {
    /// Copies the WQE at `index`. One that breaks a rule comes back with its error.
    pub fn read(self, ring: &DeviceRing, index: u32) -> Result<SendRequest, BadRing> {
        let header: SendHeader = ring.memory().read(ring.entry_address(index)?)?;
        let opcode = SendOpcode::from_raw(header.opcode).unwrap_or(SendOpcode::Send);
        let wqe = SendWqe {
            index,
            header,
            opcode,
        };
        let bytes = (self.check(ring, &wqe))
            .map_err(Failure::with(LocalQpOperation))
            .and_then(|bytes| self.check_length(opcode, bytes));
        Ok(wqe.to_request(self.qp_type, bytes))
    }

    /// Returns the length of the request's local data.
    fn check(self, ring: &DeviceRing, wqe: &SendWqe) -> Result<u64, Cause> {
        use SendOpcode::*;
        let SendWqe { header, opcode, .. } = *wqe;
        let require = |holds: bool, cause| holds.then_some(()).ok_or(cause);
        let inline = header.flags.contains(SendFlags::INLINE);
        let may_post =
            opcode.is_valid_on(self.qp_type) && (opcode != FastRegister || self.privileged);
        require(opcode as u8 == header.opcode && may_post, Cause::BadOpcode)?;
        require(SendFlags::KNOWN.contains(header.flags), Cause::BadFlags)?;
        require(!inline || opcode.carries_data(), Cause::BadFlags)?;
        if self.qp_type.is_datagram() {
            let datagram: Datagram = transmute!(header.operands);
            require(
                datagram.path.out_of_range(self.tables).is_none(),
                Cause::BadOperand,
            )?;
        } else if opcode == Flush {
            let remote: Remote = transmute!(header.operands);
            require(remote.flush_level <= 1, Cause::BadOperand)?;
        }
        let count = u32::from(header.count);
        match opcode {
            LocalInvalidate | BindWindow | FastRegister | Flush | AtomicWrite => Ok(0),
            _ if inline => {
                require(count <= ring.geometry().inline_bytes(), Cause::BadCount)?;
                Ok(count.into())
            }
            _ => {
                require(count <= ring.geometry().send_sges(), Cause::BadCount)?;
                Ok(SendSges::of(ring, wqe)?.bytes()?)
            }
        }
    }

    fn check_length(self, opcode: SendOpcode, bytes: u64) -> Result<u32, Failure> {
        let fits = match opcode {
            SendOpcode::CompareSwap | SendOpcode::FetchAdd => bytes == 8,
            _ if self.qp_type.is_datagram() => bytes <= MAX_MTU.into(),
            _ => bytes <= MAX_MESSAGE_BYTES.into(),
        };
        (fits.then_some(bytes as u32)).ok_or(Failure::new(LocalLength, Cause::BadLength))
    }
}

/// A private copy of a receive request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Receive {
    pub id: u64,
    pub index: u32,
    /// `None` if the entry claims more SGEs than it can hold.
    pub sges: Option<ReceiveSges>,
}

impl Receive {
    pub fn read(ring: &DeviceRing, index: u32) -> Result<Self, BadRing> {
        let address = ring.entry_address(index)?;
        let header: ReceiveHeader = ring.memory().read(address)?;
        let list = address + size_of::<ReceiveHeader>() as u64;
        let sges = (u32::from(header.sges) <= ring.geometry().receive_sges())
            .then(|| ReceiveSges::read(ring, list, header.sges));
        Ok(Self {
            id: header.id,
            index,
            sges: sges.transpose()?,
        })
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Copying work queue entries out of their rings, and checking the copies.

use super::{
    dma::{BusError, Memory},
    ring::{BadRing, DeviceRing},
};
use crate::{
    transport::{Failure, Request},
    wire::MAX_MTU,
};
use ferro_abi::{
    cause::Cause,
    completion::CompletionStatus::{LocalLength, LocalQpOperation},
    limits::{MAX_MESSAGE_BYTES, MAX_SGES},
    qp::{QpType, Tables},
    work::{Datagram, ReceiveHeader, Remote, SendFlags, SendHeader, SendOpcode, Sge},
};
use zerocopy::{transmute, IntoBytes};

/// A scatter/gather list.
pub(super) trait SgeList {
    fn sges(&self) -> impl Iterator<Item = Result<Sge, BusError>>;

    #[inline]
    fn bytes(&self) -> Result<u64, BusError> {
        self.sges().map(|sge| Ok(u64::from(sge?.bytes))).sum()
    }

    /// Calls `visit` with each piece of the `bytes` at `offset`.
    #[inline]
    fn for_pieces(
        &self,
        mut offset: u32,
        mut bytes: u32,
        mut visit: impl FnMut(Sge) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        for sge in self.sges() {
            let sge = sge?;
            let skip = offset.min(sge.bytes);
            let length = bytes.min(sge.bytes - skip);
            (offset, bytes) = (offset - skip, bytes - length);
            if length > 0 {
                let address = sge.address.checked_add(skip.into());
                visit(Sge {
                    address: address.ok_or(Cause::OutOfBounds)?,
                    bytes: length,
                    ..sge
                })?;
            }
        }
        (bytes == 0).then_some(()).ok_or(Cause::BadLength)
    }
}

/// The list of a send request, still in its ring. Software could have changed it since the request
/// was fetched, so each use copies and checks it anew.
pub(super) struct SendSges<'a> {
    memory: &'a Memory,
    address: u64,
    count: u16,
}

impl<'a> SendSges<'a> {
    #[inline]
    pub fn of(ring: &'a DeviceRing, request: &Request) -> Result<Self, BusError> {
        if u32::from(request.entry.count) > ring.geometry().send_sges() {
            return Err(BusError);
        }
        Ok(Self {
            memory: ring.memory(),
            address: send_data_address(ring, request)?,
            count: request.entry.count,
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

/// A private copy of a receive request's list, whose slot in an SRQ is free again.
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
pub(super) fn send_data_address(ring: &DeviceRing, request: &Request) -> Result<u64, BusError> {
    Ok(ring.entry_address(request.index)? + size_of::<SendHeader>() as u64)
}

/// What decides which send requests a QP may post.
#[derive(Clone, Copy, Debug)]
pub(super) struct SendRules {
    pub qp_type: QpType,
    pub privileged: bool,
    pub tables: Tables,
}

impl SendRules {
    /// Copies the entry at `index`. One that breaks a rule comes back with its defect.
    pub fn read(self, ring: &DeviceRing, index: u32) -> Result<Request, BadRing> {
        let entry: SendHeader = ring.memory().read(ring.entry_address(index)?)?;
        let mut request = Request {
            index,
            entry,
            opcode: SendOpcode::from_raw(entry.opcode).unwrap_or(SendOpcode::Send),
            bytes: 0,
            defect: None,
        };
        let checked = (self.check(ring, &request))
            .map_err(Failure::with(LocalQpOperation))
            .and_then(|bytes| self.check_length(request.opcode, bytes));
        match checked {
            Ok(bytes) => request.bytes = bytes,
            Err(defect) => request.defect = Some(defect),
        }
        Ok(request)
    }

    /// Returns the length of the request's local data.
    fn check(self, ring: &DeviceRing, request: &Request) -> Result<u64, Cause> {
        use SendOpcode::*;
        let Request { entry, opcode, .. } = *request;
        let require = |holds: bool, cause| holds.then_some(()).ok_or(cause);
        let inline = entry.flags.contains(SendFlags::INLINE);
        let may_post =
            opcode.is_valid_on(self.qp_type) && (opcode != FastRegister || self.privileged);
        require(opcode as u8 == entry.opcode && may_post, Cause::BadOpcode)?;
        require(SendFlags::KNOWN.contains(entry.flags), Cause::BadFlags)?;
        require(!inline || opcode.carries_data(), Cause::BadFlags)?;
        if self.qp_type.is_datagram() {
            let datagram: Datagram = transmute!(entry.operands);
            require(
                datagram.path.out_of_range(self.tables).is_none(),
                Cause::BadOperand,
            )?;
        } else if opcode == Flush {
            let remote: Remote = transmute!(entry.operands);
            require(remote.flush_level <= 1, Cause::BadOperand)?;
        }
        let count = u32::from(entry.count);
        match opcode {
            LocalInvalidate | BindWindow | FastRegister | Flush | AtomicWrite => Ok(0),
            _ if inline => {
                require(count <= ring.geometry().inline_bytes(), Cause::BadCount)?;
                Ok(count.into())
            }
            _ => {
                require(count <= ring.geometry().send_sges(), Cause::BadCount)?;
                Ok(SendSges::of(ring, request)?.bytes()?)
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

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Work requests as values.

use crate::{sys, Access, Ah, Mr, Mw, Opcode, Remote, SendFlags, SendOps, Sge};

/// The range of an MR that an MW is bound to, and the access that it grants.
#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub mr: &'a Mr,
    pub offset: usize,
    pub len: usize,
    pub access: Access,
}

impl From<Binding<'_>> for sys::ibv_mw_bind_info {
    fn from(binding: Binding<'_>) -> Self {
        Self {
            mr: binding.mr.handle.raw(),
            addr: binding.mr.at(binding.offset).addr,
            length: binding.len as u64,
            mw_access_flags: binding.access.bits(),
        }
    }
}

/// The opcode and operands of a send WR. Immediate data is in host order.
#[derive(Clone, Copy)]
pub enum Op<'a> {
    Send,
    SendImm(u32),
    SendInv(u32),
    Write(Remote),
    WriteImm(Remote, u32),
    Read(Remote),
    CompareSwap {
        at: Remote,
        compare: u64,
        swap: u64,
    },
    FetchAdd(Remote, u64),
    LocalInv(u32),
    Bind {
        mw: &'a Mw,
        rkey: u32,
        binding: Binding<'a>,
    },
    /// Only through `ibv_wr_*`.
    AtomicWrite(Remote, u64),
    /// To global visibility, and only through `ibv_wr_*`.
    Flush {
        at: Remote,
        len: usize,
        whole_region: bool,
    },
}

impl Op<'_> {
    /// The WR's opcode, and the flag that a QP needs to post it through `ibv_wr_*`.
    pub(crate) fn codes(&self) -> (u32, SendOps) {
        match self {
            Self::Send => (sys::IBV_WR_SEND, SendOps::SEND),
            Self::SendImm(_) => (sys::IBV_WR_SEND_WITH_IMM, SendOps::SEND_WITH_IMM),
            Self::SendInv(_) => (sys::IBV_WR_SEND_WITH_INV, SendOps::SEND_WITH_INV),
            Self::Write(_) => (sys::IBV_WR_RDMA_WRITE, SendOps::RDMA_WRITE),
            Self::WriteImm(..) => (
                sys::IBV_WR_RDMA_WRITE_WITH_IMM,
                SendOps::RDMA_WRITE_WITH_IMM,
            ),
            Self::Read(_) => (sys::IBV_WR_RDMA_READ, SendOps::RDMA_READ),
            Self::CompareSwap { .. } => {
                (sys::IBV_WR_ATOMIC_CMP_AND_SWP, SendOps::ATOMIC_CMP_AND_SWP)
            }
            Self::FetchAdd(..) => (
                sys::IBV_WR_ATOMIC_FETCH_AND_ADD,
                SendOps::ATOMIC_FETCH_AND_ADD,
            ),
            Self::LocalInv(_) => (sys::IBV_WR_LOCAL_INV, SendOps::LOCAL_INV),
            Self::Bind { .. } => (sys::IBV_WR_BIND_MW, SendOps::BIND_MW),
            Self::AtomicWrite(..) => (sys::IBV_WR_ATOMIC_WRITE, SendOps::ATOMIC_WRITE),
            Self::Flush { .. } => (sys::IBV_WR_FLUSH, SendOps::FLUSH),
        }
    }

    /// The opcode of this operation's completion at the requester.
    pub fn completes_as(&self) -> Opcode {
        match self {
            Self::Send | Self::SendImm(_) | Self::SendInv(_) => Opcode::SEND,
            Self::Write(_) | Self::WriteImm(..) => Opcode::RDMA_WRITE,
            Self::Read(_) => Opcode::RDMA_READ,
            Self::CompareSwap { .. } => Opcode::COMP_SWAP,
            Self::FetchAdd(..) => Opcode::FETCH_ADD,
            Self::LocalInv(_) => Opcode::LOCAL_INV,
            Self::Bind { .. } => Opcode::BIND_MW,
            Self::AtomicWrite(..) => Opcode::ATOMIC_WRITE,
            Self::Flush { .. } => Opcode::FLUSH,
        }
    }
}

/// The local buffers of a send WR.
#[derive(Clone)]
pub enum Data<'a> {
    Registered(Vec<Sge>),
    /// Copied during the post.
    Inline(Vec<&'a [u8]>),
}

impl From<Sge> for Data<'_> {
    fn from(sge: Sge) -> Self {
        Self::Registered(vec![sge])
    }
}

impl From<Vec<Sge>> for Data<'_> {
    fn from(sges: Vec<Sge>) -> Self {
        Self::Registered(sges)
    }
}

/// What a send WR needs besides its QP to reach the receiver: an SRQ on XRC, an AH on UD.
#[derive(Clone, Default)]
pub enum Destination {
    #[default]
    Connected,
    Srq(u32),
    Datagram {
        ah: Ah,
        qp_num: u32,
        qkey: u32,
    },
}

/// `struct ibv_send_wr`.
#[derive(Clone)]
pub struct SendWr<'a> {
    pub id: u64,
    pub op: Op<'a>,
    pub data: Data<'a>,
    pub flags: SendFlags,
    pub to: Destination,
}

impl<'a> SendWr<'a> {
    /// A signalled request.
    pub fn new(op: Op<'a>, data: impl Into<Data<'a>>, to: &Destination) -> Self {
        Self {
            id: 0,
            op,
            data: data.into(),
            flags: SendFlags::SIGNALED,
            to: to.clone(),
        }
    }

    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    pub fn with(self, flags: SendFlags) -> Self {
        Self {
            flags: self.flags | flags,
            ..self
        }
    }

    pub fn unsignalled(self) -> Self {
        Self {
            flags: self.flags - SendFlags::SIGNALED,
            ..self
        }
    }
}

/// `struct ibv_recv_wr`.
#[derive(Clone)]
pub struct RecvWr {
    pub id: u64,
    pub sges: Vec<Sge>,
}

impl RecvWr {
    pub fn new(id: u64, sge: Sge) -> Self {
        Self {
            id,
            sges: vec![sge],
        }
    }
}

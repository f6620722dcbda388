// SPDX-License-Identifier: GPL-2.0

//! Send requests.

mod decode;

use super::{list::List, KernelVerbs, Sge, WorkId};
use crate::{bindings, mr::Access, qp::QpType};
use core::marker::PhantomData;
use kernel::prelude::*;

c_flags! {
    /// Modifiers of a send request.
    pub struct SendFlags(u32) {
        FENCE = IB_SEND_FENCE,
        SIGNALED = IB_SEND_SIGNALED,
        SOLICITED = IB_SEND_SOLICITED,
        INLINE = IB_SEND_INLINE,
    }
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    /// Its address within the region.
    pub address: u64,
    /// The region's remote key.
    pub key: u32,
}

/// What a send carries besides its data.
#[derive(Clone, Copy, Debug)]
pub enum Extra {
    /// Nothing.
    None,
    /// Immediate data, its bytes in the order of the wire.
    Immediate(u32),
    /// A key of the peer's to invalidate.
    Invalidate(u32),
}

/// Where a datagram goes.
pub struct Destination<'a, T: KernelVerbs> {
    /// The path.
    pub address: &'a T::Ah,
    /// The receiving QP.
    pub qpn: u32,
    /// Its Q_Key.
    pub qkey: u32,
    /// The P_Key to send, on a management QP; otherwise zero.
    pub pkey_index: u16,
}

/// A fast registration of the pages last [noted](KernelVerbs::set_page) in a region.
pub struct FastRegistration<'a, T: KernelVerbs> {
    /// The region.
    pub region: &'a T::Mr,
    /// Its new key.
    pub key: u32,
    /// Its new rights.
    pub access: Access,
    /// The address of its first byte.
    pub iova: u64,
    /// Its length.
    pub bytes: u64,
    /// The size of each page.
    pub page_bytes: u32,
    /// How many pages were noted.
    pub pages: u32,
}

/// What a send request asks for. Whether the QP's type has that operation is not checked.
pub enum Operation<'a, T: KernelVerbs> {
    /// A send, with a destination on a datagram QP.
    Send(Extra, Option<Destination<'a, T>>),
    /// An RDMA write, perhaps with immediate data.
    Write(Remote, Option<u32>),
    /// An RDMA read.
    Read(Remote),
    /// An atomic compare and swap.
    CompareSwap {
        /// The word.
        remote: Remote,
        /// What it must hold.
        compare: u64,
        /// What it then gets.
        swap: u64,
    },
    /// An atomic addition.
    FetchAdd(Remote, u64),
    /// The invalidation of a local key.
    LocalInvalidate(u32),
    /// A fast registration.
    Register(FastRegistration<'a, T>),
}

/// A request for a send queue.
pub struct SendRequest<'a, T: KernelVerbs> {
    /// What to do.
    pub operation: Operation<'a, T>,
    /// How.
    pub flags: SendFlags,
    /// The local memory.
    pub sges: &'a [Sge],
    /// The SGEs again if they are inline, where the driver cannot replace them.
    inline: Option<&'a [Sge]>,
}

impl<'a, T: KernelVerbs> SendRequest<'a, T> {
    /// The data of an inline request, a slice for each SGE.
    pub fn inline_data(&self) -> Option<impl Iterator<Item = &'a [u8]>> {
        let filled = self.inline?.iter().filter(|sge| sge.bytes != 0);
        // SAFETY: The SGEs of an inline request hold kernel addresses of data that the consumer
        // leaves alone during the call. User space cannot post through the kernel, since the
        // device's `uverbs_cmd_mask` does not allow it.
        Some(filled.map(|sge| unsafe {
            core::slice::from_raw_parts(sge.address as *const u8, sge.bytes as usize)
        }))
    }
}

/// A consumer's list of send requests. The first that the driver does not accept is reported as
/// the one that failed.
///
/// # Invariants
///
/// `list` is for a QP of a device registered for `T`, of type `qp_type`.
pub struct SendRequests<'a, T> {
    pub(super) list: List<'a, bindings::ib_send_wr>,
    qp_type: QpType,
    /// Hands out `T`'s objects, which may be written through, so it must not be covariant in `T`.
    _driver: PhantomData<&'a mut T>,
}

impl<'a, T: KernelVerbs> SendRequests<'a, T> {
    /// # Safety
    ///
    /// `list` was posted to a QP of this type, on a device registered for `T`.
    pub(super) unsafe fn new(list: List<'a, bindings::ib_send_wr>, qp_type: QpType) -> Self {
        // INVARIANT: The caller vouches for the QP.
        Self {
            list,
            qp_type,
            _driver: PhantomData,
        }
    }

    /// The next request, or `EINVAL` if it is malformed or of a kind that is not supported.
    pub fn peek(&self) -> Option<Result<SendRequest<'_, T>>> {
        let raw = self.list.peek()?;
        // SAFETY: By the invariant the request was posted to such a QP, and it stays well formed
        // while `self` is borrowed.
        Some(unsafe { decode::request(raw, self.qp_type) })
    }

    /// Takes the next request, which the driver has put in its queue.
    pub fn accept(&mut self) -> Option<WorkId> {
        self.list.accept()
    }
}

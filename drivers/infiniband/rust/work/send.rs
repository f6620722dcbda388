// SPDX-License-Identifier: GPL-2.0

//! Send requests.

use super::{list::List, sges, Expected, Queue, Sge, WorkId};
use crate::{
    ah::AhObject,
    bindings,
    completion::Opcode,
    mr::{Access, MrObject},
    Driver,
};
use core::marker::PhantomData;
use kernel::{prelude::*, sync::atomic::Relaxed};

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
pub struct Destination<'a, T: Driver> {
    /// The path.
    pub address: &'a T::Ah,
    /// The receiving QP.
    pub qpn: u32,
    /// Its Q_Key.
    pub qkey: u32,
    /// The P_Key to send, on a GSI QP.
    pub pkey_index: u16,
}

/// A fast registration of the pages last [noted](crate::mr::Operations::set_page) in a region.
pub struct FastRegistration<'a, T: Driver> {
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
pub enum Operation<'a, T: Driver> {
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

impl<T: Driver> Operation<'_, T> {
    fn completes_as(&self) -> Opcode {
        match self {
            Self::Send(..) => Opcode::Send,
            Self::Write(..) => Opcode::Write,
            Self::Read(_) => Opcode::Read,
            Self::CompareSwap { .. } => Opcode::CompareSwap,
            Self::FetchAdd(..) => Opcode::FetchAdd,
            Self::LocalInvalidate(_) => Opcode::LocalInvalidate,
            Self::Register(_) => Opcode::Register,
        }
    }
}

/// A request for a send queue.
pub struct SendRequest<'a, T: Driver> {
    /// What to do.
    pub operation: Operation<'a, T>,
    /// How.
    pub flags: SendFlags,
    /// The local memory.
    pub sges: &'a [Sge],
    /// The SGEs again if they are inline, where the driver cannot replace them.
    inline: Option<&'a [Sge]>,
}

impl<'a, T: Driver> SendRequest<'a, T> {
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
/// `list` is for a QP of a device registered for `T`, whose type `is_datagram` describes.
pub struct SendRequests<'a, T> {
    list: List<'a, bindings::ib_send_wr>,
    is_datagram: bool,
    /// Hands out `T`'s objects, which may be written through, so it must not be covariant in `T`.
    _driver: PhantomData<&'a mut T>,
}

impl<'a, T: Driver> SendRequests<'a, T> {
    /// Runs `post` over a list, and reports the outcome as `post_send` does.
    ///
    /// # Safety
    ///
    /// `list` and `failed` are the arguments of `post_send` for the QP that the rest describes.
    pub(crate) unsafe fn post(
        list: *const bindings::ib_send_wr,
        failed: *mut *const bindings::ib_send_wr,
        queue: &Queue,
        is_datagram: bool,
        post: impl FnOnce(&mut SendRequests<'_, T>) -> Result,
    ) -> c_int {
        // INVARIANT: The caller vouches for the QP.
        let mut requests = SendRequests {
            // SAFETY: The caller vouches for the list.
            list: unsafe { List::new(list, queue) },
            is_datagram,
            _driver: PhantomData,
        };
        let result = post(&mut requests);
        // SAFETY: The caller vouches for `failed`.
        unsafe { requests.list.outcome(result, failed) }
    }

    /// The next request, or `EINVAL` if it is malformed or of a kind that is not supported.
    pub fn peek(&self) -> Option<Result<SendRequest<'_, T>>> {
        // SAFETY: The request is of the list.
        self.list.peek().map(|raw| unsafe { self.decode(raw) })
    }

    /// Takes the next request, which the driver has put in its queue, unless [`Self::peek`] fails
    /// on it. A QP's requests complete in the order in which they are accepted.
    pub fn accept(&mut self) -> Option<WorkId> {
        let request = self.peek()?.ok()?;
        let signaled = request.flags.contains(SendFlags::SIGNALED);
        let expected = Expected::new(request.operation.completes_as(), request.sges, signaled);
        self.list.accept(expected)
    }

    /// # Safety
    ///
    /// `raw` is a request of the list.
    unsafe fn decode(&self, raw: *const bindings::ib_send_wr) -> Result<SendRequest<'_, T>> {
        // SAFETY: A well-formed request is the first field of the structure that its opcode and
        // the QP's type call for, and points to live objects of the same device.
        unsafe {
            // Consumers leave unset what their opcode does not use.
            let extra = || (*raw).ex.imm_data;
            let rdma = || {
                let raw = &*raw.cast::<bindings::ib_rdma_wr>();
                Remote {
                    address: raw.remote_addr,
                    key: raw.rkey,
                }
            };
            let atomic = || {
                let raw = &*raw.cast::<bindings::ib_atomic_wr>();
                (
                    Remote {
                        address: raw.remote_addr,
                        key: raw.rkey,
                    },
                    raw.compare_add,
                    raw.swap,
                )
            };
            let send = |extra| {
                let destination = self.is_datagram.then(|| {
                    let raw = &*raw.cast::<bindings::ib_ud_wr>();
                    Some(Destination {
                        address: AhObject::<T>::optional(raw.ah)?,
                        qpn: raw.remote_qpn,
                        qkey: raw.remote_qkey,
                        pkey_index: raw.pkey_index,
                    })
                });
                Ok::<_, Error>(Operation::Send(
                    extra,
                    destination.map(|found| found.ok_or(EINVAL)).transpose()?,
                ))
            };
            let operation = match (*raw).opcode {
                bindings::IB_WR_SEND => send(Extra::None)?,
                bindings::IB_WR_SEND_WITH_IMM => send(Extra::Immediate(extra()))?,
                bindings::IB_WR_SEND_WITH_INV if !self.is_datagram => {
                    send(Extra::Invalidate(extra()))?
                }
                bindings::IB_WR_RDMA_WRITE => Operation::Write(rdma(), None),
                bindings::IB_WR_RDMA_WRITE_WITH_IMM => Operation::Write(rdma(), Some(extra())),
                bindings::IB_WR_RDMA_READ => Operation::Read(rdma()),
                bindings::IB_WR_ATOMIC_CMP_AND_SWP => {
                    let (remote, compare, swap) = atomic();
                    Operation::CompareSwap {
                        remote,
                        compare,
                        swap,
                    }
                }
                bindings::IB_WR_ATOMIC_FETCH_AND_ADD => {
                    let (remote, addend, _) = atomic();
                    Operation::FetchAdd(remote, addend)
                }
                bindings::IB_WR_LOCAL_INV => Operation::LocalInvalidate(extra()),
                bindings::IB_WR_REG_MR => {
                    let raw = &*raw.cast::<bindings::ib_reg_wr>();
                    Operation::Register(FastRegistration {
                        region: MrObject::<T>::optional(raw.mr).ok_or(EINVAL)?,
                        key: raw.key,
                        access: Access(raw.access as u32),
                        iova: (*raw.mr).iova,
                        bytes: (*raw.mr).length,
                        page_bytes: (*raw.mr).page_size,
                        pages: MrObject::<T>::state(raw.mr).load(Relaxed),
                    })
                }
                _ => return Err(EINVAL),
            };
            let flags = SendFlags((*raw).send_flags as u32);
            let sges = match operation {
                // Consumers leave the list of these unset.
                Operation::LocalInvalidate(_) | Operation::Register(_) => &[],
                _ => sges((*raw).sg_list, (*raw).num_sge)?,
            };
            let carries_data = matches!(operation, Operation::Send(..) | Operation::Write(..));
            let inline = (carries_data && flags.contains(SendFlags::INLINE)).then_some(sges);
            Ok(SendRequest {
                operation,
                flags,
                sges,
                inline,
            })
        }
    }
}

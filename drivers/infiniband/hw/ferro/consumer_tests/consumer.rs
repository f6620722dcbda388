// SPDX-License-Identifier: GPL-2.0

//! Just enough of a kernel consumer to use a device through ib_core's public functions.

use core::ptr::{null, null_mut};
use kernel::{
    device::Device,
    dma::Coherent,
    error::{from_err_ptr, to_result},
    interrupt::local_interrupt_disable,
    io::{io_project, poll::read_poll_timeout, Io},
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
    time::Delta,
};
use rdma_sys::{self as c, ib_device};

pub(super) const PORT: u32 = 1;
pub(super) const QKEY: u32 = 0x1234;
pub(super) const DEPTH: u32 = 16;
pub(super) const PAGE: usize = 4096;
const NAME: *const c_char = kernel::str::as_char_ptr_in_const_context(c"ferro_test");

/// Waits for something that the device does.
pub(super) fn eventually<T>(mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let (pause, limit) = (Delta::from_micros(200), Delta::from_secs(60));
    read_poll_timeout(&mut look, Option::is_some, pause, limit)?.ok_or(ETIMEDOUT)
}

/// A pointer to an object of the core, which is destroyed by the function beside it.
pub(super) struct Owned<T>(pub(super) *mut T, unsafe fn(*mut T));

impl<T> Owned<T> {
    /// # Safety
    ///
    /// `raw` is an error, or an object that `destroy` destroys. The result is dropped before the
    /// objects that it depends on.
    unsafe fn new(raw: *mut T, destroy: unsafe fn(*mut T)) -> Result<Self> {
        from_err_ptr(raw).map(|raw| Self(raw, destroy))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: By the contract of `new`.
        unsafe { self.1(self.0) };
    }
}

/// Counts the calls of a handler.
#[repr(C)]
pub(super) struct Calls {
    /// First, so that a completion's `wr_cqe` is the whole.
    entry: c::ib_cqe,
    count: Atomic<u32>,
}

impl Calls {
    fn new() -> Self {
        /// # Safety
        ///
        /// Only the core calls this, for a request whose id is from [`Calls::id`].
        unsafe extern "C" fn flushed(_: *mut c::ib_cq, completion: *mut c::ib_wc) {
            // SAFETY: The request's id was the address of a `Calls` of a rig that is alive.
            let (calls, status) = unsafe {
                (
                    &*(*completion).__bindgen_anon_1.wr_cqe.cast::<Calls>(),
                    (*completion).status,
                )
            };
            calls
                .count
                .fetch_add((status == c::IB_WC_WR_FLUSH_ERR).into(), Relaxed);
        }
        Self {
            entry: c::ib_cqe {
                done: Some(flushed),
            },
            count: Atomic::new(0),
        }
    }

    pub(super) fn count(&self) -> u32 {
        self.count.load(Relaxed)
    }

    /// The id of a request whose flush this counts, on [`Rig::managed_cq`].
    pub(super) fn id(&self) -> u64 {
        core::ptr::from_ref(self) as u64
    }
}

/// A PD, two CQs and eight pages on a device. Whatever is made from it is dropped before it.
pub(super) struct Rig {
    /// The test polls this one, and `notifications` counts its events.
    pub(super) cq: Owned<c::ib_cq>,
    /// The core polls this one, from its interrupt.
    pub(super) managed_cq: Owned<c::ib_cq>,
    pd: Owned<c::ib_pd>,
    memory: Coherent<[u8]>,
    pub(super) notifications: KBox<Calls>,
    pub(super) flushes: KBox<Calls>,
    device: *mut ib_device,
}

impl Rig {
    /// # Safety
    ///
    /// `device` stays registered for as long as the rig exists.
    pub(super) unsafe fn new(device: *mut ib_device) -> Result<Self> {
        /// # Safety
        ///
        /// Only the driver calls this, as the handler of the CQ below.
        unsafe extern "C" fn notified(_: *mut c::ib_cq, context: *mut c_void) {
            // SAFETY: The context is the rig's `notifications`, which outlive its CQ.
            unsafe { &*context.cast::<Calls>() }
                .count
                .fetch_add(1, Relaxed);
        }
        let notifications = KBox::new(Calls::new(), GFP_KERNEL)?;
        let context = notifications.id() as *mut c_void;
        let size = c::ib_cq_init_attr {
            cqe: 4 * DEPTH,
            ..Default::default()
        };
        // SAFETY: The device is registered, so its parent is bound. Each object is paired with
        // its destructor.
        unsafe {
            let parent = Device::<kernel::device::Bound>::from_raw((*device).dma_device);
            Ok(Self {
                memory: Coherent::zeroed_slice(parent, 8 * PAGE, GFP_KERNEL)?,
                flushes: KBox::new(Calls::new(), GFP_KERNEL)?,
                pd: Owned::new(c::__ib_alloc_pd(device, 0, NAME), |pd| {
                    _ = c::ib_dealloc_pd_user(pd, null_mut())
                })?,
                cq: Owned::new(
                    c::__ib_create_cq(device, Some(notified), None, context, &size, NAME),
                    |cq| _ = c::ib_destroy_cq_user(cq, null_mut()),
                )?,
                managed_cq: Owned::new(
                    c::__ib_alloc_cq(device, null_mut(), 64, 1, c::IB_POLL_SOFTIRQ, NAME),
                    |cq| c::ib_free_cq(cq),
                )?,
                notifications,
                device,
            })
        }
    }

    pub(super) fn sge(&self, offset: usize, length: u32) -> c::ib_sge {
        // SAFETY: The PD is alive.
        let lkey = unsafe { (*self.pd.0).local_dma_lkey };
        c::ib_sge {
            addr: self.memory.dma_address() + offset as u64,
            length,
            lkey,
        }
    }

    pub(super) fn write(&self, offset: usize, bytes: &[u8]) -> Result {
        io_project!(self.memory, [try: offset..offset + bytes.len()]).copy_from_slice(bytes);
        Ok(())
    }

    pub(super) fn read<const N: usize>(&self, offset: usize) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        io_project!(self.memory, [try: offset..offset + N]).copy_to_slice(&mut bytes);
        Ok(bytes)
    }

    /// The address of the rig's own port.
    pub(super) fn loopback(&self) -> Result<c::rdma_ah_attr> {
        let mut port = c::ib_port_attr::default();
        // SAFETY: The device is registered.
        to_result(unsafe { c::ib_query_port(self.device, PORT, &mut port) })?;
        let mut address = c::rdma_ah_attr {
            type_: c::RDMA_AH_ATTR_TYPE_IB,
            port_num: PORT,
            ..Default::default()
        };
        address.__bindgen_anon_1.ib.dlid = port.lid as u16;
        Ok(address)
    }

    /// Creates, and later destroys, an address handle with interrupts off.
    pub(super) fn address_handle(&self) -> Result<Owned<c::ib_ah>> {
        let mut address = self.loopback()?;
        let _atomic = local_interrupt_disable();
        // SAFETY: The PD is alive, and without the sleepable flag neither call sleeps.
        unsafe {
            Owned::new(c::rdma_create_ah(self.pd.0, &mut address, 0), |ah| {
                let _atomic = local_interrupt_disable();
                c::rdma_destroy_ah_user(ah, 0, null_mut());
            })
        }
    }

    pub(super) fn srq(&self) -> Result<Owned<c::ib_srq>> {
        let mut init = c::ib_srq_init_attr::default();
        (init.attr.max_wr, init.attr.max_sge) = (DEPTH, 1);
        // SAFETY: The PD is alive.
        unsafe {
            Owned::new(
                c::ib_create_srq_user(self.pd.0, &mut init, null_mut(), null_mut()),
                |srq| _ = c::ib_destroy_srq_user(srq, null_mut()),
            )
        }
    }

    pub(super) fn qp(
        &self,
        qp_type: c::ib_qp_type,
        cq: &Owned<c::ib_cq>,
        srq: Option<&Owned<c::ib_srq>>,
    ) -> Result<Qp> {
        let mut init = c::ib_qp_init_attr {
            qp_type,
            send_cq: cq.0,
            recv_cq: cq.0,
            srq: srq.map_or(null_mut(), |srq| srq.0),
            sq_sig_type: c::IB_SIGNAL_REQ_WR,
            cap: c::ib_qp_cap {
                max_send_wr: DEPTH,
                max_recv_wr: DEPTH,
                max_send_sge: 2,
                max_recv_sge: 2,
                max_inline_data: 32,
                max_rdma_ctxs: 0,
            },
            ..Default::default()
        };
        // SAFETY: The PD, the CQ and the SRQ are alive.
        unsafe {
            Owned::new(c::ib_create_qp_kernel(self.pd.0, &mut init, NAME), |qp| {
                _ = c::ib_destroy_qp_user(qp, null_mut())
            })
        }
        .map(Qp)
    }

    /// A region that is ready to be registered over two of the rig's pages, in the given order.
    pub(super) fn fast_region(&self, pages: [usize; 2]) -> Result<Owned<c::ib_mr>> {
        let mut list = pages.map(|page| c::scatterlist {
            dma_address: self.sge(page * PAGE, 0).addr,
            length: PAGE as u32,
            dma_length: PAGE as u32,
            ..Default::default()
        });
        // SAFETY: The PD is alive, and the list has two mapped entries.
        unsafe {
            let region = Owned::new(c::ib_alloc_mr(self.pd.0, c::IB_MR_TYPE_MEM_REG, 2), |mr| {
                _ = c::ib_dereg_mr_user(mr, null_mut())
            })?;
            let mapped = c::ib_map_mr_sg(region.0, list.as_mut_ptr(), 2, null_mut(), PAGE as u32);
            (mapped == 2).then_some(region).ok_or(EINVAL)
        }
    }

    /// Polls once, with interrupts off.
    pub(super) fn poll(&self) -> Result<Option<c::ib_wc>> {
        let mut completion = c::ib_wc::default();
        let _atomic = local_interrupt_disable();
        // SAFETY: The CQ is alive, and there is room for one completion.
        let count =
            unsafe { (*self.device).ops.poll_cq.ok_or(EINVAL)?(self.cq.0, 1, &mut completion) };
        to_result(count).map(|()| (count == 1).then_some(completion))
    }

    /// Arms the CQ with interrupts off, and says whether it has completions already.
    pub(super) fn arm(&self) -> Result<bool> {
        let flags = c::IB_CQ_NEXT_COMP | c::IB_CQ_REPORT_MISSED_EVENTS;
        let _atomic = local_interrupt_disable();
        // SAFETY: The CQ is alive.
        let missed = unsafe { (*self.device).ops.req_notify_cq.ok_or(EINVAL)?(self.cq.0, flags) };
        to_result(missed).map(|()| missed > 0)
    }
}

/// A queue pair. It posts with interrupts off.
pub(super) struct Qp(pub(super) Owned<c::ib_qp>);

impl Qp {
    pub(super) fn number(&self) -> u32 {
        // SAFETY: The QP is alive.
        unsafe { (*self.0 .0).qp_num }
    }

    pub(super) fn modify(
        &self,
        state: c::ib_qp_state,
        mask: u32,
        attributes: &mut c::ib_qp_attr,
    ) -> Result {
        attributes.qp_state = state;
        // SAFETY: The QP is alive, and every attribute is initialized.
        to_result(unsafe {
            c::ib_modify_qp(self.0 .0, attributes, (mask | c::IB_QP_STATE) as c_int)
        })
    }

    /// # Safety
    ///
    /// `request` starts the structure that its opcode calls for, and its pointers are valid.
    pub(super) unsafe fn post_send(&self, request: *const c::ib_send_wr) -> Result {
        let mut failed = null();
        let _atomic = local_interrupt_disable();
        // SAFETY: The QP is alive, and the caller vouches for the request.
        let status = unsafe {
            (*(*self.0 .0).device).ops.post_send.ok_or(EINVAL)?(self.0 .0, request, &mut failed)
        };
        checked(status, failed == request)
    }

    /// Posts a buffer to the QP, or to its SRQ.
    pub(super) fn post_receive(&self, id: u64, mut sge: c::ib_sge) -> Result {
        let mut request = c::ib_recv_wr {
            sg_list: &mut sge,
            num_sge: 1,
            ..Default::default()
        };
        request.__bindgen_anon_1.wr_id = id;
        let mut failed = null();
        let _atomic = local_interrupt_disable();
        // SAFETY: The QP and its SRQ are alive, and the request is well formed.
        let status = unsafe {
            let (ops, srq) = (&(*(*self.0 .0).device).ops, (*self.0 .0).srq);
            match srq.is_null() {
                true => ops.post_recv.ok_or(EINVAL)?(self.0 .0, &request, &mut failed),
                false => ops.post_srq_recv.ok_or(EINVAL)?(srq, &request, &mut failed),
            }
        };
        checked(status, core::ptr::eq(failed, &request))
    }

    pub(super) fn drain(&self) {
        // SAFETY: The QP is alive.
        unsafe { c::ib_drain_qp(self.0 .0) };
    }
}

/// A post must name the request that failed, and only if one did.
fn checked(status: c_int, names_the_request: bool) -> Result {
    match (status != 0) == names_the_request {
        true => to_result(status),
        false => Err(EPROTO),
    }
}

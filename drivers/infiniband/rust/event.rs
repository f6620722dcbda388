// SPDX-License-Identifier: GPL-2.0

//! Handles through which a driver reports events to the consumers of its objects.
//!
//! A handle may be cloned, kept for any time and used in any context. It does nothing until the
//! consumer is ready for events, nor once the object is being destroyed; destruction waits for a
//! handler that is running. Handlers of one object never run at the same time.
//!
//! A handler runs inside the call that reports the event. That of a consumer in the kernel may
//! post, poll and arm, so an event that is reported under a lock of those verbs deadlocks.

use crate::bindings;
use kernel::{
    prelude::*,
    static_lock_class,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc, LockClassKey, SpinLockIrq,
    },
};

c_enum! {
    /// What can happen to a port.
    pub enum PortEvent {
        Active = IB_EVENT_PORT_ACTIVE,
        Error = IB_EVENT_PORT_ERR,
        LidChange = IB_EVENT_LID_CHANGE,
        PkeyChange = IB_EVENT_PKEY_CHANGE,
        SmChange = IB_EVENT_SM_CHANGE,
        ClientReregister = IB_EVENT_CLIENT_REREGISTER,
        GidChange = IB_EVENT_GID_CHANGE,
    }
}

c_enum! {
    /// What can happen to a QP.
    pub enum QpEvent {
        Fatal = IB_EVENT_QP_FATAL,
        RequestError = IB_EVENT_QP_REQ_ERR,
        AccessError = IB_EVENT_QP_ACCESS_ERR,
        CommunicationEstablished = IB_EVENT_COMM_EST,
        SendQueueDrained = IB_EVENT_SQ_DRAINED,
        PathMigrated = IB_EVENT_PATH_MIG,
        PathMigrationError = IB_EVENT_PATH_MIG_ERR,
        LastWqeReached = IB_EVENT_QP_LAST_WQE_REACHED,
    }
}

c_enum! {
    /// What can happen to an SRQ.
    pub enum SrqEvent {
        Error = IB_EVENT_SRQ_ERR,
        LimitReached = IB_EVENT_SRQ_LIMIT_REACHED,
    }
}

const WAITING: u32 = 0;
const OPEN: u32 = 1;
const CLOSED: u32 = 2;

/// Guards a pointer to a structure of the core.
///
/// # Invariants
///
/// While `state` is [`OPEN`], `target` is valid and its consumer is ready for events. The state
/// leaves [`OPEN`] only under `delivery`, and never leaves [`CLOSED`].
#[pin_data]
pub(crate) struct Gate<C, X = ()> {
    target: *mut C,
    state: Atomic<u32>,
    #[pin]
    delivery: SpinLockIrq<()>,
    pub(crate) extra: X,
}

// SAFETY: The pointer is followed only under `delivery`, to call handlers that the core allows
// on any CPU.
unsafe impl<C, X: Send> Send for Gate<C, X> {}
// SAFETY: As for `Send`.
unsafe impl<C, X: Sync> Sync for Gate<C, X> {}

impl<C, X> Gate<C, X> {
    /// The target's address, whether or not it is still valid.
    pub(crate) fn address(&self) -> *mut C {
        self.target
    }

    /// The target, unless the gate is shut. Only `delivery` keeps it open.
    fn target(&self) -> Option<*mut C> {
        (self.state.load(Acquire) == OPEN).then_some(self.target)
    }

    fn deliver(&self, handler: impl FnOnce(*mut C)) {
        let _delivery = self.delivery.lock();
        if let Some(target) = self.target() {
            handler(target);
        }
    }
}

/// The name and class of every gate's lock. Lockdep wants one address for the name, and generic or
/// inlined code would have a copy of it in each crate.
#[inline(never)]
fn gate_class() -> (&'static CStr, Pin<&'static LockClassKey>) {
    (c"rdma::event::Gate", static_lock_class!())
}

/// The object's own end of a [`Gate`]. Dropping it closes the gate.
pub(crate) struct Keeper<C, X = ()>(pub(crate) Arc<Gate<C, X>>);

impl<C, X> Keeper<C, X> {
    pub(crate) fn new(target: *mut C, extra: X) -> Result<Self> {
        let (name, class) = gate_class();
        let gate = pin_init!(Gate {
            target,
            state: Atomic::new(WAITING),
            delivery <- SpinLockIrq::new((), name, class),
            extra,
        });
        Arc::pin_init(gate, GFP_KERNEL).map(Self)
    }

    /// Lets events through, unless the gate has been closed. It takes no lock, since a handler
    /// may lead here.
    ///
    /// # Safety
    ///
    /// The target is ready for events, and stays valid until `self` is closed or dropped.
    pub(crate) unsafe fn open(&self) {
        if self.0.state.load(Relaxed) == WAITING {
            // INVARIANT: The caller vouches for the target. Losing a race to `close` is fine.
            let _ = self.0.state.cmpxchg(WAITING, OPEN, Release);
        }
    }

    /// Stops events for good, after waiting for a handler that is running.
    pub(crate) fn close(&self) {
        let _delivery = self.0.delivery.lock();
        self.0.state.store(CLOSED, Release);
    }
}

impl<C, X> Drop for Keeper<C, X> {
    fn drop(&mut self) {
        self.close();
    }
}

type Element = bindings::ib_event__bindgen_ty_1;

/// Calls the event handler of a CQ, QP or SRQ, whose structures name these fields alike.
macro_rules! call_event_handler {
    ($gate:expr, $element:ident, $context:ident, $event:expr) => {
        $gate.deliver(|object| {
            // SAFETY: By the gate's invariant the object is valid and its handler may be called.
            unsafe {
                if let Some(handler) = (*object).event_handler {
                    let mut event = bindings::ib_event {
                        device: (*object).device,
                        element: Element { $element: object },
                        event: $event,
                    };
                    handler(&mut event, (*object).$context);
                }
            }
        })
    };
}

/// The events of a device that is not yet registered: for the device and then for each port, a bit
/// for each kind. Only the holder of the gate's lock touches them.
pub(crate) struct Backlog(KVec<Atomic<u32>>);

impl Backlog {
    pub(crate) fn new(ports: u8) -> Result<Self> {
        let mut kinds = KVec::new();
        for _ in 0..=ports {
            kinds.push(Atomic::new(0), GFP_KERNEL)?;
        }
        Ok(Self(kinds))
    }
}

/// Reports events of a device and of its ports. Those during registration are held until its end.
#[derive(Clone)]
pub struct DeviceEvents(pub(crate) Arc<Gate<bindings::ib_device, Backlog>>);

impl DeviceEvents {
    /// Reports that the device has failed for good.
    pub fn fatal(&self) {
        self.dispatch(0, 1 << bindings::IB_EVENT_DEVICE_FATAL);
    }

    /// Reports an event of a port. One for a port that the device lacks is ignored.
    pub fn port(&self, port: u32, event: PortEvent) {
        if port != 0 {
            self.dispatch(port, 1 << event as u32);
        }
    }

    /// Reports what was held, once the gate is open.
    pub(crate) fn catch_up(&self) {
        (0..self.0.extra.0.len() as u32).for_each(|port| self.dispatch(port, 0));
    }

    /// Reports the kinds in `new` and those that were held, or holds them all.
    fn dispatch(&self, port_num: u32, new: u32) {
        const ACTIVE: u32 = 1 << bindings::IB_EVENT_PORT_ACTIVE;
        const ERROR: u32 = 1 << bindings::IB_EVENT_PORT_ERR;

        let Some(held) = self.0.extra.0.get(port_num as usize) else {
            return;
        };
        let _delivery = self.0.delivery.lock();
        // Of a port's ups and downs, the last one counts.
        let superseded = if new & (ACTIVE | ERROR) != 0 {
            ACTIVE | ERROR
        } else {
            0
        };
        let kinds = (held.xchg(0, Relaxed) & !superseded) | new;
        let Some(device) = self.0.target() else {
            return held.store(kinds, Relaxed);
        };
        for event in (0..u32::BITS).filter(|kind| kinds & (1 << kind) != 0) {
            let mut event = bindings::ib_event {
                device,
                event,
                ..Default::default()
            };
            event.element.port_num = port_num;
            // SAFETY: By the gate's invariant the device is registered while we hold the lock, and
            // the port is valid. The function copies the event and does not sleep.
            unsafe { bindings::ib_dispatch_event(&event) };
        }
    }
}

/// Reports events of a CQ.
#[derive(Clone)]
pub struct CqEvents(pub(crate) Arc<Gate<bindings::ib_cq>>);

impl CqEvents {
    /// Reports that the armed CQ has a new completion.
    pub fn completion(&self) {
        self.0.deliver(|cq| {
            // SAFETY: By the gate's invariant the CQ is valid and its handler may be called, but
            // for one gap: `ib_alloc_cq` arms a CQ before it stores the workqueue that its handler
            // uses. Such a CQ has no QP yet, so there is nothing to report.
            unsafe {
                let queues_work = matches!(
                    (*cq).poll_ctx,
                    bindings::IB_POLL_WORKQUEUE | bindings::IB_POLL_UNBOUND_WORKQUEUE
                );
                let is_ready =
                    !queues_work || !(&raw const (*cq).comp_wq).read_volatile().is_null();
                if let Some(handler) = (*cq).comp_handler.filter(|_| is_ready) {
                    handler(cq, (*cq).cq_context);
                }
            }
        });
    }

    /// Reports that the CQ has failed.
    pub fn error(&self) {
        call_event_handler!(self.0, cq, cq_context, bindings::IB_EVENT_CQ_ERR);
    }
}

/// Reports events of an SRQ.
#[derive(Clone)]
pub struct SrqEvents(pub(crate) Arc<Gate<bindings::ib_srq>>);

impl SrqEvents {
    /// Reports an event.
    pub fn report(&self, event: SrqEvent) {
        call_event_handler!(self.0, srq, srq_context, event as u32);
    }
}

/// Reports events of a QP, and names it in [completions](crate::kernel_verbs::Completions::push).
#[derive(Clone)]
pub struct QpEvents(pub(crate) Arc<Gate<bindings::ib_qp>>);

impl QpEvents {
    /// Reports an event.
    pub fn report(&self, event: QpEvent) {
        call_event_handler!(self.0, qp, qp_context, event as u32);
    }
}

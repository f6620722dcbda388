// SPDX-License-Identifier: GPL-2.0

//! Counters for QPs, as in `rdma statistic qp`.

use crate::{
    bindings,
    object::{errno, Object},
    qp,
    registration::driver_of,
    stats, Driver,
};
use core::num::NonZero;
use kernel::{
    prelude::*,
    sync::atomic::{atomic_store, Full, Relaxed, Release},
};

/// A device whose QPs can count apart from their port.
/// [`Verbs::with_counter_sets`](crate::Verbs::with_counter_sets) enables that.
pub trait HasCounterSets: Driver {
    /// A set of counters.
    type CounterSet: Operations<Self>;
}

/// A driver's set of the counters that [`Driver::COUNTERS`] names.
///
/// The core adds a port's sets, past and present, to what [`Driver::read_counters`] returns. So
/// that must leave out what the sets have counted.
#[vtable]
pub trait Operations<T: Driver>: Send + Sync + Sized {
    /// Creates a set for QPs of a port, with every counter at zero.
    fn create(driver: &T, port: u32) -> Result<impl PinInit<Self, Error>>;

    /// The set's number, which no other set of the device has.
    fn number(&self) -> NonZero<u32>;

    /// Has a QP that is in no set count in this one.
    fn bind(&self, qp: &T::Qp) -> Result;

    /// Takes a QP out of its set. If the QP is being destroyed, an error is ignored.
    fn unbind(qp: &T::Qp) -> Result;

    /// Fills in the counters.
    fn read(&self, values: &mut [u64]) -> Result;
}

/// It is initialized at its first binding, and exactly then has an id other than zero. The core
/// frees a set whose first binding fails without another callback.
type SetObject<T> = Object<bindings::rdma_counter, <T as HasCounterSets>::CounterSet>;

pub(crate) const fn install<T: HasCounterSets>(ops: &mut bindings::ib_device_ops) {
    ops.size_rdma_counter = SetObject::<T>::SIZE;
    ops.counter_init = Some(init);
    ops.counter_alloc_stats = Some(allocate_values::<T>);
    ops.counter_bind_qp = Some(bind::<T>);
    ops.counter_unbind_qp = Some(unbind::<T>);
    ops.counter_update_stats = Some(update::<T>);
    ops.counter_dealloc = Some(destroy::<T>);
}

/// The core requires this callback, which could not report a failure.
extern "C" fn init(_: *mut bindings::rdma_counter) {}

/// # Safety
///
/// Only the core calls this, as `counter_alloc_stats` of a device registered for `T`.
unsafe extern "C" fn allocate_values<T: Driver>(
    set: *mut bindings::rdma_counter,
) -> *mut bindings::rdma_hw_stats {
    // SAFETY: The core passes a set whose device and port it has filled in.
    unsafe { stats::allocate::<T>((*set).device, (*set).port) }
}

/// # Safety
///
/// Only the core calls this, as `counter_bind_qp` of a device registered for `T`.
unsafe extern "C" fn bind<T: HasCounterSets>(
    set: *mut bindings::rdma_counter,
    qp: *mut bindings::ib_qp,
    port: u32,
) -> c_int {
    // SAFETY: The core passes a set and a live QP of our device, and holds the set's lock.
    let (driver, is_new, (data, state)) = unsafe {
        (
            driver_of::<T>((*set).device),
            (*set).id == 0,
            qp::parts::<T>(qp),
        )
    };
    // The core looks without a lock, so two threads that modify one QP can both get here.
    if state.is_counted.xchg(true, Full) {
        return EINVAL.to_errno();
    }
    let code = errno(|| {
        if is_new {
            let new = T::CounterSet::create(driver, port)?;
            // SAFETY: The core allocated `size_rdma_counter` bytes, and has not published the set.
            // It frees them after `destroy`, or if we fail.
            unsafe { (*set).id = SetObject::<T>::init(set, (), new)?.number().get() };
        }
        // SAFETY: The set has an id, so it is initialized.
        let bound = unsafe { SetObject::<T>::data(set) }.bind(data);
        match bound {
            // SAFETY: The field is the driver's to set.
            Ok(()) => unsafe { (*qp).counter = set },
            // SAFETY: The set is initialized, and the core frees it next.
            Err(_) if is_new => unsafe { SetObject::<T>::drop_in_place(set) },
            Err(_) => {}
        }
        bound
    });
    if code != 0 {
        state.is_counted.store(false, Release);
    }
    code
}

/// # Safety
///
/// Only the core calls this, as `counter_unbind_qp` of a device registered for `T`.
unsafe extern "C" fn unbind<T: HasCounterSets>(qp: *mut bindings::ib_qp, _port: u32) -> c_int {
    errno(|| {
        // The core looks before it takes the set's lock, and drops a reference for each success.
        // SAFETY: The core passes a live QP, and holds the lock of the set that it was in.
        if unsafe { (*qp).counter }.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The QP is live, and of our device.
        let (data, state) = unsafe { qp::parts::<T>(qp) };
        T::CounterSet::unbind(data)?;
        // SAFETY: The field is the driver's to set.
        unsafe { (*qp).counter = core::ptr::null_mut() };
        state.is_counted.store(false, Release);
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `counter_update_stats` of a device registered for `T`.
unsafe extern "C" fn update<T: HasCounterSets>(set: *mut bindings::rdma_counter) -> c_int {
    errno(|| {
        let mut values = KVec::from_elem(0, T::COUNTERS.len(), GFP_KERNEL)?;
        // SAFETY: The core passes a set that has been bound, so it is initialized.
        unsafe { SetObject::<T>::data(set) }.read(&mut values)?;
        for (index, &value) in values.iter().enumerate() {
            // SAFETY: `allocate_values` made room for this many. The core reads them without the
            // set's lock, so the store is an atomic one.
            unsafe {
                let first = (&raw mut (*(*set).stats).value).cast::<u64>();
                atomic_store(first.add(index), value, Relaxed);
            }
        }
        Ok(())
    })
}

/// # Safety
///
/// Only the core calls this, as `counter_dealloc` of a device registered for `T`.
unsafe extern "C" fn destroy<T: HasCounterSets>(set: *mut bindings::rdma_counter) -> c_int {
    // SAFETY: The core destroys a set that has been bound once, after its last use.
    unsafe { SetObject::<T>::drop_in_place(set) };
    0
}

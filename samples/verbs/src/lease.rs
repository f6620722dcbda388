// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Objects that several threads use at once.
//!
//! Only objects with thread-safe verbs can be leased: none has a thread domain, an allocator or
//! `SINGLE_THREADED`. An MR is shared by passing its keys.

use crate::{handle::Handle, Context, Cq, Pd, Result, Srq};
use std::{
    any::Any,
    mem,
    sync::{Arc, RwLock},
    thread,
};

/// Makes a handle for the calling thread, which holds the given [`Shared`].
type MakeLocal<T> = dyn Fn(Shared<T>) -> T + Send + Sync;

/// Keeps an object alive for other threads, on the thread that made it.
///
/// # Panics
///
/// If it drops before every [`Shared`] and all that was made from them. The object then leaks.
pub struct Lease<T> {
    object: Option<Box<dyn Any>>,
    shared: Shared<T>,
}

/// A reference to a leased object that any thread may hold.
pub struct Shared<T>(Arc<MakeLocal<T>>);

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Shared<T> {
    /// The object, for use on this thread.
    pub fn local(&self) -> T {
        (self.0)(self.clone())
    }
}

impl<T: 'static> Lease<T> {
    /// # Safety
    ///
    /// Every method of a result of `wrap` is safe to call from several threads at once.
    unsafe fn new<R: 'static>(
        object: &Handle<R>,
        wrap: impl Fn(Handle<R>) -> T + Send + Sync + 'static,
    ) -> Self {
        // SAFETY: Each borrowed handle holds a `Shared`, and the lease leaks the object rather than
        // destroy it while one exists. The caller vouches for thread safety.
        let borrow = unsafe { object.borrow_on_any_thread() };
        Self {
            object: Some(Box::new(object.clone())),
            shared: Shared(Arc::new(move |shared| wrap(borrow().with_parent(&shared)))),
        }
    }

    pub fn share(&self) -> Shared<T> {
        self.shared.clone()
    }
}

impl<T> Drop for Lease<T> {
    fn drop(&mut self) {
        if Arc::get_mut(&mut self.shared.0).is_none() {
            mem::forget(self.object.take());
            assert!(thread::panicking(), "a leased object is still in use");
        }
    }
}

impl Context {
    pub fn lease(&self) -> Lease<Self> {
        // SAFETY: A context's verbs are thread-safe, and its public fields never change.
        unsafe { Lease::new(&self.0, Self) }
    }

    pub fn lease_pd(&self) -> Result<Lease<Pd>> {
        let pd = self.alloc_pd()?;
        // SAFETY: The verbs of a plain PD are thread-safe, and its public fields never change.
        Ok(unsafe { Lease::new(&pd.0, Pd) })
    }

    pub fn lease_cq(&self, entries: u32) -> Result<Lease<Cq>> {
        let (cq, resize_lock) = (self.create_cq(entries)?, Arc::<RwLock<()>>::default());
        let wrap = move |handle| Cq::plain(handle, resize_lock.clone());
        // SAFETY: A plain CQ's verbs are thread-safe, and `resize_lock` guards `cqe`, which
        // changes.
        Ok(unsafe { Lease::new(&cq.handle, wrap) })
    }
}

impl Shared<Pd> {
    pub fn lease_srq(&self, max_wr: u32, max_sge: u32) -> Result<Lease<Srq>> {
        let srq = self.local().create_srq(max_wr, max_sge)?;
        // SAFETY: A leased PD has no thread domain, so the SRQ has its lock; `Srq` reads no field.
        Ok(unsafe { Lease::new(&srq.0, Srq) })
    }
}

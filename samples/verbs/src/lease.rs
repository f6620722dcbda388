// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Objects that several threads use at once.
//!
//! Only those are leased whose verbs libibverbs makes thread-safe: none has a thread domain, an
//! allocator or a promise of a single thread. A region is shared by passing its keys.

use crate::{handle::Handle, Context, Cq, Pd, Result, Srq};
use std::{
    any::Any,
    mem,
    sync::{Arc, RwLock},
    thread,
};

/// Makes a thread's own handle to an object, which holds the given claim on it.
type Viewer<T> = dyn Fn(Shared<T>) -> T + Send + Sync;

/// Keeps an object alive for other threads, on the thread that made it.
///
/// # Panics
///
/// If it drops before every [`Shared`] and all that was made from them. The object then leaks.
pub struct Lease<T> {
    object: Option<Box<dyn Any>>,
    shared: Shared<T>,
}

/// A claim on a leased object that any thread may hold.
pub struct Shared<T>(Arc<Viewer<T>>);

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Shared<T> {
    /// The object, for use on this thread.
    pub fn here(&self) -> T {
        (self.0)(self.clone())
    }
}

impl<T: 'static> Lease<T> {
    /// # Safety
    ///
    /// Whatever can be done with a result of `wrap` may overlap with the same on another thread.
    unsafe fn new<R: 'static>(
        object: &Handle<R>,
        wrap: impl Fn(Handle<R>) -> T + Send + Sync + 'static,
    ) -> Self {
        // SAFETY: Each handle holds a claim, and the lease keeps the object while there is one.
        let lend = unsafe { object.lender() };
        Self {
            object: Some(Box::new(object.clone())),
            shared: Shared(Arc::new(move |claim| wrap(lend().keeping(&claim)))),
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
        // SAFETY: The same holds for a domain that is not a parent domain.
        Ok(unsafe { Lease::new(&pd.0, Pd) })
    }

    pub fn lease_cq(&self, entries: u32) -> Result<Lease<Cq>> {
        let (cq, sizing) = (self.create_cq(entries)?, Arc::<RwLock<()>>::default());
        let wrap = move |handle| Cq::plain(handle, sizing.clone());
        // SAFETY: A plain queue's verbs are thread-safe, and `sizing` guards the field that changes.
        Ok(unsafe { Lease::new(&cq.handle, wrap) })
    }
}

impl Shared<Pd> {
    pub fn lease_srq(&self, max_wr: u32, max_sge: u32) -> Result<Lease<Srq>> {
        let srq = self.here().create_srq(max_wr, max_sge)?;
        // SAFETY: The verbs of a queue in such a domain are thread-safe, and no field of it is read.
        Ok(unsafe { Lease::new(&srq.0, Srq) })
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The spin lock of a queue. Unlocking is a plain store, never a system call.

use std::{
    cell::UnsafeCell,
    hint,
    marker::PhantomData,
    mem,
    ops::{Deref, DerefMut},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

/// After this many spins the holder has probably been preempted, perhaps by the waiter.
const SPINS_BEFORE_YIELD: u32 = 1000;

/// Whether several threads may use an object at once.
#[derive(Clone, Copy)]
pub struct Threading {
    multi: bool,
}

impl Threading {
    pub const MULTI: Self = Self { multi: true };

    /// # Safety
    ///
    /// A [`Lock`] made with the result must never be taken while it is held.
    pub unsafe fn single() -> Self {
        Self { multi: false }
    }
}

pub struct Lock<T> {
    held: AtomicBool,
    threads: Threading,
    value: UnsafeCell<T>,
}

// SAFETY: One thread at a time has the value: `held` ensures it, or the contract of
// `Threading::single` does.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(value: T, threads: Threading) -> Self {
        Self {
            held: AtomicBool::new(false),
            threads,
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        if self.threads.multi && self.held.swap(true, Ordering::Acquire) {
            self.wait();
        }
        Guard(self, PhantomData)
    }

    #[cold]
    fn wait(&self) {
        let mut spins = 0;
        while self.held.load(Ordering::Relaxed) || self.held.swap(true, Ordering::Acquire) {
            if spins < SPINS_BEFORE_YIELD {
                spins += 1;
                hint::spin_loop();
            } else {
                thread::yield_now();
            }
        }
    }

    /// Takes back the guard that [`Guard::leave_locked`] gave up.
    ///
    /// # Safety
    ///
    /// This thread left the lock held, and has no other guard for it.
    #[inline(always)]
    pub unsafe fn resume(&self) -> Guard<'_, T> {
        Guard(self, PhantomData)
    }
}

/// Invariant: this thread holds the lock, and this is its only guard. The marker makes the guard
/// `Sync` only if `T` is.
pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Guard<'_, T> {
    /// Leaves the lock held, for a critical section that spans several verbs.
    #[inline(always)]
    pub fn leave_locked(self) {
        mem::forget(self);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: This is the only guard, and while it is borrowed `deref_mut` cannot be called.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: This is the only guard and it is borrowed mutably, so no other reference exists.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.held.store(false, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_exclude_each_other() {
        let count = Lock::new(0u32, Threading::MULTI);
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(|_| *count.lock() += 1));
            }
        });
        assert_eq!(*count.lock(), 200_000);
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The lock of a queue. It spins, so that releasing it is a plain store and never a system call.

use std::{
    cell::UnsafeCell,
    hint,
    marker::PhantomData,
    mem,
    ops::{Deref, DerefMut},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

/// After this many turns the holder has probably lost its CPU, perhaps to the waiter.
const SPINS_BEFORE_YIELD: u32 = 1000;

/// Whether several threads may use an object at once.
#[derive(Clone, Copy)]
pub struct Threads {
    many: bool,
}

impl Threads {
    pub const MANY: Self = Self { many: true };

    /// # Safety
    ///
    /// A [`Lock`] made with the result must never be taken while it is held.
    pub unsafe fn one() -> Self {
        Self { many: false }
    }
}

pub struct Lock<T> {
    held: AtomicBool,
    threads: Threads,
    value: UnsafeCell<T>,
}

// SAFETY: The flag, or the promise behind `Threads::one`, gives the value to one thread at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(value: T, threads: Threads) -> Self {
        Self {
            held: AtomicBool::new(false),
            threads,
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        if self.threads.many && self.held.swap(true, Ordering::Acquire) {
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

    /// Takes back the guard that [`Guard::keep`] gave up.
    ///
    /// # Safety
    ///
    /// This thread kept the lock, and has no other guard for it.
    #[inline(always)]
    pub unsafe fn resume(&self) -> Guard<'_, T> {
        Guard(self, PhantomData)
    }

    /// Uses the value under a kept lock, which stays held.
    ///
    /// # Safety
    ///
    /// As for [`Self::resume`].
    #[inline(always)]
    pub unsafe fn with_kept<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: The caller holds the lock and has no other reference to the value.
        action(unsafe { &mut *self.value.get() })
    }
}

/// It lends out the value, so it may be shared between threads only if the value may.
pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Guard<'_, T> {
    /// Leaves the lock held, for a critical section that spans several verbs.
    #[inline(always)]
    pub fn keep(self) {
        mem::forget(self);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: The guard stands for the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: The guard stands for the lock, and is borrowed exclusively.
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
        let count = Lock::new(0u32, Threads::MANY);
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(|_| *count.lock() += 1));
            }
        });
        assert_eq!(*count.lock(), 200_000);
    }
}

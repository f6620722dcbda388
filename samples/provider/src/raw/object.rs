// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Objects that start with a structure of libibverbs and go on with the provider's state.

use crate::error::{check, ensure, Result, EBUSY, EINVAL, ENOMEM};
use std::{
    cell::UnsafeCell,
    ffi::c_int,
    mem::ManuallyDrop,
    ops::Deref,
    ptr::{self, NonNull},
    sync::atomic::{AtomicUsize, Ordering},
};

/// libibverbs and the program write `header` at will, so it is only reached by pointer.
#[repr(C)]
pub struct Object<Header, State> {
    header: UnsafeCell<Header>,
    state: State,
}

impl<Header, State> Object<Header, State> {
    /// Makes an object with a zeroed header. Unlike `Box::new` it survives a lack of memory.
    pub fn create(state: State) -> Result<Owned<Header, State>> {
        // SAFETY: `calloc` takes any size.
        let memory = NonNull::new(unsafe { libc::calloc(1, size_of::<Self>()) }).ok_or(ENOMEM)?;
        // SAFETY: The memory has just come from `calloc`, with this size.
        Ok(unsafe { Self::complete(memory.cast(), state) })
    }

    /// Adds the state to a header that already exists.
    ///
    /// # Safety
    ///
    /// `header` starts an allocation from `calloc` of this type's size, which the caller gives up.
    pub unsafe fn complete(header: NonNull<Header>, state: State) -> Owned<Header, State> {
        const { assert!(align_of::<Self>() <= align_of::<libc::max_align_t>()) };
        let object = header.cast::<Self>();
        // SAFETY: The allocation is large enough, and aligned as asserted.
        unsafe { (&raw mut (*object.as_ptr()).state).write(state) };
        Owned(object)
    }

    /// # Safety
    ///
    /// `handle` came from [`Owned::release`] on this type, and stays alive for `'a`.
    #[inline(always)]
    pub unsafe fn at<'a, Handle>(handle: *mut Handle) -> &'a Self {
        // SAFETY: The caller's promise.
        unsafe { &*handle.cast() }
    }

    /// [`Self::at`] for a field of a request, which a program may have left null.
    ///
    /// # Safety
    ///
    /// As for [`Self::at`], unless `handle` is null.
    #[inline(always)]
    pub unsafe fn required<'a, Handle>(handle: *mut Handle) -> Result<&'a Self> {
        // SAFETY: The caller's promise.
        unsafe { handle.cast::<Self>().as_ref() }.ok_or(EINVAL)
    }

    /// # Safety
    ///
    /// As for [`Self::at`], and nothing uses the object afterwards.
    pub unsafe fn reclaim<Handle>(handle: *mut Handle) -> Owned<Header, State> {
        // SAFETY: A released object is not null.
        Owned(unsafe { NonNull::new_unchecked(handle.cast()) })
    }

    /// Runs a command that destroys the kernel's object, and reclaims this one if it succeeds.
    ///
    /// # Safety
    ///
    /// As for [`Self::reclaim`]; `command` is safe to call on the live object.
    pub unsafe fn destroy<Handle>(
        handle: *mut Handle,
        command: unsafe extern "C" fn(*mut Handle) -> c_int,
    ) -> Result<Owned<Header, State>> {
        // SAFETY: The caller's promise.
        unsafe { check(command(handle)).map(|()| Self::reclaim(handle)) }
    }

    #[inline(always)]
    pub fn header(&self) -> *mut Header {
        self.header.get()
    }
}

impl<Header, State> Deref for Object<Header, State> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self.state
    }
}

/// An object that the program does not have yet, or has no more.
pub struct Owned<Header, State>(NonNull<Object<Header, State>>);

impl<Header, State> Owned<Header, State> {
    /// Hands the object to the program, as the structure that its header starts with.
    pub fn release<Handle>(self) -> *mut Handle {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// The header, by a pointer that is good for the whole object: events bring it back.
    pub fn header(&self) -> *mut Header {
        self.0.as_ptr().cast()
    }
}

impl<Header, State> Deref for Owned<Header, State> {
    type Target = State;

    fn deref(&self) -> &State {
        // SAFETY: The object is initialised and is ours.
        unsafe { self.0.as_ref() }
    }
}

impl<Header, State> Drop for Owned<Header, State> {
    fn drop(&mut self) {
        // SAFETY: The object is initialised, is ours, and came from `calloc`.
        unsafe {
            ptr::drop_in_place(&raw mut (*self.0.as_ptr()).state);
            libc::free(self.0.as_ptr().cast());
        }
    }
}

/// Counts what depends on an object in ways that the kernel does not know of.
#[derive(Default)]
pub struct Users(AtomicUsize);

impl Users {
    /// # Safety
    ///
    /// `self` is neither moved nor freed until [`Self::ensure_none`] has succeeded.
    pub unsafe fn add(&self) -> Use {
        self.0.fetch_add(1, Ordering::Relaxed);
        Use(NonNull::from(self))
    }

    pub fn ensure_none(&self) -> Result {
        ensure(self.0.load(Ordering::Acquire) == 0, EBUSY)
    }
}

/// Keeps an object from being destroyed.
pub struct Use(NonNull<Users>);

impl Drop for Use {
    fn drop(&mut self) {
        // SAFETY: The count lives while it is not zero; see `Users::add`.
        unsafe { self.0.as_ref() }.0.fetch_sub(1, Ordering::Release);
    }
}

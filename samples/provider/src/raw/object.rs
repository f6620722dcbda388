// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Verbs objects: a libibverbs structure followed by the provider's state.

use crate::error::{check, ensure, Result, EBUSY, EINVAL, ENOMEM};
use std::{
    cell::UnsafeCell,
    ffi::c_int,
    mem::ManuallyDrop,
    ops::Deref,
    ptr::{self, NonNull},
    sync::atomic::{AtomicUsize, Ordering},
};

/// libibverbs and the program may write `header` at any time, so it is reached only by pointer.
#[repr(C)]
pub struct Object<Header, State> {
    header: UnsafeCell<Header>,
    state: State,
}

impl<Header, State> Object<Header, State> {
    /// Allocates an object with a zeroed header. Unlike `Box::new` it can fail with `ENOMEM`.
    pub fn create(state: State) -> Result<Owned<Header, State>> {
        // SAFETY: `calloc` has no preconditions, and reports failure as null.
        let memory = NonNull::new(unsafe { libc::calloc(1, size_of::<Self>()) }).ok_or(ENOMEM)?;
        // SAFETY: The memory has just come from `calloc`, with this size.
        Ok(unsafe { Self::from_header(memory.cast(), state) })
    }

    /// Adds the state to a header that already exists.
    ///
    /// # Safety
    ///
    /// `header` starts an allocation from `calloc` of this type's size, which the caller gives up.
    pub unsafe fn from_header(header: NonNull<Header>, state: State) -> Owned<Header, State> {
        const { assert!(align_of::<Self>() <= align_of::<libc::max_align_t>()) };
        let object = header.cast::<Self>();
        // SAFETY: The caller's allocation has this type's size, and `calloc` aligns it as asserted.
        unsafe { (&raw mut (*object.as_ptr()).state).write(state) };
        Owned(object)
    }

    /// # Safety
    ///
    /// `handle` came from [`Owned::into_handle`] on this type, and stays alive for `'a`.
    #[inline(always)]
    pub unsafe fn from_handle<'a, Handle>(handle: *mut Handle) -> &'a Self {
        // SAFETY: `into_handle` returned a pointer to a whole initialized `Self`, which the caller
        // keeps alive. C code writes only the header, and that is in an `UnsafeCell`.
        unsafe { &*handle.cast() }
    }

    /// [`Self::from_handle`] for a field of a request, which a program may have left null.
    ///
    /// # Safety
    ///
    /// As for [`Self::from_handle`], unless `handle` is null.
    #[inline(always)]
    pub unsafe fn from_nullable<'a, Handle>(handle: *mut Handle) -> Result<&'a Self> {
        // SAFETY: `as_ref` handles null, and any other `handle` points to a live `Self`.
        unsafe { handle.cast::<Self>().as_ref() }.ok_or(EINVAL)
    }

    /// # Safety
    ///
    /// As for [`Self::from_handle`], and nothing uses the object afterwards.
    pub unsafe fn reclaim<Handle>(handle: *mut Handle) -> Owned<Header, State> {
        // SAFETY: `handle` came from `into_handle`, which takes it from a `NonNull`.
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
        // SAFETY: `command` accepts the live handle. It is reclaimed only once the kernel's object
        // is gone, so no event can name it, and the caller does not use it again.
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

/// An object before the program gets its handle, or after the program has destroyed it.
///
/// Invariant: it is the only owner of an initialized `Object` from `calloc`.
pub struct Owned<Header, State>(NonNull<Object<Header, State>>);

impl<Header, State> Owned<Header, State> {
    pub fn state_mut(&mut self) -> &mut State {
        // SAFETY: By the invariant this is the initialized object's only owner, and C code touches
        // only the header.
        unsafe { &mut (*self.0.as_ptr()).state }
    }

    /// Gives the object to the program, as a pointer to the structure that its header starts with.
    pub fn into_handle<Handle>(self) -> *mut Handle {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// A pointer to the header that is valid for the whole object, since events return it to us.
    pub fn header(&self) -> *mut Header {
        self.0.as_ptr().cast()
    }
}

impl<Header, State> Deref for Owned<Header, State> {
    type Target = State;

    fn deref(&self) -> &State {
        // SAFETY: By the invariant the object is initialized, and lives as long as `self`.
        unsafe { self.0.as_ref() }
    }
}

impl<Header, State> Drop for Owned<Header, State> {
    fn drop(&mut self) {
        // SAFETY: By the invariant nothing else drops the state or frees this `calloc` block.
        unsafe {
            ptr::drop_in_place(&raw mut (*self.0.as_ptr()).state);
            libc::free(self.0.as_ptr().cast());
        }
    }
}

/// Counts the dependents of an object that the kernel does not track, such as parent domains.
#[derive(Default)]
pub struct UseCount(AtomicUsize);

impl UseCount {
    /// # Safety
    ///
    /// `self` is neither moved nor freed until [`Self::ensure_unused`] has succeeded.
    pub unsafe fn add(&self) -> UseRef {
        self.0.fetch_add(1, Ordering::Relaxed);
        UseRef(NonNull::from(self))
    }

    pub fn ensure_unused(&self) -> Result {
        ensure(self.0.load(Ordering::Acquire) == 0, EBUSY)
    }
}

/// One count in a [`UseCount`]. While it exists, destroying the object fails with `EBUSY`.
pub struct UseRef(NonNull<UseCount>);

impl Clone for UseRef {
    fn clone(&self) -> Self {
        // SAFETY: `self` keeps the count above zero, and its owner made `add`'s promise before.
        unsafe { self.0.as_ref().add() }
    }
}

impl Drop for UseRef {
    fn drop(&mut self) {
        // SAFETY: `self` keeps the count above zero, so by `add`'s contract it is still there.
        unsafe { self.0.as_ref() }.0.fetch_sub(1, Ordering::Release);
    }
}

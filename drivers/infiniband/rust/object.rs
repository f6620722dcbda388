// SPDX-License-Identifier: GPL-2.0

//! The layout of an object: the core's structure, the abstraction's state, then the driver's.

use kernel::{prelude::*, types::Opaque};

/// An object whose header, a `C`, belongs to the core.
///
/// No reference to the whole is ever made: the core writes to the header at any time, and the
/// rest is only zeros until [`Self::init`].
#[repr(C)]
pub(crate) struct Object<C, D, S = ()> {
    header: Opaque<C>,
    /// Dropped first, so that the driver's data outlasts any event in flight.
    state: S,
    data: D,
}

impl<C, D, S> Object<C, D, S> {
    /// What the core must allocate. kmalloc aligns to the largest power of two that divides the
    /// size, and Rust's sizes are multiples of the alignment.
    pub(crate) const SIZE: usize = size_of::<Self>();

    /// Initializes everything but the header. On failure nothing is left to drop.
    ///
    /// # Safety
    ///
    /// `header` starts an allocation of [`Self::SIZE`] bytes whose tail is not in use. On success
    /// it stays in place for `'a`, and until [`Self::drop_in_place`].
    pub(crate) unsafe fn init<'a>(
        header: *mut C,
        state: S,
        data: impl PinInit<D, Error>,
    ) -> Result<&'a D> {
        // SAFETY: The contract is the same.
        unsafe { Self::init_with(header, || state, data) }
    }

    /// The same, with a state that is made only once the data is.
    ///
    /// # Safety
    ///
    /// As for [`Self::init`].
    pub(crate) unsafe fn init_with<'a>(
        header: *mut C,
        state: impl FnOnce() -> S,
        data: impl PinInit<D, Error>,
    ) -> Result<&'a D> {
        let this = header.cast::<Self>();
        // SAFETY: Both fields are within the allocation, aligned, unused and pinned, as the caller
        // promises. The reference is made only after the initializer has succeeded.
        unsafe {
            pin_init::raw_try_init(&raw mut (*this).data, data)?;
            (&raw mut (*this).state).write(state());
            Ok(&(*this).data)
        }
    }

    /// The driver's data.
    ///
    /// # Safety
    ///
    /// [`Self::init`] has succeeded on `header`, and the object is not dropped during `'a`.
    pub(crate) unsafe fn data<'a>(header: *const C) -> &'a D {
        // SAFETY: By the contract the field is initialized, and it is only ever shared.
        unsafe { &(*header.cast::<Self>()).data }
    }

    /// The driver's data, or `None` for a null pointer.
    ///
    /// # Safety
    ///
    /// `header` is null, or meets the contract of [`Self::data`].
    pub(crate) unsafe fn optional<'a>(header: *const C) -> Option<&'a D> {
        // SAFETY: The pointer is not null, so it meets the contract of `data`.
        (!header.is_null()).then(|| unsafe { Self::data(header) })
    }

    /// The abstraction's state.
    ///
    /// # Safety
    ///
    /// As for [`Self::data`].
    pub(crate) unsafe fn state<'a>(header: *const C) -> &'a S {
        // SAFETY: By the contract the field is initialized, and it is only ever shared.
        unsafe { &(*header.cast::<Self>()).state }
    }

    /// Drops everything but the header.
    ///
    /// # Safety
    ///
    /// [`Self::init`] has succeeded on `header`, and nothing uses the object now or later.
    pub(crate) unsafe fn drop_in_place(header: *mut C) {
        let this = header.cast::<Self>();
        // SAFETY: By the contract both fields are initialized, and this is their last use.
        unsafe {
            (&raw mut (*this).state).drop_in_place();
            (&raw mut (*this).data).drop_in_place();
        }
    }
}

/// Runs the body of a callback that returns zero or an errno.
#[inline]
pub(crate) fn errno(body: impl FnOnce() -> Result) -> c_int {
    body().map_or_else(Error::to_errno, |()| 0)
}

// SPDX-License-Identifier: GPL-2.0

//! The driver's private part of a request from user space.

use crate::{bindings, context::ContextObject, mr::Access, umem::Umem, Driver};
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{
    device::{Bound, Device},
    error::to_result,
    prelude::*,
};
use zerocopy::Immutable;

/// A system call in progress, with the provider's request and room for the driver's reply.
///
/// # Invariants
///
/// `bundle` is the current task's system call on `device`, which is registered for `T`, and lasts
/// for `'a`. If `has_context`, the bundle's context is null or initialized.
pub struct Udata<'a, T> {
    bundle: NonNull<bindings::uverbs_attr_bundle>,
    device: *mut bindings::ib_device,
    has_context: bool,
    /// Hands out `T`'s objects, which may be written through, so it must not be covariant in `T`.
    _driver: PhantomData<&'a mut T>,
}

// The core's own conversion from udata to its bundle is `container_of`.
static_assert!(core::mem::offset_of!(Header, driver_udata) == 0);
type Header = bindings::uverbs_attr_bundle__bindgen_ty_1_uverbs_attr_bundle_hdr;

impl<'a, T: Driver> Udata<'a, T> {
    /// Wraps what the core passed to a verb: `None` for a caller in the kernel.
    ///
    /// # Safety
    ///
    /// `udata` is the argument of a callback of `device`, which is registered for `T`. The callback
    /// runs for all of `'a`, and is not `alloc_ucontext`.
    pub(crate) unsafe fn optional(
        device: *mut bindings::ib_device,
        udata: *mut bindings::ib_udata,
    ) -> Option<Self> {
        // INVARIANT: A verb's udata is the first field of its call's bundle.
        let bundle = NonNull::new(udata.cast())?;
        Some(Self {
            bundle,
            device,
            has_context: true,
            _driver: PhantomData,
        })
    }

    /// Wraps what the core passed to `alloc_ucontext`.
    ///
    /// # Safety
    ///
    /// As for [`Self::optional`], but for that callback.
    pub(crate) unsafe fn before_context(
        device: *mut bindings::ib_device,
        udata: *mut bindings::ib_udata,
    ) -> Option<Self> {
        // SAFETY: The one difference in the contracts is made up for before any use.
        unsafe { Self::optional(device, udata) }.map(|this| Self {
            has_context: false,
            ..this
        })
    }

    pub(crate) fn header(&self) -> *mut Header {
        self.bundle.as_ptr().cast()
    }

    /// The caller's context. Every verb that creates an object in a context has it.
    pub fn context(&self) -> Option<&'a T::Context> {
        if !self.has_context {
            return None;
        }
        // SAFETY: By the invariant the bundle is valid and its context null or initialized. The
        // core keeps a context during its system calls.
        unsafe { ContextObject::<T>::optional((*self.header()).context) }
    }

    /// Copies the request. One that is shorter than `R` is padded with zeros.
    ///
    /// # Errors
    ///
    /// `EOPNOTSUPP` if it is longer and the rest is not zero; `EFAULT`.
    pub fn request<R: FromBytes + IntoBytes>(&self) -> Result<R> {
        let mut request = R::new_zeroed();
        let bytes = request.as_mut_bytes();
        // SAFETY: By the invariant the udata is valid, and the function writes only `bytes`.
        to_result(unsafe {
            let udata = self.header().cast();
            bindings::_ib_copy_validate_udata_in(udata, bytes.as_mut_ptr().cast(), bytes.len(), 0)
        })?;
        Ok(request)
    }

    /// Copies as much of the reply as the caller has room for, and zeroes any further room.
    pub fn reply<R: IntoBytes + Immutable>(&self, reply: &R) -> Result {
        let bytes = reply.as_bytes();
        // SAFETY: By the invariant the udata is valid, and the function reads only `bytes`.
        to_result(unsafe {
            bindings::_ib_respond_udata(self.header().cast(), bytes.as_ptr().cast(), bytes.len())
        })
    }

    /// Handles a verb that has no private request or reply yet, so that it can get one later.
    pub fn exchange_nothing(&self) -> Result {
        self.request::<()>()?;
        self.reply(&())
    }

    /// Pins a range of the caller's memory, within its locked-memory limit, and maps it for DMA.
    ///
    /// `parent` is the device that the registration does DMA as; any other is `EINVAL`.
    pub fn pin<'p>(
        &self,
        parent: &'p Device<Bound>,
        address: u64,
        bytes: u64,
        access: Access,
    ) -> Result<Umem<'p>> {
        // SAFETY: By the invariants the device is registered, and the current task is the caller.
        unsafe {
            Umem::new(
                self.device,
                parent,
                address.try_into()?,
                bytes.try_into()?,
                access,
            )
        }
    }
}

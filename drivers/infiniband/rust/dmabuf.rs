// SPDX-License-Identifier: GPL-2.0

//! Regions of dma-bufs. The buffer is pinned, but its exporter may revoke it.

use crate::{
    bindings,
    mr::{make, Access, Backing, HasMr, MrObject},
    pd::PdObject,
    umem::{segments_of, Segment},
    Driver,
};
use core::ptr::NonNull;
use kernel::{error::from_err_ptr, prelude::*, types::ScopeGuard};

/// A driver's region that can stand for a dma-buf.
/// [`Verbs::with_dmabuf`](crate::Verbs::with_dmabuf) enables that.
///
/// Both methods run under the buffer's reservation lock, so they must not access user memory.
pub trait Operations<T: Driver>: Sized {
    /// Registers the `bytes` that `segments` add up to. They stay mapped until [`Self::revoke`].
    fn register(
        pd: &T::Pd,
        iova: u64,
        bytes: u64,
        access: Access,
        segments: impl Iterator<Item = Segment>,
    ) -> Result<impl PinInit<Self, Error>>;

    /// Ends the device's access to the buffer, but keeps the keys from other regions.
    ///
    /// This is called once: when the exporter wants the buffer back, or else just before the region
    /// is dropped. It takes the place of [`deregister`](crate::mr::Operations::deregister).
    fn revoke(&self);
}

/// A region's hold on a dma-buf. Dropping it revokes the region.
///
/// # Invariants
///
/// The umem is live, and its device is registered.
pub(crate) struct Attachment(NonNull<bindings::ib_umem_dmabuf>);

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: By the invariant the umem is live. It starts with its `ib_umem`.
        unsafe { bindings::ib_umem_release(self.0.as_ptr().cast()) };
    }
}

pub(crate) const fn install<T: HasMr<Mr: Operations<T>>>(ops: &mut bindings::ib_device_ops) {
    ops.reg_user_mr_dmabuf = Some(register::<T>);
}

/// # Safety
///
/// Only the core calls this, as `reg_user_mr_dmabuf` of a device registered for `T`.
unsafe extern "C" fn register<T: HasMr<Mr: Operations<T>>>(
    pd: *mut bindings::ib_pd,
    offset: u64,
    bytes: u64,
    iova: u64,
    fd: c_int,
    access: c_int,
    dma_handle: *mut bindings::ib_dmah,
    _: *mut bindings::uverbs_attr_bundle,
) -> *mut bindings::ib_mr {
    // SAFETY: The core passes a live domain of our device, whose parent does not change.
    let (data, device, dma_device) = unsafe {
        (
            PdObject::<T>::data(pd),
            (*pd).device,
            (*(*pd).device).dma_device,
        )
    };
    let attach = || {
        if !dma_handle.is_null() || dma_device.is_null() {
            return Err(EOPNOTSUPP);
        }
        if bytes == 0 {
            return Err(EINVAL);
        }
        let (offset, length) = (offset.try_into()?, bytes.try_into()?);
        // SAFETY: The device is registered and does DMA, and the function checks the rest.
        let umem = from_err_ptr(unsafe {
            bindings::ib_umem_dmabuf_get_pinned_revocable_and_lock(
                device, offset, length, fd, access,
            )
        })?;
        // INVARIANT: The attachment ends in this call or with the region, so before the device.
        let mut attachment = Some(Attachment(NonNull::new(umem).ok_or(ENOMEM)?));
        // SAFETY: The umem came locked. The guard is dropped before the attachment can be.
        let _locked = ScopeGuard::new(|| unsafe { bindings::ib_umem_dmabuf_revoke_unlock(umem) });
        // SAFETY: The umem is mapped, and cannot be revoked while it is locked. The driver's use of
        // the iterator ends within `make`.
        let segments = unsafe { segments_of(umem.cast()) };
        let access = Access(access as u32);
        let create = || <T::Mr as Operations<T>>::register(data, iova, bytes, access, segments);
        let backing = || attachment.take().map_or(Backing::Own, Backing::Dmabuf);
        let mr = make::<T, _>((iova, bytes), create, backing)?;
        // SAFETY: The umem is locked. The region drops the attachment, which makes the last call of
        // `revoke`, before its data.
        unsafe { bindings::ib_umem_dmabuf_set_revoke_locked(umem, Some(revoke::<T>), mr.cast()) };
        Ok(mr)
    };
    attach().unwrap_or_else(Error::to_ptr)
}

/// # Safety
///
/// `mr` is a region of a device registered for `T`, whose data has not been dropped.
unsafe extern "C" fn revoke<T: HasMr<Mr: Operations<T>>>(mr: *mut c_void) {
    // SAFETY: The caller vouches for the region.
    unsafe { MrObject::<T>::data(mr.cast()) }.revoke();
}

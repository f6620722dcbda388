// SPDX-License-Identifier: GPL-2.0

//! Registering a device with the core.

use crate::{
    bindings,
    event::{Backlog, DeviceEvents, Keeper},
    object::Object,
    odp::Pager,
    port::LinkLayer,
    roce::Notifier,
    stats::Descriptions,
    Driver,
};
use core::{marker::PhantomData, num::NonZero, ptr::NonNull};
use kernel::{
    device::{Bound, Device},
    devres,
    error::to_result,
    new_mutex,
    prelude::*,
    sync::Mutex,
};

/// What never changes about a device.
#[derive(Clone, Copy)]
pub struct Config {
    /// The driver's name. The core appends the lowest free number to name the device.
    pub name: &'static CStr,
    /// The device's GUID.
    pub node_guid: u64,
    /// The node's first description.
    pub description: crate::device::Description,
    /// How many ports the device has.
    pub ports: NonZero<u8>,
    /// What they speak.
    pub link_layer: LinkLayer,
    /// How many interrupt vectors a CQ may choose from.
    pub completion_vectors: NonZero<u8>,
    /// The length of each port's P_Key table.
    pub pkeys: u16,
    /// The length of each port's GID table.
    pub gids: u16,
}

/// What every callback can reach from the core's device.
#[pin_data]
pub(crate) struct Shared<T> {
    pub(crate) config: Config,
    pub(crate) counters: Descriptions,
    /// For a driver with on-demand paging.
    pub(crate) pager: Option<Pager>,
    #[pin]
    pub(crate) description_lock: Mutex<()>,
    #[pin]
    pub(crate) driver: T,
}

type DeviceObject<T> = Object<bindings::ib_device, Shared<T>, Keeper<bindings::ib_device, Backlog>>;

/// # Safety
///
/// `device` belongs to a [`Registration`] for `T`, which lasts for `'a`. That is so for the device
/// of any callback, during the callback.
pub(crate) unsafe fn shared_of<'a, T>(device: *const bindings::ib_device) -> &'a Shared<T> {
    // SAFETY: A registration initializes its object before the core sees it.
    unsafe { DeviceObject::data(device) }
}

/// # Safety
///
/// As for [`shared_of`].
pub(crate) unsafe fn driver_of<'a, T>(device: *const bindings::ib_device) -> &'a T {
    // SAFETY: The contract is the same.
    &unsafe { shared_of(device) }.driver
}

/// Owns the memory of a device that is not, or no longer, registered.
struct Allocation(NonNull<bindings::ib_device>);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: The device came from `_ib_alloc_device` and is not registered.
        unsafe { bindings::ib_dealloc_device(self.0.as_ptr()) };
    }
}

/// A device that is registered with the core.
///
/// Dropping it destroys every object of the device, those of processes that are still running
/// included, waits for the page faults that have begun, and then drops the driver's `T`.
///
/// # Invariants
///
/// `device` is registered, and is an initialized `DeviceObject<T>`.
pub struct Registration<'a, T: Driver + 'a> {
    device: Allocation,
    notifier: Option<Notifier>,
    _parent: PhantomData<&'a Device<Bound>>,
    /// Owns a `T` that callbacks write through, so it must not be covariant.
    _driver: PhantomData<(T, fn(T))>,
}

// SAFETY: `T` is `Send`, and a device may be unregistered from any thread.
unsafe impl<T: Driver> Send for Registration<'_, T> {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl<T: Driver> Sync for Registration<'_, T> {}

impl<'a, T: Driver + 'a> Registration<'a, T> {
    /// Registers a device that does DMA as `parent`, unless that is on a bus without DMA. Verbs are
    /// called before this returns.
    ///
    /// `driver` gets the handle for the device's events. The caller must not hold the RTNL, here or
    /// when it drops the registration.
    ///
    /// # Safety
    ///
    /// The registration must be dropped, not leaked: the core would go on calling into what it
    /// borrows.
    pub unsafe fn new<I: PinInit<T, Error>>(
        parent: &'a Device<Bound>,
        config: Config,
        driver: impl FnOnce(DeviceEvents) -> I,
    ) -> Result<Self> {
        let name = kernel::str::CString::try_from_fmt(fmt!("{}%d", config.name))?;
        // The core uses the name as a format string.
        if config.name.to_bytes().contains(&b'%') {
            return Err(EINVAL);
        }
        let netdev_event = match config.link_layer {
            LinkLayer::Infiniband => None,
            LinkLayer::Roce => Some(T::VERBS.netdev_event.ok_or(EINVAL)?),
        };

        // SAFETY: The size covers an `ib_device`, and the initial namespace always exists.
        let raw = unsafe {
            bindings::_ib_alloc_device(DeviceObject::<T>::SIZE, &raw mut bindings::init_net)
        };
        let device = Allocation(NonNull::new(raw).ok_or(ENOMEM)?);
        let parent = crate::support::raw_device(parent);
        // SAFETY: The device is ours alone until it is registered.
        unsafe { describe::<T>(raw, parent, &config) };

        let keeper = Keeper::new(raw, Backlog::new(config.ports.get())?)?;
        let events = DeviceEvents(keeper.0.clone());
        let driver = driver(events.clone());
        let shared = try_pin_init!(Shared {
            config,
            counters: Descriptions::new::<T>()?,
            pager: T::VERBS.odp.map(|_| Pager::new()).transpose()?,
            description_lock <- new_mutex!(()),
            driver <- driver,
        });
        // SAFETY: The allocation has the object's size, and outlives it in both ways out.
        unsafe { DeviceObject::init(raw, keeper, shared) }?;

        // SAFETY: `parent` is valid, and its bus set this field before it bound a driver.
        let dma_device = match unsafe { (*parent).dma_parms }.is_null() {
            true => core::ptr::null_mut(),
            false => parent,
        };
        // SAFETY: The device is fully described, and `parent` is bound for as long as it exists.
        let status = unsafe { bindings::ib_register_device(raw, name.as_char_ptr(), dma_device) };
        if let Err(error) = to_result(status) {
            // SAFETY: The core has undone the registration, and with no interface bound it adds no
            // GID, so no callback can run.
            unsafe { DeviceObject::<T>::drop_in_place(raw) };
            return Err(error);
        }
        // SAFETY: The device is registered, and the gate is closed before it is unregistered.
        unsafe { DeviceObject::<T>::state(raw).open() };
        events.catch_up();
        // INVARIANT: Established just above.
        let mut this = Self {
            device,
            notifier: None,
            _parent: PhantomData,
            _driver: PhantomData,
        };
        if let Some(callback) = netdev_event {
            // SAFETY: The callback is `T`'s, the device is registered, and `drop` ends the notifier
            // before the object.
            this.notifier = Some(unsafe { Notifier::new(raw, callback) }?);
        }
        Ok(this)
    }
}

impl<T: Driver> Drop for Registration<'_, T> {
    fn drop(&mut self) {
        let raw = self.device.0.as_ptr();
        // SAFETY: By the invariant the object is initialized and registered. Events stop first,
        // since unregistering flushes those that are queued only once. It returns when every
        // object is destroyed and the core makes no more callbacks. Until then the notifier must go
        // on releasing interfaces that are removed.
        unsafe {
            DeviceObject::<T>::state(raw).close();
            bindings::ib_unregister_device(raw);
            self.notifier = None;
            DeviceObject::<T>::drop_in_place(raw);
        }
    }
}

/// Registers a device until `parent` is unbound, as [`Registration::new`] does. This is for drivers
/// that borrow nothing.
pub fn register<T: Driver + 'static, I: PinInit<T, Error>>(
    parent: &Device<Bound>,
    config: Config,
    driver: impl FnOnce(DeviceEvents) -> I,
) -> Result {
    // SAFETY: The reference goes only into the registration, which is dropped during the unbinding
    // at the latest.
    let bound: &'static Device<Bound> = unsafe { &*core::ptr::from_ref(parent) };
    // SAFETY: devres drops the registration, at once if it cannot keep it.
    let registration = unsafe { Registration::new(bound, config, driver) }?;
    devres::register(parent, registration, GFP_KERNEL)
}

/// Fills in the core's part of a new device.
///
/// # Safety
///
/// `device` is fresh from `_ib_alloc_device`, and nothing else uses it.
unsafe fn describe<T: Driver>(
    device: *mut bindings::ib_device,
    parent: *mut bindings::device,
    config: &Config,
) {
    // Consumers call `post_srq_recv` on any SRQ that they could create.
    const {
        let ops = T::VERBS.ops;
        assert!(ops.post_send.is_none() || ops.create_srq.is_none() || ops.post_srq_recv.is_some());
    }
    let ops = bindings::ib_device_ops {
        owner: kernel::module::this_module::<T::OwnerModule>().as_ptr(),
        driver_id: T::ID.0,
        uverbs_abi_ver: T::USER_ABI_VERSION,
        ..T::VERBS.ops
    };
    // SAFETY: The caller gives us the device to ourselves, and the core copies `ops`.
    unsafe {
        bindings::ib_set_device_ops(device, &ops);
        (*bindings::rdma_helper_device_of(device)).parent = parent;
        (*device).node_type = bindings::RDMA_NODE_IB_CA as u8;
        (*device).node_guid = config.node_guid.to_be();
        (*device).node_desc = config.description;
        (*device).phys_port_cnt = config.ports.get().into();
        (*device).num_comp_vectors = config.completion_vectors.get().into();
        (*device).set_use_cq_dim(ops.modify_cq.is_some().into());
        if ops.alloc_dm.is_some() {
            (*device).driver_def = bindings::rdma_helper_dm_definitions();
        }
    }
}

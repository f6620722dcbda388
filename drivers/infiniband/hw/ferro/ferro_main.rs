// SPDX-License-Identifier: GPL-2.0

//! The driver of the Ferro host channel adapter, for InfiniBand and RoCEv2.
//!
//! # Lock order
//!
//! 1. An object's mutex: a QP's modification, a ring that may be resized, a region's memory, and
//!    in the abstraction the node's description. Or the RTNL, and then the core's GID table.
//!    Or `mmap_lock` and reclaim, and then the abstraction's mutex of a region that is paged on
//!    demand. So nothing below is held while memory is allocated.
//! 2. A command's tag, or the mutex of the table of users' CQs.
//! 3. The mutex that is held while the device is being stopped.
//! 4. An object's event gate, in the abstraction. Consumers' handlers run under it.
//! 5. A kernel CQ's spinlock.
//! 6. A kernel work queue's spinlock.
//!
//! The spinlocks of the command queue and of the table of listeners are never held together with 4,
//! 5 or 6. No lock is held while user memory is copied or pinned, since a program can stall a page
//! fault for ever.

#![crate_name = "ferro"]

mod ah;
mod commands;
#[cfg(CONFIG_INFINIBAND_FERRO_KUNIT_TEST)]
mod consumer_tests;
mod context;
mod control;
mod counter_set;
mod cq;
#[cfg(CONFIG_DEBUG_FS)]
mod debugfs;
mod device;
mod dm;
mod dma;
mod domain;
mod events;
mod hca;
mod health;
mod kernel_verbs;
mod listeners;
mod mr;
mod numbering;
mod qp;
mod registers;
mod roce;
mod srq;
mod user_cqs;
mod user_ring;

use core::num::NonZero;
use ferro_abi::registers::{DEVICE_ID, VENDOR_ID};
use hca::Hca;
use kernel::{
    device::{Bound, Core},
    dma::{Device as _, DmaMask},
    irq, pci,
    prelude::*,
    sync::Arc,
};
use rdma::{port::LinkLayer, support::Periodic};

/// Everything that lasts while a device is bound, in the order in which it is torn down.
struct Binding<'a> {
    #[cfg(CONFIG_DEBUG_FS)]
    _debugfs: rdma::support::Controls<debugfs::Files<'a>>,
    /// Unregistering unpins the rings, so this comes first.
    _user_cqs: user_cqs::FailOnDrop<'a>,
    /// Unregistering destroys objects and drains queues, which needs all that follows.
    _registration: rdma::Registration<'a, device::Ferro<'a>>,
    _health: Pin<KBox<Periodic<health::Monitor<'a>>>>,
    _interrupts: Interrupts<'a>,
}

/// A handler for each event queue.
struct Interrupts<'a> {
    /// Borrows from `_vectors`, so it is dropped first.
    _handlers: KVec<Pin<KBox<irq::Registration<'a, events::Vector<'a>>>>>,
    _vectors: KBox<pci::IrqVectorRegistration<'a>>,
}

impl<'a> Interrupts<'a> {
    /// # Safety
    ///
    /// The result must be dropped, not leaked.
    unsafe fn request(device: &'a pci::Device<Bound>, hca: &Arc<Hca<'a>>) -> Result<Self> {
        let count = hca.info.event_queues.into();
        let types = pci::IrqTypes::default().with(pci::IrqType::MsiX);
        let vectors = KBox::new(device.alloc_irq_vectors(count, count, types)?, GFP_KERNEL)?;
        // SAFETY: The box does not move its contents, and outlives the handlers, both in `Self`
        // and as a local.
        let borrowed: &'a pci::IrqVectorRegistration<'a> =
            unsafe { &*core::ptr::from_ref(&*vectors) };
        let mut handlers = KVec::new();
        for number in 0..count {
            let request = borrowed.index(number as usize)?.into();
            let handler = Ok(events::Vector::new(hca.clone(), number));
            // SAFETY: The caller does not leak the registration.
            let handler = unsafe {
                irq::Registration::new(request, irq::Flags::TRIGGER_NONE, c"ferro", handler)
            };
            handlers.push(KBox::pin_init(handler, GFP_KERNEL)?, GFP_KERNEL)?;
        }
        Ok(Self {
            _handlers: handlers,
            _vectors: vectors,
        })
    }
}

struct FerroDriver;

const VENDOR: pci::Vendor = pci::Vendor::REDHAT_QUMRANET;
static_assert!(VENDOR.as_raw() == VENDOR_ID);

kernel::pci_device_table!(
    PCI_TABLE,
    (),
    [(pci::DeviceId::from_id(VENDOR, DEVICE_ID as u32), ())]
);

impl pci::Driver for FerroDriver {
    type IdInfo = ();
    type Data<'bound> = Binding<'bound>;

    const ID_TABLE: pci::IdTable<()> = &PCI_TABLE;

    fn probe<'bound>(
        device: &'bound pci::Device<Core<'_>>,
        _: Option<&'bound ()>,
    ) -> impl PinInit<Binding<'bound>, Error> + 'bound {
        device.enable_device_mem()?;
        // SAFETY: Nothing maps memory for the device yet.
        unsafe {
            device.dma_set_mask_and_coherent(DmaMask::new::<64>())?;
            device.dma_set_max_seg_size(1 << 31);
        }
        let registers = registers::Registers::reset(device)?;
        device.set_master();
        let hca = Hca::start(device, registers)?;

        let config = rdma::Config {
            name: c"ferro",
            node_guid: hca.info.node_guid,
            description: ferro_abi::port::DEFAULT_DESCRIPTION,
            ports: NonZero::new(hca.info.ports).ok_or(ENODEV)?,
            link_layer: match hca.is_roce() {
                true => LinkLayer::Roce,
                false => LinkLayer::Infiniband,
            },
            completion_vectors: NonZero::new(hca.completion_vectors()).ok_or(ENODEV)?,
            pkeys: hca.info.pkeys,
            gids: hca.info.gids,
        };
        let driver = |events| {
            hca.device_events.populate(events);
            Ok(device::Ferro(hca.clone()))
        };
        // SAFETY: Each of these is dropped on failure, and otherwise ends up in the binding, which
        // the driver core drops before the device is unbound.
        unsafe {
            let _interrupts = Interrupts::request(device, &hca)?;
            let _health = KBox::pin_init(
                Periodic::start(health::Monitor::new(hca.clone())),
                GFP_KERNEL,
            )?;
            let _registration = rdma::Registration::new(device.as_ref(), config, driver)?;
            Ok(Binding {
                #[cfg(CONFIG_DEBUG_FS)]
                _debugfs: debugfs::Files::create(&hca)?,
                _user_cqs: user_cqs::FailOnDrop(hca),
                _registration,
                _health,
                _interrupts,
            })
        }
    }
}

kernel::module_pci_driver! {
    type: FerroDriver,
    name: "ferro",
    description: "Ferro InfiniBand and RoCE HCA driver",
    license: "GPL v2",
}

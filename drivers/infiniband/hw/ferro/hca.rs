// SPDX-License-Identifier: GPL-2.0

//! The state of one adapter, and ownership of the objects that it holds.

use crate::{
    control::Control, events::EventQueue, listeners::Listeners, registers::Registers,
    user_cqs::UserCqs,
};
use ferro_abi::command::{
    Allocate, Command, Created, Destroy, DeviceInfo, Features, ObjectKind, QueryDevice, QueryPort,
};
use ferro_abi::{memory::Extent, port::Mac};
use kernel::{
    device::Bound,
    pci,
    prelude::*,
    sync::{atomic::Atomic, Arc, SetOnce},
};
use rdma::event::DeviceEvents;

/// An adapter that is running, or has died.
pub(crate) struct Hca<'a> {
    /// Dropping this stops the device, so it comes before the event queues' memory.
    pub(crate) control: Pin<KBox<Control<'a>>>,
    pub(crate) info: DeviceInfo,
    /// On RoCE, the permanent addresses of the ports' network interfaces.
    pub(crate) port_macs: KVec<Mac>,
    pub(crate) event_queues: KVec<EventQueue>,
    pub(crate) listeners: Pin<KBox<Listeners>>,
    pub(crate) user_cqs: Pin<KBox<UserCqs<'a>>>,
    pub(crate) device_events: SetOnce<DeviceEvents>,
    /// Set when a kernel queue of a dead device has new work to flush.
    pub(crate) flush_wanted: Atomic<bool>,
    /// Set when a page fault could not be handed to a worker.
    pub(crate) replay_wanted: Atomic<bool>,
    pub(crate) address_handles: Atomic<u32>,
}

impl<'a> Hca<'a> {
    /// Starts the command queue and the event queues.
    pub(crate) fn start(
        device: &'a pci::Device<Bound>,
        registers: Registers<'a>,
    ) -> Result<Arc<Self>> {
        let control = KBox::pin_init(Control::new(device, registers), GFP_KERNEL)?;
        control.enable()?;
        let info = control.run(QueryDevice::default())?;
        let missing = Features::BASIC.without(info.features);
        if !missing.is_empty() {
            dev_err!(
                device,
                "the device is too old: it lacks features {:#x}\n",
                missing.0
            );
            return Err(ENODEV);
        }
        control.registers().check_doorbell_stride()?;
        control.enable_shadow_doorbell()?;
        let mut port_macs = KVec::new();
        for port in (1..=info.ports).filter(|_| info.tables().is_roce) {
            let query = QueryPort {
                port,
                ..Default::default()
            };
            port_macs.push(control.run(query)?.mac, GFP_KERNEL)?;
        }
        let mut event_queues = KVec::new();
        for number in 0..info.event_queues.into() {
            event_queues.push(EventQueue::new(device, number)?, GFP_KERNEL)?;
        }
        let hca = Self {
            control,
            info,
            port_macs,
            event_queues,
            listeners: KBox::pin_init(Listeners::new(), GFP_KERNEL)?,
            user_cqs: KBox::pin_init(UserCqs::new(), GFP_KERNEL)?,
            device_events: SetOnce::new(),
            flush_wanted: Atomic::new(false),
            replay_wanted: Atomic::new(false),
            address_handles: Atomic::new(0),
        };
        let hca = Arc::new(hca, GFP_KERNEL)?;
        for (number, queue) in (0..).zip(&hca.event_queues) {
            queue.start(&hca.control, number)?;
        }
        Ok(hca)
    }

    pub(crate) fn is_roce(&self) -> bool {
        self.info.tables().is_roce
    }

    /// Every event queue but the first is one.
    pub(crate) fn completion_vectors(&self) -> u8 {
        self.info.event_queues.saturating_sub(1)
    }
}

/// Owns an object in the device. Once it is dropped the device keeps off the object's memory, so
/// it is declared before that memory wherever both are fields, and after it as a local.
pub(crate) struct Handle<'a> {
    pub(crate) hca: Arc<Hca<'a>>,
    pub(crate) number: u32,
    kind: ObjectKind,
    destroyed: Atomic<bool>,
}

impl<'a> Handle<'a> {
    pub(crate) fn create(
        hca: &Arc<Hca<'a>>,
        kind: ObjectKind,
        command: impl Command<Reply = Created>,
        buffer: impl Iterator<Item = Extent>,
    ) -> Result<Self> {
        let number = hca.control.run_with(command, buffer)?.number;
        Ok(Self {
            hca: hca.clone(),
            number,
            kind,
            destroyed: Atomic::new(false),
        })
    }

    /// Creates an object that is nothing but a number.
    pub(crate) fn allocate(hca: &Arc<Hca<'a>>, kind: ObjectKind) -> Result<Self> {
        Self::create(
            hca,
            kind,
            Allocate {
                kind: kind as u8,
                ..Default::default()
            },
            core::iter::empty(),
        )
    }

    /// Destroys the object ahead of the drop, unless it is a region with a window bound to it.
    pub(crate) fn destroy_unless_busy(&self) -> Result {
        use kernel::sync::atomic::Relaxed;

        if self.destroyed.load(Relaxed) {
            return Ok(());
        }
        match self.hca.control.run(Destroy {
            number: self.number,
            kind: self.kind as u8,
            ..Default::default()
        }) {
            Ok(_) => {}
            Err(EBUSY) if self.kind == ObjectKind::Region => return Err(EBUSY),
            Err(error) => self.abandon(error),
        }
        self.destroyed.store(true, Relaxed);
        Ok(())
    }

    /// Runs a command on the object that nobody could try again, and stops a device that refuses.
    pub(crate) fn insist<C: Command>(&self, command: C) {
        if let Err(error) = self.hca.control.run(command) {
            let (opcode, kind, number) = (C::OPCODE, self.kind, self.number);
            self.hca.control.give_up(fmt!(
                "it refused {:?} for {:?} {}: {:?}",
                opcode,
                kind,
                number,
                error
            ));
        }
    }

    /// The object's memory is about to be reused, so a device that keeps the object must stop.
    fn abandon(&self, error: Error) {
        self.hca.control.give_up(fmt!(
            "it did not destroy {:?} {}: {:?}",
            self.kind,
            self.number,
            error
        ));
    }
}

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.destroy_unless_busy() {
            self.abandon(error);
        }
    }
}

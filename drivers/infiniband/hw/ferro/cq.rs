// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use crate::{
    device::Ferro,
    hca::Handle,
    kernel_verbs::KernelCq,
    listeners::{Listener, Subscription},
    user_cqs::CqRing,
    user_ring::{extents, UserRing},
};
use ferro_abi::{
    command::{self, CreateCq, ModerateCq, ObjectKind, ResizeCq},
    completion::COMPLETION_RING,
    event::ASYNC_EVENT_QUEUE,
    ring::Ring,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma::{
    cq::{CqFlags, CqInit},
    udata::Udata,
};

/// A CQ has either a user's ring or the kernel's.
#[pin_data]
pub(crate) struct Cq<'a> {
    pub(crate) handle: Handle<'a>,
    _subscription: Subscription<'a>,
    #[pin]
    user: Mutex<Option<CqRing<'a>>>,
    kernel: Option<Arc<KernelCq>>,
}

impl Cq<'_> {
    pub(crate) fn in_kernel(&self) -> Result<&Arc<KernelCq>> {
        self.kernel.as_ref().ok_or(EINVAL)
    }
}

#[vtable]
impl<'a> rdma::cq::Operations<Ferro<'a>> for Cq<'a> {
    fn create(
        driver: &Ferro<'a>,
        init: CqInit,
        udata: Option<&Udata<'_, Ferro<'a>>>,
    ) -> Result<impl PinInit<Self, Error>> {
        let hca = &driver.0;
        if !CqFlags::TIMESTAMPS.contains(init.flags) {
            return Err(EOPNOTSUPP);
        }
        if init.vector >= hca.completion_vectors().into() {
            return Err(EINVAL);
        }
        let subscription = Subscription::new(
            hca,
            Listener::Cq {
                events: init.events,
                in_kernel: udata.is_none(),
            },
        )?;
        let describe = |ring: Ring| CreateCq {
            cookie: subscription.cookie,
            ring: ring.shape(),
            event_queue: ASYNC_EVENT_QUEUE + 1 + init.vector,
            flags: command::CqFlags::TIMESTAMPS.when(init.flags.contains(CqFlags::TIMESTAMPS)),
            ..Default::default()
        };
        let (handle, user, kernel) = match udata {
            Some(udata) => {
                let ring = UserRing::from_request(hca, udata, COMPLETION_RING, init.entries)?;
                let ring = CqRing::new(hca, ring)?;
                udata.reply(&())?;
                let handle = Handle::create(
                    hca,
                    ObjectKind::Cq,
                    describe(ring.geometry),
                    extents(&ring.memory),
                )?;
                (handle, Some(ring), None)
            }
            None => {
                let geometry = Ring::for_completions(init.entries).ok_or(EINVAL)?;
                let cq = KernelCq::new(hca.control.device, geometry)?;
                let handle =
                    Handle::create(hca, ObjectKind::Cq, describe(geometry), cq.ring.extents())?;
                (handle, None, Some(cq))
            }
        };
        Ok(try_pin_init!(Self {
            handle,
            _subscription: subscription,
            user <- new_mutex!(user),
            kernel,
        }))
    }

    fn capacity(&self) -> u32 {
        let kernel = self.kernel.as_ref().map(|cq| cq.ring.geometry);
        kernel
            .or(self.user.lock().as_ref().map(|ring| ring.geometry))
            .map_or(0, Ring::depth)
    }

    fn resize(&self, entries: u32, udata: &Udata<'_, Ferro<'a>>) -> Result {
        let ring = UserRing::from_request(&self.handle.hca, udata, COMPLETION_RING, entries)?;
        let ring = CqRing::new(&self.handle.hca, ring)?;
        udata.reply(&())?;
        let mut current = self.user.lock();
        let command = ResizeCq {
            cq: self.handle.number,
            ring: ring.geometry.shape(),
            ..Default::default()
        };
        self.handle
            .hca
            .control
            .run_with(command, extents(&ring.memory))?;
        *current = Some(ring);
        Ok(())
    }

    fn moderate(&self, count: u16, period: u16) -> Result {
        let command = ModerateCq {
            cq: self.handle.number,
            count,
            period,
            reserved: [],
        };
        self.handle.hca.control.run(command).map(drop)
    }
}

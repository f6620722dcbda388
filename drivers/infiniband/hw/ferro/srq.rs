// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues, plain and XRC.

use crate::{
    device::Ferro,
    hca::Handle,
    kernel_verbs::SharedQueue,
    listeners::{Listener, Subscription},
    user_ring::{extents, UserRing},
};
use ferro_abi::{
    command::{CreateSrq, ModifySrq, ObjectKind, QuerySrq, SrqChanges, NO_OBJECT},
    ring::Ring,
    user::SrqReply,
    work::RECEIVE_RING,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma::{srq::SrqInit, udata::Udata};

/// An SRQ has either a user's ring or the kernel's.
#[pin_data]
pub(crate) struct Srq<'a> {
    pub(crate) handle: Handle<'a>,
    _subscription: Subscription<'a>,
    #[pin]
    user: Mutex<Option<UserRing<'a>>>,
    kernel: Option<Arc<SharedQueue>>,
}

impl Srq<'_> {
    pub(crate) fn in_kernel(&self) -> Result<&Arc<SharedQueue>> {
        self.kernel.as_ref().ok_or(EINVAL)
    }
}

#[vtable]
impl<'a> rdma::srq::Operations<Ferro<'a>> for Srq<'a> {
    fn create(
        init: SrqInit<'_, Ferro<'a>>,
        udata: Option<&Udata<'_, Ferro<'a>>>,
    ) -> Result<impl PinInit<Self, Error>> {
        let hca = &init.pd.0.hca;
        let subscription = Subscription::new(hca, Listener::Srq(init.events))?;
        let describe = |ring: Ring| CreateSrq {
            cookie: subscription.cookie,
            ring: ring.shape(),
            pd: init.pd.0.number,
            xrcd: init
                .xrc
                .as_ref()
                .map_or(NO_OBJECT, |(xrcd, _)| xrcd.0.number),
            cq: init
                .xrc
                .as_ref()
                .map_or(NO_OBJECT, |(_, cq)| cq.handle.number),
            ..Default::default()
        };
        let (handle, user, kernel) = match udata {
            Some(udata) => {
                let ring = UserRing::from_request(hca, udata, RECEIVE_RING, init.requests)?;
                if ring.geometry.receive_sges() < init.sges {
                    return Err(EINVAL);
                }
                let handle = Handle::create(
                    hca,
                    ObjectKind::Srq,
                    describe(ring.geometry),
                    extents(&ring.memory),
                )?;
                udata.reply(&SrqReply {
                    number: handle.number,
                    ..Default::default()
                })?;
                (handle, Some(ring), None)
            }
            // The kernel's verbs have no way to create the other end of XRC.
            None if init.xrc.is_some() => return Err(EOPNOTSUPP),
            None => {
                let geometry = Ring::for_receives(init.requests, init.sges).ok_or(EINVAL)?;
                let queue = SharedQueue::new(hca.control.device, geometry)?;
                let handle = Handle::create(
                    hca,
                    ObjectKind::Srq,
                    describe(geometry),
                    queue.ring.extents(),
                )?;
                (handle, None, Some(queue))
            }
        };
        Ok(try_pin_init!(Self {
            handle,
            _subscription: subscription,
            user <- new_mutex!(user),
            kernel,
        }))
    }

    fn number(&self) -> u32 {
        self.handle.number
    }

    fn capacity(&self) -> (u32, u32) {
        let kernel = self.kernel.as_ref().map(|queue| queue.ring.geometry);
        let geometry = kernel.or(self.user.lock().as_ref().map(|ring| ring.geometry));
        geometry.map_or((0, 0), |ring| (ring.depth(), ring.receive_sges()))
    }

    fn limit(&self) -> Result<u32> {
        Ok(self
            .handle
            .hca
            .control
            .run(QuerySrq {
                srq: self.handle.number,
                ..Default::default()
            })?
            .limit)
    }

    fn modify(
        &self,
        requests: Option<u32>,
        limit: Option<u32>,
        udata: Option<&Udata<'_, Ferro<'a>>>,
    ) -> Result {
        // Moving a kernel ring would mean holding off posts, which cannot sleep, across a command.
        let ring = requests
            .map(|requests| {
                UserRing::from_request(
                    &self.handle.hca,
                    udata.ok_or(EOPNOTSUPP)?,
                    RECEIVE_RING,
                    requests,
                )
            })
            .transpose()?;
        udata.map(|udata| udata.reply(&())).transpose()?;
        let command = ModifySrq {
            srq: self.handle.number,
            changes: SrqChanges::RING.when(ring.is_some())
                | SrqChanges::LIMIT.when(limit.is_some()),
            ring: ring
                .as_ref()
                .map(|ring| ring.geometry.shape())
                .unwrap_or_default(),
            limit: limit.unwrap_or(0),
            ..Default::default()
        };
        let mut current = self.user.lock();
        self.handle
            .hca
            .control
            .run_with(command, ring.iter().flat_map(|ring| extents(&ring.memory)))?;
        if ring.is_some() {
            *current = ring;
        }
        Ok(())
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

mod attributes;
mod create;
mod modify;
mod validate;

use crate::{
    device::Ferro,
    hca::Handle,
    kernel_verbs::{Attachment, KernelQp},
    listeners::Subscription,
};
use ferro_abi::{
    command::Multicast,
    qp::{QpRings, QpType},
    ring::Ring,
};
use kernel::{
    prelude::*,
    sync::{atomic::Release, Mutex},
};
use rdma::{
    port::Gid,
    qp::{Capacity, Modification, QpAttributes, QpInit},
    restrack::Details,
    udata::Udata,
    umem::Umem,
};

/// Where a QP's rings are.
enum Queues<'a> {
    /// An XRC target has none.
    None,
    User {
        _memory: Umem<'a>,
    },
    Kernel(Attachment),
}

#[pin_data]
pub(crate) struct Qp<'a> {
    pub(crate) handle: Handle<'a>,
    _subscription: Subscription<'a>,
    queues: Queues<'a>,
    qp_type: QpType,
    rings: QpRings,
    /// Held throughout a modification.
    #[pin]
    history: Mutex<modify::History>,
}

fn capacity_of(rings: QpRings) -> Capacity {
    Capacity {
        max_send_wr: rings.send.map_or(0, Ring::depth),
        max_send_sge: rings.send.map_or(0, Ring::send_sges),
        max_inline_data: rings.send.map_or(0, Ring::inline_bytes),
        max_recv_wr: rings.receive.map_or(0, Ring::depth),
        max_recv_sge: rings.receive.map_or(0, Ring::receive_sges),
    }
}

impl Qp<'_> {
    /// Runs `post`, which says whether the device needs a doorbell, and how the posting went.
    pub(crate) fn post(&self, post: impl FnOnce(&KernelQp) -> (bool, Result)) -> Result {
        let Queues::Kernel(attachment) = &self.queues else {
            return Err(EINVAL);
        };
        let hca = &self.handle.hca;
        let (needs_doorbell, result) = post(&attachment.qp);
        if hca.control.is_dead() {
            hca.flush_wanted.store(true, Release);
        } else if needs_doorbell {
            hca.control.registers().ring_qp(self.handle.number);
        }
        result
    }

    fn set_membership(&self, gid: Gid, lid: u16, attach: bool) -> Result {
        let control = &self.handle.hca.control;
        let command = Multicast {
            qp: self.handle.number,
            gid,
            lid,
            attach: attach.into(),
            ..Default::default()
        };
        // uverbs checks its users' memberships, but a kernel consumer may name one that it lacks.
        let may_be_mistaken = matches!(self.queues, Queues::Kernel(_));
        match control.run(command) {
            Err(EINVAL) if may_be_mistaken => Err(EINVAL),
            // The core never tries again, and will not destroy a QP that it believes to be
            // attached.
            Err(error) if !attach => {
                let number = self.handle.number;
                control.give_up(fmt!("it did not detach QP {}: {:?}", number, error));
                Ok(())
            }
            result => result.map(drop),
        }
    }
}

#[vtable]
impl<'a> rdma::qp::Operations<Ferro<'a>> for Qp<'a> {
    fn create(
        driver: &Ferro<'a>,
        init: QpInit<'_, Ferro<'a>>,
        udata: Option<&Udata<'_, Ferro<'a>>>,
    ) -> Result<impl PinInit<Self, Error>> {
        create::create(&driver.0, init, udata)
    }

    fn number(&self) -> u32 {
        self.handle.number
    }

    fn capacity(&self) -> Capacity {
        capacity_of(self.rings)
    }

    fn modify(&self, request: &Modification<'_, Ferro<'a>>) -> Result {
        self.validate_and_apply(request)
    }

    fn query(&self) -> Result<QpAttributes> {
        self.attributes()
            .map(|current| attributes::from_device(&current, self.handle.hca.is_roce()))
    }

    fn attach_multicast(&self, gid: Gid, lid: u16) -> Result {
        self.set_membership(gid, lid, true)
    }

    fn detach_multicast(&self, gid: Gid, lid: u16) -> Result {
        self.set_membership(gid, lid, false)
    }

    fn describe(&self, details: &Details) -> Result {
        let attempt = self.history.lock().last_attempt;
        attempt.map_or(Ok(()), |attempt| attempt.describe(details))
    }
}

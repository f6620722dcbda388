// SPDX-License-Identifier: GPL-2.0

//! Creating a queue pair.

use super::{capacity_of, modify::History, Qp, Queues};
use crate::{
    context::read_request,
    device::Ferro,
    hca::{Handle, Hca},
    kernel_verbs::{Attachment, KernelQp},
    listeners::{Listener, Subscription},
    user_ring::{extents, pin_rings},
};
use ferro_abi::{
    command::{CreateQp, ObjectKind, NO_OBJECT},
    qp::{QpFlags, QpRings, QpType},
    registers::KERNEL_CONTEXT,
    ring::Ring,
    user::QpRequest,
};
use kernel::{new_mutex, prelude::*, sync::Arc};
use rdma::{
    qp::{Capacity, QpInit},
    udata::Udata,
};

/// The smallest rings that give such a QP what it asks for.
fn rings_for(qp_type: QpType, wanted: Capacity, has_srq: bool) -> Result<QpRings> {
    let send = || {
        Ring::for_sends(
            wanted.max_send_wr,
            wanted.max_send_sge,
            wanted.max_inline_data,
        )
        .ok_or(EINVAL)
    };
    let receive = || Ring::for_receives(wanted.max_recv_wr, wanted.max_recv_sge).ok_or(EINVAL);
    Ok(QpRings {
        send: qp_type.sends().then(send).transpose()?,
        receive: (qp_type.receives() && !has_srq).then(receive).transpose()?,
    })
}

fn covers(rings: QpRings, least: QpRings) -> bool {
    let (has, needs) = (capacity_of(rings), capacity_of(least));
    has.max_send_wr >= needs.max_send_wr
        && has.max_send_sge >= needs.max_send_sge
        && has.max_inline_data >= needs.max_inline_data
        && has.max_recv_wr >= needs.max_recv_wr
        && has.max_recv_sge >= needs.max_recv_sge
}

/// The command for a QP, but for its rings, context and cookie.
fn describe(init: &QpInit<'_, Ferro<'_>>, qp_type: QpType) -> Result<CreateQp> {
    use rdma::qp::QpFlags as Options;

    // NETDEV_USE is only a hint.
    if !(Options::BLOCK_MULTICAST_LOOPBACK | Options::NETDEV_USE).contains(init.flags) {
        return Err(EOPNOTSUPP);
    }
    let named = |needed: bool, number: Option<u32>| {
        if needed {
            number.ok_or(EINVAL)
        } else {
            Ok(NO_OBJECT)
        }
    };
    Ok(CreateQp {
        qp_type: qp_type as u8,
        pd: named(qp_type.sends(), init.pd.map(|pd| pd.0.number))?,
        send_cq: named(qp_type.sends(), init.send_cq.map(|cq| cq.handle.number))?,
        receive_cq: named(
            qp_type.receives(),
            init.receive_cq.map(|cq| cq.handle.number),
        )?,
        xrcd: named(
            qp_type == QpType::XrcTarget,
            init.xrcd.as_ref().map(|xrcd| xrcd.0.number),
        )?,
        srq: init
            .srq
            .as_ref()
            .filter(|_| qp_type.receives())
            .map_or(NO_OBJECT, |srq| srq.handle.number),
        flags: QpFlags::SIGNAL_ALL.when(init.signal_all)
            | QpFlags::BLOCK_MULTICAST_LOOPBACK
                .when(init.flags.contains(Options::BLOCK_MULTICAST_LOOPBACK)),
        port: match qp_type {
            QpType::Smi | QpType::Gsi => init.port.try_into()?,
            _ => 0,
        },
        context: KERNEL_CONTEXT,
        ..Default::default()
    })
}

pub(super) fn create<'a>(
    hca: &Arc<Hca<'a>>,
    init: QpInit<'_, Ferro<'a>>,
    udata: Option<&Udata<'_, Ferro<'a>>>,
) -> Result<impl PinInit<Qp<'a>, Error> + use<'a>> {
    let qp_type = QpType::from_raw(init.qp_type as u8).ok_or(EOPNOTSUPP)?;
    let mut command = describe(&init, qp_type)?;
    let has_srq = command.srq != NO_OBJECT;
    let mut rings = rings_for(qp_type, init.capacity, has_srq)?;
    let listener = Listener::Qp {
        events: init.events.clone(),
        on_kernel_srq: has_srq && udata.is_none(),
    };
    let subscription = Subscription::new(hca, listener)?;
    command.cookie = subscription.cookie;
    command.rings = rings.shapes();

    let (handle, queues) = match (udata, qp_type) {
        (_, QpType::XrcTarget) => (
            Handle::create(hca, ObjectKind::Qp, command, core::iter::empty())?,
            Queues::None,
        ),
        // Management QPs are the kernel's, and its work requests cannot name an XRC SRQ.
        (Some(_), QpType::Smi | QpType::Gsi) | (None, QpType::XrcInitiator) => {
            return Err(EOPNOTSUPP)
        }
        (Some(udata), _) => {
            let request = read_request::<QpRequest>(udata)?;
            udata.reply(&())?;
            rings = QpRings::from_shapes(request.rings, qp_type, has_srq)
                .filter(|&offered| covers(offered, rings))
                .ok_or(EINVAL)?;
            let memory = pin_rings(hca, udata, request.address, rings.bytes())?;
            command.rings = rings.shapes();
            command.context = udata.context().ok_or(EINVAL)?.0.number;
            let handle = Handle::create(hca, ObjectKind::Qp, command, extents(&memory))?;
            (handle, Queues::User { _memory: memory })
        }
        (None, _) => {
            let srq = init.srq.map(|srq| srq.in_kernel().cloned()).transpose()?;
            let cqs = [
                init.send_cq.ok_or(EINVAL)?.in_kernel()?,
                init.receive_cq.ok_or(EINVAL)?.in_kernel()?,
            ];
            let qp = KernelQp::new(hca.control.device, rings, srq, init.events)?;
            let handle = Handle::create(hca, ObjectKind::Qp, command, qp.extents())?;
            let attachment = Attachment::new(qp.clone(), handle.number, cqs)?;
            (handle, Queues::Kernel(attachment))
        }
    };
    Ok(try_pin_init!(Qp {
        handle,
        _subscription: subscription,
        queues,
        qp_type,
        rings,
        history <- new_mutex!(History::NEW),
    }))
}

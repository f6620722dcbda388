// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Queue pairs: a transport endpoint, and the context that it works on.

mod host;
mod polling;
mod read_depth;
mod scheduling;

pub(super) use host::QpHost;
pub(super) use polling::PolledQueues;
pub use scheduling::{Qps, TurnEnd};

use super::{
    convert,
    dma::BusError,
    pacing::Pacer,
    ring::DeviceRing,
    wqe::{Receive, SendWqe, SgeList},
    Role,
};
use ferro_abi::{
    command::{CreateQp, NO_OBJECT},
    completion::CompletionStatus,
    memory::Access,
    qp::{QpAttributes, QpMask, QpState, QpType},
};
use ferro_ib::{
    transport::{self, Settings},
    wire::mad::{GSI_QPN, SMI_QPN},
    Nanos,
};

pub type Endpoint = transport::Endpoint<SendWqe>;

#[derive(Debug)]
pub struct Qp {
    pub endpoint: Endpoint,
    pub context: QpContext,
    schedule: scheduling::Schedule,
    /// The earliest time at which it answers another ECN mark.
    pub(super) next_cnp: Nanos,
    /// By [`Role`].
    pub(super) pacers: [Pacer; 2],
}

impl Qp {
    pub(super) fn new(qpn: u32, context: QpContext) -> Self {
        Self {
            endpoint: Endpoint::new(context.settings(qpn)),
            context,
            schedule: Default::default(),
            next_cnp: 0,
            pacers: Default::default(),
        }
    }

    pub fn state(&self) -> QpState {
        convert::qp_state(self.endpoint.state())
    }

    /// Whether this half of it waits for its link and its static rate.
    ///
    /// Management must get through a congested link, and a failed QP must flush its WQEs.
    #[inline]
    pub(super) fn is_flow_controlled(&self, role: Role) -> bool {
        use transport::QpState::*;
        !self.context.qp_type.is_management()
            && (role == Role::Responder || matches!(self.endpoint.state(), Rts | Sqd))
    }

    /// When it must have a turn, even if nothing else happens.
    #[inline]
    fn deadline(&self) -> Option<Nanos> {
        let [responder, requester] = self.pacers.each_ref().map(Pacer::held_until);
        match (responder, requester.or_else(|| self.endpoint.deadline())) {
            (Some(first), Some(second)) => Some(first.min(second)),
            (first, second) => first.or(second),
        }
    }

    /// The attributes, with the present state and PSNs.
    pub fn query(&self) -> QpAttributes {
        let (send_psn, receive_psn) = self.endpoint.psns();
        QpAttributes {
            state: self.state() as u8,
            send_psn: send_psn.get(),
            receive_psn: receive_psn.get(),
            draining: self.endpoint.is_draining().into(),
            migration_state: convert::migration_state(self.endpoint.migration_state()) as u8,
            ..self.context.attributes
        }
    }
}

/// The device's side of a QP: its attributes and its work queues.
#[derive(Debug)]
pub struct QpContext {
    pub qp_type: QpType,
    /// The objects that the QP depends on, and its options.
    pub created: CreateQp,
    /// As software last set them, so the PSNs are the starting ones.
    pub attributes: QpAttributes,
    /// `NO_OBJECT` unless it is bound to one.
    pub(super) counter_set: u32,
    send: Option<DeviceRing>,
    receive: Option<DeviceRing>,
    current_receive: Option<CurrentReceive>,
    unreaped: read_depth::UnreapedReads,
}

impl QpContext {
    pub(super) fn new(
        qp_type: QpType,
        created: CreateQp,
        send: Option<DeviceRing>,
        receive: Option<DeviceRing>,
    ) -> Result<Self, BusError> {
        let mut context = Self {
            qp_type,
            created,
            attributes: QpAttributes::default(),
            counter_set: NO_OBJECT,
            send,
            receive,
            current_receive: None,
            unreaped: Default::default(),
        };
        context.reset().map(|()| context)
    }

    pub(super) fn uses_cq(&self, cq: u32) -> bool {
        self.created.send_cq == cq || self.created.receive_cq == cq
    }

    /// The size of the buffers of the receive WQE that a message is filling.
    pub fn receive_capacity(&self) -> Option<u64> {
        let current = self.current_receive.as_ref()?;
        current.request.sges.as_ref()?.bytes().ok()
    }

    /// Empties both queues and clears the attributes.
    pub(super) fn reset(&mut self) -> Result<(), BusError> {
        self.current_receive = None;
        self.unreaped.clear();
        self.send
            .iter_mut()
            .try_for_each(|ring| ring.reset(false))?;
        // Receive WQEs need no doorbell until they have to be flushed.
        self.receive
            .iter_mut()
            .try_for_each(|ring| ring.reset(true))?;
        self.attributes = QpAttributes::default();
        Ok(())
    }

    /// Stores the attributes that `mask` names.
    pub(super) fn store(&mut self, new: &QpAttributes, mask: QpMask) {
        let own = &mut self.attributes;
        macro_rules! copy {
            ($($bit:ident => $($field:ident)+,)*) => {$(
                if mask.contains(QpMask::$bit) {
                    $(own.$field = new.$field;)+
                }
            )*};
        }
        copy! {
            ACCESS_FLAGS => access,
            PKEY_INDEX => pkey_index,
            PORT => port,
            QKEY => qkey,
            AV => path destination_mac,
            PATH_MTU => path_mtu,
            TIMEOUT => timeout,
            RETRY_CNT => retry_count,
            RNR_RETRY => rnr_retry,
            MAX_QP_RD_ATOMIC => max_reads_out,
            ALT_PATH => alternate_path alternate_pkey_index alternate_timeout,
            MIN_RNR_TIMER => min_rnr_timer,
            MAX_DEST_RD_ATOMIC => max_reads_in,
            SQ_PSN => send_psn,
            RQ_PSN => receive_psn,
            DEST_QPN => destination_qpn,
        }
        if mask.contains(QpMask::AV) {
            own.port = own.path.port;
        }
        own.path.port = own.port;
    }

    /// What the transport needs to know of the QP with this number.
    pub(super) fn settings(&self, qpn: u32) -> Settings {
        let own = &self.attributes;
        Settings {
            service: convert::service_of(self.qp_type),
            is_xrc_target: self.qp_type == QpType::XrcTarget,
            has_srq: self.created.srq != NO_OBJECT,
            qpn: special_qpn(self.qp_type).unwrap_or(qpn),
            destination_qpn: own.destination_qpn,
            qkey: own.qkey,
            path_mtu: own.path_mtu,
            timeout: own.timeout,
            alternate_timeout: (own.alternate_path.port != 0).then_some(own.alternate_timeout),
            retry_count: own.retry_count,
            rnr_retry: own.rnr_retry,
            min_rnr_timer: own.min_rnr_timer,
            max_reads_out: own.max_reads_out,
            max_reads_in: own.max_reads_in,
            remote_read: own.access.contains(Access::REMOTE_READ),
            remote_write: own.access.contains(Access::REMOTE_WRITE),
            remote_atomic: own.access.contains(Access::REMOTE_ATOMIC),
            remote_flush: own.access.contains(Access::FLUSH_GLOBAL),
        }
    }
}

/// The number that a management QP has on the wire.
pub(super) fn special_qpn(qp_type: QpType) -> Option<u32> {
    match qp_type {
        QpType::Smi => Some(SMI_QPN),
        QpType::Gsi => Some(GSI_QPN),
        _ => None,
    }
}

/// The receive WQE that a message is filling.
#[derive(Debug)]
struct CurrentReceive {
    request: Receive,
    source: ReceiveSource,
    /// The status that a hook has chosen for it.
    injected_status: Option<CompletionStatus>,
}

/// Where receive WQEs come from, and the PD and CQ that go with them.
#[derive(Clone, Copy, Debug)]
struct ReceiveSource {
    /// `NO_OBJECT` for the QP's own receive queue.
    srq: u32,
    pd: u32,
    cq: u32,
}

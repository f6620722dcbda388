// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Queue pairs: creation and state.

use crate::{
    handle::{raw_or_null, Handle},
    sys, Cq, Element, Gid, Mask, Pd, QpAttr, QpType, Result, SendOps, Srq, State, Xrcd,
};

pub use sys::ibv_qp_cap as QpCap;

/// The parameters of a new QP of any type but an XRC target.
#[derive(Clone, Copy)]
pub struct QpInit<'a> {
    pub kind: QpType,
    pub send_cq: &'a Cq,
    pub recv_cq: &'a Cq,
    pub srq: Option<&'a Srq>,
    pub cap: QpCap,
    pub signal_all: bool,
    /// The operations to be posted through `ibv_wr_*`, if any.
    pub send_ops: SendOps,
}

impl<'a> QpInit<'a> {
    /// An SQ and an RQ of `depth` WRs with one SGE each, both completing on `cq`.
    pub fn new(kind: QpType, cq: &'a Cq, depth: u32) -> Self {
        Self {
            kind,
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            cap: QpCap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            signal_all: false,
            send_ops: SendOps::empty(),
        }
    }
}

/// A queue pair.
pub struct Qp {
    pub(crate) handle: Handle<sys::ibv_qp>,
    pub(crate) send_ops: SendOps,
    cap: QpCap,
}

impl Pd {
    pub fn create_qp(&self, init: QpInit<'_>) -> Result<Qp> {
        let mut attr = sys::ibv_qp_init_attr_ex {
            send_cq: init.send_cq.handle.raw(),
            srq: raw_or_null(init.srq.map(|srq| &srq.0)),
            cap: init.cap,
            qp_type: init.kind.0,
            sq_sig_all: init.signal_all.into(),
            comp_mask: sys::IBV_QP_INIT_ATTR_PD,
            pd: self.0.raw(),
            send_ops_flags: init.send_ops.bits().into(),
            ..Default::default()
        };
        if init.kind == QpType::XRC_SEND {
            (attr.cap.max_recv_wr, attr.cap.max_recv_sge) = (0, 0);
        } else {
            attr.recv_cq = init.recv_cq.handle.raw();
        }
        if !init.send_ops.is_empty() {
            attr.comp_mask |= sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        }
        let context = field!(self.0, context);
        // SAFETY: `attr` points to the PD, CQs and SRQ that are borrowed here, and that the new QP
        // then holds as parents. A PD holds its context.
        let handle = unsafe {
            Handle::adopt(
                "ibv_create_qp",
                sys::ibv_create_qp_ex(context, &mut attr),
                sys::ibv_destroy_qp,
            )
        }?;
        handle.add_parent(&(
            init.srq.cloned(),
            init.send_cq.clone(),
            init.recv_cq.clone(),
            self.clone(),
        ));
        Ok(Qp {
            handle,
            send_ops: init.send_ops,
            cap: attr.cap,
        })
    }
}

impl Xrcd {
    pub fn create_target(&self) -> Result<Qp> {
        let mut attr = sys::ibv_qp_init_attr_ex {
            qp_type: sys::IBV_QPT_XRC_RECV,
            comp_mask: sys::IBV_QP_INIT_ATTR_XRCD,
            xrcd: self.handle.raw(),
            ..Default::default()
        };
        // SAFETY: `self` holds the context and the XRCD, and the result is adopted at once.
        unsafe {
            self.adopt_target(
                "ibv_create_qp",
                sys::ibv_create_qp_ex(self.context.0.raw(), &mut attr),
            )
        }
    }

    /// Opens an XRC target QP of this domain, whichever process created it.
    pub fn open_target(&self, qp_num: u32) -> Result<Qp> {
        let mut attr = sys::ibv_qp_open_attr {
            comp_mask: sys::IBV_QP_OPEN_ATTR_NUM
                | sys::IBV_QP_OPEN_ATTR_XRCD
                | sys::IBV_QP_OPEN_ATTR_TYPE,
            qp_num,
            xrcd: self.handle.raw(),
            qp_type: sys::IBV_QPT_XRC_RECV,
            ..Default::default()
        };
        // SAFETY: `self` holds the context and the XRCD, and each open returns a new `ibv_qp`.
        unsafe {
            self.adopt_target(
                "ibv_open_qp",
                sys::ibv_open_qp(self.context.0.raw(), &mut attr),
            )
        }
    }

    /// # Safety
    ///
    /// `qp` is what `verb` has just returned.
    unsafe fn adopt_target(&self, verb: &'static str, qp: *mut sys::ibv_qp) -> Result<Qp> {
        // SAFETY: The caller hands over a new `ibv_qp`. Created or opened, this is its destructor.
        let handle = unsafe { Handle::adopt(verb, qp, sys::ibv_destroy_qp) }?.with_parent(self);
        Ok(Qp {
            handle,
            send_ops: SendOps::empty(),
            cap: QpCap::default(),
        })
    }
}

impl Qp {
    pub fn element(&self) -> Element {
        Element::Object(self.handle.raw() as usize)
    }

    pub fn number(&self) -> u32 {
        field!(self.handle, qp_num)
    }

    /// The QP's handle in uverbs commands.
    pub fn kernel_handle(&self) -> u32 {
        field!(self.handle, handle)
    }

    pub fn kind(&self) -> QpType {
        QpType(field!(self.handle, qp_type))
    }

    /// The capacities that `ibv_create_qp` returned.
    pub fn cap(&self) -> QpCap {
        self.cap
    }

    pub fn modify(&self, attr: QpAttr, mask: Mask) -> Result {
        let (mut attr, mask) = (attr.into(), mask.bits() as i32);
        // SAFETY: The handle keeps the QP live, and `attr` is a local that holds no pointer.
        unsafe { call!(ibv_modify_qp(self.handle.raw(), &mut attr, mask)) }
    }

    /// Makes a transition that needs no attributes.
    pub fn set_state(&self, state: State) -> Result {
        self.modify(QpAttr::default().to(state), Mask::STATE)
    }

    /// Goes from RESET up to `last`, with the minimal mask at each step.
    pub fn bring_up(&self, attr: QpAttr, last: State) -> Result {
        [State::INIT, State::RTR, State::RTS]
            .into_iter()
            .filter(|&state| state <= last)
            .try_for_each(|state| self.modify(attr.to(state), Mask::required(self.kind(), state)))
    }

    pub fn query(&self) -> Result<QpAttr> {
        let (mut attr, mut init) = (sys::ibv_qp_attr::default(), Default::default());
        let mask = (Mask::all() - Mask::RATE_LIMIT).bits() as i32;
        // SAFETY: The handle keeps the QP live, and both outputs are whole structures of ours.
        unsafe { call!(ibv_query_qp(self.handle.raw(), &mut attr, mask, &mut init)) }
            .map(|()| attr.into())
    }

    pub fn state(&self) -> Result<State> {
        Ok(self.query()?.state)
    }

    /// Whether whole sends, writes and reads, in that order, are placed in address order.
    pub fn data_in_order(&self) -> [bool; 3] {
        [
            sys::IBV_WR_SEND,
            sys::IBV_WR_RDMA_WRITE,
            sys::IBV_WR_RDMA_READ,
        ]
        .map(|opcode| {
            // SAFETY: The handle keeps the QP live, and the other arguments are plain values.
            unsafe { sys::ibv_query_qp_data_in_order(self.handle.raw(), opcode, 0) == 1 }
        })
    }

    /// Attaches to a multicast group. The QP must be detached before it drops.
    pub fn attach(&self, gid: Gid, lid: u16) -> Result {
        let gid = sys::ibv_gid { raw: gid };
        // SAFETY: The handle keeps the QP live, and the GID outlives the call.
        unsafe { call!(ibv_attach_mcast(self.handle.raw(), &gid, lid)) }
    }

    pub fn detach(&self, gid: Gid, lid: u16) -> Result {
        let gid = sys::ibv_gid { raw: gid };
        // SAFETY: The handle keeps the QP live, and a group that it is not in is only an error.
        unsafe { call!(ibv_detach_mcast(self.handle.raw(), &gid, lid)) }
    }
}

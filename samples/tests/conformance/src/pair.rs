// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A pair of QPs on the device under test: a requester and a responder, each with a buffer.

mod checked;

pub use checked::{Segment, Transfer};

use crate::{
    device::{deadline, expect, expect_errno, expect_success, Device, FULL_ACCESS, REMOTE_ACCESS},
    runner::Result,
};
use ferro_verbs::{
    errno, Completion, Cq, Data, Destination, Memory, Mr, Op, Qp, QpAttr, QpCap, QpInit, QpType,
    RecvWr, SendOps, SendWr, Sge, Srq, State, Status, Xrcd,
};
use std::{cell::Cell, time::Instant};

pub const QKEY: u32 = 0x1234_5678;
/// The bytes reserved for a GRH at the start of every UD receive buffer.
pub const GRH: usize = 40;

/// The parameters of a [`QpPair`].
#[derive(Clone)]
pub struct Setup {
    /// The size of each buffer.
    pub bytes: usize,
    pub depth: u32,
    pub sges: u32,
    pub inline: u32,
    pub signal_all: bool,
    /// Receive through an SRQ, as XRC always does.
    pub srq: bool,
    /// If there are any, requests go through `ibv_wr_*`.
    pub send_ops: SendOps,
    pub send_cq: Option<Cq>,
    pub recv_cq: Option<Cq>,
    pub xrcd: Option<Xrcd>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            bytes: 32 << 10,
            depth: 16,
            sges: 1,
            inline: 0,
            signal_all: false,
            srq: false,
            send_ops: SendOps::empty(),
            send_cq: None,
            recv_cq: None,
            xrcd: None,
        }
    }
}

pub struct QpPair {
    pub requester: Qp,
    pub responder: Qp,
    pub send_cq: Cq,
    pub recv_cq: Cq,
    pub srq: Option<Srq>,
    pub xrcd: Option<Xrcd>,
    /// The requester's buffer.
    pub local: Mr,
    /// The responder's buffer.
    pub remote: Mr,
    /// Receives the GRH of each UD message.
    pub grh_mr: Option<Mr>,
    pub to: Destination,
    /// The attributes that both ends connect with, except `dest_qp_num`.
    pub attr: QpAttr,
    extended: bool,
    seed: Cell<u64>,
}

impl Device {
    pub fn pair(&self) -> Result<QpPair> {
        self.pair_with(Setup::default())
    }

    pub fn pair_with(&self, setup: Setup) -> Result<QpPair> {
        self.pair_with_attr(setup, |_| {})
    }

    pub fn pair_with_attr(&self, setup: Setup, tune: impl FnOnce(&mut QpAttr)) -> Result<QpPair> {
        let mut pair = self.unconnected_pair(setup)?;
        tune(&mut pair.attr);
        pair.connect()?;
        Ok(pair)
    }

    /// A QP pair with both ends in RESET.
    pub fn unconnected_pair(&self, setup: Setup) -> Result<QpPair> {
        let cq =
            |given: Option<Cq>| given.map_or_else(|| self.context.create_cq(4 * setup.depth), Ok);
        let (send_cq, recv_cq) = (cq(setup.send_cq)?, cq(setup.recv_cq)?);
        let datagram = self.kind == QpType::UD;
        let recv_sges = setup.sges + u32::from(datagram);
        let init = QpInit {
            cap: QpCap {
                max_send_wr: setup.depth,
                max_recv_wr: setup.depth,
                max_send_sge: setup.sges,
                max_recv_sge: recv_sges,
                max_inline_data: setup.inline,
            },
            signal_all: setup.signal_all,
            ..QpInit::new(self.kind, &send_cq, 0)
        };
        let extended = !setup.send_ops.is_empty();
        let requester = self.pd.create_qp(QpInit {
            send_ops: setup.send_ops,
            ..init
        });
        let requester = if extended {
            self.skip_if_unsupported(requester)?
        } else {
            requester?
        };

        let xrcd = (self.kind == QpType::XRC_SEND)
            .then(|| setup.xrcd.map_or_else(|| self.context.private_xrcd(), Ok))
            .transpose()?;
        let srq = match &xrcd {
            Some(xrcd) => Some(
                self.pd
                    .create_xrc_srq(xrcd, &recv_cq, setup.depth, recv_sges)?,
            ),
            None => setup
                .srq
                .then(|| self.pd.create_srq(setup.depth, recv_sges))
                .transpose()?,
        };
        let responder = match &xrcd {
            Some(xrcd) => xrcd.create_target()?,
            None => self.pd.create_qp(QpInit {
                send_cq: &recv_cq,
                recv_cq: &recv_cq,
                srq: srq.as_ref(),
                ..init
            })?,
        };

        let path = self.address.loopback();
        let to = match (self.kind, &srq) {
            (QpType::XRC_SEND, Some(srq)) => Destination::Srq(srq.number()?),
            (QpType::UD, _) => Destination::Datagram {
                ah: self.pd.create_ah(path)?,
                qp_num: responder.number(),
                qkey: QKEY,
            },
            _ => Destination::Connected,
        };
        let buffer = |len| self.pd.register(&Memory::new(len)?, FULL_ACCESS);
        Ok(QpPair {
            requester,
            responder,
            send_cq,
            recv_cq,
            srq,
            xrcd,
            local: buffer(setup.bytes)?,
            remote: buffer(setup.bytes)?,
            grh_mr: datagram.then(|| buffer(GRH)).transpose()?,
            to,
            attr: QpAttr {
                access: REMOTE_ACCESS,
                qkey: QKEY,
                ..QpAttr::towards(path, 0)
            },
            extended,
            seed: Cell::new(0),
        })
    }
}

impl QpPair {
    pub fn requester_attr(&self) -> QpAttr {
        QpAttr {
            dest_qp_num: self.responder.number(),
            ..self.attr
        }
    }

    pub fn responder_attr(&self) -> QpAttr {
        QpAttr {
            dest_qp_num: self.requester.number(),
            ..self.attr
        }
    }

    pub fn connect(&self) -> Result {
        self.connect_up_to(State::RTS, State::RTS)
    }

    pub fn connect_up_to(&self, requester: State, responder: State) -> Result {
        self.responder.bring_up(self.responder_attr(), responder)?;
        Ok(self.requester.bring_up(self.requester_attr(), requester)?)
    }

    /// Takes both ends through RESET, from whatever state they are in.
    pub fn reconnect(&self) -> Result {
        self.requester.set_state(State::RESET)?;
        self.responder.set_state(State::RESET)?;
        self.connect()
    }

    /// Waits for both states, since a responder may send its NAK before it enters ERR.
    #[track_caller]
    pub fn expect_states(&self, requester: State, responder: State) {
        let start = Instant::now();
        let states = || {
            (
                self.requester.state().unwrap(),
                self.responder.state().unwrap(),
            )
        };
        while states() != (requester, responder) && start.elapsed() < deadline() {}
        assert_eq!(states(), (requester, responder));
    }

    pub fn wr<'a>(&self, op: Op<'a>, data: impl Into<Data<'a>>) -> SendWr<'a> {
        SendWr::new(op, data, &self.to)
    }

    /// A send of the first `len` bytes of the local buffer.
    pub fn send_wr(&self, id: u64, len: usize) -> SendWr<'static> {
        self.wr(Op::Send, self.local.sge(0, len)).id(id)
    }

    pub fn post(&self, requests: &[SendWr<'_>]) -> ferro_verbs::Result {
        match self.extended {
            true => self.requester.post_batch(requests),
            false => self.requester.post_send(requests),
        }
    }

    /// Posts one request, and expects it to end with `status`. A remote error must fail both ends.
    #[track_caller]
    pub fn post_and_expect<'a>(
        &self,
        op: Op<'a>,
        data: impl Into<Data<'a>>,
        status: Status,
    ) -> Completion {
        const ID: u64 = 0xfedc_ba98_7654_3210;
        self.post(&[self.wr(op, data).id(ID)]).unwrap();
        let wc = expect(&self.send_cq, ID, status);
        assert_eq!(wc.qp_num, self.requester.number());
        if status == Status::SUCCESS {
            assert_eq!(wc.opcode, op.completes_as());
        } else if [
            Status::REM_ACCESS_ERR,
            Status::REM_INV_REQ_ERR,
            Status::REM_OP_ERR,
        ]
        .contains(&status)
        {
            self.expect_states(State::ERR, State::ERR);
        }
        wc
    }

    /// Expects a WR to be rejected by the post call, or else to complete with `status`.
    #[track_caller]
    pub fn expect_rejected<'a>(&self, op: Op<'a>, data: impl Into<Data<'a>>, status: Status) {
        match self.post(&[self.wr(op, data)]) {
            Ok(()) => _ = expect(&self.send_cq, 0, status),
            refusal => _ = expect_errno(refusal, errno::EINVAL),
        }
        self.reconnect().unwrap();
    }

    pub fn post_receives(&self, requests: &[RecvWr]) -> ferro_verbs::Result {
        match &self.srq {
            Some(srq) => srq.post_recv(requests),
            None => self.responder.post_recv(requests),
        }
    }

    /// Posts a receive whose payload goes to `sges`.
    pub fn receive_into(&self, id: u64, sges: &[Sge]) -> ferro_verbs::Result {
        let grh_mr = self.grh_mr.as_ref().map(|grh_mr| grh_mr.sge(0, GRH));
        let sges = grh_mr.into_iter().chain(sges.iter().copied()).collect();
        self.post_receives(&[RecvWr { id, sges }])
    }

    /// Posts a receive into the whole remote buffer.
    pub fn receive(&self, id: u64) -> ferro_verbs::Result {
        self.receive_into(id, &[self.remote.sge(0, self.remote.size())])
    }

    /// Sends `len` bytes to a receive that is already posted, and leaves its completion queued.
    #[track_caller]
    pub fn send(&self, len: usize) {
        self.post_and_expect(Op::Send, self.local.sge(0, len), Status::SUCCESS);
    }

    /// Waits until the responder has processed everything that was sent before.
    #[track_caller]
    pub fn sync_responder(&self) {
        const ID: u64 = 0x5e77;
        self.receive(ID).unwrap();
        self.send(0);
        expect_success(&self.recv_cq, ID);
    }
}

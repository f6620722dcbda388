// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Two connected QPs, each with a CQ and a registered buffer.

pub use crate::{driver::*, with};
pub use ferro_abi::{
    cause::Cause,
    command::*,
    completion::{Completion, CompletionFlags, CompletionStatus as WcStatus},
    counters::Counter,
    event::{Event, EventKind::*},
    memory::{Access, RegionKind},
    qp::{MigrationState, Path, QpAttributes, QpFlags, QpMask, QpState, QpType},
    ring::{Ring, Word},
    work::{SendOpcode as Op, *},
};
pub use ferro_emulator::hca::dma::extent;
pub use std::rc::Rc;
pub use zerocopy::IntoBytes;

use ferro_abi::{
    qp::QpRings,
    registers::{DOORBELL_BAR, QP_DOORBELL},
    transition,
};

pub const BUFFER: u32 = 2 << 20;
pub const QKEY: u32 = 0x1111;
/// So that every test crosses the wrap.
pub const FIRST_PSN: u32 = 0xff_fffd;

pub fn noise(bytes: usize, seed: u64) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

pub struct End {
    pub node: Rc<Node>,
    pub qp_type: QpType,
    pub qpn: u32,
    pub context: u32,
    pub pd: u32,
    pub cq: Cq,
    pub sends: Queue,
    /// The SRQ's ring, if there is an SRQ.
    pub receives: Queue,
    pub srq: u32,
    pub buffer: u64,
    pub key: u32,
}

/// How an end differs from the usual one.
#[derive(Clone, Copy, Default)]
pub struct Options {
    pub srq: bool,
    pub user_context: bool,
    pub cq_entries: Option<u32>,
    pub flags: QpFlags,
    pub pd: Option<u32>,
    pub depth: Option<u32>,
    pub buffer_bytes: Option<u32>,
}

impl End {
    pub fn new(node: &Rc<Node>, qp_type: QpType, options: Options) -> Self {
        let pd = options.pd.unwrap_or_else(|| node.allocate(ObjectKind::Pd));
        let depth = options.depth.unwrap_or(256);
        let cq = node.create_cq(options.cq_entries.unwrap_or(1024));
        let sends = node.queue(Ring::for_sends(depth, 4, 256).unwrap());
        let mut receives = node.queue(Ring::for_receives(depth, 4).unwrap());
        let mut request = with!(CreateQp {
            cookie: sends.address,
            qp_type: qp_type as u8,
            flags: options.flags,
            port: qp_type.is_management().into(),
        });
        let mut srq = NO_OBJECT;
        if options.user_context {
            request.context = node.allocate(ObjectKind::Context);
        }
        if qp_type.sends() {
            (request.pd, request.send_cq) = (pd, cq.number);
        } else {
            request.xrcd = node.allocate(ObjectKind::Xrcd);
            (srq, receives) = node.create_srq_of(depth, pd, request.xrcd, cq.number);
        }
        if qp_type.receives() {
            request.receive_cq = cq.number;
        }
        if options.srq && qp_type.receives() {
            (srq, receives) = node.create_srq_of(depth, pd, NO_OBJECT, NO_OBJECT);
            request.srq = srq;
        }
        let rings = QpRings {
            send: qp_type.sends().then_some(sends.ring),
            receive: (qp_type.receives() && !options.srq).then_some(receives.ring),
        };
        request.rings = rings.shapes();
        let extents = Vec::from_iter(
            rings
                .send
                .map(|_| extent(sends.address, rings.bytes() as u64)),
        );
        let bytes = options.buffer_bytes.unwrap_or(BUFFER).into();
        let buffer = node.pages(bytes);
        Self {
            qpn: node.run_with(request, &extents).unwrap().number,
            key: node.register(pd, buffer, bytes, ALL_RIGHTS),
            node: node.clone(),
            context: request.context,
            qp_type,
            pd,
            cq,
            sends,
            receives,
            srq,
            buffer,
        }
    }

    pub fn path_to(&self, port: u8) -> Path {
        with!(Path {
            destination_lid: self.node.lid(port),
            port
        })
    }

    /// The usual attributes for talking to this end.
    pub fn attributes_of_peer(&self) -> QpAttributes {
        with!(QpAttributes {
            path: self.path_to(1),
            destination_qpn: self.qpn,
            access: ALL_RIGHTS,
            qkey: QKEY,
            send_psn: FIRST_PSN,
            receive_psn: FIRST_PSN,
            port: 1,
            path_mtu: 3,
            timeout: 10,
            retry_count: 7,
            rnr_retry: 7,
            min_rnr_timer: 12,
            max_reads_out: 16,
            max_reads_in: 16,
        })
    }

    pub fn query(&self) -> QpAttributes {
        self.node.run(with!(QueryQp { qp: self.qpn })).unwrap()
    }

    pub fn state(&self) -> QpState {
        QpState::from_raw(self.query().state).unwrap()
    }

    /// Gives the required attributes, and those in `optional`.
    pub fn modify(&self, to: QpState, mut attributes: QpAttributes, optional: QpMask) {
        let (qp, from) = (self.qpn, self.state());
        let mask =
            transition::rule(self.qp_type, from, to).unwrap().required | optional | QpMask::STATE;
        attributes.state = to as u8;
        let request = with!(ModifyQp {
            attributes,
            qp,
            mask,
            from: from as u8
        });
        self.node.run(request).unwrap();
    }

    pub fn move_to(&self, state: QpState) {
        self.modify(state, QpAttributes::default(), QpMask::NONE);
    }

    pub fn bring_up(&self, attributes: QpAttributes) {
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            self.modify(state, attributes, QpMask::NONE);
        }
    }

    pub fn sge(&self, offset: u32, bytes: u32) -> Sge {
        let address = self.buffer + u64::from(offset);
        with!(Sge {
            address,
            bytes,
            key: self.key
        })
    }

    /// The operands with which a peer reaches this end's buffer.
    pub fn at(&self, offset: u32) -> Remote {
        let address = self.buffer + u64::from(offset);
        with!(Remote {
            address,
            key: self.key,
            srq: self.srq
        })
    }

    pub fn write(&self, offset: u32, data: &[u8]) {
        self.node.write(self.buffer + u64::from(offset), data);
    }

    pub fn read(&self, offset: u32, bytes: u32) -> Vec<u8> {
        (self.node).read(self.buffer + u64::from(offset), bytes as usize)
    }

    pub fn ring(&self, queue: &Queue) {
        if queue.word(Word::DoorbellOff) == 0 {
            let page = self.context as usize * PAGE as usize;
            (self.node).write_register(DOORBELL_BAR, page + QP_DOORBELL, self.qpn);
        }
    }

    /// Posts without letting the device run.
    pub fn post(&self, mut header: SendHeader, sges: &[Sge]) {
        header.count = sges.len() as u16;
        self.sends.push(&header, sges.as_bytes());
        self.ring(&self.sends);
    }

    pub fn receive(&self, id: u64, sges: &[Sge]) {
        let header = with!(ReceiveHeader {
            id,
            sges: sges.len() as u16
        });
        self.receives.push(&header, sges.as_bytes());
        if self.srq == NO_OBJECT {
            self.ring(&self.receives);
        }
    }

    /// Lets a second pass, and takes the completions.
    pub fn completions(&self) -> Vec<Completion> {
        self.node.subnet.run_for(SECOND);
        self.cq.poll()
    }

    pub fn statuses(&self) -> Vec<WcStatus> {
        let completions = self.completions().into_iter();
        completions
            .map(|c| WcStatus::from_raw(c.status).unwrap())
            .collect()
    }

    /// The status and the cause of the only completion.
    #[track_caller]
    pub fn outcome(&self) -> (WcStatus, Option<Cause>) {
        let [only] = self.completions().try_into().unwrap();
        let status = WcStatus::from_raw(only.status).unwrap();
        (status, Cause::from_raw(only.vendor_error))
    }

    #[track_caller]
    pub fn perform(&self, header: SendHeader, sges: &[Sge]) -> WcStatus {
        self.post(header, sges);
        self.outcome().0
    }
}

/// A signalled request.
pub fn request(opcode: Op, operands: impl ferro_abi::Layout) -> SendHeader {
    let mut header = with!(SendHeader {
        opcode: opcode as u8,
        flags: SendFlags::SIGNALED
    });
    (header.operands.as_mut_bytes()).copy_from_slice(operands.as_bytes());
    header
}

pub fn peer_type(qp_type: QpType) -> QpType {
    match qp_type {
        QpType::XrcInitiator => QpType::XrcTarget,
        same => same,
    }
}

/// A requester and a responder on two nodes, in the reset state.
pub fn unconnected(qp_type: QpType, options: Options) -> (End, End) {
    let [first, second] = Subnet::boot();
    (
        End::new(&first, qp_type, options),
        End::new(&second, peer_type(qp_type), options),
    )
}

pub fn connect((a, b): (End, End), tune: impl Fn(&mut QpAttributes)) -> (End, End) {
    for (end, peer) in [(&a, &b), (&b, &a)] {
        let mut attributes = peer.attributes_of_peer();
        tune(&mut attributes);
        end.bring_up(attributes);
    }
    (a, b)
}

pub fn tuned(qp_type: QpType, tune: impl Fn(&mut QpAttributes)) -> (End, End) {
    connect(unconnected(qp_type, Options::default()), tune)
}

pub fn pair(qp_type: QpType) -> (End, End) {
    tuned(qp_type, |_| {})
}

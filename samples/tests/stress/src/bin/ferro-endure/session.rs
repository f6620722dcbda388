// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The objects of one two-way connection, of any transport.

use crate::peer::Peer;
use crate::TIMEOUT;
use anyhow::{ensure, Result};
use ferro_verbs::{
    Access, Channel, Completion, Context, Cq, CqInit, Destination, Memory, Mr, Qp, QpAttr, QpInit,
    QpType, RecvWr, Remote, Srq, State,
};

/// The most requests that an end has outstanding. Each has a local slot and a target slot.
pub const SLOTS: usize = 8;
/// The largest message.
pub const SLOT_BYTES: usize = 32 << 10;
/// A duplicated datagram consumes an extra receive.
const RECEIVES: usize = 2 * SLOTS;
const QKEY: u32 = 0x1234;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    Rc,
    RcSrq,
    Xrc,
    Uc,
    Ud,
}

impl Transport {
    pub const ALL: [Self; 5] = [Self::Rc, Self::RcSrq, Self::Xrc, Self::Uc, Self::Ud];

    pub fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud)
    }

    fn qp_type(self) -> QpType {
        match self {
            Self::Rc | Self::RcSrq => QpType::RC,
            Self::Xrc => QpType::XRC_SEND,
            Self::Uc => QpType::UC,
            Self::Ud => QpType::UD,
        }
    }
}

/// A CQ that can be slept on.
pub struct Completions {
    pub cq: Cq,
    channel: Channel,
}

impl Completions {
    pub fn new(context: &Context, entries: usize) -> Result<Self> {
        let channel = context.create_channel()?;
        let cq = context.create_cq_with(CqInit {
            entries: entries.try_into()?,
            channel: Some(&channel),
            ..CqInit::default()
        })?;
        Ok(Self { cq, channel })
    }

    pub fn next(&self) -> Result<Completion> {
        loop {
            self.cq.arm(false)?;
            if let Some(done) = self.cq.poll()? {
                return Ok(done);
            }
            let notified = self.channel.wait(TIMEOUT)?.is_some();
            ensure!(notified, "a request never completed");
        }
    }
}

pub struct Session {
    pub qp: Qp,
    pub to: Destination,
    pub sent: Completions,
    pub received: Completions,
    /// The local data of this end's requests.
    pub local_buffer: Mr,
    /// The target of the peer's RDMA and atomic requests.
    pub target_buffer: Mr,
    pub messages: Mr,
    pub peer_buffer: Remote,
    srq: Option<Srq>,
    _target: Option<Qp>,
}

impl Session {
    /// `seed`, which both ends have, picks the MTU and the first PSN.
    pub fn connect(
        context: &Context,
        peer: &mut Peer,
        transport: Transport,
        seed: u64,
    ) -> Result<Self> {
        let pd = context.alloc_pd()?;
        let remote = Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        let register = |slots| {
            pd.register(
                &Memory::new(slots * SLOT_BYTES)?,
                Access::LOCAL_WRITE | remote,
            )
        };
        let (local_buffer, target_buffer, messages) =
            (register(SLOTS)?, register(SLOTS)?, register(RECEIVES)?);
        let sent = Completions::new(context, SLOTS)?;
        let received = Completions::new(context, RECEIVES)?;
        let (srq, target) = match transport {
            Transport::RcSrq => (Some(pd.create_srq(RECEIVES as u32, 1)?), None),
            Transport::Xrc => {
                let xrcd = context.private_xrcd()?;
                let srq = pd.create_xrc_srq(&xrcd, &received.cq, RECEIVES as u32, 1)?;
                (Some(srq), Some(xrcd.create_target()?))
            }
            _ => (None, None),
        };
        let qp = pd.create_qp(QpInit {
            recv_cq: &received.cq,
            srq: srq.as_ref().filter(|_| target.is_none()),
            ..QpInit::new(transport.qp_type(), &sent.cq, RECEIVES as u32)
        })?;

        let address = context.address(1)?;
        let xrc_srq = srq.as_ref().filter(|_| target.is_some());
        let [lid, requester, responder, other_srq, addr, rkey] = peer.exchange([
            address.lid.into(),
            qp.number().into(),
            target.as_ref().unwrap_or(&qp).number().into(),
            xrc_srq.map_or(Ok(0), Srq::number)?.into(),
            target_buffer.at(0).addr,
            target_buffer.at(0).rkey.into(),
        ])?;
        let path = address.path_to(lid as u16, [0; 16]);
        let mut random = fastrand::Rng::with_seed(seed);
        // Some connections start just before their PSNs wrap.
        let psn = (1 << 24) - random.u32(1..=1 << 14);
        let attr = QpAttr {
            access: remote,
            path_mtu: random.u32(1..=5),
            qkey: QKEY,
            timeout: 11,
            min_rnr_timer: 1,
            sq_psn: psn,
            rq_psn: psn,
            ..QpAttr::towards(path, responder as u32)
        };
        qp.bring_up(attr, State::RTS)?;
        if let Some(target) = &target {
            let dest_qp_num = requester as u32;
            target.bring_up(
                QpAttr {
                    dest_qp_num,
                    ..attr
                },
                State::RTS,
            )?;
        }
        let to = match transport {
            Transport::Xrc => Destination::Srq(other_srq as u32),
            Transport::Ud => Destination::Datagram {
                ah: pd.create_ah(path)?,
                qp_num: responder as u32,
                qkey: QKEY,
            },
            _ => Destination::Connected,
        };
        let rkey = rkey as u32;
        let session = Self {
            qp,
            to,
            sent,
            received,
            local_buffer,
            target_buffer,
            messages,
            peer_buffer: Remote { addr, rkey },
            srq,
            _target: target,
        };
        (0..RECEIVES).try_for_each(|slot| session.post_receive(slot))?;
        Ok(session)
    }

    pub fn post_receive(&self, slot: usize) -> Result<()> {
        let sge = self.messages.sge(slot * SLOT_BYTES, SLOT_BYTES);
        let request = [RecvWr::new(slot as u64, sge)];
        match &self.srq {
            Some(srq) => srq.post_recv(&request)?,
            None => self.qp.post_recv(&request)?,
        }
        Ok(())
    }
}

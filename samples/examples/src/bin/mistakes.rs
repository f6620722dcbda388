// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Makes common mistakes on purpose, to show what `run --explain` says about them.

use anyhow::{bail, ensure, Result};
use ferro_verbs::{
    Access, Context, Cq, Destination, Mask, Memory, Mr, Op, Pd, Qp, QpAttr, QpInit, QpType, RecvWr,
    Remote, SendWr, Sge, State, Status,
};

const BYTES: usize = 4096;

/// Two QPs of this node, and how they are going to be connected.
struct Bench {
    pd: Pd,
    cq: Cq,
    region: Mr,
    qps: [Qp; 2],
    attrs: [QpAttr; 2],
    peer_state: State,
}

impl Bench {
    fn new(context: &Context) -> Result<Self> {
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(8)?);
        let region = pd.register(
            &Memory::new(BYTES)?,
            Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        )?;
        let new_qp = || pd.create_qp(QpInit::new(QpType::RC, &cq, 2));
        let (qps, path) = ([new_qp()?, new_qp()?], context.address(1)?.loopback());
        let attrs = [1, 0].map(|peer| QpAttr {
            timeout: 10,
            rnr_retry: 1,
            ..QpAttr::towards(path, qps[peer].number())
        });
        Ok(Self {
            pd,
            cq,
            region,
            qps,
            attrs,
            peer_state: State::RTS,
        })
    }

    fn post(&self, op: Op<'_>, sge: Sge) -> Result<()> {
        Ok(self.qps[0].post_send(&[SendWr::new(op, sge, &Destination::Connected)])?)
    }

    fn connect(&self) -> Result<()> {
        self.qps[0].bring_up(self.attrs[0], State::RTS)?;
        Ok(self.qps[1].bring_up(self.attrs[1], self.peer_state)?)
    }

    /// Connects, and carries out a request, for which the peer may have a receive.
    fn perform(&self, op: Op<'_>, sge: Sge, room: Option<usize>) -> Result<()> {
        self.connect()?;
        if let Some(bytes) = room {
            self.qps[1].post_recv(&[RecvWr::new(0, self.region.sge(0, bytes))])?;
        }
        self.post(op, sge)?;
        self.complete()
    }

    /// Waits for the requester's next completion.
    fn complete(&self) -> Result<()> {
        loop {
            if let Some(wc) = self
                .cq
                .poll()?
                .filter(|wc| wc.qp_num == self.qps[0].number())
            {
                ensure!(wc.status == Status::SUCCESS, "{:?}", wc.status);
                return Ok(());
            }
        }
    }

    fn write_to(&self, target: Remote) -> Result<()> {
        self.perform(Op::Write(target), self.region.sge(0, BYTES), None)
    }

    fn write_after(&mut self, change: fn(&mut Self)) -> Result<()> {
        change(self);
        self.write_to(self.region.at(0))
    }
}

type Mistake = fn(&mut Bench) -> Result<()>;

const MISTAKES: &[(&str, Mistake)] = &[
    ("rkey", |b| {
        b.write_to(Remote {
            rkey: 0x1234,
            ..b.region.at(0)
        })
    }),
    ("range", |b| b.write_to(b.region.at(16))),
    ("lkey", |b| {
        b.perform(
            Op::Send,
            Sge {
                lkey: 0x1234,
                ..b.region.sge(0, 8)
            },
            Some(8),
        )
    }),
    ("region-access", |b| {
        b.perform(Op::Read(b.region.at(0)), b.region.sge(0, 8), None)
    }),
    ("qp-access", |b| {
        b.write_after(|b| b.attrs[1].access = Access::REMOTE_READ)
    }),
    ("lid", |b| b.write_after(|b| b.attrs[0].ah_attr.dlid = 99)),
    ("qp-number", |b| {
        b.write_after(|b| b.attrs[0].dest_qp_num = 0xbad)
    }),
    ("psn", |b| {
        b.write_after(|b| (b.attrs[0].sq_psn, b.attrs[1].rq_psn) = (0x20, 0x10))
    }),
    ("mtu", |b| b.write_after(|b| b.attrs[1].path_mtu += 1)),
    ("peer-state", |b| {
        b.write_after(|b| b.peer_state = State::INIT)
    }),
    ("no-receive", |b| {
        b.perform(Op::Send, b.region.sge(0, 8), None)
    }),
    ("short-receive", |b| {
        b.perform(Op::Send, b.region.sge(0, 64), Some(8))
    }),
    ("mask", |b| {
        let mask = Mask::required(QpType::RC, State::INIT) - Mask::PKEY_INDEX;
        Ok(b.qps[0].modify(b.attrs[0].to(State::INIT), mask)?)
    }),
    ("rnr-timer", |b| {
        b.write_after(|b| b.attrs[0].min_rnr_timer = 200)
    }),
    ("read-depth", |b| {
        b.attrs[1].max_dest_rd_atomic = 1;
        let rights = Access::LOCAL_WRITE | Access::REMOTE_READ;
        b.region = b.pd.register(&b.region, rights)?;
        b.connect()?;
        let read = SendWr::new(
            Op::Read(b.region.at(0)),
            b.region.sge(8, 8),
            &Destination::Connected,
        );
        b.qps[0].post_send(&[read.clone(), read])?;
        b.complete().and_then(|()| b.complete())
    }),
    ("early-send", |b| b.post(Op::Send, b.region.sge(0, 8))),
    ("local-write", |b| {
        Ok(b.pd.register(&b.region, Access::REMOTE_WRITE).map(drop)?)
    }),
    ("depth", |b| {
        Ok(b.pd
            .create_qp(QpInit::new(QpType::RC, &b.cq, 1 << 20))
            .map(drop)?)
    }),
    ("full-queue", |b| {
        b.qps[0].bring_up(b.attrs[0], State::INIT)?;
        Ok(b.qps[0].post_recv(&vec![RecvWr::new(0, b.region.sge(0, 8)); 1000])?)
    }),
];

fn main() -> Result<()> {
    let wanted = Vec::from_iter(std::env::args().skip(1));
    let names = Vec::from_iter(MISTAKES.iter().map(|mistake| mistake.0));
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        bail!("{unknown:?} is none of {}", names.join(", "));
    }
    let context = Context::open(None)?;
    for (name, make) in MISTAKES {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            match make(&mut Bench::new(&context)?) {
                Ok(()) => bail!("the mistake {name} went unpunished"),
                Err(error) => println!("{name}: {error}"),
            }
        }
    }
    Ok(())
}

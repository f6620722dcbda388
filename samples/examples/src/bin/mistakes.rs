// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Makes common mistakes on purpose, to show what `run --explain` says about them.

use anyhow::{bail, ensure, Result};
use ferro_verbs::{
    Access, Context, Cq, Destination, Grh, Mask, Memory, Mr, Op, Pd, Protection, Qp, QpAttr,
    QpInit, QpType, RecvWr, Remote, SendWr, Sge, State, Status,
};

const BYTES: usize = 4096;

/// Two QPs of this node, and the attributes with which they will be connected.
struct QpPair {
    pd: Pd,
    cq: Cq,
    mr: Mr,
    qps: [Qp; 2],
    attrs: [QpAttr; 2],
    peer_state: State,
}

impl QpPair {
    fn new(context: &Context) -> Result<Self> {
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(8)?);
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let mr = pd.register(&Memory::new(BYTES)?, access)?;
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
            mr,
            qps,
            attrs,
            peer_state: State::RTS,
        })
    }

    fn grh(&mut self) -> &mut Grh {
        self.attrs[0].ah_attr.grh.get_or_insert_default()
    }

    fn post(&self, op: Op<'_>, sge: Sge) -> Result<()> {
        Ok(self.qps[0].post_send(&[SendWr::new(op, sge, &Destination::Connected)])?)
    }

    fn connect(&self) -> Result<()> {
        self.qps[0].bring_up(self.attrs[0], State::RTS)?;
        Ok(self.qps[1].bring_up(self.attrs[1], self.peer_state)?)
    }

    /// Connects, posts a receive of `recv_bytes` at the peer if given, and runs one send WR.
    fn post_and_wait(&self, op: Op<'_>, sge: Sge, recv_bytes: Option<usize>) -> Result<()> {
        self.connect()?;
        if let Some(bytes) = recv_bytes {
            self.qps[1].post_recv(&[RecvWr::new(0, self.mr.sge(0, bytes))])?;
        }
        self.post(op, sge)?;
        self.wait_for_send()
    }

    /// Waits for the requester's next completion.
    fn wait_for_send(&self) -> Result<()> {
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
        self.post_and_wait(Op::Write(target), self.mr.sge(0, BYTES), None)
    }

    /// A region that may be written, with on-demand paging, whose page has this protection.
    fn paged_region(&self, protection: Protection) -> Result<Mr> {
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::ON_DEMAND;
        let region = self.pd.register(&Memory::new(BYTES)?, access)?;
        region.protect(protection)?;
        Ok(region)
    }

    fn write_after(&mut self, change: fn(&mut Self)) -> Result<()> {
        change(self);
        self.write_to(self.mr.at(0))
    }
}

type Mistake = fn(&mut QpPair) -> Result<()>;

const MISTAKES: &[(&str, Mistake)] = &[
    ("rkey", |p| {
        p.write_to(Remote {
            rkey: 0x1234,
            ..p.mr.at(0)
        })
    }),
    ("range", |p| p.write_to(p.mr.at(16))),
    ("lkey", |p| {
        let sge = Sge {
            lkey: 0x1234,
            ..p.mr.sge(0, 8)
        };
        p.post_and_wait(Op::Send, sge, Some(8))
    }),
    ("region-access", |p| {
        p.post_and_wait(Op::Read(p.mr.at(0)), p.mr.sge(0, 8), None)
    }),
    ("qp-access", |p| {
        p.write_after(|p| p.attrs[1].access = Access::REMOTE_READ)
    }),
    ("qp-number", |p| {
        p.write_after(|p| p.attrs[0].dest_qp_num = 0xbad)
    }),
    ("psn", |p| {
        p.write_after(|p| (p.attrs[0].sq_psn, p.attrs[1].rq_psn) = (0x20, 0x10))
    }),
    ("mtu", |p| p.write_after(|p| p.attrs[1].path_mtu += 1)),
    ("peer-state", |p| {
        p.write_after(|p| p.peer_state = State::INIT)
    }),
    ("no-receive", |p| {
        p.post_and_wait(Op::Send, p.mr.sge(0, 8), None)
    }),
    ("short-receive", |p| {
        p.post_and_wait(Op::Send, p.mr.sge(0, 64), Some(8))
    }),
    ("mask", |p| {
        let mask = Mask::required(QpType::RC, State::INIT) - Mask::PKEY_INDEX;
        Ok(p.qps[0].modify(p.attrs[0].to(State::INIT), mask)?)
    }),
    ("rnr-timer", |p| {
        p.write_after(|p| p.attrs[0].min_rnr_timer = 200)
    }),
    ("read-depth", |p| {
        p.attrs[1].max_dest_rd_atomic = 1;
        let access = Access::LOCAL_WRITE | Access::REMOTE_READ;
        p.mr = p.pd.register(&p.mr, access)?;
        p.connect()?;
        let (op, sge) = (Op::Read(p.mr.at(0)), p.mr.sge(8, 8));
        let read = SendWr::new(op, sge, &Destination::Connected);
        p.qps[0].post_send(&[read.clone(), read])?;
        p.wait_for_send().and_then(|()| p.wait_for_send())
    }),
    ("unmapped-page", |p| {
        let paged = p.paged_region(Protection::None)?;
        p.post_and_wait(Op::Write(p.mr.at(0)), paged.sge(0, 8), None)
    }),
    ("read-only-page", |p| {
        let paged = p.paged_region(Protection::Read)?;
        p.attrs[0].rnr_retry = 7;
        p.write_to(paged.at(0))
    }),
    ("early-send", |p| p.post(Op::Send, p.mr.sge(0, 8))),
    ("local-write", |p| {
        Ok(p.pd.register(&p.mr, Access::REMOTE_WRITE).map(drop)?)
    }),
    ("depth", |p| {
        Ok(p.pd
            .create_qp(QpInit::new(QpType::RC, &p.cq, 1 << 20))
            .map(drop)?)
    }),
    ("full-queue", |p| {
        p.qps[0].bring_up(p.attrs[0], State::INIT)?;
        Ok(p.qps[0].post_recv(&vec![RecvWr::new(0, p.mr.sge(0, 8)); 1000])?)
    }),
];

const ON_INFINIBAND: &[(&str, Mistake)] =
    &[("lid", |p| p.write_after(|p| p.attrs[0].ah_attr.dlid = 99))];

/// The usual path has an IPv4 GID, and entry 0 is the link-local IPv6 address.
const ON_ROCE: &[(&str, Mistake)] = &[
    ("no-grh", |p| {
        p.write_after(|p| p.attrs[0].ah_attr.grh = None)
    }),
    ("gid-index", |p| p.write_after(|p| p.grh().sgid_index = 40)),
    ("address-family", |p| {
        p.write_after(|p| p.grh().sgid_index = 0)
    }),
    ("neighbour", |p| p.write_after(|p| p.grh().dgid[15] = 253)),
];

fn main() -> Result<()> {
    let wanted = Vec::from_iter(std::env::args().skip(1));
    let context = Context::open(None)?;
    let of_link = if context.address(1)?.ethernet {
        ON_ROCE
    } else {
        ON_INFINIBAND
    };
    let mistakes = [MISTAKES, of_link].concat();
    let names = Vec::from_iter(mistakes.iter().map(|mistake| mistake.0));
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        bail!("{unknown:?} is none of {}", names.join(", "));
    }
    for (name, make) in &mistakes {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            match make(&mut QpPair::new(&context)?) {
                Ok(()) => bail!("the mistake {name} caused no error"),
                Err(error) => println!("{name}: {error}"),
            }
        }
    }
    Ok(())
}

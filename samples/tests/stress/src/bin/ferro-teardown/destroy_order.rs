// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Destroying a responder's objects in any order, while writes arrive through all of them.

use crate::flood::{connect, retry_until_interrupted, Flood, BYTES, DEPTH, GROUP, WRITABLE};
use crate::{wait_for, Poisoned};
use anyhow::{anyhow, bail, ensure, Context as _, Result};
use ferro_verbs::{
    errno, Access, Binding, Context, Cq, Memory, Mr, Mw, MwType, Op, Pd, Qp, QpInit, QpType,
    RecvWr, Remote, Srq, Status,
};
use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Qp,
    Window,
    Region,
    Srq,
    Cq,
    Pd,
}

const KINDS: [Kind; 6] = [
    Kind::Qp,
    Kind::Window,
    Kind::Region,
    Kind::Srq,
    Kind::Cq,
    Kind::Pd,
];

/// The last write of each group takes a receive, and the queue is topped up for each object.
const RECEIVES: u32 = (KINDS.len() as u32 + 1) * DEPTH / GROUP;

impl Kind {
    /// The objects that must be destroyed first.
    fn users(self) -> &'static [Self] {
        match self {
            Self::Qp | Self::Window => &[],
            Self::Region => &[Self::Window],
            Self::Srq | Self::Cq => &[Self::Qp],
            Self::Pd => &[Self::Qp, Self::Window, Self::Region, Self::Srq],
        }
    }
}

enum Object {
    Qp(Qp),
    Window(Mw),
    Region(Mr),
    Srq(Srq),
    Cq(Cq),
    Pd(Pd),
}

impl Object {
    fn destroy(self) -> Result<()> {
        match self {
            Self::Qp(qp) => drop(qp),
            Self::Window(window) => drop(window),
            Self::Region(region) => (region.deregister()).map_err(|_| anyhow!("it was refused"))?,
            Self::Srq(_) | Self::Cq(_) | Self::Pd(_) => {}
        }
        Ok(())
    }

    fn expect_busy(self) -> Result<Self> {
        let error = match self {
            Self::Region(region) => {
                let refused = region.deregister().err();
                return refused.map(Self::Region).context("it went while in use");
            }
            Self::Srq(ref srq) => srq.destroy_in_use(),
            Self::Cq(ref cq) => cq.destroy_in_use(),
            Self::Pd(ref pd) => pd.destroy_in_use(),
            Self::Qp(_) | Self::Window(_) => bail!("nothing uses it"),
        };
        ensure!(error.errno == errno::EBUSY, error);
        Ok(self)
    }
}

/// Makes one object of each kind, in the order of [`KINDS`], and starts the flood.
fn create(context: &Context, memory: &Memory, flood: &mut Flood) -> Result<[Object; 6]> {
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(RECEIVES + 1)?);
    let srq = pd.create_srq(RECEIVES, 1)?;
    let qp = pd.create_qp(QpInit {
        srq: Some(&srq),
        ..QpInit::new(QpType::RC, &cq, 1)
    })?;
    let region = pd.register(memory, WRITABLE | Access::MW_BIND)?;
    let window = pd.alloc_mw(MwType::TYPE_1)?;
    srq.post_recv(&vec![RecvWr::new(0, region.sge(0, 0)); RECEIVES as usize])?;
    connect(context, &qp, flood.number())?;
    let binding = Binding {
        mr: &region,
        offset: 0,
        len: BYTES,
        access: Access::REMOTE_WRITE,
    };
    qp.bind(0, &window, binding)?;
    let bound = wait_for("the bind", || Ok(cq.poll()?))?.status;
    ensure!(bound == Status::SUCCESS, "the bind ended with {bound:?}");

    let at = Remote {
        rkey: window.rkey(),
        ..region.at(0)
    };
    flood.connect_to(qp.number())?;
    flood.start(|place| match place == GROUP - 1 {
        true => Op::WriteImm(at, 0),
        false => Op::Write(at),
    })?;
    flood.await_arrival(memory)?;
    Ok([
        Object::Qp(qp),
        Object::Window(window),
        Object::Region(region),
        Object::Srq(srq),
        Object::Cq(cq),
        Object::Pd(pd),
    ])
}

/// Destroying an object that is in use must fail without harm to the traffic; it is tried again
/// later. Returns whether the first destruction interrupted the traffic.
fn destroy_in(order: &[Kind], context: &Context, flood: &mut Flood) -> Result<bool> {
    let memory = Memory::new(BYTES)?;
    let mut objects = Vec::from_iter(KINDS.into_iter().zip(create(context, &memory, flood)?));
    objects.sort_by_key(|(kind, _)| order.iter().position(|other| other == kind));
    let mut queue = VecDeque::from(objects);
    let mut poisoned = None;
    while let Some((kind, object)) = queue.pop_front() {
        if poisoned.is_none() {
            flood.refill()?;
        }
        let title = || format!("destroying the {kind:?}");
        if queue.iter().any(|(other, _)| kind.users().contains(other)) {
            queue.push_back((kind, object.expect_busy().with_context(title)?));
        } else {
            object.destroy().with_context(title)?;
            // The QP or the MW is destroyed first, and every write needs both.
            poisoned.get_or_insert_with(|| Poisoned::new(&memory));
        }
    }
    let status = flood.finish()?;
    poisoned.iter().try_for_each(Poisoned::check)?;
    match status {
        Status::SUCCESS => Ok(false),
        Status::REM_ACCESS_ERR | Status::RETRY_EXC_ERR => Ok(true),
        other => bail!("the traffic ended with {other:?}"),
    }
}

fn permutations(kinds: &[Kind]) -> Vec<Vec<Kind>> {
    let Some((&first, rest)) = kinds.split_first() else {
        return vec![Vec::new()];
    };
    let with_first = |order: Vec<Kind>| {
        (0..=order.len()).map(move |at| [&order[..at], &[first], &order[at..]].concat())
    };
    permutations(rest)
        .into_iter()
        .flat_map(with_first)
        .collect()
}

/// Tries `count` of the 720 orders.
pub fn run(flood: &mut Flood, seed: u64, count: usize) -> Result<()> {
    let mut orders = permutations(&KINDS);
    ensure!(
        count <= orders.len(),
        "there are only {} orders",
        orders.len()
    );
    fastrand::Rng::with_seed(seed).shuffle(&mut orders);
    let context = Context::open(None)?;
    orders[..count].iter().try_for_each(|order| {
        retry_until_interrupted(|| destroy_in(order, &context, flood))
            .with_context(|| format!("{order:?}"))
    })
}

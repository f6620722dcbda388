// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One thread's objects, and its choice of what to do next.

use crate::{
    common::Common,
    keys::Keys,
    links::Link,
    memory::{Domain, Region, Window, SHARED_PD},
    queues::{Expected, Inbox, SharedQueue},
};
use anyhow::{ensure, Context as _, Result};
use fastrand::Rng;
use ferro_verbs::{Context, Cq, Memory, Path};
use std::{cell::RefCell, collections::BTreeMap, rc::Rc, sync::atomic::Ordering};

/// How often each outcome was seen.
pub type Tally = BTreeMap<String, u64>;

pub const ARENA_BYTES: usize = 16 << 10;

pub struct Worker<'a> {
    pub common: &'a Common,
    pub index: usize,
    pub rng: Rng,
    pub context: Context,
    pub path: Path,
    /// One for each end of the links, so that no transfer overlaps itself.
    pub arenas: [Memory; 2],
    pub keys: Keys,
    /// The first PD and the first CQ are the shared ones.
    pub pds: Vec<Domain>,
    pub cqs: Vec<Cq>,
    pub srqs: Vec<Rc<RefCell<SharedQueue>>>,
    pub inbox: Inbox,
    // Windows drop first, since a region cannot go while one is bound to it.
    pub windows: Vec<Window>,
    pub regions: Vec<Region>,
    pub links: Vec<Link>,
    pub expected: Vec<Expected>,
    last_id: u64,
    tally: Tally,
}

type Step<'a> = fn(&mut Worker<'a>) -> Result<()>;
type LinkStep<'a> = fn(&mut Worker<'a>, &mut Link, usize) -> Result<()>;

impl<'a> Worker<'a> {
    pub fn new(common: &'a Common, index: usize, seed: u64) -> Result<Self> {
        let (context, pd) = (common.context.local(), common.pd.local());
        let arenas = [Memory::new(ARENA_BYTES)?, Memory::new(ARENA_BYTES)?];
        Ok(Self {
            common,
            index,
            rng: Rng::with_seed(seed),
            path: context.address(1)?.loopback(),
            keys: Keys::new(&arenas, common),
            inbox: Inbox::new(common, &pd)?,
            pds: vec![Domain { id: SHARED_PD, pd }],
            cqs: vec![common.cq.local()],
            context,
            arenas,
            srqs: Vec::new(),
            windows: Vec::new(),
            regions: Vec::new(),
            links: Vec::new(),
            expected: Vec::new(),
            last_id: SHARED_PD,
            tally: Tally::new(),
        })
    }

    pub fn run(mut self, steps: u64) -> Result<Tally> {
        // With these in stock, a message seldom takes the receive that was posted for it.
        self.post_slot()?;
        for number in 0..steps {
            self.step().with_context(|| format!("step {number}"))?;
        }
        self.common.finish.wait();
        self.check_claims()?;
        (self.common.unused).fetch_add(self.inbox.posted(), Ordering::Relaxed);
        Ok(self.tally)
    }

    fn step(&mut self) -> Result<()> {
        let of_objects: [(_, Step<'a>); 11] = [
            (1, Self::change_pds),
            (2, Self::change_cqs),
            (2, Self::resize_any_cq),
            (2, Self::change_srqs),
            (3, Self::modify_srq),
            (3, Self::register),
            (2, Self::reregister),
            (2, Self::deregister),
            (3, Self::change_windows),
            (4, Self::change_links),
            (4, Self::scribble),
        ];
        let of_links: [(_, LinkStep<'a>); 7] = [
            (8, Self::modify),
            (4, Self::query),
            (18, Self::post_receives),
            (50, Self::post_sends),
            (2, Self::post_nonsense),
            (4, Self::count),
            (2, Self::destroy_in_use),
        ];
        if self.links.is_empty() || self.rng.u8(..4) == 0 {
            self.weighted(&of_objects)(self)?;
        } else {
            let (place, side) = (self.rng.usize(..self.links.len()), self.rng.usize(..2));
            let mut link = self.links.swap_remove(place);
            if self.rng.u8(..3) == 0 {
                self.repair(&mut link)?;
            }
            let outcome = self.weighted(&of_links)(self, &mut link, side);
            (outcome.and_then(|()| self.collect(&link)))
                .with_context(|| format!("at end {side} of {link}"))?;
            self.links.push(link);
        }
        self.check_claims()?;
        self.keys.check_bytes(&self.arenas)
    }

    pub fn weighted<T: Copy>(&mut self, choices: &[(usize, T)]) -> T {
        let tickets =
            (choices.iter()).flat_map(|&(weight, choice)| (0..weight).map(move |_| choice));
        let tickets = Vec::from_iter(tickets);
        self.pick(&tickets)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub fn rarely(&mut self) -> bool {
        self.rng.u8(..12) == 0
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn note(&mut self, what: String) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// Checks that a verb succeeded, or was refused with the errno that was predicted.
    pub fn verb<T>(
        &mut self,
        name: &str,
        refusal: Option<i32>,
        outcome: ferro_verbs::Result<T>,
    ) -> Result<Option<T>> {
        let errno = outcome.as_ref().err().map(|error| error.errno);
        ensure!(
            errno == refusal,
            "{name} gave errno {errno:?}, not {refusal:?}"
        );
        self.note(format!("{name} {}", errno.map_or("done", |_| "refused")));
        Ok(outcome.ok())
    }
}

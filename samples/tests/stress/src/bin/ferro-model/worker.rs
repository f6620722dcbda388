// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One thread's objects, and its choice of what to do next.

use crate::{
    keys::Keys,
    memory::{Domain, Region, Window, SHARED_PD},
    qps::QpPair,
    queues::{Expected, SrqModel, SrqSlots},
    shared::SharedState,
};
use anyhow::{ensure, Context as _, Result};
use fastrand::Rng;
use ferro_verbs::{Context, Cq, Memory, Path};
use std::{cell::RefCell, collections::BTreeMap, rc::Rc, sync::atomic::Ordering};

/// How often each outcome was seen.
pub type Tally = BTreeMap<String, u64>;

pub const ARENA_BYTES: usize = 16 << 10;

pub struct Worker<'a> {
    pub shared: &'a SharedState,
    pub index: usize,
    pub rng: Rng,
    pub context: Context,
    pub path: Path,
    /// One buffer for each end of the pairs, so that no transfer overlaps itself.
    pub arenas: [Memory; 2],
    pub keys: Keys,
    /// The first PD and the first CQ are the shared ones.
    pub pds: Vec<Domain>,
    pub cqs: Vec<Cq>,
    pub srqs: Vec<Rc<RefCell<SrqModel>>>,
    pub slots: SrqSlots,
    // MWs drop first, since an MR cannot be deregistered while one is bound to it.
    pub windows: Vec<Window>,
    pub regions: Vec<Region>,
    pub pairs: Vec<QpPair>,
    pub expected: Vec<Expected>,
    last_id: u64,
    tally: Tally,
}

type Step<'a> = fn(&mut Worker<'a>) -> Result<()>;
type PairStep<'a> = fn(&mut Worker<'a>, &mut QpPair, usize) -> Result<()>;

impl<'a> Worker<'a> {
    pub fn new(shared: &'a SharedState, index: usize, seed: u64) -> Result<Self> {
        let (context, pd) = (shared.context.local(), shared.pd.local());
        let arenas = [Memory::new(ARENA_BYTES)?, Memory::new(ARENA_BYTES)?];
        Ok(Self {
            shared,
            index,
            rng: Rng::with_seed(seed),
            path: context.address(1)?.loopback(),
            keys: Keys::new(&arenas, shared),
            slots: SrqSlots::new(shared, &pd)?,
            pds: vec![Domain { id: SHARED_PD, pd }],
            cqs: vec![shared.cq.local()],
            context,
            arenas,
            srqs: Vec::new(),
            windows: Vec::new(),
            regions: Vec::new(),
            pairs: Vec::new(),
            expected: Vec::new(),
            last_id: SHARED_PD,
            tally: Tally::new(),
        })
    }

    pub fn run(mut self, steps: u64) -> Result<Tally> {
        // With a spare receive posted, a message seldom consumes the one that was posted for it.
        self.post_slot()?;
        for number in 0..steps {
            self.step().with_context(|| format!("step {number}"))?;
        }
        self.shared.finish.wait();
        self.check_deliveries()?;
        (self.shared.unused).fetch_add(self.slots.posted(), Ordering::Relaxed);
        Ok(self.tally)
    }

    fn step(&mut self) -> Result<()> {
        let object_steps: [(_, Step<'a>); 11] = [
            (1, Self::change_pds),
            (2, Self::change_cqs),
            (2, Self::resize_any_cq),
            (2, Self::change_srqs),
            (3, Self::modify_srq),
            (3, Self::register),
            (2, Self::reregister),
            (2, Self::deregister),
            (3, Self::change_windows),
            (4, Self::change_pairs),
            (4, Self::randomize_memory),
        ];
        let pair_steps: [(_, PairStep<'a>); 7] = [
            (8, Self::modify),
            (4, Self::query),
            (18, Self::post_receives),
            (50, Self::post_sends),
            (2, Self::post_invalid),
            (4, Self::add_to_counter),
            (2, Self::destroy_in_use),
        ];
        if self.pairs.is_empty() || self.rng.u8(..4) == 0 {
            self.weighted(&object_steps)(self)?;
        } else {
            let (place, side) = (self.rng.usize(..self.pairs.len()), self.rng.usize(..2));
            let mut pair = self.pairs.swap_remove(place);
            if self.rng.u8(..3) == 0 {
                self.bring_to_rts(&mut pair)?;
            }
            let outcome = self.weighted(&pair_steps)(self, &mut pair, side);
            (outcome.and_then(|()| self.collect(&pair)))
                .with_context(|| format!("at end {side} of {pair}"))?;
            self.pairs.push(pair);
        }
        self.check_deliveries()?;
        self.keys.check_bytes(&self.arenas)
    }

    pub fn weighted<T: Copy>(&mut self, choices: &[(usize, T)]) -> T {
        let weighted =
            (choices.iter()).flat_map(|&(weight, choice)| (0..weight).map(move |_| choice));
        let weighted = Vec::from_iter(weighted);
        self.pick(&weighted)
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

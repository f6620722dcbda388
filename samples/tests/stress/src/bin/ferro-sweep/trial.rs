// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One call with one injected failure, and the sweep over all of a call's steps.

use crate::injector::Injector;
use anyhow::{ensure, Context, Result};
use ferro_stress::resources::ResourceCounter;
use ferro_verbs::errno::{EFAULT, ENOMEM};
use std::{cell::Cell, collections::BTreeMap, io, rc::Rc, time::Instant};

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    /// No step failed. If the trial was to count them, there were this many.
    NotInjected(u32),
    /// A step failed, but the call succeeded.
    Tolerated,
    Failed(i32),
}

pub struct Trial<'a> {
    resources: &'a ResourceCounter,
    injector: &'a dyn Injector,
    nth: Option<u32>,
    outcome: Cell<Outcome>,
}

impl<'a> Trial<'a> {
    pub fn new(
        resources: &'a ResourceCounter,
        injector: &'a dyn Injector,
        nth: Option<u32>,
    ) -> Self {
        Self {
            resources,
            injector,
            nth,
            outcome: Cell::new(Outcome::NotInjected(0)),
        }
    }

    /// Makes the call with the injector armed. If it fails, no resource count may have changed.
    pub fn attempt<T>(&self, call: impl FnOnce() -> Result<T, i32>) -> Result<Result<T, i32>> {
        let before = self.resources.snapshot()?;
        self.injector.arm(self.nth)?;
        let result = call();
        let steps = self.injector.disarm()?;
        let fired = self.nth.is_some() && steps > 0;
        if let Err(errno) = result {
            let error = io::Error::from_raw_os_error(errno);
            ensure!(fired, "it failed by itself: {error}");
            ensure!(errno > 0, "it failed with the error number {errno}");
            (self.resources.snapshot()?.must_equal(&before))
                .with_context(|| format!("after {error}"))?;
            self.outcome.set(Outcome::Failed(errno));
        } else if fired {
            self.outcome.set(Outcome::Tolerated);
        } else {
            self.outcome.set(Outcome::NotInjected(steps));
        }
        Ok(result)
    }

    /// Calls a verb, and returns `None` if it fails with an error that names the cause.
    pub fn verb<T>(&self, call: impl FnOnce() -> ferro_verbs::Result<T>) -> Result<Option<T>> {
        let result = self.attempt(|| call().map_err(|error| error.errno))?;
        if let Err(errno) = result {
            let error = io::Error::from_raw_os_error(errno);
            ensure!(errno == ENOMEM || self.failed_a_copy(), "{error}");
        }
        Ok(result.ok())
    }

    /// Calls a verb. If it fails, `unchanged` must hold, and a second call must succeed.
    pub fn change<T>(
        &self,
        call: impl Fn() -> ferro_verbs::Result<T>,
        unchanged: impl FnOnce() -> Result<()>,
    ) -> Result<T> {
        if let Some(value) = self.verb(&call)? {
            return Ok(value);
        }
        unchanged().context("after the failure")?;
        call().context("the second call")
    }

    pub fn create<T>(&self, call: impl Fn() -> ferro_verbs::Result<T>) -> Result<T> {
        self.change(call, || Ok(()))
    }

    pub fn failed_a_copy(&self) -> bool {
        self.injector.fails_copies() && self.outcome.get() == Outcome::Failed(EFAULT)
    }

    pub fn did_fail(&self) -> bool {
        matches!(self.outcome.get(), Outcome::Failed(_))
    }
}

pub struct Sweep {
    pub resources: Rc<ResourceCounter>,
    pub random: fastrand::Rng,
    /// How many steps of each call to fail, if not all.
    pub sample: Option<u32>,
    /// Only calls whose names contain this are swept.
    pub only: String,
}

impl Sweep {
    /// Runs the scenario once for each step, and prints a tally of the outcomes.
    pub fn run(
        &mut self,
        name: &str,
        injector: &dyn Injector,
        scenario: impl Fn(&Trial) -> Result<()>,
    ) -> Result<()> {
        if !name.contains(&self.only) {
            return Ok(());
        }
        let start = Instant::now();
        let mut tally = BTreeMap::<_, u32>::new();
        let has_failed = Cell::new(false);
        let mut fires = |nth| -> Result<bool> {
            let trial = Trial::new(&self.resources, injector, Some(nth));
            scenario(&trial).with_context(|| format!("{name}, failing step {nth}"))?;
            let outcome = match trial.outcome.get() {
                Outcome::NotInjected(_) => return Ok(false),
                Outcome::Tolerated => "absorbed".into(),
                Outcome::Failed(errno) => format!("errno-{errno}"),
            };
            has_failed.set(has_failed.get() || trial.did_fail());
            *tally.entry(outcome).or_default() += 1;
            Ok(true)
        };
        let mut steps = 0;
        if let Some(sample) = self.sample {
            let count = Trial::new(&self.resources, injector, None);
            scenario(&count).with_context(|| format!("{name}, failing no step"))?;
            if let Outcome::NotInjected(counted) = count.outcome.get() {
                steps = counted;
            }
            for nth in self.random.choose_multiple(1..steps, sample as usize) {
                fires(nth)?;
            }
            // The last step has the most to undo. Caches are warm now, so there may be fewer steps.
            while steps > 1 && !fires(steps)? {
                steps -= 1;
            }
            // The kernel tolerates many failures, and a sample of only those would show nothing.
            for nth in (1..=steps).take_while(|_| !has_failed.get()) {
                fires(nth)?;
            }
        } else {
            while fires(steps + 1)? {
                steps += 1;
            }
        }
        let outcomes: Vec<_> = (tally.iter().map(|(what, n)| format!("{what}={n}"))).collect();
        let (outcomes, seconds) = (outcomes.join(" "), start.elapsed().as_secs_f32());
        println!("{name}: {steps} steps, {outcomes} ({seconds:.1} s)");
        ensure!(has_failed.get(), "{name} never failed");
        Ok(())
    }
}

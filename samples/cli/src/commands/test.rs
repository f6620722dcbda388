// SPDX-License-Identifier: GPL-2.0 OR MIT

//! `ferro test` and `ferro soak`: picks cases, boots what they need, and counts the results.

use crate::build;
use crate::cluster::Cluster;
use crate::options::{Kernel, Options, Selection};
use crate::suites::{checked, GROUPS, SOAK_GROUPS};
use anyhow::{anyhow, bail, ensure, Result};
use std::sync::Mutex;
use std::time::{Instant, UNIX_EPOCH};

/// A group of cases. To add one, write a file in `suites/` and name it in [`GROUPS`].
pub struct Suite {
    pub name: &'static str,
    pub cases: fn(&mut Harness) -> Result<()>,
}

/// Groups of suites that run side by side, since one by itself often leaves a core idle.
const LANES: usize = 2;

#[derive(Default)]
struct Tally {
    listed: usize,
    passed: usize,
    skipped: usize,
    failed: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Passed,
    Failed(String),
    Skipped(String),
}

/// What a suite declares its cases to.
#[derive(Default)]
pub struct Harness {
    suite: &'static str,
    /// What the names of the wanted cases contain.
    text: String,
    /// Whether the filter, if there is one, names this suite.
    named: bool,
    list_only: bool,
    /// For everything that a case does at random.
    pub seed: u32,
    tally: Tally,
    built: Vec<(Kernel, Result<()>)>,
    /// Kept for the next case that wants the same; so is a failure to boot, which may be slow.
    cluster: Option<(Options, Option<Cluster>)>,
}

impl Harness {
    fn run_suite(&mut self, suite: &Suite) {
        self.suite = suite.name;
        if let Err(error) = (suite.cases)(self) {
            self.record("*", Outcome::Failed(format!("{error:#}")));
        }
    }

    /// Declares a case that needs no guest.
    pub fn case(&mut self, name: &str, test: impl FnOnce(&mut Self) -> Result<()>) {
        if self.wants(name) && !self.lists(name) {
            self.run(name, test);
        }
    }

    fn run(&mut self, name: &str, test: impl FnOnce(&mut Self) -> Result<()>) {
        let started = Instant::now();
        let outcome =
            test(self).map_or_else(|e| Outcome::Failed(format!("{e:#}")), |()| Outcome::Passed);
        self.report(
            name,
            &format!(" ({:.1} s)", started.elapsed().as_secs_f64()),
            outcome,
        );
    }

    /// Declares a case that runs on a cluster.
    pub fn guest_case(
        &mut self,
        name: &str,
        shape: &Options,
        test: impl FnOnce(&Cluster) -> Result<()>,
    ) {
        self.case(name, |harness| harness.on_cluster(shape, test));
    }

    /// Declares cases whose names are known only by running them. `run` gets the filter's text.
    pub fn batch(&mut self, run: impl FnOnce(&mut Self, &str) -> Result<()>) -> Result<()> {
        if !self.named || self.lists("*") {
            return Ok(());
        }
        run(self, &self.text.clone())
    }

    /// Runs `work` on a cluster of that shape, and then checks the kernels' logs.
    pub fn on_cluster<T>(
        &mut self,
        shape: &Options,
        work: impl FnOnce(&Cluster) -> Result<T>,
    ) -> Result<T> {
        if self
            .cluster
            .as_ref()
            .is_none_or(|(options, _)| options != shape)
        {
            self.shut_down();
            self.build(shape.kernel)?;
            self.cluster = Some((shape.clone(), None));
            let cluster = Cluster::start(shape, Vec::new())?;
            self.cluster = Some((shape.clone(), Some(cluster)));
        }
        let Some((_, Some(cluster))) = &self.cluster else {
            bail!("its guests did not boot for an earlier case");
        };
        let result = work(cluster).and_then(|value| cluster.check().map(|()| value));
        if result.is_err() {
            // What one failure left behind must not fail the next case.
            self.cluster = None;
        }
        result
    }

    /// Ends the current cluster, so that the next case gets a new one. One with the checkers on is
    /// first searched for what its cases have left behind.
    pub fn shut_down(&mut self) {
        if let Some((shape, Some(cluster))) = self.cluster.take() {
            if checked::is_checked(&shape) {
                self.run("nothing-left", |_| checked::nothing_is_left(&cluster));
            }
        }
    }

    /// Builds everything for `kernel`, once.
    pub fn build(&mut self, kernel: Kernel) -> Result<()> {
        let index = self
            .built
            .iter()
            .position(|(built, _)| *built == kernel)
            .unwrap_or_else(|| {
                self.built.push((kernel, build::everything(kernel)));
                self.built.len() - 1
            });
        self.built[index]
            .1
            .as_ref()
            .copied()
            .map_err(|error| anyhow!("{error:#}"))
    }

    /// Whether the filter selects the case.
    pub fn wants(&self, name: &str) -> bool {
        name.contains(&self.text)
    }

    /// With `--list`, prints the name and says that the case is not to be run.
    pub fn lists(&mut self, name: &str) -> bool {
        if self.list_only {
            println!("{}/{name}", self.suite);
            self.tally.listed += 1;
        }
        self.list_only
    }

    /// Counts a case that ran as part of a batch.
    pub fn record(&mut self, name: &str, outcome: Outcome) {
        self.report(name, "", outcome);
    }

    fn report(&mut self, name: &str, time: &str, outcome: Outcome) {
        let name = format!("{}/{name}", self.suite);
        match outcome {
            Outcome::Passed => {
                println!("PASS {name}{time}");
                self.tally.passed += 1;
            }
            Outcome::Skipped(reason) => {
                println!("SKIP {name}: {reason}");
                self.tally.skipped += 1;
            }
            Outcome::Failed(details) => {
                // One write, so that the other lane does not cut in.
                let details = details
                    .lines()
                    .fold(String::new(), |all, line| all + "\n    " + line);
                println!("FAIL {name}{time}{details}");
                self.tally.failed.push(name);
            }
        }
    }
}

fn names<'a>(groups: &'a [&[Suite]]) -> impl Iterator<Item = &'static str> + 'a {
    groups.iter().copied().flatten().map(|suite| suite.name)
}

/// Splits a filter into the suite that it names, if any, and the text to look for.
fn split<'a>(groups: &[&[Suite]], filter: &'a str) -> (Option<&'a str>, &'a str) {
    let (suite, text) = filter.split_once('/').unwrap_or((filter, ""));
    if names(groups).any(|known| known == suite) {
        (Some(suite), text)
    } else {
        (None, filter)
    }
}

pub fn test(selection: &Selection) -> Result<u8> {
    let (filter, list_only) = (selection.filter.as_str(), selection.list);
    // The tests repeat exactly, and each soak covers new ground.
    let (groups, seed) = match selection.soak {
        false => (GROUPS, 1),
        true => (SOAK_GROUPS, UNIX_EPOCH.elapsed()?.subsec_nanos()),
    };
    let seed = selection.seed.unwrap_or(seed);
    if selection.soak && !list_only {
        println!("---- seed {seed}");
    }
    if filter.is_empty() && !list_only {
        build::debug_kernel_in_background()?;
    }
    let (only, text) = split(groups, filter);
    let waiting = Mutex::new(groups.iter().copied());
    let run_lane = || {
        let mut harness = Harness {
            text: text.into(),
            named: only.is_some() || filter.is_empty(),
            list_only,
            seed,
            ..Harness::default()
        };
        for group in std::iter::from_fn(|| waiting.lock().ok()?.next()) {
            let is_wanted = |suite: &&Suite| only.is_none_or(|name| name == suite.name);
            for suite in group.iter().filter(is_wanted) {
                let started = Instant::now();
                harness.run_suite(suite);
                if filter.is_empty() && !list_only {
                    println!("---- {} took {} s", suite.name, started.elapsed().as_secs());
                }
            }
            // Which group comes next depends on timing, so none may inherit guests.
            harness.shut_down();
        }
        harness.tally
    };
    let tallies: Vec<_> = std::thread::scope(|scope| {
        let count = if list_only { 1 } else { LANES };
        let lanes: Vec<_> = (0..count).map(|_| scope.spawn(run_lane)).collect();
        let joined = lanes.into_iter().map(|lane| lane.join());
        joined
            .map(|tally| tally.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });

    let total = |count: fn(&Tally) -> usize| tallies.iter().map(count).sum::<usize>();
    let (listed, passed, skipped) = (
        total(|t| t.listed),
        total(|t| t.passed),
        total(|t| t.skipped),
    );
    let failed: Vec<_> = tallies.iter().flat_map(|tally| &tally.failed).collect();
    let suites = Vec::from_iter(names(groups)).join(", ");
    ensure!(
        listed + passed + skipped + failed.len() > 0,
        "no test matches {filter:?}; the suites are {suites}"
    );
    if !list_only {
        failed.iter().for_each(|name| println!("failed: {name}"));
        println!(
            "{passed} passed, {} failed, {skipped} skipped",
            failed.len()
        );
    }
    Ok((!failed.is_empty()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_name_a_suite_or_text() {
        let split = |filter| split(GROUPS, filter);
        assert_eq!(split(""), (None, ""));
        assert_eq!(split("lint"), (Some("lint"), ""));
        assert_eq!(
            split("clients/between/ib_"),
            (Some("clients"), "between/ib_")
        );
        assert_eq!(split("between/ib_"), (None, "between/ib_"));
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Runs the cases of one worker thread, and boots the clusters that they need.

use crate::support::checked;
use anyhow::{anyhow, bail, Result};
use ferro_cluster::{build, Cluster, Config, Kernel};
use std::time::Instant;

/// A group of cases. To add one, write a file in `suites/` and name it in `suites.rs`.
pub struct Suite {
    pub name: &'static str,
    pub cases: fn(&mut Harness) -> Result<()>,
}

#[derive(Default)]
pub struct Totals {
    pub listed: usize,
    pub passed: usize,
    pub skipped: usize,
    pub failed: Vec<String>,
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
    /// What the names of the selected cases contain.
    text: String,
    /// Whether the filter, if there is one, names this suite.
    named: bool,
    list_only: bool,
    /// The seed for everything that a case does at random.
    pub seed: u32,
    pub totals: Totals,
    built: Vec<(Kernel, Result<()>)>,
    /// Kept for the next case with the same configuration. So is a failed boot, which can be slow.
    cluster: Option<(Config, Option<Cluster>)>,
}

impl Harness {
    pub fn new(text: &str, named: bool, list_only: bool, seed: u32) -> Self {
        Self {
            text: text.into(),
            named,
            list_only,
            seed,
            ..Self::default()
        }
    }

    pub fn run_suite(&mut self, suite: &Suite) {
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
        config: &Config,
        test: impl FnOnce(&Cluster) -> Result<()>,
    ) {
        self.case(name, |harness| harness.on_cluster(config, test));
    }

    /// Declares cases whose names are known only by running them. `run` gets the filter's text.
    pub fn batch(&mut self, run: impl FnOnce(&mut Self, &str) -> Result<()>) -> Result<()> {
        if !self.named || self.lists("*") {
            return Ok(());
        }
        run(self, &self.text.clone())
    }

    /// Runs `work` on a cluster with that configuration, and then checks the kernels' logs.
    pub fn on_cluster<T>(
        &mut self,
        config: &Config,
        work: impl FnOnce(&Cluster) -> Result<T>,
    ) -> Result<T> {
        if self
            .cluster
            .as_ref()
            .is_none_or(|(current, _)| current != config)
        {
            self.shut_down();
            self.build(&config.kernel)?;
            self.cluster = Some((config.clone(), None));
            let cluster = Cluster::start(&Config {
                test_programs: true,
                ..config.clone()
            })?;
            self.cluster = Some((config.clone(), Some(cluster)));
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
    /// first checked for leaks.
    pub fn shut_down(&mut self) {
        if let Some((config, Some(cluster))) = self.cluster.take() {
            if checked::is_checked(&config) {
                self.run("nothing-left", |_| checked::nothing_is_left(&cluster));
            }
        }
    }

    /// Builds everything for `kernel`, once.
    pub fn build(&mut self, kernel: &Kernel) -> Result<()> {
        let config = Config {
            kernel: kernel.clone(),
            test_programs: true,
            ..Config::default()
        };
        let index = self
            .built
            .iter()
            .position(|(built, _)| built == kernel)
            .unwrap_or_else(|| {
                self.built
                    .push((kernel.clone(), build::for_config(&config)));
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
            self.totals.listed += 1;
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
                self.totals.passed += 1;
            }
            Outcome::Skipped(reason) => {
                println!("SKIP {name}: {reason}");
                self.totals.skipped += 1;
            }
            Outcome::Failed(details) => {
                // One write, so that the other worker's output does not interleave.
                let details = details
                    .lines()
                    .fold(String::new(), |all, line| all + "\n    " + line);
                println!("FAIL {name}{time}{details}");
                self.totals.failed.push(name);
            }
        }
    }
}

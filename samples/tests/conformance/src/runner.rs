// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Runs each test in a process of its own, and prints TAP.

use crate::device::{deadline, Device};
use ferro_verbs::{process::Child, QpType};
use std::{
    fmt::Display,
    panic::{self, AssertUnwindSafe, Location},
    time::{Duration, Instant},
};

/// The area whose tests take minutes.
pub const SLOW_AREA: &str = "capacity::";
/// The area whose tests reset the device under its other users.
pub const FATAL_AREA: &str = "fatal::";
/// A test that takes longer than this gets its time printed.
const SLOW: Duration = Duration::from_secs(2);
const SKIPPED: u8 = 77;

/// Why a test ended early. Any error converts to a failure that names the line of its `?`.
#[derive(Debug)]
pub enum Stop {
    Skip(String),
    Fail(String),
}

impl<E: Display> From<E> for Stop {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::Fail(format!("{}: {error}", Location::caller()))
    }
}

pub type Result<T = ()> = std::result::Result<T, Stop>;

pub struct Test {
    pub name: String,
    pub kind: QpType,
    pub body: fn(&Device) -> Result,
}

impl Test {
    pub fn is_slow(&self) -> bool {
        self.name.starts_with(SLOW_AREA)
    }

    /// Far more than the test needs on an overloaded emulator.
    fn time_limit(&self) -> Duration {
        4 * deadline() + Duration::from_secs(if self.is_slow() { 900 } else { 120 })
    }

    /// One test for each of `kinds`, named after it; without any, one test on RC.
    pub fn on(
        kinds: &[QpType],
        module: &str,
        name: &str,
        body: fn(&Device) -> Result,
    ) -> Vec<Self> {
        let area = module.rsplit("::").next().unwrap_or(module);
        let test = |kind, suffix: &str| Self {
            name: format!("{area}::{name}{suffix}"),
            kind,
            body,
        };
        let suffix = |kind| match kind {
            QpType::RC => "_rc",
            QpType::UC => "_uc",
            QpType::UD => "_ud",
            _ => "_xrc",
        };
        match kinds {
            [] => vec![test(QpType::RC, "")],
            _ => kinds.iter().map(|&kind| test(kind, suffix(kind))).collect(),
        }
    }
}

/// Lists an area's tests, each with the transports that it runs on.
macro_rules! tests {
    ($($body:ident $(: $kinds:expr)?,)*) => {
        pub fn tests() -> Vec<$crate::runner::Test> {
            let mut tests = Vec::new();
            $(
                let kinds: &[&[ferro_verbs::QpType]] = &[$($kinds)?];
                tests.extend($crate::runner::Test::on(&kinds.concat(), module_path!(), stringify!($body), $body));
            )*
            tests
        }
    };
}
pub(crate) use tests;

/// Starts `body` in a new process.
pub fn spawn(body: impl FnOnce() -> Result) -> ferro_verbs::Result<Child> {
    Child::fork(|| match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => 0,
        Ok(Err(Stop::Skip(reason))) => {
            println!("{reason}");
            SKIPPED
        }
        Ok(Err(Stop::Fail(message))) => {
            println!("{message}");
            1
        }
        Err(_) => 1,
    })
}

/// Waits for a process from [`spawn`], and returns its output if it succeeded.
pub fn finish(mut child: Child, timeout: Duration) -> Result<String> {
    let status = child.wait(timeout)?;
    let output = child.output()?;
    match status.map(|status| (status.code(), status)) {
        Some((Some(0), _)) => Ok(output),
        Some((Some(code), _)) if code == SKIPPED.into() => Err(Stop::Skip(
            output.lines().last().unwrap_or_default().to_owned(),
        )),
        Some((Some(1), _)) => Err(Stop::Fail(output)),
        Some((_, status)) => Err(Stop::Fail(format!("{output}ended with {status}"))),
        None => Err(Stop::Fail(format!(
            "{output}still running after {timeout:?}"
        ))),
    }
}

fn diagnose(text: &str) {
    for line in text.lines().filter(|line| !line.is_empty()) {
        println!("# {line}");
    }
}

/// Returns whether no test failed.
pub fn run(device: &str, tests: &[Test]) -> bool {
    panic::set_hook(Box::new(|info| eprintln!("{info}")));
    println!("1..{}", tests.len());
    let (mut failed, mut skipped) = (0, 0);
    for (number, test) in (1..).zip(tests) {
        let start = Instant::now();
        let child = spawn(|| (test.body)(&Device::open(device, test.kind)?));
        let name = &test.name;
        match child
            .map_err(Stop::from)
            .and_then(|child| finish(child, test.time_limit()))
        {
            Ok(output) => {
                println!("ok {number} - {name}");
                diagnose(&output);
            }
            Err(Stop::Skip(reason)) => {
                skipped += 1;
                println!("ok {number} - {name} # SKIP {reason}");
            }
            Err(Stop::Fail(output)) => {
                failed += 1;
                println!("not ok {number} - {name}");
                diagnose(&output);
            }
        }
        if start.elapsed() > SLOW {
            println!("# took {:.1?}", start.elapsed());
        }
    }
    let passed = tests.len() - failed - skipped;
    println!("# {device}: {passed} passed, {failed} failed, {skipped} skipped");
    failed == 0
}

#[cfg(test)]
mod unit {
    use super::*;

    #[test]
    fn names_are_unique() {
        let tests = crate::areas::all();
        let names: std::collections::HashSet<_> =
            tests.iter().map(|test: &Test| &test.name).collect();
        assert_eq!(names.len(), tests.len());
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Fails each step of the driver's probe, and of each verb, in turn.

mod fatal;
mod injector;
mod memory;
mod probe;
mod qp;
mod queues;
mod trial;

use anyhow::{bail, ensure, Result};
use ferro_stress::{census::Census, loopback::Loopback};
use injector::{Commands, Injector, Kernel, Scope};
use lexopt::prelude::*;
use std::rc::Rc;
use trial::{Sweep, Trial};

const USAGE: &str = "\
Usage: ferro-sweep PART [--sample N] [--seed N] [--only TEXT]

  verbs           fail each allocation and user copy of each verb (debug kernel)
  verb-commands   fail each device command of each verb
  fatal-commands  fail each command whose failure makes the driver give up on the device
  probe           fail each allocation that the driver makes in probe (debug kernel)
  probe-core      the same for the PCI core, ib_core and its clients
  probe-commands  fail each device command in probe

  --sample N      try N points of each, chosen by the seed, and the last
  --only TEXT     try the verbs whose names contain the text";

/// Only the driver's own allocations are failed in this verb. If one fails in Linux 7.3's
/// `create_xrc_qp_user`, ib_core keeps its hold on the XRCD, which can then never be closed.
const XRC_TARGET: &str = "qp/xrc-recv";

/// What allocates for the driver in probe. `request_irq` is not here: Linux 7.3 ignores a failure
/// to make an interrupt's files in `/proc`, and then warns when it cannot remove them.
const CORES: [(&str, &str); 2] = [
    ("probe/vectors", " pci_alloc_irq_vectors"),
    ("probe/ib_core", "[ib_core]"),
];

/// Makes what a verb needs, passes the call to the trial, and shows that the outcome works.
type Scenario = Box<dyn Fn(&Loopback, &Trial) -> Result<()>>;

struct Verb {
    name: String,
    scenario: Scenario,
    /// False if it sends no command, or one whose failure is fatal.
    reports_commands: bool,
}

impl Verb {
    fn without_commands(self) -> Self {
        Self {
            reports_commands: false,
            ..self
        }
    }
}

fn verb(name: &str, scenario: impl Fn(&Loopback, &Trial) -> Result<()> + 'static) -> Verb {
    Verb {
        name: name.into(),
        scenario: Box::new(scenario),
        reports_commands: true,
    }
}

fn verbs(sweep: &mut Sweep, injector: &dyn Injector, is_wanted: fn(&Verb) -> bool) -> Result<()> {
    let census = sweep.census.clone();
    let at_first = census.take()?;
    let rig = Loopback::open()?;
    let with_rig = census.take()?;
    ensure!(with_rig.of("kernel cq") > at_first.of("kernel cq"));
    ensure!(with_rig.of("device cqs") > at_first.of("device cqs"));
    ensure!(with_rig.of("pinned bytes") > 0);
    let all = [memory::verbs(), queues::verbs(), qp::verbs()];
    for verb in all.iter().flatten().filter(|verb| is_wanted(verb)) {
        sweep.run(&verb.name, injector, |trial| {
            (verb.scenario)(&rig, trial)?;
            census.take()?.must_equal(&with_rig)
        })?;
    }
    drop(rig);
    census.take()?.must_equal(&at_first)
}

fn main() -> Result<()> {
    let (mut part, mut sample, mut seed, mut only) = (String::new(), None, 1, String::new());
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("sample") => sample = Some(parser.value()?.parse()?),
            Long("seed") => seed = parser.value()?.parse()?,
            Long("only") => only = parser.value()?.string()?,
            Value(name) if part.is_empty() => part = name.string()?,
            _ => bail!(USAGE),
        }
    }
    let census = Rc::new(Census::new()?);
    let commands = Commands::any(&census);
    let mut sweep = Sweep {
        census: census.clone(),
        random: fastrand::Rng::with_seed(seed),
        sample,
        only,
    };
    match part.as_str() {
        "verbs" => {
            verbs(&mut sweep, &Kernel::new(Scope::All)?, |verb| {
                verb.name != XRC_TARGET
            })?;
            verbs(&mut sweep, &Kernel::new(Scope::Driver)?, |verb| {
                verb.name == XRC_TARGET
            })
        }
        "verb-commands" => verbs(&mut sweep, &commands, |verb| verb.reports_commands),
        "fatal-commands" => fatal::run(&mut sweep),
        "probe" => probe::run(&mut sweep, &part, &Kernel::new(Scope::Driver)?),
        "probe-core" => CORES.into_iter().try_for_each(|(name, code)| {
            probe::run(&mut sweep, name, &Kernel::new(Scope::Under(code))?)
        }),
        "probe-commands" => {
            probe::fail_first(&census, &Commands::named(&census, "query-device"))?;
            probe::run(&mut sweep, &part, &commands)
        }
        _ => bail!(USAGE),
    }
}

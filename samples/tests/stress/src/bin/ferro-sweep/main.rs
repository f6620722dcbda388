// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Fails each step of the driver's probe, and of each verb, in turn.

mod fatal;
mod injector;
mod memory;
mod probe;
mod qp;
mod queues;
mod trial;

use anyhow::{ensure, Result};
use clap::{Parser, ValueEnum};
use ferro_stress::{loopback::Loopback, resources::ResourceCounter};
use injector::{CommandInjector, Injector, KernelInjector, Scope};
use std::rc::Rc;
use trial::{Sweep, Trial};

/// Injects a failure into each step of the driver's probe, or of each verb, in turn.
#[derive(Parser)]
#[command(name = "ferro-sweep", args_override_self = true)]
struct Args {
    part: Part,
    /// Fail only N steps of each call, chosen by the seed, and the last
    #[arg(long, value_name = "N")]
    sample: Option<u32>,
    /// The seed of the sample
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Try only the verbs whose names contain the text
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Fail each allocation and user copy of each verb (debug kernel)
    Verbs,
    /// Fail each device command of each verb
    VerbCommands,
    /// Fail each command whose failure makes the driver give up on the device
    FatalCommands,
    /// Fail each allocation that the driver makes in probe (debug kernel)
    Probe,
    /// The same for the PCI core, ib_core and its clients
    ProbeCore,
    /// Fail each device command in probe
    ProbeCommands,
}

/// Only the driver's own allocations are failed in this verb. If one fails in Linux 7.3's
/// `create_xrc_qp_user`, ib_core leaks a reference to the XRCD, which can then never be closed.
const XRC_TARGET: &str = "qp/xrc-recv";

/// The kernel code that allocates for the driver in probe. `request_irq` is left out: Linux 7.3
/// ignores a failure to create an interrupt's files in `/proc`, and then warns when it cannot
/// remove them.
const CORES: [(&str, &str); 2] = [
    ("probe/vectors", " pci_alloc_irq_vectors"),
    ("probe/ib_core", "[ib_core]"),
];

/// Sets up what a verb needs, makes the call through the trial, and checks that the result works.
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
    let resources = sweep.resources.clone();
    let at_first = resources.snapshot()?;
    let loopback = Loopback::open()?;
    let with_loopback = resources.snapshot()?;
    ensure!(with_loopback.of("kernel cq") > at_first.of("kernel cq"));
    ensure!(with_loopback.of("device cqs") > at_first.of("device cqs"));
    ensure!(with_loopback.of("pinned bytes") > 0);
    let all = [memory::verbs(), queues::verbs(), qp::verbs()];
    for verb in all.iter().flatten().filter(|verb| is_wanted(verb)) {
        sweep.run(&verb.name, injector, |trial| {
            (verb.scenario)(&loopback, trial)?;
            resources.snapshot()?.must_equal(&with_loopback)
        })?;
    }
    drop(loopback);
    resources.snapshot()?.must_equal(&at_first)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let resources = Rc::new(ResourceCounter::new()?);
    let commands = CommandInjector::any(&resources);
    let mut sweep = Sweep {
        resources: resources.clone(),
        random: fastrand::Rng::with_seed(args.seed),
        sample: args.sample,
        only: args.only.unwrap_or_default(),
    };
    match args.part {
        Part::Verbs => {
            verbs(&mut sweep, &KernelInjector::new(Scope::All)?, |verb| {
                verb.name != XRC_TARGET
            })?;
            verbs(&mut sweep, &KernelInjector::new(Scope::Driver)?, |verb| {
                verb.name == XRC_TARGET
            })
        }
        Part::VerbCommands => verbs(&mut sweep, &commands, |verb| verb.reports_commands),
        Part::FatalCommands => fatal::run(&mut sweep),
        Part::Probe => probe::run(&mut sweep, "probe", &KernelInjector::new(Scope::Driver)?),
        Part::ProbeCore => CORES.into_iter().try_for_each(|(name, code)| {
            probe::run(&mut sweep, name, &KernelInjector::new(Scope::Under(code))?)
        }),
        Part::ProbeCommands => {
            probe::fail_first(
                &resources,
                &CommandInjector::named(&resources, "query-device"),
            )?;
            probe::run(&mut sweep, "probe-commands", &commands)
        }
    }
}

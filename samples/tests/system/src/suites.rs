// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The test suites, one a file.

mod abi;
mod bundle;
mod bypass;
mod capture;
mod clients;
mod clock;
mod cm;
mod commands;
mod conformance;
mod endurance;
mod explain;
mod faults;
mod fuzz;
mod host;
mod hpc;
mod injection;
mod kbuild;
mod kunit;
mod lint;
mod mask;
mod memory;
mod misuse;
mod model;
mod packages;
mod paging;
mod pyverbs;
mod reboot;
mod reload;
mod roce;
mod run;
mod sample;
mod series;
mod setup;
mod software;
mod start;
mod storage;
mod subnet;
mod teardown;
mod topology;
mod transports;
mod unprivileged;
mod up;
mod uplink;

use crate::harness::Suite;

macro_rules! groups {
    ($cases:ident: $($($name:ident)+;)+) => {
        &[$(&[$(Suite { name: stringify!($name), cases: $name::$cases }),+]),+]
    };
}

/// A group's suites run in order, and neighbours that want the same cluster share one boot. The
/// long groups come first, so that the workers finish together.
pub const GROUPS: &[&[Suite]] = groups! {
    cases:
    lint misuse host kbuild series;
    reload sample model unprivileged injection paging storage reboot teardown;
    subnet hpc cm endurance;
    roce uplink;
    topology;
    pyverbs;
    conformance kunit;
    transports bypass memory clients clock mask abi commands;
    explain faults capture;
    software;
    start bundle;
    run up;
    packages setup;
};

/// The long forms.
pub const SOAK_GROUPS: &[&[Suite]] = groups! {
    soak:
    series;
    fuzz;
    endurance;
    teardown reboot;
    reload unprivileged injection paging model;
    conformance;
    hpc faults;
    topology;
    roce;
    packages;
    setup;
};

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The tests, a file for each area.

mod diagnostics;
mod mask;
mod notify;
mod pages;
mod protection;
mod queues;
mod retry;
mod srq;
mod states;
mod transfer;

use crate::runner::Test;

/// What every area uses.
mod prelude {
    pub(crate) use crate::{
        link::*,
        rig::*,
        runner::{tests, Result},
    };
    pub use ferro_verbs::{errno::*, *};
}

/// Every test, in the order in which they run.
pub fn all() -> Vec<Test> {
    [
        transfer::tests,
        pages::tests,
        queues::tests,
        notify::tests,
        srq::tests,
        retry::tests,
        protection::tests,
        states::tests,
        mask::tests,
        diagnostics::tests,
    ]
    .iter()
    .flat_map(|tests| tests())
    .collect()
}

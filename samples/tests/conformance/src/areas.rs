// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The tests, a file for each area.

mod atomics;
mod batch;
mod capacity;
mod cq;
mod datagram;
mod device_memory;
mod diagnostics;
mod dmabuf;
mod domains;
mod drain;
mod events;
mod fatal;
mod faults;
mod limits;
mod mask;
mod multicast;
mod notify;
mod ordering;
mod pages;
mod paging;
mod ports;
mod prefetch;
mod protection;
mod queues;
mod regions;
mod retry;
mod srq;
mod states;
mod statistics;
mod transfer;
mod unreliable;
mod windows;
mod xrc;

use crate::runner::Test;

/// What every area uses.
mod prelude {
    pub(crate) use crate::{
        device::*,
        pair::*,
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
        datagram::tests,
        unreliable::tests,
        multicast::tests,
        atomics::tests,
        windows::tests,
        regions::tests,
        paging::tests,
        prefetch::tests,
        dmabuf::tests,
        device_memory::tests,
        statistics::tests,
        cq::tests,
        batch::tests,
        domains::tests,
        xrc::tests,
        drain::tests,
        events::tests,
        faults::tests,
        ordering::tests,
        limits::tests,
        capacity::tests,
        ports::tests,
        fatal::tests,
    ]
    .iter()
    .flat_map(|tests| tests())
    .collect()
}

// SPDX-License-Identifier: GPL-2.0

//! Noticing that the device has died, and standing in for its interrupts afterwards. Page faults
//! that had to be dropped are asked for again here too.

use crate::{hca::Hca, listeners::Listener};
use ferro_abi::command::{QueryDevice, ReplayPageFaults};
use kernel::{
    sync::{
        atomic::{Atomic, Full, Relaxed},
        Arc,
    },
    time::Msecs,
};
use rdma::{
    event::{PortEvent, QpEvent},
    support::Task,
};

const CHECK_INTERVAL: Msecs = 500;
/// A post may not call its consumer's handler, so late posts to a dead device wait for this.
const FLUSH_INTERVAL: Msecs = 50;

pub(crate) struct Monitor<'a> {
    hca: Arc<Hca<'a>>,
    death_reported: Atomic<bool>,
}

impl<'a> Monitor<'a> {
    pub(crate) fn new(hca: Arc<Hca<'a>>) -> Self {
        Self {
            hca,
            death_reported: Atomic::new(false),
        }
    }

    fn report_death(&self) {
        self.hca.user_cqs.fail();
        if let Some(events) = self.hca.device_events.as_ref() {
            events.fatal();
            for port in self.hca.info.tables().port_numbers() {
                events.port(port, PortEvent::Error);
            }
        }
    }

    /// Has consumers poll. That flushes the QPs of a kernel CQ, and fails on a user's.
    fn wake_consumers(&self, just_died: bool) {
        for listener in self.hca.listeners.iter() {
            match listener {
                Listener::Cq { events, in_kernel } if in_kernel || just_died => events.completion(),
                Listener::Qp {
                    events,
                    on_kernel_srq: true,
                } if just_died => events.report(QpEvent::LastWqeReached),
                _ => {}
            }
        }
    }
}

impl Task for Monitor<'_> {
    fn run(&self) -> Msecs {
        let control = &self.hca.control;
        // Any command will do: a device that does not answer it is given up on, so a consumer that
        // waits for a flush cannot wait for ever.
        let _ = control.run(QueryDevice::default());
        if !control.is_dead() {
            let wanted = &self.hca.replay_wanted;
            if wanted.xchg(false, Full) && control.run(ReplayPageFaults::default()).is_err() {
                wanted.store(true, Relaxed);
            }
            return CHECK_INTERVAL;
        }
        let just_died = !self.death_reported.xchg(true, Relaxed);
        if just_died {
            self.report_death();
        }
        if self.hca.flush_wanted.xchg(false, Full) || just_died {
            self.wake_consumers(just_died);
        }
        FLUSH_INTERVAL
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Polling of send queues that have just run empty.
//!
//! A doorbell costs the guest more than the work that it announces. So an empty queue keeps its
//! doorbell off until the emulator is about to sleep.

use super::Qps;
use crate::hca::ring::{BadRing, DeviceRing};

/// Polling this many queues takes less time than one doorbell.
const MAX_POLLED: usize = 8;

/// The numbers of the QPs whose send queues are polled.
#[derive(Debug, Default)]
pub struct PolledQueues(Vec<u32>);

impl PolledQueues {
    /// Takes the next WQE of a send queue. An empty queue is polled, or gets its doorbell back.
    #[inline]
    pub(super) fn take(&mut self, qpn: u32, ring: &mut DeviceRing) -> Result<Option<u32>, BadRing> {
        let is_polled = self.0.contains(&qpn);
        if !is_polled && self.0.len() == MAX_POLLED {
            return ring.take_or_arm();
        }
        ring.turn_doorbell_off()?;
        let index = ring.take()?;
        if index.is_none() && !is_polled {
            self.0.push(qpn);
        }
        Ok(index)
    }

    /// Wakes the QPs that have new WQEs.
    pub fn poll(&mut self, qps: &mut Qps) {
        self.0.retain(|&qpn| {
            // A corrupt ring needs a turn too, in order to fail.
            let is_empty = send_ring(qps, qpn).is_some_and(|ring| matches!(ring.posted(), Ok(0)));
            if !is_empty {
                qps.wake(qpn);
            }
            is_empty
        });
    }

    /// Turns the doorbells back on, and wakes the QPs whose WQEs came before that.
    pub fn stop(&mut self, qps: &mut Qps) {
        while let Some(qpn) = self.0.pop() {
            let stays_empty = |ring: &mut DeviceRing| {
                ring.turn_doorbell_on().is_ok() && matches!(ring.posted(), Ok(0))
            };
            if !send_ring(qps, qpn).is_some_and(stays_empty) {
                qps.wake(qpn);
            }
        }
    }
}

fn send_ring(qps: &mut Qps, qpn: u32) -> Option<&mut DeviceRing> {
    qps.table.get_mut(qpn)?.context.send.as_mut()
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Send queues that have just run empty, and that the adapter goes on looking at by itself.
//!
//! A doorbell costs its guest more than the work that it announces. So an empty queue keeps its
//! doorbell off until the adapter is about to rest.

use super::{
    ring::{BadRing, DeviceRing},
    Hca,
};

/// Looking at this many takes less time than one doorbell.
const MAX_POLLED: usize = 8;

/// The numbers of the QPs whose send queues are polled.
#[derive(Debug, Default)]
pub(super) struct Polled(Vec<u32>);

impl Polled {
    /// Takes the next entry of a QP's send queue. If there is none, the next will not be missed.
    #[inline]
    pub fn take(&mut self, qpn: u32, ring: &mut DeviceRing) -> Result<Option<u32>, BadRing> {
        let is_polled = self.0.contains(&qpn);
        if !is_polled && self.0.len() == MAX_POLLED {
            return ring.take_or_listen();
        }
        ring.turn_doorbell_off()?;
        let index = ring.take()?;
        if index.is_none() && !is_polled {
            self.0.push(qpn);
        }
        Ok(index)
    }
}

impl Hca {
    /// Wakes the polled QPs that have new requests.
    pub fn poll_queues(&mut self) {
        for place in (0..self.shared.polled.0.len()).rev() {
            let qpn = self.shared.polled.0[place];
            // A ring that is broken needs its turn too, to fail.
            if !(self.send_ring(qpn)).is_some_and(|ring| matches!(ring.posted(), Ok(0))) {
                self.shared.polled.0.swap_remove(place);
                self.wake(qpn);
            }
        }
    }

    /// Asks for doorbells again, and wakes the QPs whose requests came before that.
    pub fn stop_polling(&mut self) {
        while let Some(qpn) = self.shared.polled.0.pop() {
            let stays_empty = |ring: &mut DeviceRing| {
                ring.turn_doorbell_on().is_ok() && matches!(ring.posted(), Ok(0))
            };
            if !self.send_ring(qpn).is_some_and(stays_empty) {
                self.wake(qpn);
            }
        }
    }

    fn send_ring(&mut self, qpn: u32) -> Option<&mut DeviceRing> {
        self.qps.get_mut(qpn)?.queues.send.as_mut()
    }
}

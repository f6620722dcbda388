// SPDX-License-Identifier: GPL-2.0

//! Which requests of a QP's own queue have yet to complete.

use ferro_abi::ring::Ring;
use kernel::prelude::*;

/// A value for each entry of a ring.
pub(super) fn slots<T>(geometry: Ring, value: impl Fn(u32) -> T) -> Result<KVVec<T>> {
    let mut slots = KVVec::with_capacity(geometry.depth() as usize, GFP_KERNEL)?;
    for slot in 0..geometry.depth() {
        slots.push(value(slot), GFP_KERNEL)?;
    }
    Ok(slots)
}

/// The ids of requests that complete in order, by their free-running index in a ring.
pub(super) struct Outstanding<T> {
    geometry: Ring,
    posted: u32,
    retired: u32,
    ids: KVVec<Option<T>>,
}

impl<T> Outstanding<T> {
    pub(super) fn new(geometry: Ring) -> Result<Self> {
        Ok(Self {
            geometry,
            posted: 0,
            retired: 0,
            ids: slots(geometry, |_| None)?,
        })
    }

    pub(super) fn posted(&self) -> u32 {
        self.posted
    }

    /// The index that the next request gets, unless the ring is full.
    pub(super) fn next_index(&self) -> Option<u32> {
        (self.geometry.has_room(self.posted, self.retired)).then_some(self.posted)
    }

    /// Adds the request at [`Self::next_index`].
    pub(super) fn push(&mut self, id: T) {
        self.ids[self.geometry.slot(self.posted)] = Some(id);
        self.posted = self.posted.wrapping_add(1);
    }

    /// Retires the request with this index, and the unsignalled ones before it.
    pub(super) fn retire(&mut self, index: u32) -> Option<T> {
        if index.wrapping_sub(self.retired) >= self.posted.wrapping_sub(self.retired) {
            return None;
        }
        self.retired = index.wrapping_add(1);
        self.ids[self.geometry.slot(index)].take()
    }

    /// The index of the oldest request, which a dead device's flush completes next.
    pub(super) fn oldest(&self) -> Option<u32> {
        (self.retired != self.posted).then_some(self.retired)
    }

    /// Forgets every request, and starts again at index zero.
    pub(super) fn clear(&mut self) {
        (self.posted, self.retired) = (0, 0);
    }
}

#[cfg(CONFIG_INFINIBAND_FERRO_KUNIT_TEST)]
#[kunit_tests(ferro_outstanding)]
mod tests {
    use super::*;

    /// Four requests, whose indices wrap after the second.
    fn full() -> Result<Outstanding<char>> {
        let mut queue = Outstanding::new(Ring::for_receives(4, 1).ok_or(EINVAL)?)?;
        (queue.posted, queue.retired) = (u32::MAX - 1, u32::MAX - 1);
        "abcd".chars().for_each(|id| queue.push(id));
        Ok(queue)
    }

    #[test]
    fn nothing_completes_twice_or_after_a_later_request() -> Result {
        let mut queue = full()?;
        assert_eq!((queue.next_index(), queue.retire(2)), (None, None));
        assert_eq!(queue.retire(0), Some('c'));
        assert_eq!((queue.retire(0), queue.retire(u32::MAX)), (None, None));
        assert_eq!((queue.next_index(), queue.retire(1)), (Some(2), Some('d')));
        Ok(())
    }

    #[test]
    fn nothing_completes_after_a_reset() -> Result {
        let mut queue = full()?;
        queue.clear();
        assert_eq!((queue.oldest(), queue.retire(0)), (None, None));
        queue.push('e');
        assert_eq!((queue.retire(1), queue.retire(0)), (None, Some('e')));
        Ok(())
    }

    #[test]
    fn a_dead_devices_flush_takes_the_rest_in_order_and_then_late_posts() -> Result {
        let mut queue = full()?;
        let flush = |queue: &mut Outstanding<_>| queue.retire(queue.oldest()?);
        assert_eq!(queue.retire(u32::MAX), Some('b'));
        assert_eq!(
            [(); 3].map(|()| flush(&mut queue)),
            [Some('c'), Some('d'), None]
        );
        queue.push('e');
        assert_eq!(flush(&mut queue), Some('e'));
        Ok(())
    }
}

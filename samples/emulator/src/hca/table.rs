// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A table of objects, by their numbers.

use std::ops::Range;

/// Holds a limited count of objects, and finds them in constant time.
///
/// Numbers are allocated cyclically, so that one is reused as late as possible and a stale one
/// finds nothing. Memory use follows the peak count of objects.
#[derive(Debug)]
pub(super) struct Table<T> {
    /// A power of two of them, at most half in use. A number's low bits choose its slot.
    slots: Vec<Option<(u32, Box<T>)>>,
    count: usize,
    capacity: usize,
    numbers: Range<u32>,
    next: u32,
}

impl<T> Table<T> {
    pub fn new(capacity: u32, numbers: Range<u32>) -> Self {
        assert!(numbers.len() >= capacity as usize);
        Self {
            slots: Vec::from([None]),
            count: 0,
            capacity: capacity as usize,
            next: numbers.start,
            numbers,
        }
    }

    /// Adds the object that `make` builds from its number, unless the table is full.
    pub fn insert(&mut self, make: impl FnOnce(u32) -> T) -> Option<u32> {
        if self.count == self.capacity {
            return None;
        }
        if 2 * self.count >= self.slots.len() {
            self.grow();
        }
        let mut in_turn = (self.next..self.numbers.end).chain(self.numbers.start..self.next);
        let number = in_turn.find(|&number| self.slots[self.slot(number)].is_none())?;
        let slot = self.slot(number);
        self.slots[slot] = Some((number, Box::new(make(number))));
        (self.count, self.next) = (self.count + 1, number + 1);
        Some(number)
    }

    /// Doubles the table. Numbers that differed in their low bits still do, so none collide.
    fn grow(&mut self) {
        let empty = Vec::from_iter((0..2 * self.slots.len()).map(|_| None));
        for entry in std::mem::replace(&mut self.slots, empty)
            .into_iter()
            .flatten()
        {
            let slot = self.slot(entry.0);
            self.slots[slot] = Some(entry);
        }
    }

    #[inline]
    pub fn get(&self, number: u32) -> Option<&T> {
        let (own, object) = self.slots[self.slot(number)].as_ref()?;
        (*own == number).then_some(object)
    }

    #[inline]
    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        let slot = self.slot(number);
        let (own, object) = self.slots[slot].as_mut()?;
        (*own == number).then_some(object)
    }

    pub fn remove(&mut self, number: u32) -> Option<Box<T>> {
        let slot = self.slot(number);
        let (_, object) = self.slots[slot].take_if(|entry| entry.0 == number)?;
        self.count -= 1;
        Some(object)
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// In the order of their numbers.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        let entries = self.slots.iter().flatten();
        let mut objects = Vec::from_iter(entries.map(|(number, object)| (*number, &**object)));
        objects.sort_unstable_by_key(|entry| entry.0);
        objects.into_iter()
    }

    #[inline]
    fn slot(&self, number: u32) -> usize {
        number as usize & (self.slots.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::Table;
    use std::collections::BTreeSet;

    #[test]
    fn every_number_is_used_before_one_comes_back() {
        let mut table = Table::new(2, 5..10);
        let numbers = [(); 7].map(|()| {
            let number = table.insert(|number| number).unwrap();
            assert_eq!(table.get(number + 2), None);
            assert_eq!(table.remove(number).as_deref(), Some(&number));
            number
        });
        assert_eq!(numbers, [5, 6, 7, 8, 9, 5, 6]);
    }

    #[test]
    fn it_holds_what_a_set_would_in_room_that_follows_the_peak() {
        let mut random = fastrand::Rng::with_seed(1);
        for (capacity, numbers, peak) in [(16, 0..16, 17), (16, 3..50, 17), (1024, 1..1 << 24, 8)] {
            let (mut table, mut live) = (Table::new(capacity, numbers.clone()), BTreeSet::new());
            for _ in 0..5000 {
                if live.len() < peak && random.bool() {
                    match table.insert(|number| number) {
                        Some(new) => assert!(numbers.contains(&new) && live.insert(new)),
                        None => assert_eq!(live.len(), capacity as usize),
                    }
                } else if let Some(&old) = live.iter().nth(random.usize(..peak) / 2) {
                    assert_eq!(table.remove(old).as_deref(), live.take(&old).as_ref());
                    assert_eq!(table.get(old), None);
                }
                assert_eq!(table.count(), live.len());
                assert!(live
                    .iter()
                    .all(|&number| table.get(number) == Some(&number)));
            }
            assert!(table.slots.len() <= 2 * peak);
        }
    }
}

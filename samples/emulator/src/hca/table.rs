// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Objects by number.

use std::{collections::VecDeque, ops::Range};

/// Holds up to a power of two of objects, and finds them in constant time.
///
/// Slots are used in turn and each has many numbers, so a number comes back as late as it can, and
/// a stale one, in a packet or in another object, finds nothing.
#[derive(Debug)]
pub(super) struct Table<T> {
    slots: Vec<(u32, Option<Box<T>>)>,
    free: VecDeque<u32>,
    numbers: Range<u32>,
    capacity: u32,
}

impl<T> Table<T> {
    pub fn new(capacity: u32, numbers: Range<u32>) -> Self {
        assert!(capacity.is_power_of_two() && numbers.len() >= capacity as usize);
        Self {
            slots: Vec::new(),
            free: VecDeque::new(),
            numbers,
            capacity,
        }
    }

    /// Adds the object that `make` builds from its number, unless the table is full.
    pub fn insert(&mut self, make: impl FnOnce(u32) -> T) -> Option<u32> {
        if self.slots.len() < self.capacity as usize {
            let number = self.numbers.start + self.slots.len() as u32;
            self.slots.push((number, Some(Box::new(make(number)))));
            return Some(number);
        }
        let previous = self.free.pop_front()?;
        let slot = self.slot(previous);
        let number = Some(previous + self.capacity)
            .filter(|number| self.numbers.contains(number))
            .unwrap_or(self.numbers.start + slot as u32);
        self.slots[slot] = (number, Some(Box::new(make(number))));
        Some(number)
    }

    #[inline]
    pub fn get(&self, number: u32) -> Option<&T> {
        let (own, object) = self.slots.get(self.slot(number))?;
        object.as_deref().filter(|_| *own == number)
    }

    #[inline]
    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        let slot = self.slot(number);
        let (own, object) = self.slots.get_mut(slot)?;
        object.as_deref_mut().filter(|_| *own == number)
    }

    pub fn remove(&mut self, number: u32) -> Option<Box<T>> {
        self.get(number)?;
        self.free.push_back(number);
        let slot = self.slot(number);
        self.slots[slot].1.take()
    }

    pub fn count(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (self.slots.iter()).filter_map(|(number, object)| Some((*number, object.as_deref()?)))
    }

    #[inline]
    fn slot(&self, number: u32) -> usize {
        (number.wrapping_sub(self.numbers.start) & (self.capacity - 1)) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::Table;

    #[test]
    fn every_number_is_used_before_one_comes_back() {
        let mut table = Table::new(2, 5..10);
        let numbers = [(); 7].map(|()| {
            let number = table.insert(|number| number).unwrap();
            assert_eq!(table.get(number + 2), None);
            assert_eq!(table.remove(number).as_deref(), Some(&number));
            number
        });
        assert_eq!(numbers, [5, 6, 7, 8, 9, 6, 5]);
    }
}

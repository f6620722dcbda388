// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A fuzzer's bytes, read as choices. Past their end every choice is the first and plainest.

use zerocopy::IntoBytes;

/// No input has this byte, so a run of it can only have been copied from where it was put.
pub const SECRET: u8 = 0xb7;

const EDGES: [u64; 12] = [
    0,
    1,
    0xff,
    0xfff,
    0x1000,
    0xff_ffff,
    1 << 23,
    1 << 31,
    0xffff_ffff,
    1 << 63,
    u64::MAX - 0xfff,
    u64::MAX,
];

pub struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    pub fn new(data: &'a [u8]) -> Self {
        Self(data)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        let (&byte, rest) = self.0.split_first().unwrap_or((&0, &[]));
        self.0 = rest;
        byte - u8::from(byte == SECRET)
    }

    pub fn bytes(&mut self, most: usize) -> Vec<u8> {
        (0..most.min(self.0.len())).map(|_| self.byte()).collect()
    }

    pub fn flag(&mut self) -> bool {
        self.byte() % 2 == 1
    }

    pub fn rarely(&mut self) -> bool {
        self.byte() % 8 == 7
    }

    /// `bound` is at most 65,536.
    pub fn below(&mut self, bound: usize) -> usize {
        let high = if bound > 256 { self.byte() } else { 0 };
        usize::from(u16::from_be_bytes([high, self.byte()])) % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A value near `usual`, at an edge, or anywhere.
    pub fn instead_of(&mut self, usual: u64) -> u64 {
        match self.below(4) {
            0 => usual.wrapping_add_signed(self.below(17) as i64 - 8),
            1 => self.pick(&EDGES),
            2 => self.byte().into(),
            _ => u64::from_le_bytes([(); 8].map(|()| self.byte())),
        }
    }

    pub fn mostly(&mut self, usual: u64) -> u64 {
        match self.rarely() {
            true => self.instead_of(usual),
            false => usual,
        }
    }

    /// Changes any number of aligned fields, and most often none.
    pub fn mutate(&mut self, bytes: &mut [u8]) {
        while self.byte() % 4 == 3 {
            let width = 1 << self.below(4);
            let mut fields = bytes.chunks_exact_mut(width);
            if let Some(field) = fields.nth(self.below(fields.len().max(1))) {
                let mut value = 0u64;
                value.as_mut_bytes()[..width].copy_from_slice(field);
                field.copy_from_slice(&self.instead_of(value).as_bytes()[..width]);
            }
        }
    }
}

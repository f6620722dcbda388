// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Seeded pseudo-random test data, in which misplaced bytes show.

/// The SplitMix64 generator.
pub struct Random(pub u64);

impl Random {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.word() % bound as u64) as usize
    }
}

pub fn fill(bytes: &mut [u8], seed: u64) {
    let mut random = Random(seed);
    let mut words = bytes.chunks_exact_mut(8);
    for word in &mut words {
        word.copy_from_slice(&random.word().to_le_bytes());
    }
    let tail = words.into_remainder();
    tail.copy_from_slice(&random.word().to_le_bytes()[..tail.len()]);
}

pub fn bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    bytes
}

/// Describes the first difference, if there is one.
pub fn difference(found: &[u8], expected: &[u8]) -> Option<String> {
    if found == expected {
        return None;
    }
    let len = expected.len();
    Some(match found.iter().zip(expected).position(|(a, b)| a != b) {
        Some(at) => format!(
            "byte {at} of {len} is {:#04x}, not {:#04x}",
            found[at], expected[at]
        ),
        None => format!("{} bytes, not {len}", found.len()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_byte_is_named() {
        let expected = bytes(21, 1);
        assert_eq!(difference(&expected, &bytes(21, 1)), None);
        assert!(difference(&expected[..20], &expected).is_some());
        for at in 0..expected.len() {
            let mut found = expected.clone();
            found[at] ^= 1;
            assert!(difference(&found, &expected)
                .unwrap()
                .starts_with(&format!("byte {at} ")));
        }
    }

    #[test]
    fn seeds_and_positions_differ() {
        let all = [bytes(4096, 1), bytes(4096, 2)].concat();
        let words: std::collections::HashSet<_> = all.chunks(8).collect();
        assert_eq!(words.len(), all.len() / 8);
    }
}

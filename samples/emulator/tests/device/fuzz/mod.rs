// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Fuzz targets. Each reads its input as a fixture and a list of things to do in it, and panics if
//! the emulator breaks a promise. `fuzz/main.rs` runs them under libFuzzer.

mod commands;
mod decoder;
mod faults;
mod fixture;
mod frames;
mod input;
mod mads;
mod packets;
mod posting;
mod registers;
mod side;
mod software;
pub mod tap;
mod wqes;

use crate::heap;
use input::Input;

/// Returns how many of the input's requests the emulator carried out.
pub type Target = fn(&mut Input<'_>) -> usize;

const MAX_HEAP_BYTES: isize = 16 << 20;

/// Runs one input, within a bound on memory and without leaving any allocated.
pub fn run(target: Target, data: &[u8]) -> usize {
    side::prepare_ram();
    let (successes, usage) = heap::measure(|| target(&mut Input::new(data)));
    assert!(usage.peak <= MAX_HEAP_BYTES && usage.live == 0, "{usage:?}");
    successes
}

macro_rules! targets {
    ($($name:ident: $inputs:literal,)*) => {
        #[cfg(not(test))]
        pub const TARGETS: &[(&str, Target)] = &[$((stringify!($name), $name::run)),*];

        $(
            #[test]
            fn $name() {
                run_seeded($name::run, $inputs);
            }
        )*
    };
}

targets! {
    packets: 100,
    mads: 100,
    wqes: 100,
    commands: 100,
    registers: 100,
    faults: 100,
    decoder: 1000,
    frames: 200,
}

#[cfg(test)]
fn run_seeded(target: Target, inputs: u64) {
    let successes = (0..inputs).map(|seed| {
        std::panic::catch_unwind(|| run(target, &crate::pair::noise(1024, seed)))
            .unwrap_or_else(|_| panic!("the input of seed {seed} failed"))
    });
    let successes = successes.sum::<usize>();
    assert!(successes as u64 >= inputs, "only {successes} went through");
}

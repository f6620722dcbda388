// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Work queue entries and ring words, from programs and from the kernel.

use super::{fixture::Fixture, input::Input};
use crate::pair::*;
use ferro_abi::registers::{DOORBELL_BAR, KERNEL_CONTEXT};

pub fn run(input: &mut Input<'_>) -> usize {
    let mut fixture = Fixture::new(input);
    let mut has_sound_words = [true; 4];
    while !input.is_empty() {
        let subject = input.below(4);
        let end = &fixture.subjects[subject];
        match input.below(32) {
            0..=26 => fixture.use_queues(input, true),
            27..=29 => fixture.modify_subject(input),
            30 => {
                use Word::*;
                let queue = input.pick(&[&end.sends, &end.receives, &end.cq.queue]);
                let word = input.pick(&[SoftwareIndex, ArmAny, DeviceIndex, DoorbellOff]);
                queue.set(word, input.instead_of(queue.word(word).into()) as u32);
                (end.node).write_register(DOORBELL_BAR, (end.context * PAGE as u32) as _, end.qpn);
                has_sound_words[subject] = false;
            }
            _ if end.context == KERNEL_CONTEXT => {}
            _ => rewrite_entry(input, end),
        }
    }
    for subject in (0..4).filter(|&subject| has_sound_words[subject]) {
        fixture.check_drain(subject);
    }
    fixture.check_all()
}

/// Changes an entry that the device may be in the middle of.
fn rewrite_entry(input: &mut Input<'_>, end: &End) {
    let queue = input.pick(&[&end.sends, &end.receives]);
    let address = queue.address + queue.ring.entry_offset(input.byte().into()) as u64;
    let mut entry = end.node.read(address, 128);
    input.mutate(&mut entry);
    end.node.write(address, &entry);
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What a correct program does between its work requests: polling, events and modify_qp.

use super::{fixture::Fixture, input::Input, posting::GROUP};
use crate::pair::*;
use ferro_abi::{
    registers::{CONTROL_BAR, EVENT_DOORBELL},
    transition, Layout,
};

/// As [`Queue::drain`], for a ring whose words may be nonsense.
fn take<T: Layout>(queue: &Queue) -> Vec<T> {
    let (device, software) = (
        queue.word(Word::DeviceIndex),
        queue.word(Word::SoftwareIndex),
    );
    (queue.ring.used(device, software)).map_or_else(Vec::new, |_| queue.drain())
}

impl Fixture {
    pub fn poll(&mut self, subject: usize) -> Vec<Completion> {
        let entries: Vec<Completion> = take(&self.subjects[subject].cq.queue);
        let is_success = |entry: &&Completion| entry.qpn != 0 && entry.status == 0;
        self.successes += entries.iter().filter(is_success).count();
        entries
    }

    /// Takes every event, those that were held back too.
    pub fn take_events(&mut self, index: usize) {
        let node = &self.sides[index].node;
        for (number, queue) in (0..).zip(&node.event_queues) {
            while queue.word(Word::SoftwareIndex) != queue.word(Word::DeviceIndex) {
                for event in queue.drain::<Event>() {
                    if event.kind == CqError as u8 {
                        self.failed_cqs.push((index, event.cookie));
                    }
                }
                node.write_register(CONTROL_BAR, EVENT_DOORBELL, number);
            }
        }
    }

    /// Posts, polls or waits, without a command.
    pub fn use_queues(&mut self, input: &mut Input<'_>, spoiled: bool) {
        let subject = input.below(4);
        match input.below(16) {
            0..=5 => self.post_send(input, subject, spoiled),
            6..=8 => self.post_receive(input, subject, spoiled),
            9 => _ = self.settle(),
            // This leaves doorbells off, as when the emulator busy-polls.
            10 => _ = self.subnet.work(),
            11 => self.wait(input.below(10)),
            12 | 13 => _ = self.poll(subject),
            14 => {
                let word = input.pick(&[Word::ArmAny, Word::ArmSolicited]);
                self.subjects[subject].cq.queue.increment(word);
            }
            _ => self.take_events(subject % 2),
        }
    }

    /// The request that takes a subject to a state with the attributes that it needs, and those
    /// of `wanted` that it may have.
    pub fn modification(&self, subject: usize, to: QpState, wanted: QpMask) -> ModifyQp {
        let (end, mut attributes) = (&self.subjects[subject], self.attributes[subject]);
        let now = end.node.run(with!(QueryQp { qp: end.qpn }));
        let from = now.map_or(0, |attributes| attributes.state);
        let rule = transition::rule(end.qp_type, QpState::from_raw(from).unwrap(), to);
        let mask = rule.map_or(QpMask::NONE, |rule| rule.required | (rule.allowed & wanted));
        (attributes.state, attributes.notify_drained) = (to as u8, 1);
        attributes.migration_state = MigrationState::Rearm as u8;
        with!(ModifyQp {
            attributes,
            qp: end.qpn,
            mask: mask | QpMask::STATE,
            from
        })
    }

    fn try_move(&self, subject: usize, to: QpState, wanted: QpMask) -> bool {
        let request = self.modification(subject, to, wanted);
        self.subjects[subject].node.run(request).is_ok()
    }

    fn set_migration(&self, subject: usize, state: MigrationState) {
        let mut request = self.modification(subject, QpState::Rts, QpMask::KNOWN);
        request.attributes.migration_state = state as u8;
        _ = self.subjects[subject].node.run(request);
    }

    fn reconnect(&self, subject: usize, last: QpState) {
        let end = &self.subjects[subject];
        self.try_move(subject, QpState::Reset, QpMask::NONE);
        end.sends.set(Word::SoftwareIndex, 0);
        if end.srq == NO_OBJECT {
            end.receives.set(Word::SoftwareIndex, 0);
        }
        for state in [QpState::Init, QpState::Rtr, last] {
            self.try_move(subject, state, QpMask::NONE);
        }
    }

    /// Changes a subject by commands, which may be refused.
    pub fn modify_subject(&self, input: &mut Input<'_>) {
        let subject = input.below(4);
        let end = &self.subjects[subject];
        match input.below(8) {
            0..=2 => {
                self.reconnect(subject, QpState::Rts);
                self.reconnect(subject ^ 1, input.pick(&[QpState::Rts, QpState::Rtr]));
            }
            3 => {
                let state = input.pick(&[MigrationState::Armed, MigrationState::Rearm]);
                self.set_migration(subject, state);
                self.set_migration(subject ^ 1, state);
            }
            4 => self.set_migration(subject, MigrationState::Migrated),
            5 => {
                _ = end.node.run(with!(Multicast {
                    gid: GROUP.0,
                    lid: GROUP.1,
                    qp: end.qpn,
                    attach: (!input.rarely()).into(),
                }));
                _ = end.node.run(with!(ModifySrq {
                    srq: end.srq,
                    changes: SrqChanges::LIMIT,
                    limit: 2
                }));
            }
            _ => _ = self.try_move(subject, input.pick(QpState::ALL), QpMask::KNOWN),
        }
    }

    /// Once a subject is in the error state, a new request is flushed, unless its CQ has failed.
    pub fn check_drain(&mut self, subject: usize) {
        const MARKER: u64 = u64::from_le_bytes([super::input::SECRET; 8]);
        let has_stopped = self.try_move(subject, QpState::Error, QpMask::NONE);
        self.settle();
        let end = &self.subjects[subject];
        if !(has_stopped && end.qp_type.sends() && end.sends.has_room()) {
            return;
        }
        let cq = (subject % 2, end.cq.queue.address);
        end.post(with!(SendHeader { id: MARKER }), &[]);
        self.settle();
        let last = self
            .poll(subject)
            .pop()
            .map(|entry| (entry.id, entry.status));
        self.take_events(subject % 2);
        assert!(
            last == Some((MARKER, WcStatus::Flushed as u8)) || self.failed_cqs.contains(&cq),
            "subject {subject} ends with {last:x?}"
        );
    }
}

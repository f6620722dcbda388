// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Seeded, nearly valid WQEs, in rings that are corrupted while the device reads them.

use crate::{
    bystander::{ensure_no_canary, PRIVILEGED_QKEY},
    raw::{header, recv_wqe, send_wqe, sge, RawContext, RawQp, RawRing, DEPTH, OWN_BYTES},
    wqes::{datagram_to, BUS_ADDRESS, KERNEL_KEY},
    CaseConfig,
};
use anyhow::{ensure, Context, Result};
use fastrand::Rng;
use ferro_abi::{
    completion::CompletionStatus,
    ring::Word,
    work::{Remote, SendOpcode, Sge},
};
use ferro_stress::loopback::QKEY;
use ferro_verbs::{QpType, PAGE};

struct Fuzzer<'a> {
    raw: &'a RawContext,
    config: &'a CaseConfig,
    random: Rng,
}

pub fn rounds(config: &CaseConfig) -> Result<String> {
    let raw = RawContext::new()?;
    let mut fuzzer = Fuzzer {
        raw: &raw,
        config,
        random: Rng::with_seed(config.seed),
    };
    let rounds = if config.is_long { 3000 } else { 30 };
    let (mut done, mut refused) = (0, 0);
    for round in 0..rounds {
        let context = || format!("round {round} of seed {}", config.seed);
        for status in fuzzer.round().with_context(context)? {
            done += u32::from(status == CompletionStatus::Success as u8);
            refused += u32::from(status != 0 && status != CompletionStatus::Flushed as u8);
        }
        ensure_no_canary(&raw.own).with_context(context)?;
    }
    ensure!(done > 0 && refused > 0, "{done} done, {refused} refused");
    raw.check_health()?;
    Ok(format!(
        "{rounds} rounds, {done} requests done, {refused} refused"
    ))
}

impl Fuzzer<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    /// Usually a valid SGE, since a QP stops at its first error.
    fn sge(&mut self, bytes: u32) -> Sge {
        let bystander = self.config.bystander;
        match self.random.u8(..32) {
            0 => sge(bystander.address, bytes, bystander.key),
            1 => sge(BUS_ADDRESS, bytes, KERNEL_KEY),
            2 => self.raw.sge(OWN_BYTES - 8, bytes),
            _ => self.raw.sge(8 * self.random.usize(..PAGE / 8), bytes),
        }
    }

    fn request(&mut self, kind: QpType, peer: &RawQp) -> Vec<u8> {
        use SendOpcode::*;
        let opcode = match self.random.u8(..16) {
            0 => self.pick(SendOpcode::ALL),
            1..6 if kind == QpType::RC => self.pick(&[Read, FetchAdd, CompareSwap, AtomicWrite]),
            6..11 if kind != QpType::UD => self.pick(&[Write, WriteWithImmediate]),
            _ => self.pick(&[Send, SendWithImmediate]),
        };
        let bytes = match opcode {
            FetchAdd | CompareSwap => 8,
            _ => self.random.u32(..=PAGE as u32),
        };
        let header = if kind == QpType::UD {
            let ours = (peer.qp.number(), QKEY);
            let theirs = (self.config.bystander.datagram_qpn, PRIVILEGED_QKEY);
            let (qpn, qkey) = self.pick(&[ours, ours, theirs, (0, 0), (1, 0x8001_0000)]);
            header(opcode, datagram_to(self.raw, qpn, qkey))
        } else {
            let target = self.sge(bytes);
            let remote = Remote {
                address: target.address,
                key: target.key,
                ..Default::default()
            };
            header(opcode, remote)
        };
        send_wqe(header, &[self.sge(bytes)])
    }

    /// Overwrites four bytes of an entry, or sometimes a control word.
    fn corrupt(&mut self, ring: &RawRing) {
        let noise = self.random.u32(..);
        let keys = [self.config.bystander.key, KERNEL_KEY];
        let value = self.pick(&[noise, noise & 31, 1 << 31, u32::MAX, keys[0], keys[1]]);
        let words = ring.geometry.word_offset(Word::SoftwareIndex);
        let offset = match self.random.u8(..16) {
            0 => words + self.pick(&[0, 4, 8, 64, 68]),
            _ => self.random.usize(..words) & !3,
        };
        ring.memory.write(offset, &value.to_le_bytes());
    }

    /// Returns the statuses of the CQEs from before it starts corrupting the CQs too.
    fn round(&mut self) -> Result<Vec<u8>> {
        let kind = self.pick(&[QpType::RC, QpType::RC, QpType::UC, QpType::UD]);
        let with_srq = kind != QpType::UC && self.random.bool();
        let (a, b) = self.raw.pair(kind, with_srq)?;
        let ends = [&a, &b];
        for _ in 0..DEPTH {
            for (end, peer) in [(&a, &b), (&b, &a)] {
                end.sends.post(&self.request(kind, peer));
                (end.receives).post(&recv_wqe(1, self.sge(2 * PAGE as u32)));
            }
        }
        for _ in 0..self.random.u32(1..32) {
            let end = self.pick(&ends);
            self.raw.doorbell.ring(end.qp.number());
            let ring = self.pick(&[&end.sends, &end.receives]);
            self.corrupt(ring);
        }
        a.qp.query()?;
        let completions = ends.iter().flat_map(|end| end.completions.completions());
        let statuses = completions.map(|entry| entry.status).collect();

        // Repost the old WQEs, and corrupt the CQs as well.
        for _ in 0..64 {
            let end = self.pick(&ends);
            for ring in [&end.sends, &end.receives, &end.completions] {
                ring.store(
                    Word::SoftwareIndex,
                    ring.load(Word::SoftwareIndex).wrapping_add(1),
                );
                self.corrupt(ring);
            }
            self.raw.doorbell.ring(end.qp.number());
        }
        Ok(statuses)
    }
}

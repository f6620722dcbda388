// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Transfers whose completions and bytes are all compared with a model.

use super::{Link, GRH};
use crate::rig::succeed;
use ferro_verbs::{pattern, Data, Mr, Op, Opcode, QpType, Status};

/// Bytes on either side of a transfer that must stay as they were.
const GUARD: usize = 64;

/// An offset in a buffer, and a length.
pub type Piece = (usize, usize);

/// The ways to move bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Send,
    SendImm,
    Write,
    WriteImm,
    Read,
}

impl Verb {
    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendImm)
    }
}

/// A copy of the part of a buffer that surrounds some pieces.
struct Model<'a> {
    mr: &'a Mr,
    pieces: &'a [Piece],
    start: usize,
    bytes: Vec<u8>,
}

impl<'a> Model<'a> {
    /// Fills that part of the buffer with new bytes.
    fn new(mr: &'a Mr, pieces: &'a [Piece], seed: u64) -> Self {
        let start = pieces
            .iter()
            .map(|piece| piece.0)
            .min()
            .unwrap_or(0)
            .saturating_sub(GUARD);
        let end = pieces
            .iter()
            .map(|piece| piece.0 + piece.1)
            .max()
            .unwrap_or(0)
            + GUARD;
        let bytes = pattern::bytes(end.min(mr.size()) - start, seed);
        mr.write(start, &bytes);
        Self {
            mr,
            pieces,
            start,
            bytes,
        }
    }

    fn slices(&self) -> Vec<&[u8]> {
        self.pieces
            .iter()
            .map(|&(offset, len)| &self.bytes[offset - self.start..][..len])
            .collect()
    }

    /// Does to the copy what the device should do to the buffer.
    fn scatter(&mut self, source: &Model<'_>) {
        let mut room = self.pieces.iter().copied();
        let (mut offset, mut left) = (0, 0);
        for mut slice in source.slices() {
            while !slice.is_empty() {
                while left == 0 {
                    (offset, left) = room.next().expect("the destination has room");
                }
                let (now, later) = slice.split_at(left.min(slice.len()));
                self.bytes[offset - self.start..][..now.len()].copy_from_slice(now);
                (offset, left, slice) = (offset + now.len(), left - now.len(), later);
            }
        }
    }

    fn difference(&self) -> Option<String> {
        let found = self.mr.read(self.start, self.bytes.len());
        pattern::difference(&found, &self.bytes)
            .map(|text| format!("from offset {}, {text}", self.start))
    }
}

impl Link {
    /// The verbs that this transport has.
    pub fn verbs(&self) -> &'static [Verb] {
        let all = &[
            Verb::Send,
            Verb::SendImm,
            Verb::Write,
            Verb::WriteImm,
            Verb::Read,
        ];
        match self.requester.kind() {
            QpType::UD => &all[..2],
            QpType::UC => &all[..4],
            _ => all,
        }
    }

    /// Shows that the link works, with a short transfer by each verb.
    #[track_caller]
    pub fn check_alive(&self) {
        for &verb in self.verbs() {
            self.check(verb, 333);
        }
    }

    /// Moves `len` bytes between the starts of the buffers.
    #[track_caller]
    pub fn check(&self, verb: Verb, len: usize) {
        self.check_pieces(verb, &[(0, len)], &[(0, len)]);
    }

    /// Moves bytes between pieces of the buffers. Only a send may have several remote ones.
    #[track_caller]
    pub fn check_pieces(&self, verb: Verb, local: &[Piece], remote: &[Piece]) {
        self.transfer(verb, local, remote, false);
    }

    /// As [`Self::check_pieces`], with the bytes inline and from memory that is not registered.
    #[track_caller]
    pub fn check_inline(&self, verb: Verb, local: &[Piece], remote: &[Piece]) {
        self.transfer(verb, local, remote, true);
    }

    #[track_caller]
    fn transfer(&self, verb: Verb, local: &[Piece], remote: &[Piece], inline: bool) {
        let seed = self.seed.replace(self.seed.get() + 2);
        let mut near = Model::new(&self.local, local, seed);
        let mut far = Model::new(&self.remote, remote, seed + 1);
        let sges = |mr: &Mr, pieces: &[Piece]| -> Vec<_> {
            pieces
                .iter()
                .map(|&(offset, len)| mr.sge(offset, len))
                .collect()
        };
        let len: usize = local.iter().map(|piece| piece.1).sum();
        let at = self.remote.at(remote.first().map_or(0, |piece| piece.0));
        let immediate = 0x0102_0304 + seed as u32;
        let (op, arrival) = match verb {
            Verb::Send => (Op::Send, Some((Opcode::RECV, None))),
            Verb::SendImm => (
                Op::SendImm(immediate),
                Some((Opcode::RECV, Some(immediate))),
            ),
            Verb::Write => (Op::Write(at), None),
            Verb::WriteImm => (
                Op::WriteImm(at, immediate),
                Some((Opcode::RECV_RDMA_WITH_IMM, Some(immediate))),
            ),
            Verb::Read => (Op::Read(at), None),
        };
        let case = || format!("{verb:?} of {local:?} and {remote:?}");

        if arrival.is_some() {
            let room = if verb.is_send() { remote } else { &[] };
            self.receive_into(!seed, &sges(&self.remote, room)).unwrap();
        }
        let data = if inline {
            Data::Inline(near.slices())
        } else {
            sges(&self.local, local).into()
        };
        let sent = self.perform(op, data, Status::SUCCESS);
        if let Some((opcode, immediate)) = arrival {
            let wc = succeed(&self.recv_cq, !seed);
            let len = len + self.header.as_ref().map_or(0, |_| GRH);
            let found = (wc.opcode, wc.immediate, wc.byte_len as usize, wc.qp_num);
            assert_eq!(
                found,
                (opcode, immediate, len, self.responder.number()),
                "{}",
                case()
            );
        } else if self.requester.kind() == QpType::UC {
            self.settle();
        }

        if verb == Verb::Read {
            assert_eq!(sent.byte_len as usize, len, "{}", case());
            near.scatter(&far);
        } else {
            far.scatter(&near);
        }
        assert_eq!(far.difference(), None, "remote buffer after {}", case());
        assert_eq!(near.difference(), None, "local buffer after {}", case());
    }
}

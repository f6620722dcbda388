// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Transfers whose completions and bytes are all compared with a model.

use super::{QpPair, GRH};
use crate::device::expect_success;
use ferro_verbs::{pattern, Data, Mr, Op, Opcode, QpType, Status};

/// Bytes on either side of a transfer that must stay as they were.
const GUARD: usize = 64;

/// An offset in a buffer, and a length.
pub type Segment = (usize, usize);

/// The opcodes that move data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transfer {
    Send,
    SendImm,
    Write,
    WriteImm,
    Read,
}

impl Transfer {
    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendImm)
    }
}

/// The expected contents of the part of a buffer that surrounds some segments.
struct Model<'a> {
    mr: &'a Mr,
    segments: &'a [Segment],
    start: usize,
    bytes: Vec<u8>,
}

impl<'a> Model<'a> {
    /// Fills that part of the buffer with new bytes.
    fn new(mr: &'a Mr, segments: &'a [Segment], seed: u64) -> Self {
        let start = segments
            .iter()
            .map(|segment| segment.0)
            .min()
            .unwrap_or(0)
            .saturating_sub(GUARD);
        let end = segments
            .iter()
            .map(|segment| segment.0 + segment.1)
            .max()
            .unwrap_or(0)
            + GUARD;
        let bytes = pattern::bytes(end.min(mr.size()) - start, seed);
        mr.write(start, &bytes);
        Self {
            mr,
            segments,
            start,
            bytes,
        }
    }

    fn slices(&self) -> Vec<&[u8]> {
        self.segments
            .iter()
            .map(|&(offset, len)| &self.bytes[offset - self.start..][..len])
            .collect()
    }

    /// Does to the copy what the device should do to the buffer.
    fn scatter(&mut self, source: &Model<'_>) {
        let mut room = self.segments.iter().copied();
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

impl QpPair {
    /// The transfers that this transport supports.
    pub fn transfers(&self) -> &'static [Transfer] {
        let all = &[
            Transfer::Send,
            Transfer::SendImm,
            Transfer::Write,
            Transfer::WriteImm,
            Transfer::Read,
        ];
        match self.requester.kind() {
            QpType::UD => &all[..2],
            QpType::UC => &all[..4],
            _ => all,
        }
    }

    /// Checks that the pair works, with a short transfer of each kind.
    #[track_caller]
    pub fn check_traffic(&self) {
        for &transfer in self.transfers() {
            self.check(transfer, 333);
        }
    }

    /// Moves `len` bytes between the starts of the buffers.
    #[track_caller]
    pub fn check(&self, transfer: Transfer, len: usize) {
        self.check_segments(transfer, &[(0, len)], &[(0, len)]);
    }

    /// Moves bytes between segments of the buffers. Only a send may have several remote ones.
    #[track_caller]
    pub fn check_segments(&self, transfer: Transfer, local: &[Segment], remote: &[Segment]) {
        self.transfer(transfer, local, remote, false);
    }

    /// As [`Self::check_segments`], with the bytes inline and from memory that is not registered.
    #[track_caller]
    pub fn check_inline(&self, transfer: Transfer, local: &[Segment], remote: &[Segment]) {
        self.transfer(transfer, local, remote, true);
    }

    #[track_caller]
    fn transfer(&self, transfer: Transfer, local: &[Segment], remote: &[Segment], inline: bool) {
        let seed = self.seed.replace(self.seed.get() + 2);
        let mut near = Model::new(&self.local, local, seed);
        let mut far = Model::new(&self.remote, remote, seed + 1);
        let sges = |mr: &Mr, segments: &[Segment]| -> Vec<_> {
            segments
                .iter()
                .map(|&(offset, len)| mr.sge(offset, len))
                .collect()
        };
        let len: usize = local.iter().map(|segment| segment.1).sum();
        let at = self
            .remote
            .at(remote.first().map_or(0, |segment| segment.0));
        let immediate = 0x0102_0304 + seed as u32;
        let (op, arrival) = match transfer {
            Transfer::Send => (Op::Send, Some((Opcode::RECV, None))),
            Transfer::SendImm => (
                Op::SendImm(immediate),
                Some((Opcode::RECV, Some(immediate))),
            ),
            Transfer::Write => (Op::Write(at), None),
            Transfer::WriteImm => (
                Op::WriteImm(at, immediate),
                Some((Opcode::RECV_RDMA_WITH_IMM, Some(immediate))),
            ),
            Transfer::Read => (Op::Read(at), None),
        };
        let case = || format!("{transfer:?} of {local:?} and {remote:?}");

        if arrival.is_some() {
            let room = if transfer.is_send() { remote } else { &[] };
            self.receive_into(!seed, &sges(&self.remote, room)).unwrap();
        }
        let data = if inline {
            Data::Inline(near.slices())
        } else {
            sges(&self.local, local).into()
        };
        let sent = self.post_and_expect(op, data, Status::SUCCESS);
        if let Some((opcode, immediate)) = arrival {
            let wc = expect_success(&self.recv_cq, !seed);
            let len = len + self.grh_mr.as_ref().map_or(0, |_| GRH);
            let found = (wc.opcode, wc.immediate, wc.byte_len as usize, wc.qp_num);
            assert_eq!(
                found,
                (opcode, immediate, len, self.responder.number()),
                "{}",
                case()
            );
        } else if self.requester.kind() == QpType::UC {
            self.sync_responder();
        }

        if transfer == Transfer::Read {
            assert_eq!(sent.byte_len as usize, len, "{}", case());
            near.scatter(&far);
        } else {
            far.scatter(&near);
        }
        assert_eq!(far.difference(), None, "remote buffer after {}", case());
        assert_eq!(near.difference(), None, "local buffer after {}", case());
    }
}

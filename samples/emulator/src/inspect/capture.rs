// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A pcap file of Ethernet frames, or of ERF records with InfiniBand packets.
//!
//! SIGKILL can cut a write short, but only at a page boundary. So an ERF file first grows by padding
//! records that end at page boundaries, and the packets then overwrite those. Ethernet has no
//! padding, so there the last frame may be cut.

use crate::{fabric::Frame, spool::Spool};
use ferro_control::network::LinkLayer;
use ferro_ib::Nanos;
use std::{fmt, fs::File, io, os::unix::fs::FileExt, path::PathBuf};

const NANOSECOND_PCAP: u32 = 0xa1b2_3c4d;
const LINK_TYPE_ETHERNET: u32 = 1;
const LINK_TYPE_ERF: u32 = 197;
const SNAP_LENGTH: u32 = 1 << 18;
const ERF_INFINIBAND: u8 = 21;
const ERF_METADATA: u8 = 27;
const ERF_COMMENT_TAG: u16 = 1;
const ERF_PADDING: u8 = 48;
const ERF_VARYING_LENGTH: u8 = 1 << 2;
const PCAP_HEADER: usize = 16;
/// The pcap and ERF headers. Records are padded to a multiple of this, so no header crosses a page.
const HEADERS: usize = 32;
const PAGE: usize = 4096;
/// A batch of this size plus one packet still fits in one padding record.
const BATCH: usize = 56 << 10;
const SECOND: Nanos = 1_000_000_000;
/// How far a pipe's reader may fall behind.
const PIPE_BACKLOG: usize = 128 << 20;

enum Sink {
    File { file: File, limit: u64 },
    Pipe(Spool),
}

/// Why a capture takes no more packets.
#[derive(Debug)]
pub(super) enum CaptureEnd {
    Full { limit: u64 },
    Unread,
    Failed(io::Error),
}

impl From<io::Error> for CaptureEnd {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::WouldBlock => Self::Unread,
            _ => Self::Failed(error),
        }
    }
}

impl fmt::Display for CaptureEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the capture ends early: ")?;
        match self {
            Self::Full { limit } => {
                write!(
                    f,
                    "it has reached its --capture-limit of {} MiB",
                    limit >> 20
                )
            }
            Self::Unread => f.write_str("its pipe was not read in time"),
            Self::Failed(error) => error.fmt(f),
        }
    }
}

pub struct Capture {
    sink: Sink,
    link: LinkLayer,
    /// The time of day at which the fabric's clock was zero.
    epoch: Nanos,
    written: usize,
    batch: Vec<u8>,
    latest: Nanos,
}

impl Capture {
    /// Into an empty file, which will have at most `limit` bytes.
    pub fn to_file(file: File, limit: u64, link: LinkLayer, epoch: Nanos) -> io::Result<Self> {
        Self::new(Sink::File { file, limit }, link, epoch)
    }

    /// Into a FIFO, which need not have a reader yet.
    pub fn to_pipe(path: PathBuf, link: LinkLayer, epoch: Nanos) -> io::Result<Self> {
        let spool = Spool::new(PIPE_BACKLOG, || File::options().write(true).open(path));
        Self::new(Sink::Pipe(spool), link, epoch)
    }

    fn new(sink: Sink, link: LinkLayer, epoch: Nanos) -> io::Result<Self> {
        let link_type = match link {
            LinkLayer::Ib => LINK_TYPE_ERF,
            LinkLayer::Roce => LINK_TYPE_ETHERNET,
        };
        let version = 2 | (4 << 16);
        let header = [NANOSECOND_PCAP, version, 0, 0, SNAP_LENGTH, link_type].map(u32::to_le_bytes);
        match &sink {
            Sink::File { file, .. } => file.write_all_at(header.as_flattened(), 0)?,
            Sink::Pipe(spool) => spool.write(header.as_flattened())?,
        }
        Ok(Self {
            sink,
            link,
            epoch,
            written: size_of_val(&header),
            batch: Vec::new(),
            latest: epoch,
        })
    }

    pub(super) fn record(&mut self, frame: &Frame, now: Nanos) -> Result<(), CaptureEnd> {
        let vcrc = if self.link == LinkLayer::Ib { 2 } else { 0 };
        self.add_record(ERF_INFINIBAND, now, |batch| {
            frame.packet.encode(&frame.payload, batch);
            if let Some(random) = frame.bit_error {
                // The headers stay readable: the bit is in the payload, or else in the invariant CRC.
                let span = frame.payload.len().next_multiple_of(4) + 4;
                let byte = batch.len() - vcrc - span + (random / 8) as usize % span;
                batch[byte] ^= 1 << (random % 8);
            }
        })
    }

    pub(super) fn record_ethernet(&mut self, frame: &[u8], now: Nanos) -> Result<(), CaptureEnd> {
        self.add_record(ERF_INFINIBAND, now, |batch| batch.extend(frame))
    }

    /// On InfiniBand.
    pub(super) fn record_comment(&mut self, text: &str, now: Nanos) -> Result<(), CaptureEnd> {
        self.add_record(ERF_METADATA, now, |batch| {
            let tag = [ERF_COMMENT_TAG, text.len() as u16].map(u16::to_be_bytes);
            batch.extend(tag.as_flattened().iter().chain(text.as_bytes()));
            batch.resize(batch.len() + text.len().wrapping_neg() % 4, 0);
        })
    }

    /// `kind` is the ERF type, which Ethernet ignores.
    fn add_record(
        &mut self,
        kind: u8,
        now: Nanos,
        append: impl FnOnce(&mut Vec<u8>),
    ) -> Result<(), CaptureEnd> {
        let (header_bytes, alignment) = match self.link {
            LinkLayer::Ib => (HEADERS, HEADERS),
            LinkLayer::Roce => (PCAP_HEADER, 1),
        };
        let (start, body) = (self.batch.len(), self.batch.len() + header_bytes);
        self.batch.resize(body, 0);
        append(&mut self.batch);
        let bytes = self.batch.len() - body;
        let end = (self.written + self.batch.len()).next_multiple_of(alignment) - self.written;
        if let Sink::File { limit, .. } = self.sink {
            if (self.written + end) as u64 > limit {
                self.batch.truncate(start);
                return self.flush().and(Err(CaptureEnd::Full { limit }));
            }
        }
        self.batch.resize(end, 0);
        self.latest = self.epoch + now;
        let headers = self.headers(kind, end - start, bytes);
        self.batch[start..body].copy_from_slice(&headers[..header_bytes]);
        if end >= BATCH {
            self.flush()?;
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> Result<(), CaptureEnd> {
        if self.batch.is_empty() {
            return Ok(());
        }
        match &self.sink {
            Sink::Pipe(spool) => spool.write(&self.batch)?,
            Sink::File { file, .. } => (self.append(file))
                .or_else(|error| file.set_len(self.written as u64).and(Err(error)))?,
        }
        self.written += self.batch.len();
        self.batch.clear();
        Ok(())
    }

    /// Waits a short while for a pipe's reader to take what has been flushed.
    pub(super) fn close(self) -> Result<(), CaptureEnd> {
        match self.sink {
            Sink::Pipe(spool) if spool.drain() > 0 => Err(CaptureEnd::Unread),
            _ => Ok(()),
        }
    }

    fn append(&self, file: &File) -> io::Result<()> {
        let write = |offset, bytes: &[u8]| file.write_all_at(bytes, (self.written + offset) as u64);
        let length = self.batch.len();
        if self.link == LinkLayer::Roce || self.written % PAGE + length <= PAGE {
            return write(0, &self.batch);
        }
        let mut padding = Vec::with_capacity(length);
        while padding.len() < length {
            let start = padding.len();
            let bytes = (PAGE - (self.written + start) % PAGE).min(length - start);
            padding.extend(self.headers(ERF_PADDING, bytes, 0));
            padding.resize(start + bytes, 0);
        }
        write(0, &padding)?;
        write(0, &self.headers(ERF_PADDING, length, 0))?;
        write(HEADERS, &self.batch[HEADERS..])?;
        write(0, &self.batch[..HEADERS])
    }

    /// For a record of `total` bytes in the file, of which `wire` are the packet.
    fn headers(&self, kind: u8, total: usize, wire: usize) -> [u8; HEADERS] {
        let (seconds, nanos) = (self.latest / SECOND, self.latest % SECOND);
        let length = (total - PCAP_HEADER) as u32;
        let mut headers = [0; HEADERS];
        let pcap = [seconds as u32, nanos as u32, length, length].map(u32::to_le_bytes);
        headers[..16].copy_from_slice(pcap.as_flattened());
        headers[16..24]
            .copy_from_slice(&((seconds << 32) | ((nanos << 32) / SECOND)).to_le_bytes());
        headers[24..26].copy_from_slice(&[kind, ERF_VARYING_LENGTH]);
        headers[26..].copy_from_slice(
            [length as u16, 0, wire as u16]
                .map(u16::to_be_bytes)
                .as_flattened(),
        );
        headers
    }
}

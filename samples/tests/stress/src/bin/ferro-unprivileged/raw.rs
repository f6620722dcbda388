// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Queues whose rings and doorbell the program writes itself, bypassing the provider.

use anyhow::{Context as _, Result};
use ferro_abi::{
    completion::{Completion, Queue},
    registers::QP_DOORBELL,
    ring::{Ring, Word},
    user::DOORBELL_MMAP_OFFSET,
    work::{ReceiveHeader, SendFlags, SendHeader, SendOpcode, Sge},
};
use ferro_stress::loopback::{wait_for, Loopback, ALL_ACCESS};
use ferro_verbs::{
    Allocator, Context, Cq, CqInit, Memory, Mr, Pd, Qp, QpInit, QpType, Srq, State, PAGE,
};
use std::{
    io,
    os::fd::AsRawFd,
    ptr,
    sync::atomic::{fence, Ordering},
};
use zerocopy::{FromZeros, IntoBytes};

pub const DEPTH: u32 = 16;
pub const OWN_BYTES: usize = 4 * PAGE;

/// A mapping of a context's uverbs file.
pub struct Doorbell {
    start: *mut libc::c_void,
    bytes: usize,
}

impl Doorbell {
    pub fn map(context: &Context, offset: u64, bytes: usize) -> io::Result<Self> {
        let (access, file) = (libc::PROT_READ | libc::PROT_WRITE, context.as_raw_fd());
        let (anywhere, offset) = (ptr::null_mut(), offset as i64);
        // SAFETY: The kernel picks an unused address.
        match unsafe { libc::mmap(anywhere, bytes, access, libc::MAP_SHARED, file, offset) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { start, bytes }),
        }
    }

    pub fn of(context: &Context) -> io::Result<Self> {
        Self::map(context, DOORBELL_MMAP_OFFSET, PAGE)
    }

    /// Tries to stretch the mapping over the next context's page.
    pub fn grow(&mut self) -> io::Result<()> {
        let bytes = self.bytes + PAGE;
        // SAFETY: `self` owns the mapping and lends no pointer into it, so it may move.
        match unsafe { libc::mremap(self.start, self.bytes, bytes, libc::MREMAP_MAYMOVE) } {
            libc::MAP_FAILED => return Err(io::Error::last_os_error()),
            start => (self.start, self.bytes) = (start, bytes),
        }
        Ok(())
    }

    /// Writes at the offset, rounded down to suit the type.
    pub fn write<T: IntoBytes>(&self, offset: usize, value: T) {
        let place = self.start.cast::<T>();
        // SAFETY: The place is aligned and within the mapping, to which no reference exists.
        unsafe { (place.add(offset % self.bytes / size_of::<T>())).write_volatile(value) }
    }

    pub fn ring(&self, qpn: u32) {
        self.write(QP_DOORBELL, qpn);
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        // SAFETY: `start` and `bytes` describe the mapping that `self` owns, kept current by
        // `grow`.
        unsafe { libc::munmap(self.start, self.bytes) };
    }
}

#[derive(Clone)]
pub struct RawRing {
    pub memory: Memory,
    pub geometry: Ring,
}

impl RawRing {
    fn new(buffer: &Memory, offset: usize, geometry: Option<Ring>) -> Result<Self> {
        let geometry = geometry.context("no such ring")?;
        let memory = buffer.slice(offset, geometry.bytes());
        Ok(Self { memory, geometry })
    }

    pub fn load(&self, word: Word) -> u32 {
        let mut value = 0u32;
        (self.memory).read_into(self.geometry.word_offset(word), value.as_mut_bytes());
        fence(Ordering::SeqCst);
        value
    }

    pub fn store(&self, word: Word, value: u32) {
        fence(Ordering::SeqCst);
        (self.memory).write(self.geometry.word_offset(word), value.as_bytes());
        fence(Ordering::SeqCst);
    }

    pub fn overwrite(&self, index: u32, entry: &[u8]) {
        self.memory.write(self.geometry.entry_offset(index), entry);
    }

    pub fn post(&self, entry: &[u8]) {
        let index = self.load(Word::SoftwareIndex);
        self.overwrite(index, entry);
        self.store(Word::SoftwareIndex, index.wrapping_add(1));
    }

    /// What a completion queue holds.
    pub fn completions(&self) -> impl Iterator<Item = Completion> + '_ {
        (0..self.load(Word::DeviceIndex).min(self.geometry.depth())).map(|index| {
            let mut entry = Completion::new_zeroed();
            (self.memory).read_into(self.geometry.entry_offset(index), entry.as_mut_bytes());
            entry
        })
    }
}

pub fn sge(address: u64, bytes: u32, key: u32) -> Sge {
    Sge {
        address,
        bytes,
        key,
        reserved: [],
    }
}

/// The header of a signalled request with one SGE.
pub fn header(opcode: SendOpcode, operands: impl IntoBytes + zerocopy::Immutable) -> SendHeader {
    let mut header = SendHeader {
        opcode: opcode as u8,
        flags: SendFlags::SIGNALED,
        count: 1,
        ..Default::default()
    };
    let bytes = operands.as_bytes();
    header.operands.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
    header
}

pub fn send_wqe(header: SendHeader, sges: &[Sge]) -> Vec<u8> {
    [header.as_bytes(), sges.as_bytes()].concat()
}

pub fn recv_wqe(count: u16, sge: Sge) -> Vec<u8> {
    let header = ReceiveHeader {
        sges: count,
        ..Default::default()
    };
    [header.as_bytes(), sge.as_bytes()].concat()
}

/// A QP with a CQ of its own.
pub struct RawQp {
    pub qp: Qp,
    pub cq: Cq,
    pub sends: RawRing,
    /// The QP's own, or its SRQ's.
    pub receives: RawRing,
    pub completions: RawRing,
    pub srq: Option<Srq>,
}

impl RawQp {
    /// Waits for the first completion of a queue.
    pub fn completion(&self, queue: Queue) -> Result<Completion> {
        wait_for("a completion", || {
            let mut all = self.completions.completions();
            Ok(all.find(|entry| entry.queue == queue as u8))
        })
    }
}

/// A context whose rings the program can write, through a parent domain's allocator.
pub struct RawContext {
    pub loopback: Loopback,
    pub doorbell: Doorbell,
    /// The region lies between two pages that no key covers.
    pub own: Mr,
    guarded: Memory,
    allocator: Allocator,
    parent: Pd,
}

impl RawContext {
    pub fn new() -> Result<Self> {
        Self::on(Loopback::open()?)
    }

    pub fn on(loopback: Loopback) -> Result<Self> {
        let allocator = Allocator::default();
        let guarded = Memory::new(OWN_BYTES + 2 * PAGE)?;
        Ok(Self {
            doorbell: Doorbell::of(&loopback.context)?,
            own: (loopback.pd).register(&guarded.slice(PAGE, OWN_BYTES), ALL_ACCESS)?,
            parent: loopback.pd.parent(false, Some(&allocator))?,
            guarded,
            allocator,
            loopback,
        })
    }

    /// An SGE in the user's own region.
    pub fn sge(&self, offset: usize, bytes: u32) -> Sge {
        sge(self.own.at(offset).addr, bytes, self.own.lkey())
    }

    pub fn plain_send(&self) -> Vec<u8> {
        send_wqe(header(SendOpcode::Send, ()), &[self.sge(0, 64)])
    }

    pub fn plain_receive(&self) -> Vec<u8> {
        recv_wqe(1, self.sge(PAGE, PAGE as u32))
    }

    fn newest_buffer(&self) -> Result<Memory> {
        self.allocator.buffers().pop().context("no ring")
    }

    /// A QP in RESET.
    pub fn end(&self, kind: QpType, with_srq: bool) -> Result<RawQp> {
        let cq = self.loopback.context.create_cq_with(CqInit {
            entries: 2 * DEPTH,
            extended: true,
            parent: Some(&self.parent),
            ..CqInit::default()
        })?;
        let geometry = Ring::for_completions(cq.capacity());
        let completions = RawRing::new(&self.newest_buffer()?, 0, geometry)?;
        let srq = (with_srq.then(|| self.parent.create_srq(DEPTH, 1))).transpose()?;
        let shared = self.newest_buffer()?;
        let qp = self.parent.create_qp(QpInit {
            srq: srq.as_ref(),
            ..QpInit::new(kind, &cq, DEPTH)
        })?;
        let own = self.newest_buffer()?;
        let sends = RawRing::new(&own, 0, Ring::for_sends(DEPTH, 1, 0))?;
        let receives = match with_srq {
            true => RawRing::new(&shared, 0, Ring::for_receives(DEPTH, 1)),
            false => RawRing::new(&own, sends.memory.size(), Ring::for_receives(DEPTH, 1)),
        }?;
        Ok(RawQp {
            qp,
            cq,
            sends,
            receives,
            completions,
            srq,
        })
    }

    /// A sender and a receiver in RTS.
    pub fn pair(&self, kind: QpType, with_srq: bool) -> Result<(RawQp, RawQp)> {
        let (a, b) = (self.end(kind, false)?, self.end(kind, with_srq)?);
        a.qp.bring_up(self.loopback.towards(&b.qp), State::RTS)?;
        b.qp.bring_up(self.loopback.towards(&a.qp), State::RTS)?;
        Ok((a, b))
    }

    pub fn send(&self, end: &RawQp, entry: &[u8]) {
        end.sends.post(entry);
        self.doorbell.ring(end.qp.number());
    }

    /// Fails if a write left the MR, a read reached the bystander, or a new QP does not work.
    pub fn check_health(&self) -> Result<()> {
        for offset in [0, PAGE + OWN_BYTES] {
            let page = self.guarded.read(offset, PAGE);
            anyhow::ensure!(page == [0; PAGE], "a write went outside the region");
        }
        crate::bystander::ensure_no_canary(&self.own)?;
        self.loopback
            .echo(&self.loopback.self_connected_qp(QpType::RC)?, None)
    }
}

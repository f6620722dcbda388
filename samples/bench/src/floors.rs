// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The part `floors`: what the host can do with no guest and no emulator in the path.

use crate::args::Part;
use crate::each_round;
use crate::results::{Reference, Section};
use crate::samples::Samples;
use anyhow::{ensure, Result};
use rustix::event::{poll, PollFd, PollFlags};
use std::hint::{black_box, spin_loop};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

const HOST: &str = "host";
const DURATION: Duration = Duration::from_millis(200);
const MIB: usize = 1 << 20;
const PAGE: usize = 4096;
/// A vfio-user region write: its header, the access, and eight bytes of data.
const DOORBELL_BYTES: usize = 16 + 16 + 8;
/// Time for the device's thread to block again, as it would between single messages.
const DOORBELL_GAP: Duration = Duration::from_micros(20);

#[derive(Clone, Copy)]
pub enum Floor {
    Memcpy,
    PageCopies,
    Doorbell,
}

impl Floor {
    fn name(self) -> &'static str {
        match self {
            Self::Memcpy => "memcpy 1 MiB",
            Self::PageCopies => "copying its pages, scattered",
            Self::Doorbell => "doorbell round trip",
        }
    }

    /// Adds one sample to `floors`.
    pub fn measure(self, floors: &mut Section) -> Result<()> {
        let (unit, value) = match self {
            Self::Memcpy => ("MiB/s", memcpy()),
            Self::PageCopies => ("MiB/s", page_copies()),
            Self::Doorbell => ("us", doorbell()?),
        };
        floors.record(self.name(), unit, HOST, value);
        Ok(())
    }

    pub fn reference(self, floors: &Section) -> Reference {
        (self.name(), floors.median(self.name(), HOST))
    }

    pub fn highest(self, floors: &Section) -> Reference {
        (self.name(), floors.samples(self.name(), HOST).max())
    }
}

pub fn measure(rounds: usize) -> Result<Section> {
    let mut floors = Section::new(Part::Floors);
    for _ in each_round(Part::Floors, rounds) {
        Floor::Doorbell.measure(&mut floors)?;
        Floor::Memcpy.measure(&mut floors)?;
        Floor::PageCopies.measure(&mut floors)?;
    }
    Ok(floors)
}

/// Above half a page, perftest sends every message from one page-aligned buffer to one other.
fn memcpy() -> f64 {
    copy_rate(|memory| memory.copy_within(..MIB, MIB))
}

/// A bare loop that copies page by page, shuffled as `ferro-measure` shuffles a region's.
fn page_copies() -> f64 {
    let mut offsets = Vec::from_iter((0..2 * MIB).step_by(PAGE));
    fastrand::Rng::with_seed(1).shuffle(&mut offsets);
    let (sources, targets) = offsets.split_at(MIB / PAGE);
    copy_rate(|memory| {
        for (&from, &to) in sources.iter().zip(targets) {
            memory.copy_within(from..from + PAGE, to);
        }
    })
}

/// How often in a second `copy` moves one half of 2 MiB to the other.
fn copy_rate(copy: impl Fn(&mut [u8])) -> f64 {
    let mut memory = vec![1u8; 2 * MIB + PAGE];
    let start = memory.as_ptr().align_offset(PAGE);
    let (started, mut copies) = (Instant::now(), 0.0);
    while started.elapsed() < DURATION {
        copy(black_box(&mut memory[start..][..2 * MIB]));
        copies += 1.0;
    }
    copies / started.elapsed().as_secs_f64()
}

/// The median time from writing to a socket until a thread that slept on it has answered in memory.
fn doorbell() -> Result<f64> {
    let (guest, device) = UnixStream::pair()?;
    let answers = &AtomicU64::new(0);
    thread::scope(|scope| {
        let device = scope.spawn(move || answer(device, answers));
        // Moved here so that it closes, which ends the device's thread, before the scope joins that.
        let mut guest = guest;
        let mut ring = || {
            let pause = Instant::now();
            while pause.elapsed() < DOORBELL_GAP {}
            let (before, start) = (answers.load(Ordering::Acquire), Instant::now());
            guest.write_all(&[0; DOORBELL_BYTES])?;
            while answers.load(Ordering::Acquire) == before {
                ensure!(!device.is_finished(), "the doorbell's thread has stopped");
                spin_loop();
            }
            Ok(start.elapsed().as_secs_f64() * 1e6)
        };
        let (mut times, started) = (Samples::new(ring()?), Instant::now());
        while started.elapsed() < DURATION {
            times.push(ring()?);
        }
        Ok(times.median())
    })
}

fn answer(mut socket: UnixStream, answers: &AtomicU64) -> io::Result<()> {
    loop {
        poll(&mut [PollFd::new(&socket, PollFlags::IN)], None)?;
        socket.read_exact(&mut [0; DOORBELL_BYTES])?;
        answers.fetch_add(1, Ordering::Release);
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Checked I/O on whichever NVMe disk there is. It may fail at any time, but never be wrong.

use anyhow::{anyhow, bail, Result};
use ferro_verbs::{pattern, PAGE};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const WORKERS: u64 = 2;
/// More than fits in a command, so that the target uses RDMA reads as well as writes.
const BYTES: usize = 64 << 10;
/// A worker pauses twice as long as its last round took, within these bounds, so that a guest with
/// one slow CPU has time for other things.
const MIN_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Shared {
    rounds: [AtomicU64; WORKERS as usize],
    stop: AtomicBool,
}

pub struct Disk {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<Result<()>>>,
}

/// A disk that comes back may have another name.
fn open() -> io::Result<File> {
    let is_disk = |name: &str| name.starts_with("nvme") && name.ends_with("n1");
    let entry = (fs::read_dir("/dev")?.flatten())
        .find(|entry| entry.file_name().to_str().is_some_and(is_disk))
        .ok_or(io::ErrorKind::NotFound)?;
    let mut options = File::options();
    (options.read(true).write(true).custom_flags(libc::O_DIRECT)).open(entry.path())
}

fn work(worker: u64, shared: &Shared) -> Result<()> {
    let mut buffer = vec![0; 2 * BYTES + PAGE];
    let start = buffer.as_ptr().align_offset(PAGE);
    let (written, read) = buffer[start..][..2 * BYTES].split_at_mut(BYTES);
    let offset = worker * BYTES as u64;
    let mut disk = None;
    let mut began = Instant::now();
    while !shared.stop.load(Relaxed) {
        thread::sleep((2 * began.elapsed()).clamp(MIN_PAUSE, MAX_PAUSE));
        began = Instant::now();
        pattern::fill(written, fastrand::u64(..));
        let round = disk.take().map_or_else(open, Ok).and_then(|file: File| {
            file.write_all_at(written, offset)?;
            file.read_exact_at(read, offset).map(|()| file)
        });
        let Ok(file) = round else { continue };
        if let Some(difference) = pattern::difference(read, written) {
            bail!("the disk returned wrong data: {difference}");
        }
        disk = Some(file);
        shared.rounds[worker as usize].fetch_add(1, Relaxed);
    }
    Ok(())
}

impl Disk {
    pub fn start() -> Self {
        let shared = Arc::<Shared>::default();
        let start = |worker| {
            let shared = shared.clone();
            thread::spawn(move || work(worker, &shared))
        };
        let workers = (0..WORKERS).map(start).collect();
        Self { shared, workers }
    }

    /// How many rounds each worker has checked.
    pub fn rounds(&mut self) -> Result<[u64; WORKERS as usize]> {
        if let Some(index) = self.workers.iter().position(JoinHandle::is_finished) {
            join(self.workers.swap_remove(index))?;
        }
        Ok(self
            .shared
            .rounds
            .each_ref()
            .map(|count| count.load(Relaxed)))
    }

    /// Stops the workers, and waits for their outstanding I/O.
    pub fn stop(self) -> Result<()> {
        self.shared.stop.store(true, Relaxed);
        self.workers.into_iter().try_for_each(join)
    }
}

fn join(worker: JoinHandle<Result<()>>) -> Result<()> {
    worker.join().map_err(|_| anyhow!("a worker panicked"))?
}

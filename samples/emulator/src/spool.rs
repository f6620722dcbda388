// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Writing to a pipe from a separate thread, so that a stalled reader does not stall the guests.

use std::{
    io::{self, Write},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

/// Draining gives up if the reader takes nothing for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(1);
/// Draining gives up after this long in all.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);
/// Small enough that a slow reader is seen to make progress.
const CHUNK: usize = 4096;

#[derive(Default)]
struct Backlog {
    queued: Vec<u8>,
    /// The queued bytes, and those that the thread has taken and not yet written.
    unwritten: usize,
    failure: Option<io::ErrorKind>,
    is_closed: bool,
}

#[derive(Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn copy_to(&self, mut out: impl Write) -> io::Result<()> {
        loop {
            let is_idle = |backlog: &mut Backlog| backlog.queued.is_empty() && !backlog.is_closed;
            let woken = self.changed.wait_while(self.lock(), is_idle);
            let bytes = std::mem::take(&mut woken.unwrap_or_else(PoisonError::into_inner).queued);
            if bytes.is_empty() {
                return Ok(());
            }
            for chunk in bytes.chunks(CHUNK) {
                out.write_all(chunk)?;
                out.flush()?;
                self.lock().unwritten -= chunk.len();
                self.changed.notify_all();
            }
        }
    }
}

pub struct Spool {
    shared: Arc<Shared>,
    limit: usize,
}

impl Spool {
    /// Holds up to `limit` bytes. The thread calls `open`, since a FIFO opens only with its reader.
    pub fn new<W: Write>(
        limit: usize,
        open: impl FnOnce() -> io::Result<W> + Send + 'static,
    ) -> Self {
        let shared = Arc::<Shared>::default();
        let writer = shared.clone();
        thread::spawn(move || {
            if let Err(error) = open().and_then(|out| writer.copy_to(out)) {
                writer.lock().failure = Some(error.kind());
                writer.changed.notify_all();
            }
        });
        Self { shared, limit }
    }

    /// Queues all of `bytes`, or none. The error is `WouldBlock` if there is no room for them.
    pub fn write(&self, bytes: &[u8]) -> io::Result<()> {
        let mut backlog = self.shared.lock();
        if let Some(failure) = backlog.failure {
            return Err(failure.into());
        }
        if backlog.unwritten + bytes.len() > self.limit {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        backlog.queued.extend(bytes);
        backlog.unwritten += bytes.len();
        self.shared.changed.notify_all();
        Ok(())
    }

    /// Waits a short while for the reader, and returns how many bytes it has not taken.
    pub fn drain(&self) -> usize {
        let (start, mut backlog) = (Instant::now(), self.shared.lock());
        while backlog.unwritten > 0 && start.elapsed() < DRAIN_LIMIT {
            let before = backlog.unwritten;
            let is_stuck = |now: &mut Backlog| now.unwritten == before && now.failure.is_none();
            let woken = (self.shared.changed).wait_timeout_while(backlog, IDLE_LIMIT, is_stuck);
            backlog = woken.unwrap_or_else(PoisonError::into_inner).0;
            if backlog.unwritten == before {
                break;
            }
        }
        backlog.unwritten
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.changed.notify_all();
    }
}

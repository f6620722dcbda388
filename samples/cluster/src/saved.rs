// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Saved guests. A machine boots once, and its nodes start from a copy of that guest's state.
//!
//! Each has a file that QEMU wrote, and beside it a record of the machine and of the file's
//! checksum. Unless both still match, the guest is booted and saved again.

use crate::{directory, machine::Machine, runtime};
use anyhow::Result;
use rustix::fs::{access, flock, seek, Access, FlockOperation, SeekFrom};
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::{io, time::SystemTime};

/// How many stay, of those used last.
const KEPT: usize = 10;
const STATE: &str = "state";
const RECORD: &str = "record";
const LOCK: &str = "lock";

/// In the cache, or if that cannot be written, as in some containers, among the temporary files.
pub fn directory() -> Result<PathBuf> {
    let make = |path: PathBuf| {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)?;
        access(&path, Access::WRITE_OK)?;
        Ok(std::path::absolute(path)?)
    };
    let in_cache = runtime::env_path("FERRO_SAVED_GUESTS").and_then(make);
    in_cache.or_else(|_| make(directory::home()?.join("saved-guests")))
}

/// Returns the file of the machine's saved guest. If there is none, `save` must write it, or return
/// false if this guest cannot be saved.
pub fn find_or_make(
    machine: &Machine,
    save: impl FnOnce(&Path) -> Result<bool>,
) -> Result<Option<PathBuf>> {
    let (directory, identity) = (directory()?, machine.identity());
    let stem = directory.join(format!("{:08x}", crc32fast::hash(identity.as_bytes())));
    let (state, record) = (stem.with_extension(STATE), stem.with_extension(RECORD));
    // On a full disk the nodes boot instead.
    let Ok(lock) = File::create(stem.with_extension(LOCK)) else {
        return Ok(None);
    };
    rustix::io::retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
    lock.set_modified(SystemTime::now())?;

    let current = || checksum(&state).map(|sum| format!("{identity}checksum {sum:08x}\n"));
    if fs::read_to_string(&record).is_ok_and(|text| current().is_ok_and(|now| now == text)) {
        return Ok(Some(state));
    }
    discard(&state);
    prune(&directory);
    let saved = save(&state)
        .map(|saved| saved && current().and_then(|text| fs::write(&record, text)).is_ok());
    if !matches!(saved, Ok(true)) {
        discard(&state);
    }
    Ok(saved?.then_some(state))
}

/// Removes a saved guest. A QEMU that has opened it is not disturbed.
pub fn discard(state: &Path) {
    for extension in [RECORD, STATE] {
        _ = fs::remove_file(state.with_extension(extension));
    }
}

fn prune(directory: &Path) {
    let files = fs::read_dir(directory).into_iter().flatten().flatten();
    let locks = files.filter(|file| file.path().extension().is_some_and(|kind| kind == LOCK));
    let mut locks = Vec::from_iter(
        locks.filter_map(|lock| Some((lock.metadata().ok()?.modified().ok()?, lock.path()))),
    );
    locks.sort();
    for (_, path) in locks.iter().rev().skip(KEPT) {
        let Ok(lock) = File::open(path) else { continue };
        if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_ok() {
            discard(path);
            _ = fs::remove_file(path);
        }
    }
}

/// Covers the length, and each page that is not zero. So holes need not be read, and a copy that
/// has filled them is still good.
fn checksum(path: &Path) -> io::Result<u32> {
    const PAGE: usize = 4096;
    let file = File::open(path)?;
    let mut sum = crc32fast::Hasher::new();
    sum.update(&file.metadata()?.len().to_le_bytes());
    let (mut buffer, mut offset) = (vec![0; 64 * PAGE], 0);
    loop {
        offset = match seek(&file, SeekFrom::Data(offset)) {
            Err(rustix::io::Errno::NXIO) => return Ok(sum.finalize()),
            data => data? / PAGE as u64 * PAGE as u64,
        };
        let length = file.read_at(&mut buffer, offset)?;
        for page in buffer[..length].chunks(PAGE) {
            if *page != [0; PAGE][..page.len()] {
                sum.update(&offset.to_le_bytes());
                sum.update(page);
            }
            offset += page.len() as u64;
        }
        if length < buffer.len() {
            return Ok(sum.finalize());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_sees_every_change_but_a_filled_hole() {
        let sum = |length: u64, writes: &[(u64, &[u8])]| {
            let file = tempfile::NamedTempFile::new().unwrap();
            file.as_file().set_len(length).unwrap();
            for (offset, data) in writes {
                file.as_file().write_all_at(data, *offset).unwrap();
            }
            checksum(file.path()).unwrap()
        };
        let (length, far) = (3_000_001, 2 << 20);
        let good = sum(length, &[(far, b"data")]);
        assert_eq!(
            good,
            sum(length, &[(0, &vec![0; 3_000_001]), (far, b"data")])
        );
        assert_ne!(good, sum(length - 1, &[(far, b"data")]));
        assert_ne!(good, sum(length, &[(far, b"dato")]));
        assert_ne!(good, sum(length, &[(far + 4096, b"data")]));
        assert_ne!(good, sum(length, &[(far, b"data"), (length - 1, b"x")]));
    }
}

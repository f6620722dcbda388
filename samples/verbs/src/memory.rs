// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Memory that a device may read and write at any time.

use crate::{error::check_errno, process::memory_file, Error, Result};
use std::{
    ffi::c_void,
    fs::File,
    os::fd::AsRawFd,
    ptr,
    rc::Rc,
    sync::atomic::{fence, Ordering},
};

pub const PAGE: usize = 4096;
pub const HUGE_PAGE: usize = 2 << 20;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub(crate) fn check_mapped(call: &'static str, result: *mut c_void) -> Result {
    match result {
        libc::MAP_FAILED => Err(Error::last(call)),
        _ => Ok(()),
    }
}

struct Mapping {
    base: *mut u8,
    len: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `anonymous` mapped exactly this range, and every `Memory` that held it is gone.
        unsafe { libc::munmap(self.base.cast(), self.len) };
    }
}

/// A view of zero-filled pages. Bytes are copied in and out, never borrowed.
///
/// Offsets outside the view panic.
#[derive(Clone)]
pub struct Memory {
    mapping: Rc<Mapping>,
    start: usize,
    len: usize,
}

impl Memory {
    fn anonymous(len: usize, flags: i32) -> Result<Self> {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: No caller passes `MAP_FIXED`, so the kernel picks an unused address.
        let base = unsafe { libc::mmap(ptr::null_mut(), len, READ_WRITE, flags, -1, 0) };
        check_mapped("mmap", base)?;
        let mapping = Rc::new(Mapping {
            base: base.cast(),
            len,
        });
        Ok(Self {
            mapping,
            start: 0,
            len,
        })
    }

    pub fn new(len: usize) -> Result<Self> {
        Self::anonymous(len, 0)
    }

    /// Small pages that take no memory until they are touched, however many they are.
    pub fn sparse(len: usize) -> Result<Self> {
        let memory = Self::anonymous(len, libc::MAP_NORESERVE)?;
        memory.advise(libc::MADV_NOHUGEPAGE).map(|()| memory)
    }

    /// Maps the start of a file, shared.
    pub(crate) fn of_file(file: &File, len: usize) -> Result<Self> {
        let memory = Self::anonymous(len, libc::MAP_NORESERVE)?;
        memory.map_file(file, 0).map(|()| memory)
    }

    /// Puts a part of a file in place of these pages.
    fn map_file(&self, file: &File, offset: usize) -> Result {
        let (at, flags) = (
            self.pointer(0, 0).cast(),
            libc::MAP_SHARED | libc::MAP_FIXED,
        );
        // SAFETY: This replaces only pages of our own mapping, to which no reference exists.
        let mapped = unsafe {
            libc::mmap(
                at,
                self.len,
                READ_WRITE,
                flags,
                file.as_raw_fd(),
                offset as i64,
            )
        };
        check_mapped("mmap", mapped)
    }

    /// Takes `pages` from the system's pool of huge pages.
    pub fn huge(pages: usize) -> Result<Self> {
        Self::anonymous(pages * HUGE_PAGE, libc::MAP_HUGETLB)
    }

    /// Maps the pieces of one file in `order`. A piece may appear more than once.
    pub fn from_pieces(piece_len: usize, order: &[usize]) -> Result<Self> {
        Self::map_pieces(&memory_file(0)?, piece_len, order)
    }

    /// As [`Self::from_pieces`], with each piece a huge page from the system's pool.
    pub fn from_huge_pieces(order: &[usize]) -> Result<Self> {
        Self::map_pieces(&memory_file(libc::MFD_HUGETLB)?, HUGE_PAGE, order)
    }

    fn map_pieces(file: &File, piece_len: usize, order: &[usize]) -> Result<Self> {
        let len = piece_len * order.len();
        let reserved = Self::anonymous(len + HUGE_PAGE, libc::MAP_NORESERVE)?;
        let memory = reserved.slice(reserved.pointer(0, 0).align_offset(HUGE_PAGE), len);
        let file_len = piece_len * order.iter().max().map_or(0, |last| last + 1);
        // SAFETY: Allocating a file's pages touches no memory of ours.
        check_errno("fallocate", unsafe {
            libc::fallocate(file.as_raw_fd(), 0, 0, file_len as i64)
        })?;
        for (position, piece) in order.iter().enumerate() {
            (memory.slice(position * piece_len, piece_len)).map_file(file, piece * piece_len)?;
        }
        Ok(memory)
    }

    pub fn size(&self) -> usize {
        self.len
    }

    pub fn address(&self) -> u64 {
        self.pointer(0, 0) as u64
    }

    #[track_caller]
    pub(crate) fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "{len} bytes at {offset} do not fit in {}",
            self.len
        );
        self.mapping.base.wrapping_add(self.start + offset)
    }

    #[track_caller]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        self.pointer(offset, len);
        Self {
            mapping: self.mapping.clone(),
            start: self.start + offset,
            len,
        }
    }

    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let to = self.pointer(offset, bytes.len());
        // SAFETY: `pointer` has checked the range, and `bytes` cannot overlap a `Memory`.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
    }

    #[track_caller]
    pub fn read_into(&self, offset: usize, bytes: &mut [u8]) {
        let from = self.pointer(offset, bytes.len());
        // SAFETY: `pointer` has checked the range, and no `&mut [u8]` into a `Memory` exists.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len()) };
    }

    #[track_caller]
    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.read_into(offset, &mut bytes);
        bytes
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.read(0, self.len)
    }

    #[track_caller]
    pub fn read_u64(&self, offset: usize) -> u64 {
        let mut bytes = [0; 8];
        self.read_into(offset, &mut bytes);
        u64::from_ne_bytes(bytes)
    }

    /// Polls a byte that the device is writing. Later reads are ordered after this one.
    #[track_caller]
    pub fn watch(&self, offset: usize) -> u8 {
        // SAFETY: `pointer` has checked that the byte is inside the mapping.
        let byte = unsafe { self.pointer(offset, 1).read_volatile() };
        fence(Ordering::Acquire);
        byte
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! dma-bufs from the two exporters that need no hardware, and regions of them.

use crate::{
    error::check_errno, handle::Handle, process::memory_file, sys, Access, Error, Memory, Mr, Pd,
    Result, PAGE,
};
use std::{
    fs::File,
    ops::Deref,
    os::fd::{AsRawFd, FromRawFd},
};

/// `struct udmabuf_create`.
#[repr(C)]
struct UdmabufCreate {
    memfd: u32,
    flags: u32,
    offset: u64,
    size: u64,
}

/// `struct dma_heap_allocation_data`.
#[repr(C)]
struct HeapAllocation {
    len: u64,
    fd: u32,
    fd_flags: u32,
    heap_flags: u64,
}

const UDMABUF_CREATE: libc::Ioctl = libc::_IOW::<UdmabufCreate>(b'u' as u32, 0x42);
const UDMABUF_FLAGS_CLOEXEC: u32 = 1;
const DMA_HEAP_IOCTL_ALLOC: libc::Ioctl = libc::_IOWR::<HeapAllocation>(b'H' as u32, 0);

/// A dma-buf of whole pages, and the process's view of it.
pub struct DmaBuf {
    pub file: File,
    memory: Memory,
}

fn open(path: &'static str) -> Result<File> {
    File::open(path).map_err(|_| Error::last(path))
}

impl DmaBuf {
    /// Wraps a memory file, whose pages are allocated in the order of `pages`.
    pub fn udmabuf(pages: &[usize]) -> Result<Self> {
        let (backing, len) = (memory_file(libc::MFD_ALLOW_SEALING)?, pages.len() * PAGE);
        backing
            .set_len(len as u64)
            .map_err(|_| Error::last("ftruncate"))?;
        let memory = Memory::of_file(&backing, len)?;
        pages
            .iter()
            .for_each(|page| memory.write(page * PAGE, &[0]));
        // SAFETY: Sealing a file touches no memory.
        check_errno("F_ADD_SEALS", unsafe {
            libc::fcntl(backing.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK)
        })?;
        let request = UdmabufCreate {
            memfd: backing.as_raw_fd() as u32,
            flags: UDMABUF_FLAGS_CLOEXEC,
            offset: 0,
            size: len as u64,
        };
        let device = open("/dev/udmabuf")?;
        // SAFETY: The request has the type that the call reads. It returns a new descriptor.
        let file = unsafe {
            let fd = libc::ioctl(device.as_raw_fd(), UDMABUF_CREATE, &request);
            File::from_raw_fd(check_errno("UDMABUF_CREATE", fd)?)
        };
        Ok(Self { file, memory })
    }

    pub fn from_system_heap(pages: usize) -> Result<Self> {
        let mut request = HeapAllocation {
            len: (pages * PAGE) as u64,
            fd: 0,
            fd_flags: (libc::O_RDWR | libc::O_CLOEXEC) as u32,
            heap_flags: 0,
        };
        let heap = open("/dev/dma_heap/system")?;
        // SAFETY: The request has the type that the call updates, with a new descriptor.
        let file = unsafe {
            let code = libc::ioctl(heap.as_raw_fd(), DMA_HEAP_IOCTL_ALLOC, &mut request);
            check_errno("DMA_HEAP_IOCTL_ALLOC", code)?;
            File::from_raw_fd(request.fd as i32)
        };
        let memory = Memory::of_file(&file, pages * PAGE)?;
        Ok(Self { file, memory })
    }
}

impl Deref for DmaBuf {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.memory
    }
}

impl Pd {
    /// Registers `len` bytes at `offset` in a dma-buf. The range is not checked here.
    pub fn register_dmabuf(
        &self,
        buffer: &DmaBuf,
        (offset, len): (usize, usize),
        iova: u64,
        access: Access,
    ) -> Result<Mr> {
        let (pd, fd, access) = (self.0.raw(), buffer.file.as_raw_fd(), access.bits() as i32);
        // SAFETY: The PD is live, and the new MR holds it. No reference to a dma-buf's pages exists.
        let handle = unsafe {
            adopt!(
                ibv_reg_dmabuf_mr(pd, offset as u64, len, iova, fd, access),
                sys::ibv_dereg_mr
            )
        }?;
        Ok(Mr::new(
            handle.with_parent(self),
            &buffer.slice(offset, len),
            iova,
        ))
    }
}

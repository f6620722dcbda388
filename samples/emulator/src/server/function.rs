// SPDX-License-Identifier: GPL-2.0 OR MIT

//! One HCA as a vfio-user PCI function: the protocol's commands.

use super::{
    pci::{bar_bytes, Config, CONFIG_BYTES},
    socket::{Message, MAX_FDS},
};
use crate::hca::{
    dma::{DmaRange, Mapping},
    limits::EVENT_QUEUES,
    Hca,
};
use rustix::io::Errno;
use std::{
    collections::HashMap,
    fs::File,
    io,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    rc::{Rc, Weak},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const VERSION: u16 = 1;
const DMA_MAP: u16 = 2;
const DMA_UNMAP: u16 = 3;
const DEVICE_INFO: u16 = 4;
const REGION_INFO: u16 = 5;
const IRQ_INFO: u16 = 7;
const SET_IRQS: u16 = 8;
const REGION_READ: u16 = 9;
const REGION_WRITE: u16 = 10;
const DEVICE_RESET: u16 = 13;
const REGION_WRITE_MULTI: u16 = 15;

// From VFIO.
const CONFIG_REGION: u32 = 7;
const REGIONS: u32 = 9;
const MSIX_IRQ: u32 = 2;
const IRQS: u32 = 5;
const DEVICE_IS_RESETTABLE_PCI: u32 = 0b11;
const READABLE: u32 = 1;
const WRITABLE: u32 = 2;
const UNMAP_ALL: u32 = 1 << 1;
const IRQ_HAS_EVENTFD: u32 = 1;
const IRQ_DATA_NONE: u32 = 1;
const IRQ_DATA_EVENTFD: u32 = 1 << 2;
const IRQ_ACTION_TRIGGER: u32 = 1 << 5;

const MAX_ACCESS_BYTES: u32 = CONFIG_BYTES as u32;
/// Linux adds memory in blocks of this size.
const SMALLEST_DIMM: u64 = 128 << 20;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RegionAccess {
    offset: u64,
    region: u32,
    count: u32,
}

impl RegionAccess {
    /// The offset, provided that the access is within its region.
    fn checked_offset(self) -> Result<usize, Errno> {
        let room = (region_bytes(self.region) as u64).checked_sub(self.offset);
        let fits = self.count <= MAX_ACCESS_BYTES && room >= Some(self.count.into());
        fits.then_some(self.offset as usize).ok_or(Errno::INVAL)
    }
}

fn region_bytes(region: u32) -> usize {
    match region {
        CONFIG_REGION => CONFIG_BYTES,
        bar => bar_bytes(bar),
    }
}

fn parse<T: FromBytes>(body: &[u8]) -> Result<(T, &[u8]), Errno> {
    T::read_from_prefix(body).map_err(|_| Errno::INVAL)
}

pub(super) struct Function {
    config: Config,
    vectors: [Option<OwnedFd>; EVENT_QUEUES as usize],
    /// Vectors that were raised before they had an eventfd.
    pending: u32,
    /// The mapped files, by device and inode. Behind an IOMMU, each page brings a descriptor.
    files: HashMap<(u64, u64), Weak<Mapping>>,
    has_shared_memory: bool,
    /// The latest problem with the guest's memory, for the log.
    pub memory_error: Option<String>,
}

impl Function {
    pub fn new() -> Self {
        Self {
            config: Config::new(),
            vectors: Default::default(),
            pending: 0,
            files: HashMap::new(),
            has_shared_memory: false,
            memory_error: None,
        }
    }

    pub fn raise(&mut self, vectors: u32) {
        self.pending |= vectors;
        for (number, eventfd) in self.vectors.iter().enumerate() {
            if let Some(eventfd) = eventfd
                .as_ref()
                .filter(|_| self.pending & (1 << number) != 0)
            {
                self.pending &= !(1 << number);
                // This fails only if the eventfd's counter is full, when an interrupt is pending
                // anyway.
                _ = rustix::io::write(eventfd, 1u64.as_bytes());
            }
        }
    }

    pub fn serve(
        &mut self,
        hca: &mut Hca,
        message: Message<'_>,
        reply: &mut Vec<u8>,
    ) -> Result<(), Errno> {
        let Message { command, body, fds } = message;
        match command {
            REGION_WRITE => {
                let (access, data) = parse(body)?;
                self.write(hca, access, data)?;
                reply.extend(access.as_bytes());
            }
            REGION_WRITE_MULTI => {
                let (count, mut writes) = parse::<u64>(body)?;
                for _ in 0..count {
                    let (access, rest) = parse(writes)?;
                    let data: [u8; 8];
                    (data, writes) = parse(rest)?;
                    self.write(hca, access, &data)?;
                }
                reply.extend(count.as_bytes());
            }
            REGION_READ => self.read(hca, parse(body)?.0, reply)?,
            DMA_MAP => self.map(hca, body, fds)?,
            DMA_UNMAP => {
                let ([_, flags], rest) = parse::<[u32; 2]>(body)?;
                let (range @ [address, bytes], _) = parse::<[u64; 2]>(rest)?;
                match flags {
                    0 => hca.memory().unmap(address, bytes),
                    UNMAP_ALL => hca.memory().unmap(0, u64::MAX),
                    _ => return Err(Errno::NOTSUP),
                }
                reply.extend([24, flags].as_bytes());
                reply.extend(range.as_bytes());
            }
            SET_IRQS => self.set_irqs(body, fds)?,
            DEVICE_RESET => self.reset(hca),
            _ => describe(command, body, reply)?,
        }
        Ok(())
    }

    fn reset(&mut self, hca: &mut Hca) {
        (self.config, self.pending) = (Config::new(), 0);
        hca.memory().set_bus_master(false);
        hca.reset();
    }

    fn read(&self, hca: &Hca, access: RegionAccess, reply: &mut Vec<u8>) -> Result<(), Errno> {
        let offset = access.checked_offset()?;
        reply.extend(access.as_bytes());
        let start = reply.len();
        reply.resize(start + access.count as usize, 0);
        match access.region {
            CONFIG_REGION => self.config.read(offset, &mut reply[start..]),
            bar => hca.read_bar(bar, offset, &mut reply[start..]),
        }
        Ok(())
    }

    fn write(&mut self, hca: &mut Hca, access: RegionAccess, data: &[u8]) -> Result<(), Errno> {
        let offset = access.checked_offset()?;
        let data = data.get(..access.count as usize).ok_or(Errno::INVAL)?;
        if access.region != CONFIG_REGION {
            hca.write_bar(access.region, offset, data);
        } else if self.config.write(offset, data) {
            self.reset(hca);
        } else {
            hca.memory().set_bus_master(self.config.is_bus_master());
        }
        Ok(())
    }

    fn map(&mut self, hca: &Hca, body: &[u8], mut fds: Vec<OwnedFd>) -> Result<(), Errno> {
        let ([_, flags], rest) = parse::<[u32; 2]>(body)?;
        let ([offset, address, bytes], _) = parse::<[u64; 3]>(rest)?;
        let Some(fd) = fds.pop() else {
            return self.check_unshared(flags, address, bytes);
        };
        self.has_shared_memory = true;
        let file = self.mapping_of(&fd.into()).map_err(|error| {
            self.memory_error = Some(format!("cannot map guest memory at {address:#x}: {error}"));
            Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
        })?;
        let range = DmaRange {
            address,
            bytes,
            file,
            offset,
            readable: flags & READABLE != 0,
            writable: flags & WRITABLE != 0,
        };
        hca.memory().map(range).map_err(|_| Errno::INVAL)
    }

    /// Checks a range that came without a file, and so cannot be used for DMA. That is fine for a
    /// ROM or a frame buffer, but not for RAM, which QEMU maps first.
    fn check_unshared(&mut self, flags: u32, address: u64, bytes: u64) -> Result<(), Errno> {
        if flags & WRITABLE == 0 || (self.has_shared_memory && bytes < SMALLEST_DIMM) {
            return Ok(());
        }
        self.memory_error = Some(format!(
            "the adapter cannot reach the guest memory at {address:#x}, which came without a file \
             descriptor: give QEMU all RAM as -object memory-backend-memfd,share=on"
        ));
        self.has_shared_memory.then_some(()).ok_or(Errno::INVAL)
    }

    fn mapping_of(&mut self, file: &File) -> io::Result<Rc<Mapping>> {
        let metadata = file.metadata()?;
        let identity = (metadata.dev(), metadata.ino());
        if let Some(mapping) = self.files.get(&identity).and_then(Weak::upgrade) {
            return Ok(mapping);
        }
        let mapping = Rc::new(Mapping::new(file)?);
        self.files.retain(|_, mapping| mapping.strong_count() > 0);
        self.files.insert(identity, Rc::downgrade(&mapping));
        Ok(mapping)
    }

    /// QEMU emulates the MSI-X table and its masks, so only the eventfds arrive here.
    fn set_irqs(&mut self, body: &[u8], fds: Vec<OwnedFd>) -> Result<(), Errno> {
        let ([_, flags, index, start, count], _) = parse::<[u32; 5]>(body)?;
        match (index, flags ^ IRQ_ACTION_TRIGGER, count) {
            (MSIX_IRQ, IRQ_DATA_NONE, 0) => self.vectors = Default::default(),
            (_, IRQ_DATA_NONE, 0) => {}
            (MSIX_IRQ, IRQ_DATA_EVENTFD, _) => {
                let range = start as usize..start as usize + count as usize;
                let mut fds = fds.into_iter();
                (self.vectors.get_mut(range).ok_or(Errno::INVAL)?).fill_with(|| fds.next());
            }
            _ => return Err(Errno::INVAL),
        }
        Ok(())
    }
}

/// Answers the commands that only query constants.
fn describe(command: u16, body: &[u8], reply: &mut Vec<u8>) -> Result<(), Errno> {
    let index = parse::<[u32; 3]>(body).map(|([_, _, index], _)| index);
    match command {
        VERSION => {
            let ([0, _], _) = parse::<[u16; 2]>(body)? else {
                return Err(Errno::NOTSUP);
            };
            let capabilities = format!(
                "{{\"capabilities\":{{\"max_msg_fds\":{MAX_FDS},\
                 \"max_data_xfer_size\":{MAX_ACCESS_BYTES},\"write_multiple\":true}}}}\0"
            );
            reply.extend([0u16, 0].as_bytes());
            reply.extend(capabilities.as_bytes());
        }
        DEVICE_INFO => reply.extend([16, DEVICE_IS_RESETTABLE_PCI, REGIONS, IRQS].as_bytes()),
        REGION_INFO => {
            let bytes = region_bytes(index?) as u64;
            let flags = if bytes > 0 { READABLE | WRITABLE } else { 0 };
            reply.extend([32, flags, index?, 0].as_bytes());
            reply.extend([bytes, 0].as_bytes());
        }
        IRQ_INFO => {
            let count = if index? == MSIX_IRQ { EVENT_QUEUES } else { 0 };
            reply.extend([16, IRQ_HAS_EVENTFD, index?, count].as_bytes());
        }
        _ => return Err(Errno::NOTSUP),
    }
    Ok(())
}

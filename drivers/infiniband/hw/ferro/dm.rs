// SPDX-License-Identifier: GPL-2.0

//! Device memory. No BAR shows it, so programs read and write it through commands.

use crate::{context::read_request, device::Ferro, domain::Pd, hca::Handle, mr::Region};
use core::iter::{empty, once};
use ferro_abi::{
    command::{AllocateMemory, ObjectKind, ReadMemory, WriteMemory},
    memory::COPY_BYTES,
    user::{MemoryCopy, MEMORY_COPY_ALIGNMENT, MEMORY_COPY_HANDLE, MEMORY_COPY_METHOD},
};
use kernel::{
    prelude::*,
    uaccess::{UserPtr, UserSlice},
};
use rdma::{mr::Access, udata::Udata, umem::Segment};

static_assert!(MEMORY_COPY_METHOD == rdma::dm::CALL_METHOD);
static_assert!(MEMORY_COPY_HANDLE == rdma::dm::CALL_HANDLE);

/// Its number is its offset.
pub(crate) struct Block<'a> {
    handle: Handle<'a>,
    bytes: u32,
}

/// Where a copy starts in a block of `size` bytes, and its length.
fn check_copy(request: &MemoryCopy, size: u32) -> Result<(u32, usize)> {
    let is_aligned = (request.offset | request.bytes) % MEMORY_COPY_ALIGNMENT == 0;
    if !is_aligned || request.write > 1 {
        return Err(EINVAL);
    }
    match request.offset.checked_add(request.bytes) {
        Some(end) if end <= size.into() => Ok((request.offset as u32, request.bytes as usize)),
        _ => Err(EFAULT),
    }
}

impl Block<'_> {
    /// The offset in device memory of each command's part of a copy.
    fn offsets(&self, start: u32) -> impl Iterator<Item = u32> + use<> {
        let first = self.handle.number.wrapping_add(start);
        (0..).map(move |index: u32| first.wrapping_add(index * COPY_BYTES as u32))
    }

    fn write(&self, start: u32, data: &[u8]) -> Result {
        for (part, offset) in data.chunks(COPY_BYTES).zip(self.offsets(start)) {
            let mut command = WriteMemory {
                offset,
                bytes: part.len() as u32,
                ..Default::default()
            };
            command.data[..part.len()].copy_from_slice(part);
            self.handle.hca.control.run(command)?;
        }
        Ok(())
    }

    fn read(&self, start: u32, data: &mut [u8]) -> Result {
        for (part, offset) in data.chunks_mut(COPY_BYTES).zip(self.offsets(start)) {
            let command = ReadMemory {
                offset,
                bytes: part.len() as u32,
                reserved: [],
            };
            part.copy_from_slice(&self.handle.hca.control.run(command)?.data[..part.len()]);
        }
        Ok(())
    }
}

#[vtable]
impl<'a> rdma::dm::Operations<Ferro<'a>> for Block<'a> {
    fn create(driver: &Ferro<'a>, bytes: u64, alignment: u32) -> Result<impl PinInit<Self, Error>> {
        let command = AllocateMemory {
            bytes: bytes.try_into()?,
            alignment: alignment.try_into()?,
            ..Default::default()
        };
        let handle = Handle::create(&driver.0, ObjectKind::Memory, command, empty())?;
        let bytes = command.bytes;
        Ok(Ok(Self { handle, bytes }))
    }

    fn register(
        &self,
        pd: &Pd<'a>,
        offset: u64,
        bytes: u64,
        access: Access,
    ) -> Result<impl PinInit<Region<'a>, Error>> {
        let base = self.handle.hca.info.memory_address;
        let address = base.wrapping_add(u64::from(self.handle.number) + offset);
        let segments = once(Segment { address, bytes }).filter(|all| all.bytes != 0);
        Region::register_segments(pd, 0, bytes, access, segments)
    }

    fn call(&self, udata: &Udata<'_, Ferro<'a>>) -> Result {
        let request = read_request::<MemoryCopy>(udata)?;
        udata.reply(&())?;
        let (start, bytes) = check_copy(&request, self.bytes)?;
        let user = UserSlice::new(UserPtr::from_addr(request.address.try_into()?), bytes);
        // All at once, so that a bad address changes nothing in the device.
        let mut data = KVVec::new();
        if request.write == 1 {
            user.read_all(&mut data, GFP_KERNEL)?;
            return self.write(start, &data);
        }
        data.resize(bytes, 0, GFP_KERNEL)?;
        self.read(start, &mut data)?;
        user.writer().write_slice(&data)
    }
}

#[cfg(CONFIG_INFINIBAND_FERRO_KUNIT_TEST)]
#[kunit_tests(ferro_device_memory)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_aligned_and_within_its_block() {
        let check = |offset, bytes| {
            let request = MemoryCopy {
                offset,
                bytes,
                ..Default::default()
            };
            check_copy(&request, 102)
        };
        assert_eq!(check(4, 96), Ok((4, 96)));
        assert_eq!(check(100, 0), Ok((100, 0)));
        assert_eq!(check(2, 4), Err(EINVAL));
        assert_eq!(check(100, 2), Err(EINVAL));
        assert_eq!(check(100, 4), Err(EFAULT));
        assert_eq!(check(u64::MAX - 3, 8), Err(EFAULT));
    }
}

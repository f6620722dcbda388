// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Allocating the HCA's own memory.

use super::{
    dma::{Memory, Order, DEVICE_MEMORY_ADDRESS},
    limits::DEVICE_MEMORY_BYTES,
};
use ferro_abi::command::{AllocateMemory, Status};
use std::collections::BTreeMap;

/// Blocks start and end at multiples of this.
const UNIT: u32 = 64;

#[derive(Debug, Default)]
pub(super) struct DeviceMemory {
    /// The end of the block at each offset.
    blocks: BTreeMap<u32, u32>,
}

impl DeviceMemory {
    pub fn count(&self) -> usize {
        self.blocks.len()
    }

    /// Takes the first gap that fits, and zeroes it.
    pub fn allocate(&mut self, request: &AllocateMemory, memory: &Memory) -> Result<u32, Status> {
        let sizes = 1..=DEVICE_MEMORY_BYTES;
        let alignment = (1u32.checked_shl(request.alignment.into()))
            .filter(|alignment| sizes.contains(alignment) && sizes.contains(&request.bytes))
            .ok_or(Status::Invalid)?;
        let bytes = request.bytes.next_multiple_of(UNIT);
        let starts = [0].into_iter().chain(self.blocks.values().copied());
        let ends = self.blocks.keys().copied().chain([DEVICE_MEMORY_BYTES]);
        let (offset, _) = (starts
            .map(|start| start.next_multiple_of(alignment))
            .zip(ends))
        .find(|(start, end)| start + bytes <= *end)
        .ok_or(Status::Exhausted)?;
        memory
            .attach_device_memory()
            .map_err(|_| Status::Exhausted)?;
        memory.write(
            DEVICE_MEMORY_ADDRESS + u64::from(offset),
            &vec![0; bytes as usize],
            Order::Any,
        )?;
        self.blocks.insert(offset, offset + bytes);
        Ok(offset)
    }

    pub fn free(&mut self, offset: u32) -> Option<()> {
        self.blocks.remove(&offset).map(drop)
    }

    /// The bus address of these bytes, if one block has them all.
    pub fn locate(&self, offset: u32, bytes: u32) -> Result<u64, Status> {
        let block = self.blocks.range(..=offset).next_back();
        block
            .filter(|(_, &end)| offset < end && bytes <= end - offset)
            .ok_or(Status::Invalid)?;
        Ok(DEVICE_MEMORY_ADDRESS + u64::from(offset))
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about device memory.

use super::{created, Executor};
use crate::hca::dma::Order;
use ferro_abi::command::*;

impl Executor<'_> {
    pub(super) fn allocate_memory(&mut self, request: &AllocateMemory) -> Result<Created, Status> {
        let memory = &self.hca.resources.memory;
        created(Some(self.hca.device_memory.allocate(request, memory)?))
    }

    pub(super) fn read_memory(&mut self, request: &ReadMemory) -> Result<MemoryData, Status> {
        let address = self
            .hca
            .device_memory
            .locate(request.offset, request.bytes)?;
        let mut reply = MemoryData::default();
        let data = reply
            .data
            .get_mut(..request.bytes as usize)
            .ok_or(Status::Invalid)?;
        self.hca.memory().read_into(address, data)?;
        Ok(reply)
    }

    pub(super) fn write_memory(&mut self, request: &WriteMemory) -> Result<Done, Status> {
        let address = self
            .hca
            .device_memory
            .locate(request.offset, request.bytes)?;
        let data = request
            .data
            .get(..request.bytes as usize)
            .ok_or(Status::Invalid)?;
        self.hca.memory().write(address, data, Order::Any)?;
        Ok(Done::default())
    }
}

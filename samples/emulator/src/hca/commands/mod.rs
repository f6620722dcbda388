// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The command queue, and the dispatch of each command to its handler.

mod counters;
mod device;
mod device_memory;
mod memory;
mod paging;
mod port;
mod qp;
mod queues;
mod shadow;

use super::{
    dma::{Buffer, BusError, Order},
    Hca,
};
use crate::hooks::{CommandOverride, Hooks};
use ferro_abi::{
    command::{self, *},
    memory::Extent,
    Layout,
};
use ferro_ib::Nanos;
use std::{
    mem::offset_of,
    sync::atomic::{fence, Ordering},
};
use zerocopy::IntoBytes;

#[derive(Debug, Default)]
pub(super) struct CommandQueue {
    pub address: u64,
    /// The address of the shadow doorbell.
    shadow: Option<u64>,
    submitted: u32,
    executed: u32,
    /// What [`AddExtents`] has gathered in each list.
    pending: [Option<Buffer>; EXTENT_LISTS as usize],
    /// Until when a hook delays the next command.
    hung_until: Option<Nanos>,
}

/// The inner error is the command's status. The outer one means that the queue is unreachable.
type Outcome = Result<Result<(), Status>, BusError>;

impl CommandQueue {
    /// Takes the command doorbell. False if it announces more commands than the queue holds.
    #[must_use]
    pub fn submit(&mut self, count: u32) -> bool {
        // Polling the shadow doorbell can get ahead of a write that is on its way.
        if self.shadow.is_some() && self.submitted.wrapping_sub(count) as i32 >= 0 {
            return true;
        }
        self.submitted = count;
        count.wrapping_sub(self.executed) <= COMMAND_SLOTS
    }

    pub fn is_ready(&self, now: Nanos) -> bool {
        self.executed != self.submitted && self.hung_until.is_none_or(|until| until <= now)
    }

    /// When a hanging command resumes, if it ever does.
    pub fn resumes_at(&self) -> Option<Nanos> {
        self.hung_until.filter(|&until| until != Nanos::MAX)
    }
}

/// An HCA while it executes a command. The handlers are its methods.
pub(super) struct Executor<'a> {
    pub hca: &'a mut Hca,
    pub hooks: &'a mut dyn Hooks,
}

impl Executor<'_> {
    pub fn execute_slot(&mut self) -> Result<(), BusError> {
        let index = (self.hca.commands.executed % COMMAND_SLOTS) as usize;
        let slot = self.hca.commands.address + (index * COMMAND_SLOT_BYTES) as u64;
        let header: CommandHeader = self.hca.memory().read(slot)?;
        self.hca.resources.flush_deferred_writes();
        let has_hung = self.hca.commands.hung_until.take().is_some();
        let opcode = Opcode::from_raw(header.opcode).filter(|_| !has_hung);
        let allowed = match opcode
            .and_then(|opcode| self.hooks.intercept_command(self.hca.identity.node, opcode))
        {
            None => Ok(()),
            Some(CommandOverride::Fail(status)) => Err(status),
            Some(CommandOverride::HangUntil(until)) => {
                self.hca.commands.hung_until = Some(until);
                return Ok(());
            }
        };
        let buffer = self.collect_extents(&header);
        let result = match allowed.and(buffer) {
            Ok(buffer) => self.dispatch(&header, slot + size_of_val(&header) as u64, buffer)?,
            Err(status) => Err(status),
        };
        self.hca.apply_pending_failures(self.hooks);
        self.hca.commands.executed = self.hca.commands.executed.wrapping_add(1);
        let status = result.err().unwrap_or(Status::Success);
        let store = |offset: usize, value| self.hca.memory().store(slot + offset as u64, value);
        store(offset_of!(CommandHeader, status), status as u32)?;
        store(offset_of!(CommandHeader, done), self.hca.commands.executed)?;
        // Pairs with the driver's barrier: either its last poll sees `done`, or this load sees that
        // it has stopped polling and needs an interrupt.
        fence(Ordering::SeqCst);
        let polling = slot + offset_of!(CommandHeader, polling) as u64;
        self.hca.resources.events.interrupts |=
            u32::from(self.hca.memory().read::<u8>(polling)? == 0);
        Ok(())
    }

    /// Takes the pending extents, followed by those that the header points to.
    fn collect_extents(&mut self, header: &CommandHeader) -> Result<Buffer, Status> {
        let lists = &mut self.hca.commands.pending;
        let pending = (lists
            .get_mut(usize::from(header.extent_list))
            .ok_or(Status::Invalid)?)
        .take();
        let mut buffer = pending.unwrap_or_else(|| Buffer::new(&self.hca.resources.quota));
        if header.extents > MAX_EXTENTS_PER_COMMAND || !header.reserved_is_zero() {
            return Err(Status::Invalid);
        }
        let mut extents = vec![Extent::default(); header.extents as usize];
        (self.hca.memory()).read_into(header.extents_address, extents.as_mut_bytes())?;
        for extent in extents {
            if !buffer.can_take(extent) {
                return Err(Status::Invalid);
            }
            if !buffer.push(extent) {
                return Err(Status::Exhausted);
            }
        }
        Ok(buffer)
    }

    fn dispatch(&mut self, header: &CommandHeader, body: u64, mut buffer: Buffer) -> Outcome {
        let Some(opcode) = Opcode::from_raw(header.opcode) else {
            return Ok(Err(Status::Unsupported));
        };
        macro_rules! handlers {
            (plain { $($plain:ident => $run:ident,)* } buffered { $($buffered:ident => $fill:ident,)* }) => {
                match opcode {
                    Opcode::AddExtents => self.handle(body, |this, _: &AddExtents| {
                        this.hca.commands.pending[usize::from(header.extent_list)] = Some(buffer);
                        Ok(Done::default())
                    }),
                    $(Opcode::$plain => self.handle(body, |this, request: &command::$plain| {
                        require(buffer.bytes() == 0)?;
                        this.$run(request)
                    }),)*
                    $(Opcode::$buffered => self.handle(body, |this, request: &command::$buffered| {
                        this.$fill(request, buffer.take())
                    }),)*
                }
            };
        }
        handlers! {
            plain {
                QueryDevice => query_device,
                SetShadowDoorbell => set_shadow_doorbell,
                Allocate => allocate,
                Destroy => destroy,
                QueryPort => query_port,
                QueryGid => query_gid,
                QueryPkey => query_pkey,
                QueryCounters => query_counters,
                ModifyPort => modify_port,
                SetLink => set_link,
                ProcessMad => process_mad,
                SetDescription => set_description,
                SetGid => set_gid,
                SetNetdev => set_netdev,
                CreateOdpRegion => create_odp_region,
                UnmapPages => unmap_pages,
                FailPageFault => fail_page_fault,
                ReplayPageFaults => replay_page_faults,
                RevokeRegion => revoke_region,
                AllocateMemory => allocate_memory,
                ReadMemory => read_memory,
                WriteMemory => write_memory,
                ModerateCq => moderate_cq,
                QuerySrq => query_srq,
                ModifyQp => modify_qp,
                QueryQp => query_qp,
                Multicast => multicast,
                CreateCounterSet => create_counter_set,
                BindCounterSet => bind_counter_set,
                QueryCounterSet => query_counter_set,
            }
            buffered {
                CreateEventQueue => create_event_queue,
                CreateRegion => create_region,
                ModifyRegion => modify_region,
                MapPages => map_pages,
                CreateCq => create_cq,
                ResizeCq => resize_cq,
                CreateSrq => create_srq,
                ModifySrq => modify_srq,
                CreateQp => create_qp,
            }
        }
    }

    fn handle<C: Command>(
        &mut self,
        body: u64,
        run: impl FnOnce(&mut Self, &C) -> Result<C::Reply, Status>,
    ) -> Outcome {
        let request: C = self.hca.memory().read(body)?;
        match require(request.reserved_is_zero()).and_then(|()| run(self, &request)) {
            Ok(reply) => (self.hca.memory().write(body, reply.as_bytes(), Order::Any)).map(Ok),
            Err(status) => Ok(Err(status)),
        }
    }
}

fn require(holds: bool) -> Result<(), Status> {
    holds.then_some(()).ok_or(Status::Invalid)
}

fn existing<T>(object: Option<T>) -> Result<T, Status> {
    object.ok_or(Status::NoSuchObject)
}

fn created(number: Option<u32>) -> Result<Created, Status> {
    Ok(Created {
        number: number.ok_or(Status::Exhausted)?,
        ..Created::default()
    })
}

fn done<T>(_: T) -> Done {
    Done::default()
}

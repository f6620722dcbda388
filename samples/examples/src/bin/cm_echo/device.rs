// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What both ends need of the device, and their one place to sleep.

use anyhow::{ensure, Context as _, Result};
use ferro_verbs::cm::{self, Events, Id};
use ferro_verbs::{
    Access, Channel, Completion, Context, Cq, CqInit, Destination, Element, EventType, Memory, Mr,
    Op, Pd, Qp, QpInit, QpType, RecvWr, SendWr, State,
};
use std::time::Duration;

/// A connection's buffers. Each has at most one request posted, whose id is its index.
pub const BUFFERS: u32 = 2;

pub enum Happening {
    Connection(cm::Event),
    Completion(Completion),
    Device(EventType, Element),
}

pub struct Device {
    context: Context,
    pd: Pd,
    channel: Channel,
    cq: Cq,
}

/// A connection's queue pair and buffers.
pub struct Queues {
    pub qp: Qp,
    pub buffers: Vec<Mr>,
}

impl Device {
    /// Prepares the device that `id`'s address belongs to for that many connections at once.
    pub fn of(id: &Id, connections: u32) -> Result<Self> {
        let context = id.context().context("the address is of no RDMA device")?;
        let channel = context.create_channel()?;
        let cq = context.create_cq_with(CqInit {
            entries: connections * BUFFERS,
            channel: Some(&channel),
            ..CqInit::default()
        })?;
        cq.arm(false)?;
        Ok(Self {
            pd: context.alloc_pd()?,
            context,
            channel,
            cq,
        })
    }

    /// Makes queues in state INIT, for messages of `size` bytes.
    pub fn queues(&self, id: &Id, size: u32) -> Result<Queues> {
        let init = QpInit::new(QpType::RC, &self.cq, BUFFERS);
        let qp = self.pd.create_qp(init)?;
        let register = |_| {
            self.pd
                .register(&Memory::new(size as usize)?, Access::LOCAL_WRITE)
        };
        let buffers = (0..BUFFERS).map(register).collect::<Result<_, _>>()?;
        let queues = Queues { qp, buffers };
        queues.advance(id, State::INIT)?;
        Ok(queues)
    }

    /// Sleeps until something happens.
    pub fn next(&self, events: &Events) -> Result<Happening> {
        loop {
            if let Some(completion) = self.cq.poll()? {
                return Ok(Happening::Completion(completion));
            }
            let [connection, notification, device] = events.wait(&self.channel)?;
            if notification {
                // Arming comes before the next poll, or a completion between them would be missed.
                self.channel.wait(Duration::ZERO)?;
                self.cq.arm(false)?;
            } else if device {
                if let Some(event) = self.context.next_event(Duration::ZERO)? {
                    let kind = event.kind();
                    let fatal = [EventType::DEVICE_FATAL, EventType::CQ_ERR].contains(&kind);
                    ensure!(!fatal, "the device reports {kind:?}");
                    return Ok(Happening::Device(kind, event.element()));
                }
            } else if connection {
                return Ok(Happening::Connection(events.next()?));
            }
        }
    }
}

impl Queues {
    /// Takes the queue pair to `state`, with the values that the two ends have agreed.
    pub fn advance(&self, id: &Id, state: State) -> Result<()> {
        let (attr, mask) = id.transition(state)?;
        Ok(self.qp.modify(attr, mask)?)
    }

    pub fn receive(&self, buffer: u64) -> Result<()> {
        let mr = &self.buffers[buffer as usize];
        let request = RecvWr::new(buffer, mr.sge(0, mr.size()));
        Ok(self.qp.post_recv(&[request])?)
    }

    pub fn send(&self, buffer: u64, len: u32) -> Result<()> {
        let data = self.buffers[buffer as usize].sge(0, len as usize);
        let request = SendWr::new(Op::Send, data, &Destination::Connected);
        Ok(self.qp.post_send(&[request.id(buffer)])?)
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The verbs objects that both ends need, and the wait for any kind of event.

use anyhow::{ensure, Context as _, Result};
use ferro_verbs::cm::{self, EventChannel, Id};
use ferro_verbs::{
    Access, Channel, Completion, Context, Cq, CqInit, Destination, Element, EventType, Memory, Mr,
    Op, Pd, Qp, QpInit, QpType, RecvWr, SendWr, State,
};
use std::time::Duration;

/// The buffers of a connection. Each has at most one WR posted, whose `wr_id` is its index.
pub const BUFFERS: u32 = 2;

pub enum Wakeup {
    Cm(cm::Event),
    Completion(Completion),
    Async(EventType, Element),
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
    /// Sets up the device of `id`'s address for that many connections at once.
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

    /// Creates a QP in INIT, and buffers for messages of `size` bytes.
    pub fn queues(&self, id: &Id, size: u32) -> Result<Queues> {
        let init = QpInit::new(QpType::RC, &self.cq, BUFFERS);
        let qp = self.pd.create_qp(init)?;
        let register = |_| {
            self.pd
                .register(&Memory::new(size as usize)?, Access::LOCAL_WRITE)
        };
        let buffers = (0..BUFFERS).map(register).collect::<Result<_, _>>()?;
        let queues = Queues { qp, buffers };
        queues.modify_to(id, State::INIT)?;
        Ok(queues)
    }

    /// Waits for a completion, a CM event or an asynchronous event.
    pub fn next(&self, events: &EventChannel) -> Result<Wakeup> {
        loop {
            if let Some(completion) = self.cq.poll()? {
                return Ok(Wakeup::Completion(completion));
            }
            let [connection, notification, device] = events.wait(&self.channel)?;
            if notification {
                // Arm before polling again, or a completion between the two would be missed.
                self.channel.wait(Duration::ZERO)?;
                self.cq.arm(false)?;
            } else if device {
                if let Some(event) = self.context.next_event(Duration::ZERO)? {
                    let kind = event.kind();
                    let fatal = [EventType::DEVICE_FATAL, EventType::CQ_ERR].contains(&kind);
                    ensure!(!fatal, "the device reports {kind:?}");
                    return Ok(Wakeup::Async(kind, event.element()));
                }
            } else if connection {
                return Ok(Wakeup::Cm(events.next()?));
            }
        }
    }
}

impl Queues {
    /// Moves the QP to `state`, with the attributes that the CM has negotiated.
    pub fn modify_to(&self, id: &Id, state: State) -> Result<()> {
        let (attr, mask) = id.init_qp_attr(state)?;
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

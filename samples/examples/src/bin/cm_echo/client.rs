// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The active end, which sends one message at a time and checks its echo.

use crate::device::{Device, Happening, Queues};
use anyhow::{anyhow, bail, ensure, Error, Result};
use ferro_verbs::cm::{Event, Events, Id};
use ferro_verbs::{pattern, CmEventType, Completion, State, Status};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(10);
const OUTBOX: u64 = 0;
const INBOX: u64 = 1;

/// Reasons for a rejection, as InfiniBand numbers them.
const INVALID_SERVICE: i32 = 8;
const CONSUMER: i32 = 28;

fn unwanted(event: &Event) -> Error {
    let (kind, status) = (event.kind, event.status);
    match (kind, status) {
        (CmEventType::REJECTED, INVALID_SERVICE) => anyhow!("rejected: nothing listens there"),
        (CmEventType::REJECTED, CONSUMER) => {
            let text = String::from_utf8_lossy(&event.private_data);
            anyhow!("rejected by the server: {:?}", text.trim_end_matches('\0'))
        }
        (CmEventType::DISCONNECTED, 0) => anyhow!("the server disconnected"),
        (_, ..0) => anyhow!("{kind:?}: {}", io::Error::from_raw_os_error(-status)),
        _ => anyhow!("{kind:?} with status {status}"),
    }
}

/// Waits for the next step of the connection, at a time when no data is under way.
fn step(events: &Events, wanted: CmEventType) -> Result<()> {
    let event = events.next()?;
    if (event.kind, event.status) != (wanted, 0) {
        return Err(unwanted(&event));
    }
    println!("{wanted:?}");
    Ok(())
}

struct Client {
    queues: Queues,
    device: Device,
    id: Id,
    events: Events,
}

impl Client {
    /// Returns once the server has replied, with the ready message still to be sent.
    fn connect(server: SocketAddr, size: u32) -> Result<Self> {
        let events = Events::new()?;
        let id = events.create_id()?;
        id.resolve_address(server, RESOLVE_TIMEOUT)?;
        step(&events, CmEventType::ADDR_RESOLVED)?;
        id.resolve_route(RESOLVE_TIMEOUT)?;
        step(&events, CmEventType::ROUTE_RESOLVED)?;

        let device = Device::of(&id, 1)?;
        let queues = device.queues(&id, size)?;
        id.connect(&queues.qp, &size.to_be_bytes())?;
        step(&events, CmEventType::CONNECT_RESPONSE)?;
        for state in [State::INIT, State::RTR, State::RTS] {
            queues.advance(&id, state)?;
        }
        Ok(Self {
            queues,
            device,
            id,
            events,
        })
    }

    fn completion(&self) -> Result<Completion> {
        loop {
            match self.device.next(&self.events)? {
                Happening::Completion(done) if done.status == Status::SUCCESS => return Ok(done),
                Happening::Completion(done) => bail!("a request completed with {:?}", done.status),
                Happening::Connection(event) => return Err(unwanted(&event)),
                Happening::Device(..) => {}
            }
        }
    }

    fn exchange(&self, message: &[u8]) -> Result<()> {
        self.queues.buffers[OUTBOX as usize].write(0, message);
        self.queues.receive(INBOX)?;
        self.queues.send(OUTBOX, message.len() as u32)?;
        // The send and the receive may complete in either order.
        for _ in [OUTBOX, INBOX] {
            let done = self.completion()?;
            if done.id == INBOX {
                let echo = self.queues.buffers[INBOX as usize].read(0, done.byte_len as usize);
                let difference = pattern::difference(&echo, message);
                ensure!(difference.is_none(), "wrong echo: {difference:?}");
            }
        }
        Ok(())
    }

    fn disconnect(self) -> Result<()> {
        self.queues.qp.set_state(State::ERR)?;
        self.id.disconnect()?;
        step(&self.events, CmEventType::DISCONNECTED)?;
        step(&self.events, CmEventType::TIMEWAIT_EXIT)
    }
}

pub fn run(server: SocketAddr, size: u32, messages: u32, late_ready: bool) -> Result<()> {
    let client = Client::connect(server, size)?;
    if !late_ready {
        client.id.establish()?;
    }
    for number in 0..messages {
        client.exchange(&pattern::bytes(size as usize, number.into()))?;
        if late_ready && number == 0 {
            client.id.establish()?;
        }
    }
    println!("{messages} messages of {size} bytes came back, every byte correct");
    client.disconnect()
}

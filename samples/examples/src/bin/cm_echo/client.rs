// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The active end, which sends one message at a time and checks its echo.

use crate::device::{Device, Queues, Wakeup};
use anyhow::{anyhow, bail, ensure, Error, Result};
use ferro_verbs::cm::{Event, EventChannel, Id};
use ferro_verbs::{pattern, CmEventType, Completion, State, Status};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(10);
const SEND_BUFFER: u64 = 0;
const RECV_BUFFER: u64 = 1;

/// Reason codes of the CM's REJ message.
const REJ_INVALID_SERVICE_ID: i32 = 8;
const REJ_CONSUMER_DEFINED: i32 = 28;

fn unexpected(event: &Event) -> Error {
    let (kind, status) = (event.kind, event.status);
    match (kind, status) {
        (CmEventType::REJECTED, REJ_INVALID_SERVICE_ID) => {
            anyhow!("rejected: nothing listens there")
        }
        (CmEventType::REJECTED, REJ_CONSUMER_DEFINED) => {
            let text = String::from_utf8_lossy(&event.private_data);
            anyhow!("rejected by the server: {:?}", text.trim_end_matches('\0'))
        }
        (CmEventType::DISCONNECTED, 0) => anyhow!("the server disconnected"),
        (_, ..0) => anyhow!("{kind:?}: {}", io::Error::from_raw_os_error(-status)),
        _ => anyhow!("{kind:?} with status {status}"),
    }
}

/// Waits for the next CM event, at a time when no data is in flight.
fn expect_event(events: &EventChannel, wanted: CmEventType) -> Result<()> {
    let event = events.next()?;
    if (event.kind, event.status) != (wanted, 0) {
        return Err(unexpected(&event));
    }
    println!("{wanted:?}");
    Ok(())
}

struct Client {
    queues: Queues,
    device: Device,
    id: Id,
    events: EventChannel,
}

impl Client {
    /// Returns once the REP has arrived, with the RTU still to be sent.
    fn connect(server: SocketAddr, size: u32) -> Result<Self> {
        let events = EventChannel::new()?;
        let id = events.create_id()?;
        id.resolve_address(server, RESOLVE_TIMEOUT)?;
        expect_event(&events, CmEventType::ADDR_RESOLVED)?;
        id.resolve_route(RESOLVE_TIMEOUT)?;
        expect_event(&events, CmEventType::ROUTE_RESOLVED)?;

        let device = Device::of(&id, 1)?;
        let queues = device.queues(&id, size)?;
        id.connect(&queues.qp, &size.to_be_bytes())?;
        expect_event(&events, CmEventType::CONNECT_RESPONSE)?;
        for state in [State::INIT, State::RTR, State::RTS] {
            queues.modify_to(&id, state)?;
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
                Wakeup::Completion(wc) if wc.status == Status::SUCCESS => return Ok(wc),
                Wakeup::Completion(wc) => bail!("a request completed with {:?}", wc.status),
                Wakeup::Cm(event) => return Err(unexpected(&event)),
                Wakeup::Async(..) => {}
            }
        }
    }

    fn exchange(&self, message: &[u8]) -> Result<()> {
        self.queues.buffers[SEND_BUFFER as usize].write(0, message);
        self.queues.receive(RECV_BUFFER)?;
        self.queues.send(SEND_BUFFER, message.len() as u32)?;
        // The send and the receive may complete in either order.
        for _ in [SEND_BUFFER, RECV_BUFFER] {
            let wc = self.completion()?;
            if wc.id == RECV_BUFFER {
                let echo = self.queues.buffers[RECV_BUFFER as usize].read(0, wc.byte_len as usize);
                let difference = pattern::difference(&echo, message);
                ensure!(difference.is_none(), "wrong echo: {difference:?}");
            }
        }
        Ok(())
    }

    fn disconnect(self) -> Result<()> {
        self.queues.qp.set_state(State::ERR)?;
        self.id.disconnect()?;
        expect_event(&self.events, CmEventType::DISCONNECTED)?;
        expect_event(&self.events, CmEventType::TIMEWAIT_EXIT)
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

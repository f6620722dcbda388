// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The passive end, which serves several clients at once.
//!
//! After the REP the QP is in RTR: it can receive but not send. If data arrives before the RTU, the
//! device raises COMM_EST, and passing that to `rdma_notify` establishes the connection. Messages
//! that arrive meanwhile are kept, and echoed afterwards.

use crate::device::{Device, Queues, Wakeup, BUFFERS};
use anyhow::{bail, ensure, Context as _, Result};
use ferro_verbs::cm::{Event, EventChannel, Id};
use ferro_verbs::{errno, CmEventType, Completion, EventType, Mask, Opcode, QpAttr, State, Status};
use std::net::SocketAddr;

const MAX_CONNECTIONS: u32 = 16;
/// The most private data that a REJ can carry.
const REASON_BYTES: usize = 148;

enum Phase {
    /// The REP is sent. These messages arrived before the connection was established.
    Replied(Vec<Completion>),
    Established,
    /// Packets may still be in flight, so the QPN must not be reused yet.
    TimeWait,
}

struct Connection {
    number: u32,
    queues: Queues,
    id: Id,
    /// Fetched early, since rdma_cm no longer gives it once the peer has asked to disconnect.
    rts_attr: (QpAttr, Mask),
    phase: Phase,
    echoed: u64,
}

impl Connection {
    fn accept(number: u32, id: Id, queues: Queues) -> Result<Self> {
        let rts_attr = id.init_qp_attr(State::RTS)?;
        id.accept(&queues.qp, &[])?;
        Ok(Self {
            number,
            queues,
            id,
            rts_attr,
            phase: Phase::Replied(Vec::new()),
            echoed: 0,
        })
    }

    fn on_completion(&mut self, completion: Completion) -> Result<()> {
        match (&mut self.phase, completion.status) {
            (Phase::TimeWait, _) => {}
            (Phase::Replied(early), Status::SUCCESS) => early.push(completion),
            (_, Status::SUCCESS) if completion.opcode == Opcode::RECV => {
                self.queues.send(completion.id, completion.byte_len)?;
                self.echoed += 1;
            }
            (_, Status::SUCCESS) => self.queues.receive(completion.id)?,
            (_, status) => bail!("a request completed with {status:?}"),
        }
        Ok(())
    }

    fn on_comm_est(&self) -> Result<()> {
        println!("{}: COMM_EST", self.number);
        match self.id.notify(EventType::COMM_EST) {
            // The RTU, or even a DREQ, has arrived since. Its event follows.
            Err(error) if [errno::EISCONN, errno::EINVAL].contains(&error.errno) => Ok(()),
            other => Ok(other?),
        }
    }

    /// Returns whether the connection has ended.
    fn on_event(&mut self, event: &Event) -> Result<bool> {
        println!("{}: {:?}", self.number, event.kind);
        match (event.kind, &mut self.phase) {
            (CmEventType::ESTABLISHED, Phase::Replied(early)) => {
                let (early, (attr, mask)) = (std::mem::take(early), self.rts_attr);
                self.queues.qp.modify(attr, mask)?;
                self.phase = Phase::Established;
                for completion in early {
                    self.on_completion(completion)?;
                }
            }
            (CmEventType::DISCONNECTED, _) => {
                self.queues.qp.set_state(State::ERR)?;
                self.id.disconnect()?;
                self.phase = Phase::TimeWait;
            }
            (CmEventType::TIMEWAIT_EXIT, _) => {
                println!("{}: echoed {} messages", self.number, self.echoed);
                return Ok(true);
            }
            (kind, _) => bail!("{kind:?} with status {}", event.status),
        }
        Ok(false)
    }
}

struct Server {
    connections: Vec<Connection>,
    device: Device,
    max_size: u32,
    requests: u32,
    failures: u32,
}

impl Server {
    /// The request's private data starts with the size of the client's messages.
    fn prepare(&self, id: &Id, private_data: &[u8]) -> Result<Queues> {
        let size = u32::from_be_bytes(*private_data.first_chunk().context("no size is given")?);
        let max_size = self.max_size;
        ensure!(
            size <= max_size,
            "messages may have {max_size} bytes, not {size}"
        );
        ensure!(
            self.connections.len() < MAX_CONNECTIONS as usize,
            "the server is busy"
        );
        let queues = self.device.queues(id, size)?;
        (0..BUFFERS.into()).try_for_each(|buffer| queues.receive(buffer))?;
        queues.modify_to(id, State::RTR)?;
        Ok(queues)
    }

    fn on_request(&mut self, id: Id, private_data: &[u8]) {
        self.requests += 1;
        let number = self.requests;
        println!("{number}: CONNECT_REQUEST");
        let answered = match self.prepare(&id, private_data) {
            Ok(queues) => Connection::accept(number, id, queues).map(|c| self.connections.push(c)),
            Err(reason) => {
                println!("{number}: rejected: {reason}");
                let mut text = reason.to_string().into_bytes();
                text.truncate(REASON_BYTES);
                id.reject(&text).map_err(Into::into)
            }
        };
        if let Err(error) = answered {
            self.fail(number, &error);
        }
    }

    /// Passes an event to the connection that `which` selects. A failure ends only that connection.
    fn dispatch(
        &mut self,
        which: impl Fn(&Connection) -> bool,
        handle: impl FnOnce(&mut Connection) -> Result<bool>,
    ) {
        let Some(index) = self.connections.iter().position(which) else {
            return;
        };
        let result = handle(&mut self.connections[index]);
        if !matches!(result, Ok(false)) {
            let number = self.connections.swap_remove(index).number;
            if let Err(error) = result {
                self.fail(number, &error);
            }
        }
    }

    fn fail(&mut self, number: u32, error: &anyhow::Error) {
        eprintln!("{number}: failed: {error}");
        self.failures += 1;
    }
}

/// Answers `requests` requests, and returns when their connections are over.
pub fn serve(address: SocketAddr, max_size: u32, requests: u32) -> Result<()> {
    let events = EventChannel::new()?;
    let listener = events.create_id()?;
    listener.bind(address)?;
    let mut server = Server {
        connections: Vec::new(),
        device: Device::of(&listener, MAX_CONNECTIONS)?,
        max_size,
        requests: 0,
        failures: 0,
    };
    listener.listen()?;

    while server.requests < requests || !server.connections.is_empty() {
        match server.device.next(&events)? {
            Wakeup::Cm(mut event) => match event.request.take() {
                Some(id) if server.requests < requests => {
                    server.on_request(id, &event.private_data)
                }
                // Destroying its ID rejects the request.
                Some(_) => {}
                None if event.element == listener.element() => bail!("{:?}", event.kind),
                None => {
                    server.dispatch(|c| c.id.element() == event.element, |c| c.on_event(&event))
                }
            },
            Wakeup::Completion(completion) => server.dispatch(
                |c| c.queues.qp.number() == completion.qp_num,
                |c| c.on_completion(completion).map(|()| false),
            ),
            Wakeup::Async(EventType::COMM_EST, qp) => server.dispatch(
                |c| c.queues.qp.element() == qp,
                |c| c.on_comm_est().map(|()| false),
            ),
            // A QP's failure also shows in its completions.
            Wakeup::Async(..) => {}
        }
    }
    let failures = server.failures;
    ensure!(failures == 0, "{failures} connections failed");
    Ok(())
}

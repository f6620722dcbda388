// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Connects through rdma_cm, exchanges a checked message each way, and disconnects.

use crate::session::Completions;
use crate::{check_contents, Side, Workload};
use anyhow::{ensure, Context as _, Result};
use ferro_verbs::cm::{Event, EventChannel, Id};
use ferro_verbs::{
    pattern, Access, CmEventType, Destination, Memory, Mr, Op, Opcode, Qp, QpInit, QpType, RecvWr,
    SendWr, State, Status,
};
use std::net::SocketAddr;
use std::time::Duration;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(10);
/// Three packets at the largest MTU.
const BYTES: usize = 8193;

/// Everything but the context is made anew for each connection.
struct End {
    qp: Qp,
    completions: Completions,
    send_buffer: Mr,
    recv_buffer: Mr,
}

impl End {
    fn new(id: &Id) -> Result<Self> {
        let context = id.context().context("the address is of no RDMA device")?;
        let (pd, completions) = (context.alloc_pd()?, Completions::new(&context, 2)?);
        let register = || pd.register(&Memory::new(BYTES)?, Access::LOCAL_WRITE);
        Ok(Self {
            qp: pd.create_qp(QpInit::new(QpType::RC, &completions.cq, 1))?,
            completions,
            send_buffer: register()?,
            recv_buffer: register()?,
        })
    }

    fn bring_up(&self, id: &Id) -> Result<()> {
        for state in [State::INIT, State::RTR, State::RTS] {
            let (attr, mask) = id.init_qp_attr(state)?;
            self.qp.modify(attr, mask)?;
        }
        Ok(self
            .qp
            .post_recv(&[RecvWr::new(0, self.recv_buffer.sge(0, BYTES))])?)
    }

    fn send(&self, seed: u64) -> Result<()> {
        self.send_buffer.write(0, &pattern::bytes(BYTES, seed));
        let request = SendWr::new(
            Op::Send,
            self.send_buffer.sge(0, BYTES),
            &Destination::Connected,
        );
        Ok(self.qp.post_send(&[request])?)
    }

    fn receive(&self, seed: u64) -> Result<()> {
        loop {
            let done = self.completions.next()?;
            ensure!(done.status == Status::SUCCESS, "{done:?}");
            if done.opcode == Opcode::RECV {
                return check_contents(&self.recv_buffer, &pattern::bytes(BYTES, seed));
            }
        }
    }
}

pub struct Rounds {
    listener: Option<Id>,
    events: EventChannel,
    server: SocketAddr,
    rounds: u64,
}

impl Rounds {
    pub fn new(side: Side, server: SocketAddr) -> Result<Self> {
        let events = EventChannel::new()?;
        let listener = (side == Side::Server)
            .then(|| events.create_id())
            .transpose()?;
        if let Some(listener) = &listener {
            listener.bind(server)?;
            listener.listen()?;
        }
        Ok(Self {
            listener,
            events,
            server,
            rounds: 0,
        })
    }

    fn expect(&self, expected: CmEventType) -> Result<Event> {
        let event = self.events.next()?;
        let (kind, status) = (event.kind, event.status);
        ensure!(
            (kind, status) == (expected, 0),
            "{kind:?} with status {status}, not {expected:?}"
        );
        Ok(event)
    }

    fn serve(&self, seed: u64) -> Result<()> {
        let request = self.expect(CmEventType::CONNECT_REQUEST)?.request;
        let id = request.context("a request has no identifier")?;
        let end = End::new(&id)?;
        end.bring_up(&id)?;
        id.accept(&end.qp, &[])?;
        self.expect(CmEventType::ESTABLISHED)?;
        end.receive(seed)?;
        end.send(!seed)?;
        self.expect(CmEventType::DISCONNECTED)?;
        Ok(id.disconnect()?)
    }

    fn connect(&self, seed: u64) -> Result<()> {
        let id = self.events.create_id()?;
        id.resolve_address(self.server, RESOLVE_TIMEOUT)?;
        self.expect(CmEventType::ADDR_RESOLVED)?;
        id.resolve_route(RESOLVE_TIMEOUT)?;
        self.expect(CmEventType::ROUTE_RESOLVED)?;
        let end = End::new(&id)?;
        id.connect(&end.qp, &[])?;
        self.expect(CmEventType::CONNECT_RESPONSE)?;
        end.bring_up(&id)?;
        id.establish()?;
        end.send(seed)?;
        end.receive(!seed)?;
        id.disconnect()?;
        self.expect(CmEventType::DISCONNECTED).map(drop)
    }
}

impl Workload for Rounds {
    fn connection(&mut self, seed: u64) -> Result<()> {
        match self.listener {
            Some(_) => self.serve(seed)?,
            None => self.connect(seed)?,
        }
        self.rounds += 1;
        Ok(())
    }

    fn totals(&self) -> String {
        format!("rounds={}", self.rounds)
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Checked loopback traffic, which shows that verbs objects still work.

use anyhow::{bail, ensure, Result};
use ferro_verbs::{
    pattern, Access, Address, Completion, Context, Cq, Destination, Gid, Memory, Mr, Op, Pd, Qp,
    QpAttr, QpInit, QpType, RecvWr, Remote, SendWr, Srq, State, Status, PAGE,
};
use std::{
    cell::Cell,
    thread,
    time::{Duration, Instant},
};

/// Long enough for any healthy run; it turns a hang into an error message.
pub const TIME_LIMIT: Duration = Duration::from_secs(20);
pub const QKEY: u32 = 0x1234;
pub const GROUP: Gid = [0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1];
pub const GROUP_LID: u16 = 0xc001;
pub const ALL_ACCESS: Access = Access::LOCAL_WRITE
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_READ)
    .union(Access::REMOTE_ATOMIC)
    .union(Access::MW_BIND);

const MESSAGE_BYTES: usize = 1500;
const GRH_BYTES: usize = 40;

/// Calls `probe` until it returns a value, for at most [`TIME_LIMIT`].
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        let is_late = start.elapsed() > TIME_LIMIT;
        if let Some(answer) = probe()? {
            return Ok(answer);
        }
        ensure!(!is_late, "{what} did not come");
        thread::sleep(Duration::from_micros(200));
    }
}

pub fn next_completion(cq: &Cq) -> Result<Completion> {
    wait_for("a completion", || Ok(cq.poll()?))
}

pub fn next_success(cq: &Cq) -> Result<Completion> {
    let completion = next_completion(cq)?;
    ensure!(completion.status == Status::SUCCESS, "{completion:?}");
    Ok(completion)
}

pub fn ensure_same_bytes(found: &[u8], expected: &[u8]) -> Result<()> {
    pattern::difference(found, expected).map_or(Ok(()), |difference| bail!(difference))
}

/// A context, with the PD, CQ and buffer that loopback traffic needs.
pub struct Loopback {
    pub context: Context,
    pub pd: Pd,
    pub cq: Cq,
    pub address: Address,
    /// Messages go from its first page to its second.
    buffer: Mr,
    messages: Cell<u64>,
}

impl Loopback {
    pub fn open() -> Result<Self> {
        let context = Context::open(None)?;
        Self::on(context.alloc_pd()?, context)
    }

    pub fn on(pd: Pd, context: Context) -> Result<Self> {
        Ok(Self {
            cq: context.create_cq(16)?,
            address: context.address(1)?,
            buffer: pd.register(&Memory::new(2 * PAGE)?, Access::LOCAL_WRITE)?,
            messages: Cell::new(0),
            context,
            pd,
        })
    }

    pub fn init(&self, kind: QpType) -> QpInit<'_> {
        QpInit::new(kind, &self.cq, 4)
    }

    pub fn towards(&self, peer: &Qp) -> QpAttr {
        QpAttr {
            qkey: QKEY,
            access: Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC,
            ..QpAttr::towards(self.address.loopback(), peer.number())
        }
    }

    /// Connects a new QP to itself, and takes it to RTS.
    pub fn connect_to_self(&self, qp: Qp) -> Result<Qp> {
        qp.bring_up(self.towards(&qp), State::RTS)?;
        Ok(qp)
    }

    pub fn self_connected_qp(&self, kind: QpType) -> Result<Qp> {
        self.connect_to_self(self.pd.create_qp(self.init(kind))?)
    }

    pub fn receive(&self) -> [RecvWr; 1] {
        [RecvWr::new(0, self.buffer.sge(PAGE, PAGE))]
    }

    /// Posts a new message, and returns its bytes.
    pub fn send(&self, qp: &Qp, to: &Destination) -> Result<Vec<u8>> {
        self.messages.set(self.messages.get() + 1);
        let message = pattern::bytes(MESSAGE_BYTES, self.messages.get());
        self.buffer.write(0, &message);
        qp.post_send(&[SendWr::new(Op::Send, self.buffer.sge(0, MESSAGE_BYTES), to)])?;
        Ok(message)
    }

    /// Polls the send and receive completions of a message, and compares its bytes.
    pub fn check_arrival(&self, cq: &Cq, message: &[u8], to: &Destination) -> Result<()> {
        next_success(cq)?;
        next_success(cq)?;
        let is_datagram = matches!(to, Destination::Datagram { .. });
        let offset = PAGE + if is_datagram { GRH_BYTES } else { 0 };
        ensure_same_bytes(&self.buffer.read(offset, message.len()), message)
    }

    /// Sends a message to a receive request that is posted already.
    pub fn deliver(&self, qp: &Qp, to: &Destination) -> Result<()> {
        self.check_arrival(&self.cq, &self.send(qp, to)?, to)
    }

    /// Sends a message on a QP that is connected to itself.
    pub fn echo(&self, qp: &Qp, srq: Option<&Srq>) -> Result<()> {
        match srq {
            Some(srq) => srq.post_recv(&self.receive())?,
            None => qp.post_recv(&self.receive())?,
        }
        let to = match qp.kind() {
            QpType::UD => Destination::Datagram {
                ah: self.pd.create_ah(self.address.loopback())?,
                qp_num: qp.number(),
                qkey: QKEY,
            },
            _ => Destination::Connected,
        };
        self.deliver(qp, &to)
    }

    /// Reads a page with RDMA READ, on an RC QP that is connected to itself.
    pub fn read_page(&self, qp: &Qp, from: Remote) -> Result<Vec<u8>> {
        let into = self.buffer.sge(PAGE, PAGE);
        qp.post_send(&[SendWr::new(Op::Read(from), into, &Destination::Connected)])?;
        next_success(&self.cq)?;
        Ok(self.buffer.read(PAGE, PAGE))
    }

    /// Writes a page with RDMA WRITE, likewise.
    pub fn write_page(&self, qp: &Qp, to: Remote, bytes: &[u8]) -> Result<()> {
        self.buffer.write(0, bytes);
        let from = self.buffer.sge(0, PAGE);
        qp.post_send(&[SendWr::new(Op::Write(to), from, &Destination::Connected)])?;
        next_success(&self.cq).map(drop)
    }
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A two-way RC or XRC connection, set up over TCP.

use crate::args::Transport;
use anyhow::{bail, ensure, Context as _, Result};
use ferro_verbs::{
    Access, Completion, Context, Cq, Destination, Memory, Mr, Op, Qp, QpAttr, QpInit, QpType,
    RecvWr, Remote, SendWr, Sge, Srq, State, Status,
};
use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

const DEPTH: u32 = 4;
const TIME_LIMIT: Duration = Duration::from_secs(120);
/// Empty polls between checks that the peer is alive; only a stall costs a system call.
const POLLS_PER_CHECK: u32 = 1 << 23;

/// Accepts one client, or connects to `server` as soon as that listens.
pub fn tcp_connect(server: Option<&str>, port: u16) -> Result<TcpStream> {
    let Some(server) = server else {
        let any_address: [SocketAddr; 2] = [
            (Ipv6Addr::UNSPECIFIED, port).into(),
            (Ipv4Addr::UNSPECIFIED, port).into(),
        ];
        let listener = TcpListener::bind(&any_address[..])
            .with_context(|| format!("cannot listen on port {port}"))?;
        return Ok(listener.accept()?.0);
    };
    let start = Instant::now();
    loop {
        let not_yet = |error: &io::Error| {
            matches!(
                error.kind(),
                ErrorKind::ConnectionRefused | ErrorKind::HostUnreachable
            )
        };
        match TcpStream::connect((server, port)) {
            Err(error) if not_yet(&error) && start.elapsed() < TIME_LIMIT => {
                thread::sleep(Duration::from_millis(100))
            }
            result => {
                return result
                    .with_context(|| format!("cannot connect to {server:?} on port {port}"))
            }
        }
    }
}

/// Sends a line and returns the peer's.
fn exchange_line(mut socket: &TcpStream, line: &str) -> Result<String> {
    socket.write_all(format!("{line}\n").as_bytes())?;
    let mut reply = String::new();
    // Without read-ahead, which would swallow the next line.
    BufReader::with_capacity(1, socket.take(1 << 20)).read_line(&mut reply)?;
    Ok(reply
        .strip_suffix('\n')
        .context("the peer hung up")?
        .to_owned())
}

fn exchange_numbers<const N: usize>(socket: &TcpStream, own: [u128; N]) -> Result<[u128; N]> {
    let reply = exchange_line(socket, &own.map(|number| number.to_string()).join(" "))?;
    let numbers: Option<Vec<_>> = reply.split(' ').map(|word| word.parse().ok()).collect();
    numbers
        .and_then(|numbers| numbers.try_into().ok())
        .with_context(|| format!("the peer sent {reply:?}, not an address"))
}

pub struct Connection {
    pub recv_mr: Mr,
    pub send_mr: Mr,
    pub peer_recv_mr: Remote,
    pub peer_send_mr: Remote,
    socket: TcpStream,
    send_cq: Cq,
    recv_cq: Cq,
    qp: Qp,
    /// An XRC QP works in one direction, so each end also has a target QP and its SRQ.
    xrc: Option<(Qp, Srq)>,
    destination: Destination,
}

impl Connection {
    /// Connects to the peer on `socket`, provided that it has the same `settings`.
    pub fn new(
        context: &Context,
        socket: TcpStream,
        transport: Transport,
        bytes: usize,
        settings: &str,
    ) -> Result<Self> {
        let peer_settings = exchange_line(&socket, settings)?;
        ensure!(
            peer_settings == settings,
            "this end runs {settings:?} but the peer runs {peer_settings:?}"
        );

        let pd = context.alloc_pd()?;
        let writable = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let recv_mr = pd.register(&Memory::new(bytes)?, writable)?;
        let send_mr = pd.register(&Memory::new(bytes)?, Access::REMOTE_READ)?;
        let (send_cq, recv_cq) = (context.create_cq(DEPTH)?, context.create_cq(DEPTH)?);
        let (kind, xrc) = match transport {
            Transport::Rc => (QpType::RC, None),
            Transport::Xrc => {
                let xrcd = context.private_xrcd()?;
                let srq = pd.create_xrc_srq(&xrcd, &recv_cq, DEPTH, 1)?;
                (QpType::XRC_SEND, Some((xrcd.create_target()?, srq)))
            }
        };
        let qp = pd.create_qp(QpInit {
            recv_cq: &recv_cq,
            ..QpInit::new(kind, &send_cq, DEPTH)
        })?;

        // On RoCE the server's name so chooses the address family, and the VLAN.
        let address = context.address_preferring(1, Some(socket.local_addr()?.ip()))?;
        let (target, srq) = match &xrc {
            Some((target, srq)) => (target.number(), srq.number()?),
            None => (qp.number(), 0),
        };
        let [lid, gid] = exchange_numbers(
            &socket,
            [address.lid.into(), u128::from_be_bytes(address.gid)],
        )?;
        let [peer_qp, peer_target, peer_srq] =
            exchange_numbers(&socket, [qp.number(), target, srq].map(u128::from))?;
        let exchange_mr = |mr: &Mr| -> Result<Remote> {
            let [addr, rkey] =
                exchange_numbers(&socket, [mr.at(0).addr.into(), mr.at(0).rkey.into()])?;
            Ok(Remote {
                addr: addr.try_into()?,
                rkey: rkey.try_into()?,
            })
        };
        let (peer_recv_mr, peer_send_mr) = (exchange_mr(&recv_mr)?, exchange_mr(&send_mr)?);

        let path = address.path_to(lid.try_into()?, gid.to_be_bytes());
        qp.bring_up(QpAttr::towards(path, peer_target.try_into()?), State::RTS)?;
        let mut destination = Destination::Connected;
        if let Some((target, _)) = &xrc {
            target.bring_up(QpAttr::towards(path, peer_qp.try_into()?), State::RTS)?;
            destination = Destination::Srq(peer_srq.try_into()?);
        }

        let connection = Self {
            recv_mr,
            send_mr,
            peer_recv_mr,
            peer_send_mr,
            socket,
            send_cq,
            recv_cq,
            qp,
            xrc,
            destination,
        };
        (0..DEPTH).try_for_each(|_| connection.post_receive())?;
        exchange_line(&connection.socket, "ready")?;
        Ok(connection)
    }

    fn post_receive(&self) -> Result<()> {
        let request = [RecvWr::new(0, self.recv_mr.sge(0, self.recv_mr.size()))];
        match &self.xrc {
            Some((_, srq)) => srq.post_recv(&request)?,
            None => self.qp.post_recv(&request)?,
        }
        Ok(())
    }

    fn wait(&self, cq: &Cq) -> Result<Completion> {
        loop {
            for _ in 0..POLLS_PER_CHECK {
                if let Some(wc) = cq.poll()? {
                    let status = wc.status;
                    ensure!(status == Status::SUCCESS, "a request ended with {status:?}");
                    return Ok(wc);
                }
            }
            self.socket.set_nonblocking(true)?;
            let peeked = self.socket.peek(&mut [0]).map_err(|error| error.kind());
            self.socket.set_nonblocking(false)?;
            if !matches!(peeked, Ok(1) | Err(ErrorKind::WouldBlock)) {
                bail!("the peer has gone");
            }
        }
    }

    /// Posts a request and waits for it to complete.
    pub fn post_and_wait(&self, op: Op<'_>, sge: Sge) -> Result<()> {
        self.qp
            .post_send(&[SendWr::new(op, sge, &self.destination)])?;
        self.wait(&self.send_cq).map(drop)
    }

    /// Waits for a receive, and posts another in its place.
    pub fn receive(&self) -> Result<Completion> {
        let wc = self.wait(&self.recv_cq)?;
        self.post_receive()?;
        Ok(wc)
    }

    /// Waits until the peer has reached the same point, by exchanging empty SENDs.
    pub fn barrier(&self) -> Result<()> {
        self.post_and_wait(Op::Send, self.send_mr.sge(0, 0))?;
        self.receive().map(drop)
    }

    /// Keeps the QPs until the peer has checked its last message too.
    pub fn close(self) -> Result<()> {
        exchange_line(&self.socket, "done").map(drop)
    }
}

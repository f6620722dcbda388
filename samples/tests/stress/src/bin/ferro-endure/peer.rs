// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A TCP connection to the other end over the management network, which faults do not affect.

use crate::{Side, TIMEOUT};
use anyhow::{Context as _, Result};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use zerocopy::IntoBytes;

pub struct Peer {
    side: Side,
    server: SocketAddr,
    listener: Option<TcpListener>,
    socket: Option<TcpStream>,
}

impl Peer {
    /// The two connect at their first exchange, so the server has until then to listen.
    pub fn new(side: Side, server: SocketAddr) -> Result<Self> {
        let listener = (side == Side::Server).then(|| TcpListener::bind(server));
        Ok(Self {
            side,
            server,
            listener: listener.transpose()?,
            socket: None,
        })
    }

    fn connect(&self) -> Result<TcpStream> {
        let socket = match &self.listener {
            Some(listener) => listener.accept()?.0,
            None => TcpStream::connect(self.server)?,
        };
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(socket)
    }

    /// Reorders the server's and the client's value into this end's and the peer's.
    pub fn local_and_remote<T>(&self, [first, second]: [T; 2]) -> [T; 2] {
        match self.side {
            Side::Server => [first, second],
            Side::Client => [second, first],
        }
    }

    /// Sends numbers, and waits for the peer's. It also serves as a barrier.
    pub fn exchange<const N: usize>(&mut self, own: [u64; N]) -> Result<[u64; N]> {
        let socket = self.socket.take().map_or_else(|| self.connect(), Ok)?;
        let socket = self.socket.insert(socket);
        let mut other = [0; N];
        socket.write_all(own.as_bytes())?;
        (socket.read_exact(other.as_mut_bytes())).context("the other end has gone")?;
        Ok(other)
    }
}

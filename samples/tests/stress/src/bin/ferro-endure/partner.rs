// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The other end, as reached over the management network, which no fault touches.

use crate::{Side, PATIENCE};
use anyhow::{Context as _, Result};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use zerocopy::IntoBytes;

pub struct Partner {
    side: Side,
    server: SocketAddr,
    listener: Option<TcpListener>,
    socket: Option<TcpStream>,
}

impl Partner {
    /// The two meet at their first trade, so the server has until then to listen.
    pub fn new(side: Side, server: SocketAddr) -> Result<Self> {
        let listener = (side == Side::Server).then(|| TcpListener::bind(server));
        Ok(Self {
            side,
            server,
            listener: listener.transpose()?,
            socket: None,
        })
    }

    fn meet(&self) -> Result<TcpStream> {
        let socket = match &self.listener {
            Some(listener) => listener.accept()?.0,
            None => TcpStream::connect(self.server)?,
        };
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(socket)
    }

    /// Something that is different for the two ends: this one's, and the other's.
    pub fn own_and_other<T>(&self, [first, second]: [T; 2]) -> [T; 2] {
        match self.side {
            Side::Server => [first, second],
            Side::Client => [second, first],
        }
    }

    /// Returns once the other end has come as far, with its numbers.
    pub fn trade<const N: usize>(&mut self, own: [u64; N]) -> Result<[u64; N]> {
        let socket = self.socket.take().map_or_else(|| self.meet(), Ok)?;
        let socket = self.socket.insert(socket);
        let mut other = [0; N];
        socket.write_all(own.as_bytes())?;
        (socket.read_exact(other.as_mut_bytes())).context("the other end has gone")?;
        Ok(other)
    }
}

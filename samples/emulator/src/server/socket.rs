// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The framing of vfio-user messages on a socket.

use rustix::{
    io::Errno,
    net::{recvmsg, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags},
};
use std::{
    io::{self, IoSliceMut, Write},
    mem::MaybeUninit,
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The longest message, and the most that is read at once, so that no guest can starve others.
const BUFFER_BYTES: usize = 64 << 10;
pub(super) const MAX_FDS: usize = 8;

const REPLY: u32 = 1;
const TYPE_MASK: u32 = 0xf;
const NO_REPLY: u32 = 1 << 4;
const ERROR: u32 = 1 << 5;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    id: u16,
    command: u16,
    /// The header included.
    bytes: u32,
    flags: u32,
    errno: u32,
}

pub(super) struct Message<'a> {
    pub command: u16,
    pub body: &'a [u8],
    pub fds: Vec<OwnedFd>,
}

pub(super) struct Socket {
    pub stream: UnixStream,
    input: Box<[u8]>,
    filled: usize,
    /// Descriptors of the message that is still incomplete.
    fds: Vec<OwnedFd>,
    output: Vec<u8>,
}

impl Socket {
    /// The socket never blocks, so a client that stops reading cannot stall the other guests.
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            input: vec![0; BUFFER_BYTES].into(),
            filled: 0,
            fds: Vec::new(),
            output: Vec::new(),
        })
    }

    pub fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    /// Sends the replies that are waiting, as far as the socket has room.
    pub fn flush(&mut self) -> io::Result<()> {
        while self.has_output() {
            match self.stream.write(&self.output) {
                Ok(sent) => drop(self.output.drain(..sent)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Reads once, and has `serve` append the reply to each complete message. False at end of file.
    pub fn receive(
        &mut self,
        mut serve: impl FnMut(Message<'_>, &mut Vec<u8>) -> Result<(), Errno>,
    ) -> io::Result<bool> {
        let Some(mut new_fds) = self.fill()? else {
            return Ok(false);
        };
        let mut rest = &self.input[..self.filled];
        while let Ok((header, _)) = Header::read_from_prefix(rest) {
            let bytes = header.bytes as usize;
            let is_request = header.flags & TYPE_MASK == 0;
            if !is_request || !(size_of::<Header>()..=BUFFER_BYTES).contains(&bytes) {
                return Err(io::Error::other("this is not a vfio-user request"));
            }
            let Some((whole, after)) = rest.split_at_checked(bytes) else {
                break;
            };
            rest = after;
            // The kernel ends a read at a write that carried descriptors, so they belong to the
            // last message read.
            if rest.is_empty() {
                self.fds.append(&mut new_fds);
            }
            let message = Message {
                command: header.command,
                body: &whole[size_of::<Header>()..],
                fds: std::mem::take(&mut self.fds),
            };
            reply(&mut self.output, header, |output| serve(message, output));
        }
        self.fds.append(&mut new_fds);
        self.fds.truncate(MAX_FDS);
        let used = self.filled - rest.len();
        self.input.copy_within(used..self.filled, 0);
        self.filled -= used;
        Ok(true)
    }

    /// Returns the descriptors that came with the new bytes, or `None` if the client has gone.
    fn fill(&mut self) -> io::Result<Option<Vec<OwnedFd>>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let room = &mut [IoSliceMut::new(&mut self.input[self.filled..])];
        match recvmsg(&self.stream, room, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Ok(received) if received.bytes > 0 => self.filled += received.bytes,
            Ok(_) | Err(Errno::CONNRESET) => return Ok(None),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        Ok(Some(fds))
    }
}

impl Drop for Socket {
    /// Closing with unread bytes gives the client ECONNRESET, which aborts QEMU 11.
    fn drop(&mut self) {
        if self.stream.shutdown(Shutdown::Read).is_ok() {
            _ = io::copy(&mut self.stream, &mut io::sink());
        }
    }
}

fn reply(
    output: &mut Vec<u8>,
    request: Header,
    serve: impl FnOnce(&mut Vec<u8>) -> Result<(), Errno>,
) {
    let start = output.len();
    let body = start + size_of::<Header>();
    output.resize(body, 0);
    let mut header = Header {
        flags: REPLY,
        errno: 0,
        ..request
    };
    if let Err(errno) = serve(output) {
        output.truncate(body);
        (header.flags, header.errno) = (REPLY | ERROR, errno.raw_os_error() as u32);
    }
    header.bytes = (output.len() - start) as u32;
    output[start..body].copy_from_slice(header.as_bytes());
    if request.flags & NO_REPLY != 0 {
        output.truncate(start);
    }
}

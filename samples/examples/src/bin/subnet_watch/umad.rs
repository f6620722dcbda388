// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Sending and receiving MADs on a port's QP 1, through libibumad.

use std::ffi::{c_char, c_int, c_long, c_void};
use std::{io, ptr};

pub const MAD_BYTES: usize = 256;
pub type Mad = [u8; MAD_BYTES];

const GSI_QKEY: u32 = 0x8001_0000;
const RMPP_VERSION: u8 = 1;

#[link(name = "ibumad")]
extern "C" {
    fn umad_open_port(device: *const c_char, port: c_int) -> c_int;
    fn umad_close_port(port: c_int) -> c_int;
    fn umad_size() -> usize;
    fn umad_register(
        port: c_int,
        class: c_int,
        version: c_int,
        rmpp_version: u8,
        methods: *mut c_long,
    ) -> c_int;
    fn umad_set_addr(umad: *mut c_void, lid: c_int, qpn: c_int, sl: c_int, qkey: c_int) -> c_int;
    fn umad_send(
        port: c_int,
        agent: c_int,
        umad: *mut c_void,
        length: c_int,
        timeout_ms: c_int,
        retries: c_int,
    ) -> c_int;
    fn umad_recv(port: c_int, umad: *mut c_void, length: *mut c_int, timeout_ms: c_int) -> c_int;
}

/// libibumad's `ib_user_mad`, with room for one MAD.
#[repr(C)]
struct Buffer {
    agent: u32,
    status: i32,
    rest_of_header: [u8; 56],
    mad: Mad,
}

impl Buffer {
    fn new(mad: Mad) -> Self {
        Self {
            agent: 0,
            status: 0,
            rest_of_header: [0; 56],
            mad,
        }
    }

    fn as_ptr(&mut self) -> *mut c_void {
        ptr::from_mut(self).cast()
    }
}

fn checked(result: c_int) -> io::Result<c_int> {
    match result {
        0.. => Ok(result),
        _ => Err(io::Error::from_raw_os_error(-result)),
    }
}

/// Invariant: `port` is open, and the library's header is the size of [`Buffer`]'s.
pub struct Agent {
    port: c_int,
    id: c_int,
}

impl Agent {
    /// An agent of `class` that gets the responses to its requests, and any request of `method`.
    pub fn open(device: &str, port: u8, class: u8, version: u8, method: u8) -> io::Result<Self> {
        let device = std::ffi::CString::new(device)?;
        // SAFETY: `device` is a `CString` that outlives the call.
        let port = checked(unsafe { umad_open_port(device.as_ptr(), port.into()) })?;
        // SAFETY: `umad_size` takes no argument, and only reads the library's own state.
        let header = unsafe { umad_size() };
        assert_eq!(header, std::mem::offset_of!(Buffer, mad));
        let mut agent = Self { port, id: 0 };
        let mut methods: [c_long; 2] = [0; 2];
        methods[usize::from(method) / 64] = 1 << (method % 64);
        let (class, version) = (class.into(), version.into());
        // SAFETY: The port is open, and the mask has the 128 bits that the library reads.
        let id = unsafe { umad_register(port, class, version, RMPP_VERSION, methods.as_mut_ptr()) };
        agent.id = checked(id)?;
        Ok(agent)
    }

    /// With a timeout, the kernel retries a request a few times and then fails a `receive`.
    pub fn send(&self, lid: u16, mad: Mad, timeout_ms: c_int) -> io::Result<()> {
        const RETRIES: c_int = 4;
        let mut buffer = Buffer::new(mad);
        let (umad, length) = (buffer.as_ptr(), MAD_BYTES as c_int);
        // SAFETY: By the invariant, the buffer is a header and `length` bytes.
        checked(unsafe {
            umad_set_addr(umad, lid.into(), 1, 0, GSI_QKEY as c_int);
            umad_send(self.port, self.id, umad, length, timeout_ms, RETRIES)
        })
        .map(drop)
    }

    /// Waits for a MAD. A short one is padded with zeros.
    pub fn receive(&self) -> io::Result<Mad> {
        let mut buffer = Buffer::new([0; MAD_BYTES]);
        let mut length = MAD_BYTES as c_int;
        // SAFETY: By the invariant, the buffer is a header and `length` bytes, of any values.
        checked(unsafe { umad_recv(self.port, buffer.as_ptr(), &mut length, -1) })?;
        checked(-buffer.status).map(|_| buffer.mad)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // SAFETY: By the invariant the port is open, and `self` was its only user.
        unsafe { umad_close_port(self.port) };
    }
}

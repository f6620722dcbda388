// SPDX-License-Identifier: GPL-2.0 OR MIT

//! librdmacm: reliable connections for queue pairs that the caller makes and moves itself.

use crate::{
    error::check_errno,
    handle::{field, Handle},
    sys, Channel, CmEventType, Context, Element, Error, EventType, Mask, Qp, QpAttr, Result, State,
};
use std::{ffi::c_int, net::SocketAddr, ptr, slice, time::Duration};

/// Where the events of some identifiers arrive.
#[derive(Clone)]
pub struct Events(Handle<sys::rdma_event_channel>);

/// A listener, or one end of a connection.
pub struct Id(Handle<sys::rdma_cm_id>);

/// A copy of an event that has been acknowledged.
pub struct Event {
    pub kind: CmEventType,
    /// The identifier that it is about.
    pub element: Element,
    /// A negative error number, or the reason for a rejection.
    pub status: i32,
    /// What the peer sent with its message, padded with zeros.
    pub private_data: Vec<u8>,
    /// With a connection request, the new connection.
    pub request: Option<Id>,
}

/// # Safety
///
/// `events` is live, has no identifier left, and is not used again.
unsafe extern "C" fn destroy_events(events: *mut sys::rdma_event_channel) -> c_int {
    // SAFETY: By this function's contract.
    unsafe { sys::rdma_destroy_event_channel(events) };
    0
}

/// For a context that librdmacm closes itself.
extern "C" fn leave_open(_: *mut sys::ibv_context) -> c_int {
    0
}

impl Events {
    pub fn new() -> Result<Self> {
        // SAFETY: The channel is new, and each identifier keeps it.
        let events = unsafe {
            let events = sys::rdma_create_event_channel();
            Handle::adopt("rdma_create_event_channel", events, destroy_events)
        };
        events.map(Self)
    }

    pub fn create_id(&self) -> Result<Id> {
        let mut id = ptr::null_mut();
        // SAFETY: The channel is live and `id` is writable.
        check_errno("rdma_create_id", unsafe {
            sys::rdma_create_id(self.0.raw(), &mut id, ptr::null_mut(), sys::RDMA_PS_TCP)
        })?;
        // SAFETY: The identifier is new.
        unsafe { self.adopt(id) }
    }

    /// # Safety
    ///
    /// `id` is a live identifier on this channel that nothing owns yet.
    unsafe fn adopt(&self, id: *mut sys::rdma_cm_id) -> Result<Id> {
        // SAFETY: By this function's contract.
        let id = unsafe { Handle::adopt("rdma_create_id", id, sys::rdma_destroy_id) }?;
        Ok(Id(id.keeping(self)))
    }

    /// Sleeps until there is an event here, a notification on `channel`, or an asynchronous event
    /// of that channel's device. Says which of the three are waiting, in that order.
    pub fn wait(&self, channel: &Channel) -> Result<[bool; 3]> {
        let context = field!(channel.0, context);
        // SAFETY: A channel keeps its context.
        let async_fd = unsafe { (*context).async_fd };
        let mut wanted =
            [field!(self.0, fd), field!(channel.0, fd), async_fd].map(|fd| libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            });
        // SAFETY: `wanted` has that many writable entries.
        check_errno("poll", unsafe {
            libc::poll(wanted.as_mut_ptr(), wanted.len() as libc::nfds_t, -1)
        })?;
        Ok(wanted.map(|entry| entry.revents != 0))
    }

    /// Sleeps until there is an event.
    pub fn next(&self) -> Result<Event> {
        let mut raw = ptr::null_mut();
        // SAFETY: The channel is live and `raw` is writable.
        check_errno("rdma_get_cm_event", unsafe {
            sys::rdma_get_cm_event(self.0.raw(), &mut raw)
        })?;
        // SAFETY: The event and its private data are valid until it is acknowledged, and all
        // identifiers here are of the connected kind, whose parameters are `conn`.
        let (event, private_data) = unsafe {
            let event = *raw;
            let data = event.param.conn.private_data.cast::<u8>();
            let copy = if data.is_null() {
                Vec::new()
            } else {
                slice::from_raw_parts(data, event.param.conn.private_data_len.into()).to_vec()
            };
            sys::rdma_ack_cm_event(raw);
            (event, copy)
        };
        let kind = CmEventType(event.event);
        let is_request = kind == CmEventType::CONNECT_REQUEST;
        // SAFETY: The identifier of a connection request is new.
        let request = is_request.then(|| unsafe { self.adopt(event.id) });
        Ok(Event {
            kind,
            element: Element::Object(event.id as usize),
            status: event.status,
            private_data,
            request: request.transpose()?,
        })
    }
}

/// A socket address as C has it.
#[repr(C)]
union RawAddress {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

impl RawAddress {
    fn new(address: SocketAddr) -> Self {
        match address {
            SocketAddr::V4(address) => Self {
                v4: libc::sockaddr_in {
                    sin_family: libc::AF_INET as u16,
                    sin_port: address.port().to_be(),
                    sin_addr: libc::in_addr {
                        s_addr: address.ip().to_bits().to_be(),
                    },
                    sin_zero: [0; 8],
                },
            },
            SocketAddr::V6(address) => Self {
                v6: libc::sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as u16,
                    sin6_port: address.port().to_be(),
                    sin6_flowinfo: address.flowinfo(),
                    sin6_addr: libc::in6_addr {
                        s6_addr: address.ip().octets(),
                    },
                    sin6_scope_id: address.scope_id(),
                },
            },
        }
    }

    fn pointer(&mut self) -> *mut sys::sockaddr {
        ptr::from_mut(self).cast()
    }
}

fn milliseconds(timeout: Duration) -> c_int {
    timeout.as_millis().try_into().unwrap_or(c_int::MAX)
}

fn private_length(data: &[u8]) -> Result<u8> {
    let length = data.len().try_into();
    length.map_err(|_| Error::new("private data", libc::EMSGSIZE))
}

/// Sends alone, and as many retries as there can be. The result points into `private_data`.
fn parameters(qp: &Qp, private_data: &[u8]) -> Result<sys::rdma_conn_param> {
    Ok(sys::rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_length(private_data)?,
        retry_count: 7,
        rnr_retry_count: 7,
        qp_num: qp.number(),
        ..Default::default()
    })
}

impl Id {
    pub fn element(&self) -> Element {
        Element::Object(self.0.raw() as usize)
    }

    /// The device, once the identifier has an address that belongs to one.
    pub fn context(&self) -> Option<Context> {
        let context = field!(self.0, verbs);
        // SAFETY: librdmacm leaves a context open while an identifier uses it, and this one is kept.
        let context = unsafe { Handle::adopt("rdma_cm", context, leave_open) }.ok()?;
        Some(Context(context.keeping(&self.0)))
    }

    /// For the calls that follow the identifier's device without looking whether it has one.
    fn raw_with_device(&self, call: &'static str) -> Result<*mut sys::rdma_cm_id> {
        match field!(self.0, verbs).is_null() {
            true => Err(Error::new(
                format!("{call} before an address is resolved"),
                libc::EINVAL,
            )),
            false => Ok(self.0.raw()),
        }
    }

    pub fn bind(&self, address: SocketAddr) -> Result {
        // SAFETY: The identifier is live, and the address is as long as its family says.
        let code = unsafe { sys::rdma_bind_addr(self.0.raw(), RawAddress::new(address).pointer()) };
        check_errno("rdma_bind_addr", code).map(drop)
    }

    pub fn listen(&self) -> Result {
        // SAFETY: The identifier is live.
        check_errno("rdma_listen", unsafe { sys::rdma_listen(self.0.raw(), 0) }).map(drop)
    }

    pub fn resolve_address(&self, peer: SocketAddr, timeout: Duration) -> Result {
        let (mut peer, timeout) = (RawAddress::new(peer), milliseconds(timeout));
        // SAFETY: As for `bind`; the source is optional.
        let code = unsafe {
            sys::rdma_resolve_addr(self.0.raw(), ptr::null_mut(), peer.pointer(), timeout)
        };
        check_errno("rdma_resolve_addr", code).map(drop)
    }

    pub fn resolve_route(&self, timeout: Duration) -> Result {
        let id = self.raw_with_device("rdma_resolve_route")?;
        // SAFETY: The identifier is live, and has a device.
        let code = unsafe { sys::rdma_resolve_route(id, milliseconds(timeout)) };
        check_errno("rdma_resolve_route", code).map(drop)
    }

    /// The arguments of [`Qp::modify`] that take this connection's queue pair to `state`.
    pub fn transition(&self, state: State) -> Result<(QpAttr, Mask)> {
        let (mut attr, mut mask) = (QpAttr::default().to(state).into(), 0);
        // SAFETY: The identifier is live and both outputs are writable.
        check_errno("rdma_init_qp_attr", unsafe {
            sys::rdma_init_qp_attr(self.0.raw(), &mut attr, &mut mask)
        })?;
        Ok((attr.into(), Mask::from_bits_retain(mask as u32)))
    }

    /// Sends the request.
    pub fn connect(&self, qp: &Qp, private_data: &[u8]) -> Result {
        let mut parameters = parameters(qp, private_data)?;
        let id = self.raw_with_device("rdma_connect")?;
        // SAFETY: The identifier and the private data are live, and there is a device.
        let code = unsafe { sys::rdma_connect(id, &mut parameters) };
        check_errno("rdma_connect", code).map(drop)
    }

    /// Sends the reply.
    pub fn accept(&self, qp: &Qp, private_data: &[u8]) -> Result {
        let mut parameters = parameters(qp, private_data)?;
        let id = self.raw_with_device("rdma_accept")?;
        // SAFETY: The identifier and the private data are live, and there is a device.
        let code = unsafe { sys::rdma_accept(id, &mut parameters) };
        check_errno("rdma_accept", code).map(drop)
    }

    pub fn reject(&self, private_data: &[u8]) -> Result {
        let (data, length) = (private_data.as_ptr().cast(), private_length(private_data)?);
        // SAFETY: The identifier and the private data are live.
        let code = unsafe { sys::rdma_reject(self.0.raw(), data, length) };
        check_errno("rdma_reject", code).map(drop)
    }

    /// Sends the ready message.
    pub fn establish(&self) -> Result {
        // SAFETY: The identifier is live.
        let code = unsafe { sys::rdma_establish(self.0.raw()) };
        check_errno("rdma_establish", code).map(drop)
    }

    /// Passes on an event of the queue pair, which only its owner hears of.
    pub fn notify(&self, event: EventType) -> Result {
        // SAFETY: The identifier is live.
        let code = unsafe { sys::rdma_notify(self.0.raw(), event.0) };
        check_errno("rdma_notify", code).map(drop)
    }

    /// Asks the peer to disconnect, or answers it if it asked first.
    pub fn disconnect(&self) -> Result {
        // SAFETY: The identifier is live.
        let code = unsafe { sys::rdma_disconnect(self.0.raw()) };
        check_errno("rdma_disconnect", code).map(drop)
    }
}

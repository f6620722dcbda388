// SPDX-License-Identifier: GPL-2.0 OR MIT

//! librdmacm: RC connections for QPs that the caller creates and modifies itself.

use crate::{
    error::check_errno, handle::Handle, sys, Channel, CmEventType, Context, Element, Error,
    EventType, Mask, Qp, QpAttr, Result, State,
};
use std::{ffi::c_int, net::SocketAddr, ptr, slice, time::Duration};

/// `struct rdma_event_channel`.
#[derive(Clone)]
pub struct EventChannel(Handle<sys::rdma_event_channel>);

/// `struct rdma_cm_id`: a listener, or one end of a connection.
pub struct Id(Handle<sys::rdma_cm_id>);

/// A copy of an event that has been acknowledged.
pub struct Event {
    pub kind: CmEventType,
    /// The ID that the event is about.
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
/// `events` is live, has no ID left, and is not used again.
unsafe extern "C" fn destroy_channel(events: *mut sys::rdma_event_channel) -> c_int {
    // SAFETY: The caller gives up the channel, and no ID points to it any more.
    unsafe { sys::rdma_destroy_event_channel(events) };
    0
}

/// The destructor of a context that librdmacm owns.
extern "C" fn do_not_close(_: *mut sys::ibv_context) -> c_int {
    0
}

impl EventChannel {
    pub fn new() -> Result<Self> {
        // SAFETY: The call has no preconditions. Each ID holds its channel, so the channel goes
        // last.
        let events = unsafe {
            let events = sys::rdma_create_event_channel();
            Handle::adopt("rdma_create_event_channel", events, destroy_channel)
        };
        events.map(Self)
    }

    pub fn create_id(&self) -> Result<Id> {
        let (mut id, no_context) = (ptr::null_mut(), ptr::null_mut());
        let (channel, space) = (self.0.raw(), sys::RDMA_PS_TCP);
        // SAFETY: The handle keeps the channel live, and the new ID is stored in a local.
        unsafe { call_errno!(rdma_create_id(channel, &mut id, no_context, space)) }?;
        // SAFETY: `rdma_create_id` has just made it on this channel.
        unsafe { self.adopt(id) }
    }

    /// # Safety
    ///
    /// `id` is a live ID on this channel that nothing owns yet.
    unsafe fn adopt(&self, id: *mut sys::rdma_cm_id) -> Result<Id> {
        // SAFETY: The caller hands over `id`, and every event for it is acknowledged as it is
        // fetched, so `rdma_destroy_id` cannot block.
        let id = unsafe { Handle::adopt("rdma_create_id", id, sys::rdma_destroy_id) }?;
        Ok(Id(id.with_parent(self)))
    }

    /// Waits for a CM event, a CQ event on `channel` or an asynchronous event of that channel's
    /// device. Returns which of the three are pending, in that order.
    pub fn wait(&self, channel: &Channel) -> Result<[bool; 3]> {
        let context = field!(channel.0, context);
        // SAFETY: A completion channel holds its context, whose `async_fd` never changes.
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
        // SAFETY: The handle keeps the channel live, and the event's address is stored in a local.
        unsafe { call_errno!(rdma_get_cm_event(self.0.raw(), &mut raw)) }?;
        // SAFETY: The event and its private data are valid until it is acknowledged, which comes
        // after the copies. Every ID here is of `RDMA_PS_TCP`, whose parameters are `conn`.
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
        // SAFETY: librdmacm makes a new ID for each connection request, and leaves it to us.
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

/// A `struct sockaddr` of either IP family.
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

/// Parameters with no RDMA reads or atomics and the most retries. They point into `private_data`.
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

    /// The device, once the ID has an address that belongs to one.
    pub fn context(&self) -> Option<Context> {
        let context = field!(self.0, verbs);
        // SAFETY: librdmacm keeps a context open while an ID uses it, and the result holds this ID.
        let context = unsafe { Handle::adopt("rdma_cm", context, do_not_close) }.ok()?;
        Some(Context(context.with_parent(&self.0)))
    }

    /// The ID, for the calls that dereference its device without checking for null.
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
        let mut address = RawAddress::new(address);
        // SAFETY: The handle keeps the ID live, and the address is as long as its family says.
        unsafe { call_errno!(rdma_bind_addr(self.0.raw(), address.pointer())) }
    }

    pub fn listen(&self) -> Result {
        // SAFETY: The handle keeps the ID live, which is the call's only pointer.
        unsafe { call_errno!(rdma_listen(self.0.raw(), 0)) }
    }

    pub fn resolve_address(&self, peer: SocketAddr, timeout: Duration) -> Result {
        let (mut peer, timeout) = (RawAddress::new(peer), milliseconds(timeout));
        let (id, source) = (self.0.raw(), ptr::null_mut());
        // SAFETY: The ID is live, the source may be null, and `peer` is as long as its family says.
        unsafe { call_errno!(rdma_resolve_addr(id, source, peer.pointer(), timeout)) }
    }

    pub fn resolve_route(&self, timeout: Duration) -> Result {
        let id = self.raw_with_device("rdma_resolve_route")?;
        // SAFETY: `raw_with_device` returned a live ID whose device is not null.
        unsafe { call_errno!(rdma_resolve_route(id, milliseconds(timeout))) }
    }

    /// The arguments of [`Qp::modify`] that take this connection's QP to `state`.
    pub fn init_qp_attr(&self, state: State) -> Result<(QpAttr, Mask)> {
        let (mut attr, mut mask) = (QpAttr::default().to(state).into(), 0);
        // SAFETY: The handle keeps the ID live, and both outputs are locals.
        unsafe { call_errno!(rdma_init_qp_attr(self.0.raw(), &mut attr, &mut mask)) }?;
        Ok((attr.into(), Mask::from_bits_retain(mask as u32)))
    }

    /// Sends the REQ.
    pub fn connect(&self, qp: &Qp, private_data: &[u8]) -> Result {
        let mut parameters = parameters(qp, private_data)?;
        let id = self.raw_with_device("rdma_connect")?;
        // SAFETY: The ID is live with a device, and `private_data` is borrowed until it is copied.
        unsafe { call_errno!(rdma_connect(id, &mut parameters)) }
    }

    /// Sends the REP.
    pub fn accept(&self, qp: &Qp, private_data: &[u8]) -> Result {
        let mut parameters = parameters(qp, private_data)?;
        let id = self.raw_with_device("rdma_accept")?;
        // SAFETY: The ID is live with a device, and `private_data` is borrowed until it is copied.
        unsafe { call_errno!(rdma_accept(id, &mut parameters)) }
    }

    pub fn reject(&self, private_data: &[u8]) -> Result {
        let (data, length) = (private_data.as_ptr().cast(), private_length(private_data)?);
        // SAFETY: The handle keeps the ID live, and `length` is that of the slice at `data`.
        unsafe { call_errno!(rdma_reject(self.0.raw(), data, length)) }
    }

    /// Sends the RTU.
    pub fn establish(&self) -> Result {
        // SAFETY: The handle keeps the ID live, and the call only writes a command to its channel.
        unsafe { call_errno!(rdma_establish(self.0.raw())) }
    }

    /// Forwards an asynchronous event of the QP, which the CM does not see.
    pub fn notify(&self, event: EventType) -> Result {
        // SAFETY: The handle keeps the ID live, and the kernel validates the event.
        unsafe { call_errno!(rdma_notify(self.0.raw(), event.0)) }
    }

    /// Asks the peer to disconnect, or answers it if it asked first.
    pub fn disconnect(&self) -> Result {
        // SAFETY: The handle keeps the ID live, and the call checks its device for null.
        unsafe { call_errno!(rdma_disconnect(self.0.raw())) }
    }
}

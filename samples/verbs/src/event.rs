// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Asynchronous events.

use crate::{process::readable, sys, Context, EventType, Result};
use std::time::Duration;

/// What an event is about. Objects are identified by address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Device,
    Port(u8),
    Object(usize),
}

/// An event that is acknowledged when it drops. Until then its object cannot be destroyed.
pub struct Event(sys::ibv_async_event);

// SAFETY: Acknowledging only takes the object's mutex, and destroying the object waits for it.
unsafe impl Send for Event {}

impl Event {
    pub fn kind(&self) -> EventType {
        EventType(self.0.event_type)
    }

    pub fn element(&self) -> Element {
        match self.kind() {
            EventType::DEVICE_FATAL => Element::Device,
            EventType::PORT_ACTIVE
            | EventType::PORT_ERR
            | EventType::LID_CHANGE
            | EventType::PKEY_CHANGE
            | EventType::SM_CHANGE
            | EventType::CLIENT_REREGISTER
            | EventType::GID_CHANGE => {
                // SAFETY: The union was zeroed before libibverbs filled it, and any bits are valid.
                Element::Port(unsafe { self.0.element.port_num } as u8)
            }
            // SAFETY: Any bits are a valid pointer, and the CQ, QP and SRQ members all overlap.
            _ => Element::Object(unsafe { self.0.element.qp } as usize),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: The event has not been acknowledged, so its object still exists.
        unsafe { sys::ibv_ack_async_event(&mut self.0) };
    }
}

impl Context {
    /// Whether an event can be fetched within `timeout`.
    pub fn event_pending(&self, timeout: Duration) -> Result<bool> {
        readable(field!(self.0, async_fd), timeout)
    }

    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        if !self.event_pending(timeout)? {
            return Ok(None);
        }
        let mut event = sys::ibv_async_event::default();
        // SAFETY: The handle keeps the context live, and `event` is a local.
        unsafe { call_errno!(ibv_get_async_event(self.0.raw(), &mut event)) }?;
        Ok(Some(Event(event)))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Management datagrams for a device's own agents. The core has no agent of its own.

use super::KernelVerbs;
use crate::{bindings, registration::driver_of};
use kernel::prelude::*;

/// A management datagram, as on the wire.
pub type Mad = [u8; bindings::IB_MGMT_MAD_SIZE as usize];

/// A datagram that is offered to the agents.
pub struct Request<'a> {
    /// The port that it is for.
    pub port: u32,
    /// The datagram.
    pub mad: &'a Mad,
    /// Whether the kernel itself asks, and so needs no M_Key.
    pub ignore_m_key: bool,
}

/// What the agents made of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It is not theirs, so the core passes it to whoever listens for it.
    Ignored,
    /// They took it, and have no response.
    Consumed,
    /// They wrote a response.
    Answered,
}

/// # Safety
///
/// Only the core calls this, as `process_mad` of a device registered for `T`.
pub(super) unsafe extern "C" fn process<T: KernelVerbs>(
    device: *mut bindings::ib_device,
    flags: c_int,
    port: u32,
    _completion: *const bindings::ib_wc,
    _grh: *const bindings::ib_grh,
    request: *const bindings::ib_mad,
    response: *mut bindings::ib_mad,
    _response_bytes: *mut usize,
    _response_pkey_index: *mut u16,
) -> c_int {
    // SAFETY: The core passes our device, a whole datagram, and separate zeroed room for another.
    let (driver, mad, response) = unsafe {
        (
            driver_of::<T>(device),
            &*request.cast::<Mad>(),
            &mut *response.cast::<Mad>(),
        )
    };
    let ignore_m_key = flags as u32 & bindings::IB_MAD_IGNORE_MKEY != 0;
    let result = match driver.process_mad(
        &Request {
            port,
            mad,
            ignore_m_key,
        },
        response,
    ) {
        Ok(Outcome::Ignored) => bindings::IB_MAD_RESULT_SUCCESS,
        Ok(Outcome::Consumed) => bindings::IB_MAD_RESULT_SUCCESS | bindings::IB_MAD_RESULT_CONSUMED,
        Ok(Outcome::Answered) => bindings::IB_MAD_RESULT_SUCCESS | bindings::IB_MAD_RESULT_REPLY,
        Err(_) => bindings::IB_MAD_RESULT_FAILURE,
    };
    result as c_int
}

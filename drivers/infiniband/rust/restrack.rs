// SPDX-License-Identifier: GPL-2.0

//! Driver details in the output of `rdma resource show -dd` and `rdma statistic`.

use crate::bindings;
use kernel::{error::to_result, prelude::*};

/// The table of a resource's driver details in a netlink reply. Adding to it fails with
/// `EMSGSIZE` when the reply is full; pass that on, and the core starts another.
///
/// # Invariants
///
/// `message` is a netlink message that is ours to append to while `self` exists.
pub struct Details {
    message: *mut bindings::sk_buff,
}

impl Details {
    /// Appends a table that `fill` fills, or on failure nothing.
    ///
    /// # Safety
    ///
    /// `message` is the argument of a `fill_*_entry` callback that is running.
    pub(crate) unsafe fn append(
        message: *mut bindings::sk_buff,
        fill: impl FnOnce(&Self) -> Result,
    ) -> Result {
        // SAFETY: The contract is the same.
        unsafe { Self::nest(message, bindings::RDMA_NLDEV_ATTR_DRIVER, fill) }
    }

    /// Appends a table of counters, as `rdma statistic` shows them, or on failure nothing.
    ///
    /// # Safety
    ///
    /// As for [`Self::append`].
    pub(crate) unsafe fn append_counters(
        message: *mut bindings::sk_buff,
        counters: &[(&CStr, u64)],
    ) -> Result {
        let fill = |table: &Self| {
            counters.iter().try_for_each(|(name, value)| {
                // SAFETY: By the invariant we may append, and the name is a C string.
                to_result(unsafe {
                    bindings::rdma_nl_stat_hwcounter_entry(
                        table.message,
                        name.as_char_ptr(),
                        *value,
                    )
                })
            })
        };
        // SAFETY: The contract is the same.
        unsafe { Self::nest(message, bindings::RDMA_NLDEV_ATTR_STAT_HWCOUNTERS, fill) }
    }

    /// # Safety
    ///
    /// As for [`Self::append`].
    unsafe fn nest(
        message: *mut bindings::sk_buff,
        kind: u32,
        fill: impl FnOnce(&Self) -> Result,
    ) -> Result {
        // SAFETY: The caller vouches for the message.
        let table = unsafe { bindings::rdma_helper_nla_nest_start_noflag(message, kind as c_int) };
        if table.is_null() {
            return Err(EMSGSIZE);
        }
        let result = fill(&Self { message });
        // SAFETY: `table` is the innermost open attribute of the message.
        unsafe {
            match result {
                Ok(()) => _ = bindings::rdma_helper_nla_nest_end(message, table),
                Err(_) => bindings::rdma_helper_nla_nest_cancel(message, table),
            }
        }
        result
    }

    /// Adds a number that is shown in hexadecimal.
    pub fn hex(&self, name: &CStr, value: u32) -> Result {
        // SAFETY: By the invariant we may append, and the name is a C string.
        to_result(unsafe {
            bindings::rdma_nl_put_driver_u32_hex(self.message, name.as_char_ptr(), value)
        })
    }

    /// Adds text.
    pub fn text(&self, name: &CStr, value: &CStr) -> Result {
        // SAFETY: By the invariant we may append, and both arguments are C strings.
        to_result(unsafe {
            bindings::rdma_nl_put_driver_string(
                self.message,
                name.as_char_ptr(),
                value.as_char_ptr(),
            )
        })
    }
}

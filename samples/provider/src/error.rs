// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Error numbers, and the two ways in which verbs report them.

use crate::explain;
use std::{ffi::c_int, fmt, io, io::Write, ptr};

/// Fails with an error number unless the condition holds. The text is for `FERRO_EXPLAIN`.
macro_rules! require {
    ($condition:expr, $error:expr, $($reason:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($error.because(format_args!($($reason)+)));
        }
    }};
}

/// A positive error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T = ()> = std::result::Result<T, Errno>;

pub const EBUSY: Errno = Errno(libc::EBUSY);
pub const EINVAL: Errno = Errno(libc::EINVAL);
pub const EIO: Errno = Errno(libc::EIO);
pub const ENOMEM: Errno = Errno(libc::ENOMEM);
pub const EOPNOTSUPP: Errno = Errno(libc::EOPNOTSUPP);

impl Errno {
    /// The error of the C call that has just failed.
    pub fn last() -> Self {
        io::Error::last_os_error().raw_os_error().map_or(EIO, Self)
    }

    /// Records why the verb is about to fail with this error, for `FERRO_EXPLAIN`.
    #[cold]
    pub fn because(self, reason: fmt::Arguments<'_>) -> Self {
        explain::record(self, reason);
        self
    }

    /// Fails a verb: prints the reason if `FERRO_EXPLAIN` is set, and sets `errno`.
    #[cold]
    pub fn report(self, verb: &str) -> c_int {
        explain::report(verb, self);
        self.set_errno()
    }

    /// Stores the number in `errno` and returns it. Programs look in either place.
    #[cold]
    pub fn set_errno(self) -> c_int {
        // SAFETY: `__errno_location` points to this thread's `errno` for as long as it runs.
        unsafe { *libc::__errno_location() = self.0 };
        self.0
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        io::Error::from_raw_os_error(self.0).fmt(f)
    }
}

/// Converts what an `ibv_cmd_*` function returns.
pub fn check(code: c_int) -> Result {
    ensure(code == 0, Errno(code))
}

#[inline]
pub fn ensure(condition: bool, otherwise: Errno) -> Result {
    condition.then_some(()).ok_or(otherwise)
}

/// Runs a verb that returns zero or an error number.
#[inline(always)]
pub fn errno_verb(name: &str, verb: impl FnOnce() -> Result) -> c_int {
    verb().map_or_else(|error| error.report(name), |()| 0)
}

/// Runs a verb that returns an object, or null with `errno` set.
pub fn pointer_verb<T>(name: &str, verb: impl FnOnce() -> Result<*mut T>) -> *mut T {
    verb().unwrap_or_else(|error| {
        error.report(name);
        ptr::null_mut()
    })
}

/// Writes a line to stderr in one call, so that lines of different threads do not interleave.
pub fn print_diagnostic(message: fmt::Arguments<'_>) {
    // If stderr is closed there is nowhere to report that.
    let _ = io::stderr().write_all(format!("ferro: {message}\n").as_bytes());
}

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

    /// Notes the reason, for the verb that ends with this error.
    #[cold]
    pub fn because(self, reason: fmt::Arguments<'_>) -> Self {
        explain::note(self, reason);
        self
    }

    /// Ends a verb: explains the error if that is wanted, and raises it.
    #[cold]
    pub fn refuse(self, verb: &str) -> c_int {
        explain::refused(verb, self);
        self.raise()
    }

    /// Stores the number in `errno` and returns it. Programs look in either place.
    #[cold]
    pub fn raise(self) -> c_int {
        // SAFETY: libc gives each thread a valid `errno`.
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
pub fn status(name: &str, verb: impl FnOnce() -> Result) -> c_int {
    verb().map_or_else(|error| error.refuse(name), |()| 0)
}

/// Runs a verb that returns an object, or null with `errno` set.
pub fn pointer<T>(name: &str, verb: impl FnOnce() -> Result<*mut T>) -> *mut T {
    verb().unwrap_or_else(|error| {
        error.refuse(name);
        ptr::null_mut()
    })
}

/// Writes a line to stderr in one piece, so that those of several threads do not mix.
pub fn complain(message: fmt::Arguments<'_>) {
    // With stderr closed there is nobody to tell.
    let _ = io::stderr().write_all(format!("ferro: {message}\n").as_bytes());
}

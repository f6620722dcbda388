// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The error of a failed verb.

use std::{borrow::Cow, fmt, io};

/// The error numbers that verbs return.
pub mod errno {
    pub use libc::{
        EACCES, EAGAIN, EBUSY, EEXIST, EFAULT, EINVAL, EIO, EISCONN, ENODEV, ENOENT, ENOMEM,
        EOPNOTSUPP, EPERM,
    };
}

/// A failed call, and its error number.
#[derive(Debug)]
pub struct Error {
    what: Cow<'static, str>,
    /// The error number, with the sign that libibverbs gave it.
    pub errno: i32,
    /// For a post, the index of `bad_wr` in the list.
    pub bad_request: Option<usize>,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(what: impl Into<Cow<'static, str>>, errno: i32) -> Self {
        Self {
            what: what.into(),
            errno,
            bad_request: None,
        }
    }

    /// For a call that has just reported its failure in `errno`.
    pub(crate) fn last(what: &'static str) -> Self {
        Self::new(what, io::Error::last_os_error().raw_os_error().unwrap_or(0))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let error = io::Error::from_raw_os_error(self.errno);
        write!(f, "{}: {error}", self.what)
    }
}

impl std::error::Error for Error {}

/// For a call that returns zero or an error number.
pub(crate) fn check(what: &'static str, code: i32) -> Result {
    match code {
        0 => Ok(()),
        errno => Err(Error::new(what, errno)),
    }
}

/// For a call that returns a negative number and sets `errno`.
pub(crate) fn check_errno(what: &'static str, code: i32) -> Result<i32> {
    if code < 0 {
        return Err(Error::last(what));
    }
    Ok(code)
}

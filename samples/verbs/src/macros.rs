// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Calls into libibverbs and librdmacm whose errors carry the function's name. The first three
//! macros need an `unsafe` block, which must justify the arguments.

/// Calls a function that returns zero or an error number.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::error::check(stringify!($name), $crate::sys::$name($($argument),*))
    };
}

/// Calls a function that returns a negative number and sets `errno`.
macro_rules! call_errno {
    ($name:ident($($argument:expr),*)) => {
        $crate::error::check_errno(stringify!($name), $crate::sys::$name($($argument),*)).map(drop)
    };
}

/// Calls a function that creates an object, and returns a `Handle` that ends it with `$destroy`.
macro_rules! adopt {
    ($name:ident($($argument:expr),*), $destroy:expr) => {
        Handle::adopt(stringify!($name), $crate::sys::$name($($argument),*), $destroy)
    };
}

/// Copies a field out of the object behind a handle.
macro_rules! field {
    ($handle:expr, $field:ident) => {{
        let object = $handle.raw();
        // SAFETY: A handle's object is live. Only leased objects are used by other threads, and the
        // one field of theirs that changes, a CQ's `cqe`, is read under its lock.
        unsafe { (*object).$field }
    }};
}

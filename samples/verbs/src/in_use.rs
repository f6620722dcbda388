// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Trying to destroy an object that is still in use, which the handles otherwise prevent.

use crate::{Cq, Error, Pd, Srq};

macro_rules! destroy_in_use {
    ($type:ty, $handle:tt, $verb:literal) => {
        impl $type {
            /// Calls the destroy verb and returns its error. If it succeeds the process aborts,
            /// since the object's users would be left with freed memory.
            pub fn destroy_in_use(&self) -> Error {
                Error::new($verb, self.$handle.destroy_expecting_error($verb))
            }
        }
    };
}

destroy_in_use!(Pd, 0, "ibv_dealloc_pd");
destroy_in_use!(Cq, handle, "ibv_destroy_cq");
destroy_in_use!(Srq, 0, "ibv_destroy_srq");

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Trying to destroy an object that others still need, which their ownership otherwise prevents.

use crate::{Cq, Error, Pd, Srq};

macro_rules! destroy_in_use {
    ($type:ty, $handle:tt, $verb:literal) => {
        impl $type {
            /// Asks for the object's destruction, and returns the refusal. Without one the process
            /// aborts, since the object's users would be left with freed memory.
            pub fn destroy_in_use(&self) -> Error {
                Error::new($verb, self.$handle.refusal($verb))
            }
        }
    };
}

destroy_in_use!(Pd, 0, "ibv_dealloc_pd");
destroy_in_use!(Cq, handle, "ibv_destroy_cq");
destroy_in_use!(Srq, 0, "ibv_destroy_srq");

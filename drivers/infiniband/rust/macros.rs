// SPDX-License-Identifier: GPL-2.0

//! Mirrors of C enums, flag sets and plain structures.

/// Declares an enum whose variants have the values of C constants.
macro_rules! c_enum {
    ($(#[$meta:meta])* pub enum $name:ident { $($variant:ident = $constant:ident,)* }) => {
        $(#[$meta])*
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $(
                #[doc = concat!("`", stringify!($constant), "`.")]
                $variant = $crate::bindings::$constant,
            )*
        }

        impl TryFrom<u32> for $name {
            type Error = kernel::error::Error;

            /// Fails with `EINVAL` for a value that has no variant.
            #[inline]
            fn try_from(raw: u32) -> kernel::error::Result<Self> {
                match raw {
                    $($crate::bindings::$constant => Ok(Self::$variant),)*
                    _ => Err(kernel::error::code::EINVAL),
                }
            }
        }
    };
}

/// Declares a set of flags with the values of C constants. Unnamed bits are kept.
macro_rules! c_flags {
    ($(#[$meta:meta])* pub struct $name:ident($repr:ty) { $($flag:ident = $constant:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name(pub $repr);

        impl $name {
            $(
                #[doc = concat!("`", stringify!($constant), "`.")]
                pub const $flag: Self = Self($crate::bindings::$constant as $repr);
            )*

            /// Whether all of `flags` are set.
            #[inline]
            pub const fn contains(self, flags: Self) -> bool {
                self.0 & flags.0 == flags.0
            }

            /// These flags less `flags`.
            #[inline]
            pub const fn without(self, flags: Self) -> Self {
                Self(self.0 & !flags.0)
            }
        }

        impl core::ops::BitOr for $name {
            type Output = Self;

            #[inline]
            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }
    };
}

/// Declares a structure of fields that have the same names and types in a C structure.
macro_rules! c_fields {
    (
        $(#[$meta:meta])*
        pub struct $name:ident: $c:ident { $($field:ident: $type:ty,)* }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name {
            $(
                #[doc = concat!("`", stringify!($c), ".", stringify!($field), "`.")]
                pub $field: $type,
            )*
        }

        #[allow(dead_code, reason = "some structures travel one way only")]
        impl $name {
            pub(crate) fn load(raw: &$crate::bindings::$c) -> Self {
                Self { $($field: raw.$field,)* }
            }

            pub(crate) fn store(&self, raw: &mut $crate::bindings::$c) {
                $(raw.$field = self.$field;)*
            }
        }
    };
}

/// Declares a borrow of an optional kind of object, which traits can name whether or not the driver
/// has a type for that kind.
macro_rules! borrowed {
    (
        $(#[$meta:meta])*
        pub struct $name:ident($c:ident): $has:ident::$data:ident in $object:ident;
    ) => {
        $(#[$meta])*
        ///
        /// # Invariants
        ///
        /// During `'a`, `header` is a live object of a device registered for `T`.
        pub struct $name<'a, T> {
            header: core::ptr::NonNull<$crate::bindings::$c>,
            /// `T`'s objects may be written through, so this must not be covariant in `T`.
            _driver: core::marker::PhantomData<&'a mut T>,
        }

        impl<T> $name<'_, T> {
            /// # Safety
            ///
            /// `header` is null, or meets the invariant for as long as the result is used.
            pub(crate) unsafe fn optional(header: *mut $crate::bindings::$c) -> Option<Self> {
                // INVARIANT: The caller vouches for the object.
                Some(Self {
                    header: core::ptr::NonNull::new(header)?,
                    _driver: core::marker::PhantomData,
                })
            }
        }

        impl<T: $has> core::ops::Deref for $name<'_, T> {
            type Target = T::$data;

            fn deref(&self) -> &Self::Target {
                // SAFETY: By the invariant the object is live and of `T`'s device, on which only
                // this module's `create` makes one.
                unsafe { $object::<T>::data(self.header.as_ptr()) }
            }
        }
    };
}

// SPDX-License-Identifier: GPL-2.0 OR MIT

//! How the ABI declares its structures, numbered choices and flag sets.

/// Declares `struct Name[size] { offset => field: type, ... }`.
///
/// The bytes after the last field become `reserved`. The size and every offset are asserted, and
/// deriving `IntoBytes` rejects padding.
macro_rules! layout {
    ($(
        $(#[doc = $doc:literal])*
        struct $name:ident[$size:expr] {
            $($(#[doc = $field_doc:literal])* $offset:literal => $field:ident: $type:ty,)*
        }
    )*) => {$(
        $(#[doc = $doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
        #[derive(zerocopy_derive::Immutable)]
        #[allow(missing_docs)]
        pub struct $name {
            $($(#[doc = $field_doc])* pub $field: $type,)*
            pub reserved: [u8; $size $(- size_of::<$type>())*],
        }

        const _: () = {
            assert!(size_of::<$name>() == $size);
            $(assert!(core::mem::offset_of!($name, $field) == $offset);)*
        };

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }

        impl $crate::Field for $name {
            fn is_clean(&self) -> bool {
                $($crate::Field::is_clean(&self.$field) &&)* self.reserved.iter().all(|&b| b == 0)
            }
        }

        impl $crate::Layout for $name {
            const DECLARATION: $crate::Declaration = $crate::Declaration {
                name: stringify!($name),
                doc: concat!($($doc),*),
                fields: &[$((stringify!($field), stringify!($type), concat!($($field_doc),*))),*],
                reserved_bytes: $size $(- size_of::<$type>())*,
            };

            fn reserved_is_zero(&self) -> bool {
                $crate::Field::is_clean(self)
            }
        }
    )*};
}

/// Declares enums that travel as integers. Structures hold the integer; `from_raw` checks it.
macro_rules! numbered {
    ($(
        $(#[$meta:meta])*
        enum $name:ident: $repr:ident {
            $($(#[$variant_meta:meta])* $variant:ident = $value:literal,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[repr($repr)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum $name {
            $($(#[$variant_meta])* $variant = $value,)*
        }

        impl $name {
            /// Every variant, in the order of declaration.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// The variant with this number, if there is one.
            #[inline]
            pub const fn from_raw(raw: $repr) -> Option<Self> {
                match raw {
                    $($value => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    )*};
}

/// Declares sets of flags that can be fields of a structure. Any bit pattern is representable.
macro_rules! flags {
    ($(
        $(#[$meta:meta])*
        struct $name:ident: $repr:ident {
            $($(#[$flag_meta:meta])* $flag:ident = $bit:literal,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
        #[derive(zerocopy_derive::Immutable)]
        pub struct $name(pub $repr);

        #[allow(missing_docs)]
        impl $name {
            $($(#[$flag_meta])* pub const $flag: Self = Self(1 << $bit);)*
            pub const NONE: Self = Self(0);
            /// Every flag that has a name.
            pub const KNOWN: Self = Self(0 $(| 1 << $bit)*);

            #[inline]
            pub const fn is_empty(self) -> bool {
                self.0 == 0
            }

            #[inline]
            pub const fn contains(self, all: Self) -> bool {
                self.0 & all.0 == all.0
            }

            #[inline]
            pub const fn intersects(self, any: Self) -> bool {
                self.0 & any.0 != 0
            }

            #[inline]
            pub const fn without(self, other: Self) -> Self {
                Self(self.0 & !other.0)
            }

            /// These flags if `condition` holds, otherwise none.
            #[inline]
            pub const fn when(self, condition: bool) -> Self {
                if condition { self } else { Self::NONE }
            }
        }

        impl core::ops::BitOr for $name {
            type Output = Self;

            #[inline]
            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }

        impl core::ops::BitOrAssign for $name {
            #[inline]
            fn bitor_assign(&mut self, other: Self) {
                self.0 |= other.0;
            }
        }

        impl core::ops::BitAnd for $name {
            type Output = Self;

            #[inline]
            fn bitand(self, other: Self) -> Self {
                Self(self.0 & other.0)
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                let names = [$((Self::$flag, stringify!($flag))),*];
                let mut separator = "";
                for (_, name) in names.iter().filter(|(flag, _)| self.contains(*flag)) {
                    write!(f, "{separator}{name}")?;
                    separator = "|";
                }
                match self.without(Self::KNOWN).0 {
                    0 if !self.is_empty() => Ok(()),
                    0 => f.write_str("none"),
                    unnamed => write!(f, "{separator}{unnamed:#x}"),
                }
            }
        }

        impl $crate::Field for $name {}
    )*};
}

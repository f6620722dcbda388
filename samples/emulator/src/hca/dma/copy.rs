// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Copying bytes, with or without a promise about their order.

#![allow(unsafe_code)]

use std::{
    ptr,
    sync::atomic::{fence, Ordering},
};

/// The widest store whose bytes become visible together.
#[cfg(target_arch = "x86_64")]
type Wide = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Wide = usize;

/// The order in which the bytes of a write become visible.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Ascending,
    Any,
}

/// # Safety
///
/// `from` must be readable and `to` writable for `bytes`. They may overlap.
#[inline]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize, order: Order) {
    // SAFETY: Each function needs `from` readable and `to` writable for `bytes`, as this one does,
    // and allows overlap. The AVX one is called only after the feature has been detected.
    unsafe {
        match order {
            Order::Ascending => forwards::<Wide>(from, to, bytes),
            #[cfg(target_arch = "x86_64")]
            Order::Any if bytes >= 1024 && is_x86_feature_detected!("avx") => {
                forwards_with_avx(from, to, bytes);
            }
            Order::Any => ptr::copy(from, to, bytes),
        }
    }
}

/// `memmove` goes backwards between equal offsets in pages, which is slower on scattered pages.
///
/// # Safety
///
/// As for [`copy`], and the processor must have AVX.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn forwards_with_avx(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: `forwards` has this function's contract for `from`, `to` and `bytes`, and any bytes
    // are a valid `__m256i`.
    unsafe { forwards::<std::arch::x86_64::__m256i>(from, to, bytes) }
}

/// Stores aligned words of the plain type `T`, and the bytes around them, in address order.
/// `memcpy` may store the end first, and `rep movsb` in any order.
///
/// # Safety
///
/// As for [`copy`].
#[inline(always)]
unsafe fn forwards<T: Copy>(from: *const u8, to: *mut u8, bytes: usize) {
    let width = size_of::<T>();
    let head = (to.addr().wrapping_neg() % width).min(bytes);
    let tail = bytes - (bytes - head) % width;
    // SAFETY: The three ranges partition `0..bytes`, for which the caller guarantees both pointers.
    // `head` aligns the middle one in `to`, and `tail` makes it a whole number of words.
    unsafe {
        words::<u8>(from, to, head);
        words::<T>(
            from.add(head).cast(),
            to.add(head).cast(),
            (tail - head) / width,
        );
        words::<u8>(from.add(tail), to.add(tail), bytes - tail);
    }
}

/// # Safety
///
/// `from` must be readable, and `to` writable and aligned, for `count` of the plain type `T`.
#[inline(always)]
unsafe fn words<T: Copy>(from: *const T, to: *mut T, count: usize) {
    // The compiler unrolls no loop that has a fence in it.
    const BATCH: usize = 4;
    let batched = count - count % BATCH;
    // SAFETY: Every index is below `count`, since `batched` is a multiple of `BATCH` and at most
    // `count`. The reads are unaligned ones, and the caller guarantees that `to` is aligned.
    unsafe {
        for first in (0..batched).step_by(BATCH) {
            let batch = from.add(first).cast::<[T; BATCH]>().read_unaligned();
            store(to.add(first), batch[0]);
            store(to.add(first + 1), batch[1]);
            store(to.add(first + 2), batch[2]);
            store(to.add(first + 3), batch[3]);
        }
        for index in batched..count {
            store(to.add(index), from.add(index).read_unaligned());
        }
    }
}

/// # Safety
///
/// `to` must be writable and aligned.
#[inline(always)]
unsafe fn store<T>(to: *mut T, word: T) {
    // Orders each store after the last. On x86 it takes no instruction.
    fence(Ordering::Release);
    // SAFETY: `write_volatile` needs `to` writable and aligned, which is this function's contract.
    unsafe { to.write_volatile(word) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_length_is_copied_exactly_at_any_alignment() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut from = [0; 2200];
        random.fill(&mut from);
        for _ in 0..5000 {
            let (skip, start, bytes) =
                (random.usize(..64), random.usize(..64), random.usize(..2100));
            let order = [Order::Ascending, Order::Any][random.usize(..2)];
            let (mut to, mut expected) = ([0; 2200], [0; 2200]);
            expected[start..][..bytes].copy_from_slice(&from[skip..][..bytes]);
            // SAFETY: The slicing above has checked that both arrays have `bytes` from these
            // offsets.
            unsafe {
                copy(
                    from[skip..].as_ptr(),
                    to[start..].as_mut_ptr(),
                    bytes,
                    order,
                )
            };
            assert_eq!(to, expected, "{skip} {start} {bytes} {order:?}");
        }
    }
}

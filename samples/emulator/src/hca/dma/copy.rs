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

/// Where the next copy reads and writes. It is only a hint, so any addresses will do.
pub(super) type Next = [*const u8; 2];

/// Memory is prefetched this far ahead, since the processor cannot guess where the next page is.
const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;

/// # Safety
///
/// `from` must be readable and `to` writable for `bytes`. They may overlap.
#[inline(always)]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize, order: Order, next: Next) {
    // SAFETY: Each function needs `from` readable and `to` writable for `bytes`, as this one does,
    // and allows overlap. The AVX one is called only after the feature has been detected.
    unsafe {
        match order {
            Order::Ascending => forwards::<Wide>(from, to, bytes, next),
            #[cfg(target_arch = "x86_64")]
            Order::Any if bytes >= 1024 && is_x86_feature_detected!("avx") => {
                forwards_with_avx(from, to, bytes, next);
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
unsafe fn forwards_with_avx(from: *const u8, to: *mut u8, bytes: usize, next: Next) {
    // SAFETY: `forwards` has this function's contract for `from`, `to` and `bytes`, and any bytes
    // are a valid `__m256i`.
    unsafe { forwards::<std::arch::x86_64::__m256i>(from, to, bytes, next) }
}

/// Stores aligned words of the plain type `T`, and the bytes around them, in address order.
/// `memcpy` may store the end first, and `rep movsb` in any order.
///
/// # Safety
///
/// As for [`copy`].
#[inline(always)]
unsafe fn forwards<T: Copy>(from: *const u8, to: *mut u8, bytes: usize, next: Next) {
    let width = size_of::<T>();
    if bytes == PAGE && to.addr() % width == 0 {
        // SAFETY: The caller guarantees both pointers for these bytes, and `to` is aligned.
        return unsafe { words::<T>(from.cast(), to.cast(), PAGE / width, Some(next)) };
    }
    let head = (to.addr().wrapping_neg() % width).min(bytes);
    let tail = bytes - (bytes - head) % width;
    let last_page = tail.saturating_sub(PAGE).max(head);
    let further = [from, to].map(|start| start.wrapping_add(head + PAGE));
    // SAFETY: The four ranges partition `0..bytes`, for which the caller guarantees both pointers.
    // `head` aligns the second in `to`, and the middle two have a whole number of words each.
    unsafe {
        words::<u8>(from, to, head, None);
        for (start, end, ahead) in [(head, last_page, further), (last_page, tail, next)] {
            let count = (end - start) / width;
            words::<T>(
                from.add(start).cast(),
                to.add(start).cast(),
                count,
                Some(ahead),
            );
        }
        words::<u8>(from.add(tail), to.add(tail), bytes - tail, None);
    }
}

/// Meanwhile it prefetches as many bytes at `ahead`.
///
/// # Safety
///
/// `from` must be readable, and `to` writable and aligned, for `count` of the plain type `T`.
#[inline(always)]
unsafe fn words<T: Copy>(from: *const T, to: *mut T, count: usize, ahead: Option<Next>) {
    // The compiler unrolls no loop that has a fence in it.
    const BATCH: usize = 8;
    let batched = count - count % BATCH;
    // SAFETY: Every index is below `count`, since `batched` is a multiple of `BATCH` and at most
    // `count`. The reads are unaligned ones, and the caller guarantees that `to` is aligned.
    unsafe {
        for first in (0..batched).step_by(BATCH) {
            for line in (0..size_of::<[T; BATCH]>()).step_by(CACHE_LINE) {
                let offset = first * size_of::<T>() + line;
                (ahead.iter().flatten()).for_each(|start| prefetch(start.wrapping_add(offset)));
            }
            let batch = from.add(first).cast::<[T; BATCH]>().read_unaligned();
            store(to.add(first), batch[0]);
            store(to.add(first + 1), batch[1]);
            store(to.add(first + 2), batch[2]);
            store(to.add(first + 3), batch[3]);
            store(to.add(first + 4), batch[4]);
            store(to.add(first + 5), batch[5]);
            store(to.add(first + 6), batch[6]);
            store(to.add(first + 7), batch[7]);
        }
        for index in batched..count {
            store(to.add(index), from.add(index).read_unaligned());
        }
    }
}

#[inline(always)]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: Every x86-64 processor has the instruction, and it faults at no address.
    unsafe {
        use std::arch::x86_64::{_mm_prefetch, _MM_HINT_T0};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    _ = address;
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
        let mut from = [0; 9100];
        random.fill(&mut from);
        for _ in 0..5000 {
            let (skip, start) = (random.usize(..64), random.usize(..64));
            // Short copies and whole pages each have a path of their own.
            let bytes = [random.usize(..2100), random.usize(..9000), PAGE][random.usize(..3)];
            let order = [Order::Ascending, Order::Any][random.usize(..2)];
            let (mut to, mut expected) = ([0; 9100], [0; 9100]);
            expected[start..][..bytes].copy_from_slice(&from[skip..][..bytes]);
            // SAFETY: The slicing above has checked that both arrays have `bytes` from these
            // offsets.
            unsafe {
                copy(
                    from[skip..].as_ptr(),
                    to[start..].as_mut_ptr(),
                    bytes,
                    order,
                    [ptr::null(); 2],
                )
            };
            assert_eq!(to, expected, "{skip} {start} {bytes} {order:?}");
        }
    }
}

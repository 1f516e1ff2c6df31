//! Copying by the processor, where the C library's `memcpy` is not the fastest way.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__cpuid, __m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
use std::sync::LazyLock;

/// Below this, `memcpy` uses plain vector moves. Between two of AMD's cores those stay faster for a few KiB more.
const LONG: usize = 2048;
/// Below this, waiting for writes to reach memory costs more than bypassing the caches saves.
const WORTH_BYPASSING: usize = 12 << 10;
const PAST_ANY_CACHE: u64 = 32 << 20;
/// Of the usual processor. Only speed depends on these two.
pub(crate) const PAGE: u64 = 4096;
pub(crate) const LINE: u64 = 64;

/// What asks for this was measured to help on AMD's cores only.
static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    return __cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
    #[cfg(not(target_arch = "x86_64"))]
    false
});

/// Whether `rep movsb` would crawl, in `memcpy` and in the kernel alike. On Zen 3 it is up to twenty times slower
/// when the destination lies 1 to 31 bytes further into its page than the source, as two results of `malloc` often do.
#[inline]
pub(crate) fn would_crawl(from: u64, to: u64, length: u64) -> bool {
    length >= LONG as u64 && (1..32).contains(&(to.wrapping_sub(from) % PAGE)) && *IS_AMD
}

/// # Safety
///
/// As for `ptr::copy_nonoverlapping`.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for both ranges, and each branch stays within them.
    unsafe {
        if (8..=16).contains(&length) {
            // Calling `memcpy` would cost several times as much.
            let (first, last) = (from.cast::<u64>(), from.add(length - 8).cast::<u64>());
            to.cast::<u64>().write_unaligned(first.read_unaligned());
            to.add(length - 8).cast::<u64>().write_unaligned(last.read_unaligned());
        } else if length >= LONG
            && (length < WORTH_BYPASSING || would_crawl(from as u64, to as u64, length as u64))
            && *IS_AMD
        {
            copy_in_short_pieces(from, to, length);
        } else {
            from.copy_to_nonoverlapping(to, length);
        }
    }
}

/// # Safety
///
/// As for `copy`.
#[inline(never)]
unsafe fn copy_in_short_pieces(from: *const u8, to: *mut u8, length: usize) {
    for done in (0..length).step_by(LONG / 2) {
        // SAFETY: the piece is within the ranges that the caller vouches for. The compiler must not rejoin them.
        unsafe { from.add(done).copy_to(to.add(done), std::hint::black_box(LONG / 2).min(length - done)) };
    }
}

/// Copies into memory that another core has read before, and will read next. Taking its lines back from a core on
/// another die is twice as slow as writing past the caches.
///
/// # Safety
///
/// As for `ptr::copy_nonoverlapping`.
#[inline(always)]
pub(crate) unsafe fn hand_over(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        if length >= WORTH_BYPASSING && *IS_AMD {
            copy_away(from, to, length)
        } else {
            copy(from, to, length)
        }
    }
}

/// Copies a part of something that may be too large for any cache.
///
/// # Safety
///
/// As for `ptr::copy_nonoverlapping`.
pub(crate) unsafe fn copy_part_of(whole: u64, from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for the ranges.
    unsafe { if whole >= PAST_ANY_CACHE { copy_away(from, to, length) } else { copy(from, to, length) } }
}

/// Copies to memory that this core will not read soon, which spares fetching it first.
///
/// # Safety
///
/// As for `ptr::copy_nonoverlapping`.
pub(crate) unsafe fn copy_away(from: *const u8, to: *mut u8, length: usize) {
    #[cfg(target_arch = "x86_64")]
    if length >= WORTH_BYPASSING {
        // SAFETY: the caller vouches for the ranges.
        return unsafe { copy_past_caches(from, to, length) };
    }
    // SAFETY: as above.
    unsafe { copy(from, to, length) }
}

/// # Safety
///
/// As for `copy`, and of at least a line.
#[cfg(target_arch = "x86_64")]
#[inline(never)]
unsafe fn copy_past_caches(from: *const u8, to: *mut u8, length: usize) {
    let line_size = LINE as usize;
    let head = to.align_offset(line_size);
    let tail = head + (length - head) / line_size * line_size;
    // SAFETY: the three parts cover the ranges that the caller vouches for, and the middle one is aligned. The
    // fence orders its stores before whatever announces them.
    unsafe {
        for line in (head..tail).step_by(line_size) {
            let (from, to) = (from.add(line).cast::<__m128i>(), to.add(line).cast::<__m128i>());
            (0..line_size / 16)
                .for_each(|word| _mm_stream_si128(to.add(word), _mm_loadu_si128(from.add(word))));
        }
        from.copy_to_nonoverlapping(to, head);
        from.add(tail).copy_to_nonoverlapping(to.add(tail), length - tail);
        _mm_sfence();
    }
}

/// Starts to fetch a line that is about to be written.
#[inline]
pub(crate) fn prefetch_for_writing(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, preserves_flags, readonly))
    };
}

/// Starts to fetch a line that is about to be read.
#[inline]
pub(crate) fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast())
    };
}

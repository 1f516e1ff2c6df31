//! Copies by the CPU.
//!
//! A region's bytes may be read and written by several threads and processes at once. In Rust that would be a data
//! race, so every copy here is made in assembly, and the worst that a race can do is to mix old bytes with new.

use std::arch::asm;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__cpuid, _mm_sfence};
use std::sync::LazyLock;

/// Below this size, `memcpy` uses plain vector moves and not `rep movsb`. Between two AMD cores, those stay faster for
/// a few KiB more.
const LONG: usize = 2048;
/// Below this size, waiting for non-temporal stores to reach memory costs more than bypassing the caches saves.
const WORTH_BYPASSING: usize = 12 << 10;
pub(crate) const LARGER_THAN_ANY_CACHE: u64 = 32 << 20;
/// The usual sizes of a page and a cache line. If they are wrong for a processor, only speed suffers.
pub(crate) const PAGE: u64 = 4096;
pub(crate) const LINE: u64 = 64;

/// Guards the tunings that were measured to help only on AMD cores.
static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    return __cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
    #[cfg(not(target_arch = "x86_64"))]
    false
});

/// Zen 5 has no slow case of `rep movsb`, and working around one there halves the speed of `process_vm_*`.
static IS_AMD_BEFORE_ZEN_5: LazyLock<bool> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    return *IS_AMD && is_before_zen_5(__cpuid(1).eax);
    #[cfg(not(target_arch = "x86_64"))]
    false
});

/// Decodes the family from an AMD processor's CPUID signature.
#[cfg(target_arch = "x86_64")]
fn is_before_zen_5(signature: u32) -> bool {
    const ZEN_5_FAMILY: u32 = 0x1a;
    let (base_family, extended_family) = ((signature >> 8) & 0xf, (signature >> 20) & 0xff);
    base_family + extended_family < ZEN_5_FAMILY
}

/// True if `rep movsb` would be slow, in `memcpy` and in the kernel alike. On Zen 3 it is up to twenty times slower
/// when the destination lies 1 to 31 bytes further into its page than the source, as two results of `malloc` often do.
#[inline]
pub(crate) fn is_movsb_slow(from: u64, to: u64, length: u64) -> bool {
    length >= LONG as u64 && (1..32).contains(&(to.wrapping_sub(from) % PAGE)) && *IS_AMD_BEFORE_ZEN_5
}

/// `memmove`, called from assembly. The compiler must assume that assembly does nothing undefined, so to it this is a
/// copy by relaxed atomic bytes.
///
/// # Safety
///
/// Both ranges must be mapped, and no reference may cover the destination.
#[inline(always)]
pub(crate) unsafe fn copy_overlapping(from: *const u8, to: *mut u8, length: usize) {
    let memmove: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: each branch follows its C calling convention, and the caller vouches for the ranges.
    unsafe {
        std::cfg_select! {
            target_arch = "x86_64" => {
                asm!("call {}", in(reg) memmove, in("rdi") to, in("rsi") from, in("rdx") length, clobber_abi("C"));
            }
            target_arch = "aarch64" => {
                asm!("blr {}", in(reg) memmove, in("x0") to, in("x1") from, in("x2") length, clobber_abi("C"));
            }
            _ => {
                std::hint::black_box(memmove)(to.cast(), from.cast(), length);
            }
        }
    }
}

/// # Safety
///
/// As for `copy_overlapping`, and the ranges must not overlap.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for both ranges, and each branch stays within them.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if (8..=16).contains(&length) {
            // Two words that may overlap. Calling `memmove` would cost several times as much.
            return asm!(
                "mov {first}, [{from}]",
                "mov {last}, [{from} + {length} - 8]",
                "mov [{to}], {first}",
                "mov [{to} + {length} - 8], {last}",
                from = in(reg) from, to = in(reg) to, length = in(reg) length,
                first = out(reg) _, last = out(reg) _,
                options(nostack, preserves_flags),
            );
        }
        if length >= LONG
            && (length < WORTH_BYPASSING || is_movsb_slow(from as u64, to as u64, length as u64))
            && *IS_AMD
        {
            copy_in_short_pieces(from, to, length);
        } else {
            copy_overlapping(from, to, length);
        }
    }
}

/// Copies in pieces short enough that `memmove` uses vector moves, not `rep movsb`.
///
/// # Safety
///
/// As for `copy`.
#[inline(never)]
unsafe fn copy_in_short_pieces(from: *const u8, to: *mut u8, length: usize) {
    for done in (0..length).step_by(LONG / 2) {
        // SAFETY: the piece is within the ranges that the caller vouches for.
        unsafe { copy_overlapping(from.add(done), to.add(done), (LONG / 2).min(length - done)) };
    }
}

/// Copies into memory that another core has read before, and will read next. A long copy on AMD bypasses the caches,
/// because taking the lines back from a core on another die is twice as slow.
///
/// # Safety
///
/// As for `copy`.
#[inline(always)]
pub(crate) unsafe fn copy_for_other_core(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        if length >= WORTH_BYPASSING && *IS_AMD {
            copy_past_caches(from, to, length)
        } else {
            copy(from, to, length)
        }
    }
}

/// Copies one part of a transfer of `whole` bytes, bypassing the caches if the transfer is too large for any of them.
///
/// # Safety
///
/// As for `copy`.
pub(crate) unsafe fn copy_part_of(whole: u64, from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        if whole >= LARGER_THAN_ANY_CACHE {
            copy_past_caches(from, to, length)
        } else {
            copy(from, to, length)
        }
    }
}

/// Copies with non-temporal stores, which saves fetching the destination first. For memory that this core will not read
/// soon.
///
/// # Safety
///
/// As for `copy`.
#[inline(never)]
unsafe fn copy_past_caches(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        if length >= WORTH_BYPASSING { Streaming.copy(from, to, length) } else { copy(from, to, length) }
    }
}

/// A series of copies with non-temporal stores. Dropping it waits for them to reach memory, so that they come before
/// whatever announces them. Short copies gain only if they share that wait.
pub(crate) struct Streaming;

impl Streaming {
    /// # Safety
    ///
    /// As for `copy`, and nothing may read the destination until this thread has dropped `self`.
    #[inline]
    pub(crate) unsafe fn copy(&self, from: *const u8, to: *mut u8, length: usize) {
        #[cfg(target_arch = "x86_64")]
        if length >= LINE as usize {
            let line_size = LINE as usize;
            let head = to.align_offset(line_size);
            let tail = head + (length - head) / line_size * line_size;
            // SAFETY: the three parts cover the ranges that the caller vouches for, and the middle one is whole, aligned
            // lines. `drop` fences them.
            return unsafe {
                for line in (head..tail).step_by(line_size) {
                    stream_line(from.add(line), to.add(line));
                }
                for part in [0..head, tail..length].into_iter().filter(|part| !part.is_empty()) {
                    copy_overlapping(from.add(part.start), to.add(part.start), part.len());
                }
            };
        }
        // SAFETY: the caller vouches for the ranges.
        unsafe { copy(from, to, length) }
    }
}

impl Drop for Streaming {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has the instruction.
        unsafe {
            _mm_sfence()
        };
    }
}

/// Copies one cache line with non-temporal stores.
///
/// # Safety
///
/// As for `copy`. The destination must be aligned to a line, and `sfence` must follow.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn stream_line(from: *const u8, to: *mut u8) {
    // SAFETY: the caller vouches for both lines.
    unsafe {
        asm!(
            ".irp offset, 0, 16, 32, 48",
            "movdqu {vector}, [{from} + \\offset]",
            "movntdq [{to} + \\offset], {vector}",
            ".endr",
            from = in(reg) from, to = in(reg) to, vector = out(xmm_reg) _,
            options(nostack, preserves_flags),
        )
    };
}

/// Starts to fetch a line that is about to be written.
#[inline]
pub(crate) fn prefetch_for_writing(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and never faults.
    unsafe {
        asm!("prefetchw [{}]", in(reg) _address, options(nostack, preserves_flags, readonly))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn only_processors_before_zen_5_avoid_rep_movsb() {
        let (milan, genoa, turin) = (0x00a0_0f11, 0x00a1_0f11, 0x00b0_0f21);
        assert_eq!([milan, genoa, turin].map(is_before_zen_5), [true, true, false]);
    }

    #[test]
    fn a_streaming_copy_writes_its_range_alone_at_any_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for offset in 0..LINE as usize {
            for length in [0, 1, 63, 64, 65, 127, 128, 255] {
                let (mut actual, mut expected) = ([0; 400], [0; 400]);
                // SAFETY: both ranges are within their arrays.
                unsafe { Streaming.copy(source.as_ptr(), actual.as_mut_ptr().add(offset), length) };
                expected[offset..][..length].copy_from_slice(&source[..length]);
                assert_eq!(actual, expected, "{length} bytes at {offset}");
            }
        }
    }
}

//! Casting and transposing a row of elements by the CPU.
//!
//! As in `sys::copy`, a region's bytes are touched only by assembly or by atomic accesses. So the arithmetic is done on a
//! copy, a chunk at a time, which also lets the compiler vectorise it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::gather::ByteCopy;
use crate::protocol::matrices::{Element, Elements};
use crate::sys::copy::copy_overlapping;
use crate::sys::with_wide_vectors;

/// This many elements stay in the first-level cache in all their forms.
const CHUNK: usize = 1024;
/// The bf16 NaN to which PyTorch's scalar code rounds every NaN.
const BF16_NAN: u32 = 0x7fc0;

/// What is done to the elements of a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Conversion {
    pub(super) from: Elements,
    pub(super) to: Elements,
}

impl Conversion {
    /// `None` if copying the bytes does it.
    pub(super) fn between(from: Elements, to: Elements) -> Option<Self> {
        (from != to || from != Elements::contiguous(from.kind)).then_some(Self { from, to })
    }

    /// How many elements a run of this many wire bytes has.
    pub(super) fn count(self, wire_bytes: u64) -> u64 {
        wire_bytes / self.wire_size()
    }

    pub(super) fn wire_size(self) -> u64 {
        self.from.kind.size().min(self.to.kind.size())
    }
}

/// Room for one chunk in each of its forms.
pub(super) struct Converter {
    wide: [f32; CHUNK],
    narrow: [u16; CHUNK],
    /// Where the previous run's source started. Rows are evenly spaced, so this predicts the next one.
    previous_source: u64,
}

impl Converter {
    pub(super) fn new() -> Self {
        Self { wide: [0.0; CHUNK], narrow: [0; CHUNK], previous_source: 0 }
    }

    /// # Safety
    ///
    /// Every element on both sides must be mapped and aligned, and no reference may cover the destination's.
    pub(super) unsafe fn convert(&mut self, Conversion { from, to }: Conversion, run: ByteCopy) {
        let count = Conversion { from, to }.count(run.length);
        if from.kind == to.kind {
            // SAFETY: the caller vouches for the elements.
            return unsafe {
                move_elements(from.kind.size(), [run.from, run.to], [from.step, to.step], count)
            };
        }
        let is_f32_to_bf16 = [from, to] == [Element::F32, Element::Bf16].map(Elements::contiguous);
        let row_stride = run.from.wrapping_sub(std::mem::replace(&mut self.previous_source, run.from));
        let done = if is_f32_to_bf16 {
            // SAFETY: the caller vouches for the elements.
            unsafe { narrow_in_registers(run.from, run.to, count, row_stride) }
        } else {
            0
        };
        for first in (done..count).step_by(CHUNK) {
            let length = CHUNK.min((count - first) as usize);
            // SAFETY: these are some of the elements that the caller vouches for.
            unsafe {
                self.load(from, run.from + first * from.step, length);
                self.store(to, run.to + first * to.step, length);
            }
        }
    }

    /// The address of the array that holds elements of this kind as they are in memory.
    fn array_for(&mut self, kind: Element) -> u64 {
        if kind == Element::F32 { self.wide.as_mut_ptr() as u64 } else { self.narrow.as_mut_ptr() as u64 }
    }

    /// Reads elements into `wide`, which loses nothing.
    ///
    /// # Safety
    ///
    /// As for `convert`.
    unsafe fn load(&mut self, Elements { kind, step }: Elements, address: u64, count: usize) {
        // SAFETY: the array has room for a chunk, and the caller vouches for the elements.
        unsafe {
            move_elements(kind.size(), [address, self.array_for(kind)], [step, kind.size()], count as u64)
        };
        let (wide, narrow) = (&mut self.wide[..count], &self.narrow[..count]);
        match kind {
            Element::F16 => narrow.reinterpret_cast::<f16>().convert_to_f32_slice(wide),
            Element::Bf16 => with_wide_vectors(|| {
                for (wide, &narrow) in wide.iter_mut().zip(narrow) {
                    *wide = f32::from_bits(u32::from(narrow) << 16);
                }
            }),
            _ => {}
        }
    }

    /// Writes elements from `wide`, rounded to the nearest and ties to even.
    ///
    /// # Safety
    ///
    /// As for `convert`.
    unsafe fn store(&mut self, Elements { kind, step }: Elements, address: u64, count: usize) {
        let (wide, narrow) = (&self.wide[..count], &mut self.narrow[..count]);
        match kind {
            Element::F16 => narrow.reinterpret_cast_mut::<f16>().convert_from_f32_slice(wide),
            Element::Bf16 => with_wide_vectors(|| {
                for (narrow, &wide) in narrow.iter_mut().zip(wide) {
                    *narrow = round_to_bf16(wide);
                }
            }),
            _ => {}
        }
        // SAFETY: the array holds a chunk, and the caller vouches for the elements.
        unsafe {
            move_elements(kind.size(), [self.array_for(kind), address], [kind.size(), step], count as u64)
        };
    }
}

/// Casts contiguous fp32 to bf16, as most weight syncs do, in one pass. Returns how many of the first elements it has cast,
/// which is none on a processor without AVX2. `row_stride` is a guess at how far on the next source lies, for prefetching.
///
/// # Safety
///
/// As for `Converter::convert`.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
unsafe fn narrow_in_registers(from: u64, to: u64, count: u64, row_stride: u64) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has the feature, and the caller vouches for the elements.
        return unsafe { avx2::f32_to_bf16(from, to, count, row_stride) };
    }
    0
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::asm;
    use std::arch::x86_64::*;

    use crate::sys::copy::{PAGE, prefetch};

    /// The elements in one cache line of the source.
    const STEP: u64 = 16;
    /// A long run is read at this many places at once. One core reads memory about 50% faster that way, because the
    /// processor prefetches for each place.
    const STREAMS: u64 = 4;
    /// From this many elements on, each stream has a few pages of its own.
    const LONG_RUN: u64 = STREAMS * PAGE;
    /// Each stream is also prefetched this many bytes ahead, because the processor stops at the end of a page.
    const PREFETCH_DISTANCE: u64 = 1024;

    /// See `narrow_in_registers`.
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn f32_to_bf16(from: u64, to: u64, count: u64, row_stride: u64) -> u64 {
        let cast_step = |step: u64, ahead: u64| {
            let (from, to) = (from + step * STEP * 4, to + step * STEP * 2);
            prefetch(from.wrapping_add(ahead) as *const u8);
            // SAFETY: the caller vouches for the elements of every whole step.
            unsafe { cast_line(from, to) };
        };
        let steps_each = if count >= LONG_RUN { count / STEP / STREAMS } else { 0 };
        for step in 0..steps_each {
            for stream in 0..STREAMS {
                cast_step(stream * steps_each + step, PREFETCH_DISTANCE);
            }
        }
        for step in STREAMS * steps_each..count / STEP {
            cast_step(step, row_stride);
        }
        count - count % STEP
    }

    /// # Safety
    ///
    /// As for `Converter::convert`, of `STEP` elements.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn cast_line(from: u64, to: u64) {
        let (low, high);
        // SAFETY: the caller vouches for the source.
        unsafe {
            asm!(
                "vmovdqu {low}, [{from}]",
                "vmovdqu {high}, [{from} + 32]",
                from = in(reg) from, low = out(ymm_reg) low, high = out(ymm_reg) high,
                options(nostack, preserves_flags, readonly),
            );
        }
        // Packing interleaves the halves of its operands, and the permutation undoes that.
        let narrow = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(round(low), round(high)));
        // SAFETY: the caller vouches for the destination.
        unsafe {
            asm!("vmovdqu [{to}], {narrow}", to = in(reg) to, narrow = in(ymm_reg) narrow, options(nostack, preserves_flags));
        }
    }

    /// `round_to_bf16` of eight values, each of which stays in its 32 bits.
    #[target_feature(enable = "avx2")]
    fn round(bits: __m256i) -> __m256i {
        let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        let biased = _mm256_add_epi32(bits, _mm256_add_epi32(is_odd, _mm256_set1_epi32(0x7fff)));
        let values = _mm256_castsi256_ps(bits);
        let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(values, values));
        _mm256_blendv_epi8(_mm256_srli_epi32::<16>(biased), _mm256_set1_epi32(super::BF16_NAN as i32), is_nan)
    }
}

/// Unlike that of the `half` crate, this has no branch, and so is vectorised.
#[inline(always)]
fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
    (if value.is_nan() { BF16_NAN } else { rounded }) as u16
}

/// Copies elements of 1, 2, 4 or 8 bytes unchanged. Each pair is the source's and then the destination's.
///
/// # Safety
///
/// As for `Converter::convert`.
unsafe fn move_elements(size: u64, [from, to]: [u64; 2], steps: [u64; 2], count: u64) {
    macro_rules! move_each {
        ($atomic:ty) => {
            for index in 0..count {
                let [from, to] = [from + index * steps[0], to + index * steps[1]];
                <$atomic>::from_ptr(to as _).store(<$atomic>::from_ptr(from as _).load(Relaxed), Relaxed);
            }
        };
    }
    // SAFETY: the caller vouches for the elements. A relaxed load of up to 8 bytes also works on read-only pages.
    unsafe {
        match size {
            _ if steps == [size; 2] => copy_overlapping(from as _, to as _, (count * size) as usize),
            1 => move_each!(AtomicU8),
            2 => move_each!(AtomicU16),
            4 => move_each!(AtomicU32),
            _ => move_each!(AtomicU64),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_to_bf16_agrees_with_the_half_crate() {
        let below_and_above_ties = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
        for bits in (0..=0xffff).flat_map(|high| below_and_above_ties.map(|low| high << 16 | low)) {
            let value = f32::from_bits(bits);
            let expected =
                if value.is_nan() { BF16_NAN as u16 } else { half::bf16::from_f32(value).to_bits() };
            assert_eq!(round_to_bf16(value), expected, "{bits:#x}");
        }
    }
}

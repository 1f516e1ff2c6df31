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
/// The NaN that PyTorch's scalar code rounds every other to.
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
}

impl Converter {
    pub(super) fn new() -> Self {
        Self { wide: [0.0; CHUNK], narrow: [0; CHUNK] }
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
        for first in (0..count).step_by(CHUNK) {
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

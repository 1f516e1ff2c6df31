//! memferry's kernels, whose own C source `kernel.c` runs on the CPU.

use std::ffi::{CStr, c_void};

use crate::memory::{Accessor, AddressSpace};

/// The `Launch` of `kernel.c`.
#[repr(C)]
struct Launch {
    arguments: *const u64,
    thread_blocks: u64,
    translate: unsafe extern "C" fn(*const c_void, u64, u64) -> *mut u8,
    memory: *const c_void,
}

unsafe extern "C" {
    fn simulate_copy(launch: &Launch) -> i32;
    fn simulate_copy_spans(launch: &Launch) -> i32;
    fn simulate_convert(launch: &Launch) -> i32;
    fn simulate_sum(launch: &Launch) -> i32;
    fn simulate_narrow_ids(launch: &Launch) -> i32;
    fn simulate_check_indirect(launch: &Launch) -> i32;
    fn simulate_copy_indirect(launch: &Launch) -> i32;
}

pub(crate) struct Kernel {
    pub(crate) name: &'static CStr,
    /// The size of each parameter, in 64-bit words.
    parameters: &'static [usize],
    simulate: unsafe extern "C" fn(&Launch) -> i32,
}

/// The sizes of the kernels' C structs `Spans` and `IndirectCopy`, in 64-bit words.
const SPANS: usize = 3 * 64;
const INDIRECT_COPY: usize = 9 + 2 * 6;

pub(crate) static KERNELS: [Kernel; 7] = [
    Kernel { name: c"memferry_copy", parameters: &[1; 4], simulate: simulate_copy },
    Kernel { name: c"memferry_copy_spans", parameters: &[SPANS, 1, 1], simulate: simulate_copy_spans },
    Kernel { name: c"memferry_convert", parameters: &[1; 3], simulate: simulate_convert },
    Kernel { name: c"memferry_sum", parameters: &[1; 6], simulate: simulate_sum },
    Kernel { name: c"memferry_narrow_ids", parameters: &[1; 5], simulate: simulate_narrow_ids },
    Kernel {
        name: c"memferry_check_indirect",
        parameters: &[INDIRECT_COPY],
        simulate: simulate_check_indirect,
    },
    Kernel {
        name: c"memferry_copy_indirect",
        parameters: &[INDIRECT_COPY],
        simulate: simulate_copy_indirect,
    },
];

/// A kernel with the arguments that it was launched with.
#[derive(Clone)]
pub(crate) struct KernelCall {
    kernel: &'static Kernel,
    arguments: Vec<u64>,
    thread_blocks: u32,
}

impl KernelCall {
    /// Copies the arguments, as the real driver does, because the kernel runs after the launch has returned.
    ///
    /// # Safety
    ///
    /// `parameters` must have the address of each of the kernel's arguments.
    pub(crate) unsafe fn new(
        kernel: &'static Kernel,
        parameters: *const *const u64,
        thread_blocks: u32,
    ) -> Self {
        // SAFETY: the caller vouches for the parameters.
        let words = |(index, &size)| unsafe { std::slice::from_raw_parts(*parameters.add(index), size) };
        let arguments = kernel.parameters.iter().enumerate().flat_map(words).copied().collect();
        Self { kernel, arguments, thread_blocks }
    }

    /// Returns false if the kernel faults.
    pub(crate) fn run(&self, memory: &AddressSpace, accessor: Accessor) -> bool {
        let view = (memory, accessor);
        let launch = Launch {
            arguments: self.arguments.as_ptr(),
            thread_blocks: self.thread_blocks.into(),
            translate,
            memory: (&raw const view).cast(),
        };
        // SAFETY: the arguments are the kernel's, and it reaches memory only through `translate`.
        unsafe { (self.kernel.simulate)(&launch) == 1 }
    }
}

unsafe extern "C" fn translate(view: *const c_void, address: u64, length: u64) -> *mut u8 {
    // SAFETY: `kernel.c` passes back the pair that `run` gave it.
    let (memory, accessor) = unsafe { *view.cast::<(&AddressSpace, Accessor)>() };
    memory.translate(address, length, accessor).unwrap_or_default()
}

/// Widens a half-precision float for `matrices.h`, which on a GPU does that with one instruction.
#[unsafe(no_mangle)]
extern "C" fn f16_to_f32(bits: u16) -> u32 {
    half::f16::from_bits(bits).to_f32().to_bits()
}

/// Rounds a float to half precision for `matrices.h`, which on a GPU does that with one instruction.
#[unsafe(no_mangle)]
extern "C" fn f32_to_f16(bits: u32) -> u16 {
    half::f16::from_f32(f32::from_bits(bits)).to_bits()
}

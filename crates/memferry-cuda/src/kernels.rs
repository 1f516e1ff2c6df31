//! The kernels of `kernel/copy.cu`: loading them, and launching one.

use std::ffi::{CStr, c_void};
use std::ptr;

use crate::driver::Handle;
use crate::{Driver, Result};

const PTX: &str = concat!(include_str!("../kernel/copy.ptx"), "\0");

/// The launch bound of the kernels that copy. A block of this many threads has a multiprocessor to itself.
const MAX_BLOCK_THREADS: u64 = 1024;
const WARP_THREADS: u64 = 32;

/// The entry points, as loaded into one context.
#[derive(Clone, Copy)]
pub(crate) struct Kernels {
    pub(crate) table: Handle,
    pub(crate) spans: Handle,
    pub(crate) convert: Handle,
    pub(crate) sum: Handle,
    pub(crate) narrow_ids: Handle,
    pub(crate) check_indirect: Handle,
    pub(crate) copy_indirect: Handle,
}

impl Kernels {
    /// Loads the module into the current context. Looking each function up loads it too, even under lazy loading.
    pub(crate) fn load(driver: &Driver) -> Result<Self> {
        let mut module = 0;
        // SAFETY: the PTX ends in NUL, and `module` is writable.
        unsafe { driver.cuModuleLoadData(&mut module, PTX.as_ptr().cast())? };
        let function = |name: &CStr| {
            let mut function = 0;
            // SAFETY: the module is loaded, and `function` is writable.
            unsafe { driver.cuModuleGetFunction(&mut function, module, name.as_ptr()) }.map(|()| function)
        };
        Ok(Self {
            table: function(c"memferry_copy")?,
            spans: function(c"memferry_copy_spans")?,
            convert: function(c"memferry_convert")?,
            sum: function(c"memferry_sum")?,
            narrow_ids: function(c"memferry_narrow_ids")?,
            check_indirect: function(c"memferry_check_indirect")?,
            copy_indirect: function(c"memferry_copy_indirect")?,
        })
    }
}

/// The size of a launch.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub(crate) blocks: u32,
    pub(crate) threads_per_block: u32,
}

impl Grid {
    pub(crate) const MAX_ID_BLOCKS: u32 = 128;

    /// For a kernel whose warps each copy a tile at a time. A few tiles are spread over all `max_blocks`, because the
    /// memory bandwidth of one multiprocessor is limited.
    pub(crate) fn for_tiles(count: u64, max_blocks: u64) -> Self {
        let warps = count.div_ceil(max_blocks).clamp(1, MAX_BLOCK_THREADS / WARP_THREADS);
        Self {
            blocks: count.div_ceil(warps).clamp(1, max_blocks) as u32,
            threads_per_block: (warps * WARP_THREADS) as u32,
        }
    }

    /// For a kernel that only reads this many ids, a few to each thread.
    pub(crate) fn for_ids(count: u64) -> Self {
        Self {
            blocks: count.div_ceil(1024).clamp(1, Self::MAX_ID_BLOCKS.into()) as u32,
            threads_per_block: 256,
        }
    }

    /// Launches a kernel on a stream of the current context. Each parameter is given by its address.
    ///
    /// # Safety
    ///
    /// The parameters must be the kernel's, and the memory that they name must outlast the launch.
    pub(crate) unsafe fn launch(
        self,
        driver: &Driver,
        kernel: Handle,
        stream: Handle,
        parameters: &[*const c_void],
    ) -> Result<()> {
        let (Self { blocks, threads_per_block: threads }, parameters) = (self, parameters.as_ptr());
        // SAFETY: the caller vouches for the parameters.
        unsafe {
            driver.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, ptr::null())
        }
    }
}

/// The parameters of a kernel whose arguments all have 64 bits.
pub(crate) fn parameters<const N: usize>(arguments: &[u64; N]) -> [*const c_void; N] {
    arguments.each_ref().map(|argument| ptr::from_ref(argument).cast())
}

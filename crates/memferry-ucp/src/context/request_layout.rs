//! The memory layout of a request: our header, and then the bytes that the program asked for in `ucp_init`.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::ptr::NonNull;

use crate::abi::*;
use crate::ffi::status::{Result, Status};

/// The bytes reserved for our header, just before the pointer that the program sees.
pub(crate) const HEADER_SPACE: usize = 80;
const ALIGNMENT: usize = 16;
const _: () = assert!(HEADER_SPACE.is_multiple_of(ALIGNMENT));

#[derive(Clone, Copy)]
pub(crate) struct RequestLayout {
    layout: Layout,
    init: Option<RequestHook>,
    cleanup: Option<RequestHook>,
}

impl RequestLayout {
    pub(crate) fn new(params: &Fields<ucp_params_t>) -> Result<Self> {
        let size = params.request_size().get().unwrap_or(0);
        let layout = Layout::from_size_align(size.saturating_add(HEADER_SPACE), ALIGNMENT)
            .map_err(|_| Status::invalid(format_args!("a request_size of {size} is too large")))?;
        Ok(Self {
            layout,
            init: params.request_init().get().flatten(),
            cleanup: params.request_cleanup().get().flatten(),
        })
    }

    /// Allocates a zeroed request, runs the program's `request_init` on it, and returns the program's pointer.
    pub(crate) fn allocate(&self) -> NonNull<c_void> {
        // SAFETY: the layout includes the header, so its size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(self.layout) }).expect("memory for a request");
        // SAFETY: the allocation is at least as long as the header.
        let request = unsafe { start.add(HEADER_SPACE) }.cast();
        if let Some(init) = self.init {
            // SAFETY: the program asked for this call on each new request.
            unsafe { init(request.as_ptr()) };
        }
        request
    }

    /// Runs the program's `request_cleanup` on a request, and frees it.
    ///
    /// # Safety
    ///
    /// The request must come from [`allocate`](Self::allocate) on this layout, and must not be used again.
    pub(crate) unsafe fn free(&self, request: NonNull<c_void>) {
        if let Some(cleanup) = self.cleanup {
            // SAFETY: the program asked for this call on each request that is freed.
            unsafe { cleanup(request.as_ptr()) };
        }
        // SAFETY: `allocate` returned a pointer this far into an allocation with this layout.
        unsafe { alloc::dealloc(request.as_ptr().byte_sub(HEADER_SPACE).cast(), self.layout) };
    }
}

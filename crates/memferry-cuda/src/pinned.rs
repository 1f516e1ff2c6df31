//! Host memory that a GPU can reach directly.

use std::ops::Range;

use crate::{Context, Owner, Pointee, Result, driver};

const PORTABLE: u32 = 1;
const DEVICE_MAP: u32 = 2;

/// The owner of the page-locked allocation that contains all of this range, if there is one.
fn owner_of_pinned(range: &Range<u64>) -> Option<Owner> {
    match Pointee::at(range.start).ok()? {
        Pointee::Pinned(pinned, owner) if range.end <= pinned.end => Some(owner),
        _ => None,
    }
}

impl Context {
    /// If the whole range is page-locked, the context in which to copy it. This never blocks or initialises CUDA.
    pub fn that_pinned(range: Range<u64>) -> Option<&'static Self> {
        let Owner(handle) = owner_of_pinned(&range).filter(|owner| owner.0 != 0)?;
        Self::from_handle_at_once(driver().ok()?, handle)
    }

    /// Where this context's kernels find a range of host memory, if all of it is page-locked and within their reach.
    pub fn address_of_pinned(&self, range: Range<u64>) -> Option<u64> {
        owner_of_pinned(&range)?;
        let (_entered, mut address) = (self.enter().ok()?, 0);
        // SAFETY: `address` is writable.
        unsafe { self.driver.cuMemHostGetDevicePointer_v2(&mut address, range.start, 0).ok()? };
        Some(address)
    }
}

/// Existing host memory, page-locked for every context until this is dropped.
#[derive(Debug)]
pub struct Registration {
    context: &'static Context,
    address: u64,
}

impl Registration {
    /// Page-locks a range.
    ///
    /// # Safety
    ///
    /// The range must stay mapped until the registration has been dropped and no stream waits for a request,
    /// because unregistering is postponed until then.
    pub unsafe fn new(context: &'static Context, address: u64, size: usize) -> Result<Self> {
        // The registration serves every context but dies with the one that made it, so prefer the primary
        // context, which lasts longest.
        let context = Context::active_primary(context.gpu().ordinal).unwrap_or(context);
        // SAFETY: the caller vouches for the range.
        unsafe { Self::in_context(context, address, size) }
    }

    /// Like `new`, but registers in exactly this context, and so dies with it.
    ///
    /// # Safety
    ///
    /// As for `new`.
    pub(crate) unsafe fn in_context(context: &'static Context, address: u64, size: usize) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: the caller vouches for the range.
        unsafe { context.driver.cuMemHostRegister_v2(address, size, PORTABLE | DEVICE_MAP)? };
        Ok(Self { context, address })
    }

    /// False once the registering context is gone, which makes the range pageable again.
    pub fn is_alive(&self) -> bool {
        self.context.is_alive()
    }

    /// Where kernels of `context` find the first byte.
    pub fn device_address(&self, context: &Context) -> Result<u64> {
        let _entered = context.enter()?;
        let mut address = 0;
        // SAFETY: `address` is writable.
        unsafe { context.driver.cuMemHostGetDevicePointer_v2(&mut address, self.address, 0)? };
        Ok(address)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let address = self.address;
        // SAFETY: we registered this range.
        self.context.release(move |driver| unsafe { driver.cuMemHostUnregister(address) });
    }
}

/// Page-locked host memory that we own, as from `cudaHostAlloc` or PyTorch's `pin_memory`.
pub struct PinnedBuffer {
    context: &'static Context,
    address: u64,
    size: usize,
}

impl PinnedBuffer {
    /// Allocates, and fills with zeros. The size must not be 0.
    pub fn zeroed(context: &'static Context, size: usize) -> Result<Self> {
        let _entered = context.enter()?;
        let mut address = 0;
        // SAFETY: `address` is writable, and then points to `size` bytes.
        unsafe {
            context.driver.cuMemHostAlloc(&mut address, size, 0)?;
            std::ptr::write_bytes(address as *mut u8, 0, size);
        }
        Ok(Self { context, address, size })
    }

    /// The buffer's first address.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the memory is ours and initialised.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.size) }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        let address = self.address;
        // SAFETY: the memory is ours.
        self.context.release(move |driver| unsafe { driver.cuMemFreeHost(address) });
    }
}

//! Protection domains, and the memory that is registered in them.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use crate::abi::*;
use crate::device::Device;
use crate::library::{Error, Result, made};

/// A key works only through the queue pairs of its own domain.
pub struct Domain {
    pub(crate) device: Arc<Device>,
    pub(crate) handle: Pointer,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

/// What may be done to registered memory, beyond our own card reading it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Access {
    /// Our own reads and receives may land in it.
    pub local_write: bool,
    /// The peer may read it.
    pub remote_read: bool,
    /// The peer may write it.
    pub remote_write: bool,
}

impl Access {
    pub(crate) fn flags(self) -> u32 {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        flag(self.local_write || self.remote_write, IBV_ACCESS_LOCAL_WRITE)
            | flag(self.remote_read, IBV_ACCESS_REMOTE_READ)
            | flag(self.remote_write, IBV_ACCESS_REMOTE_WRITE)
    }
}

/// Pinned memory. Once this is dropped, the card does not touch it.
pub struct Registration {
    domain: Arc<Domain>,
    handle: *mut ibv_mr,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Domain {
    /// A new one, with nothing in it.
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let handle =
            made("allocate a protection domain", unsafe { (device.verbs.ibv_alloc_pd)(device.context) })?;
        Ok(Arc::new(Self { device: device.clone(), handle }))
    }

    /// Registers these addresses, to the byte.
    ///
    /// # Safety
    ///
    /// They must stay mapped as they are, and be open to that access, until the registration is dropped.
    pub unsafe fn register(self: &Arc<Self>, range: &Range<u64>, access: Access) -> Result<Registration> {
        let length = (range.end - range.start) as usize;
        let doing = format!("register {length} bytes");
        // SAFETY: the caller vouches for the range.
        let handle =
            unsafe { (self.device.verbs.ibv_reg_mr)(self.handle, range.start, length, access.flags()) };
        made(&doing, handle).map(|handle| Registration { domain: self.clone(), handle })
    }

    /// The same, for addresses that lie `offset` bytes into a dma-buf.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    pub unsafe fn register_dma_buf(
        self: &Arc<Self>,
        range: &Range<u64>,
        (buffer, offset): (BorrowedFd<'_>, u64),
        access: Access,
    ) -> Result<Registration> {
        let too_old = || Error("libibverbs is too old for dma-buf".to_owned());
        let (register, length) =
            (self.device.verbs.ibv_reg_dmabuf_mr.ok_or_else(too_old)?, range.end - range.start);
        // SAFETY: the caller vouches for the range.
        let handle = unsafe {
            register(self.handle, offset, length as usize, range.start, buffer.as_raw_fd(), access.flags())
        };
        made("register a dma-buf", handle).map(|handle| Registration { domain: self.clone(), handle })
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: all that was made in it has gone.
        unsafe { (self.device.verbs.ibv_dealloc_pd)(self.handle) };
    }
}

impl Registration {
    /// For our own work requests.
    pub fn local_key(&self) -> u32 {
        // SAFETY: it is alive.
        unsafe { (*self.handle).lkey }
    }

    /// For the peer's.
    pub fn remote_key(&self) -> u32 {
        // SAFETY: it is alive.
        unsafe { (*self.handle).rkey }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: it is alive, and is not used again.
        unsafe { (self.domain.device.verbs.ibv_dereg_mr)(self.handle) };
    }
}

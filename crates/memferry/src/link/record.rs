//! The unit that every link carries.

use std::marker::PhantomData;

use crate::sys::copy::copy;

pub(super) const MAX_PAYLOAD: usize = (64 << 10) - 16;

/// The kinds of record.
pub(super) const TAGGED: u8 = 1;
pub(super) const FRAME_END: u8 = 2;
pub(super) const FRAME_PART: u8 = 3;
/// Over TCP, the last record of a connection that is closed in order.
pub(super) const GOODBYE: u8 = 4;
/// Over TCP, an abort. Its payload says why the sender has stopped reading, or why the RDMA channel has failed.
pub(super) const BROKEN: u8 = 5;

/// A record that is still in its link, where a peer may be able to change its bytes.
pub(crate) struct Record<'a> {
    pub(super) kind: u8,
    pub(crate) tag: u64,
    pub(crate) length: usize,
    payload: *const u8,
    _link: PhantomData<&'a [u8]>,
}

impl Record<'_> {
    /// # Safety
    ///
    /// `length` bytes at `payload` must be readable for as long as the record lives.
    #[inline(always)]
    pub(super) unsafe fn new(kind: u8, tag: u64, payload: *const u8, length: usize) -> Self {
        Self { kind, tag, length, payload, _link: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn is_tagged(&self) -> bool {
        self.kind == TAGGED
    }

    /// # Safety
    ///
    /// `length` bytes at `destination` must be writable.
    #[inline(always)]
    pub(crate) unsafe fn copy_to(&self, destination: *mut u8) {
        // SAFETY: the payload is readable, and the caller vouches for the destination.
        unsafe { copy(self.payload, destination, self.length) };
    }

    pub(crate) fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.length);
        // SAFETY: the room was just reserved, and is initialised before `set_len` covers it.
        unsafe {
            self.copy_to(bytes.as_mut_ptr().add(bytes.len()));
            bytes.set_len(bytes.len() + self.length);
        }
    }
}

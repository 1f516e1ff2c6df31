//! A word in host memory that a stream writes, to tell how far it has come.
//!
//! The host sees the write about 0.6 µs before an event at the same point. That is 5% of a short copy's latency.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use crate::driver::Handle;
use crate::pinned::PinnedBuffer;
use crate::{Context, Result};

/// `CU_STREAM_WRITE_VALUE_DEFAULT`: the stream's earlier writes become visible before the value does.
const AFTER_EARLIER_WRITES: u32 = 0;

/// A point in a stream, as given by [`ProgressWord::mark`].
#[derive(Clone, Copy)]
pub(crate) struct Mark(u32);

pub(crate) struct ProgressWord {
    context: &'static Context,
    word: PinnedBuffer,
    last_mark: u32,
}

impl ProgressWord {
    pub(crate) fn new(context: &'static Context) -> Result<Self> {
        Ok(Self { context, word: PinnedBuffer::zeroed(context, size_of::<u32>())?, last_mark: 0 })
    }

    /// Marks the end of the work that is queued now. Only the latest mark can be asked about.
    ///
    /// # Safety
    ///
    /// The stream must be of the word's context, which must be current. The word must outlive the stream's work.
    pub(crate) unsafe fn mark(&mut self, stream: Handle) -> Result<Mark> {
        self.last_mark = self.last_mark.wrapping_add(1);
        let (driver, address) = (self.context.driver, self.word.address());
        // SAFETY: the caller vouches for the stream, and the word is pinned in its context.
        unsafe { driver.cuStreamWriteValue32_v2(stream, address, self.last_mark, AFTER_EARLIER_WRITES)? };
        Ok(Mark(self.last_mark))
    }

    /// This never becomes true if the stream fails, so the caller needs an event as well.
    pub(crate) fn has_passed(&self, Mark(mark): Mark) -> bool {
        // SAFETY: the word is aligned, and is allocated for as long as its context exists.
        self.context.is_alive()
            && unsafe { AtomicU32::from_ptr(self.word.address() as *mut u32) }.load(Acquire) == mark
    }
}

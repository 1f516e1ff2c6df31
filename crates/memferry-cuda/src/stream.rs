//! The application's streams.

use crate::driver::Handle;
use crate::queue::EVENT_DISABLE_TIMING;
use crate::{Context, Error, Result, driver};

/// `CUDA_ERROR_STREAM_CAPTURE_IMPLICIT`: the legacy stream would join another stream's capture.
const CAPTURE_IMPLICIT: i32 = 906;

/// A stream of the application's that is not capturing a graph, for the length of one call.
#[derive(Debug)]
pub struct Stream {
    pub(crate) handle: Handle,
    pub(crate) id: u64,
    /// The context that it is in.
    pub context: &'static Context,
}

impl Stream {
    /// Looks at a stream. A default one is that of the calling thread's context.
    ///
    /// # Safety
    ///
    /// The handle must be a `CUstream` that stays valid while the result lives, and that stays on this thread.
    pub unsafe fn inspect(handle: usize) -> Result<Self> {
        let (driver, mut context, mut capture, mut id) = (driver()?, 0, 0, 0);
        // SAFETY: the caller vouches for the handle, and the pointers are to locals.
        unsafe {
            driver.cuStreamGetCtx(handle, &mut context)?;
            let context = Context::adopt(driver, context)?;
            let _entered = context.enter()?;
            match driver.cuStreamIsCapturing(handle, &mut capture) {
                Ok(()) if capture == 0 => {}
                Err(error) if error.status() != Some(CAPTURE_IMPLICIT) => return Err(error),
                _ => return Err(Error::Capturing),
            }
            driver.cuStreamGetId(handle, &mut id)?;
            Ok(Self { handle, id, context })
        }
    }

    /// Marks the end of the work that is queued now, unless there is none.
    pub fn mark(&self) -> Result<Option<Mark>> {
        let (driver, _entered, mut event) = (self.context.driver, self.context.enter()?, 0);
        // SAFETY: the stream is valid, and its context current.
        unsafe {
            if driver.stream_is_done(self.handle)? {
                return Ok(None);
            }
            driver.cuEventCreate(&mut event, EVENT_DISABLE_TIMING)?;
            let mark = Mark { context: self.context, event, stream: self.id };
            driver.cuEventRecord(event, self.handle)?;
            Ok(Some(mark))
        }
    }

    /// Queues the migration of a range to a GPU, or with `None` to the host.
    pub fn prefetch(&self, address: u64, size: usize, gpu: Option<i32>) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is valid, and the driver validates the range, whose bytes do not change.
        unsafe { self.context.driver.cuMemPrefetchAsync(address, size, gpu.unwrap_or(-1), self.handle) }
    }
}

/// A place in a stream's work. It outlives the stream.
#[derive(Debug)]
pub struct Mark {
    context: &'static Context,
    event: Handle,
    stream: u64,
}

impl Mark {
    /// The same for marks that are passed in the order they were made.
    pub fn stream_id(&self) -> u64 {
        self.stream
    }

    /// Whether the work before it has finished.
    pub fn has_passed(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is ours, and its context still exists.
        unsafe { self.context.driver.event_is_done(self.event) }
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the event is ours, and its context still exists.
            let _ = unsafe { self.context.driver.cuEventDestroy_v2(self.event) };
        }
    }
}

//! The application's CUDA streams.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::time::Duration;

use parking_lot::Mutex;

use crate::device::cuda::{Alarm, Context, Stream, run_watchdog};
use crate::device::{StreamEvent, StreamWait};
use crate::error::Result;
use crate::memory::imports;
use crate::sys::process::with_signals_blocked;
use crate::{Error, Outcome, Request};

/// `CU_STREAM_LEGACY`, which is what a null handle means.
const LEGACY: NonZeroUsize = NonZeroUsize::MIN;
/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;
/// The value of `CudaStream::gpu` that means the GPU of the calling thread's current context.
const CURRENT: u64 = u64::MAX;

/// One of the application's CUDA streams, which operations can start [after](crate::Endpoint::after) and which
/// can [wait for](Self::wait_for) a request. A stream that is capturing a graph is refused, except by a
/// [`PreparedBatch`](crate::PreparedBatch).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CudaStream {
    handle: NonZeroUsize,
    /// A GPU's ordinal, or `CURRENT`. With an `Option`, enums that hold an endpoint would keep their tag in its
    /// half-word niche, and moving them would stall the processor.
    gpu: u64,
}

impl CudaStream {
    /// Wraps a `CUstream` or `cudaStream_t` without owning it. Null and the other default handles mean the default
    /// stream of whichever context is current at each use.
    ///
    /// # Safety
    ///
    /// The stream must exist during every call that is given this value or a copy, directly or in an endpoint or
    /// filter. It need not outlive the requests that those calls start.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self { handle: NonZeroUsize::new(stream as usize).unwrap_or(LEGACY), gpu: CURRENT }
    }

    /// Binds a default stream to this GPU's primary context, as the CUDA runtime does, whichever context is current.
    /// Any other stream already has a context, and is not affected.
    #[must_use]
    pub fn on_gpu(self, ordinal: u32) -> Self {
        Self { gpu: if self.handle.get() <= PER_THREAD { ordinal.into() } else { CURRENT }, ..self }
    }

    /// Makes the work that is queued on the stream from now on wait until the request has finished, whether or not it
    /// succeeded. The request needs no further calls to progress. This call does not block, with one exception: unless
    /// a region has done so, the first call in a context loads memferry's kernel, and for that CUDA waits for the
    /// kernels that are running.
    ///
    /// While a stream waits, a CUDA call that waits for the whole device blocks every thread's CUDA calls, ours too.
    /// `cudaFree` is such a call, and so is a kernel's first launch under lazy loading. To break that deadlock, the
    /// stream resumes after `timeout` regardless. The request continues but can no longer succeed: if nothing else
    /// fails it, it ends in [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn wait_for<T: Outcome>(self, request: &Request<T>, timeout: Duration) -> Result<()> {
        let stream = self.inspect()?;
        if imports::closes_before_completion() {
            let message = "a stream cannot wait for a request while idle_gpu_mappings is 0: closing a mapping would wait for that stream";
            return Err(Error::invalid(message));
        }
        if let Some((runtime, key)) = request.pending().filter(|_| !request.is_finished()) {
            start_watchdog()?;
            let wait = StreamWait::begin(&stream, timeout).map_err(Error::cuda)?;
            let mut engine = runtime.lock()?;
            engine.cx.requests.hold_stream(key, wait);
            engine.leave_to_service();
        }
        Ok(())
    }

    /// Whether this is the default stream of a GPU that has no context yet, which `inspect` would create.
    fn is_of_unused_gpu(self) -> bool {
        i32::try_from(self.gpu).is_ok_and(Context::lacks_primary)
    }

    /// The `CUstream`, for a caller that makes the right context current.
    pub(super) fn handle(self) -> usize {
        self.handle.get()
    }

    pub(crate) fn inspect(self) -> Result<Stream> {
        let enter = || Context::primary(self.gpu.try_into().unwrap_or(i32::MAX))?.enter();
        let _entered = (self.gpu != CURRENT).then(enter).transpose().map_err(Error::cuda)?;
        // SAFETY: the caller of `from_raw` keeps the stream for the length of this call into the library.
        unsafe { Stream::inspect(self.handle.get()) }.map_err(Error::cuda)
    }
}

/// An event that follows the work now queued on the stream. `None` if there is no stream, or it is idle.
#[inline]
pub(crate) fn event_after(stream: Option<CudaStream>) -> Result<Option<StreamEvent>> {
    match stream {
        Some(stream) if !stream.is_of_unused_gpu() => stream.inspect()?.record_event().map_err(Error::cuda),
        _ => Ok(None),
    }
}

fn start_watchdog() -> Result<()> {
    static STARTED: Mutex<bool> = Mutex::new(false);
    let mut started = STARTED.lock();
    if !*started {
        const THREAD_NAME: &str = "memferry-waits";
        let thread = std::thread::Builder::new().name(THREAD_NAME.into());
        let watch = || {
            let Err(panic) = std::panic::catch_unwind(|| run_watchdog(warn));
            crate::logging::report_panic(THREAD_NAME, panic);
            // The next stream wait starts another.
            *STARTED.lock() = false;
        };
        with_signals_blocked(|| thread.spawn(watch))
            .map_err(|cause| Error::system("start a thread", cause))?;
        *started = true;
    }
    Ok(())
}

fn warn(alarm: Alarm) {
    match alarm {
        Alarm::TimedOut => {
            log!(WARN, "a CUDA stream waited for a request until its time was up, and has gone on")
        }
        Alarm::PostponedTooLong => warn_once!(
            "GPU memory is not coming back, because CUDA cannot free or unmap it while a stream waits for a request; \
             leave a moment now and then in which none does"
        ),
    }
}

//! The thread that makes the GPU driver's blocking calls, and the deferral of those that would stall the application.
//!
//! Freeing, unpinning and closing an IPC mapping wait for the kernels that are running, and block every thread's
//! launches meanwhile. So a release that nobody waits for is put off until the GPU has no work.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::cuda::Context;
use crate::sys::blocking::{BlockingThread, MayBlock};

/// The longest that a release is put off, so that a GPU which is never idle still gets its memory back.
const MAX_DELAY: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Maps, unmaps, pins, allocates and frees, for every worker of the process. Since it takes one call at a time, a call
/// that is queued behind a release runs only once that release is over.
pub(crate) static GPU_THREAD: BlockingThread = BlockingThread::new("memferry-gpu");
/// Holds releases back until the GPU is idle, so that the calls which somebody waits for can pass them.
static IDLE_THREAD: BlockingThread = BlockingThread::new("memferry-idle");
/// The number of threads in `finish_releases`. While there are any, no release is put off.
static FINISHING_THREADS: AtomicU32 = AtomicU32::new(0);

/// Whether the application is seen to have work on a GPU, so that a release would stall it.
pub(crate) fn is_any_gpu_busy(_: &MayBlock) -> bool {
    Context::any_is_busy()
}

/// Runs a release on [`GPU_THREAD`] once the application's kernels have finished, or after `MAX_DELAY`.
pub(crate) fn when_idle(release: impl FnOnce(&MayBlock) + Send + 'static) {
    let deadline = Instant::now() + MAX_DELAY;
    IDLE_THREAD.run(move |may_block| {
        while FINISHING_THREADS.load(Relaxed) == 0 && Instant::now() < deadline && is_any_gpu_busy(may_block)
        {
            std::thread::sleep(POLL_INTERVAL);
        }
        GPU_THREAD.run(release);
    });
}

/// Like [`when_idle`], for a value whose drop is the release.
pub(crate) fn drop_when_idle(value: impl Send + 'static) {
    when_idle(move |_| drop(value));
}

/// Runs the releases that were put off, and waits for them. Once a worker has been dropped, the application may destroy
/// its contexts or exit, and no thread of ours should be inside the driver then.
pub(crate) fn finish_releases(timeout: Duration, may_block: &MayBlock) {
    FINISHING_THREADS.fetch_add(1, Relaxed);
    IDLE_THREAD.wait_until_idle(timeout, may_block);
    FINISHING_THREADS.fetch_sub(1, Relaxed);
    GPU_THREAD.wait_until_idle(timeout, may_block);
}

//! The reservation of a worker by a thread that has said, with `UCP_OP_ATTR_FLAG_MULTI_SEND`, that it has more to send.
//!
//! Other threads make no progress on the worker during such a burst. A thread that polls the worker, as NIXL's does, would
//! otherwise contend for the lock, and submit every few blocks as a kernel launch of their own.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The longest that a burst keeps other threads out, in case its thread never sends the rest.
pub(crate) const MAX_BURST: Duration = Duration::from_millis(2);

/// Other threads poll this without the worker's lock, so it has cache lines of its own. It is written under the lock.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Burst {
    /// The thread that is in a burst, or zero.
    thread: AtomicUsize,
    /// When the reservation expires, in nanoseconds of the monotonic clock.
    deadline: AtomicU64,
}

fn this_thread() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

fn now_in_nanoseconds() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

impl Burst {
    /// Reserves the worker for this thread. A repeated call does not extend the deadline.
    #[inline]
    pub(crate) fn begin(&self) {
        if self.thread.load(Relaxed) == 0 {
            self.deadline.store(now_in_nanoseconds() + MAX_BURST.as_nanos() as u64, Relaxed);
            self.thread.store(this_thread(), Relaxed);
        }
    }

    #[inline]
    pub(crate) fn end(&self) {
        self.thread.store(0, Relaxed);
    }

    #[inline]
    pub(super) fn excludes_this_thread(&self) -> bool {
        let thread = self.thread.load(Relaxed);
        thread != 0 && thread != this_thread() && now_in_nanoseconds() < self.deadline.load(Relaxed)
    }
}

//! A thread's word, by `UCP_OP_ATTR_FLAG_MULTI_SEND`, that it has more to send.
//!
//! Meanwhile other threads keep off the worker. One that polls it, as NIXL's does, would otherwise fight for the lock,
//! and submit every few blocks as a launch of their own.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::worker::Worker;

/// How long a promise holds.
pub(crate) const PATIENCE: Duration = Duration::from_millis(2);

/// It is written under the worker's lock and polled without, so it shares no cache line.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Promise {
    /// Zero if there is none.
    thread: AtomicUsize,
    expiry: AtomicU64,
}

fn this_thread() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

fn nanoseconds() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

impl Promise {
    /// Repeating it does not make it last longer.
    #[inline]
    pub(crate) fn make(&self) {
        if self.thread.load(Relaxed) == 0 {
            self.expiry.store(nanoseconds() + PATIENCE.as_nanos() as u64, Relaxed);
            self.thread.store(this_thread(), Relaxed);
        }
    }

    #[inline]
    pub(crate) fn end(&self) {
        self.thread.store(0, Relaxed);
    }

    #[inline]
    fn keeps_this_thread_off(&self) -> bool {
        let thread = self.thread.load(Relaxed);
        thread != 0 && thread != this_thread() && nanoseconds() < self.expiry.load(Relaxed)
    }
}

impl Worker {
    /// It looks twice, because a promise may be made while this thread waits for the lock.
    #[inline(always)]
    pub(crate) fn lock_unless_promised(&self) -> Option<impl Sized> {
        let is_free = || !self.promise.keeps_this_thread_off();
        let lock = is_free().then(|| self.lock())?;
        (lock.is_none() || is_free()).then_some(lock)
    }
}

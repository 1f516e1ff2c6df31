//! A thread that sleeps until one request has finished.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Wake;

use rustix::thread::{Timespec, futex};

/// A futex that is 1 once its thread has been woken. `thread::park` would not do, because it could consume an `unpark`
/// that the application meant for its own use of the thread.
#[derive(Default)]
pub(super) struct Sleeper(AtomicU32);

impl Sleeper {
    /// Sleeps until woken, or for the timeout. It may return early, for example after a signal.
    pub(super) fn sleep(&self, timeout: Option<&Timespec>) {
        let _ = futex::wait(&self.0, futex::Flags::PRIVATE, 0, timeout);
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.0.store(1, Relaxed);
        let _ = futex::wake(&self.0, futex::Flags::PRIVATE, 1);
    }
}

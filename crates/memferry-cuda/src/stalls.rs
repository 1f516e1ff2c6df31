//! Keeping launches away from the calls that stall a context.
//!
//! Freeing, unpinning, closing an IPC mapping and loading a module wait for every kernel that is running in the
//! context. Until they return, a launch from any other thread blocks too. Event queries and pointer queries do not.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Release, SeqCst};

/// Counts the threads that are stalling a context, and those that are launching in it. A thread adds itself to its own
/// count before it reads the other, so of two that race, at least one sees the other.
#[derive(Default)]
pub(crate) struct Stalls {
    stalling: AtomicU32,
    launching: AtomicU32,
}

/// A thread's entry in one of a context's two counts, until it is dropped.
#[must_use]
pub struct StallGuard<'a>(&'a AtomicU32);

impl<'a> StallGuard<'a> {
    fn enter(count: &'a AtomicU32) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }
}

impl Drop for StallGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Release);
    }
}

impl Stalls {
    /// Waits for the launches in progress, and refuses new ones until the guard is dropped.
    pub(crate) fn stall(&self) -> StallGuard<'_> {
        let guard = StallGuard::enter(&self.stalling);
        while self.launching.load(SeqCst) > 0 {
            std::thread::yield_now();
        }
        guard
    }

    pub(crate) fn unless_stalled(&self) -> Option<StallGuard<'_>> {
        let guard = StallGuard::enter(&self.launching);
        (self.stalling.load(SeqCst) == 0).then_some(guard)
    }
}

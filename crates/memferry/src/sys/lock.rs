//! A spinning lock. The engine's [biased lock](super::biased_lock) is built on it, and it guards the list of sockets.
//!
//! A mutex that parks its waiters needs an atomic exchange to unlock, and a small message would pay for several. This
//! one unlocks with a plain store, because nobody has to be woken: waiters spin, then yield, then sleep briefly. It
//! also counts its waiters, so that a thread which polls in a loop can let them in.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use parking_lot::lock_api::RawMutex;

/// How long a waiter sleeps between attempts: about as long as the longest step of a host copy.
const SLEEP_TIME: Duration = Duration::from_micros(50);

pub(crate) struct RawLock {
    held: AtomicBool,
    contenders: AtomicU32,
}

impl RawLock {
    #[inline]
    pub(crate) fn is_contended(&self) -> bool {
        self.contenders.load(Relaxed) > 0
    }

    /// Waits briefly for a contender to take the lock. Call between unlocking and locking straight again.
    pub(crate) fn let_a_contender_in(&self) {
        for attempt in 0..256 {
            if !self.is_contended() || self.is_locked() {
                break;
            }
            pause(attempt);
        }
    }

    /// Waits until `has_won` returns true, and counts as a contender meanwhile.
    #[cold]
    pub(super) fn contend_until(&self, has_won: impl Fn() -> bool) {
        self.contenders.fetch_add(1, Relaxed);
        let mut attempt = 0u32;
        while !has_won() {
            pause(attempt);
            attempt = attempt.saturating_add(1);
        }
        self.contenders.fetch_sub(1, Relaxed);
    }
}

fn pause(attempt: u32) {
    match attempt {
        ..100 => std::hint::spin_loop(),
        100..254 => std::thread::yield_now(),
        _ => std::thread::sleep(SLEEP_TIME),
    }
}

// SAFETY: only the thread whose exchange turned `held` on holds the lock, and acquire pairs with release.
unsafe impl RawMutex for RawLock {
    const INIT: Self = Self { held: AtomicBool::new(false), contenders: AtomicU32::new(0) };

    type Guard = ();

    #[inline]
    fn lock(&self) {
        if self.try_lock().is_none() {
            self.contend_until(|| !self.is_locked() && self.try_lock().is_some());
        }
    }

    #[inline]
    fn try_lock(&self) -> Option<()> {
        (!self.held.swap(true, Acquire)).then_some(())
    }

    fn is_locked(&self) -> bool {
        self.held.load(Relaxed)
    }

    #[inline]
    unsafe fn unlock(&self, (): ()) {
        self.held.store(false, Release);
    }
}

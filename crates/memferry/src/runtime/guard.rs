//! Holding the worker's lock, waiting with it, and what is done on unlocking.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::lock_api::RawMutex;
use rustix::thread::{Timespec, futex};

use super::attention::Attention;
use super::sleeper::Sleeper;
use super::{Runtime, State};
use crate::cx::Cx;
use crate::engine::Engine;
use crate::error::Result;
use crate::events::Wakeup;
use crate::link::Wake;
use crate::logging;
use crate::requests::{Report, RequestKey};
use crate::sys::biased_lock::BiasedLock;
use crate::sys::blocking::MayBlock;

/// A waiter polls this long after the last sign of work, which is several times what waking costs.
const SPIN: Duration = Duration::from_micros(200);
/// A waiter polls this long for a GPU. Our own launches ring no doorbell, so sleeping would only hand the polling to
/// the service thread. Sleeping through a peer's launch would add a tenth to the time of a large batch.
const SPIN_ON_GPU: Duration = Duration::from_millis(20);
/// After this long without work, a waiter yields its processor between polls, in case the peer needs it.
const SPIN_BEFORE_YIELDING: Duration = Duration::from_micros(10);
const POLLS_PER_CLOCK_READING: u32 = 64;
/// How often `poll_until` looks at a condition that nothing announces.
const RECHECK_INTERVAL: Duration = Duration::from_millis(2);

/// The locked engine. Unlocking it wakes whoever now has cause to wake.
pub(crate) struct Guard<'a> {
    runtime: &'a Runtime,
    /// The thread is one of ours, not the application's.
    is_service: bool,
}

impl<'a> Guard<'a> {
    #[inline(always)]
    pub(super) fn for_application(runtime: &'a Runtime) -> Self {
        raw_lock(runtime).lock();
        Self { runtime, is_service: false }
    }

    pub(super) fn for_service(runtime: &'a Runtime) -> Self {
        raw_lock(runtime).lock_without_bias();
        Self { runtime, is_service: true }
    }

    #[inline(always)]
    fn state(&self) -> &State {
        // SAFETY: a guard holds the lock, except inside `unlocked`, which borrows the guard exclusively.
        unsafe { &*self.runtime.state.data_ptr() }
    }

    #[inline(always)]
    fn state_mut(&mut self) -> &mut State {
        // SAFETY: as in `state`.
        unsafe { &mut *self.runtime.state.data_ptr() }
    }

    #[inline(always)]
    pub(super) fn attention(&self) -> &Attention {
        &self.state().attention
    }

    #[inline(always)]
    pub(super) fn attention_mut(&mut self) -> &mut Attention {
        &mut self.state_mut().attention
    }

    pub(super) fn has_sleepers(&self) -> bool {
        self.attention().has_sleepers(self)
    }

    pub(super) fn call_service(&mut self) {
        let State { engine, attention } = self.state_mut();
        attention.call_service(engine);
    }

    /// Whether there has been news since this last returned true.
    pub(crate) fn take_news(&mut self) -> bool {
        let news = self.cx.requests.news();
        std::mem::replace(&mut self.attention_mut().news_at_last_wait, news) != news
    }

    /// Like `take_news`, but with a separate count, for `Worker::progress`.
    #[inline]
    pub(crate) fn has_news_since_last_poll(&mut self) -> bool {
        let news = self.cx.requests.news();
        std::mem::replace(&mut self.attention_mut().news_at_last_progress, news) != news
    }

    /// Takes a request's result, or else has the waker woken when there is one.
    pub(crate) fn take_or_wake(&mut self, request: RequestKey, waker: &Waker) -> Option<Result<Report>> {
        if !self.cx.requests.is_finished(request) {
            self.poll();
        }
        if !self.cx.requests.is_finished(request) {
            self.cx.requests.set_waker(request, waker);
            self.leave_to_service();
        }
        self.cx.requests.is_finished(request).then(|| self.cx.take_result(request))
    }

    /// Hands the polling over to the service thread, for a caller that will not poll again until it is woken.
    pub(crate) fn leave_to_service(&mut self) {
        if self.hand_over() {
            self.cx.events.request(Wakeup::Poll);
        }
    }

    /// Has whatever comes next wake the service thread. Returns true if there is work already.
    fn hand_over(&mut self) -> bool {
        self.attention_mut().polls_at_hand_over = self.activity.polls;
        self.arm(Wake::Always)
    }

    /// Drives the engine, and then sleeps, until the request has finished or the timeout has passed. Nothing else ends
    /// the sleep.
    #[inline]
    pub(crate) fn wait_for_request(&mut self, request: RequestKey, timeout: Option<Duration>) -> bool {
        self.wait(Some(request), timeout, |engine| engine.cx.requests.is_finished(request))
    }

    /// Drives the engine, and then sleeps, until it is `ready` or the timeout has passed. Only news ends the sleep.
    #[inline]
    pub(crate) fn wait_until(
        &mut self,
        timeout: Option<Duration>,
        ready: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        self.wait(None, timeout, ready)
    }

    /// A sleep ends when `request` finishes or, without one, at any news.
    #[inline]
    fn wait(
        &mut self,
        request: Option<RequestKey>,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        if ready(self) {
            return true;
        }
        self.attention_mut().spinning += 1;
        let mut pace = Pace { request, timeout, clock: None, polls: 0 };
        let is_ready = loop {
            let busy = self.poll();
            if ready(self) {
                break true;
            }
            // Without a pause, speculative loads keep taking the cache line from a peer that is about to write it.
            std::hint::spin_loop();
            pace.polls = pace.polls.wrapping_add(1);
            let is_time_to_pause =
                busy || pace.polls.is_multiple_of(POLLS_PER_CLOCK_READING) || self.is_contended();
            if is_time_to_pause && !pace.pause(self, busy) {
                break ready(self);
            }
        };
        self.attention_mut().spinning -= 1;
        is_ready
    }

    /// Like `wait`, for a condition that can come true unannounced, such as a peer falling idle.
    pub(crate) fn poll_until(
        &mut self,
        request: Option<RequestKey>,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let began = Instant::now();
        loop {
            let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(began.elapsed()));
            if self.wait(request, Some(left.min(RECHECK_INTERVAL)), &mut ready) {
                return true;
            } else if left <= RECHECK_INTERVAL {
                return false;
            }
        }
    }

    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        raw_lock(self.runtime).is_contended()
    }

    /// Unlocks, wakes whoever has cause to wake, and lets another thread have its turn.
    pub(super) fn yield_lock(&mut self, yields_processor: bool) {
        self.unlocked(|runtime| {
            if yields_processor {
                std::thread::yield_now();
            }
            raw_lock(runtime).let_a_contender_in();
        });
    }

    /// Sleeps until the request has finished or, without one, until there is news. It may wake sooner. The caller has
    /// checked, under this lock, that it must sleep.
    fn sleep(&mut self, request: Option<RequestKey>, timeout: Option<Duration>) {
        let news = self.cx.requests.news();
        if self.hand_over() || self.cx.requests.news() != news {
            return self.yield_lock(false);
        }
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        self.attention_mut().spinning -= 1;
        match request {
            Some(request) => self.sleep_for_request(request, timeout.as_ref()),
            None => self.sleep_for_news(timeout.as_ref()),
        }
        self.attention_mut().spinning += 1;
    }

    fn sleep_for_request(&mut self, request: RequestKey, timeout: Option<&Timespec>) {
        let sleeper = Arc::new(Sleeper::default());
        let waker = Waker::from(sleeper.clone());
        self.cx.requests.add_sleeper(request, waker.clone());
        self.unlocked(|_| sleeper.sleep(timeout));
        self.cx.requests.remove_sleeper(request, &waker);
    }

    fn sleep_for_news(&mut self, timeout: Option<&Timespec>) {
        let State { engine, attention } = self.state_mut();
        if attention.asleep == 0 {
            attention.news_at_last_wake = engine.cx.requests.news();
        }
        attention.asleep += 1;
        let seen = self.runtime.wake_ups.load(Relaxed);
        self.unlocked(|runtime| _ = futex::wait(&runtime.wake_ups, futex::Flags::PRIVATE, seen, timeout));
        self.attention_mut().asleep -= 1;
    }

    /// Unlocks after a small message was sent or taken on the spot. That finishes no request and starts no work, so most of
    /// what `drop` looks for cannot have arisen.
    #[inline(always)]
    pub(crate) fn unlock_after_small_message(self) {
        let Cx { requests, events, .. } = &self.cx;
        if requests.has_deferred() | !events.is_empty() | events.is_any_requested() {
            return;
        }
        let this = ManuallyDrop::new(self);
        // SAFETY: the guard holds the lock, and is neither used nor dropped afterwards.
        unsafe { raw_lock(this.runtime).unlock(()) };
    }

    fn unlocked(&mut self, work: impl FnOnce(&Runtime)) {
        /// A buffer's drop may panic, and the guard must hold the lock when it is dropped.
        struct Relock<'a> {
            lock: &'a BiasedLock,
            is_service: bool,
        }
        impl Drop for Relock<'_> {
            fn drop(&mut self) {
                if self.is_service { self.lock.lock_without_bias() } else { self.lock.lock() }
            }
        }
        let _relock = Relock { lock: raw_lock(self.runtime), is_service: self.is_service };
        // SAFETY: the guard is not used again until `_relock` has locked.
        unsafe { self.unlock() };
        work(self.runtime);
    }

    /// # Safety
    ///
    /// The guard must not be used again until the lock has been taken anew.
    #[inline(always)]
    unsafe fn unlock(&mut self) {
        let State { engine, attention } = self.state();
        let has_listeners = (attention.asleep > 0) | attention.is_descriptor_armed;
        let has_leftovers =
            engine.cx.requests.has_deferred() | !engine.cx.events.is_empty() | logging::is_pending();
        // SAFETY: the guard holds the lock, and the caller does not use it again.
        unsafe {
            if has_listeners | has_leftovers | engine.has_own_work() {
                unlock_and_wake(self.runtime, self.is_service);
            } else {
                raw_lock(self.runtime).unlock(());
            }
        }
    }
}

#[inline(always)]
fn raw_lock(runtime: &Runtime) -> &BiasedLock {
    // SAFETY: only a `Guard` locks and unlocks it.
    unsafe { runtime.state.raw() }
}

/// Unlocks, and then runs everything that may block or call the application's code.
///
/// # Safety
///
/// This thread must hold the lock, and no reference into the state.
#[cold]
unsafe fn unlock_and_wake(runtime: &Runtime, is_service: bool) {
    // SAFETY: the caller holds the lock.
    let State { engine, attention } = unsafe { &mut *runtime.state.data_ptr() };
    if !engine.cx.events.is_empty() && !std::thread::panicking() {
        engine.dispatch_events();
    }
    if attention.needs_service(engine) {
        attention.call_service(engine);
    }
    let news = engine.cx.requests.news();
    let wakes_sleepers =
        attention.asleep > 0 && std::mem::replace(&mut attention.news_at_last_wake, news) != news;
    if wakes_sleepers {
        runtime.wake_ups.fetch_add(1, Relaxed);
    }
    if news != attention.news_at_last_wait && std::mem::take(&mut attention.is_descriptor_armed) {
        runtime.news_flag.set();
    }
    let wakers = engine.cx.requests.take_wakers();
    // A buffer's drop may block, or need a lock such as Python's, so it is left to an application thread.
    let buffers = (!is_service).then(|| engine.cx.requests.take_buffers());
    // SAFETY: the caller holds the lock, and the state is not used again.
    unsafe { raw_lock(runtime).unlock(()) };

    if wakes_sleepers {
        let _ = futex::wake(&runtime.wake_ups, futex::Flags::PRIVATE, i32::MAX as u32);
    }
    for waker in wakers {
        // One executor's panic must not cost the other futures their wake-ups, nor end the service thread.
        let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
    }
    if !is_service {
        drop(buffers);
        logging::flush(&MayBlock::OUTSIDE_LOCK);
    }
}

/// Decides when one wait yields, sleeps and ends. The clock is first read when the wait turns out not to be short.
struct Pace {
    request: Option<RequestKey>,
    timeout: Option<Duration>,
    /// When the wait began, and when it last saw work.
    clock: Option<(Instant, Instant)>,
    polls: u32,
}

impl Pace {
    /// Lets other threads in, or sleeps. It returns whether there is time left.
    #[cold]
    fn pause(&mut self, engine: &mut Guard<'_>, busy: bool) -> bool {
        let now = Instant::now();
        let (began, last_work) = self.clock.get_or_insert((now, now));
        if busy {
            *last_work = now;
        }
        let (left, idle) =
            (self.timeout.map(|timeout| timeout.saturating_sub(now - *began)), now - *last_work);
        if left == Some(Duration::ZERO) {
            return false;
        }
        if idle < SPIN || (idle < SPIN_ON_GPU && engine.waits_for_a_gpu()) {
            engine.yield_lock(idle >= SPIN_BEFORE_YIELDING);
        } else {
            engine.sleep(self.request, left);
            *last_work = Instant::now();
        }
        true
    }
}

impl Deref for Guard<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.state().engine
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.state_mut().engine
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the guard is not used again.
        unsafe { self.unlock() };
    }
}

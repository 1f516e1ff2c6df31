//! The lock around the engine, and how threads wait on it.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::lock_api::{Mutex, RawMutex};
use rustix::thread::{Timespec, futex};

use super::service::{self, Mode};
use super::{Engine, Report, RequestKey};
use crate::Error;
use crate::error::Result;
use crate::link::Wake;
use crate::protocol::sealed::WorkerId;
use crate::settings::Settings;
use crate::sys::fork::Generation;
use crate::sys::lock::RawLock;
use crate::sys::poll::Flag;
use crate::sys::process;

/// A waiter polls this long after the last sign of work, which is several times what waking costs.
const SPIN: Duration = Duration::from_micros(200);
/// A GPU rings no doorbell, so sleeping on ours would only hand the polling to the service thread. Sleeping
/// on a peer's would add a tenth to the time of a large batch.
const SPIN_ON_GPU: Duration = Duration::from_millis(20);
/// From here on a waiter offers its processor to others, in case the peer needs it.
const SPIN_ALONE: Duration = Duration::from_micros(10);
const POLLS_PER_CLOCK_READING: u32 = 64;

/// Who is looking at the engine, and who wants to be told.
#[derive(Default)]
pub(super) struct Attention {
    pub(super) service: Mode,
    /// Application threads that are polling in a wait, and those asleep in one.
    pub(super) spinning: u32,
    asleep: u32,
    descriptor_armed: bool,
    /// Rounds of progress by the application, and urgent frames handled by anybody.
    pub(super) polls: u64,
    pub(super) urgent: u64,
    /// A thread went away from work that no doorbell will announce.
    pub(super) left_over: bool,
    /// `Requests::news` as sleepers last heard it, and as the application last took it.
    news_told: u64,
    news_taken: u64,
    /// As `Worker::progress` last saw it.
    news_polled: u64,
}

/// What a worker's handles and its service thread share.
pub(crate) struct Core {
    pub(crate) id: WorkerId,
    pub(crate) generation: Generation,
    engine: Mutex<RawLock, Engine>,
    /// The futex that waiters sleep on. It changes only under the lock.
    wake_ups: AtomicU32,
    news_flag: Flag,
}

/// The locked engine. Letting go wakes whoever now has cause to wake.
pub(crate) struct Guard<'a> {
    core: &'a Core,
    in_service: bool,
}

impl Core {
    pub(crate) fn new(settings: Settings) -> Result<Arc<Self>> {
        let (engine, news_flag) = (Engine::new(settings)?, Flag::new()?);
        Ok(Arc::new(Self {
            id: engine.card.whereabouts.worker,
            generation: Generation::current(),
            engine: Mutex::new(engine),
            wake_ups: AtomicU32::new(0),
            news_flag,
        }))
    }

    pub(crate) fn start_service(self: &Arc<Self>) -> Result<JoinHandle<()>> {
        let (thread, core) = (std::thread::Builder::new().name("memferry".into()), self.clone());
        let poller = self.lock()?.poller.clone();
        let service = process::with_signals_blocked(|| thread.spawn(move || service::run(&core, &poller)));
        service.map_err(|cause| Error::system("start the service thread", cause))
    }

    /// It fails in a child of `fork`. There the engine is never dropped either, since its service thread never lets go.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<Guard<'_>> {
        self.generation.check()?;
        self.raw_lock().lock();
        Ok(Guard { core: self, in_service: false })
    }

    /// For a call that has no way to fail. In a child of `fork` it warns, and gives nothing.
    #[inline(always)]
    pub(crate) fn with<T: Default>(&self, call: impl FnOnce(&mut Guard<'_>) -> T) -> T {
        match self.lock() {
            Ok(mut engine) => call(&mut engine),
            Err(error) => {
                warn_of_inheritance(error);
                T::default()
            }
        }
    }

    /// For a drop, which a child of `fork` cannot help making.
    pub(crate) fn clean_up(&self, call: impl FnOnce(&mut Guard<'_>)) {
        if let Ok(mut engine) = self.lock() {
            call(&mut engine);
        }
    }

    /// For a thread of ours, which must not drop the application's buffers.
    pub(crate) fn lock_for_service(&self) -> Guard<'_> {
        self.raw_lock().lock();
        Guard { core: self, in_service: true }
    }

    #[inline]
    fn raw_lock(&self) -> &RawLock {
        // SAFETY: only a `Guard` unlocks it, and nothing else locks it.
        unsafe { self.engine.raw() }
    }

    #[inline]
    pub(crate) fn has_finished(&self, request: RequestKey) -> bool {
        self.lock().map_or(true, |engine| engine.requests.is_finished(request))
    }

    #[inline]
    pub(crate) fn wait_for(&self, request: RequestKey) -> Result<Report> {
        let mut engine = self.lock()?;
        engine.wait_until(None, |engine| engine.requests.is_finished(request));
        engine.requests.take(request)
    }

    pub(crate) fn arm(&self) -> bool {
        self.with(|engine| {
            engine.attention.descriptor_armed = false;
            self.news_flag.clear();
            engine.catch_up();
            engine.leave_to_service();
            engine.attention.descriptor_armed = !engine.take_news();
            engine.attention.descriptor_armed
        })
    }

    pub(crate) fn news_descriptor(&self) -> BorrowedFd<'_> {
        self.news_flag.as_fd()
    }

    /// Closes everything, and says whether the service thread saw the end of that in time. Time is up once
    /// `patience` has passed in which the network took nothing of what we had sent.
    pub(crate) fn shut_down(&self, patience: Duration) -> bool {
        let Ok(mut engine) = self.lock() else { return false };
        engine.begin_shutdown();
        let mut undelivered = engine.undelivered();
        while !engine.wait_until(Some(patience), |engine| engine.attention.service == Mode::Stopped) {
            let before = std::mem::replace(&mut undelivered, engine.undelivered());
            // A C program frees its buffers when this returns, and had no say in the invitation.
            if engine.has_guests() {
                warn_once!("dropping a worker waits for a peer that was stopped while it copied our memory");
            } else if undelivered >= before {
                if undelivered > 0 {
                    log!(
                        WARN,
                        "a worker was dropped with {undelivered} bytes that its peers do not take; if the process exits now, they are lost"
                    );
                }
                return false;
            }
        }
        true
    }
}

#[cold]
fn warn_of_inheritance(error: Error) {
    warn_once!("{error}");
}

/// One wait's sense of time. The clock is first read when the wait turns out not to be short.
struct Pace {
    timeout: Option<Duration>,
    /// When the wait began, and when it last saw work.
    clock: Option<(Instant, Instant)>,
    polls: u32,
}

impl Pace {
    /// Lets other threads in, or sleeps. It says whether there is time left.
    #[cold]
    fn go_on(&mut self, engine: &mut Guard<'_>, busy: bool) -> bool {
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
            engine.make_way(idle >= SPIN_ALONE);
        } else {
            engine.sleep(left);
            *last_work = Instant::now();
        }
        true
    }
}

impl Engine {
    pub(super) fn has_sleepers(&self) -> bool {
        self.attention.asleep > 0 || self.requests.awaited > 0 || self.attention.descriptor_armed
    }

    pub(crate) fn take_news(&mut self) -> bool {
        std::mem::replace(&mut self.attention.news_taken, self.requests.news) != self.requests.news
    }

    /// Like `take_news`, and unnoticed by it.
    #[inline]
    pub(crate) fn has_news_since_last_poll(&mut self) -> bool {
        std::mem::replace(&mut self.attention.news_polled, self.requests.news) != self.requests.news
    }

    /// The result, or else the waker is woken when there is one.
    pub(crate) fn take_or_wake(&mut self, request: RequestKey, waker: &Waker) -> Option<Result<Report>> {
        if !self.requests.is_finished(request) {
            self.poll();
        }
        if !self.requests.is_finished(request) {
            self.requests.set_waker(request, waker);
            self.leave_to_service();
        }
        self.requests.is_finished(request).then(|| self.requests.take(request))
    }

    /// For a thread that will not poll again until it is woken.
    pub(super) fn leave_to_service(&mut self) {
        if self.arm_links(Wake::Always) {
            self.attention.left_over = true;
        }
    }

    fn needs_service(&self) -> bool {
        match self.attention.service {
            Mode::Parked => self.has_own_work(),
            Mode::Watching => self.has_own_work() && self.has_sleepers(),
            Mode::Driving | Mode::Stopped => false,
        }
    }

    pub(super) fn call_service(&mut self) {
        if self.attention.service != Mode::Stopped {
            self.attention.service = Mode::Driving;
            self.recalls.alarm.set();
        }
    }
}

impl Guard<'_> {
    /// Drives the engine, and then sleeps, until it is `ready` or the timeout has passed.
    #[inline]
    pub(crate) fn wait_until(
        &mut self,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut Engine) -> bool,
    ) -> bool {
        if ready(self) {
            return true;
        }
        self.attention.spinning += 1;
        let mut pace = Pace { timeout, clock: None, polls: 0 };
        let is_ready = loop {
            let busy = self.poll();
            if ready(self) {
                break true;
            }
            // Loads that run ahead keep taking the line from a peer that is about to write it.
            std::hint::spin_loop();
            pace.polls = pace.polls.wrapping_add(1);
            let looks_up = busy || pace.polls.is_multiple_of(POLLS_PER_CLOCK_READING) || self.is_contended();
            if looks_up && !pace.go_on(self, busy) {
                break ready(self);
            }
        };
        self.attention.spinning -= 1;
        is_ready
    }

    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.core.raw_lock().is_contended()
    }

    /// Unlocks, wakes whoever has cause to wake, and lets another thread have its turn.
    pub(super) fn make_way(&mut self, give_up_processor: bool) {
        self.unlocked(|core| {
            if give_up_processor {
                std::thread::yield_now();
            }
            core.raw_lock().let_a_contender_in();
        });
    }

    fn unlocked(&mut self, work: impl FnOnce(&Core)) {
        /// A waker or a buffer's drop may panic, and the guard must hold the lock when it is dropped.
        struct Relock<'a>(&'a RawLock);
        impl Drop for Relock<'_> {
            fn drop(&mut self) {
                self.0.lock();
            }
        }
        let _relock = Relock(self.core.raw_lock());
        // SAFETY: we hold the lock, and leave the engine alone until we have it again.
        unsafe { self.core.release(self.in_service) };
        work(self.core);
    }

    /// Sleeps until there is news, or perhaps less. The caller has checked, under this lock, that it must.
    fn sleep(&mut self, timeout: Option<Duration>) {
        if self.arm_links(Wake::Always) {
            return self.make_way(false);
        }
        if self.attention.asleep == 0 {
            self.attention.news_told = self.requests.news;
        }
        self.attention.spinning -= 1;
        self.attention.asleep += 1;
        let seen = self.core.wake_ups.load(Relaxed);
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        self.unlocked(|core| _ = futex::wait(&core.wake_ups, futex::Flags::PRIVATE, seen, timeout.as_ref()));
        self.attention.asleep -= 1;
        self.attention.spinning += 1;
    }
}

impl Core {
    /// Unlocks, and wakes whoever now has cause to wake.
    ///
    /// # Safety
    ///
    /// This thread must hold the lock, and no reference into the engine.
    #[inline(always)]
    unsafe fn release(&self, in_service: bool) {
        // SAFETY: the caller holds the lock.
        unsafe {
            let engine = &*self.engine.data_ptr();
            let has_listeners = (engine.attention.asleep > 0) | engine.attention.descriptor_armed;
            let has_errands = !engine.requests.to_wake.is_empty() | !engine.requests.to_drop.is_empty();
            if has_listeners | has_errands | engine.has_own_work() {
                self.release_and_wake(in_service);
            } else {
                self.raw_lock().unlock(());
            }
        }
    }

    /// # Safety
    ///
    /// As for `release`.
    #[cold]
    unsafe fn release_and_wake(&self, in_service: bool) {
        // SAFETY: as for `release`.
        let engine = unsafe { &mut *self.engine.data_ptr() };
        if engine.needs_service() {
            engine.call_service();
        }
        let news = engine.requests.news;
        let has_news =
            engine.attention.asleep > 0 && std::mem::replace(&mut engine.attention.news_told, news) != news;
        if news != engine.attention.news_taken && std::mem::take(&mut engine.attention.descriptor_armed) {
            self.news_flag.set();
        }
        if has_news {
            self.wake_ups.fetch_add(1, Relaxed);
        }
        let wakers = std::mem::take(&mut engine.requests.to_wake);
        // A buffer's drop may block, or need a lock such as Python's, so it is left to an application thread.
        let _buffers = (!in_service).then(|| std::mem::take(&mut engine.requests.to_drop));
        // SAFETY: as for `release`; the engine is not used again.
        unsafe { self.raw_lock().unlock(()) };
        if has_news {
            let _ = futex::wake(&self.wake_ups, futex::Flags::PRIVATE, i32::MAX as u32);
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Deref for Guard<'_> {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        // SAFETY: a guard holds the lock, except inside `unlocked`.
        unsafe { &*self.core.engine.data_ptr() }
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        // SAFETY: as above.
        unsafe { &mut *self.core.engine.data_ptr() }
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: a guard holds the lock, and whatever borrowed the engine from it has gone.
        unsafe { self.core.release(self.in_service) };
    }
}

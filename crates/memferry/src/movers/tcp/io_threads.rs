//! The threads that serve one worker's bulk lanes.
//!
//! They wait on one epoll, which gives each ready lane to one thread for one turn, in rotation. So any thread serves any
//! lane, and a lane whose peer has stopped takes up none. A thread that finds work while no other is waiting starts
//! another, and one that has had none for a while exits.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::thread::{CpuSet, sched_setaffinity};
use slab::Slab;

use super::lane::{Failure, Lane, LaneIo, Turn};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::poll::{Flag, Poller};
use crate::sys::process::with_signals_blocked;

/// A thread exits after this long without work, unless it is the last.
const LINGER: Duration = Duration::from_millis(500);
/// The last thread does not exit, so its timeout can be long.
const WAIT_ALONE: Duration = Duration::from_secs(3600);
/// The poller's token for the flag that announces woken lanes.
const WOKEN: u64 = u64::MAX;

/// Names a lane among those that the threads serve.
pub(super) type LaneKey = usize;

/// The worker's handle. Dropping it ends the threads.
pub(super) struct IoThreads(Arc<Pool>);

struct Pool {
    poller: Poller,
    flag: Flag,
    state: Mutex<State>,
    /// The threads that are waiting on the poller, or are about to.
    waiting: AtomicUsize,
    max_threads: usize,
    cpus: Option<CpuSet>,
}

#[derive(Default)]
struct State {
    lanes: Slab<Arc<Served>>,
    /// The lanes that need a turn although their sockets may not be ready.
    woken: VecDeque<LaneKey>,
    threads: usize,
    is_shut_down: bool,
}

struct Served {
    lane: Arc<Lane>,
    /// How often the lane has been woken or found ready since a thread last finished serving it. Only the thread that
    /// raises this from 0 serves it.
    wakeups: AtomicUsize,
}

impl IoThreads {
    /// Starts the first of up to `max_threads`, which run on these processors.
    pub(super) fn start(max_threads: usize, cpus: Option<CpuSet>) -> Result<Self> {
        let (poller, flag) = (Poller::new()?, Flag::new()?);
        poller.watch_once(&flag, WOKEN)?;
        let pool =
            Arc::new(Pool { poller, flag, state: Mutex::default(), waiting: 0.into(), max_threads, cpus });
        pool.add_thread().map_err(|cause| Error::system("start an I/O thread", cause))?;
        Ok(Self(pool))
    }

    /// The lane's first turn follows a `wake`.
    pub(super) fn add(&self, lane: Arc<Lane>) -> LaneKey {
        self.0.state.lock().lanes.insert(Arc::new(Served { lane, wakeups: 0.into() }))
    }

    /// The caller holds the lane's lock, and closes its socket next.
    pub(super) fn remove(&self, key: LaneKey, io: &LaneIo) {
        self.0.poller.unwatch(&io.channel.socket);
        self.0.state.lock().lanes.remove(key);
    }

    pub(super) fn is_unused(&self) -> bool {
        self.0.state.lock().lanes.is_empty()
    }

    /// Gives the lane a turn soon.
    pub(super) fn wake(&self, key: LaneKey) {
        self.0.wake(key);
    }
}

impl Drop for IoThreads {
    fn drop(&mut self) {
        self.0.state.lock().is_shut_down = true;
        self.0.flag.set();
    }
}

impl Pool {
    fn wake(&self, key: LaneKey) {
        let mut state = self.state.lock();
        state.woken.push_back(key);
        if state.woken.len() == 1 {
            self.flag.set();
        }
    }

    /// Starts a thread, unless there are as many as allowed.
    fn add_thread(self: &Arc<Self>) -> std::io::Result<()> {
        let mut state = self.state.lock();
        if state.threads == self.max_threads {
            return Ok(());
        }
        state.threads += 1;
        drop(state);
        self.waiting.fetch_add(1, SeqCst);
        let (pool, thread) = (self.clone(), std::thread::Builder::new().name("memferry-io".into()));
        with_signals_blocked(|| thread.spawn(move || pool.run())).map(drop).inspect_err(|_| {
            self.waiting.fetch_sub(1, SeqCst);
            self.state.lock().threads -= 1;
        })
    }

    fn run(self: Arc<Self>) {
        if let Some(cpus) = self.cpus {
            // If the cpuset has shrunk since, the inherited affinity will do.
            let _ = sched_setaffinity(None, &cpus);
        }
        while let Some((key, served)) = self.next_lane() {
            if self.waiting.fetch_sub(1, SeqCst) == 1 {
                // If no thread can be started, the existing ones do its work.
                let _ = self.add_thread();
            }
            self.serve(key, &served);
            self.waiting.fetch_add(1, SeqCst);
        }
        self.waiting.fetch_sub(1, SeqCst);
    }

    /// Waits for a lane that needs a turn, or else counts the thread as gone.
    fn next_lane(&self) -> Option<(LaneKey, Arc<Served>)> {
        let mut timeout = LINGER;
        loop {
            let token = self.poller.wait_for_one(timeout);
            let mut state = self.state.lock();
            let key = match token {
                Some(WOKEN) => self.take_woken(&mut state),
                token => token.map(|token| token as LaneKey),
            };
            if state.is_shut_down || (token.is_none() && state.threads > 1) {
                state.threads -= 1;
                return None;
            }
            // A key may have gone to another lane since, for which a spare turn is harmless.
            if let Some((key, served)) = key.and_then(|key| Some((key, state.lanes.get(key)?))) {
                return Some((key, served.clone()));
            }
            timeout = if token.is_none() { WAIT_ALONE } else { LINGER };
        }
    }

    /// While the flag stays set, watching it again wakes the next thread: for the next lane, or to exit.
    fn take_woken(&self, state: &mut State) -> Option<LaneKey> {
        let key = state.woken.pop_front();
        if state.woken.is_empty() && !state.is_shut_down {
            self.flag.clear();
        }
        // Changing a watch that exists takes no memory, and so does not fail.
        let _ = self.poller.watch_once(&self.flag, WOKEN);
        key
    }

    fn serve(&self, key: LaneKey, served: &Served) {
        if served.wakeups.fetch_add(1, SeqCst) > 0 {
            return;
        }
        loop {
            let wakeups = served.wakeups.load(SeqCst);
            let mut guard = served.lane.io.lock();
            let goes_on = guard.as_mut().is_some_and(|io| self.take_turn(key, &served.lane, io));
            // The worker may be waiting for the lock, to take a job's memory back.
            MutexGuard::unlock_fair(guard);
            if !goes_on && served.wakeups.compare_exchange(wakeups, 0, SeqCst, SeqCst).is_ok() {
                return;
            }
        }
    }

    /// Returns whether this thread should give the lane another turn. Otherwise a later wake-up or its socket's
    /// readiness gives it one.
    fn take_turn(&self, key: LaneKey, lane: &Lane, io: &mut LaneIo) -> bool {
        let turn = catch_unwind(AssertUnwindSafe(|| io.take_turn(lane, true))).unwrap_or_else(|_| {
            let message = "an I/O thread panicked; this is a bug in memferry";
            io.fail(Failure::Fatal(Error::new(ErrorKind::System, message)));
            Turn::default()
        });
        // While another thread is free, no lane is kept waiting, and this one's buffers stay in this core's cache.
        if turn.has_more && self.waiting.load(SeqCst) > 0 {
            return true;
        }
        if turn.interest.reads && io.channel.has_buffered_input() {
            self.wake(key);
        } else if (turn.interest.reads || turn.interest.writes)
            && let Err(error) = self.poller.watch_once_for(&io.channel.socket, key as u64, turn.interest)
        {
            io.fail(Failure::Fatal(error));
        }
        false
    }
}

//! Making the application's streams wait for us.
//!
//! A stream waits on a counter in host memory, so letting it go is a plain store that no driver lock can hold
//! up. While it waits, any call that waits for the whole context, as freeing and unmapping do, would block
//! for good, and every other thread's calls with it. Ours are postponed until no stream waits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{Context, Error, Registration, Result, Stream};

const WAIT_GREATER_OR_EQUAL: u32 = 0;

/// Calls that have been postponed for this long are worth a warning.
const LONG_POSTPONED: Duration = Duration::from_secs(5);

/// What [`keep_watch`] has to tell.
#[derive(Clone, Copy, Debug)]
pub enum Alarm {
    /// A stream's time was up, and it has gone on.
    TimedOut,
    /// For seconds, there has been no moment to make the postponed calls.
    NoRespite,
}

/// It is ours and never freed, so writing it is safe even after its context has gone.
#[repr(align(4096))]
struct Page([AtomicU32; 1024]);

/// It only grows, so it can serve the next wait before the GPU has seen the last one end.
#[derive(Clone, Copy)]
struct Counter {
    word: &'static AtomicU32,
    device_address: u64,
    context: u64,
}

struct Waiting {
    counter: Counter,
    stream: u64,
    deadline: Option<Instant>,
}

struct State {
    waiting: BTreeMap<u64, Waiting>,
    last_id: u64,
    spare: Vec<Counter>,
    postponed: Vec<Box<dyn FnOnce() + Send>>,
    /// When to raise the alarm about them, unless that has been done.
    overdue: Option<Instant>,
    /// Threads in a call that waits for a whole context. No wait begins meanwhile.
    releasing: usize,
    /// The warden has taken the postponed calls, and not finished them.
    catching_up: bool,
}

static STATE: Mutex<State> = Mutex::new(State {
    waiting: BTreeMap::new(),
    last_id: 0,
    spare: Vec::new(),
    postponed: Vec::new(),
    overdue: None,
    releasing: 0,
    catching_up: false,
});
static CHANGED: Condvar = Condvar::new();

/// A waiting stream blocks a hardware queue, and our own stream needs one that is free.
static MAX_WAITING_STREAMS: LazyLock<usize> = LazyLock::new(|| {
    let queues = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok().and_then(|count| count.parse().ok());
    queues.unwrap_or(8usize).clamp(1, 32) - 1
});

impl State {
    /// Says whether it was still waiting.
    fn let_go(&mut self, id: u64) -> bool {
        let Some(Waiting { counter, .. }) = self.waiting.remove(&id) else { return false };
        counter.word.fetch_add(1, Ordering::Release);
        self.spare.push(counter);
        if self.waiting.is_empty() && !self.postponed.is_empty() {
            CHANGED.notify_all();
        }
        true
    }
}

/// Holds a stream up until it is dropped or its time is up. [`keep_watch`] must be running.
#[derive(Debug)]
pub struct Wait(u64);

impl Wait {
    /// Work queued on the stream from now on waits.
    pub fn begin(stream: &Stream, timeout: Duration) -> Result<Self> {
        let context = stream.context;
        // Loading waits for the whole context too.
        context.load_kernel()?;
        let _entered = context.enter()?;
        let mut state = STATE.lock();
        let counter = loop {
            if state.releasing > 0 {
                CHANGED.wait(&mut state);
                continue;
            }
            let others = state.waiting.values().filter(|other| other.counter.context == context.id());
            let others: BTreeSet<_> =
                others.map(|other| other.stream).filter(|&id| id != stream.id).collect();
            if others.len() >= *MAX_WAITING_STREAMS {
                return Err(Error::TooManyWaits(others.len()));
            }
            if let Some(index) = state.spare.iter().rposition(|counter| counter.context == context.id()) {
                break state.spare.swap_remove(index);
            }
            let more = MutexGuard::unlocked(&mut state, || new_counters(context))?;
            state.spare.extend(more);
        };
        let (id, value) = (state.last_id + 1, counter.word.load(Ordering::Relaxed).wrapping_add(1));
        state.last_id = id;
        state.waiting.insert(
            id,
            Waiting { counter, stream: stream.id, deadline: Instant::now().checked_add(timeout) },
        );
        drop(state);
        CHANGED.notify_all();

        let wait = Self(id);
        // SAFETY: the stream is valid, and the counter is never freed.
        unsafe {
            context.driver.cuStreamWaitValue32_v2(
                stream.handle,
                counter.device_address,
                value,
                WAIT_GREATER_OR_EQUAL,
            )?
        };
        Ok(wait)
    }

    /// Lets the stream go on. It returns false if its time was up first.
    pub fn end(self) -> bool {
        STATE.lock().let_go(std::mem::ManuallyDrop::new(self).0)
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        STATE.lock().let_go(self.0);
    }
}

fn new_counters(context: &'static Context) -> Result<Vec<Counter>> {
    let page: &Page = Box::leak(Box::new(Page([const { AtomicU32::new(0) }; 1024])));
    // SAFETY: the page is never freed.
    let registration = unsafe { Registration::within(context, page.0.as_ptr() as u64, size_of::<Page>())? };
    let start = std::mem::ManuallyDrop::new(registration).device_address(context)?;
    let counter = |(device_address, word)| Counter { word, device_address, context: context.id() };
    Ok((start..).step_by(size_of::<u32>()).zip(&page.0).map(counter).collect())
}

/// Runs calls that wait for a whole context: now, or when no stream waits for us any more.
pub fn when_no_stream_waits(calls: impl FnOnce() + Send + 'static) {
    let mut state = STATE.lock();
    if state.waiting.is_empty() {
        release(&mut state, calls);
    } else {
        if state.postponed.is_empty() {
            state.overdue = Some(Instant::now() + LONG_POSTPONED);
            CHANGED.notify_all();
        }
        state.postponed.push(Box::new(calls));
    }
}

/// Whether [`when_no_stream_waits`] would postpone.
pub fn any_stream_waits() -> bool {
    !STATE.lock().waiting.is_empty()
}

/// Whether anything given to [`when_no_stream_waits`] has had to wait, and is not done yet.
pub fn has_postponed_calls() -> bool {
    let state = STATE.lock();
    state.catching_up || !state.postponed.is_empty()
}

fn release(state: &mut MutexGuard<'_, State>, calls: impl FnOnce()) {
    state.releasing += 1;
    MutexGuard::unlocked(state, calls);
    state.releasing -= 1;
    CHANGED.notify_all();
}

/// The body of a thread that ends waits whose time is up, and makes the postponed calls. It calls the driver only
/// while no stream waits, so a blocked driver cannot stop it.
pub fn keep_watch(raise: impl Fn(Alarm)) -> ! {
    let mut state = STATE.lock();
    loop {
        if state.waiting.is_empty() && !state.postponed.is_empty() {
            let postponed = std::mem::take(&mut state.postponed);
            (state.catching_up, state.overdue) = (true, None);
            release(&mut state, || postponed.into_iter().for_each(|calls| calls()));
            state.catching_up = false;
            continue;
        }
        let deadlines = state.waiting.iter().filter_map(|(&id, waiting)| Some((waiting.deadline?, Some(id))));
        match deadlines.chain(state.overdue.map(|overdue| (overdue, None))).min() {
            None => CHANGED.wait(&mut state),
            Some((deadline, _)) if Instant::now() < deadline => _ = CHANGED.wait_until(&mut state, deadline),
            Some((_, Some(id))) => {
                state.let_go(id);
                MutexGuard::unlocked(&mut state, || raise(Alarm::TimedOut));
            }
            Some((_, None)) => {
                state.overdue = None;
                MutexGuard::unlocked(&mut state, || raise(Alarm::NoRespite));
            }
        }
    }
}

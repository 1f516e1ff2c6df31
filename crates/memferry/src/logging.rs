//! Logs go to `tracing` or, in a program that has no subscriber, to standard error.
//!
//! A thread of their own writes them. Most arise under a worker's lock, where a full pipe would freeze the worker and
//! a subscriber that calls the worker would deadlock.

use std::any::Any;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Level, dispatcher};

use crate::sys::blocking::{BlockingThread, MayBlock};
use crate::sys::fork::PerProcess;

macro_rules! log {
    ($level:ident, $($message:tt)*) => {
        if $crate::logging::is_wanted(tracing::Level::$level) {
            let emit = |message: &str| tracing::event!(tracing::Level::$level, "{message}");
            $crate::logging::enqueue(tracing::Level::$level, format!($($message)*), emit)
        }
    };
}

/// Logs a warning the first time that this place in the code is reached.
macro_rules! warn_once {
    ($($message:tt)*) => {{
        static WARNED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !WARNED.swap(true, std::sync::atomic::Ordering::Relaxed) {
            log!(WARN, $($message)*)
        }
    }};
}

const LEVELS: [Level; 5] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE];
/// While this many lines wait to be written, further ones are counted and dropped.
const MAX_BACKLOG: usize = 4096;
/// How long a call into the library waits for its lines to be written before it returns regardless.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

const THREAD_NAME: &str = "memferry-log";

static THREAD: BlockingThread = BlockingThread::new(THREAD_NAME);
/// How many of `LEVELS` are printed when there is no subscriber.
static PRINTED_LEVELS: AtomicUsize = AtomicUsize::new(2);
static DROPPED_LINES: AtomicUsize = AtomicUsize::new(0);
/// The writer outlasted `FLUSH_TIMEOUT`, so nobody waits for it until it has caught up.
static IS_STUCK: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_WRITING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn set_level(filter: LevelFilter) {
    PRINTED_LEVELS.store(LEVELS.iter().filter(|&&level| level <= filter).count(), Relaxed);
}

/// The calling thread's subscriber, if it has one.
fn subscriber() -> Option<Dispatch> {
    dispatcher::get_default(|dispatch| (!dispatch.is::<NoSubscriber>()).then(|| dispatch.clone()))
}

pub(crate) fn is_wanted(level: Level) -> bool {
    match subscriber() {
        Some(_) => level <= LevelFilter::current(),
        None => LEVELS[..PRINTED_LEVELS.load(Relaxed)].contains(&level),
    }
}

/// `emit` hands the message to `tracing`, from a call site that carries its level and module.
pub(crate) fn enqueue(level: Level, message: String, emit: fn(&str)) {
    if THREAD.backlog() >= MAX_BACKLOG {
        DROPPED_LINES.fetch_add(1, Relaxed);
        return;
    }
    let subscriber = subscriber();
    THREAD.run(move |_| {
        IS_WRITING.set(true);
        match subscriber {
            Some(subscriber) => dispatcher::with_default(&subscriber, || emit(&message)),
            None => print(level, &message),
        }
        IS_WRITING.set(false);
        if THREAD.backlog() == 1 {
            IS_STUCK.store(false, Relaxed);
            if let dropped @ 1.. = DROPPED_LINES.swap(0, Relaxed) {
                log!(
                    WARN,
                    "{dropped} log lines were dropped, because they came faster than they could be written"
                );
            }
        }
    });
}

/// Whether [`flush`] has anything to wait for.
#[inline]
pub(crate) fn is_pending() -> bool {
    THREAD.is_busy()
}

/// Lets the queued lines out before a call returns to the application, which may exit next.
pub(crate) fn flush(may_block: &MayBlock) {
    let may_wait = is_pending() && !IS_STUCK.load(Relaxed) && !IS_WRITING.get();
    if may_wait && !THREAD.wait_until_idle(FLUSH_TIMEOUT, may_block) {
        IS_STUCK.store(true, Relaxed);
    }
}

/// Uses a single write, so that the lines of several processes do not mix.
fn print(level: Level, message: &str) {
    let line = format!("memferry[{}] {level}: {message}\n", std::process::id());
    let _ = rustix::io::retry_on_intr(|| rustix::io::write(std::io::stderr(), line.as_bytes()));
}

/// Logs what the `explain` setting asked for, whatever the level.
pub(crate) fn explain(message: String) {
    enqueue(Level::INFO, message, |message| tracing::info!(target: "memferry::explain", "{message}"));
}

/// Logs a panic that was caught on a thread of ours.
pub(crate) fn report_panic(thread: &str, panic: Box<dyn Any + Send>) {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let cause = formatted.or(panic.downcast_ref().copied()).unwrap_or("no message");
    if thread == THREAD_NAME {
        // The subscriber panicked, and might do so again on hearing of it.
        IS_WRITING.set(false);
        print(Level::ERROR, &format!("a log line was lost, because its subscriber panicked: {cause}"));
    } else {
        log!(ERROR, "the thread {thread} panicked, which is a bug in memferry: {cause}");
    }
}

/// Logs a warning, unless this process has already given the same one.
pub(crate) fn warn_if_new(message: String) {
    static WARNED: PerProcess<Mutex<BTreeSet<String>>> = PerProcess::new();
    let is_new = WARNED.lock().insert(message.clone());
    if is_new {
        log!(WARN, "{message}");
    }
}

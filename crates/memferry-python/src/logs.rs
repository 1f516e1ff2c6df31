//! Queues the library's logs for `logging`. They arise under the worker's lock and on its threads, where Python
//! code must not run.

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::fork::ProcessLocal;
use crate::inbox::EventQueue;
use crate::python;

/// Log messages, each with its level in `logging`.
type Logs = EventQueue<(u8, String)>;

/// This process's log queue. A child of `fork` makes a new one, or it would consume its parent's wake-ups.
static LOGS: AtomicPtr<ProcessLocal<Logs>> = AtomicPtr::new(std::ptr::null_mut());

/// True if the latest `take_logs` returned any, so that another thread may still be passing them to `logging`.
static MAY_BE_DELIVERING: AtomicBool = AtomicBool::new(false);

fn logs() -> Option<&'static Logs> {
    // SAFETY: `LOGS` is null or points to a leaked queue.
    unsafe { LOGS.load(Acquire).as_ref() }.filter(|logs| logs.is_from_this_process()).map(|logs| &**logs)
}

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        let level = match *event.metadata().level() {
            // The user asked for explanations, and by default `logging` shows nothing below a warning.
            _ if event.metadata().target() == "memferry::explain" => 30,
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        };
        let Some(logs) = logs() else { return };
        event.record(&mut |_: &Field, message: &dyn fmt::Debug| logs.post((level, format!("{message:?}"))));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Starts collecting logs. Call it once in each process. The descriptor is readable while logs are queued.
#[pyfunction]
pub(crate) fn log_descriptor() -> PyResult<i32> {
    let logs = Box::leak(Box::new(ProcessLocal::new(EventQueue::new()?)));
    let descriptor = logs.descriptor();
    LOGS.store(logs, Release);
    let _ = tracing::subscriber::set_global_default(Collector);
    Ok(descriptor)
}

#[pyfunction]
pub(crate) fn take_logs() -> Vec<(u8, String)> {
    let taken = logs().map(EventQueue::take).unwrap_or_default();
    MAY_BE_DELIVERING.store(!taken.is_empty(), Release);
    taken
}

/// Passes queued logs to `logging` now, so that a call's warnings appear before it returns.
pub(crate) fn deliver(py: Python<'_>) -> PyResult<()> {
    // The Python function takes a lock, and so also waits for logs that another thread has taken.
    if logs().is_some_and(|logs| !logs.is_empty()) || MAY_BE_DELIVERING.load(Acquire) {
        python!(py, "_logging", "deliver")?.call0()?;
    }
    Ok(())
}

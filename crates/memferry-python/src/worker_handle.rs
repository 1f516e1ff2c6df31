//! Shared ownership of a worker, which lives until it is closed or its last endpoint, region and request is
//! gone.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::{OrRaise, raise};
use crate::fork::ProcessLocal;
use crate::inbox::{Awaiters, Inbox};
use crate::settings::Settings;
use crate::waiting::{self, wait_in_destructor, wait_without_gil};
use crate::{exit, logs};

/// The workers that are open or closing. It is locked only under the GIL, and so never during a `fork`.
static ALL_WORKERS: Mutex<Vec<Weak<ProcessLocal<Lifetime>>>> = Mutex::new(Vec::new());

/// A worker, and how far its closing has come.
///
/// A dedicated thread closes the worker. So any number of callers can wait for that, Ctrl-C and an event loop can stop waiting,
/// and it does not matter which calls other threads are in.
struct Lifetime {
    /// `None` once closing has begun.
    worker: Mutex<Option<Arc<memferry::Worker>>>,
    is_closed: Mutex<bool>,
    has_closed: Condvar,
    awaiters: Awaiters,
}

impl Lifetime {
    fn begin_closing(this: &Arc<ProcessLocal<Self>>, py: Python<'_>) {
        let Some(worker) = this.worker.lock().take() else { return };
        let lifetime = this.clone();
        let close = move || {
            worker.close(exit::has_begun);
            drop(worker);
            *lifetime.is_closed.lock() = true;
            lifetime.has_closed.notify_all();
            lifetime.awaiters.wake_all();
        };
        // The closure is shared so that it can still be run here if no thread can be started.
        let close = Arc::new(Mutex::new(Some(close)));
        let run = move || close.lock().take().map_or((), |close| close());
        if waiting::spawn("memferry-close", run.clone()).is_err() {
            py.detach(run);
        }
    }

    /// Blocks, so the caller must not hold the GIL.
    fn closes_within(&self, timeout: Duration) -> bool {
        let mut is_closed = self.is_closed.lock();
        self.has_closed.wait_while_for(&mut is_closed, |is_closed| !*is_closed, timeout);
        *is_closed
    }

    fn wait_closed(&self, py: Python<'_>) -> PyResult<()> {
        wait_without_gil(py, None, |slice| self.closes_within(slice)).map(drop)
    }
}

pub(crate) struct WorkerHandle {
    lifetime: Arc<ProcessLocal<Lifetime>>,
    /// What logs call the worker.
    pub(crate) name: String,
}

impl WorkerHandle {
    /// Starts a worker with these keyword settings.
    pub(crate) fn start(py: Python<'_>, keywords: Option<&Bound<'_, PyDict>>) -> PyResult<Arc<Self>> {
        let settings = Settings::new(py, keywords)?;
        settings.start_logging()?;
        let builder = settings.builder()?;
        let worker = py.detach(|| builder.build()).or_raise()?;
        let name = format!("{worker:?}");
        let lifetime = Arc::new(ProcessLocal::new(Lifetime {
            worker: Mutex::new(Some(Arc::new(worker))),
            is_closed: Mutex::new(false),
            has_closed: Condvar::new(),
            awaiters: Awaiters::default(),
        }));
        let mut all = ALL_WORKERS.lock();
        if all.len() == all.capacity() {
            all.retain(|lifetime| lifetime.strong_count() > 0);
        }
        all.push(Arc::downgrade(&lifetime));
        drop(all);
        let handle = Arc::new(Self { lifetime, name });
        // `close_all` may have run already, and nothing else would close a daemon thread's worker.
        exit::check()?;
        logs::deliver(py)?;
        Ok(handle)
    }

    pub(crate) fn worker(&self) -> PyResult<Arc<memferry::Worker>> {
        let worker = self.lifetime.checked()?.worker.lock().clone();
        worker.ok_or_else(|| raise("ClosedError", "the worker was closed"))
    }

    /// False from the moment that closing has begun, and in a child of `fork`.
    pub(crate) fn is_open(&self) -> bool {
        self.lifetime.is_from_this_process() && self.lifetime.worker.lock().is_some()
    }

    /// Returns when the worker is closed, whoever began that. After Ctrl-C the closing goes on.
    pub(crate) fn close(&self, py: Python<'_>) -> PyResult<()> {
        if !self.lifetime.is_from_this_process() {
            return Ok(());
        }
        Lifetime::begin_closing(&self.lifetime, py);
        self.lifetime.wait_closed(py)
    }

    /// Begins to close the worker, and returns whether it is closed. If not, `inbox` receives `token` when it is.
    pub(crate) fn close_and_notify(&self, py: Python<'_>, inbox: &Inbox, token: u64) -> bool {
        if !self.lifetime.is_from_this_process() {
            return true;
        }
        self.lifetime.awaiters.add(inbox, token);
        Lifetime::begin_closing(&self.lifetime, py);
        *self.lifetime.is_closed.lock()
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        if !self.is_open() {
            return;
        }
        // Only Python objects hold handles, so this thread has the GIL.
        Python::try_attach(|py| {
            Lifetime::begin_closing(&self.lifetime, py);
            wait_in_destructor(py, Duration::MAX, |slice| self.lifetime.closes_within(slice))
        });
    }
}

fn lifetimes() -> Vec<Arc<ProcessLocal<Lifetime>>> {
    let mut all: Vec<_> = ALL_WORKERS.lock().iter().filter_map(Weak::upgrade).collect();
    all.retain(|lifetime| lifetime.is_from_this_process());
    all
}

/// The workers of this process whose closing has not begun.
pub(crate) fn open_workers() -> Vec<Arc<memferry::Worker>> {
    lifetimes().iter().filter_map(|lifetime| lifetime.worker.lock().clone()).collect()
}

/// Closes every worker at exit, so that no transfer touches memory that the interpreter is about to free.
#[pyfunction]
pub(crate) fn close_all(py: Python<'_>) -> PyResult<()> {
    exit::begin();
    let all = lifetimes();
    all.iter().for_each(|lifetime| Lifetime::begin_closing(lifetime, py));
    all.iter().try_for_each(|lifetime| lifetime.wait_closed(py))
}

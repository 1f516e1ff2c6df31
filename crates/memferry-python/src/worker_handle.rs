//! Shared ownership of a worker, which lives until it is closed or its last endpoint, region and request is
//! gone.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::{invalid, raise};
use crate::fork::ProcessLocal;
use crate::logs;

/// The longest that a wait blocks before it checks for signals.
const SLICE: Duration = Duration::from_millis(50);

static ALL_WORKERS: Mutex<Vec<Weak<WorkerHandle>>> = Mutex::new(Vec::new());

pub(crate) struct WorkerHandle {
    worker: ProcessLocal<Mutex<Option<Arc<memferry::Worker>>>>,
}

impl WorkerHandle {
    pub(crate) fn new(worker: memferry::Worker) -> Arc<Self> {
        let handle = Arc::new(Self { worker: ProcessLocal::new(Some(Arc::new(worker)).into()) });
        let mut handles = ALL_WORKERS.lock();
        handles.retain(|handle| handle.strong_count() > 0);
        handles.push(Arc::downgrade(&handle));
        handle
    }

    pub(crate) fn worker(&self) -> PyResult<Arc<memferry::Worker>> {
        let worker = self.worker.checked()?.lock().clone();
        worker.ok_or_else(|| raise("ClosedError", "the worker was closed"))
    }

    /// Closes the worker. This may block, so the caller must not hold the GIL.
    pub(crate) fn close(&self) {
        let Some(worker) = self.worker.is_from_this_process().then(|| self.worker.lock().take()).flatten()
        else {
            return;
        };
        // Waiting threads release the worker at the end of their slice. A handler that closes its own worker
        // never does, so the wait is bounded.
        let began = Instant::now();
        while Arc::strong_count(&worker) > 1 && began.elapsed() < 10 * SLICE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        // Release the GIL: closing may wait for a peer, and other Python threads must keep running.
        if Python::try_attach(|py| py.detach(|| self.close())).is_none() {
            self.close();
        }
    }
}

/// Closes every worker at exit, so that no transfer touches memory that the interpreter is about to free.
#[pyfunction]
pub(crate) fn close_all(py: Python<'_>) {
    let handles: Vec<_> = ALL_WORKERS.lock().iter().filter_map(Weak::upgrade).collect();
    py.detach(|| handles.iter().for_each(|handle| handle.close()));
}

pub(crate) fn duration(seconds: f64) -> PyResult<Duration> {
    match seconds {
        0.0.. => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        _ => Err(invalid(format!("the timeout is {seconds}, but must be 0 or more seconds"))),
    }
}

/// Calls `wait` with short timeouts, and handles signals between the calls. Returns whether `wait` succeeded in
/// time.
pub(crate) fn wait_in_slices(
    py: Python<'_>,
    timeout: Option<f64>,
    mut wait: impl FnMut(Duration) -> PyResult<bool>,
) -> PyResult<bool> {
    let (timeout, began) = (timeout.map_or(Ok(Duration::MAX), duration)?, Instant::now());
    loop {
        let is_ready = wait(timeout.saturating_sub(began.elapsed()).min(SLICE))?;
        logs::deliver(py)?;
        if is_ready || began.elapsed() >= timeout {
            return Ok(is_ready);
        }
        py.check_signals()?;
    }
}

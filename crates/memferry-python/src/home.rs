//! The life of a worker, which lasts until it is closed or nothing that came from it is left.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::{invalid, raise};
use crate::fork::Uninherited;
use crate::logs;

/// How long a wait goes without a look at signals.
const SLICE: Duration = Duration::from_millis(50);

static HOMES: Mutex<Vec<Weak<Home>>> = Mutex::new(Vec::new());

pub(crate) struct Home {
    worker: Uninherited<Mutex<Option<Arc<memferry::Worker>>>>,
}

impl Home {
    pub(crate) fn new(worker: memferry::Worker) -> Arc<Self> {
        let home = Arc::new(Self { worker: Uninherited::new(Some(Arc::new(worker)).into()) });
        let mut homes = HOMES.lock();
        homes.retain(|home| home.strong_count() > 0);
        homes.push(Arc::downgrade(&home));
        home
    }

    pub(crate) fn worker(&self) -> PyResult<Arc<memferry::Worker>> {
        let worker = self.worker.ours()?.lock().clone();
        worker.ok_or_else(|| raise("ClosedError", "the worker was closed"))
    }

    /// The caller must not have the GIL.
    pub(crate) fn close(&self) {
        let Some(worker) = self.worker.is_ours().then(|| self.worker.lock().take()).flatten() else { return };
        // Other threads let go at the end of their slice. A handler that closes its own worker never does.
        let began = Instant::now();
        while Arc::strong_count(&worker) > 1 && began.elapsed() < 10 * SLICE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        // Closing may wait for a peer, which must not stop the other threads.
        if Python::try_attach(|py| py.detach(|| self.close())).is_none() {
            self.close();
        }
    }
}

/// Closes every worker, so that at the exit nothing touches memory that the interpreter is about to free.
#[pyfunction]
pub(crate) fn close_all(py: Python<'_>) {
    let homes: Vec<_> = HOMES.lock().iter().filter_map(Weak::upgrade).collect();
    py.detach(|| homes.iter().for_each(|home| home.close()));
}

pub(crate) fn duration(seconds: f64) -> PyResult<Duration> {
    match seconds {
        0.0.. => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        _ => Err(invalid(format!("the timeout is {seconds}, but must be 0 or more seconds"))),
    }
}

/// Waits in slices, between which signals are handled. It says whether `wait` succeeded in time.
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

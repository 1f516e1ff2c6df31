//! Waiting so that Ctrl-C works. Python runs signal handlers only on the main thread, and only when it has control.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::exceptions::{PyKeyboardInterrupt, PyRuntimeError};
use pyo3::prelude::*;

use crate::errors::invalid;
use crate::{exit, logs};

/// The longest that the main thread blocks before it checks for signals.
pub(crate) const SLICE: Duration = Duration::from_millis(50);

pub(crate) fn duration(seconds: f64) -> PyResult<Duration> {
    match seconds {
        0.0.. => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        _ => Err(invalid(format!("the timeout is {seconds}, but must be 0 or more seconds"))),
    }
}

fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

/// Calls `wait` until it succeeds or `timeout` seconds have passed, and returns whether it succeeded.
///
/// The main thread waits in short slices, and handles signals between them. Any other thread sleeps through the rest
/// after its first slice, so that hundreds of them cost nothing.
pub(crate) fn wait_in_slices(
    py: Python<'_>,
    timeout: Option<f64>,
    mut wait: impl FnMut(Duration) -> PyResult<bool>,
) -> PyResult<bool> {
    exit::protect_thread();
    let (timeout, began) = (timeout.map_or(Ok(Duration::MAX), duration)?, Instant::now());
    let mut slice = SLICE;
    loop {
        let is_ready = wait(timeout.saturating_sub(began.elapsed()).min(slice))?;
        logs::deliver(py)?;
        if is_ready || began.elapsed() >= timeout {
            return Ok(is_ready);
        }
        py.check_signals()?;
        if !is_main_thread() {
            slice = Duration::MAX;
        }
    }
}

/// `wait_in_slices`, for a `wait` that blocks and cannot fail. The GIL is released during each slice.
pub(crate) fn wait_without_gil(
    py: Python<'_>,
    timeout: Option<f64>,
    wait: impl Fn(Duration) -> bool + Sync,
) -> PyResult<bool> {
    wait_in_slices(py, timeout, |slice| Ok(py.detach(|| wait(slice))))
}

/// Waits without the GIL where no exception can be raised, as in a destructor. Returns whether `wait` succeeded in time.
///
/// Ctrl-C ends the wait, and is raised when Python next has control.
pub(crate) fn wait_in_destructor(
    py: Python<'_>,
    timeout: Duration,
    wait: impl Fn(Duration) -> bool + Sync,
) -> bool {
    exit::protect_thread();
    let began = Instant::now();
    while !py.detach(|| wait(timeout.saturating_sub(began.elapsed()).min(SLICE))) {
        if began.elapsed() >= timeout || is_interrupted(py) {
            return false;
        }
    }
    true
}

fn is_interrupted(py: Python<'_>) -> bool {
    // A destructor may run while an exception propagates, and a signal handler must not see that.
    let propagating = PyErr::take(py);
    let is_interrupted = match py.check_signals() {
        Ok(()) => false,
        Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => {
            // SAFETY: the call has no preconditions.
            unsafe { pyo3::ffi::PyErr_SetInterrupt() };
            true
        }
        Err(error) => {
            error.write_unraisable(py, None);
            true
        }
    };
    if let Some(error) = propagating {
        error.restore(py);
    }
    is_interrupted
}

/// Starts a thread with every signal blocked, like all of memferry's.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // SAFETY: both sets are initialised before they are read, and the caller's mask is restored.
    unsafe {
        let (mut all, mut previous) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut previous);
        let started = std::thread::Builder::new().name(name.to_owned()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &previous, std::ptr::null_mut());
        started.map(drop)
    }
}

/// Makes a call that has no timeout on a thread of its own. After Ctrl-C it runs to its end there, and its result is
/// dropped.
pub(crate) fn call_interruptibly<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    spawn("memferry-call", move || drop(sender.send(call())))?;
    let (receiver, mut outcome) = (Mutex::new(receiver), Err(RecvTimeoutError::Timeout));
    wait_in_slices(py, None, |slice| {
        outcome = py.detach(|| receiver.lock().recv_timeout(slice));
        Ok(!matches!(outcome, Err(RecvTimeoutError::Timeout)))
    })?;
    outcome.map_err(|_| PyRuntimeError::new_err("the call panicked, which is a bug in memferry"))
}

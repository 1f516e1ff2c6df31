//! Protection against `fork`. A child drops the Python objects that it inherited, and their destructors must
//! not close or revoke what the parent still uses.

use std::ops::Deref;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::PyResult;

use crate::errors::raise;

/// The number of forks between the process that loaded this module and the current one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Counts forks with `pthread_atfork`. Python's own fork hooks run too late: by then the child has dropped the
/// objects of the parent's other threads.
pub(crate) fn count_forks() -> std::io::Result<()> {
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler only touches an atomic, and Python never unloads an extension.
    match unsafe { libc::pthread_atfork(None, None, Some(in_child)) } {
        0 => Ok(()),
        code => Err(std::io::Error::from_raw_os_error(code)),
    }
}

/// A value that is dropped only in the process that created it. A child of `fork` leaks it.
pub(crate) struct ProcessLocal<T> {
    value: std::mem::ManuallyDrop<T>,
    generation: u32,
}

impl<T> ProcessLocal<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: std::mem::ManuallyDrop::new(value), generation: GENERATION.load(Relaxed) }
    }

    /// The value, or `ClosedError` in a child of `fork`. Use this before taking a lock that another thread may
    /// have held at the fork.
    pub(crate) fn checked(&self) -> PyResult<&T> {
        let message = "this was inherited through fork, and works only in the process that made it; start a new worker here";
        if self.is_from_this_process() { Ok(&self.value) } else { Err(raise("ClosedError", message)) }
    }

    pub(crate) fn is_from_this_process(&self) -> bool {
        self.generation == GENERATION.load(Relaxed)
    }
}

impl<T: Default> Default for ProcessLocal<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.is_from_this_process() {
            // SAFETY: nothing uses the value after this.
            unsafe { std::mem::ManuallyDrop::drop(&mut self.value) };
        }
    }
}

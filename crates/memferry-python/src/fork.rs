//! A forked child drops what it inherited without being asked to, and that must not undo its parent's work.

use std::ops::Deref;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::PyResult;

use crate::errors::raise;

/// How many forks lie between the process that loaded us and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Python's own hooks come too late: by then it has dropped what the other threads held.
pub(crate) fn watch() -> std::io::Result<()> {
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler only touches an atomic, and Python never unloads an extension.
    match unsafe { libc::pthread_atfork(None, None, Some(in_child)) } {
        0 => Ok(()),
        code => Err(std::io::Error::from_raw_os_error(code)),
    }
}

/// A value that only the process which made it drops.
pub(crate) struct Uninherited<T> {
    value: std::mem::ManuallyDrop<T>,
    generation: u32,
}

impl<T> Uninherited<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: std::mem::ManuallyDrop::new(value), generation: GENERATION.load(Relaxed) }
    }

    /// For what another thread may have had locked.
    pub(crate) fn ours(&self) -> PyResult<&T> {
        let message = "this was inherited through fork, and works only in the process that made it; start a new worker here";
        if self.is_ours() { Ok(&self.value) } else { Err(raise("ClosedError", message)) }
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.generation == GENERATION.load(Relaxed)
    }
}

impl<T: Default> Default for Uninherited<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for Uninherited<T> {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: nothing uses the value after this.
            unsafe { std::mem::ManuallyDrop::drop(&mut self.value) };
        }
    }
}

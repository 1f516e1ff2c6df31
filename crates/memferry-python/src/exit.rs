//! The exit of the interpreter, while daemon threads may be in any call.
//!
//! Two things would abort the process. A daemon thread that printed a traceback for its closed worker could hold the lock
//! of `sys.stderr` for ever, so it gets a silent `SystemExit` instead. And before 3.14, Python ends a thread that asks for
//! the GIL during finalization with `pthread_exit`, whose unwinding cannot cross Rust's frames. That can happen wherever
//! Python code runs beneath ours, even in a `__del__`. So such a thread is parked before the unwinding starts, which is
//! what Python 3.14 does itself.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;

/// The thread that runs the `atexit` functions, once ours has begun.
static EXITING_THREAD: OnceLock<libc::pthread_t> = OnceLock::new();

fn current_thread() -> libc::pthread_t {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() }
}

pub(crate) fn begin() {
    EXITING_THREAD.get_or_init(current_thread);
}

pub(crate) fn has_begun() -> bool {
    EXITING_THREAD.get().is_some()
}

fn is_other_thread_exiting() -> bool {
    EXITING_THREAD.get().is_some_and(|&thread| thread != current_thread())
}

/// Raises `SystemExit` if another thread is ending the interpreter.
pub(crate) fn check() -> PyResult<()> {
    if is_other_thread_exiting() { Err(PySystemExit::new_err(())) } else { Ok(()) }
}

/// Room for the C library's `struct _pthread_cleanup_buffer`.
type CleanupBuffer = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(
        buffer: *mut CleanupBuffer,
        routine: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: c_int);
}

/// A cancellation cleanup handler, which `pthread_exit` runs. glibc runs one when the unwinding has passed its buffer, and
/// counts a buffer that is not on the stack as passed. So this one is on the heap, and runs before any frame is unwound.
struct Cleanup(*mut CleanupBuffer);

impl Cleanup {
    fn push() -> Self {
        extern "C" fn park(_: *mut c_void) {
            while is_other_thread_exiting() {
                std::thread::park();
            }
        }
        let buffer = Box::into_raw(Box::default());
        // SAFETY: the buffer stays allocated until `drop` has popped it, on this thread.
        unsafe { _pthread_cleanup_push(buffer, park, ptr::null_mut()) };
        Self(buffer)
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the buffer, which came from a box. Once popped, it is not used again.
        unsafe {
            _pthread_cleanup_pop(self.0, 0);
            drop(Box::from_raw(self.0));
        }
    }
}

/// Makes sure that finalization parks this thread, and does not unwind it. It lasts for the life of the thread, and is
/// called wherever Python code may run beneath ours.
#[inline]
pub(crate) fn protect_thread() {
    thread_local! {
        static CLEANUP: Cleanup = Cleanup::push();
    }
    // This fails only in a thread that is already ending.
    let _ = CLEANUP.try_with(|_| ());
}

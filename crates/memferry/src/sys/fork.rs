//! Keeps a child of `fork` from using its parent's state.
//!
//! The child has none of our threads, and any lock may have been held by one of them. So it never touches what its
//! parent made: inherited objects give errors, and process-wide tables start afresh. It also closes our sockets at
//! once, because while any process holds a socket, its other end does not learn of the parent's death.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use parking_lot::lock_api::Mutex;

use super::lock::RawLock;
use crate::error::Result;
use crate::{Error, ErrorKind};

static GENERATION: AtomicU32 = AtomicU32::new(0);
/// Every socket of ours. The lock is held across a fork, so that the child inherits no socket that is not listed.
static SOCKETS: Mutex<RawLock, BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// Identifies the process that made an object, as the number of forks since the process that loaded the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u32);

impl Generation {
    pub(crate) fn current() -> Self {
        register_fork_handlers();
        Self(GENERATION.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(inherited()) }
    }
}

#[cold]
fn inherited() -> Error {
    let message = "this was inherited through fork, and works only in the process that made it; start a new worker here";
    Error::new(ErrorKind::Closed, message)
}

fn register_fork_handlers() {
    extern "C" fn before() {
        std::mem::forget(SOCKETS.lock());
    }

    extern "C" fn in_parent() {
        // SAFETY: `before` took the lock on this thread, and forgot the guard.
        unsafe { SOCKETS.force_unlock(()) };
    }

    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
        in_parent();
        for socket in std::mem::take(&mut *SOCKETS.lock()) {
            // SAFETY: the socket belongs to an engine of an earlier generation, which is never used or dropped.
            unsafe { libc::close(socket) };
        }
    }

    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.load(Relaxed) && !IS_REGISTERED.swap(true, Relaxed) {
        // SAFETY: the C library removes the handlers if we are unloaded.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
}

/// Opens sockets that a child of `fork` will close. Each must be closed with `close_socket`.
pub(super) fn open_sockets<const N: usize>(
    open: impl FnOnce() -> rustix::io::Result<[OwnedFd; N]>,
) -> rustix::io::Result<[OwnedFd; N]> {
    register_fork_handlers();
    let mut sockets = SOCKETS.lock();
    open().inspect(|opened| sockets.extend(opened.iter().map(AsRawFd::as_raw_fd)))
}

pub(super) fn close_socket(socket: OwnedFd) {
    let mut sockets = SOCKETS.lock();
    sockets.remove(&socket.as_raw_fd());
    drop(socket);
}

/// A static that starts with its default value, and is reset to it in a child of `fork`.
pub(crate) struct PerProcess<T: Send + Sync>(AtomicPtr<(Generation, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    #[cold]
    fn renew(&self, stale: *mut (Generation, T)) -> &T {
        let fresh = Box::into_raw(Box::new((Generation::current(), T::default())));
        if self.0.compare_exchange(stale, fresh, AcqRel, Acquire).is_err() {
            // SAFETY: another thread published its value first, so ours was never shared.
            drop(unsafe { Box::from_raw(fresh) });
        }
        self
    }
}

impl<T: Default + Send + Sync> Deref for PerProcess<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        let latest = self.0.load(Acquire);
        // SAFETY: a value that was published is never freed.
        match unsafe { latest.as_ref() } {
            Some((generation, value)) if generation.is_current() => value,
            _ => self.renew(latest),
        }
    }
}

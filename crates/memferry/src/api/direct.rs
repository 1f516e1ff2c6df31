//! Fast paths to a peer's region: gets, puts and atomics that finish within their call, gathered puts, and mappings.

use std::fmt;
use std::sync::Arc;
use std::task::Poll;

use crate::memory::{Local, Mapped};
use crate::protocol::frame::Place;
use crate::protocol::shape::Direction;
use crate::rma::{Position, land_puts};
use crate::{Atomic, Done, Endpoint, Error, Fetched, Memory, Path, RemoteRegion, Request, View, Word};

impl Endpoint {
    /// Where the view starts, if it is one run of bytes in a region of this endpoint, and no stream must be waited for.
    #[inline(always)]
    fn position_of<'a>(&self, view: View<'a, RemoteRegion>) -> Option<Position<'a>> {
        let region = view.region;
        let is_one_run = !view.is_strided() && (view.is_explicit() || !region.has_strides());
        if !is_one_run || region.endpoint() != self || self.follows_a_stream() {
            return None;
        }
        Some(Position {
            endpoint: self.id(),
            region: region.id_ref(),
            part: view.part as u64,
            offset: view.at(0),
        })
    }

    /// Makes a short get or put on this thread, or returns `None` if it must take the general path.
    ///
    /// # Safety
    ///
    /// The caller must hold the memory, and for a get be free to write it.
    #[inline(always)]
    unsafe fn try_copy(
        &self,
        direction: Direction,
        memory: Memory,
        remote: View<'_, RemoteRegion>,
    ) -> Option<Path> {
        if !Local::is_plainly_host(memory) {
            return None;
        }
        let at = self.position_of(remote)?;
        let mut guard = self.runtime().lock().ok()?;
        let engine = &mut *guard;
        // SAFETY: the memory is on the host, and the caller vouches for it.
        let path =
            unsafe { engine.rma.try_copy(direction, (memory.address, memory.length), at, &mut engine.cx) };
        guard.unlock_after_small_message();
        path
    }

    /// Like [`try_put`](Self::try_put), but the bytes have landed when this returns, as a finished request promises.
    ///
    /// # Safety
    ///
    /// The memory must be readable.
    #[inline(always)]
    pub(super) unsafe fn try_land_put(&self, from: Memory, to: View<'_, RemoteRegion>) -> Option<Path> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.try_put(from, to) }.inspect(|_| land_puts())
    }

    /// The fast path of [`put_from`](Self::put_from), without the wait until the peer can see the bytes. A
    /// [flush](Self::flush) makes them visible. It is for libucp, and may change in any release.
    ///
    /// # Safety
    ///
    /// The memory must be readable.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn try_put(&self, from: Memory, to: View<'_, RemoteRegion>) -> Option<Path> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.try_copy(Direction::Put, from, to) }
    }

    /// The fast path of [`get_into`](Self::get_into). It is for libucp, and may change in any release.
    ///
    /// # Safety
    ///
    /// The memory must be free to be written.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn try_get(&self, into: Memory, from: View<'_, RemoteRegion>) -> Option<Path> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.try_copy(Direction::Get, into, from) }
    }

    /// The fast path of [`atomic`](Self::atomic), which updates the word on this thread. It is for libucp, and may
    /// change in any release.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_atomic<W: Word>(&self, word: View<'_, RemoteRegion>, atomic: Atomic<W>) -> Option<Fetched<W>> {
        let at = self.position_of(word)?;
        let mut guard = self.runtime().lock().ok()?;
        let engine = &mut *guard;
        let fetched = engine.rma.try_atomic(atomic.update(), at, &mut engine.cx);
        guard.unlock_after_small_message();
        fetched.map(|(previous, path)| Fetched::new(previous, path))
    }

    /// A [put](Self::put) that copies its bytes, so that many small ones can travel together. If `earlier` is a request
    /// that this returned and whose puts have yet to leave, it covers this put too, and the result is `None`. Such a
    /// request cannot be cancelled. It is for libucp, and may change in any release.
    #[doc(hidden)]
    #[must_use]
    pub fn put_gathered(
        &self,
        bytes: &[u8],
        to: View<'_, RemoteRegion>,
        earlier: Option<&Request>,
    ) -> Option<Request> {
        let (memory, length) = (Memory::host(bytes.as_ptr(), bytes.len()), bytes.len() as u64);
        if earlier.is_none_or(Request::peek)
            // SAFETY: the bytes are borrowed, and only read.
            && let Some(path) = unsafe { self.try_land_put(memory, to) }
        {
            return Some(Request::finished(Done::untimed((), length, path)));
        }
        let earlier = earlier
            .and_then(Request::pending)
            .filter(|(runtime, _)| std::ptr::eq(*runtime, &**self.runtime()));
        let started = self
            .position_of(to)
            .ok_or_else(|| {
                Error::invalid("a gathered put takes no strides, no stream and no other endpoint's region")
            })
            .and_then(|at| self.runtime().lock()?.gather_put(bytes, at, earlier.map(|(_, key)| key)));
        started.transpose().map(|started| Request::on(self, started, ()))
    }
}

/// A peer's [`SharedBuffer`](crate::SharedBuffer) in our address space. It is for libucp, and may change in any release.
///
/// It stays mapped until this is dropped, but a revocation does not wait for that: whoever uses the pointer must agree
/// with the peer on when to stop.
#[doc(hidden)]
#[derive(Clone)]
pub struct MappedPart {
    mapping: Arc<Mapped>,
    offset: u64,
}

impl MappedPart {
    /// The part's first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        (self.mapping.address() + self.offset) as *mut u8
    }
}

impl fmt::Debug for MappedPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MappedPart").field(&self.as_ptr()).finish()
    }
}

impl RemoteRegion {
    /// Waits until the peer has described the region, and returns a part if it is a shared buffer on this host. It is for
    /// libucp, and may change in any release.
    #[doc(hidden)]
    pub fn map(&self, part: usize) -> Option<MappedPart> {
        let (endpoint, place) = (self.endpoint(), Place { region: self.id(), part: part as u64 });
        let mut found = Poll::Pending;
        endpoint.runtime().lock().ok()?.poll_until(None, None, |engine| {
            found = engine.rma.mapping_of(endpoint.id(), place, &engine.cx);
            found.is_ready()
        });
        let Poll::Ready(Some((mapping, offset))) = found else { return None };
        Some(MappedPart { mapping, offset })
    }
}

impl Memory {
    /// Whether this is known to be host memory without asking a GPU's driver. It is for libucp, and may change in any
    /// release.
    #[doc(hidden)]
    #[inline]
    pub fn is_plainly_host(self) -> bool {
        Local::is_plainly_host(self)
    }
}

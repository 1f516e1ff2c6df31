//! Operations in flight, and their results.

use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::ptr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::error::Result;
use crate::peer_id::PeerId;
use crate::requests::{Report, RequestKey};
use crate::runtime::Runtime;
use crate::{Endpoint, Failure, Path};

/// A request that succeeded.
#[non_exhaustive]
pub struct Done<B = ()> {
    /// The buffer that the request held.
    pub buffer: B,
    /// How many bytes moved.
    pub length: u64,
    /// The path that the bytes took.
    pub path: Path,
    /// The duration. A `Duration` has a 32-bit field, and storing that would stall the wider loads that move a small
    /// message's result.
    nanoseconds: u64,
}

impl<B> Done<B> {
    #[inline(always)]
    pub(super) fn untimed(buffer: B, length: u64, path: Path) -> Self {
        Self { buffer, length, path, nanoseconds: 0 }
    }

    /// How long the transfer took, however much later its result was collected.
    ///
    /// A get, put or atomic is timed from its call, and a send from when it is offered to the receiver. The duration is zero
    /// for a request that moves no bytes, and for what takes about as long as reading the clock would: a message that
    /// travels inline, a read of bytes that have already arrived, and a short access that the calling thread makes to
    /// a peer's [`SharedBuffer`](crate::SharedBuffer).
    pub fn duration(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds)
    }
}

/// A receive that succeeded.
#[non_exhaustive]
pub struct Received<B> {
    /// The receive buffer, with the message in its first `length` bytes. The rest is unchanged.
    pub buffer: B,
    /// The sender.
    pub peer: Endpoint,
    /// The message's tag, or the id of an active message.
    pub tag: u64,
    /// The length of the message in bytes.
    pub length: u64,
    /// The path that the message took.
    pub path: Path,
    nanoseconds: u64,
}

impl<B> Received<B> {
    /// How long the payload took to arrive once the message had matched. It is zero if the payload came inline.
    pub fn duration(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds)
    }
}

/// The result of a [`Request`] that succeeds: [`Done`], [`Received`] or [`Fetched`](crate::Fetched). No other type can
/// implement this.
#[allow(private_interfaces, reason = "they seal the trait")]
pub trait Outcome: Sized {
    /// The buffer that the request holds, and gives back.
    type Buffer: Send + 'static;

    #[doc(hidden)]
    fn assemble(runtime: Arc<Runtime>, report: Report, buffer: Self::Buffer) -> Self;
}

#[allow(private_interfaces)]
impl<B: Send + 'static> Outcome for Done<B> {
    type Buffer = B;

    #[inline]
    fn assemble(_: Arc<Runtime>, Report { length, path, nanoseconds, .. }: Report, buffer: B) -> Self {
        Self { buffer, length, path, nanoseconds }
    }
}

#[allow(private_interfaces)]
impl<B: Send + 'static> Outcome for Received<B> {
    type Buffer = B;

    #[inline]
    fn assemble(runtime: Arc<Runtime>, report: Report, buffer: B) -> Self {
        let Report { length, path, sender, tag, nanoseconds } = report;
        Self { buffer, peer: Endpoint::new(runtime, sender), tag, length, path, nanoseconds }
    }
}

/// What a finished request gives: its outcome, or its error and its buffer.
type Completion<T> = Result<T, Failure<<T as Outcome>::Buffer>>;

enum State<T: Outcome> {
    Pending {
        runtime: Arc<Runtime>,
        key: RequestKey,
        buffer: T::Buffer,
    },
    /// The operation finished or failed within the call that started it.
    Finished(Completion<T>),
    Taken,
}

/// An operation that holds a buffer, and ends in a `T` or a [`Failure`], either of which gives it back.
///
/// [Poll](Self::is_finished) it, [wait](Self::wait) for it, or `.await` it on any runtime. Once it has
/// finished, also by failing or being cancelled, nothing touches its buffer any more.
///
/// Dropping a receive or a read cancels it. Any other request that is dropped runs to its end, and the worker keeps its
/// buffer until then.
#[must_use = "only the request tells whether the operation succeeded"]
pub struct Request<T: Outcome = Done>(State<T>);

impl<T: Outcome> Request<T> {
    #[inline]
    pub(crate) fn new(runtime: &Arc<Runtime>, started: Result<RequestKey>, buffer: T::Buffer) -> Self {
        Self::started(runtime, PeerId::NOBODY, started, buffer)
    }

    /// Like `new`, but an error in `started` is counted in this endpoint's metrics.
    #[inline]
    pub(crate) fn on(endpoint: &Endpoint, started: Result<RequestKey>, buffer: T::Buffer) -> Self {
        Self::started(endpoint.runtime(), endpoint.id(), started, buffer)
    }

    #[inline]
    fn started(runtime: &Arc<Runtime>, peer: PeerId, started: Result<RequestKey>, buffer: T::Buffer) -> Self {
        Self(match started {
            Ok(key) => State::Pending { runtime: runtime.clone(), key, buffer },
            Err(error) => State::Finished(Err(Failure { error: runtime.note_refusal(peer, error), buffer })),
        })
    }

    #[inline]
    pub(crate) fn finished(outcome: T) -> Self {
        Self(State::Finished(Ok(outcome)))
    }

    /// Makes progress without blocking, and returns true if [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        let Some((runtime, key)) = self.pending() else { return true };
        let Ok(mut engine) = runtime.lock() else { return true };
        if !engine.cx.requests.is_finished(key) {
            engine.poll();
        }
        engine.cx.requests.is_finished(key)
    }

    /// Like [`is_finished`](Self::is_finished), but makes no progress. Use it in a loop that calls
    /// [`progress`](crate::Worker::progress) once for all its requests.
    #[inline(always)]
    pub fn peek(&self) -> bool {
        self.pending().is_none_or(|(runtime, key)| runtime.has_finished(key))
    }

    /// Waits at most `timeout`, and returns true if the request has finished. Otherwise it stays pending.
    #[must_use = "the request may still be pending"]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let Some((runtime, key)) = self.pending() else { return true };
        let Ok(mut engine) = runtime.lock() else { return true };
        engine.wait_for_request(key, Some(timeout))
    }

    /// Waits at most `timeout` until neither this worker nor a peer can touch the request's memory. Returns false if
    /// the time ran out first.
    ///
    /// For a [revocation](crate::Region::revoke) or a [close](Endpoint::close) this can be well before the request
    /// finishes, since it does not wait for a peer that has no copy under way, even a stopped one. Host memory may then
    /// be reused or freed. GPU memory may be reused but not freed, because a peer may have it mapped until the request
    /// has finished. For any other request this is the same as [`wait_timeout`](Self::wait_timeout).
    #[must_use = "a peer may still be touching the memory"]
    pub fn wait_quiesced(&self, timeout: Duration) -> bool {
        let Some((runtime, key)) = self.pending() else { return true };
        let Ok(mut engine) = runtime.lock() else { return true };
        engine.poll_until(Some(key), Some(timeout), |engine| engine.try_quiesce_request(key))
    }

    /// Waits until the request has finished, and gives the buffer back.
    ///
    /// # Panics
    ///
    /// If the request has already given its buffer back, by being polled to the end as a future.
    #[inline(always)]
    pub fn wait(self) -> Completion<T> {
        // Moving the whole state out, as safe code would, costs a third of a small message's time. Dropping it on a
        // panic would cost as much, so a panic in `wait_for` leaks the buffer.
        let this = ManuallyDrop::new(self);
        // SAFETY: each field is read once, and never dropped in place.
        unsafe {
            match &this.0 {
                State::Finished(Ok(outcome)) => Ok(ptr::read(outcome)),
                State::Finished(Err(failure)) => Err(ptr::read(failure)),
                State::Pending { runtime, key, buffer } => {
                    let result = runtime.wait_for(*key);
                    Self::end(ptr::read(runtime), result, ptr::read(buffer))
                }
                State::Taken => panic!("the request was already awaited"),
            }
        }
    }

    /// Asks the operation to stop. It has stopped only once the request has finished: with
    /// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), or normally if it was too late to cancel.
    ///
    /// A message cannot be cancelled once it has matched a receive. A read that has taken bytes succeeds with just
    /// those. Writes, atomics, flushes, revocations and closes cannot be cancelled.
    pub fn cancel(&self) {
        if let Some((runtime, key)) = self.pending() {
            runtime.with(|engine| engine.cancel(key));
        }
    }

    /// The peers that a revocation still waits for. It is empty for any other request.
    pub fn held_up_by(&self) -> Vec<Endpoint> {
        let State::Pending { runtime, key, .. } = &self.0 else { return Vec::new() };
        let peers = runtime.with(|engine| engine.holders_of(*key));
        peers.into_iter().map(|peer| Endpoint::new(runtime.clone(), peer)).collect()
    }

    #[inline(always)]
    pub(crate) fn pending(&self) -> Option<(&Runtime, RequestKey)> {
        if let State::Pending { runtime, key, .. } = &self.0 { Some((runtime, *key)) } else { None }
    }

    #[inline(always)]
    fn end(runtime: Arc<Runtime>, result: Result<Report>, buffer: T::Buffer) -> Completion<T> {
        match result {
            Ok(report) => Ok(T::assemble(runtime, report, buffer)),
            Err(error) => Err(Failure { error, buffer }),
        }
    }

    #[cold]
    fn abandon(state: State<T>) {
        if let State::Pending { runtime, key, buffer } = state {
            runtime.clean_up(|engine| engine.abandon(key, Box::new(buffer)));
        }
    }
}

impl<T: Outcome> Unpin for Request<T> {}

impl<T: Outcome> Future for Request<T> {
    type Output = Completion<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let take_or_wake = |(runtime, key): (&Runtime, _)| match runtime.lock() {
            Ok(mut engine) => engine.take_or_wake(key, context.waker()),
            Err(error) => Some(Err(error)),
        };
        let result = self.pending().map(take_or_wake);
        if let Some(None) = result {
            return Poll::Pending;
        }
        match (std::mem::replace(&mut self.0, State::Taken), result.flatten()) {
            (State::Pending { runtime, buffer, .. }, Some(result)) => {
                Poll::Ready(Self::end(runtime, result, buffer))
            }
            (State::Finished(completion), _) => Poll::Ready(completion),
            _ => Poll::Pending,
        }
    }
}

impl<T: Outcome> Drop for Request<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let State::Pending { .. } = self.0 {
            Self::abandon(std::mem::replace(&mut self.0, State::Taken));
        }
    }
}

impl<T: Outcome> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

impl<B> fmt::Debug for Done<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Done").field("length", &self.length).field("path", &self.path).finish_non_exhaustive()
    }
}

impl<B> fmt::Debug for Received<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { peer, tag, length, path, .. } = self;
        let mut fields = f.debug_struct("Received");
        fields.field("peer", peer).field("tag", tag).field("length", length).field("path", path);
        fields.finish_non_exhaustive()
    }
}

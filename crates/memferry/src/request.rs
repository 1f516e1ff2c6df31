//! Operations in flight, and what they end with.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::engine::{Core, Report, RequestKey, Started};
use crate::error::Result;
use crate::{Endpoint, Error, ErrorKind, Failure, Path};

/// A request that succeeded.
#[non_exhaustive]
pub struct Done<B = ()> {
    /// The buffer that the request held.
    pub buffer: B,
    /// How many bytes moved.
    pub length: u64,
    /// How they travelled.
    pub path: Path,
}

/// A receive that succeeded.
#[non_exhaustive]
pub struct Received<B> {
    /// The message is in its first `length` bytes. The rest is unchanged.
    pub buffer: B,
    /// The sender.
    pub peer: Endpoint,
    /// The tag that it was sent with, or the id of an active message.
    pub tag: u64,
    /// The length of the message in bytes.
    pub length: u64,
    /// How it travelled.
    pub path: Path,
}

enum State {
    Finished(Result<Report>),
    Pending(Arc<Core>, RequestKey),
    Taken,
}

/// An operation that holds a buffer `B` and ends in a `T`, or in a [`Failure`] with the same buffer.
///
/// [Poll](Self::is_finished) it, [wait](Self::wait) for it, or `.await` it on any runtime. Once it has
/// finished, also by failing or being cancelled, nothing touches its buffer any more.
///
/// Dropping a receive cancels it. Any other request that is dropped runs to its end, and the worker keeps its
/// buffer until then.
#[must_use = "only the request tells whether the operation succeeded"]
pub struct Request<B: Send + 'static = (), T = Done<B>> {
    state: State,
    buffer: Option<B>,
    assemble: fn(Report, B) -> Result<T, Failure<B>>,
}

impl<B: Send + 'static> Request<B> {
    #[inline]
    pub(crate) fn new(core: &Arc<Core>, started: Result<Started>, buffer: B) -> Self {
        Self::with(core, started, buffer, |report, buffer| {
            Ok(Done { buffer, length: report.length, path: report.path })
        })
    }
}

impl<B: Send + 'static> Request<B, Received<B>> {
    #[inline]
    pub(crate) fn receive(core: &Arc<Core>, started: Result<Started>, buffer: B) -> Self {
        Self::with(core, started, buffer, |Report { length, path, origin }, buffer| match origin {
            Some((peer, tag)) => Ok(Received { buffer, peer, tag, length, path }),
            None => {
                Err(Failure { error: Error::new(ErrorKind::Protocol, "a message has no sender"), buffer })
            }
        })
    }
}

impl<B: Send + 'static, T> Request<B, T> {
    #[inline]
    fn with(
        core: &Arc<Core>,
        started: Result<Started>,
        buffer: B,
        assemble: fn(Report, B) -> Result<T, Failure<B>>,
    ) -> Self {
        let state = match started {
            Ok(Started::Pending(key)) => State::Pending(core.clone(), key),
            Ok(Started::Finished(report)) => State::Finished(Ok(report)),
            Err(error) => State::Finished(Err(error)),
        };
        Self { state, buffer: Some(buffer), assemble }
    }

    /// Makes progress without blocking, and says whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        let State::Pending(core, key) = &self.state else { return true };
        let mut engine = core.lock();
        if !engine.requests.is_finished(*key) {
            engine.poll();
        }
        engine.requests.is_finished(*key)
    }

    /// Waits at most `timeout`, and says whether the request has finished. If not, it stays pending.
    #[must_use = "the request may still be pending"]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let State::Pending(core, key) = &self.state else { return true };
        core.wait_until(Some(timeout), |engine| engine.requests.is_finished(*key).then_some(())).is_some()
    }

    /// Waits for the end, and gives the buffer back.
    ///
    /// # Panics
    ///
    /// If the request has already given its buffer back, by being polled to the end as a future.
    #[inline]
    pub fn wait(mut self) -> Result<T, Failure<B>> {
        if let State::Pending(core, key) = &self.state
            && let Some(result) = core.wait_until(None, |engine| engine.requests.take(*key))
        {
            self.state = State::Finished(result);
        }
        self.take().expect("the request was already awaited")
    }

    /// Asks for the operation to stop. It has only once the request has finished: with
    /// [`ErrorKind::Cancelled`], or as usual if it was too late.
    ///
    /// It is too late for a message once it has matched a receive. Notifications, flushes, revocations and
    /// closes cannot be cancelled once under way.
    pub fn cancel(&self) {
        if let State::Pending(core, key) = &self.state {
            core.lock().cancel(*key);
        }
    }

    pub(crate) fn pending(&self) -> Option<(&Arc<Core>, RequestKey)> {
        match &self.state {
            State::Pending(core, key) => Some((core, *key)),
            _ => None,
        }
    }

    #[inline]
    fn take(&mut self) -> Option<Result<T, Failure<B>>> {
        let State::Finished(result) = std::mem::replace(&mut self.state, State::Taken) else { return None };
        let buffer = self.buffer.take()?;
        Some(match result {
            Ok(report) => (self.assemble)(report, buffer),
            Err(error) => Err(Failure { error, buffer }),
        })
    }
}

impl<B: Send + 'static, T> Unpin for Request<B, T> {}

impl<B: Send + 'static, T> Future for Request<B, T> {
    type Output = Result<T, Failure<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let State::Pending(core, key) = &self.state {
            let Some(result) = core.lock().take_or_wake(*key, context.waker()) else { return Poll::Pending };
            self.state = State::Finished(result);
        }
        self.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<B: Send + 'static, T> Drop for Request<B, T> {
    #[inline]
    fn drop(&mut self) {
        if let State::Pending(core, key) = &self.state {
            let buffer = Box::new(self.buffer.take());
            core.lock().abandon(*key, buffer);
        }
    }
}

impl<B: Send + 'static, T> fmt::Debug for Request<B, T> {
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
        fields
            .field("peer", peer)
            .field("tag", tag)
            .field("length", length)
            .field("path", path)
            .finish_non_exhaustive()
    }
}

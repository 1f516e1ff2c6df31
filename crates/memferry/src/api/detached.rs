//! Receives that have no [`Request`](crate::Request). All of this is for libucp, and may change in any release.
//!
//! libucp has a request of its own for each receive. Keeping one of ours beside it would lock the worker six times for a
//! message, where these calls lock it twice. A worker that uses them must not call [`Worker::finished`].

use std::collections::VecDeque;

use super::inspect;
use crate::engine::Engine;
use crate::error::Result;
use crate::memory::Local;
use crate::peer_id::PeerId;
use crate::protocol::matching::Pattern;
use crate::requests::{Report, RequestKey};
use crate::{Memory, Path, Worker};

/// The message that a receive has taken.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Matched {
    pub tag: u64,
    pub length: u64,
    pub path: Path,
}

impl Matched {
    #[inline(always)]
    fn of(Report { tag, length, path, .. }: Report) -> Self {
        Self { tag, length, path }
    }
}

/// Names a pending receive for [`Worker::cancel_receive`].
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct ReceiveId(RequestKey);

/// Whether a receive has finished within the call that posted it.
#[doc(hidden)]
#[derive(Debug)]
pub enum PostOutcome {
    Finished(Result<Matched>),
    Pending(ReceiveId),
}

/// The report that a request has finished.
#[doc(hidden)]
#[derive(Debug)]
pub enum Finished {
    /// The token of a request that was [watched](Worker::watch).
    Watched(u64),
    /// The token and the result of a receive that was [posted](Worker::post_receive).
    Receive(u64, Result<Matched>),
}

/// What [`Worker::progress_into`] has found.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Polled {
    /// What [`Worker::progress`] would have returned.
    pub was_busy: bool,
    /// Handlers have run, or there are [events](Worker::events).
    pub has_messages_or_events: bool,
}

#[inline(always)]
fn take_finished(engine: &mut Engine, finished: &mut VecDeque<Finished>) {
    while let Some((token, detached)) = engine.cx.requests.next_token() {
        finished.push_back(match detached {
            Some(request) => Finished::Receive(token, engine.cx.take_result(request).map(Matched::of)),
            None => Finished::Watched(token),
        });
    }
}

#[inline(always)]
fn take_result_or_watch(engine: &mut Engine, request: RequestKey, token: u64) -> PostOutcome {
    if engine.cx.requests.is_finished(request) {
        return PostOutcome::Finished(engine.cx.take_result(request).map(Matched::of));
    }
    engine.cx.requests.watch_detached(request, token);
    PostOutcome::Pending(ReceiveId(request))
}

impl Worker {
    /// Receives a message from any peer, whose tag equals `tag` in the bits of `mask`. A receive that stays pending is
    /// reported later under its token, which no other pending receive may have.
    ///
    /// # Safety
    ///
    /// The memory must be free to be written, until the receive has finished or the worker has shut down.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn post_receive(&self, memory: Memory, tag: u64, mask: u64, token: u64) -> PostOutcome {
        let pattern = Pattern { tag, mask, ..Pattern::ANY };
        // SAFETY: the caller vouches for the memory.
        let outcome = unsafe {
            match Local::is_plainly_host(memory) {
                true => self.post_on_host(memory.address, memory.length, &pattern, token),
                false => self.post_anywhere(memory, &pattern, token),
            }
        };
        outcome.unwrap_or_else(|error| {
            PostOutcome::Finished(Err(self.runtime().note_refusal(PeerId::NOBODY, error)))
        })
    }

    /// # Safety
    ///
    /// As for `post_receive`, and the bytes must be on the host.
    #[inline(always)]
    unsafe fn post_on_host(
        &self,
        address: u64,
        length: u64,
        pattern: &Pattern,
        token: u64,
    ) -> Result<PostOutcome> {
        let mut engine = self.runtime().lock()?;
        // SAFETY: the caller vouches for the bytes.
        if let Some(report) = unsafe { engine.try_receive(pattern, address, length) } {
            engine.unlock_after_small_message();
            return Ok(PostOutcome::Finished(Ok(Matched::of(report))));
        }
        let request = engine.receive_on_host(address, length, pattern)?;
        Ok(take_result_or_watch(&mut engine, request, token))
    }

    /// # Safety
    ///
    /// As for `post_receive`.
    #[inline(never)]
    unsafe fn post_anywhere(&self, memory: Memory, pattern: &Pattern, token: u64) -> Result<PostOutcome> {
        let local = inspect(memory)?;
        if !local.is_on_gpu() {
            // SAFETY: the caller vouches for the memory, and it is on the host.
            return unsafe { self.post_on_host(local.address, local.length, pattern, token) };
        }
        let mut engine = self.runtime().lock()?;
        let request = engine.receive(local, *pattern, None)?;
        Ok(take_result_or_watch(&mut engine, request, token))
    }

    /// Cancels the pending receive with this id and token, unless it has matched. If the receive finishes within this
    /// call, its result is returned and not reported again.
    #[doc(hidden)]
    pub fn cancel_receive(&self, ReceiveId(request): ReceiveId, token: u64) -> Option<Result<Matched>> {
        self.runtime().with(|engine| {
            if !engine.cx.requests.unwatch_detached(request, token) {
                return None;
            }
            engine.cancel(request);
            match take_result_or_watch(engine, request, token) {
                PostOutcome::Finished(result) => Some(result),
                PostOutcome::Pending(_) => None,
            }
        })
    }

    /// Appends the watched requests and posted receives that have finished, in the order that they did.
    #[doc(hidden)]
    pub fn take_finished(&self, finished: &mut VecDeque<Finished>) {
        self.runtime().with(|engine| take_finished(engine, finished));
    }

    /// [`progress`](Self::progress) and [`take_finished`](Self::take_finished) under one lock.
    #[doc(hidden)]
    #[inline(always)]
    pub fn progress_into(&self, finished: &mut VecDeque<Finished>) -> Polled {
        let mut has_messages_or_events = false;
        let was_busy = self.progress_and(
            #[inline(always)]
            |engine| {
                take_finished(engine, finished);
                has_messages_or_events = engine.peers.has_changes() | (engine.messaging.active_count() > 0);
            },
        );
        Polled { was_busy, has_messages_or_events }
    }
}

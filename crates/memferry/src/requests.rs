//! The table of pending requests, and of results that have not been collected.

mod statistics;

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Instant;

use self::statistics::Statistics;
use crate::device::{ProfilerRange, StreamWait};
use crate::error::Result;
use crate::peer_id::{ByteStreamId, PeerId, PeerIndex};
use crate::{Error, ErrorKind, Path};

/// A request's index in the table. It is valid until the request has finished and its handle has taken the result or
/// been dropped.
pub(crate) type RequestKey = usize;

/// The result of a request that succeeded.
#[derive(Clone, Copy)]
pub(crate) struct Report {
    pub(crate) length: u64,
    pub(crate) path: Path,
    /// `sender` and `tag` are those of a received message. An atomic uses `tag` for the word's previous value.
    pub(crate) sender: PeerId,
    pub(crate) tag: u64,
    /// How long the request took, or 0 if it was not timed.
    pub(crate) nanoseconds: u64,
}

impl Report {
    pub(crate) const EMPTY: Self = Self::moved(0, Path::Inline);

    pub(crate) const fn moved(length: u64, path: Path) -> Self {
        Self { length, path, sender: PeerId::NOBODY, tag: 0, nanoseconds: 0 }
    }

    #[inline(always)]
    pub(crate) const fn received(length: u64, path: Path, sender: PeerId, tag: u64) -> Self {
        Self { length, path, sender, tag, nanoseconds: 0 }
    }
}

/// How an operation stands when its call returns. A small message may finish at once, and then needs no request.
pub(crate) enum Started {
    Finished(Report),
    Pending(RequestKey),
}

/// What a pending request stands for, as far as cancelling it or asking about it needs to know.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    /// A request that cannot be cancelled.
    Other,
    /// A receive that has not matched yet.
    Receive,
    /// A read, with its number in that byte stream.
    Read {
        from: ByteStreamId,
        number: u64,
    },
    /// A message or a notification, with its number in the peer's queue. An offer has the same number.
    Send {
        peer: PeerIndex,
        number: u64,
    },
    /// A get, a put, or a wait for a signal.
    Operation(u64),
    Close(PeerIndex),
}

/// What must be woken, resumed or dropped when a request finishes. Most requests have none of these.
#[derive(Default)]
struct Observers {
    waker: Option<Waker>,
    /// The threads that are asleep in a wait for it.
    sleepers: Vec<Waker>,
    streams: Vec<StreamWait>,
    /// The buffer of a request whose handle was dropped.
    orphan: Option<Box<dyn Send>>,
    /// The request's NVTX range. It ends when the observers are dropped, which is when the request finishes.
    range: Option<ProfilerRange>,
}

/// How the application learns that a request has finished, beside asking its handle.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Watch {
    #[default]
    Nothing,
    Token(u64),
    /// The request has no handle, so its result is collected along with this token.
    Detached(u64),
}

struct Slot {
    /// `None` once the request has finished.
    kind: Option<Kind>,
    report: Report,
    error: Option<Error>,
    /// The connection under which the request is counted, or `PeerId::NOBODY`.
    peer: PeerId,
    /// When `start_clock` was first called. Only a request that has a `peer` is timed.
    started: Option<Instant>,
    watch: Watch,
    observers: Option<Box<Observers>>,
}

impl Slot {
    #[inline(never)]
    fn store_and_count(&mut self, result: Result<Report>, statistics: &mut Statistics) {
        statistics.count_finished_for_peer(self.peer);
        let duration = self.started.take().map(|started| started.elapsed());
        match result {
            Ok(report) => {
                self.report = report;
                if let Some(duration) = duration {
                    self.report.nanoseconds = duration.as_nanos() as u64;
                    statistics.record_duration(self.peer, duration);
                }
            }
            Err(error) => {
                statistics.count_failure(self.peer, error.kind());
                self.error = Some(error);
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Requests {
    /// Slots are reused in place. A slab would move each result out, which measurably slows a small message.
    slots: Vec<Slot>,
    free: Vec<RequestKey>,
    /// The tokens of the watched requests that have finished, oldest first. One without a handle has its key too.
    tokens: VecDeque<(u64, Option<RequestKey>)>,
    pub(crate) statistics: Statistics,
    /// How many requests failed after their handles were dropped. One death can fail thousands, so a failure is logged
    /// only when this count reaches a power of two.
    failed_orphans: u64,
    /// Counts finished requests and arrivals, for those who wait for anything.
    news: u64,
    /// How many wakers, sleeping threads and streams wait.
    awaited: usize,
    /// Waking and dropping run the application's code, so they wait until the engine is unlocked.
    to_wake: Vec<Waker>,
    to_drop: Vec<Box<dyn Send>>,
}

impl Requests {
    /// A count that grows whenever a request finishes or something arrives for the application.
    #[inline]
    pub(crate) fn news(&self) -> u64 {
        self.news
    }

    /// Something has arrived for the application.
    #[inline]
    pub(crate) fn add_news(&mut self) {
        self.news += 1;
    }

    /// Whether a waker, a sleeping thread or a CUDA stream waits for any request, and so relies on somebody else to drive the worker.
    pub(crate) fn is_any_awaited(&self) -> bool {
        self.awaited > 0
    }

    /// Whether there is anything to wake or drop once the worker is unlocked.
    #[inline]
    pub(crate) fn has_deferred(&self) -> bool {
        !self.to_wake.is_empty() | !self.to_drop.is_empty()
    }

    pub(crate) fn take_wakers(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.to_wake)
    }

    pub(crate) fn take_buffers(&mut self) -> Vec<Box<dyn Send>> {
        std::mem::take(&mut self.to_drop)
    }

    #[inline]
    pub(crate) fn insert(&mut self, kind: Kind) -> RequestKey {
        let key = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot {
                kind: None,
                report: Report::EMPTY,
                error: None,
                peer: PeerId::NOBODY,
                started: None,
                watch: Watch::Nothing,
                observers: None,
            });
            self.slots.len() - 1
        });
        let slot = &mut self.slots[key];
        slot.kind = Some(kind);
        slot.peer = PeerId::NOBODY;
        self.statistics.count_started();
        key
    }

    /// Adds a request that is counted under a connection.
    pub(crate) fn insert_for(&mut self, peer: PeerId, kind: Kind) -> RequestKey {
        let key = self.insert(kind);
        self.assign(key, peer);
        key
    }

    /// Counts a pending request under a connection, unless it has one.
    pub(crate) fn assign(&mut self, key: RequestKey, peer: PeerId) {
        if self.slots[key].peer == PeerId::NOBODY {
            self.slots[key].peer = peer;
            self.statistics.count_started_for_peer(peer);
        }
    }

    /// The connection that a request was counted under. This holds until the next `insert`, even after `take`.
    pub(crate) fn peer(&self, key: RequestKey) -> PeerId {
        self.slots[key].peer
    }

    /// Begins to time a request that has a connection, unless that has begun. `what` and `bytes` name it in a profile.
    ///
    /// An inline message is never timed, because reading the clock twice would take longer than sending it.
    pub(crate) fn start_clock(&mut self, key: RequestKey, what: &str, bytes: u64) {
        let slot = &mut self.slots[key];
        if slot.started.is_some() {
            return;
        }
        slot.started = Some(Instant::now());
        let endpoint = slot.peer.serial();
        if let Some(range) =
            ProfilerRange::start(format_args!("memferry {what}, {bytes} B, Endpoint({endpoint})"))
        {
            self.observers(key).range = Some(range);
        }
    }

    /// Stores a request's result, and tells whoever waits for it. Nothing may touch its buffer from here on.
    #[inline(always)]
    pub(crate) fn finish(&mut self, key: RequestKey, result: Result<Report>) {
        self.news += 1;
        self.statistics.count_finished();
        let slot = &mut self.slots[key];
        debug_assert!(slot.kind.is_some(), "a request finished twice");
        slot.kind = None;
        match result {
            Ok(report) if slot.peer == PeerId::NOBODY => slot.report = report,
            result => slot.store_and_count(result, &mut self.statistics),
        }
        match std::mem::take(&mut slot.watch) {
            Watch::Nothing => {}
            Watch::Token(token) => self.tokens.push_back((token, None)),
            Watch::Detached(token) => self.tokens.push_back((token, Some(key))),
        }
        if slot.observers.is_some() {
            self.announce(key);
        }
    }

    #[cold]
    fn announce(&mut self, key: RequestKey) {
        let Some(mut observers) = self.slots[key].observers.take() else { return };
        self.awaited -= observers.streams.len() + observers.sleepers.len();
        self.to_wake.append(&mut observers.sleepers);
        observers.streams.drain(..).for_each(|wait| self.resume_stream(key, wait));
        if let Some(waker) = observers.waker.take() {
            self.awaited -= 1;
            self.to_wake.push(waker);
        }
        if let Some(buffer) = observers.orphan.take() {
            self.to_drop.push(buffer);
            if let Err(error) = self.take(key)
                && !matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Closed)
            {
                self.failed_orphans += 1;
                if self.failed_orphans.is_power_of_two() {
                    log!(
                        WARN,
                        "a request failed after it was dropped ({} so far): {error}",
                        self.failed_orphans
                    );
                }
            }
        }
    }

    #[inline]
    pub(crate) fn is_finished(&self, key: RequestKey) -> bool {
        self.slots[key].kind.is_none()
    }

    /// Removes a request that has finished.
    #[inline(always)]
    pub(crate) fn take(&mut self, key: RequestKey) -> Result<Report> {
        self.free.push(key);
        let slot = &mut self.slots[key];
        slot.error.take().map_or(Ok(slot.report), Err)
    }

    pub(crate) fn kind(&self, key: RequestKey) -> Kind {
        self.slots[key].kind.unwrap_or(Kind::Other)
    }

    pub(crate) fn set_kind(&mut self, pending: RequestKey, kind: Kind) {
        self.slots[pending].kind = Some(kind);
    }

    /// The observers of a pending request, which are allocated on first use.
    fn observers(&mut self, key: RequestKey) -> &mut Observers {
        self.slots[key].observers.get_or_insert_default()
    }

    pub(crate) fn set_waker(&mut self, key: RequestKey, waker: &Waker) {
        if !self.observers(key).waker.as_ref().is_some_and(|held| held.will_wake(waker)) {
            self.clear_waker(key);
            self.observers(key).waker = Some(waker.clone());
            self.awaited += 1;
        }
    }

    fn clear_waker(&mut self, key: RequestKey) {
        if let Some(waker) = self.observers(key).waker.take() {
            self.awaited -= 1;
            self.to_drop.push(Box::new(waker));
        }
    }

    /// Has a thread woken when a pending request finishes. Unlike the waker of a future, a request can have many.
    pub(crate) fn add_sleeper(&mut self, key: RequestKey, sleeper: Waker) {
        self.observers(key).sleepers.push(sleeper);
        self.awaited += 1;
    }

    /// Undoes `add_sleeper`, for a thread that may have woken before the request finished.
    pub(crate) fn remove_sleeper(&mut self, key: RequestKey, sleeper: &Waker) {
        if let Some(observers) = &mut self.slots[key].observers {
            self.awaited -= observers.sleepers.extract_if(.., |other| other.data() == sleeper.data()).count();
        }
    }

    pub(crate) fn hold_stream(&mut self, key: RequestKey, wait: StreamWait) {
        if self.is_finished(key) {
            return self.resume_stream(key, wait);
        }
        self.observers(key).streams.push(wait);
        self.awaited += 1;
    }

    fn resume_stream(&mut self, key: RequestKey, wait: StreamWait) {
        let slot = &mut self.slots[key];
        if !wait.end() && slot.error.is_none() {
            let message = "a CUDA stream that waited for the request ran out of time, and went on without it";
            slot.error = Some(Error::new(ErrorKind::TimedOut, message));
            self.statistics.count_failure(slot.peer, ErrorKind::TimedOut);
        }
    }

    pub(crate) fn abandon(&mut self, key: RequestKey, buffer: Box<dyn Send>) {
        self.clear_waker(key);
        self.observers(key).orphan = Some(buffer);
        if self.is_finished(key) {
            self.announce(key);
        }
    }

    pub(crate) fn is_abandoned(&self, key: RequestKey) -> bool {
        self.slots[key].observers.as_ref().is_some_and(|observers| observers.orphan.is_some())
    }

    /// Queues `token` for `take_tokens` once the request has finished. One without a key finished as it started.
    #[inline]
    pub(crate) fn watch(&mut self, key: Option<RequestKey>, token: u64) {
        match key.filter(|&key| !self.is_finished(key)) {
            Some(key) => self.slots[key].watch = Watch::Token(token),
            None => {
                self.tokens.push_back((token, None));
                self.news += 1;
            }
        }
    }

    /// Like `watch`, for a pending request that has no handle.
    #[inline]
    pub(crate) fn watch_detached(&mut self, key: RequestKey, token: u64) {
        self.slots[key].watch = Watch::Detached(token);
    }

    /// Undoes `watch_detached`. Returns false if the request has finished, in which case its key may be another's by now.
    pub(crate) fn unwatch_detached(&mut self, key: RequestKey, token: u64) -> bool {
        let pending = self.slots.get_mut(key).filter(|slot| slot.watch == Watch::Detached(token));
        pending.map(|slot| slot.watch = Watch::Nothing).is_some()
    }

    /// The next token of a request that has finished. If that has no handle, the caller gets its key and must `take` it.
    #[inline(always)]
    pub(crate) fn next_token(&mut self) -> Option<(u64, Option<RequestKey>)> {
        self.tokens.pop_front()
    }

    #[inline]
    pub(crate) fn has_tokens(&self) -> bool {
        !self.tokens.is_empty()
    }

    #[inline]
    pub(crate) fn take_tokens(&mut self, into: &mut Vec<u64>) {
        into.extend(self.tokens.drain(..).map(|(token, _)| token));
    }
}

#[cfg(test)]
mod tests;

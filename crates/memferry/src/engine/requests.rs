//! The table of pending requests, and of results that have not been collected.

use std::task::Waker;

use slab::Slab;

use super::Peer;
use crate::error::Result;
use crate::{Endpoint, ErrorKind, Path};

/// Valid until the request has finished and its handle has taken the result or gone.
pub(crate) type RequestKey = usize;

pub(crate) struct Report {
    pub(crate) length: u64,
    pub(crate) path: Path,
    /// The sender and tag of a received message.
    pub(crate) origin: Option<(Endpoint, u64)>,
}

impl Report {
    pub(super) const EMPTY: Self = Self::moved(0, Path::Inline);

    pub(super) const fn moved(length: u64, path: Path) -> Self {
        Self { length, path, origin: None }
    }
}

pub(crate) enum Started {
    Finished(Report),
    Pending(RequestKey),
}

#[derive(Clone, Copy)]
pub(super) enum Cancel {
    Never,
    Receive,
    Send { peer: Peer, offer: u64 },
    Transfer(u64),
}

struct Slot {
    result: Option<Result<Report>>,
    cancel: Cancel,
    waker: Option<Waker>,
    token: Option<u64>,
    /// The buffer of a request whose handle was dropped.
    orphan: Option<Box<dyn Send>>,
}

#[derive(Default)]
pub(crate) struct Requests {
    slots: Slab<Slot>,
    tokens: Vec<u64>,
    /// Counts finished requests and arrivals, for those who wait for anything.
    pub(super) news: u64,
    /// How many slots hold a waker.
    pub(super) awaited: usize,
    /// Waking and dropping run other people's code, so they wait until the engine is unlocked.
    pub(super) to_wake: Vec<Waker>,
    pub(super) to_drop: Vec<Box<dyn Send>>,
}

impl Requests {
    #[inline]
    pub(super) fn insert(&mut self, cancel: Cancel) -> RequestKey {
        self.slots.insert(Slot { result: None, cancel, waker: None, token: None, orphan: None })
    }

    /// Nothing may touch the request's buffer from here on.
    #[inline]
    pub(super) fn finish(&mut self, key: RequestKey, result: Result<Report>) {
        self.news += 1;
        let slot = &mut self.slots[key];
        debug_assert!(slot.result.is_none(), "a request finished twice");
        slot.result = Some(result);
        if slot.token.is_some() || slot.waker.is_some() || slot.orphan.is_some() {
            self.announce(key);
        }
    }

    fn announce(&mut self, key: RequestKey) {
        let slot = &mut self.slots[key];
        self.tokens.extend(slot.token.take());
        if let Some(waker) = slot.waker.take() {
            self.awaited -= 1;
            self.to_wake.push(waker);
        }
        if let Some(buffer) = slot.orphan.take() {
            self.to_drop.push(buffer);
            if let Some(Err(error)) = self.slots.remove(key).result
                && !matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Closed)
            {
                tracing::warn!(%error, "a request failed after it was dropped");
            }
        }
    }

    /// The start of an operation that may have finished on the spot.
    pub(super) fn started(&mut self, key: RequestKey) -> Result<Started> {
        self.take(key).map_or(Ok(Started::Pending(key)), |result| result.map(Started::Finished))
    }

    #[inline]
    pub(crate) fn is_finished(&self, key: RequestKey) -> bool {
        self.slots[key].result.is_some()
    }

    #[inline]
    pub(crate) fn take(&mut self, key: RequestKey) -> Option<Result<Report>> {
        if self.is_finished(key) { self.slots.remove(key).result } else { None }
    }

    pub(super) fn how_to_cancel(&self, key: RequestKey) -> Cancel {
        if self.is_finished(key) { Cancel::Never } else { self.slots[key].cancel }
    }

    pub(super) fn set_waker(&mut self, key: RequestKey, waker: &Waker) {
        if !self.slots[key].waker.as_ref().is_some_and(|held| held.will_wake(waker)) {
            self.clear_waker(key);
            self.slots[key].waker = Some(waker.clone());
            self.awaited += 1;
        }
    }

    fn clear_waker(&mut self, key: RequestKey) {
        if let Some(waker) = self.slots[key].waker.take() {
            self.awaited -= 1;
            self.to_drop.push(Box::new(waker));
        }
    }

    pub(super) fn abandon(&mut self, key: RequestKey, buffer: Box<dyn Send>) {
        self.clear_waker(key);
        if self.take(key).is_some() {
            self.to_drop.push(buffer);
        } else {
            self.slots[key].orphan = Some(buffer);
        }
    }

    /// A request without a key finished as it started.
    pub(crate) fn watch(&mut self, key: Option<RequestKey>, token: u64) {
        match key.filter(|&key| !self.is_finished(key)) {
            Some(key) => self.slots[key].token = Some(token),
            None => {
                self.tokens.push(token);
                self.news += 1;
            }
        }
    }

    pub(crate) fn take_tokens(&mut self) -> Vec<u64> {
        std::mem::take(&mut self.tokens)
    }
}

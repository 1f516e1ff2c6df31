//! The lanes that callers have opened ahead of their hellos.
//!
//! If such lanes held every descriptor, no hello could be accepted and nobody would get in. So when descriptors run out,
//! the lanes may have only half of those that callers hold, and further callers are told to come back.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::link::TcpChannel;
use crate::protocol::handshake::Nonce;
use crate::sys::poll::is_readable;

/// Descriptors count as scarce for this long after they last ran out.
const SHORTAGE_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct KeptLanes {
    /// Each lane and the time it came, by its link's id.
    lanes: FxHashMap<Nonce, (Instant, TcpChannel)>,
    /// When descriptors last ran out, and how many lanes may be kept because of that.
    shortage: Option<(Instant, usize)>,
}

impl KeptLanes {
    pub(super) fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub(super) fn is_short_of_descriptors(&self, now: Instant) -> bool {
        self.limit(now).is_some()
    }

    pub(super) fn has_room(&self, now: Instant) -> bool {
        self.limit(now).is_none_or(|limit| self.lanes.len() < limit)
    }

    fn limit(&self, now: Instant) -> Option<usize> {
        self.shortage.filter(|(since, _)| now - *since < SHORTAGE_TIME).map(|(_, limit)| limit)
    }

    pub(super) fn keep(&mut self, link_id: Nonce, lane: TcpChannel, now: Instant) {
        self.lanes.insert(link_id, (now, lane));
    }

    pub(super) fn take(&mut self, link_id: Nonce) -> Option<TcpChannel> {
        self.lanes.remove(&link_id).map(|(_, lane)| lane)
    }

    /// A caller could not be accepted, while `handshakes` others are under way. The newest lanes make room.
    pub(super) fn handle_shortage(&mut self, handshakes: usize, now: Instant) {
        let limit = ((self.lanes.len() + handshakes) / 2).max(1);
        self.shortage = Some((now, limit));
        if self.lanes.len() > limit {
            let mut by_age: Vec<_> = self.lanes.drain().collect();
            by_age.sort_by_key(|(_, (since, _))| *since);
            self.lanes.extend(by_age.into_iter().take(limit));
        }
    }

    /// Drops the lanes that have run out of time, or whose callers have hung up.
    pub(super) fn sweep(&mut self, has_time: impl Fn(Instant) -> bool) {
        self.lanes
            .retain(|_, (since, lane)| has_time(*since) && !is_readable(&lane.socket, Some(Duration::ZERO)));
    }
}

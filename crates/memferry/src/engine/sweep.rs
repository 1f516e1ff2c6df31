//! What the service thread looks at a few times a second, while there is any: memory that must come back, and deadlines.

use std::time::{Duration, Instant};

use memferry_cuda::has_postponed_calls;
use rustc_hash::FxHashSet;

use super::service::Mode;
use super::{Engine, Peer};
use crate::memory::allocation::is_allocated;
use crate::memory::{Local, imports};
use crate::protocol::export::Extent;
use crate::protocol::frame::Frame;

pub(super) const INTERVAL: Duration = Duration::from_millis(200);
/// An allocation that is not sent again for this long is unmapped too, so that an idle worker comes to rest.
const MAX_WATCH: Duration = Duration::from_secs(60);

/// An allocation that a peer may keep mapped, though no region or request holds it.
pub(super) struct Watched {
    extent: Extent,
    since: Instant,
}

impl Engine {
    pub(super) fn schedule_sweep(&mut self) {
        if self.next_sweep.is_none() {
            self.next_sweep = Some(Instant::now() + INTERVAL);
            if self.attention.service == Mode::Parked {
                self.call_service();
            }
        }
    }

    pub(super) fn sweep_if_due(&mut self) {
        if self.next_sweep.take_if(|due| *due <= Instant::now()).is_some()
            && [
                self.sweep_pools(),
                self.sweep_watched(),
                self.sweep_revocations(),
                self.sweep_door(),
                self.sweep_stalls(),
                self.sweep_heartbeats(),
                self.advance_dials(),
                self.has_rdma_setups(),
            ]
            .contains(&true)
        {
            self.schedule_sweep();
        }
    }

    /// The application has its buffer back, and may free it without a word. A mapping would keep the memory.
    pub(super) fn watch_for_free(&mut self, peer: Peer, local: &Local) {
        for extent in local.extents() {
            self.connections[peer].watched.insert(extent.name, Watched { extent, since: Instant::now() });
            self.schedule_sweep();
        }
    }

    /// Says whether any is left.
    fn sweep_watched(&mut self) -> bool {
        let mut any_left = false;
        for peer in self.linked() {
            let watched = &mut self.connections[peer].watched;
            let over =
                watched.extract_if(|_, one| one.since.elapsed() > MAX_WATCH || !is_allocated(&one.extent));
            let extents: Vec<_> = over.map(|(name, _)| name).collect();
            any_left |= !watched.is_empty();
            if !extents.is_empty() {
                self.post(peer, &Frame::Unmap { extents });
            }
        }
        any_left
    }

    pub(super) fn unmap(&mut self, peer: Peer, extents: Vec<u64>) {
        let extents: FxHashSet<_> = extents.into_iter().collect();
        imports::evict(self.connections[peer].process.incarnation, |name| extents.contains(&name));
    }

    /// For a frame that tells the peer that we have unmapped its memory, which waits while any stream does.
    pub(super) fn post_when_unmapped(&mut self, peer: Peer, frame: Frame) {
        if has_postponed_calls() {
            self.after_unmapping.push((self.connections[peer].id, frame));
            self.has_timers = true;
        } else {
            self.post(peer, &frame);
        }
    }

    pub(super) fn retry_after_unmapping(&mut self) {
        for (endpoint, frame) in std::mem::take(&mut self.after_unmapping) {
            if let Ok(peer) = self.live(endpoint) {
                self.post_when_unmapped(peer, frame);
            }
        }
    }
}

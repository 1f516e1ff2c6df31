//! Our eager offers of GPU memory to one peer.
//!
//! Such a send stands in for an inline one. If its receive is waiting, the receiver fetches it from GPU to GPU. Otherwise the
//! receiver demands it at once, and we copy the payload to the host and supply it. Either way it finishes soon and without the
//! receiver's application, so a flush waits for it.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::cx::Cx;
use crate::device::GPU_THREAD;
use crate::error::{Error, Result};
use crate::events::{Event, Pending};
use crate::memory::Local;
use crate::peer_id::PeerIndex;
use crate::protocol::select::PathKind;
use crate::requests::{Report, RequestKey};

/// A payload that is being copied to the host.
struct Download {
    bytes: Pending<Result<Vec<u8>>>,
    /// The receiver's `Settle`, if that has come meanwhile. The send cannot finish while its buffer is being read.
    settlement: Option<Result<Option<PathKind>>>,
}

/// What is to be done once a download is over.
pub(super) enum Downloaded {
    Supply(Result<Vec<u8>>),
    Settle(Result<Option<PathKind>>),
}

#[derive(Default)]
pub(super) struct GpuOffers {
    /// The offers that have been neither settled nor refused.
    unsettled: BTreeSet<u64>,
    downloads: FxHashMap<u64, Download>,
    /// The flushes that wait, oldest first, each with the last offer that it covers.
    flushes: VecDeque<(u64, RequestKey)>,
}

impl GpuOffers {
    pub(super) fn insert(&mut self, offer: u64) {
        self.unsettled.insert(offer);
    }

    /// The offer has been settled, or must wait for its receive after all.
    pub(super) fn remove(&mut self, offer: u64, cx: &mut Cx) {
        self.unsettled.remove(&offer);
        let oldest = self.unsettled.first().copied().unwrap_or(u64::MAX);
        while let Some((_, flush)) = self.flushes.pop_front_if(|(last_covered, _)| *last_covered < oldest) {
            cx.requests.finish(flush, Ok(Report::EMPTY));
        }
    }

    /// Finishes the request once all of the present offers have been removed.
    pub(super) fn flush(&mut self, request: RequestKey, cx: &mut Cx) {
        match self.unsettled.last() {
            Some(&last) => self.flushes.push_back((last, request)),
            None => cx.requests.finish(request, Ok(Report::EMPTY)),
        }
    }

    pub(super) fn fail_flushes(&mut self, error: &Error, cx: &mut Cx) {
        self.flushes.drain(..).for_each(|(_, flush)| cx.requests.finish(flush, Err(error.clone())));
    }

    /// Has the GPU thread copy an offer's payload to the host. `Event::OfferDownloaded` follows.
    pub(super) fn start_download(&mut self, peer: PeerIndex, offer: u64, local: Arc<Local>, cx: &mut Cx) {
        let bytes =
            cx.events.run_blocking(&GPU_THREAD, Event::OfferDownloaded(peer, offer), move |may_block| {
                // SAFETY: the send holds the buffer. It stays pending, and its connection stays, until the download ends.
                unsafe { local.to_vec(may_block) }
            });
        self.downloads.insert(offer, Download { bytes, settlement: None });
    }

    /// Where a `Settle` for this offer must be kept, if its payload is being downloaded.
    pub(super) fn deferred_settlement(
        &mut self,
        offer: u64,
    ) -> Option<&mut Option<Result<Option<PathKind>>>> {
        self.downloads.get_mut(&offer).map(|download| &mut download.settlement)
    }

    pub(super) fn finish_download(&mut self, offer: u64) -> Option<Downloaded> {
        let Download { bytes, settlement } = self.downloads.remove(&offer)?;
        settlement.map(Downloaded::Settle).or_else(|| bytes.take().map(Downloaded::Supply))
    }

    pub(super) fn has_downloads(&self) -> bool {
        !self.downloads.is_empty()
    }
}

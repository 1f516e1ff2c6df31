//! Our sends whose payloads a peer may fetch.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::gpu_offers::GpuOffers;
use crate::cx::Cx;
use crate::error::Result;
use crate::events::Deregistered;
use crate::memory::Local;
use crate::path::Path;
use crate::peer_id::{PeerId, PeerIndex, PeerTable};
use crate::protocol::budget::Account;
use crate::protocol::select::PathKind;
use crate::requests::{Kind, Report, RequestKey};
use crate::transfers::Transfers;

pub(super) struct Offer {
    pub(super) request: RequestKey,
    pub(super) local: Arc<Local>,
    pub(super) account: Account,
    /// The message would have gone inline, but for the receiver's budget.
    pub(super) is_throttled: bool,
    /// The receiver may still demand the payload inline.
    pub(super) is_eager: bool,
    /// How many of our jobs are reading the buffer on the receiver's behalf.
    pub(super) uses: u32,
}

#[derive(Default)]
pub(super) struct Offers {
    open: PeerTable<FxHashMap<u64, Offer>>,
    pub(super) eager_on_gpu: PeerTable<GpuOffers>,
    /// How many offers are open, to all peers together.
    count: usize,
    /// The sends that have been settled, and finish once their buffers have been deregistered from the NICs.
    deregistering: FxHashMap<(PeerId, u64), (RequestKey, Result<Report>)>,
}

impl Offers {
    pub(super) fn insert(&mut self, peer: PeerIndex, number: u64, offer: Offer) {
        if offer.is_eager && offer.local.is_on_gpu() {
            self.eager_on_gpu[peer].insert(number);
        }
        self.open[peer].insert(number, offer);
        self.count += 1;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(super) fn contains(&self, peer: PeerIndex, offer: u64) -> bool {
        self.open[peer].contains_key(&offer)
    }

    pub(super) fn has_any(&self, peer: PeerIndex) -> bool {
        !self.open[peer].is_empty()
    }

    /// How many of the offers to this peer would have gone inline, but for its budget.
    pub(super) fn throttled(&self, peer: PeerIndex) -> usize {
        self.open[peer].values().filter(|offer| offer.is_throttled).count()
    }

    pub(super) fn buffer(&self, peer: PeerIndex, offer: u64) -> Option<Arc<Local>> {
        self.open[peer].get(&offer).map(|offer| offer.local.clone())
    }

    /// The buffer of an eager offer. It is returned only once.
    pub(super) fn take_eager(&mut self, peer: PeerIndex, offer: u64) -> Option<Arc<Local>> {
        let offer = self.open[peer].get_mut(&offer)?;
        std::mem::take(&mut offer.is_eager).then(|| offer.local.clone())
    }

    pub(super) fn hold(&mut self, peer: PeerIndex, offer: u64) {
        self.open[peer].entry(offer).and_modify(|offer| offer.uses += 1);
    }

    pub(super) fn release(&mut self, peer: PeerIndex, offer: u64) {
        self.open[peer].entry(offer).and_modify(|offer| offer.uses -= 1);
    }

    /// Returns the offer's account, or `None` if the offer is unknown or still being read.
    pub(super) fn handle_settle(
        &mut self,
        peer: PeerIndex,
        offer: u64,
        outcome: Result<Option<PathKind>>,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) -> Option<Account> {
        if let Some(deferred) = self.eager_on_gpu[peer].deferred_settlement(offer) {
            *deferred = Some(outcome);
            return None;
        }
        // A receiver settles only after our jobs have answered. If one breaks that rule, the buffer stays held.
        self.open[peer].get(&offer).filter(|offer| offer.uses == 0)?;
        let Offer { request, local, account, .. } = self.open[peer].remove(&offer)?;
        self.count -= 1;
        cx.watch_for_free(peer, &local);
        if let Ok(Some(kind)) = outcome {
            cx.links[peer].counted.own.count(Path::by(Some(kind)), true, local.length);
            if kind == PathKind::CudaIpc {
                transfers.note_peer_used_gpu(peer, cx);
            }
        }
        let id = cx.links[peer].id;
        let result = outcome.map(|kind| Report::moved(local.length, Path::by(kind)));
        if transfers.deregister(Some(peer), &[local], Deregistered::Offer(id, offer), cx) {
            cx.requests.set_kind(request, Kind::Other);
            self.deregistering.insert((id, offer), (request, result));
        } else {
            cx.requests.finish(request, result);
        }
        self.eager_on_gpu[peer].remove(offer, cx);
        Some(account)
    }

    pub(super) fn handle_deregistered(&mut self, peer: PeerId, offer: u64, cx: &mut Cx) {
        if let Some((request, result)) = self.deregistering.remove(&(peer, offer)) {
            cx.requests.finish(request, result);
        }
    }

    /// Fails the offers to a closing peer that it can no longer reach.
    pub(super) fn stop_awaiting(
        &mut self,
        peer: PeerIndex,
        is_out_of_reach: impl Fn(&Local) -> bool,
        cx: &mut Cx,
    ) {
        let error = cx.links.reason(cx.links[peer].id);
        for (_, offer) in self.open[peer].extract_if(|_, offer| is_out_of_reach(&offer.local)) {
            self.count -= 1;
            cx.requests.finish(offer.request, Err(error.clone()));
        }
    }

    pub(super) fn remove_peer(&mut self, peer: PeerIndex) {
        self.count -= self.open.remove(peer).len();
        self.eager_on_gpu.remove(peer);
    }
}

//! Gathering a snapshot of metrics from the modules that keep the counts.

use rustc_hash::FxHashSet;

use super::Engine;
use crate::memory::imports;
use crate::metrics::Metrics;
use crate::peer_id::{PeerId, PeerIndex};

impl Engine {
    /// The application's connections that have not begun to close, oldest first.
    pub(crate) fn endpoints(&self) -> Vec<PeerId> {
        let links = self.cx.links.indices().into_iter().map(|peer| &self.cx.links[peer]);
        let open = links.filter(|link| link.closing().is_none() && !self.peers.is_private_loopback(link.id));
        let mut ids: Vec<_> = open.map(|link| link.id).collect();
        ids.sort_unstable();
        ids
    }

    pub(crate) fn metrics(&self) -> Metrics {
        let mut metrics = self.cx.links.metrics();
        self.cx.requests.statistics.fill_for_worker(&mut metrics);
        self.rma.fill_metrics(None, &mut metrics);
        metrics.mapped_bytes = self.bytes_mapped_from(&self.cx.links.indices());
        metrics
    }

    pub(crate) fn metrics_of(&self, endpoint: PeerId) -> Metrics {
        let mut metrics = self.cx.links.metrics_of(endpoint);
        if let Some(peer) = self.cx.links.find(endpoint) {
            self.cx.requests.statistics.fill_for_peer(endpoint, &mut metrics);
            self.rma.fill_metrics(Some(peer), &mut metrics);
            metrics.mapped_bytes = self.bytes_mapped_from(&[peer]);
        }
        metrics
    }

    fn bytes_mapped_from(&self, peers: &[PeerIndex]) -> u64 {
        // Connections to one process share their mappings of its GPU memory.
        let processes: FxHashSet<_> = peers.iter().map(|&peer| self.cx.links[peer].incarnation()).collect();
        let on_gpus = processes.into_iter().map(imports::mapped_bytes);
        let on_host = peers.iter().map(|&peer| self.cx.mappings.mapped_host_bytes(peer));
        on_gpus.chain(on_host).sum()
    }
}

//! Looks now and then for TCP links whose socket is dead while it has data in flight. Keep-alives find the idle ones.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use crate::cx::Cx;
use crate::peer_id::PeerIndex;

/// The time between two looks while any peer's host owes an answer. Otherwise it is the `keepalive_timeout`, which loses
/// no time, because the kernel measures the silence.
const INTERVAL_WHILE_UNANSWERED: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct SocketChecks {
    peers: FxHashSet<PeerIndex>,
    due: Option<Instant>,
}

impl SocketChecks {
    pub(super) fn add_peer(&mut self, peer: PeerIndex, cx: &Cx) {
        if let Some(timeout) = cx.settings.keepalive_timeout {
            self.peers.insert(peer);
            self.due.get_or_insert(cx.now() + timeout);
        }
    }

    pub(super) fn remove_peer(&mut self, peer: PeerIndex) {
        self.peers.remove(&peer);
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.due
    }

    pub(super) fn run_if_due(&mut self, cx: &mut Cx) {
        let (Some(due), Some(timeout)) = (self.due, cx.settings.keepalive_timeout) else { return };
        let now = cx.now();
        if now < due {
            return;
        }
        let mut interval = timeout;
        for &peer in &self.peers {
            match cx.links[peer].tcp().map(|link| link.check_silence(timeout, now)) {
                Some(Ok(true)) => interval = INTERVAL_WHILE_UNANSWERED,
                // Reading the link finds the error.
                Some(Err(_)) => cx.links.activate(peer, &mut cx.events),
                Some(Ok(false)) | None => {}
            }
        }
        self.due = (!self.peers.is_empty()).then(|| now + interval);
    }
}

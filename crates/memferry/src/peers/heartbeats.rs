//! Finding the peers whose host is alive but whose worker is not running, where `answer_timeout` asks for that.
//!
//! The service thread sends the heartbeats, so they go on however busy the application is. Time is counted in sweeps,
//! so that a process which was itself stopped does not blame its peers.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::cx::Cx;
use crate::events::{SWEEP_INTERVAL, Wakeup};
use crate::peer_id::PeerIndex;
use crate::protocol::frame::Frame;

/// A peer gets this many heartbeats within its timeout.
const BEATS_PER_TIMEOUT: u32 = 5;

struct Timers {
    /// The peer's `answer_timeout`.
    peers_timeout: Option<Duration>,
    since_heard: Duration,
    since_sent: Duration,
}

/// The connections on which either side has an `answer_timeout`.
#[derive(Default)]
pub(super) struct Heartbeats(FxHashMap<PeerIndex, Timers>);

impl Heartbeats {
    pub(super) fn add_peer(&mut self, peer: PeerIndex, peers_timeout: Option<Duration>, cx: &mut Cx) {
        if peers_timeout.or(cx.settings.answer_timeout).is_some() {
            self.0.insert(
                peer,
                Timers { peers_timeout, since_heard: Duration::ZERO, since_sent: Duration::ZERO },
            );
            cx.events.request(Wakeup::Sweep);
        }
    }

    pub(super) fn remove_peer(&mut self, peer: PeerIndex) {
        self.0.remove(&peer);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sends the heartbeats that are due, and returns the peers that have been silent for our `answer_timeout`.
    pub(super) fn sweep(&mut self, cx: &mut Cx) -> Vec<PeerIndex> {
        let mut silent = Vec::new();
        for (&peer, timers) in &mut self.0 {
            timers.since_sent += SWEEP_INTERVAL;
            let is_due =
                timers.peers_timeout.is_some_and(|timeout| timers.since_sent >= timeout / BEATS_PER_TIMEOUT);
            if is_due && !cx.links[peer].has_output() {
                timers.since_sent = Duration::ZERO;
                cx.post(peer, &Frame::Heartbeat);
            }
            let link = &mut cx.links[peer];
            let is_alive = std::mem::take(&mut link.was_heard) || link.is_paused();
            timers.since_heard = if is_alive { Duration::ZERO } else { timers.since_heard + SWEEP_INTERVAL };
            if cx.settings.answer_timeout.is_some_and(|timeout| timers.since_heard >= timeout) {
                silent.push(peer);
            }
        }
        silent
    }
}

//! Giving up on a peer whose host is alive but whose worker is not running, where `answer_timeout` asks for that.
//!
//! The service thread sends the heartbeats, so they go on however busy the application is.

use std::time::Duration;

use super::sweep::INTERVAL;
use super::{Engine, Peer};
use crate::protocol::frame::Frame;
use crate::{Error, ErrorKind};

/// Time is counted in sweeps, so that a process which was itself stopped does not blame its peers.
#[derive(Default)]
pub(super) struct Pulse {
    pub(super) was_heard: bool,
    silence: Duration,
    /// The peer's `answer_timeout`.
    pub(super) owed_within: Option<Duration>,
    since_our_last: Duration,
}

impl Engine {
    /// Says whether any connection has heartbeats.
    pub(super) fn sweep_heartbeats(&mut self) -> bool {
        let timeout = self.settings.answer_timeout;
        let has_heartbeats = |&peer: &Peer| {
            let connection = &self.connections[peer];
            !connection.is_unheard && (timeout.is_some() || connection.pulse.owed_within.is_some())
        };
        let peers: Vec<_> = self.linked().into_iter().filter(has_heartbeats).collect();
        for &peer in &peers {
            self.beat_if_due(peer);
            timeout.into_iter().for_each(|timeout| self.listen_for(peer, timeout));
        }
        !peers.is_empty()
    }

    fn beat_if_due(&mut self, peer: Peer) {
        let connection = &mut self.connections[peer];
        let pulse = &mut connection.pulse;
        pulse.since_our_last += INTERVAL;
        if pulse.owed_within.is_some_and(|timeout| pulse.since_our_last >= timeout / 5)
            && connection.outbox.is_empty()
        {
            pulse.since_our_last = Duration::ZERO;
            self.post(peer, &Frame::Heartbeat);
        }
    }

    fn listen_for(&mut self, peer: Peer, timeout: Duration) {
        let connection = &mut self.connections[peer];
        let is_alive = std::mem::take(&mut connection.pulse.was_heard) || connection.is_setting_up();
        connection.pulse.silence =
            if is_alive { Duration::ZERO } else { connection.pulse.silence + INTERVAL };
        if connection.pulse.silence >= timeout {
            let message = format!(
                "the peer has not been heard for the answer_timeout of {timeout:?}: its process is stopped, or \
                 the network to it broke"
            );
            let error = Error::new(ErrorKind::PeerLost, message);
            if connection.placement.over_tcp {
                return self.break_off(peer, error);
            }
            // If it goes on, it takes what it puts in the ring as delivered, so that is still read.
            log!(WARN, "closing a connection: {error}");
            self.end(peer, error);
            self.give_up_listening(peer);
        }
    }
}

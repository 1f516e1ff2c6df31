//! Driving an engine that has no service thread: one step at a time, to its death, or as a hostile peer.

use std::time::Duration;

use super::Engine;
use crate::error::Error;
use crate::peer_id::PeerIndex;
use crate::protocol::frame::Frame;
use crate::protocol::select::PathKind;
use crate::sys::socket::Socket;

impl Engine {
    /// Returns whether there was anything to do.
    pub(crate) fn step(&mut self) -> bool {
        let tokens = self.cx.poller.wait(Some(Duration::ZERO));
        let was_woken = !tokens.is_empty();
        self.handle_wakeup(tokens);
        let busy = self.progress() || was_woken;
        self.schedule_sweep();
        busy
    }

    /// Returns whether the worker has shut down.
    pub(crate) fn step_towards_shutdown(&mut self) -> bool {
        self.begin_shutdown(Error::worker_dropped());
        self.step();
        self.finish_shutdown()
    }

    /// Ends its sockets, as the kernel would at the process's death.
    #[cfg(test)]
    pub(crate) fn die(&mut self) {
        for peer in self.cx.links.indices() {
            self.lanes(peer).iter().for_each(Socket::stop_listening);
            if let Some(socket) = self.socket(peer) {
                socket.stop_listening();
            }
        }
    }

    /// Whether the kernel has yet to deliver something that it sent.
    #[cfg(test)]
    pub(crate) fn has_bytes_in_flight(&mut self) -> bool {
        let mut peers = self.cx.links.indices().into_iter();
        peers.any(|peer| self.lanes(peer).iter().any(|lane| lane.unacknowledged() > 0))
            || self.cx.links.undelivered() > 0
    }

    pub(crate) fn forge_frame(&mut self, frame: &Frame) {
        for peer in self.cx.links.indices() {
            self.cx.post(peer, frame);
        }
    }

    /// Writes to each link's socket: a signal beside shared memory, and records over TCP.
    pub(crate) fn forge_on_socket(&mut self, bytes: &[u8]) {
        for peer in self.cx.links.indices() {
            self.socket(peer).map(|socket| socket.write(bytes));
        }
    }

    pub(crate) fn forge_on_lane(&mut self, lane: u8, bytes: &[u8]) {
        for peer in self.cx.links.indices() {
            self.lanes(peer).iter().cycle().nth(lane.into()).map(|lane| lane.write(bytes));
        }
    }

    fn socket(&mut self, peer: PeerIndex) -> Option<&Socket> {
        let link = &mut self.cx.links[peer];
        if link.placement.over_tcp {
            link.tcp().map(|link| &link.socket)
        } else {
            link.shm().map(|link| &link.socket)
        }
    }

    fn lanes(&mut self, peer: PeerIndex) -> &[Socket] {
        self.transfers.movers().of_kind(PathKind::Tcp).sockets(peer)
    }
}

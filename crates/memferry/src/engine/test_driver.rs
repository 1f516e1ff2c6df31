//! Driving an engine that has no service thread: one step at a time, to its death, or as a hostile peer.

use std::time::Duration;

use super::Engine;
use crate::error::Error;
use crate::link::{ByteChannel, TcpChannel};
use crate::peer_id::PeerIndex;
use crate::protocol::frame::Frame;
use crate::protocol::select::PathKind;
use crate::sys::blocking::{MAPPING_THREAD, MayBlock};

impl Engine {
    /// Returns whether there was anything to do.
    pub(crate) fn step(&mut self) -> bool {
        let tokens = self.cx.poller.wait(Some(Duration::ZERO));
        let was_woken = !tokens.is_empty();
        self.handle_wakeup(tokens);
        let busy = self.progress() || was_woken;
        self.schedule_sweep();
        // A run must depend on its seed alone, and not on how quick the mapping thread is.
        let has_calls = self.cx.events.has_blocking_calls();
        if has_calls {
            MAPPING_THREAD.wait_until_idle(Duration::from_secs(1), &MayBlock::OUTSIDE_LOCK);
        }
        busy || has_calls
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
            self.visit_lanes(peer, |lane| lane.socket.stop_listening());
            let link = &mut self.cx.links[peer];
            link.tcp().inspect(|link| link.channel.socket.stop_listening());
            link.shm().inspect(|link| link.socket.stop_listening());
        }
    }

    /// Whether the kernel has yet to deliver something that it sent.
    #[cfg(test)]
    pub(crate) fn has_bytes_in_flight(&mut self) -> bool {
        let mut bytes = self.cx.links.undelivered();
        for peer in self.cx.links.indices() {
            self.visit_lanes(peer, |lane| bytes += lane.undelivered());
        }
        bytes > 0
    }

    pub(crate) fn forge_frame(&mut self, frame: &Frame) {
        for peer in self.cx.links.indices() {
            self.cx.post(peer, frame);
        }
    }

    /// Writes to each link's socket: a signal beside shared memory, and records over TCP.
    pub(crate) fn forge_on_socket(&mut self, bytes: &[u8]) {
        for peer in self.cx.links.indices() {
            let link = &mut self.cx.links[peer];
            link.tcp().map(|link| link.channel.write(bytes));
            link.shm().map(|link| link.socket.write(bytes));
        }
    }

    /// Writes to each connection's lane with this index, or to its last one if it has too few.
    pub(crate) fn forge_on_lane(&mut self, lane: u8, bytes: &[u8]) {
        for peer in self.cx.links.indices() {
            let (target, mut index) = (usize::from(lane).min(self.count_lanes(peer).saturating_sub(1)), 0);
            self.visit_lanes(peer, |channel| {
                if index == target {
                    let _ = channel.write(bytes);
                }
                index += 1;
            });
        }
    }

    pub(crate) fn count_lanes(&mut self, peer: PeerIndex) -> usize {
        let mut count = 0;
        self.visit_lanes(peer, |_| count += 1);
        count
    }

    fn visit_lanes(&mut self, peer: PeerIndex, mut visit: impl FnMut(&mut TcpChannel)) {
        self.transfers.movers().of_kind(PathKind::Tcp).visit_sockets(peer, &mut visit);
    }
}

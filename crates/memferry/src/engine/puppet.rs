//! Working an engine that has no service thread: one step at a time, to its death, or as a hostile peer.

use std::time::Duration;

use super::Engine;
use crate::link::{Link, Medium};
use crate::protocol::frame::Frame;

impl Engine {
    /// Its peers then treat it as another process, though one that `process_vm_*` does not reach.
    pub(crate) fn pose_as_process(&mut self, incarnation: u64) {
        self.card.process.incarnation = incarnation;
    }

    /// Says whether there was anything to do.
    pub(crate) fn step(&mut self) -> bool {
        let tokens = self.poller.wait(Some(Duration::ZERO));
        let was_woken = !tokens.is_empty();
        self.attend_to(tokens);
        self.progress() || was_woken
    }

    /// Says whether it has stopped.
    pub(crate) fn step_towards_shutdown(&mut self) -> bool {
        if !self.shut_down {
            self.begin_shutdown();
        }
        self.step();
        self.stop_if_done()
    }

    /// Ends its sockets as the kernel would.
    #[cfg(test)]
    pub(crate) fn die(&mut self) {
        for (_, connection) in &mut self.connections {
            connection.piping = None;
            match connection.link.as_ref().map(|link| &link.medium) {
                Some(Medium::Shm(link)) => link.socket.stop_listening(),
                Some(Medium::Tcp(link)) => link.socket.stop_listening(),
                None => {}
            }
        }
    }

    /// Whether the kernel has yet to deliver something that it sent.
    #[cfg(test)]
    pub(crate) fn has_bytes_in_flight(&mut self) -> bool {
        let pipes = self.connections.iter().filter_map(|(_, connection)| connection.piping.as_ref());
        pipes.flat_map(|piping| &piping.pipe.lanes).any(|lane| lane.unacknowledged() > 0)
            || self.undelivered() > 0
    }

    pub(crate) fn forge_frame(&mut self, frame: &Frame) {
        self.linked().into_iter().for_each(|peer| self.post(peer, frame));
    }

    /// Onto the link's socket: signals beside shared memory, and records over TCP.
    pub(crate) fn forge_on_socket(&mut self, bytes: &[u8]) {
        for (_, connection) in &self.connections {
            let _ = match &connection.link {
                Some(Link { medium: Medium::Shm(link), .. }) => link.socket.write(bytes),
                Some(Link { medium: Medium::Tcp(link), .. }) => link.socket.write(bytes),
                None => continue,
            };
        }
    }

    pub(crate) fn forge_on_lane(&mut self, lane: u8, bytes: &[u8]) {
        for piping in self.connections.iter().filter_map(|(_, connection)| connection.piping.as_ref()) {
            let lanes = &piping.pipe.lanes;
            let _ = lanes[usize::from(lane) % lanes.len()].write(bytes);
        }
    }
}

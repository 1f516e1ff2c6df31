//! Learning that a peer has closed, died, fallen silent or broken the protocol, and what each of those proves.

use std::time::{Duration, Instant};

use super::{Engine, Peer};
use crate::link::HangUp;
use crate::sys::poll::is_readable;
use crate::{Error, ErrorKind};

/// A dying process closes its socket before the driver has stopped its kernels, so we wait for the exit.
/// One that called `exec` has lost both, but never exits, and from another host or PID namespace we see no exit.
const EXEC_GRACE: Duration = Duration::from_secs(2);

impl Engine {
    /// Ends a connection whose link can no longer be trusted, or waited for.
    pub(super) fn break_off(&mut self, peer: Peer, violation: Error) {
        log!(WARN, "closing a connection: {violation}");
        match self.connections[peer].tcp() {
            Some(link) => link.distrust(violation.to_string()),
            None => self.stop_polling(peer),
        }
        self.end(peer, violation);
        let connection = &mut self.connections[peer];
        if let (true, Some(ending)) = (connection.placement.over_tcp, &mut connection.ending) {
            // Unless it has a mapping, its sockets are its only way in.
            ending.peer_let_go |= !connection.may_use_our_gpu;
        }
        self.give_up_listening(peer);
    }

    /// Acts on the end of a TCP link's stream, and says whether that is news.
    pub(super) fn notice_hang_up(&mut self, peer: Peer) -> bool {
        let connection = &mut self.connections[peer];
        let Some(hang_up) = connection.tcp().and_then(|link| link.hang_up()) else { return false };
        if std::mem::replace(&mut connection.has_hung_up, true) {
            return false;
        }
        connection.said_goodbye = hang_up == HangUp::Goodbye;
        if let HangUp::Silence(cause) = hang_up {
            let (endpoint, may_use_our_gpu) = (connection.id.serial(), connection.may_use_our_gpu);
            let cause = std::io::Error::from(cause);
            self.end(
                peer,
                Error::new(ErrorKind::PeerLost, format!("the network to the peer broke: {cause}")),
            );
            if may_use_our_gpu {
                log!(
                    WARN,
                    "Endpoint({endpoint}) fell silent, and may still have our GPU memory mapped, so that memory stays held"
                );
                self.give_up_listening(peer);
                return true;
            }
        }
        self.on_hang_up(peer, false);
        self.give_up_listening(peer);
        true
    }

    /// The peer's half of the socket has ended, or its process has.
    pub(super) fn on_hang_up(&mut self, peer: Peer, exited: bool) {
        let connection = &self.connections[peer];
        let (said_goodbye, could_run_kernels) = (connection.said_goodbye, connection.may_use_our_gpu);
        let error = match said_goodbye {
            true => Error::new(ErrorKind::Closed, "the peer closed the connection"),
            // A host that has stopped hearing us resets the connection too.
            false if connection.placement.over_tcp => Error::new(
                ErrorKind::PeerLost,
                "the peer's process exited without closing the connection, or the network to it broke",
            ),
            false => {
                Error::new(ErrorKind::PeerLost, "the peer's process exited without closing the connection")
            }
        };
        // First, so that nothing is started on the word of a peer that has already let its buffers go.
        self.end(peer, error);
        let Some(ending) = &mut self.connections[peer].ending else { return };
        let dying_for = ending.dying_since.get_or_insert_with(Instant::now).elapsed();
        if exited || said_goodbye || !could_run_kernels || dying_for > EXEC_GRACE {
            ending.peer_let_go = true;
            self.attention.left_over = true;
        } else {
            self.has_timers = true;
        }
    }

    pub(super) fn check_deaths(&mut self) {
        for peer in self.ending.clone() {
            if self.connections[peer].ending.as_ref().is_some_and(|ending| ending.dying_since.is_some()) {
                self.on_hang_up(peer, self.has_exited(peer));
            }
        }
    }

    pub(super) fn has_exited(&self, peer: Peer) -> bool {
        self.connections[peer]
            .process
            .pidfd
            .as_ref()
            .is_some_and(|pidfd| is_readable(pidfd, Some(Duration::ZERO)))
    }
}

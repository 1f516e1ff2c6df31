//! Connections that exist only while they are needed. All of this is for libucp, and may change in any release.

use std::fmt;

use crate::error::Result;
use crate::protocol::sealed::Address;
use crate::sys::socket::Socket;
use crate::{Endpoint, Request, Worker};

/// A check that a worker is alive. It connects to the worker's socket but starts no handshake, and so costs neither side an endpoint.
#[doc(hidden)]
pub struct LivenessCheck(Option<Socket>);

impl LivenessCheck {
    /// True once the socket has connected, which shows that the worker's process lives. False proves nothing.
    pub fn is_answered(&self) -> bool {
        self.0.as_ref().is_some_and(Socket::is_connected)
    }
}

impl fmt::Debug for LivenessCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LivenessCheck").field(&self.is_answered()).finish()
    }
}

impl Worker {
    /// Fails if the address is damaged, or if the settings leave no way to its worker. It opens no socket.
    ///
    /// Returns whether the worker may be reached by shared memory.
    #[doc(hidden)]
    pub fn check_address(&self, address: &[u8]) -> Result<bool> {
        let (address, engine) = (Address::unseal(address)?, self.runtime().lock()?);
        engine.peers.check_address(&address, &engine.cx)
    }

    /// Starts to check that the worker with this address is alive. It fails at once if that worker is known to have exited.
    #[doc(hidden)]
    pub fn check_liveness(&self, address: &[u8]) -> Result<LivenessCheck> {
        let (address, engine) = (Address::unseal(address)?, self.runtime().lock()?);
        engine.peers.check_liveness(&address, &engine.cx).map(LivenessCheck)
    }

    /// Changes how later connections by address wait. If the peer's process is stopped, they wait beyond the
    /// `connect_timeout`. If no descriptor is free, they wait for one until that timeout.
    #[doc(hidden)]
    pub fn enable_long_connects(&self) {
        self.runtime().with(|engine| engine.peers.allows_long_connect = true);
    }
}

impl Endpoint {
    /// Undoes every [`Worker::connect`] by address that gave this endpoint. The connection closes, unless the peer has
    /// connected to us too, and has not made this call on its side.
    ///
    /// No request may be pending on it. Until this one has finished, connecting again may give a connection that is
    /// about to close.
    #[doc(hidden)]
    pub fn release_hold(&self) -> Request {
        let started = self.runtime().lock().and_then(|mut engine| engine.release_hold(self.id()));
        Request::on(self, started, ())
    }
}

//! Connections that exist only while they are needed. All of this is for libucp, and may change in any release.

use std::fmt;

use crate::error::Result;
use crate::protocol::sealed::Address;
use crate::sys::socket::Socket;
use crate::{Endpoint, Request, Worker};

/// A liveness probe: a connect to a worker's socket that starts no handshake, and so costs neither side an endpoint.
#[doc(hidden)]
pub struct Knock(Option<Socket>);

impl Knock {
    /// True once the socket has connected, which shows that the worker's process lives. False proves nothing.
    pub fn is_answered(&self) -> bool {
        self.0.as_ref().is_some_and(Socket::is_connected)
    }
}

impl fmt::Debug for Knock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Knock").field(&self.is_answered()).finish()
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

    /// Starts a probe of the worker with this address. It fails at once if that worker is known to have exited.
    #[doc(hidden)]
    pub fn knock(&self, address: &[u8]) -> Result<Knock> {
        let (address, engine) = (Address::unseal(address)?, self.runtime().lock()?);
        engine.peers.knock(&address, &engine.cx).map(Knock)
    }

    /// Changes how later connections by address wait. If the peer's process is stopped, they wait beyond the
    /// `connect_timeout`. If no descriptor is free, they wait for one until that timeout.
    #[doc(hidden)]
    pub fn connect_patiently(&self) {
        self.runtime().with(|engine| engine.peers.is_patient = true);
    }
}

impl Endpoint {
    /// Undoes every [`Worker::connect`] by address that gave this endpoint. The connection closes, unless the peer has
    /// connected to us too, and has not made this call on its side.
    ///
    /// No request may be pending on it. Until this one has finished, connecting again may give a connection that is
    /// about to close.
    #[doc(hidden)]
    pub fn let_go(&self) -> Request {
        let started = self.runtime().lock().and_then(|mut engine| engine.let_go(self.id()));
        Request::on(self, started, ())
    }
}

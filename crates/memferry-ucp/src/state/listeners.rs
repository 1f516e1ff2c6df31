//! A worker's listeners, and the clients that other workers' listeners have redirected to it.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;

use memferry::Done;

use super::ep::Ep;
use crate::abi::*;

#[derive(Clone, Copy)]
pub(crate) enum ListenerHandler {
    /// Every client is accepted, and the callback is given its endpoint.
    Accept(ucp_listener_accept_handler_t),
    /// The callback is given a connection request, which the program accepts or rejects.
    Request(ucp_listener_conn_handler_t),
}

/// A `ucp_listener_h`.
pub(crate) struct Listener {
    /// The address of the worker that owns the listener. It is untyped because the worker's type is built on this one.
    owner: Pointer,
    core: memferry::Listener,
    handler: ListenerHandler,
}

impl Listener {
    pub(super) fn owner(&self) -> Pointer {
        self.owner
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.core.local_address()
    }

    pub(crate) fn handler(&self) -> ListenerHandler {
        self.handler
    }
}

/// Random bytes by which a redirected client identifies itself on its second connection.
pub(crate) type Cookie = [u8; 16];

/// A client that this worker has accepted from another worker's listener, and that has yet to connect here.
pub(crate) struct Redirect {
    pub(crate) cookie: Cookie,
    pub(crate) ep: Rc<Ep>,
    /// A read on the client's first connection. The client writes nothing there, so it finishes when that connection ends.
    pub(crate) disconnect_probe: memferry::Request<Done<Vec<u8>>>,
    /// Keeps open the port that the client was sent to.
    pub(crate) _port: memferry::Listener,
}

#[derive(Default)]
pub(crate) struct Listeners {
    open: RefCell<Vec<Rc<Listener>>>,
    redirects: RefCell<Vec<Redirect>>,
}

impl Listeners {
    /// Adds a listener, and returns the pointer by which the program knows it.
    pub(super) fn insert(
        &self,
        owner: Pointer,
        core: memferry::Listener,
        handler: ListenerHandler,
    ) -> Pointer {
        let listener = Rc::new(Listener { owner, core, handler });
        let handle = Rc::as_ptr(&listener).cast_mut().cast();
        self.open.borrow_mut().push(listener);
        handle
    }

    pub(crate) fn remove(&self, handle: Pointer) {
        self.open.borrow_mut().retain(|listener| Rc::as_ptr(listener).addr() != handle.addr());
    }

    /// Finds the listener for the address that a client says it connected to.
    ///
    /// Port forwarding makes that address differ from the listener's, so a sole listener matches any address.
    pub(crate) fn find(&self, address: SocketAddr) -> Option<Rc<Listener>> {
        let open = self.open.borrow();
        let has_port = |listener: &Listener| listener.address().port() == address.port();
        let has_ip = |listener: &Listener| listener.address().ip() == address.ip();
        let best = open.iter().max_by_key(|listener| (has_port(listener), has_ip(listener)))?;
        (has_port(best) || open.len() == 1).then(|| best.clone())
    }

    #[inline]
    pub(crate) fn has_redirects(&self) -> bool {
        !self.redirects.borrow().is_empty()
    }

    pub(crate) fn add_redirect(&self, redirect: Redirect) {
        self.redirects.borrow_mut().push(redirect);
    }

    /// Removes the redirect with this cookie, and returns its endpoint.
    pub(crate) fn take_redirect(&self, cookie: Cookie) -> Option<Rc<Ep>> {
        let redirect =
            self.redirects.borrow_mut().extract_if(.., |redirect| redirect.cookie == cookie).next();
        redirect.map(|redirect| redirect.ep)
    }

    /// Removes the redirects whose clients have disconnected, and returns their endpoints.
    pub(crate) fn take_abandoned_redirects(&self) -> Vec<Rc<Ep>> {
        let mut redirects = self.redirects.borrow_mut();
        let abandoned = redirects.extract_if(.., |redirect| redirect.disconnect_probe.is_finished());
        abandoned.map(|redirect| redirect.ep).collect()
    }
}

//! A `ucp_ep_h`.

use std::cell::{Cell, RefCell};
use std::net::{SocketAddr, UdpSocket};
use std::rc::{Rc, Weak};

use memferry::Endpoint;

use super::batch::PendingBatches;
use super::link::Link;
use super::order::TransferOrder;
use super::outstanding::Outstanding;
use super::remotes::Remote;
use crate::abi::*;
use crate::ffi::args::read_name;
use crate::ffi::status::Status;

/// The two ends of a client-server connection.
#[derive(Clone, Copy)]
pub(crate) struct SocketAddresses {
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
}

/// How an endpoint names its peer.
pub(crate) enum Origin {
    /// By a worker's address. All such endpoints to one worker share a connection, which the first use of one makes.
    Address {
        remote: Rc<Remote>,
        /// The endpoint's place among those that the program has created to that worker.
        number: u32,
        /// The number of the peer's endpoint that it is paired with.
        peer_number: u32,
        /// The address is that of the endpoint's own worker.
        is_loopback: bool,
    },
    /// Through a listener, on either side. Such an endpoint has a connection of its own.
    Socket {
        addresses: SocketAddresses,
        /// On the client, holds the port that the client reports as its own, so that no other client gets it.
        _port: Option<UdpSocket>,
    },
    /// Only to name an active message's sender, after the program has closed the connection's own endpoint.
    Sender,
}

pub(crate) struct Ep {
    pub(crate) link: Link,
    pub(crate) outstanding: Outstanding,
    pub(crate) order: TransferOrder,
    pub(crate) batches: PendingBatches,

    /// The address of the worker that owns the endpoint. It is untyped because the worker's type is built on this one.
    owner: Pointer,
    this: Weak<Self>,
    origin: Origin,
    /// libucp made the endpoint to pass to an active-message handler. The program adopts it by creating one to that peer.
    is_reply: Cell<bool>,
    used_connection: Cell<Option<Endpoint>>,
    name: RefCell<Option<String>>,
    handles_errors: Cell<bool>,
    error_handler: Cell<Option<ErrorCallback>>,
    user_data: Cell<Pointer>,
    was_given_user_data: Cell<bool>,
    is_polled: Cell<bool>,
    has_mappable_keys: Cell<bool>,
    failure: Cell<Option<Status>>,
    is_closed: Cell<bool>,
}

impl Ep {
    pub(super) fn new(owner: Pointer, link: Link, origin: Origin) -> Rc<Self> {
        Rc::new_cyclic(|this| Self {
            link,
            outstanding: Outstanding::default(),
            order: TransferOrder::default(),
            batches: PendingBatches::default(),
            owner,
            this: this.clone(),
            origin,
            is_reply: Cell::default(),
            used_connection: Cell::default(),
            name: RefCell::default(),
            handles_errors: Cell::default(),
            error_handler: Cell::default(),
            user_data: Cell::default(),
            was_given_user_data: Cell::default(),
            is_polled: Cell::default(),
            has_mappable_keys: Cell::default(),
            failure: Cell::default(),
            is_closed: Cell::default(),
        })
    }

    #[inline]
    pub(super) fn owner(&self) -> Pointer {
        self.owner
    }

    /// The pointer by which the program knows the endpoint.
    pub(crate) fn handle(&self) -> Pointer {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    #[inline]
    pub(crate) fn to_rc(&self) -> Rc<Self> {
        self.this.upgrade().expect("the program used an endpoint that it had closed")
    }

    /// True if no put, get, atomic or flush is pending, whether submitted or in a batch.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.outstanding.is_empty() && self.batches.is_empty()
    }

    pub(crate) fn socket_addresses(&self) -> Option<SocketAddresses> {
        match self.origin {
            Origin::Socket { addresses, .. } => Some(addresses),
            _ => None,
        }
    }

    /// The peer and the endpoint's number, if the endpoint was made from an address.
    pub(crate) fn remote(&self) -> Option<(&Rc<Remote>, u32)> {
        match &self.origin {
            Origin::Address { remote, number, .. } => Some((remote, *number)),
            _ => None,
        }
    }

    /// The endpoint's number and that of the peer's, which are also the numbers of the byte streams that they read.
    #[inline]
    pub(crate) fn numbers(&self) -> (u32, u32) {
        match self.origin {
            Origin::Address { number, peer_number, .. } => (number, peer_number),
            _ => (0, 0),
        }
    }

    /// How many bytes are left of the oldest stream send to this endpoint on a connection.
    pub(crate) fn readable_on(&self, connection: &Endpoint) -> usize {
        connection.readable_on(self.numbers().0) as usize
    }

    pub(crate) fn is_loopback(&self) -> bool {
        matches!(self.origin, Origin::Address { is_loopback: true, .. })
    }

    pub(crate) fn is_reply(&self) -> bool {
        self.is_reply.get()
    }

    pub(crate) fn set_reply(&self, is_reply: bool) {
        self.is_reply.set(is_reply);
    }

    /// Records the shared connection that counts the endpoint as a user, and returns the one that did before.
    pub(crate) fn set_used_connection(&self, connection: Option<Endpoint>) -> Option<Endpoint> {
        self.used_connection.replace(connection)
    }

    /// True if the program has ever unpacked a key on the endpoint that `ucp_rkey_ptr` could map.
    pub(crate) fn has_mappable_keys(&self) -> bool {
        self.has_mappable_keys.get()
    }

    pub(crate) fn note_mappable_key(&self) {
        self.has_mappable_keys.set(true);
    }

    /// True if the program asked for the handling of peer failures, which a forced close needs.
    pub(crate) fn handles_errors(&self) -> bool {
        self.handles_errors.get()
    }

    pub(crate) fn enable_error_handling(&self) {
        self.handles_errors.set(true);
    }

    /// Applies the parameters that both `ucp_ep_create` and `ucp_ep_modify_nb` take.
    pub(crate) fn configure(&self, params: &Fields<ucp_ep_params_t>) {
        if let Some(handler) = params.err_handler().get() {
            self.error_handler.set(handler.cb);
            self.user_data.set(handler.arg);
        }
        if let Some(user_data) = params.user_data().get() {
            self.user_data.set(user_data);
            self.was_given_user_data.set(true);
        }
        if let Some(name) = read_name(params.name()) {
            self.name.replace(Some(name));
        }
    }

    pub(crate) fn name(&self) -> String {
        self.name.borrow().clone().unwrap_or_else(|| format!("{:p}", self.handle()))
    }

    /// The argument of the error handler, which a poll for stream data reports too.
    pub(crate) fn user_data(&self) -> Pointer {
        self.user_data.get()
    }

    /// What a query reports as the user data. The error handler's argument alone does not count as such.
    pub(crate) fn queried_user_data(&self) -> Pointer {
        if self.was_given_user_data.get() { self.user_data() } else { std::ptr::null_mut() }
    }

    /// Records whether a poll for stream data has reported the endpoint, and returns whether one had before.
    pub(crate) fn set_polled(&self, is_polled: bool) -> bool {
        self.is_polled.replace(is_polled)
    }

    /// The status by which UCP reports a failure of the core's on this endpoint.
    #[inline]
    pub(crate) fn translate(&self, status: Status) -> Status {
        match status.0 {
            // Work that the program's own close cut short was cancelled, though the core reports a closed connection.
            UCS_ERR_CONNECTION_RESET if self.is_closed() => Status::CANCELLED,
            // `UNREACHABLE` is for the creation of an endpoint. Later, programs expect one of these.
            UCS_ERR_UNREACHABLE if self.socket_addresses().is_some() => Status(UCS_ERR_NOT_CONNECTED),
            UCS_ERR_UNREACHABLE => Status(UCS_ERR_ENDPOINT_TIMEOUT),
            _ => status,
        }
    }

    #[inline]
    pub(crate) fn failure(&self) -> Option<Status> {
        self.failure.get()
    }

    /// Records a failure. The first one calls the program's error handler, unless the program has closed the endpoint.
    pub(crate) fn report_failure(&self, status: Status) {
        if self.failure.replace(Some(status)).is_none()
            && !self.is_closed.get()
            && let Some(callback) = self.error_handler.get()
        {
            // SAFETY: the program registered this handler, with this argument, for this endpoint.
            unsafe { callback(self.user_data(), self.handle(), status.0) };
        }
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.get()
    }

    pub(crate) fn mark_closed(&self) {
        self.is_closed.set(true);
    }
}

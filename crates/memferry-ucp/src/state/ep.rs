//! A `ucp_ep_h`.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::{Rc, Weak};

use super::batch::PendingBatches;
use super::link::Link;
use super::order::TransferOrder;
use super::outstanding::Outstanding;
use crate::abi::*;
use crate::ffi::args::read_name;
use crate::ffi::status::Status;

/// The two ends of a client-server connection.
#[derive(Clone, Copy)]
pub(crate) struct SocketAddresses {
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
}

/// How an endpoint came to exist.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// Made from another worker's address. All such endpoints to one worker share a connection.
    Address,
    /// Made from its own worker's address.
    Loopback,
    /// Made by libucp to pass to an active-message handler. The program adopts it by connecting to the same worker.
    Reply,
    /// Made through a listener, on either side. Such an endpoint has a connection of its own.
    Socket(SocketAddresses),
}

pub(crate) struct Ep {
    pub(crate) link: Link,
    pub(crate) outstanding: Outstanding,
    pub(crate) order: TransferOrder,
    pub(crate) batches: PendingBatches,

    /// The address of the worker that owns the endpoint. It is untyped because the worker's type is built on this one.
    owner: Pointer,
    this: Weak<Self>,
    origin: Cell<Origin>,
    name: RefCell<String>,
    error_handler: Cell<Option<ucp_err_handler_t>>,
    user_data: Cell<Pointer>,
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
            origin: origin.into(),
            name: RefCell::default(),
            error_handler: Cell::default(),
            user_data: Cell::default(),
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
        match self.origin.get() {
            Origin::Socket(addresses) => Some(addresses),
            _ => None,
        }
    }

    pub(crate) fn is_loopback(&self) -> bool {
        matches!(self.origin.get(), Origin::Loopback)
    }

    /// Hands a reply endpoint over to the program under a new origin. Returns false for any other endpoint.
    pub(crate) fn adopt(&self, origin: Origin) -> bool {
        let is_reply = matches!(self.origin.get(), Origin::Reply);
        if is_reply {
            self.origin.set(origin);
        }
        is_reply
    }

    /// Applies the parameters that both `ucp_ep_create` and `ucp_ep_modify_nb` take.
    pub(crate) fn configure(&self, params: &Fields<ucp_ep_params_t>) {
        if let Some(handler) = params.err_handler().get() {
            self.error_handler.set(Some(handler));
            self.user_data.set(handler.arg);
        }
        if let Some(user_data) = params.user_data().get() {
            self.user_data.set(user_data);
        }
        if params.name().is_selected() {
            self.name.replace(read_name(params.name()).unwrap_or_default());
        }
    }

    pub(crate) fn name(&self) -> String {
        self.name.borrow().clone()
    }

    pub(crate) fn user_data(&self) -> Pointer {
        self.user_data.get()
    }

    #[inline]
    pub(crate) fn failure(&self) -> Option<Status> {
        self.failure.get()
    }

    /// Records a failure. The first one calls the program's error handler, unless the program has closed the endpoint.
    pub(crate) fn report_failure(&self, status: Status) {
        if self.failure.replace(Some(status)).is_none()
            && !self.is_closed.get()
            && let Some(ucp_err_handler_t { cb: Some(callback), arg }) = self.error_handler.get()
        {
            // SAFETY: the program registered this handler, with this argument, for this endpoint.
            unsafe { callback(arg, self.handle(), status.0) };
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

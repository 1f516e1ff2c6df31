//! The other workers that a worker knows by their addresses, and the connections to them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use memferry::Endpoint;
use rustc_hash::FxHashMap;

/// A worker that we have the address of, either from the program or because it has connected to us.
pub(crate) struct Remote {
    address: Rc<[u8]>,
    serial: usize,
    /// A connection to this worker would probably be by shared memory.
    is_near: Cell<bool>,
    /// How many endpoints to it the program has created, and how many of those are open.
    created: Cell<u32>,
    open: Cell<u32>,
    /// The latest connection, whichever side made it. One that has ended stays here if it has stream bytes left to read.
    connection: RefCell<Option<Endpoint>>,
    /// Our last [`Endpoint::release_hold`], until it has been answered.
    hold_release: RefCell<Option<memferry::Request>>,
    /// The remote worker's program has closed all its endpoints to us.
    has_closed_all: Cell<bool>,
}

impl Remote {
    pub(crate) fn address(&self) -> &[u8] {
        &self.address
    }

    pub(super) fn serial(&self) -> usize {
        self.serial
    }

    pub(crate) fn is_near(&self) -> bool {
        self.is_near.get()
    }

    pub(crate) fn set_near(&self, is_near: bool) {
        self.is_near.set(is_near);
    }

    /// Counts an endpoint that the program creates, and returns its number. As in UCX, the endpoints that have the same
    /// number on both sides are a pair.
    pub(crate) fn add_program_ep(&self) -> u32 {
        self.open.update(|count| count + 1);
        self.created.replace(self.created.get().wrapping_add(1))
    }

    pub(crate) fn remove_program_ep(&self) {
        self.open.update(|count| count - 1);
    }

    pub(crate) fn has_program_eps(&self) -> bool {
        self.open.get() > 0
    }

    /// True if our program has created endpoints to it, and closed them all.
    pub(crate) fn is_finished_with(&self) -> bool {
        self.created.get() > 0 && !self.has_program_eps()
    }

    pub(crate) fn connection(&self) -> Option<Endpoint> {
        self.connection.borrow().clone()
    }

    /// False while it is unknown whether the connection that we let go of will close.
    pub(crate) fn may_connect(&self) -> bool {
        let mut request = self.hold_release.borrow_mut();
        request.take_if(|request| request.peek());
        request.is_none()
    }

    pub(crate) fn has_closed_all(&self) -> bool {
        self.has_closed_all.get()
    }

    pub(crate) fn set_closed_all(&self, has_closed_all: bool) {
        self.has_closed_all.set(has_closed_all);
    }
}

struct Connection {
    remote: Rc<Remote>,
    /// Our endpoints that have connected, and that are open or still have operations on it.
    users: usize,
    /// The peer has been told that we are short of file descriptors, and neither side has begun to use the connection
    /// since.
    knows_of_crowding: bool,
}

#[derive(Default)]
pub(crate) struct Remotes {
    by_address: RefCell<FxHashMap<Rc<[u8]>, Rc<Remote>>>,
    connections: RefCell<FxHashMap<Endpoint, Connection>>,
}

impl Remotes {
    /// The worker with this address, which is added if it is new.
    pub(crate) fn at(&self, address: &[u8]) -> Rc<Remote> {
        let mut by_address = self.by_address.borrow_mut();
        let serial = by_address.len();
        let entry = by_address.entry(address.into()).or_insert_with_key(|address| {
            Rc::new(Remote {
                address: address.clone(),
                serial,
                is_near: Cell::default(),
                created: Cell::default(),
                open: Cell::default(),
                connection: RefCell::default(),
                hold_release: RefCell::default(),
                has_closed_all: Cell::default(),
            })
        });
        entry.clone()
    }

    /// The worker at the other end of a connection. `None` for a connection through a listener.
    pub(crate) fn on(&self, connection: &Endpoint) -> Option<Rc<Remote>> {
        self.connections.borrow().get(connection).map(|known| known.remote.clone())
    }

    pub(crate) fn is_connected(&self, remote: &Remote) -> bool {
        remote
            .connection
            .borrow()
            .as_ref()
            .is_some_and(|latest| self.connections.borrow().contains_key(latest))
    }

    pub(crate) fn connection_count(&self) -> usize {
        self.connections.borrow().len()
    }

    pub(crate) fn connections(&self) -> Vec<Endpoint> {
        self.connections.borrow().keys().cloned().collect()
    }

    /// Records that the peer is told of our shortage of file descriptors, and says whether that is news to it.
    pub(crate) fn mark_crowded(&self, connection: &Endpoint) -> bool {
        let mut connections = self.connections.borrow_mut();
        connections
            .get_mut(connection)
            .is_some_and(|known| !std::mem::replace(&mut known.knows_of_crowding, true))
    }

    /// Records that one side has begun to use a connection.
    pub(crate) fn add_connection(&self, remote: &Rc<Remote>, connection: &Endpoint) {
        let mut connections = self.connections.borrow_mut();
        let known = connections.entry(connection.clone()).or_insert_with(|| {
            remote.connection.replace(Some(connection.clone()));
            Connection { remote: remote.clone(), users: 0, knows_of_crowding: false }
        });
        known.knows_of_crowding = false;
    }

    /// Forgets a connection that has ended.
    pub(crate) fn remove_connection(&self, connection: &Endpoint) {
        if let Some(Connection { remote, .. }) = self.connections.borrow_mut().remove(connection) {
            remote
                .connection
                .borrow_mut()
                .take_if(|latest| latest == connection && !latest.has_unread_bytes());
        }
    }

    /// Counts an endpoint that has begun to use a connection, and says whether it is the only one.
    pub(crate) fn add_user(&self, connection: &Endpoint) -> bool {
        let mut connections = self.connections.borrow_mut();
        let Some(Connection { users, .. }) = connections.get_mut(connection) else { return false };
        *users += 1;
        *users == 1
    }

    /// Undoes [`add_user`](Self::add_user). After the last user, the connection closes unless the peer needs it.
    pub(crate) fn remove_user(&self, connection: &Endpoint) {
        if let Some(Connection { remote, users, .. }) = self.connections.borrow_mut().get_mut(connection) {
            *users -= 1;
            if *users == 0 {
                remote.hold_release.replace(Some(connection.release_hold()));
            }
        }
    }
}

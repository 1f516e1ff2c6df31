//! An endpoint's connection, and the operations that are held until the endpoint may use it.

use std::cell::{Cell, Ref, RefCell};

use memferry::Endpoint;

use super::token::Token;
use super::work::Work;
use crate::abi::UCS_ERR_NOT_CONNECTED;
use crate::ffi::status::{Result, Status};

enum State {
    /// The endpoint connects when it is next used. No operation may start in this state.
    Unused,
    /// Operations are held, in this order, until the endpoint has a connection.
    Waiting(Vec<Token>),
    /// Operations start at once.
    Up(Endpoint),
    /// Operations are held, in this order, until the server accepts the endpoint or a fence has passed.
    Holding(Endpoint, Vec<Token>),
    /// The endpoint has no connection, and operations fail with this status.
    Failed(Status),
}

pub(crate) struct Link {
    state: RefCell<State>,
    /// The link is holding because of a fence, so the endpoint has already been accepted.
    is_at_fence: Cell<bool>,
    /// The flush that ends the present fence, until a put has waited for it.
    fence_flush: Cell<Option<Token>>,
    /// Held operations that are fences themselves. When one of them starts, those behind it are held again.
    held_fences: RefCell<Vec<Token>>,
}

impl Link {
    fn new(state: State) -> Self {
        Self {
            state: state.into(),
            is_at_fence: Cell::default(),
            fence_flush: Cell::default(),
            held_fences: RefCell::default(),
        }
    }

    pub(crate) fn unused() -> Self {
        Self::new(State::Unused)
    }

    pub(crate) fn up(connection: Endpoint) -> Self {
        Self::new(State::Up(connection))
    }

    pub(crate) fn awaiting_accept(connection: Endpoint) -> Self {
        Self::new(State::Holding(connection, Vec::new()))
    }

    pub(crate) fn failed(status: Status) -> Self {
        Self::new(State::Failed(status))
    }

    #[inline]
    pub(crate) fn is_up(&self) -> bool {
        matches!(*self.state.borrow(), State::Up(_))
    }

    #[inline(always)]
    pub(crate) fn is_unused(&self) -> bool {
        matches!(*self.state.borrow(), State::Unused)
    }

    pub(crate) fn is_holding(&self) -> bool {
        matches!(*self.state.borrow(), State::Waiting(_) | State::Holding(..))
    }

    /// Makes an unused link hold operations until it is [resolved](Self::resolve).
    pub(crate) fn begin_waiting(&self) {
        self.state.replace(State::Waiting(Vec::new()));
    }

    /// Drops an idle link's connection, and returns the link to its unused state.
    pub(crate) fn reset(&self) {
        self.state.replace(State::Unused);
    }

    /// The connection, whether or not the endpoint has been accepted.
    pub(crate) fn connection(&self) -> Option<Endpoint> {
        match &*self.state.borrow() {
            State::Up(connection) | State::Holding(connection, _) => Some(connection.clone()),
            _ => None,
        }
    }

    /// The connection, if the endpoint has been accepted.
    pub(crate) fn accepted(&self) -> Option<Endpoint> {
        self.connection().filter(|_| self.is_up() || self.is_at_fence.get())
    }

    /// Borrows the connection if operations start at once. This saves the fast path a reference count.
    #[inline(always)]
    pub(crate) fn borrow_if_up(&self) -> Option<Ref<'_, Endpoint>> {
        let connection = Ref::filter_map(self.state.borrow(), |state| match state {
            State::Up(connection) => Some(connection),
            _ => None,
        });
        connection.ok()
    }

    /// Starts work on the connection. If the link is holding, the work is returned unstarted as [`Work::Held`].
    #[inline]
    pub(crate) fn start(&self, start: impl FnOnce(&Endpoint) -> Work + 'static) -> Work {
        match &*self.state.borrow() {
            State::Up(connection) => start(connection),
            State::Unused => Work::Finished(Status(UCS_ERR_NOT_CONNECTED)),
            State::Waiting(_) | State::Holding(..) => Work::Held(Box::new(start)),
            State::Failed(status) => Work::Finished(*status),
        }
    }

    /// Appends an operation with [`Work::Held`] to the queue.
    pub(crate) fn hold(&self, token: Token) {
        if let State::Waiting(held) | State::Holding(_, held) = &mut *self.state.borrow_mut() {
            held.push(token);
        }
    }

    /// Puts the link up on a connection, or fails it. Returns the operations that were held, oldest first.
    pub(crate) fn resolve(&self, outcome: Result<Endpoint>) -> Vec<Token> {
        match self.state.replace(outcome.map_or_else(State::Failed, State::Up)) {
            State::Waiting(held) | State::Holding(_, held) => held,
            _ => Vec::new(),
        }
    }

    /// Holds these operations, and all later ones, until [`leave_fence`](Self::leave_fence), which follows `flush`.
    pub(crate) fn hold_at_fence(&self, flush: Token, held: Vec<Token>) {
        if let Some(connection) = self.connection() {
            self.fence_flush.set(Some(flush));
            self.is_at_fence.set(true);
            self.state.replace(State::Holding(connection, held));
        }
    }

    /// The flush of the fence behind which at least this many operations are held. It is returned only once.
    pub(crate) fn take_fence_holding(&self, count: usize) -> Option<Token> {
        match &*self.state.borrow() {
            State::Holding(_, held) if self.is_at_fence.get() && held.len() >= count => {
                self.fence_flush.take()
            }
            _ => None,
        }
    }

    /// Ends the wait at a fence, if there is one, and returns the connection to resolve the link with.
    pub(crate) fn leave_fence(&self) -> Option<Endpoint> {
        self.connection().filter(|_| self.is_at_fence.take())
    }

    pub(crate) fn mark_held_fence(&self, token: Token) {
        self.held_fences.borrow_mut().push(token);
    }

    /// True if the operation was marked as a fence. The mark is removed.
    pub(crate) fn take_held_fence(&self, token: Token) -> bool {
        self.held_fences.borrow_mut().extract_if(.., |fence| *fence == token).count() > 0
    }
}

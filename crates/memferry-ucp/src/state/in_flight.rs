//! Operations of an endpoint that have completed for the program, but may not have reached the peer.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use super::token::Token;

#[derive(Default)]
pub(crate) struct InFlight {
    /// Oldest first. Some may have finished.
    operations: RefCell<VecDeque<Token>>,
    /// The last operation that a call has waited for. If that was in vain, later calls do not wait for it again.
    last_awaited: Cell<Option<Token>>,
}

impl InFlight {
    pub(crate) fn push(&self, operation: Token) {
        self.operations.borrow_mut().push_back(operation);
    }

    pub(crate) fn len(&self) -> usize {
        self.operations.borrow().len()
    }

    pub(crate) fn newest(&self) -> Option<Token> {
        self.operations.borrow().back().copied()
    }

    pub(crate) fn oldest(&self) -> Option<Token> {
        self.operations.borrow().front().copied()
    }

    pub(crate) fn forget_oldest(&self) {
        self.operations.borrow_mut().pop_front();
    }

    /// Records a wait for this operation. Returns false if the previous wait was for it too, and the caller must not wait again.
    pub(crate) fn claim_wait_for(&self, operation: Token) -> bool {
        self.last_awaited.replace(Some(operation)) != Some(operation)
    }
}

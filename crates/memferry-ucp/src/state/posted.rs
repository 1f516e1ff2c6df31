//! The table of posted tag receives into contiguous memory.
//!
//! These receives are most of what a program does. They have a table of their own because they need little of a general
//! `Operation`, which takes longer to move than a small message does.

use std::cell::{Cell, RefCell};

use memferry::{RawBuffer, Received};
use slab::Slab;

use super::request::Request;
use super::token::{Table, Token};
use crate::abi::Pointer;

pub(crate) type Receive = memferry::Request<Received<RawBuffer>>;

#[derive(Default)]
pub(crate) struct PostedReceives {
    table: RefCell<Slab<(Token, Receive, Request)>>,
    last_serial: Cell<u32>,
}

impl PostedReceives {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.table.borrow().is_empty()
    }

    /// Adds a pending receive into `buffer`, and asks the core to report its token when it finishes.
    #[inline(always)]
    pub(crate) fn insert(
        &self,
        core: &memferry::Worker,
        receive: Receive,
        request: Request,
        buffer: Pointer,
    ) {
        self.last_serial.update(|serial| serial.wrapping_add(1));
        let mut table = self.table.borrow_mut();
        let token = Token::new(Table::PostedReceives, table.vacant_key(), self.last_serial.get());
        // Watching fails only for another worker's request, so the result is ignored.
        let _ = core.watch(&receive, token.bits());
        request.set_operation(Some(token), buffer);
        table.insert((token, receive, request));
    }

    /// Removes a receive. Returns `None` if the token names none in this table.
    #[inline(always)]
    pub(crate) fn remove(&self, token: Token) -> Option<(Receive, Request)> {
        let mut table = self.table.borrow_mut();
        let index = token.index_in(Table::PostedReceives);
        if table.get(index)?.0 != token {
            return None;
        }
        let (_, receive, request) = table.remove(index);
        Some((receive, request))
    }

    /// Cancels a receive, and says whether it has finished. Returns `None` if the token names none in this table.
    pub(crate) fn cancel(&self, token: Token) -> Option<bool> {
        let table = self.table.borrow();
        let (_, receive, _) =
            table.get(token.index_in(Table::PostedReceives)).filter(|(known, ..)| *known == token)?;
        receive.cancel();
        Some(receive.peek())
    }
}

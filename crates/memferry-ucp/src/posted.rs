//! Tag receives into contiguous memory. They are most of what a program does, and need little of an `Operation`,
//! which costs more to move than a small message does. So they have a table of their own.

use memferry::{Filter, Memory, RawBuffer, Received};
use slab::Slab;

use crate::abi::*;
use crate::call::Call;
use crate::operation::Token;
use crate::request::{Ending, Request};
use crate::status::StatusPointer;
use crate::worker::Worker;

/// Tells these tokens from an operation's, whose index is never that high.
const MARK: u64 = 1 << 31;

type Receive = memferry::Request<Received<RawBuffer>>;

#[derive(Default)]
pub(crate) struct Posted {
    table: Slab<(Token, Receive, Request)>,
    last_serial: u32,
}

impl Posted {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    #[inline]
    fn index(&self, token: Token) -> Option<usize> {
        let index = (token.get() as u32 ^ MARK as u32) as usize;
        self.table.get(index).filter(|(known, ..)| *known == token).map(|_| index)
    }

    /// Says whether it has ended, if it is one of these.
    pub(crate) fn cancel(&self, token: Token) -> Option<bool> {
        let (_, receive, _) = &self.table[self.index(token)?];
        receive.cancel();
        Some(receive.peek())
    }
}

#[inline(always)]
fn end(receive: Receive) -> Ending {
    match receive.wait() {
        Ok(got) => Ending::moved(got.tag, got.length, Some(got.path)),
        Err(failure) => failure.into(),
    }
}

impl Worker {
    #[inline(always)]
    pub(crate) fn post(&self, memory: Memory, filter: Filter<'_>, call: impl Fn() -> Call) -> StatusPointer {
        // SAFETY: UCP's contract has the program keep the buffer until the receive has ended.
        let receive = self.core().recv(unsafe { RawBuffer::new(memory) }, filter);
        if receive.peek() {
            return self.conclude(&call(), end(receive));
        }
        let (request, mut posted) = (self.requests.request_for(&call()), self.posted.borrow_mut());
        posted.last_serial = posted.last_serial.wrapping_add(1);
        let name = u64::from(posted.last_serial) << 32 | posted.table.vacant_key() as u64;
        let token = const { Token::new(MARK).unwrap() } | name;
        // That fails only for another worker's request.
        let _ = self.core().watch(&receive, token.get());
        request.note(Some(token), memory.as_ptr() as Pointer);
        posted.table.insert((token, receive, request));
        request.pointer()
    }

    /// Says whether it was one of these.
    #[inline(always)]
    pub(crate) fn finish_posted(&self, token: Token) -> bool {
        let mut posted = self.posted.borrow_mut();
        let Some(index) = posted.index(token) else { return false };
        let (_, receive, request) = posted.table.remove(index);
        drop(posted);
        request.complete(end(receive));
        true
    }
}

//! Operations in flight: the core's request, and whom to tell of its end.

use std::num::NonZeroU64;
use std::rc::Rc;

use memferry::{Done, Endpoint, Fetched, Received};
use slab::Slab;

use crate::abi::*;
use crate::active::Prefetch;
use crate::call::Call;
use crate::datatype::{Data, Scratch, Spread};
use crate::endpoint::Ep;
use crate::ffi::Out;
use crate::flush::Barrier;
use crate::progress::Task;
use crate::request::{Ending, Request};
use crate::status::{Status, StatusPointer};
use crate::worker::Worker;

/// A serial number above an index, so that news of an operation that has gone is not taken for its successor's.
pub(crate) type Token = NonZeroU64;

pub(crate) enum Work {
    Send(memferry::Request<Done<Data>>),
    Fill(memferry::Request<Done<Data>>, Spread),
    Receive(memferry::Request<Received<Data>>, Spread),
    Plain(memferry::Request),
    Narrow(memferry::Request<Fetched<u32>>, Out<u32>),
    Wide(memferry::Request<Fetched<u64>>, Out<u64>),
    Prefetch(memferry::Request<Received<Scratch>>, Box<Prefetch>),
    /// Its endpoint has yet to be accepted.
    Waiting(Box<dyn FnOnce(&Endpoint) -> Work>),
    Ended(Status),
}

macro_rules! with_request {
    ($work:expr, $request:ident => $action:expr, else $otherwise:expr) => {
        match $work {
            Work::Send($request) | Work::Fill($request, _) => $action,
            Work::Receive($request, _) => $action,
            Work::Plain($request) => $action,
            Work::Narrow($request, _) => $action,
            Work::Wide($request, _) => $action,
            Work::Prefetch($request, _) => $action,
            Work::Waiting(_) | Work::Ended(_) => $otherwise,
        }
    };
}

impl Work {
    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        with_request!(self, request => request.peek(), else matches!(self, Self::Ended(_)))
    }

    fn cancel(&self) {
        with_request!(self, request => request.cancel(), else ());
    }

    /// Waits, if it has not ended.
    #[inline]
    pub(crate) fn end(self, core: &memferry::Worker) -> Ending {
        fn fetched<W: memferry::Word>(request: memferry::Request<Fetched<W>>, out: Out<W>) -> Ending {
            request.wait().map_or_else(Ending::from, |Fetched { previous, path, .. }| {
                out.set(previous);
                Ending::moved(0, size_of::<W>() as u64, Some(path))
            })
        }
        let settled = |spread: Spread, data, ending: Ending| Ending {
            status: spread.settle(core, &data, ending.info.length as u64).err().unwrap_or(Status::OK),
            ..ending
        };
        match self {
            Self::Send(request) => request.wait().map_or_else(Ending::from, |done| Ending::from(&done)),
            Self::Plain(request) => request.wait().map_or_else(Ending::from, |done| Ending::from(&done)),
            Self::Fill(request, spread) => request.wait().map_or_else(Ending::from, |done| {
                let ending = Ending::from(&done);
                settled(spread, done.buffer, ending)
            }),
            Self::Receive(request, spread) => request.wait().map_or_else(Ending::from, |got| {
                settled(spread, got.buffer, Ending::moved(got.tag, got.length, Some(got.path)))
            }),
            Self::Narrow(request, out) => fetched(request, out),
            Self::Wide(request, out) => fetched(request, out),
            Self::Ended(status) => status.into(),
            Self::Prefetch(..) | Self::Waiting(_) => Status::CANCELLED.into(),
        }
    }
}

/// How an operation bears on flushing and closing its endpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// It may last until the peer's program acts, so no flush waits for it, and a close only for a time.
    Message,
    /// Closing cancels it.
    Read,
    /// A flush waits for it, and reports its failure.
    Owed,
    /// A flush waits for it.
    Flush,
}

impl Role {
    pub(crate) fn holds_up_a_flush(self) -> bool {
        matches!(self, Self::Owed | Self::Flush)
    }
}

pub(crate) enum Then {
    Nothing,
    Complete(Request),
    /// A batch of gathered puts or gets.
    CompleteAll(Vec<Request>),
    /// If it fails, so did making this connection.
    Connected(Endpoint),
    /// What a fence held back may start.
    Resume,
}

pub(crate) struct Operation {
    serial: u32,
    work: Work,
    pub(crate) then: Then,
    pub(crate) ep: Option<(Rc<Ep>, Role)>,
    pub(crate) barriers: Vec<Rc<Barrier>>,
}

#[derive(Default)]
pub(crate) struct Operations {
    table: Slab<Operation>,
    last_serial: u32,
}

impl Operations {
    fn token(index: usize, serial: u32) -> Token {
        Token::MIN.saturating_add(u64::from(serial) << 32 | index as u64)
    }

    #[inline]
    fn index(&self, token: Token) -> Option<usize> {
        let (serial, index) = (((token.get() - 1) >> 32) as u32, (token.get() - 1) as u32 as usize);
        self.table.get(index).filter(|operation| operation.serial == serial).map(|_| index)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Those of endpoints, each with its token.
    pub(crate) fn of_eps(&mut self) -> impl Iterator<Item = (Token, Rc<Ep>, Role, &mut Operation)> {
        self.table.iter_mut().filter_map(|(index, operation)| {
            let (ep, role) = operation.ep.clone()?;
            Some((Self::token(index, operation.serial), ep, role, operation))
        })
    }
}

impl Worker {
    /// What an operation returns to the program.
    #[inline]
    pub(crate) fn start(
        &self,
        call: &Call,
        work: Work,
        ep: Option<(&Ep, Role)>,
        buffer: Pointer,
    ) -> StatusPointer {
        if work.has_ended() {
            return self.conclude(call, work.end(self.core()));
        } else if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            work.cancel();
            let ending = work.end(self.core());
            let status =
                if ending.status == Status::CANCELLED { Status(UCS_ERR_NO_RESOURCE) } else { ending.status };
            return self.conclude(call, Ending { status, ..ending });
        }
        self.defer(call, work, ep, buffer)
    }

    /// The same, for one whose end only `progress` may tell.
    #[inline]
    pub(crate) fn defer(
        &self,
        call: &Call,
        work: Work,
        ep: Option<(&Ep, Role)>,
        buffer: Pointer,
    ) -> StatusPointer {
        let (request, is_tag_receive) = (self.requests.request_for(call), matches!(work, Work::Receive(..)));
        let token = self.track(work, Then::Complete(request), ep);
        request.note(is_tag_receive.then_some(token), buffer);
        request.pointer()
    }

    /// The same, for one that has ended.
    #[inline(always)]
    pub(crate) fn conclude(&self, call: &Call, ending: Ending) -> StatusPointer {
        if call.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            let request = self.requests.request_for(call);
            request.complete(ending);
            return request.pointer();
        } else if !call.request.is_null() {
            // Open MPI ignores what its blocking receive returns, and polls its own request.
            let request = self.requests.request_for(call);
            request.drop_callback();
            request.complete(ending);
        }
        call.tell(&ending);
        ending.status.into()
    }

    /// `finish` follows, from `progress`.
    #[inline]
    pub(crate) fn track(&self, work: Work, then: Then, ep: Option<(&Ep, Role)>) -> Token {
        let mut operations = self.operations.borrow_mut();
        operations.last_serial = operations.last_serial.wrapping_add(1);
        let serial = operations.last_serial;
        let token = Operations::token(operations.table.vacant_key(), serial);
        match (&work, ep) {
            (Work::Waiting(_), Some((ep, _))) => ep.hold_back(token),
            _ => self.watch(&work, token),
        }
        let ep = ep.map(|(ep, role)| (ep.begin_operation(role), role));
        operations.table.insert(Operation { serial, work, then, ep, barriers: Vec::new() });
        token
    }

    pub(crate) fn track_for(&self, barrier: &Rc<Barrier>, work: Work, ep: &Ep) {
        let (token, mut operations) =
            (self.track(work, Then::Nothing, Some((ep, Role::Flush))), self.operations.borrow_mut());
        if let Some(index) = operations.index(token) {
            operations.table[index].barriers.push(barrier.clone());
        }
    }

    #[inline]
    fn watch(&self, work: &Work, token: Token) {
        // That fails only for another worker's request.
        with_request!(work, request => drop(self.core().watch(request, token.get())), else self.queue(Task::Finish(token)));
    }

    /// Starts an operation that was held back, or else fails it.
    pub(crate) fn resume(&self, token: Token, endpoint: Result<&Endpoint, Status>) {
        let mut operations = self.operations.borrow_mut();
        let Some(index) = operations.index(token) else { return };
        let work = &mut operations.table[index].work;
        *work = match (std::mem::replace(work, Work::Ended(Status::CANCELLED)), endpoint) {
            (Work::Waiting(start), Ok(endpoint)) => start(endpoint),
            (Work::Waiting(_), Err(status)) => Work::Ended(status),
            (started, _) => started,
        };
        self.watch(work, token);
    }

    /// Says whether it has ended.
    pub(crate) fn cancel(&self, token: Token) -> bool {
        if let Some(has_ended) = self.posted.borrow().cancel(token) {
            return has_ended;
        }
        let mut operations = self.operations.borrow_mut();
        let Some(index) = operations.index(token) else { return false };
        let work = &mut operations.table[index].work;
        if let Work::Waiting(_) = work {
            *work = Work::Ended(Status::CANCELLED);
            self.watch(work, token);
        }
        work.cancel();
        work.has_ended()
    }

    /// Its work has ended.
    #[inline(always)]
    pub(crate) fn finish(&self, token: Token) {
        if !self.finish_posted(token) {
            self.finish_operation(token);
        }
    }

    #[inline(never)]
    fn finish_operation(&self, token: Token) {
        let mut operations = self.operations.borrow_mut();
        let Some(index) = operations.index(token) else { return };
        let Operation { work, then, ep, barriers, .. } = operations.table.remove(index);
        drop(operations);
        let mut ending = match work {
            Work::Prefetch(request, prefetch) => return self.on_prefetched(request, *prefetch),
            work => work.end(self.core()),
        };
        if let Some((ep, role)) = &ep {
            ending.status = ep.end_operation(*role, ending.status, !barriers.is_empty());
        }
        match then {
            Then::Complete(request) => request.complete(ending),
            Then::CompleteAll(requests) => requests.into_iter().for_each(|request| request.complete(ending)),
            Then::Connected(endpoint) if ending.status != Status::OK => {
                self.queue(Task::Lose(endpoint, ending.status))
            }
            Then::Resume => ep.iter().for_each(|(ep, _)| ep.pass_fence()),
            Then::Connected(_) | Then::Nothing => {}
        }
        for barrier in barriers {
            self.reach(
                barrier,
                ep.as_ref().is_some_and(|(_, role)| role.holds_up_a_flush()).then_some(ending.status),
            );
        }
    }
}

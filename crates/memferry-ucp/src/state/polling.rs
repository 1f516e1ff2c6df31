//! Polling the core, and the reports of finished work that a progress call has yet to act on.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use memferry::{Finished, Polled};

use super::completion::Completion;
use super::request::Request;
use super::token::Token;

/// How many idle progress calls pass between yields of the processor.
///
/// Programs spin on progress. Where they outnumber the processors, the thread that would answer them needs a turn.
const IDLE_CALLS_PER_YIELD: u32 = 512;
/// How many progress calls pass between the times that a worker lets its peers send beyond its budget.
const CALLS_PER_CREDIT_LOAN: u32 = 256;
/// How many reports of operations that are gone may pile up between progress calls.
const MAX_STALE_REPORTS: u32 = 4096;

/// Work that has finished in the core.
pub(crate) enum FinishedWork {
    Operation(Token),
    Receive(Request, Completion),
}

impl From<Finished> for FinishedWork {
    #[inline(always)]
    fn from(finished: Finished) -> Self {
        match finished {
            Finished::Watched(token) => Self::Operation(Token::from_bits(token)),
            Finished::Receive(token, result) => {
                // SAFETY: each receive is posted with its request's address, and is reported once.
                Self::Receive(unsafe { Request::at_address(token) }, result.into())
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Polling {
    /// Oldest first.
    finished: RefCell<VecDeque<Finished>>,
    stale_reports: Cell<u32>,
    calls: Cell<u32>,
    idle_calls: Cell<u32>,
}

impl Polling {
    /// Makes the core progress, and collects what has finished.
    #[inline(always)]
    pub(crate) fn poll(&self, core: &memferry::Worker) -> Polled {
        core.progress_into(&mut self.finished.borrow_mut())
    }

    #[inline]
    pub(crate) fn has_finished(&self) -> bool {
        !self.finished.borrow().is_empty()
    }

    #[inline(always)]
    pub(crate) fn pop_finished(&self) -> Option<FinishedWork> {
        self.finished.borrow_mut().pop_front().map(FinishedWork::from)
    }

    /// Takes the result of one posted receive out of turn, if that has finished.
    pub(crate) fn take_receive(&self, core: &memferry::Worker, request: Request) -> Option<Completion> {
        let mut finished = self.finished.borrow_mut();
        core.take_finished(&mut finished);
        let is_it =
            |report: &Finished| matches!(report, Finished::Receive(token, _) if *token == request.address());
        let position = finished.iter().position(is_it)?;
        match finished.remove(position)? {
            Finished::Receive(_, result) => Some(result.into()),
            Finished::Watched(_) => None,
        }
    }

    /// Counts an operation that was completed outside a progress call, and that the core will still report. Now and
    /// then this drops the reports of all the operations for which `exists` is false.
    pub(crate) fn count_stale_report(&self, core: &memferry::Worker, exists: impl Fn(Token) -> bool) {
        self.stale_reports.update(|count| (count + 1) % MAX_STALE_REPORTS);
        if self.stale_reports.get() == 0 {
            let mut finished = self.finished.borrow_mut();
            core.take_finished(&mut finished);
            finished.retain(|report| match report {
                Finished::Watched(token) => exists(Token::from_bits(*token)),
                Finished::Receive(..) => true,
            });
        }
    }

    /// Counts a progress call, and says whether it is time to lend credit.
    #[inline]
    pub(crate) fn count_towards_loan(&self) -> bool {
        self.calls.update(|calls| calls.wrapping_add(1));
        self.calls.get().is_multiple_of(CALLS_PER_CREDIT_LOAN)
    }

    /// Counts a progress call, and says whether the thread should now yield the processor.
    #[inline]
    pub(crate) fn count_call(&self, was_idle: bool) -> bool {
        self.idle_calls.update(|calls| if was_idle { calls.wrapping_add(1) } else { 0 });
        was_idle && self.idle_calls.get().is_multiple_of(IDLE_CALLS_PER_YIELD)
    }
}

//! What one progress call leaves for the next.

use std::cell::{Cell, RefCell};

use super::tasks::{Task, Tasks};
use super::token::Token;

/// How many idle progress calls pass between yields of the processor.
///
/// Programs spin on progress. Where they outnumber the processors, the thread that would answer them needs a turn.
const IDLE_CALLS_PER_YIELD: u32 = 512;

#[derive(Default)]
pub(crate) struct Polling {
    /// Tokens that the core has reported as finished. Empty between progress calls, and kept for its capacity.
    finished: RefCell<Vec<u64>>,
    /// The core may have messages or events that no progress call has collected, and that it will not report again.
    has_uncollected_events: Cell<bool>,
    idle_calls: Cell<u32>,
}

impl Polling {
    /// Appends the tokens of the requests that have finished in the core.
    #[inline(always)]
    pub(crate) fn collect_finished(&self, core: &memferry::Worker) {
        core.finished_into(&mut self.finished.borrow_mut());
    }

    #[inline]
    pub(crate) fn has_finished(&self) -> bool {
        !self.finished.borrow().is_empty()
    }

    /// Takes the collected token if there is exactly one.
    #[inline(always)]
    pub(crate) fn take_sole_finished(&self) -> Option<Token> {
        let mut finished = self.finished.borrow_mut();
        if finished.len() == 1 { finished.pop().and_then(Token::from_bits) } else { None }
    }

    /// Moves the collected tokens to the task queue.
    #[inline]
    pub(crate) fn queue_finished(&self, tasks: &Tasks) {
        let mut finished = self.finished.borrow_mut();
        // Even an empty drain has a cost that shows in the latency of small messages.
        if !finished.is_empty() {
            tasks.extend(finished.drain(..).filter_map(Token::from_bits).map(Task::Finish));
        }
    }

    #[inline]
    pub(crate) fn has_uncollected_events(&self) -> bool {
        self.has_uncollected_events.get()
    }

    #[inline]
    pub(crate) fn set_uncollected_events(&self, may_have_some: bool) {
        self.has_uncollected_events.set(may_have_some);
    }

    /// Counts a progress call, and says whether the thread should now yield the processor.
    #[inline]
    pub(crate) fn count_call(&self, was_idle: bool) -> bool {
        self.idle_calls.update(|calls| if was_idle { calls.wrapping_add(1) } else { 0 });
        was_idle && self.idle_calls.get().is_multiple_of(IDLE_CALLS_PER_YIELD)
    }
}

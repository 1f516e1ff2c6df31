//! Orders one connection's gets, puts and notifications around its fences, and decides when a flush is complete.

use std::collections::{BTreeSet, VecDeque};

enum Step<F> {
    Transfer(u64),
    Fence,
    Flush(F),
}

pub(crate) enum Next<F> {
    Start(u64),
    Flushed(F),
}

/// The queue of one connection. Transfers start in the order they were submitted, and their numbers must rise in that
/// order.
pub(crate) struct Order<F> {
    queued: VecDeque<Step<F>>,
    running: BTreeSet<u64>,
    /// Waiting flushes, each with the newest transfer that was running when it reached the front of the queue.
    flushes: VecDeque<(u64, F)>,
}

impl<F> Default for Order<F> {
    fn default() -> Self {
        Self { queued: VecDeque::new(), running: BTreeSet::new(), flushes: VecDeque::new() }
    }
}

impl<F> Order<F> {
    pub(crate) fn push_transfer(&mut self, transfer: u64) {
        self.queued.push_back(Step::Transfer(transfer));
    }

    pub(crate) fn push_fence(&mut self) {
        self.queued.push_back(Step::Fence);
    }

    pub(crate) fn push_flush(&mut self, flush: F) {
        self.queued.push_back(Step::Flush(flush));
    }

    /// Forgets a transfer that has finished, whether or not it ever started.
    pub(crate) fn remove(&mut self, transfer: u64) {
        if !self.running.remove(&transfer)
            && let Some(index) =
                self.queued.iter().position(|step| matches!(step, Step::Transfer(id) if *id == transfer))
        {
            self.queued.remove(index);
        }
    }

    /// The next transfer to start or flush to complete. A transfer that is not `ready` blocks those behind it.
    pub(crate) fn next(&mut self, ready: impl Fn(u64) -> bool) -> Option<Next<F>> {
        loop {
            if let Some((last, _)) = self.flushes.front()
                && self.running.first().is_none_or(|oldest| oldest > last)
            {
                return self.flushes.pop_front().map(|(_, flush)| Next::Flushed(flush));
            }
            match self.queued.front()? {
                Step::Transfer(transfer) if !ready(*transfer) => return None,
                Step::Fence if !self.running.is_empty() => return None,
                _ => {}
            }
            match self.queued.pop_front()? {
                Step::Transfer(transfer) => {
                    self.running.insert(transfer);
                    return Some(Next::Start(transfer));
                }
                Step::Flush(flush) => {
                    self.flushes.push_back((self.running.last().copied().unwrap_or(0), flush))
                }
                Step::Fence => {}
            }
        }
    }
}

//! The endpoints that the program has closed, and that still have operations.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::ep::Ep;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CloseMode {
    Graceful,
    Forced,
}

/// How long a close waits for its peer before it counts as slow.
pub(crate) const SLOW_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// The close began less than [`SLOW_AFTER`] ago.
    Recent(CloseMode, Instant),
    /// A graceful close that waits for the peer's program to receive its sends.
    AwaitingReceives,
    /// A graceful close that has completed, and whose sends go on until the worker is destroyed.
    Lingering,
    /// A forced close whose peer has not acknowledged the cancellations.
    Unacknowledged,
}

pub(crate) struct PendingClose {
    pub(crate) ep: Rc<Ep>,
    pub(crate) stage: Stage,
}

impl PendingClose {
    /// Every pending operation holds its endpoint, so none is left once ours is the only reference.
    pub(crate) fn is_over(&self) -> bool {
        Rc::strong_count(&self.ep) == 1
    }
}

#[derive(Default)]
pub(crate) struct PendingCloses(RefCell<Vec<PendingClose>>);

impl PendingCloses {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    pub(crate) fn add(&self, close: PendingClose) {
        self.0.borrow_mut().push(close);
    }

    /// Removes and returns the closes that `is_due` selects.
    pub(crate) fn take_where(&self, is_due: impl Fn(&PendingClose) -> bool) -> Vec<PendingClose> {
        self.0.borrow_mut().extract_if(.., |close| is_due(close)).collect()
    }
}

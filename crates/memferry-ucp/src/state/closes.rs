//! The deadlines of endpoints that the program has closed, and whose operations still wait for the peer.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::ep::Ep;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CloseMode {
    Graceful,
    Forced,
}

impl CloseMode {
    fn timeout(self) -> Duration {
        match self {
            // The peer's program has this long to receive the messages that are still on our side.
            Self::Graceful => Duration::from_secs(3),
            // The peer's worker has this long to acknowledge the cancellations.
            Self::Forced => Duration::from_secs(1),
        }
    }
}

pub(crate) struct PendingClose {
    pub(crate) ep: Rc<Ep>,
    pub(crate) mode: CloseMode,
    deadline: Instant,
}

#[derive(Default)]
pub(crate) struct PendingCloses(RefCell<Vec<PendingClose>>);

impl PendingCloses {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    pub(crate) fn add(&self, ep: Rc<Ep>, mode: CloseMode) {
        self.0.borrow_mut().push(PendingClose { ep, mode, deadline: Instant::now() + mode.timeout() });
    }

    /// Forgets the closes that have completed, and removes and returns those that are past their deadline.
    pub(crate) fn take_overdue(&self) -> Vec<PendingClose> {
        let mut closes = self.0.borrow_mut();
        // Every pending operation holds its endpoint, so a close is complete once ours is the only reference.
        closes.retain(|close| Rc::strong_count(&close.ep) > 1);
        let now = Instant::now();
        closes.extract_if(.., |close| close.deadline <= now).collect()
    }
}

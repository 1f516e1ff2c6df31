//! Closes that wait for the peer, and what is done when they have waited long enough.

use std::cell::RefCell;
use std::ffi::c_uint;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::endpoint::Ep;
use crate::operation::Role;
use crate::wakeup::LOOK_INTERVAL;
use crate::worker::Worker;

/// For the peer's program to take a message that is still with us.
const GRACEFUL: Duration = Duration::from_secs(3);
/// For the peer's worker to agree to what was cancelled.
const FORCED: Duration = Duration::from_secs(1);

/// Each with when it is due, and whether it was forced.
#[derive(Default)]
pub(crate) struct Closes(RefCell<Vec<(Rc<Ep>, Instant, bool)>>);

impl Worker {
    pub(crate) fn limit_close(&self, ep: Rc<Ep>, is_forced: bool) {
        let due = Instant::now() + if is_forced { FORCED } else { GRACEFUL };
        self.closes.0.borrow_mut().push((ep, due, is_forced));
        self.time_closes();
    }

    pub(crate) fn time_closes(&self) {
        if !self.closes.0.borrow().is_empty() {
            self.wakeup.nudge_after(LOOK_INTERVAL);
        }
    }

    /// Counts those that it acts on.
    #[inline]
    pub(crate) fn check_closes(&self) -> c_uint {
        let mut closes = self.closes.0.borrow_mut();
        if closes.is_empty() {
            return 0;
        }
        // Whatever is still pending on an endpoint holds it.
        closes.retain(|(ep, ..)| Rc::strong_count(ep) > 1);
        let overdue: Vec<_> = closes.extract_if(.., |(_, due, _)| *due <= Instant::now()).collect();
        drop(closes);
        overdue.iter().for_each(|(ep, _, is_forced)| self.hurry(ep, *is_forced));
        overdue.len() as c_uint
    }

    fn hurry(&self, ep: &Rc<Ep>, is_forced: bool) {
        if is_forced {
            // That ends all which the peer reaches only through sockets.
            let connection = ep.connection().filter(|connection| self.first_ep_on(connection).is_none());
            return drop(connection.map(|connection| connection.close()));
        }
        // A message that has matched is not cancelled, and runs to its end.
        let mut operations = self.operations.borrow_mut();
        let sends =
            operations.of_eps().filter(|(_, owner, role, _)| Rc::ptr_eq(owner, ep) && *role == Role::Message);
        let tokens: Vec<_> = sends.map(|(token, ..)| token).collect();
        drop(operations);
        tokens.into_iter().for_each(|token| _ = self.cancel(token));
    }
}

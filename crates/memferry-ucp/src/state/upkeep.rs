//! The endpoints that progress has to look after, because what they wait for raises no event.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use memferry::LivenessCheck;

use super::ep::Ep;

/// How often a round of checks is made.
const ROUND_INTERVAL: Duration = Duration::from_millis(500);
/// How many unused endpoints have their peers checked in one round.
const LIVENESS_CHECKS_PER_ROUND: usize = 8;

#[derive(Default)]
pub(crate) struct Upkeep {
    /// Endpoints that have been used, and that connect as soon as they may.
    waiting: RefCell<Vec<Rc<Ep>>>,
    /// Unused endpoints whose program expects to hear of the peer's death, in the order in which they are checked.
    watched: RefCell<VecDeque<Weak<Ep>>>,
    /// The endpoints of the last round, each with the check of whether its peer is alive.
    liveness_checks: RefCell<Vec<(Rc<Ep>, LivenessCheck)>>,
    /// Endpoints that let go of their connections once they are idle.
    retiring: RefCell<Vec<Rc<Ep>>>,
    next_round: Cell<Option<Instant>>,
}

impl Upkeep {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.next_round.get().is_none() && !self.has_waiting()
    }

    #[inline]
    pub(crate) fn has_waiting(&self) -> bool {
        !self.waiting.borrow().is_empty()
    }

    pub(crate) fn add_waiting(&self, ep: &Ep) {
        self.waiting.borrow_mut().push(ep.to_rc());
    }

    pub(crate) fn take_waiting(&self) -> Vec<Rc<Ep>> {
        self.waiting.take()
    }

    pub(crate) fn watch(&self, ep: &Ep) {
        self.watched.borrow_mut().push_back(Rc::downgrade(&ep.to_rc()));
        self.schedule_round();
    }

    /// Removes the watched endpoints whose turn it is, and forgets those that have been used or closed meanwhile.
    pub(crate) fn take_watched(&self) -> Vec<Rc<Ep>> {
        let mut watched = self.watched.borrow_mut();
        let eps = std::iter::from_fn(|| watched.pop_front()).filter_map(|ep| ep.upgrade());
        let turn =
            eps.filter(|ep| ep.link.is_unused() && !ep.is_closed()).take(LIVENESS_CHECKS_PER_ROUND).collect();
        if !watched.is_empty() {
            self.schedule_round();
        }
        turn
    }

    pub(crate) fn add_liveness_check(&self, ep: Rc<Ep>, check: LivenessCheck) {
        self.liveness_checks.borrow_mut().push((ep, check));
        self.schedule_round();
    }

    pub(crate) fn take_liveness_checks(&self) -> Vec<(Rc<Ep>, LivenessCheck)> {
        self.liveness_checks.take()
    }

    pub(crate) fn add_retiring(&self, ep: Rc<Ep>) {
        self.retiring.borrow_mut().push(ep);
        self.schedule_round();
    }

    pub(crate) fn take_retiring(&self) -> Vec<Rc<Ep>> {
        self.retiring.take()
    }

    pub(crate) fn schedule_round(&self) {
        self.next_round.update(|due| due.or_else(|| Some(Instant::now() + ROUND_INTERVAL)));
    }

    /// How long it is until the next round, if one is needed.
    pub(crate) fn time_to_round(&self) -> Option<Duration> {
        self.next_round.get().map(|due| due.saturating_duration_since(Instant::now()))
    }

    /// Says whether a round is due. If so, the next one is scheduled only by adding work for it.
    pub(crate) fn begin_round(&self) -> bool {
        self.time_to_round() == Some(Duration::ZERO) && self.next_round.take().is_some()
    }
}

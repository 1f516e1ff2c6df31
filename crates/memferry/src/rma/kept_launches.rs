//! The GPU launches that are kept for the batches on one remote region, so that those can run again without being
//! checked, routed and mapped. Regions never change, so a launch holds for as long as they stay mapped.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Plan;
use crate::movers::KeptLaunch;
use crate::protocol::shape::Direction;

/// A launch is dropped when its batch has not run for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

struct Kept {
    /// Keeps the plan's address from being reused.
    plan: Weak<Plan>,
    copy: Arc<KeptLaunch>,
    last_used: Instant,
}

/// The keys hold a plan's address. Adding to a batch gives it a plan at a new address, so a match means that the batch
/// is unchanged.
#[derive(Default)]
pub(super) struct KeptLaunches(FxHashMap<(usize, Direction), Kept>);

impl KeptLaunches {
    pub(super) fn get(&self, plan: &Arc<Plan>, direction: Direction) -> Option<&Arc<KeptLaunch>> {
        self.0.get(&(Arc::as_ptr(plan).addr(), direction)).map(|kept| &kept.copy)
    }

    /// The batch's launch, or else a place for it.
    pub(super) fn get_or_insert(
        &mut self,
        plan: &Arc<Plan>,
        direction: Direction,
        now: Instant,
    ) -> Arc<KeptLaunch> {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, kept| kept.plan.strong_count() > 0);
            // With room for as many entries again, the scan above costs amortised constant time for each insertion.
            self.0.reserve(self.0.len());
        }
        let new = || Kept { plan: Arc::downgrade(plan), copy: Arc::default(), last_used: now };
        let kept = self.0.entry((Arc::as_ptr(plan).addr(), direction)).or_insert_with(new);
        kept.last_used = now;
        kept.copy.clone()
    }

    /// Drops what will not be used again, or has not been for a long time. Returns whether anything is left.
    pub(super) fn sweep(&mut self, now: Instant) -> bool {
        self.0.retain(|_, Kept { plan, copy, last_used }| {
            let has_launch_or_job = copy.is_ready() || Arc::strong_count(copy) > 1;
            has_launch_or_job && plan.strong_count() > 0 && now - *last_used < IDLE_TIMEOUT
        });
        if self.0.is_empty() {
            self.0.shrink_to_fit();
        }
        !self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launch_goes_with_its_batch_or_when_it_has_been_idle() {
        let (mut kept, now) = (KeptLaunches::default(), Instant::now());
        let [dropped, idle, busy] = [(); 3].map(|()| Arc::new(Plan::default()));
        let jobs = [&dropped, &idle, &busy].map(|plan| kept.get_or_insert(plan, Direction::Get, now));
        let are_kept = || jobs.each_ref().map(|copy| Arc::strong_count(copy) > 1);
        drop(dropped);
        assert!(kept.sweep(now));
        assert_eq!(are_kept(), [false, true, true]);

        kept.get_or_insert(&busy, Direction::Get, now + IDLE_TIMEOUT / 2);
        assert!(kept.sweep(now + IDLE_TIMEOUT));
        assert_eq!(are_kept(), [false, false, true]);
        assert!(!kept.sweep(now + 2 * IDLE_TIMEOUT));
    }

    #[test]
    fn dropped_batches_do_not_pile_up_between_sweeps() {
        let mut kept = KeptLaunches::default();
        for _ in 0..1000 {
            kept.get_or_insert(&Arc::default(), Direction::Put, Instant::now());
        }
        assert!(kept.0.len() < 8);
    }
}

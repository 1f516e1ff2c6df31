//! Running a batch of very many buffers again, without looking at each of them.
//!
//! Checking, routing and mapping a buffer takes as long as the GPU needs for half a megabyte, and a model's weights
//! are thousands of them. Regions never change, so what came of that holds while they last. It is kept with the
//! grant, and goes whenever that lets go of its mappings.

use std::sync::{Arc, Weak};

use memferry_cuda::{Context, CopyList};

use super::jobs::Owner;
use super::{Engine, Peer};
use crate::batch::Plan;
use crate::memory::imports::Import;
use crate::protocol::sealed::RegionId;
use crate::protocol::select::{Mover, Route};
use crate::protocol::shape::Direction;

/// Below this, looking at the buffers costs little more than the launch.
const MIN_ENTRIES: usize = 128;

pub(super) const ROUTE: Route = Route::Own(Mover::CudaIpc);

/// The one launch that a whole batch came to.
pub(super) struct Replay {
    /// Adding to a batch moves its plan, so this names one that has not changed.
    plan: Weak<Plan>,
    direction: Direction,
    pub(super) context: &'static Context,
    pub(super) list: Arc<CopyList>,
    _imports: Vec<Arc<[Import]>>,
}

/// The remote region whose grant keeps a plan's launch, if the plan is worth it.
fn keeper(plan: &Plan) -> Option<&RegionId> {
    let ([region], MIN_ENTRIES..) = (&plan.remote_regions[..], plan.entries.len()) else { return None };
    Some(region)
}

impl Engine {
    pub(super) fn replay_of(
        &self,
        peer: Peer,
        plan: &Arc<Plan>,
        direction: Direction,
    ) -> Option<Arc<Replay>> {
        let region = keeper(plan)?;
        let replays = &self.connections[peer].grants.get(region)?.replays;
        let is_it = |replay: &&Arc<Replay>| {
            replay.plan.as_ptr() == Arc::as_ptr(plan) && replay.direction == direction
        };
        replays.iter().find(is_it).cloned()
    }

    /// Keeps the launch of a job, if it is all of a batch that is worth it.
    pub(super) fn keep_replay(
        &mut self,
        id: u64,
        context: &'static Context,
        list: &Arc<CopyList>,
    ) -> Option<()> {
        let job = self.jobs.get_mut(&id)?;
        let Owner::Transfer { id: transfer, route: ROUTE, .. } = job.owner else { return None };
        let plan = self.transfers.get(&transfer)?.plan()?;
        let region = keeper(plan)?;
        let grant = self.connections[job.peer].grants.get_mut(region)?;
        if grant.holds_its_mappings() && job.leg.bytes() == plan.bytes {
            let replay = Arc::new(Replay {
                plan: Arc::downgrade(plan),
                direction: job.leg.direction,
                context,
                list: list.clone(),
                _imports: std::mem::take(&mut job.imports),
            });
            grant.replays.retain(|replay| replay.plan.strong_count() > 0);
            grant.replays.push(replay.clone());
            job.replay = Some(replay);
        }
        Some(())
    }
}

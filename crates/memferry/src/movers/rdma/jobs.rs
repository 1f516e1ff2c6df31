//! The jobs of the RDMA mover: waiting for what each needs, and then posting its chains until all have completed.

use rustc_hash::FxHashMap;

use super::copy::RdmaCopy;
use super::preparation::{Preparation, Readiness};
use super::registry::{Registry, release};
use super::{Connection, KIND, malformed};
use crate::cx::Cx;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::events::{Event, JobId, Wakeup};
use crate::movers::Job;
use crate::peer_id::PeerIndex;
use crate::protocol::frame::{Frame, JobError, WindowRequest, WireError};
use crate::protocol::rails::{MAX_STRIPES, Window};
use crate::protocol::shape::Direction;
use crate::sys::blocking::HOST_THREAD;

enum Stage {
    /// It has asked for windows on the peer's side of the pieces with these indices.
    AskedForWindows(Vec<usize>),
    /// It may be waiting for registrations of our side, or for queue pairs.
    Preparing,
    Posting(Box<RdmaCopy>),
    /// It posts nothing more, and is done when its chains are.
    Over(Result<(), JobError>),
}

struct RdmaJob {
    peer: PeerIndex,
    preparation: Preparation,
    stage: Stage,
    /// Its chains that the NICs have not finished.
    chains: u32,
}

#[derive(Default)]
pub(super) struct RdmaJobs(FxHashMap<JobId, RdmaJob>);

impl RdmaJobs {
    /// [`advance`](Self::advance) must follow.
    pub(super) fn insert(&mut self, Job { id, peer, leg, is_in_regions, .. }: Job<'_>) {
        let preparation = Preparation::new(leg.clone(), is_in_regions);
        self.0.insert(id, RdmaJob { peer, preparation, stage: Stage::Preparing, chains: 0 });
    }

    pub(super) fn peer_of(&self, id: JobId) -> Option<PeerIndex> {
        self.0.get(&id).map(|job| job.peer)
    }

    /// Asks for the windows, keys or queue pairs that a job lacks, or else begins to post it.
    pub(super) fn advance(
        &mut self,
        id: JobId,
        connection: &mut Connection,
        registry: &mut Registry,
        cx: &mut Cx,
    ) {
        let Some(RdmaJob { peer, preparation, stage: stage @ Stage::Preparing, .. }) = self.0.get_mut(&id)
        else {
            return;
        };
        match preparation.advance(&mut connection.rails, registry, cx) {
            Ok(Readiness::NeedsWindows(lacking)) => {
                let leg = &preparation.leg;
                let request = WindowRequest {
                    job: id,
                    direction: leg.direction,
                    targets: lacking.iter().map(|&piece| leg.pieces[piece].target).collect(),
                    costs: connection.rails.costs(leg.gpu()).to_vec(),
                    stripes: preparation.window_use().stripes,
                };
                *stage = Stage::AskedForWindows(lacking);
                cx.post(*peer, &Frame::OpenWindows(request));
            }
            Ok(Readiness::NeedsKeys) => {
                cx.events.push_after_queued_calls(&HOST_THREAD, Event::MoverUnblocked(KIND, id))
            }
            Ok(Readiness::NeedsQueuePairs) => connection.awaiting_pairs.push(id),
            Ok(Readiness::Ready(copy)) => {
                *stage = Stage::Posting(copy);
                connection.queue.push(id, preparation.leg.flow(*peer));
                self.post(connection, cx);
            }
            Err(error) => self.stop(id, Err(error), cx),
        }
    }

    /// [`advance`](Self::advance) must follow.
    pub(super) fn handle_windows(
        &mut self,
        peer: PeerIndex,
        id: JobId,
        outcome: Result<Vec<Window>, JobError<WireError>>,
        connection: &Connection,
        cx: &mut Cx,
    ) -> Result<()> {
        // A job may have been stopped while its answer was on its way.
        let Some(job) = self.0.get_mut(&id).filter(|job| job.peer == peer) else { return Ok(()) };
        let (Stage::AskedForWindows(lacking), leg) = (&job.stage, &job.preparation.leg) else {
            return Ok(());
        };
        let is_sound = |window: &Window| {
            window.rights.check(leg.direction).is_ok()
                && (1..=MAX_STRIPES).contains(&window.keys.len())
                && window.keys.iter().all(|(rail, _)| connection.rails.contains(*rail))
        };
        match outcome {
            Ok(windows) if windows.len() != lacking.len() || !windows.iter().all(is_sound) => {
                return Err(malformed());
            }
            Ok(windows) => {
                let made_for = job.preparation.window_use();
                for (&piece, window) in lacking.iter().zip(windows) {
                    leg.pieces[piece].remote.add_window(made_for, window);
                }
                job.stage = Stage::Preparing;
            }
            Err(error) => self.stop(id, Err(error.map(Error::from)), cx),
        }
        Ok(())
    }

    /// Posts as many chains as the queue pairs have room for.
    fn post(&mut self, connection: &mut Connection, cx: &mut Cx) {
        while let Some(id) = connection.queue.front().filter(|_| connection.failure.is_none()) {
            let Some(RdmaJob { stage, chains, .. }) = self.0.get_mut(&id) else {
                connection.queue.remove(id);
                continue;
            };
            let Stage::Posting(copy) = stage else {
                connection.queue.remove(id);
                continue;
            };
            let left_before = copy.left;
            // SAFETY: the job is not done, and so its buffers stay held and registered, while it has chains.
            match unsafe { copy.post(id, &mut connection.rails.open) } {
                Ok(false) => break,
                Ok(true) => connection.queue.charge(id, left_before - copy.left),
                Err(error) => connection.failure = Some(error),
            }
            if copy.left == 0 && connection.failure.is_none() {
                *stage = Stage::Over(Ok(()));
            }
            *chains += 1;
            // The queue pair has yet to be armed.
            cx.events.request(Wakeup::Poll);
        }
    }

    /// Takes the queue pairs' completions, and returns whether there were any.
    pub(super) fn poll(&mut self, connection: &mut Connection, cx: &mut Cx) -> bool {
        let mut busy = false;
        for pair in &mut connection.rails.open {
            while connection.failure.is_none()
                && let Some(completed) = pair.poll().transpose()
            {
                busy = true;
                match completed {
                    Ok(id) => self.end_chain(id, cx),
                    Err(error) => connection.failure = Some(error),
                }
            }
        }
        if busy {
            self.post(connection, cx);
        }
        busy
    }

    fn end_chain(&mut self, id: JobId, cx: &mut Cx) {
        let Some(job) = self.0.get_mut(&id).filter(|job| job.chains > 0) else { return };
        job.chains -= 1;
        if let (0, Stage::Over(outcome @ Ok(())), Direction::Get) =
            (job.chains, &mut job.stage, job.preparation.leg.direction)
            && let Some(gpu) = job.preparation.leg.gpu()
        {
            *outcome = gpu.flush_nic_writes().map_err(JobError::Failed);
        }
        self.finish_if_over(id, cx);
    }

    /// These jobs' queue pairs have been destroyed, so none of their chains will complete or touch anything.
    pub(super) fn forget_chains(&mut self, ids: Vec<JobId>, cx: &mut Cx) {
        for id in ids {
            self.0.entry(id).and_modify(|job| job.chains = 0);
            self.stop(id, Ok(()), cx);
        }
    }

    pub(super) fn stop(&mut self, id: JobId, outcome: Result<(), JobError>, cx: &mut Cx) {
        if let Some(job) = self.0.get_mut(&id).filter(|job| !matches!(job.stage, Stage::Over(_))) {
            job.stage = Stage::Over(outcome);
        }
        self.finish_if_over(id, cx);
    }

    fn finish_if_over(&mut self, id: JobId, cx: &mut Cx) {
        if self.0.get(&id).is_some_and(|job| job.chains == 0 && matches!(job.stage, Stage::Over(_)))
            && let Some(RdmaJob { stage: Stage::Over(outcome), preparation, .. }) = self.0.remove(&id)
        {
            let (done, own) = (Event::JobDone(id, outcome), release(preparation.ranges));
            if own.is_empty() {
                cx.events.push(done);
            } else {
                cx.events.run_blocking(&HOST_THREAD, done, |_| drop(own));
            }
        }
    }
}

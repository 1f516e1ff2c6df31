//! The jobs of the TCP mover, and when each is done.

use rustc_hash::FxHashMap;

use crate::cx::Cx;
use crate::events::{Event, JobId};
use crate::movers::Job;
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::frame::{JobError, JobLabel};

pub(super) struct TcpJob {
    pub(super) peer: PeerIndex,
    pub(super) label: JobLabel,
    pub(super) is_outgoing: bool,
    bytes: u64,
    /// How many `release` calls are still to come: one for the lanes, and one for the staging if the job is staged.
    holds: u8,
    /// Set when it is cancelled, or has failed.
    outcome: Option<Result<(), JobError>>,
}

#[derive(Default)]
pub(super) struct TcpJobs {
    jobs: FxHashMap<JobId, TcpJob>,
    /// The sum of the sizes of each connection's jobs.
    bytes: PeerTable<u128>,
}

impl TcpJobs {
    /// The job is done after a `release` for the lanes, and another if it `is_staged`.
    pub(super) fn add(&mut self, job: Job<'_>, bytes: u64, is_staged: bool) {
        let Job { id, peer, label, leg, .. } = job;
        let holds = 1 + u8::from(is_staged);
        self.jobs
            .insert(id, TcpJob { peer, label, is_outgoing: leg.is_outgoing(), bytes, holds, outcome: None });
        self.bytes[peer] += u128::from(bytes);
    }

    pub(super) fn get(&self, id: JobId) -> Option<&TcpJob> {
        self.jobs.get(&id)
    }

    pub(super) fn bytes_with(&self, peer: PeerIndex) -> u64 {
        self.bytes[peer].try_into().unwrap_or(u64::MAX)
    }

    /// Sets a job's outcome and returns the job, unless it has been stopped before or is done.
    pub(super) fn stop(&mut self, id: JobId, outcome: Result<(), JobError>) -> Option<&TcpJob> {
        let job = self.jobs.get_mut(&id).filter(|job| job.outcome.is_none())?;
        job.outcome = Some(outcome);
        Some(job)
    }

    pub(super) fn release(&mut self, id: JobId, cx: &mut Cx) {
        self.jobs.entry(id).and_modify(|job| job.holds -= 1);
        if self.jobs.get(&id).is_some_and(|job| job.holds == 0)
            && let Some(TcpJob { peer, bytes, outcome, .. }) = self.jobs.remove(&id)
        {
            self.bytes[peer] -= u128::from(bytes);
            cx.events.push(Event::JobDone(id, outcome.unwrap_or(Ok(()))));
        }
    }
}

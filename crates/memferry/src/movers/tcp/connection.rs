//! The TCP mover's work on one connection: handing jobs to the lanes and the staging, and acting on what they report.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::jobs::TcpJobs;
use super::lanes::{Lanes, Threads};
use super::segment::{MAX_SEGMENT, SHORT_JOB};
use super::shared::{Report, Shared};
use super::slots::ExtraSets;
use super::staging::Staging;
use crate::cx::Cx;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, JobId, PathFailure, Wakeup};
use crate::link::LaneNumber;
use crate::movers::Job;
use crate::movers::packer::Packer;
use crate::peer_id::PeerIndex;
use crate::protocol::frame::JobError;

/// A busy connection has a bulk lane for each I/O thread of either side, and at least this many, so that one TCP flow's
/// congestion window or rate limit does not cap the whole connection.
const MIN_BULK_LANES: usize = 4;
/// Bulk lanes are closed, and slots are freed, after this long without a job that needs them.
const LANE_IDLE_TIME: Duration = Duration::from_secs(10);
const SLOT_IDLE_TIME: Duration = Duration::from_secs(60);

/// What the connections of one worker have in common.
#[derive(Default)]
pub(super) struct Common {
    pub(super) jobs: TcpJobs,
    pub(super) threads: Threads,
    extra_slots: ExtraSets,
}

pub(super) struct Connection {
    peer: PeerIndex,
    pub(super) shared: Arc<Shared>,
    pub(super) lanes: Lanes,
    staging: Staging,
    /// What `Incoming::last_numbers` becomes at the next poll, when the jobs with those numbers have started or never will.
    last_numbers: [u64; 2],
    are_numbers_new: bool,
    /// A lane's end can overtake the link's last messages, so it ends the connection only once there is a job.
    failure: Option<Error>,
    /// When a job last needed bulk lanes.
    needed_lanes: Instant,
    /// When there last was any job.
    had_jobs: Instant,
    /// The last time at which the connection was not stuck with jobs but no lane.
    was_served: Instant,
}

/// Jobs.
impl Connection {
    pub(super) fn new(peer: PeerIndex, cx: &Cx) -> Self {
        let (shared, now) = (Arc::new(Shared::new(cx.alarm.clone())), cx.now());
        Self {
            peer,
            lanes: Lanes::new(peer, shared.clone()),
            staging: Staging::new(peer, shared.clone()),
            shared,
            last_numbers: [0; 2],
            are_numbers_new: false,
            failure: None,
            needed_lanes: now,
            had_jobs: now,
            was_served: now,
        }
    }

    pub(super) fn start(&mut self, job: Job<'_>, common: &mut Common, cx: &mut Cx) -> Result<()> {
        if job.label.from_initiator {
            self.note_number(job.label.number, false);
        }
        let (flow, packer) = (job.flow(), Packer::new(job.leg));
        let is_staged = packer.gpu.is_some() || packer.converts;
        if is_staged {
            let bytes_under_way = common.jobs.bytes_with(self.peer).saturating_add(flow.bytes);
            self.staging.add((job.id, flow, &packer), bytes_under_way, &common.extra_slots, cx)?;
        }
        if common.jobs.bytes_with(self.peer) == 0 {
            self.was_served = cx.now();
        }
        common.jobs.add(job, flow.bytes, is_staged);
        match packer.packs {
            true => self.shared.lock().outgoing.add(job.id, job.label, flow, (!is_staged).then_some(packer)),
            false => self.shared.lock().incoming.add(job.id, job.label.reversed(), flow, packer, is_staged),
        }
        self.note_demand(common, cx);
        let retired = self.lanes.advance_retirements(&mut common.threads, cx);
        self.note_outcome(retired);
        self.advance(common, cx);
        Ok(())
    }

    /// A job with this number has been asked for, by the peer or by us.
    pub(super) fn note_number(&mut self, number: u64, by_peer: bool) {
        let last = &mut self.last_numbers[usize::from(by_peer)];
        (*last, self.are_numbers_new) = (number.max(*last), true);
    }

    /// Ends a job with this outcome as soon as that is safe, unless it has been stopped before.
    pub(super) fn stop(&mut self, id: JobId, outcome: Result<(), JobError>, jobs: &mut TcpJobs, cx: &mut Cx) {
        let Some(job) = jobs.stop(id, outcome) else { return };
        let is_off_lanes = if job.is_outgoing {
            self.shared.lock().outgoing.stop(id)
        } else {
            let is_being_read = self.shared.lock().incoming.stop(job.label.reversed());
            if is_being_read == Some(true) {
                self.lanes.abandon(id);
            }
            is_being_read.is_some()
        };
        if is_off_lanes {
            jobs.release(id, cx);
        }
        self.staging.stop(id, jobs, cx);
    }

    pub(super) fn finish_launch(
        &mut self,
        token: u64,
        outcome: Result<(), JobError>,
        jobs: &mut TcpJobs,
        cx: &mut Cx,
    ) {
        if outcome.is_err() {
            self.stop(self.staging.job_of(token), outcome, jobs, cx);
        }
        self.staging.finish_launch(token, jobs, cx);
    }

    /// Starts whatever a change has made possible.
    pub(super) fn advance(&mut self, common: &mut Common, cx: &mut Cx) {
        while self.staging.has_jobs()
            && let Err((id, error)) = self.staging.advance(cx)
        {
            self.stop(id, Err(error), &mut common.jobs, cx);
        }
        self.lanes.wake_senders(&common.threads);
        self.lanes.wake_receivers(&common.threads);
        cx.events.request(Wakeup::Poll);
    }

    /// Returns whether there was anything to do.
    #[inline]
    pub(super) fn poll(&mut self, common: &mut Common, cx: &mut Cx) -> bool {
        let Some(link) = cx.links[self.peer].tcp() else { return false };
        let ready = std::mem::take(&mut link.ready_lanes);
        let has_news =
            ready != 0 || !link.new_lanes.is_empty() || self.are_numbers_new || self.failure.is_some();
        (has_news || self.shared.has_reports() || self.lanes.is_any_due()) && self.do_work(ready, common, cx)
    }

    fn do_work(&mut self, ready: u32, common: &mut Common, cx: &mut Cx) -> bool {
        if cx.links[self.peer].closing().is_some() {
            return false;
        }
        let has_adopted = self.adopt_lanes(common, cx);
        if std::mem::take(&mut self.are_numbers_new) {
            self.shared.lock().incoming.last_numbers = self.last_numbers;
            self.lanes.wake_receivers(&common.threads);
        }
        let busy = self.lanes.take_turns(ready, &common.threads) | self.handle_reports(common, cx);
        self.report_failure(cx) | busy | has_adopted | self.lanes.is_any_due()
    }

    /// Acts on the lanes' reports, and returns whether there were any.
    fn handle_reports(&mut self, common: &mut Common, cx: &mut Cx) -> bool {
        if !self.shared.has_reports() {
            return false;
        }
        for report in self.shared.take_reports() {
            match report {
                Report::Finished(id) => common.jobs.release(id, cx),
                Report::Faulted(id) => {
                    let error =
                        Error::new(ErrorKind::BadPointer, "part of the buffer is unmapped or read-only");
                    self.stop(id, Err(JobError::Failed(error)), &mut common.jobs, cx);
                }
                Report::Filled(filled) => self.staging.add_filled(filled),
                Report::SlotSent => {}
                Report::LaneFailed => {
                    let retired = self.lanes.retire_failed(&mut common.threads, cx);
                    self.note_outcome(retired);
                    self.note_demand(common, cx);
                }
            }
        }
        self.advance(common, cx);
        true
    }

    /// The connection has begun to close, and its jobs have been stopped.
    pub(super) fn close(&mut self, common: &mut Common, cx: &mut Cx) {
        self.lanes.stop();
        self.handle_reports(common, cx);
    }
}

/// Lanes, and the other things that come and go with the load.
impl Connection {
    /// Takes the lanes that have been opened, and returns whether there were any.
    pub(super) fn adopt_lanes(&mut self, common: &mut Common, cx: &mut Cx) -> bool {
        let new_lanes =
            cx.links[self.peer].tcp().map(|link| std::mem::take(&mut link.new_lanes)).unwrap_or_default();
        let has_any = !new_lanes.is_empty();
        for lane in new_lanes {
            let adopted = self.lanes.adopt(lane, &mut common.threads, cx);
            self.note_outcome(adopted);
            // The job that the peer opened it for may not have reached us yet.
            self.needed_lanes = cx.now();
        }
        has_any
    }

    pub(super) fn handle_lane_closed(
        &mut self,
        (number, sent, is_answer): (LaneNumber, u64, bool),
        common: &mut Common,
        cx: &mut Cx,
    ) {
        self.adopt_lanes(common, cx);
        let closed = self.lanes.handle_closed(number, sent, is_answer, cx);
        let retired = closed.and_then(|()| self.lanes.advance_retirements(&mut common.threads, cx));
        self.note_outcome(retired);
        self.note_demand(common, cx);
        cx.events.request(Wakeup::Poll);
    }

    /// Asks for the lanes that the jobs could use.
    fn note_demand(&mut self, common: &Common, cx: &mut Cx) {
        let bytes = common.jobs.bytes_with(self.peer);
        if bytes == 0 {
            return;
        }
        self.had_jobs = cx.now();
        let mut wanted = 1;
        if bytes > SHORT_JOB {
            self.needed_lanes = self.had_jobs;
            let peers_threads = cx.links[self.peer].info.map_or(0, |info| info.io_threads.min(32));
            let most = usize::from(peers_threads.max(cx.settings.io_threads)).max(MIN_BULK_LANES);
            wanted += (bytes.div_ceil(MAX_SEGMENT) as usize).min(most);
        }
        if self.lanes.counts().iter().sum::<usize>() < wanted {
            cx.events.push(Event::LanesWanted(self.peer, wanted));
        }
    }

    /// Whether anything is left for a sweep to close or free.
    pub(super) fn has_spare_resources(&self) -> bool {
        self.lanes.has_lanes_to_close() || self.staging.has_memory()
    }

    /// Returns whether the connection needs another sweep.
    pub(super) fn sweep(&mut self, common: &mut Common, cx: &mut Cx) -> bool {
        if cx.links[self.peer].closing().is_some() {
            return false;
        }
        let (now, is_in_flight) = (cx.now(), self.lanes.check_silence(cx));
        self.handle_reports(common, cx);
        self.note_demand(common, cx);
        let has_jobs = common.jobs.bytes_with(self.peer) > 0;
        if now.saturating_duration_since(self.needed_lanes) >= LANE_IDLE_TIME {
            self.lanes.retire_unneeded();
        }
        let retired = self.lanes.advance_retirements(&mut common.threads, cx);
        self.note_outcome(retired);
        if !has_jobs && now - self.had_jobs >= SLOT_IDLE_TIME {
            self.staging.free_memory();
        }
        if !has_jobs || self.lanes.counts() != [0; 2] {
            self.was_served = now;
        } else if now - self.was_served > cx.settings.connect_timeout {
            let message =
                "every socket for bulk data broke, and no other could be opened within the connect_timeout";
            self.note_outcome(Err(Error::new(ErrorKind::PeerLost, message)));
        }
        self.report_failure(cx);
        self.failure.is_none() && (has_jobs || is_in_flight || self.has_spare_resources())
    }

    fn note_outcome(&mut self, outcome: Result<()>) {
        self.failure = self.failure.take().or(outcome.err());
    }

    /// Ends the connection if it has failed and that matters now. Returns whether it did.
    fn report_failure(&self, cx: &mut Cx) -> bool {
        let failure = match self.failure.clone() {
            Some(error) if error.kind() == ErrorKind::Protocol => PathFailure::Violation(error),
            Some(error) if cx.links[self.peer].has_jobs() => PathFailure::SocketLost(error),
            _ => return false,
        };
        cx.events.push(Event::PathFailed(self.peer, failure));
        true
    }
}

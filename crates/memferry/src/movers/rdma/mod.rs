//! Copies that the NICs make, directly between the two sides' buffers.
//!
//! The side that starts a job asks once for *windows* on the peer's buffers, and then reads or writes them without the
//! peer's processor.

mod bulk_pair;
mod copy;
mod jobs;
mod nics;
mod opening;
mod preparation;
mod rails;
mod registry;
mod setup;
mod windows;

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use self::bulk_pair::BulkPair;
use self::jobs::RdmaJobs;
use self::nics::Nics;
use self::rails::Rails;
use self::registry::{BufferKey, RegisteredRange, Registry, key_of, release};
use self::setup::{Progress, Setup, out_of_order};
use self::windows::{PendingWindow, WindowServer};
use super::{Job, Mover, WindowBuffers};
use crate::cx::Cx;
use crate::error::{Error, Result};
use crate::events::{Deregistered, Event, JobId, PathFailure, Pending, Wakeup};
use crate::memory::Local;
use crate::peer_id::PeerIndex;
use crate::protocol::fair_queue::FairQueue;
use crate::protocol::frame::{Frame, JobError, Rights, WindowRequest};
use crate::protocol::rails::Step;
use crate::protocol::select::PathKind;
use crate::sys::blocking::HOST_THREAD;

const KIND: PathKind = PathKind::Rdma;
/// Marks the token of a blocking call for a connection. Any other is the number of a job or of an answer.
const CONNECTION_TOKEN: u64 = 1 << 63;
/// After a crossed rail has failed, no other is chosen for this long. Where a network joins only the ports that are each
/// other's counterparts, every such attempt holds a transfer up for seconds.
const CROSSING_PAUSE: Duration = Duration::from_secs(60);

fn token_of(peer: PeerIndex) -> u64 {
    CONNECTION_TOKEN | peer as u64
}

/// A connection over which RDMA works.
struct Connection {
    rails: Box<Rails>,
    /// The buffers to which the peer has been given keys. Each entry holds its buffer, so that no new buffer can get the
    /// same `BufferKey`.
    windows: FxHashMap<BufferKey, (Arc<Local>, Arc<RegisteredRange>)>,
    /// The jobs that wait for queue pairs to be opened. Some may have ended since.
    awaiting_pairs: Vec<JobId>,
    /// The jobs that have chains left to post. Some may have ended since.
    queue: FairQueue,
    /// Once set, nothing more is posted or polled.
    failure: Option<Error>,
}

/// The host thread is destroying a closing connection's queue pairs, and undoing its own registrations. Until then the
/// NICs may touch the application's memory for it. Afterwards the peer may have keys that work, but no queue pair to use
/// them through.
struct Teardown {
    call: Pending<()>,
    /// The jobs that had chains on those queue pairs.
    unfinished: Vec<JobId>,
}

fn malformed() -> Error {
    Error::protocol("its RDMA windows do not match the connection's rails")
}

#[derive(Default)]
pub(super) struct RdmaMover {
    nics: Nics,
    /// Some connection has begun its set-up, which opens the NICs.
    may_have_nics: bool,
    registry: Registry,
    setups: FxHashMap<PeerIndex, Setup>,
    connections: FxHashMap<PeerIndex, Connection>,
    closing: FxHashMap<PeerIndex, Teardown>,
    jobs: RdmaJobs,
    windows: WindowServer,
    crossing_failed_at: Option<Instant>,
}

impl RdmaMover {
    /// Goes on with a connection's set-up, or with the queue pairs that it is opening. Returns whether anything happened.
    fn advance_connection(&mut self, peer: PeerIndex, cx: &mut Cx) -> bool {
        let Some(connection) = self.connections.get_mut(&peer) else { return self.advance_setup(peer, cx) };
        let has_advanced = connection.rails.advance(cx);
        let settled = connection.rails.take_settled();
        if settled.iter().any(|id| connection.rails.is_crossed(id.rail) && connection.rails.is_lost(id.rail))
        {
            self.crossing_failed_at = Some(cx.now());
        }
        if !settled.is_empty() {
            for id in std::mem::take(&mut connection.awaiting_pairs) {
                self.jobs.advance(id, connection, &mut self.registry, cx);
            }
        }
        has_advanced
    }

    fn advance_setup(&mut self, peer: PeerIndex, cx: &mut Cx) -> bool {
        let Some(setup) = self.setups.get_mut(&peer) else { return false };
        match setup.advance(cx) {
            Progress::Waiting => return false,
            Progress::Advanced => return true,
            Progress::Working(rails) => {
                let (windows, awaiting_pairs, queue, failure) = Default::default();
                self.connections.insert(peer, Connection { rails, windows, awaiting_pairs, queue, failure });
            }
            Progress::Abandoned => {}
        }
        self.drop_setup(peer);
        true
    }

    fn drop_setup(&mut self, peer: PeerIndex) {
        if let Some(setup) = self.setups.remove(&peer) {
            HOST_THREAD.run(|_| drop(setup));
        }
    }

    fn finish_teardown(&mut self, peer: PeerIndex, cx: &mut Cx) {
        if let Entry::Occupied(teardown) = self.closing.entry(peer)
            && teardown.get().call.is_ready()
        {
            self.jobs.forget_chains(teardown.remove().unfinished, cx);
            cx.events.push(Event::CloseMayAdvance(peer));
        }
    }

    fn advance_job(&mut self, id: JobId, cx: &mut Cx) {
        if let Some(connection) = self.jobs.peer_of(id).and_then(|peer| self.connections.get_mut(&peer)) {
            self.jobs.advance(id, connection, &mut self.registry, cx);
        }
    }

    fn handle_step(&mut self, peer: PeerIndex, step: Step, cx: &mut Cx) -> Result<()> {
        match (step, self.setups.get_mut(&peer), self.connections.get_mut(&peer)) {
            (step, Some(setup), _) => setup.handle_step(step, cx)?,
            (Step::Pair(id, step), _, Some(connection)) => connection.rails.handle_step(id, step, cx)?,
            (_, _, Some(_)) => return Err(out_of_order()),
            // We gave up while the step was on its way.
            (_, None, None) => {}
        }
        self.advance_connection(peer, cx);
        Ok(())
    }
}

impl Mover for RdmaMover {
    fn start(&mut self, job: Job<'_>, cx: &mut Cx) -> Result<(), JobError> {
        let connection = self.connections.get_mut(&job.peer).ok_or(JobError::Refused(None))?;
        self.jobs.insert(job);
        self.jobs.advance(job.id, connection, &mut self.registry, cx);
        Ok(())
    }

    fn cancel(&mut self, id: JobId, cx: &mut Cx) {
        self.jobs.stop(id, Ok(()), cx);
    }

    fn poll_peer(&mut self, peer: PeerIndex, cx: &mut Cx) -> bool {
        let Some(connection) = self.connections.get_mut(&peer) else { return self.advance_setup(peer, cx) };
        let busy = self.jobs.poll(connection, cx);
        if let Some(failure) = connection.failure.clone() {
            cx.events.push(Event::PathFailed(peer, PathFailure::RdmaBroke(failure)));
            return true;
        }
        busy | (connection.rails.is_opening() && self.advance_connection(peer, cx))
    }

    fn arm(&mut self, peer: PeerIndex) {
        if let Some(connection) = self.connections.get_mut(&peer).filter(|it| it.failure.is_none()) {
            connection.failure = connection.rails.arm().err();
        } else if let Some(setup) = self.setups.get_mut(&peer) {
            setup.arm();
        }
    }

    fn handle_frame(&mut self, peer: PeerIndex, frame: Frame, cx: &mut Cx) -> Result<()> {
        match frame {
            Frame::Rdma(step) => self.handle_step(peer, step, cx)?,
            Frame::Windows { job, outcome } if let Some(connection) = self.connections.get(&peer) => {
                self.jobs.handle_windows(peer, job, outcome, connection, cx)?;
                self.advance_job(job, cx);
            }
            _ => {}
        }
        Ok(())
    }

    fn handle_unblocked(&mut self, token: u64, cx: &mut Cx) {
        if token & CONNECTION_TOKEN != 0 {
            let peer = (token & !CONNECTION_TOKEN) as PeerIndex;
            self.finish_teardown(peer, cx);
            self.advance_connection(peer, cx);
        } else {
            self.windows.answer(token, &self.registry, cx);
            self.advance_job(token, cx);
        }
        cx.events.request(Wakeup::Poll);
    }

    fn add_region(&mut self, parts: &[Arc<Local>], rights: Rights, is_writable: bool) {
        self.registry.add_region(parts, rights, is_writable);
    }

    fn begin_revocation(&mut self, parts: &[Arc<Local>]) {
        self.registry.begin_revocation(parts);
    }

    fn open_windows(
        &mut self,
        peer: PeerIndex,
        request: WindowRequest,
        buffers: WindowBuffers,
        cx: &mut Cx,
    ) -> Result<()> {
        let connection =
            self.connections.get_mut(&peer).filter(|it| it.rails.are_peers_costs(&request.costs));
        let connection = connection.ok_or_else(malformed)?;
        let may_cross = self.crossing_failed_at.is_none_or(|when| cx.now() - when > CROSSING_PAUSE);
        let windows = buffers.map_err(JobError::Failed).and_then(|buffers| {
            PendingWindow::for_all(&buffers, &request, may_cross, connection, &mut self.registry, cx)
        });
        self.windows.serve(peer, request.job, windows, &self.registry, cx);
        Ok(())
    }

    fn has_window(&self, peer: PeerIndex, buffer: &Arc<Local>) -> bool {
        self.is_closing(peer)
            || self
                .connections
                .get(&peer)
                .is_some_and(|connection| connection.windows.contains_key(&key_of(buffer)))
    }

    fn deregister(
        &mut self,
        peer: Option<PeerIndex>,
        buffers: &[Arc<Local>],
        whose: Deregistered,
        cx: &mut Cx,
    ) -> bool {
        let mut ranges = Vec::new();
        let mut close_windows = |connection: &mut Connection| {
            let windows = buffers.iter().filter_map(|buffer| connection.windows.remove(&key_of(buffer)));
            ranges.extend(windows.map(|(_, range)| range));
        };
        match peer {
            Some(peer) => self.connections.get_mut(&peer).into_iter().for_each(close_windows),
            None => {
                self.connections.values_mut().for_each(&mut close_windows);
                buffers.iter().for_each(|buffer| ranges.extend(self.registry.remove_part(buffer)));
            }
        }
        let unused = release(ranges);
        // A closing connection may have handed the last registration of these buffers to the host thread already.
        let must_wait = !unused.is_empty() || !self.closing.is_empty();
        if must_wait {
            cx.events.run_blocking(&HOST_THREAD, Event::Deregistered(whose), |_| drop(unused));
        }
        must_wait
    }

    fn add_peer(&mut self, peer: PeerIndex, cx: &mut Cx) {
        if cx.links[peer].is_paused() {
            self.may_have_nics = true;
            self.setups.insert(peer, Setup::begin(peer, &self.nics, cx));
        }
    }

    fn close_peer(&mut self, peer: PeerIndex, cx: &mut Cx) {
        self.drop_setup(peer);
        let Some(Connection { rails, windows, .. }) = self.connections.remove(&peer) else { return };
        let unfinished = rails.open.iter().flat_map(BulkPair::jobs).collect();
        let unused = release(windows.into_values().map(|(_, range)| range));
        let torn_down = Event::MoverUnblocked(KIND, token_of(peer));
        let call = cx.events.run_blocking(&HOST_THREAD, torn_down, |_| drop((rails, unused)));
        self.closing.insert(peer, Teardown { call, unfinished });
    }

    fn is_closing(&self, peer: PeerIndex) -> bool {
        self.closing.contains_key(&peer)
    }

    /// The deadlines of set-ups and probes need the service thread to wake, and an idle link is not polled.
    fn sweep(&mut self, cx: &mut Cx) -> bool {
        let probing = self.connections.iter().filter(|(_, connection)| connection.rails.has_deadlines());
        let probing = Vec::from_iter(probing.map(|(peer, _)| *peer));
        for &peer in &probing {
            self.advance_connection(peer, cx);
        }
        self.registry.sweep(cx.now()) || !self.setups.is_empty() || !probing.is_empty()
    }

    fn shut_down(&mut self, cx: &mut Cx) {
        let watched = cx.links.forget_nics();
        let owned = (std::mem::take(&mut self.registry), std::mem::take(&mut self.nics));
        if self.may_have_nics {
            HOST_THREAD.run(|_| drop((owned, watched)));
        }
    }
}

#[cfg(test)]
mod tests;

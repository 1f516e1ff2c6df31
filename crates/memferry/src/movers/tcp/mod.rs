//! Copies over the sockets that a TCP link keeps for bulk data.
//!
//! Host memory is written to and read from the sockets in place. GPU memory is packed into pinned buffers, and unpacked
//! from them, while other buffers are on the wire.

mod buffers;
mod jobs;
mod lanes;
mod receiver;
mod sender;

use rustix::io::Errno;

use self::jobs::{TcpJob, TcpJobs};
use self::lanes::Lanes;
use self::receiver::Receiver;
use self::sender::Sender;
use super::{Job, Mover};
use crate::cx::Cx;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, JobId, PathFailure, Wakeup};
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::frame::JobError;

/// A peer gets this many system calls each way before anything else has its turn.
const CALLS_PER_TURN: usize = 2;

struct Bulk {
    lanes: Lanes,
    sender: Sender,
    receiver: Receiver,
    /// A lane's end can overtake the link's last messages, so it ends the connection only once there is a job.
    failure: Option<Error>,
}

impl Bulk {
    /// Returns whether anything moved.
    fn take_turn(&mut self, jobs: &mut TcpJobs, cx: &mut Cx) -> Result<bool> {
        let Self { lanes, sender, receiver, .. } = self;
        Ok(repeat(|| Ok(sender.pack(jobs, cx)))?
            | repeat(|| sender.write(lanes, jobs, cx))?
            | repeat(|| receiver.read(lanes, jobs, cx))?)
    }
}

/// Takes a step until it has nothing to do or its turn is over, and returns whether it did anything.
fn repeat(mut step: impl FnMut() -> Result<bool>) -> Result<bool> {
    let mut steps = 0;
    while steps < CALLS_PER_TURN && step()? {
        steps += 1;
    }
    Ok(steps > 0)
}

fn broken(cause: Errno) -> Error {
    let cause = std::io::Error::from(cause);
    Error::new(ErrorKind::PeerLost, format!("the peer's process exited, or the network to it broke: {cause}"))
}

fn faulted() -> Result<(), JobError> {
    Err(JobError::Failed(Error::new(ErrorKind::BadPointer, "part of the buffer is unmapped or read-only")))
}

#[derive(Default)]
pub(super) struct TcpMover {
    peers: PeerTable<Option<Box<Bulk>>>,
    jobs: TcpJobs,
}

impl Mover for TcpMover {
    fn start(&mut self, job: Job<'_>, cx: &mut Cx) -> Result<(), JobError> {
        let bulk = self.peers[job.peer].as_mut().ok_or(JobError::Refused(None))?;
        self.jobs.add(job);
        if job.leg.is_outgoing() {
            bulk.sender.add(job.id, self.jobs.running(job.id).is_some_and(TcpJob::needs_buffers));
        }
        cx.events.request(Wakeup::Poll);
        Ok(())
    }

    fn cancel(&mut self, id: JobId, cx: &mut Cx) {
        self.jobs.stop(id, Ok(()), cx);
    }

    /// What a peer has finished sending may still be on its way, so only a job that sends needs the peer.
    fn needs_peer(&self, id: JobId) -> bool {
        self.jobs.running(id).is_some_and(|job| job.packer.packs)
    }

    fn poll_peer(&mut self, peer: PeerIndex, cx: &mut Cx) -> bool {
        let link = &mut cx.links[peer];
        let Some(bulk) = self.peers[peer].as_mut().filter(|_| link.closing().is_none()) else { return false };
        if link.tcp().is_some_and(|link| std::mem::take(&mut link.are_lanes_ready)) {
            bulk.lanes.on_ready();
        }
        let error = match bulk.failure.clone().map_or_else(|| bulk.take_turn(&mut self.jobs, cx), Err) {
            Ok(busy) => return busy,
            Err(error) => bulk.failure.insert(error).clone(),
        };
        let failure = match error.kind() {
            ErrorKind::Protocol => PathFailure::Violation(error),
            _ if cx.links[peer].has_jobs() => PathFailure::SocketLost(error),
            _ => return false,
        };
        cx.events.push(Event::PathFailed(peer, failure));
        true
    }

    fn handle_launch(&mut self, token: u64, result: Result<()>, cx: &mut Cx) {
        self.handle_task(token, result.map_err(JobError::Failed), cx);
    }

    fn handle_task(&mut self, token: u64, outcome: Result<(), JobError>, cx: &mut Cx) {
        let Some(launch) = self.jobs.finish_launch(token, outcome, cx) else { return };
        if let Some(bulk) = &mut self.peers[launch.peer] {
            match launch.packs {
                true => bulk.sender.handle_packed(launch.buffer, launch.label),
                false => bulk.receiver.handle_unpacked(launch.buffer),
            }
            cx.events.request(Wakeup::Poll);
        }
    }

    fn handle_unblocked(&mut self, _token: u64, cx: &mut Cx) {
        cx.events.request(Wakeup::Poll);
    }

    fn handle_copy_request(&mut self, peer: PeerIndex, number: u64) {
        if let Some(bulk) = &mut self.peers[peer] {
            bulk.receiver.handle_copy_request(number);
        }
    }

    fn add_peer(&mut self, peer: PeerIndex, cx: &mut Cx) {
        if let Some(link) = cx.links[peer].tcp() {
            let lanes = Lanes::new(std::mem::take(&mut link.lanes));
            let bulk =
                Bulk { lanes, sender: Sender::default(), receiver: Receiver::new(peer), failure: None };
            self.peers[peer] = Some(Box::new(bulk));
        }
    }

    fn close_peer(&mut self, peer: PeerIndex, cx: &mut Cx) {
        if let Some(bulk) = &mut self.peers[peer] {
            bulk.sender.end_segment(&mut self.jobs, cx);
        }
    }

    fn remove_peer(&mut self, peer: PeerIndex, _cx: &mut Cx) {
        self.peers.remove(peer);
    }

    #[cfg(any(test, fuzzing))]
    fn sockets(&self, peer: PeerIndex) -> &[crate::sys::socket::Socket] {
        self.peers[peer].as_ref().map_or(&[], |bulk| &bulk.lanes.sockets)
    }
}

//! Stream order: operations that start after the application's CUDA work, and its streams that wait for ours.
//!
//! We poll for that work instead of queueing behind it, so our streams only ever hold what can run. A message is
//! announced and matched at once, which keeps messages in order; only its bytes wait.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use memferry_cuda::{Mark, Wait};
use rustc_hash::FxHashMap;

use super::receives::Posted;
use super::{Arrival, Engine, Peer, PeerId, RequestKey};
use crate::Error;
use crate::error::Result;
use crate::protocol::frame::{Fault, Frame};

/// What waits for a mark.
#[derive(Clone, Copy)]
pub(super) enum Gated {
    Transfer(u64),
    Send { to: PeerId, offer: u64 },
    Receive { gate: u64 },
    Read { from: PeerId, gate: u64 },
}

/// What keeps a message from being delivered to the receive that it matched.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Obstacle {
    OurStream { gate: u64 },
    TheirStream { from: PeerId, offer: u64 },
}

enum Behind {
    Nothing,
    Delivery(Arrival, Posted),
    /// The stream failed, and so will the delivery.
    Failure(Error),
}

#[derive(Default)]
pub(super) struct Gates {
    /// For each stream, in its order, so that only the first of each is polled.
    marks: Vec<VecDeque<(Mark, Gated)>>,
    obstacles: FxHashMap<Obstacle, Behind>,
}

impl Engine {
    pub(super) fn gate(&mut self, mark: Mark, gated: Gated) {
        let is_its_stream = |marks: &&mut VecDeque<(Mark, _)>| {
            marks.front().is_some_and(|(other, _)| other.stream_id() == mark.stream_id())
        };
        match self.gates.marks.iter_mut().find(is_its_stream) {
            Some(marks) => marks.push_back((mark, gated)),
            None => self.gates.marks.push([(mark, gated)].into()),
        }
        self.on_gpu += 1;
    }

    /// The number of a receive's gate, or 0 if it has none.
    #[inline]
    pub(super) fn gate_receive(&mut self, mark: Option<Mark>) -> u64 {
        let Some(mark) = mark else { return 0 };
        let gate = self.fresh_id();
        self.gates.obstacles.insert(Obstacle::OurStream { gate }, Behind::Nothing);
        self.gate(mark, Gated::Receive { gate });
        gate
    }

    pub(super) fn poll_gates(&mut self) -> bool {
        let mut passed = Vec::new();
        self.gates.marks.retain_mut(|marks| {
            while let Some((mark, gated)) = marks.front() {
                match mark.has_passed() {
                    Ok(false) => return true,
                    result => passed.push((*gated, result.map(drop).map_err(Error::cuda))),
                }
                marks.pop_front();
            }
            false
        });
        self.on_gpu -= passed.len();
        let busy = !passed.is_empty();
        passed.into_iter().for_each(|(gated, result)| self.open_gate(gated, result));
        busy
    }

    fn open_gate(&mut self, gated: Gated, result: Result<()>) {
        match (gated, result) {
            (Gated::Transfer(id), Ok(())) => self.ungate_transfer(id),
            (Gated::Transfer(id), Err(error)) => self.stop_transfer(id, error),
            (Gated::Send { to, offer }, result) => {
                if let Ok(peer) = self.live(to) {
                    self.post(
                        peer,
                        &Frame::Ready { offer, outcome: result.map_err(|error| Fault::from(&error)) },
                    );
                }
            }
            (Gated::Read { from, gate }, result) => self.ungate_read(from, gate, result),
            (Gated::Receive { gate }, result) => {
                match (self.gates.obstacles.remove(&Obstacle::OurStream { gate }), result) {
                    (Some(Behind::Delivery(arrival, posted)), Ok(())) => self.deliver(arrival, posted),
                    (Some(Behind::Delivery(arrival, posted)), Err(error)) => {
                        self.refuse(&arrival, &posted, error)
                    }
                    (_, Ok(())) => {}
                    (_, Err(error)) => {
                        match self.receives.remove_all(|_, posted| posted.gate == gate).pop() {
                            Some(posted) => self.requests.finish(posted.request, Err(error)),
                            // It may have matched, and be waiting for the sender's stream.
                            None => drop(
                                self.gates
                                    .obstacles
                                    .insert(Obstacle::OurStream { gate }, Behind::Failure(error)),
                            ),
                        }
                    }
                }
            }
        }
    }

    pub(super) fn expect_ready(&mut self, peer: Peer, offer: u64) {
        let obstacle = Obstacle::TheirStream { from: self.connections[peer].id, offer };
        self.gates.obstacles.entry(obstacle).or_insert(Behind::Nothing);
    }

    pub(super) fn on_ready(&mut self, peer: Peer, offer: u64, outcome: Result<(), Fault>) {
        let (from, outcome) = (self.connections[peer].id, outcome.map_err(Error::from));
        let obstacle = Obstacle::TheirStream { from, offer };
        match (self.gates.obstacles.remove(&obstacle), outcome) {
            (Some(Behind::Delivery(arrival, posted)), Ok(())) => self.deliver(arrival, posted),
            (Some(Behind::Delivery(arrival, posted)), Err(error)) => self.refuse(&arrival, &posted, error),
            (Some(_), Err(error)) => drop(self.gates.obstacles.insert(obstacle, Behind::Failure(error))),
            (Some(_), Ok(())) => {}
            (None, outcome) => self.on_write_ready(from, offer, outcome),
        }
    }

    /// Gives the delivery back if no stream is in its way.
    pub(super) fn pass_gates(&mut self, arrival: Arrival, posted: Posted) -> Option<(Arrival, Posted)> {
        if self.gates.obstacles.is_empty() {
            return Some((arrival, posted));
        }
        let theirs = arrival.offer().map(|offer| Obstacle::TheirStream { from: arrival.peer, offer });
        for obstacle in theirs.into_iter().chain([Obstacle::OurStream { gate: posted.gate }]) {
            let Entry::Occupied(mut behind) = self.gates.obstacles.entry(obstacle) else { continue };
            let error = match behind.get() {
                Behind::Nothing => {
                    behind.insert(Behind::Delivery(arrival, posted));
                    return None;
                }
                Behind::Delivery(..) => Error::protocol("it offers two messages under one number"),
                Behind::Failure(error) => {
                    let error = error.clone();
                    behind.remove();
                    error
                }
            };
            self.refuse(&arrival, &posted, error);
            return None;
        }
        Some((arrival, posted))
    }

    fn refuse(&mut self, arrival: &Arrival, posted: &Posted, error: Error) {
        if let (Some(offer), Ok(peer)) = (arrival.offer(), self.live(arrival.peer)) {
            self.post(peer, &Frame::Settle { offer, outcome: Err(Fault::from(&error)) });
        }
        self.requests.finish(posted.request, Err(error));
    }

    /// Fails the deliveries whose bytes are with a peer that is leaving.
    pub(super) fn fail_gated_deliveries(&mut self, sender: PeerId, error: &Error) {
        let is_lost = |obstacle: &Obstacle, behind: &mut Behind| match (obstacle, behind) {
            (_, Behind::Delivery(arrival, _)) => arrival.peer == sender && arrival.offer().is_some(),
            (Obstacle::TheirStream { from, .. }, _) => *from == sender,
            _ => false,
        };
        for (_, behind) in self.gates.obstacles.extract_if(is_lost) {
            if let Behind::Delivery(_, posted) = behind {
                self.requests.finish(posted.request, Err(error.clone()));
            }
        }
    }

    pub(super) fn abandon_gates(&mut self, error: &Error) {
        let Gates { marks, obstacles } = std::mem::take(&mut self.gates);
        self.on_gpu -= marks.iter().map(VecDeque::len).sum::<usize>();
        for behind in obstacles.into_values() {
            if let Behind::Delivery(_, posted) = behind {
                self.requests.finish(posted.request, Err(error.clone()));
            }
        }
    }

    /// Keeps a stream waiting until the request has finished, which then must happen with no call of its owner's.
    pub(crate) fn hold_stream(&mut self, request: RequestKey, wait: Wait) {
        self.requests.hold_stream(request, wait);
        self.leave_to_service();
    }
}

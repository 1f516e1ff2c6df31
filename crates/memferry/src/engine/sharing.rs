//! Inviting a peer to make a copy that we could make ourselves, and taking it back if the peer does not.
//!
//! That pays in two cases. `process_vm_*` is bound by the processor, so two that each move half are twice as fast. And
//! two processes that take turns on one GPU wait 150 µs for each turn, so one of them makes the copies of both.
//!
//! A peer takes an invitation up only when it has no copy of its own to make, so a sender with many receivers does
//! not become their bottleneck. A [ticket](crate::link) settles who was first.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::jobs::Owner;
use super::transfers::Refusals;
use super::{Engine, Peer, PeerId};
use crate::error::Result;
use crate::memory::{Local, Remote};
use crate::mover::{Leg, Piece};
use crate::protocol::frame::{Assist, Frame, Target};
use crate::protocol::select::{Class, Mover, Origin, Route};
use crate::protocol::shape::{Direction, Shape};

/// From here on, half a copy takes longer than telling the peer of it.
const WORTH_SHARING: u64 = 48 << 10;
/// The side that starts a copy has more else to do, so it keeps this much less than half of a long one.
const OWN_OVERHEAD: u64 = 8 << 10;
const UNEVEN_FROM: u64 = 256 << 10;
/// From here on it is worth the service thread of a peer whose application is computing.
const WORTH_WAKING: u64 = 2 << 20;
/// A peer that has copied on our GPU this recently is likely to do so again.
const RECENT: Duration = Duration::from_millis(5);
/// About what taking the card would cost us.
const PATIENCE: Duration = Duration::from_micros(150);
/// An invitation that is dropped is taken back.
const MAX_INVITATIONS: usize = 256;
const MAX_INVITATION_SIZE: usize = 120 << 10;

#[derive(Default)]
pub(super) struct Sharing {
    /// Peers', for copies on the host.
    pub(super) invitations: VecDeque<(PeerId, u8, Assist)>,
    /// Our jobs on a GPU that wait for a peer, and until when. Each counts in `on_gpu`.
    deadlines: VecDeque<(u64, Instant)>,
}

/// Whether an invitation to copy these is sure to fit a ring that is half empty. One that stuck in it would hold up all that
/// follows for as long as the peer is stopped.
fn is_brief<'a>(shapes: impl Iterator<Item = &'a Shape>) -> bool {
    const MOST_FOR_A_PIECE: usize = 192;
    shapes.map(|shape| MOST_FOR_A_PIECE + shape.most_bytes_of_items()).sum::<usize>() <= MAX_INVITATION_SIZE
}

impl Engine {
    /// Starts a leg that we can copy by `mover`, with the peer's help where that pays.
    pub(super) fn start_direct(&mut self, peer: Peer, transfer: u64, mover: Mover, mut leg: Leg) {
        let bytes = leg.bytes();
        let theirs = match mover {
            Mover::ProcessVm if bytes >= WORTH_SHARING && self.peer_can_copy(peer, &leg) => {
                leg.split_off(bytes / 2 - if bytes >= UNEVEN_FROM { OWN_OVERHEAD } else { 0 })
            }
            Mover::CudaIpc
                if let [Piece { near, far, target: Target::Offer(_), .. }] = &leg.pieces[..]
                    && self.peer_has_the_gpu(peer, near, far)
                    && self.can_invite(peer) =>
            {
                let job = self.invite(peer, transfer, mover, leg, false);
                self.sharing.deadlines.push_back((job, Instant::now() + PATIENCE));
                return self.on_gpu += 1;
            }
            _ => None,
        };
        let start = |engine: &mut Self, leg| {
            engine.start_own_job(peer, transfer, Route::Own(mover), leg, Refusals::default())
        };
        match theirs {
            Some(half) if is_brief(half.pieces.iter().map(|piece| &piece.shape)) => {
                let (length, job) =
                    (half.bytes(), self.invite(peer, transfer, mover, half, bytes >= WORTH_WAKING));
                start(self, leg);
                // Its turn comes after our own half, and is the moment to take it back.
                self.runnable.push(job, length);
            }
            rest => [leg].into_iter().chain(rest).for_each(|leg| start(self, leg)),
        }
    }

    fn can_invite(&mut self, peer: Peer) -> bool {
        let connection = &mut self.connections[peer];
        connection.outbox.is_empty()
            && connection.shm().is_some_and(|link| link.tickets.has_free() && link.is_roomy())
    }

    fn peer_can_copy(&mut self, peer: Peer, leg: &Leg) -> bool {
        let rights = self.connections[peer].placement.peer_vm;
        (if leg.direction == Direction::Get { rights.write } else { rights.read }) && self.can_invite(peer)
    }

    /// Whether both buffers of a message are on one card, on which the peer has just copied one of ours. Of two
    /// workers only one ever gives way.
    pub(super) fn peer_has_the_gpu(&self, peer: Peer, near: &Local, far: &Remote) -> bool {
        let connection = &self.connections[peer];
        let Some(when) = connection.copied_on_gpu else { return false };
        // Pool memory is mapped anew for each message.
        let stays_mapped = |class| match class {
            Class::Gpu(gpu) => {
                gpu.origin != Origin::Pool && connection.placement.shares_by_fabric(gpu.handles).is_ok()
            }
            _ => false,
        };
        connection.worker.is_some_and(|theirs| theirs < self.card.whereabouts.worker)
            && when.elapsed() < RECENT
            && near.context().map(|context| context.gpu().uuid) == far.exported().map(|exported| exported.gpu)
            && stays_mapped(near.class(&connection.placement))
            && stays_mapped(far.class())
    }

    /// After `can_invite`.
    fn invite(&mut self, peer: Peer, transfer: u64, mover: Mover, leg: Leg, urgent: bool) -> u64 {
        let job = self.add_job(transfer);
        let ticket = self.connections[peer].shm().map_or(0, |link| link.tickets.issue(job));
        let assist = self.describe_job(job, peer, transfer, mover, &leg, Self::expose_briefly);
        let owner =
            Owner::Transfer { id: transfer, route: Route::Peer(mover), refusals: Refusals::default() };
        self.start_job(job, peer, owner, leg, None, true);
        self.jobs.entry(job).and_modify(|job| (job.ticket, job.is_invitation) = (Some(ticket), true));
        self.post(peer, &Frame::Share { ticket, urgent, assist });
        job
    }

    /// Whether a peer that we invited is at work on our memory. While a worker shuts down, no other invitation stands.
    pub(super) fn has_guests(&self) -> bool {
        self.jobs.values().any(|job| job.is_invitation && job.awaits_peer)
    }

    /// Frees a job's ticket, if it has one. Unless the peer has claimed it, the job no longer waits for the peer.
    pub(super) fn withdraw_invitation(&mut self, id: u64) -> bool {
        let Some(job) = self.jobs.get_mut(&id) else { return false };
        let Some((ticket, link)) = job.ticket.take().zip(self.connections[job.peer].shm()) else {
            return false;
        };
        let is_ours = link.tickets.take_back(ticket, id);
        job.awaits_peer &= !is_ours;
        is_ours
    }

    /// Makes the copy ourselves, unless the peer has begun it.
    pub(super) fn take_job_back(&mut self, id: u64) {
        if self.withdraw_invitation(id)
            && let Some(job) = self.jobs.get_mut(&id)
            && let Owner::Transfer { route, .. } = &mut job.owner
        {
            let mover = route.mover();
            *route = Route::Own(mover);
            if mover == Mover::CudaIpc {
                self.connections[job.peer].copied_on_gpu = None;
            }
            self.resume_job(id, mover);
        }
    }

    /// Says whether any was overdue.
    pub(super) fn poll_invitations(&mut self) -> bool {
        let mut busy = false;
        while let Some((job, _)) = self
            .sharing
            .deadlines
            .pop_front_if(|(job, due)| !self.jobs.contains_key(job) || *due <= Instant::now())
        {
            (self.on_gpu, busy) = (self.on_gpu - 1, busy | self.jobs.contains_key(&job));
            self.take_job_back(job);
        }
        busy
    }

    pub(super) fn on_share(&mut self, peer: Peer, ticket: u8, mut assist: Assist) -> Result<()> {
        let heard = &mut self.connections[peer].loans.heard;
        assist.pieces.iter_mut().for_each(|errand| heard.note(&mut errand.memory.reach));
        if assist.mover == Mover::CudaIpc {
            return self.take_up(peer, ticket, assist).map(drop);
        } else if !is_brief(assist.pieces.iter().map(|errand| &errand.shape)) {
            return Ok(());
        } else if self.sharing.invitations.len() == MAX_INVITATIONS {
            self.sharing.invitations.pop_front();
        }
        self.sharing.invitations.push_back((self.connections[peer].id, ticket, assist));
        Ok(())
    }

    /// Starts the oldest that still stands, and says whether there was one.
    pub(super) fn accept_an_invitation(&mut self) -> bool {
        while let Some((sender, ticket, assist)) = self.sharing.invitations.pop_front() {
            let Ok(peer) = self.live(sender) else { continue };
            match self.take_up(peer, ticket, assist) {
                Ok(false) => {}
                Ok(true) => return true,
                Err(violation) => self.break_off(peer, violation),
            }
        }
        false
    }

    fn take_up(&mut self, peer: Peer, ticket: u8, assist: Assist) -> Result<bool> {
        let is_ours = self.connections[peer].shm().is_some_and(|link| link.tickets.claim(ticket, assist.job));
        if is_ours { self.on_assist(peer, assist).map(|()| true) } else { Ok(false) }
    }
}

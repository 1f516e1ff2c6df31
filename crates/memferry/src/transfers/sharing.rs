//! Inviting a peer to make a copy that we could make ourselves, and taking it back if the peer does not claim it.
//!
//! That pays in two cases. `process_vm_*` is bound by the processor, so two that each move half are twice as fast. And
//! two processes that take turns on one GPU wait 150 µs for each turn, so one of them makes the copies of both.
//!
//! A peer claims a copy only when it has no copy of its own to make, so a sender with many receivers does not become
//! their bottleneck. A claim word in the link settles who was first.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::cx::Cx;
use crate::device::{Device, GPU_THREAD};
use crate::events::JobId;
use crate::link::PeerLink;
use crate::memory::{Local, Remote};
use crate::movers::{Leg, Piece};
use crate::peer_id::{PeerId, PeerIndex, PeerTable};
use crate::protocol::frame::{CopyRequest, Target};
use crate::protocol::select::{Class, Origin, PathKind};
use crate::protocol::shape::{Direction, Shape};

/// From this size on, half a copy takes longer than telling the peer of it.
const WORTH_SHARING: u64 = 48 << 10;
/// The side that starts a copy has other work too, so from `UNEVEN_FROM` on it keeps this many bytes fewer than half.
const OWN_OVERHEAD: u64 = 8 << 10;
const UNEVEN_FROM: u64 = 256 << 10;
/// From this size on, a copy is worth waking the service thread of a peer whose application is computing. The sender of
/// a message usually polls for its end, whereas the owner of a region seldom polls.
const WORTH_WAKING_A_SENDER: u64 = 2 << 20;
const WORTH_WAKING_AN_OWNER: u64 = 64 << 10;
/// A peer that has copied on our GPU this recently is likely to do so again.
const RECENT: Duration = Duration::from_millis(5);
/// How long a peer has to claim a copy on a GPU. That is about as long as the GPU takes to switch from the peer's
/// process to ours.
const CLAIM_TIMEOUT: Duration = Duration::from_micros(150);
/// We keep this many of the peers' invitations. If we drop one, its sender makes that copy itself.
const MAX_INVITATIONS: usize = 256;
const MAX_INVITATION_SIZE: usize = 120 << 10;

/// How much of a leg the peer is invited to copy.
pub(super) enum Share {
    Nothing(Leg),
    Half { ours: Leg, theirs: Leg, urgent: bool },
    All(Leg),
}

#[derive(Default)]
pub(super) struct Sharing {
    /// The copies on the host that peers have invited us to make, oldest first, each with its claim word.
    invitations: VecDeque<(PeerId, u8, CopyRequest)>,
    /// The copies on a GPU that we have invited peers to make, each with when we take it back.
    deadlines: VecDeque<(JobId, Instant)>,
    /// When each peer last fetched a message of ours by CUDA IPC.
    used_gpu: PeerTable<Option<Instant>>,
}

/// Whether an invitation to copy these shapes is sure to fit a ring that is half empty. One that stuck in the ring
/// would hold up all that follows it, for as long as the peer is stopped.
fn fits_in_ring<'a>(shapes: impl Iterator<Item = &'a Shape>) -> bool {
    const MOST_FOR_A_PIECE: usize = 192;
    shapes.map(|shape| MOST_FOR_A_PIECE + shape.most_bytes_of_items()).sum::<usize>() <= MAX_INVITATION_SIZE
}

fn has_room_for_invitation(link: &mut PeerLink) -> bool {
    !link.has_output() && link.shm().is_some_and(|link| link.claims.has_free() && link.is_half_empty())
}

impl Sharing {
    pub(super) fn divide(&self, peer: PeerIndex, kind: PathKind, leg: Leg, cx: &mut Cx) -> Share {
        match (kind, &leg.pieces[..]) {
            (PathKind::ProcessVm, _) => Self::halve(leg, &mut cx.links[peer]),
            (PathKind::CudaIpc, [Piece { local, remote, target: Target::Offer(_), .. }])
                if self.should_leave_to_peer(peer, local, remote, cx)
                    && has_room_for_invitation(&mut cx.links[peer]) =>
            {
                if !local.lacks_handles() {
                    return Share::All(leg);
                }
                // Fetch the handles in the background, so that a later message into this allocation can be left to the
                // peer.
                let local = local.clone();
                GPU_THREAD.run(move |may_block| local.fetch_handles(may_block));
                Share::Nothing(leg)
            }
            _ => Share::Nothing(leg),
        }
    }

    fn halve(mut leg: Leg, link: &mut PeerLink) -> Share {
        let (bytes, rights) = (leg.bytes(), link.placement.peer_vm);
        let peer_can_copy = if leg.direction == Direction::Get { rights.write } else { rights.read };
        if bytes < WORTH_SHARING || !peer_can_copy || !has_room_for_invitation(link) {
            return Share::Nothing(leg);
        }
        let worth_waking = if leg.is_message() { WORTH_WAKING_A_SENDER } else { WORTH_WAKING_AN_OWNER };
        match leg.split_off(bytes / 2 - if bytes >= UNEVEN_FROM { OWN_OVERHEAD } else { 0 }) {
            Some(theirs) if fits_in_ring(theirs.pieces.iter().map(|piece| &piece.shape)) => {
                Share::Half { ours: leg, theirs, urgent: bytes >= worth_waking }
            }
            rest => {
                leg.pieces.extend(rest.into_iter().flat_map(|rest| rest.pieces));
                Share::Nothing(leg)
            }
        }
    }

    /// Whether the sender of a message should copy it: both buffers are on one GPU, and the sender has just copied a
    /// message of ours there, so the GPU need not switch processes. Of two workers, only the one with the higher id
    /// ever gives way.
    pub(super) fn should_leave_to_peer(
        &self,
        peer: PeerIndex,
        local: &Local,
        remote: &Remote,
        cx: &Cx,
    ) -> bool {
        let Some(when) = self.used_gpu[peer] else { return false };
        let link = &cx.links[peer];
        // Pool memory is mapped anew for each message.
        let stays_mapped = |class| match class {
            Class::Gpu(gpu) => {
                gpu.origin != Origin::Pool && link.placement.shares_by_fabric(gpu.handles).is_ok()
            }
            _ => false,
        };
        link.worker.is_some_and(|theirs| theirs < cx.worker)
            && cx.now() - when < RECENT
            && local.gpu().map(Device::uuid) == remote.exported().map(|exported| exported.gpu)
            && stays_mapped(local.class(&link.placement))
            && stays_mapped(remote.class())
    }

    pub(super) fn note_peer_used_gpu(&mut self, peer: PeerIndex, when: Option<Instant>) {
        self.used_gpu[peer] = when;
    }

    pub(super) fn add_deadline(&mut self, job: JobId, cx: &Cx) {
        self.deadlines.push_back((job, cx.now() + CLAIM_TIMEOUT));
    }

    pub(super) fn has_deadlines(&self) -> bool {
        !self.deadlines.is_empty()
    }

    /// The oldest job whose deadline has passed. Those that no longer exist are forgotten.
    pub(super) fn next_overdue(&mut self, exists: impl Fn(JobId) -> bool, cx: &Cx) -> Option<JobId> {
        while self.deadlines.pop_front_if(|(job, _)| !exists(*job)).is_some() {}
        self.deadlines.pop_front_if(|(_, due)| *due <= cx.now()).map(|(job, _)| job)
    }

    /// A copy on a GPU is claimed at once, and returned if that worked. One on the host waits for `claim_oldest`.
    pub(super) fn handle_invitation(
        &mut self,
        peer: PeerIndex,
        claim: u8,
        mut request: CopyRequest,
        cx: &mut Cx,
    ) -> Option<CopyRequest> {
        request.items.iter_mut().for_each(|item| cx.mappings.expand(peer, &mut item.memory));
        if request.kind == PathKind::CudaIpc {
            return cx.links[peer].shm()?.claims.claim(claim, request.job).then_some(request);
        }
        if fits_in_ring(request.items.iter().map(|item| &item.shape)) {
            if self.invitations.len() == MAX_INVITATIONS {
                self.invitations.pop_front();
            }
            self.invitations.push_back((cx.links[peer].id, claim, request));
        }
        None
    }

    pub(super) fn has_invitations(&self) -> bool {
        !self.invitations.is_empty()
    }

    /// Claims the oldest invitation that its sender has not taken back.
    pub(super) fn claim_oldest(&mut self, cx: &mut Cx) -> Option<(PeerIndex, CopyRequest)> {
        while let Some((sender, claim, request)) = self.invitations.pop_front() {
            if let Ok(peer) = cx.links.live(sender)
                && cx.links[peer].shm().is_some_and(|link| link.claims.claim(claim, request.job))
            {
                return Some((peer, request));
            }
        }
        None
    }
}

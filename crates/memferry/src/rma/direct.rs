//! Short gets, puts and atomics that the calling thread makes at once, on memory that it can reach.
//!
//! They need no operation, transfer or request, which together cost many times what they do. Whatever is unusual about
//! one, an error included, is left to the general path.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::task::Poll;

use super::opened::PartInReach;
use super::{Rma, atomics};
use crate::cx::Cx;
use crate::memory::{Mapped, Remote};
use crate::path::Path;
use crate::peer_id::PeerId;
use crate::protocol::frame::{Place, Rights};
use crate::protocol::placement::Placement;
use crate::protocol::sealed::RegionId;
use crate::protocol::select::{Class, Facts, PathKind, Route, select};
use crate::protocol::shape::Direction;
use crate::protocol::update::Update;
use crate::sys::copy::{copy, copy_overlapping};

/// A longer copy takes its turn with those of other peers.
const MAX_LENGTH: u64 = 64 << 10;

/// The path to a part of a peer's region, if `select` would have our processor make the copies by loads and stores.
pub(super) fn path_to(remote: &Remote, placement: &Placement) -> Option<PathKind> {
    let facts = Facts {
        direction: Direction::Put,
        bytes: 1,
        local: Class::Heap,
        remote: remote.class(),
        contiguous: true,
        pieces: 1,
        converts: false,
        remote_is_registered: true,
        placement,
        refused: &[],
    };
    match select(&facts).route {
        Route::Own(kind @ (PathKind::InProcess | PathKind::Mapped)) => Some(kind),
        _ => None,
    }
}

/// Waits until other processors can see the puts that this thread has made with [`Rma::try_copy`].
#[inline(always)]
pub(crate) fn land_puts() {
    fence(SeqCst);
}

/// A byte of a peer's region.
#[derive(Clone, Copy)]
pub(crate) struct Position<'a> {
    pub(crate) endpoint: PeerId,
    /// Borrowed, because loading a fresh copy of the id would stall until all earlier stores, a put's too, had landed.
    pub(crate) region: &'a RegionId,
    pub(crate) part: u64,
    pub(crate) offset: u64,
}

impl Rma {
    /// Makes a get or put, or returns `None` if it must take the general path. The peer is sure to see a put only after
    /// a fence of the processor's.
    ///
    /// # Safety
    ///
    /// The processor must be able to read `length` bytes at `local` for a put, and to write them for a get.
    #[inline(always)]
    pub(crate) unsafe fn try_copy(
        &self,
        direction: Direction,
        (local, length): (u64, u64),
        at: Position<'_>,
        cx: &mut Cx,
    ) -> Option<Path> {
        if !(1..=MAX_LENGTH).contains(&length) {
            return None;
        }
        let is_put = direction == Direction::Put;
        let needs = Rights { read: !is_put, write: is_put };
        self.try_access(
            at,
            length,
            1,
            needs,
            cx,
            #[inline(always)]
            |remote, path| {
                let (from, to) = if is_put { (local, remote) } else { (remote, local) };
                // SAFETY: the caller vouches for our side, and `try_access` for the other. A mapping of a peer's memory
                // has addresses of its own.
                unsafe {
                    match path {
                        Path::Mapped => copy(from as _, to as _, length as usize),
                        _ => copy_overlapping(from as _, to as _, length as usize),
                    }
                }
                path
            },
        )
    }

    /// Updates a word and returns what it was, or returns `None` if that must take the general path.
    #[inline(always)]
    pub(crate) fn try_atomic(&self, update: Update, at: Position<'_>, cx: &mut Cx) -> Option<(u64, Path)> {
        let (width, needs) = (update.width(), Rights { read: true, write: true });
        // SAFETY: `try_access` vouches for the word and its alignment.
        let apply = |word, path| (unsafe { atomics::update_on_host(word, update) }, path);
        self.try_access(at, width, width, needs, cx, apply)
    }

    /// Calls `access` with the address of `length` remote bytes, if they are in our reach and within our rights, and no
    /// fence or revocation is in the way. Their owner cannot take them back until it returns.
    #[inline(always)]
    fn try_access<T>(
        &self,
        Position { endpoint, region, part, offset }: Position<'_>,
        length: u64,
        alignment: u64,
        needs: Rights,
        cx: &mut Cx,
        access: impl FnOnce(u64, Path) -> T,
    ) -> Option<T> {
        let peer = endpoint.index();
        let link = cx.links.get_mut(peer).filter(|link| link.id == endpoint && link.closing().is_none())?;
        let part @ PartInReach { start, rights, kind, .. } = self.opened.part_in_reach(peer, region, part)?;
        let is_allowed = (rights.read || !needs.read) && (rights.write || !needs.write);
        let is_within = offset.checked_add(length).is_some_and(|end| end <= part.length);
        let is_aligned = (start | part.owners_address | offset).is_multiple_of(alignment);
        // With the `explain` setting, the access takes the general path, because only that logs its choice of path.
        if !(is_allowed && is_within && is_aligned)
            || self.operations.any_is_queued(peer)
            || cx.settings.explain
        {
            return None;
        }
        let path = if kind == PathKind::Mapped { Path::Mapped } else { Path::InProcess };
        let result = link.access()?.access_briefly(
            #[inline(always)]
            || access(start + offset, path),
        )?;
        link.count_access(path, needs.write, 1, length);
        Some(result)
    }

    /// Our mapping of a part of a peer's region, and the part's offset in it. It is pending until the peer has described
    /// the region, and `None` if the part is no shared buffer on this host, or has been revoked.
    pub(crate) fn mapping_of(
        &self,
        endpoint: PeerId,
        place: Place,
        cx: &Cx,
    ) -> Poll<Option<(Arc<Mapped>, u64)>> {
        let Ok(peer) = cx.links.live(endpoint) else { return Poll::Ready(None) };
        if self.opened.is_opening(peer, place.region) {
            return Poll::Pending;
        }
        let segment =
            self.opened.unleased_part(peer, &place.region, place.part).and_then(|(part, _)| part.segment());
        Poll::Ready(segment.map(|(mapping, offset)| (mapping.clone(), offset)))
    }
}

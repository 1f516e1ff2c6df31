//! Atomics. They take their turn like puts. Whoever has the word in its address space updates it with the
//! processor's own instructions, so peers that map it and peers that ask its owner exclude each other.

use super::regions::stale_key;
use super::{Engine, Peer};
use crate::batch::Entry;
use crate::error::Result;
use crate::link::Link;
use crate::mover::word;
use crate::protocol::frame::{Fault, Frame, Place, Target};
use crate::protocol::select::{Class, Facts, Mover, Route, select};
use crate::protocol::shape::{Direction, Shape, Side};
use crate::protocol::update::Update;
use crate::{Error, Path};

impl Engine {
    /// Gives what the word was and how it was reached, unless its owner has been asked.
    pub(super) fn start_atomic(
        &mut self,
        peer: Peer,
        transfer: u64,
        Entry { remote: place, shape, size, .. }: &Entry,
        update: Update,
    ) -> Result<Option<(u64, Path)>> {
        let connection = &self.connections[peer];
        self.live(connection.id)?;
        let Shape::One(run) = shape else {
            return Err(Error::invalid("strides apply to blocks, not to atomics"));
        };
        let (grant, offset) =
            (connection.grants.get(&place.region).ok_or_else(stale_key)?, *Side::Target.of(&run.offsets));
        let far = grant.part(*place, Direction::Get).and(grant.part(*place, Direction::Put))?;
        size.check(Side::Target, far.length)?;
        update.check_alignment(far.address + offset)?;
        let facts = Facts {
            direction: Direction::Put,
            bytes: size.bytes,
            near: Class::Heap,
            far: far.class(),
            contiguous: true,
            far_is_registered: true,
            placement: &connection.placement,
            refused: &[],
        };
        let within_reach = match select(&facts).route {
            Route::Own(Mover::InProcess) => Some((far.address, Path::InProcess)),
            Route::Own(Mover::Mapped) => far.mapped_address(None).ok().map(|start| (start, Path::Mapped)),
            _ => None,
        };
        let Some((start, path)) = within_reach else {
            self.post(peer, &Frame::Atomic { transfer, place: *place, offset, update });
            return Ok(None);
        };
        update.check_alignment(start + offset)?;
        // SAFETY: the word is aligned and within a writable host region, which is held until we answer its revocation.
        Ok(Some((unsafe { word::update_on_host(start + offset, update) }, path)))
    }

    pub(super) fn on_atomic(&mut self, peer: Peer, transfer: u64, place: Place, offset: u64, update: Update) {
        let target = |direction| self.target_buffer(peer, direction, Target::Region(place));
        let outcome = target(Direction::Get).and(target(Direction::Put)).and_then(|buffer| {
            // SAFETY: the region is live, and peers may write it.
            unsafe { word::update_within(&buffer, offset, update) }
        });
        self.post(peer, &Frame::Fetched { transfer, outcome: outcome.map_err(|error| Fault::from(&error)) });
    }

    pub(super) fn on_fetched(&mut self, peer: Peer, transfer: u64, outcome: Result<u64, Fault>) {
        let path = self.connections[peer].link.as_ref().map_or(Path::Inline, Link::inline_path);
        self.finish_atomic(peer, transfer, outcome.map(|previous| (previous, path)).map_err(Error::from));
    }
}

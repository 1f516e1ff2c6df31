//! Finding the paths that a batch would take, without running it.

use super::{Plan, Rma};
use crate::cx::Cx;
use crate::error::{Error, ErrorKind, Result};
use crate::path::Path;
use crate::peer_id::PeerId;
use crate::protocol::select::{Facts, select};
use crate::protocol::shape::{Direction, Shape};

impl Rma {
    /// The first choice for each entry, without duplicates. It is `None` while a remote region is being opened.
    pub(crate) fn preview(
        &self,
        endpoint: PeerId,
        plan: &Plan,
        direction: Direction,
        cx: &Cx,
    ) -> Result<Option<Vec<Path>>> {
        let peer = cx.links.live(endpoint)?;
        if plan.remote_regions.iter().any(|&region| self.opened.is_opening(peer, region)) {
            return Ok(None);
        }
        let entries = || plan.entries.iter().filter(|entry| entry.size.bytes > 0);
        let pieces = entries().fold(0, |count: u64, entry| count.saturating_add(entry.shape.run_count()));
        let (placement, mut paths) = (&cx.links[peer].placement, Vec::new());
        for entry in entries() {
            let Some(place) = entry.local else { continue };
            let revoked = || Error::new(ErrorKind::Revoked, "a local region of the batch was revoked");
            let local = self.regions.live(place.region).ok_or_else(revoked)?.part("local", place)?;
            let choice = select(&Facts {
                direction,
                bytes: plan.bytes,
                local: local.class(placement),
                remote: self.opened.part(peer, entry.remote, direction)?.class(),
                contiguous: matches!(entry.shape, Shape::One(_)),
                pieces,
                converts: entry.shape.as_matrices().is_some(),
                remote_is_registered: true,
                placement,
                refused: &[],
            });
            let path = Path::by(Some(choice.route.kind()));
            if !paths.contains(&path) {
                paths.push(path);
            }
        }
        Ok(Some(paths))
    }
}

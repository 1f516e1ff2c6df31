//! The shared buffers of one connection. A segment's descriptor is sent once, and it stays mapped until it is withdrawn.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use rustix::io::Errno;

use crate::error::Error;
use crate::events::{Event, Events};
use crate::link::{DESCRIPTORS_IN_FLIGHT, PeerLink};
use crate::memory::{FreedSegments, PeerSegment, Segment};
use crate::peer_id::PeerId;
use crate::protocol::signal::Signal;
use crate::sys::blocking::{MAPPING_THREAD, MayBlock};

#[derive(Default)]
pub(super) struct Segments {
    /// The number of the export under which the peer has each of our segments, by the segment's id.
    exports: FxHashMap<u64, u64>,
    last_export: u64,
    /// The peer's segments, by the numbers of its exports.
    imports: FxHashMap<u64, Arc<PeerSegment>>,
    /// The imports that may not be mapped yet. Each holds a descriptor until it is.
    being_mapped: Vec<Weak<PeerSegment>>,
    has_ever_dropped_import: bool,
}

impl Segments {
    /// Passes the segment's descriptor to the peer, unless it has it already. Returns the number by which frames name
    /// the segment.
    pub(super) fn export(
        &mut self,
        segment: &Segment,
        freed: &Arc<FreedSegments>,
        link: &mut PeerLink,
        events: &mut Events,
    ) -> u64 {
        *self.exports.entry(segment.id).or_insert_with(|| {
            self.last_export += 1;
            let (offset, length) = segment.extent_in_file();
            let signal = Signal::Segment { export: self.last_export, offset, length };
            link.pass_descriptor(signal, segment.file.clone(), events);
            segment.report_free_to(freed);
            self.last_export
        })
    }

    /// Forgets the segment's export, and returns its number if it had one.
    pub(super) fn withdraw(&mut self, segment: u64) -> Option<u64> {
        self.exports.remove(&segment)
    }

    /// The ids of the segments that the peer has.
    pub(super) fn exported(&self) -> impl Iterator<Item = u64> {
        self.exports.keys().copied()
    }

    /// False if the peer has sent more descriptors than the link allows in flight. The buffers of the excess ones move
    /// like heap memory.
    pub(super) fn may_import(&mut self) -> bool {
        self.being_mapped
            .retain(|segment| segment.upgrade().is_some_and(|segment| segment.is_being_mapped()));
        (self.being_mapped.len() as u64) < DESCRIPTORS_IN_FLIGHT
    }

    /// Has the mapping thread map a segment of the peer's. `Event::SegmentMapped` follows.
    pub(super) fn import(
        &mut self,
        (peer, export): (PeerId, u64),
        file: Option<OwnedFd>,
        (offset, length): (u64, u64),
        events: &mut Events,
    ) {
        let file = file.ok_or_else(|| Error::system("receive a descriptor", Errno::MFILE));
        let segment = Arc::new(PeerSegment::new(length));
        self.imports.insert(export, segment.clone());
        self.being_mapped.push(Arc::downgrade(&segment));
        let map = move |may_block: &MayBlock| segment.map(file, offset, may_block);
        events.run_blocking(&MAPPING_THREAD, Event::SegmentMapped(peer), map);
    }

    pub(super) fn imported(&self, export: u64) -> Option<&Arc<PeerSegment>> {
        self.imports.get(&export)
    }

    pub(super) fn imported_bytes(&self) -> u64 {
        self.imports.values().filter_map(|segment| segment.mapping()).map(|mapping| mapping.length()).sum()
    }

    pub(super) fn drop_import(&mut self, export: u64) {
        self.has_ever_dropped_import |= self.imports.remove(&export).is_some();
    }

    /// Whether the mapping thread may still have to unmap a segment that the peer has withdrawn.
    pub(super) fn may_be_unmapping(&self) -> bool {
        self.has_ever_dropped_import && MAPPING_THREAD.is_busy()
    }

    pub(super) fn drop_imports(&mut self) {
        self.imports.clear();
    }
}

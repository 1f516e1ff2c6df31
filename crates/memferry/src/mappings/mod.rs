//! Who maps whose memory: describing our buffers to a peer, mapping the peer's, and undoing both.

mod descriptors;
mod importer;
mod segments;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use self::descriptors::DescriptorServer;
use self::importer::Importer;
use self::segments::Segments;
use crate::device::{self, Device, GPU_THREAD, Gpu, cuda, has_postponed_calls};
use crate::error::Result;
use crate::events::{Event, Events, MappingEvent, Wakeup};
use crate::link::Links;
use crate::memory::imports::{self, Extents, Import};
use crate::memory::{FreedSegments, Local, Remote};
use crate::peer_id::{PeerId, PeerIndex, PeerTable};
use crate::protocol::export::Extent;
use crate::protocol::frame::{Backing, BufferInfo, Frame, GpuBacking};
use crate::protocol::placement::Handles;
use crate::protocol::recent::RecentExports;
use crate::protocol::sealed::RegionId;
use crate::protocol::select::Class;
use crate::protocol::signal::Signal;
use crate::sys::blocking::MAPPING_THREAD;
use crate::sys::poll::Flag;

/// A peer is told to unmap an allocation that has not been sent for this long, even if it has not been freed, so that
/// an idle worker can stop sweeping.
const MAX_WATCH: Duration = Duration::from_secs(60);

#[derive(Default)]
struct PeerMappings {
    segments: Segments,
    /// The GPU allocations that we, and the peer, have described lately.
    told: RecentExports,
    heard: RecentExports,
    /// Our allocations that the peer may keep mapped though no region or request holds them, by their names, each
    /// with when it was last used.
    watched: FxHashMap<u64, (Extent, Instant)>,
    /// The peer was given a handle to GPU memory of ours.
    has_gpu_handles: bool,
    /// We have begun to map GPU memory of the peer's at some time.
    has_imported: bool,
    /// The connection is closing, and the GPU thread is unmapping the peer's memory.
    is_unmapping: bool,
}

pub(crate) struct Mappings {
    peers: PeerTable<PeerMappings>,
    importer: Importer,
    descriptors: DescriptorServer,
    freed_segments: Arc<FreedSegments>,
    /// The peers that each of our segments has been exported to, by the segment's id.
    segment_importers: FxHashMap<u64, FxHashSet<PeerIndex>>,
    /// Revocations that cannot be answered yet, because a stream waits and so the driver cannot unmap.
    postponed_releases: Vec<(PeerId, RegionId)>,
}

impl Mappings {
    /// `alarm` wakes the service thread.
    pub(crate) fn new(alarm: Arc<Flag>) -> Self {
        Self {
            peers: PeerTable::default(),
            importer: Importer::default(),
            descriptors: DescriptorServer::default(),
            freed_segments: Arc::new(FreedSegments::new(alarm)),
            segment_importers: FxHashMap::default(),
            postponed_releases: Vec::new(),
        }
    }

    /// The size of the peer's shared buffers that we have mapped.
    pub(crate) fn mapped_host_bytes(&self, peer: PeerIndex) -> u64 {
        self.peers[peer].segments.imported_bytes()
    }

    /// Tells how the peer can reach one of our buffers, and passes it the descriptor of a shared one.
    pub(crate) fn describe(
        &mut self,
        peer: PeerIndex,
        buffer: &Local,
        links: &mut Links,
        events: &mut Events,
    ) -> BufferInfo {
        let state = &mut self.peers[peer];
        let placement = links[peer].placement;
        let backing = if let Class::Gpu(mut class) = buffer.class(&placement) {
            let may_map = placement.bars_cuda_ipc([class.membership; 2]).is_none();
            let by_fabric = placement.shares_by_fabric(class.handles).ok().filter(|_| may_map);
            let export = by_fabric.and_then(|by_fabric| buffer.export(by_fabric));
            if by_fabric.is_some() && export.is_none() {
                class.handles = Handles::default();
            }
            state.has_gpu_handles |= export.is_some();
            Backing::Gpu(Arc::new(GpuBacking { class, export }))
        } else if let Some(segment) = buffer.segment().filter(|_| !placement.over_tcp) {
            let export = state.segments.export(segment, &self.freed_segments, &mut links[peer], events);
            self.segment_importers.entry(segment.id).or_default().insert(peer);
            Backing::Shared { export, offset: buffer.address - segment.address() }
        } else if let Some(gpu) = buffer.pinned_by() {
            Backing::Pinned { context: gpu.id() }
        } else {
            Backing::Heap
        };
        BufferInfo { address: buffer.address, length: buffer.length, backing }
    }

    /// Like `describe`, but only refers by name to a GPU allocation that was described lately. The frame must be the
    /// next to be posted, and its receiver must pass the description to [`expand`](Self::expand).
    pub(crate) fn describe_or_reference(
        &mut self,
        peer: PeerIndex,
        buffer: &Local,
        links: &mut Links,
        events: &mut Events,
    ) -> BufferInfo {
        if let Some(name) = buffer.only_extent().filter(|&name| self.peers[peer].told.get(name).is_some()) {
            return BufferInfo {
                address: buffer.address,
                length: buffer.length,
                backing: Backing::GpuAgain(name),
            };
        }
        let mut info = self.describe(peer, buffer, links, events);
        self.peers[peer].told.note(&mut info.backing);
        info
    }

    /// Replaces a reference from the peer's `describe_or_reference` with the full description.
    pub(crate) fn expand(&mut self, peer: PeerIndex, info: &mut BufferInfo) {
        self.peers[peer].heard.note(&mut info.backing);
    }

    /// Checks the peer's description of one of its buffers.
    pub(crate) fn resolve(
        &mut self,
        peer: PeerIndex,
        info: BufferInfo,
        links: &mut Links,
        events: &mut Events,
    ) -> Result<Remote> {
        Remote::new(info, |export| {
            if self.peers[peer].segments.imported(export).is_none() {
                self.catch_up_with_socket(peer, links, events);
            }
            self.peers[peer].segments.imported(export).cloned()
        })
    }

    /// Whether the peer was ever given a handle to GPU memory of ours, so that its kernels may reach that.
    pub(crate) fn may_use_our_gpu(&self, peer: PeerIndex) -> bool {
        self.peers[peer].has_gpu_handles
    }

    /// Maps the peer's GPU buffers, and then reports `then`. `import` is any number that no other import has.
    pub(crate) fn start_import(
        &mut self,
        import: u64,
        (peer, gpu): (PeerIndex, Gpu),
        buffers: Vec<Arc<GpuBacking>>,
        then: Event,
        links: &Links,
        events: &mut Events,
    ) {
        self.peers[peer].has_imported = true;
        self.importer.start(import, &links[peer], gpu, buffers, then, events);
    }

    pub(crate) fn is_import_over(&self, import: u64) -> bool {
        self.importer.is_over(import)
    }

    /// Ends an import, whether or not it has reported. The mappings stay open while the result lives, and the error is
    /// the cause in words.
    pub(crate) fn finish_import(&mut self, import: u64) -> Result<Vec<Import>, String> {
        self.importer.finish(import)
    }

    /// Has the sweeps check whether a buffer that went back to the application is still allocated. The application may
    /// free it without telling us, and the peer's mapping would then keep the memory.
    pub(crate) fn watch_for_free(
        &mut self,
        peer: PeerIndex,
        buffer: &Local,
        now: Instant,
        events: &mut Events,
    ) {
        self.peers[peer].watched.extend(buffer.extents().map(|extent| (extent.name, (extent, now))));
        events.request(Wakeup::Sweep);
    }

    /// Tells the peer to unmap a segment. Any copy that the peer has already started on it keeps the mapping until it
    /// ends.
    pub(crate) fn withdraw_segment(
        &mut self,
        peer: PeerIndex,
        segment: u64,
        links: &mut Links,
        events: &mut Events,
    ) {
        if let Some(export) = self.peers[peer].segments.withdraw(segment) {
            self.forget_importer(segment, peer);
            links.post(peer, &Frame::ForgetSegment { export }, events);
        }
    }

    fn forget_importer(&mut self, segment: u64, peer: PeerIndex) {
        if let Some(importers) = self.segment_importers.get_mut(&segment) {
            importers.remove(&peer);
        }
    }

    /// Withdraws the segments that the application has freed.
    pub(crate) fn withdraw_freed_segments(&mut self, links: &mut Links, events: &mut Events) {
        for segment in self.freed_segments.take() {
            for peer in self.segment_importers.remove(&segment).unwrap_or_default() {
                self.withdraw_segment(peer, segment, links, events);
            }
        }
    }

    /// Unmaps these extents of a region that the peer has revoked, and then tells it so.
    pub(crate) fn release_region(
        &mut self,
        peer: PeerIndex,
        region: RegionId,
        extents: Vec<u64>,
        links: &mut Links,
        events: &mut Events,
    ) {
        let id = links[peer].id;
        if extents.is_empty() && self.peers[peer].segments.may_be_unmapping() {
            let unmapped = Event::Mappings(MappingEvent::SegmentsUnmapped(id, region));
            return events.push_after_queued_calls(&MAPPING_THREAD, unmapped);
        } else if extents.is_empty() {
            return links.post(peer, &Frame::Released(region), events);
        }
        let exporter = links[peer].incarnation();
        let extents = Extents::Named(extents);
        // A busy GPU thread may be in the middle of closing a mapping that has already left the import cache.
        if imports::has_any(exporter, &extents) || GPU_THREAD.is_busy() {
            let unmapped = Event::Mappings(MappingEvent::RegionUnmapped(id, region));
            events.run_blocking(&GPU_THREAD, unmapped, move |may_block| {
                imports::evict(exporter, &extents, may_block)
            });
        } else {
            self.answer_revocation(id, region, links, events);
        }
    }

    fn answer_revocation(&mut self, id: PeerId, region: RegionId, links: &mut Links, events: &mut Events) {
        let Ok(peer) = links.live(id) else { return };
        if has_postponed_calls() {
            self.postponed_releases.push((id, region));
            events.request(Wakeup::Retry);
        } else {
            links.post(peer, &Frame::Released(region), events);
        }
    }

    /// Begins to unmap everything of a closing peer. If that leaves [`is_unmapping`](Self::is_unmapping) true,
    /// `Event::CloseMayAdvance` follows.
    pub(crate) fn unmap_all(&mut self, peer: PeerIndex, links: &Links, events: &mut Events) {
        self.peers[peer].segments.drop_imports();
        let id = links[peer].id;
        let exporter = links[peer].incarnation();
        // A busy GPU thread may be in the middle of opening or closing a mapping that is not in the import cache.
        if imports::has_any(exporter, &Extents::All)
            || (self.peers[peer].has_imported && GPU_THREAD.is_busy())
        {
            self.peers[peer].is_unmapping = true;
            let unmapped = Event::Mappings(MappingEvent::PeerUnmapped(id));
            events.run_blocking(&GPU_THREAD, unmapped, move |may_block| {
                imports::evict(exporter, &Extents::All, may_block)
            });
        }
    }

    pub(crate) fn is_unmapping(&self, peer: PeerIndex) -> bool {
        self.peers[peer].is_unmapping
    }

    pub(crate) fn remove_peer(&mut self, peer: PeerIndex) {
        for segment in self.peers.remove(peer).segments.exported() {
            self.forget_importer(segment, peer);
        }
        self.importer.remove_peer(peer);
        self.descriptors.remove_peer(peer);
    }

    /// Reads the socket beside a shared-memory link, and returns whether its stream has ended.
    pub(crate) fn read_socket(&mut self, peer: PeerIndex, links: &mut Links, events: &mut Events) -> bool {
        let (id, is_closing) = (links[peer].id, links[peer].closing().is_some());
        let Some(link) = links[peer].shm() else { return false };
        let mut descriptors_taken = 0;
        let has_ended = link.read_signals(|signal, descriptor| match signal {
            // A segment's descriptor counts as in flight until it is mapped, so that a peer cannot pile them up here.
            Signal::Segment { export, offset, length }
                if !is_closing && self.peers[peer].segments.may_import() =>
            {
                self.peers[peer].segments.import((id, export), descriptor, (offset, length), events)
            }
            Signal::Descriptor(question) => {
                self.importer.handle_descriptor(peer, question, descriptor);
                descriptors_taken += 1;
            }
            _ => descriptors_taken += 1,
        });
        (0..descriptors_taken).for_each(|_| link.make_room_for_descriptor());
        has_ended
    }

    /// A descriptor is on the socket before any frame names it, but the service thread may not have read it yet.
    fn catch_up_with_socket(&mut self, peer: PeerIndex, links: &mut Links, events: &mut Events) {
        self.read_socket(peer, links, events);
        // Reading the socket may have consumed a doorbell.
        events.request(Wakeup::Poll);
    }

    pub(crate) fn handle_frame(
        &mut self,
        peer: PeerIndex,
        frame: Frame,
        links: &mut Links,
        events: &mut Events,
    ) -> Result<()> {
        match frame {
            Frame::AskDescriptor { question, extent } => {
                self.descriptors.handle_question(peer, question, extent, links, events)?
            }
            Frame::DescriptorSent { question, refusal } => {
                self.catch_up_with_socket(peer, links, events);
                self.importer.handle_answer(peer, question, refusal, links, events)?;
            }
            Frame::ForgetSegment { export } => {
                if self.peers[peer].segments.imported(export).is_none() {
                    self.catch_up_with_socket(peer, links, events);
                }
                self.peers[peer].segments.drop_import(export);
            }
            Frame::Unmap { extents } => {
                let exporter = links[peer].incarnation();
                let extents = Extents::Named(extents);
                if imports::has_any(exporter, &extents) {
                    device::when_idle(move |may_block| imports::evict(exporter, &extents, may_block));
                }
            }
            _ => debug_assert!(false, "the frame is not for Mappings"),
        }
        Ok(())
    }

    pub(crate) fn handle_event(&mut self, event: MappingEvent, links: &mut Links, events: &mut Events) {
        match event {
            MappingEvent::Opened { import } => self.importer.handle_opened(import, links, events),
            MappingEvent::OpenedByDescriptor { peer, question } => {
                if let Some(peer) = links.find(peer) {
                    self.importer.handle_opened_by_descriptor(peer, question, links, events);
                }
            }
            MappingEvent::DescriptorMade(peer) => {
                if let Some(peer) = links.find(peer) {
                    self.descriptors.answer_oldest(peer, links, events);
                }
            }
            MappingEvent::RegionUnmapped(peer, region) => self.answer_revocation(peer, region, links, events),
            MappingEvent::SegmentsUnmapped(peer, region) => {
                if let Ok(peer) = links.live(peer) {
                    links.post(peer, &Frame::Released(region), events);
                }
            }
            MappingEvent::PeerUnmapped(peer) => {
                if let Some(peer) = links.find(peer) {
                    self.peers[peer].is_unmapping = false;
                    events.push(Event::CloseMayAdvance(peer));
                }
            }
        }
    }

    pub(crate) fn retry(&mut self, links: &mut Links, events: &mut Events) {
        for (peer, region) in std::mem::take(&mut self.postponed_releases) {
            self.answer_revocation(peer, region, links, events);
        }
    }

    /// Has peers unmap the watched allocations that were freed, and returns whether any is left to watch.
    pub(crate) fn sweep(&mut self, now: Instant, links: &mut Links, events: &mut Events) -> bool {
        let mut any_left = false;
        for (peer, state) in self.peers.iter_mut() {
            let is_over = |_: &u64, (extent, since): &mut (Extent, Instant)| {
                now - *since > MAX_WATCH || !cuda::is_allocated(extent)
            };
            let extents: Vec<_> = state.watched.extract_if(is_over).map(|(name, _)| name).collect();
            any_left |= !state.watched.is_empty();
            if !extents.is_empty() {
                links.post(peer, &Frame::Unmap { extents }, events);
            }
        }
        any_left
    }
}

#[cfg(test)]
mod tests;

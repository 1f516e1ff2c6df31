//! Mapping a peer's GPU buffers, on the GPU thread.
//!
//! VMM chunks and pools take descriptors, which only their owner can make. We ask for those that the cache lacks, a few
//! at a time, and close each once it is mapped. So even thousands of chunks need only a few open files.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::device::{GPU_THREAD, Gpu};
use crate::error::{Error, Result};
use crate::events::{Event, Events, MappingEvent, Pending};
use crate::link::{Links, PeerLink};
use crate::memory::imports::{Import, Wanted};
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::frame::{Frame, GpuBacking};
use crate::sys::blocking::MayBlock;

/// The most descriptors that one side has asked for and not yet closed.
pub(super) const MAX_DESCRIPTOR_REQUESTS: usize = 8;

/// An extent of a peer's buffer that an import has yet to map.
struct UnmappedExtent {
    import: u64,
    exporter: u64,
    gpu: Gpu,
    buffer: Arc<GpuBacking>,
    index: usize,
}

impl UnmappedExtent {
    fn wanted(&self) -> Option<Wanted<'_>> {
        let exported = self.buffer.export.as_ref()?;
        Some(Wanted { exporter: self.exporter, exported, index: self.index, gpu: self.gpu })
    }

    /// Maps the extent. Returns `None` if that takes a descriptor and none was given.
    fn open(&self, descriptor: Option<OwnedFd>, may_block: &MayBlock) -> Result<Option<Import>, String> {
        let wanted = self.wanted().ok_or("the buffer cannot be exported")?;
        wanted.open(descriptor.as_ref().map(AsFd::as_fd), may_block)
    }
}

/// What could be mapped without descriptors, and what is left.
type FirstPass = Result<(Vec<Import>, Vec<UnmappedExtent>), String>;

struct Task {
    peer: PeerIndex,
    first_pass: Pending<FirstPass>,
    /// The mappings so far, or why one failed.
    outcome: Result<Vec<Import>, String>,
    /// How many extents wait for their descriptors.
    lacking: usize,
    /// The event that reports the end of the import. `None` once it has been pushed.
    then: Option<Event>,
}

/// An `AskDescriptor` that we have sent. Frames call its number `question`.
enum DescriptorRequest {
    /// The descriptor comes on the socket, ahead of the frame that answers.
    Asked(UnmappedExtent, Option<OwnedFd>),
    /// The GPU thread is mapping the extent, for the import with this number.
    Opening(u64, Pending<Result<Import, String>>),
}

#[derive(Default)]
struct DescriptorRequests {
    waiting: VecDeque<UnmappedExtent>,
    open: FxHashMap<u64, DescriptorRequest>,
    last_number: u64,
}

#[derive(Default)]
pub(super) struct Importer {
    tasks: FxHashMap<u64, Task>,
    requests: PeerTable<DescriptorRequests>,
}

impl Importer {
    pub(super) fn start(
        &mut self,
        import: u64,
        link: &PeerLink,
        gpu: Gpu,
        buffers: Vec<Arc<GpuBacking>>,
        then: Event,
        events: &mut Events,
    ) {
        let exporter = link.incarnation();
        let open_all = move |may_block: &MayBlock| {
            let (mut mapped, mut lacking) = (Vec::new(), Vec::new());
            for buffer in buffers {
                // A buffer with no export counts as one extent, which fails to open.
                for index in 0..buffer.export.as_ref().map_or(1, |export| export.extents.len()) {
                    let extent = UnmappedExtent { import, exporter, gpu, buffer: buffer.clone(), index };
                    match extent.open(None, may_block)? {
                        Some(mapping) => mapped.push(mapping),
                        None => lacking.push(extent),
                    }
                }
            }
            Ok((mapped, lacking))
        };
        let first_pass =
            events.run_blocking(&GPU_THREAD, Event::Mappings(MappingEvent::Opened { import }), open_all);
        let task =
            Task { peer: link.id.index(), first_pass, outcome: Ok(Vec::new()), lacking: 0, then: Some(then) };
        self.tasks.insert(import, task);
    }

    pub(super) fn is_over(&self, import: u64) -> bool {
        self.tasks.get(&import).is_none_or(|task| task.then.is_none())
    }

    pub(super) fn finish(&mut self, import: u64) -> Result<Vec<Import>, String> {
        self.tasks.remove(&import).map_or(Ok(Vec::new()), |task| task.outcome)
    }

    pub(super) fn remove_peer(&mut self, peer: PeerIndex) {
        self.requests.remove(peer);
    }

    pub(super) fn handle_opened(&mut self, import: u64, links: &mut Links, events: &mut Events) {
        let Some(task) = self.tasks.get_mut(&import) else { return };
        let Some(first_pass) = task.first_pass.take() else { return };
        task.outcome = first_pass.map(|(mapped, lacking)| {
            task.lacking = lacking.len();
            self.requests[task.peer].waiting.extend(lacking);
            mapped
        });
        task.report_if_over(events);
        let peer = task.peer;
        self.ask_for_descriptors(peer, links, events);
    }

    pub(super) fn handle_descriptor(&mut self, peer: PeerIndex, question: u64, descriptor: Option<OwnedFd>) {
        if let Some(DescriptorRequest::Asked(_, place)) = self.requests[peer].open.get_mut(&question) {
            *place = descriptor;
        }
    }

    pub(super) fn handle_answer(
        &mut self,
        peer: PeerIndex,
        question: u64,
        refusal: Option<String>,
        links: &mut Links,
        events: &mut Events,
    ) -> Result<()> {
        let Some(DescriptorRequest::Asked(extent, descriptor)) = self.requests[peer].open.remove(&question)
        else {
            return Err(Error::protocol("it answers what was not asked"));
        };
        if !self.is_wanted(extent.import) {
            self.ask_for_descriptors(peer, links, events);
            return Ok(());
        }
        let import = extent.import;
        let cause = refusal.unwrap_or_else(|| "no descriptor arrived: too many files are open".to_owned());
        let opened = Event::Mappings(MappingEvent::OpenedByDescriptor { peer: links[peer].id, question });
        let open = move |may_block: &MayBlock| extent.open(descriptor, may_block)?.ok_or(cause);
        let opening = events.run_blocking(&GPU_THREAD, opened, open);
        self.requests[peer].open.insert(question, DescriptorRequest::Opening(import, opening));
        Ok(())
    }

    pub(super) fn handle_opened_by_descriptor(
        &mut self,
        peer: PeerIndex,
        question: u64,
        links: &mut Links,
        events: &mut Events,
    ) {
        if let Some(DescriptorRequest::Opening(import, opening)) = self.requests[peer].open.remove(&question)
            && let Some(mapping) = opening.take()
            && let Some(task) = self.tasks.get_mut(&import)
        {
            task.add(mapping, events);
        }
        self.ask_for_descriptors(peer, links, events);
    }

    fn is_wanted(&self, import: u64) -> bool {
        self.tasks.get(&import).is_some_and(|task| task.outcome.is_ok())
    }

    /// Asks for as many descriptors as may be open at once.
    fn ask_for_descriptors(&mut self, peer: PeerIndex, links: &mut Links, events: &mut Events) {
        let requests = &mut self.requests[peer];
        while requests.open.len() < MAX_DESCRIPTOR_REQUESTS
            && let Some(lacking) = requests.waiting.pop_front()
        {
            let task = self.tasks.get_mut(&lacking.import).filter(|task| task.outcome.is_ok());
            let (Some(task), Some(wanted)) = (task, lacking.wanted()) else { continue };
            // Another import may have mapped it by now.
            if let Some(mapping) = wanted.find() {
                task.add(Ok(mapping), events);
                continue;
            }
            requests.last_number += 1;
            let question = requests.last_number;
            let extent = wanted.exported.extents[lacking.index];
            requests.open.insert(question, DescriptorRequest::Asked(lacking, None));
            links.post(peer, &Frame::AskDescriptor { question, extent }, events);
        }
    }
}

impl Task {
    /// Records the outcome for one of the extents that needed a descriptor.
    fn add(&mut self, mapping: Result<Import, String>, events: &mut Events) {
        self.lacking -= 1;
        match (&mut self.outcome, mapping) {
            (Ok(mapped), Ok(mapping)) => mapped.push(mapping),
            (Ok(_), Err(cause)) => self.outcome = Err(cause),
            (Err(_), _) => {}
        }
        self.report_if_over(events);
    }

    fn report_if_over(&mut self, events: &mut Events) {
        if let Some(then) = self.then.take_if(|_| self.lacking == 0 || self.outcome.is_err()) {
            events.push(then);
        }
    }
}

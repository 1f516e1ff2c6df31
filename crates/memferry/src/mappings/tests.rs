use std::sync::Arc;
use std::time::{Duration, Instant};

use memferry_testkit::cuda::{Block, Segment, Source};
use memferry_testkit::{sim, wait_for};

use super::Mappings;
use super::importer::MAX_DESCRIPTOR_REQUESTS;
use crate::device::Gpu;
use crate::device::fixture::on_simulated_gpu;
use crate::error::{ErrorKind, Result};
use crate::events::{Event, Events};
use crate::link::fixture::{attach, empty_links, next_frame, shm_links, worker_info};
use crate::link::{Links, Medium};
use crate::memory::Remote;
use crate::memory::fixture::TestBuffer;
use crate::protocol::export::Extent;
use crate::protocol::frame::{Backing, BufferInfo, Frame};
use crate::protocol::select::Class;
use crate::sys::poll::Flag;

/// Each side's index for the other.
const PEER: usize = 0;
const IMPORT: u64 = 1;
const REGION: u128 = 2;

/// `Mappings` at one end of a link.
struct Side {
    mappings: Mappings,
    links: Links,
    events: Events,
}

/// The side that has the memory, and the side that maps it.
fn exporter_and_importer() -> [Side; 2] {
    let mut sides = shm_links().map(|link| {
        let (mut links, mut events) = empty_links();
        attach(&mut links, Medium::Shm(link), worker_info(), &mut events);
        Side { mappings: Mappings::new(Arc::new(Flag::new().unwrap())), links, events }
    });
    sides.iter_mut().for_each(|side| assert!(matches!(side.frames()[..], [Frame::VmRights(_)])));
    sides
}

impl Side {
    fn describe(&mut self, buffer: &TestBuffer) -> BufferInfo {
        self.mappings.describe(PEER, &buffer.local, &mut self.links, &mut self.events)
    }

    fn resolve(&mut self, info: BufferInfo) -> Result<Remote> {
        self.mappings.resolve(PEER, info, &mut self.links, &mut self.events)
    }

    /// Takes what the other side has sent.
    fn frames(&mut self) -> Vec<Frame> {
        std::iter::from_fn(|| next_frame(&mut self.links[PEER])).collect()
    }

    fn feed(&mut self, frame: Frame) -> Result<(), ErrorKind> {
        self.mappings.handle_frame(PEER, frame, &mut self.links, &mut self.events).map_err(|it| it.kind())
    }

    /// Handles the frames that have come, and returns how many there were.
    fn read_link(&mut self) -> usize {
        self.frames().into_iter().map(|frame| self.feed(frame).unwrap()).fold(0, |count, ()| count + 1)
    }

    /// Waits for its blocking calls, and handles their events.
    fn finish_calls(&mut self) {
        wait_for(|| {
            self.events.collect_blocking_calls();
            while let Some(event) = self.events.pop() {
                if let Event::Mappings(event) = event {
                    self.mappings.handle_event(event, &mut self.links, &mut self.events);
                }
            }
            (!self.events.has_blocking_calls()).then_some(())
        });
    }

    fn start_import(&mut self, gpu: Gpu, info: BufferInfo) {
        let buffers = vec![self.resolve(info).unwrap().gpu_backing().unwrap().clone()];
        let then = Event::JobDone(IMPORT, Ok(()));
        self.mappings.start_import(IMPORT, (PEER, gpu), buffers, then, &self.links, &mut self.events);
    }

    /// Maps a buffer that takes no descriptor, and leaves the mapping idle in the cache.
    fn import(&mut self, gpu: Gpu, info: BufferInfo) {
        self.start_import(gpu, info);
        self.finish_calls();
        self.mappings.finish_import(IMPORT).unwrap();
        assert_eq!(sim::imports(), 1);
    }

    fn sweep(&mut self, now: Instant) -> bool {
        self.mappings.sweep(now, &mut self.links, &mut self.events)
    }
}

fn extent_names(buffer: &TestBuffer) -> Vec<u64> {
    buffer.local.extents().map(|extent| extent.name).collect()
}

#[test]
fn a_shared_buffer_is_mapped_once_however_often_it_is_described() {
    let ([mut exporter, mut importer], buffer) = (exporter_and_importer(), TestBuffer::shared(b"shared"));
    let remotes = [(); 2].map(|()| importer.resolve(exporter.describe(&buffer)).unwrap());
    importer.finish_calls();
    let [(first, offset), (second, _)] = remotes.each_ref().map(|remote| remote.segment().unwrap());
    assert!(Arc::ptr_eq(first, second));
    // SAFETY: the remote keeps the mapping, which has these bytes.
    assert_eq!(unsafe { *((first.address() + offset) as *const [u8; 6]) }, *b"shared");
}

#[test]
fn a_freed_shared_buffer_is_withdrawn_even_before_its_descriptor_was_read() {
    let ([mut exporter, mut importer], buffer) = (exporter_and_importer(), TestBuffer::shared(b"shared"));
    let info = exporter.describe(&buffer);
    drop(buffer);
    exporter.mappings.withdraw_freed_segments(&mut exporter.links, &mut exporter.events);
    assert_eq!(importer.read_link(), 1);
    assert_eq!(importer.resolve(info).unwrap().class(), Class::Heap, "it is still mapped");
}

#[test]
fn a_description_that_overruns_its_segment_breaks_the_protocol() {
    let ([mut exporter, mut importer], buffer) = (exporter_and_importer(), TestBuffer::shared(&[0; 4096]));
    let too_long = BufferInfo { length: 1 << 20, ..exporter.describe(&buffer) };
    assert_eq!(importer.resolve(too_long).err().unwrap().kind(), ErrorKind::Protocol);
}

#[test]
fn an_answer_that_was_not_asked_for_or_too_many_questions_break_the_protocol() {
    let [mut exporter, mut importer] = exporter_and_importer();
    assert_eq!(importer.feed(Frame::DescriptorSent { question: 1, refusal: None }), Err(ErrorKind::Protocol));
    let ask = |question| Frame::AskDescriptor { question, extent: Extent { name: 0, base: 0, size: 0 } };
    (0..MAX_DESCRIPTOR_REQUESTS as u64).for_each(|question| exporter.feed(ask(question)).unwrap());
    assert_eq!(exporter.feed(ask(99)), Err(ErrorKind::Protocol));
    exporter.finish_calls();
    let answers = importer.frames();
    assert_eq!(answers.len(), MAX_DESCRIPTOR_REQUESTS);
    assert!(answers.iter().all(|answer| matches!(answer, Frame::DescriptorSent { refusal: Some(_), .. })));
}

#[test]
fn a_gpu_buffer_is_given_a_handle_only_if_the_peer_may_map_it() {
    on_simulated_gpu(|gpu| {
        let ([mut exporter, mut importer], buffer) =
            (exporter_and_importer(), TestBuffer::on_gpu(gpu, &[0; 8]));
        for may_map in [false, true] {
            exporter.links[PEER].placement.switches.cuda_ipc = may_map;
            let remote = importer.resolve(exporter.describe(&buffer)).unwrap();
            assert_eq!([remote.exported().is_some(), exporter.mappings.may_use_our_gpu(PEER)], [may_map; 2]);
        }
    });
}

#[test]
fn a_gpu_allocation_that_was_just_described_is_only_named() {
    on_simulated_gpu(|gpu| {
        let ([mut exporter, mut importer], buffer) =
            (exporter_and_importer(), TestBuffer::on_gpu(gpu, &[0; 8]));
        let Side { mappings, links, events } = &mut exporter;
        for is_named in [false, true] {
            let mut info = mappings.describe_or_reference(PEER, &buffer.local, links, events);
            assert_eq!(matches!(info.backing, Backing::GpuAgain(_)), is_named);
            importer.mappings.expand(PEER, &mut info);
            assert!(importer.resolve(info).unwrap().exported().is_some());
        }
    });
}

#[test]
fn a_revocation_is_answered_only_once_its_memory_is_unmapped() {
    on_simulated_gpu(|gpu| {
        let ([mut exporter, mut importer], buffer) =
            (exporter_and_importer(), TestBuffer::on_gpu(gpu, &[0; 8]));
        importer.import(gpu, exporter.describe(&buffer));
        sim::block(c"cuIpcCloseMemHandle", true);
        let Side { mappings, links, events } = &mut importer;
        mappings.release_region(PEER, REGION, extent_names(&buffer), links, events);
        wait_for(|| (sim::calls(c"cuIpcCloseMemHandle") == 1).then_some(()));
        assert!(!events.collect_blocking_calls() && exporter.frames().is_empty());

        sim::block(c"cuIpcCloseMemHandle", false);
        importer.finish_calls();
        assert!(matches!(exporter.frames()[..], [Frame::Released(REGION)]) && sim::imports() == 0);
    });
}

#[test]
fn a_close_waits_for_a_mapping_that_is_still_being_opened() {
    on_simulated_gpu(|gpu| {
        let ([mut exporter, mut importer], buffer) =
            (exporter_and_importer(), TestBuffer::on_gpu(gpu, &[0; 8]));
        sim::block(c"cuIpcOpenMemHandle_v2", true);
        importer.start_import(gpu, exporter.describe(&buffer));
        drop(importer.mappings.finish_import(IMPORT));
        importer.mappings.unmap_all(PEER, &importer.links, &mut importer.events);
        assert!(importer.mappings.is_unmapping(PEER));

        sim::block(c"cuIpcOpenMemHandle_v2", false);
        importer.finish_calls();
        assert!(!importer.mappings.is_unmapping(PEER));
        assert_eq!((sim::calls(c"cuIpcOpenMemHandle_v2"), sim::imports()), (1, 0));
    });
}

#[test]
fn a_watched_allocation_is_unmapped_when_it_is_freed_or_long_unused() {
    on_simulated_gpu(|gpu| {
        for is_freed in [true, false] {
            let ([mut exporter, mut importer], mut now) = (exporter_and_importer(), Instant::now());
            let buffer = TestBuffer::on_gpu(gpu, &[0; 8]);
            importer.import(gpu, exporter.describe(&buffer));
            exporter.mappings.watch_for_free(PEER, &buffer.local, now, &mut exporter.events);
            assert!(exporter.sweep(now) && importer.frames().is_empty());
            if is_freed {
                drop(buffer);
            } else {
                now += Duration::from_secs(61);
            }
            assert!(!exporter.sweep(now) && importer.read_link() == 1);
            wait_for(|| (sim::imports() == 0).then_some(()));
        }
    });
}

#[test]
fn the_descriptors_of_many_chunks_are_asked_for_a_few_at_a_time() {
    on_simulated_gpu(|gpu| {
        let ([mut exporter, mut importer], size) =
            (exporter_and_importer(), MAX_DESCRIPTOR_REQUESTS * Segment::CHUNK);
        // The block starts just before the end of a chunk, so it has one chunk more than may be asked for at once.
        let block = Block::new(Source::Vmm, size);
        let buffer = TestBuffer::new(block.address, block, &vec![0; size]);
        importer.start_import(gpu, exporter.describe(&buffer));
        importer.finish_calls();
        for questions in [MAX_DESCRIPTOR_REQUESTS, 1] {
            assert!(!importer.mappings.is_import_over(IMPORT));
            assert_eq!(exporter.read_link(), questions);
            exporter.finish_calls();
            // Only a few descriptors are in flight at a time.
            while importer.read_link() > 0 {
                exporter.links[PEER].flush(&mut exporter.events);
            }
            importer.finish_calls();
        }
        assert!(importer.mappings.is_import_over(IMPORT));
        assert_eq!(importer.mappings.finish_import(IMPORT).unwrap().len(), MAX_DESCRIPTOR_REQUESTS + 1);
    });
}

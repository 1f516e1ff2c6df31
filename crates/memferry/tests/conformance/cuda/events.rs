//! Allocation events, the hooks, and what the attribute cache spares the driver.

use memferry::allocations::{self, Event};
use memferry::{Attributes, Buffer, DeviceBuffer, Export, Hint, Location, MemoryKind, SharedBuffer};
use memferry_testkit::cuda::{self, Block, Segment, Source};
use memferry_testkit::{Case, Gpu, assert_bytes, hooks_library, pattern, sim};

use super::SETUP;
use crate::support::{Foreign, Side, contents, overwrite, raw};

const SIZE: usize = 65536;

pub(super) fn cases(gpu: Gpu) -> Vec<Case> {
    let hooked = |case: Case| case.env("LD_PRELOAD", hooks_library());
    let mut cases = vec![
        Case::new(gpu, "our_allocators_report_once", our_allocators_report_once),
        hooked(Case::new(gpu, "our_allocators_report_once_under_hooks", our_allocators_report_once)),
        hooked(Case::new(gpu, "hooks_report_every_allocator", hooks_report_every_allocator)),
        Case::new(gpu, "reported_attributes_hold_until_the_free", reported_attributes_hold_until_the_free),
        SETUP.case(
            gpu,
            "a_reported_part_of_an_allocation_sends_its_own_bytes",
            a_reported_part_sends_its_own_bytes,
        ),
        SETUP.case(gpu, "a_reported_range_of_chunks_maps", a_reported_range_of_chunks_maps),
        SETUP.case(
            gpu,
            "reported_parts_are_spanned_and_freed_together",
            reported_parts_are_spanned_and_freed_together,
        ),
        Case::new(gpu, "a_report_ends_with_its_context", a_report_ends_with_its_context),
        hooked(Case::new(gpu, "a_hooked_allocation_ends_with_its_context", a_report_ends_with_its_context)),
        hooked(SETUP.case(
            gpu,
            "hooks_follow_an_address_from_one_allocation_to_the_next",
            addresses_are_reused,
        )),
    ];
    if gpu == Gpu::Simulated {
        cases.push(SETUP.case(gpu, "the_driver_is_asked_once_at_most", the_driver_is_asked_once_at_most));
    }
    cases
}

fn our_allocators_report_once() {
    let _warm = DeviceBuffer::new(0, 1).unwrap();
    let events = allocations::subscribe();
    let buffers: [Box<dyn Buffer>; 2] =
        [Box::new(DeviceBuffer::new(0, SIZE).unwrap()), Box::new(SharedBuffer::new(SIZE).unwrap())];
    let [device, shared] = buffers.each_ref().map(|buffer| Attributes::of(buffer.memory().as_ptr()).unwrap());
    assert_eq!((device.kind, device.gpu, device.range.len()), (MemoryKind::Device, Some(0), SIZE));
    drop(buffers);
    assert_eq!(
        events.try_iter().collect::<Vec<_>>(),
        [
            Event::Allocated(device.clone()),
            Event::Allocated(shared.clone()),
            Event::Freed(device),
            Event::Freed(shared)
        ]
    );
}

fn hooks_report_every_allocator() {
    let _current = cuda::enter(cuda::primary(0));
    let early = Block::new(Source::Plain, 1000);
    let events = allocations::subscribe();
    for source in [
        Source::Plain,
        Source::Pitched,
        Source::DefaultPool,
        Source::ExportablePool,
        Source::Managed,
        Source::Pinned,
    ] {
        let block = Block::new(source, 1000);
        let attributes = Attributes::of(block.address as *const u8).unwrap();
        assert_eq!(attributes.range, block.address as usize..block.address as usize + block.size);
        drop(block);
        let expected = [Event::Allocated(attributes.clone()), Event::Freed(attributes)];
        assert_eq!(events.try_iter().collect::<Vec<_>>(), expected, "{source:?}");
    }

    let mut segment = Segment::reserve(2);
    segment.map(1, true);
    let chunk = Attributes::of(segment.at(1) as *const u8).unwrap();
    let before = Attributes::of(early.address as *const u8).unwrap();
    drop((segment, early));
    let expected = [Event::Allocated(chunk.clone()), Event::Freed(chunk), Event::Freed(before)];
    assert_eq!(events.try_iter().collect::<Vec<_>>(), expected);
}

fn complete(kind: MemoryKind, export: Option<Export>) -> Attributes {
    let mut attributes = Attributes::new(kind);
    (attributes.gpu, attributes.export) = (Some(0), export);
    attributes
}

fn report(buffer: &impl Buffer, attributes: Option<Attributes>) {
    // SAFETY: the cases report the free or never free, and the attributes claim nothing that is not so.
    unsafe { allocations::report(buffer.memory(), attributes) }
}

fn reported_attributes_hold_until_the_free() {
    let (_current, events) = (cuda::enter(cuda::primary(0)), allocations::subscribe());
    let buffer = Foreign(Block::new(Source::Plain, SIZE));
    let look = || Attributes::of(buffer.memory().as_ptr().wrapping_add(SIZE - 1)).unwrap();
    let (driver_says, mut modest) = (look(), complete(MemoryKind::Device, None));
    report(&buffer, Some(modest.clone()));
    modest.range = driver_says.range.clone();
    assert_eq!(look(), modest);
    allocations::report_free(buffer.memory());
    assert_eq!(look(), driver_says);
    report(&buffer, Some(Attributes::new(MemoryKind::Device)));
    let expected = [Event::Allocated(modest.clone()), Event::Freed(modest), Event::Allocated(driver_says)];
    assert_eq!(events.try_iter().collect::<Vec<_>>(), expected);
}

/// A caching allocator reports the blocks that it cuts from a segment.
fn a_reported_part_sends_its_own_bytes(side: &mut Side) {
    let _current = cuda::enter(cuda::primary(0));
    let mut segment = Foreign(Block::new(Source::Plain, 3 * SIZE));
    overwrite(&mut segment, &pattern(1, 3 * SIZE));
    let part = raw(segment.0.address + SIZE as u64, SIZE);
    report(&part, Some(complete(MemoryKind::Device, Some(Export::IpcHandle))));
    let (send, got) = (side.peer.send(part, 1), side.worker.recv(side.poisoned(SIZE), 1).wait().unwrap());
    assert_bytes(&contents(&got.buffer), &pattern(1, 3 * SIZE)[SIZE..2 * SIZE]);
    assert_eq!(send.wait().unwrap().path, memferry::Path::CudaIpc);
    allocations::report_free(part.memory());
}

fn a_reported_range_of_chunks_maps(side: &mut Side) {
    let _current = cuda::enter(cuda::primary(0));
    for attributes in [None, Some(complete(MemoryKind::Vmm, Some(Export::Descriptor)))] {
        let [mut source, out] =
            [Source::Vmm, Source::DefaultPool].map(|source| Foreign(Block::new(source, 5 << 20)));
        report(&source, attributes);
        overwrite(&mut source, &pattern(1, 5 << 20));
        let (send, got) = (side.peer.send(source, 1), side.worker.recv(out, 1).wait().unwrap());
        assert_bytes(&contents(&got.buffer), &pattern(1, 5 << 20));
        let sent = send.wait().unwrap();
        assert_eq!(sent.path, memferry::Path::CudaIpc);
        allocations::report_free(sent.buffer.memory());
    }
}

fn reported_parts_are_spanned_and_freed_together(side: &mut Side) {
    let _current = cuda::enter(cuda::primary(0));
    let mut segment = Foreign(Block::new(Source::Plain, 5 * SIZE));
    overwrite(&mut segment, &pattern(1, 5 * SIZE));
    let starts = [0, 1, 3].map(|part| segment.0.address as usize + part * SIZE);
    for start in starts {
        report(&raw(start as u64, SIZE), Some(complete(MemoryKind::Device, Some(Export::IpcHandle))));
    }
    let send = side.peer.send(raw(segment.0.address, 2 * SIZE), 1);
    let got = side.worker.recv(side.poisoned(2 * SIZE), 1).wait().unwrap();
    assert_bytes(&contents(&got.buffer), &pattern(1, 2 * SIZE));
    send.wait().unwrap();

    let events = allocations::subscribe();
    allocations::report_free(segment.memory());
    let freed = |event| if let Event::Freed(attributes) = event { attributes.range } else { 0..0 };
    assert_eq!(events.try_iter().map(freed).collect::<Vec<_>>(), starts.map(|start| start..start + SIZE));
}

fn a_report_ends_with_its_context() {
    for source in [Source::Plain, Source::Managed, Source::Pinned] {
        let context = cuda::create_context(0);
        let buffer = {
            let _current = cuda::enter(context);
            let _listening = allocations::subscribe();
            std::mem::ManuallyDrop::new(Foreign(Block::new(source, SIZE)))
        };
        report(&*buffer, None);
        cuda::destroy_context(context);
        let _current = cuda::enter(cuda::primary(0));
        let successor = Block::new(Source::Plain, 2 * SIZE);
        let found = Attributes::of(buffer.memory().as_ptr()).unwrap();
        assert!(found.range.len() != SIZE, "{source:?} is still {found:?}");
        assert_eq!(Attributes::of(successor.address as *const u8).unwrap().range.len(), 2 * SIZE);
    }
}

fn addresses_are_reused(side: &mut Side) {
    let _current = cuda::enter(cuda::primary(0));
    let sources = [Source::Plain, Source::DefaultPool, Source::Vmm, Source::ExportablePool, Source::Managed];
    for (seed, source) in (0..).zip(sources.into_iter().flat_map(|source| [source; 2])) {
        let mut buffer = Foreign(Block::new(source, SIZE));
        overwrite(&mut buffer, &pattern(seed, SIZE));
        let (send, got) =
            (side.peer.send(buffer, 1), side.worker.recv(side.poisoned(SIZE), 1).wait().unwrap());
        assert_bytes(&contents(&got.buffer), &pattern(seed, SIZE));
        send.wait().unwrap();
    }
}

fn the_driver_is_asked_once_at_most(side: &mut Side) {
    let _current = cuda::enter(cuda::primary(0));
    let asked = || [c"cuPointerGetAttributes", c"cuPointerGetAttribute"].map(sim::calls);
    // How it is reported, if at all; then how many full queries and checks of its id five receives take.
    for (source, reported, expected) in [
        (Source::Plain, Some(Some(complete(MemoryKind::Device, Some(Export::IpcHandle)))), [0, 0]),
        (Source::Plain, Some(None), [1, 0]),
        (Source::Managed, Some(Some(Attributes::new(MemoryKind::Managed))), [1, 0]),
        (Source::Managed, None, [1, 4]),
        (Source::Global, None, [1, 4]),
    ] {
        let buffer = std::mem::ManuallyDrop::new(Foreign(Block::new(source, SIZE)));
        let before = asked();
        reported.into_iter().for_each(|attributes| report(&*buffer, attributes));
        for seed in 0..5 {
            side.peer.send(pattern(seed, 1000), 1).wait().unwrap();
            side.worker.recv(raw(buffer.0.address, SIZE), 1).wait().unwrap();
        }
        assert_eq!([0, 1].map(|call| asked()[call] - before[call]), expected, "{source:?}");
        memferry::advise(&*buffer, &[Hint::PreferredLocation(Location::Host)]).unwrap();
        Attributes::of(buffer.memory().as_ptr()).unwrap();
        assert_eq!(asked()[0] - before[0], expected[0], "{source:?}, preferred on the host");
        assert_bytes(&contents(&*buffer)[..1000], &pattern(4, 1000));
    }
}

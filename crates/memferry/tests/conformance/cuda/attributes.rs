//! Pointer attributes, and contexts that come and go.

use memferry::{
    Access, Attributes, Batch, Buffer, DeviceBuffer, ErrorKind, Export, MemoryKind, Path, SharedBuffer, Slice,
};
use memferry_testkit::cuda::{self, Block, Segment, Source};
use memferry_testkit::{assert_bytes, pattern};

use crate::support::{
    Foreign, Kind, MIB, POISON, Scenario, Side, allocate, contents, fails, overwrite, peek, raw,
};

memferry_testkit::cases![
    Scenario,
    every_kind_is_described_under_any_context_or_none,
    a_hole_and_a_chunk_without_access_are_bad_pointers,
    globals_and_pitched_tails_move,
    a_destroyed_context_harms_nothing,
    a_reset_context_harms_nothing,
    two_contexts_of_one_process_copy,
];

fn every_kind_is_described_under_any_context_or_none(_: &mut Side) {
    let (primary, own) = (cuda::primary(0), cuda::create_context(0));
    for (allocated_in, asked_in) in [(primary, None), (primary, Some(own)), (own, None), (own, Some(primary))]
    {
        for (source, kind, export) in [
            (Source::Plain, MemoryKind::Device, Some(Export::IpcHandle)),
            (Source::Pitched, MemoryKind::Device, Some(Export::IpcHandle)),
            (Source::Global, MemoryKind::Device, None),
            (Source::DefaultPool, MemoryKind::Pool, None),
            (Source::ExportablePool, MemoryKind::Pool, Some(Export::Descriptor)),
            (Source::Vmm, MemoryKind::Vmm, Some(Export::Descriptor)),
            (Source::UnexportableVmm, MemoryKind::Vmm, None),
            (Source::Managed, MemoryKind::Managed, None),
            (Source::Pinned, MemoryKind::Pinned, None),
        ] {
            let block = (cuda::enter(allocated_in), Block::new(source, 5000)).1;
            let (start, last) = (block.address as usize, block.address as usize + block.size - 1);
            let found = std::thread::spawn(move || {
                let _current = asked_in.map(cuda::enter);
                let found = Attributes::of(last as *const u8).unwrap();
                assert_eq!(cuda::current(), asked_in.unwrap_or(0));
                found
            });
            let (found, gpu) = (found.join().unwrap(), (source != Source::Pinned).then_some(0));
            assert_eq!((found.kind, found.gpu, found.export), (kind, gpu, export), "{source:?}");
            match kind {
                MemoryKind::Vmm => {
                    assert!(found.range.contains(&last) && found.range.len() == Segment::CHUNK)
                }
                _ if source == Source::Global => assert_eq!(found.range, start..start + 65536),
                _ => assert_eq!(found.range, start..last + 1, "{source:?}"),
            }
            match source {
                Source::Plain | Source::Pinned => assert!(found.registrable),
                Source::Managed | Source::UnexportableVmm => assert!(!found.registrable),
                _ => {}
            }
        }
    }
    let (heap, shared) = (Attributes::of([0u8].as_ptr()).unwrap(), SharedBuffer::new(100).unwrap());
    assert_eq!((heap.kind, heap.gpu, heap.export, heap.range.len()), (MemoryKind::Host, None, None, 0));
    let shared = Attributes::of(&shared[99]).unwrap();
    assert_eq!(
        (shared.kind, shared.export, shared.range.len()),
        (MemoryKind::Host, Some(Export::Descriptor), 100)
    );
}

fn a_hole_and_a_chunk_without_access_are_bad_pointers(side: &mut Side) {
    let (_current, mut segment) = (cuda::enter(cuda::primary(0)), Segment::reserve(3));
    segment.map(0, true);
    segment.map_without_access(1, true);
    assert_eq!(Attributes::of(segment.at(2) as *const u8).unwrap_err().kind(), ErrorKind::BadPointer);
    let register = |chunks| side.worker.register(raw(segment.address, chunks * Segment::CHUNK), Access::Read);
    assert!(register(2).unwrap_err().to_string().contains("cuMemSetAccess"));
    segment.allow(1);
    register(2).unwrap();
    fails(register(3), ErrorKind::BadPointer);
    fails(side.peer.send(raw(segment.at(2), 8), 1).wait(), ErrorKind::BadPointer);
}

/// Both sides send a block of the current context, and receive into another.
fn swap(side: &Side, source: Source, size: usize, seed: u64) -> (Path, [Foreign; 2]) {
    let [mut ours, out] = [(); 2].map(|()| Foreign(Block::new(source, size)));
    let bytes = pattern(seed, ours.0.size);
    overwrite(&mut ours, &bytes);
    let (send, got) = (side.peer.send(ours, 1), side.worker.recv(out, 1).wait().unwrap());
    assert_bytes(&contents(&got.buffer), &bytes);
    (got.path, [send.wait().unwrap().buffer, got.buffer])
}

fn globals_and_pitched_tails_move(side: &mut Side) {
    let _current = cuda::enter(cuda::primary(0));
    assert_eq!(swap(side, Source::Global, 65536, 1).0, Path::GpuStaged);
    let (path, [padded, _]) = swap(side, Source::Pitched, 1000, 2);
    assert_eq!((path, padded.0.size), (Path::CudaIpc, 1024));
}

/// Uses every path in a context, and ends the context under the mappings, queues and pools that this leaves.
fn outlive_contexts(side: &Side, begin: fn() -> usize, end: fn(usize)) {
    for seed in 0..3 {
        let context = begin();
        let current = cuda::enter(context);
        for (source, path) in [
            (Source::Plain, Path::CudaIpc),
            (Source::Vmm, Path::CudaIpc),
            (Source::ExportablePool, Path::CudaIpc),
            (Source::Managed, Path::GpuStaged),
        ] {
            let (taken, blocks) = swap(side, source, MIB, seed);
            assert_eq!(taken, path, "{source:?}");
            std::mem::forget(blocks);
        }
        let block = std::mem::ManuallyDrop::new(Block::new(Source::Plain, MIB));
        let send = side.peer.send(pattern(seed, MIB), 1);
        let got = side.worker.recv(raw(block.address, MIB), 1).wait().unwrap();
        assert_eq!((got.path, send.wait().unwrap().path), (Path::Staged, Path::Staged));
        assert_bytes(&contents(&got.buffer), &pattern(seed, MIB));
        let region = side.worker.register(got.buffer, Access::Read).unwrap();
        assert_eq!(cuda::current(), context);
        drop(current);
        side.twin.meet();

        end(context);
        assert_eq!(region.read(0, 0, &mut [0]).unwrap_err().kind(), ErrorKind::Cuda);
        assert_eq!(Attributes::of(block.address as *const u8).unwrap().kind, MemoryKind::Host);
        region.revoke().wait().unwrap();
        side.twin.meet();
    }
}

fn a_destroyed_context_harms_nothing(side: &mut Side) {
    outlive_contexts(side, || cuda::create_context(0), cuda::destroy_context);
}

fn a_reset_context_harms_nothing(side: &mut Side) {
    let mut survivor = DeviceBuffer::new(0, MIB).unwrap();
    outlive_contexts(side, || cuda::primary(0), |_| cuda::reset(0));
    let fresh = side.buffer(&pattern(1, MIB));
    assert_eq!(survivor.write(0, &[0]).unwrap_err().kind(), ErrorKind::BadPointer);
    fails(side.peer.send(Slice::new(survivor, 1..2).unwrap(), 1).wait(), ErrorKind::BadPointer);
    assert_bytes(&contents(&fresh), &pattern(1, MIB));
}

fn two_contexts_of_one_process_copy(side: &mut Side) {
    let (_current, me) =
        (cuda::enter(cuda::create_context(0)), side.worker.connect(side.worker.address()).unwrap());
    let source = side.worker.register(allocate(Kind::Cuda, &pattern(1, MIB)), Access::Read).unwrap();
    let (theirs, mut out) = (me.open(source.key()).unwrap(), Foreign(Block::new(Source::Plain, MIB)));
    overwrite(&mut out, &[POISON; MIB]);
    assert_eq!(Attributes::of(out.memory().as_ptr()).unwrap().kind, MemoryKind::Device);
    let pool = side.worker.register(out, Access::Read).unwrap();
    let scattered = Batch::new().blocks(&pool, &[1, 0], &theirs, &[1, 0], 4096);
    assert_eq!(me.get(&scattered, None).wait().unwrap().path, Path::Staged);
    assert_bytes(&peek(&pool, 0)[..8193], &[&pattern(1, 8192)[..], &[POISON]].concat());
    assert_eq!(me.get(&Batch::new().whole(&pool, &theirs), None).wait().unwrap().path, Path::InProcess);
    assert_bytes(&peek(&pool, 0), &pattern(1, MIB));
}

//! What outlives what, and what blocks while a stream waits. Mapping by descriptor is in the conformance suite.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use memferry_cuda::{Allocation, Allocator, DeviceMemory, Pointee, Reservation, buffer_id_at};
use memferry_testkit::cuda::{self, Block, Segment, Source, Stream};
use memferry_testkit::{assert_bytes, pattern};

use crate::{context, download, upload};

memferry_testkit::cases![
    fn(),
    only_pool_and_vmm_memory_outlive_their_context,
    a_reset_context_comes_back_with_a_new_id,
    each_chunk_has_its_own_buffer_id_and_a_hole_has_none,
    freeing_blocks_while_a_stream_waits,
    allocating_copying_and_unmapping_a_chunk_do_not,
];

fn only_pool_and_vmm_memory_outlive_their_context() {
    let (_primary, own) = (context(), cuda::create_context(0));
    let sources = [Source::Plain, Source::Pinned, Source::Managed, Source::DefaultPool, Source::Vmm];
    let addresses = {
        let _current = cuda::enter(own);
        sources.map(|source| std::mem::ManuallyDrop::new(Block::new(source, 4096)).address)
    };
    let owner = DeviceMemory::containing(addresses[0]).unwrap().unwrap().owner.context().unwrap().unwrap();
    assert!(owner.is_alive() && owner.id() != context().id());
    cuda::destroy_context(own);
    assert_eq!(addresses.map(|address| buffer_id_at(address).is_some()), [false, false, false, true, true]);
    assert!(!owner.is_alive() && owner.enter().is_err());
}

fn a_reset_context_comes_back_with_a_new_id() {
    let (old, allocation) = (context(), upload(&[1]));
    cuda::reset(0);
    assert!(!old.is_alive() && buffer_id_at(allocation.address()).is_none());
    assert!(context().id() != old.id() && !old.is_alive());
    assert_bytes(&download(upload(&pattern(1, 100)).address(), 100), &pattern(1, 100));
}

fn each_chunk_has_its_own_buffer_id_and_a_hole_has_none() {
    let (_current, mut segment) = (context().enter().unwrap(), Segment::reserve(3));
    let describe = |address| DeviceMemory::containing(address).unwrap().unwrap();
    segment.map(0, true);
    segment.map_without_access(1, false);
    let (first, second) = (describe(segment.at(0)), describe(segment.at(1)));
    assert_eq!(
        [first.exportable, first.accessible, second.exportable, second.accessible],
        [true, true, false, false]
    );
    assert!(first.descriptor().is_ok() && second.descriptor().is_err());
    assert!(matches!(Pointee::at(segment.at(2)).unwrap(), Pointee::Hole));
    segment.unmap(0);
    segment.map(0, true);
    assert!(![first.buffer_id, second.buffer_id].contains(&describe(segment.at(0)).buffer_id));
}

fn freeing_blocks_while_a_stream_waits() {
    let (_current, allocation) = (context().enter().unwrap(), upload(&[1]));
    let (hold, (alive, finished)) = (Stream::create().hold(), channel::<()>());
    let freeing = std::thread::spawn(move || drop((allocation, alive)));
    assert_eq!(finished.recv_timeout(Duration::from_millis(100)), Err(RecvTimeoutError::Timeout));
    drop(hold);
    freeing.join().unwrap();
}

fn allocating_copying_and_unmapping_a_chunk_do_not() {
    let _current = context().enter().unwrap();
    let hold = Stream::create().hold();
    let kept = [upload(&pattern(1, 4096)), Allocation::zeroed(context(), Allocator::Pool, 4096).unwrap()];
    assert_bytes(&download(kept[0].address(), 4096), &pattern(1, 4096));
    drop(Reservation::new(context(), Segment::CHUNK).unwrap().create(0, Segment::CHUNK).unwrap());
    drop(hold);
}

//! VMM ranges, pools, and staging on the GPU.

use memferry::{Access, Batch, Buffer, Path, Worker};
use memferry_cuda::{Context, IpcHandle, IpcMapping};
use memferry_testkit::cuda::{self, Segment};
use memferry_testkit::{assert_bytes, pattern, sim};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::receive;
use crate::support::{
    KIB, Kind, MIB, Scenario, Side, Warnings, allocate, contents, deny_process_vm, overwrite, peek, raw,
};

memferry_testkit::cases![
    Scenario,
    a_range_that_grows_or_is_remapped_delivers_its_present_bytes,
    two_thousand_chunks_map_with_1024_descriptors_and_no_ptrace,
    one_unexportable_chunk_lets_the_other_side_copy,
    a_reused_place_in_a_pool_delivers_its_new_bytes,
    a_small_staging_pool_takes_many_rounds,
    one_round_takes_several_slabs,
    without_a_staging_pool_the_host_stages_and_warns,
    a_handle_that_the_application_opened_survives_our_teardown,
];

const CHUNK: usize = Segment::CHUNK;

fn a_range_that_grows_or_is_remapped_delivers_its_present_bytes(side: &mut Side) {
    let (_current, mut segment) = (cuda::enter(cuda::primary(0)), Segment::reserve(8));
    // Which chunks are mapped anew, and how many are then sent.
    for (seed, (fresh, chunks)) in (0..).zip([(0..2, 2), (2..5, 5), (1..2, 5), (0..0, 3), (0..5, 4)]) {
        let size = chunks * CHUNK - 100;
        if side.first {
            receive(side, seed, size);
            continue;
        }
        for chunk in fresh {
            segment.unmap(chunk);
            segment.map(chunk, true);
        }
        let mut buffer = raw(segment.address + 50, size);
        overwrite(&mut buffer, &pattern(seed, size));
        side.peer.send(buffer, 1).wait().unwrap();
    }
    if side.first && sim::is_active() {
        assert_eq!(sim::calls(c"cuMemImportFromShareableHandle"), 2 + 3 + 1 + 4, "each chunk is mapped once");
    }
}

fn two_thousand_chunks_map_with_1024_descriptors_and_no_ptrace(side: &mut Side) {
    const CHUNKS: usize = 2000;
    deny_process_vm();
    setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(1024) }).unwrap();
    let (_current, bytes) = (cuda::enter(cuda::primary(0)), pattern(1, CHUNKS * KIB));
    if side.first {
        let (theirs, pool) = (side.open(), side.register(&vec![0; CHUNKS * KIB]));
        let ids: Vec<_> = (0..CHUNKS).collect();
        let batch =
            Batch::new().blocks(&pool, &ids, theirs.view().block_stride(CHUNK as u64), &ids, KIB as u64);
        assert_eq!(side.peer.get(&batch, None).wait().unwrap().path, Path::CudaIpc);
        assert_bytes(&peek(&pool, 0), &bytes);
        assert!(!sim::is_active() || sim::imports() == CHUNKS);
        return side.twin.meet();
    }
    let mut segment = Segment::reserve(CHUNKS);
    (0..CHUNKS).for_each(|chunk| segment.map(chunk, true));
    let region = side.worker.register(raw(segment.address, CHUNKS * CHUNK), Access::Read).unwrap();
    for (chunk, bytes) in bytes.chunks(KIB).enumerate() {
        region.write(0, (chunk * CHUNK) as u64, bytes).unwrap();
    }
    side.twin.send(region.key());
    side.twin.meet();
    // Had the peer failed to map them, this side would have made the copy.
    assert!(!sim::is_active() || sim::imports() == 0);
    region.revoke().wait().unwrap();
}

fn one_unexportable_chunk_lets_the_other_side_copy(side: &mut Side) {
    if side.first {
        receive(side, 1, 3 * CHUNK);
        return assert!(!sim::is_active() || sim::imports() == 0);
    }
    let (_current, mut segment) = (cuda::enter(cuda::primary(0)), Segment::reserve(3));
    (0..3).for_each(|chunk| segment.map(chunk, chunk != 1));
    let mut buffer = raw(segment.address, 3 * CHUNK);
    overwrite(&mut buffer, &pattern(1, 3 * CHUNK));
    side.peer.send(buffer, 1).wait().unwrap();
}

/// An open region keeps the pool imported meanwhile, while its owner grows and trims it.
fn a_reused_place_in_a_pool_delivers_its_new_bytes(side: &mut Side) {
    let region = side.worker.register(allocate(Kind::OpenPool, &pattern(1, KIB)), Access::Read).unwrap();
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    let (mut addresses, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
    for seed in 0..100 {
        let got = side.peer.get_into(allocate(Kind::Pool, &[0; KIB]), &theirs, None).wait().unwrap();
        assert_bytes(&contents(&got.buffer), &pattern(1, KIB));
        let size =
            if seed % 25 == 9 { 40 * MIB } else { [1, 100, 5000, 300_000, 3 * MIB][random.usize(..5)] };
        if side.first {
            let got = side.worker.recv(allocate(Kind::Pool, &vec![0; size]), 1).wait().unwrap();
            assert_eq!(got.path, Path::CudaIpc);
            assert_bytes(&contents(&got.buffer), &pattern(seed, size));
        } else {
            let sent = side.peer.send(allocate(Kind::OpenPool, &pattern(seed, size)), 1).wait().unwrap();
            addresses.push(sent.buffer.memory().as_ptr());
        }
    }
    assert!(side.first || addresses.windows(2).any(|pair| pair[0] == pair[1]), "no address came back");
    side.twin.meet();
}

/// Both sides get 9 MiB in blocks that no round ends on.
fn get_from_pool(side: &Side, staging: u64) -> Path {
    const BLOCK: usize = 3 * MIB + 1;
    let worker = Worker::builder().gpu_staging(staging).build().unwrap();
    let peer = worker.connect(side.twin.exchange(worker.address())).unwrap();
    let bytes = pattern(1, 3 * BLOCK);
    let [source, pool] = [&bytes, &pattern(2, 3 * BLOCK)]
        .map(|bytes| worker.register(allocate(Kind::Pool, bytes), Access::Read).unwrap());
    let theirs = peer.open(&side.twin.exchange(source.key())).unwrap();
    let done =
        peer.get(&Batch::new().blocks(&pool, &[0, 1, 2], &theirs, &[2, 0, 1], BLOCK as u64), None).wait();
    assert_bytes(&peek(&pool, 0), &[&bytes[2 * BLOCK..], &bytes[..2 * BLOCK]].concat());
    side.twin.meet();
    assert!(!sim::is_active() || sim::allocated() <= 6 * BLOCK as u64 + staging + 8 * 256 * KIB as u64);
    done.unwrap().path
}

fn a_small_staging_pool_takes_many_rounds(side: &mut Side) {
    assert_eq!(get_from_pool(side, MIB as u64), Path::GpuStaged);
}

fn one_round_takes_several_slabs(side: &mut Side) {
    const SIZE: usize = 65 * MIB + 1;
    if side.first {
        let got = side.worker.recv(allocate(Kind::Pool, &vec![0; SIZE]), 1).wait().unwrap();
        assert_eq!(got.path, Path::GpuStaged);
        assert_bytes(&contents(&got.buffer), &pattern(1, SIZE));
    } else {
        side.peer.send(allocate(Kind::Pool, &pattern(1, SIZE)), 1).wait().unwrap();
    }
    assert!(!sim::is_active() || sim::calls(c"cuLaunchKernel") == 1);
}

fn without_a_staging_pool_the_host_stages_and_warns(side: &mut Side) {
    let warnings = Warnings::capture();
    assert_eq!(get_from_pool(side, 0), Path::Staged);
    assert!(
        matches!(&warnings.lines()[..], [line] if line.contains("gpu_staging is off")),
        "{:?}",
        warnings.lines()
    );
}

fn a_handle_that_the_application_opened_survives_our_teardown(side: &mut Side) {
    let context = Context::primary(0).unwrap();
    if side.first {
        let own = IpcMapping::open(context, IpcHandle(side.twin.recv().try_into().unwrap())).unwrap();
        receive(side, 1, 2 * MIB);
        side.peer.close().wait().unwrap();
        assert_bytes(&contents(&raw(own.address(), 2 * MIB)), &pattern(1, 2 * MIB));
        side.twin.meet();
    } else {
        let buffer = side.buffer(&pattern(1, 2 * MIB));
        side.twin.send(&IpcHandle::of(context, buffer.memory().as_ptr() as u64).unwrap().0);
        let _kept = side.peer.send(buffer, 1).wait().unwrap();
        side.twin.meet();
    }
}

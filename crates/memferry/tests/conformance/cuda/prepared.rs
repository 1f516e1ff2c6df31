//! Prepared batches, launched on the application's stream and replayed in graphs.

use memferry::{Access, ErrorKind, GpuBatch, Path, PreparedBatch, Region, RemoteRegion, Worker};
use memferry_testkit::{Case, Gpu, assert_bytes, cuda, pattern, sim};

use super::gpu_ids::{Array, moved};
use super::{SETUP, new_stream, open_mappings};
use crate::support::{
    A_WHILE, Any, KIB, Kind, POISON, Placement, Scenario, Setup, Side, allocate, assert_says, eventually,
    fails, peek,
};

const BLOCK: usize = 5 * KIB;
const BLOCKS: usize = 8;
const SIZE: usize = BLOCKS * BLOCK;

memferry_testkit::cases![
    Scenario,
    a_prepared_batch_reports_a_bad_id_and_goes_on,
    a_prepared_batch_stops_when_the_peer_revokes,
    a_prepared_batch_stops_when_we_revoke,
    a_prepared_batch_stops_when_the_peer_dies,
    a_graph_outlives_its_prepared_batch_and_its_worker,
    a_prepared_batch_keeps_a_stopped_process_from_counting_as_idle,
    a_prepared_batch_is_refused_with_the_reason,
];

pub(super) fn cases(gpu: Gpu) -> Vec<Case> {
    use Kind::{Cuda, Heap, OpenPool, Pinned, Pool, Shared, Vmm};
    let mut cases: Vec<_> = CASES.iter().map(|&(name, scenario)| SETUP.case(gpu, name, scenario)).collect();
    for kinds in [[Cuda, Cuda], [Pool, Vmm], [Vmm, OpenPool], [Pinned, Cuda]] {
        cases.push(Setup { kinds, ..SETUP }.case(
            gpu,
            "each_replay_of_a_prepared_batch_reads_anew",
            each_replay_reads_anew,
        ));
    }
    let refused =
        [[Heap, Cuda], [Cuda, Pinned], [Cuda, Shared], [Cuda, Pool]].map(|kinds| Setup { kinds, ..SETUP });
    for setup in refused.into_iter().chain([Setup { placement: Placement::Loopback, ..SETUP }]) {
        cases.push(setup.case(gpu, "no_batch_is_prepared_on_another_path", no_other_path_is_prepared));
    }
    cases.push(Case::new(gpu, "a_prepared_copy_fetches_every_layer_from_pinned_memory", own_pinned_memory));
    if gpu == Gpu::Simulated {
        cases.push(SETUP.case(
            gpu,
            "a_prepared_batch_costs_one_launch_and_a_replay_nothing",
            calls_of_the_driver,
        ));
    }
    cases
}

/// A get of up to three blocks, captured in a graph.
struct Captured {
    get: PreparedBatch,
    stream: cuda::Stream,
    graph: cuda::Graph,
    /// Our ids, the peer's, and their count.
    arrays: [Array; 3],
    ours: Region<Any>,
    theirs: RemoteRegion,
}

fn arrays() -> [Array; 3] {
    [Array::new(&[0i32; 3]), Array::new(&[0i64; 3]), Array::new(&[3i32])]
}

fn batch(ours: &Region<Any>, theirs: &RemoteRegion, [our_ids, their_ids, count]: &[Array; 3]) -> GpuBatch {
    GpuBatch::new(ours, our_ids.ids(), theirs, their_ids.ids(), BLOCK as u64).count(count.ids())
}

impl Captured {
    fn new(side: &Side) -> Self {
        std::mem::forget(cuda::enter(cuda::primary(0)));
        let (theirs, ours, arrays) = (side.open(), side.register(&[POISON; SIZE]), arrays());
        let prepared = side.peer.prepare_get(&batch(&ours, &theirs, &arrays)).wait().unwrap();
        assert_eq!(prepared.path, Path::CudaIpc);
        let (get, (stream, handle)) = (prepared.buffer, new_stream());
        let graph = stream.capturing(|| get.launch(handle).unwrap());
        Self { get, stream, graph, arrays, ours, theirs }
    }

    fn replay(&mut self, ours: [i32; 3], theirs: [i64; 3], count: i32) -> Result<(), memferry::Error> {
        self.arrays[0].set(&ours);
        self.arrays[1].set(&theirs);
        self.arrays[2].set(&[count]);
        self.stream.replay(&self.graph);
        self.stream.synchronize();
        self.get.check()
    }

    fn assert_stopped(&mut self, kind: ErrorKind) {
        assert_eq!(self.replay([0, 1, 2], [0, 1, 2], 3).unwrap_err().kind(), kind);
        assert_eq!(self.get.launch(new_stream().1).unwrap_err().kind(), kind);
        assert_bytes(&peek(&self.ours, 0), &[POISON; SIZE]);
    }
}

fn each_replay_reads_anew(side: &mut Side) {
    let source = pattern(1, SIZE);
    if !side.first {
        let region = side.share(&source);
        side.twin.meet();
        return assert_bytes(&peek(&region, 0)[..BLOCK], &source[5 * BLOCK..][..BLOCK]);
    }
    let mut captured = Captured::new(side);
    // A prepared batch holds up no flush.
    side.peer.flush().wait().unwrap();
    captured.replay([1, 2, 3], [5, 6, 7], 0).unwrap();
    captured.replay([1, 2, 3], [5, 6, -1], 2).unwrap();
    captured.replay([7, 0, 4], [0, 3, 3], 3).unwrap();
    assert_bytes(&peek(&captured.ours, 0), &moved(&source, &[5, 6, 0, 3, 3], &[1, 2, 7, 0, 4], BLOCK));

    let Captured { ours, theirs, arrays, stream, .. } = &mut captured;
    let put = side.peer.prepare_put(&batch(ours, theirs, arrays)).wait().unwrap().buffer;
    arrays[0].set(&[1i32; 3]);
    arrays[2].set(&[1i32]);
    // SAFETY: the stream is never destroyed.
    put.launch(unsafe { memferry::CudaStream::from_raw(stream.as_raw()) }).unwrap();
    stream.synchronize();
    put.check().unwrap();
    side.twin.meet();
}

fn a_prepared_batch_reports_a_bad_id_and_goes_on(side: &mut Side) {
    if !side.first {
        let _region = side.share(&pattern(1, SIZE));
        return side.twin.meet();
    }
    let mut captured = Captured::new(side);
    for (ours, theirs, count, words) in [
        ([0, 1, 8], [0, 1, 2], 3, "the local block id at index 2 is outside its region, which has 8 blocks"),
        ([0, 1, 2], [0, -1, 2], 3, "the remote block id at index 1"),
        ([0, 1, 2], [0, 1, 2], 4, "exceeds the number of ids (3)"),
    ] {
        assert_says(&captured.replay(ours, theirs, count).unwrap_err(), ErrorKind::OutOfBounds, words);
        captured.get.check().unwrap();
    }
    assert_bytes(&peek(&captured.ours, 0), &[POISON; SIZE]);
    captured.replay([7, 1, 2], [7, 1, 2], 1).unwrap();
    assert_bytes(&peek(&captured.ours, 0), &moved(&pattern(1, SIZE), &[7], &[7], BLOCK));
    side.twin.meet();
}

fn a_prepared_batch_stops_when_the_peer_revokes(side: &mut Side) {
    if !side.first {
        let region = side.share(&pattern(1, SIZE));
        side.twin.meet();
        drop(region.revoke().wait().unwrap());
        return side.twin.meet();
    }
    let mut captured = Captured::new(side);
    side.twin.meet();
    side.twin.meet();
    assert!(!sim::is_active() || open_mappings() == 0);
    captured.assert_stopped(ErrorKind::Revoked);
}

fn a_prepared_batch_stops_when_we_revoke(side: &mut Side) {
    if !side.first {
        let _region = side.share(&pattern(1, SIZE));
        return side.twin.meet();
    }
    let Captured { get, stream, graph, ours, arrays: _arrays, .. } = Captured::new(side);
    drop(ours.revoke().wait().unwrap());
    stream.replay(&graph);
    stream.synchronize();
    assert_says(&get.check().unwrap_err(), ErrorKind::Revoked, "a local region");
    side.twin.meet();
}

fn a_prepared_batch_stops_when_the_peer_dies(side: &mut Side) {
    if !side.first {
        let _region = side.share(&pattern(1, SIZE));
        side.twin.await_death();
    }
    let mut captured = Captured::new(side);
    side.kill_second();
    side.departure();
    captured.assert_stopped(ErrorKind::PeerLost);
}

fn a_graph_outlives_its_prepared_batch_and_its_worker(side: &mut Side) {
    if !side.first {
        let _region = side.share(&pattern(1, SIZE));
        return side.reconnect(Worker::builder());
    }
    let mut captured = Captured::new(side);
    captured.get.close().wait().unwrap();
    captured.assert_stopped(ErrorKind::Closed);
    let Captured { get, stream, graph, arrays, ours, theirs } = captured;
    drop((get, arrays, ours, theirs));
    side.reconnect(Worker::builder());
    stream.replay(&graph);
    stream.synchronize();
}

/// The process's graphs may be replayed at any moment, also while it is stopped.
fn a_prepared_batch_keeps_a_stopped_process_from_counting_as_idle(side: &mut Side) {
    if !side.first {
        let _captured = Captured::new(side);
        side.twin.meet();
        return side.twin.meet();
    }
    let region = side.share(&pattern(1, SIZE));
    side.twin.meet();
    side.twin.stop();
    let revocation = region.revoke();
    assert!(!revocation.wait_quiesced(A_WHILE));
    side.twin.resume();
    revocation.wait().unwrap();
    side.twin.meet();
}

fn a_prepared_batch_is_refused_with_the_reason(side: &mut Side) {
    if !side.first {
        let region = side.worker.register(side.buffer(&pattern(1, SIZE)), Access::Read).unwrap();
        let lease = region.lease(Access::Read).unwrap();
        [region.key(), lease.key()].into_iter().for_each(|key| side.twin.send(key));
        return side.twin.meet();
    }
    let (theirs, leased, ours, arrays) = (side.open(), side.open(), side.register(&[POISON; SIZE]), arrays());
    let refusal = |batch| side.peer.prepare_get(&batch).wait().unwrap_err().error;
    let [three, _, one] = arrays.each_ref().map(Array::ids);
    assert_says(&refusal(batch(&ours, &leased, &arrays)), ErrorKind::InvalidArgument, "through a lease");
    assert_says(
        &refusal(GpuBatch::new(&ours, three, &theirs, one, 8)),
        ErrorKind::InvalidArgument,
        "3 local block ids",
    );
    assert_says(
        &refusal(batch(&ours, &theirs, &arrays).count(three)),
        ErrorKind::InvalidArgument,
        "one integer",
    );
    assert_says(
        &refusal(GpuBatch::new(&ours, one, &theirs, one, 0)),
        ErrorKind::InvalidArgument,
        "cannot be empty",
    );
    assert_eq!(refusal(GpuBatch::new(&ours, one, &theirs, one, 1 << 20)).kind(), ErrorKind::OutOfBounds);
    let unusable =
        fails(side.peer.prepare_put(&batch(&ours, &theirs, &arrays)).wait(), ErrorKind::AccessDenied);
    assert!(unusable.launch(new_stream_in_context()).is_err());
    ours.revoke().wait().unwrap();
    side.twin.meet();
}

fn new_stream_in_context() -> memferry::CudaStream {
    let _current = cuda::enter(cuda::primary(0));
    new_stream().1
}

fn no_other_path_is_prepared(side: &mut Side) {
    let (ours, theirs, arrays) = (side.share(&[POISON; SIZE]), side.open(), arrays());
    if side.first {
        let reason = match side.setup.kinds[1] {
            Kind::Pinned | Kind::Pool => "only the peer's own GPU".to_owned(),
            _ => format!("would move by {}", side.path(SIZE)),
        };
        let error = side.peer.prepare_get(&batch(&ours, &theirs, &arrays)).wait().unwrap_err().error;
        assert_says(&error, ErrorKind::InvalidArgument, &reason);
    }
    side.twin.meet();
}

fn own_pinned_memory() {
    let _current = cuda::enter(cuda::primary(0));
    let (worker, layers) = (Worker::new().unwrap(), [1, 2].map(|seed| pattern(seed, SIZE)));
    let register = |kind, layers: &[Vec<u8>]| {
        worker.register_all(layers.iter().map(|layer| allocate(kind, layer)).collect(), Access::Read).unwrap()
    };
    let cache = register(Kind::Cuda, &[vec![POISON; SIZE], vec![POISON; SIZE]]);
    let (from, to) = (Array::new(&[6i64, 2]), Array::new(&[0i64, 1]));
    let prepare = |pool: &Region<Vec<Any>>| {
        let [pool, cache] = [pool, &cache].map(|region| region.view().every_part());
        worker.prepare_copy(&GpuBatch::new(pool, from.ids(), cache, to.ids(), BLOCK as u64)).wait()
    };
    assert_says(
        &prepare(&register(Kind::Heap, &layers)).unwrap_err().error,
        ErrorKind::InvalidArgument,
        "pinned",
    );

    let (pool, (stream, handle)) = (register(Kind::Pinned, &layers), new_stream());
    let fetch = prepare(&pool).unwrap().buffer;
    let graph = stream.capturing(|| fetch.launch(handle).unwrap());
    stream.replay(&graph);
    stream.synchronize();
    fetch.check().unwrap();
    (0..2).for_each(|part| assert_bytes(&peek(&cache, part), &moved(&layers[part], &[6, 2], &[0, 1], BLOCK)));

    drop(cache.revoke().wait().unwrap());
    stream.replay(&graph);
    stream.synchronize();
    assert_eq!(fetch.check().unwrap_err().kind(), ErrorKind::Revoked);
}

fn calls_of_the_driver(side: &mut Side) {
    if !side.first {
        let _region = side.share(&pattern(1, SIZE));
        return side.twin.meet();
    }
    let (captured, handle) = (Captured::new(side), new_stream().1);
    let counts = || [c"cuLaunchKernel", c"cuMemAlloc_v2", c"cuMemcpyAsync", c"cuEventRecord"].map(sim::calls);
    let mut expected = counts();
    captured.stream.replay(&captured.graph);
    captured.stream.synchronize();
    captured.get.launch(handle).unwrap();
    expected[0] += 1;
    assert_eq!(counts(), expected);

    // A batch that no graph has captured gives its memory back.
    let allocated = sim::allocated();
    drop(side.peer.prepare_get(&batch(&captured.ours, &captured.theirs, &captured.arrays)).wait().unwrap());
    eventually(|| sim::allocated() == allocated);
    side.twin.meet();
}

//! Scenarios for the simulated driver and a real GPU alike.

use memferry::{Access, Batch, Buffer, DeviceBuffer, ErrorKind, Memory, Path, RawBuffer, Worker};
use memferry_cuda::{Context, driver, status};
use memferry_testkit::{assert_bytes, pattern};

use super::receive;
use crate::support::{KIB, Kind, MIB, Scenario, Side, Warnings, allocate, contents, fails, peek};

memferry_testkit::cases![
    Scenario,
    a_new_allocation_at_an_old_address_delivers_its_own_bytes,
    a_host_only_peer_never_initialises_cuda,
    the_callers_context_is_left_as_found,
    a_pointer_past_its_allocation_is_refused,
    a_batch_may_mix_host_and_gpu_parts,
    staging_between_gpus_warns_once,
    scattering_over_small_pages_warns_once,
    a_worker_copies_within_its_own_gpu,
    a_small_share_of_the_gpu_copies_the_same_bytes,
];

fn a_new_allocation_at_an_old_address_delivers_its_own_bytes(side: &mut Side) {
    for size in [4 * MIB, 1000] {
        let mut addresses = Vec::new();
        for seed in 0..10 {
            if side.first {
                receive(side, seed, size);
            } else {
                let sent = side.peer.send(side.buffer(&pattern(seed, size)), 1).wait().unwrap();
                addresses.push(sent.buffer.memory().as_ptr());
            }
        }
        assert!(side.first || addresses.windows(2).any(|pair| pair[0] == pair[1]), "no address came back");
    }
}

fn a_host_only_peer_never_initialises_cuda(side: &mut Side) {
    if !side.first {
        let _region = side.share(&pattern(1, MIB));
        side.peer.send(side.buffer(&pattern(2, MIB)), 1).wait().unwrap();
        return side.twin.meet();
    }
    let (theirs, mut out) = (side.open(), vec![0u8; MIB]);
    // SAFETY: the vector outlives the request.
    let unknown = unsafe { RawBuffer::new(Memory::new(out.as_mut_ptr(), MIB)) };
    assert_eq!(side.peer.get_into(unknown, &theirs, None).wait().unwrap().path, Path::Staged);
    assert_bytes(&out, &pattern(1, MIB));
    let got = side.worker.recv(allocate(Kind::Shared, &out), 1).wait().unwrap();
    assert_eq!(got.path, Path::Mapped);
    assert_bytes(&contents(&got.buffer), &pattern(2, MIB));
    // SAFETY: the pointer is to a temporary.
    let count = unsafe { driver().unwrap().cuDeviceGetCount(&mut 0) };
    assert_eq!(count.unwrap_err().status(), Some(status::NOT_INITIALIZED));
    side.twin.meet();
}

fn the_callers_context_is_left_as_found(side: &mut Side) {
    let current = || {
        let (driver, mut context, mut capture_mode) = (driver().unwrap(), 1, 0);
        // SAFETY: the pointers are to locals. The default mode is swapped for itself.
        unsafe {
            driver
                .cuCtxGetCurrent(&mut context)
                .and(driver.cuThreadExchangeStreamCaptureMode(&mut capture_mode))
        }
        .unwrap();
        (context, capture_mode)
    };
    let region = side.register(&pattern(1, MIB));
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    let batch = Batch::new().blocks(&region, &[2, 3], &theirs, &[1, 0], 4096);
    side.peer.get(&batch, None).wait().unwrap();
    assert_eq!(current(), (0, 0));

    let mut primary = 0;
    // SAFETY: the pointer is to a local, and the context is retained.
    unsafe {
        driver()
            .unwrap()
            .cuDevicePrimaryCtxRetain(&mut primary, 0)
            .and_then(|()| driver()?.cuCtxPushCurrent_v2(primary))
    }
    .unwrap();
    assert_eq!(side.peer.get(&batch, None).wait().unwrap().path, Path::CudaIpc);
    assert_eq!(current(), (primary, 0));
    assert_bytes(&peek(&region, 0)[8192..][..4096], &pattern(1, MIB)[4096..8192]);
    side.twin.meet();
}

fn a_pointer_past_its_allocation_is_refused(side: &mut Side) {
    let buffer = side.poisoned(1000);
    // SAFETY: the library refuses it before it touches it.
    let too_long = unsafe { RawBuffer::new(Memory::new(buffer.memory().as_ptr().wrapping_add(500), 501)) };
    fails(side.peer.send(too_long, 1).wait(), ErrorKind::BadPointer);
    fails(side.worker.recv(too_long, 1).wait(), ErrorKind::BadPointer);
    fails(side.worker.register(too_long, Access::Read), ErrorKind::BadPointer);
}

fn a_batch_may_mix_host_and_gpu_parts(side: &mut Side) {
    const KINDS: [Kind; 3] = [Kind::Heap, Kind::Shared, Kind::Cuda];
    let parts = |kind: fn(usize) -> Kind, seed: u64| {
        let buffers =
            (0..9).map(|part| allocate(kind(part), &pattern(seed + part as u64, 100 * KIB))).collect();
        side.worker.register_all(buffers, Access::Read).unwrap()
    };
    let (source, pool) = (parts(|part| KINDS[part / 3], 0), parts(|part| KINDS[part % 3], 100));
    let theirs = side.peer.open(&side.twin.exchange(source.key())).unwrap();
    assert_eq!(side.peer.get(&Batch::new().whole(&pool, &theirs), None).wait().unwrap().path, Path::Staged);
    (0..9).for_each(|part| assert_bytes(&peek(&pool, part), &pattern(part as u64, 100 * KIB)));
    side.twin.meet();
}

fn staging_between_gpus_warns_once(side: &mut Side) {
    let warnings = Warnings::capture();
    for (kind, path, expected_warnings) in
        [(Kind::Heap, Path::Staged, 0), (Kind::Pool, Path::GpuStaged, 1), (Kind::Managed, Path::GpuStaged, 1)]
    {
        let send = side.peer.send(allocate(Kind::Pool, &pattern(1, MIB)), 1);
        let got = side.worker.recv(allocate(kind, &pattern(2, MIB)), 1).wait().unwrap();
        assert_eq!(
            (got.path, send.wait().unwrap().path, warnings.lines().len()),
            (path, path, expected_warnings)
        );
        assert_bytes(&contents(&got.buffer), &pattern(1, MIB));
    }
    assert!(warnings.lines()[0].contains("cudaMalloc"));
}

fn scattering_over_small_pages_warns_once(side: &mut Side) {
    const SIZE: usize = 64 * MIB + 512;
    let (warnings, pool) = (Warnings::capture(), side.register(&pattern(1, MIB)));
    let (rounded, mut odd) = (DeviceBuffer::new(0, SIZE).unwrap(), 0);
    let _entered = Context::primary(0).unwrap().enter().unwrap();
    // SAFETY: the pointer is to a local, and the allocation is never freed.
    let odd = unsafe {
        driver().unwrap().cuMemAlloc_v2(&mut odd, SIZE).unwrap();
        RawBuffer::new(Memory::new(odd as *const u8, SIZE))
    };
    let buffers: Vec<Box<dyn Buffer>> = vec![Box::new(rounded), Box::new(odd)];
    let region = side.worker.register_all(buffers, Access::Read).unwrap();
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    for (part, expected_warnings) in [(0, 0), (1, 1), (1, 1)] {
        let batch = Batch::new().blocks(&pool, &[0, 1], theirs.view().part(part), &[9, 5], 4096);
        let path = side.peer.get(&batch, None).wait().unwrap().path;
        assert_eq!((path, warnings.lines().len()), (Path::CudaIpc, expected_warnings));
    }
    assert!(warnings.lines()[0].contains("64 KiB"));
    side.twin.meet();
}

fn a_worker_copies_within_its_own_gpu(side: &mut Side) {
    let me = side.worker.connect(side.worker.address()).unwrap();
    for (kind, path) in
        [(Kind::Cuda, Path::InProcess), (Kind::Heap, Path::Staged), (Kind::Shared, Path::Mapped)]
    {
        let send = me.send(side.buffer(&pattern(1, 5 * MIB)), 1);
        let got = side.worker.recv(allocate(kind, &pattern(2, 5 * MIB)), 1).wait().unwrap();
        assert_eq!((got.path, send.wait().unwrap().path), (path, path));
        assert_bytes(&contents(&got.buffer), &pattern(1, 5 * MIB));
    }
}

fn a_small_share_of_the_gpu_copies_the_same_bytes(side: &mut Side) {
    let worker = Worker::builder().gpu_share(10).build().unwrap();
    let peer = worker.connect(side.twin.exchange(worker.address())).unwrap();
    let [source, pool] =
        [1, 2].map(|seed| worker.register(side.buffer(&pattern(seed, 16 * MIB)), Access::Read).unwrap());
    let (theirs, ids) =
        (peer.open(&side.twin.exchange(source.key())).unwrap(), (0..4096).collect::<Vec<u32>>());
    assert_eq!(
        peer.get(&Batch::new().blocks(&pool, &ids, &theirs, &ids, 4096), None).wait().unwrap().path,
        Path::CudaIpc
    );
    assert_bytes(&peek(&pool, 0), &pattern(1, 16 * MIB));
    if memferry_testkit::sim::is_active() {
        assert_eq!(memferry_testkit::sim::last_grid(), 10, "of 100 multiprocessors");
    }
    side.twin.meet();
}

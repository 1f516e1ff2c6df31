//! Scenarios that count the driver's calls, hold its streams or make it fail.

use std::sync::Arc;

use memferry::{Access, Batch, ErrorKind, Path, Span, Worker};
use memferry_cuda::status;
use memferry_testkit::{assert_bytes, pattern, sim};

use super::{open_mappings, opens, receive};
use crate::support::{A_WHILE, Kind, MIB, Scenario, Side, allocate, contents, eventually, fails, peek};

memferry_testkit::cases![
    Scenario,
    a_batch_is_one_launch_in_either_direction,
    all_workers_and_threads_open_a_handle_once,
    idle_mappings_are_bounded_by_count_and_bytes,
    a_mapping_in_use_is_never_closed,
    a_freed_allocations_mapping_is_closed_when_its_address_returns,
    a_revocation_waits_for_the_gpu_and_unmaps,
    a_revocation_unmaps_at_a_peer_that_only_helped,
    a_peers_death_unmaps_its_memory,
    a_cancelled_get_finishes_only_when_the_gpu_has,
    a_failed_open_lets_the_peer_copy_and_is_not_remembered,
    a_failing_driver_call_fails_one_request,
];

fn a_batch_is_one_launch_in_either_direction(side: &mut Side) {
    let layers = |seed| {
        side.worker
            .register_all((0..32).map(|_| side.buffer(&pattern(seed, 65536))).collect(), Access::ReadWrite)
            .unwrap()
    };
    let region = layers(side.first.into());
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    if side.first {
        let batch = (0..32).fold(Batch::new(), |batch, part| {
            let (ours, other) = (region.view().part(part), theirs.view().part(part));
            batch.blocks(ours, &[0, 1], other, &[0, 1], 4096).spans(
                ours,
                other,
                [Span { local: 8192, remote: 8192, length: 57344 }],
            )
        });
        for launches in [1, 2] {
            let request =
                if launches == 1 { side.peer.get(&batch, None) } else { side.peer.put(&batch, None) };
            assert_eq!(
                (request.wait().unwrap().path, sim::calls(c"cuLaunchKernel")),
                (Path::CudaIpc, launches)
            );
        }
    }
    side.twin.meet();
    (0..32).for_each(|part| assert_bytes(&peek(&region, part), &pattern(0, 65536)));
}

fn all_workers_and_threads_open_a_handle_once(side: &mut Side) {
    if !side.first {
        let _region = side.share(&pattern(1, MIB));
        side.twin.send(side.worker.address());
        return side.twin.meet();
    }
    let (key, address) = (side.twin.recv(), side.twin.recv());
    let mut workers: Vec<_> = (0..4).map(|_| Worker::new().unwrap()).collect();
    let peers: Vec<_> = workers.iter().map(|worker| worker.connect(&address).unwrap()).collect();
    let regions: Vec<_> = peers.iter().map(|peer| peer.open(&key).unwrap()).collect();
    let get = |index: usize| {
        let got =
            peers[index].get_into(allocate(Kind::Cuda, &[0; 4096]), &regions[index], None).wait().unwrap();
        assert_eq!(got.path, Path::CudaIpc);
        assert_bytes(&contents(&got.buffer), &pattern(1, 4096));
    };
    std::thread::scope(|scope| {
        (0..12).for_each(|thread| drop(scope.spawn(move || (0..5).for_each(|_| get(thread % 4)))))
    });
    workers.truncate(1);
    get(0);
    assert_eq!((opens(), open_mappings()), (1, 1));
    drop(workers);
    assert_eq!(open_mappings(), 0);
    side.twin.meet();
}

fn idle_mappings_are_bounded_by_count_and_bytes(side: &mut Side) {
    let order = [0, 1, 2, 0, 3, 0, 1];
    if !side.first {
        let buffers = [0, 1, 2, 3].map(|seed| Arc::new(side.buffer(&pattern(seed, MIB))));
        order.into_iter().for_each(|index| drop(side.peer.send(buffers[index].clone(), 1).wait().unwrap()));
        // Freeing the buffers would close the mappings that the other side counts.
        return side.twin.meet();
    }
    let limit =
        |count, bytes: usize| drop(Worker::builder().idle_gpu_mappings(count, bytes as u64).build().unwrap());
    limit(3, 100 * MIB);
    // The fourth buffer evicts the one that was used longest ago, which is the second.
    for (seed, expected_opens) in order.into_iter().zip([1, 2, 3, 3, 4, 4, 5]) {
        receive(side, seed as u64, MIB);
        assert_eq!((opens(), open_mappings()), (expected_opens, expected_opens.min(3)));
    }
    limit(3, 2 * MIB + 1);
    assert_eq!(open_mappings(), 2);
    side.twin.meet();
}

fn a_mapping_in_use_is_never_closed(side: &mut Side) {
    if !side.first {
        let _region = side.share(&pattern(9, MIB));
        let sends = [0, 1, 2].map(|seed| side.peer.send(side.buffer(&pattern(seed, MIB)), 1));
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        return side.twin.meet();
    }
    drop(Worker::builder().idle_gpu_mappings(0, 0).build().unwrap());
    let (theirs, buffers) = (side.open(), [(); 3].map(|()| side.poisoned(MIB)));
    let _kept = side.peer.get_into(side.poisoned(MIB), &theirs, None).wait().unwrap();
    sim::hold_streams(true);
    let receives = buffers.map(|buffer| side.worker.recv(buffer, 1));
    eventually(|| !receives[2].is_finished() && open_mappings() == 4);
    sim::hold_streams(false);
    for (seed, receive) in (0..).zip(receives) {
        assert_bytes(&contents(&receive.wait().unwrap().buffer), &pattern(seed, MIB));
    }
    assert_eq!(open_mappings(), 1, "the open region keeps its own");
    drop(theirs);
    eventually(|| open_mappings() == 0);
    side.twin.meet();
}

fn a_freed_allocations_mapping_is_closed_when_its_address_returns(side: &mut Side) {
    for (seed, size) in [(1, MIB), (2, MIB), (3, 2 * MIB), (4, 100)] {
        if side.first {
            receive(side, seed, size);
            assert_eq!((opens(), open_mappings()), (seed, 1));
            side.twin.meet();
        } else {
            // The buffer is freed only after the other side has counted its mapping.
            let _sent = side.peer.send(side.buffer(&pattern(seed, size)), 1).wait().unwrap();
            side.twin.meet();
        }
    }
}

fn a_revocation_waits_for_the_gpu_and_unmaps(side: &mut Side) {
    if side.first {
        let (theirs, source) = (side.open(), side.buffer(&pattern(1, MIB)));
        sim::hold_streams(true);
        let put = side.peer.put_from(source, &theirs, Some(b"never"));
        eventually(|| open_mappings() == 1);
        side.twin.meet();
        side.twin.meet();
        assert!(!put.is_finished());
        sim::hold_streams(false);
        side.twin.meet();
        assert_eq!(open_mappings(), 0);
        fails(put.wait(), ErrorKind::Revoked);
    } else {
        let region = side.share(&pattern(2, MIB));
        side.twin.meet();
        let revocation = region.revoke();
        assert!(!revocation.wait_timeout(A_WHILE));
        side.twin.meet();
        revocation.wait().unwrap();
        assert!(side.worker.notifications().is_empty());
        side.twin.meet();
    }
}

fn a_revocation_unmaps_at_a_peer_that_only_helped(side: &mut Side) {
    if side.first {
        let (theirs, pool) = (side.open(), side.register(&pattern(2, MIB)));
        assert_eq!(
            side.peer.get(&Batch::new().whole(&pool, &theirs), None).wait().unwrap().path,
            Path::CudaIpc
        );
        side.twin.meet();
        side.twin.meet();
        assert_bytes(&contents(&pool.revoke().wait().unwrap().buffer), &pattern(1, MIB));
        side.twin.meet();
    } else {
        let region = side.worker.register(allocate(Kind::Pool, &pattern(1, MIB)), Access::Read).unwrap();
        side.twin.send(region.key());
        side.twin.meet();
        assert_eq!(open_mappings(), 1);
        side.twin.meet();
        side.twin.meet();
        assert_eq!(open_mappings(), 0);
    }
}

fn a_peers_death_unmaps_its_memory(side: &mut Side) {
    if !side.first {
        let _region = side.share(&pattern(1, MIB));
        let _send = side.peer.send(side.buffer(&pattern(2, MIB)), 1);
        side.twin.await_death();
    }
    let theirs = side.open();
    side.peer.get_into(side.poisoned(MIB), &theirs, None).wait().unwrap();
    receive(side, 2, MIB);
    assert_eq!(open_mappings(), 2);
    side.kill_second();
    eventually(|| open_mappings() == 0);
}

fn a_cancelled_get_finishes_only_when_the_gpu_has(side: &mut Side) {
    let region = side.register(&pattern(1, MIB));
    let (theirs, out) = (side.peer.open(&side.twin.exchange(region.key())).unwrap(), side.poisoned(MIB));
    sim::hold_streams(true);
    let launches = || sim::calls(c"cuEventRecord");
    let (before, get) = (launches(), side.peer.get_into(out, &theirs, Some(b"never")));
    eventually(|| open_mappings() == 1 && launches() > before);
    get.cancel();
    assert!(!get.wait_timeout(A_WHILE));
    sim::hold_streams(false);
    fails(get.wait(), ErrorKind::Cancelled);
    side.twin.meet();
    assert!(side.worker.notifications().is_empty());
}

fn a_failed_open_lets_the_peer_copy_and_is_not_remembered(side: &mut Side) {
    if side.first {
        sim::fail(c"cuIpcOpenMemHandle_v2", status::OUT_OF_MEMORY, 1);
        for attempts in [1, 2] {
            receive(side, 1, MIB);
            assert_eq!(opens(), attempts);
        }
    } else {
        let buffer = Arc::new(side.buffer(&pattern(1, MIB)));
        for _ in 0..2 {
            side.peer.send(buffer.clone(), 1).wait().unwrap();
            assert_eq!(opens(), 1, "this side copies the first time only");
        }
    }
}

fn a_failing_driver_call_fails_one_request(side: &mut Side) {
    let (source, pool) = (side.register(&pattern(1, MIB)), side.register(&pattern(2, MIB)));
    let theirs = side.peer.open(&side.twin.exchange(source.key())).unwrap();
    let batch = Batch::new().blocks(&pool, &[1, 0], &theirs, &[1, 0], MIB as u64 / 2);
    for call in [
        c"cuStreamCreate",
        c"cuMemHostAlloc",
        c"cuMemAlloc_v2",
        c"cuEventCreate",
        c"cuLaunchKernel",
        c"cuEventRecord",
        c"cuEventQuery",
    ] {
        sim::fail(call, status::OUT_OF_MEMORY, 1);
        let failure = side.peer.get(&batch, Some(b"never")).wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Cuda);
        assert_eq!(
            failure.to_string(),
            format!("{} failed with CUDA_ERROR_OUT_OF_MEMORY", call.to_str().unwrap())
        );
    }
    assert_eq!(side.peer.get(&batch, None).wait().unwrap().path, Path::CudaIpc);
    assert_bytes(&peek(&pool, 0), &pattern(1, MIB));
    side.twin.meet();
    assert!(side.worker.notifications().is_empty());
}

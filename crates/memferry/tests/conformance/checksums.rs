//! Checksums of blocks, on every path.

use memferry::{Access, Batch, BlockIds, Checksums, ErrorKind, Path, Span, Worker};
use memferry_testkit::{Case, Gpu, assert_bytes, fletcher64, pattern, sim};

use crate::proxy::Proxy;
use crate::support::{
    Any, KIB, Kind, MIB, POISON, Placement, Scenario, Setup, Side, allocate, assert_says, block, fails, peek,
};

const BLOCK: usize = 96 * KIB + 3;
const BLOCKS: usize = 8;
const THEIR_IDS: [usize; 4] = [5, 0, 7, 2];
const OUR_IDS: [usize; 4] = [1, 6, 3, 0];

const SCENARIOS: [Scenario; 5] = [
    a_transfer_returns_the_checksum_of_each_block_and_span,
    a_byte_that_changed_after_it_was_summed_fails_a_get,
    a_byte_that_changed_after_it_was_summed_fails_a_put,
    the_two_ends_are_compared_where_bytes_are_copied_twice,
    mistakes_move_no_byte,
];

pub(crate) fn cases() -> Vec<Case> {
    use Kind::{Cuda, Heap, Managed, Pinned, Pool, Shared, Vmm};
    use Placement::{Encrypted, Loopback, OneProcess, Processes, Rdma, Sandboxed};

    let on_the_host =
        [Processes, Sandboxed, OneProcess, Loopback, Encrypted, Rdma].map(|placement| (placement, [Heap; 2]));
    let shared = [(Processes, [Heap, Shared]), (Processes, [Shared, Heap])];
    let on_gpus = [
        (Processes, [Cuda, Vmm]),
        (Processes, [Cuda, Pool]),
        (Processes, [Pool, Managed]),
        (Processes, [Pinned, Cuda]),
        (Processes, [Cuda, Shared]),
        (Processes, [Heap, Cuda]),
        (OneProcess, [Pinned, Cuda]),
        (Loopback, [Cuda, Cuda]),
    ];
    let series =
        |gpu, (placement, kinds)| Setup { placement, kinds }.series(gpu, "checksums", SCENARIOS.to_vec());
    let mut cases: Vec<_> =
        on_the_host.into_iter().chain(shared).map(|setup| series(Gpu::Absent, setup)).collect();
    for gpu in [Gpu::Simulated, Gpu::Real] {
        cases.extend(on_gpus.map(|setup| series(gpu, setup)));
        cases.push(Case::new(
            gpu,
            "checksums_follow_a_cache_to_the_host_and_back",
            an_offloaded_cache_is_checked,
        ));
    }
    // A NIC can register the first pair's memory but not the second's, which goes by `rdma-staged`.
    cases.extend([[Cuda, Cuda], [Managed, Managed]].map(|kinds| series(Gpu::Simulated, (Rdma, kinds))));
    let between_gpus = Setup { placement: Processes, kinds: [Cuda; 2] };
    cases.push(between_gpus.case(
        Gpu::Simulated,
        "checksums_take_no_second_launch",
        one_launch_copies_and_sums,
    ));
    cases.extend(Setup::on_the_host(
        &[Loopback],
        &[("checksums_of_a_peer_that_dies_fail", the_peer_dies_before_it_sums)],
    ));
    let flipped =
        Case::new(Gpu::Absent, "checksums_catch_a_byte_flipped_on_the_network", a_byte_flips_on_the_network);
    cases.push(flipped.env("MEMFERRY_TRANSPORTS", "tcp"));
    cases
}

fn checksums_of(bytes: &[u8], ids: &[usize], size: usize) -> Vec<u64> {
    ids.iter().map(|&id| fletcher64(&bytes[block(id, size)])).collect()
}

fn a_transfer_returns_the_checksum_of_each_block_and_span(side: &mut Side) {
    let source = pattern(1, 3 * MIB);
    if !side.first {
        let _region = side.share(&source);
        return side.twin.meet();
    }
    let (theirs, ours, sums) = (side.open(), side.register(&vec![POISON; source.len()]), Checksums::new());
    // Each block is three rows of 5 bytes at the peer, and contiguous here.
    let rows = theirs.view().offset(1).rows(5, 7);
    let of_rows =
        |id: usize| (0..3).flat_map(|row| source[1 + 21 * id + 7 * row..][..5].to_vec()).collect::<Vec<_>>();
    let spans = [(100, 9, 2 * MIB + 1), (0, 0, 0), (64, 0, 32)];
    let batch = Batch::new()
        .blocks(&ours, &[1, 0], rows, &[2, 9], 15)
        .blocks(&ours, &[0; 2], &theirs, &[0; 2], 0)
        .spans(
            &ours,
            &theirs,
            spans.map(|(local, remote, length)| Span { local, remote: remote as u64, length: length as u64 }),
        );
    let mut expected = vec![fletcher64(&of_rows(2)), fletcher64(&of_rows(9)), 0, 0];
    expected.extend(spans.map(|(_, remote, length)| fletcher64(&source[remote..][..length])));

    let done = side.peer.transfer().checksums(&sums).get(&batch, None).wait().unwrap();
    assert_eq!((done.path, sums.values()), (side.path(2 * MIB), expected.clone()));
    assert_bytes(&peek(&ours, 0)[100..][..2 * MIB + 1], &source[9..][..2 * MIB + 1]);
    side.peer.transfer().checksums(&Checksums::expecting(expected)).put(&batch, None).wait().unwrap();

    side.peer
        .transfer()
        .checksums(&sums)
        .get_into(side.poisoned(1001), theirs.view().offset(3), None)
        .wait()
        .unwrap();
    assert_eq!(sums.values(), [fletcher64(&source[3..][..1001])]);
    side.twin.meet();
}

fn a_byte_that_changed_after_it_was_summed_fails_a_get(side: &mut Side) {
    let source = pattern(1, BLOCKS * BLOCK);
    if !side.first {
        let (region, sums) = (side.share(&source), Checksums::new());
        side.worker
            .sum_blocks(&region, &BlockIds::new(&THEIR_IDS), BLOCK as u64, &sums, None)
            .wait()
            .unwrap();
        assert_eq!(sums.values(), checksums_of(&source, &THEIR_IDS, BLOCK));
        side.twin.meet();
        assert_eq!(side.next_notification(), b"intact");
        let last_byte = block(THEIR_IDS[2], BLOCK).end - 1;
        region.write(0, last_byte as u64, &[source[last_byte] ^ 1]).unwrap();
        side.twin.meet();
        return assert_eq!(side.next_notification(), b"over");
    }
    let (theirs, ours) = (side.open(), side.register(&vec![POISON; source.len()]));
    let batch = Batch::new().blocks(&ours, &OUR_IDS, &theirs, &THEIR_IDS, BLOCK as u64);
    let sums = Checksums::expecting(checksums_of(&source, &THEIR_IDS, BLOCK));
    side.twin.meet();
    let done = side.peer.transfer().checksums(&sums).get(&batch, Some(b"intact")).wait().unwrap();
    assert_eq!(done.path, side.path(OUR_IDS.len() * BLOCK));
    side.twin.meet();
    let failure = side.peer.transfer().checksums(&sums).get(&batch, Some(b"changed")).wait().unwrap_err();
    assert_says(&failure.error, ErrorKind::ChecksumMismatch, "index 2 of part 0 (local id 3, remote id 7)");
    assert_eq!(sums.values(), checksums_of(&peek(&ours, 0), &OUR_IDS, BLOCK));
    side.peer.notify(b"over").wait().unwrap();
}

fn a_byte_that_changed_after_it_was_summed_fails_a_put(side: &mut Side) {
    let source = pattern(1, BLOCKS * BLOCK);
    if !side.first {
        let region = side.share(&vec![POISON; source.len()]);
        assert_eq!(side.next_notification(), b"over");
        return assert!(!region.signalled(0).is_finished());
    }
    let (theirs, ours) = (side.open(), side.register(&source));
    let batch = Batch::new().blocks(&ours, &OUR_IDS, &theirs, &THEIR_IDS, BLOCK as u64);
    let sums = Checksums::expecting(checksums_of(&source, &OUR_IDS, BLOCK));
    ours.write(0, 0, &[source[0] ^ 0x80]).unwrap();
    let failure = side
        .peer
        .transfer()
        .checksums(&sums)
        .then_signal(0)
        .put(&batch, Some(b"changed"))
        .wait()
        .unwrap_err();
    assert_says(&failure.error, ErrorKind::ChecksumMismatch, "this is number 3");
    side.peer.notify(b"over").wait().unwrap();
}

/// Two blocks go to one place, so the destination cannot hold what both sources have.
fn the_two_ends_are_compared_where_bytes_are_copied_twice(side: &mut Side) {
    if ![Path::Staged, Path::GpuStaged, Path::Tcp, Path::RdmaStaged].contains(&side.path(4 * BLOCK)) {
        return;
    }
    if !side.first {
        let _region = side.share(&pattern(1, BLOCKS * BLOCK));
        return side.twin.meet();
    }
    let (theirs, ours) = (side.open(), side.register(&pattern(2, BLOCKS * BLOCK)));
    let transfer = side.peer.transfer().checksums(&Checksums::new());
    let batch = |our_ids, their_ids| Batch::new().blocks(&ours, our_ids, &theirs, their_ids, BLOCK as u64);
    for request in [
        transfer.clone().get(&batch(&[0, 1, 2, 2], &[0, 1, 2, 3]), None),
        transfer.put(&batch(&[4, 5, 6, 7], &[4, 5, 6, 6]), None),
    ] {
        assert_says(&request.wait().unwrap_err().error, ErrorKind::ChecksumMismatch, "its source has");
    }
    side.twin.meet();
}

fn mistakes_move_no_byte(side: &mut Side) {
    if !side.first {
        let region = side.share(&[POISON; 64]);
        let write_only = region.lease(Access::Write).unwrap();
        side.twin.send(write_only.key());
        side.twin.meet();
        return assert_bytes(&peek(&region, 0), &[POISON; 64]);
    }
    let (theirs, write_only) = (side.open(), side.open());
    let put = |to, sums| {
        side.peer.transfer().checksums(&sums).put_from(side.buffer(&[1; 64]), to, None).wait().unwrap_err()
    };
    assert_says(
        &put(&theirs, Checksums::expecting([1, 2])).error,
        ErrorKind::InvalidArgument,
        "the list of checksums has 2",
    );
    assert_says(&put(&write_only, Checksums::new()).error, ErrorKind::AccessDenied, "the right to read");
    let ours = side.register(&[0; 8]);
    let endless = ours.view().rows(1, 0);
    let sum = side.worker.sum_blocks(endless, &BlockIds::new(&[0]), 1 << 29, &Checksums::new(), None);
    assert_says(&sum.wait().unwrap_err().error, ErrorKind::InvalidArgument, "2^28 contiguous pieces");
    side.twin.meet();
}

fn an_offloaded_cache_is_checked() {
    const LAYERS: usize = 3;
    let worker = Worker::new().unwrap();
    let layer = |index: usize| pattern(index as u64, BLOCKS * BLOCK);
    let register = |kind| {
        let layers: Vec<Any> = (0..LAYERS).map(|index| allocate(kind, &layer(index))).collect();
        worker.register_all(layers, Access::Read).unwrap()
    };
    let (cache, sums, size) = (register(Kind::Cuda), Checksums::new(), BLOCK as u64);
    let expected: Vec<_> =
        (0..LAYERS).flat_map(|index| checksums_of(&layer(index), &OUR_IDS, BLOCK)).collect();
    worker.sum_blocks(cache.view().every_part(), &BlockIds::new(&OUR_IDS), size, &sums, None).wait().unwrap();
    assert_eq!(sums.values(), expected);

    for kind in [Kind::Pinned, Kind::Heap] {
        let pool = register(kind);
        let [cache, layers] = [&cache, &pool].map(|region| region.view().every_part());
        let sums = Checksums::new();
        worker
            .copy_with_checksums(&Batch::new().blocks(cache, &OUR_IDS, layers, &THEIR_IDS, size), &sums, None)
            .wait()
            .unwrap();
        assert_eq!(sums.values(), expected);

        let reload = Batch::new().blocks(layers, &THEIR_IDS, cache, &[2, 4, 5, 7], size);
        let sums = Checksums::expecting(sums.values());
        worker.copy_with_checksums(&reload, &sums, None).wait().unwrap();
        pool.write(1, block(THEIR_IDS[0], BLOCK).start as u64, b"reused").unwrap();
        let failure = worker.copy_with_checksums(&reload, &sums, None).wait().unwrap_err();
        assert_says(&failure.error, ErrorKind::ChecksumMismatch, "the block at index 0 of part 1");
    }
}

fn one_launch_copies_and_sums(side: &mut Side) {
    let region = side.share(&pattern(1, BLOCKS * BLOCK));
    let batch = Batch::new().blocks(&region, &OUR_IDS, &side.open(), &THEIR_IDS, BLOCK as u64);
    if side.first {
        side.peer.transfer().checksums(&Checksums::new()).get(&batch, None).wait().unwrap();
    }
    side.twin.meet();
    assert_eq!(sim::calls(c"cuLaunchKernel"), u64::from(side.first));
}

fn the_peer_dies_before_it_sums(side: &mut Side) {
    if !side.first {
        let _region = side.share(&vec![1; 64 * MIB]);
        side.twin.await_death();
    }
    let (theirs, ours) = (side.open(), side.register(&vec![POISON; 64 * MIB]));
    let transfer = side.peer.transfer().checksums(&Checksums::new());
    let gets: Vec<_> =
        (0..8).map(|_| transfer.clone().get(&Batch::new().whole(&ours, &theirs), None)).collect();
    assert!(gets[0].wait_timeout(std::time::Duration::MAX));
    side.kill_second();
    fails(gets.into_iter().next_back().unwrap().wait(), ErrorKind::PeerLost);
    ours.revoke().wait().unwrap();
}

fn a_byte_flips_on_the_network() {
    const SIZE: usize = 128 * KIB;
    let (client, server) = (Worker::new().unwrap(), Worker::new().unwrap());
    let listener = server.listen("127.0.0.1:0").unwrap();
    let proxy = Proxy::to(listener.local_address());
    let peer = client.connect(proxy.address.to_string()).unwrap();
    let region = server.register(vec![POISON; SIZE], Access::ReadWrite).unwrap();
    let theirs = peer.open(region.key()).unwrap();
    let put = || peer.transfer().checksums(&Checksums::new()).put_from(vec![7u8; SIZE], &theirs, None).wait();
    put().unwrap();

    let mut has_flipped = false;
    proxy.tamper(move |_, bytes| {
        if let Some(payload) = bytes.windows(64).position(|window| window == [7; 64]).filter(|_| !has_flipped)
        {
            bytes[payload + 32] ^= 1;
            has_flipped = true;
        }
    });
    assert_says(&put().unwrap_err().error, ErrorKind::ChecksumMismatch, "its source has");
    put().unwrap();
}

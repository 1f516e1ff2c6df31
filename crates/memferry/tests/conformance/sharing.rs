//! Copies of heap memory of which an idle peer makes a part, and receives that take a message straight from its ring.

use std::time::{Duration, Instant};

use memferry::{Batch, Filter, Path, Request, Slice, Span, Worker};
use memferry_testkit::{Case, assert_bytes, pattern};

use crate::support::{A_WHILE, KIB, MIB, POISON, Placement, Scenario, Setup, Side, Warnings, peek, raw};

const PAGE: usize = 4096;
const DONE: u64 = 99;

memferry_testkit::cases![
    Scenario,
    a_message_is_whole_at_any_pair_of_page_offsets,
    a_shared_batch_lands_whole_and_counts_once,
    a_stopped_peer_holds_up_no_get,
    one_busy_sender_does_not_starve_another,
    a_dropped_worker_leaves_no_peer_writing,
];

pub(crate) fn cases() -> Vec<Case> {
    Setup::on_the_host(&[Placement::Processes], CASES)
}

/// These bytes, so far into a page, with poison around them.
fn at_offset(bytes: &[u8], offset: usize) -> (Slice<Vec<u8>>, usize) {
    let mut whole = vec![POISON; bytes.len() + 3 * PAGE];
    let start = whole.as_ptr().align_offset(PAGE) + PAGE + offset;
    whole[start..start + bytes.len()].copy_from_slice(bytes);
    (Slice::new(whole, start..start + bytes.len()).unwrap(), start)
}

fn a_message_is_whole_at_any_pair_of_page_offsets(side: &mut Side) {
    let sizes = [7, 8, 16, 17, 2 * KIB, 12 * KIB + 1, 32 * KIB, 48 * KIB + 1, 300 * KIB + 7, 3 * MIB + 1];
    for (size, [from, to]) in
        sizes.into_iter().flat_map(|size| [[0, 0], [0, 1], [5, 36], [4090, 3], [16, 0]].map(|it| (size, it)))
    {
        let bytes = pattern(size as u64 + to as u64, size);
        if side.first {
            let (buffer, start) = at_offset(&vec![POISON; size], to);
            let whole = side.worker.recv(buffer, 1).wait().unwrap().buffer.into_inner();
            assert_bytes(&whole[start..start + size], &bytes);
            assert!(whole[..start].iter().chain(&whole[start + size..]).all(|&byte| byte == POISON));
        } else {
            side.peer.send(at_offset(&bytes, from).0, 1).wait().unwrap();
        }
    }
}

fn a_shared_batch_lands_whole_and_counts_once(side: &mut Side) {
    // Smaller blocks would be staged.
    const BLOCK: usize = 8 * KIB + 8;
    const SIZE: usize = 251 * BLOCK;
    if !side.first {
        let _region = side.share(&pattern(0, SIZE));
        let done = side.worker.recv(Vec::<u8>::new(), DONE);
        while !done.is_finished() {}
        return;
    }
    let (theirs, ours) = (side.open(), side.register(&pattern(1, SIZE)));
    let (ids, reversed): (Vec<_>, Vec<_>) = (0..251).zip((0..251).rev()).unzip();
    let span = |(from, to): (usize, usize)| Span {
        local: from as u64,
        remote: from as u64,
        length: (to - from) as u64,
    };
    let spans =
        |cuts: &[usize]| Batch::new().spans(&ours, &theirs, cuts.windows(2).map(|it| span((it[0], it[1]))));
    let batches = [
        Batch::new().blocks(&ours, &ids, &theirs, &reversed, BLOCK as u64),
        spans(&[0, 0, 5, 70_000, 70_000, 900_000, SIZE]),
        spans(&[0, SIZE - 1, SIZE]),
        spans(&[0, 9]).spans(&ours, &theirs, [span((9, SIZE / 2))]).spans(
            &ours,
            &theirs,
            [span((SIZE / 2, SIZE))],
        ),
    ];
    for (seed, batch) in (2..42).zip(batches.iter().cycle()) {
        ours.write(0, 0, &pattern(seed, SIZE)).unwrap();
        side.peer.put(batch, None).wait().unwrap();
        ours.write(0, 0, &vec![POISON; SIZE]).unwrap();
        assert_eq!(side.peer.get(batch, None).wait().unwrap().path, Path::ProcessVm);
        assert_bytes(&peek(&ours, 0), &pattern(seed, SIZE));
    }
    let counters = side.peer.counters().into_iter().find(|it| it.path == Path::ProcessVm).unwrap();
    for tally in [counters.sent, counters.received] {
        assert_eq!((tally.transfers, tally.bytes), (40, 40 * SIZE as u64));
    }

    // The peer claims a share only if it has a processor at that moment, so each kind of batch goes on until it has.
    let (log, began) = (Warnings::capture_from(tracing::Level::TRACE), Instant::now());
    let mut seeds = 42..;
    for batch in [&batches[0], &batches[1], &batches[3]] {
        let mut is_shared = [false; 2];
        while is_shared != [true; 2] {
            assert!(began.elapsed() < Duration::from_secs(60), "shared (put, get): {is_shared:?}");
            let bytes = pattern(seeds.next().unwrap(), SIZE);
            let mut copy = |index: usize, start: &dyn Fn() -> Request| {
                let shares = log.count("made its share of a copy");
                start().wait().unwrap();
                is_shared[index] |= log.count("made its share of a copy") > shares;
            };
            ours.write(0, 0, &bytes).unwrap();
            copy(0, &|| side.peer.put(batch, None));
            ours.write(0, 0, &vec![POISON; SIZE]).unwrap();
            copy(1, &|| side.peer.get(batch, None));
            assert_bytes(&peek(&ours, 0), &bytes);
        }
    }
    side.peer.send(&b""[..], DONE).wait().unwrap();
}

/// Neither the first invitation nor all the others would fit its ring.
fn a_stopped_peer_holds_up_no_get(side: &mut Side) {
    const SIZE: usize = 64 * KIB;
    if !side.first {
        let _region = side.share(&pattern(0, SIZE));
        side.twin.meet();
        assert_eq!(side.next_notification(), b"there is room");
        while side.worker.progress() {}
        side.peer.send(&b""[..], DONE).wait().unwrap();
        return side.twin.meet();
    }
    let (theirs, ours) = (side.open(), side.register(&vec![POISON; SIZE]));
    let batch = Batch::new().whole(&ours, &theirs);
    side.peer.put(&Batch::new().spans(&ours, &theirs, []), None).wait().unwrap();
    side.twin.stop();
    // Small blocks come with no invitation, so the second of these has large ones, which overlap.
    for size in [1, 8 * KIB + 1] {
        let ids: Vec<_> = (0..100_000).map(|id| id % (SIZE + 1 - size)).collect();
        let (near, far) = (ours.view().block_stride(1), theirs.view().block_stride(1));
        side.peer.get(&Batch::new().blocks(near, &ids, far, &ids, size as u64), None).wait().unwrap();
    }
    (0..5000).for_each(|_| _ = side.peer.get(&batch, None).wait().unwrap());
    assert_bytes(&peek(&ours, 0), &pattern(0, SIZE));
    side.peer.notify(b"there is room").wait().unwrap();

    // The invitations that it finds now have all been taken back.
    ours.write(0, 0, &vec![POISON; SIZE]).unwrap();
    side.twin.resume();
    side.twin.meet();
    side.worker.recv(Vec::<u8>::new(), DONE).wait().unwrap();
    assert_bytes(&peek(&ours, 0), &vec![POISON; SIZE]);
    side.twin.meet();
}

fn one_busy_sender_does_not_starve_another(side: &mut Side) {
    const COUNT: u64 = 1000;
    let address = side.twin.exchange(side.worker.address());
    if !side.first {
        let other = Worker::new().unwrap();
        let quiet = other.connect(address).unwrap();
        quiet.flush().wait().unwrap();
        side.twin.meet();
        side.peer.send(vec![0u64], 1).wait().unwrap();
        side.twin.meet();
        (1..COUNT).for_each(|count| drop(side.peer.send(vec![count], 1).wait().unwrap()));
        quiet.send(vec![u64::MAX], 1).wait().unwrap();
        side.twin.meet();
        return side.twin.meet();
    }
    let receive = || side.worker.recv(vec![0u64], Filter::tag(1));
    let first = receive();
    side.twin.meet();
    first.wait().unwrap();
    side.twin.meet();
    side.twin.meet();
    let turn = (1..=COUNT).find(|&expected| receive().wait().unwrap().buffer != [expected]).unwrap();
    assert!(turn < 200, "the other sender's message came as number {turn}");
    side.twin.meet();
}

/// Whether the peer is stopped within its share is up to chance, so they try until the worker has had to wait for it.
fn a_dropped_worker_leaves_no_peer_writing(side: &mut Side) {
    const SIZE: usize = 64 * MIB;
    let (source, mut destination) = (std::sync::Arc::new(vec![1u8; SIZE]), vec![0u8; SIZE]);
    let warnings = Warnings::capture();
    for attempt in 0.. {
        let has_waited = warnings.count("dropping a worker waits for a peer") > 0;
        let is_over = side.twin.exchange(&[has_waited.into()]) == [1] || has_waited;
        if is_over && attempt >= 2 {
            break;
        }
        assert!(attempt < 30, "the peer was never stopped within a share");
        side.reconnect(Worker::builder());
        if !side.first {
            let _ = side.peer.send(source.clone(), 1).wait();
            continue;
        }
        destination.fill(0);
        let receive = side.worker.recv(raw(destination.as_mut_ptr() as u64, SIZE), 1);
        // SAFETY: the byte is within the buffer. It is the peer's share that writes it.
        while unsafe { destination.as_ptr().add(SIZE / 2).read_volatile() } == 0 && !receive.is_finished() {}
        side.twin.stop();
        let worker = std::mem::replace(&mut side.worker, Worker::new().unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                drop((receive, worker));
                destination.fill(POISON);
            });
            std::thread::sleep(Duration::from_millis(1300));
            side.twin.resume();
        });
        std::thread::sleep(A_WHILE);
        assert!(destination.iter().all(|&byte| byte == POISON));
    }
}

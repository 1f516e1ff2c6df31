//! Short messages that share a launch or a copier, and lists of ids that the GPU fetches.

use memferry::{Batch, Path, Worker};
use memferry_testkit::{assert_bytes, pattern, sim};

use crate::support::{KIB, POISON, Scenario, Side, block, contents, peek, raw};

memferry_testkit::cases![
    Scenario,
    a_burst_of_short_messages_lands_whole,
    one_side_of_a_ping_pong_makes_more_of_the_copies,
    a_stopped_copier_holds_up_no_message,
    long_lists_of_ids_stay_apart,
];

fn a_burst_of_short_messages_lands_whole(side: &mut Side) {
    const COUNT: usize = 2000;
    const ROOM: usize = 9 * KIB;
    // Of every alignment, and of up to three tiles. The receiver's lie one byte further on.
    let place = |index: usize| (index * ROOM + index % 17, 1 + index * 37 % (ROOM - 32));
    let (bytes, mut expected) = (pattern(1, COUNT * ROOM), vec![POISON; COUNT * ROOM]);
    let buffer = if side.first { side.buffer(&expected) } else { side.buffer(&bytes) };
    let base = buffer.memory().as_ptr() as u64;
    if !side.first {
        let sends: Vec<_> = (0..COUNT)
            .map(place)
            .map(|(at, length)| side.peer.send(raw(base + at as u64, length), 1))
            .collect();
        side.peer.flush().wait().unwrap();
        side.twin.meet();
        return sends.into_iter().for_each(|send| assert_eq!(send.wait().unwrap().path, Path::CudaIpc));
    }
    side.twin.meet();
    let launches = sim::is_active().then(|| sim::calls(c"cuLaunchKernel"));
    let receive = |index| side.worker.recv(raw(base + (place(index).0 + index % 2) as u64, ROOM - 32), 1);
    for (index, receive) in (0..COUNT).map(receive).collect::<Vec<_>>().into_iter().enumerate() {
        let (at, length) = place(index);
        assert_eq!(receive.wait().unwrap().length, length as u64);
        expected[at + index % 2..][..length].copy_from_slice(&bytes[at..][..length]);
    }
    assert_bytes(&contents(&buffer), &expected);
    assert!(launches.is_none_or(|before| sim::calls(c"cuLaunchKernel") > before));
}

/// Each round sends back what the last one brought, so a byte that goes wrong stays wrong.
fn play(side: &Side, rounds: usize) {
    const SIZE: usize = 4 * KIB + 1;
    let mut buffers = [side.buffer(&pattern(u64::from(side.first), SIZE)), side.poisoned(SIZE)];
    for _ in 0..rounds {
        let [ours, spare] = buffers;
        buffers = if side.first {
            let ours = side.peer.send(ours, 1).wait().unwrap().buffer;
            [side.worker.recv(spare, 1).wait().unwrap().buffer, ours]
        } else {
            let got = side.worker.recv(spare, 1).wait().unwrap().buffer;
            [side.peer.send(got, 1).wait().unwrap().buffer, ours]
        };
    }
    assert_bytes(&contents(&buffers[0]), &pattern(1, SIZE));
}

/// A busy machine may make the copier late, so they play until it has been in time.
fn one_side_of_a_ping_pong_makes_more_of_the_copies(side: &mut Side) {
    let copies = || if sim::is_active() { sim::calls(c"cuMemcpyAsync") } else { 0 };
    loop {
        let before = copies();
        play(side, 100);
        let ours = (copies() - before).to_le_bytes();
        if side.twin.exchange(&ours) != ours || !sim::is_active() {
            break;
        }
    }
}

/// Which of two workers gives way is drawn with their ids.
fn a_stopped_copier_holds_up_no_message(side: &mut Side) {
    for seed in 0..8 {
        side.reconnect(Worker::builder());
        let [ours, theirs] = [side.buffer(&pattern(seed, KIB)), side.poisoned(KIB)];
        if !side.first {
            let send = side.peer.send(ours, 2);
            side.worker.recv(theirs, 1).wait().unwrap();
            send.wait().unwrap();
            continue;
        }
        let ours = side.peer.send(ours, 1).wait().unwrap().buffer;
        side.twin.stop();
        let got = side.worker.recv(theirs, 2).wait().unwrap();
        side.twin.resume();
        assert_bytes(&contents(&got.buffer), &contents(&ours));
    }
}

/// More are alive at once than have pinned memory.
fn long_lists_of_ids_stay_apart(side: &mut Side) {
    const COUNT: usize = 33_000;
    const SIZE: usize = 8;
    let bytes = pattern(0, COUNT * SIZE);
    if !side.first {
        let _region = side.share(&bytes);
        return side.twin.meet();
    }
    let (theirs, ours) = (side.open(), side.register(&vec![POISON; COUNT * SIZE]));
    let turned = |by: usize| (0..COUNT).map(|id| (id + by) % COUNT).collect::<Vec<_>>();
    for round in 0..2 {
        let batch =
            |by| Batch::new().blocks(&ours, &turned(round), &theirs, &turned(round + by), SIZE as u64);
        for (by, batch) in (0..5).map(batch).collect::<Vec<_>>().into_iter().enumerate() {
            side.peer.get(&batch, None).wait().unwrap();
            let expected: Vec<_> =
                turned(by).into_iter().flat_map(|id| &bytes[block(id, SIZE)]).copied().collect();
            assert_bytes(&peek(&ours, 0), &expected);
        }
    }
    side.twin.meet();
}

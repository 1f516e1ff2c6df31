//! Byte streams.

use memferry::ErrorKind;
use memferry_testkit::{assert_bytes, pattern};

use crate::support::{A_WHILE, KIB, MIB, POISON, Scenario, Side, contents, eventually, fails};

memferry_testkit::cases![
    Scenario,
    bytes_keep_their_order_however_writes_and_reads_are_cut,
    a_read_takes_whole_items_of_what_has_arrived,
    a_cancelled_read_loses_nothing,
];

/// Those that hold for host memory alone.
pub(crate) const ON_THE_HOST: &[(&str, Scenario)] = &[
    ("both_sides_may_write_before_they_read", both_sides_may_write_before_they_read),
    ("what_was_written_is_read_after_the_close", what_was_written_is_read_after_the_close),
    ("a_read_fails_when_the_writer_dies", a_read_fails_when_the_writer_dies),
];

/// Seeded lengths of every scale, which add up to `total`.
fn cuts(seed: u64, mut total: usize) -> Vec<usize> {
    let (mut random, mut lengths) = (fastrand::Rng::with_seed(seed), Vec::new());
    while total > 0 {
        let scale = [10, 5 * KIB, 300 * KIB][random.usize(..3)];
        lengths.push(random.usize(..scale).min(total));
        total -= lengths[lengths.len() - 1];
    }
    lengths
}

fn bytes_keep_their_order_however_writes_and_reads_are_cut(side: &mut Side) {
    let whole = pattern(1, MIB);
    for reads_come_first in [true, false] {
        if side.first == reads_come_first {
            let requests = start(side, &whole);
            side.twin.meet();
            finish(side, requests, &whole);
        } else {
            side.twin.meet();
            finish(side, start(side, &whole), &whole);
        }
    }

    type Requests = Vec<memferry::Request<memferry::Done<crate::support::Any>>>;

    fn start(side: &Side, mut rest: &[u8]) -> Requests {
        let start_one = |length| match side.first {
            true => side.peer.read_exact(side.poisoned(length)),
            false => side.peer.write(side.buffer(rest.split_off(..length).unwrap())),
        };
        cuts(side.first.into(), MIB).into_iter().map(start_one).collect()
    }

    fn finish(side: &Side, requests: Requests, whole: &[u8]) {
        let bytes: Vec<_> =
            requests.into_iter().flat_map(|request| contents(&request.wait().unwrap().buffer)).collect();
        assert_bytes(&bytes, whole);
        side.twin.meet();
    }
}

fn a_read_takes_whole_items_of_what_has_arrived(side: &mut Side) {
    if !side.first {
        let write = side.peer.write(side.buffer(b"0123456789"));
        side.twin.meet();
        side.peer.write(side.buffer(b"abc")).wait().unwrap();
        return drop(write.wait().unwrap());
    }
    eventually(|| !side.worker.progress() && side.peer.readable() == 10);
    fails(side.peer.read_items(side.poisoned(10), 4).wait(), ErrorKind::InvalidArgument);
    let got = side.peer.read_items(side.poisoned(12), 4).wait().unwrap();
    assert_eq!((got.length, contents(&got.buffer)), (8, [&b"01234567"[..], &[POISON; 4]].concat()));
    let short_of_an_item = side.peer.read_items(side.poisoned(12), 4);
    assert!(!short_of_an_item.wait_timeout(A_WHILE));
    side.twin.meet();
    let got = short_of_an_item.wait().unwrap();
    assert_eq!(&contents(&got.buffer)[..got.length as usize], b"89ab");
    let got = side.peer.read(side.poisoned(12)).wait().unwrap();
    assert_eq!(&contents(&got.buffer)[..got.length as usize], b"c");
}

fn a_cancelled_read_loses_nothing(side: &mut Side) {
    if !side.first {
        side.twin.meet();
        side.peer.write(side.buffer(b"first")).wait().unwrap();
        side.twin.meet();
        return drop(side.peer.write(side.buffer(b"second")).wait().unwrap());
    }
    let untouched = side.peer.read(side.poisoned(9));
    untouched.cancel();
    fails(untouched.wait(), ErrorKind::Cancelled);
    drop(side.peer.read(side.poisoned(9)));
    side.twin.meet();
    eventually(|| !side.worker.progress() && side.peer.readable() > 0);
    let begun = side.peer.read_exact(side.poisoned(9));
    begun.cancel();
    let got = begun.wait().unwrap();
    assert_eq!(&contents(&got.buffer)[..got.length as usize], b"first");
    side.twin.meet();
    assert_eq!(contents(&side.peer.read_exact(side.poisoned(6)).wait().unwrap().buffer), b"second");
}

fn both_sides_may_write_before_they_read(side: &mut Side) {
    let [ours, theirs] = [side.first, !side.first].map(|first| pattern(first.into(), 8 * MIB));
    side.peer.write(ours).wait().unwrap();
    side.twin.meet();
    assert_bytes(&side.peer.read_exact(vec![0u8; 8 * MIB]).wait().unwrap().buffer, &theirs);
}

fn what_was_written_is_read_after_the_close(side: &mut Side) {
    if !side.first {
        for piece in pattern(1, MIB + 9).chunks(MIB) {
            side.peer.write(piece.to_vec()).wait().unwrap();
        }
        side.peer.close().wait().unwrap();
        return side.twin.meet();
    }
    side.twin.meet();
    assert_bytes(&side.peer.read_exact(vec![0u8; MIB + 9]).wait().unwrap().buffer, &pattern(1, MIB + 9));
    fails(side.peer.read(vec![0u8; 1]).wait(), ErrorKind::Closed);
}

fn a_read_fails_when_the_writer_dies(side: &mut Side) {
    let read = side.peer.read_exact(vec![0u8; 10]);
    side.peer.write(vec![1u8; 5]).wait().unwrap();
    side.twin.meet();
    side.kill_second();
    fails(read.wait(), ErrorKind::PeerLost);
    fails(side.peer.read(vec![0u8; 1]).wait(), ErrorKind::PeerLost);
}

//! Atomics.

use memferry::{Access, Atomic, ErrorKind};

use crate::support::{Scenario, Side, contents, fails};

memferry_testkit::cases![
    Scenario,
    every_atomic_gives_the_previous_word_and_spares_its_neighbours,
    no_update_is_lost_between_the_owner_and_a_peer,
    an_atomic_keeps_to_fences,
    a_misplaced_or_forbidden_atomic_changes_nothing,
];

fn every_atomic_gives_the_previous_word_and_spares_its_neighbours(side: &mut Side) {
    if !side.first {
        let region = side.share(&[0xff; 24]);
        side.twin.meet();
        let expected =
            [&[0xff; 4][..], &9u32.to_le_bytes(), &(1u64 << 40).to_le_bytes(), &[0xff; 8]].concat();
        return assert_eq!(contents(&region.revoke().wait().unwrap().buffer), expected);
    }
    let theirs = side.open();
    for (atomic, previous) in [
        (Atomic::Add(13), u32::MAX),
        (Atomic::And(0b0110), 12),
        (Atomic::Or(0b0101), 4),
        (Atomic::Xor(0b0011), 5),
        (Atomic::Swap(7), 6),
        (Atomic::CompareSwap { expected: 6, new: 8 }, 7),
        (Atomic::CompareSwap { expected: 7, new: 9 }, 7),
    ] {
        assert_eq!(side.peer.atomic(theirs.view().offset(4), atomic).wait().unwrap().previous, previous);
    }
    for (atomic, previous) in [
        (Atomic::Add(1 << 32), u64::MAX),
        (Atomic::CompareSwap { expected: u64::MAX, new: 0 }, (1 << 32) - 1),
        (Atomic::Swap(1 << 40), (1 << 32) - 1),
    ] {
        assert_eq!(side.peer.atomic(theirs.view().offset(8), atomic).wait().unwrap().previous, previous);
    }
    side.twin.meet();
}

fn no_update_is_lost_between_the_owner_and_a_peer(side: &mut Side) {
    const EACH: u64 = 300;
    let region = (!side.first).then(|| side.share(&[0; 8]));
    let (peer, counter) = match &region {
        None => (side.peer.clone(), side.open()),
        Some(region) => {
            let itself = side.worker.connect(side.worker.address()).unwrap();
            (itself.clone(), itself.open(region.key()).unwrap())
        }
    };
    side.twin.meet();
    let adds: Vec<_> = (0..EACH).map(|_| peer.atomic(&counter, Atomic::Add(1u64))).collect();
    let ours: u64 = adds.into_iter().map(|add| add.wait().unwrap().previous).sum();
    let theirs = u64::from_le_bytes(side.twin.exchange(&ours.to_le_bytes()).try_into().unwrap());
    assert_eq!(ours + theirs, (0..2 * EACH).sum());
}

fn an_atomic_keeps_to_fences(side: &mut Side) {
    const WORDS: usize = 1 << 18;
    if !side.first {
        let _region = side.share(&vec![0; 8 * WORDS]);
        return side.twin.meet();
    }
    let theirs = side.open();
    let put = side.peer.put_from(side.buffer(&5u64.to_le_bytes().repeat(WORDS)), &theirs, None);
    side.peer.fence().unwrap();
    let add = side.peer.atomic(theirs.view().offset(8 * (WORDS as u64 - 1)), Atomic::Add(1u64));
    side.peer.flush().wait().unwrap();
    assert!(put.peek() && add.peek());
    assert_eq!(add.wait().unwrap().previous, 5);
    side.twin.meet();
}

fn a_misplaced_or_forbidden_atomic_changes_nothing(side: &mut Side) {
    if !side.first {
        let region = side.share(&[1; 20]);
        let leases = [Access::Read, Access::Write].map(|access| region.lease(access).unwrap());
        leases.iter().for_each(|lease| side.twin.send(lease.key()));
        side.twin.meet();
        assert_eq!(contents(&region.revoke().wait().unwrap().buffer), [1; 20]);
        return side.twin.meet();
    }
    let [theirs, read_only, write_only] = [(); 3].map(|()| side.open());
    let add = |view| side.peer.atomic(view, Atomic::Add(1u64)).wait();
    fails(add(theirs.view().offset(4)), ErrorKind::InvalidArgument);
    fails(add(theirs.view().block_stride(8)), ErrorKind::InvalidArgument);
    fails(add(theirs.view().offset(16)), ErrorKind::OutOfBounds);
    fails(add(theirs.view().offset(u64::MAX - 7)), ErrorKind::OutOfBounds);
    fails(add(read_only.view()), ErrorKind::AccessDenied);
    fails(add(write_only.view()), ErrorKind::AccessDenied);
    side.twin.meet();
    side.twin.meet();
    fails(add(theirs.view()), ErrorKind::Revoked);
}

//! A second process that dies, stops or hangs up.

use memferry::{Batch, ErrorKind, Event, Filter};
use memferry_testkit::{assert_bytes, pattern};

use crate::support::{A_WHILE, MIB, POISON, Scenario, Side, contents, eventually, fails, peek};

memferry_testkit::cases![
    Scenario,
    a_death_fails_what_waits_on_the_peer,
    a_death_in_mid_transfer_ends_every_request,
    a_stopped_peer_holds_up_a_revocation_until_it_resumes,
    closing_fails_both_sides_and_a_new_connection_works,
];

fn a_death_fails_what_waits_on_the_peer(side: &mut Side) {
    if !side.first {
        let (_region, theirs) = (side.share(&pattern(1, MIB)), side.open());
        side.peer.get_into(side.poisoned(MIB), &theirs, None).wait().unwrap();
        side.peer.send(b"last words".to_vec(), 1).wait().unwrap();
        let _never_received = side.peer.send(side.buffer(&pattern(1, MIB)), 2);
        // Over a network, the offer could otherwise still be on its way when this process is stopped.
        side.peer.flush().wait().unwrap();
        side.twin.meet();
        side.twin.await_death();
    }
    let (key, region) = (side.twin.recv(), side.share(&pattern(2, MIB)));
    side.twin.meet();
    side.twin.stop();
    let theirs = side.peer.open(&key).unwrap();
    let get = side.peer.get_into(side.poisoned(MIB), &theirs, None);
    let send = side.peer.send(side.buffer(&pattern(3, MIB)), 1);
    let (named, any) = (
        side.worker.recv(side.poisoned(8), Filter::tag(3).peer(&side.peer)),
        side.worker.recv(side.poisoned(8), 3),
    );
    let (flush, revocation, claimed) = (side.peer.flush(), region.revoke(), side.worker.claim(2).unwrap());
    assert!(!get.wait_timeout(A_WHILE) && !send.is_finished() && !revocation.is_finished());
    side.kill_second();

    assert_bytes(&contents(&fails(get.wait(), ErrorKind::PeerLost)), &vec![POISON; MIB]);
    assert_bytes(&contents(&fails(send.wait(), ErrorKind::PeerLost)), &pattern(3, MIB));
    fails(named.wait(), ErrorKind::PeerLost);
    fails(flush.wait(), ErrorKind::PeerLost);
    fails(claimed.recv(side.poisoned(MIB)).wait(), ErrorKind::PeerLost);
    fails(side.peer.send(vec![0u8], 1).wait(), ErrorKind::PeerLost);
    assert_bytes(&contents(&revocation.wait().unwrap().buffer), &pattern(2, MIB));
    assert!(!any.is_finished(), "another peer could still send it");

    let last = side.worker.recv(side.poisoned(10), Filter::tag(1).peer(&side.peer)).wait().unwrap();
    assert_eq!(contents(&last.buffer), b"last words");
    fails(side.worker.recv(side.poisoned(10), Filter::tag(1).peer(&side.peer)).wait(), ErrorKind::PeerLost);
    let mut events = Vec::new();
    eventually(|| {
        events.extend(side.worker.events());
        events.len() > 1
    });
    let is_as_expected = matches!(&events[..], [Event::Joined(joined), Event::Left(left, why)]
        if *joined == side.peer && *left == side.peer && why.kind() == ErrorKind::PeerLost);
    assert!(is_as_expected, "{events:?}");
}

fn a_death_in_mid_transfer_ends_every_request(side: &mut Side) {
    const SIZE: usize = 4 * MIB;
    if !side.first {
        let _region = side.share(&pattern(1, SIZE));
        side.twin.await_death();
    }
    let (theirs, pool) = (side.open(), side.register(&vec![POISON; SIZE]));
    let batch = Batch::new().whole(&pool, &theirs);
    assert_eq!(side.peer.get(&batch, None).wait().unwrap().path, side.path(SIZE));
    let requests: Vec<_> =
        (0..20).flat_map(|_| [side.peer.get(&batch, None), side.peer.put(&batch, None)]).collect();
    side.kill_second();
    for failure in requests.into_iter().filter_map(|request| request.wait().err()) {
        assert_eq!(failure.kind(), ErrorKind::PeerLost, "{failure}");
    }
    assert_bytes(&contents(&pool.revoke().wait().unwrap().buffer), &pattern(1, SIZE));
}

fn a_stopped_peer_holds_up_a_revocation_until_it_resumes(side: &mut Side) {
    if side.first {
        let region = side.share(&pattern(1, MIB));
        side.twin.meet();
        side.twin.stop();
        let revocation = region.revoke();
        assert!(!revocation.wait_timeout(A_WHILE));
        side.twin.resume();
        assert_bytes(&contents(&revocation.wait().unwrap().buffer), &pattern(2, MIB));
        side.twin.meet();
    } else {
        let theirs = side.open();
        let source = side.peer.put_from(side.buffer(&pattern(2, MIB)), &theirs, None).wait().unwrap().buffer;
        side.twin.meet();
        side.twin.meet();
        fails(side.peer.put_from(source, &theirs, None).wait(), ErrorKind::Revoked);
    }
}

fn closing_fails_both_sides_and_a_new_connection_works(side: &mut Side) {
    let (address, region) =
        (side.twin.exchange(side.worker.address()), side.register(&pattern(side.first.into(), MIB)));
    let key = side.twin.exchange(region.key());
    let old = side.peer.open(&key).unwrap();
    side.peer.get_into(side.poisoned(MIB), &old, None).wait().unwrap();
    let unmatched = side.peer.send(side.buffer(&pattern(5, MIB)), 1);
    side.twin.meet();
    if side.first {
        side.peer.close().wait().unwrap();
    }
    fails(unmatched.wait(), ErrorKind::Closed);
    fails(side.peer.get_into(side.poisoned(8), &old, None).wait(), ErrorKind::Closed);
    side.peer.close().wait().unwrap();
    side.twin.meet();

    let peer = side.worker.connect(&address).unwrap();
    assert_ne!(peer, side.peer);
    assert!(side.worker.probe(1).is_none(), "the offer went with its connection");
    fails(peer.get_into(side.poisoned(8), &old, None).wait(), ErrorKind::InvalidArgument);
    let got = peer.get_into(side.poisoned(MIB), &peer.open(&key).unwrap(), None).wait().unwrap();
    assert_eq!(got.path, side.path(MIB));
    assert_bytes(&contents(&got.buffer), &pattern((!side.first).into(), MIB));
    side.twin.meet();
    assert_bytes(&peek(&region, 0), &pattern(side.first.into(), MIB));
}

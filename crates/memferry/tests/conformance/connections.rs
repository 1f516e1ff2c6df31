//! Addresses, keys, and the making and ending of connections.

use memferry::{Access, Batch, ErrorKind, Event, Filter, Path, SharedBuffer, Worker};
use memferry_testkit::{assert_bytes, pattern};

use crate::support::{
    A_WHILE, MIB, Scenario, Side, await_exit_of_helper_threads, eventually, fails, links_other_than,
    mappings, peek,
};

memferry_testkit::cases![
    Scenario,
    dialling_each_other_at_once_makes_one_connection,
    closing_while_connecting_is_no_death,
    a_worker_talks_to_itself,
    damaged_addresses_and_keys_are_refused,
    another_wire_version_is_named,
    a_stale_address_or_a_wrong_secret_is_unreachable,
    a_forged_key_gains_nothing,
    a_dropped_worker_delivers_what_it_sent_and_fails_the_rest,
    connecting_to_a_stopped_process_does_not_block,
    a_receive_can_name_its_sender,
    a_lost_message_fails_its_receive_and_leaves_no_gap,
    connections_leave_no_descriptors_or_threads,
];

/// Those that hold between hosts too.
pub(crate) const ON_ANY_LINK: &[(&str, Scenario)] = &[
    ("dialling_each_other_at_once_makes_one_connection", dialling_each_other_at_once_makes_one_connection),
    ("closing_while_connecting_is_no_death", closing_while_connecting_is_no_death),
    ("a_forged_key_gains_nothing", a_forged_key_gains_nothing),
    ("a_dropped_worker_delivers_what_it_sent", a_dropped_worker_delivers_what_it_sent_and_fails_the_rest),
    ("connecting_to_a_stopped_process_does_not_block", connecting_to_a_stopped_process_does_not_block),
    ("a_lost_message_leaves_no_gap", a_lost_message_fails_its_receive_and_leaves_no_gap),
    ("connections_leave_no_descriptors_or_threads", connections_leave_no_descriptors_or_threads),
];

/// Changes an address or key, and gives it a valid checksum again.
fn tampered(sealed: &[u8], change: impl FnOnce(&mut [u8])) -> Vec<u8> {
    let mut bytes = sealed[..sealed.len() - 4].to_vec();
    change(&mut bytes);
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn dialling_each_other_at_once_makes_one_connection(side: &mut Side) {
    for round in 0..100 {
        let worker = Worker::new().unwrap();
        let address = side.twin.exchange(worker.address());
        let peer = worker.connect(&address).unwrap();
        let sends = [0u8, 1].map(|byte| peer.send(vec![byte], round));
        for byte in [0u8, 1] {
            let got = worker.recv(vec![9u8], round).wait().unwrap();
            assert_eq!((got.peer, got.buffer), (peer.clone(), vec![byte]));
        }
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        assert_eq!(worker.connect(&address).unwrap(), peer);
        assert!(matches!(&worker.events()[..], [Event::Joined(joined)] if *joined == peer));
        side.twin.meet();
    }
}

fn closing_while_connecting_is_no_death(side: &mut Side) {
    let address = side.twin.exchange(side.worker.address());
    if side.first {
        let worker = Worker::new().unwrap();
        for round in 0..1000 {
            let peer = worker.connect(&address).unwrap();
            std::thread::sleep(std::time::Duration::from_micros(round % 500));
            peer.close().wait().unwrap();
        }
    }
    side.twin.meet();
    for event in side.worker.events() {
        assert!(!matches!(&event, Event::Left(_, why) if why.kind() != ErrorKind::Closed), "{event:?}");
    }
}

fn a_worker_talks_to_itself(side: &mut Side) {
    let (worker, me) = (&side.worker, side.worker.connect(side.worker.address()).unwrap());
    for (size, path) in [(8, Path::Inline), (MIB, Path::InProcess)] {
        let send = me.send(pattern(1, size), 1);
        let got = worker.recv(SharedBuffer::new(size).unwrap(), Filter::tag(1).peer(&me)).wait().unwrap();
        assert_eq!((&got.peer, got.path, send.wait().unwrap().path), (&me, path, path));
        assert_bytes(&got.buffer, &pattern(1, size));
    }
    let [from, to] = [2, 3].map(|seed| worker.register(pattern(seed, MIB), Access::Read).unwrap());
    let batch = Batch::new().whole(&to, &me.open(from.key()).unwrap());
    assert_eq!(me.get(&batch, Some(b"hello")).wait().unwrap().path, Path::InProcess);
    assert_bytes(&peek(&to, 0), &pattern(2, MIB));
    assert_eq!(worker.notifications()[0].peer, me);
    from.revoke().wait().unwrap();
    fails(me.get(&batch, None).wait(), ErrorKind::Revoked);
    me.close().wait().unwrap();
}

fn damaged_addresses_and_keys_are_refused(side: &mut Side) {
    let region = side.register(b"intact");
    let (address, key) = (side.twin.exchange(side.worker.address()), side.twin.exchange(region.key()));
    let damage = |whole: &[u8]| -> Vec<Vec<u8>> {
        let flipped = (0..whole.len() * 8).map(|bit| {
            let mut bytes = whole.to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            bytes
        });
        flipped
            .chain((0..whole.len()).map(|length| whole[..length].to_vec()))
            .chain([[whole, b"\n"].concat()])
            .collect()
    };
    for bytes in damage(&address).iter().chain([&key]) {
        assert_eq!(side.worker.connect(bytes).unwrap_err().kind(), ErrorKind::InvalidAddress);
    }
    for bytes in damage(&key).iter().chain([&address, &region.key().to_vec()]) {
        assert_eq!(side.peer.open(bytes).unwrap_err().kind(), ErrorKind::InvalidKey);
    }
    let got = side.peer.get_into(vec![0u8; 6], &side.peer.open(&key).unwrap(), None).wait().unwrap();
    assert_eq!(got.buffer, b"intact");
    side.twin.meet();
}

fn another_wire_version_is_named(side: &mut Side) {
    let [address, key] = [side.worker.address(), side.register(b"x").key()]
        .map(|sealed| tampered(sealed, |bytes| bytes[4] = 99));
    for error in [side.worker.connect(&address).unwrap_err(), side.peer.open(&key).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::VersionMismatch);
        assert!(error.to_string().contains("version 99"), "{error}");
    }
}

fn a_stale_address_or_a_wrong_secret_is_unreachable(side: &mut Side) {
    let stale = Worker::new().unwrap().address().to_vec();
    assert_eq!(side.worker.connect(&stale).unwrap_err().kind(), ErrorKind::Unreachable);

    let other = Worker::new().unwrap();
    let address = side.twin.exchange(other.address());
    let guessed = tampered(&address, |bytes| bytes[bytes.len() - 3] ^= 1);
    fails(side.worker.connect(&guessed).unwrap().send(vec![1u8], 1).wait(), ErrorKind::Unreachable);
    side.twin.meet();
    assert!(other.events().is_empty() && other.probe(1).is_none());
    side.twin.meet();
    side.worker.connect(&address).unwrap().send(vec![2u8], 1).wait().unwrap();
    assert_eq!(other.recv(vec![0u8], 1).wait().unwrap().buffer, [2]);
    side.twin.meet();
}

fn a_forged_key_gains_nothing(side: &mut Side) {
    let region = side.register(&[7; 10]);
    let key = side.twin.exchange(region.key());
    let longer = side.peer.open(&tampered(&key, |bytes| bytes[bytes.len() - 1] = 100)).unwrap();
    assert_eq!(longer.lengths(), [100]);
    fails(side.peer.put_from(vec![0u8; 100], &longer, None).wait(), ErrorKind::OutOfBounds);
    let guessed = side.peer.open(&tampered(&key, |bytes| bytes[bytes.len() - 5] ^= 1)).unwrap();
    fails(side.peer.put_from(vec![0u8; 10], &guessed, None).wait(), ErrorKind::Revoked);
    side.twin.meet();
    assert_eq!(peek(&region, 0), [7; 10]);
}

fn a_dropped_worker_delivers_what_it_sent_and_fails_the_rest(side: &mut Side) {
    if side.first {
        side.twin.send(side.worker.address());
        side.twin.meet();
        let got = side.worker.recv(vec![0u8; 3], 1).wait().unwrap();
        assert_eq!((&got.buffer[..], &side.worker.notifications()[0].bytes[..]), (&b"bye"[..], &b"now"[..]));
        fails(side.worker.recv(vec![0u8; MIB], Filter::any().peer(&got.peer)).wait(), ErrorKind::Closed);
    } else {
        let worker = Worker::new().unwrap();
        let peer = worker.connect(side.twin.recv()).unwrap();
        peer.send(&b"bye"[..], 1).wait().unwrap();
        peer.notify(b"now").wait().unwrap();
        let (send, receive) = (peer.send(pattern(1, MIB), 2), worker.recv(vec![0u8], 3));
        let region = worker.register(vec![5u8], Access::Read).unwrap();
        drop(worker);
        assert_bytes(&fails(send.wait(), ErrorKind::Closed), &pattern(1, MIB));
        fails(receive.wait(), ErrorKind::Closed);
        fails(peer.flush().wait(), ErrorKind::Closed);
        assert_eq!(region.revoke().wait().unwrap().buffer, [5]);
        side.twin.meet();
    }
}

fn connecting_to_a_stopped_process_does_not_block(side: &mut Side) {
    let worker = Worker::new().unwrap();
    let address = side.twin.exchange(worker.address());
    if side.first {
        side.twin.stop();
        let peer = worker.connect(&address).unwrap();
        let [withdrawn, kept] = [1u8, 2].map(|byte| peer.send(vec![byte], 1));
        assert!(!kept.wait_timeout(A_WHILE));
        withdrawn.cancel();
        fails(withdrawn.wait(), ErrorKind::Cancelled);
        side.twin.resume();
        kept.wait().unwrap();
    } else {
        assert_eq!(worker.recv(vec![0u8], 1).wait().unwrap().buffer, [2]);
    }
}

fn a_receive_can_name_its_sender(side: &mut Side) {
    let other = Worker::new().unwrap();
    other.connect(side.worker.address()).unwrap().send(&b"other"[..], 1).wait().unwrap();
    eventually(|| side.worker.probe(1).is_some());
    side.twin.meet();
    side.peer.send(&b"twin!"[..], 1).wait().unwrap();
    assert_eq!(
        side.worker.recv(vec![0u8; 5], Filter::tag(1).peer(&side.peer)).wait().unwrap().buffer,
        b"twin!"
    );
    assert_eq!(side.worker.recv(vec![0u8; 5], 1).wait().unwrap().buffer, b"other");
    fails(other.recv(vec![0u8], Filter::any().peer(&side.peer)).wait(), ErrorKind::InvalidArgument);
}

fn a_lost_message_fails_its_receive_and_leaves_no_gap(side: &mut Side) {
    if !side.first {
        let _sends = [MIB, 10, MIB].map(|length| side.peer.send(pattern(1, length), 7));
        side.twin.meet();
        side.twin.await_death();
    }
    side.twin.meet();
    side.kill_second();
    eventually(|| side.worker.events().iter().any(|event| matches!(event, Event::Left(..))));
    fails(side.worker.recv(vec![0u8; MIB], 7).wait(), ErrorKind::PeerLost);
    assert_eq!(side.worker.recv(vec![0u8; MIB], 7).wait().unwrap().length, 10);
    assert!(side.worker.probe(7).is_none());
}

fn connections_leave_no_descriptors_or_threads(side: &mut Side) {
    let count = |what: &str| std::fs::read_dir(format!("/proc/self/{what}")).unwrap().count();
    // A dial that lost is closed a moment after the connection is up.
    std::thread::sleep(A_WHILE);
    await_exit_of_helper_threads();
    let (descriptors, threads, links) = (count("fd"), count("task"), mappings("memferry-link"));
    for _ in 0..20 {
        let worker = Worker::new().unwrap();
        let region = worker.register(SharedBuffer::new(MIB).unwrap(), Access::Read).unwrap();
        let peer = worker.connect(side.twin.exchange(worker.address())).unwrap();
        let theirs = peer.open(&side.twin.exchange(region.key())).unwrap();
        peer.get_into(vec![0u8; MIB], &theirs, Some(b"unread")).wait().unwrap();
        peer.send(vec![0u8], 1).wait().unwrap();
        side.twin.meet();
    }
    eventually(|| {
        count("fd") <= descriptors && count("task") == threads && links_other_than(&links).is_empty()
    });
}

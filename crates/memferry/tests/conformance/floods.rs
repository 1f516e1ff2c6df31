//! A sender that outruns its receiver.

use std::sync::mpsc::channel;

use memferry::{Done, ErrorKind, Filter, Request, Worker};
use memferry_testkit::{Case, assert_bytes, pattern};

use crate::support::Placement::{Network, Processes, Rdma, Sandboxed};
use crate::support::{A_WHILE, KIB, Scenario, Setup, Side, Warnings, eventually, fails};

const BUDGET: usize = 256 * KIB;
/// Each costs 256 bytes more.
const SIZE: usize = 768;
const FITTING: usize = BUDGET / KIB;
const FLOOD: usize = 4 * FITTING;

memferry_testkit::cases![
    Scenario,
    a_flood_stays_with_its_sender_and_blocks_nothing_else,
    strict_mode_spares_whatever_the_budget_alone_kept_from_going_inline,
    two_peers_may_flood_each_other,
    a_receiver_that_keeps_up_slows_nobody,
    notifications_wait_for_room_and_say_so,
    active_messages_wait_for_room,
    writes_past_the_budget_keep_their_order,
    a_flush_waits_only_for_what_is_before_it,
    closing_on_throttled_sends_warns,
    a_death_ends_what_waits_for_room,
];

pub(crate) fn cases() -> Vec<Case> {
    let cases = Setup::on_the_host(&[Processes, Sandboxed, Network, Rdma], CASES).into_iter();
    cases
        .map(|case| case.env("MEMFERRY_RECEIVE_BUDGET", BUDGET.to_string()).env("MEMFERRY_STRICT", "yes"))
        .collect()
}

fn payload(index: usize) -> Vec<u8> {
    pattern(index as u64, SIZE)
}

fn flood(side: &Side) -> Vec<Request<Done<Vec<u8>>>> {
    (0..FLOOD).map(|index| side.peer.send(payload(index), 1)).collect()
}

fn receive_flood(side: &Side) {
    for index in 0..FLOOD {
        assert_bytes(&side.worker.recv(vec![0u8; SIZE], 1).wait().unwrap().buffer, &payload(index));
    }
}

fn assert_only_the_first_finish<B: Send + 'static>(requests: &[Request<Done<B>>]) {
    eventually(|| requests[FITTING - 1].is_finished());
    assert!(!requests[FITTING].wait_timeout(A_WHILE));
    assert_eq!(requests.iter().filter(|request| request.peek()).count(), FITTING);
}

fn all_succeed<B: Send + 'static>(requests: Vec<Request<Done<B>>>) {
    requests.into_iter().for_each(|request| drop(request.wait().unwrap()));
}

fn a_flood_stays_with_its_sender_and_blocks_nothing_else(side: &mut Side) {
    if side.first {
        let region = side.share(b"region");
        assert_eq!(side.next_notification(), b"flooded");
        assert_eq!(side.worker.recv(vec![0; 5], 2).wait().unwrap().buffer, b"later");
        region.revoke().wait().unwrap();
        side.twin.meet();
        receive_flood(side);
    } else {
        let (sends, later) = (flood(side), side.peer.send(b"later".to_vec(), 2));
        side.peer.flush().wait().unwrap();
        let got = side.peer.get_into(vec![0u8; 6], &side.open(), Some(b"flooded"));
        // Strict mode has no path for a get in a sandbox.
        if let Err(failure) = got.wait() {
            assert_eq!((side.setup.placement, failure.kind()), (Sandboxed, ErrorKind::SlowPath));
            side.peer.notify(b"flooded").wait().unwrap();
        }
        later.wait().unwrap();
        assert_only_the_first_finish(&sends);
        side.twin.meet();
        all_succeed(sends);
    }
}

fn strict_mode_spares_whatever_the_budget_alone_kept_from_going_inline(side: &mut Side) {
    side.reconnect(Worker::builder().set("rendezvous_threshold", if side.first { "auto" } else { "1M" }));
    if side.first {
        side.twin.meet();
        (0..8).for_each(|_| {
            assert_bytes(&side.worker.recv(vec![0u8; BUDGET], 1).wait().unwrap().buffer, &pattern(1, BUDGET))
        });
    } else {
        let sends = (0..8).map(|_| side.peer.send(pattern(1, BUDGET), 1)).collect();
        side.twin.meet();
        all_succeed(sends);
    }
}

fn two_peers_may_flood_each_other(side: &mut Side) {
    let sends = flood(side);
    side.peer.flush().wait().unwrap();
    side.peer.notify(b"flooded").wait().unwrap();
    assert_eq!(side.next_notification(), b"flooded");
    receive_flood(side);
    all_succeed(sends);
}

/// Both send before they receive, which would deadlock if either missed a credit.
fn a_receiver_that_keeps_up_slows_nobody(side: &mut Side) {
    for index in 0..FLOOD {
        assert_eq!(side.peer.send(payload(index), 1).wait().unwrap().path, side.inline_path());
        match index % 2 {
            0 => side.worker.recv(vec![0u8; SIZE], 1).wait().unwrap(),
            _ => loop {
                match side.worker.claim(Filter::any()) {
                    Some(message) => break message.recv(vec![0u8; SIZE]).wait().unwrap(),
                    None => side.worker.wait(None),
                };
            },
        };
    }
}

fn notifications_wait_for_room_and_say_so(side: &mut Side) {
    if side.first {
        side.worker.recv(vec![0u8], 1).wait().unwrap();
        side.twin.meet();
        let mut arrived = Vec::new();
        eventually(|| {
            let now = side.worker.notifications();
            assert!(now.len() <= FITTING);
            arrived.extend(now.into_iter().map(|notification| notification.bytes));
            arrived.len() == FLOOD - 1
        });
        assert!(arrived.into_iter().eq((0..FLOOD).filter(|&index| index != FLOOD / 2).map(payload)));
    } else {
        let warnings = Warnings::capture();
        let mut notices: Vec<_> = (0..FLOOD).map(|index| side.peer.notify(&payload(index))).collect();
        let flush = side.peer.flush();
        side.peer.send(vec![0u8], 1).wait().unwrap();
        assert_only_the_first_finish(&notices);
        assert!(!flush.is_finished());
        notices[FLOOD / 2].cancel();
        fails(notices.remove(FLOOD / 2).wait(), ErrorKind::Cancelled);
        eventually(|| {
            warnings.lines().iter().any(|line| line.contains("receive_budget of our notifications"))
        });
        // From here they leave with no call of ours.
        side.twin.meet();
        eventually(|| flush.peek());
        assert!(notices.iter().all(Request::peek));
        all_succeed(notices);
    }
}

fn active_messages_wait_for_room(side: &mut Side) {
    if side.first {
        assert_eq!(side.next_notification(), b"flooded");
        let (handled, arrivals) = channel();
        side.worker.set_handler(1, move |message| {
            handled.send([message.header(), message.payload().unwrap()].concat()).unwrap()
        });
        for index in 0..FLOOD {
            eventually(|| {
                side.worker.progress();
                arrivals.try_recv().map(|bytes| assert_bytes(&bytes, &payload(index))).is_ok()
            });
        }
    } else {
        let send = |bytes: Vec<u8>| side.peer.send_active(bytes[100..].to_vec(), 1, &bytes[..100]);
        let sends: Vec<_> = (0..FLOOD).map(payload).map(send).collect();
        assert_only_the_first_finish(&sends);
        side.peer.notify(b"flooded").wait().unwrap();
        all_succeed(sends);
    }
}

fn writes_past_the_budget_keep_their_order(side: &mut Side) {
    all_succeed((0..FLOOD).map(|index| side.peer.write(payload(index))).collect());
    let read = side.peer.read_exact(vec![0; FLOOD * SIZE]).wait().unwrap();
    assert_bytes(&read.buffer, &(0..FLOOD).flat_map(payload).collect::<Vec<_>>());
    side.peer.flush().wait().unwrap();
    side.twin.meet();
    assert_eq!(side.peer.write(payload(0)).wait().unwrap().path, side.inline_path());
}

fn a_flush_waits_only_for_what_is_before_it(side: &mut Side) {
    side.reconnect(Worker::builder().set("receive_budget", "1 KiB"));
    if side.first {
        side.twin.meet();
        eventually(|| !side.worker.notifications().is_empty());
        side.twin.meet();
        side.worker.set_handler(1, drop);
        return eventually(|| {
            side.worker.progress();
            side.worker.probe(2).is_some()
        });
    }
    let _active = [0, 1].map(|index| side.peer.send_active(payload(index), 1, &[]));
    let [_, earlier] = [0, 1].map(|index| side.peer.notify(&payload(index)));
    let (flush, later) = (side.peer.flush(), side.peer.notify(&payload(2)));
    side.twin.meet();
    earlier.wait().unwrap();
    assert!(!flush.wait_timeout(A_WHILE));
    side.twin.meet();
    flush.wait().unwrap();
    assert!(!later.is_finished());
    side.peer.send(vec![0u8], 2).wait().unwrap();
}

fn closing_on_throttled_sends_warns(side: &mut Side) {
    if !side.first {
        let (warnings, mut sends) = (Warnings::capture(), flood(side));
        side.peer.flush().wait().unwrap();
        side.peer.close().wait().unwrap();
        fails(sends.remove(FITTING).wait(), ErrorKind::Closed);
        assert!(warnings.lines().concat().contains(&format!("{} small sends pending", FLOOD - FITTING)));
    }
}

fn a_death_ends_what_waits_for_room(side: &mut Side) {
    side.reconnect(Worker::builder().set("receive_budget", "1 KiB"));
    if !side.first {
        side.twin.await_death();
    }
    let [sent, offered] = [0, 1].map(|index| side.peer.send(payload(index), 1));
    let [active, held] = [0, 1].map(|index| side.peer.send_active(payload(index), 1, &[]));
    let [notified, waiting] = [0, 1].map(|index| side.peer.notify(&payload(index)));
    let flush = side.peer.flush();
    all_succeed(vec![sent, active]);
    notified.wait().unwrap();
    side.kill_second();
    fails(offered.wait(), ErrorKind::PeerLost);
    fails(held.wait(), ErrorKind::PeerLost);
    fails(waiting.wait(), ErrorKind::PeerLost);
    fails(flush.wait(), ErrorKind::PeerLost);
}

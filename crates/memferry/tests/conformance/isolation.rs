//! One peer's work, or one transfer's, does not hold up another's. These cases check order and counts, and
//! `scripts/compare/programs/fairness.py` times the same.

use std::sync::Arc;
use std::sync::mpsc::channel;

use memferry::{Done, Endpoint, ErrorKind, Filter, Request, SharedBuffer, Worker};
use memferry_testkit::{Case, Gpu, assert_bytes, pattern};
use rustix::process::Resource;
use rustix::thread::{CapabilitySet, CapabilitySets, gettid, set_capabilities};

use crate::support::Placement::{Loopback, Processes, Rdma, Sandboxed};
use crate::support::{
    A_WHILE, Any, KIB, Kind, MIB, POISON, Scenario, Setup, Side, Warnings, contents, eventually, fails,
    limit, overwrite,
};

/// More than any path has in flight for one connection.
const LONG: usize = 24 * MIB;

const FAIRNESS: [(&str, Scenario); 5] = [
    ("a_short_get_passes_long_ones", a_short_get_passes_long_ones),
    ("a_get_with_priority_passes_earlier_ones", a_get_with_priority_passes_earlier_ones),
    ("a_put_with_priority_passes_earlier_ones", a_put_with_priority_passes_earlier_ones),
    ("a_send_with_priority_passes_earlier_ones", a_send_with_priority_passes_earlier_ones),
    ("one_peers_flood_does_not_hold_up_another", one_peers_flood_does_not_hold_up_another),
];

memferry_testkit::cases![
    Scenario,
    a_finished_request_wakes_only_the_threads_that_wait_for_it,
    a_sleeping_thread_is_served_after_a_polling_one_has_stopped,
    stopped_peers_do_not_use_up_the_descriptors_in_flight,
    at_the_limit_of_envelopes_the_sender_waits,
];

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Setup::on_the_host(&[Processes], CASES);
    cases.extend(Setup::on_the_host(&[Processes, Sandboxed, Loopback, Rdma], &FAIRNESS));
    let mapped = Setup { placement: Processes, kinds: [Kind::Shared, Kind::Heap] };
    let across_the_bus = Setup { placement: Processes, kinds: [Kind::Pinned, Kind::Cuda] };
    for (name, scenario) in FAIRNESS {
        cases.push(mapped.case(Gpu::Absent, name, scenario));
    }
    let (name, scenario) = FAIRNESS[4];
    cases.extend([Gpu::Simulated, Gpu::Real].map(|gpu| across_the_bus.case(gpu, name, scenario)));
    cases
}

/// Whether a race is run twice, and only the second run counts. The first use of a shared buffer waits until the peer has
/// mapped it, while the requests before it go on.
fn needs_warm_up(side: &Side) -> bool {
    matches!(side.setup.kinds[0], Kind::Shared)
}

/// Starts a request on each buffer while the second process is stopped, so that all of them compete from the beginning.
/// Returns how many of them finish before the last one to be started, and that one's buffer.
fn place_of_the_last(
    side: &Side,
    mut buffers: Vec<Any>,
    start: impl Fn((usize, Any)) -> Request<Done<Any>>,
) -> (usize, Any) {
    let start_all = |buffers: Vec<Any>| -> Vec<_> { buffers.into_iter().enumerate().map(&start).collect() };
    let wait_all = |requests: Vec<Request<Done<Any>>>| -> Vec<_> {
        requests.into_iter().map(|request| request.wait().unwrap().buffer).collect()
    };
    if needs_warm_up(side) {
        buffers = wait_all(start_all(buffers));
    }
    side.twin.stop();
    let requests = start_all(buffers);
    (0..).zip(&requests).for_each(|(token, request)| side.worker.watch(request, token).unwrap());
    side.twin.resume();
    let last = requests.len() as u64 - 1;
    let buffer = wait_all(requests).pop().unwrap();
    (side.worker.finished().iter().position(|&token| token == last).unwrap(), buffer)
}

/// The first side makes these gets, each on an endpoint and of a length, from one region of the second's. Returns how
/// many finish before the last.
fn race_gets(side: &Side, gets: &[(&Endpoint, usize)]) -> Option<usize> {
    if !side.first {
        let _region = side.share(&pattern(1, LONG));
        side.twin.meet();
        return None;
    }
    let key = side.twin.recv();
    let get = |(index, mut buffer): (usize, Any)| {
        let (peer, length) = gets[index];
        // A warm-up leaves the right bytes in the buffer.
        overwrite(&mut buffer, &vec![POISON; length]);
        peer.get_into(buffer, &peer.open(&key).unwrap(), None)
    };
    let buffers = gets.iter().map(|&(_, length)| side.poisoned(length)).collect();
    let (place, buffer) = place_of_the_last(side, buffers, get);
    let bytes = contents(&buffer);
    assert_bytes(&bytes, &pattern(1, LONG)[..bytes.len()]);
    side.twin.meet();
    Some(place)
}

/// Checks that the request which is started last has at most `allowed` others finish before it. On the first side, `race`
/// returns that number.
///
/// The requests compete only while the threads that serve them run. If the operating system suspends one of those at the
/// wrong moment, the other requests get a head start, so a lost race is repeated. If memferry itself is unfair,
/// every attempt is lost.
fn assert_overtakes(side: &Side, allowed: usize, race: impl Fn() -> Option<usize>) {
    const ATTEMPTS: usize = 3;
    let mut places = Vec::new();
    for _ in 0..ATTEMPTS {
        // Only the first side knows the place, so it tells the second.
        let place = race()
            .inspect(|&place| side.twin.send(&place.to_le_bytes()))
            .unwrap_or_else(|| usize::from_le_bytes(side.twin.recv().try_into().unwrap()));
        if place <= allowed {
            return;
        }
        places.push(place);
    }
    panic!("in each attempt, more than {allowed} requests finished before the last one: {places:?}");
}

fn a_short_get_passes_long_ones(side: &mut Side) {
    let gets = [LONG, LONG, LONG, 2 * MIB].map(|length| (&side.peer, length));
    assert_overtakes(side, 0, || race_gets(side, &gets));
}

fn a_get_with_priority_passes_earlier_ones(side: &mut Side) {
    let (peer, urgent) = (&side.peer, &side.peer.with_priority(1));
    let gets = [peer, peer, peer, peer, urgent].map(|peer| (peer, LONG));
    assert_overtakes(side, 1, || race_gets(side, &gets));
}

fn a_put_with_priority_passes_earlier_ones(side: &mut Side) {
    assert_overtakes(side, 1, || race_puts(side, [-1, -1, -1, -1, 0]));
}

/// Like `race_gets`, for long puts with these priorities.
fn race_puts(side: &Side, priorities: [i8; 5]) -> Option<usize> {
    if !side.first {
        let _region = side.share(&vec![0; LONG]);
        side.twin.meet();
        return None;
    }
    let key = side.twin.recv();
    let put = |(index, buffer): (usize, Any)| {
        let peer = side.peer.with_priority(priorities[index]);
        peer.put_from(buffer, &peer.open(&key).unwrap(), None)
    };
    let buffers = priorities.map(|_| side.buffer(&pattern(1, LONG)));
    let (place, _) = place_of_the_last(side, buffers.into(), put);
    side.twin.meet();
    Some(place)
}

fn a_send_with_priority_passes_earlier_ones(side: &mut Side) {
    assert_overtakes(side, 1, || race_sends(side, [0, 0, 0, 0, 5]));
}

/// Like `race_gets`, for long messages with these priorities.
fn race_sends(side: &Side, priorities: [i8; 5]) -> Option<usize> {
    if !side.first {
        let count = if needs_warm_up(side) { 10 } else { 5 };
        let receives: Vec<_> = (0..count).map(|_| side.worker.recv(side.poisoned(LONG), 1)).collect();
        side.twin.meet();
        // The messages still match in the order they were sent.
        for (seed, receive) in (0..5).cycle().zip(receives) {
            assert_bytes(&contents(&receive.wait().unwrap().buffer), &pattern(seed, LONG));
        }
        return None;
    }
    side.twin.meet();
    let send = |(index, buffer): (usize, Any)| side.peer.with_priority(priorities[index]).send(buffer, 1);
    let buffers = (0..5).map(|seed| side.buffer(&pattern(seed, LONG))).collect();
    Some(place_of_the_last(side, buffers, send).0)
}

/// The first side's separate connections to the second. The second side gets none.
fn more_connections(side: &Side, worker: &Worker, count: usize) -> Vec<Endpoint> {
    if !side.first {
        let listener = side.worker.listen("127.0.0.1:0").unwrap();
        side.twin.send(listener.local_address().to_string().as_bytes());
        side.twin.meet();
        return Vec::new();
    }
    let address = side.twin.recv();
    let peers: Vec<_> = (0..count).map(|_| worker.connect(&address).unwrap()).collect();
    for peer in &peers {
        peer.flush().wait().unwrap();
    }
    side.twin.meet();
    peers
}

fn one_peers_flood_does_not_hold_up_another(side: &mut Side) {
    const FLOOD: usize = 24;
    let other = more_connections(side, &side.worker, 1).pop().unwrap_or_else(|| side.peer.clone());
    let mut gets = vec![(&side.peer, 8 * MIB); FLOOD];
    gets.push((&other, 8 * MIB));
    // The other peer's get must overtake at least five of the flood.
    assert_overtakes(side, FLOOD - 5, || race_gets(side, &gets));
}

/// Whether a thread of this process sleeps, and how often it has gone to sleep.
fn thread_status(thread: rustix::thread::Pid) -> String {
    let status = std::fs::read_to_string(format!("/proc/self/task/{}/status", thread.as_raw_pid())).unwrap();
    status.lines().filter(|line| line.starts_with("State") || line.starts_with("voluntary")).collect()
}

/// Runs `beside` while another thread is asleep in a wait for the message with tag 2, which must come afterwards.
fn beside_a_sleeping_thread(side: &Side, beside: impl FnOnce(rustix::thread::Pid)) {
    let (worker, (sender, thread)) = (&side.worker, channel());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let receive = worker.recv(vec![0u8], 2);
            sender.send(gettid()).unwrap();
            receive.wait().unwrap();
        });
        let thread = thread.recv().unwrap();
        eventually(|| {
            let before = thread_status(thread);
            std::thread::sleep(A_WHILE);
            before.contains("sleeping") && thread_status(thread) == before
        });
        beside(thread);
    });
}

fn ping_pong(side: &Side, rounds: usize) {
    for sends in [side.first, !side.first].repeat(rounds) {
        match sends {
            true => drop(side.peer.send(vec![0u8], 1).wait().unwrap()),
            false => drop(side.worker.recv(vec![0u8], 1).wait().unwrap()),
        }
    }
}

fn a_finished_request_wakes_only_the_threads_that_wait_for_it(side: &mut Side) {
    beside_a_sleeping_thread(side, |thread| {
        let before = thread_status(thread);
        side.twin.meet();
        ping_pong(side, 100);
        assert_eq!(thread_status(thread), before);
        side.twin.meet();
        side.peer.send(vec![0u8], 2).wait().unwrap();
    });
}

fn a_sleeping_thread_is_served_after_a_polling_one_has_stopped(side: &mut Side) {
    for rounds in [1, 10, 100, 1000] {
        beside_a_sleeping_thread(side, |_| {
            ping_pong(side, rounds);
            side.twin.meet();
            side.peer.send(vec![0u8], 2).wait().unwrap();
        });
    }
}

fn stopped_peers_do_not_use_up_the_descriptors_in_flight(side: &mut Side) {
    const CONNECTIONS: usize = 12;
    const BUFFERS: usize = 40;
    if !side.first {
        more_connections(side, &side.worker, CONNECTIONS);
        for _ in 0..CONNECTIONS * BUFFERS {
            let received = side.worker.recv(vec![0u8; 64 * KIB], 1).wait().unwrap();
            assert_eq!(received.path, memferry::Path::Mapped);
        }
        return side.twin.meet();
    }
    // The kernel exempts privileged threads from the limit. New threads inherit the loss of the privilege.
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none }).unwrap();
    limit(Resource::Nofile, Some(256));
    let (warnings, worker, healthy) = (Warnings::capture(), Worker::new().unwrap(), Worker::new().unwrap());
    let stopped = more_connections(side, &worker, CONNECTIONS);
    let buffers = [(); BUFFERS].map(|()| Arc::new(SharedBuffer::new(64 * KIB).unwrap()));

    side.twin.stop();
    let sends: Vec<_> =
        stopped.iter().flat_map(|peer| buffers.iter().map(|it| peer.send(it.clone(), 1))).collect();
    let send = worker.connect(healthy.address()).unwrap().send(buffers[0].clone(), 1);
    healthy.recv(vec![0u8; 64 * KIB], 1).wait().unwrap();
    send.wait().unwrap();
    side.twin.resume();
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    assert_eq!(warnings.lines(), [""; 0]);
    side.twin.meet();
}

fn at_the_limit_of_envelopes_the_sender_waits(side: &mut Side) {
    const LIMIT: u64 = 1 << 17;
    const CANCELLED: u64 = LIMIT + 1;
    side.reconnect(Worker::builder().set("receive_budget", "1 MiB"));
    if side.first {
        assert_eq!(side.next_notification(), b"flooded");
        assert!(side.worker.probe(LIMIT - 1).is_some() && side.worker.probe(LIMIT).is_none());
        side.twin.meet();
        for tag in (0..LIMIT + 4).filter(|&tag| tag != CANCELLED) {
            let received = side.worker.recv(vec![0u64], Filter::any()).wait().unwrap();
            assert_eq!((received.tag, received.buffer[0]), (tag, tag));
        }
    } else {
        let mut sends: Vec<_> = (0..LIMIT + 3).map(|tag| side.peer.send_sync(vec![tag], tag)).collect();
        sends.push(side.peer.send(vec![LIMIT + 3], LIMIT + 3));
        let flush = side.peer.flush();
        side.peer.notify(b"flooded").wait().unwrap();
        let cancelled = sends.remove(CANCELLED as usize);
        cancelled.cancel();
        fails(cancelled.wait(), ErrorKind::Cancelled);
        assert!(!flush.wait_timeout(A_WHILE));
        side.twin.meet();
        flush.wait().unwrap();
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    }
}

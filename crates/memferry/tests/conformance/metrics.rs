//! Metrics, durations, and what a worker knows of its peers.

use std::time::{Duration, Instant};

use memferry::{Access, Atomic, Batch, Counters, ErrorKind, Metrics, Path, Worker};
use memferry_testkit::{Case, Gpu, pattern};

use crate::support::Placement::{Containers, Loopback, Processes, Rdma, Sandboxed};
use crate::support::{A_WHILE, Kind, MIB, Scenario, Setup, Side, allocate, eventually, fails};

memferry_testkit::cases![
    Scenario,
    failures_are_counted_by_kind_and_name_the_peer,
    requests_are_pending_until_they_finish,
    a_duration_covers_the_transfer_and_not_the_wait_for_its_result,
    a_peer_tells_its_host_pid_and_name,
];

pub(crate) fn cases() -> Vec<Case> {
    use Kind::{Cuda, Heap, Pinned, Pool, Shared};

    let mut cases = Setup::on_the_host(&[Processes, Loopback], CASES);
    let mut add = |gpu, placement, kinds, name, scenario: Scenario| {
        cases.push(Setup { placement, kinds }.case(gpu, name, scenario));
    };
    for (gpu, placement, kinds) in [
        (Gpu::Absent, Processes, [Heap, Heap]),
        (Gpu::Absent, Processes, [Heap, Shared]),
        (Gpu::Absent, Sandboxed, [Heap, Heap]),
        (Gpu::Absent, Loopback, [Heap, Heap]),
        (Gpu::Absent, Rdma, [Heap, Heap]),
        (Gpu::Simulated, Containers, [Cuda, Cuda]),
        (Gpu::Simulated, Processes, [Cuda, Cuda]),
        (Gpu::Real, Processes, [Cuda, Cuda]),
    ] {
        add(gpu, placement, kinds, "an_owner_counts_what_its_peer_did", an_owner_counts_what_its_peer_did);
    }
    for gpu in [Gpu::Simulated, Gpu::Real] {
        add(
            gpu,
            Processes,
            [Pinned, Cuda],
            "memory_is_counted_while_it_is_held",
            memory_is_counted_while_it_is_held,
        );
        add(gpu, Processes, [Pool, Pool], "slow_transfers_are_counted", slow_transfers_are_counted);
    }
    add(
        Gpu::Absent,
        Processes,
        [Heap, Shared],
        "memory_is_counted_while_it_is_held",
        memory_is_counted_while_it_is_held,
    );
    add(
        Gpu::Absent,
        Rdma,
        [Heap, Heap],
        "a_close_reports_the_last_accesses",
        a_close_reports_the_last_accesses,
    );
    cases
}

/// The transfers and bytes that were sent, and then those that were received, by all paths together.
fn totals(counters: &[Counters]) -> [u64; 4] {
    let add = |[transfers, bytes, received_transfers, received_bytes]: [u64; 4], it: &Counters| {
        [
            transfers + it.sent.transfers,
            bytes + it.sent.bytes,
            received_transfers + it.received.transfers,
            received_bytes + it.received.bytes,
        ]
    };
    counters.iter().fold([0; 4], add)
}

fn an_owner_counts_what_its_peer_did(side: &mut Side) {
    let (two_gets, a_put_and_an_atomic) = (MIB as u64 + 16, 1000 + 8);
    if side.first {
        let theirs = side.open();
        let path = side.peer.get_into(side.poisoned(MIB), &theirs, None).wait().unwrap().path;
        side.peer.get_into(side.poisoned(16), &theirs, None).wait().unwrap();
        side.peer.put_from(side.poisoned(1000), &theirs, None).wait().unwrap();
        side.peer.atomic(&theirs, Atomic::Add(1u64)).wait().unwrap();
        let metrics = side.worker.metrics();
        assert_eq!(totals(&metrics.counters), [2, a_put_and_an_atomic, 2, two_gets]);
        assert_eq!((&metrics.counters, &metrics.served), (&side.peer.counters(), &Vec::new()));
        side.twin.send(path.to_string().as_bytes());
        return side.twin.meet();
    }

    let _region = side.share(&pattern(1, MIB));
    let path = String::from_utf8(side.twin.recv()).unwrap();
    let expected = [2, two_gets, 2, a_put_and_an_atomic];
    if matches!(side.setup.placement, Rdma | Containers) {
        // The peer made the copies alone, and tells us of them over the network a little later.
        eventually(|| totals(&side.peer.metrics().served) == expected);
    }
    let Metrics { counters, served, .. } = side.peer.metrics();
    assert_eq!((totals(&served), counters), (expected, Vec::new()));
    assert!(served.iter().any(|it| it.path.to_string() == path && it.sent.bytes >= MIB as u64), "{served:?}");
    side.twin.meet();

    side.peer.close().wait().unwrap();
    assert_eq!((&side.worker.metrics().served, &side.peer.metrics().served), (&served, &served));
}

fn a_close_reports_the_last_accesses(side: &mut Side) {
    if side.first {
        let done = side.peer.get_into(side.poisoned(MIB), &side.open(), None).wait().unwrap();
        assert_eq!(done.path, Path::Rdma);
        side.peer.close().wait().unwrap();
        return;
    }
    let _region = side.share(&pattern(1, MIB));
    side.departure();
    assert_eq!(totals(&side.worker.metrics().served), [1, MIB as u64, 0, 0]);
}

fn failures_are_counted_by_kind_and_name_the_peer(side: &mut Side) {
    if !side.first {
        let _region = side.share(&[0; 8]);
        side.peer.send(vec![0u8; 100], 1).wait().unwrap();
        return side.twin.meet();
    }
    let (theirs, peer) = (side.open(), side.peer.peer_info().unwrap());
    let error = side.peer.get_into(vec![0u8; 9], &theirs, None).wait().unwrap_err().error;
    assert_eq!(error.kind(), ErrorKind::OutOfBounds);
    assert!(error.to_string().ends_with(&format!(" [peer {peer}]")), "{error}");
    fails(side.worker.recv(vec![0u8; 1], 1).wait(), ErrorKind::Truncated);
    // This one is refused within its call, and the next belongs to no peer.
    fails(side.peer.read_items(vec![0u8; 3], 2).wait(), ErrorKind::InvalidArgument);
    drop(side.worker.recv(vec![0u8; 1], 2));

    let of_peer = [(ErrorKind::OutOfBounds, 1), (ErrorKind::Truncated, 1), (ErrorKind::InvalidArgument, 1)];
    assert_eq!(side.peer.metrics().failures, of_peer);
    assert_eq!(side.worker.metrics().failures, [&of_peer[..], &[(ErrorKind::Cancelled, 1)]].concat());
    side.twin.meet();
}

fn requests_are_pending_until_they_finish(side: &mut Side) {
    if !side.first {
        side.twin.meet();
        side.worker.recv(vec![0u8; MIB], 1).wait().unwrap();
        return drop(side.peer.send(vec![0u8; 8], 2).wait().unwrap());
    }
    let pending = || [side.worker.metrics().pending_requests, side.peer.metrics().pending_requests];
    let (send, receive) = (side.peer.send(vec![0u8; MIB], 1), side.worker.recv(vec![0u8; 8], 2));
    assert_eq!(pending(), [2, 1]);
    side.twin.meet();
    eventually(|| send.is_finished() && receive.is_finished());
    assert_eq!(
        pending(),
        [0, 0],
        "a request that has finished is not pending, though nobody has collected it"
    );
}

fn a_duration_covers_the_transfer_and_not_the_wait_for_its_result(side: &mut Side) {
    if !side.first {
        let _region = side.share(&pattern(1, MIB));
        side.twin.meet();
        let receive = side.worker.recv(vec![0u8; MIB], 1);
        std::thread::sleep(A_WHILE);
        let asked = Instant::now();
        side.twin.meet();
        let duration = receive.wait().unwrap().duration();
        return assert!(duration > Duration::ZERO && duration <= asked.elapsed(), "{duration:?}");
    }
    let (ours, theirs) = (side.register(&vec![0; MIB]), side.open());
    let called = Instant::now();
    let get = side.peer.get(&Batch::new().blocks(&ours, &[0], &theirs, &[0], MIB as u64), None);
    assert!(get.wait_timeout(Duration::MAX));
    let until_finished = called.elapsed();
    std::thread::sleep(A_WHILE);
    let of_get = get.wait().unwrap().duration();
    assert!(of_get > Duration::ZERO && of_get <= until_finished, "{of_get:?}");

    side.twin.meet();
    side.twin.meet();
    let of_send = side.peer.send(vec![0u8; MIB], 1).wait().unwrap().duration();
    assert!(of_send > Duration::ZERO);
    assert_eq!(side.peer.send(vec![0u8; 8], 2).wait().unwrap().duration(), Duration::ZERO);
    for metrics in [side.worker.metrics(), side.peer.metrics()] {
        assert_eq!((metrics.durations.count(), metrics.durations.sum()), (2, of_get + of_send));
    }
}

fn a_peer_tells_its_host_pid_and_name(side: &mut Side) {
    const NAME: &str = "decode \u{1b}[2J\nWARN: forged \"line\" é";
    assert_eq!(side.peer.peer_info().unwrap().name, None);
    side.reconnect(if side.first { Worker::builder() } else { Worker::builder().set("name", NAME) });
    let pid = side.twin.exchange(&std::process::id().to_le_bytes());
    if !side.first {
        assert_eq!(side.worker.name().as_deref(), Some(NAME));
        side.twin.await_death();
    }
    // A copy within the worker uses a connection, which is not the application's.
    let (from, to) = (side.register(&[1]), side.register(&[0]));
    side.worker.copy(&Batch::new().blocks(&from, &[0], &to, &[0], 1), None).wait().unwrap();
    assert_eq!(side.worker.endpoints(), std::slice::from_ref(&side.peer));

    let info = side.peer.peer_info().unwrap();
    assert_eq!((&info.pid.to_le_bytes()[..], info.name.as_deref()), (&pid[..], Some(NAME)));
    assert_eq!(info.host.as_bytes(), rustix::system::uname().nodename().to_bytes());

    side.kill_second();
    let message = side.departure().to_string();
    let escaped = r#""decode \u{1b}[2J\nWARN: forged \"line\" é""#;
    assert!(message.ends_with(&format!(" [peer {escaped}, pid={} on {}]", info.pid, info.host)), "{message}");
    assert_eq!(side.peer.send(vec![0u8], 1).wait().unwrap_err().to_string(), message);
    assert_eq!((side.worker.endpoints(), side.peer.peer_info()), (Vec::new(), Some(info)));

    let error = Worker::builder().set("name", "x".repeat(129)).build().unwrap_err();
    assert!(error.to_string().contains("at most 128 bytes"), "{error}");
}

fn memory_is_counted_while_it_is_held(side: &mut Side) {
    let size = 2 * MIB as u64;
    if !side.first {
        let _unshown = side.worker.register(allocate(Kind::Heap, &[0; 5]), Access::Read).unwrap();
        let region = side.register(&pattern(1, size as usize));
        let leases = [(); 2].map(|()| region.lease(Access::Read).unwrap());
        leases.iter().for_each(|lease| side.twin.send(lease.key()));
        side.twin.meet();
        let registered = || [side.worker.metrics().registered_bytes, side.peer.metrics().registered_bytes];
        assert_eq!(registered(), [size + 5, size]);
        drop(region.revoke().wait().unwrap());
        return assert_eq!(registered(), [5, 0]);
    }
    let (ours, theirs) = (side.register(&vec![0; size as usize]), [side.open(), side.open()]);
    for lease in &theirs {
        side.peer.get(&Batch::new().blocks(&ours, &[0], lease, &[0], size), None).wait().unwrap();
    }
    let metrics = side.worker.metrics();
    let pinned = if side.kind() == Kind::Pinned { size } else { 0 };
    assert_eq!([metrics.registered_bytes, metrics.pinned_bytes], [size, pinned]);
    assert_eq!([metrics.mapped_bytes, side.peer.metrics().mapped_bytes], [size; 2]);
    side.twin.meet();
    eventually(|| side.worker.metrics().mapped_bytes == 0);
}

fn slow_transfers_are_counted(side: &mut Side) {
    if !side.first {
        let _region = side.share(&pattern(1, MIB));
        return side.twin.meet();
    }
    let theirs = side.open();
    for _ in 0..2 {
        assert_eq!(
            side.peer.get_into(side.poisoned(MIB), &theirs, None).wait().unwrap().path,
            Path::GpuStaged
        );
    }
    side.peer.get_into(vec![0u8; MIB], &theirs, None).wait().unwrap();
    assert_eq!([side.worker.metrics().slow_transfers, side.peer.metrics().slow_transfers], [2, 2]);
    side.twin.meet();
}

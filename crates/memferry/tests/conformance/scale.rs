//! Many receives, endpoints and spans, and large messages. `cargo bench` times the same.

use std::ptr::null_mut;
use std::thread::sleep;
use std::time::Duration;

use memferry::{Access, Batch, DeviceBuffer, ErrorKind, Event, Filter, Span};
use memferry_testkit::{Case, Gpu, assert_bytes, pattern};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use rustix::process::{Resource, getrlimit};

use crate::support::Placement::{Loopback, Processes, Rdma, Sandboxed};
use crate::support::{
    Kind, MIB, POISON, Scenario, Setup, Side, assert_says, await_exit_of_helper_threads, eventually, fails,
    limit, raw, trade,
};

const MANY: u64 = 100_000;
const LARGE: [usize; 2] = [(2 << 30) + 1, (4 << 30) + 1];
/// No power of two is a multiple of it, so an offset that wraps shows.
const PERIOD: usize = 4095 * 4096;

memferry_testkit::cases![Scenario, links_that_rest_hear_their_next_message, an_idle_worker_never_wakes,];

pub(crate) fn cases() -> Vec<Case> {
    let heavy: [(&str, Scenario); 3] = [
        ("many_receives_and_messages_match_in_any_order", many_receives_and_messages_match_in_any_order),
        ("a_million_spans_move_and_too_many_are_refused", a_million_spans_move_and_too_many_are_refused),
        ("messages_over_2_and_4_gibibytes_arrive_whole", messages_over_2_and_4_gibibytes_arrive_whole),
    ];
    let mut cases = Setup::on_the_host(&[Processes, Loopback, Rdma], CASES);
    cases.extend(Setup::on_the_host(&[Processes, Sandboxed, Loopback], &heavy));
    let has_descriptors = getrlimit(Resource::Nofile).maximum.is_none_or(|most| most > 8192);
    let thousand = Setup::on_the_host(
        &[Processes, Loopback],
        &[("a_thousand_endpoints", |side| many_endpoints(side, 1000))],
    );
    cases
        .extend(thousand.into_iter().map(|case| case.only_if(has_descriptors, "it needs 8,192 descriptors")));
    let on_gpu = Setup { placement: Processes, kinds: [Kind::Cuda; 2] };
    cases.push(on_gpu.case(Gpu::Real, heavy[2].0, messages_over_2_and_4_gibibytes_cross_the_gpu));
    cases
}

fn many_receives_and_messages_match_in_any_order(side: &mut Side) {
    let send_all = || (0..MANY).for_each(|tag| drop(side.peer.send(vec![tag], tag << 8 | 5)));
    let receive = |tag: u64| {
        let filters = [
            Filter::tag(tag << 8 | 5),
            Filter::tag(tag << 8).mask(!0xff),
            Filter::tag(tag << 8 | 5).peer(&side.peer),
        ];
        side.worker.recv(vec![u64::MAX], filters[tag as usize % 3])
    };
    let mut order: Vec<_> = (0..MANY).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    if side.first {
        let posted: Vec<_> = order.iter().map(|&tag| receive(tag)).collect();
        side.twin.meet();
        assert!(
            posted.into_iter().map(|request| request.wait().unwrap().buffer[0]).eq(order.iter().copied())
        );
        side.twin.meet();
        order.iter().for_each(|&tag| assert_eq!(receive(tag).wait().unwrap().buffer, [tag]));
        let mut cancelled: Vec<_> = (0..MANY).map(|tag| Some(receive(tag))).collect();
        order.iter().for_each(|&tag| cancelled[tag as usize] = None);
        side.twin.meet();
        side.twin.meet();
        assert_eq!(side.worker.probe(Filter::any()).unwrap().tag, 5);
    } else {
        side.twin.meet();
        send_all();
        send_all();
        side.peer.flush().wait().unwrap();
        side.twin.meet();
        side.twin.meet();
        side.peer.send(vec![0u64], 5).wait().unwrap();
        side.peer.flush().wait().unwrap();
        side.twin.meet();
    }
}

fn links_that_rest_hear_their_next_message(side: &mut Side) {
    many_endpoints(side, 12);
}

fn many_endpoints(side: &mut Side, count: usize) {
    limit(Resource::Nofile, None);
    let let_them_rest = || {
        for _ in 0..4 {
            for _ in 0..5000 {
                side.worker.progress();
            }
            sleep(Duration::from_millis(60));
        }
        side.twin.meet();
    };
    if side.first {
        let listener = side.worker.listen("127.0.0.1:0").unwrap();
        side.twin.send(listener.local_address().to_string().as_bytes());
        let _region = side.share(&pattern(1, MIB));
        for _ in 0..count {
            let got = side.worker.recv(vec![0u64], 1).wait().unwrap();
            got.peer.send(got.buffer, 1).wait().unwrap();
        }
        // A probe, a wait, and nobody at all must each find what comes next.
        let_them_rest();
        side.twin.meet();
        assert!(side.worker.probe(2).is_some());
        let_them_rest();
        side.worker.recv(vec![0u8], 3).wait().unwrap();
        let_them_rest();
        side.twin.meet();
        let mut left = 0;
        eventually(|| {
            left += side.worker.events().iter().filter(|event| matches!(event, Event::Left(..))).count();
            left == count
        });
    } else {
        let (address, key) = (side.twin.recv(), side.twin.recv());
        let peers: Vec<_> = (0..count).map(|_| side.worker.connect(&address).unwrap()).collect();
        (0u64..).zip(&peers).for_each(|(index, peer)| drop(peer.send(vec![index], 1)));
        for (index, peer) in (0u64..).zip(&peers) {
            assert_eq!(
                side.worker.recv(vec![0u64], Filter::tag(1).peer(peer)).wait().unwrap().buffer,
                [index]
            );
        }
        let_them_rest();
        peers[1].send(vec![0u8], 2).wait().unwrap();
        peers[1].flush().wait().unwrap();
        side.twin.meet();
        let_them_rest();
        peers[2].send_sync(vec![0u8], 3).wait().unwrap();
        let_them_rest();
        let got = peers[3].get_into(vec![0; MIB], &peers[3].open(&key).unwrap(), None).wait().unwrap();
        assert_bytes(&got.buffer, &pattern(1, MIB));
        side.twin.meet();
        let closes: Vec<_> = peers.iter().map(|peer| peer.close()).collect();
        assert!(closes.into_iter().all(|close| close.wait().is_ok()));
    }
}

fn an_idle_worker_never_wakes(side: &mut Side) {
    trade(&side.worker, &side.peer, Kind::Heap, MIB);
    await_exit_of_helper_threads();
    // Whether the worker's threads sleep, and how often they have run.
    let activity = || {
        let threads = std::fs::read_dir("/proc/self/task").unwrap().map(|thread| thread.unwrap().path());
        let read = |thread: &std::path::Path, file| std::fs::read_to_string(thread.join(file)).unwrap();
        let ours = threads.filter(|thread| read(thread, "comm").starts_with("memferry"));
        ours.map(|thread| {
            read(&thread, "status")
                .lines()
                .filter(|line| line.contains("State") || line.contains("ctxt"))
                .collect::<String>()
        })
        .collect::<Vec<_>>()
    };
    eventually(|| {
        let before = activity();
        assert_eq!(before.len(), 1);
        sleep(Duration::from_secs(1));
        activity() == before && before[0].contains("sleeping")
    });
}

fn a_million_spans_move_and_too_many_are_refused(side: &mut Side) {
    const SPANS: u64 = 1_000_000;
    let source = pattern(1, 3 * SPANS as usize);
    if !side.first {
        let _region = side.share(&source);
        return side.twin.meet();
    }
    let (theirs, pool) =
        (side.open(), side.worker.register(vec![POISON; source.len()], Access::Read).unwrap());
    let reversed =
        (0..SPANS).map(|index| Span { local: 3 * index, remote: 3 * (SPANS - 1 - index), length: 3 });
    side.peer.get(&Batch::new().spans(&pool, &theirs, reversed), None).wait().unwrap();

    let endless = std::iter::repeat(Span { local: 0, remote: 0, length: 1 });
    let refusal = side.peer.get(&Batch::new().spans(&pool, &theirs, endless), None).wait().unwrap_err();
    assert_says(&refusal.error, ErrorKind::InvalidArgument, "16777216");
    fails(side.peer.notify(&vec![0; MIB + 1]).wait(), ErrorKind::InvalidArgument);
    assert_bytes(
        &pool.revoke().wait().unwrap().buffer,
        &source.rchunks(3).flatten().copied().collect::<Vec<_>>(),
    );
    side.twin.meet();
}

/// The same bytes over and over, which take memory only once.
fn repeated(period: &[u8], length: usize) -> u64 {
    let (file, length) =
        (memfd_create("period", MemfdFlags::CLOEXEC).unwrap(), length.next_multiple_of(period.len()));
    assert_eq!(rustix::io::write(&file, period), Ok(period.len()));
    // SAFETY: the fixed mappings replace only the reservation that was just made.
    unsafe {
        let start = mmap_anonymous(null_mut(), length, ProtFlags::empty(), MapFlags::PRIVATE).unwrap();
        for offset in (0..length).step_by(period.len()) {
            mmap(
                start.add(offset),
                period.len(),
                ProtFlags::READ,
                MapFlags::SHARED | MapFlags::FIXED,
                &file,
                0,
            )
            .unwrap();
        }
        start as u64
    }
}

fn messages_over_2_and_4_gibibytes_arrive_whole(side: &mut Side) {
    let period = pattern(1, PERIOD);
    for length in LARGE {
        if side.first {
            let got = side.worker.recv(vec![0u8; length + 1], 1).wait().unwrap();
            assert_eq!((got.length, got.buffer[length]), (length as u64, 0));
            got.buffer[..length].chunks(PERIOD).for_each(|part| assert_bytes(part, &period[..part.len()]));
        } else {
            side.peer.send(raw(repeated(&period, length), length), 1).wait().unwrap();
        }
    }
}

fn messages_over_2_and_4_gibibytes_cross_the_gpu(side: &mut Side) {
    let (period, mut part) = (pattern(1, PERIOD), vec![0; PERIOD]);
    for length in LARGE {
        let mut buffer = DeviceBuffer::new(0, length).unwrap();
        let parts = (0..length).step_by(PERIOD).map(|offset| (offset as u64, PERIOD.min(length - offset)));
        if side.first {
            let buffer = side.worker.recv(buffer, 1).wait().unwrap().buffer;
            for (offset, size) in parts {
                buffer.read(offset, &mut part[..size]).unwrap();
                assert_bytes(&part[..size], &period[..size]);
            }
        } else {
            parts.for_each(|(offset, size)| buffer.write(offset, &period[..size]).unwrap());
            side.peer.send(buffer, 1).wait().unwrap();
        }
    }
}

//! Short operations that skip the general path: those on mapped memory, gathered puts, and eager sends from a GPU.

use std::ffi::CStr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use memferry::{Access, Atomic, Buffer, Done, ErrorKind, Path, RemoteRegion, Request, Worker};
use memferry_testkit::{Case, Gpu, assert_bytes, pattern, sim};

use crate::support::Placement::{Loopback, Processes, Sandboxed};
use crate::support::{
    A_WHILE, Any, KIB, Kind, MIB, POISON, Scenario, Setup, Side, contents, eventually, fails, overwrite,
    peek, raw,
};

memferry_testkit::cases![
    Scenario,
    short_operations_finish_within_their_calls,
    short_operations_keep_to_bounds_rights_and_fences,
    short_puts_stop_once_a_revocation_has_quiesced,
    mapped_atomics_exclude_those_that_the_owner_makes,
];

const GATHERING: [(&str, Scenario); 2] = [
    ("gathered_puts_share_requests_and_keep_to_fences", gathered_puts_share_requests_and_keep_to_fences),
    ("a_close_fails_gathered_puts_that_have_not_left", a_close_fails_gathered_puts_that_have_not_left),
];

const ON_THE_SIMULATED_GPU: [(&str, Scenario); 3] = [
    (
        "an_eager_gpu_send_past_the_budget_waits_for_its_receive",
        an_eager_gpu_send_past_the_budget_waits_for_its_receive,
    ),
    ("an_eager_gpu_send_outlasts_its_copy_to_the_host", an_eager_gpu_send_outlasts_its_copy_to_the_host),
    ("a_close_waits_for_an_eager_sends_copy_to_the_host", a_close_waits_for_an_eager_sends_copy_to_the_host),
];

pub(crate) fn cases() -> Vec<Case> {
    let mapped = Setup { placement: Processes, kinds: [Kind::Heap, Kind::Shared] };
    let mut cases: Vec<_> =
        CASES.iter().map(|&(name, scenario)| mapped.case(Gpu::Absent, name, scenario)).collect();
    cases.extend(Setup::on_the_host(&[Loopback, Sandboxed], &GATHERING));
    for (gpu, placement) in [(Gpu::Simulated, Processes), (Gpu::Simulated, Loopback), (Gpu::Real, Processes)]
    {
        let setup = Setup { placement, kinds: [Kind::Cuda; 2] };
        cases.push(setup.case(
            gpu,
            "gpu_sends_are_eager_within_their_limit",
            gpu_sends_are_eager_within_their_limit,
        ));
    }
    let on_gpus = Setup { placement: Processes, kinds: [Kind::Cuda; 2] };
    cases.extend(ON_THE_SIMULATED_GPU.map(|(name, scenario)| on_gpus.case(Gpu::Simulated, name, scenario)));
    cases
}

/// Opens the peer's region, and waits until the peer has described it.
fn open_now(side: &Side) -> RemoteRegion {
    let theirs = side.open();
    let _ = side.peer.get_into(vec![0u8; 1], &theirs, None).wait();
    theirs
}

/// The outcome of a request that was over when its call returned. Only such a request is no worker's own, so that any
/// worker may watch it.
fn finished_at_once<T: memferry::Outcome>(request: Request<T>, stranger: &Worker) -> T {
    assert!(stranger.watch(&request, 0).is_ok(), "the operation took the general path");
    request.wait().map_err(|failure| failure.error).unwrap()
}

fn short_operations_finish_within_their_calls(side: &mut Side) {
    if !side.first {
        let region = side.share(&[POISON; 32]);
        side.twin.meet();
        let expected = [&[POISON; 3][..], b"hello", &7u64.to_le_bytes(), &[POISON; 16]].concat();
        return assert_eq!(peek(&region, 0), expected);
    }
    let (theirs, stranger) = (open_now(side), Worker::new().unwrap());
    let at = |offset| theirs.view().offset(offset);
    let put = finished_at_once(side.peer.put_from(&b"hello"[..], at(3), None), &stranger);
    let swap = finished_at_once(side.peer.atomic(at(8), Atomic::Swap(7u64)), &stranger);
    let get = finished_at_once(side.peer.get_into(vec![0u8; 6], at(3), None), &stranger);
    assert_eq!([put.path, swap.path, get.path], [Path::Mapped; 3]);
    assert_eq!(
        (put.length, swap.previous, &get.buffer[..]),
        (5, u64::from_le_bytes([POISON; 8]), &b"hello\x07"[..])
    );
    let counters = side.peer.counters().into_iter().find(|counters| counters.path == Path::Mapped).unwrap();
    assert_eq!((counters.sent.bytes, counters.received.bytes), (5 + 8, 1 + 6));
    side.twin.meet();
}

fn short_operations_keep_to_bounds_rights_and_fences(side: &mut Side) {
    const SIZE: usize = 8 * MIB;
    if !side.first {
        let regions = [Access::ReadWrite, Access::Read, Access::Write]
            .map(|access| side.worker.register(side.poisoned(SIZE), access).unwrap());
        regions.iter().for_each(|region| side.twin.send(region.key()));
        side.twin.meet();
        return regions[1..].iter().for_each(|region| assert_bytes(&peek(region, 0), &vec![POISON; SIZE]));
    }
    let [theirs, read_only, write_only] = [(); 3].map(|()| open_now(side));
    let put = |view| side.peer.put_from(vec![1u8; 8], view, None).wait();
    let get = |view| side.peer.get_into(vec![0u8; 8], view, None).wait();
    let add = |view| side.peer.atomic(view, Atomic::Add(1u64)).wait();
    for offset in [SIZE as u64 - 7, u64::MAX - 3] {
        fails(put(theirs.view().offset(offset)), ErrorKind::OutOfBounds);
        fails(get(theirs.view().offset(offset)), ErrorKind::OutOfBounds);
    }
    fails(put(read_only.view()), ErrorKind::AccessDenied);
    fails(get(write_only.view()), ErrorKind::AccessDenied);
    fails(add(read_only.view()), ErrorKind::AccessDenied);
    fails(add(write_only.view()), ErrorKind::AccessDenied);
    fails(add(theirs.view().offset(4)), ErrorKind::InvalidArgument);

    let long = side.peer.put_from(vec![2u8; SIZE], &theirs, None);
    side.peer.fence().unwrap();
    assert_eq!(get(theirs.view().offset(SIZE as u64 - 8)).unwrap().buffer, [2; 8]);
    long.wait().unwrap();
    side.twin.meet();
}

fn short_puts_stop_once_a_revocation_has_quiesced(side: &mut Side) {
    for _ in 0..30 {
        if side.first {
            let theirs = open_now(side);
            side.twin.meet();
            let put = || side.peer.put_from(&[1u8; 64][..], &theirs, None).wait().err();
            assert_eq!(std::iter::repeat_with(put).flatten().next().unwrap().kind(), ErrorKind::Revoked);
            side.twin.meet();
        } else {
            let mut memory = side.poisoned(64);
            let region =
                side.worker.register(raw(memory.memory().as_ptr() as u64, 64), Access::ReadWrite).unwrap();
            side.twin.send(region.key());
            side.twin.meet();
            while peek(&region, 0)[0] != 1 {
                std::thread::yield_now();
            }
            assert!(region.revoke().wait_quiesced(Duration::from_secs(60)));
            overwrite(&mut memory, &[POISON; 64]);
            side.twin.meet();
            assert_eq!(contents(&memory), [POISON; 64]);
        }
    }
}

/// The owner updates the word with its own instructions, and its worker does so for a peer on TCP.
fn mapped_atomics_exclude_those_that_the_owner_makes(side: &mut Side) {
    const ASKED: u64 = 500;
    if side.first {
        let theirs = open_now(side);
        let (stop, mut count) = (side.worker.recv(Vec::<u8>::new(), 1), 0u64);
        side.twin.meet();
        while !stop.is_finished() {
            side.peer.atomic(&theirs, Atomic::Add(1u64)).wait().unwrap();
            count += 1;
        }
        return side.twin.send(&count.to_le_bytes());
    }
    let memory = side.buffer(&[0; 8]);
    // SAFETY: the word is aligned, and the region keeps it until the function ends.
    let word = unsafe { AtomicU64::from_ptr(memory.memory().as_ptr().cast_mut().cast()) };
    let region = side.worker.register(memory, Access::ReadWrite).unwrap();
    side.twin.send(region.key());
    let distant = Worker::builder().set("transports", "tcp").set("net_devices", "lo").build().unwrap();
    let owner = distant.connect(side.worker.address()).unwrap();
    let counter = owner.open(region.key()).unwrap();
    side.twin.meet();
    for _ in 0..ASKED {
        assert_eq!(owner.atomic(&counter, Atomic::Add(1u64)).wait().unwrap().path, Path::TcpInline);
        word.fetch_add(1, SeqCst);
    }
    side.peer.send(Vec::<u8>::new(), 1).wait().unwrap();
    let mapped = u64::from_le_bytes(side.twin.recv().try_into().unwrap());
    assert_eq!(word.load(SeqCst), mapped + 2 * ASKED);
}

/// Makes a gathered put of each word of `bytes`, backwards, and returns the requests of the batches.
fn put_words(side: &Side, bytes: &[u8], theirs: &RemoteRegion) -> Vec<Request> {
    let mut batches = Vec::new();
    for (index, word) in bytes.chunks(8).enumerate().rev() {
        let new_batch = side.peer.put_gathered(word, theirs.view().offset(8 * index as u64), batches.last());
        batches.extend(new_batch);
    }
    batches
}

fn gathered_puts_share_requests_and_keep_to_fences(side: &mut Side) {
    const SIZE: usize = 16 * KIB;
    if !side.first {
        let _region = side.share(&[POISON; SIZE]);
        return side.twin.meet();
    }
    let theirs = open_now(side);
    side.twin.stop();
    let batches = put_words(side, &pattern(1, SIZE), &theirs);
    assert_eq!(batches.len(), 2, "the first put leaves alone, and the others gather behind it");
    side.peer.fence().unwrap();
    let get = side.peer.get_into(vec![0u8; SIZE], &theirs, None);
    side.twin.resume();
    assert_bytes(&get.wait().unwrap().buffer, &pattern(1, SIZE));
    assert_eq!(batches.into_iter().map(|batch| batch.wait().unwrap().length).sum::<u64>(), SIZE as u64);
    side.twin.meet();
}

fn a_close_fails_gathered_puts_that_have_not_left(side: &mut Side) {
    if !side.first {
        let _region = side.share(&[POISON; 64]);
        return side.twin.meet();
    }
    let theirs = open_now(side);
    side.twin.stop();
    let unsent = put_words(side, &[1; 64], &theirs).pop().unwrap();
    let close = side.peer.close();
    fails(unsent.wait(), ErrorKind::Closed);
    side.twin.resume();
    close.wait().unwrap();
    side.twin.meet();
}

fn gpu_sends_are_eager_within_their_limit(side: &mut Side) {
    const LIMIT: usize = 1000;
    side.reconnect(Worker::builder().set("gpu_eager_limit", LIMIT));
    let mut sent = side.peer.send(side.buffer(&pattern(1, LIMIT)), 1).wait().unwrap();
    assert_eq!(sent.path, side.inline_path());
    overwrite(&mut sent.buffer, &pattern(2, LIMIT));
    side.peer.write(sent.buffer).wait().unwrap();
    let longer = side.peer.send(side.poisoned(LIMIT + 1), 1);
    assert!(!longer.wait_timeout(A_WHILE));
    side.twin.meet();

    let got = side.worker.recv(side.poisoned(LIMIT), 1).wait().unwrap();
    assert_bytes(&contents(&got.buffer), &pattern(1, LIMIT));
    let read = side.peer.read_exact(side.poisoned(LIMIT)).wait().unwrap();
    assert_bytes(&contents(&read.buffer), &pattern(2, LIMIT));
    side.worker.recv(side.poisoned(LIMIT + 1), 1).wait().unwrap();
    longer.wait().unwrap();

    let posted_in_time = side.worker.recv(side.poisoned(LIMIT), 2);
    side.twin.meet();
    side.peer.send(side.buffer(&pattern(3, LIMIT)), 2).wait().unwrap();
    let got = posted_in_time.wait().unwrap();
    assert_eq!(got.path, if side.inline_path() == Path::Inline { Path::CudaIpc } else { side.inline_path() });
    assert_bytes(&contents(&got.buffer), &pattern(3, LIMIT));
}

const COPY: &CStr = c"cuMemcpyAsync";

/// Returns once the peer has demanded the payload, and the copy to the host is stuck in the driver.
fn send_and_block_its_download(side: &mut Side) -> Request<Done<Any>> {
    let (source, copies) = (side.buffer(&pattern(1, KIB)), sim::calls(COPY));
    sim::block(COPY, true);
    let send = side.peer.send(source, 1);
    eventually(|| sim::calls(COPY) > copies);
    send
}

fn an_eager_gpu_send_outlasts_its_copy_to_the_host(side: &mut Side) {
    side.reconnect(Worker::builder().set("gpu_eager_limit", KIB));
    if !side.first {
        side.twin.meet();
        assert!(side.worker.claim(1).is_none(), "removing it would leave its sender waiting");
        let got = side.worker.recv(side.poisoned(KIB), 1).wait().unwrap();
        assert_bytes(&contents(&got.buffer), &pattern(1, KIB));
        side.twin.meet();
        return side.twin.meet();
    }
    let (send, flush) = (send_and_block_its_download(side), side.peer.flush());
    side.twin.meet();
    side.twin.meet();
    assert!(!send.wait_timeout(A_WHILE) && !flush.is_finished());
    sim::block(COPY, false);
    flush.wait().unwrap();
    assert!(send.peek());
    assert_eq!(send.wait().unwrap().path, Path::CudaIpc);
    side.twin.meet();
}

fn an_eager_gpu_send_past_the_budget_waits_for_its_receive(side: &mut Side) {
    const SIZE: usize = 8 * KIB;
    const COUNT: u64 = 200;
    side.reconnect(Worker::builder().set("gpu_eager_limit", SIZE).set("receive_budget", MIB));
    let sends: Vec<_> = (0..COUNT).map(|tag| side.peer.send(side.buffer(&pattern(tag, SIZE)), tag)).collect();
    side.peer.flush().wait().unwrap();
    let finished = sends.iter().filter(|send| send.peek()).count();
    assert!((MIB / SIZE * 9 / 10..=MIB / SIZE).contains(&finished), "{finished} finished without a receive");
    side.twin.meet();
    for tag in (0..COUNT).rev() {
        let got = side.worker.claim(tag).unwrap().recv(side.poisoned(SIZE)).wait().unwrap();
        assert_bytes(&contents(&got.buffer), &pattern(tag, SIZE));
    }
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
}

fn a_close_waits_for_an_eager_sends_copy_to_the_host(side: &mut Side) {
    side.reconnect(Worker::builder().set("gpu_eager_limit", KIB));
    if side.first {
        let (send, close) = (send_and_block_its_download(side), side.peer.close());
        assert!(!send.wait_timeout(A_WHILE) && !close.is_finished());
        sim::block(COPY, false);
        fails(send.wait(), ErrorKind::Closed);
        close.wait().unwrap();
    }
    side.twin.meet();
}

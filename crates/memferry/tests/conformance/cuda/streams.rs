//! Stream order.

use std::time::Duration;

use memferry::{Access, Batch, Buffer, CudaStream, ErrorKind, Filter, Worker};
use memferry_testkit::{assert_bytes, cuda, pattern, sim};

use super::new_stream;
use crate::support::{
    A_WHILE, Any, Kind, MIB, POISON, Scenario, Side, allocate, contents, eventually, fails, peek, raw,
};

memferry_testkit::cases![
    Scenario,
    a_send_after_a_slow_kernel_delivers_its_output,
    a_late_message_keeps_its_place_and_holds_up_no_other,
    a_receive_after_a_stream_spares_what_the_stream_still_reads,
    a_write_and_a_read_follow_their_streams,
    a_batch_after_a_stream_waits_and_so_does_its_flush,
    a_fence_and_a_flush_can_follow_a_stream,
    a_late_operation_can_be_cancelled,
    a_late_message_fails_when_its_sender_dies,
    a_waiting_stream_survives_a_first_transfer,
    a_waiting_stream_survives_an_eviction,
    a_waiting_stream_survives_the_peers_death,
    a_wait_that_would_deadlock_times_out,
    a_capturing_stream_is_refused,
    streams_may_not_take_every_hardware_queue,
];

const FOREVER: Duration = Duration::MAX;

fn address(buffer: &Any) -> u64 {
    buffer.memory().as_ptr() as u64
}

/// A buffer that is never freed, because freeing blocks while a stream waits.
fn lasting(kind: Kind, bytes: &[u8]) -> u64 {
    address(Box::leak(Box::new(allocate(kind, bytes))))
}

fn a_send_after_a_slow_kernel_delivers_its_output(side: &mut Side) {
    let _current = cuda::enter(cuda::primary(0));
    let (stream, handle) = new_stream();
    let kinds =
        [(Kind::Cuda, MIB), (Kind::Vmm, MIB), (Kind::Pool, MIB), (Kind::Managed, MIB), (Kind::Pinned, 100)];
    for (value, (kind, size)) in (1..).zip(kinds) {
        if side.first {
            let got = side.worker.recv(allocate(kind, &vec![POISON; size]), 1).wait().unwrap();
            assert_bytes(&contents(&got.buffer), &vec![value; size]);
        } else {
            let buffer = allocate(kind, &vec![0; size]);
            stream.fill_after(Duration::from_millis(100), address(&buffer), size, value);
            side.peer.after(handle).send(buffer, 1).wait().unwrap();
        }
    }
    // SAFETY: a default stream always exists.
    let default = unsafe { CudaStream::from_raw(std::ptr::null_mut()) };
    assert_eq!(side.peer.after(default).send(vec![1u8], 2).wait().unwrap().path, side.inline_path());
}

fn a_late_message_keeps_its_place_and_holds_up_no_other(side: &mut Side) {
    let _current = cuda::enter(cuda::primary(0));
    if side.first {
        let [late, prompt] = [(); 2].map(|()| side.worker.recv(side.poisoned(MIB), 1));
        assert_bytes(&contents(&prompt.wait().unwrap().buffer), &pattern(2, MIB));
        assert!(!late.wait_timeout(A_WHILE));
        side.twin.meet();
        return assert_bytes(&contents(&late.wait().unwrap().buffer), &[7; MIB]);
    }
    let ((stream, handle), [late, prompt]) =
        (new_stream(), [1, 2].map(|seed| lasting(Kind::Cuda, &pattern(seed, MIB))));
    let hold = stream.hold();
    stream.fill_after(Duration::ZERO, late, MIB, 7);
    let send = side.peer.after(handle).send(raw(late, MIB), 1);
    side.peer.send(raw(prompt, MIB), 1).wait().unwrap();
    side.twin.meet();
    drop(hold);
    send.wait().unwrap();
}

fn a_receive_after_a_stream_spares_what_the_stream_still_reads(side: &mut Side) {
    let _current = cuda::enter(cuda::primary(0));
    let (stream, handle) = new_stream();
    for (kind, size, claimed) in
        [(Kind::Cuda, MIB, false), (Kind::Pinned, 100, false), (Kind::Cuda, MIB, true)]
    {
        let (buffer, copy) =
            (lasting(kind, &pattern(1 + u64::from(!side.first), size)), lasting(Kind::Cuda, &[0; MIB]));
        side.twin.meet();
        if !side.first {
            side.peer.send(raw(buffer, size), 1).wait().unwrap();
            continue;
        }
        let hold = stream.hold();
        stream.copy(buffer, copy, size);
        let receive = match claimed {
            false => side.worker.recv(raw(buffer, size), Filter::tag(1).after(handle)),
            true => {
                eventually(|| side.worker.probe(1).is_some());
                side.worker.claim(Filter::tag(1).after(handle)).unwrap().recv(raw(buffer, size))
            }
        };
        assert!(!receive.wait_timeout(A_WHILE));
        drop(hold);
        assert_bytes(&contents(&receive.wait().unwrap().buffer), &pattern(2, size));
        assert_bytes(&contents(&raw(copy, size)), &pattern(1, size));
    }
}

fn a_write_and_a_read_follow_their_streams(side: &mut Side) {
    let _current = cuda::enter(cuda::primary(0));
    let ((stream, handle), buffer) = (new_stream(), lasting(Kind::Cuda, &[POISON; MIB + 1]));
    let hold = stream.hold();
    stream.fill_after(Duration::ZERO, buffer, MIB + 1, 7 + u8::from(side.first));
    let request = match side.first {
        true => side.peer.after(handle).read_exact(raw(buffer, MIB + 1)),
        false => side.peer.after(handle).write(raw(buffer, MIB)),
    };
    if !side.first {
        side.peer.write(vec![9u8]).wait().unwrap();
        side.twin.meet();
    }
    assert!(!request.wait_timeout(A_WHILE));
    drop(hold);
    if side.first {
        assert!(!request.wait_timeout(A_WHILE));
        side.twin.meet();
        assert_bytes(&contents(&request.wait().unwrap().buffer), &[&[7; MIB][..], &[9]].concat());
    } else {
        request.wait().unwrap();
    }
}

fn a_batch_after_a_stream_waits_and_so_does_its_flush(side: &mut Side) {
    if !side.first {
        let region = side.share(&[0; 2 * MIB]);
        assert_eq!(side.next_notification(), b"prompt");
        side.twin.meet();
        assert_eq!(side.next_notification(), b"late");
        return assert_bytes(&peek(&region, 0), &[[7; MIB], [1; MIB]].concat());
    }
    let _current = cuda::enter(cuda::primary(0));
    let ((stream, handle), theirs, source) = (new_stream(), side.open(), lasting(Kind::Cuda, &[1; MIB]));
    let pool = side.worker.register(raw(source, MIB), Access::Read).unwrap();
    let into = |block| Batch::new().blocks(&pool, &[0], &theirs, &[block], MIB as u64);
    let hold = stream.hold();
    stream.fill_after(Duration::ZERO, source, MIB, 7);
    let (late, flush) = (side.peer.after(handle).put(&into(0), Some(b"late")), side.peer.flush());
    side.peer.put(&into(1), Some(b"prompt")).wait().unwrap();
    assert!(!flush.wait_timeout(A_WHILE));
    side.twin.meet();
    drop(hold);
    flush.wait().unwrap();
    assert_eq!(late.wait().unwrap().path, side.path(1));
}

fn a_fence_and_a_flush_can_follow_a_stream(side: &mut Side) {
    let _current = cuda::enter(cuda::primary(0));
    let (stream, handle) = new_stream();
    for fenced in [false, true] {
        let (hold, late) = (stream.hold(), side.peer.after(handle));
        let request = if fenced {
            late.fence().unwrap();
            side.peer.put(&Batch::new(), None)
        } else {
            late.flush()
        };
        assert!(!request.wait_timeout(A_WHILE));
        drop(hold);
        request.wait().unwrap();
    }
}

fn a_late_operation_can_be_cancelled(side: &mut Side) {
    let (_current, region) = (cuda::enter(cuda::primary(0)), side.register(&pattern(1, MIB)));
    let ((stream, handle), buffer) = (new_stream(), raw(lasting(Kind::Cuda, &[0; MIB]), MIB));
    let (theirs, late) =
        (side.peer.open(&side.twin.exchange(region.key())).unwrap(), side.peer.after(handle));
    let hold = stream.hold();
    for request in [late.send(buffer, 1), late.put_from(buffer, &theirs, Some(b"never"))] {
        request.cancel();
        fails(request.wait(), ErrorKind::Cancelled);
    }
    let receive = side.worker.recv(buffer, Filter::tag(2).after(handle));
    receive.cancel();
    fails(receive.wait(), ErrorKind::Cancelled);
    drop(hold);
    stream.synchronize();
    side.peer.flush().wait().unwrap();
    side.twin.meet();
    assert!(side.worker.probe(Filter::any()).is_none() && side.worker.notifications().is_empty());
    assert_bytes(&peek(&region, 0), &pattern(1, MIB));
}

fn a_late_message_fails_when_its_sender_dies(side: &mut Side) {
    if !side.first {
        let _current = cuda::enter(cuda::primary(0));
        let ((stream, handle), buffer) = (new_stream(), side.buffer(&pattern(1, MIB)));
        let (_hold, _send) = (stream.hold(), side.peer.after(handle).send(buffer, 1));
        side.twin.await_death();
    }
    eventually(|| side.worker.probe(1).is_some());
    let receive = side.worker.recv(side.poisoned(MIB), 1);
    side.kill_second();
    assert_bytes(&contents(&fails(receive.wait(), ErrorKind::PeerLost)), &[POISON; MIB]);
}

/// Each route for the first time, with the application only ever waiting for its stream.
fn a_waiting_stream_survives_a_first_transfer(side: &mut Side) {
    let pairs = [
        (Kind::Cuda, Kind::Cuda),
        (Kind::Vmm, Kind::Cuda),
        (Kind::OpenPool, Kind::Pool),
        (Kind::Pool, Kind::Vmm),
        (Kind::Pool, Kind::Pool),
        (Kind::Heap, Kind::Cuda),
        (Kind::Shared, Kind::Cuda),
    ];
    let _current = cuda::enter(cuda::primary(0));
    let (stream, handle) = new_stream();
    for (seed, (from, to)) in (0..).zip(pairs) {
        if !side.first {
            let buffer = raw(lasting(from, &pattern(seed, MIB)), MIB);
            side.twin.meet();
            side.peer.send(buffer, 1).wait().unwrap();
            continue;
        }
        let [buffer, copy] = [to, Kind::Cuda].map(|kind| lasting(kind, &[POISON; MIB]));
        let receive = side.worker.recv(raw(buffer, MIB), 1);
        handle.wait_for(&receive, FOREVER).unwrap();
        stream.copy(buffer, copy, MIB);
        assert!(!receive.wait_timeout(A_WHILE) && !stream.is_done());
        side.twin.meet();
        stream.synchronize();
        assert_bytes(&contents(&raw(copy, MIB)), &pattern(seed, MIB));
        receive.wait().unwrap();
    }
    // The kernel and its first table are needed only after the stream has begun to wait.
    let (ours, copy) = (raw(lasting(Kind::Cuda, &pattern(9, MIB)), MIB), lasting(Kind::Cuda, &[0; MIB]));
    let region = side.worker.register(ours, Access::Read).unwrap();
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    let (out, (other, other_handle)) = (lasting(Kind::Cuda, &[0; MIB]), new_stream());
    let hold = other.hold();
    let get = side.peer.after(other_handle).get_into(raw(out, MIB), theirs.view().rows(4096, 4096), None);
    handle.wait_for(&get, FOREVER).unwrap();
    stream.copy(out, copy, MIB);
    drop(hold);
    stream.synchronize();
    assert_bytes(&contents(&raw(copy, MIB)), &pattern(9, MIB));
    side.twin.meet();
}

fn a_waiting_stream_survives_an_eviction(side: &mut Side) {
    let kinds =
        [Kind::Cuda, Kind::Cuda, Kind::Vmm, Kind::OpenPool, Kind::Shared, Kind::Cuda, Kind::Cuda, Kind::Cuda];
    if !side.first {
        let region = side.share(&pattern(9, MIB));
        side.twin.meet();
        let revocation = region.revoke();
        for (seed, kind) in (0..).zip(kinds) {
            side.peer.send(allocate(kind, &pattern(seed, MIB)), 1).wait().unwrap();
        }
        assert!(!revocation.wait_timeout(A_WHILE), "the peer cannot unmap while its stream waits");
        side.peer.send(vec![1u8], 2).wait().unwrap();
        return drop(revocation.wait().unwrap());
    }
    drop(Worker::builder().idle_gpu_mappings(1, u64::MAX).build().unwrap());
    let _current = cuda::enter(cuda::primary(0));
    let ((stream, handle), out, own) =
        (new_stream(), raw(lasting(Kind::Cuda, &[0; MIB]), MIB), side.poisoned(MIB));
    let theirs = side.open();
    side.peer.get_into(out, &theirs, None).wait().unwrap();
    let last = side.worker.recv(vec![0u8], 2);
    handle.wait_for(&last, FOREVER).unwrap();
    drop(own);
    side.twin.meet();
    for seed in 0..kinds.len() {
        side.worker.recv(out, 1).wait().unwrap();
        assert_bytes(&contents(&out), &pattern(seed as u64, MIB));
    }
    assert!(!sim::is_active() || super::opens() <= 4, "mappings that cannot be closed are bounded too");
    stream.synchronize();
    last.wait().unwrap();
    eventually(|| !sim::is_active() || sim::imports() == 0);
}

fn a_waiting_stream_survives_the_peers_death(side: &mut Side) {
    if !side.first {
        let _kept = [Kind::Cuda, Kind::Vmm, Kind::OpenPool, Kind::Heap]
            .map(|kind| side.peer.send(allocate(kind, &pattern(1, MIB)), 1).wait().unwrap());
        side.twin.await_death();
    }
    let _current = cuda::enter(cuda::primary(0));
    let ((stream, handle), out) = (new_stream(), lasting(Kind::Cuda, &[0; MIB]));
    (0..4).for_each(|_| drop(side.worker.recv(raw(out, MIB), 1).wait().unwrap()));
    let receive = side.worker.recv(raw(out, MIB), Filter::tag(1).peer(&side.peer));
    handle.wait_for(&receive, FOREVER).unwrap();
    stream.fill_after(Duration::ZERO, out, MIB, 7);
    side.kill_second();
    stream.synchronize();
    assert_bytes(&contents(&fails(receive.wait(), ErrorKind::PeerLost)), &[7; MIB]);
    eventually(|| !sim::is_active() || sim::imports() == 0);
}

fn a_wait_that_would_deadlock_times_out(side: &mut Side) {
    if !side.first {
        side.twin.meet();
        return drop(side.peer.send(side.buffer(&pattern(1, MIB)), 1).wait().unwrap());
    }
    let _current = cuda::enter(cuda::primary(0));
    let ((_stream, handle), foreign) = (new_stream(), allocate(Kind::Managed, &[0; 100]));
    let receive = side.worker.recv(side.poisoned(MIB), 1);
    handle.wait_for(&receive, A_WHILE).unwrap();
    drop(foreign);
    side.twin.meet();
    fails(receive.wait(), ErrorKind::TimedOut);
}

fn a_capturing_stream_is_refused(side: &mut Side) {
    let _current = cuda::enter(cuda::primary(0));
    let ((stream, handle), buffer) = (new_stream(), raw(lasting(Kind::Cuda, &[0; MIB]), MIB));
    stream.capturing(|| {
        fails(side.peer.after(handle).send(buffer, 1).wait(), ErrorKind::InvalidArgument);
        fails(side.peer.after(handle).notify(b"never").wait(), ErrorKind::InvalidArgument);
        fails(side.worker.recv(buffer, Filter::tag(1).after(handle)).wait(), ErrorKind::InvalidArgument);
        assert!(side.peer.after(handle).fence().unwrap_err().to_string().contains("capturing"));
        assert!(handle.wait_for(&side.peer.flush(), FOREVER).unwrap_err().to_string().contains("capturing"));
    });
}

fn streams_may_not_take_every_hardware_queue(side: &mut Side) {
    if !side.first {
        side.twin.meet();
        return drop(side.peer.send(side.buffer(&pattern(1, MIB)), 1).wait().unwrap());
    }
    let _current = cuda::enter(cuda::primary(0));
    let (streams, receive) = ([(); 8].map(|()| new_stream()), side.worker.recv(side.poisoned(MIB), 1));
    for (_, handle) in streams[..7].iter().chain(&streams[..1]) {
        handle.wait_for(&receive, FOREVER).unwrap();
    }
    assert_eq!(streams[7].1.wait_for(&receive, FOREVER).unwrap_err().kind(), ErrorKind::InvalidArgument);
    side.twin.meet();
    streams.iter().for_each(|(stream, _)| stream.synchronize());
    assert_bytes(&contents(&receive.wait().unwrap().buffer), &pattern(1, MIB));
}

//! The ways to learn that a request has finished, and who owns its buffer meanwhile.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Duration;

use memferry::{Access, Batch, ErrorKind, Filter, Memory, RawBuffer, Slice, Worker};
use memferry_testkit::{assert_bytes, pattern};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::support::{A_WHILE, KIB, MIB, Scenario, Side, eventually, fails};

memferry_testkit::cases![
    Scenario,
    a_wait_that_times_out_leaves_the_request_pending,
    requests_are_futures_that_need_no_runtime,
    finished_requests_are_drained_by_token,
    the_descriptor_wakes_an_event_loop,
    a_dropped_send_keeps_its_buffer_until_it_is_delivered,
    dropping_a_region_revokes_it,
    read_only_buffers_are_not_written,
    impossible_buffers_and_settings_are_refused,
    a_full_ring_drains_while_the_receiver_is_away,
    many_threads_share_a_worker,
    no_wake_up_is_lost_between_spinning_and_sleeping,
    handlers_can_answer,
];

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Polls only when woken.
fn block_on<F: Future>(future: F) -> F::Output {
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(std::thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::park(),
        }
    }
}

fn a_wait_that_times_out_leaves_the_request_pending(side: &mut Side) {
    let receive = side.worker.recv(vec![0.0f32; 2], 1);
    assert!(
        !receive.is_finished() && !receive.wait_timeout(Duration::ZERO) && !receive.wait_timeout(A_WHILE)
    );
    side.twin.meet();
    side.peer.send(vec![1.5f32, -2.0], 1).wait().unwrap();
    assert!(receive.wait_timeout(Duration::MAX));
    assert_eq!(receive.wait().unwrap().buffer, [1.5, -2.0]);
}

fn requests_are_futures_that_need_no_runtime(side: &mut Side) {
    fn can_be_spawned<F: Future + Send>(future: F) -> F {
        future
    }
    let (worker, peer, first) = (&side.worker, &side.peer, side.first);
    block_on(can_be_spawned(async move {
        for (round, size) in (0..300).zip([8, 100 * KIB, 3 * MIB].into_iter().cycle()) {
            if first == (round % 2 == 0) {
                peer.send(pattern(round, size), round).await.unwrap();
            } else {
                assert_bytes(
                    &worker.recv(vec![0u8; size], round).await.unwrap().buffer,
                    &pattern(round, size),
                );
            }
        }
    }));
}

fn finished_requests_are_drained_by_token(side: &mut Side) {
    let receives: Vec<_> = (0..100).map(|tag| side.worker.recv(vec![0u64], tag)).collect();
    (0..).zip(&receives).for_each(|(token, receive)| side.worker.watch(receive, token).unwrap());
    assert_eq!(Worker::new().unwrap().watch(&receives[0], 0).unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert!(side.worker.finished().is_empty());
    side.twin.meet();
    (0..100).rev().for_each(|tag| drop(side.peer.send(vec![tag], tag).wait().unwrap()));
    let mut tokens = side.worker.finished();
    while tokens.len() < 100 {
        side.worker.wait(None);
        side.worker.finished_into(&mut tokens);
    }
    assert!(tokens.into_iter().eq((0..100).rev()));
    assert!(receives.into_iter().map(|receive| receive.wait().unwrap().buffer[0]).eq(0..100));

    side.worker.watch(&side.peer.send(vec![0u8], 500), 7).unwrap();
    assert_eq!(side.worker.finished(), [7]);
}

fn the_descriptor_wakes_an_event_loop(side: &mut Side) {
    let is_readable = |timeout: Option<&Timespec>| {
        poll(&mut [PollFd::new(&side.worker, PollFlags::IN)], timeout).unwrap() == 1
    };
    for round in 0..20u8 {
        if side.first {
            while !side.worker.arm() {}
            assert!(!is_readable(Some(&Timespec::default())) && !side.worker.wait(Some(Duration::ZERO)));
            side.twin.meet();
            assert!(is_readable(None));
            assert_eq!(side.worker.notifications()[0].bytes, [round]);
        } else {
            side.twin.meet();
            side.peer.notify(&[round]).wait().unwrap();
        }
    }
}

fn a_dropped_send_keeps_its_buffer_until_it_is_delivered(side: &mut Side) {
    let payload = Arc::new(pattern(1, MIB));
    drop(side.peer.send(payload.clone(), 1));
    assert_eq!(Arc::strong_count(&payload), 2);
    side.twin.meet();
    assert_bytes(&side.worker.recv(vec![0u8; MIB], 1).wait().unwrap().buffer, &payload);
    eventually(|| !side.worker.progress() && Arc::strong_count(&payload) == 1);
}

fn dropping_a_region_revokes_it(side: &mut Side) {
    let weights = Arc::new(pattern(1, 100));
    let region = side.worker.register(weights.clone(), Access::Read).unwrap();
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    assert_bytes(&side.peer.get_into(vec![0u8; 100], &theirs, None).wait().unwrap().buffer, &weights);
    side.twin.meet();
    drop(region);
    eventually(|| !side.worker.progress() && Arc::strong_count(&weights) == 1);
    side.twin.meet();
    fails(side.peer.get_into(vec![0u8; 100], &theirs, None).wait(), ErrorKind::Revoked);
}

fn read_only_buffers_are_not_written(side: &mut Side) {
    let (constant, region) = (Arc::new(vec![1u8; 8]), side.register(&[2; 8]));
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    fails(side.worker.recv(constant.clone(), 1).wait(), ErrorKind::AccessDenied);
    fails(side.peer.get_into(constant.clone(), &theirs, None).wait(), ErrorKind::AccessDenied);
    fails(side.worker.register(constant.clone(), Access::ReadWrite), ErrorKind::AccessDenied);
    let readable = side.worker.register(constant.clone(), Access::Read).unwrap();
    fails(side.peer.get(&Batch::new().whole(&readable, &theirs), None).wait(), ErrorKind::AccessDenied);
    assert_eq!(readable.write(0, 0, &[0]).unwrap_err().kind(), ErrorKind::AccessDenied);
    assert_eq!(*constant, [1; 8]);
    side.twin.meet();
}

fn impossible_buffers_and_settings_are_refused(side: &mut Side) {
    // SAFETY: the library refuses these before it touches them.
    let [null, wrapping] =
        [0, usize::MAX - 3].map(|address| unsafe { RawBuffer::new(Memory::new(address as *const u8, 8)) });
    fails(side.peer.send(null, 1).wait(), ErrorKind::BadPointer);
    fails(side.worker.recv(wrapping, 1).wait(), ErrorKind::BadPointer);
    assert_eq!(fails(Slice::new(vec![1u8; 4], 2..5), ErrorKind::OutOfBounds), [1; 4]);
    fails(side.peer.send_active(vec![0u8], 1, &vec![0; MIB + 1]).wait(), ErrorKind::InvalidArgument);
    let region = side.register(&[0; 8]);
    for (part, offset) in [(0, 5), (0, u64::MAX), (1, 0)] {
        assert_eq!(region.read(part, offset, &mut [0; 4]).unwrap_err().kind(), ErrorKind::OutOfBounds);
    }
    for percent in [0, 101] {
        assert_eq!(
            Worker::builder().gpu_share(percent).build().unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
    }
    assert_eq!(memferry::DeviceBuffer::new(0, 8).unwrap_err().kind(), ErrorKind::Cuda);
    assert_eq!(memferry::SharedBuffer::new(usize::MAX).unwrap_err().kind(), ErrorKind::System);
}

/// Both flood at once, over many laps of the ring, with sizes that leave payload where headers later go.
fn a_full_ring_drains_while_the_receiver_is_away(side: &mut Side) {
    let message = |index: u64| {
        pattern(
            index,
            fastrand::Rng::with_seed(index).usize(..if index.is_multiple_of(50) { 32 * KIB } else { 300 }),
        )
    };
    let sends: Vec<_> = (0..30_000).map(|index| side.peer.send(message(index), index)).collect();
    if side.first {
        side.peer.flush().wait().unwrap();
    }
    side.twin.meet();
    let mut buffer = vec![0u8; 32 * KIB];
    for index in 0..30_000 {
        let got = side.worker.recv(buffer, Filter::any()).wait().unwrap();
        assert_eq!(got.tag, index);
        assert_bytes(&got.buffer[..got.length as usize], &message(index));
        buffer = got.buffer;
    }
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
}

fn many_threads_share_a_worker(side: &mut Side) {
    let region = side.register(&pattern(1, MIB));
    let (theirs, worker, peer) =
        (&side.peer.open(&side.twin.exchange(region.key())).unwrap(), &side.worker, &side.peer);
    std::thread::scope(|scope| {
        for tag in 0..6 {
            scope.spawn(move || {
                for (round, size) in (0..100).zip([8, 5000, 100 * KIB].into_iter().cycle()) {
                    let (send, get) = (
                        peer.send(pattern(round + tag, size), tag),
                        peer.get_into(vec![0u8; size], theirs, None),
                    );
                    assert_bytes(
                        &worker.recv(vec![0u8; size], tag).wait().unwrap().buffer,
                        &pattern(round + tag, size),
                    );
                    assert_bytes(&get.wait().unwrap().buffer[..8], &pattern(1, 8));
                    send.wait().unwrap();
                }
            });
        }
    });
    side.twin.meet();
}

fn no_wake_up_is_lost_between_spinning_and_sleeping(side: &mut Side) {
    let mut random = fastrand::Rng::with_seed(side.first.into());
    for round in 0..2000u64 {
        if side.first == round.is_multiple_of(2) {
            std::thread::sleep(Duration::from_micros(random.u64(..300)));
            side.peer.send(vec![round], 1).wait().unwrap();
        } else {
            assert_eq!(side.worker.recv(vec![0u64], 1).wait().unwrap().buffer, [round]);
        }
    }
}

fn handlers_can_answer(side: &mut Side) {
    side.worker.set_handler(1, |message| {
        drop(message.envelope().peer.send(message.header().to_ascii_uppercase(), 2))
    });
    side.peer.send_active(&b""[..], 1, b"ping").wait().unwrap();
    let answer = side.worker.recv(vec![0u8; 4], 2);
    side.twin.meet();
    eventually(|| !side.worker.progress() && answer.is_finished());
    assert_eq!(answer.wait().unwrap().buffer, b"PING");
}

//! The application's code, and its standard error, may block, panic or call back. None of that may stop a worker.

use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use memferry::{Endpoint, Worker};
use memferry_testkit::{Case, assert_bytes, pattern};
use rustix::fs::{OFlags, fcntl_setfl};

use crate::support::{Kind, MIB, Placement, Scenario, Setup, Side, eventually, trade};

memferry_testkit::cases![
    Scenario,
    a_full_standard_error_does_not_freeze_the_worker,
    a_subscriber_may_call_the_worker,
    a_panicking_waker_does_not_end_the_service_thread,
];

pub(crate) fn cases() -> Vec<Case> {
    Setup::on_the_host(&[Placement::Processes], CASES)
}

/// Connects the first process's worker to new ones of the second, and closes each connection. It logs both at `DEBUG`,
/// from the service thread as well as from the caller's.
fn connect_and_close(side: &Side, worker: &Worker) {
    let use_and_close = |worker: &Worker, peer: Endpoint| {
        trade(worker, &peer, Kind::Heap, MIB);
        side.twin.meet();
        peer.close().wait().unwrap();
    };
    for _ in 0..3 {
        let new = (!side.first).then(|| Worker::new().unwrap());
        let worker = new.as_ref().unwrap_or(worker);
        use_and_close(worker, worker.connect(side.twin.exchange(worker.address())).unwrap());
    }
}

fn replace_standard_error(with: BorrowedFd<'_>) {
    // SAFETY: nothing in this process owns descriptor 2.
    assert_eq!(unsafe { libc::dup2(with.as_raw_fd(), 2) }, 2);
}

fn a_full_standard_error_does_not_freeze_the_worker(side: &mut Side) {
    if !side.first {
        return connect_and_close(side, &side.worker);
    }
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while writer.write(b".").is_ok() {}
    fcntl_setfl(&writer, OFlags::empty()).unwrap();
    let original = std::io::stderr().as_fd().try_clone_to_owned().unwrap();
    replace_standard_error(writer.as_fd());

    connect_and_close(side, &Worker::builder().set("log_level", "debug").build().unwrap());

    // The lines were kept, and come out once there is room.
    let mut text = String::new();
    while text.matches("is connected").count() < 3 {
        let mut bytes = [0; 4096];
        let length = reader.read(&mut bytes).unwrap();
        text += String::from_utf8_lossy(&bytes[..length]).trim_start_matches('.');
    }
    replace_standard_error(original.as_fd());
}

fn a_subscriber_may_call_the_worker(side: &mut Side) {
    if !side.first {
        return connect_and_close(side, &side.worker);
    }
    let (worker, calls) = (Arc::new(Worker::new().unwrap()), Arc::new(AtomicUsize::new(0)));
    let (its_worker, its_calls) = (worker.clone(), calls.clone());
    let writer = move || {
        its_worker.progress();
        its_calls.fetch_add(1, SeqCst);
        std::io::sink()
    };
    tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(writer).init();
    connect_and_close(side, &worker);
    eventually(|| calls.load(SeqCst) >= 6);
}

/// Notes the name of each thread that wakes it, and panics.
#[derive(Default)]
struct PanickingWaker(Mutex<Vec<String>>);

impl Wake for PanickingWaker {
    fn wake(self: Arc<Self>) {
        self.0.lock().unwrap().push(std::thread::current().name().unwrap_or_default().to_owned());
        // Unlike `panic!`, this passes the test runner's hook, which would abort.
        std::panic::resume_unwind(Box::new("the executor has gone"));
    }
}

fn a_panicking_waker_does_not_end_the_service_thread(side: &mut Side) {
    if !side.first {
        let theirs = side.open();
        for tag in 0..2 {
            side.twin.meet();
            side.peer.send(vec![tag as u8], tag).wait().unwrap();
        }
        side.twin.meet();
        assert_bytes(
            &side.peer.get_into(vec![0; MIB], &theirs, None).wait().unwrap().buffer,
            &pattern(0, MIB),
        );
        // Only the service thread can answer a new caller.
        Worker::new().unwrap().connect(side.twin.recv()).unwrap().flush().wait().unwrap();
        return side.twin.meet();
    }
    let (_region, wakes) = (side.share(&pattern(0, MIB)), Arc::new(PanickingWaker::default()));
    let (waker, mut receives) =
        (Waker::from(wakes.clone()), [0, 1].map(|tag| side.worker.recv(vec![9u8], tag)));
    for receive in &mut receives {
        assert!(Pin::new(receive).poll(&mut Context::from_waker(&waker)).is_pending());
    }
    for count in 1..=2 {
        side.twin.meet();
        eventually(|| wakes.0.lock().unwrap().len() == count);
    }
    assert_eq!(*wakes.0.lock().unwrap(), ["memferry"; 2]);
    side.twin.meet();
    side.twin.send(side.worker.address());
    side.twin.meet();
    assert_eq!(receives.map(|receive| receive.wait().unwrap().buffer), [[0], [1]]);
}

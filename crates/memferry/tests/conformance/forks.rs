//! Children of `fork`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use memferry::{Access, Batch, ErrorKind, SharedBuffer, Worker};
use memferry_testkit::{Case, Gpu, assert_bytes, pattern};

use crate::support::Placement::{Network, Processes, Rdma};
use crate::support::{
    Kind, MIB, Scenario, Setup, Side, allocate, assert_says, contents, fails, mappings, raw, trade,
};

const CASES: &[(&str, Scenario)] = &[
    (
        "a_child_gets_errors_and_leaves_its_parent_unharmed",
        a_child_gets_errors_and_leaves_its_parent_unharmed,
    ),
    ("a_child_that_lingers_hides_no_death", |side| a_child_that_lingers_hides_no_death(side, fork)),
];

/// These take a peer that can see the parent's process.
const ON_ONE_HOST: &[(&str, Scenario)] = &[
    ("a_bare_clone_hides_no_death", |side| a_child_that_lingers_hides_no_death(side, bare_clone)),
    ("a_bare_clone_keeps_no_address_alive", a_bare_clone_keeps_no_address_alive),
];

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Setup::on_the_host(&[Processes, Network, Rdma], CASES);
    cases.extend(Setup::on_the_host(&[Processes], ON_ONE_HOST));
    let on_gpu = Setup { placement: Processes, kinds: [Kind::Cuda; 2] };
    cases.extend([Gpu::Simulated, Gpu::Real].map(|gpu| on_gpu.case(gpu, CASES[0].0, CASES[0].1)));
    cases.push(Case::new(
        Gpu::Absent,
        "a_new_worker_works_whatever_was_locked_at_the_fork",
        a_new_worker_works_whatever_was_locked_at_the_fork,
    ));
    cases
}

/// True in the child.
pub(crate) fn fork() -> bool {
    // SAFETY: what a child may do with the library is what is under test.
    unsafe { libc::fork() == 0 }
}

/// The same with no handlers run, so that the child holds our sockets.
fn bare_clone() -> bool {
    // SAFETY: such a child makes only system calls.
    unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) == 0 }
}

pub(crate) fn exit_child() -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(0) }
}

pub(crate) fn assert_child_passed() {
    let (_, status) = rustix::process::wait(rustix::process::WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
}

/// Raw pointers make it ask what kind of memory they are.
fn use_new_workers() {
    let [sender, receiver] = [(); 2].map(|()| Worker::new().unwrap());
    let (source, destination) = (pattern(1, MIB), SharedBuffer::new(MIB).unwrap());
    let send = sender.connect(receiver.address()).unwrap().send(raw(source.as_ptr() as u64, MIB), 1);
    assert_bytes(&receiver.recv(destination, 1).wait().unwrap().buffer, &source);
    send.wait().unwrap();
}

fn a_child_gets_errors_and_leaves_its_parent_unharmed(side: &mut Side) {
    if side.first {
        let keys = [side.open(), side.open()];
        let _send = side.peer.send(side.buffer(&pattern(3, MIB)), 2);
        side.peer.flush().wait().unwrap();
        side.twin.meet();
        side.twin.meet();
        for theirs in keys {
            let got = side.peer.get_into(side.poisoned(MIB), &theirs, None).wait().unwrap();
            assert_bytes(&contents(&got.buffer), &pattern(1, MIB));
        }
        side.peer.send(vec![9u8], 3).wait().unwrap();
        trade(&side.worker, &side.peer, side.kind(), MIB);
        return;
    }
    let region = side.share(&pattern(1, MIB));
    let (lease, listener) = (region.lease(Access::Read).unwrap(), side.worker.listen("127.0.0.1:0").unwrap());
    side.twin.send(lease.key());
    side.twin.meet();
    let (pending, message) = (side.worker.recv(vec![0u8], 3), side.worker.claim(2).unwrap());
    if fork() {
        assert_eq!(mappings("memferry-link"), []);
        assert!(pending.is_finished() && !side.worker.progress() && !side.worker.wait(None));
        for error in [
            pending.wait().unwrap_err().error,
            side.peer.send(vec![0u8], 1).wait().unwrap_err().error,
            side.peer.put(&Batch::new(), None).wait().unwrap_err().error,
            side.peer.close().wait().unwrap_err().error,
            side.worker.recv(vec![0u8], 1).wait().unwrap_err().error,
            side.worker.register(vec![0u8], Access::Read).unwrap_err().error,
            side.worker.connect(side.worker.address()).unwrap_err(),
            region.read(0, 0, &mut [0]).unwrap_err(),
        ] {
            assert_says(&error, ErrorKind::Closed, "inherited through fork");
        }
        drop((lease, listener, message, region));
        side.worker = Worker::new().unwrap();
        use_new_workers();
        exit_child();
    }
    assert_child_passed();
    assert_bytes(&contents(&message.recv(side.poisoned(MIB)).wait().unwrap().buffer), &pattern(3, MIB));
    Worker::new().unwrap().connect(listener.local_address().to_string()).unwrap().flush().wait().unwrap();
    side.twin.meet();
    assert_eq!(pending.wait().unwrap().buffer, [9]);
    trade(&side.worker, &side.peer, side.kind(), MIB);
}

/// The child lingers until the first process is done.
fn leave_a_child(start: fn() -> bool) {
    if start() {
        let _ = rustix::io::read(std::io::stdin(), &mut [0]);
        exit_child();
    }
}

fn a_bare_clone_keeps_no_address_alive(side: &mut Side) {
    if !side.first {
        leave_a_child(bare_clone);
        side.twin.send(side.worker.address());
        side.twin.await_death();
    }
    let (address, [early, late]) = (side.twin.recv(), [(); 2].map(|()| Worker::new().unwrap()));
    side.twin.stop();
    let flush = early.connect(&address).unwrap().flush();
    side.kill_second();
    fails(flush.wait(), ErrorKind::Unreachable);
    assert_eq!(late.connect(&address).unwrap_err().kind(), ErrorKind::Unreachable);
}

fn a_child_that_lingers_hides_no_death(side: &mut Side, start: fn() -> bool) {
    if !side.first {
        leave_a_child(start);
        side.twin.send(&[]);
        side.twin.await_death();
    }
    side.twin.recv();
    let send = side.peer.send_sync(vec![0u8], 1);
    side.kill_second();
    fails(send.wait(), ErrorKind::PeerLost);
}

fn a_new_worker_works_whatever_was_locked_at_the_fork() {
    let is_done = AtomicBool::new(false);
    use_new_workers();
    std::thread::scope(|scope| {
        for work in [use_new_workers, || drop(allocate(Kind::Shared, &[0]))] {
            let is_done = &is_done;
            scope.spawn(move || {
                while !is_done.load(Relaxed) {
                    work()
                }
            });
        }
        for _ in 0..100 {
            if fork() {
                use_new_workers();
                exit_child();
            }
            assert_child_passed();
        }
        is_done.store(true, Relaxed);
    });
}

//! Long copies in host memory, on the copy threads.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use memferry::{Access, Batch, Buffer, ErrorKind, Path, Worker};
use memferry_testkit::{Case, Gpu, assert_bytes, pattern};
use rustix::mm::{MprotectFlags, mprotect};

use crate::forks::{assert_child_passed, exit_child, fork};
use crate::pages::Pages;
use crate::support::{
    A_WHILE, KIB, Kind, MIB, POISON, Placement, Scenario, Setup, Side, allocate, contents, deny_process_vm,
    eventually, fails, framed, overwrite,
};
use crate::{failures, host, one_sided, survival};

const THREADS: usize = 3;
/// Long enough for the threads, even if the peer takes half.
const CONTIGUOUS: Pages = Pages::of(1, 3 * MIB + 5);
/// In both of these, tasks and staging slots end in the middle of a row.
const WIDE_ROWS: Pages = Pages { parts: 3, blocks: 70, rows: 3, row_size: 9 * KIB + 1 };
const NARROW_ROWS: Pages = Pages { parts: 2, blocks: 3000, rows: 3, row_size: 200 };

memferry_testkit::cases![
    Scenario,
    scattered_and_contiguous_copies_land_exactly,
    a_cancelled_get_writes_nothing_once_it_has_finished,
];

/// Scenarios of other files, whose copies are long enough.
const BORROWED: [&str; 5] = [
    "spans_of_any_size_and_alignment",
    "a_revoked_region_is_left_alone",
    "a_cancelled_put_stops_writing_and_does_not_notify",
    "a_death_in_mid_transfer_ends_every_request",
    "memory_is_safe_to_reuse_once_a_stopped_writer_is_cancelled_or_revoked",
];

const BY_PROCESS_VM: &[(&str, Scenario)] = &[
    ("a_pointer_that_faults_fails_its_request", a_pointer_that_faults_fails_its_request),
    ("a_denial_falls_back_to_staging", a_denial_falls_back_to_staging),
];

const IN_ONE_WORKER: &[(&str, fn())] = &[
    ("threads_come_with_a_long_copy_and_go_again", threads_come_with_a_long_copy_and_go_again),
    ("there_are_none_if_the_setting_is_zero", there_are_none_if_the_setting_is_zero),
    ("a_child_of_fork_starts_its_own", a_child_of_fork_starts_its_own),
];

pub(crate) fn cases() -> Vec<Case> {
    use Kind::{Cuda, Heap, Shared};
    use Placement::{OneProcess, Processes, Sandboxed};

    let mut cases = Vec::new();
    for (gpu, placement, kinds) in [
        (Gpu::Absent, OneProcess, [Heap, Heap]),
        (Gpu::Absent, Processes, [Heap, Shared]),
        (Gpu::Absent, Processes, [Shared, Heap]),
        (Gpu::Absent, Processes, [Heap, Heap]),
        (Gpu::Absent, Sandboxed, [Heap, Heap]),
        (Gpu::Simulated, Processes, [Heap, Cuda]),
    ] {
        let mut others = one_sided::CASES.to_vec();
        if placement != OneProcess {
            others.extend([failures::CASES, survival::CASES].concat());
        }
        let mut scenarios = CASES.to_vec();
        scenarios.extend(others.into_iter().filter(|(name, _)| BORROWED.contains(name)));
        if (placement, kinds) == (Processes, [Heap, Heap]) {
            scenarios.extend(BY_PROCESS_VM);
        }
        cases.extend(scenarios.into_iter().map(|(name, scenario)| {
            let name = format!("copy_threads::{name}");
            Setup { placement, kinds }.series(gpu, &name, vec![this_path_uses_the_threads, scenario])
        }));
    }
    let alone = |&(name, body): &(&str, fn())| Case::new(Gpu::Absent, &format!("copy_threads::{name}"), body);
    cases.extend(IN_ONE_WORKER.iter().map(alone));
    cases.into_iter().map(|case| case.env("MEMFERRY_COPY_THREADS", THREADS.to_string())).collect()
}

fn running_threads() -> usize {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let names = tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("comm")).ok());
    names.filter(|name| name.trim() == "memferry-copy").count()
}

/// The most copy threads that ran at once during the work. Idle threads exit, so on a busy machine they may be gone afterwards.
fn most_threads_during(work: impl FnOnce()) -> usize {
    let (working, finished) = mpsc::channel::<()>();
    let watcher = std::thread::spawn(move || {
        let mut most = 0;
        while finished.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout) {
            most = most.max(running_threads());
        }
        most.max(running_threads())
    });
    work();
    drop(working);
    watcher.join().unwrap()
}

fn this_path_uses_the_threads(side: &mut Side) {
    let ours = most_threads_during(|| {
        CONTIGUOUS.get_and_put(side, side.first, side.path(MIB), |bytes| side.buffer(bytes));
    });
    let theirs = side.twin.exchange(&[ours as u8])[0];
    assert!(ours <= THREADS);
    assert!(ours > 0 || theirs > 0, "no copy thread has run");
}

fn scattered_and_contiguous_copies_land_exactly(side: &mut Side) {
    for (pages, path) in [
        (Pages { parts: 3, ..Pages::of(1, MIB + 1) }, side.path(MIB)),
        (WIDE_ROWS, side.path(MIB)),
        (NARROW_ROWS, side.path_of_small_pieces(MIB)),
    ] {
        pages.get_and_put(side, side.first, path, |bytes| side.buffer(bytes));
    }
    // A copy of this size bypasses the caches.
    const SIZE: usize = 32 * MIB + 3;
    if side.first {
        let got = side.worker.recv(side.framed(&vec![POISON; SIZE], 9), 1).wait().unwrap();
        assert_eq!(got.path, side.path(SIZE));
        assert_bytes(&contents(&got.buffer.into_inner()), &framed(&pattern(1, SIZE), 9));
    } else {
        side.peer.send(side.buffer(&pattern(1, SIZE)), 1).wait().unwrap();
    }
}

fn a_cancelled_get_writes_nothing_once_it_has_finished(side: &mut Side) {
    const SIZE: usize = 16 * MIB;
    if !side.first {
        let _region = side.share(&pattern(1, SIZE));
        return side.twin.meet();
    }
    let (theirs, poison) = (side.open(), vec![POISON; SIZE]);
    let mut buffer = side.peer.get_into(side.poisoned(SIZE), &theirs, None).wait().unwrap().buffer;
    for pause in 0..8 {
        let get = side.peer.get_into(buffer, &theirs, None);
        let _ = get.wait_timeout(Duration::from_micros(pause * 200));
        get.cancel();
        buffer = match get.wait() {
            Ok(got) => got.buffer,
            cancelled => fails(cancelled, ErrorKind::Cancelled),
        };
        overwrite(&mut buffer, &poison);
        std::thread::sleep(A_WHILE);
        assert_bytes(&contents(&buffer), &poison);
    }
    let got = side.peer.get_into(buffer, &theirs, None).wait().unwrap();
    assert_eq!(got.path, side.path(SIZE));
    assert_bytes(&contents(&got.buffer), &pattern(1, SIZE));
    side.twin.meet();
}

/// The tasks before and after the one that meets the bad page succeed.
fn a_pointer_that_faults_fails_its_request(side: &mut Side) {
    const SIZE: usize = 16 * MIB;
    let broken = host::sparse(SIZE);
    // SAFETY: the pages are of that mapping, and only the kernel will touch them.
    unsafe {
        mprotect(broken.memory().as_ptr().add(3 * MIB).cast_mut().cast(), 64 * KIB, MprotectFlags::empty())
    }
    .unwrap();
    let (whole, broken) =
        (side.register(&pattern(1, SIZE)), side.worker.register(broken, Access::ReadWrite).unwrap());
    let [their_whole, their_broken] =
        [whole.key(), broken.key()].map(|key| side.peer.open(&side.twin.exchange(key)).unwrap());
    if side.first {
        for batch in [Batch::new().whole(&broken, &their_whole), Batch::new().whole(&whole, &their_broken)] {
            fails(side.peer.get(&batch, None).wait(), ErrorKind::BadPointer);
            fails(side.peer.put(&batch, None).wait(), ErrorKind::BadPointer);
        }
    }
    CONTIGUOUS.get_and_put(side, side.first, Path::ProcessVm, |bytes| side.buffer(bytes));
}

fn a_denial_falls_back_to_staging(side: &mut Side) {
    deny_process_vm();
    side.twin.meet();
    WIDE_ROWS.get_and_put(side, side.first, Path::Staged, |bytes| side.buffer(bytes));
}

/// Copies between two regions of the worker, and returns how many copy threads that took.
fn threads_used(worker: &Worker, pages: Pages) -> usize {
    let [source, destination] =
        [1, 2].map(|seed| pages.cache(worker, seed, |bytes| allocate(Kind::Heap, bytes)));
    let batch = pages.batch(&source, &destination);
    let threads =
        most_threads_during(|| assert_eq!(worker.copy(&batch, None).wait().unwrap().path, Path::InProcess));
    pages.assert_put(&destination, [1, 2]);
    threads
}

fn threads_come_with_a_long_copy_and_go_again() {
    let worker = Worker::new().unwrap();
    for pages in [Pages::of(1, 8), Pages::of(1, MIB), Pages::of(1000, KIB)] {
        assert_eq!(threads_used(&worker, pages), 0);
    }
    for _ in 0..2 {
        assert!((1..=THREADS).contains(&threads_used(&worker, WIDE_ROWS)));
        eventually(|| running_threads() == 0);
    }
}

fn there_are_none_if_the_setting_is_zero() {
    let worker = Worker::builder().set("copy_threads", 0).build().unwrap();
    for pages in [CONTIGUOUS, WIDE_ROWS, NARROW_ROWS] {
        assert_eq!(threads_used(&worker, pages), 0);
    }
}

/// The parent's threads are at work when it forks.
fn a_child_of_fork_starts_its_own() {
    let worker = Worker::new().unwrap();
    let [source, destination] =
        [1, 2].map(|seed| WIDE_ROWS.cache(&worker, seed, |bytes| allocate(Kind::Heap, bytes)));
    let batch = WIDE_ROWS.batch(&source, &destination);
    worker.copy(&batch, None).wait().unwrap();
    for _ in 0..5 {
        WIDE_ROWS.refill(&destination, 2);
        let copies = [(); 4].map(|()| worker.copy(&batch, None));
        if fork() {
            assert_eq!(running_threads(), 0);
            fails(worker.copy(&batch, None).wait(), ErrorKind::Closed);
            let own = Worker::new().unwrap();
            assert!(threads_used(&own, CONTIGUOUS) > 0);
            exit_child();
        }
        copies.into_iter().for_each(|copy| assert_eq!(copy.wait().unwrap().path, Path::InProcess));
        WIDE_ROWS.assert_put(&destination, [1, 2]);
        assert_child_passed();
    }
}

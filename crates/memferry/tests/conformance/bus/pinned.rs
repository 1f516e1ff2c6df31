//! Copies between the first side's pinned memory and the second side's GPU. Between two processes, the first makes
//! them all.

use memferry::{Access, Batch, ErrorKind, Path, Span};
use memferry_cuda::status;
use memferry_testkit::{assert_bytes, cuda, pattern, sim};

use super::{
    BATCHES_OF_LONG_BLOCKS, LONG_BLOCKS, Registered, SHORT_BLOCKS, address, direct_path,
    launches_and_batches, on_own_pages,
};
use crate::pages::Pages;
use crate::support::{
    Any, KIB, Kind, MIB, POISON, Placement, Scenario, Side, allocate, contents, eventually, fails, peek, raw,
};

memferry_testkit::cases![
    Scenario,
    short_blocks_take_a_few_multiprocessors,
    long_blocks_take_the_copy_engines,
    messages_go_directly_either_way,
    both_directions_run_at_once,
    memory_that_is_unregistered_meanwhile_is_staged,
];

pub(super) const SIMULATED: &[(&str, Scenario)] =
    &[("a_failed_batch_fails_its_request_alone", a_failed_batch_fails_its_request_alone)];

#[derive(Clone, Copy)]
enum PinnedBy {
    HostAlloc,
    HostRegister,
    Worker,
}

impl PinnedBy {
    const ALL: [Self; 3] = [Self::HostAlloc, Self::HostRegister, Self::Worker];

    /// Pinned memory on the first side, and GPU memory on the second.
    fn buffer(self, side: &Side, bytes: &[u8]) -> Any {
        match self {
            Self::HostRegister if side.first => Box::new(Registered::new(bytes)),
            Self::Worker if side.first => Box::new(side.worker.pin(on_own_pages(bytes))),
            _ => side.buffer(bytes),
        }
    }
}

/// Each side in turn gets and puts. Each of those four copies must take these launches and batches.
fn copy_from_either_side(side: &Side, pages: Pages, each: [u64; 2], allocate: impl Fn(&[u8]) -> Any) {
    let before = launches_and_batches();
    side.twin.meet();
    for starts in [side.first, !side.first] {
        pages.get_and_put(side, starts, direct_path(side), &allocate);
    }
    if let Some((before, after)) = before.zip(launches_and_batches()) {
        let copies = if side.first || side.setup.placement == Placement::OneProcess { 4 } else { 0 };
        assert_eq!([after[0] - before[0], after[1] - before[1]], each.map(|count| count * copies));
    }
    side.twin.meet();
}

/// Tries each way of pinning, and then each other kind of GPU memory that can be reached directly.
fn copy_with_every_kind(side: &Side, pages: Pages, each: [u64; 2]) {
    use Kind::{ClosedVmm, Managed, OpenPool, Pool, Vmm};
    for pinned_by in PinnedBy::ALL {
        copy_from_either_side(side, pages, each, |bytes| pinned_by.buffer(side, bytes));
    }
    let kinds: &[Kind] = match side.setup.placement {
        Placement::OneProcess => &[Vmm, OpenPool, Pool, ClosedVmm, Managed],
        _ => &[Vmm, OpenPool],
    };
    for &kind in kinds {
        let kind = if side.first { Kind::Pinned } else { kind };
        copy_from_either_side(side, pages, each, |bytes| allocate(kind, bytes));
    }
}

fn short_blocks_take_a_few_multiprocessors(side: &mut Side) {
    copy_with_every_kind(side, SHORT_BLOCKS, [1, 0]);
    if side.first && sim::is_active() {
        assert!((2..=16).contains(&sim::last_grid()), "{} blocks", sim::last_grid());
    }
}

fn long_blocks_take_the_copy_engines(side: &mut Side) {
    copy_with_every_kind(side, LONG_BLOCKS, [0, BATCHES_OF_LONG_BLOCKS]);
    let allocate = |bytes: &[u8]| side.buffer(bytes);
    // A span for each part, and then a single span, which needs no batch.
    copy_from_either_side(side, Pages { parts: 5, ..Pages::of(1, 200 * KIB + 3) }, [0, 1], allocate);
    copy_from_either_side(side, Pages::of(1, MIB + 3), [0, 0], allocate);
}

fn messages_go_directly_either_way(side: &mut Side) {
    for (pinned_by, size) in PinnedBy::ALL.into_iter().flat_map(|it| [(it, 100 * KIB), (it, 3 * MIB + 1)]) {
        // A short copy is not worth a turn of the other process on the GPU.
        let is_staged = size < MIB && side.setup.placement == Placement::Processes;
        let path = if is_staged { Path::Staged } else { direct_path(side) };
        for sends in [side.first, !side.first] {
            if sends {
                let sent = side.peer.send(pinned_by.buffer(side, &pattern(1, size)), 1).wait().unwrap();
                assert_eq!(sent.path, path);
            } else {
                let got = side.worker.recv(pinned_by.buffer(side, &vec![POISON; size]), 1).wait().unwrap();
                assert_eq!(got.path, path);
                assert_bytes(&contents(&got.buffer), &pattern(1, size));
            }
        }
    }
}

fn both_directions_run_at_once(side: &mut Side) {
    /// More than one queue has under way at a time.
    const PUTS: usize = 20;
    let seed = if side.first { 1 } else { 2 };
    let [short, long] =
        [SHORT_BLOCKS, LONG_BLOCKS].map(|pages| pages.cache(&side.worker, seed, |bytes| side.buffer(bytes)));
    if !side.first {
        side.twin.send(short.key());
        side.twin.send(long.key());
        side.twin.meet();
        return SHORT_BLOCKS.assert_put(&short, [1, 2]);
    }
    let (put, get) = (SHORT_BLOCKS.batch(&short, &side.open()), LONG_BLOCKS.batch(&long, &side.open()));
    if sim::is_active() {
        sim::hold_streams(true);
    }
    let mut requests: Vec<_> = (0..PUTS).map(|_| side.peer.put(&put, None)).collect();
    if sim::is_active() {
        eventually(|| sim::calls(c"cuLaunchKernel") > 0);
    }
    requests.push(side.peer.get(&get, None));
    if sim::is_active() {
        eventually(|| sim::calls(c"cuMemcpyBatchAsync") == BATCHES_OF_LONG_BLOCKS);
        assert!(sim::calls(c"cuLaunchKernel") < PUTS as u64, "the get has passed puts that still wait");
        sim::hold_streams(false);
    }
    for request in requests {
        assert_eq!(request.wait().unwrap().path, direct_path(side));
    }
    LONG_BLOCKS.assert_got(&long, [1, 2]);
    side.twin.meet();
}

fn memory_that_is_unregistered_meanwhile_is_staged(side: &mut Side) {
    // Between GPUs, a batch of this many entries would keep its launch for the next time.
    const ENTRIES: usize = 200;
    const SIZE: usize = ENTRIES * 4 * KIB;
    let _current = cuda::enter(cuda::primary(0));
    let memory: Any = if side.first { Box::new(on_own_pages(&[0; SIZE])) } else { side.poisoned(SIZE) };
    if side.first {
        cuda::register_host(address(&memory), SIZE);
    }
    let region = side.worker.register(raw(address(&memory), SIZE), Access::ReadWrite).unwrap();
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    let batch = (0..SIZE as u64).step_by(SIZE / ENTRIES).fold(Batch::new(), |batch, at| {
        batch.spans(&region, &theirs, [Span { local: at, remote: at, length: (SIZE / ENTRIES) as u64 }])
    });
    for path in [direct_path(side), Path::Staged] {
        if path == Path::Staged && side.first {
            cuda::unregister_host(address(&memory));
        }
        for (starts, is_get) in [side.first, !side.first].into_iter().flat_map(|it| [(it, true), (it, false)])
        {
            let is_source = starts != is_get;
            region.write(0, 0, &if is_source { pattern(1, SIZE) } else { vec![POISON; SIZE] }).unwrap();
            side.twin.meet();
            if starts {
                let request = if is_get { side.peer.get(&batch, None) } else { side.peer.put(&batch, None) };
                assert_eq!(request.wait().unwrap().path, path);
            }
            side.twin.meet();
            assert_bytes(&peek(&region, 0), &pattern(1, SIZE));
        }
    }
    region.revoke().wait().unwrap();
}

/// The call that fails is that of the first batch, and the last one succeeds.
fn a_failed_batch_fails_its_request_alone(side: &mut Side) {
    let cache = LONG_BLOCKS.cache(&side.worker, if side.first { 1 } else { 2 }, |bytes| side.buffer(bytes));
    if !side.first {
        side.twin.send(cache.key());
        return side.twin.meet();
    }
    let batch = LONG_BLOCKS.batch(&cache, &side.open());
    sim::fail(c"cuMemcpyBatchAsync", status::OUT_OF_MEMORY, 1);
    fails(side.peer.get(&batch, None).wait(), ErrorKind::Cuda);
    assert_eq!(side.peer.get(&batch, None).wait().unwrap().path, direct_path(side));
    LONG_BLOCKS.assert_got(&cache, [1, 2]);
    side.twin.meet();
}

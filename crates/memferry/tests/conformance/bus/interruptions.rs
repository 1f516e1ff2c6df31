//! Cancellation, revocation and death while a GPU copies pinned memory.
//!
//! The simulated GPU is held in the middle of the copy. A real one may have finished it, which is allowed for.

use memferry::{Batch, Done, ErrorKind, Failure, Path};
use memferry_testkit::{Case, Gpu, assert_bytes, pattern, sim};

use super::{LONG_BLOCKS, SHORT_BLOCKS, direct_path, launches_and_batches};
use crate::pages::Pages;
use crate::support::{
    A_WHILE, KIB, Kind, POISON, Placement, Scenario, Setup, Side, contents, eventually, fails, overwrite,
};

memferry_testkit::cases![
    Scenario,
    a_cancelled_get_writes_nothing_once_it_has_finished,
    a_revoked_region_is_not_written_once_it_is_back,
];

pub(super) fn deaths(gpu: Gpu) -> Vec<Case> {
    let case = |kinds| {
        let setup = Setup { placement: Placement::Processes, kinds };
        setup.case(gpu, "bus::a_death_in_mid_copy_ends_every_request", a_death_in_mid_copy_ends_every_request)
    };
    [[Kind::Pinned, Kind::Cuda], [Kind::Cuda, Kind::Pinned]].map(case).into()
}

fn has_simulated_copier(side: &Side) -> bool {
    sim::is_active() && side.kind() == Kind::Pinned
}

/// Both sides call this. When it returns, the simulated GPU has begun what was started, and is held until `release`.
fn begin_held<T>(side: &Side, start: impl FnOnce() -> T) -> T {
    side.twin.meet();
    let before = launches_and_batches();
    if has_simulated_copier(side) {
        sim::hold_streams(true);
    }
    side.twin.meet();
    let started = start();
    if has_simulated_copier(side) {
        eventually(|| launches_and_batches() != before);
    }
    side.twin.meet();
    started
}

fn release(side: &Side) {
    if has_simulated_copier(side) {
        sim::hold_streams(false);
    }
}

/// For the kernel and for the copy engines, with either side starting.
fn each_way(side: &Side) -> impl Iterator<Item = (Pages, bool)> {
    [SHORT_BLOCKS, LONG_BLOCKS].into_iter().flat_map(|pages| [(pages, side.first), (pages, !side.first)])
}

#[track_caller]
fn assert_succeeded_or(result: Result<Done<()>, Failure<()>>, kind: ErrorKind) {
    if let Err(failure) = result {
        assert_eq!(failure.kind(), kind, "{failure}");
    }
}

fn a_cancelled_get_writes_nothing_once_it_has_finished(side: &mut Side) {
    for (pages, starts) in each_way(side) {
        let cache = pages.cache(&side.worker, if starts { 1 } else { 2 }, |bytes| side.buffer(bytes));
        let theirs = side.peer.open(&side.twin.exchange(cache.key())).unwrap();
        let batch = pages.batch(&cache, &theirs);
        if starts {
            assert_eq!(side.peer.get(&batch, None).wait().unwrap().path, direct_path(side));
            pages.assert_got(&cache, [1, 2]);
        }
        let get = begin_held(side, || starts.then(|| side.peer.get(&batch, None)));
        if let Some(get) = &get {
            get.cancel();
            assert!(!sim::is_active() || !get.wait_timeout(A_WHILE), "the GPU has yet to write");
        }
        side.twin.meet();
        release(side);
        if let Some(get) = get {
            let result = get.wait();
            assert!(!sim::is_active() || result.is_err());
            assert_succeeded_or(result, ErrorKind::Cancelled);
            pages.refill(&cache, 3);
            side.peer.flush().wait().unwrap();
            std::thread::sleep(A_WHILE);
            pages.assert_untouched(&cache, 3);
        }
        side.twin.meet();
        cache.revoke().wait().unwrap();
    }
}

fn a_revoked_region_is_not_written_once_it_is_back(side: &mut Side) {
    for (pages, starts) in each_way(side) {
        let cache = pages.cache(&side.worker, if starts { 1 } else { 2 }, |bytes| side.buffer(bytes));
        if starts {
            let batch = pages.batch(&cache, &side.open());
            assert_eq!(side.peer.put(&batch, None).wait().unwrap().path, direct_path(side));
            let puts = begin_held(side, || [(); 4].map(|()| side.peer.put(&batch, None)));
            side.twin.meet();
            release(side);
            puts.into_iter().for_each(|put| assert_succeeded_or(put.wait(), ErrorKind::Revoked));
            side.twin.meet();
            fails(side.peer.put(&batch, None).wait(), ErrorKind::Revoked);
            side.twin.meet();
            cache.revoke().wait().unwrap();
            continue;
        }
        side.twin.send(cache.key());
        begin_held(side, || ());
        let (lengths, revocation) = (cache.lengths().to_vec(), cache.revoke());
        assert!(!sim::is_active() || !revocation.wait_timeout(A_WHILE), "the GPU has yet to write");
        side.twin.meet();
        release(side);
        let (mut parts, poison) = (revocation.wait().unwrap().buffer, vec![POISON; lengths[0] as usize]);
        parts.iter_mut().for_each(|part| overwrite(part, &poison));
        side.twin.meet();
        side.twin.meet();
        parts.iter().for_each(|part| assert_bytes(&contents(part), &poison));
    }
}

/// Both sides get and put, and whatever either writes is what was there.
fn a_death_in_mid_copy_ends_every_request(side: &mut Side) {
    const SIZE: usize = 300 * 32 * KIB;
    let region = side.register(&pattern(1, SIZE));
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    let batches = [KIB, 32 * KIB].map(|size| {
        let ids: Vec<_> = (0..SIZE / size).rev().collect();
        Batch::new().blocks(&region, &ids, &theirs, &ids, size as u64)
    });
    for batch in &batches {
        assert_eq!(side.peer.get(batch, None).wait().unwrap().path, Path::CudaIpc);
    }
    let requests: Vec<_> = begin_held(side, || {
        let both_ways = |batch| [side.peer.get(batch, None), side.peer.put(batch, None)];
        batches.iter().cycle().take(12).flat_map(both_ways).collect()
    });
    if !side.first {
        side.twin.await_death();
    }
    side.kill_second();
    release(side);
    requests.into_iter().for_each(|request| assert_succeeded_or(request.wait(), ErrorKind::PeerLost));
    assert_eq!(side.departure().kind(), ErrorKind::PeerLost);
    assert_bytes(&contents(&region.revoke().wait().unwrap().buffer), &pattern(1, SIZE));
    assert!(!sim::is_active() || sim::imports() == 0);
}

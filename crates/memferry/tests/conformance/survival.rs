//! Deaths and stops at points that a seed chooses. `memferry soak` does the same at length.

use std::time::Duration;

use memferry::{Access, Atomic, Batch, Error, ErrorKind, Filter, Outcome, Request, Worker};
use memferry_testkit::{assert_bytes, pattern, sim};

use crate::support::{
    A_WHILE, KIB, Kind, MIB, POISON, Placement, Scenario, Side, contents, eventually, fails, mappings,
    next_to_join, open_descriptors, overwrite,
};

memferry_testkit::cases![
    Scenario,
    a_kill_at_any_point_fails_its_requests_and_leaves_nothing,
    memory_is_safe_to_reuse_once_a_stopped_writer_is_cancelled_or_revoked,
];

/// Each placement and pair of kinds meets other moments.
fn moments(side: &Side) -> fastrand::Rng {
    let [first, second] = side.setup.kinds.map(|kind| kind as u64);
    fastrand::Rng::with_seed((side.setup.placement as u64) << 16 | first << 8 | second)
}

type Check = Box<dyn FnOnce() -> Result<(), Error>>;

fn checked<T: Outcome + 'static>(request: Request<T>, check: impl FnOnce(T) + 'static) -> Check {
    Box::new(move || request.wait().map(check).map_err(Error::from))
}

fn a_kill_at_any_point_fails_its_requests_and_leaves_nothing(side: &mut Side) {
    const SIZE: usize = MIB;
    let bystander = Worker::new().unwrap();
    let (to_bystander, source) = (side.worker.connect(bystander.address()).unwrap(), pattern(1, SIZE));
    to_bystander.flush().wait().unwrap();
    // The flush can finish before the bystander has mapped its side of the link.
    next_to_join(&bystander);
    let (region, mut rng) = (side.register(&source), moments(side));
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    let descriptors = open_descriptors();

    // Whatever either side writes is what was there, so that every success can be checked.
    let (last_round, mut killed) = (rng.u32(1..6), false);
    for round in 0.. {
        let mut checks = Vec::new();
        for _ in 0..6 {
            let (peer, length) = (&side.peer, [8, 20 * KIB, 100 * KIB, SIZE][rng.usize(..4)]);
            let (bytes, expected) = (&source[..length], source[..length].to_vec());
            let is_right = move |buffer| assert_bytes(&contents(&buffer), &expected);
            match rng.u32(..5) {
                0 => checks.extend([
                    checked(peer.send(side.buffer(bytes), 1), drop),
                    checked(side.worker.recv(side.poisoned(length), Filter::tag(1).peer(peer)), move |got| {
                        is_right(got.buffer)
                    }),
                ]),
                1 => checks.extend([
                    checked(peer.write(side.buffer(bytes)), drop),
                    checked(peer.read_exact(side.poisoned(length)), move |got| is_right(got.buffer)),
                ]),
                2 => checks.push(checked(peer.get_into(side.poisoned(length), &theirs, None), move |got| {
                    is_right(got.buffer)
                })),
                3 => checks.push(checked(peer.put_from(side.buffer(bytes), &theirs, Some(b"put")), drop)),
                _ => checks.extend([
                    checked(peer.atomic(&theirs, Atomic::Add(0u64)), drop),
                    checked(peer.flush(), drop),
                ]),
            }
        }
        let pause = Duration::from_micros(rng.u64(..1500));
        if side.first && round == last_round {
            side.worker.wait(Some(pause));
            side.kill_second();
            killed = true;
        }
        for error in checks.into_iter().filter_map(|check| check().err()) {
            assert!(killed && error.kind() == ErrorKind::PeerLost, "{error:?}");
        }
        if killed {
            break;
        }
    }

    assert_eq!(side.departure().kind(), ErrorKind::PeerLost);
    assert_bytes(&contents(&region.revoke().wait().unwrap().buffer), &source);
    to_bystander.send(b"unharmed".to_vec(), 1).wait().unwrap();
    assert_eq!(bystander.recv(vec![0; 8], 1).wait().unwrap().buffer, b"unharmed");
    side.peer.close().wait().unwrap();
    // Only the link to the bystander is left, and this process maps both of its ends.
    let links = mappings("memferry-link");
    for link in &links {
        let ends = links.iter().filter(|other| other.inode == link.inode && other.file_offset == 0);
        assert_eq!(ends.count(), 2, "{links:?}");
    }
    // Dropped requests give their buffers back at the next call.
    side.worker.progress();
    assert_eq!(mappings("memferry-buffer"), []);
    // The driver opens more of its own as it goes.
    if matches!(side.kind(), Kind::Heap | Kind::Shared) {
        // I/O threads close their own descriptors as they exit.
        eventually(|| open_descriptors() < descriptors);
    }
    assert!(!sim::is_active() || sim::imports() == 0);
}

fn memory_is_safe_to_reuse_once_a_stopped_writer_is_cancelled_or_revoked(side: &mut Side) {
    const SIZE: usize = 4 * MIB;
    const ROUNDS: usize = 6;
    if !side.first {
        let source = side.share(&pattern(1, SIZE));
        for _ in 0..ROUNDS {
            let batch = Batch::new().whole(&source, &side.open());
            side.peer.put(&batch, None).wait().unwrap();
            side.twin.send(&[]);
            let failure = std::iter::repeat_with(|| side.peer.put(&batch, None).wait()).find(Result::is_err);
            fails(failure.unwrap(), ErrorKind::Revoked);
            side.twin.meet();
        }
        return;
    }
    let (theirs, mut rng, reused) = (side.open(), moments(side), vec![POISON; SIZE]);
    // A NIC writes straight to GPU memory only if it may read it too.
    let is_on_gpu_by_rdma = side.setup.placement == Placement::Rdma && !side.kind().is_host();
    let access = if is_on_gpu_by_rdma { Access::ReadWrite } else { Access::Write };
    for _ in 0..ROUNDS {
        let region = side.worker.register(side.poisoned(SIZE), access).unwrap();
        side.twin.send(region.key());
        side.twin.recv();
        let get = side.peer.get_into(side.poisoned(SIZE), &theirs, None);
        let _ = get.wait_timeout(Duration::from_micros(rng.u64(..1000)));
        side.twin.stop();
        get.cancel();
        let revocation = region.revoke();

        // Whatever comes back while the writer is stopped is reused before it goes on.
        let reuse = |mut buffer| {
            overwrite(&mut buffer, &reused);
            buffer
        };
        let end_of = |get: Request<_>| match get.wait() {
            Ok(memferry::Done { buffer, .. }) => reuse(buffer),
            cancelled => reuse(fails(cancelled, ErrorKind::Cancelled)),
        };
        let early = if get.wait_timeout(A_WHILE) { Ok(end_of(get)) } else { Err(get) };
        assert!(!revocation.is_finished(), "the writer has not let go");
        side.twin.resume();
        let buffers = [reuse(revocation.wait().unwrap().buffer), early.unwrap_or_else(end_of)];
        side.twin.meet();
        side.peer.flush().wait().unwrap();
        buffers.iter().for_each(|buffer| assert_bytes(&contents(buffer), &reused));
    }
}

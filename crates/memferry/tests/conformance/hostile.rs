//! A peer that scribbles over the memory that it shares.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use memferry::{Access, Filter, Slice, Worker};
use memferry_testkit::{Case, assert_bytes, pattern};

use crate::support::{
    KIB, Mapping, POISON, Placement, Setup, Side, eventually, framed, links_other_than, mappings, trade,
};

const ROUNDS: u64 = 60;
const SIZE: usize = 256 * KIB;
const MARGIN: usize = 64 * KIB;
/// As in `link/ring.rs`.
const RING_SIZE: u64 = 384 << 10;
const CONTROL_SIZE: u64 = 64 << 10;

/// A peer that may call `process_vm_*` could write anywhere without a ring.
pub(crate) fn cases() -> Vec<Case> {
    Setup::on_the_host(
        &[Placement::Sandboxed],
        &[("scribbled_rings_harm_only_their_connection", scribbled_rings_harm_only_their_connection)],
    )
}

/// Waits until the links of earlier rounds and of calls that lost are unmapped, and gives the address of the one that is left.
fn rings_of_the_new_link(honest_links: &[Mapping]) -> u64 {
    let mut rings = Vec::new();
    eventually(|| {
        rings = links_other_than(honest_links);
        rings.retain(|mapping| mapping.file_offset == 0);
        rings.len() == 1
    });
    rings[0].address
}

fn scribble(rings: u64, rng: &mut fastrand::Rng, reach: u64) {
    let (ring, line) = (rings + rng.u64(..2) * RING_SIZE, rng.u64(..reach));
    // SAFETY: the caller keeps both rings mapped, and the worker treats whatever is in them as a peer's.
    let word = |offset: u64| unsafe { AtomicU64::from_ptr((ring + offset) as *mut u64) };
    let record = CONTROL_SIZE + 64 * line;
    match rng.u32(..8) {
        0 => word(128 * rng.u64(..3)).store(rng.u64(..) >> rng.u32(..64), Relaxed),
        // A header that the reader will take for the next.
        1 => word(record)
            .store(line << 32 | rng.u64(1..5) << 24 | rng.u64(..1 << 24) >> rng.u32(..24), Relaxed),
        2 => word(record + 8 * rng.u64(..8)).store(rng.u64(..), Relaxed),
        _ => drop(word(record + 8 * rng.u64(..8)).fetch_xor(1 << rng.u32(..64), Relaxed)),
    }
}

fn scribbled_rings_harm_only_their_connection(side: &mut Side) {
    let (guarded, mut rng) = (
        || Slice::new(framed(&[0; SIZE], MARGIN), MARGIN..MARGIN + SIZE).unwrap(),
        fastrand::Rng::with_seed(1),
    );
    let assert_margins = |slice: Slice<Vec<u8>>| {
        let whole = slice.into_inner();
        [&whole[..MARGIN], &whole[MARGIN + SIZE..]]
            .iter()
            .for_each(|margin| assert_bytes(margin, &[POISON; MARGIN]));
    };
    let honest_links = mappings("memferry-link");
    for _ in 0..ROUNDS {
        let hostile = (!side.first).then(|| Worker::new().unwrap());
        let worker = hostile.as_ref().unwrap_or(&side.worker);
        let peer = worker.connect(side.twin.exchange(worker.address())).unwrap();
        let (region, secret) = (
            worker.register(guarded(), Access::ReadWrite).unwrap(),
            worker.register(pattern(1, SIZE), Access::Read).unwrap(),
        );
        peer.flush().wait().unwrap();
        let theirs = peer.open(&side.twin.exchange(region.key())).unwrap();
        side.twin.exchange(secret.key());

        let rings = rings_of_the_new_link(&honest_links);
        // SAFETY: this makes a second mapping of the rings, which outlasts the worker's.
        let rings = unsafe { libc::mremap(rings as _, 0, 2 * RING_SIZE as usize, libc::MREMAP_MAYMOVE) };
        side.twin.meet();
        let (mut receives, mut gets) = (Vec::new(), Vec::new());
        for step in 1..10 {
            receives.push(worker.recv(guarded(), Filter::any().peer(&peer)));
            gets.push(peer.get_into(guarded(), &theirs, Some(b"got")));
            drop(peer.put_from(vec![1u8; SIZE], &theirs, None));
            drop(peer.send(vec![2u8; [8, 500, SIZE][step as usize % 3]], 1));
            for _ in 0..if side.first { 0 } else { 200 } {
                scribble(rings as u64, &mut rng, 16 * step);
            }
            worker.wait(Some(Duration::from_micros(200)));
        }
        side.twin.meet();
        // SAFETY: that is the second mapping, which is not used again.
        unsafe { libc::munmap(rings, 2 * RING_SIZE as usize) };
        peer.close().wait().unwrap();
        receives
            .into_iter()
            .for_each(|it| assert_margins(it.wait().map_or_else(|it| it.buffer, |it| it.buffer)));
        gets.into_iter().for_each(|it| assert_margins(it.wait().map_or_else(|it| it.buffer, |it| it.buffer)));
        assert_margins(region.revoke().wait().unwrap().buffer);
        assert_bytes(&secret.revoke().wait().unwrap().buffer, &pattern(1, SIZE));
        while worker.claim(Filter::any().peer(&peer)).is_some() {}
    }
    trade(&side.worker, &side.peer, side.kind(), SIZE);
}

//! Scattered copies between two paged caches, and the bytes that they must leave.

use std::ops::Range;

use memferry::{Access, Batch, Path, Region, RemoteRegion, Span, View, Worker};
use memferry_testkit::{assert_bytes, pattern};

use crate::support::{Any, Side, peek};

/// The far side has this many bytes between its rows.
const GAP: usize = 48;
/// Each part has this many blocks that are not copied.
const SPARE_BLOCKS: usize = 3;

pub(crate) type Cache = Region<Vec<Any>>;

/// The same shuffled blocks of each part of two caches. The near cache is that of the side which starts the copy.
#[derive(Clone, Copy)]
pub(crate) struct Pages {
    pub(crate) parts: usize,
    pub(crate) blocks: usize,
    pub(crate) rows: usize,
    pub(crate) row_size: usize,
}

impl Pages {
    /// One part, and blocks that are one row each.
    pub(crate) const fn of(blocks: usize, size: usize) -> Self {
        Self { parts: 1, blocks, rows: 1, row_size: size }
    }

    pub(crate) fn bytes(self) -> usize {
        self.parts * self.blocks * self.rows * self.row_size
    }

    /// A cache of random bytes, in the memory that `allocate` gives.
    pub(crate) fn cache(self, worker: &Worker, seed: u64, allocate: impl Fn(&[u8]) -> Any) -> Cache {
        let parts = (0..self.parts).map(|part| allocate(&self.contents(seed, part)));
        worker.register_all(parts.collect(), Access::ReadWrite).unwrap()
    }

    /// A single block is added as a span, so that it counts as contiguous.
    pub(crate) fn batch<'a>(self, near: &'a Cache, far: impl Into<View<'a, RemoteRegion>>) -> Batch {
        let (far, [near_ids, far_ids]) = (far.into(), self.ids());
        (0..self.parts).fold(Batch::new(), |batch, part| {
            let (near, far) = (near.view().part(part), far.part(part));
            if self.blocks * self.rows == 1 {
                let span = |[near, far]: [Range<usize>; 2]| Span {
                    local: near.start as u64,
                    remote: far.start as u64,
                    length: near.len() as u64,
                };
                return batch.spans(near, far, self.ranges().map(span));
            }
            let far = far.rows(self.row_size as u64, (self.row_size + GAP) as u64);
            batch.blocks(near, &near_ids, far, &far_ids, (self.rows * self.row_size) as u64)
        })
    }

    /// Checks the near cache after a get. The seeds are those of the near cache and the far one.
    #[track_caller]
    pub(crate) fn assert_got(self, near: &Cache, seeds: [u64; 2]) {
        self.assert_copied(near, seeds, 0);
    }

    /// Checks the far cache after a put.
    #[track_caller]
    pub(crate) fn assert_put(self, far: &Cache, seeds: [u64; 2]) {
        self.assert_copied(far, seeds, 1);
    }

    #[track_caller]
    pub(crate) fn assert_untouched(self, cache: &Cache, seed: u64) {
        for part in 0..self.parts {
            assert_bytes(&peek(cache, part), &self.contents(seed, part));
        }
    }

    /// Gives a cache the bytes that it would have been made with.
    pub(crate) fn refill(self, cache: &Cache, seed: u64) {
        (0..self.parts).for_each(|part| cache.write(part, 0, &self.contents(seed, part)).unwrap());
    }

    /// The side that `starts` gets the blocks and puts others. Both sides call this, and check their bytes.
    pub(crate) fn get_and_put(self, side: &Side, starts: bool, path: Path, allocate: impl Fn(&[u8]) -> Any) {
        let cache = self.cache(&side.worker, if starts { 1 } else { 2 }, allocate);
        if starts {
            let batch = self.batch(&cache, &side.open());
            let got = side.peer.get(&batch, None).wait().unwrap();
            assert_eq!((got.path, got.length), (path, self.bytes() as u64));
            self.assert_got(&cache, [1, 2]);
            self.refill(&cache, 3);
            assert_eq!(side.peer.put(&batch, None).wait().unwrap().path, path);
            side.twin.meet();
        } else {
            side.twin.send(cache.key());
            side.twin.meet();
            self.assert_put(&cache, [3, 2]);
        }
        cache.revoke().wait().unwrap();
        side.twin.meet();
    }

    #[track_caller]
    fn assert_copied(self, destination: &Cache, seeds: [u64; 2], to: usize) {
        for part in 0..self.parts {
            let (source, mut expected) = (self.contents(seeds[1 - to], part), self.contents(seeds[to], part));
            for ranges in self.ranges() {
                expected[ranges[to].clone()].copy_from_slice(&source[ranges[1 - to].clone()]);
            }
            assert_bytes(&peek(destination, part), &expected);
        }
    }

    fn contents(self, seed: u64, part: usize) -> Vec<u8> {
        pattern(seed << 16 | part as u64, (self.blocks + SPARE_BLOCKS) * self.rows * (self.row_size + GAP))
    }

    fn ids(self) -> [Vec<usize>; 2] {
        [1, 2].map(|seed| {
            let mut ids: Vec<_> = (0..self.blocks + SPARE_BLOCKS).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut ids);
            ids[..self.blocks].to_vec()
        })
    }

    /// Where each row is in a part of the near cache, and of the far one.
    fn ranges(self) -> impl Iterator<Item = [Range<usize>; 2]> {
        let [near_ids, far_ids] = self.ids();
        near_ids.into_iter().zip(far_ids).flat_map(move |(near, far)| {
            (0..self.rows).map(move |row| {
                [(near * self.rows + row) * self.row_size, (far * self.rows + row) * (self.row_size + GAP)]
                    .map(|start| start..start + self.row_size)
            })
        })
    }
}

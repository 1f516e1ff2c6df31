//! The copy kernel, against a byte-by-byte reference. Whole buffers are compared, so a stray write shows.

use std::sync::Arc;

use memferry_cuda::{BlockIds, BlockSide, CopyList, CopyQueue, Span};
use memferry_testkit::{assert_bytes, cuda, fletcher64, pattern, sim};

use crate::{context, download, upload};

memferry_testkit::cases![
    fn(),
    kernel_copies_every_size_at_every_alignment,
    kernel_copies_spans_at_the_very_ends_of_allocations,
    kernel_expands_blocks_and_strided_views,
    kernel_copies_several_short_tiles_at_once,
    kernel_sums_every_size_at_every_alignment,
    kernel_sums_blocks_and_strided_views,
    kernel_sums_in_place_without_writing,
    copies_finish_in_order_however_many_are_queued,
    a_lone_copy_has_landed_when_its_stream_writes_a_word,
];

/// A launch, and what the destination must hold after it.
struct Trial {
    source: Vec<u8>,
    expected: Vec<u8>,
    on_gpu: [memferry_cuda::Allocation; 2],
    list: CopyList,
    /// What a list that makes checksums must come to.
    checksums: Option<Vec<u64>>,
}

impl Trial {
    fn new(size: usize) -> Self {
        let (source, expected) = (pattern(1, size), pattern(2, size));
        let on_gpu = [upload(&source), upload(&expected)];
        Self { on_gpu, source, expected, list: CopyList::default(), checksums: None }
    }

    fn with_checksums(size: usize, also_copies: bool) -> Self {
        Self {
            list: CopyList::with_checksums(None, also_copies),
            checksums: Some(Vec::new()),
            ..Self::new(size)
        }
    }

    fn expect_checksum_of(&mut self, bytes: &[u8]) {
        self.checksums.iter_mut().for_each(|checksums| checksums.push(fletcher64(bytes)));
    }

    fn span(&mut self, from: usize, to: usize, length: usize) {
        let [source, destination] = self.on_gpu.each_ref().map(|allocation| allocation.address());
        self.list.push_span(source + from as u64, destination + to as u64, length as u64);
        let bytes = self.source[from..][..length].to_vec();
        self.expected[to..][..length].copy_from_slice(&bytes);
        self.expect_checksum_of(&bytes);
    }

    /// Adds blocks. The base of each side is an offset into its buffer.
    fn blocks(&mut self, mut from: BlockSide, mut to: BlockSide, size: u64, piece: u64) {
        let ids = |side: &BlockSide| match &side.ids {
            BlockIds::Host { ids, .. } => (**ids).as_ref().to_vec(),
            BlockIds::Gpu { .. } => unreachable!(),
        };
        let offsets = |side: &BlockSide, id: u32| {
            let BlockSide { base, block_stride, row_size, row_stride, .. } = *side;
            let start = base + u64::from(id) * block_stride;
            (0..size).map(move |byte| (start + byte / row_size * row_stride + byte % row_size) as usize)
        };
        for (source_id, destination_id) in ids(&from).into_iter().zip(ids(&to)) {
            let bytes: Vec<_> = offsets(&from, source_id).map(|offset| self.source[offset]).collect();
            offsets(&to, destination_id).zip(&bytes).for_each(|(offset, &byte)| self.expected[offset] = byte);
            self.expect_checksum_of(&bytes);
        }
        from.base += self.on_gpu[0].address();
        to.base += self.on_gpu[1].address();
        self.list.push_blocks(from, to, size, piece);
    }

    fn check(self, percent: u8) {
        let mut queue = CopyQueue::new(context(), percent);
        let list = Arc::new(self.list);
        // SAFETY: the ranges are in allocations that outlive the queue.
        unsafe { queue.submit(list.clone(), ()) };
        next_finished(&mut queue);
        assert_eq!(list.checksums(), self.checksums.as_deref());
        assert_bytes(&download(self.on_gpu[1].address(), self.expected.len()), &self.expected);
    }
}

fn next_finished<T>(queue: &mut CopyQueue<T>) -> T {
    loop {
        if let Some(need) = queue.take_need() {
            queue.supply(need.fetch());
        }
        if let Some((token, result)) = queue.poll() {
            result.unwrap();
            return token;
        }
    }
}

fn kernel_copies_every_size_at_every_alignment() {
    every_size_at_every_alignment(Trial::new);
}

fn kernel_sums_every_size_at_every_alignment() {
    every_size_at_every_alignment(|size| Trial::with_checksums(size, true));
}

fn kernel_sums_in_place_without_writing() {
    let mut trial = Trial::with_checksums(1 << 20, false);
    let untouched = trial.expected.clone();
    trial.span(16, 0, 70_001);
    Trial { expected: untouched, ..trial }.check(100);
}

fn every_size_at_every_alignment(new_trial: fn(usize) -> Trial) {
    let lengths = (0..=40).chain([127, 511, 512, 513, 576, 4079, 4095, 4096, 4097, 4113, 8192, 12_345]);
    for percent in [100, 1] {
        let (mut trial, mut at) = (new_trial(14 << 20), 0);
        for length in lengths.clone() {
            for (from, to) in (0..16).flat_map(|from| (0..16).map(move |to| (from, to))) {
                trial.span(at + from, at + to, length);
                at = (at + length + 17).next_multiple_of(16);
            }
        }
        trial.span(at + 3, at + 19, (1 << 20) + 5);
        trial.check(percent);
    }
}

fn kernel_copies_spans_at_the_very_ends_of_allocations() {
    for size in [4, 35, 1001, 8193] {
        let mut trial = Trial::new(size);
        trial.span(size - size / 2, 0, size / 2);
        trial.span(0, size - size / 2, size / 2);
        trial.check(100);
    }
}

fn kernel_expands_blocks_and_strided_views() {
    blocks_and_strided_views(Trial::new);
}

/// A warp shares its lanes among aligned tiles of up to 1 KiB, unless one of its tiles is of another kind.
fn kernel_copies_several_short_tiles_at_once() {
    const SLOT: usize = 1056;
    let mut random = fastrand::Rng::with_seed(11);
    for (count, percent) in [(1, 100), (300, 100), (5000, 100), (5000, 1)] {
        let mut trial = Trial::new(count * SLOT);
        for slot in 0..count {
            let length = if slot % 1000 == 999 { 1040 } else { 16 * random.usize(1..=64) };
            trial.span(slot * SLOT, (count - 1 - slot) * SLOT + 16, length);
        }
        trial.check(percent);
    }
}

fn kernel_sums_blocks_and_strided_views() {
    blocks_and_strided_views(|size| Trial::with_checksums(size, true));
}

fn blocks_and_strided_views(new_trial: fn(usize) -> Trial) {
    const AREA: u64 = 4 << 20;
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..8 {
        let mut trial = new_trial(4 * AREA as usize);
        for area in 0..3 {
            let piece = *random.choice(&[1, 6, 16, 576, 4096, 5000]).unwrap();
            let (size, count) = (piece * 6, random.usize(1..60));
            let mut side = || {
                let row_size = piece * random.choice([1, 2, 3, 6]).unwrap();
                let row_stride = row_size + random.choice([0, 1, 16, 64]).unwrap();
                let mut ids: Vec<u32> = (0..100).collect();
                random.shuffle(&mut ids);
                let (base, block_stride) = (area * AREA + random.u64(0..3) * 8, size / row_size * row_stride);
                let ids = BlockIds::Host { ids: Arc::new(ids[..count].to_vec()), pinned: None };
                BlockSide { base, block_stride, row_size, row_stride, ids }
            };
            trial.blocks(side(), side(), size, piece);
            trial.span(area as usize, (3 * AREA + area * 10_000) as usize, 9000);
        }
        trial.check(100);
    }
}

fn copies_finish_in_order_however_many_are_queued() {
    const STEPS: u64 = 100;
    let buffer = upload(&pattern(1, 64 * (STEPS as usize + 1)));
    let mut queue = CopyQueue::new(context(), 100);
    for step in 0..STEPS {
        let (mut list, from) = (CopyList::default(), buffer.address() + 64 * step);
        list.push_span(from, from + 64, 32);
        list.push_span(from + 32, from + 96, 32);
        // SAFETY: the ranges are in an allocation that outlives the queue.
        unsafe { queue.submit(list, step) };
    }
    assert!((0..STEPS).all(|step| next_finished(&mut queue) == step));
    assert!(queue.is_idle());
    assert_bytes(&download(buffer.address() + 64 * STEPS, 64), &pattern(1, 64));
}

fn a_lone_copy_has_landed_when_its_stream_writes_a_word() {
    const STEPS: u64 = 20;
    const LENGTH: usize = 1 << 20;
    let _current = context().enter().unwrap();
    let (destination, mut queue) = (upload(&[0; LENGTH]), CopyQueue::new(context(), 100));
    for step in 0..STEPS {
        let source = upload(&pattern(step, LENGTH));
        let span =
            Span { source: source.address(), destination: destination.address(), length: LENGTH as u64 };
        // The queue allocates its word with the first copy, which must not wait for the application's streams.
        let _waiting = cuda::Stream::create().hold();
        // SAFETY: both allocations outlive the copy.
        unsafe { queue.hold(span, step) };
        assert_eq!(next_finished(&mut queue), step);
        assert_bytes(&download(destination.address(), LENGTH), &pattern(step, LENGTH));
    }
    assert!(!sim::is_active() || sim::calls(c"cuStreamWriteValue32_v2") == STEPS);
}

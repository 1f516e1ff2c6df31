//! The copy kernel, against a byte-by-byte reference. Whole buffers are compared, so a stray write shows.

use memferry_cuda::{BlockSide, CopyList, CopyQueue};
use memferry_testkit::{assert_bytes, pattern};

use crate::{context, download, upload};

memferry_testkit::cases![
    fn(),
    kernel_copies_every_size_at_every_alignment,
    kernel_copies_spans_at_the_very_ends_of_allocations,
    kernel_expands_blocks_and_strided_views,
    copies_finish_in_order_however_many_are_queued,
];

/// A launch, and what the destination must hold after it.
struct Trial {
    source: Vec<u8>,
    expected: Vec<u8>,
    on_gpu: [memferry_cuda::Allocation; 2],
    list: CopyList,
}

impl Trial {
    fn new(size: usize) -> Self {
        let (source, expected) = (pattern(1, size), pattern(2, size));
        Self { on_gpu: [upload(&source), upload(&expected)], source, expected, list: CopyList::default() }
    }

    fn span(&mut self, from: usize, to: usize, length: usize) {
        let [source, destination] = self.on_gpu.each_ref().map(|allocation| allocation.address());
        self.list.push_span(source + from as u64, destination + to as u64, length as u64);
        self.expected[to..][..length].copy_from_slice(&self.source[from..][..length]);
    }

    /// Adds blocks. The base of each side is an offset into its buffer.
    fn blocks(&mut self, mut from: BlockSide, mut to: BlockSide, size: u64, piece: u64) {
        let offset = |side: &BlockSide, block: usize, byte: u64| {
            let start = side.base + u64::from((*side.ids).as_ref()[block]) * side.block_stride;
            (start + byte / side.row_size * side.row_stride + byte % side.row_size) as usize
        };
        for block in 0..(*from.ids).as_ref().len() {
            for byte in 0..size {
                self.expected[offset(&to, block, byte)] = self.source[offset(&from, block, byte)];
            }
        }
        from.base += self.on_gpu[0].address();
        to.base += self.on_gpu[1].address();
        self.list.push_blocks(from, to, size, piece);
    }

    fn check(self, percent: u8) {
        let mut queue = CopyQueue::new(context(), percent);
        // SAFETY: the ranges are in allocations that outlive the queue.
        unsafe { queue.submit(self.list, ()) };
        next_finished(&mut queue);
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
    let lengths = (0..=40).chain([127, 511, 512, 513, 576, 4079, 4095, 4096, 4097, 4113, 8192, 12_345]);
    for percent in [100, 1] {
        let (mut trial, mut at) = (Trial::new(14 << 20), 0);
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
    const AREA: u64 = 4 << 20;
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..8 {
        let mut trial = Trial::new(4 * AREA as usize);
        for area in 0..3 {
            let piece = *random.choice(&[1, 6, 16, 576, 4096, 5000]).unwrap();
            let (size, count) = (piece * 6, random.usize(1..60));
            let mut side = || {
                let row_size = piece * random.choice([1, 2, 3, 6]).unwrap();
                let row_stride = row_size + random.choice([0, 1, 16, 64]).unwrap();
                let mut ids: Vec<u32> = (0..100).collect();
                random.shuffle(&mut ids);
                let (base, block_stride) = (area * AREA + random.u64(0..3) * 8, size / row_size * row_stride);
                BlockSide {
                    base,
                    block_stride,
                    row_size,
                    row_stride,
                    ids: std::sync::Arc::new(ids[..count].to_vec()),
                    pinned_ids: None,
                }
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

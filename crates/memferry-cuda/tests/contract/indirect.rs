//! Graphs, and the kernels that read their ids from GPU memory.

use std::time::Duration;

use memferry_cuda::{
    Allocation, Fault, IdArray, IdSnapshot, IndirectBlocks, IndirectCopy, IndirectSide, LargestId, Stream,
};
use memferry_testkit::{assert_bytes, cuda, pattern};
use zerocopy::{Immutable, IntoBytes};

use crate::{context, download, upload};

memferry_testkit::cases![
    fn(),
    a_graph_runs_its_work_at_each_replay_and_not_when_captured,
    a_query_spoils_a_capture,
    kernel_snapshots_ids_and_finds_the_first_of_the_largest,
    kernel_of_an_indirect_copy_reads_ids_and_count_at_each_replay,
    kernel_of_an_indirect_copy_moves_nothing_after_a_fault,
    kernel_of_a_stopped_copy_needs_no_memory_but_its_state,
    kernel_writes_nothing_once_it_was_stopped_among_running_replays,
];

const BLOCKS: usize = 9000;
/// The copying kernel checks the shorter arrays of ids itself, and another kernel checks the longer ones.
const CAPACITIES: [usize; 2] = [3000, BLOCKS];
const PARTS: usize = 2;
/// A block is two rows, which have a gap between them in the source.
const ROW: usize = 40;
const SOURCE_ROW_STRIDE: usize = 43;
const SOURCE_PART: usize = BLOCKS * 2 * SOURCE_ROW_STRIDE;
const DESTINATION_PART: usize = BLOCKS * 2 * ROW;

fn write<T: IntoBytes + Immutable>(allocation: &Allocation, values: &[T]) {
    // SAFETY: the tests write no more than they allocated.
    unsafe { context().copy(values.as_ptr() as u64, allocation.address(), size_of_val(values) as u64) }
        .unwrap();
}

fn array(allocation: &Allocation, width: usize, length: usize) -> IdArray {
    IdArray { address: allocation.address(), width: width as u64, length: length as u64 }
}

fn a_graph_runs_its_work_at_each_replay_and_not_when_captured() {
    let _current = cuda::enter(cuda::primary(0));
    let (stream, from, to) = (cuda::Stream::create(), upload(&[1; 8]), upload(&[0; 8]));
    let graph = stream.capturing(|| stream.copy(from.address(), to.address(), 8));
    stream.synchronize();
    assert_eq!(download(to.address(), 8), [0; 8]);
    for value in [2, 3] {
        stream.fill_after(Duration::ZERO, from.address(), 8, value);
        stream.replay(&graph);
        stream.synchronize();
        assert_eq!(download(to.address(), 8), [value; 8]);
    }
}

fn a_query_spoils_a_capture() {
    let _current = cuda::enter(cuda::primary(0));
    assert!(cuda::Stream::create().query_spoils_a_capture());
}

fn kernel_snapshots_ids_and_finds_the_first_of_the_largest() {
    let _current = cuda::enter(cuda::primary(0));
    let application = cuda::Stream::create();
    // SAFETY: the stream is never destroyed.
    let stream = unsafe { Stream::inspect(application.as_raw() as usize) }.unwrap();
    let mut snapshot = IdSnapshot::new(context(), 200_000).unwrap();
    let mut take = |bytes: &[u8], width: usize| {
        let (ids, length) = (upload(bytes), bytes.len() / width);
        // SAFETY: the array outlives the kernel, and the earlier snapshots are over.
        unsafe { snapshot.take(array(&ids, width, length), &stream) }.unwrap();
        application.synchronize();
        (snapshot.largest(), download(snapshot.address(), 4 * length))
    };
    for length in [200_000, 1, 33, 1025] {
        let mut ids: Vec<i64> = (0..length as i64).map(|index| index * 7 % 1000).collect();
        (ids[length / 2], ids[length - 1]) = (5000, 5000);
        let narrow: Vec<i32> = ids.iter().map(|&id| id as i32).collect();
        let expected = (LargestId { id: Some(5000), index: length / 2 }, narrow.as_bytes().to_vec());
        assert!(take(ids.as_bytes(), 8) == expected && take(narrow.as_bytes(), 4) == expected);
    }
    assert_eq!(take([7, i64::from(u32::MAX)].as_bytes(), 8).0, LargestId { id: Some(u32::MAX), index: 1 });
    assert_eq!(take([7i64, 1 << 32, -1].as_bytes(), 8).0, LargestId { id: None, index: 1 });
    assert_eq!(take([7i32, 8, -1].as_bytes(), 4).0, LargestId { id: None, index: 2 });
}

/// An indirect copy, captured in a graph. The source's ids have 64 bits, and the destination's and the count 32.
struct Captured {
    copy: IndirectCopy,
    stream: cuda::Stream,
    graph: cuda::Graph,
    /// The source, the destination, the ids of each, and the count.
    memory: [Allocation; 5],
    source: Vec<u8>,
    expected: Vec<u8>,
}

impl Captured {
    fn new(capacity: usize) -> Self {
        let (source, expected) = (pattern(1, PARTS * SOURCE_PART), pattern(2, PARTS * DESTINATION_PART));
        let memory = [&source[..], &expected, &[0; 8 * BLOCKS], &[0; 4 * BLOCKS], &[0; 4]].map(upload);
        let side = |ids, row_stride: usize| IndirectSide {
            ids,
            id_limit: BLOCKS as u64,
            block_stride: 2 * row_stride as u64,
            row_size: ROW as u64,
            row_stride: row_stride as u64,
        };
        let bases = |part: usize| {
            [
                memory[0].address() + (part * SOURCE_PART) as u64,
                memory[1].address() + (part * DESTINATION_PART) as u64,
            ]
        };
        let blocks = IndirectBlocks {
            sides: [
                side(array(&memory[2], 8, capacity), SOURCE_ROW_STRIDE),
                side(array(&memory[3], 4, capacity), ROW),
            ],
            parts: (0..PARTS).map(bases).collect(),
            count: Some(array(&memory[4], 4, 1)),
            block_size: 2 * ROW as u64,
            piece: ROW as u64,
            crosses_bus: false,
        };
        let (copy, stream) = (IndirectCopy::new(context(), &blocks, 100).unwrap(), cuda::Stream::create());
        // SAFETY: the stream is never destroyed, and the memory lasts until the copy has been stopped.
        let graph = stream.capturing(|| unsafe { copy.launch(stream.as_raw() as usize) }.unwrap());
        Self { copy, stream, graph, memory, source, expected }
    }

    /// Replays the graph, and checks that the destination is as expected.
    fn replay(&self, from: &[i64], to: &[i32], count: i32) -> (u32, Option<Fault>) {
        write(&self.memory[2], from);
        write(&self.memory[3], to);
        write(&self.memory[4], &[count]);
        self.stream.replay(&self.graph);
        self.stream.synchronize();
        assert_bytes(&download(self.memory[1].address(), self.expected.len()), &self.expected);
        self.copy.failures().unwrap()
    }

    fn expect(&mut self, from: &[i64], to: &[i32]) {
        for (&from, &to) in from.iter().zip(to) {
            for (part, row) in (0..PARTS).flat_map(|part| [(part, 0), (part, 1)]) {
                let source =
                    &self.source[part * SOURCE_PART + (2 * from as usize + row) * SOURCE_ROW_STRIDE..];
                self.expected[part * DESTINATION_PART + (2 * to as usize + row) * ROW..][..ROW]
                    .copy_from_slice(&source[..ROW]);
            }
        }
    }
}

fn kernel_of_an_indirect_copy_reads_ids_and_count_at_each_replay() {
    let _current = cuda::enter(cuda::primary(0));
    let mut random = fastrand::Rng::with_seed(3);
    for capacity in CAPACITIES {
        let mut captured = Captured::new(capacity);
        for count in [0, 1, 77, capacity] {
            let mut to: Vec<i32> = (0..BLOCKS as i32).collect();
            random.shuffle(&mut to);
            // The ids past the count are not looked at.
            let from = |index| if index < count { random.i64(0..BLOCKS as i64) } else { -1 };
            let from: Vec<_> = (0..BLOCKS).map(from).collect();
            captured.expect(&from[..count], &to[..count]);
            assert_eq!(captured.replay(&from, &to, count as i32), (0, None));
        }
    }
}

fn kernel_of_an_indirect_copy_moves_nothing_after_a_fault() {
    let _current = cuda::enter(cuda::primary(0));
    for capacity in CAPACITIES {
        let mut captured = Captured::new(capacity);
        let (mut from, to): (Vec<i64>, Vec<i32>) = (0..BLOCKS as i32).map(|id| (i64::from(id), id)).unzip();
        assert_eq!(captured.replay(&from, &to, -1), (1, Some(Fault::BadCount)));
        assert_eq!(captured.replay(&from, &to, capacity as i32 + 1), (2, Some(Fault::BadCount)));
        let in_destination = Fault::BadId { is_source: false, index: 1 };
        assert_eq!(captured.replay(&from, &[0, -1], 9), (3, Some(in_destination)));
        (from[2500], from[2900]) = (BLOCKS as i64, 1 << 32);
        let in_source = Fault::BadId { is_source: true, index: 2500 };
        assert_eq!(captured.replay(&from, &to, capacity as i32), (4, Some(in_source)));

        captured.expect(&from[..9], &to[..9]);
        assert_eq!(captured.replay(&from, &to, 9).0, 4);
    }
}

fn kernel_of_a_stopped_copy_needs_no_memory_but_its_state() {
    let _current = cuda::enter(cuda::primary(0));
    for captured in CAPACITIES.map(Captured::new) {
        captured.copy.stop().unwrap();
        assert_eq!(captured.replay(&[1], &[2], 1), (1, Some(Fault::Stopped)));

        let Captured { copy, stream, graph, memory, .. } = captured;
        drop((copy, memory));
        stream.replay(&graph);
        stream.synchronize();
    }
}

fn kernel_writes_nothing_once_it_was_stopped_among_running_replays() {
    let _current = cuda::enter(cuda::primary(0));
    for captured in CAPACITIES.map(Captured::new) {
        let Captured { copy, stream, graph, memory, expected, .. } = &captured;
        write(&memory[4], &[2000]);
        (0..200).for_each(|_| stream.replay(graph));
        copy.stop().unwrap();
        write(&memory[1], expected);
        assert_eq!(captured.replay(&[], &[], 2000).1, Some(Fault::Stopped));
    }
}

//! Copies of strided tensors, with and without a cast, against a reference that goes element by element.

use half::{bf16, f16};
use memferry::{Access, Batch, DataType, ErrorKind, TensorLayout};
use memferry_testkit::{Case, Gpu, assert_bytes, pattern};

use crate::support::{Kind, POISON, Placement, Scenario, Setup, Side, assert_says, peek};

memferry_testkit::cases![
    Scenario,
    random_tensors_land_exactly_and_leave_their_gaps,
    long_casts_are_cut_only_between_elements,
    bad_tensors_fail_by_name_and_move_nothing,
];

const FLOATS: [DataType; 3] = [DataType::F32, DataType::F16, DataType::Bf16];

pub(crate) fn cases() -> Vec<Case> {
    use Kind::{Cuda, Heap, Pinned, Pool, Shared};
    use Placement::{Loopback, Network, OneProcess, Processes, Rdma, Sandboxed};
    let series = |gpu, name, (placement, kinds)| {
        Setup { placement, kinds }.series(gpu, name, CASES.iter().map(|&(_, scenario)| scenario).collect())
    };
    let mut cases = Vec::new();
    for setup in [
        (OneProcess, [Heap, Heap]),
        (Processes, [Heap, Heap]),
        (Processes, [Heap, Shared]),
        (Processes, [Shared, Heap]),
        (Sandboxed, [Heap, Heap]),
        (Network, [Heap, Heap]),
        (Rdma, [Heap, Heap]),
    ] {
        cases.push(series(Gpu::Absent, "tensors", setup).env("MEMFERRY_COPY_THREADS", "0"));
        cases.push(series(Gpu::Absent, "tensors_on_copy_threads", setup).env("MEMFERRY_COPY_THREADS", "3"));
    }
    for setup in [
        (OneProcess, [Cuda, Cuda]),
        (OneProcess, [Pinned, Cuda]),
        (Processes, [Cuda, Cuda]),
        (Processes, [Cuda, Heap]),
        (Processes, [Shared, Cuda]),
        (Processes, [Pool, Pool]),
        (Loopback, [Cuda, Cuda]),
    ] {
        cases.extend([Gpu::Simulated, Gpu::Real].map(|gpu| series(gpu, "tensors", setup)));
    }
    cases.push(series(Gpu::Simulated, "tensors", (Rdma, [Cuda, Cuda])));
    cases
}

fn size_of(data_type: DataType) -> u64 {
    match data_type {
        DataType::F32 => 4,
        DataType::Opaque(size) => size.into(),
        _ => 2,
    }
}

fn read_float(data_type: DataType, bytes: &[u8]) -> f32 {
    match data_type {
        DataType::F32 => f32::from_le_bytes(bytes.try_into().unwrap()),
        DataType::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
        _ => bf16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
    }
}

fn write_float(data_type: DataType, value: f32, bytes: &mut [u8]) {
    match data_type {
        DataType::F32 => bytes.copy_from_slice(&value.to_le_bytes()),
        DataType::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        _ => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
    }
}

/// One side of a tensor, in bytes.
struct Placed {
    data_type: DataType,
    offset: u64,
    strides: Vec<u64>,
}

impl Placed {
    /// Lays a tensor out after `end`, with its axes in any order and with or without gaps, and moves `end` past it.
    fn random(data_type: DataType, shape: &[u64], end: &mut u64, random: &mut fastrand::Rng) -> Self {
        let size = size_of(data_type);
        let mut axes: Vec<_> = (0..shape.len()).rev().collect();
        if random.u8(..3) == 0 {
            random.shuffle(&mut axes);
        }
        let (mut strides, mut extent) = (vec![0; shape.len()], size);
        for axis in axes {
            strides[axis] = extent + if random.u8(..4) == 0 { size * random.u64(1..4) } else { 0 };
            extent = strides[axis] * shape[axis].max(1);
        }
        let offset = end.next_multiple_of(16) + if random.bool() { size * random.u64(..4) } else { 0 };
        *end = offset + extent;
        Self { data_type, offset, strides }
    }

    fn layout(&self) -> TensorLayout<'_> {
        TensorLayout { data_type: self.data_type, strides: &self.strides }
    }

    /// The bytes of each element, in C order.
    fn elements(&self, shape: &[u64]) -> impl Iterator<Item = std::ops::Range<usize>> {
        (0..shape.iter().product()).map(move |mut number: u64| {
            let mut start = self.offset;
            for (size, stride) in shape.iter().zip(&self.strides).rev() {
                start += number % size * stride;
                number /= size;
            }
            start as usize..(start + size_of(self.data_type)) as usize
        })
    }
}

/// Tensors in one buffer on each side. Pairs are the first side's and then the second's.
#[derive(Default)]
struct Tensors {
    all: Vec<(Vec<u64>, [Placed; 2])>,
    lengths: [u64; 2],
}

impl Tensors {
    fn add(&mut self, shape: Vec<u64>, types: [DataType; 2], random: &mut fastrand::Rng) {
        let sides = [0, 1].map(|side| Placed::random(types[side], &shape, &mut self.lengths[side], random));
        self.all.push((shape, sides));
    }

    /// Random bytes, but no NaN, whose payload a cast need not keep.
    fn source(&self, side: usize) -> Vec<u8> {
        let mut bytes = pattern(side as u64, self.lengths[side] as usize);
        for (shape, sides) in self.all.iter().filter(|(_, sides)| FLOATS.contains(&sides[side].data_type)) {
            let placed = &sides[side];
            for element in placed.elements(shape) {
                if read_float(placed.data_type, &bytes[element.clone()]).is_nan() {
                    write_float(placed.data_type, f32::INFINITY, &mut bytes[element]);
                }
            }
        }
        bytes
    }

    /// What a side that held poison holds after a copy from the other.
    fn expected(&self, side: usize) -> Vec<u8> {
        let (source, mut bytes) = (self.source(1 - side), vec![POISON; self.lengths[side] as usize]);
        for (shape, sides) in &self.all {
            let (from, to) = (&sides[1 - side], &sides[side]);
            for (here, there) in from.elements(shape).zip(to.elements(shape)) {
                if from.data_type == to.data_type {
                    bytes[there].copy_from_slice(&source[here]);
                } else {
                    write_float(to.data_type, read_float(from.data_type, &source[here]), &mut bytes[there]);
                }
            }
        }
        bytes
    }

    fn wire_bytes(&self) -> u64 {
        let narrower = |[ours, theirs]: &[Placed; 2]| size_of(ours.data_type).min(size_of(theirs.data_type));
        self.all.iter().map(|(shape, sides)| shape.iter().product::<u64>() * narrower(sides)).sum()
    }

    /// Gets them all in one batch, and then puts them. Each is done twice, because a long batch keeps its launch.
    fn move_both_ways(&self, side: &Side) {
        let index = usize::from(!side.first);
        let (source, expected) = (self.source(index), self.expected(index));
        let poison = vec![POISON; source.len()];
        if !side.first {
            let region = side.share(&source);
            for _submission in 0..2 {
                side.twin.meet();
                region.write(0, 0, &poison).unwrap();
                side.twin.meet();
                side.twin.meet();
                assert_bytes(&peek(&region, 0), &expected);
            }
            return;
        }
        let (region, remote) = (side.register(&poison), side.open());
        let batch = self.all.iter().fold(Batch::new(), |batch, (shape, [ours, theirs])| {
            let (here, there) = (region.view().offset(ours.offset), remote.view().offset(theirs.offset));
            batch.tensor(here, ours.layout(), there, theirs.layout(), shape)
        });
        for _submission in 0..2 {
            region.write(0, 0, &poison).unwrap();
            assert_eq!(side.peer.get(&batch, None).wait().unwrap().length, self.wire_bytes());
            assert_bytes(&peek(&region, 0), &expected);
        }
        region.write(0, 0, &source).unwrap();
        for _submission in 0..2 {
            side.twin.meet();
            side.twin.meet();
            assert_eq!(side.peer.put(&batch, None).wait().unwrap().length, self.wire_bytes());
            side.twin.meet();
        }
    }
}

fn random_tensors_land_exactly_and_leave_their_gaps(side: &mut Side) {
    for (seed, count) in [(1, 1), (2, 3), (3, 20), (4, 250)] {
        let (mut random, mut tensors) = (fastrand::Rng::with_seed(seed), Tensors::default());
        for _ in 0..count {
            let rank = random.usize(..6);
            let longest = [1, 3000, 70, 14, 7, 5][rank];
            let shape = (0..rank).map(|_| random.u64(..=longest)).collect();
            let types = match random.u8(..3) {
                0 => [DataType::Opaque(random.choice([1, 2, 3, 4, 8, 16]).unwrap()); 2],
                _ => [(); 2].map(|()| random.choice(FLOATS).unwrap()),
            };
            tensors.add(shape, types, &mut random);
        }
        tensors.move_both_ways(side);
    }
}

/// These span several slots, buffers and tasks, and lie between plain bytes of odd lengths.
fn long_casts_are_cut_only_between_elements(side: &mut Side) {
    use DataType::{Bf16, F16, F32, Opaque};
    let (mut random, mut tensors) = (fastrand::Rng::with_seed(5), Tensors::default());
    for (shape, types) in [
        (vec![2_300_003], [Bf16, F32]),
        (vec![301, 1031], [F32, F16]),
        (vec![3, 97, 1025], [F16, Bf16]),
        (vec![211, 307], [Opaque(8); 2]),
    ] {
        tensors.add(vec![4097], [Opaque(1); 2], &mut random);
        tensors.add(shape, types, &mut random);
    }
    tensors.move_both_ways(side);
}

fn bad_tensors_fail_by_name_and_move_nothing(side: &mut Side) {
    use DataType::{Bf16, F32, Opaque};
    use ErrorKind::{InvalidArgument, OutOfBounds};
    let poison = [POISON; 64];
    if !side.first {
        let region = side.share(&poison);
        side.twin.meet();
        return assert_bytes(&peek(&region, 0), &poison);
    }
    let (ours, theirs) = (side.register(&pattern(1, 64)), side.open());
    let odd = side.worker.register(side.framed(&pattern(1, 64), 1), Access::ReadWrite).unwrap();
    let layout = |data_type, strides| TensorLayout { data_type, strides };
    let (wide, narrow) = (layout(F32, &[4][..]), layout(Bf16, &[2]));
    let good = || Batch::new().tensor(&ours, wide, &theirs, narrow, &[4]);
    let scattered = layout(F32, &[0, 4, 0]);
    for (batch, kind, words) in [
        (good().tensor(&ours, wide, &theirs, narrow, &[2, 2]), InvalidArgument, "2 axes but 1 strides"),
        (good().tensor(&ours, wide, &theirs, layout(Opaque(4), &[4]), &[2]), InvalidArgument, "are cast"),
        (good().tensor(&ours, wide, &theirs, layout(Bf16, &[3]), &[2]), InvalidArgument, "multiples"),
        (good().tensor(ours.view().offset(2), wide, &theirs, narrow, &[2]), InvalidArgument, "multiples"),
        (good().tensor(ours.view().rows(4, 8), wide, &theirs, narrow, &[2]), InvalidArgument, "its layout"),
        (good().tensor(&odd, wide, &theirs, narrow, &[2]), InvalidArgument, "not aligned"),
        (good().tensor(&ours, wide, &theirs, narrow, &[17]), OutOfBounds, "local"),
        (good().tensor(&ours, narrow, &theirs, wide, &[17]), OutOfBounds, "remote"),
        (good().tensor(&ours, wide, &theirs, layout(Bf16, &[1 << 63]), &[3]), OutOfBounds, "remote"),
        (good().tensor(&ours, wide, &theirs, narrow, &[u64::MAX]), OutOfBounds, "local"),
        (
            good().tensor(&ours, scattered, &theirs, layout(Bf16, &[2, 0, 0]), &[2, 1 << 30, 2]),
            InvalidArgument,
            "scattered",
        ),
    ] {
        assert_says(&side.peer.put(&batch, None).wait().unwrap_err().into(), kind, words);
    }
    side.twin.meet();
}

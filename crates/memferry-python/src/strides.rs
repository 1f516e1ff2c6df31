//! The strides of registered arrays that are not C-contiguous.
//!
//! The core knows a part only as the span of bytes from its lowest address to its highest. Calls that name no offset
//! mean the array's elements instead, so this module turns strides into spans and blocks, or refuses.

use std::collections::BTreeMap;

use pyo3::prelude::*;

use crate::errors::{invalid, raise};

/// The strides of a region's parts, by part. A part that is absent is C-contiguous.
pub(crate) type PartStrides = BTreeMap<usize, Strides>;

/// One dimension of an array: its size, and its stride in bytes.
pub(crate) type Axis = (u64, i64);

/// Where the bytes of an array lie. The fastest axis is first, and the bytes of one element count as an axis.
#[derive(Clone)]
pub(crate) struct Strides(Vec<Axis>);

impl Strides {
    /// Drops axes of one element and merges axes that continue each other.
    pub(crate) fn new(axes: impl IntoIterator<Item = Axis>) -> Self {
        let mut merged: Vec<Axis> = Vec::new();
        for (size, stride) in axes.into_iter().filter(|&(size, _)| size != 1) {
            match merged.last_mut() {
                Some(last) if i128::from(last.0) * i128::from(last.1) == i128::from(stride) => {
                    last.0 = last.0.saturating_mul(size);
                }
                _ => merged.push((size, stride)),
            }
        }
        Self(merged)
    }

    pub(crate) fn contiguous(length: u64) -> Self {
        Self::new([(length, 1)])
    }

    pub(crate) fn axes(&self) -> &[Axis] {
        &self.0
    }

    /// The size of all elements together.
    fn bytes(&self) -> u64 {
        self.0.iter().fold(1, |bytes, &(size, _)| bytes.saturating_mul(size))
    }

    /// The number of bytes from the lowest address to the highest, gaps included. `None` if an axis is empty or the
    /// sum overflows.
    pub(crate) fn span(&self) -> Option<u64> {
        self.0.iter().try_fold(1u64, |span, &(size, stride)| {
            span.checked_add(size.checked_sub(1)?.checked_mul(stride.unsigned_abs())?)
        })
    }

    /// How many bytes lie between the lowest address and the first gap.
    pub(crate) fn bytes_before_gap(&self) -> u64 {
        let same = |&(size, stride): &Axis| PairedAxis { size, strides: [stride.unsigned_abs(); 2] };
        split_off_run(self.0.iter().map(same).collect()).0
    }

    /// The row size and row stride that reach the array's first `length` bytes in C order, or `None` if those bytes
    /// are contiguous at the start of the part.
    pub(crate) fn rows_for(&self, part: usize, length: u64) -> PyResult<Option<(u64, u64)>> {
        let bytes = self.bytes();
        if length > bytes {
            return Err(raise(
                "OutOfBoundsError",
                format!(
                    "part {part} of the remote region is a strided array of {bytes} bytes, not {length}; \
                     to include its gaps, pass view(part={part}, offset=0)"
                ),
            ));
        }
        let (run, outer) = match self.0.split_first() {
            Some((&(size, 1), outer)) => (size, outer),
            _ => (1, &self.0[..]),
        };
        let starts_at_lowest_address = outer.iter().all(|&(_, stride)| stride >= 0);
        if length == 0 || (starts_at_lowest_address && length <= run) {
            return Ok(None);
        }
        if let Some(&(rows, stride)) = outer.first()
            && starts_at_lowest_address
            && stride.unsigned_abs() >= run
            && length.is_multiple_of(run)
            && length / run <= rows
        {
            return Ok(Some((run, stride.unsigned_abs())));
        }
        Err(invalid(format!(
            "part {part} of the remote region is not contiguous, and its first {length} bytes are not evenly spaced \
             rows; have the peer register a contiguous copy, use Batch.whole with an array that is laid out alike, \
             or pass view(part={part}, offset=0) for the bytes as they lie in memory"
        )))
    }
}

/// A dimension that two arrays share, with the local stride and the remote one.
#[derive(Clone, Copy)]
struct PairedAxis {
    size: u64,
    strides: [u64; 2],
}

/// Splits the axes of two arrays of equally many bytes until their sizes agree. The error says why they cannot.
fn pair_axes(local: &Strides, remote: &Strides) -> Result<Vec<PairedAxis>, &'static str> {
    let mut remaining = [local, remote].map(|side| side.0.iter().rev().copied().collect::<Vec<_>>());
    let mut paired = Vec::new();
    while let [Some(ours), Some(theirs)] = remaining.each_mut().map(Vec::pop) {
        let size = ours.0.min(theirs.0);
        if !ours.0.is_multiple_of(size) || !theirs.0.is_multiple_of(size) {
            return Err("the two arrays have different shapes");
        }
        // An axis that runs backwards on both sides pairs the same elements when it is walked forwards.
        if (ours.1 < 0) != (theirs.1 < 0) {
            return Err("only one of the two arrays is reversed");
        }
        paired.push(PairedAxis { size, strides: [ours.1.unsigned_abs(), theirs.1.unsigned_abs()] });
        for (axes, (whole_size, stride)) in remaining.iter_mut().zip([ours, theirs]) {
            if whole_size > size {
                // This is within the array's span, so it cannot overflow.
                axes.push((whole_size / size, stride * size as i64));
            }
        }
    }
    Ok(paired)
}

/// Gives the length of the run that is contiguous on both sides, and the other axes by ascending local stride.
fn split_off_run(mut axes: Vec<PairedAxis>) -> (u64, Vec<PairedAxis>) {
    axes.sort_by_key(|axis| axis.strides);
    let mut axes = axes.into_iter().peekable();
    let mut run = 1;
    while let Some(axis) = axes.next_if(|axis| axis.strides[0] == axis.strides[1] && axis.strides[0] <= run) {
        run += (axis.size - 1) * axis.strides[0];
    }
    (run, axes.collect())
}

/// The copy of every element of one part to the same element of another, which touches no gap.
pub(crate) struct ElementCopy {
    part: usize,
    /// The bytes that are contiguous on both sides.
    run: u64,
    /// How runs repeat, the smallest stride first.
    axes: Vec<PairedAxis>,
}

impl ElementCopy {
    /// Refuses to reorder elements. That would copy them one by one, and a key without strides may also come from
    /// a release that did not record them.
    pub(crate) fn new(part: usize, local: &Strides, remote: &Strides) -> PyResult<Self> {
        let (ours, theirs) = (local.bytes(), remote.bytes());
        if ours != theirs {
            return Err(invalid(format!(
                "part {part} has {ours} bytes of elements here but {theirs} at the peer; register arrays of one size, \
                 or name the bytes with Batch.spans"
            )));
        }
        let refuse = |reason: &str| {
            invalid(format!(
                "part {part} cannot be copied whole, since {reason}; register contiguous copies or arrays that are \
                 laid out alike, or name the bytes with Batch.spans or Batch.blocks"
            ))
        };
        if ours == 0 {
            return Ok(Self { part, run: 0, axes: Vec::new() });
        }
        let (run, axes) = split_off_run(pair_axes(local, remote).map_err(refuse)?);
        for side in 0..2 {
            let mut extent = run;
            for axis in &axes {
                if axis.strides[side] < extent {
                    return Err(refuse(
                        "the two arrays are transposed differently, or one repeats its elements",
                    ));
                }
                extent += (axis.size - 1) * axis.strides[side];
            }
        }
        Ok(Self { part, run, axes })
    }

    /// The first axis becomes the rows of a block, and the second the block ids. Any others take one call for each index.
    pub(crate) fn add_to<B: Send + 'static>(
        &self,
        mut batch: memferry::Batch,
        local: &memferry::Region<B>,
        remote: memferry::View<'_, memferry::RemoteRegion>,
    ) -> memferry::Batch {
        let (local, remote) = (local.view().part(self.part), remote.part(self.part));
        let Some((rows, outer)) = self.axes.split_first() else {
            return batch.spans(local, remote, [memferry::Span { local: 0, remote: 0, length: self.run }]);
        };
        let (blocks, outer) = outer.split_first().unwrap_or((&PairedAxis { size: 1, strides: [0, 0] }, &[]));
        let local = local.rows(self.run, rows.strides[0]).block_stride(blocks.strides[0]);
        let remote = remote.rows(self.run, rows.strides[1]).block_stride(blocks.strides[1]);
        let ids: Vec<u64> = (0..blocks.size).collect();
        for index in 0..outer.iter().map(|axis| axis.size).product() {
            let [here, there] = offsets_of(index, outer);
            batch = batch.blocks(local.offset(here), &ids, remote.offset(there), &ids, self.run * rows.size);
        }
        batch
    }
}

/// The local and remote offset of a flat index into these axes.
fn offsets_of(mut index: u64, axes: &[PairedAxis]) -> [u64; 2] {
    let mut offsets = [0, 0];
    for axis in axes {
        for (offset, stride) in offsets.iter_mut().zip(axis.strides) {
            *offset += index % axis.size * stride;
        }
        index /= axis.size;
    }
    offsets
}

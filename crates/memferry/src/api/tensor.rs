//! Turning a copy between two strided tensors into the simplest shapes that describe it.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::protocol::ids::Ids;
use crate::protocol::matrices::{Element, Elements, Matrices};
use crate::protocol::shape::{Blocks, Layout, MAX_ITEMS, Run, Shape};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DataType {
    /// IEEE 754 single precision.
    F32,
    /// IEEE 754 half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// Any other type of this many bytes, which is copied unchanged.
    Opaque(u32),
}

impl DataType {
    fn size(self) -> u64 {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Opaque(size) => size.into(),
        }
    }

    fn as_float(self) -> Option<Element> {
        match self {
            Self::F32 => Some(Element::F32),
            Self::F16 => Some(Element::F16),
            Self::Bf16 => Some(Element::Bf16),
            Self::Opaque(_) => None,
        }
    }
}

/// How one side of a [tensor copy](crate::Batch::tensor) lies in memory.
#[derive(Clone, Copy, Debug)]
pub struct TensorLayout<'a> {
    /// The type of the elements.
    pub data_type: DataType,
    /// For each axis, the bytes from one index to the next.
    pub strides: &'a [u64],
}

#[derive(Clone, Copy)]
struct Axis {
    size: u64,
    strides: [u64; 2],
}

impl Axis {
    /// An axis with one index, which stands in for one that is missing.
    const SINGLE: Self = Self { size: 1, strides: [0, 0] };
}

/// The shapes that together copy a tensor. In each array of two, our side is first and the peer's second.
pub(super) fn shapes(sizes: &[u64], offsets: [u64; 2], layouts: [TensorLayout<'_>; 2]) -> Result<Vec<Shape>> {
    if let Some(layout) = layouts.iter().find(|layout| layout.strides.len() != sizes.len()) {
        let (rank, strides) = (sizes.len(), layout.strides.len());
        return Err(Error::invalid(format!("a tensor has {rank} axes but {strides} strides")));
    }
    let [ours, theirs] = layouts.map(|layout| layout.data_type);
    let cast = match (ours.as_float(), theirs.as_float()) {
        _ if ours == theirs => None,
        (Some(ours), Some(theirs)) => Some([ours, theirs]),
        _ => {
            return Err(Error::invalid(format!(
                "{ours:?} and {theirs:?} differ, and only F32, F16 and Bf16 are cast"
            )));
        }
    };
    if sizes.contains(&0) || ours.size() == 0 {
        return Ok(Vec::new());
    }
    let axis = |(index, &size)| Axis { size, strides: layouts.map(|layout| layout.strides[index]) };
    let mut axes: Vec<_> = sizes.iter().enumerate().map(axis).filter(|axis| axis.size > 1).collect();
    axes.sort_by_key(|axis| std::cmp::Reverse(axis.strides));
    if let Some(kinds) = cast {
        return matrices(merge(axes), offsets, kinds);
    }
    // An element's bytes are one more axis, so merging finds how many bytes are contiguous on both sides.
    axes.push(Axis { size: ours.size(), strides: [1, 1] });
    let mut axes = merge(axes);
    let run_length = axes.pop().map_or(0, |bytes| bytes.size);
    match Element::opaque(run_length) {
        Some(kind) if run_length == ours.size() && !axes.is_empty() => matrices(axes, offsets, [kind; 2]),
        _ => rows_of_bytes(axes, offsets, run_length),
    }
}

/// Merges each axis with the next one if, on both sides, its stride is that axis's size times its stride.
fn merge(axes: Vec<Axis>) -> Vec<Axis> {
    let mut merged: Vec<Axis> = Vec::new();
    for inner in axes {
        let whole = inner.strides.map(|stride| stride.checked_mul(inner.size));
        let outer = merged.pop_if(|outer| outer.strides.map(Some) == whole);
        merged.push(Axis { size: outer.map_or(1, |outer| outer.size).saturating_mul(inner.size), ..inner });
    }
    merged
}

/// The offsets at every combination of the axes' indices. They saturate, so an overflow fails the bounds check.
fn origins(axes: &[Axis], offsets: [u64; 2]) -> Result<Vec<[u64; 2]>> {
    if axes.iter().fold(1, |count: u64, axis| count.saturating_mul(axis.size)) > MAX_ITEMS {
        return Err(Error::invalid(format!("a tensor is scattered in more than {MAX_ITEMS} matrices")));
    }
    let mut origins = vec![offsets];
    for axis in axes {
        let at = |origin: [u64; 2], index: u64| {
            [0, 1].map(|side| origin[side].saturating_add(index.saturating_mul(axis.strides[side])))
        };
        origins = origins
            .into_iter()
            .flat_map(|origin| (0..axis.size).map(move |index| at(origin, index)))
            .collect();
    }
    Ok(origins)
}

fn matrices(mut axes: Vec<Axis>, offsets: [u64; 2], kinds: [Element; 2]) -> Result<Vec<Shape>> {
    let columns = axes.pop().unwrap_or(Axis::SINGLE);
    let rows = axes.pop().unwrap_or(Axis::SINGLE);
    let matrices = Matrices {
        origins: origins(&axes, offsets)?,
        rows: rows.size,
        columns: columns.size,
        row_strides: rows.strides,
        elements: [0, 1].map(|side| Elements { kind: kinds[side], step: columns.strides[side] }),
    };
    Ok(vec![Shape::Matrices(Arc::new(matrices))])
}

/// Describes a copy without a cast as blocks. The innermost axis gives the rows of a block, and the next its ids.
fn rows_of_bytes(mut axes: Vec<Axis>, offsets: [u64; 2], row_size: u64) -> Result<Vec<Shape>> {
    let Some(rows) = axes.pop() else { return Ok(vec![Shape::One(Run { offsets, length: row_size })]) };
    let blocks = axes.pop_if(|axis| axis.size <= MAX_ITEMS).unwrap_or(Axis::SINGLE);
    let ids = Arc::new(Ids::new((0..blocks.size as u32).collect()));
    let shape = |origin: [u64; 2]| {
        let layouts = [0, 1].map(|side| Layout {
            offset: origin[side],
            block_stride: blocks.strides[side],
            row_size,
            row_stride: rows.strides[side],
            ids: ids.clone(),
        });
        Shape::Blocks(Arc::new(Blocks { size: row_size.saturating_mul(rows.size), layouts }))
    };
    Ok(origins(&axes, offsets)?.into_iter().map(shape).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape_of(sizes: &[u64], layouts: [(DataType, &[u64]); 2]) -> Shape {
        let layouts = layouts.map(|(data_type, strides)| TensorLayout { data_type, strides });
        let [shape] = <[Shape; 1]>::try_from(shapes(sizes, [0, 0], layouts).unwrap()).ok().unwrap();
        shape
    }

    #[test]
    fn tensors_with_the_same_order_in_memory_are_one_run() {
        let transposed = (DataType::F32, &[4, 12][..]);
        assert!(matches!(shape_of(&[3, 5], [transposed; 2]), Shape::One(Run { length: 60, .. })));
    }

    #[test]
    fn a_column_shard_needs_no_work_for_each_element() {
        let shape = shape_of(&[3, 5], [(DataType::F32, &[20, 4]), (DataType::F32, &[40, 4])]);
        assert!(matches!(shape, Shape::Blocks(blocks) if blocks.piece() == 20));
    }

    #[test]
    fn a_contiguous_cast_is_one_row() {
        let shape = shape_of(&[2, 3, 5], [(DataType::F32, &[60, 20, 4]), (DataType::Bf16, &[30, 10, 2])]);
        assert!(
            matches!(shape, Shape::Matrices(matrices) if (matrices.row_count(), matrices.row_bytes()) == (1, 60))
        );
    }
}

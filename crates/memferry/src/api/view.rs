//! A place in a region, and how blocks are laid out from there.

use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::protocol::ids::Ids;
use crate::protocol::shape::Layout;
use crate::{Error, Region, RemoteRegion};

/// A place in a [`Region`](crate::Region) or [`RemoteRegion`](crate::RemoteRegion). A plain reference to
/// either is the view of its first part.
///
/// Byte `b` of the block with id `i` is at `offset + i * block_stride + b / row_size * row_stride + b % row_size`.
/// By default a block is one row, and blocks follow each other without a gap. All numbers are bytes.
#[derive(Debug)]
#[must_use]
pub struct View<'a, R> {
    pub(crate) region: &'a R,
    pub(crate) part: usize,
    offset: u64,
    block_stride: Option<u64>,
    rows: Option<(u64, u64)>,
    /// The caller has given an offset, even if it is 0.
    has_offset: bool,
}

/// The value of `part` that selects every part. No region has that many parts.
const EVERY_PART: usize = usize::MAX;

impl<R> View<'_, R> {
    /// Chooses one of the buffers of a region that has several.
    pub fn part(self, part: usize) -> Self {
        Self { part: part.min(EVERY_PART - 1), ..self }
    }

    /// Selects the same place in every part of the region, such as every layer of a KV cache. If both views of a call on a
    /// [`Batch`](crate::Batch) do this, the call adds its copies for each pair of parts in turn.
    pub fn every_part(self) -> Self {
        Self { part: EVERY_PART, ..self }
    }

    /// The parts that the view stands for, in a region that has `count`.
    pub(crate) fn parts(&self, count: usize) -> Range<usize> {
        if self.is_every_part() { 0..count } else { self.part..self.part + 1 }
    }

    /// The index of the first part that the view stands for.
    pub(super) fn first_part(&self) -> usize {
        if self.is_every_part() { 0 } else { self.part }
    }

    pub(crate) fn is_every_part(&self) -> bool {
        self.part == EVERY_PART
    }

    /// Starts this far into the part.
    pub fn offset(self, offset: u64) -> Self {
        Self { offset, has_offset: true, ..self }
    }

    /// Sets the distance from one block id to the next. The default is the block's rows times their stride.
    pub fn block_stride(self, stride: u64) -> Self {
        Self { block_stride: Some(stride), ..self }
    }

    /// Splits each block into rows of `size` bytes that start `stride` apart. The size must divide the block's.
    pub fn rows(self, size: u64, stride: u64) -> Self {
        Self { rows: Some((size, stride)), ..self }
    }

    /// Whether the caller has given an offset or strides, and so addresses bytes rather than the elements of an array.
    #[inline]
    pub(crate) fn is_explicit(&self) -> bool {
        self.has_offset || self.is_strided()
    }

    #[inline]
    pub(crate) fn is_strided(&self) -> bool {
        self.rows.is_some() || self.block_stride.is_some()
    }

    /// The offset in the part of a position in the view. It saturates, so an overflow fails the bounds check.
    #[inline]
    pub(crate) fn at(&self, offset: u64) -> u64 {
        self.offset.saturating_add(offset)
    }

    pub(crate) fn layout(&self, block_size: u64, ids: Arc<Ids>) -> Result<Layout> {
        let (row_size, row_stride) = self.rows.unwrap_or((block_size, block_size));
        if !block_size.is_multiple_of(row_size) {
            return Err(Error::invalid(format!(
                "rows of {row_size} bytes do not divide a block of {block_size}"
            )));
        }
        let rows = block_size.checked_div(row_size).unwrap_or(0);
        let block_stride = self.block_stride.unwrap_or(rows.saturating_mul(row_stride));
        Ok(Layout { offset: self.offset, block_stride, row_size, row_stride, ids })
    }
}

impl<'a, R> From<&'a R> for View<'a, R> {
    fn from(region: &'a R) -> Self {
        Self { region, part: 0, offset: 0, block_stride: None, rows: None, has_offset: false }
    }
}

/// One of our own regions can stand where a batch takes a peer's, for [`Worker::copy`](crate::Worker::copy).
impl<'a, B: Send + 'static> From<View<'a, Region<B>>> for View<'a, RemoteRegion> {
    fn from(View { region, part, offset, block_stride, rows, has_offset }: View<'a, Region<B>>) -> Self {
        Self { region: region.as_destination(), part, offset, block_stride, rows, has_offset }
    }
}

impl<'a, B: Send + 'static> From<&'a Region<B>> for View<'a, RemoteRegion> {
    fn from(region: &'a Region<B>) -> Self {
        region.view().into()
    }
}

impl<R> Clone for View<'_, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R> Copy for View<'_, R> {}

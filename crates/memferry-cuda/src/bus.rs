//! Copies between a GPU and host memory, over the PCIe bus, that leave the GPU to the application's kernels.
//!
//! The copy engines take no multiprocessors, but cost up to a microsecond for each span. Our kernel has no such cost,
//! but each of its blocks takes a multiprocessor, and stores that queue for the bus slow everybody's memory accesses.
//! So long spans go to the copy engines, and short ones to no more blocks than it takes to fill the bus.

use std::ffi::c_int;

use crate::driver::{Handle, Location};
use crate::list::TILE_BYTES;
use crate::{CopyList, Driver, Result, Span};

/// From this length on, a batch keeps the copy engines busy. On an H100, spans of 32 KiB reach 0.7 of the bus, and
/// of 64 KiB 0.88.
const MIN_BATCHED_SPAN: u64 = 128 << 10;
/// From this length on, one call for each span keeps the copy engines busy. Drivers before 12.8 have no batches.
const MIN_SINGLE_SPAN: u64 = 1 << 20;
/// The engines start on a batch only when the driver has prepared all of it, so a list goes in batches of this many.
pub(crate) const SPANS_PER_BATCH: usize = 256;
const MAX_BLOCKS: u64 = 16;
/// The thread blocks of the converting kernel across the bus. Each of its tiles has 2 or 4 KiB on the host's side.
pub(crate) const CONVERTING_BLOCKS: u64 = 4;

/// `CU_MEMCPY_SRC_ACCESS_ORDER_STREAM`.
const IN_STREAM_ORDER: c_int = 1;
/// `CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE`.
const PREFER_OVERLAP_WITH_COMPUTE: u32 = 1;

/// `CUmemcpyAttributes`.
#[repr(C)]
pub(crate) struct CopyAttributes {
    source_access_order: c_int,
    location_hints: [Location; 2],
    flags: u32,
}

/// `cuMemcpyBatchAsync`, with its signature of CUDA 12.8, which later drivers keep under this name.
pub(crate) type CopyBatch = unsafe extern "C" fn(
    destinations: *const u64,
    sources: *const u64,
    lengths: *const u64,
    count: usize,
    attributes: *const CopyAttributes,
    first_copy_of_each_attribute: *const usize,
    attribute_count: usize,
    failed_index: *mut usize,
    stream: Handle,
) -> c_int;

/// Whether a list that crosses the bus is better made by the copy engines than by the kernel. That is so if its average
/// span reaches `threshold`, which by default is the length at which the engines fill the bus.
pub(crate) fn suits_copy_engines(list: &CopyList, threshold: Option<u64>, driver: &Driver) -> bool {
    let shortest =
        threshold.unwrap_or(if driver.copy_batch.is_some() { MIN_BATCHED_SPAN } else { MIN_SINGLE_SPAN });
    list.is_plain_spans() && list.span_count() > 1 && list.bytes() / list.span_count() >= shortest
}

/// How many of the kernel's blocks fill the bus with this many spans and bytes. On an H100, a block moves 28 GB/s in
/// spans of 8 KiB and 9 GB/s in spans of 576 B, of the 50 GB/s that the bus takes.
pub(crate) fn blocks_for(spans: u64, bytes: u64) -> u64 {
    (2 + TILE_BYTES * spans / bytes.max(1)).min(MAX_BLOCKS)
}

/// Queues spans on the copy engines, in no order among themselves.
///
/// # Safety
///
/// The stream's context must be current, and the ranges must stay valid until the stream has passed the copies.
pub(crate) unsafe fn enqueue(spans: &[Span], driver: &Driver, stream: Handle) -> Result<()> {
    let Some(copy_batch) = driver.copy_batch else {
        // SAFETY: the caller vouches for the ranges and the stream.
        let copy = |span: &Span| unsafe {
            driver.cuMemcpyAsync(span.destination, span.source, span.length as usize, stream)
        };
        return spans.iter().try_for_each(copy);
    };
    let column = |field: fn(&Span) -> u64| spans.iter().map(field).collect::<Vec<_>>();
    let destinations = column(|span| span.destination);
    let sources = column(|span| span.source);
    let lengths = column(|span| span.length);
    let attributes = CopyAttributes {
        source_access_order: IN_STREAM_ORDER,
        location_hints: [Location { kind: 0, id: 0 }; 2],
        flags: PREFER_OVERLAP_WITH_COMPUTE,
    };
    // SAFETY: each array has an entry for each span, the one set of attributes applies from the first span on, and the
    // caller vouches for the ranges and the stream.
    let status = unsafe {
        let (destinations, sources, lengths) = (destinations.as_ptr(), sources.as_ptr(), lengths.as_ptr());
        copy_batch(destinations, sources, lengths, spans.len(), &attributes, &0, 1, &mut 0, stream)
    };
    driver.check("cuMemcpyBatchAsync", status)
}

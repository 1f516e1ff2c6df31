//! The bytes that a job has left to copy by the CPU. Any thread can copy them, a step at a time.

use std::cell::RefCell;

use rustix::io::Errno;

use crate::error::{Error, ErrorKind};
use crate::movers::Leg;
use crate::movers::convert::{Conversion, Converter};
use crate::movers::gather::{self, ByteCopy};
use crate::protocol::frame::JobError;
use crate::protocol::shape::{Cursor, Side};
use crate::sys::copy::{LINE, copy, copy_overlapping, copy_part_of, is_movsb_slow};
use crate::sys::process::{self, MAX_RANGES, OtherProcess, VmCopy};

/// The most that one step moves, so that the worker soon attends to other things.
pub(super) const STEP_BYTES: u64 = 1 << 20;
/// A bounce buffer of this size stays in the cache.
const BOUNCE_BYTES: u64 = 128 << 10;

thread_local! {
    /// Where bytes pass through, if the kernel would be slow to copy them directly.
    static BOUNCE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone)]
pub(super) struct CpuCopy {
    cursor: Cursor,
    /// The bytes of the whole job.
    total: u64,
    left: u64,
    source: Side,
    ours: Side,
    has_matrices: bool,
    /// Set if the kernel makes the copy.
    process: Option<OtherProcess>,
}

impl CpuCopy {
    pub(super) fn new(cursor: Cursor, leg: &Leg, process: Option<OtherProcess>) -> Self {
        let total = leg.bytes();
        Self {
            cursor,
            total,
            left: total,
            source: leg.direction.source(),
            ours: leg.side,
            has_matrices: leg.has_matrices(),
            process,
        }
    }

    pub(super) fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn left(&self) -> u64 {
        self.left
    }

    /// Whether our side is the source.
    pub(super) fn is_outgoing(&self) -> bool {
        self.source == self.ours
    }

    /// Takes up to `bytes` off the front, as a copy of their own.
    pub(super) fn split_front(&mut self, bytes: u64) -> Self {
        let front = Self { left: bytes.min(self.left), ..self.clone() };
        self.cursor.skip(front.left);
        self.left -= front.left;
        front
    }

    /// # Safety
    ///
    /// As for `step`.
    pub(super) unsafe fn run_to_end(mut self) -> Result<(), JobError> {
        while self.left > 0 {
            // SAFETY: the caller vouches for the buffers.
            unsafe { self.step()? };
        }
        Ok(())
    }

    /// Copies at most `STEP_BYTES`, in at most `MAX_RANGES` ranges.
    ///
    /// # Safety
    ///
    /// The buffers on both sides must still be held.
    pub(super) unsafe fn step(&mut self) -> Result<(), JobError> {
        let limit = self.left.min(STEP_BYTES);
        // SAFETY: the caller vouches for the buffers.
        self.left -= unsafe {
            match self.process {
                Some(process) => {
                    // A thread that is exiting may have dropped its buffer already.
                    let mut bounce = BOUNCE.try_with(RefCell::take).unwrap_or_default();
                    let copied = self.step_through_kernel(limit, process, &mut bounce);
                    let _ = BOUNCE.try_with(|kept| kept.replace(bounce));
                    copied?
                }
                None if self.has_matrices => self.step_converting(limit),
                None => self.step_directly(limit),
            }
        };
        Ok(())
    }

    #[inline(always)]
    fn next_range(&mut self, limit: u64) -> Option<ByteCopy> {
        let run = self.cursor.next(limit)?;
        let [from, to] = [self.source, self.source.other()].map(|side| *side.of(&run.offsets));
        Some(ByteCopy { from, to, length: run.length })
    }

    /// Returns the bytes copied.
    ///
    /// # Safety
    ///
    /// As for `step`.
    unsafe fn step_directly(&mut self, limit: u64) -> u64 {
        let (total, mut bytes) = (self.total, 0);
        let ranges =
            std::iter::from_fn(|| self.next_range(limit - bytes).inspect(|range| bytes += range.length));
        gather::with_prefetch(ranges.take(MAX_RANGES), |ByteCopy { from, to, length }| {
            let overlaps = from.abs_diff(to) < length;
            let (from, to, length) = (from as *const u8, to as *mut u8, length as usize);
            // SAFETY: the range is within buffers that the caller vouches for.
            unsafe {
                if overlaps {
                    copy_overlapping(from, to, length)
                } else {
                    copy_part_of(total, from, to, length)
                }
            }
        });
        bytes
    }

    /// Returns the wire bytes copied.
    ///
    /// # Safety
    ///
    /// As for `step`.
    unsafe fn step_converting(&mut self, limit: u64) -> u64 {
        let (mut converter, mut bytes) = (Converter::new(), 0);
        while let Some(run) = self.next_range(limit - bytes) {
            let conversion = self.cursor.matrices().and_then(|matrices| {
                Conversion::between(
                    *self.source.of(&matrices.elements),
                    *self.source.other().of(&matrices.elements),
                )
            });
            // SAFETY: the run is within buffers that the caller vouches for, and their alignment has been checked.
            unsafe {
                match conversion {
                    Some(conversion) => converter.convert(conversion, run),
                    None => copy_overlapping(run.from as _, run.to as _, run.length as usize),
                }
            }
            bytes += run.length;
        }
        bytes
    }

    /// Returns the bytes copied.
    ///
    /// # Safety
    ///
    /// As for `step`.
    unsafe fn step_through_kernel(
        &mut self,
        limit: u64,
        process: OtherProcess,
        bounce: &mut Vec<u8>,
    ) -> Result<u64, JobError> {
        let writes = self.is_outgoing();
        let (mut ranges, mut bytes) = (VmCopy::new(), 0);
        // Each bounced range is its address in our buffer, its address in the bounce buffer, and its length.
        let (mut bounced, mut bounce_used) = (Vec::new(), 0);
        while !ranges.is_full()
            && bounce_used < BOUNCE_BYTES
            && let Some(ByteCopy { from, to, length }) = self.next_range((limit - bytes).min(BOUNCE_BYTES))
        {
            let (mut ours, theirs) = if writes { (from, to) } else { (to, from) };
            // A bad pointer is not bounced, so that the kernel reports it and we do not fault on it.
            if is_movsb_slow(from, to, length) && process::is_accessible(ours, length, !writes) {
                bounce.resize((2 * BOUNCE_BYTES + LINE) as usize, 0);
                let free = bounce.as_mut_ptr() as u64 + bounce_used;
                let aligned = free + theirs.wrapping_sub(free) % LINE;
                bounce_used += aligned - free + length;
                bounced.push((ours as *mut u8, aligned as *mut u8, length as usize));
                ours = aligned;
            }
            ranges.push(ours, theirs, length);
            bytes += length;
        }
        // SAFETY: the ranges are within the bounce buffer, or within buffers that the caller vouches for.
        unsafe {
            if writes {
                bounced.iter().for_each(|&(ours, bounce, length)| copy(ours, bounce, length));
            }
            match ranges.run(process, writes) {
                Ok(copied) if copied == bytes => {}
                Ok(_) => {
                    let message = "part of the buffer, on one side or the other, is unmapped or read-only";
                    return Err(JobError::Failed(Error::new(ErrorKind::BadPointer, message)));
                }
                // The peer is exiting. Its socket will say so, and that deserves no warning about speed.
                Err(Errno::SRCH) => return Err(JobError::Refused(None)),
                Err(cause) => return Err(JobError::refused(format_args!("process_vm_*: {cause}"))),
            }
            if !writes {
                bounced.iter().for_each(|&(ours, bounce, length)| copy(bounce, ours, length));
            }
        }
        Ok(bytes)
    }
}

//! The items of work that a stream can hold, and what each does to memory.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use crate::contexts::Context;
use crate::kernels::KernelCall;
use crate::memory::{Accessor, AddressSpace};
use crate::status::{ILLEGAL_ADDRESS, Status, require};

#[derive(Clone)]
pub(crate) enum Work {
    Copy { source: u64, destination: u64, length: u64 },
    Fill { address: u64, value: u8, length: u64 },
    Kernel(KernelCall),
    Sleep { until: Instant },
    Wait { address: u64, at_least: u32 },
    Write { address: u64, value: u32 },
}

impl Work {
    pub(super) fn is_blocked(&self, memory: &AddressSpace) -> bool {
        match *self {
            Self::Sleep { until } => Instant::now() < until,
            Self::Wait { address, at_least } => {
                let Some(word) = memory.translate(address, 4, Accessor::Driver) else { return false };
                // SAFETY: the word is in memory that the driver knows, and was aligned when it was queued.
                let value = unsafe { AtomicU32::from_ptr(word.cast()) }.load(Ordering::Acquire);
                (value.wrapping_sub(at_least) as i32) < 0
            }
            _ => false,
        }
    }

    /// Runs the work in its stream's context. Fails if it touches memory that it may not access.
    pub(super) fn run(&self, context: Context, memory: &AddressSpace) -> Status {
        let kernel = Accessor::Kernel(context);
        match *self {
            Self::Copy { source, destination, length } => {
                let from = memory.translate_for_copy(source, length).ok_or(ILLEGAL_ADDRESS)?;
                let to = memory.translate_for_copy(destination, length).ok_or(ILLEGAL_ADDRESS)?;
                // SAFETY: each range that the driver knows was checked, and the application vouches for
                // pageable memory.
                unsafe { to.copy_from(from, length as usize) };
            }
            Self::Fill { address, value, length } => {
                let to = memory.translate(address, length, kernel).ok_or(ILLEGAL_ADDRESS)?;
                // SAFETY: `translate` checked the range.
                unsafe { to.write_bytes(value, length as usize) };
            }
            Self::Write { address, value } => {
                let word = memory.translate(address, 4, Accessor::Driver).ok_or(ILLEGAL_ADDRESS)?;
                // SAFETY: the word is in memory that the driver knows, and was aligned when it was queued.
                unsafe { AtomicU32::from_ptr(word.cast()) }.store(value, Ordering::Release);
            }
            Self::Kernel(ref call) => require(call.run(memory, kernel), ILLEGAL_ADDRESS)?,
            Self::Sleep { .. } | Self::Wait { .. } => {}
        }
        Ok(())
    }
}

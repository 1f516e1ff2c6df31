//! The unified address space: device, managed and page-locked memory, and which context may access what.
//!
//! Device memory is a memfd that the simulator maps for itself. The address that the application sees is
//! in the arena, a reservation with no access rights, so touching it from the CPU faults.

mod address_space;
mod advice;
mod backing;
mod range;

pub(crate) use address_space::{AddressSpace, mirror_of};
pub(crate) use advice::{Advice, Hint};
pub(crate) use backing::Backing;
pub(crate) use range::{Accessor, Kind, Range};

/// The size of the arena, which holds every device address. No allocation or reservation can be as large.
///
/// It is small on aarch64, whose tests run under `qemu-user`. QEMU 7 keeps a record of each page that is reserved.
const ARENA_SIZE: u64 = if cfg!(target_arch = "aarch64") { 4 << 30 } else { 256 << 30 };

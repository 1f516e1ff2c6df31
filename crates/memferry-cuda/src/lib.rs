//! The CUDA driver, loaded at run time, and the copy kernel.
//!
//! This crate is internal to memferry and has no stable API. Every call that needs a context pushes
//! it and pops it again, so the calling thread is left as it was found.

mod allocation;
mod context;
mod driver;
mod error;
mod ipc;
mod list;
mod pinned;
mod pointer;
mod queue;

pub use allocation::{Allocation, Allocator, LARGE_PAGE};
pub use context::{Context, Gpu, Uuid, gpus};
pub use driver::{Driver, LIBRARY_VARIABLE, driver};
pub use error::{Error, Result, status};
pub use ipc::{IpcHandle, IpcMapping};
pub use list::{BlockSide, CopyList};
pub use pinned::Registration;
pub use pointer::DeviceMemory;
pub use queue::CopyQueue;

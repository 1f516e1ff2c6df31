//! The public types. Each checks its arguments and inspects its buffers before it locks the worker.

mod advice;
mod atomic;
mod batch;
mod checksums;
mod config;
mod detached;
mod device_buffer;
mod direct;
mod endpoint;
mod ids;
mod lease;
pub(crate) mod listener;
mod message;
mod on_demand;
mod pinned;
mod prepared;
mod region;
mod request;
mod shared_buffer;
mod signals;
mod stream;
mod tensor;
mod transfer;
mod view;
mod worker;

pub use advice::{Advised, Hint, Location, SkipReason, advise};
pub use atomic::{Atomic, Fetched, Word};
pub use batch::{AnyRegion, Batch, Span};
pub use checksums::Checksums;
pub use config::WorkerBuilder;
pub use detached::{Finished, Matched, Polled, PostOutcome, ReceiveId};
pub use device_buffer::DeviceBuffer;
pub use direct::MappedPart;
pub use endpoint::Endpoint;
pub use ids::{BlockIds, GpuIds};
pub use lease::Lease;
pub use listener::Listener;
pub use message::{Envelope, Filter, Message};
pub use on_demand::LivenessCheck;
pub use pinned::Pinned;
pub use prepared::{GpuBatch, PreparedBatch};
pub use region::{Access, Region, RemoteRegion};
pub use request::{Done, Outcome, Received, Request};
pub use shared_buffer::SharedBuffer;
pub use stream::CudaStream;
pub use tensor::{DataType, TensorLayout};
pub use transfer::Transfer;
pub use view::View;
pub use worker::{Event, Notification, Worker};

use crate::error::Result;
use crate::memory::{Local, Memory};
use crate::sys::blocking::MayBlock;

/// Finds out what memory a buffer is in. That can call a GPU's driver, so the worker must not be locked.
#[inline]
fn inspect(memory: Memory) -> Result<Local> {
    Local::inspect(memory, &MayBlock::OUTSIDE_LOCK)
}

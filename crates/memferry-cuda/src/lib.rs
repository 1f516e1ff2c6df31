//! The CUDA driver, loaded at run time, and memferry's kernels.
//!
//! This crate is internal to memferry and has no stable API. Every call that needs a context pushes
//! it and pops it again, so the calling thread is left as it was found.

mod allocation;
mod bus;
mod context;
mod driver;
mod error;
mod fabric;
mod gpu;
mod ids;
mod indirect;
mod ipc;
mod kernels;
mod list;
mod matrices;
mod nvml;
mod nvtx;
mod pinned;
mod pointer;
mod pool;
mod progress;
mod queue;
mod rdma;
mod stalls;
mod stream;
mod sums;
mod supplies;
mod vmm;
mod waits;

pub use allocation::{Allocation, LARGE_PAGE};
pub use context::{Context, Entered};
pub use driver::{Driver, LIBRARY_VARIABLE, driver, has_driver};
pub use error::{Error, Result, status};
pub use fabric::{CHUNK_GRANULARITY, FabricHandle, Shareable, try_imex};
pub use gpu::{Gpu, Uuid, driver_version, gpus, uuid_text};
pub use ids::{IdArray, IdSnapshot, LargestId};
pub use indirect::{Fault, IndirectBlocks, IndirectCopy, IndirectSide};
pub use ipc::{IpcHandle, IpcMapping};
pub use list::{BlockIds, BlockSide, BusDirection, CopyList, Span};
pub use matrices::{ElementType, MatrixSide};
pub use nvml::{Clique, NoClique, clique_of};
pub use nvtx::ProfilerRange;
pub use pinned::{PinnedBuffer, Registration};
pub use pointer::{Allocator, DeviceMemory, Owner, Pointee, buffer_id_at};
pub use pool::{PoolMapping, PoolPointer};
pub use queue::CopyQueue;
pub use stalls::StallGuard;
pub use stream::{Stream, StreamEvent};
pub use supplies::{Need, Supplies, Table};
pub use vmm::{Chunk, Reservation};
pub use waits::{Alarm, Wait, any_stream_waits, has_postponed_calls, run_watchdog, when_no_stream_waits};

//! What is known about buffers, ours and peers', and the mappings through which we reach the latter.

pub mod allocations;
mod buffer;
pub(crate) mod catalog;
pub(crate) mod ids;
pub(crate) mod imports;
mod local;
mod mapped;
mod remote;
mod segment;

pub(crate) use buffer::read_only;
pub use buffer::{Buffer, Memory, RawBuffer, Slice};
pub(crate) use local::Local;
pub(crate) use mapped::Mapped;
pub(crate) use remote::{Imported, Remote, WindowUse};
pub(crate) use segment::{FreedSegments, Segment};

//! What is known about our own and our peers' buffers, and the mappings through which we reach those of peers.

pub mod allocations;
mod buffer;
pub(crate) mod catalog;
pub(crate) mod gpu_ids;
pub(crate) mod ids;
pub(crate) mod imports;
mod local;
mod mapped;
mod peer_segment;
mod pool;
mod remote;
mod segment;

pub(crate) use buffer::read_only;
pub use buffer::{Buffer, Memory, RawBuffer, Slice};
pub(crate) use local::Local;
pub(crate) use mapped::Mapped;
pub(crate) use peer_segment::PeerSegment;
pub(crate) use remote::{Imported, Remote, WindowUse};
pub(crate) use segment::{FreedSegments, Segment};

#[cfg(test)]
pub(crate) mod fixture;

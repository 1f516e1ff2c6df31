//! Moves host and GPU memory between processes, by the fastest path that works, and says which it took.
//!
//! A [`Worker`] has an address. Connecting to another worker's address gives an [`Endpoint`], which sends
//! tagged messages, and gets from and puts into the [`Region`]s that the peer registered. Every operation
//! returns a [`Request`], which owns its buffer until it has finished.
//!
//! ```
//! use memferry::{Access, Batch, Worker};
//!
//! # fn main() -> Result<(), memferry::Error> {
//! // Usually these are two processes, which pass addresses and keys by any means they have.
//! let (prefill, decode) = (Worker::new()?, Worker::new()?);
//! let peer = decode.connect(prefill.address())?;
//!
//! peer.send(b"hello".to_vec(), 7).wait()?;
//! let got = prefill.recv(vec![0u8; 64], 7).wait()?;
//! assert_eq!(&got.buffer[..got.length as usize], b"hello");
//!
//! let cache = prefill.register(b"aaaabbbbccccdddd".to_vec(), Access::Read)?;
//! let pool = decode.register(vec![b'.'; 12], Access::Read)?;
//! let theirs = peer.open(cache.key())?;
//! let batch = Batch::new().blocks(&pool, &[0, 2], &theirs, &[3, 1], 4);
//! let done = peer.get(&batch, Some(b"request-17")).wait()?;
//! println!("{} bytes by {}", done.length, done.path);
//!
//! assert_eq!(prefill.notifications()[0].bytes, b"request-17");
//! assert_eq!(pool.revoke().wait()?.buffer, b"dddd....bbbb");
//! # Ok(())
//! # }
//! ```

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("memferry runs on 64-bit, little-endian Linux only");

#[macro_use]
mod logging;

mod api;
mod counters;
mod cpu_work;
mod cx;
mod device;
pub mod diagnostics;
mod engine;
mod error;
mod events;
mod gpu_work;
mod link;
mod mappings;
mod memory;
mod messaging;
mod metrics;
mod movers;
mod nic;
mod path;
mod peer_id;
mod peer_info;
mod peers;
mod protocol;
mod requests;
mod rma;
mod runtime;
mod settings;
mod sys;
mod topology;
mod transfers;
#[cfg(any(test, fuzzing))]
mod trials;

pub use api::{
    Access, Advised, AnyRegion, Atomic, Batch, BlockIds, Checksums, CudaStream, DataType, DeviceBuffer, Done,
    Endpoint, Envelope, Event, Fetched, Filter, GpuBatch, GpuIds, Hint, Lease, Listener, Location, Message,
    Notification, Outcome, Pinned, PreparedBatch, Received, Region, RemoteRegion, Request, SharedBuffer,
    SkipReason, Span, TensorLayout, Transfer, View, Word, Worker, WorkerBuilder, advise,
};
#[doc(hidden)]
pub use api::{Finished, LivenessCheck, MappedPart, Matched, Polled, PostOutcome, ReceiveId};
pub use counters::{Counters, Tally};
pub use device::{Attributes, Export, MemoryKind};
pub use error::{Error, ErrorKind, Failure};
pub use memory::{Buffer, Memory, RawBuffer, Slice, allocations};
pub use metrics::{Histogram, Metrics};
pub use path::Path;
pub use peer_info::PeerInfo;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use trials::fuzz;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/gpu.md")]
struct GpuGuide;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/network.md")]
struct NetworkGuide;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/gpu-driven.md")]
struct GpuDrivenGuide;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/metrics.md")]
struct MetricsGuide;

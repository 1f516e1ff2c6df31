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

mod advice;
pub mod allocations;
mod atomic;
mod attributes;
mod batch;
mod buffer;
mod config;
mod counters;
pub mod diagnostics;
mod endpoint;
mod engine;
mod error;
mod lease;
mod link;
mod listener;
mod memory;
mod message;
mod mover;
mod path;
mod protocol;
mod region;
mod request;
mod settings;
mod stream;
mod sys;
mod topology;
#[cfg(any(test, fuzzing))]
mod trials;
mod view;
mod worker;

pub use advice::{Advised, Hint, Location, SkipReason, advise};
pub use atomic::{Atomic, Fetched, Word};
pub use attributes::{Attributes, Export, MemoryKind};
pub use batch::{Batch, Span};
pub use buffer::{Buffer, Memory, RawBuffer, Slice};
pub use config::WorkerBuilder;
pub use counters::{Counters, Tally};
pub use endpoint::Endpoint;
pub use error::{Error, ErrorKind, Failure};
pub use lease::Lease;
pub use listener::Listener;
pub use memory::device::DeviceBuffer;
pub use memory::shared::SharedBuffer;
pub use message::{Envelope, Filter, Message};
pub use path::Path;
pub use region::{Access, Region, RemoteRegion};
pub use request::{Done, Outcome, Received, Request};
pub use stream::CudaStream;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use trials::fuzz;
pub use view::View;
pub use worker::{Event, Notification, Worker};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guide.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/gpu.md")]
struct GpuGuide;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/network.md")]
struct NetworkGuide;

//! What is known about buffers, ours and peers', and the mappings through which we reach the latter.

pub(crate) mod allocation;
pub(crate) mod catalog;
pub(crate) mod device;
pub(crate) mod ids;
pub(crate) mod imports;
mod local;
pub(crate) mod mapped;
pub(crate) mod pins;
pub(crate) mod remote;
pub(crate) mod shared;

pub(crate) use local::Local;
pub(crate) use remote::{Reached, Remote};

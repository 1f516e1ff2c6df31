//! How GPU memory is described to a peer that may map it.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

/// The allocations under one buffer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Exported {
    #[serde(with = "serde_bytes")]
    pub(crate) gpu: [u8; 16],
    pub(crate) handle: Handle,
    /// Each extent starts where the previous one ends. Only VMM memory has several.
    pub(crate) extents: Vec<Extent>,
    /// Either empty, or one handle for each extent, which replaces its file descriptor.
    pub(crate) fabric_handles: Vec<ByteArray<64>>,
}

/// One allocation or chunk, in its exporter's address space.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Extent {
    /// Identifies the allocation. Unlike an address, a name is never reused by its exporter.
    pub(crate) name: u64,
    pub(crate) base: u64,
    pub(crate) size: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Handle {
    Ipc(#[serde(with = "serde_bytes")] [u8; 64]),
    /// An allocation in a memory pool. Importing it also needs the pool's file descriptor.
    Pool(#[serde(with = "serde_bytes")] [u8; 64]),
    /// VMM chunks. Importing one needs its file descriptor. `window` is the exporter's address reservation, which the
    /// importer mirrors so that chunks mapped at different times still lie side by side.
    Chunks {
        window: Range<u64>,
    },
}

impl Extent {
    pub(crate) fn range(&self) -> Range<u64> {
        self.base..self.base.saturating_add(self.size)
    }
}

impl Exported {
    /// True if the description is well formed and its extents contain the whole buffer.
    pub(crate) fn covers(&self, buffer: &Range<u64>) -> bool {
        let (Some(first), Some(last)) = (self.extents.first(), self.extents.last()) else { return false };
        let whole = first.base..last.range().end;
        let contains =
            |outer: &Range<u64>, inner: &Range<u64>| outer.start <= inner.start && inner.end <= outer.end;
        let fits_handle = match &self.handle {
            Handle::Chunks { window } => contains(window, &whole),
            _ => self.extents.len() == 1,
        };
        fits_handle
            && [0, self.extents.len()].contains(&self.fabric_handles.len())
            && contains(&whole, buffer)
            && whole.end < u64::MAX
            && self.extents.windows(2).all(|pair| pair[0].range().end == pair[1].base)
    }
}

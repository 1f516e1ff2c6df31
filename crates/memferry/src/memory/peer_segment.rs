//! The memory of a peer's [`SharedBuffer`](crate::SharedBuffer).

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use super::Mapped;
use crate::error::{Error, Result};
use crate::sys::blocking::MayBlock;
use crate::sys::memfd::{self, Mapping};

/// A segment that a peer has passed to us. Frames can name it at once, while the mapping thread has yet to map it.
pub(crate) struct PeerSegment {
    pub(crate) length: u64,
    /// Unset while the segment is being mapped, and `None` if that has failed.
    mapping: OnceLock<Option<Arc<Mapped>>>,
}

impl PeerSegment {
    pub(crate) fn new(length: u64) -> Self {
        Self { length, mapping: OnceLock::new() }
    }

    /// Maps the segment, which starts at `offset` in the file.
    pub(crate) fn map(&self, file: Result<OwnedFd>, offset: u64, may_block: &MayBlock) {
        let map = |file| match offset.saturating_add(self.length) <= memfd::sealed_size(&file)? {
            true => Mapping::new(&file, offset, self.length, may_block),
            false => Err(Error::protocol("its shared buffer lies outside its file")),
        };
        let mapping = file
            .and_then(map)
            .inspect_err(|error| log!(WARN, "a peer's shared buffer will move like heap memory: {error}"));
        let _ = self.mapping.set(mapping.ok().map(|mapping| Arc::new(Mapped::new(mapping.not_inherited()))));
    }

    pub(crate) fn is_being_mapped(&self) -> bool {
        self.mapping.get().is_none()
    }

    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.mapping.get(), Some(None))
    }

    /// `None` while it is being mapped, and if that has failed.
    pub(crate) fn mapping(&self) -> Option<&Arc<Mapped>> {
        self.mapping.get()?.as_ref()
    }
}

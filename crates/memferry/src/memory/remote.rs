//! A buffer of a peer.

use std::sync::Arc;

use parking_lot::Mutex;

use super::imports::{Import, Wanted};
use super::{Mapped, PeerSegment};
use crate::device::{Device, Gpu};
use crate::error::{Error, Result};
use crate::protocol::export::Exported;
use crate::protocol::frame::{Backing, BufferInfo, GpuBacking};
use crate::protocol::rails::Window;
use crate::protocol::select::{Class, PathKind};
use crate::protocol::shape::Direction;

enum Kind {
    Heap,
    Pinned {
        context: u64,
    },
    Shared {
        segment: Arc<PeerSegment>,
        offset: u64,
    },
    Gpu {
        backing: Arc<GpuBacking>,
        /// The mappings of a region's part, which are kept from one transfer to the next.
        kept: Mutex<Option<Imported>>,
    },
}

/// A peer's GPU buffer, which stays mapped while this or a clone of it lives.
#[derive(Clone)]
pub(crate) struct Imported {
    /// Where the first byte is mapped.
    pub(crate) address: u64,
    extents: Arc<[Import]>,
}

impl Imported {
    pub(crate) fn has_small_pages(&self) -> bool {
        self.extents[0].has_small_pages()
    }
}

/// The kind of transfer that an RDMA window's rails were chosen for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct WindowUse {
    /// The id of our buffer's context, if it is on a GPU.
    pub(crate) context: Option<u64>,
    /// The transfer is long enough to be striped over several rails.
    pub(crate) stripes: bool,
}

/// A [`BufferInfo`] that has been checked.
pub(crate) struct Remote {
    /// The address in the peer's address space.
    pub(crate) address: u64,
    pub(crate) length: u64,
    /// The buffer is a message that would have come inline if our budget had had room, so no path counts as slow for
    /// it.
    pub(crate) is_throttled: bool,
    /// If the buffer is a message, the priority that its sender gave it.
    pub(crate) priority: i8,
    /// The buffer is part of a region, and so worth keeping mapped.
    pub(crate) is_registered: bool,
    /// For a part of a region that our processor reaches by itself, the path by which it does.
    pub(crate) direct_path: Option<PathKind>,
    kind: Kind,
    windows: Mutex<Vec<(WindowUse, Window)>>,
}

impl Remote {
    /// Checks a peer's description. A shared buffer whose segment we lack, or cannot map, is treated as the
    /// peer's heap memory.
    pub(crate) fn new(
        info: BufferInfo,
        find_segment: impl FnOnce(u64) -> Option<Arc<PeerSegment>>,
    ) -> Result<Self> {
        let BufferInfo { address, length, backing } = info;
        let fits = |start: u64, size: u64| start.checked_add(length).is_some_and(|end| end <= size);
        let (kind, is_valid) = match backing {
            Backing::Heap => (Kind::Heap, true),
            Backing::Pinned { context } => (Kind::Pinned { context }, true),
            Backing::Shared { export, offset } => {
                find_segment(export).map_or((Kind::Heap, true), |segment| {
                    let is_valid = fits(offset, segment.length);
                    (Kind::Shared { segment, offset }, is_valid)
                })
            }
            Backing::GpuAgain(_) => {
                return Err(Error::protocol("it names an allocation that it has not described"));
            }
            Backing::Gpu(backing) => {
                let range = address..address.saturating_add(length);
                let is_valid = backing.export.as_ref().is_none_or(|export| export.covers(&range));
                (Kind::Gpu { backing, kept: Mutex::new(None) }, is_valid)
            }
        };
        // Reject a buffer that ends at `u64::MAX`: no real one does, and `Size` uses that value to mark an overflow.
        if !is_valid || !fits(address, u64::MAX - 1) {
            return Err(Error::protocol("a buffer lies outside its allocation"));
        }
        Ok(Self {
            address,
            length,
            is_throttled: false,
            priority: 0,
            is_registered: false,
            direct_path: None,
            kind,
            windows: Mutex::default(),
        })
    }

    /// A value whose low bits are zero only if the buffer is that aligned both at the peer and in our mapping of it.
    pub(crate) fn alignment_bits(&self) -> u64 {
        self.address | if let Kind::Shared { offset, .. } = self.kind { offset } else { 0 }
    }

    pub(crate) fn class(&self) -> Class {
        match &self.kind {
            Kind::Heap => Class::Heap,
            Kind::Pinned { context } => Class::Pinned(*context),
            Kind::Shared { segment, .. } if segment.has_failed() => Class::Heap,
            Kind::Shared { .. } => Class::Shared,
            Kind::Gpu { backing, .. } => Class::Gpu(backing.class),
        }
    }

    /// A window that the peer has already opened on this buffer, and that serves such a transfer.
    pub(crate) fn window(&self, wanted: WindowUse, direction: Direction) -> Option<Window> {
        let serves = |(made_for, window): &&(WindowUse, Window)| {
            made_for.context == wanted.context
                && (made_for.stripes || !wanted.stripes)
                && window.rights.check(direction).is_ok()
        };
        self.windows.lock().iter().find(serves).map(|(_, window)| window.clone())
    }

    pub(crate) fn add_window(&self, made_for: WindowUse, window: Window) {
        let mut windows = self.windows.lock();
        windows.retain(|(known, old)| (*known, old.rights) != (made_for, window.rights));
        // The latest comes first, since the rails of an older one may have been lost.
        windows.insert(0, (made_for, window));
    }

    /// Whether it is a shared buffer whose segment is not mapped yet. `Event::SegmentMapped` follows.
    pub(crate) fn is_being_mapped(&self) -> bool {
        matches!(&self.kind, Kind::Shared { segment, .. } if segment.is_being_mapped())
    }

    /// For a shared buffer that is mapped, our mapping of its segment and the buffer's offset in that segment.
    pub(crate) fn segment(&self) -> Option<(&Arc<Mapped>, u64)> {
        if let Kind::Shared { segment, offset } = &self.kind {
            Some((segment.mapping()?, *offset))
        } else {
            None
        }
    }

    /// Where our processor finds the first byte, if the buffer has a `direct_path`, and that path.
    pub(crate) fn in_reach(&self) -> Option<(u64, PathKind)> {
        match self.direct_path? {
            kind @ PathKind::Mapped => {
                self.segment().map(|(mapping, offset)| (mapping.address() + offset, kind))
            }
            kind => Some((self.address, kind)),
        }
    }

    pub(crate) fn gpu_backing(&self) -> Option<&Arc<GpuBacking>> {
        if let Kind::Gpu { backing, .. } = &self.kind { Some(backing) } else { None }
    }

    pub(crate) fn exported(&self) -> Option<&Exported> {
        self.gpu_backing()?.export.as_ref()
    }

    /// The buffer's GPU memory, if all of it is mapped already. `exporter` is the incarnation of the peer's process.
    pub(crate) fn imported(&self, exporter: u64, gpu: Gpu) -> Option<Imported> {
        let (Kind::Gpu { kept, .. }, exported) = (&self.kind, self.exported()?) else { return None };
        let mut kept = kept.lock();
        if let Some(imported) = kept.as_ref().filter(|kept| kept.extents[0].context_id() == gpu.id()) {
            return Some(imported.clone());
        }
        let find = |index| Wanted { exporter, exported, index, gpu }.find();
        let extents: Arc<[Import]> = (0..exported.extents.len()).map(find).collect::<Option<_>>()?;
        let imported = Imported { address: extents[0].translate(self.address), extents };
        if self.is_registered {
            *kept = Some(imported.clone());
        }
        Some(imported)
    }

    /// Drops the mappings that `imported` cached, so that they can become idle.
    pub(crate) fn forget_imports(&self) {
        if let Kind::Gpu { kept, .. } = &self.kind {
            kept.lock().take();
        }
    }
}

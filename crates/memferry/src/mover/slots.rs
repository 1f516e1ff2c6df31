//! Pinned memory through which GPU memory enters or leaves a pipe.

use memferry_cuda::Context;

use crate::error::Result;
use crate::memory::mapped::Mapped;
use crate::sys::memfd::{self, Mapping};

/// One is on the wire, one with the GPU, and one ready.
const SLOTS: u64 = 3;
/// Each launch may wait for its turn on a card that others use, so it carries several segments.
pub(crate) const SLOT_SIZE: u64 = 4 << 20;

/// Those of one direction. A slot is known by its offset.
pub(crate) struct Slots {
    /// Made when a GPU first needs it.
    memory: Option<Mapped>,
    pub(crate) free: Vec<u64>,
}

impl Default for Slots {
    fn default() -> Self {
        Self { memory: None, free: (0..SLOTS).map(|slot| slot * SLOT_SIZE).collect() }
    }
}

impl Slots {
    /// Where the CPU, or the kernels of a context, find the first.
    pub(crate) fn address_for(&mut self, context: Option<&'static Context>) -> Result<u64> {
        const SIZE: u64 = SLOTS * SLOT_SIZE;
        let memory = match &mut self.memory {
            Some(memory) => memory,
            none => none.insert(Mapped::new(Mapping::new(&memfd::create("memferry-slots", SIZE)?, 0, SIZE)?)),
        };
        memory.address_for(context)
    }
}

//! The buffers through which GPU memory, and host memory that is cast, enter or leave the sockets in one
//! direction.

use std::ops::Range;
use std::sync::Arc;

use crate::cx::Cx;
use crate::device::{GPU_THREAD, Gpu};
use crate::error::Result;
use crate::events::{Event, Pending};
use crate::memory::Mapped;
use crate::protocol::select::PathKind;
use crate::sys::memfd::{self, Mapping};

/// One is on the wire, one with the GPU, and one ready.
const BUFFERS: u64 = 3;
/// Each launch may wait for its turn on a GPU that others use, so it carries several segments.
pub(super) const BUFFER_SIZE: u64 = 4 << 20;

/// A buffer that has been taken, and how much of it is used.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    offset: u64,
    pub(super) length: u64,
}

impl Buffer {
    /// The bytes in use, given the address of the first buffer.
    pub(super) fn range(self, base: u64) -> Range<u64> {
        base + self.offset..base + self.offset + self.length
    }
}

#[derive(Default)]
pub(super) struct Buffers {
    /// Made when a job first needs it.
    memory: Option<Arc<Mapped>>,
    pinning: Option<Pending<Result<()>>>,
    /// The offsets of the free buffers.
    free: Vec<u64>,
}

impl Buffers {
    /// Where a GPU, or else the CPU, finds the first buffer. `None` while they are being pinned for that GPU.
    pub(super) fn address_for(&mut self, gpu: Option<Gpu>, cx: &mut Cx) -> Result<Option<u64>> {
        const SIZE: u64 = BUFFERS * BUFFER_SIZE;
        let memory = match &mut self.memory {
            Some(memory) => memory,
            none => {
                let mapping = Mapping::new(&memfd::create("memferry-slots", SIZE)?, 0, SIZE)?;
                self.free = (0..BUFFERS).map(|index| index * BUFFER_SIZE).collect();
                none.insert(Arc::new(Mapped::new(mapping)))
            }
        };
        let Some(gpu) = gpu else { return Ok(Some(memory.address())) };
        if let Some(pinned) = self.pinning.as_ref().and_then(Pending::take) {
            self.pinning = None;
            pinned?;
        }
        let address = memory.device_address(gpu);
        if address.is_none() && self.pinning.is_none() {
            let (memory, pinned) = (memory.clone(), Event::MoverUnblocked(PathKind::Tcp, 0));
            self.pinning = Some(cx.events.run_blocking(&GPU_THREAD, pinned, move |may| memory.pin(gpu, may)));
        }
        Ok(address)
    }

    /// Where the processor finds the first buffer, once one has been taken.
    pub(super) fn address(&self) -> u64 {
        self.memory.as_ref().map_or(0, |memory| memory.address())
    }

    pub(super) fn take(&mut self, length: u64) -> Option<Buffer> {
        self.free.pop().map(|offset| Buffer { offset, length })
    }

    pub(super) fn give_back(&mut self, buffer: Buffer) {
        self.free.push(buffer.offset);
    }
}

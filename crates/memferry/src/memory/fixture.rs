//! Buffers of each kind, for unit tests.

use std::any::Any;
use std::sync::Arc;

use super::{Local, Memory, Remote, Segment};
use crate::device::{Device, Gpu};
use crate::protocol::frame::{Backing, BufferInfo};
use crate::sys::blocking::MayBlock;

/// What destinations hold before a transfer.
pub(crate) const POISON: u8 = 0xa5;

/// Memory with its description. A test keeps it for as long as anything may touch it.
pub(crate) struct TestBuffer {
    pub(crate) local: Arc<Local>,
    _memory: Box<dyn Any>,
}

fn inspect(address: u64, length: usize) -> Local {
    let local = Local::inspect(Memory::new(address as *const u8, length), &MayBlock::OUTSIDE_LOCK).unwrap();
    local.fetch_handles(&MayBlock::OUTSIDE_LOCK);
    local
}

impl TestBuffer {
    /// Takes over `memory`, which is at `address`, and fills it.
    pub(crate) fn new(address: u64, memory: impl Any, bytes: &[u8]) -> Self {
        let buffer = Self { local: inspect(address, bytes.len()).into_shared(), _memory: Box::new(memory) };
        buffer.overwrite(bytes);
        buffer
    }

    pub(crate) fn heap(bytes: &[u8]) -> Self {
        let mut memory = vec![0u8; bytes.len()];
        Self::new(memory.as_mut_ptr() as u64, memory, bytes)
    }

    pub(crate) fn poisoned(length: usize) -> Self {
        Self::heap(&vec![POISON; length])
    }

    pub(crate) fn shared(bytes: &[u8]) -> Self {
        let segment = Segment::new(bytes.len() as u64, &MayBlock::OUTSIDE_LOCK).unwrap();
        Self::new(segment.address(), segment, bytes)
    }

    pub(crate) fn on_gpu(gpu: Gpu, bytes: &[u8]) -> Self {
        let allocation = gpu.allocate(bytes.len() as u64, false, &MayBlock::OUTSIDE_LOCK).unwrap();
        Self::new(allocation.address(), allocation, bytes)
    }

    pub(crate) fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.local.length as usize];
        // SAFETY: the memory lives as long as `self`.
        unsafe { self.local.read(0, &mut bytes, &MayBlock::OUTSIDE_LOCK) }.unwrap();
        bytes
    }

    pub(crate) fn overwrite(&self, bytes: &[u8]) {
        // SAFETY: the memory lives as long as `self`, and no reference into it exists.
        unsafe { self.local.write(0, bytes, &MayBlock::OUTSIDE_LOCK) }.unwrap();
    }

    /// The description that a send or a receive takes.
    pub(crate) fn for_request(&self) -> Local {
        inspect(self.local.address, self.local.length as usize)
    }

    /// How a peer would describe it, if it were that peer's heap memory.
    pub(crate) fn as_peers_heap(&self) -> BufferInfo {
        BufferInfo { address: self.local.address, length: self.local.length, backing: Backing::Heap }
    }

    pub(crate) fn as_remote(&self) -> Arc<Remote> {
        Arc::new(Remote::new(self.as_peers_heap(), |_| None).unwrap())
    }
}

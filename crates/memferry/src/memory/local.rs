//! A buffer of this process.

use std::sync::Arc;

use memferry_cuda::{Context, DeviceMemory, IpcHandle};

use super::shared::Segment;
use crate::error::Result;
use crate::protocol::frame::Export;
use crate::protocol::select::Class;
use crate::{Error, ErrorKind, Memory};

enum Kind {
    Host,
    Shared(Arc<Segment>),
    Gpu(Box<DeviceMemory>),
}

/// A range and its kind. The request or region that it came from keeps it valid.
pub(crate) struct Local {
    pub(crate) address: u64,
    pub(crate) length: u64,
    kind: Kind,
}

impl Local {
    /// Tells host from GPU memory.
    #[inline]
    pub(crate) fn inspect(Memory { address, length, known_host }: Memory) -> Result<Self> {
        if length == 0 {
            // Even an empty copy must not be given a null pointer.
            return Ok(Self { address: 1, length, kind: Kind::Host });
        }
        if address == 0 || address.checked_add(length).is_none() {
            return Err(bad_pointer(format!("{length} bytes at {address:#x} cannot be valid memory")));
        }
        let kind = if known_host { Kind::Host } else { ask_driver(address, length)? };
        Ok(Self { address, length, kind })
    }

    /// Whether `inspect` would find host memory.
    #[inline]
    pub(crate) fn is_valid_host(address: u64, length: u64, known_host: bool) -> bool {
        address != 0
            && address.checked_add(length).is_some()
            && (known_host || matches!(DeviceMemory::containing(address), Ok(None)))
    }

    /// Prepares for a mover, which also needs to know whether host memory can be mapped.
    pub(crate) fn into_shared(mut self) -> Arc<Self> {
        if let Kind::Host = self.kind
            && let Some(segment) = Segment::containing(self.address, self.length)
        {
            self.kind = Kind::Shared(segment);
        }
        Arc::new(self)
    }

    #[inline]
    pub(crate) fn gpu(&self) -> Option<&DeviceMemory> {
        if let Kind::Gpu(memory) = &self.kind { Some(memory) } else { None }
    }

    pub(crate) fn context(&self) -> Option<&'static Context> {
        self.gpu().map(|memory| memory.context)
    }

    pub(crate) fn segment(&self) -> Option<&Arc<Segment>> {
        if let Kind::Shared(segment) = &self.kind { Some(segment) } else { None }
    }

    pub(crate) fn class(&self) -> Class {
        match &self.kind {
            Kind::Host => Class::Heap,
            Kind::Shared(_) => Class::Shared,
            Kind::Gpu(memory) => Class::Gpu { context: memory.context.id(), exportable: memory.exportable },
        }
    }

    /// What a peer needs to map the allocation, if the driver will export it.
    pub(crate) fn export(&self) -> Option<Export> {
        let memory = self.gpu().filter(|memory| memory.exportable)?;
        let handle = IpcHandle::of(memory)
            .inspect_err(|error| tracing::debug!(%error, "cannot export GPU memory"))
            .ok()?
            .0;
        Some(Export {
            gpu: memory.context.gpu().uuid,
            buffer_id: memory.buffer_id,
            base: memory.base,
            size: memory.size,
            handle,
        })
    }

    /// Copies out, and waits for it.
    ///
    /// # Safety
    ///
    /// The range must still be valid.
    pub(crate) unsafe fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: `at` checks our side, and the other is a slice.
        unsafe { self.copy(self.at(offset, out.len())?, out.as_mut_ptr() as u64, out.len()) }
    }

    /// Copies in, and waits for it.
    ///
    /// # Safety
    ///
    /// The range must still be valid, and be free to be written.
    pub(crate) unsafe fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: `at` checks our side, and the other is a slice.
        unsafe { self.copy(bytes.as_ptr() as u64, self.at(offset, bytes.len())?, bytes.len()) }
    }

    fn at(&self, offset: u64, length: usize) -> Result<u64> {
        if offset.checked_add(length as u64).is_some_and(|end| end <= self.length) {
            return Ok(self.address + offset);
        }
        let message = format!("{length} bytes at offset {offset} are not within a buffer of {}", self.length);
        Err(Error::new(ErrorKind::OutOfBounds, message))
    }

    unsafe fn copy(&self, source: u64, destination: u64, length: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            match self.context() {
                Some(context) => context.copy(source, destination, length as u64).map_err(Error::cuda)?,
                None => (source as *const u8).copy_to(destination as *mut u8, length),
            }
        }
        Ok(())
    }
}

fn ask_driver(address: u64, length: u64) -> Result<Kind> {
    let Some(memory) = DeviceMemory::containing(address).map_err(Error::cuda)? else { return Ok(Kind::Host) };
    let available = (memory.base + memory.size).saturating_sub(address);
    if length > available {
        return Err(bad_pointer(format!(
            "the buffer claims {length} bytes, but its GPU allocation ends after {available}"
        )));
    }
    Ok(Kind::Gpu(Box::new(memory)))
}

fn bad_pointer(message: String) -> Error {
    Error::new(ErrorKind::BadPointer, message)
}

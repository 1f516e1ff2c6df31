//! A buffer of a peer.

use std::sync::Arc;

use memferry_cuda::Context;
use parking_lot::Mutex;

use super::imports::{self, Import};
use super::mapped::Mapped;
use crate::Error;
use crate::error::Result;
use crate::protocol::frame::{Export, Exposure, Reach};
use crate::protocol::select::Class;

enum Kind {
    Heap,
    Shared { mapped: Arc<Mapped>, offset: u64 },
    Gpu { context: u64, export: Option<Export>, pin: Mutex<Option<Import>> },
}

/// An [`Exposure`] that has been checked.
pub(crate) struct Remote {
    /// In the peer's address space.
    pub(crate) address: u64,
    pub(crate) length: u64,
    kind: Kind,
}

impl Remote {
    /// A shared buffer whose loan we could not map is still heap memory of the peer.
    pub(crate) fn new(
        exposure: Exposure,
        find_loan: impl FnOnce(u64) -> Option<Arc<Mapped>>,
    ) -> Result<Self> {
        let Exposure { address, length, reach } = exposure;
        let fits = |start: u64, size: u64| start.checked_add(length).is_some_and(|end| end <= size);
        let (kind, valid) = match reach {
            Reach::Heap => (Kind::Heap, true),
            Reach::Shared { loan, offset } => find_loan(loan).map_or((Kind::Heap, true), |mapped| {
                let valid = fits(offset, mapped.length());
                (Kind::Shared { mapped, offset }, valid)
            }),
            Reach::Gpu { context, export } => {
                let within = |export: &Export| {
                    address.checked_sub(export.base).is_some_and(|start| fits(start, export.size))
                };
                let valid = export.as_ref().is_none_or(within);
                (Kind::Gpu { context, export, pin: Mutex::new(None) }, valid)
            }
        };
        // No real buffer ends at the top of the address space, and `Size` counts on that.
        if valid && fits(address, u64::MAX - 1) {
            Ok(Self { address, length, kind })
        } else {
            Err(Error::protocol("a buffer lies outside its allocation"))
        }
    }

    pub(crate) fn class(&self) -> Class {
        match &self.kind {
            Kind::Heap => Class::Heap,
            Kind::Shared { .. } => Class::Shared,
            Kind::Gpu { context, export, .. } => {
                Class::Gpu { context: *context, exportable: export.is_some() }
            }
        }
    }

    /// Where it is mapped, for the CPU or for kernels of a context.
    pub(crate) fn mapped_address(&self, context: Option<&'static Context>) -> Result<u64, String> {
        let Kind::Shared { mapped, offset } = &self.kind else {
            return Err("the shared buffer is not mapped".into());
        };
        Ok(mapped.address_for(context).map_err(|error| error.to_string())? + offset)
    }

    /// Maps GPU memory. The mapping stays in use until the import is dropped and this is unpinned or dropped.
    pub(crate) fn import(&self, exporter: u64, context: &'static Context) -> Result<(u64, Import), String> {
        let Kind::Gpu { export: Some(export), pin, .. } = &self.kind else {
            return Err("the buffer has no IPC handle".into());
        };
        let mut pin = pin.lock();
        let import = match pin.as_ref().filter(|import| import.context_id() == context.id()) {
            Some(import) => import.clone(),
            None => pin.insert(imports::open(exporter, export, context)?).clone(),
        };
        Ok((import.address() + (self.address - export.base), import))
    }

    pub(crate) fn unpin(&self) {
        if let Kind::Gpu { pin, .. } = &self.kind {
            pin.lock().take();
        }
    }
}

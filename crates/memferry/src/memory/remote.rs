//! A buffer of a peer.

use std::sync::Arc;

use memferry_cuda::Context;
use parking_lot::Mutex;

use super::imports::{Import, Wanted};
use super::mapped::Mapped;
use crate::Error;
use crate::error::Result;
use crate::protocol::export::Exported;
use crate::protocol::frame::{Exposure, GpuReach, Reach};
use crate::protocol::rails::Window;
use crate::protocol::select::Class;
use crate::protocol::shape::Direction;

enum Kind {
    Heap,
    Shared { mapped: Arc<Mapped>, offset: u64 },
    Gpu { reach: Arc<GpuReach>, pin: Mutex<Option<Arc<[Import]>>> },
}

/// How far mapping a buffer has come. Either way, the imports keep what is mapped from being closed.
pub(crate) enum Reached {
    At(u64, Arc<[Import]>),
    /// The extents with these indices take descriptors from the peer.
    Partly(Vec<usize>, Arc<[Import]>),
}

/// An [`Exposure`] that has been checked.
pub(crate) struct Remote {
    /// In the peer's address space.
    pub(crate) address: u64,
    pub(crate) length: u64,
    /// A message that would have come inline, and so counts as fast on any path.
    pub(crate) is_throttled: bool,
    kind: Kind,
    windows: Mutex<Vec<(Purpose, Window)>>,
}

/// What a window's rails were chosen for: our buffer's context, and whether the transfer was worth striping.
pub(crate) type Purpose = (Option<u64>, bool);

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
            Reach::GpuAgain(_) => {
                return Err(Error::protocol("it names an allocation that it has not described"));
            }
            Reach::Gpu(reach) => {
                let valid = reach
                    .export
                    .as_ref()
                    .is_none_or(|export| export.covers(&(address..address.saturating_add(length))));
                (Kind::Gpu { reach, pin: Mutex::new(None) }, valid)
            }
        };
        // No real buffer ends at the top of the address space, and `Size` counts on that.
        if valid && fits(address, u64::MAX - 1) {
            Ok(Self { address, length, is_throttled: false, kind, windows: Mutex::default() })
        } else {
            Err(Error::protocol("a buffer lies outside its allocation"))
        }
    }

    pub(crate) fn class(&self) -> Class {
        match &self.kind {
            Kind::Heap => Class::Heap,
            Kind::Shared { .. } => Class::Shared,
            Kind::Gpu { reach, .. } => Class::Gpu(reach.class),
        }
    }

    pub(crate) fn window(&self, (context, stripes): Purpose, direction: Direction) -> Option<Window> {
        let serves = |(purpose, window): &&(Purpose, Window)| {
            purpose.0 == context && (purpose.1 || !stripes) && window.rights.check(direction).is_ok()
        };
        self.windows.lock().iter().find(serves).map(|(_, window)| window.clone())
    }

    pub(crate) fn add_window(&self, purpose: Purpose, window: Window) {
        let mut windows = self.windows.lock();
        windows.retain(|(known, old)| (*known, old.rights) != (purpose, window.rights));
        windows.push((purpose, window));
    }

    /// Where it is mapped, for the CPU or for kernels of a context.
    pub(crate) fn mapped_address(&self, context: Option<&'static Context>) -> Result<u64, String> {
        let Kind::Shared { mapped, offset } = &self.kind else {
            return Err("the shared buffer is not mapped".into());
        };
        Ok(mapped.address_for(context).map_err(|error| error.to_string())? + offset)
    }

    /// Maps GPU memory. Once whole, it stays in use until the imports are dropped and this is unpinned or dropped.
    pub(crate) fn import(&self, exporter: u64, context: &'static Context) -> Result<Reached, String> {
        let (Kind::Gpu { pin, .. }, Some(exported)) = (&self.kind, self.exported()) else {
            return Err("the buffer cannot be exported".into());
        };
        let mut pin = pin.lock();
        if let Some(imports) = pin.as_ref().filter(|imports| imports[0].context_id() == context.id()) {
            return Ok(Reached::At(imports[0].translate(self.address), imports.clone()));
        }
        let (mut imports, mut missing) = (Vec::new(), Vec::new());
        for index in 0..exported.extents.len() {
            match (Wanted { exporter, exported, index, context }).open(None)? {
                Some(import) => imports.push(import),
                None => missing.push(index),
            }
        }
        Ok(match missing.is_empty() {
            true => Reached::At(imports[0].translate(self.address), pin.insert(imports.into()).clone()),
            false => Reached::Partly(missing, imports.into()),
        })
    }

    pub(crate) fn exported(&self) -> Option<&Exported> {
        if let Kind::Gpu { reach, .. } = &self.kind { reach.export.as_ref() } else { None }
    }

    pub(crate) fn unpin(&self) {
        if let Kind::Gpu { pin, .. } = &self.kind {
            pin.lock().take();
        }
    }
}

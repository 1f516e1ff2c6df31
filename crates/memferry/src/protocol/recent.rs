//! A cache that lets consecutive messages from one GPU allocation describe it only once, because encoding the
//! description costs more than a short copy.
//!
//! Both ends of a link keep identical tables, by noting the same backings in the same order.

use std::sync::Arc;

use super::frame::{Backing, GpuBacking};

const SLOTS: u64 = 64;

#[derive(Default)]
pub(crate) struct RecentExports(Vec<Option<(u64, Arc<GpuBacking>)>>);

impl RecentExports {
    pub(crate) fn get(&self, name: u64) -> Option<&Arc<GpuBacking>> {
        let (known, backing) = self.0.get((name % SLOTS) as usize)?.as_ref()?;
        (*known == name).then_some(backing)
    }

    /// Remembers a `Gpu` backing, or replaces a `GpuAgain` with the backing that it names. An unknown name is left for
    /// `Remote::new` to reject.
    pub(crate) fn note(&mut self, backing: &mut Backing) {
        match backing {
            Backing::Gpu(gpu)
                if let Some([extent]) = gpu.export.as_ref().map(|export| &export.extents[..]) =>
            {
                self.0.resize(SLOTS as usize, None);
                self.0[(extent.name % SLOTS) as usize] = Some((extent.name, gpu.clone()));
            }
            Backing::GpuAgain(name) if let Some(gpu) = self.get(*name) => {
                *backing = Backing::Gpu(gpu.clone())
            }
            _ => {}
        }
    }
}

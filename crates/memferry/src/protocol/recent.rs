//! Describing a GPU allocation once for a run of messages from it. Its description costs more than a short copy.
//!
//! Both ends of a link keep the same table, by showing it the same exposures in the same order.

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

    /// Remembers a description, or puts one back in place of its name. An unknown name stays, and is refused later.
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

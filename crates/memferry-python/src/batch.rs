//! The `Batch` class, which collects copies for one get, put or copy.

use std::collections::HashSet;

use memferry::Span;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::{invalid, raise};
use crate::fork::ProcessLocal;
use crate::integers::integers;
use crate::region::{EXPECTED_LOCAL, Region, SecondSide, View, ViewLayout};

/// Appends the objects that `known` does not contain yet, compared by identity.
pub(crate) fn extend_unique<'a>(
    py: Python<'_>,
    known: &mut Vec<Py<PyAny>>,
    new: impl Iterator<Item = &'a Py<PyAny>>,
) {
    let mut seen: HashSet<_> = known.iter().map(Py::as_ptr).collect();
    known.extend(new.filter(|source| seen.insert(source.as_ptr())).map(|source| source.clone_ref(py)));
}

#[derive(Default)]
struct Contents {
    inner: memferry::Batch,
    /// Keeps our own regions alive, because garbage-collecting a region revokes it.
    regions: Vec<Py<Region>>,
    stream_sources: Vec<Py<PyAny>>,
}

/// Copies between our regions and one peer's, made by one `get` or `put` and, between GPU buffers, one kernel launch.
/// With regions of our own as `remote`, it is a batch for `Worker.copy`.
///
/// Each method adds to the batch and returns it. It can be submitted again and again, in either direction. A block
/// outside its region fails the request before any byte moves. Arrays are read during the call, and must not change then.
#[pyclass(frozen, module = "memferry")]
#[derive(Default)]
pub(crate) struct Batch(ProcessLocal<Mutex<Contents>>);

impl Contents {
    fn keep(&mut self, region: &Bound<'_, Region>) {
        // Successive entries usually name the same region, or the same two.
        if !self.regions.iter().rev().take(2).any(|known| known.is(region)) {
            self.regions.push(region.clone().unbind());
            extend_unique(region.py(), &mut self.stream_sources, region.get().stream_sources.iter());
        }
    }
}

impl Batch {
    pub(crate) fn add(
        &self,
        local: &Bound<'_, Region>,
        second: &SecondSide<'_>,
        add: impl FnOnce(memferry::Batch) -> memferry::Batch,
    ) {
        let mut contents = self.0.lock();
        contents.inner = add(std::mem::take(&mut contents.inner));
        contents.keep(local);
        if let SecondSide::Own(region, _) = second {
            contents.keep(region);
        }
    }

    /// Our own regions that the batch names.
    pub(crate) fn regions(&self, py: Python<'_>) -> Vec<Py<Region>> {
        self.0.lock().regions.iter().map(|region| region.clone_ref(py)).collect()
    }

    /// A copy of the batch, and the callables that return the current streams of its regions.
    pub(crate) fn snapshot(&self, py: Python<'_>) -> (memferry::Batch, Vec<Py<PyAny>>) {
        let contents = self.0.lock();
        (contents.inner.clone(), contents.stream_sources.iter().map(|source| source.clone_ref(py)).collect())
    }
}

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

#[pymethods]
impl Batch {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Adds blocks of `block_size` bytes: block `local_ids[i]` of `local` pairs with `remote_ids[i]` of `remote`.
    fn blocks<'py>(
        this: Bound<'py, Self>,
        local: Any,
        local_ids: Any,
        remote: Any,
        remote_ids: Any,
        block_size: u64,
    ) -> PyResult<Bound<'py, Self>> {
        let ((ours, here), (theirs, there)) =
            (View::split::<Region>(local, EXPECTED_LOCAL)?, SecondSide::split(remote)?);
        let (our_ids, their_ids, region) = (integers(local_ids)?, integers(remote_ids)?, ours.get().live()?);
        this.get().add(&ours, &theirs, |batch| {
            batch.blocks(here.of(&*region), &our_ids, theirs.view(there), &their_ids, block_size)
        });
        Ok(this)
    }

    /// Adds spans: `lengths[i]` bytes at `local_offsets[i]` of `local` pair with those at `remote_offsets[i]` of `remote`.
    fn spans<'py>(
        this: Bound<'py, Self>,
        local: Any,
        local_offsets: Any,
        remote: Any,
        remote_offsets: Any,
        lengths: Any,
    ) -> PyResult<Bound<'py, Self>> {
        let ((ours, here), (theirs, there)) =
            (View::split::<Region>(local, EXPECTED_LOCAL)?, SecondSide::split(remote)?);
        let columns = [integers(local_offsets)?, integers(remote_offsets)?, integers(lengths)?];
        let [count, remote_count, length_count] = columns.each_ref().map(|column| column.len());
        if count != remote_count || count != length_count {
            return Err(invalid(format!(
                "there are {count} local offsets, {remote_count} remote ones and {length_count} lengths"
            )));
        } else if columns.iter().flat_map(|column| column.iter()).any(|&value| value < 0) {
            return Err(raise("OutOfBoundsError", "an offset or a length is negative"));
        }
        let span = |index: usize| {
            let [local, remote, length] = columns.each_ref().map(|column| column[index] as u64);
            Span { local, remote, length }
        };
        let region = ours.get().live()?;
        this.get().add(&ours, &theirs, |batch| {
            batch.spans(here.of(&*region), theirs.view(there), (0..count).map(span))
        });
        Ok(this)
    }

    /// Adds every part of one region, paired with the same part of the other. Their sizes must agree.
    ///
    /// Of strided arrays it copies the elements and leaves the gaps alone. It does not transpose or reverse: both
    /// arrays must keep their elements in the same order in memory.
    fn whole<'py>(
        this: Bound<'py, Self>,
        local: &Bound<'_, Region>,
        remote: Any,
    ) -> PyResult<Bound<'py, Self>> {
        let (region, theirs) = (local.get().live()?, SecondSide::new(remote)?);
        if let SecondSide::Remote(remote) = &theirs
            && !(local.get().is_strided() || remote.get().is_strided())
        {
            this.get().add(local, &theirs, |batch| batch.whole(&region, &remote.get().inner));
        } else {
            let (copies, start) = (local.get().element_copies(&theirs)?, theirs.view(ViewLayout::default()));
            this.get().add(local, &theirs, |batch| {
                copies.iter().fold(batch, |batch, copy| copy.add_to(batch, &region, start))
            });
        }
        Ok(this)
    }
}

//! The `Batch` class, which collects copies for one get, put or copy.

use std::collections::HashSet;

use memferry::Span;
use parking_lot::Mutex;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;

use crate::arguments::{Any, InArgument, arg};
use crate::errors::{class_of, invalid, raise};
use crate::fork::ProcessLocal;
use crate::ids::Ids;
use crate::integers::integers;
use crate::region::Region;
use crate::view::{EXPECTED_LOCAL, SecondSide, View, ViewLayout};

/// Objects in the order in which they were first inserted, compared by identity.
pub(crate) struct ObjectSet<T> {
    objects: Vec<Py<T>>,
    addresses: HashSet<usize>,
}

impl<T> Default for ObjectSet<T> {
    fn default() -> Self {
        Self { objects: Vec::new(), addresses: HashSet::new() }
    }
}

impl<T> ObjectSet<T> {
    /// Returns whether the object is new.
    pub(crate) fn insert(&mut self, object: &Bound<'_, T>) -> bool {
        let is_last = self.objects.last().is_some_and(|last| last.is(object));
        let is_new = !is_last && self.addresses.insert(object.as_ptr() as usize);
        self.objects.extend(is_new.then(|| object.clone().unbind()));
        is_new
    }

    pub(crate) fn into_objects(self) -> Vec<Py<T>> {
        self.objects
    }

    fn to_vec(&self, py: Python<'_>) -> Vec<Py<T>> {
        self.objects.iter().map(|object| object.clone_ref(py)).collect()
    }
}

#[derive(Default)]
struct Contents {
    /// `None` stands for an empty batch, because `mem::take` on a `Batch` would allocate in every call.
    inner: Option<memferry::Batch>,
    /// Keeps our own regions alive, because garbage-collecting a region revokes it.
    regions: ObjectSet<Region>,
    stream_sources: ObjectSet<PyAny>,
}

/// Copies between our regions and one peer's, made by one `get` or `put` and, between GPU buffers, one kernel launch.
/// With regions of our own as `remote`, it is a batch for `Worker.copy`.
///
/// Each method adds to the batch and returns it. It can be submitted again and again, in either direction. A block
/// outside its region fails the request before any byte moves. Arrays are read during the call, and must not change then.
#[pyclass(frozen, weakref, module = "memferry")]
#[derive(Default)]
pub(crate) struct Batch(ProcessLocal<Mutex<Contents>>);

impl Contents {
    fn keep(&mut self, region: &Bound<'_, Region>) {
        if self.regions.insert(region) {
            for source in &region.get().stream_sources {
                self.stream_sources.insert(source.bind(region.py()));
            }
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
        contents.inner = Some(add(contents.inner.take().unwrap_or_default()));
        contents.keep(local);
        if let SecondSide::Own(region, _) = second {
            contents.keep(region);
        }
    }

    /// Our own regions that the batch names.
    pub(crate) fn regions(&self, py: Python<'_>) -> Vec<Py<Region>> {
        self.0.lock().regions.to_vec(py)
    }

    /// A copy of the batch, and the callables that return the current streams of its regions.
    pub(crate) fn snapshot(&self, py: Python<'_>) -> (memferry::Batch, Vec<Py<PyAny>>) {
        let contents = self.0.lock();
        (contents.inner.clone().unwrap_or_default(), contents.stream_sources.to_vec(py))
    }
}

#[pymethods]
impl Batch {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Adds blocks of `block_size` bytes: block `local_ids[i]` of `local` pairs with `remote_ids[i]` of `remote`.
    ///
    /// Ids of 32 or 64 bits on a GPU stay there. They are read after the work that is queued on their current stream,
    /// and the call does not wait for that.
    fn blocks<'py>(
        this: Bound<'py, Self>,
        local: Any,
        local_ids: Any,
        remote: Any,
        remote_ids: Any,
        #[pyo3(from_py_with = arg::block_size)] block_size: u64,
    ) -> PyResult<Bound<'py, Self>> {
        let ((ours, here), (theirs, there)) = (
            View::split::<Region>(local, EXPECTED_LOCAL).in_argument("local")?,
            SecondSide::split(remote).in_argument("remote")?,
        );
        let (our_ids, their_ids, region) = (
            Ids::new(local_ids).in_argument("local_ids")?,
            Ids::new(remote_ids).in_argument("remote_ids")?,
            ours.get().live()?,
        );
        let (here, there) = (here.of(&*region), theirs.view(there));
        this.get().add(&ours, &theirs, |batch| match (our_ids, their_ids) {
            (Ids::Host(ours), Ids::Host(theirs)) => batch.blocks(here, &ours, there, &theirs, block_size),
            (ours, theirs) => {
                batch.blocks_with_ids(here, &ours.into_list(), there, &theirs.into_list(), block_size)
            }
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
        let ((ours, here), (theirs, there)) = (
            View::split::<Region>(local, EXPECTED_LOCAL).in_argument("local")?,
            SecondSide::split(remote).in_argument("remote")?,
        );
        let columns = [
            integers(local_offsets).in_argument("local_offsets")?,
            integers(remote_offsets).in_argument("remote_offsets")?,
            integers(lengths).in_argument("lengths")?,
        ];
        let [count, remote_count, length_count] = columns.each_ref().map(|column| column.len());
        if count != remote_count || count != length_count {
            return Err(invalid(format!(
                "there are {count} local offsets, {remote_count} remote ones and {length_count} lengths"
            )));
        }
        let places = [("local_offsets", here.part), ("remote_offsets", there.part), ("lengths", here.part)];
        for (column, (name, part)) in columns.iter().zip(places) {
            if let Some(index) = column.iter().position(|&value| value < 0) {
                let message = format!("part {part}, span {index}: {name}[{index}] is negative");
                return Err(raise("OutOfBoundsError", message));
            }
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
        #[pyo3(from_py_with = arg::local)] local: Bound<'_, Region>,
        remote: Any,
    ) -> PyResult<Bound<'py, Self>> {
        let (region, theirs) = (local.get().live()?, SecondSide::new(remote).in_argument("remote")?);
        if let SecondSide::Remote(remote) = &theirs
            && !(local.get().is_strided() || remote.get().is_strided())
        {
            this.get().add(&local, &theirs, |batch| batch.whole(&region, &remote.get().inner));
        } else {
            let (copies, start) = (local.get().element_copies(&theirs)?, theirs.view(ViewLayout::default()));
            this.get().add(&local, &theirs, |batch| {
                copies.iter().fold(batch, |batch, copy| copy.add_to(batch, &region, start))
            });
        }
        Ok(this)
    }

    fn __repr__(&self) -> String {
        match self.0.lock().inner.as_ref().map_or(Ok((0, 0)), memferry::Batch::size) {
            Ok((items, bytes)) => format!("Batch(items={items}, bytes={bytes})"),
            Err(error) => format!("Batch(will fail with {}: {error})", class_of(error.kind())),
        }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        // If the lock is held, some thread is in a call on the batch, so the batch is not garbage.
        let Some(contents) = self.0.try_lock() else { return Ok(()) };
        contents.regions.objects.iter().try_for_each(|region| visit.call(region))?;
        contents.stream_sources.objects.iter().try_for_each(|source| visit.call(source))
    }
}

//! A connection, and what is known of the ranges that its other end has registered.

use std::sync::{Arc, OnceLock};

use memferry::{Endpoint, RemoteRegion};
use parking_lot::RwLock;
use pyo3::prelude::*;

use super::directory;
use super::metadata::Metadata;
use super::table::{AddressRange, Entry, Finder, Table, rows};
use crate::errors::OrRaise;
use crate::fork::ProcessLocal;
use crate::integers::integers;
use crate::worker_handle::WorkerHandle;

/// A peer's region. It is opened only at its first use, because revoking it costs a message to each peer that has it open.
pub(super) type LazyRegion = OnceLock<RemoteRegion>;
/// A range that the peer has registered.
pub(super) type RemoteEntry = Entry<LazyRegion>;

impl RemoteEntry {
    pub(super) fn open(&self, endpoint: &Endpoint) -> Result<&RemoteRegion, memferry::Error> {
        if let Some(region) = self.region.get() {
            return Ok(region);
        }
        let region = endpoint.open(&self.key)?;
        Ok(self.region.get_or_init(|| region))
    }
}

#[derive(Default)]
pub(super) struct Ranges {
    pub(super) table: Table<LazyRegion>,
    /// The revision of the newest complete metadata that has been loaded.
    revision: u64,
}

impl Ranges {
    fn load(&mut self, metadata: &Metadata<'_>) {
        if metadata.revision <= self.revision {
            return;
        }
        let mut previous = Table::new();
        if metadata.is_complete {
            // Complete metadata replaces the table, except for later ranges that partial metadata has brought.
            let newer = |_: &AddressRange, entry: &mut Arc<RemoteEntry>| entry.serial > metadata.revision;
            previous = std::mem::take(&mut self.table);
            self.table.extend(previous.extract_if(.., newer));
            self.revision = metadata.revision;
        }
        for listed in &metadata.ranges {
            let (range, serial) = (listed.range, listed.serial);
            if self.table.get(&range).is_some_and(|known| known.serial >= serial) {
                continue;
            }
            // Keeping the old entry keeps its region open, and so its GPU memory mapped.
            let kept = previous.remove(&range).filter(|known| known.serial == serial);
            let new = || Arc::new(Entry { range, serial, key: listed.key.to_vec(), region: OnceLock::new() });
            self.table.insert(range, kept.unwrap_or_else(new));
        }
    }
}

/// Another node, or the node itself.
#[pyclass(frozen, module = "memferry._native")]
pub(crate) struct Peer {
    /// The name in its metadata, or the `host:port` that was dialled.
    #[pyo3(get)]
    name: String,
    pub(super) endpoint: Endpoint,
    pub(super) ranges: ProcessLocal<RwLock<Ranges>>,
    pub(super) handle: Arc<WorkerHandle>,
}

impl Peer {
    pub(super) fn new(handle: &Arc<WorkerHandle>, name: &str, endpoint: Endpoint) -> Self {
        Self { name: name.to_owned(), endpoint, ranges: ProcessLocal::default(), handle: handle.clone() }
    }

    pub(super) fn load(&self, metadata: &Metadata<'_>) -> PyResult<()> {
        self.ranges.checked()?.write().load(metadata);
        Ok(())
    }
}

#[pymethods]
impl Peer {
    /// Asks a peer that listens for its ranges, and waits at most `timeout` seconds for them.
    fn look_up(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let answer = directory::ask(py, &self.handle, &self.endpoint, timeout)?;
        self.load(&Metadata::decode(&answer)?)
    }

    /// Whether it is known to have registered each of these descriptors, of three numbers each.
    fn covers(&self, kind: u8, descriptors: &Bound<'_, PyAny>) -> PyResult<bool> {
        let numbers = integers(descriptors)?;
        let mut descriptors = rows(&numbers, 3)?;
        let ranges = self.ranges.checked()?.read();
        let mut finder = Finder::new(&ranges.table);
        Ok(descriptors.all(|row| finder.find(&AddressRange::from_row(kind, row)).is_some()))
    }

    /// Sends a notification without waiting for it. It raises if the connection is known to have ended.
    fn notify(&self, py: Python<'_>, notification: &[u8]) -> PyResult<()> {
        py.detach(|| {
            let request = self.endpoint.notify(notification);
            if request.peek() { request.wait().map(drop) } else { Ok(()) }
        })
        .or_raise()
    }

    /// Ends the connection, which fails its transfers.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.endpoint.close()));
    }

    fn __repr__(&self) -> String {
        format!("Peer(name={:?}, endpoint={:?})", self.name, self.endpoint)
    }
}

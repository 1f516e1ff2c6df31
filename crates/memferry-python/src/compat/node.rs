//! A worker whose memory is named by address.

use std::sync::Arc;
use std::time::Instant;

use memferry::{MemoryKind, Span};
use parking_lot::{Mutex, RwLock};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use super::block_list::{BlockList, Side};
use super::builder::{Builder, Plan};
use super::directory::Directory;
use super::fault::Fault;
use super::metadata::Metadata;
use super::peer::Peer;
use super::registry::{Registry, make_regions};
use super::runs::Runs;
use super::table::{AddressRange, Finder, rows};
use super::transfer::Transfer;
use crate::errors::{OrRaise, invalid};
use crate::fork::ProcessLocal;
use crate::integers::integers;
use crate::waiting::{call_interruptibly, wait_without_gil};
use crate::worker_handle::WorkerHandle;

/// The limit of the `name` setting, in bytes.
const MAX_WORKER_NAME: usize = 128;

/// How long deregistering waits for peers that can no longer touch GPU memory to drop their mappings as well. Only a
/// stopped peer takes that long.
const GPU_RELEASE_SECONDS: f64 = 3.0;
/// How many ranges are registered or deregistered without a check for Ctrl-C.
const RANGES_AT_A_TIME: usize = 1024;

/// A worker and its registered ranges. Any thread may call it.
///
/// Descriptors are flat arrays of integers: an address, a length and a device for each. A `kind` is a number that
/// keeps the addresses of different kinds of memory apart.
#[pyclass(frozen, module = "memferry._native")]
pub(crate) struct Node {
    name: String,
    directory: ProcessLocal<Mutex<Option<Directory>>>,
    registry: ProcessLocal<Arc<RwLock<Registry>>>,
    handle: Arc<WorkerHandle>,
}

fn is_on_gpu(range: &AddressRange) -> bool {
    let attributes = memferry::Attributes::of(range.address as *const u8);
    attributes.is_ok_and(|attributes| !matches!(attributes.kind, MemoryKind::Host | MemoryKind::Pinned))
}

fn ranges_of(kind: u8, descriptors: &Bound<'_, PyAny>) -> PyResult<Vec<AddressRange>> {
    Ok(rows(&integers(descriptors)?, 3)?.map(|row| AddressRange::from_row(kind, row)).collect())
}

impl Node {
    /// Each pair is a range of ours and one of the peer's.
    fn pair_ranges(
        &self,
        peer: &Peer,
        pairs: impl Iterator<Item = (AddressRange, AddressRange)>,
    ) -> Result<Plan, Fault> {
        let (registry, ranges) = (self.registry.read(), peer.ranges.read());
        let (mut ours, mut theirs) = (Finder::new(&registry.table), Finder::new(&ranges.table));
        let mut builder = Builder::new(&peer.endpoint);
        for (here, there) in pairs {
            let (local, local_offset) = ours.find(&here).ok_or(Fault::NotRegistered(here))?;
            let (remote, remote_offset) = theirs.find(&there).ok_or(Fault::NotRegisteredAtPeer(there))?;
            let span = Span { local: local_offset, remote: remote_offset, length: here.length };
            builder.add_span(local, remote, span);
        }
        builder.finish()
    }
}

#[pymethods]
impl Node {
    /// The keywords are settings of its worker, which has the same name unless the environment gives it one.
    #[new]
    #[pyo3(signature = (name, **settings))]
    fn new(py: Python<'_>, name: String, settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let settings = settings.map_or_else(|| Ok(PyDict::new(py)), PyDictMethods::copy)?;
        if std::env::var_os("MEMFERRY_NAME").is_none_or(|name| name.is_empty()) {
            settings.set_item("name", &name[..name.floor_char_boundary(MAX_WORKER_NAME)])?;
        }
        let (directory, registry) = Default::default();
        Ok(Self { name, directory, registry, handle: WorkerHandle::start(py, Some(&settings))? })
    }

    /// Registers all of the ranges, or none. They may overlap, and one that is registered twice is deregistered twice.
    fn register(&self, py: Python<'_>, kind: u8, descriptors: &Bound<'_, PyAny>) -> PyResult<()> {
        let (worker, ranges) = (self.handle.worker()?, ranges_of(kind, descriptors)?);
        let mut regions = Vec::with_capacity(ranges.len());
        for chunk in ranges.chunks(RANGES_AT_A_TIME) {
            regions.extend(py.detach(|| make_regions(&worker, chunk)).or_raise()?);
            py.check_signals()?;
        }
        py.detach(move || {
            let mut registry = self.registry.write();
            ranges.into_iter().zip(regions).for_each(|(range, region)| registry.insert(range, region));
        });
        Ok(())
    }

    /// Deregisters all of the ranges, or none, and waits until nothing touches them any more.
    fn deregister(&self, py: Python<'_>, kind: u8, descriptors: &Bound<'_, PyAny>) -> PyResult<()> {
        let (registry, ranges) = (self.registry.checked()?, ranges_of(kind, descriptors)?);
        let (registry, to_remove) = (registry.clone(), ranges.clone());
        let remove = move || registry.write().remove(&to_remove);
        let removed =
            if ranges.len() > RANGES_AT_A_TIME { call_interruptibly(py, remove)? } else { py.detach(remove) };
        let revocations = removed.map_err(Fault::NotRegistered)?;
        for revocation in revocations.iter().filter(|revocation| !revocation.peek()) {
            wait_without_gil(py, None, |slice| revocation.wait_quiesced(slice))?;
            py.check_signals()?;
        }
        // The caller may free the memory next, and a peer's mapping would keep GPU memory allocated.
        if revocations.iter().any(|revocation| !revocation.peek()) && ranges.iter().any(is_on_gpu) {
            let began = Instant::now();
            for revocation in &revocations {
                let seconds_left = (GPU_RELEASE_SECONDS - began.elapsed().as_secs_f64()).max(0.0);
                wait_without_gil(py, Some(seconds_left), |slice| revocation.wait_timeout(slice))?;
                py.check_signals()?;
            }
        }
        Ok(())
    }

    /// What a peer needs to reach all of our ranges. It holds the worker's secret.
    fn metadata(&self) -> PyResult<Vec<u8>> {
        let worker = self.handle.worker()?;
        Ok(self.registry.read().metadata(&self.name, worker.address()).encode())
    }

    /// Like `metadata`, for only these ranges.
    fn partial_metadata(&self, kind: u8, descriptors: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
        let (worker, ranges) = (self.handle.worker()?, ranges_of(kind, descriptors)?);
        let encoded = (self.registry.read().partial_metadata(&self.name, worker.address(), &ranges))
            .map(|metadata| metadata.encode());
        Ok(encoded.map_err(Fault::NotRegistered)?)
    }

    /// Gives the peer that made the metadata, with its ranges brought up to date. `known` maps names to peers. The
    /// one there is reused, unless its connection has ended or leads to an earlier process of that name.
    fn load(&self, py: Python<'_>, metadata: &[u8], known: &Bound<'_, PyDict>) -> PyResult<Py<Peer>> {
        let (worker, metadata) = (self.handle.worker()?, Metadata::decode(metadata)?);
        let endpoint = py.detach(move || worker.connect(metadata.address)).or_raise()?;
        let earlier: Option<Py<Peer>> = known.call_method1("get", (metadata.name,))?.extract()?;
        let peer = match earlier {
            Some(earlier) if earlier.get().endpoint == endpoint => earlier,
            _ => Py::new(py, Peer::new(&self.handle, metadata.name, endpoint))?,
        };
        peer.get().load(&metadata)?;
        Ok(peer)
    }

    /// Listens at `host:port` and tells callers our ranges. It gives the port.
    fn listen(&self, py: Python<'_>, address: &str) -> PyResult<u16> {
        let worker = self.handle.worker()?;
        // Looking a host name up can take many seconds.
        let (listening, address) = (worker.clone(), address.to_owned());
        let listener = call_interruptibly(py, move || listening.listen(&address))?.or_raise()?;
        let port = listener.local_address().port();
        let directory = Directory::start(listener, &worker, &self.registry)?;
        *self.directory.lock() = Some(directory);
        Ok(port)
    }

    /// Connects to a node that listens at `host:port`, without waiting. Its ranges are unknown until they are looked up.
    fn dial(&self, py: Python<'_>, address: &str) -> PyResult<Peer> {
        let worker = self.handle.worker()?;
        let endpoint = py.detach(move || worker.connect(address)).or_raise()?;
        Ok(Peer::new(&self.handle, address, endpoint))
    }

    /// Prepares blocks of a peer's, or ours. A descriptor of `width` 5 also has a stride and a count.
    fn prepare(
        &self,
        peer: Option<Py<Peer>>,
        kind: u8,
        descriptors: &Bound<'_, PyAny>,
        width: usize,
    ) -> PyResult<BlockList> {
        let (registry, numbers) = (self.registry.checked()?, integers(descriptors)?);
        let descriptors = rows(&numbers, width)?;
        let Some(peer) = peer else {
            let runs = Runs::merge(&registry.read().table, kind, descriptors, Fault::NotRegistered);
            return Ok(BlockList(Side::Local(runs?)));
        };
        let runs =
            Runs::merge(&peer.get().ranges.read().table, kind, descriptors, Fault::NotRegisteredAtPeer);
        let runs = runs?;
        // Opening a region takes a round trip, which the first transfer should not have to wait for.
        for run in runs.iter() {
            run.entry.open(&peer.get().endpoint).or_raise()?;
        }
        Ok(BlockList(Side::Remote(peer, runs)))
    }

    /// A transfer between each of our descriptors and the peer's one at the same position.
    fn pair_descriptors(
        &self,
        peer: &Peer,
        kind: u8,
        descriptors: &Bound<'_, PyAny>,
        remote_kind: u8,
        remote_descriptors: &Bound<'_, PyAny>,
    ) -> PyResult<Transfer> {
        self.registry.checked()?;
        let (ours, theirs) = (ranges_of(kind, descriptors)?, ranges_of(remote_kind, remote_descriptors)?);
        if ours.len() != theirs.len() {
            let (here, there) = (ours.len(), theirs.len());
            return Err(invalid(format!("there are {here} local descriptors but {there} remote ones")));
        }
        if let Some(index) = ours.iter().zip(&theirs).position(|(here, there)| here.length != there.length) {
            let (here, there) = (ours[index].length, theirs[index].length);
            return Err(invalid(format!("descriptor {index} has {here} bytes here but {there} at the peer")));
        }
        // NIXL's telemetry counts neighbouring descriptors as one only in prepared transfers.
        let descriptor_count = ours.len() as u64;
        let plan = descriptors.py().detach(|| self.pair_ranges(peer, ours.into_iter().zip(theirs)))?;
        Ok(Transfer::new(peer, Plan { descriptor_count, ..plan }))
    }

    /// A transfer from Mooncake's three lists. Kind and device are 0, and ranges of no bytes are skipped.
    fn pair_addresses(
        &self,
        peer: &Peer,
        addresses: &Bound<'_, PyAny>,
        remote_addresses: &Bound<'_, PyAny>,
        lengths: &Bound<'_, PyAny>,
    ) -> PyResult<Transfer> {
        self.registry.checked()?;
        let (ours, theirs, lengths) = (integers(addresses)?, integers(remote_addresses)?, integers(lengths)?);
        if ours.len() != theirs.len() || ours.len() != lengths.len() {
            let (here, there, count) = (ours.len(), theirs.len(), lengths.len());
            return Err(invalid(format!(
                "there are {here} local addresses, {there} remote ones and {count} lengths"
            )));
        }
        let pairs = ours.iter().zip(theirs.iter()).zip(lengths.iter()).map(|((&here, &there), &length)| {
            (AddressRange::from_row(0, &[here, length, 0]), AddressRange::from_row(0, &[there, length, 0]))
        });
        let pairs = pairs.filter(|(here, _)| here.length > 0);
        let plan = addresses.py().detach(|| self.pair_ranges(peer, pairs))?;
        Ok(Transfer::new(peer, plan))
    }

    /// Takes the notifications that have arrived.
    fn notifications<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        let worker = self.handle.worker()?;
        let arrived = py.detach(move || worker.notifications());
        Ok(arrived.iter().map(|notification| PyBytes::new(py, &notification.bytes)).collect())
    }

    fn __repr__(&self) -> String {
        format!("Node(name={:?}, worker={})", self.name, self.handle.name)
    }
}

//! Snapshots of counters and metrics, and what a peer says about itself.

use std::collections::{BTreeMap, HashSet};

use pyo3::prelude::*;

use crate::errors::class_of;
use crate::worker::Worker;
use crate::worker_handle::open_workers;

/// What has moved by one path.
#[pyclass(frozen, get_all, module = "memferry")]
#[derive(Clone)]
pub(crate) struct Counters {
    /// The name of the path, such as `"cuda-ipc"`.
    path: String,
    /// The number of messages sent and puts made. In `Metrics.served`, the number of the peers' gets.
    sent: u64,
    /// Their payload, in bytes.
    sent_bytes: u64,
    /// The number of messages received and gets made. In `Metrics.served`, the number of the peers' puts.
    received: u64,
    /// Their payload, in bytes.
    received_bytes: u64,
}

#[pymethods]
impl Counters {
    fn __repr__(&self) -> String {
        let Self { path, sent, sent_bytes, received, received_bytes } = self;
        format!(
            "Counters(path='{path}', sent={sent}, sent_bytes={sent_bytes}, received={received}, received_bytes={received_bytes})"
        )
    }
}

impl From<memferry::Counters> for Counters {
    fn from(memferry::Counters { path, sent, received, .. }: memferry::Counters) -> Self {
        Self {
            path: path.to_string(),
            sent: sent.transfers,
            sent_bytes: sent.bytes,
            received: received.transfers,
            received_bytes: received.bytes,
        }
    }
}

/// How many durations fell within each of a fixed series of bounds.
#[pyclass(frozen, get_all, module = "memferry")]
#[derive(Clone)]
pub(crate) struct Histogram {
    /// Each bound in seconds, in rising order, with the number of durations that were at most that long.
    buckets: Vec<(f64, u64)>,
    /// The number of durations, including those above the last bound.
    count: u64,
    /// The total of the durations, in seconds.
    sum: f64,
}

#[pymethods]
impl Histogram {
    fn __repr__(&self) -> String {
        format!("Histogram(count={}, sum={})", self.count, self.sum)
    }
}

/// A snapshot of what a worker, or one of its connections, has done and holds.
#[pyclass(frozen, get_all, module = "memferry")]
pub(crate) struct Metrics {
    /// Messages in both directions, and our own gets, puts and atomics, for each path that was used.
    counters: Vec<Counters>,
    /// What peers did to our regions, whichever side made the copy. `sent` is their gets, and `received` is their puts
    /// and atomics.
    served: Vec<Counters>,
    /// How many requests have failed, by the name of the exception's class.
    failures: BTreeMap<String, u64>,
    /// How many of our gets, puts and receives fell back to a slow path.
    slow_transfers: u64,
    /// How many requests have not finished. A receive belongs to an endpoint only once a message has matched it.
    pending_requests: u64,
    /// The durations of the requests that were timed, and succeeded.
    durations: Histogram,
    /// The sum of the sizes of our regions. For an endpoint, these are the regions that its peer has opened or has a lease
    /// on, until they are revoked.
    registered_bytes: u64,
    /// How many of the registered bytes are page-locked host memory.
    pinned_bytes: u64,
    /// How much of peers' GPU memory and shared buffers is mapped here.
    mapped_bytes: u64,
}

#[pymethods]
impl Metrics {
    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        let names = "counters served failures slow_transfers pending_requests durations registered_bytes pinned_bytes \
                     mapped_bytes";
        let field = |name| Ok(format!("{name}={}", this.getattr(name)?.repr()?));
        Ok(format!("Metrics({})", names.split(' ').map(field).collect::<PyResult<Vec<_>>>()?.join(", ")))
    }
}

impl From<memferry::Metrics> for Metrics {
    fn from(metrics: memferry::Metrics) -> Self {
        let durations = Histogram {
            buckets: metrics.durations.buckets().map(|(bound, count)| (bound.as_secs_f64(), count)).collect(),
            count: metrics.durations.count(),
            sum: metrics.durations.sum().as_secs_f64(),
        };
        Self {
            counters: metrics.counters.into_iter().map(Counters::from).collect(),
            served: metrics.served.into_iter().map(Counters::from).collect(),
            failures: metrics.failures.into_iter().map(|(kind, count)| (class_of(kind), count)).collect(),
            slow_transfers: metrics.slow_transfers,
            pending_requests: metrics.pending_requests,
            durations,
            registered_bytes: metrics.registered_bytes,
            pinned_bytes: metrics.pinned_bytes,
            mapped_bytes: metrics.mapped_bytes,
        }
    }
}

/// What a peer says about itself. The peer chooses these values, and `str` escapes them for a log.
#[pyclass(frozen, eq, module = "memferry")]
#[derive(PartialEq)]
pub(crate) struct PeerInfo(pub(crate) memferry::PeerInfo);

#[pymethods]
impl PeerInfo {
    /// The peer's host name.
    #[getter]
    fn host(&self) -> &str {
        &self.0.host
    }

    /// The id of the peer's process, in its own PID namespace.
    #[getter]
    fn pid(&self) -> u32 {
        self.0.pid
    }

    /// The peer's `name` setting, or `None`.
    #[getter]
    fn name(&self) -> Option<&str> {
        self.0.name.as_deref()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("PeerInfo({})", self.0)
    }
}

/// A worker's address, name, metrics and peers.
type Snapshot = (Vec<u8>, Option<String>, Metrics, Vec<PeerSnapshot>);
/// The string is a key that is unique within the peer's worker.
type PeerSnapshot = (String, PeerInfo, Metrics);

/// A connection that ends during this call is left out, because it has lost some of its counts, and Prometheus would read
/// the decrease as a counter reset.
fn snapshots_of_peers(worker: &memferry::Worker) -> Vec<PeerSnapshot> {
    let key_of = |peer: &memferry::Endpoint| format!("{peer:?}");
    let measured: Vec<_> = worker.endpoints().into_iter().map(|peer| (peer.metrics(), peer)).collect();
    let still_open: HashSet<_> = worker.endpoints().iter().map(key_of).collect();
    measured
        .into_iter()
        .filter(|(_, peer)| still_open.contains(&key_of(peer)))
        .filter_map(|(metrics, peer)| Some((key_of(&peer), PeerInfo(peer.peer_info()?), metrics.into())))
        .collect()
}

/// For the Prometheus collector: a snapshot of these workers or, if there are none, of every worker in the process. A
/// closed worker has no snapshot.
#[pyfunction]
pub(crate) fn snapshots(py: Python<'_>, workers: Vec<Py<Worker>>, with_peers: bool) -> Vec<Snapshot> {
    let workers = match workers.is_empty() {
        true => open_workers(),
        false => workers.iter().filter_map(|worker| worker.get().handle().worker().ok()).collect(),
    };
    let snapshot = |worker: &memferry::Worker| {
        let peers = if with_peers { snapshots_of_peers(worker) } else { Vec::new() };
        (worker.address().to_vec(), worker.name(), worker.metrics().into(), peers)
    };
    crate::exit::protect_thread();
    py.detach(move || workers.iter().map(|worker| snapshot(worker)).collect())
}

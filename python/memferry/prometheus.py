"""A collector of memferry's metrics, for a server to add to its own `prometheus_client` registry."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector as _Collector
from prometheus_client.utils import floatToGoString

from memferry import _errors, _native
from memferry._arguments import check_type

__all__ = ["Collector"]

# The type and description of each family of samples, by its name without the prefix.
_FAMILIES = {
    "transfers": ("counter", "Messages, gets, puts and atomics that have finished"),
    "bytes": ("counter", "The payload of the transfers that have finished"),
    "failures": ("counter", "Requests that have failed"),
    "slow_transfers": ("counter", "Transfers that fell back to a slow path"),
    "pending_requests": ("gauge", "Requests that have not finished"),
    "duration_seconds": ("histogram", "How long the timed requests took"),
    "registered_bytes": ("gauge", "The size of the registered regions"),
    "pinned_bytes": ("gauge", "The registered bytes that are page-locked host memory"),
    "mapped_bytes": ("gauge", "The peers' GPU memory and shared buffers that are mapped here"),
}

# Each kind of failure is reported from the start, or `increase()` would miss its first occurrence.
_NO_FAILURES = {
    error.__name__: 0
    for error in _errors.Error.__subclasses__()
    if error.__module__.startswith("memferry") and error is not _errors.WaitTimeoutError
}

_Labels = tuple[tuple[str, str], ...]
# A family, the suffix of the sample's name, and the labels that tell it from the family's other samples.
_Series = tuple[str, str, _Labels]


class _Source(NamedTuple):
    """One worker or connection, at one scrape."""

    labels: _Labels
    values: dict[_Series, float]


class Collector(_Collector):
    """Reports these workers or, by default, every open worker of the process, those behind the stand-ins too.

    Each peer has series of its own while it is connected, unless `peers` is false. A registry accepts only one `Collector`.
    The collector keeps the given workers alive.
    """

    def __init__(self, *workers: _native.Worker, peers: bool = True) -> None:
        for worker in workers:
            check_type("workers", worker, _native.Worker)
        self._workers = list(workers)
        self._with_peers = bool(peers)
        self._of_workers, self._of_peers = _Totals("memferry_"), _Totals("memferry_peer_")
        self._lock = threading.Lock()

    def describe(self) -> list[Metric]:
        """The families, without samples. The registry calls this to learn their names."""
        return [*self._of_workers.families().values(), *self._of_peers.families().values()]

    def collect(self) -> list[Metric]:
        """Takes a snapshot. The registry calls this for each scrape."""
        workers: dict[Hashable, _Source] = {}
        peers: dict[Hashable, _Source] = {}
        with self._lock:
            for address, name, metrics, connections in _native.snapshots(self._workers, self._with_peers):
                labels = _labels(worker=name)
                workers[address] = _Source(labels, dict(_samples(metrics, _NO_FAILURES)))
                for endpoint, peer, peer_metrics in connections:
                    identity = _labels(peer=peer.name, peer_host=peer.host, peer_pid=str(peer.pid))
                    peers[address, endpoint] = _Source(labels + identity, dict(_samples(peer_metrics, {})))
            return [
                *self._of_workers.update(workers),
                *(self._of_peers.update(peers) if self._with_peers else []),
            ]


class _Totals:
    """Adds up the sources that have the same labels, because a scrape that repeats a series is refused.

    When one of them goes, its last counts stay in the total. Prometheus would read a decrease as a counter reset.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._latest: dict[Hashable, _Source] = {}
        self._departed: dict[_Labels, Counter[_Series]] = {}

    def families(self) -> dict[str, Metric]:
        return {
            family: Metric(self._prefix + family, text, kind) for family, (kind, text) in _FAMILIES.items()
        }

    def update(self, sources: dict[Hashable, _Source]) -> list[Metric]:
        """Takes the sources that exist now, and returns the families with their samples."""
        self._departed = {labels: self._departed.get(labels, Counter()) for labels, _ in sources.values()}
        for key, (labels, values) in self._latest.items():
            if key not in sources and labels in self._departed:
                counts = {
                    series: value for series, value in values.items() if _FAMILIES[series[0]][0] != "gauge"
                }
                self._departed[labels].update(counts)
        self._latest = sources

        totals = {labels: departed.copy() for labels, departed in self._departed.items()}
        for labels, values in sources.values():
            totals[labels].update(values)
        families = self.families()
        for labels, total in totals.items():
            for (family, suffix, sample_labels), value in total.items():
                families[family].add_sample(
                    families[family].name + suffix, dict(labels + sample_labels), value
                )
        return list(families.values())


def _labels(**values: str | None) -> _Labels:
    """Escapes unprintable characters, of which `prometheus_client` escapes only the line feed."""
    return tuple(
        (
            name,
            "".join(
                char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in value or ""
            ),
        )
        for name, value in values.items()
    )


def _samples(
    metrics: _native.Metrics, initial_failures: Mapping[str, int]
) -> Iterator[tuple[_Series, float]]:
    for origin, all_counters in [("own", metrics.counters), ("served", metrics.served)]:
        for counters in all_counters:
            for direction, transfers, size in [
                ("sent", counters.sent, counters.sent_bytes),
                ("received", counters.received, counters.received_bytes),
            ]:
                labels = (("path", counters.path), ("direction", direction), ("origin", origin))
                yield ("transfers", "_total", labels), transfers
                yield ("bytes", "_total", labels), size

    for error, count in {**initial_failures, **metrics.failures}.items():
        yield ("failures", "_total", (("error", error),)), count
    yield ("slow_transfers", "_total", ()), metrics.slow_transfers

    durations = metrics.durations
    for bound, count in [*durations.buckets, (float("inf"), durations.count)]:
        yield ("duration_seconds", "_bucket", (("le", floatToGoString(bound)),)), count  # type: ignore[no-untyped-call]
    yield ("duration_seconds", "_count", ()), durations.count
    yield ("duration_seconds", "_sum", ()), durations.sum

    for gauge in ["pending_requests", "registered_bytes", "pinned_bytes", "mapped_bytes"]:
        yield (gauge, "", ()), getattr(metrics, gauge)

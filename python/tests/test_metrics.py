"""Metrics, the Prometheus collector, what a worker knows of its peers, and NVTX ranges."""

import os
import socket
from pathlib import Path

import memferry
import pytest
from conftest import run, run_python

MIB = 1 << 20
AWKWARD_NAME = 'a"} 1\nforged_total{b="\\'


def read_twice(worker, peer, pipe):
    theirs = peer.open(pipe.recv())
    durations = [peer.get_into(bytearray(MIB), theirs).wait().duration for _ in range(2)]
    pipe.send((os.getpid(), durations, worker.metrics().durations.sum))


def test_a_server_sees_what_a_peer_read_and_who_that_is(worker, twin):
    reader = twin(read_twice)
    cache = worker.register(bytearray(MIB), "read")
    reader.pipe.send(cache.key())
    pid, durations, total = reader.pipe.recv()
    assert min(durations) > 0 and total == pytest.approx(sum(durations))

    [peer] = worker.endpoints()
    info = peer.peer_info()
    assert peer == reader.peer and (info.host, info.pid, info.name) == (socket.gethostname(), pid, None)
    for metrics in [worker.metrics(), peer.metrics()]:
        [served] = metrics.served
        assert (served.sent, served.sent_bytes, metrics.counters, metrics.registered_bytes) == (
            2,
            2 * MIB,
            [],
            MIB,
        )
        assert repr(served) in repr(metrics)


def test_failures_are_counted_under_their_classes_and_name_the_peer(worker):
    with memferry.Worker(name="decode-3") as other:
        peer, region = worker.connect(other.address()), other.register(bytearray(8), "read")
        with pytest.raises(memferry.OutOfBoundsError, match=f'"decode-3", pid={os.getpid()} on '):
            peer.get_into(bytearray(9), peer.open(region.key())).wait()
        assert worker.metrics().failures == peer.metrics().failures == {"OutOfBoundsError": 1}


@pytest.fixture
def scrape():
    """`scrape(collector)` gives the value of each series, by its name and labels, as a server would parse it."""
    prometheus = pytest.importorskip("prometheus_client")
    from prometheus_client.parser import text_string_to_metric_families

    def scrape(collector):
        registry = prometheus.CollectorRegistry(auto_describe=True)
        registry.register(collector)
        families = text_string_to_metric_families(prometheus.generate_latest(registry).decode())
        samples = [sample for family in families for sample in family.samples]
        series = {(sample.name, frozenset(sample.labels.items())): sample.value for sample in samples}
        assert len(series) == len(samples), "a series is repeated"
        return series

    return scrape


def value(series, name, **labels):
    [found] = [
        value
        for (its_name, its_labels), value in series.items()
        if its_name == name and its_labels >= labels.items()
    ]
    return found


def test_the_collector_keeps_a_peers_name_as_text_and_adds_up_its_connections(scrape):
    from memferry.prometheus import Collector

    with memferry.Worker(name="prefill") as server, memferry.Worker(name=AWKWARD_NAME) as client:
        cache, listener = server.register(bytearray(MIB), "read"), server.listen("127.0.0.1:0")
        peers = [client.connect(listener.address) for _ in range(2)]
        for peer in peers:
            peer.get_into(bytearray(MIB), peer.open(cache.key())).wait()

        series = scrape(Collector(server))
        read = {"direction": "sent", "origin": "served", "worker": "prefill"}
        assert value(series, "memferry_bytes_total", **read) == 2 * MIB
        assert (
            value(
                series, "memferry_peer_transfers_total", peer=AWKWARD_NAME, peer_pid=str(os.getpid()), **read
            )
            == 2
        )
        assert value(series, "memferry_registered_bytes") == MIB
        assert all(name.startswith("memferry_") for name, _ in series)
        assert not any("peer" in name for name, _ in scrape(Collector(server, peers=False)))

        series = scrape(Collector())
        assert value(series, "memferry_duration_seconds_bucket", worker=AWKWARD_NAME, le="+Inf") == 2
        assert (
            value(series, "memferry_duration_seconds_sum", worker=AWKWARD_NAME)
            == client.metrics().durations.sum
        )

        peers[0].close().wait()
        assert value(scrape(Collector(server)), "memferry_bytes_total", **read) == 2 * MIB
    assert scrape(Collector(server)) == {}


def test_a_shared_series_keeps_the_counts_of_a_worker_that_has_closed(scrape):
    from memferry.prometheus import Collector

    with memferry.Worker(name="a\r\x1b") as server, memferry.Worker() as first, memferry.Worker() as second:
        cache, collector = server.register(bytearray(MIB), "read"), Collector(server, first, second)
        for client in (first, second):
            peer = client.connect(server.address())
            peer.get_into(bytearray(MIB), peer.open(cache.key())).wait()
        _region = first.register(bytearray(8))
        assert value(scrape(collector), "memferry_registered_bytes", worker="") == 8
        first.close()

        for series in [scrape(collector), scrape(collector)]:
            assert value(series, "memferry_bytes_total", worker="", direction="received") == 2 * MIB
            assert value(series, "memferry_peer_bytes_total", worker=r"a\r\x1b", direction="sent") == 2 * MIB
            assert value(series, "memferry_registered_bytes", worker="") == 0
            assert value(series, "memferry_failures_total", worker="", error="PeerLostError") == 0


def test_the_collector_finds_the_workers_of_the_stand_ins(scrape):
    from memferry.compat._nixl._api import nixl_agent
    from memferry.prometheus import Collector

    agent = nixl_agent("é" * 100)
    agent.get_agent_metadata()
    assert value(scrape(Collector()), "memferry_pending_requests", worker="é" * 64) == 0


def test_a_profiler_sees_each_transfer_as_a_range(tmp_path):
    profiler = tmp_path / "profiler.so"
    run("cc", "-shared", "-fPIC", "-o", profiler, Path(__file__).with_name("profiler.c"))
    code = """
        import memferry
        with memferry.Worker() as worker:
            peer, region = worker.connect(worker.address()), worker.register(bytearray(100_000), "read")
            peer.get_into(bytearray(100_000), peer.open(region.key())).wait()
            peer.send(b"inline").wait()
    """
    assert run_python(code, NVTX_INJECTION64_PATH=str(profiler)).stdout.splitlines() == [
        f"start {2**40 + 1} memferry get, 100000 B, Endpoint(1)",
        f"end {2**40 + 1}",
    ]

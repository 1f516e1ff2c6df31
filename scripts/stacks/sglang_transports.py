"""Tests that move real bytes through SGLang's own transport classes, whose tests in its repository fake the library.

`scripts/stacks/check.py sglang` runs them on the real libraries and on the stand-ins. The prefill side is this process, and it
writes into a decode side in another, as SGLang does.
"""

import multiprocessing
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import numpy
import pytest
from sglang.srt.disaggregation.mooncake.transport import MooncakeTransport
from sglang.srt.disaggregation.nixl.transport import NixlTransport, StridedRun
from sglang.srt.disaggregation.transport.base import Copy, Status
from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import MooncakeTransferEngine
from sglang.srt.runtime_context import get_context

LAYERS, PAGES, PAGE_BYTES = 4, 256, 2048
LAYER_BYTES = PAGES * PAGE_BYTES
HOST = -1
# How long a transfer may stay pending, in seconds.
PATIENCE = 60


class Side:
    """A transport with a registered cache. Its keys are the numbers of the layers."""

    def __init__(self, library: str, seed: int) -> None:
        self.library = library
        self.cache = numpy.random.default_rng(seed).integers(
            0, 256, (LAYERS, PAGES, PAGE_BYTES), dtype="uint8"
        )
        self.bases = {layer: self.cache[layer].ctypes.data for layer in range(LAYERS)}
        with get_context().override_server_args(device="cpu"):
            if library == "nixl":
                self.transport = NixlTransport.create(
                    backend="UCX", backend_params={}, num_threads=0, gpu_id=0, init_timeout_s=PATIENCE
                )
            else:
                self.transport = MooncakeTransport(engine=MooncakeTransferEngine("127.0.0.1"))
        for layer, base in self.bases.items():
            self.transport.register(layer, base, LAYER_BYTES, HOST)

    def registration(self) -> dict[str, object]:
        if self.library == "mooncake":
            return {"session_id": self.transport.session_id, "bases": self.bases}
        devices = dict.fromkeys(self.bases, HOST)
        agent = {"agent_name": self.transport.agent_name, "metadata": self.transport.agent_metadata}
        return {**agent, "bases": self.bases, "devices": devices}

    def outcome(self, handles: list[Any]) -> Any:
        deadline = time.monotonic() + PATIENCE
        while (
            status := self.transport.status_all(handles).status
        ) is Status.PENDING and time.monotonic() < deadline:
            time.sleep(0)
        return status


def serve(pipe: Connection, library: str) -> None:
    side = Side(library, 2)
    pipe.send(side.registration())
    while True:
        side.transport.deregister(pipe.recv())
        pipe.send(side.cache)


class Pair:
    """The prefill side, and the process of the decode side."""

    def __init__(self, library: str) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(target=serve, args=(theirs, library), daemon=True)
        self.process.start()
        theirs.close()
        self.side = Side(library, 1)
        self.transport = self.side.transport
        self.remote = self.transport.import_registration(**self.pipe.recv())

    def their_cache(self, deregister: Sequence[int] = ()) -> Any:
        """Its contents, after it has deregistered these layers."""
        self.pipe.send(deregister)
        return self.pipe.recv()

    def write_pages(self, ours: Any, theirs: Any) -> Any:
        """The same pages of every layer."""
        columns = [
            numpy.multiply(ours, PAGE_BYTES),
            numpy.multiply(theirs, PAGE_BYTES),
            [PAGE_BYTES] * len(ours),
        ]
        ranges = numpy.stack(columns, axis=1).astype("uint64")
        copies = [Copy(src=layer, dst=layer, ranges=ranges) for layer in range(LAYERS)]
        return self.side.outcome(self.transport.write_all(self.remote, copies))

    def prepare(self, name: str, length: int = PAGE_BYTES, offset: int = 0) -> None:
        """A layout on both sides, of `length` bytes of each page."""
        runs = [
            StridedRun(key=layer, offset=offset, length=length, stride=PAGE_BYTES, count=PAGES)
            for layer in range(LAYERS)
        ]
        self.transport.prepare(None, name, runs)
        self.transport.prepare(self.remote, name, runs)

    def write_prepared(self, name: str, ours: Any, theirs: Any) -> Any:
        source, destination = (
            (numpy.arange(LAYERS)[:, None] * PAGES + pages).ravel().astype("int32")
            for pages in (ours, theirs)
        )
        handles = self.transport.write_prepared(
            src_layout=name, src_indices=source, remote=self.remote, dst_layout=name, dst_indices=destination
        )
        return self.side.outcome(handles)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()


@pytest.fixture(scope="module", params=["nixl", "mooncake"])  # type: ignore[untyped-decorator]
def pair(request: Any) -> Iterator[Pair]:
    """The tests share it, since importing SGLang takes long, so those that end something come last."""
    made = Pair(request.param)
    yield made
    made.kill()


def some_pages(seed: int) -> Any:
    return numpy.random.default_rng(seed).permutation(PAGES)[:100]


def test_scattered_pages_land_and_spare_the_others(pair: Pair) -> None:
    ours, theirs, expected = some_pages(1), some_pages(2), pair.their_cache()
    expected[:, theirs] = pair.side.cache[:, ours]
    assert pair.write_pages(ours, theirs) is Status.DONE
    assert numpy.array_equal(pair.their_cache(), expected)


def test_a_dozen_threads_write_at_once(pair: Pair) -> None:
    shares = [numpy.arange(first, PAGES, 12) for first in range(12)]
    with ThreadPoolExecutor(len(shares)) as pool:
        assert set(pool.map(pair.write_pages, shares * 5, shares * 5)) == {Status.DONE}
    assert numpy.array_equal(pair.their_cache(), pair.side.cache)


def test_a_range_past_the_peers_cache_fails(pair: Pair) -> None:
    ranges = numpy.array([[0, LAYER_BYTES, PAGE_BYTES]], dtype="uint64")
    assert pair.side.outcome([pair.transport.write(pair.remote, 0, LAYERS - 1, ranges)]) is Status.FAILED


def test_prepared_layouts_of_pages_and_of_head_slices(pair: Pair) -> None:
    if pair.side.library != "nixl":
        pytest.skip("only the transport for NIXL prepares layouts")
    for seed, (offset, length) in enumerate([(0, PAGE_BYTES), (512, 256)]):
        ours, theirs, expected = some_pages(10 + seed), some_pages(20 + seed), pair.their_cache()
        expected[:, theirs, offset : offset + length] = pair.side.cache[:, ours, offset : offset + length]
        pair.prepare("layout", length, offset)
        assert pair.write_prepared("layout", ours, theirs) is Status.DONE
        assert numpy.array_equal(pair.their_cache(), expected)
    assert pair.transport.supports_strided_runs


def test_a_dropped_peer_is_loaded_again_with_its_layouts(pair: Pair) -> None:
    if pair.side.library != "nixl":
        pytest.skip("only the transport for NIXL loads peers")
    pair.prepare("layout")
    pair.transport.unload(pair.remote)
    assert not pair.transport.is_loaded(pair.remote)
    assert pair.write_prepared("layout", [1], [2]) is Status.FAILED
    pair.transport.reload(pair.remote)
    assert pair.write_prepared("layout", [1], [2]) is Status.DONE
    assert numpy.array_equal(pair.their_cache()[:, 2], pair.side.cache[:, 1])


def test_a_probe_reaches_the_peer(pair: Pair) -> None:
    if pair.side.library != "mooncake":
        pytest.skip("only the transport for Mooncake probes")
    assert pair.transport.send_probe(pair.remote.session_id) == 0


def test_a_layer_that_the_peer_has_deregistered_is_not_written(pair: Pair) -> None:
    before = pair.their_cache(deregister=[0])
    pair.side.cache[0] ^= 1
    ranges = numpy.array([[0, 0, LAYER_BYTES]], dtype="uint64")
    status = pair.side.outcome([pair.transport.write(pair.remote, 0, 0, ranges)])
    was_written = not numpy.array_equal(pair.their_cache(), before)
    assert (status, was_written) == (Status.FAILED, False)


def test_a_dead_peer_fails_writes_and_the_transport_still_closes(pair: Pair) -> None:
    pair.kill()
    ranges = numpy.array([[0, 0, PAGE_BYTES]], dtype="uint64")
    assert pair.side.outcome([pair.transport.write(pair.remote, 1, 1, ranges)]) is Status.FAILED
    pair.transport.close()

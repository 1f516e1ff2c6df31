"""The stand-ins on GPU memory, on the simulated driver and on a real GPU. Strict mode rules out a slow path."""

import ctypes
import os

import memferry
import numpy
import pytest
from nixl_side import finish, pool_of

LAYERS, PAGES, PAGE_BYTES = 4, 256, 4096
LAYER_BYTES = PAGES * PAGE_BYTES


def cache_of(seed):
    return pool_of(seed, LAYERS * LAYER_BYTES).reshape(LAYERS, PAGES, PAGE_BYTES)


class Cache:
    """A paged cache with an allocation for each layer."""

    def __init__(self, seed):
        self.layers = [memferry.DeviceBuffer(LAYER_BYTES) for _ in range(LAYERS)]
        for layer, contents in zip(self.layers, cache_of(seed), strict=True):
            layer.write(contents.tobytes())
        self.bases = [layer.__cuda_array_interface__["data"][0] for layer in self.layers]

    def contents(self):
        return b"".join(layer.read() for layer in self.layers)

    def launches(self):
        """How many kernels this process has launched, which only the simulated driver tells."""
        library = os.environ.get("MEMFERRY_CUDA_LIBRARY")
        return library and ctypes.CDLL(library).memferry_sim_calls(b"cuLaunchKernel")


class NixlCache(Cache):
    def __init__(self, seed):
        from nixl._api import nixl_agent

        super().__init__(seed)
        self.agent = nixl_agent(f"agent {seed}")
        self.registered = self.agent.register_memory(
            [(base, LAYER_BYTES, 0, "") for base in self.bases], "VRAM"
        )

    def introduction(self):
        return self.agent.get_agent_metadata(), self.bases

    def prepare(self, name, bases):
        rows = numpy.array([(base, PAGE_BYTES, 0, PAGE_BYTES, PAGES) for base in bases], dtype="uint64")
        return self.agent.prep_xfer_dlist(name, rows, "VRAM")

    def connect(self, introduction):
        metadata, bases = introduction
        self.lists = self.prepare("", self.bases), self.prepare(self.agent.add_remote_agent(metadata), bases)

    def move(self, direction, our_pages, their_pages):
        ours, theirs = (
            (numpy.arange(LAYERS)[:, None] * PAGES + pages).ravel() for pages in (our_pages, their_pages)
        )
        handle = self.agent.make_prepped_xfer(direction.upper(), self.lists[0], ours, self.lists[1], theirs)
        self.agent.transfer(handle)
        return finish(self.agent, handle) == "DONE"

    def deregister(self):
        self.agent.deregister_memory(self.registered)


class MooncakeCache(Cache):
    def __init__(self, seed):
        from mooncake.engine import TransferEngine

        super().__init__(seed)
        self.engine = TransferEngine()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
        assert self.engine.batch_register_memory(self.bases, [LAYER_BYTES] * LAYERS) == 0

    def introduction(self):
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.bases

    def connect(self, introduction):
        self.target, self.their_bases = introduction

    def move(self, direction, our_pages, their_pages):
        ours = [base + page * PAGE_BYTES for base in self.bases for page in our_pages.tolist()]
        theirs = [base + page * PAGE_BYTES for base in self.their_bases for page in their_pages.tolist()]
        call = getattr(self.engine, f"batch_transfer_sync_{direction}")
        return call(self.target, ours, theirs, [PAGE_BYTES] * len(ours)) == 0

    def deregister(self):
        assert self.engine.batch_unregister_memory(self.bases) == 0


@pytest.fixture(params=["simulated", "real"])
def settings(request):
    if request.param == "simulated":
        return {
            "MEMFERRY_STRICT": "yes",
            "MEMFERRY_CUDA_LIBRARY": request.getfixturevalue("simulated_driver"),
        }
    if not memferry.info()["gpus"]:
        pytest.skip("this machine has no NVIDIA GPU")
    return {"MEMFERRY_STRICT": "yes"}


@pytest.mark.parametrize("kind", [NixlCache, MooncakeCache])
def test_pages_of_every_layer_move_in_one_launch_until_they_are_deregistered(remote, settings, kind):
    here, there = remote(kind, 1, **settings), remote(kind, 2, **settings)
    here.connect(there.introduction())
    ours, theirs, random = cache_of(1), cache_of(2), numpy.random.default_rng(3)
    for direction, count in [("read", 100), ("write", 100), ("read", 3)]:
        our_pages, their_pages = (random.permutation(PAGES)[:count] for _ in range(2))
        if direction == "read":
            ours[:, our_pages] = theirs[:, their_pages]
        else:
            theirs[:, their_pages] = ours[:, our_pages]
        before = here.launches()
        assert here.move(direction, our_pages, their_pages)
        assert before is None or here.launches() == before + 1
        assert (here.contents() == ours.tobytes()) and (there.contents() == theirs.tobytes())

    there.deregister()
    assert here.outcome("move", "write", numpy.arange(PAGES), numpy.arange(PAGES)) in (
        False,
        "nixlBackendError",
    )
    assert there.contents() == theirs.tobytes()

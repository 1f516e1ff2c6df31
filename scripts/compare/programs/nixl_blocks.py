"""Time NIXL reading scattered blocks from another process, and print the median as JSON.

Usage: nixl_blocks.py host|cuda COUNT BYTES SECONDS

The blocks are drawn anew each time, as `memferry bench` draws them, but preparing the request is not timed.
Neither process is pinned.
"""

import importlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import nixl_cu13 as nixl
import numpy

POOL_BYTES = 1 << 30
WORD = 8


class Side:
    """An agent with a registered pool, whose words count up from `first`."""

    def __init__(self, name: str, memory: str, first: int) -> None:
        self.arrays: Any = importlib.import_module("cupy" if memory == "cuda" else "numpy")
        self.pool = self.arrays.arange(first, first + POOL_BYTES // WORD, dtype="int64")
        if memory == "cuda":
            self.arrays.cuda.Device().synchronize()
            self.kind, self.address = "VRAM", self.pool.data.ptr
        else:
            self.kind, self.address = "DRAM", self.pool.ctypes.data
        self.agent = nixl.nixl_agent(
            name, nixl.nixl_agent_config(enable_prog_thread=name == "owner", backends=[])
        )
        # Detecting a peer's failure, as it does by default, would keep its messages off shared memory.
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        self.agent.register_memory([(self.address, POOL_BYTES, 0, "")], self.kind)

    def blocks(self, address: int, ids: Any, size: int) -> Any:
        table = numpy.zeros((len(ids), 3), dtype="uint64")
        table[:, 0], table[:, 1] = address + ids * size, size
        return self.agent.get_xfer_descs(table, self.kind)


def own(pipe: Connection, memory: str) -> None:
    side = Side("owner", memory, 0)
    pipe.send((side.agent.get_agent_metadata(), side.address))
    pipe.poll(None)
    os._exit(0)


def read(pipe: Connection, memory: str, count: int, size: int, seconds: float) -> dict[str, object]:
    side, random = Side("reader", memory, POOL_BYTES), numpy.random.default_rng()
    metadata, their_address = pipe.recv()
    owner = side.agent.add_remote_agent(metadata)
    samples: list[float] = []
    # The first also connects.
    while len(samples) < 4 or sum(samples[1:]) < seconds:
        ours, theirs = (random.choice(POOL_BYTES // size, count, replace=False) for _ in range(2))
        local, remote = side.blocks(side.address, ours, size), side.blocks(their_address, theirs, size)
        request = side.agent.initialize_xfer("READ", local, remote, owner)
        start = time.perf_counter()
        state = side.agent.transfer(request)
        while state == "PROC":
            state = side.agent.check_xfer_state(request)
        samples.append(time.perf_counter() - start)
        if state != "DONE":
            sys.exit("the read failed")
        side.agent.release_xfer_handle(request)
    words, arrays = size // WORD, side.arrays
    arrived = side.pool.reshape(-1, words)[arrays.asarray(ours)]
    expected = arrays.asarray(theirs)[:, None] * words + arrays.arange(words)
    return {"median_us": statistics.median(samples[1:]) * 1e6, "verified": bool((arrived == expected).all())}


def main() -> None:
    memory, count, size, seconds = sys.argv[1:]
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    spawn.Process(target=own, args=(theirs, memory), daemon=True).start()
    theirs.close()
    print(json.dumps(read(pipe, memory, int(count), int(size), float(seconds))), flush=True)
    # NIXL can crash as the interpreter shuts down.
    os._exit(0)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Time scattered blocks and a state_dict from Python, between two processes on one GPU, and check their bytes.

Blocks are timed as `memferry bench` times them: from handing over the ids, which differ from the last ones, to
completion. They are drawn ahead, as `torch.randperm` would take longer than the transfer and leave the caches cold.
"""

import argparse
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import memferry
import torch

POOL_BYTES = 1 << 30
# How many blocks, of what size, in how many tensors.
BLOCKS = [(16384, 32768, 1), (16384, 32768, 32), (16384, 4096, 1), (168000, 576, 1)]
# How many tensors, of what size.
STATE_DICTS = [(20000, 64 << 10), (20000, 256 << 10), (20000, 1 << 20)]


def tensors(count: int, size: int, seed: int) -> list[Any]:
    generator = torch.Generator("cuda").manual_seed(seed)
    return [
        torch.empty(size, dtype=torch.uint8, device="cuda").random_(generator=generator) for _ in range(count)
    ]


def owner(pipe: Connection) -> None:
    with memferry.Worker() as worker:
        pipe.send(worker.address())
        for count, size, is_named in iter(pipe.recv, None):
            ours = tensors(count, size, 1)
            shared: Any = memferry.StateDict(worker, named(ours)) if is_named else worker.register_all(ours)
            torch.cuda.synchronize()
            pipe.send(shared.key())
            pipe.recv()
            (shared.region if is_named else shared).revoke().wait()
            del shared, ours
            torch.cuda.empty_cache()
            pipe.send(None)


def named(values: list[Any]) -> dict[str, Any]:
    return {f"layers.{index}.weight": tensor for index, tensor in enumerate(values)}


def median_seconds(repetition: Callable[[], float]) -> float:
    times, start = [repetition() for _ in range(6)], time.perf_counter()
    while time.perf_counter() - start < 0.5:
        times.append(repetition())
    return statistics.median(times[1:])


def seconds_to_get(peer: memferry.Endpoint, make_batch: Callable[[], memferry.Batch]) -> float:
    start = time.perf_counter()
    peer.get(make_batch()).wait()
    return time.perf_counter() - start


def time_blocks(
    worker: memferry.Worker, peer: memferry.Endpoint, key: bytes, case: tuple[int, int, int]
) -> float:
    count, size, parts = case
    pools, theirs, slots = tensors(parts, POOL_BYTES // parts, 2), peer.open(key), POOL_BYTES // parts // size
    region = worker.register_all(pools)
    ids: list[Any] = []
    views = [(region.view(part=part), theirs.view(part=part)) for part in range(parts)]

    def make_batch() -> memferry.Batch:
        batch = memferry.Batch()
        for here, there in views:
            batch.blocks(here, ids[0], there, ids[1], size)
        return batch

    # As in a paged cache, every layer uses the same pages.
    draws = itertools.cycle(
        [[torch.randperm(slots)[: count // parts].clone().numpy() for _ in range(2)] for _ in range(16)]
    )

    def repetition() -> float:
        ids[:] = next(draws)
        return seconds_to_get(peer, make_batch)

    seconds = median_seconds(repetition)
    for pool, original in zip(pools, tensors(parts, POOL_BYTES // parts, 1), strict=True):
        here, there = (tensor[: slots * size].view(slots, size) for tensor in (pool, original))
        assert torch.equal(here[ids[0]], there[ids[1]]), "some bytes arrived wrong"
    return seconds


def time_state_dict(
    worker: memferry.Worker, peer: memferry.Endpoint, key: bytes, case: tuple[int, int]
) -> float:
    ours = tensors(*case, 2)
    batch = memferry.StateDict(worker, named(ours)).batch(peer, key)
    seconds = median_seconds(lambda: seconds_to_get(peer, lambda: batch))
    generator = torch.Generator("cuda").manual_seed(1)
    right = [(tensor == torch.empty_like(tensor).random_(generator=generator)).all() for tensor in ours]
    assert torch.stack(right).all(), "some bytes arrived wrong"
    return seconds


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    process = spawn.Process(target=owner, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    with memferry.Worker(strict=True) as worker:
        peer = worker.connect(pipe.recv())

        def measure(
            name: str, size: int, order: tuple[int, int, bool], timer: Callable[..., float], case: object
        ) -> None:
            pipe.send(order)
            seconds = timer(worker, peer, pipe.recv(), case)
            print(f"{name:<48}{seconds * 1e6:10.1f} us {size / seconds / 1e9:8.1f} GB/s", flush=True)
            pipe.send(None)
            pipe.recv()
            torch.cuda.empty_cache()

        for count, size, parts in BLOCKS:
            name = f"{count} x {size} B in {parts} tensors"
            measure(
                name, count * size, (parts, POOL_BYTES // parts, False), time_blocks, (count, size, parts)
            )
        for count, size in [(1, POOL_BYTES), *STATE_DICTS]:
            measure(
                f"a state_dict of {count} x {size} B",
                count * size,
                (count, size, True),
                time_state_dict,
                (count, size),
            )
    pipe.send(None)
    process.join()


if __name__ == "__main__":
    main()

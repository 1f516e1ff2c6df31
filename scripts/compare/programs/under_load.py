"""Time transfers on one GPU, first idle and then while both processes multiply matrices, and print JSON.

The products have a stream of their own, and the transfers follow no stream.
"""

import collections
import contextlib
import itertools
import json
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import memferry
import torch

SLOTS, BLOCKS, BLOCK_BYTES, MESSAGE_BYTES = 32768, 16384, 32768, 4096
ORDER = 8192
QUEUED_PRODUCTS = 8
SECONDS = 1.0
ECHO, START_PRODUCTS, STOP = range(3)


def random_bytes(shape: tuple[int, ...], seed: int) -> Any:
    generator = torch.Generator("cuda").manual_seed(seed)
    tensor = torch.empty(shape, dtype=torch.uint8, device="cuda").random_(generator=generator)
    torch.cuda.synchronize()
    return tensor


@contextlib.contextmanager
def multiplying(finished: Any, side: int) -> Iterator[None]:
    """Keeps the GPU busy, and counts the products in `finished[side]`."""
    stop = threading.Event()

    def multiply() -> None:
        stream, queued = torch.cuda.Stream(), collections.deque[Any]()
        with torch.cuda.stream(stream):
            a, b, product = torch.randn(3, ORDER, ORDER, dtype=torch.bfloat16, device="cuda")
            while not stop.is_set():
                torch.mm(a, b, out=product)
                queued.append(stream.record_event())
                if len(queued) > QUEUED_PRODUCTS:
                    queued.popleft().synchronize()
                    finished[side] += 1
        stream.synchronize()

    thread = threading.Thread(target=multiply)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def follow(pipe: Connection, finished: Any) -> None:
    pool, message = random_bytes((SLOTS, BLOCK_BYTES), 1), random_bytes((MESSAGE_BYTES,), 2)
    with memferry.Worker() as worker, contextlib.ExitStack() as load:
        region = worker.register(pool, "read")
        pipe.send((worker.address(), region.key()))
        while (got := worker.recv(message, tag=None, stream=None).wait()).tag != STOP:
            if got.tag == START_PRODUCTS:
                load.enter_context(multiplying(finished, 1))
            else:
                got.peer.send(message, ECHO, stream=None).wait()


class Leader:
    def __init__(self, worker: memferry.Worker, pipe: Connection, finished: Any) -> None:
        self.pool, self.original = (random_bytes((SLOTS, BLOCK_BYTES), seed) for seed in (3, 1))
        self.ping, self.pong = (random_bytes((MESSAGE_BYTES,), seed) for seed in (4, 5))
        address, key = pipe.recv()
        self.worker, self.peer, self.finished = worker, worker.connect(address), finished
        self.ours, self.theirs = worker.register(self.pool), self.peer.open(key)
        # Drawn ahead, as that takes longer than a transfer.
        draws = [[torch.randperm(SLOTS)[:BLOCKS].numpy() for _ in range(2)] for _ in range(16)]
        self.draws, self.ids = itertools.cycle(draws), draws[0]
        self.verified = True

    def get(self) -> None:
        self.ids = next(self.draws)
        batch = memferry.Batch().blocks(self.ours, self.ids[0], self.theirs, self.ids[1], BLOCK_BYTES)
        self.peer.get(batch, stream=None).wait()

    def round_trip(self) -> None:
        self.peer.send(self.ping, ECHO, stream=None).wait()
        self.worker.recv(self.pong, ECHO, peer=self.peer, stream=None).wait()

    def repeat(self, work: Callable[[], None]) -> tuple[float, float | None]:
        """The median time of `work`, and how long the two processes took for 10^12 operations meanwhile."""
        work()
        before, times = sum(self.finished), [time.perf_counter()]
        while times[-1] - times[0] < SECONDS:
            work()
            times.append(time.perf_counter())
        teraflop = (sum(self.finished) - before) * 2 * ORDER**3 / 1e12
        median = statistics.median(end - start for start, end in itertools.pairwise(times))
        return median * 1e6, (times[-1] - times[0]) * 1e6 / teraflop if teraflop else None

    def transfers(self, phase: str) -> dict[str, float | None]:
        self.pool.zero_()
        self.pong.zero_()
        torch.cuda.current_stream().synchronize()
        get, during_get = self.repeat(self.get)
        round_trip, during_latency = self.repeat(self.round_trip)
        self.verified &= torch.equal(self.pool[self.ids[0]], self.original[self.ids[1]])
        self.verified &= torch.equal(self.pong, self.ping)
        return {
            f"{phase}_get_us": get,
            f"{phase}_latency_us": round_trip / 2,
            "teraflop_during_get_us": during_get,
            "teraflop_during_latency_us": during_latency,
        }

    def measure(self) -> dict[str, object]:
        figures = self.transfers("idle")
        self.peer.send(self.ping, START_PRODUCTS, stream=None).wait()
        with multiplying(self.finished, 0):
            deadline = time.monotonic() + 20
            while min(self.finished) < 50:
                if time.monotonic() > deadline:
                    raise TimeoutError("the products did not start")
                time.sleep(0.01)
            figures["teraflop_us"] = self.repeat(lambda: time.sleep(0.1))[1]
            figures |= self.transfers("loaded")
        self.peer.send(self.ping, STOP, stream=None).wait()
        return {**figures, "verified": self.verified}


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    (pipe, theirs), finished = spawn.Pipe(), spawn.RawArray("q", 2)
    follower = spawn.Process(target=follow, args=(theirs, finished), daemon=True)
    follower.start()
    theirs.close()
    with memferry.Worker(strict=True) as worker:
        print(json.dumps(Leader(worker, pipe, finished).measure()), flush=True)
        follower.join(10)


if __name__ == "__main__":
    main()

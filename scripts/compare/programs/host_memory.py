"""Time copies between a GPU and host memory, and within host memory, each beside its reference.

Usage: host_memory.py [SECTION...]   (by default, all of them)

  own       a GPU and the same process's pinned memory, against a bare kernel
  duplex    both directions at once, against two contiguous cudaMemcpy
  peer      a GPU and a peer's pinned memory, heap, and heap with pin=True, against the bare kernel
  products  bf16 matrix products beside a running copy, against the products alone
  message   64 MiB from a GPU to a peer's heap and pinned memory, against cudaMemcpy to pinned memory
  heap      a peer's heap and ours, against NumPy's a[i] = b[j] in one process
  pieces    the same, for 32 MiB in small pieces of arrays that NumPy allocated

The last two need only NumPy. The others need a GPU, PyTorch and CuPy. memferry and the reference take turns, and above
a ratio of 1 memferry is faster. Its times include building the batch, unless a row says that it is kept. The exit status
is 1 if a section failed or a byte was wrong.
"""

import collections
import functools
import importlib
import itertools
import mmap
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import memferry
import numpy
from blocks import (
    KIB,
    MIB,
    MIN_TURNS,
    POOL_BYTES,
    TIMEOUT,
    WORD,
    Blocks,
    Work,
    rows_of,
    take_turns,
)

MESSAGE_BYTES = 64 * MIB
GPU_SECTIONS, HOST_SECTIONS = ["own", "duplex", "peer", "products", "message"], ["heap", "pieces"]
# Tags.
PAYLOAD, STOP = 1, 2
CUDA_MEMCPY_DEFAULT = 4
GATHER = r"""
extern "C" __global__ void gather(const uint4 *from, uint4 *to, const long *src, const long *dst, long count, long words) {
  for (long i = blockIdx.x * (long)blockDim.x + threadIdx.x; i < count * words; i += (long)gridDim.x * blockDim.x)
    to[dst[i / words] * words + i % words] = from[src[i / words] * words + i % words];
}"""


class Pool:
    """Memory of one kind. With `torch`, the GPU fills and checks it, which is quicker."""

    def __init__(self, kind: str, torch: Any) -> None:
        self.torch, count = torch, POOL_BYTES[kind] // WORD
        self.words: Any
        if kind == "gpu":
            self.words = torch.empty(count, dtype=torch.int64, device="cuda")
        elif kind == "pinned":
            self.words = torch.empty(count, dtype=torch.int64, pin_memory=True).numpy()
        elif kind == "heap":
            # As from malloc or PyTorch. NumPy would ask for huge pages.
            self.words = numpy.frombuffer(mmap.mmap(-1, count * WORD, flags=mmap.MAP_PRIVATE), "int64")
        else:
            self.words = numpy.empty(count, "int64")
        self.address: int = self.words.data_ptr() if kind == "gpu" else self.words.ctypes.data
        self.fill(0)

    def fill(self, first: int) -> None:
        """Makes the words count up from `first`."""
        if torch := self.torch:
            torch.as_tensor(self.words).copy_(torch.arange(len(self.words), device="cuda").add_(first))
            torch.cuda.synchronize()
            return
        ramp = numpy.arange(MIB // WORD)
        for index, row in enumerate(rows_of(self.words, MIB)):
            numpy.add(ramp, first + index * len(ramp), out=row)

    def holds(self, first: int, blocks: Blocks) -> bool:
        """Whether these blocks have arrived from a pool that was filled from `first`."""
        width = blocks.size // WORD
        arrays = [self.words, blocks.sources * width + first, blocks.destinations, numpy.arange(width)]
        if self.torch:
            arrays = [self.torch.as_tensor(array).cuda() for array in arrays]
        words, starts, destinations, ramp = arrays
        return bool((rows_of(words, blocks.size)[destinations] == starts[:, None] + ramp).all())


class Side:
    """One process's worker and pools."""

    def __init__(self, on_gpu: bool) -> None:
        self.torch: Any = importlib.import_module("torch") if on_gpu else None
        self.worker = memferry.Worker()
        self.pools: dict[str, Pool] = {}
        self.regions: dict[str, memferry.Region] = {}

    def pool(self, kind: str) -> Pool:
        if kind not in self.pools:
            self.pools[kind] = Pool(kind, self.torch)
        return self.pools[kind]

    def region(self, kind: str) -> memferry.Region:
        if kind not in self.regions:
            self.regions[kind] = self.worker.register(self.pool(kind).words)
        return self.regions[kind]

    def address(self) -> bytes:
        return self.worker.address()

    def register(self, kind: str, pin: bool) -> bytes:
        self.revoke(kind)
        self.regions[kind] = self.worker.register(self.pool(kind).words, pin=pin)
        return self.regions[kind].key()

    def revoke(self, kind: str) -> None:
        if region := self.regions.pop(kind, None):
            region.revoke().wait(TIMEOUT)

    def fill(self, kind: str, first: int) -> None:
        self.pool(kind).fill(first)

    def holds(self, kind: str, first: int, *blocks: Any) -> bool:
        return self.pool(kind).holds(first, Blocks(*blocks))

    def receive_until_stopped(self, kind: str) -> None:
        buffer = self.pool(kind).words[: MESSAGE_BYTES // WORD]
        while self.worker.recv(buffer, tag=None).wait(TIMEOUT).tag != STOP:
            pass


def serve(pipe: Connection, on_gpu: bool) -> None:
    side = Side(on_gpu)
    for method, arguments in iter(pipe.recv, None):
        try:
            pipe.send(getattr(side, method)(*arguments))
        except Exception:  # noqa: BLE001 (the other process raises it)
            pipe.send(RuntimeError(f"in the peer: {traceback.format_exc()}"))
    side.worker.close()


class Peer:
    """A second process, which runs the methods of its `Side` when asked."""

    def __init__(self, on_gpu: bool) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(target=serve, args=(theirs, on_gpu), daemon=True)
        self.process.start()
        theirs.close()
        self.unanswered = 0

    def tell(self, method: str, *arguments: object) -> None:
        self.pipe.send((method, arguments))
        self.unanswered += 1

    def ask(self, method: str, *arguments: object) -> Any:
        self.tell(method, *arguments)
        while self.unanswered:
            if not self.pipe.poll(2 * TIMEOUT):
                raise TimeoutError(f"the peer did not get through {method}")
            self.unanswered -= 1
            if isinstance(answer := self.pipe.recv(), Exception):
                raise answer
        return answer

    def stop(self) -> None:
        if self.process.is_alive():
            self.pipe.send(None)
            self.process.join(5)


class References:
    """What a GPU does without memferry."""

    def __init__(self) -> None:
        self.cupy: Any = importlib.import_module("cupy")
        self.gather = self.cupy.RawKernel(GATHER, "gather")
        self.streams = [self.cupy.cuda.Stream(non_blocking=True) for _ in range(2)]

    def kernel(self, source: Pool, destination: Pool, blocks: Blocks) -> Work:
        ids = [self.cupy.asarray(array) for array in (blocks.sources, blocks.destinations)]
        self.cupy.cuda.Device().synchronize()
        numbers = source.address, destination.address, len(blocks.sources), blocks.size // 16
        origin, target, count, words = map(numpy.int64, numbers)

        def launch() -> None:
            self.gather((528,), (1024,), (origin, target, *ids, count, words), stream=self.streams[0])
            self.streams[0].synchronize()

        return launch

    def memcpy(self, length: int, *pairs: tuple[int, int]) -> None:
        """Copies from the first address of each pair to the second, all at once."""
        for (source, destination), stream in zip(pairs, self.streams, strict=False):
            self.cupy.cuda.runtime.memcpyAsync(destination, source, length, CUDA_MEMCPY_DEFAULT, stream.ptr)
        for stream in self.streams[: len(pairs)]:
            stream.synchronize()


class Products:
    """A graph of matrix products that keeps an H100 busy for about 0.2 s."""

    def __init__(self, torch: Any, order: int) -> None:
        self.torch, self.stream, self.graph = torch, torch.cuda.Stream(), torch.cuda.CUDAGraph()
        count = 128 * (8192 // order) ** 3
        self.teraflop = count * 2 * order**3 / 1e12
        with torch.cuda.stream(self.stream):
            self.matrices = a, b, product = torch.randn(3, order, order, dtype=torch.bfloat16, device="cuda")
            torch.mm(a, b, out=product)
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                for _ in range(count):
                    torch.mm(a, b, out=product)
        self.run()

    def run(self, copy: Callable[[], memferry.Request[memferry.Done]] | None = None) -> tuple[float, float]:
        """Returns the TFLOP/s, and the copies a second that finished meanwhile. Two are always in flight."""
        begin, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
        in_flight = collections.deque([copy(), copy()] if copy else [])
        start, copies = time.perf_counter(), 0
        with self.torch.cuda.stream(self.stream):
            begin.record()
            self.graph.replay()
            end.record()
        while copy and not end.query():
            in_flight.popleft().wait(TIMEOUT)
            in_flight.append(copy())
            copies += 1
        rate = copies / (time.perf_counter() - start)
        end.synchronize()
        for request in in_flight:
            request.wait(TIMEOUT)
        return self.teraflop * 1e3 / begin.elapsed_time(end), rate


class Sections:
    def __init__(self, on_gpu: bool) -> None:
        self.other = Peer(on_gpu)
        if on_gpu:
            self.other.tell("fill", "pinned", 0)
        self.side = Side(on_gpu)
        # Each check starts from words that no pool has held before.
        self.firsts = itertools.count(1 << 32, 1 << 32)
        self.all_right = True

    @functools.cached_property
    def endpoint(self) -> memferry.Endpoint:
        return self.side.worker.connect(self.other.ask("address"))

    @functools.cached_property
    def references(self) -> References:
        return References()

    def report(self, name: str, figures: str, path: str, is_right: bool) -> None:
        self.all_right &= is_right
        print(f"{name:<50} {figures}  {path}{'' if is_right else '  WRONG BYTES'}", flush=True)

    def report_rates(
        self, name: str, total: int, times: list[float], reference: str, path: str, is_right: bool
    ) -> None:
        ours, theirs = (total / seconds / 1e9 for seconds in times)
        figures = f"{ours:6.2f} GB/s  {ours / theirs:5.2f} of {reference} ({theirs:.2f})"
        self.report(name, figures, path, is_right)

    def own_batch(self, source: str, destination: str, blocks: Blocks) -> memferry.Batch:
        origin, target = self.side.region(source), self.side.region(destination)
        return memferry.Batch().blocks(origin, blocks.sources, target, blocks.destinations, blocks.size)

    def copy(self, source: str, destination: str, blocks: Blocks) -> memferry.Request[memferry.Done]:
        return self.side.worker.copy(self.own_batch(source, destination, blocks))

    def checked_copy(self, source: str, destination: str, blocks: Blocks) -> tuple[str, bool]:
        self.side.fill(source, first := next(self.firsts))
        path = self.copy(source, destination, blocks).wait(TIMEOUT).path
        return path, self.side.pool(destination).holds(first, blocks)

    def own_row(self, source: str, destination: str, blocks: Blocks, keeps_batch: bool = False) -> None:
        kernel = self.references.kernel(self.side.pool(source), self.side.pool(destination), blocks)
        build = functools.partial(self.own_batch, source, destination, blocks)
        batch = functools.cache(build) if keeps_batch else build
        times = take_turns(lambda: self.side.worker.copy(batch()).wait(TIMEOUT), kernel)
        outcome = self.checked_copy(source, destination, blocks)
        name = f"own {source}->{destination} {blocks}{', batch kept' if keeps_batch else ''}"
        self.report_rates(name, blocks.total, times, "kernel", *outcome)

    def own(self) -> None:
        for source, destination in [("gpu", "pinned"), ("pinned", "gpu")]:
            for size in [576, 4 * KIB, 8 * KIB, 32 * KIB, 64 * KIB, 256 * KIB, 2 * MIB]:
                self.own_row(source, destination, Blocks.draw(size))
            self.own_row(source, destination, Blocks.draw(576), keeps_batch=True)

    def duplex_row(self, size: int) -> None:
        gpu, pinned, count = self.side.pool("gpu"), self.side.pool("pinned"), 256 * MIB // size
        _, on_gpu, on_host = Blocks.draw(size, 2 * count)
        out, back = (
            Blocks(size, on_gpu[:count], on_host[:count]),
            Blocks(size, on_host[count:], on_gpu[count:]),
        )
        pairs = (gpu.address, pinned.address), (pinned.address + out.total, gpu.address + out.total)

        def both() -> str:
            requests = self.copy("gpu", "pinned", out), self.copy("pinned", "gpu", back)
            return "+".join({request.wait(TIMEOUT).path for request in requests})

        times = take_turns(both, lambda: self.references.memcpy(out.total, *pairs))
        gpu.fill(gpu_first := next(self.firsts))
        pinned.fill(pinned_first := next(self.firsts))
        path, is_right = both(), pinned.holds(gpu_first, out) and gpu.holds(pinned_first, back)
        self.report_rates(f"duplex 2 x {out}", 2 * out.total, times, "cudaMemcpy", path, is_right)

    def duplex(self) -> None:
        for size in [8 * KIB, 32 * KIB, 2 * MIB]:
            self.duplex_row(size)

    def peer_rows(
        self,
        section: str,
        near: str,
        far: str,
        draws: list[Blocks],
        reference: tuple[str, Callable[[bool, Blocks], Work]],
        pin: bool = False,
    ) -> None:
        """Gets and puts between our pool `near` and the peer's pool `far`. The reference is told which it is."""
        ours, theirs = self.side.region(near), self.endpoint.open(self.other.ask("register", far, pin))

        def move(is_get: bool, blocks: Blocks) -> str:
            size, sources, destinations = blocks
            our_ids, their_ids = (destinations, sources) if is_get else (sources, destinations)
            batch = memferry.Batch().blocks(ours, our_ids, theirs, their_ids, size)
            return (self.endpoint.get(batch) if is_get else self.endpoint.put(batch)).wait(TIMEOUT).path

        for blocks, is_get in itertools.product(draws, [True, False]):
            times = take_turns(functools.partial(move, is_get, blocks), reference[1](is_get, blocks))
            first, their_name = next(self.firsts), f"{far}+pin" if pin else far
            if is_get:
                self.other.ask("fill", far, first)
                path, is_right = move(is_get, blocks), self.side.holds(near, first, *blocks)
            else:
                self.side.fill(near, first)
                path, is_right = move(is_get, blocks), self.other.ask("holds", far, first, *blocks)
            way = f"get {their_name}->{near}" if is_get else f"put {near}->{their_name}"
            self.report_rates(f"{section} {way} {blocks}", blocks.total, times, reference[0], path, is_right)
        self.other.ask("revoke", far)

    def peer(self) -> None:
        gpu, pinned = self.side.pool("gpu"), self.side.pool("pinned")

        def kernel(is_get: bool, blocks: Blocks) -> Work:
            source, destination = (pinned, gpu) if is_get else (gpu, pinned)
            return self.references.kernel(source, destination, blocks)

        draws = [Blocks.draw(8 * KIB), Blocks.draw(32 * KIB)]
        for far, pin in [("pinned", False), ("heap", False), ("heap", True)]:
            self.peer_rows("peer", "gpu", far, draws, ("kernel", kernel), pin)

    def products(self) -> None:
        ways = [("gpu", "pinned"), ("pinned", "gpu")]
        for order in [8192, 4096]:
            products = Products(self.side.torch, order)
            for (source, destination), size in itertools.product(ways, [8 * KIB, 32 * KIB, 2 * MIB]):
                blocks = Blocks.draw(size)
                path, is_right = self.checked_copy(source, destination, blocks)
                batch = self.own_batch(source, destination, blocks)
                copy = functools.partial(self.side.worker.copy, batch, stream=None)
                # The first run after a pause has a cool GPU, and so a faster clock.
                products.run()
                turns = [(products.run()[0], *products.run(copy)) for _ in range(MIN_TURNS)]
                alone, beside, copies = map(statistics.median, zip(*turns, strict=True))
                figures = (
                    f"{copies * blocks.total / 1e9:6.2f} GB/s  {beside / alone:5.3f} of the products alone "
                    f"({alone:.0f} TFLOP/s)"
                )
                self.report(f"products {order} {source}->{destination} {blocks}", figures, path, is_right)

    def message_row(self, far: str) -> None:
        gpu, pinned = self.side.pool("gpu"), self.side.pool("pinned")
        gpu.fill(first := next(self.firsts))
        payload, endpoint = gpu.words[: MESSAGE_BYTES // WORD], self.endpoint
        self.other.tell("receive_until_stopped", far)
        try:
            times = take_turns(
                lambda: endpoint.send(payload, PAYLOAD).wait(TIMEOUT),
                lambda: self.references.memcpy(MESSAGE_BYTES, (gpu.address, pinned.address)),
            )
            path = endpoint.send(payload, PAYLOAD).wait(TIMEOUT).path
        finally:
            endpoint.send(b"", STOP).wait(TIMEOUT)
        only = numpy.zeros(1, "int64")
        is_right = self.other.ask("holds", far, first, MESSAGE_BYTES, only, only)
        self.report_rates(f"message gpu->{far} 64 MiB", MESSAGE_BYTES, times, "cudaMemcpy", path, is_right)

    def message(self) -> None:
        for far in ["heap", "pinned"]:
            self.message_row(far)

    def on_the_host(self, section: str, kind: str, draws: list[Blocks]) -> None:
        spare = Pool(kind, self.side.torch)

        def indexing(_is_get: bool, blocks: Blocks) -> Work:
            a, b = (rows_of(pool.words, blocks.size) for pool in (self.side.pool(kind), spare))
            return lambda: a.__setitem__(blocks.destinations, b[blocks.sources])

        self.peer_rows(section, kind, kind, draws, ("NumPy", indexing))

    def heap(self) -> None:
        self.on_the_host("heap", "heap", [Blocks.draw(4 * KIB), Blocks.draw(576)])

    def pieces(self) -> None:
        sizes = [128, 200, 576, 1152, 4 * KIB]
        self.on_the_host("pieces", "numpy", [Blocks.draw(size, 32 * MIB // size, "numpy") for size in sizes])


def main() -> None:
    names = sys.argv[1:] or GPU_SECTIONS + HOST_SECTIONS
    if not set(names) <= {*GPU_SECTIONS, *HOST_SECTIONS}:
        sys.exit(__doc__)
    start = time.perf_counter()
    sections = Sections(on_gpu=any(name in GPU_SECTIONS for name in names))
    torch = sections.side.torch
    print(
        f"{len(os.sched_getaffinity(0))} processors, {torch.cuda.get_device_name() if torch else 'no GPU used'}"
    )
    for name in names:
        try:
            getattr(sections, name)()
        except Exception:  # noqa: BLE001 (the other sections can still run)
            traceback.print_exc()
            sections.all_right = False
    sections.side.worker.close()
    sections.other.stop()
    print(f"{time.perf_counter() - start:.0f} s in all")
    sys.exit(0 if sections.all_right else 1)


if __name__ == "__main__":
    main()

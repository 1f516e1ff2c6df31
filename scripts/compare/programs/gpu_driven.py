"""Time the batches that a GPU drives, between two processes on one GPU, each beside its reference.

Usage: gpu_driven.py [SECTION...]   (by default, all of them)

  ids        a get whose ids are on the GPU, against PyTorch's index_select and index_copy_
  replays    a prepared get in a CUDA graph, against a graph of one bare kernel
  requests   a few blocks in each of 64 tensors, built anew each time, against the same two PyTorch calls
  checksums  a get with checksums, against one without, by CUDA IPC and over TCP

It needs PyTorch and CuPy. memferry and the reference take turns, and above a ratio of 1 memferry is faster. The exit
status is 1 if a byte was wrong.
"""

import multiprocessing.connection
import sys
from typing import Any

import cupy
import memferry
import numpy
import torch
from blocks import KIB, MIB, TIMEOUT, WORD, Blocks, Work, rows_of, take_turns

POOL_WORDS = 1024 * MIB // WORD
LAYERS = 64
SECTIONS = ["ids", "replays", "requests", "checksums"]
# Each warp copies one block at a time.
GATHER = r"""
extern "C" __global__ void gather(const uint4 *from, uint4 *to, const long *src, const long *dst, long count, long words) {
  for (long i = (blockIdx.x * (long)blockDim.x + threadIdx.x) / 32; i < count; i += gridDim.x * (long)blockDim.x / 32) {
    const uint4 *source = from + src[i] * words;
    uint4 *destination = to + dst[i] * words;
#pragma unroll 4
    for (long word = threadIdx.x % 32; word < words; word += 32) destination[word] = source[word];
  }
}"""


def own_the_source(pipe: multiprocessing.connection.Connection) -> None:
    source = torch.arange(POOL_WORDS, device="cuda")
    torch.cuda.synchronize()
    with memferry.Worker() as worker:
        whole, layers = worker.register(source, "read"), worker.register_all(source.view(LAYERS, -1), "read")
        # PyTorch sends the tensor by CUDA IPC, so the references read the same memory as memferry.
        pipe.send((worker.address(), whole.key(), layers.key(), source))
        pipe.recv()


def ids_on_gpu(blocks: Blocks) -> list[Any]:
    return [torch.as_tensor(ids, device="cuda") for ids in (blocks.destinations, blocks.sources)]


def replay_of(launch: Work) -> Work:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay


class Sections:
    def __init__(self, address: bytes, whole_key: bytes, layers_key: bytes, source: Any) -> None:
        self.address, self.whole_key, self.layers_key, self.source = address, whole_key, layers_key, source
        self.pool = torch.zeros_like(source)
        self.worker = memferry.Worker()
        self.peer = self.worker.connect(address)
        self.local, self.remote = self.worker.register(self.pool), self.peer.open(whole_key)
        self.all_right = True

    def compare(self, name: str, size: int, ours: Work, reference: Work) -> None:
        """Times both, and checks that they leave the same bytes."""
        self.pool.zero_()
        reference()
        expected = self.pool.clone()
        self.pool.zero_()
        ours()
        is_right = torch.equal(self.pool, expected) and bool(expected.any())
        self.all_right &= is_right
        seconds, reference_seconds = take_turns(ours, reference)
        print(
            f"{name:<50}{seconds * 1e6:9.1f} us {size / seconds / 1e9:7.1f} GB/s"
            f"   reference {reference_seconds * 1e6:9.1f} us   ratio {reference_seconds / seconds:.2f}"
            f"{'' if is_right else '   WRONG BYTES'}",
            flush=True,
        )

    def ids(self) -> None:
        self.ids_row(Blocks.draw(576))
        self.ids_row(Blocks.draw(4 * KIB))

    def ids_row(self, blocks: Blocks) -> None:
        ours, theirs = ids_on_gpu(blocks)
        pool, source = rows_of(self.pool, blocks.size), rows_of(self.source, blocks.size)

        def get() -> None:
            batch = memferry.Batch().blocks(self.local, ours, self.remote, theirs, blocks.size)
            self.peer.get(batch).wait(TIMEOUT)

        def by_hand() -> None:
            pool.index_copy_(0, ours, source.index_select(0, theirs))
            torch.cuda.synchronize()

        self.compare(f"ids on the GPU, {blocks}", blocks.total, get, by_hand)

    def replays(self) -> None:
        for blocks in [Blocks.draw(576), Blocks.draw(4 * KIB), Blocks.draw(4 * KIB, 2048)]:
            self.replay_row(blocks)

    def replay_row(self, blocks: Blocks) -> None:
        ours, theirs = ids_on_gpu(blocks)
        gather = cupy.RawKernel(GATHER, "gather")
        gather.compile()
        addresses = [tensor.data_ptr() for tensor in (self.source, self.pool, theirs, ours)]
        arguments = tuple(map(numpy.int64, [*addresses, len(ours), blocks.size // 16]))

        def bare_kernel() -> None:
            stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream())
            gather((1056,), (256,), arguments, stream=stream)

        with self.peer.prepare_get(self.local, ours, self.remote, theirs, blocks.size) as get:
            self.compare(f"replayed, {blocks}", blocks.total, replay_of(get.launch), replay_of(bare_kernel))
            get.check()

    def requests(self) -> None:
        size, count = 32 * KIB, 4
        local, remote = self.worker.register_all(self.pool.view(LAYERS, -1)), self.peer.open(self.layers_key)
        pool, source = (words.view(LAYERS, -1, size // WORD) for words in (self.pool, self.source))
        ours, theirs = (numpy.random.default_rng(seed).permutation(pool.shape[1])[:count] for seed in (1, 2))
        each_layer = [(local.view(part=part), remote.view(part=part)) for part in range(LAYERS)]
        all_layers = [(local.view(part="all"), remote.view(part="all"))]

        def get_of(views: list[Any]) -> Work:
            def get() -> None:
                batch = memferry.Batch()
                for near, far in views:
                    batch.blocks(near, ours, far, theirs, size)
                self.peer.get(batch).wait(TIMEOUT)

            return get

        def by_hand() -> None:
            near, far = (torch.as_tensor(ids).cuda() for ids in (ours, theirs))
            pool.index_copy_(1, near, source.index_select(1, far))
            torch.cuda.synchronize()

        for calls, views in [("a call for each", each_layer), ("one call", all_layers)]:
            name = f"{count} x 32 KiB in {LAYERS} tensors, {calls}"
            self.compare(name, LAYERS * count * size, get_of(views), by_hand)

    def checksums(self) -> None:
        self.checksums_row(self.worker)
        with memferry.Worker(transports="tcp") as worker:
            self.checksums_row(worker)

    def checksums_row(self, worker: memferry.Worker) -> None:
        blocks, peer = Blocks.draw(32 * KIB), worker.connect(self.address)
        local, remote = worker.register(self.pool), peer.open(self.whole_key)

        def get(checksums: bool | None = None) -> memferry.Done:
            batch = memferry.Batch().blocks(local, blocks.destinations, remote, blocks.sources, blocks.size)
            return peer.get(batch, checksums=checksums).wait(TIMEOUT)

        self.compare(f"checksums, {blocks}, by {get().path}", blocks.total, lambda: get(True), get)


def main() -> None:
    names = sys.argv[1:] or SECTIONS
    if not set(names) <= set(SECTIONS):
        sys.exit(__doc__)
    spawn = torch.multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    owner = spawn.Process(target=own_the_source, args=(theirs,), daemon=True)
    owner.start()
    theirs.close()
    print(torch.cuda.get_device_name())
    sections = Sections(*pipe.recv())
    for name in names:
        getattr(sections, name)()
    sections.worker.close()
    # The owner must outlive our view of its tensor.
    del sections.source
    pipe.send(None)
    owner.join()
    sys.exit(0 if sections.all_right else 1)


if __name__ == "__main__":
    main()

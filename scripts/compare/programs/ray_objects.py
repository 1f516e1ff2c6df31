"""Time an object of host tensors on its way from one Ray actor to another, and print the median as JSON.

Usage: ray_objects.py memferry|nixl COUNT BYTES

Each time runs from calling the source until the receiver has answered with a value from each tensor. Run it through
`scripts/stacks/check.py run`, which keeps Ray off the network.
"""

import importlib
import json
import statistics
import sys
import time
from typing import Any

import ray
import torch

ROUNDS = 12
# They start the workers, and connect.
WARM_UP = 2


class Actor:
    def fill(self, count: int, size: int) -> None:
        self.tensors = [torch.full((size // 4,), float(index)) for index in range(count)]

    def give(self) -> list[Any]:
        return self.tensors

    def sample(self, tensors: list[Any]) -> list[float]:
        return [tensor[-1].item() for tensor in tensors]

    def check(self, tensors: list[Any]) -> bool:
        return all(tensor.eq(index).all() for index, tensor in enumerate(tensors))

    def runs_on_memferry(self, transport: str) -> bool:
        return transport == "memferry" or sys.modules["nixl._api"].__name__.startswith("memferry")


def main() -> None:
    transport, count, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=1 << 28)
    if transport == "memferry":
        importlib.import_module("memferry.ray").register()
    source, receiver = (ray.remote(enable_tensor_transport=True)(Actor).remote() for _ in range(2))
    give = source.give.options(tensor_transport=transport)
    ray.get(source.fill.remote(count, size))
    seconds = []
    for _ in range(WARM_UP + ROUNDS):
        began = time.perf_counter()
        samples = ray.get(receiver.sample.remote(give.remote()))
        seconds.append(time.perf_counter() - began)
    answer = {
        "median_us": statistics.median(seconds[WARM_UP:]) * 1e6,
        "verified": samples == list(range(count)) and ray.get(receiver.check.remote(give.remote())),
        "on_memferry": ray.get(receiver.runs_on_memferry.remote(transport)),
    }
    ray.shutdown()
    print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()

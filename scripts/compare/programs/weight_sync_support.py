"""Processes, timing and reports for the sections of weight_sync.py."""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import memferry
import torch

TIMEOUT = 120
MIB = 1 << 20

Work = Callable[[], object]
# A worker's address, and the key of its weights.
Contact = tuple[bytes, bytes]


def _serve(pipe: Connection, factory: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    served = factory(*arguments)
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(served, method)(*arguments))


class Remote:
    """Calling a method of this calls that of `factory(*arguments)` in a process of its own."""

    def __init__(self, factory: Callable[..., object], *arguments: Any) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(target=_serve, args=(theirs, factory, arguments), daemon=True)
        self.process.start()
        theirs.close()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: everywhere([self], method, *arguments)[0]


def everywhere(remotes: list[Remote], method: str, *arguments: Any) -> list[Any]:
    for remote in remotes:
        remote.pipe.send((method, arguments))
    for remote in remotes:
        if not remote.pipe.poll(TIMEOUT):
            raise TimeoutError(f"a process did not return from {method}")
    return [remote.pipe.recv() for remote in remotes]


def require(is_right: object, what: str) -> None:
    if not is_right:
        raise AssertionError(f"wrong bytes: {what}")


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def noise(shape: tuple[int, ...], seed: int, device: str) -> Any:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)


def median_times(works: dict[str, Work], turns: int) -> dict[str, float]:
    """The works take turns, after two that are not counted."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(turns + 2):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[2:]) for name, values in times.items()}


def report(work: str, seconds: float, length: int, references: dict[str, float]) -> None:
    others = [
        f"{name} {value * 1e3:.3f} ms, ratio {value / seconds:.2f}" for name, value in references.items()
    ]
    print(f"{work}: {seconds * 1e3:.3f} ms, {length / seconds / 1e9:.2f} GB/s", *others, sep="; ", flush=True)


def connect(worker: memferry.Worker, contacts: list[Contact]) -> list[tuple[memferry.Endpoint, bytes]]:
    return [(worker.connect(address), key) for address, key in contacts]


def run_all(*plans: memferry.Plan) -> None:
    for run in [plan.run() for plan in plans]:
        run.wait(TIMEOUT)

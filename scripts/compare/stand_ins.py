"""The rows of the stand-ins for NIXL and Mooncake and of the Ray transport, beside the real libraries."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from contenders import LOOPBACK, NIXL_GPU_SETTINGS, NIXL_HOST_SETTINGS, PROGRAMS, UCX_SEGMENTS, checked
from processes import Command, Environment, Failure, run
from report import size_name
from rows import MICROSECONDS, Line, Probe, Row, bandwidth

KIB, MIB = 1 << 10, 1 << 20
STAND_INS = [sys.executable, "-m", "memferry", "run", "--as", "nixl,mooncake", "--"]
ISOLATED = [sys.executable, PROGRAMS.parents[1] / "stacks/check.py", "run"]
SECONDS = 0.3

REAL_SETTINGS: Mapping[tuple[str, str], Environment] = {
    ("nixl", "cuda"): NIXL_GPU_SETTINGS,
    ("nixl", "host"): NIXL_HOST_SETTINGS,
    ("mooncake", "cuda"): {"MC_INTRANODE_NVLINK": "1", "MC_TCP_BIND_ADDRESS": "127.0.0.1"},
}
RAY_CASES = [(1, 128 * MIB), (1000, 64 * KIB)]


def probe_of(command: Command, settings: Environment, on_memferry: bool) -> Probe:
    def probe() -> Mapping[str, Any]:
        answer = checked(run(command, LOOPBACK | dict(settings), timeout=240))
        if answer["on_memferry"] != on_memferry:
            raise Failure("it ran on the wrong library")
        return answer

    return probe


@dataclass(frozen=True)
class Blocks:
    """Scattered blocks that move in one request."""

    memory: str
    direction: str
    count: int
    size: int = 32 * KIB

    def __str__(self) -> str:
        return f"{self.memory} {self.direction} {self.count} x {size_name(self.size)}"

    def _command(self, api: str) -> list[object]:
        program = PROGRAMS / "stand_in_blocks.py"
        return [sys.executable, program, api, self.direction, self.memory, self.count, self.size, SECONDS]

    def ours(self, api: str) -> Probe:
        return probe_of([*STAND_INS, *self._command(api)], {}, on_memferry=True)

    def real(self, api: str) -> Probe:
        return probe_of(self._command(api), REAL_SETTINGS[api, self.memory], on_memferry=False)


def rows() -> Iterator[Row]:
    read, write = Blocks("cuda", "read", 16384), Blocks("cuda", "write", 16384)
    rate = bandwidth(read.count * read.size)
    ours = Line("make_prepped_xfer", read.ours("nixl"), least_ratio=0.9)
    yield Row(f"{read}, against our own API", rate, [ours], Line("memferry", read.ours("memferry")))
    for blocks in (read, write):
        ours = Line("make_prepped_xfer", blocks.ours("nixl"), least_ratio=100)
        yield Row(f"{blocks}, against NIXL", rate, [ours], Line("NIXL", blocks.real("nixl")))
    ours = Line("batch_transfer_sync_write", write.ours("mooncake"), least_ratio=50)
    yield Row(f"{write}, against Mooncake", rate, [ours], Line("Mooncake", write.real("mooncake")))

    for blocks in (Blocks("cuda", "read", 256), Blocks("host", "read", 256)):
        ours = Line("make_prepped_xfer and transfer", blocks.ours("nixl"), "post_us", least_ratio=1)
        yield Row(f"{blocks}, posting", MICROSECONDS, [ours], Line("NIXL", blocks.real("nixl"), "post_us"))

    for count, size in RAY_CASES:
        yield ray_row(count, size)


def ray_row(count: int, size: int) -> Row:
    def probe(launcher: Command, transport: str, settings: Environment, on_memferry: bool) -> Probe:
        program = [sys.executable, PROGRAMS / "ray_objects.py", transport, count, size]
        return probe_of([*ISOLATED, *launcher, *program], settings, on_memferry)

    ours = [
        Line("memferry.ray", probe([], "memferry", {}, True), least_ratio=2.5),
        Line("its nixl transport under --as nixl", probe(STAND_INS, "nixl", {}, True), least_ratio=1.5),
    ]
    stock = Line("its nixl transport", probe([], "nixl", UCX_SEGMENTS, False))
    return Row(f"ray, host {count} x {size_name(size)}", MICROSECONDS, ours, stock)

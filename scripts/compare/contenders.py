"""How each contender is run, and with which settings."""

import json
import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from processes import Command, Environment, Failure, Process, free_port, run
from rows import Probe

PROGRAMS = Path(__file__).resolve().parent / "programs"
LOOPBACK = {"UCX_NET_DEVICES": "lo", "MEMFERRY_NET_DEVICES": "lo"}
TCP_ONLY = "tcp,cuda_copy"
# Without this, UCX does not read by CUDA IPC on a card that has no NVLink.
UCX_SETTINGS = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
# Its default segments of 8 and 64 KiB make it several times slower.
UCX_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "4M", "UCX_TCP_RX_SEG_SIZE": "4M"}
# Staging in 16 pieces of 64 MiB on the GPU makes it half as fast again as its default.
UCX_MANAGED_SETTINGS = {
    "UCX_RNDV_FRAG_SIZE": "host:512K,cuda:64M",
    "UCX_RNDV_FRAG_MEM_TYPES": "cuda",
    "UCX_RNDV_FRAG_ALLOC_COUNT": "host:128,cuda:16",
}
# By default UCX spends 0.4 s patching libc as it loads, which would part neighbouring runs.
# Its protocols for host memory are the same either way.
QUICK_START = {"UCX_MEM_MMAP_HOOK_MODE": "reloc"}
NIXL_GPU_SETTINGS = UCX_SETTINGS | {"NIXL_UCX_SGL_ENABLE": "1"}
# Having the owner answer through shared memory is nearly three times as fast as a system call for each small block.
NIXL_HOST_SETTINGS = {"UCX_TLS": "^cma"}
# The name of each test in `ucx_perftest`, and how many operations make one iteration.
PERFTESTS = {
    "latency": ("tag_lat", 2),
    "stream": ("tag_bw", 1),
    "mapped put latency": ("ucp_put_lat", 2),
    "mapped put": ("ucp_put_bw", 1),
    "mapped get": ("ucp_get", 1),
    "mapped fetch-and-add": ("ucp_fadd", 1),
}


@dataclass(frozen=True)
class Work:
    # The tests whose names start with `mapped` run only under `ucx_perftest`, on memory that libucp allocates.
    test: Literal[
        "latency", "stream", "get", "mapped put latency", "mapped put", "mapped get", "mapped fetch-and-add"
    ]
    size: int
    memory: str = "host"
    count: int = 1
    over_tcp: bool = False
    process_vm_denied: bool = False
    cuda_initialised: bool = False
    unaligned: bool = False
    on_all_cpus: bool = False
    encrypted: bool = False

    def rough_us(self) -> float:
        """Enough to choose the length of a first run."""
        fixed, gb_per_s = {"host": (0.2, 8), "cuda": (5, 1000), "cuda-managed": (5, 400)}.get(
            self.memory, (5, 50)
        )
        fixed, gb_per_s = (5, 3) if self.over_tcp else (fixed, gb_per_s)
        turns = 20 if (self.test, self.memory) == ("latency", "cuda") else 1
        return turns * fixed + self.size / gb_per_s / 1e3


def checked(output: str) -> Mapping[str, Any]:
    """The line of JSON that `memferry bench` and our programs print."""
    lines = [line for line in output.splitlines() if line.startswith("{")]
    if not lines:
        raise Failure(f"there is no result in:\n{output}")
    answer: dict[str, Any] = json.loads(lines[-1])
    if answer.get("simulated"):
        raise Failure("the simulated driver has no speed")
    if not answer.get("verified"):
        raise Failure("some bytes arrived wrong")
    return answer


@dataclass(frozen=True)
class Contenders:
    memferry: Path
    peers: Path
    python_path: Path | None
    scratch: Path
    cpus: tuple[int, int]
    on_gpu: bool

    @property
    def seconds(self) -> float:
        """A hypervisor moves processors every few seconds, and latency changes fourfold when it does."""
        return 0.3 if self.on_gpu else 0.15

    @property
    def ucx_perftest(self) -> Path:
        return self.peers / "libucx/bin/ucx_perftest"

    def bench(self, work: Work) -> Probe:
        flags = [f"--size={work.size}", f"--memory={work.memory}", f"--seconds={self.seconds}", "--json"]
        flags += [] if work.on_all_cpus else [f"--cpus={self.cpus[0]},{self.cpus[1]}"]
        flags += [f"--count={work.count}"] if work.test == "get" else []
        flags += ["--offsets=1,3"] if work.unaligned else []
        flags += ["--link=tcp"] if work.over_tcp else []
        settings = LOOPBACK | ({"MEMFERRY_ENCRYPT": "yes"} if work.encrypted else {})
        # That is the default on one processor, but bench pins itself only after its worker has counted them.
        settings |= {} if work.on_all_cpus else {"MEMFERRY_IO_THREADS": "0"}
        return lambda: checked(
            run([*self._sandbox(work), self.memferry, "bench", work.test, *flags], settings)
        )

    def under_perftest(self, work: Work, hooks: bool = False) -> Probe:
        launcher = [self.memferry, "run", "--verbose", *(["--hooks"] if hooks else []), "--"]
        return self._perftest(work, launcher, {"MEMFERRY_TRANSPORTS": TCP_ONLY} if work.over_tcp else {})

    def ucx(self, work: Work) -> Probe:
        settings = UCX_SETTINGS | (UCX_MANAGED_SETTINGS if work.memory == "cuda-managed" else {})
        if work.over_tcp:
            settings |= UCX_SEGMENTS | {"UCX_TLS": "tcp" if work.memory == "host" else TCP_ONLY}
        return self._perftest(work, [], settings)

    def small_puts(self, count: int, on_memferry: bool) -> Probe:
        """The time is that of the sender's processors."""
        ucx = self.peers / "libucx"
        launcher = [self.memferry, "run", "--"] if on_memferry else []
        settings = LOOPBACK | QUICK_START | {"UCX_TLS": "tcp"} | prepended("LD_LIBRARY_PATH", ucx / "lib")
        flags = [f"-I{ucx}/include", f"-L{ucx}/lib", f"-Wl,-rpath-link,{ucx}/lib", "-lucp"]
        return lambda: checked(run([*launcher, self._built("small_puts.c", *flags), count], settings))

    def nixl(self, work: Work) -> Probe:
        arguments = [work.memory, work.count, work.size, self.seconds]
        settings = NIXL_HOST_SETTINGS if work.memory == "host" else NIXL_GPU_SETTINGS
        return self._python("nixl_blocks.py", arguments, self.peers, settings)

    def mooncake(self, work: Work, settings: Environment) -> Probe:
        """Mooncake must be among the peers, or in this Python."""
        arguments = ["mooncake", "read", work.memory, work.count, work.size, self.seconds]
        return self._python("stand_in_blocks.py", arguments, self.peers, settings)

    def long_link(self, test: str, size: int) -> Probe:
        def probe() -> Mapping[str, Any]:
            program = [sys.executable, PROGRAMS / "long_link.py", self._built("delay_line.c"), test, size]
            packages = prepended("PYTHONPATH", self.python_path) if self.python_path else {}
            return checked(run(["unshare", "--user", "--map-root-user", "--net", *program], packages))

        return probe

    def tcp_limit(self, sockets: int, size: int, zero_copy: bool = False) -> Probe:
        arguments = [sockets, size, *(["zerocopy"] if zero_copy else [])]
        return lambda: checked(run([self._built("tcp_limits.c", "-pthread"), *arguments]))

    def under_load(self) -> Probe:
        return self._python("under_load.py", [], self.python_path, {})

    def host_limit(self, test: Literal["line", "halves", "tcp"], size: int) -> Probe:
        return lambda: checked(run([self._built("host_limits.c"), test, size, self.seconds, *self.cpus]))

    def gpu_limit(self, test: Literal["gather", "copy", "to-host"], count: int, size: int) -> Probe:
        return lambda: checked(
            run([self._built("gpu_limits.cu"), test, count, size, self.seconds, self.cpus[0]])
        )

    def _perftest(self, work: Work, launcher: Command, settings: Environment) -> Probe:
        test, trips = PERFTESTS[work.test]
        us = work.rough_us()

        def probe() -> Mapping[str, Any]:
            nonlocal us
            port, iterations = free_port(), max(20, int(self.seconds * 1e6 / us / trips))
            command = [*self._sandbox(work), *launcher, self.ucx_perftest, "-p", port, "-f", "-v"]
            command += [
                "-t",
                test,
                "-s",
                work.size,
                "-m",
                work.memory,
                "-n",
                iterations,
                "-w",
                iterations // 10,
            ]
            environment = self._perftest_environment(work) | dict(settings)
            with Process([*command, "-c", self.cpus[1]], environment, 30) as server:
                server.wait_for_port(port)
                with Process([*command, "-c", self.cpus[0], "127.0.0.1"], environment, 30) as client:
                    output = client.wait(partner=server)
            final = re.search(r"^ *\d+((?:,[\d.]+){7})$", output, re.MULTILINE)
            if not final:
                raise Failure(f"there is no result in:\n{output}")
            if bool(launcher) != ("libucp is memferry" in output):
                raise Failure("ucx_perftest ran on the wrong libucp")
            _, _, latency, *_, rate = map(float, final[1][1:].split(","))
            # Whichever was printed with more digits.
            us = latency if latency > 30 else 1e6 / rate
            paths = [(int(sent), path) for path, sent in re.findall(r"by (\S+), (\d+) bytes sent", output)]
            return {"median_us": us, "path": max(paths, default=(0, ""))[1]}

        return probe

    def _perftest_environment(self, work: Work) -> dict[str, str]:
        environment = LOOPBACK | prepended("LD_LIBRARY_PATH", self.peers / "libucx/lib")
        if work.cuda_initialised or work.unaligned:
            shim = "unaligned_buffers.c" if work.unaligned else "initialise_cuda.c"
            environment |= prepended("LD_PRELOAD", self._built(shim, "-shared", "-fPIC", "-ldl"))
        return environment if self.on_gpu else environment | QUICK_START

    def _python(
        self, program: str, arguments: Command, packages: Path | None, settings: Environment
    ) -> Probe:
        environment = LOOPBACK | dict(settings) | (prepended("PYTHONPATH", packages) if packages else {})
        return lambda: checked(run([sys.executable, PROGRAMS / program, *arguments], environment, timeout=90))

    def _sandbox(self, work: Work) -> list[object]:
        return [self._built("deny_process_vm.c")] if work.process_vm_denied else []

    def _built(self, source: str, *flags: str) -> Path:
        built = self.scratch / Path(source).stem
        if not built.exists():
            nvcc = [shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc", "-arch=native", "-std=c++17"]
            compiler = nvcc if source.endswith(".cu") else ["cc"]
            run([*compiler, "-O2", PROGRAMS / source, "-o", built, *flags], timeout=120)
        return built


def prepended(variable: str, path: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [str(path.absolute()), os.environ.get(variable)]))}

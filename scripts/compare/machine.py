"""What this host has, and installing the peers on it."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import sys
from pathlib import Path

from processes import Failure, run

PEERS = ["libucx-cu13==1.22.0", "nixl-cu13==1.5.2"]


def install_peers(directory: Path) -> None:
    # Their own requirements would bring PyTorch, which NIXL does not need for plain arrays.
    wheels = PEERS if importlib.util.find_spec("numpy") else [*PEERS, "numpy"]
    stamp = directory / "installed"
    if not stamp.exists() or not set(wheels) <= set(stamp.read_text().split()):
        print(f"installing {', '.join(wheels)} in {directory}", file=sys.stderr)
        pip = [sys.executable, "-m", "pip", "install", "--upgrade", "--no-deps", "--only-binary=:all:"]
        run([*pip, "--target", directory, *wheels], timeout=900)
        stamp.write_text("\n".join(wheels))


def separate_cpus() -> tuple[int, int]:
    def core(cpu: int) -> str:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text() if siblings.exists() else str(cpu)

    first, *others = sorted(os.sched_getaffinity(0))
    if not others:
        raise Failure("the comparison needs two processors")
    return first, min(others, key=lambda cpu: core(cpu) == core(first))


def describe(memferry: Path, cpus: tuple[int, int], on_gpu: bool) -> dict[str, str]:
    if not memferry.exists():
        raise Failure(f"there is no {memferry}: run `cargo build --release`, or give --memferry")
    if not set(cpus) <= os.sched_getaffinity(0) or cpus[0] == cpus[1]:
        raise Failure(f"--cpus needs two of {sorted(os.sched_getaffinity(0))}")
    lines = [line for line in run([memferry, "info", "--json"]).splitlines() if line[:1] == "{"]
    if not lines:
        raise Failure(f"{memferry} is not the memferry command")
    info = json.loads(lines[0])
    description = {
        "memferry": info["version"],
        "peers": ", ".join(PEERS),
        "processor": processor(),
        "cpus": f"{cpus[0]},{cpus[1]}",
        "kernel": platform.release(),
    }
    if on_gpu:
        if not info["gpus"]:
            raise Failure(info["no_gpus"]["cause"])
        description["gpu"] = info["gpus"][0]["name"]
        if "simulated" in description["gpu"]:
            raise Failure("the simulated driver has no speed")
    return description | inherited_settings()


def describe_python() -> dict[str, str]:
    """For the rows that take memferry and its peers from this Python."""
    info = json.loads(run([sys.executable, "-m", "memferry", "info", "--json"]).splitlines()[-1])
    gpu = info["gpus"][0]["name"] if info["gpus"] else "none"
    if "simulated" in gpu:
        raise Failure("the simulated driver has no speed")
    installed = {f"{package.name}=={package.version}" for package in importlib.metadata.distributions()}
    description = {
        "memferry": info["version"],
        "peers": ", ".join(
            sorted(name for name in installed if name.startswith(("nixl", "mooncake", "ray=")))
        ),
        "processor": f"{processor()}, {len(os.sched_getaffinity(0))} cores",
        "kernel": platform.release(),
        "gpu": gpu,
    }
    return description | inherited_settings()


def processor() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()


def inherited_settings() -> dict[str, str]:
    """The contenders inherit these, so with any of them the figures are not those of the defaults."""
    names = [name for name in os.environ if name.startswith(("MEMFERRY_", "UCX_", "NIXL_", "MC_"))]
    return {name: os.environ[name] for name in names if name != "MEMFERRY_TOKEN"}

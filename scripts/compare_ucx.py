#!/usr/bin/env python3
"""Alternate `memferry bench` with `ucx_perftest` on the same two processors, and print medians and ratios.

Latency between two virtual processors changes severalfold with their placement, so only runs that
alternate can be compared. Each ratio is the median over pairs of neighbouring runs; below 1, memferry is faster.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    test: str
    size: int
    memory: str
    ucx_iterations: int
    link: str = "shm"


CASES = {
    "host": [
        Case("latency", 8, "host", 1_000_000),
        Case("stream", 8, "host", 5_000_000),
        Case("stream", 1 << 20, "host", 4000),
    ],
    "cuda": [Case("stream", 256 << 20, "cuda", 3000), Case("stream", 64 << 20, "cuda-managed", 1000)],
    "tcp-host": [
        Case("latency", 8, "host", 50_000, "tcp"),
        Case("stream", 8, "host", 100_000, "tcp"),
        Case("stream", 64 << 20, "host", 60, "tcp"),
    ],
    "tcp-cuda": [Case("stream", 64 << 20, "cuda", 60, "tcp")],
}
UCX_SETTINGS = {
    "UCX_NET_DEVICES": "lo",
    # Without this, UCX does not read by CUDA IPC on a card that has no NVLink.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
}
# Staging in 16 pieces of 64 MiB on the GPU makes it half as fast again as its default.
UCX_MANAGED_SETTINGS = {
    "UCX_RNDV_FRAG_SIZE": "host:512K,cuda:64M",
    "UCX_RNDV_FRAG_MEM_TYPES": "cuda",
    "UCX_RNDV_FRAG_ALLOC_COUNT": "host:128,cuda:16",
}
# Its default segments of 8 and 64 KiB make it several times slower.
UCX_TCP_SETTINGS = {"UCX_TLS": "tcp,cuda_copy", "UCX_TCP_TX_SEG_SIZE": "4M", "UCX_TCP_RX_SEG_SIZE": "4M"}


def memferry_us(program: str, case: Case, cpus: list[str]) -> float:
    command = [program, "bench", case.test, f"--size={case.size}", f"--memory={case.memory}"]
    command += [f"--link={case.link}", "--cpus", ",".join(cpus), "--seconds=0.3", "--json"]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    if result["simulated"]:
        sys.exit("the simulated driver has no speed")
    return float(result["median_us"])


def ucx_us(program: str, case: Case, cpus: list[str]) -> float:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [program, "-p", str(port), "-t", "tag_lat" if case.test == "latency" else "tag_bw", "-f"]
    command += ["-s", str(case.size), "-m", case.memory]
    command += ["-n", str(case.ucx_iterations), "-w", str(case.ucx_iterations // 10)]
    environment = UCX_SETTINGS | (UCX_MANAGED_SETTINGS if case.memory == "cuda-managed" else {})
    environment |= (UCX_TCP_SETTINGS if case.link == "tcp" else {}) | dict(os.environ)
    with subprocess.Popen([*command, "-c", cpus[1]], env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(50):
                time.sleep(0.1)
                client = [*command, "-c", cpus[0], "127.0.0.1"]
                run = subprocess.run(
                    client, check=False, env=environment, capture_output=True, text=True, timeout=120
                )
                if run.returncode == 0:
                    # The overall message rate has more digits than the latency columns.
                    return 1e6 / float(run.stdout.split()[-1])
        finally:
            server.kill()
    sys.exit(f"ucx_perftest failed:\n{run.stdout}{run.stderr}")


def describe(case: Case, times: list[float]) -> str:
    if case.size < 4096:
        values, unit = [us * 1e3 for us in times], "ns"
    else:
        values, unit = [case.size / us / 1e3 for us in times], "GB/s"
    return f"{statistics.median(values):.1f} {unit} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=CASES)
    parser.add_argument("--memferry", default="target/release/memferry")
    parser.add_argument("--ucx-perftest", default="ucx_perftest")
    parser.add_argument("--cpus", default="0,1", metavar="A,B")
    parser.add_argument("--runs", type=int, default=15)
    arguments = parser.parse_args()
    cpus = arguments.cpus.split(",")

    print(f"{'case':<34}{'memferry':<34}{'UCX':<34}time ratio")
    for case in CASES[arguments.suite]:
        ours, theirs = [], []
        for _ in range(arguments.runs):
            ours.append(memferry_us(arguments.memferry, case, cpus))
            theirs.append(ucx_us(arguments.ucx_perftest, case, cpus))
        ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        name = f"{case.test} {case.size} B {case.memory}"
        print(f"{name:<34}{describe(case, ours):<34}{describe(case, theirs):<34}{ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()

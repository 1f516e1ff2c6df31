#!/usr/bin/env python3
"""Check on a real GPU that the hooks report the allocations of PyTorch, CuPy and a static CUDA runtime.

Each program allocates 48 MiB and prints the address. The log must hold an allocation of the expected kind around
that address, and then its free. A program that is not installed is skipped.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TORCH = """
import torch
tensor = torch.ones(48 << 20, dtype=torch.uint8, device="cuda")
print(tensor.data_ptr())
del tensor
torch.cuda.synchronize()
torch.cuda.empty_cache()
"""
CUPY = """
import cupy
array = cupy.empty(48 << 20, dtype=cupy.uint8)
print(array.data.ptr)
del array
cupy.get_default_memory_pool().free_all_blocks()
"""
STATIC = """
#include <cstdio>
int main() {
  void *memory;
  if (cudaMalloc(&memory, 48 << 20)) return 1;
  printf("%zu\\n", (size_t)memory);
  return cudaFree(memory);
}
"""


def is_reported(memferry: str, command: list[str], kind: str, settings: str, log: Path) -> bool:
    log.unlink(missing_ok=True)
    environment = dict(os.environ, MEMFERRY_HOOKS_LOG=str(log), PYTORCH_CUDA_ALLOC_CONF=settings)
    run = subprocess.run(
        [memferry, "run", "--hooks", "--", *command], env=environment, check=True, stdout=subprocess.PIPE
    )
    address, events = int(run.stdout), []
    for line in log.read_text().splitlines() if log.exists() else []:
        _, event, start, size, logged_kind, *_ = line.split()
        if logged_kind == kind and int(start, 16) <= address < int(start, 16) + int(size):
            print(f"    {line}")
            events.append(event)
    return events[-2:] == ["allocate", "free"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memferry", default="target/release/memferry")
    memferry = parser.parse_args().memferry

    def python(module: str, program: str) -> list[str] | None:
        return [sys.executable, "-c", program] if importlib.util.find_spec(module) else None

    failed = False
    with tempfile.TemporaryDirectory() as name:
        folder, static = Path(name), None
        if shutil.which("nvcc"):
            (folder / "static.cu").write_text(STATIC)
            subprocess.run(["nvcc", "-cudart", "static", "static.cu", "-o", "static"], cwd=folder, check=True)
            static = [str(folder / "static")]
        for title, command, kind, settings in [
            ("PyTorch", python("torch", TORCH), "device", ""),
            ("PyTorch, expandable segments", python("torch", TORCH), "vmm", "expandable_segments:True"),
            ("PyTorch, cudaMallocAsync", python("torch", TORCH), "pool", "backend:cudaMallocAsync"),
            ("CuPy", python("cupy", CUPY), "device", ""),
            ("static runtime", static, "device", ""),
        ]:
            if command is None:
                print(f"{title}: skipped, because it is not installed")
                continue
            reported = is_reported(memferry, command, kind, settings, folder / "log")
            print(f"{title}: {'reported' if reported else 'NOT REPORTED'}", flush=True)
            failed |= not reported
    sys.exit(failed)


if __name__ == "__main__":
    main()

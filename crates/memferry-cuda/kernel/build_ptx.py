#!/usr/bin/env python3
"""Compile copy.cu to copy.ptx. Needs no GPU, only `pip install -r requirements.txt`."""

import argparse
import ctypes
import importlib.metadata
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
OPTIONS = [b"--gpu-architecture=compute_60", b"--include-path=" + bytes(HERE)]


def load_nvrtc() -> ctypes.CDLL:
    try:
        package = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        sys.exit(f"NVRTC is missing: pip install -r {HERE / 'requirements.txt'}")
    return ctypes.CDLL(str(package.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))


def compile_kernel() -> bytes:
    nvrtc, program = load_nvrtc(), ctypes.c_void_p()

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
        return text.value

    source = (HERE / "copy.cu").read_bytes()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"copy.cu", 0, None, None):
        sys.exit("nvrtcCreateProgram failed")
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)):
        sys.exit(output("ProgramLog").decode())
    return output("PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if copy.ptx is out of date")
    check, ptx, target = parser.parse_args().check, compile_kernel(), HERE / "copy.ptx"
    if not check:
        target.write_bytes(ptx)
    elif target.read_bytes() != ptx:
        sys.exit(f"{target} does not match its source: run {__file__}")


if __name__ == "__main__":
    main()

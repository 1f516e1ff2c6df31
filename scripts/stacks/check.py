"""Run real serving stacks on memferry's stand-ins. They are too heavy for CI.

Use a Python that has memferry, pytest and the stack. Everything runs in a network namespace that has only loopback.
Each check has its own --help.

  vllm MODEL      prefill and decode servers, by pull and push, on shared memory and TCP
  vllm-weights    the weight engine, with vLLM's model, loader and load plan
  sglang          SGLang's transport classes for NIXL and Mooncake, on the real libraries and on the stand-ins
  pytest FILE...  another project's tests, such as NIXL's or LMCache's, on both in the same way
  run COMMAND...  any command in such a namespace, which is how the tests and scripts/compare start Ray
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from isolation import isolated, quiet_environment

HERE = Path(__file__).resolve().parent
CHECKS: dict[str, list[object]] = {
    "vllm": [sys.executable, HERE / "vllm_servers.py"],
    "vllm-weights": [sys.executable, HERE / "vllm_weights.py"],
    "sglang": [sys.executable, HERE / "side_by_side.py", HERE / "sglang_transports.py"],
    "pytest": [sys.executable, HERE / "side_by_side.py"],
    "run": [],
}


def main() -> int:
    parser = argparse.ArgumentParser(
        "scripts/stacks/check.py", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="those of the check")
    arguments = parser.parse_args()
    command = isolated([*CHECKS[arguments.check], *arguments.arguments])
    with tempfile.TemporaryDirectory() as home:
        return subprocess.run(command, env=os.environ | quiet_environment(Path(home)), check=False).returncode


if __name__ == "__main__":
    sys.exit(main())

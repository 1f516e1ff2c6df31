"""Running programs so that none hangs the comparison or outlives its turn."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

Command = Sequence[object]
Environment = Mapping[str, str]


class Failure(Exception):
    """A program gave no figure that can be trusted."""


class Process:
    def __init__(self, command: Command, environment: Environment, timeout: float) -> None:
        self.name = Path(str(command[0])).name
        self.deadline = time.monotonic() + timeout
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (`__exit__` closes it)
        self.child = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            process_group=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()
        self.log.close()

    def output(self) -> str:
        self.log.seek(0)
        return self.log.read()

    def has_ended(self) -> bool:
        """Raises if it failed, or its time is up."""
        status = self.child.poll()
        if status or (status is None and time.monotonic() > self.deadline):
            how = f"ended with status {status}" if status else "took too long"
            raise Failure("\n".join([f"{self.name} {how}", *self.output().strip().splitlines()[-12:]]))
        return status == 0

    def wait(self, partner: "Process | None" = None) -> str:
        # Seldom, as it may take a contender's processor.
        while not self.has_ended():
            if partner:
                partner.has_ended()
            time.sleep(0.02)
        return self.output()

    def wait_for_port(self, port: int) -> None:
        """Connecting to find out would use up a server that takes one client."""
        listening = f":{port:04X} 00000000:0000 0A"
        while listening not in Path("/proc/net/tcp").read_text():
            if self.has_ended():
                raise Failure(f"{self.name} ended without listening\n{self.output()}")
            time.sleep(0.002)


def run(command: Command, environment: Environment | None = None, timeout: float = 60) -> str:
    """Gives its standard output and error, together."""
    with Process(command, environment or {}, timeout) as process:
        return process.wait()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])

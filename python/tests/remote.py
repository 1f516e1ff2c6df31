"""An object that lives in a process of its own, which runs on the stand-ins or on the real libraries."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import memferry.compat

# What keeps the real libraries on loopback, and quiet.
REAL_SETTINGS = {
    "UCX_NET_DEVICES": "lo",
    "NIXL_LOG_LEVEL": "FATAL",
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_LOG_LEVEL": "ERROR",
}


class Raised(Exception):
    """The other process raised an exception of the class with this name."""

    def __init__(self, name, message):
        super().__init__(f"{name}: {message}")
        self.name = name


def stop(pid):
    """Returns when all threads of the process have stopped."""
    os.kill(pid, signal.SIGSTOP)
    tasks = Path(f"/proc/{pid}/task")
    while any(stat.read_text().rpartition(") ")[2][0] != "T" for stat in tasks.glob("*/stat")):
        time.sleep(0.001)


def _serve(pipe, factory, arguments, is_real, environment):
    os.environ.update(environment)
    if is_real:
        os.environ.update(REAL_SETTINGS)
    else:
        memferry.compat.install("nixl", "mooncake")
    served = factory(*arguments)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((None, getattr(served, method)(*arguments)))
        except Exception as error:  # noqa: BLE001 (the caller sees it)
            pipe.send((type(error).__name__, str(error)))


class Remote:
    """Calling a method of this calls that of `factory(*arguments)` there."""

    def __init__(self, factory, *arguments, real=False, **environment):
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(
            target=_serve, args=(theirs, factory, arguments, real, environment), daemon=True
        )
        self._process.start()
        theirs.close()

    def begin(self, method, *arguments):
        """Starts a call, whose result `finish` gives."""
        self._pipe.send((method, arguments))

    def has_answered_within(self, seconds):
        return self._pipe.poll(seconds)

    def finish(self):
        error, value = self._pipe.recv()
        if error:
            raise Raised(error, value)
        return value

    def __getattr__(self, method):
        def call(*arguments):
            self.begin(method, *arguments)
            return self.finish()

        return call

    def outcome(self, method, *arguments):
        """The result of a call, or the name of the class of its exception."""
        try:
            return getattr(self, method)(*arguments)
        except Raised as raised:
            return raised.name

    def stop(self):
        stop(self._process.pid)

    def resume(self):
        os.kill(self._process.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()


def processor_share():
    """How much of a core this process takes while it is left alone."""
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.5)
    return (time.process_time() - before) / 0.5


def differential_seeds():
    first, _, last = os.environ.get("DIFFERENTIAL_SEEDS", "1").partition("-")
    return range(int(first), int(last or first) + 1)

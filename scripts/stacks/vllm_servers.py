"""Check that vLLM's prefill and decode servers give a single server's tokens, also after the prefill server's death.

This plays the proxy between them. It runs in a network namespace, so its ports are always free.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PREFILL_PORT, DECODE_PORT = 8100, 8200
CONNECTORS = {"pull": "NixlConnector", "push": "NixlPushConnector"}
# The settings of each link, and the paths of which `explain` must name one.
LINKS = {"shm": ({}, "process-vm|staged|cuda-ipc"), "tcp": ({"MEMFERRY_TRANSPORTS": "tcp"}, "tcp")}
# From less than a block to a few dozen.
PROMPTS = ["A ferry carries"] + [
    " ".join(f"Crate {count + index} weighs {index * 5 % 17} tons." for index in range(count)) + " Crate"
    for count in (3, 12, 40, 80)
]
NEW_TOKENS = 16
STARTUP_SECONDS, REQUEST_SECONDS, ORPHAN_SECONDS = 1200, 180, 30

Tokens = list[int]


class Failure(Exception):
    """The servers did not do what they should."""


def http(
    port: int, path: str, body: Mapping[str, object] | None = None, timeout: float = REQUEST_SECONDS
) -> str:
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=timeout) as response:
        return str(response.read().decode())


def complete(
    port: int, prompt: str, count: int, more: Mapping[str, object], timeout: float = REQUEST_SECONDS
) -> Any:
    body = {"model": "model", "prompt": prompt, "max_tokens": count, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True, **more}
    return json.loads(http(port, "/v1/completions", body, timeout))


def prefill(prompt: str) -> dict[str, object]:
    """Gives what the decode server needs to take over. The push connector pairs the halves by their id."""
    request_id = uuid.uuid4().hex
    wish = {"do_remote_decode": True, "do_remote_prefill": False}
    answer = complete(PREFILL_PORT, prompt, 1, {"request_id": request_id, "kv_transfer_params": wish})
    return {"request_id": request_id, "kv_transfer_params": answer["kv_transfer_params"]}


def decode(prompt: str, handover: Mapping[str, object], timeout: float = REQUEST_SECONDS) -> Tokens:
    return list(complete(DECODE_PORT, prompt, NEW_TOKENS, handover, timeout)["choices"][0]["token_ids"])


def disaggregated(prompt: str) -> Tokens:
    return decode(prompt, prefill(prompt))


def metric(port: int, name: str) -> float:
    return sum(map(float, re.findall(rf"^vllm:{name}\{{.*\}} (\S+)$", http(port, "/metrics"), re.MULTILINE)))


@dataclass(frozen=True)
class Setup:
    """How the servers of one run are started."""

    model: Path
    device: str
    log_prefix: Path
    launcher: Sequence[str] = ()
    settings: Mapping[str, str] | None = None
    connector: str | None = None

    def log(self, port: int) -> Path:
        return Path(f"{self.log_prefix}-{port}.log")

    def command(self, port: int) -> list[str]:
        command = [*self.launcher, sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
        command += [
            f"--model={self.model}",
            "--served-model-name=model",
            "--host=127.0.0.1",
            f"--port={port}",
        ]
        # In float32, batching does not change which token wins.
        command += [
            "--dtype=float32",
            "--enforce-eager",
            "--max-model-len=2048",
            "--no-enable-prefix-caching",
        ]
        if self.device == "cuda":
            command += ["--gpu-memory-utilization=0.3"]
        if self.connector:
            role = "kv_producer" if port == PREFILL_PORT else "kv_consumer"
            transfer = {"kv_connector": self.connector, "kv_role": role, "kv_buffer_device": self.device}
            command += ["--kv-transfer-config", json.dumps(transfer)]
        return command

    def environment(self, port: int) -> dict[str, str]:
        return {
            **os.environ,
            **(self.settings or {}),
            "MEMFERRY_EXPLAIN": "yes",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 1000),
        }


class Server:
    def __init__(self, setup: Setup, port: int) -> None:
        self.port, self.log = port, setup.log(port)
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                setup.command(port), env=setup.environment(port), stdout=log, stderr=log, process_group=0
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + STARTUP_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                http(self.port, "/health")
                return
            time.sleep(1)
        raise Failure(f"the server on port {self.port} did not start; see {self.log}")

    def _ticks_by_process(self) -> list[int]:
        """The processor time of each of its processes that has not ended."""
        ticks = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _parent, group, *fields = stat.read_text().rpartition(")")[2].split()
                user_ticks, system_ticks = map(int, fields[8:10])
                if int(group) == self.process.pid and state != "Z":
                    ticks.append(user_ticks + system_ticks)
        return ticks

    def processor_seconds(self) -> float:
        return sum(self._ticks_by_process()) / os.sysconf("SC_CLK_TCK")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        while self._ticks_by_process():
            time.sleep(0.1)


@contextlib.contextmanager
def serving(setup: Setup, *ports: int) -> Iterator[list[Server]]:
    servers = [Server(setup, port) for port in ports]
    try:
        for server in servers:
            server.wait_until_ready()
        yield servers
    finally:
        for server in servers:
            server.kill()


def expect(holds: bool, problem: str) -> None:
    if not holds:
        raise Failure(problem)


def check_transfers(servers: list[Server], initiator: int, expected: list[Tokens]) -> str:
    """`initiator` is the port of the server that starts the transfers, and so counts them."""
    expect([disaggregated(prompt) for prompt in PROMPTS] == expected, "the tokens differ, one by one")
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        expect(list(pool.map(disaggregated, PROMPTS)) == expected, "the tokens differ, side by side")
    idle_seconds, before = 5, sum(server.processor_seconds() for server in servers)
    time.sleep(idle_seconds)
    idle_share = (sum(server.processor_seconds() for server in servers) - before) / idle_seconds
    # The same tokens would also come of computing the prompt again.
    transfers = metric(initiator, "nixl_bytes_transferred_count")
    expect(transfers == 2 * len(PROMPTS), f"there were {transfers:.0f} transfers")
    expect(metric(initiator, "nixl_num_failed_transfers_total") == 0, "a transfer failed")
    megabytes = metric(initiator, "nixl_bytes_transferred_sum") / 1e6
    return (
        f"{transfers:.0f} transfers of {megabytes:.0f} MB in all; idle, they take {idle_share:.0%} of a core"
    )


def check_survival(setup: Setup, prefiller: Server, initiator: int, expected: Tokens) -> str:
    """Kills the prefill server between the halves of a request, and starts another."""
    prompt = PROMPTS[2]
    handover = prefill(prompt)
    prefiller.kill()
    began = time.monotonic()
    try:
        expect(decode(prompt, handover, ORPHAN_SECONDS) == expected, "the orphaned request gave wrong tokens")
        outcome = "is computed again"
    except urllib.error.HTTPError as error:
        outcome = f"fails with status {error.code}"
    except TimeoutError:
        # By push, the decode server has no transfer that could fail, and vLLM leaves the request waiting.
        expect(initiator == PREFILL_PORT, "the orphaned request hangs")
        outcome = "is given up by its client"
    seconds = time.monotonic() - began
    with serving(setup, PREFILL_PORT):
        before = metric(initiator, "nixl_bytes_transferred_count")
        expect(disaggregated(prompt) == expected, "the tokens differ with the new prefill server")
        # A server reports a transfer at its next step.
        complete(initiator, PROMPTS[0], 2, {})
        expect(metric(initiator, "nixl_bytes_transferred_count") > before, "nothing came from the new server")
    return f"a request whose prefill server died {outcome} after {seconds:.1f} s, and the next one works"


def check(setup: Setup, paths: str | None, expected: list[Tokens]) -> Iterator[str]:
    initiator = PREFILL_PORT if setup.connector == CONNECTORS["push"] else DECODE_PORT
    with serving(setup, PREFILL_PORT, DECODE_PORT) as servers:
        yield check_transfers(servers, initiator, expected)
        if paths:
            taken = re.search(rf"\bby ({paths})\b", setup.log(initiator).read_text())
            expect(
                taken is not None, f"{setup.log(initiator)} does not say that memferry moved them by {paths}"
            )
        yield check_survival(setup, servers[0], initiator, expected[2])


def main() -> int:
    parser = argparse.ArgumentParser("scripts/stacks/check.py vllm", description=__doc__)
    parser.add_argument("model", type=Path, help="a directory with a small model")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--modes", nargs="+", choices=CONNECTORS, default=list(CONNECTORS))
    parser.add_argument(
        "--links", nargs="+", choices=[*LINKS, "real"], default=list(LINKS), help="`real` is the real NIXL"
    )
    parser.add_argument("--logs", type=Path, default=Path("target/stacks"), metavar="DIR")
    arguments = parser.parse_args()
    arguments.logs.mkdir(parents=True, exist_ok=True)
    for log in arguments.logs.glob("vllm-*.log"):
        log.unlink()

    with serving(Setup(arguments.model, arguments.device, arguments.logs / "vllm-single"), DECODE_PORT):
        expected = [decode(prompt, {}) for prompt in PROMPTS]
    failures = 0
    for mode in arguments.modes:
        for link in arguments.links:
            settings, paths = LINKS.get(link, ({}, None))
            launcher = [sys.executable, "-m", "memferry", "run", "--as", "nixl", "--"] if paths else []
            log_prefix = arguments.logs / f"vllm-{mode}-{link}"
            setup = Setup(arguments.model, arguments.device, log_prefix, launcher, settings, CONNECTORS[mode])
            try:
                for finding in check(setup, paths, expected):
                    print(f"{mode}, {link}: {finding}", flush=True)
            except (Failure, OSError) as failure:
                print(f"{mode}, {link}: FAILED: {failure}", flush=True)
                failures += 1
    print(f"{len(arguments.modes) * len(arguments.links) - failures} passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    # So that the servers are killed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    sys.exit(main())

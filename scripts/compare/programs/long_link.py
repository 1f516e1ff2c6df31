"""Time gets or stream writes across a link of 1 Gb/s with a round trip of 20 ms, and print the result as JSON.

Usage: unshare -rn long_link.py DELAY_LINE get|write BYTES

DELAY_LINE is delay_line.c, built. The side that starts the requests keeps 16 MiB of them pending. A stream's reader posts
one read at a time. `median_us` is the time for each request, over three seconds after two of warm-up.
"""

import collections
import json
import multiprocessing
import os
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import memferry
from namespaces import enter_new_network, shell

WINDOW = 16 << 20
WARM_UP, SECONDS = 2.0, 3.0


def start_worker(interface: str, host: int) -> memferry.Worker:
    shell(f"ip address add 10.77.0.{host}/24 dev {interface}")
    shell(f"ip link set {interface} mtu 9000 txqueuelen 10000 up")
    return memferry.Worker(transports="tcp", net_devices=interface, host_id=interface)


def serve(pipe: Connection, test: str, payload: bytes) -> None:
    """Offers the payload to gets, or writes it to the stream for ever."""
    enter_new_network()
    pipe.send(os.getpid())
    address = pipe.recv()
    worker = start_worker("far", 2)
    region, peer = worker.register(bytearray(payload)), worker.connect(address)
    pipe.send((worker.address(), region.key()))
    writes: collections.deque[Any] = collections.deque()
    while test == "write":
        writes.append(peer.write(payload))
        if len(writes) * len(payload) >= WINDOW:
            writes.popleft().wait()
    pipe.poll(None)


def measure(worker: memferry.Worker, pipe: Connection, test: str, payload: bytes) -> dict[str, object]:
    shell(f"ip link set far netns {pipe.recv()}")
    pipe.send(worker.address())
    address, key = pipe.recv()
    peer = worker.connect(address)
    theirs = peer.open(key)

    def start(buffer: bytearray) -> tuple[Any, bytearray]:
        return peer.get_into(buffer, theirs) if test == "get" else peer.read_exact(buffer), buffer

    depth = WINDOW // len(payload) if test == "get" else 1
    pending = collections.deque(start(bytearray(len(payload))) for _ in range(depth))
    began, ends, verified = time.perf_counter(), list[float](), True
    while not ends or ends[-1] - ends[0] < SECONDS:
        request, buffer = pending.popleft()
        request.wait(30)
        if time.perf_counter() - began > WARM_UP:
            ends.append(time.perf_counter())
        verified &= buffer == payload
        pending.append(start(bytearray(len(payload))))
    return {"median_us": (ends[-1] - ends[0]) / (len(ends) - 1) * 1e6, "verified": verified}


def main() -> None:
    delay_line, test, size = sys.argv[1:]
    payload = os.urandom(int(size))
    line = subprocess.Popen([delay_line, "1e9", "0.02"], stdout=subprocess.PIPE)
    if not line.stdout or not line.stdout.readline():
        sys.exit("the link could not be made")
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    server = spawn.Process(target=serve, args=(theirs, test, payload), daemon=True)
    server.start()
    theirs.close()
    try:
        worker = start_worker("near", 1)
        print(json.dumps(measure(worker, pipe, test, payload)), flush=True)
    finally:
        server.kill()
        line.kill()
    # Closing the worker would wait for a peer that no link reaches any more.
    os._exit(0)


if __name__ == "__main__":
    main()

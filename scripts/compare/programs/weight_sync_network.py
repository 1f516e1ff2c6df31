"""The sections of weight_sync.py that build a network. They run as root of a user and a network namespace."""

import os
import statistics
import time
import zlib
from pathlib import Path

import memferry
import torch
from memferry import Weights
from namespaces import enter_new_network, shell
from weight_sync_support import MIB, TIMEOUT, Contact, Remote, connect, everywhere, noise, require

RATE = "200mbit"
# The model has this many tensors of 2 MiB in bf16. The shorter transfers take the first few.
TENSORS = 64


def limit(interface: str) -> str:
    return f"tc qdisc add dev {interface} root tbf rate {RATE} burst 128kb latency 20ms"


class Host:
    """A model of 128 MiB in bf16, in a network namespace of its own. That of host 0 is the trainer's, in fp32."""

    def __init__(self, index: int) -> None:
        enter_new_network()
        torch.set_num_threads(1)
        self.index = index
        shape = (TENSORS, 1024, 1024)
        self.whole = torch.zeros(shape, dtype=torch.bfloat16) if index else noise(shape, 0, "cpu")

    def pid(self) -> int:
        return os.getpid()

    def start(self) -> None:
        shell(f"ip address add 10.77.0.{self.index + 1}/24 dev cable", "ip link set cable up", limit("cable"))
        while "cable" not in Path("/proc/thread-self/net/route").read_text():
            time.sleep(0.01)
        self.worker = memferry.Worker(transports="tcp", net_devices="cable", host_id=f"host{self.index}")

    def offer(self, tensors: int) -> Contact:
        self.model = self.whole[:tensors]
        self.weights = Weights(self.worker, {str(index): it for index, it in enumerate(self.model)})
        return self.worker.address(), self.weights.key()

    def plan(self, replicas: list[Contact]) -> None:
        self.pushing = self.weights.push(connect(self.worker, replicas))

    def push(self, delta: bool) -> tuple[float, int]:
        """The seconds, and the bytes that crossed our interface in either direction."""

        def traffic() -> int:
            fields = Path("/proc/thread-self/net/dev").read_text().partition("cable:")[2].split()
            return int(fields[0]) + int(fields[8])

        before, start = traffic(), time.perf_counter()
        self.pushing.run(delta=delta).wait(TIMEOUT)
        return time.perf_counter() - start, traffic() - before

    def change(self, share: float) -> None:
        self.model *= torch.where(torch.rand(self.model.shape) < share, 1.02, 1.0)

    def checksum(self) -> int:
        return zlib.crc32(self.model.bfloat16().view(torch.int16).numpy())


def network(count: int) -> list[Remote]:
    """Hosts on one bridge, with the rate limit in both directions of each cable."""
    hosts = [Remote(Host, index) for index in range(count)]
    shell("ip link add switch type bridge", "ip link set switch up")
    for index, pid in enumerate(everywhere(hosts, "pid")):
        port = f"port{index}"
        shell(
            f"ip link add {port} type veth peer name cable netns {pid}",
            f"ip link set {port} master switch up",
            limit(port),
        )
    everywhere(hosts, "start")
    return hosts


def fan_out() -> None:
    hosts = network(9)
    for tensors in [4, 8, 16, 32, TENSORS]:
        compare_fan_out(hosts, tensors)


def compare_fan_out(hosts: list[Remote], tensors: int) -> None:
    _, *replicas = everywhere(hosts, "offer", tensors)
    times = {}
    for name, group in {"1 replica": replicas[:1], "8 replicas": replicas}.items():
        hosts[0].plan(group)
        results = []
        for _ in range(3):
            hosts[0].change(1.0)
            results.append(hosts[0].push(False))
        require(len(set(everywhere(hosts[: 1 + len(group)], "checksum"))) == 1, name)
        # A pause of TCP would make one replica slow, and so flatter the ratio.
        times[name], traffic = (min if len(group) == 1 else statistics.median_low)(results)
        print(f"{name}:", *(f"{seconds:.2f} s" for seconds, _ in results))
        ratio = times[name] / times["1 replica"]
        print(
            f"{name} of {2 * tensors} MiB at {RATE}: {times[name]:.2f} s, {ratio:.2f} times that of one; {traffic / MIB:.1f} MiB at the trainer",
            flush=True,
        )


def delta() -> None:
    hosts = network(2)
    _, replica = everywhere(hosts, "offer", TENSORS)
    hosts[0].plan([replica])
    plain_time, plain = hosts[0].push(False)
    hosts[0].push(True)
    results = []
    for _ in range(5):
        hosts[0].change(0.02)
        results.append(hosts[0].push(True))
        require(len(set(everywhere(hosts, "checksum"))) == 1, "the replica")
    seconds, traffic = statistics.median_low(results)
    print(f"plain at {RATE}: {plain} bytes, {plain_time:.3f} s")
    print(
        f"2% changed: {traffic} bytes, {seconds:.3f} s; {plain / traffic:.1f} times fewer bytes", flush=True
    )

"""`StateDict` and `connect_ranks`."""

import array
import shutil
import sys
from pathlib import Path

import memferry
import pytest
from conftest import run

torch = pytest.importorskip("torch")


def model(seed):
    torch.manual_seed(seed)
    layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)]
    layers[3].weight = layers[2].weight
    built = torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)
    for _ in range(seed):
        built(torch.randn(2, 3, 8, 8))
    built.register_buffer("empty", torch.zeros(0, 4))
    return built.to(torch.bfloat16)


def serve(worker, _peer, pipe):
    served = model(1)
    weights = memferry.StateDict(worker, dict(reversed(served.state_dict().items())), "write")
    pipe.send(weights.key())
    pipe.recv()
    torch.testing.assert_close(served.state_dict(), model(2).state_dict(), rtol=0, atol=0)


def test_one_put_changes_the_peers_model(worker, twin):
    other = twin(serve)
    batch = memferry.StateDict(worker, model(2).state_dict()).batch(other.peer, other.pipe.recv())
    other.peer.put(batch).wait()
    other.pipe.send("landed")


def test_what_does_not_agree_is_named(worker):
    peer = worker.connect(worker.address())
    theirs = memferry.StateDict(worker, {"a": torch.ones(2, 3), "b": torch.ones(1)})
    b = {"b": torch.zeros(1)}
    for ours, words in [
        (b, "only the peer has a"),
        ({"a": torch.zeros(2, 3), "c": b"", **b}, "the peer lacks c"),
        ({"a": torch.zeros(3, 2), **b}, r"a has .*\[3, 2\].* here"),
        ({"a": torch.zeros(3, 2).T, **b}, "a has"),
        ({"a": torch.zeros(2, 3, dtype=torch.int32), **b}, "int32"),
        ({"a": torch.zeros(2, 6)[:, ::2], **b}, "a has gaps"),
        ({"model.a": torch.zeros(2, 3)}, "no name is on both sides"),
        ({"a": {"extra": "state"}}, "a: dict is no buffer"),
    ]:
        with pytest.raises(memferry.InvalidArgumentError, match=words):
            memferry.StateDict(worker, ours).batch(peer, theirs.key())
    ours = memferry.StateDict(worker, b)
    for key in [theirs.key()[:-1], theirs.region.key(), b""]:
        with pytest.raises(memferry.InvalidKeyError):
            ours.batch(peer, key)
    peer.get(ours.batch(peer, theirs.key(), strict=False)).wait()
    assert b["b"] == 1


def test_weights_are_tied_on_both_sides_or_neither(worker):
    peer, one = worker.connect(worker.address()), torch.ones(4)
    tied = memferry.StateDict(worker, {"a": one, "b": one})
    apart = memferry.StateDict(worker, {"b": torch.zeros(4), "a": torch.zeros(4)})
    for ours, theirs in [(tied, apart), (apart, tied)]:
        with pytest.raises(memferry.InvalidArgumentError, match="on one side only"):
            ours.batch(peer, theirs.key())
    zero = torch.zeros(4)
    batch = memferry.StateDict(worker, {"b": zero, "a": zero}).batch(peer, tied.key())
    assert peer.get(batch).wait().length == 16
    assert zero.equal(one)


def test_plain_arrays_have_a_type_too(worker):
    integers, floats = (memferry.StateDict(worker, {"a": array.array(code, [1])}) for code in "if")
    with pytest.raises(memferry.InvalidArgumentError, match="a has the type"):
        integers.batch(worker.connect(worker.address()), floats.key())


RING = """
import memferry
from mpi4py import MPI
with memferry.Worker() as worker:
    group = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
    peers = memferry.connect_ranks(worker, group)
    peers[(group.rank + 1) % 3].send(bytes([group.rank]))
    got = worker.recv(bytearray(1)).wait()
    assert got.peer == peers[group.rank - 1] == peers[got.buffer[0]]
with memferry.Worker(transports="self" if group.rank == 1 else "all") as worker:
    try:
        memferry.connect_ranks(worker, group)
    except memferry.UnreachableError:
        print("refused")
"""


def test_mpi_ranks_connect_or_all_fail():
    pytest.importorskip("mpi4py")
    launcher = shutil.which("mpiexec.gforker", path=Path(sys.executable).parent)
    if not launcher:
        pytest.skip("it needs the launcher of the mpich package")
    output = run(
        launcher,
        "-n",
        "3",
        sys.executable,
        "-c",
        RING,
        MPIR_CVAR_CH4_NETMOD="ofi",
        FI_PROVIDER="tcp",
        FI_TCP_IFACE="lo",
    )
    assert output.stdout.count("refused") == 3

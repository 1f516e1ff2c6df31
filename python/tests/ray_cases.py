"""Ray actors on memferry's transport. test_ray.py runs this in a network namespace, so that Ray reaches nothing."""

import os
import signal
import sys
import threading
import time

import memferry.compat
import memferry.ray
import pytest
import ray
import torch
from ray.exceptions import GetTimeoutError, RayDirectTransportError, RayError
from ray.experimental import set_target_for_ref, wait_tensor_freed
from ray.experimental.rdt.util import get_tensor_transport_manager
from remote import stop
from torch.multiprocessing.reductions import StorageWeakRef

PATIENCE = 120
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Bytes, so that the transfer is made in many steps.
LARGE = 32 << 20


def layouts(device):
    table = torch.arange(24.0, device=device).view(4, 6)
    sparse = table * (table % 5 == 0)
    return {
        "contiguous": table,
        "transposed": table.t(),
        "sliced": table[1:3, ::2],
        "expanded": table[0].expand(3, 6),
        "channels last": table.view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        "conjugate": torch.complex(table, table).conj(),
        "empty": table[:0],
        "scalar": table[1, 1].to(torch.bfloat16),
        "boolean": table > 5,
        "with gradient": table.clone().requires_grad_(),
        "on the host": table.cpu(),
        "coo": sparse.to_sparse(),
        "coo, not coalesced": torch.sparse_coo_tensor(
            [[0, 0]], [1.0, 2.0], (3,), device=device, check_invariants=True
        ),
        "csr": sparse.to_sparse_csr(),
        "bsc": sparse.to_sparse_bsc((2, 2)),
    }


def described(tensors):
    return {
        name: (str(tensor.layout), tensor.dtype, tensor.device.type, tensor.detach().to_dense().tolist())
        for name, tensor in tensors.items()
    }


@ray.remote(enable_tensor_transport=True, num_cpus=0, num_gpus=0.1 if DEVICE == "cuda" else 0)
class Actor:
    def call(self, function, *arguments):
        return function(*arguments)


def give(actor, function, *arguments, transport="memferry"):
    return actor.call.options(tensor_transport=transport).remote(function, *arguments)


def call(actor, function, *arguments):
    return ray.get(actor.call.remote(function, *arguments), timeout=PATIENCE)


def filled(value, size=LARGE):
    return torch.full((size,), value, dtype=torch.uint8, device=DEVICE)


def values(tensor):
    return tensor.min().item(), tensor.max().item()


@pytest.fixture(scope="module", autouse=True)
def cluster():
    memferry.compat.install("nixl")
    # Ray's workers cannot import this module.
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 << 20)
    memferry.ray.register()
    memferry.ray.register()
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def actors(cluster):
    return Actor.remote(), Actor.remote()


def test_every_layout_arrives_at_an_actor_and_at_the_driver(actors):
    source, receiver = actors
    tensors, expected = give(source, layouts, DEVICE), described(layouts(DEVICE))
    assert call(receiver, described, tensors) == expected
    assert described(ray.get(tensors, timeout=PATIENCE)) == expected


def test_an_object_without_tensors_or_without_bytes_arrives(actors):
    source, receiver = actors
    assert call(receiver, len, give(source, lambda: "no tensors")) == 10
    assert call(receiver, len, give(source, filled, 0, 0)) == 0


def test_fetches_overlap_and_fill_target_buffers(actors):
    objects = [give(actors[value % 2], filled, value, 1 << 20) for value in range(1, 9)]
    target = filled(0, 1 << 20)
    set_target_for_ref(objects[3], [target])
    fetched = ray.get(objects, timeout=PATIENCE)
    assert list(map(values, fetched)) == [(value, value) for value in range(1, 9)]
    assert fetched[3].data_ptr() == target.data_ptr()


def test_the_driver_is_a_source_and_frees_an_object_with_no_further_transfer(actors):
    tensor = filled(6)
    storage = StorageWeakRef(tensor.untyped_storage())
    reference = ray.put(tensor, _tensor_transport="memferry")
    assert call(actors[1], values, reference) == (6, 6)
    del reference
    wait_tensor_freed(tensor, PATIENCE)
    del tensor
    deadline = time.monotonic() + 10
    while not storage.expired() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert storage.expired()


def test_many_tensors_arrive_and_stay_intact_while_more_follow(actors):
    def numbered(first):
        return [torch.full((90, 101), first + index, device=DEVICE) for index in range(200)]

    kept = ray.get(give(actors[0], numbered, 0), timeout=PATIENCE)[::70]
    for first in (1000, 2000):
        assert all(
            map(torch.equal, ray.get(give(actors[0], numbered, first), timeout=PATIENCE), numbered(first))
        )
    assert all(map(torch.equal, kept, numbered(0)[::70]))


def test_a_tensor_that_cannot_travel_is_named():
    """Not through `ray.put`, because under Python 3.12 Ray crashes after any put that has failed."""
    transport = get_tensor_transport_manager("MEMFERRY")
    with pytest.raises(memferry.InvalidArgumentError, match="is on the device meta"):
        transport.extract_tensor_transport_metadata("meta", [torch.ones(1), torch.ones(1, device="meta")])


def test_rays_own_nixl_transport_runs_on_the_stand_in(actors):
    source, receiver = actors
    for value in range(3):
        assert call(receiver, values, give(source, filled, value, transport="nixl")) == (value, value)
    agent_module = call(
        receiver, lambda: type(get_tensor_transport_manager("NIXL").get_nixl_agent()).__module__
    )
    assert agent_module.startswith("memferry.")


def test_an_abort_ends_a_fetch_from_a_stopped_source_and_spares_the_next(actors):
    source, transport = actors[0], get_tensor_transport_manager("MEMFERRY")
    pid = call(source, os.getpid)
    held = call(
        source,
        lambda: get_tensor_transport_manager("MEMFERRY").extract_tensor_transport_metadata(
            "held", [filled(7)]
        ),
    )
    reference = give(source, filled, 9)
    call(source, os.getpid)
    stop(pid)
    try:
        with pytest.raises(GetTimeoutError):
            ray.get(reference, timeout=0.2)
        ticket = transport.get_communicator_metadata(None, None)
        fetch = transport.fetch_multiple_tensors("held", held, ticket)
        with pytest.raises(TimeoutError):
            transport.wait_fetch_complete(fetch, timeout=0)
        threading.Timer(0.1, transport.abort_transport, ["held", ticket]).start()
        with pytest.raises(RayDirectTransportError, match="aborted"):
            transport.wait_fetch_complete(fetch)
    finally:
        os.kill(pid, signal.SIGCONT)
    (tensor,) = transport.recv_multiple_tensors("held", held, transport.get_communicator_metadata(None, None))
    assert values(tensor) == (7, 7) and values(ray.get(reference, timeout=PATIENCE)) == (9, 9)


@pytest.mark.skipif(DEVICE == "cpu", reason="this machine has no NVIDIA GPU")
def test_stream_order_waits_for_the_tensors_kernel_and_for_no_other_stream(actors):
    def fill_late():
        tensor = filled(0)
        torch.cuda._sleep(200_000_000)
        return tensor.fill_(3)

    def is_published_beside_a_busy_stream():
        tensor, busy = filled(4), torch.cuda.Stream()
        with torch.cuda.stream(busy):
            torch.cuda._sleep(4_000_000_000)
        get_tensor_transport_manager("MEMFERRY").extract_tensor_transport_metadata("beside", [tensor])
        return not busy.query()

    source, receiver = actors
    for _ in range(2):
        assert call(receiver, values, give(source, fill_late)) == (3, 3)
    assert call(source, is_published_beside_a_busy_stream)


def test_a_dead_source_fails_the_fetch_and_spares_the_receiver(actors):
    """It comes last, as it kills an actor."""
    source, receiver = actors
    reference, pid = give(source, filled, 1), call(source, os.getpid)
    stop(pid)
    pending = receiver.call.remote(values, reference)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(RayError, match="memferry cannot fetch object"):
        ray.get(pending, timeout=PATIENCE)
    assert call(receiver, values, ray.put(filled(2), _tensor_transport="memferry")) == (2, 2)

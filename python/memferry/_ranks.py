"""Connecting the ranks of a job."""

from typing import Any

from memferry._arguments import check_type
from memferry._errors import Error
from memferry._native import Endpoint, Worker


def all_gather(group: Any, value: object) -> list[Any]:
    if hasattr(group, "allgather") and hasattr(group, "Get_size"):
        return list(group.allgather(value))
    import torch.distributed

    values: list[Any] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(values, value, group=group)
    return values


def connect_ranks(worker: Worker, group: Any = None) -> list[Endpoint]:
    """Connects the worker to that of every rank, its own too, and returns the endpoints by rank.

    `group` is an mpi4py communicator or a `torch.distributed` process group, by default the world. Every rank must
    call this. It returns when all are connected, and raises on all if any could not be.
    """
    check_type("worker", worker, Worker)
    addresses, peers, failure = all_gather(group, worker.address()), [], None
    try:
        peers = [worker.connect(address) for address in addresses]
        for flush in [peer.flush() for peer in peers]:
            flush.wait()
    except Error as error:
        failure = error
    # This gather is also a barrier: no rank may continue, and perhaps exit, while another still connects to it.
    for rank, error_there in enumerate(all_gather(group, failure)):
        if error_there is not None:
            raise type(error_there)(f"rank {rank} could not connect to every other: {error_there}")
    return peers

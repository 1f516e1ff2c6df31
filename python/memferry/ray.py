"""A tensor transport for Ray Direct Transport. Importing this module imports Ray and PyTorch.

After `register()`, an actor's method takes `tensor_transport="memferry"`, and `ray.put` `_tensor_transport="memferry"`.
"""

import collections
import contextlib
import logging
import math
import threading
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import torch
from ray.exceptions import RayDirectTransportError
from ray.experimental import register_tensor_transport
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    FetchRequest,
    TensorTransportManager,
    TensorTransportMetadata,
)

import memferry
from memferry import _tensors
from memferry._slabs import SlabPool

__all__ = ["register"]

_logger = logging.getLogger("memferry")

_NAME = "MEMFERRY"
# How often a wait checks for an abort, in seconds.
_ABORT_CHECK_INTERVAL = 0.05
# How long a peer gets to release our tensors, in seconds.
_RELEASE_TIMEOUT = 1.0
# An abort may overtake its fetch, or come after its end, so the latest are remembered.
_REMEMBERED_ABORTS = 4096


def register() -> None:
    """Adds the transport `"memferry"` to Ray. Call it in the process that creates the actors, before it does.

    Calling it again does nothing.
    """
    # Ray raises if the name is taken: by an earlier call or, inside an actor, by the actor's creator.
    with contextlib.suppress(ValueError):
        register_tensor_transport(_NAME, ["cuda", "cpu"], _Transport, torch.Tensor)


@dataclass(eq=False)
class _Object(TensorTransportMetadata):  # type: ignore[misc]
    """Where an object's tensors are. Each part of the region is one of their dense parts, in order."""

    # These two are secrets, and Ray may log this object.
    address: bytes = field(default=b"", repr=False)
    key: bytes = field(default=b"", repr=False)
    forms: list[_tensors.Form] = field(default_factory=list)


@dataclass
class _Ticket(CommunicatorMetadata):  # type: ignore[misc]
    """Names one fetch, so that aborting it spares other fetches of the same object."""

    id: bytes = field(default_factory=lambda: uuid.uuid4().bytes)


@dataclass(eq=False)
class _Fetch(FetchRequest):  # type: ignore[misc]
    """A get in flight. Its `tensors` are the dense parts, unless they are the caller's own targets."""

    ticket: bytes = b""
    request: "memferry.Request[memferry.Done] | None" = None
    # The destination of the get, until that has finished.
    region: memferry.Region | None = None
    # How to assemble the parts into tensors. It is `None` if they are the caller's targets.
    forms: list[_tensors.Form] | None = None

    def stop(self) -> None:
        """Cancels the get. It waits only if the destination is the caller's: nobody else will see our own tensors."""
        if self.request is None or self.request.is_finished():
            return
        self.request.cancel()
        if self.forms is not None:
            return
        try:
            self.request.wait(_RELEASE_TIMEOUT)
        except memferry.WaitTimeoutError:
            _logger.warning(
                "the source of %s is stalled, and may still write to its target buffers", self.obj_id
            )
        except memferry.Error:
            # A cancelled request ends with an error.
            pass

    def __del__(self) -> None:
        self.stop()


class _Transport(TensorTransportManager):  # type: ignore[misc]
    """The source registers an object's tensors, and each receiver gets them in one batch. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Ray also makes a transport in processes that only own references, which need no worker.
        self._started_worker: memferry.Worker | None = None
        # By object. Ray describes an object again when it retries the task that made it.
        self._regions: dict[str, list[memferry.Region]] = {}
        self._aborted: collections.deque[bytes] = collections.deque(maxlen=_REMEMBERED_ABORTS)
        self._slabs = SlabPool()

    def _worker(self) -> memferry.Worker:
        with self._lock:
            self._started_worker = self._started_worker or memferry.Worker()
            return self._started_worker

    def tensor_transport_backend(self) -> str:
        return _NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: object) -> bool:
        """Ray registers this class in each actor, which fails there if memferry is missing."""
        return True

    def get_communicator_metadata(
        self, src_actor: object, dst_actor: object, backend: object = None
    ) -> _Ticket:
        return _Ticket()

    # At the source

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Object:
        if not rdt_object:
            return _Object(tensor_meta=[])
        forms, parts = _tensors.take_apart(rdt_object)
        worker = self._worker()
        region = worker.register_all(parts, "read")
        # A peer's get knows nothing of our streams, so the tensors must be complete before it hears of them.
        for gpu in {part.get_device() for part in parts if part.is_cuda}:
            torch.cuda.current_stream(gpu).synchronize()
        self._regions.setdefault(obj_id, []).append(region)
        return _Object(_tensors.metas_of(rdt_object), forms[0].device, worker.address(), region.key(), forms)

    def garbage_collect(self, obj_id: str, tensor_transport_meta: object, tensors: object) -> None:
        for region in self._regions.pop(obj_id, []):
            _revoke_and_wait(region)

    def send_multiple_tensors(
        self, tensors: object, tensor_transport_metadata: object, communicator_metadata: object
    ) -> None:
        raise NotImplementedError("memferry's transport is one-sided, so it has no send_multiple_tensors")

    # At a receiver

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Object,
        communicator_metadata: _Ticket,
        target_buffers: list[Any] | None = None,
    ) -> _Fetch:
        source, ticket = tensor_transport_metadata, communicator_metadata.id
        if not source.tensor_meta:
            return _Fetch(obj_id, [], ticket)
        fetch = _Fetch(obj_id, target_buffers or [], ticket)
        if target_buffers:
            _tensors.check_targets(source.forms, target_buffers)
        try:
            self._start(fetch, source)
        except memferry.Error as error:
            raise _failure(obj_id, error) from error
        return fetch

    def _start(self, fetch: _Fetch, source: _Object) -> None:
        """The get follows the current stream, because queued work may still use GPU memory that PyTorch has reused."""
        worker = self._worker()
        peer = worker.connect(source.address)
        theirs = peer.open(source.key)
        if fetch.tensors:
            fetch.region = worker.register_all(fetch.tensors, "read")
            fetch.request = peer.get(memferry.Batch().whole(fetch.region, theirs))
            return
        destination = _tensors.Destination(source.tensor_meta, source.forms, self._slabs)
        fetch.region, fetch.forms = worker.register_all(destination.buffers, "read"), source.forms
        fetch.request = peer.get(destination.batch(fetch.region, theirs))
        # Making the tensors overlaps with the copy.
        fetch.tensors = destination.parts()

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[Any]:
        """After a timeout the fetch goes on, until it is waited for again or collected."""
        fetch = fetch_request
        deadline = math.inf if timeout < 0 else time.monotonic() + timeout
        while fetch.request is not None:
            if self._was_aborted(fetch.ticket):
                fetch.stop()
                raise _failure(fetch.obj_id, "Ray aborted the transfer")
            try:
                fetch.request.wait(min(_ABORT_CHECK_INTERVAL, max(deadline - time.monotonic(), 0)))
                break
            except memferry.WaitTimeoutError:
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"object {fetch.obj_id} has not arrived in {timeout} s") from None
            except memferry.Error as error:
                raise _failure(fetch.obj_id, error) from error
        if fetch.region is not None:
            _revoke_and_wait(fetch.region)
            fetch.region = None
        return list(fetch.tensors) if fetch.forms is None else _tensors.assemble(fetch.forms, fetch.tensors)

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Object,
        communicator_metadata: _Ticket,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        fetch = self.fetch_multiple_tensors(
            obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
        )
        return self.wait_fetch_complete(fetch)

    def abort_transport(self, obj_id: str, communicator_metadata: _Ticket) -> None:
        """The thread that waits for the fetch then cancels it and raises, whatever the source is doing."""
        with self._lock:
            self._aborted.append(communicator_metadata.id)

    def _was_aborted(self, ticket: bytes) -> bool:
        with self._lock:
            return ticket in self._aborted


def _revoke_and_wait(region: memferry.Region) -> None:
    """Revokes the region and waits for that, since one that is only dropped holds its tensors until our next call.

    If a peer is stalled, this gives up, and the tensors stay held for as long as the peer could touch them.
    """
    with contextlib.suppress(memferry.WaitTimeoutError):
        region.revoke().wait(_RELEASE_TIMEOUT)


def _failure(obj_id: str, cause: object) -> Exception:
    error: Exception = RayDirectTransportError(f"memferry cannot fetch object {obj_id}: {cause}")
    return error

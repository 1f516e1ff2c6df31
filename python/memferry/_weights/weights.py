"""The public class `Weights`: one process's shards of a model's tensors."""

import functools
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from memferry._arguments import check_named_tensors, check_type
from memferry._errors import AccessDeniedError, Error, InvalidArgumentError, WaitTimeoutError
from memferry._native import Endpoint, Worker
from memferry._weights.arguments import check_flag, checked_version, deadline_after
from memferry._weights.calls import new_tag
from memferry._weights.fan_out import Replicas
from memferry._weights.local import Local
from memferry._weights.manifest import ConnectionInfo, Inventory, Manifest, decode_key, encode_key
from memferry._weights.matching import first_and_count, match_pull, match_push, unmatched_names, unsent_error
from memferry._weights.numbering import Numbering
from memferry._weights.plan import Plan
from memferry._weights.receiver import Receiver
from memferry._weights.subplans import PullSubplan, PushSubplan, Subplan
from memferry._weights.versions import VersionTracker

_POLL_INTERVAL = 0.001
_EXPECTED_PAIRS = "expected a list of pairs, each an Endpoint and the key of its Weights"
# `Numbering` counts for each destination. This stands for our own weights, the only destination of a pull.
_OURSELVES = [b""]


def _belongs_to(worker: Worker, peer: Endpoint) -> bool:
    """Finds out by posting and cancelling a receive, which a worker refuses for another worker's endpoint."""
    receive = worker.recv(bytearray(), new_tag(), peer=peer)
    receive.cancel()
    try:
        receive.wait()
    except Error as error:
        return not isinstance(error, InvalidArgumentError)
    return True


def _open(
    worker: Worker, peers: Iterable[tuple[Endpoint, bytes | str]], right: str
) -> list[tuple[Endpoint, ConnectionInfo, bytes]]:
    """Checks the pairs of `pull` or `push`, and decodes their keys. Each must grant `right`, "read" or "write"."""
    name = "sources" if right == "read" else "destinations"
    if not isinstance(peers, Iterable):
        raise TypeError(f"argument '{name}': {_EXPECTED_PAIRS}")
    opened, indices = [], dict[bytes, int]()
    for index, pair in enumerate(peers):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Endpoint)):
            raise TypeError(f"argument '{name}': {_EXPECTED_PAIRS}")
        if not _belongs_to(worker, pair[0]):
            raise InvalidArgumentError(
                f"the endpoint of peer {index} belongs to another worker than these Weights"
            )
        info, manifest = decode_key(pair[1])
        if (first := indices.setdefault(info.region_key, index)) != index:
            raise InvalidArgumentError(f"peers {first} and {index} have the same key; list each Weights once")
        if right not in info.access:
            raise AccessDeniedError(
                f"the Weights of peer {index} have the access '{info.access}', and do not let peers {right}"
            )
        opened.append((pair[0], info, manifest))
    return opened


class Weights:
    """One process's shards of a model's named tensors, to be synced with peers that shard them in any other way.

    A value is a whole tensor, a `DTensor`, a `Shard` or a list of `Shard`s. `access` is what peers may do, by default
    all that the tensors allow. The tensors are used where they are, so one that is replaced needs new `Weights`. Keep
    this object for as long as peers use its key.
    """

    def __init__(
        self,
        worker: Worker,
        tensors: Mapping[str, Any],
        access: Literal["read", "write", "read_write"] | None = None,
    ) -> None:
        check_type("worker", worker, Worker)
        if access not in (None, "read", "write", "read_write"):
            raise InvalidArgumentError(
                f"the access is {access!r}, but must be 'read', 'write' or 'read_write'"
            )
        check_named_tensors(tensors)
        inventory = self._inventory = Inventory(tensors)
        self._access = access or ("read_write" if inventory.is_writable else "read")
        region = worker.register_all(inventory.arrays or [bytearray()], access)
        self._local = Local(worker, region, VersionTracker(inventory.manifest), inventory.is_on_gpu)
        self._lock = threading.Lock()
        self._key: bytes | None = None
        self._pulled, self._pushed = Numbering(), Numbering()
        self._pulled.add(_OURSELVES)

    def key(self) -> bytes:
        """The bytes for a peer's `pull` or `push`. They name our worker, our memory and each shard's place."""
        with self._lock:
            if self._key is None:
                info = ConnectionInfo(self._local.worker.address(), self._local.region.key(), self._access)
                if "write" in self._access:
                    receiver = Receiver(self._local)
                    weakref.finalize(self, receiver.stop).atexit = False
                    info = info._replace(table_key=receiver.table.key(), tag=receiver.tag)
                self._key = encode_key(info, self._inventory.manifest)
            return self._key

    def key_text(self) -> str:
        """The key as text, for JSON. It is just as secret."""
        return self.key().hex()

    def __repr__(self) -> str:
        return f"Weights(tensors={len(self._inventory.manifest.tensors)}, access='{self._access}', version={self.version})"

    def pull(self, sources: Iterable[tuple[Endpoint, bytes | str]]) -> Plan:
        """Plans filling our tensors from these peers, each given with its key. Between them they must hold every element.

        What several of them hold is spread over those.
        """
        if not self._inventory.is_writable:
            raise AccessDeniedError("some of our tensors are read-only, so nothing can be pulled into them")
        opened = _open(self._local.worker, sources, "read")
        manifests = {encoded: Manifest.decode(encoded) for encoded in {encoded for _, _, encoded in opened}}
        matches = match_pull(self._inventory.manifest, [manifests[encoded] for _, _, encoded in opened])
        subplans: list[Subplan] = [
            PullSubplan(self._local, index, peer, info, copies)
            for index, ((peer, info, _), copies) in enumerate(zip(opened, matches, strict=True))
            if copies
        ]
        numbering, tracker = self._pulled, self._local.tracker
        # A pull also goes on from what peers have pushed to us.
        return Plan(
            self._local,
            subplans,
            lambda version: numbering.take(_OURSELVES, version, tracker.latest_run() + 1),
        )

    def push(self, destinations: Iterable[tuple[Endpoint, bytes | str]], *, strict: bool = True) -> Plan:
        """Plans writing what we hold into these peers' tensors, each given with its key.

        A tensor that none of them has is an error, unless `strict` is false. Over a network, peers with equal layouts
        relay to each other. Of a replicated `DTensor` each rank pushes only its share, so all must push.
        """
        check_flag("strict", strict)
        opened = _open(self._local.worker, destinations, "write")
        ours, subplans = self._inventory.manifest, list[Subplan]()
        groups: dict[bytes, Replicas] = {}
        # For each layout, the names that we lack. Other senders may fill those.
        unfilled: dict[bytes, list[str]] = {}
        their_names, remarks = set[str](), []
        for index, (peer, info, encoded) in enumerate(opened):
            if encoded not in groups:
                theirs = Manifest.decode(encoded)
                copies = match_push(ours, self._inventory.replicas, theirs, index)
                groups[encoded] = Replicas(self._local, copies)
                unfilled[encoded] = unmatched_names(theirs, ours.tensors)
                their_names.update(theirs.tensors)
            if unfilled[encoded]:
                remarks.append(f"only at peer {index}: {first_and_count(unfilled[encoded])}")
            if (group := groups[encoded]).copies:
                group.subplans.append(PushSubplan(self._local, index, peer, info, group.copies))
                subplans.append(group.subplans[-1])
        if opened and (unsent := unmatched_names(ours, their_names)):
            if strict:
                raise unsent_error(unsent, their_names.difference(ours.tensors))
            remarks.append(f"only here: {first_and_count(unsent)}")
        # A plan without destinations still numbers its runs.
        keys = [info.region_key for _, info, _ in opened] or [b""]
        self._pushed.add(keys)
        take_version = functools.partial(self._pushed.take, keys)
        return Plan(self._local, subplans, take_version, list(groups.values()), remarks)

    @property
    def version(self) -> int | None:
        """The version of all our shards, which is 0 before the first run.

        It is `None` while they are mixed: during a run, after one that failed, and while only some senders have pushed.
        """
        version = self._local.tracker.version()
        return version if isinstance(version, int) else None

    def wait_version(self, version: int, timeout: float | None = None) -> int:
        """Waits until all our shards are at one version that is at least this, and returns it.

        If a run towards it fails, this raises that once: `PeerLostError` if the sender died. After `timeout` seconds it
        raises `WaitTimeoutError`, which names a range that is behind. If all our shards are empty, it returns at once.
        """
        tracker, version, deadline = self._local.tracker, checked_version(version, 0), deadline_after(timeout)
        if not self._inventory.arrays:
            # No run writes to such weights, so none would ever give them a version.
            return version
        while True:
            found = tracker.version()
            if isinstance(found, int):
                if found >= version:
                    return found
                found = f"they are at version {found}"
            elif error := tracker.take_failure(version):
                raise error
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(
                    f"the weights have not reached version {version} in {timeout} s: {found}"
                )
            # This raises once the worker has been closed.
            self._local.worker.address()
            time.sleep(_POLL_INTERVAL)

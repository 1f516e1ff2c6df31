"""`mooncake.engine`: Mooncake's transfer engine, on a memferry worker. The names are Mooncake's.

As there, a call that fails gives a negative number, or 0 for a batch id, and logs the cause.
"""

import copy
import itertools
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn

import memferry
from memferry._native import Node
from memferry.compat import _notifications
from memferry.compat._mooncake._peers import Attempt, Peers, Request, configured_timeout, host_of
from memferry.compat._mooncake._ranges import Ranges

_logger = logging.getLogger("memferry")

SUPPORT_CUDA = True
SUPPORT_EFA = SUPPORT_HIP = SUPPORT_INTRA_NVLINK = SUPPORT_MNNVL = False
SUPPORT_MULTI_PROTOCOL = SUPPORT_MUSA = False

# Mooncake's error codes.
_FAILED = -1
_NOT_REGISTERED = -3
_OVERLAPPED = -7
_NO_ANSWER = -102
# What `transfer_check_status` gives, besides `_FAILED`.
_IN_PROGRESS, _COMPLETED, _TIMED_OUT = 0, 1, -2


class TransferOpcode(IntEnum):
    """The direction of a transfer."""

    Read = 0
    Write = 1


Read, Write = TransferOpcode.Read, TransferOpcode.Write


@dataclass
class TransferNotify:
    """What a peer is told once a transfer has landed."""

    name: str = ""
    msg: str = ""


def _failure(call: str, cause: object, code: int = _FAILED) -> int:
    _logger.error("memferry's stand-in for Mooncake: %s failed: %s", call, cause)
    return code


class TransferEngine:
    """Moves registered memory to and from other engines that run on memferry. Any thread may call it.

    Hints and the choice of protocol and devices are ignored: memferry takes the fastest path that works.
    """

    TransferOpcode = TransferOpcode

    def __init__(self) -> None:
        self._started: Peers | None = None
        self._port = 0
        self._ranges = Ranges()
        # Held while the registrations change.
        self._lock = threading.Lock()
        self._batches: dict[int, Attempt] = {}
        self._batch_ids = itertools.count(1)

    def __repr__(self) -> str:
        state = f"port={self._port}, batches={len(self._batches)}" if self._started else "not initialised"
        return f"TransferEngine({state})"

    def initialize(self, local_hostname: str, metadata_server: str, protocol: str, device_name: str) -> int:
        """Listens on a free port of this host. Beyond loopback, that takes MEMFERRY_TOKEN."""
        if metadata_server != "P2PHANDSHAKE":
            return _failure("initialize", f"it has no client for {metadata_server!r}; pass 'P2PHANDSHAKE'")
        if self._started:
            return _failure("initialize", "the engine is already initialised")
        try:
            timeout = configured_timeout()
            node = Node(local_hostname, **_notifications.SETTINGS)
            self._port = node.listen(f"{host_of(local_hostname)}:0")
        except (memferry.Error, OSError) as error:
            return _failure("initialize", error)
        self._started = Peers(node, timeout)
        _logger.info("the Mooncake engine at port %d runs on memferry %s", self._port, memferry.__version__)
        return 0

    def initialize_ext(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str, metadata_type: str
    ) -> int:
        return self.initialize(local_hostname, metadata_server, protocol, device_name)

    def get_rpc_port(self) -> int:
        return self._port

    def _peers(self) -> Peers:
        if self._started is None:
            raise memferry.InvalidArgumentError("the engine is not initialised")
        return self._started

    # Memory

    def register_memory(
        self, buffer_addr: int, capacity: int, location: str = "*", remote_accessible: bool = True
    ) -> int:
        if not remote_accessible:
            raise NotImplementedError("memferry's stand-in for Mooncake has no remote_accessible=False")
        return self.batch_register_memory([buffer_addr], [capacity])

    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        """Registers all of them, or none."""
        if len(buffer_addresses) != len(capacities) or not all(capacity > 0 for capacity in capacities):
            return _failure("registering", "each address needs a capacity, and that must be positive")
        ranges = sorted(zip(map(int, buffer_addresses), map(int, capacities), strict=True))
        with self._lock:
            if (address := self._ranges.first_overlap(ranges)) is not None:
                return _failure("registering", f"the buffer at {address:#x} overlaps another", _OVERLAPPED)
            try:
                self._peers().node.register(0, _descriptors(ranges))
            except memferry.Error as error:
                return _failure("registering", error)
            self._ranges.add(ranges)
        return 0

    def unregister_memory(self, buffer_addr: int) -> int:
        return self.batch_unregister_memory([buffer_addr])

    def batch_unregister_memory(self, buffer_addresses: Sequence[int]) -> int:
        """Returns when no transfer touches them any more. An unknown address is an error, but the others still go."""
        with self._lock:
            ranges = self._ranges.remove(buffer_addresses)
            try:
                self._peers().node.deregister(0, _descriptors(ranges))
            except memferry.Error as error:
                return _failure("unregistering", error)
        if len(ranges) < len(buffer_addresses):
            return _failure("unregistering", "no registered buffer starts at an address", _NOT_REGISTERED)
        return 0

    # Blocking transfers

    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        opcode: int,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """The addresses and lengths may be lists or arrays. They make one batch, and so on a GPU one launch."""
        notification = _notifications.header(notify.name) + notify.msg.encode() if notify else None
        columns = (buffers, peer_buffer_addresses, lengths)
        try:
            peers = self._peers()
            attempt = peers.start(Request(target_hostname, columns, _writes(opcode), notification))
            peers.wait(attempt, blocking=True)
        except memferry.Error as error:
            return _failure(f"a transfer with {target_hostname}", error)
        return 0

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: int,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, [buffer], [peer_buffer_address], [length], opcode, notify
        )

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        *_hints: str,
        **_named: str,
    ) -> int:
        return self.transfer_sync(target_hostname, buffer, peer_buffer_address, length, Write)

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        *_hints: str,
        **_named: str,
    ) -> int:
        return self.transfer_sync(target_hostname, buffer, peer_buffer_address, length, Read)

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        *_hints: str,
        **_named: str,
    ) -> int:
        return self.batch_transfer_sync(target_hostname, buffers, peer_buffer_addresses, lengths, Write)

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        *_hints: str,
        **_named: str,
    ) -> int:
        return self.batch_transfer_sync(target_hostname, buffers, peer_buffer_addresses, lengths, Read)

    batch_transfer_sync_write_arrays = batch_transfer_sync_write
    batch_transfer_sync_read_arrays = batch_transfer_sync_read

    # Transfers that are polled

    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        opcode: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """Gives a batch id, or 0. It blocks only to ask the peer for ranges that are not known yet."""
        columns = (_snapshot(buffers), _snapshot(peer_buffer_addresses), _snapshot(lengths))
        try:
            attempt = self._peers().start(Request(target_hostname, columns, _writes(opcode)))
        except memferry.Error as error:
            return _failure(f"a transfer with {target_hostname}", error, 0)
        batch_id = next(self._batch_ids)
        self._batches[batch_id] = attempt
        return batch_id

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        *_hints: str,
        **_named: str,
    ) -> int:
        return self.batch_transfer_async(target_hostname, buffers, peer_buffer_addresses, lengths, Write)

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: Any,
        peer_buffer_addresses: Any,
        lengths: Any,
        *_hints: str,
        **_named: str,
    ) -> int:
        return self.batch_transfer_async(target_hostname, buffers, peer_buffer_addresses, lengths, Read)

    batch_transfer_async_write_arrays = batch_transfer_async_write
    batch_transfer_async_read_arrays = batch_transfer_async_read

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        *_hints: str,
        **_named: str,
    ) -> int:
        return self.batch_transfer_async(target_hostname, [buffer], [peer_buffer_address], [length], Write)

    def transfer_check_status(self, batch_id: int) -> int:
        """1 if it has succeeded, 0 while it runs, -1 if it failed and -2 if its time ran out. Its end frees the id."""
        return self._status(batch_id, blocking=False)

    def get_batch_transfer_status(self, batch_ids: Sequence[int]) -> int:
        """Waits for all of them, also after one has failed, and gives 0 if all succeeded."""
        statuses = [self._status(batch_id, blocking=True) for batch_id in dict.fromkeys(batch_ids)]
        return 0 if all(status == _COMPLETED for status in statuses) else _FAILED

    def _status(self, batch_id: int, blocking: bool) -> int:
        attempt = self._batches.get(batch_id)
        if attempt is None:
            return _failure(
                "checking a transfer", f"there is no batch {batch_id}, or its end was already reported"
            )
        try:
            if not self._peers().wait(attempt, blocking):
                return _IN_PROGRESS
            status = _COMPLETED
        except memferry.Error as error:
            code = _TIMED_OUT if isinstance(error, memferry.WaitTimeoutError) else _FAILED
            status = _failure(f"a transfer with {attempt.request.target}", error, code)
        self._batches.pop(batch_id, None)
        return status

    # Peers

    def send_probe(self, peer_server_name: str) -> int:
        """Gives 0 if the peer answers."""
        try:
            self._peers().probe(peer_server_name)
        except memferry.Error as error:
            return _failure(f"probing {peer_server_name}", error, _NO_ANSWER)
        return 0

    def get_notifies(self) -> list[TransferNotify]:
        arrived = map(_notifications.split, self._peers().node.notifications())
        return [TransferNotify(name, message.decode(errors="replace")) for name, message in arrived]

    def __getattr__(self, name: str) -> NoReturn:
        # Callers probe for newer methods with `hasattr`, and fall back on older ones.
        raise AttributeError(f"memferry's stand-in for Mooncake has no TransferEngine.{name}")


def _writes(opcode: int) -> bool:
    """Anything but the two opcodes raises `ValueError`, and does not read by mistake."""
    return TransferOpcode(opcode) is Write


def _descriptors(ranges: list[tuple[int, int]]) -> list[int]:
    return [number for address, length in ranges for number in (address, length, 0)]


def _snapshot(column: Any) -> Any:
    """The caller may reuse its lists at once, but the transfer may have to be started again."""
    return column.tolist() if isinstance(column, memoryview) else copy.copy(column)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"memferry's stand-in for Mooncake has no mooncake.engine.{name}")

"""Connecting to peers by `host:port`, and running transfers until they no longer touch memory."""

import ipaddress
import logging
import os
import threading
import time
from dataclasses import dataclass
from typing import Any

import memferry
from memferry._native import Node, Peer, Transfer

_logger = logging.getLogger("memferry")

# A transfer has MC_TRANSFER_TIMEOUT seconds, and one more for each GB.
_DEFAULT_TIMEOUT = 30
_SECONDS_PER_BYTE = 1e-9
# How long a cancelled transfer has to stop, in seconds, before its connection is closed.
_CANCEL_TIMEOUT = 1.0
_CONNECTION_ENDED = (
    ConnectionError,
    memferry.ProtocolError,
    memferry.AccessDeniedError,
    memferry.VersionMismatchError,
)


@dataclass
class Request:
    """What a transfer was asked to do, which is kept so that it can be started again."""

    target: str
    # The local addresses, the peer's, and the lengths.
    columns: tuple[Any, Any, Any]
    writes: bool
    notification: bytes | None = None


@dataclass
class Attempt:
    """A request that has been started."""

    request: Request
    peer: Peer
    transfer: Transfer
    deadline: float
    # Whether the peer's ranges were looked up for this attempt. If so, another look-up would not help.
    is_up_to_date: bool


class Peers:
    """The connections of an engine, and running transfers on them."""

    def __init__(self, node: Node, timeout: float) -> None:
        self.node = node
        self._timeout = timeout
        self._peers: dict[str, Peer] = {}
        self._lock = threading.Lock()

    def _get(self, target: str) -> Peer:
        address = _listening_address(target)
        with self._lock:
            if address not in self._peers:
                try:
                    self._peers[address] = self.node.dial(address)
                except _CONNECTION_ENDED as error:
                    raise _with_advice(error, address) from None
            return self._peers[address]

    def _forget(self, peer: Peer) -> None:
        """The next call dials anew, and so reaches a peer that has restarted."""
        with self._lock:
            if self._peers.get(peer.name) is peer:
                del self._peers[peer.name]

    def _look_up(self, peer: Peer) -> None:
        try:
            peer.look_up(self._timeout)
        except (*_CONNECTION_ENDED, memferry.WaitTimeoutError) as error:
            self._forget(peer)
            peer.close()
            raise _with_advice(error, peer.name) from None

    def probe(self, target: str) -> None:
        """Raises unless the peer answers."""
        was_known = _listening_address(target) in self._peers
        try:
            self._look_up(self._get(target))
        except ConnectionError:
            if not was_known:
                raise
            self._look_up(self._get(target))

    def start(self, request: Request, look_up: bool = False) -> Attempt:
        """The peer is asked for its ranges only when a transfer names one that is unknown or stale."""
        peer = self._get(request.target)
        if look_up:
            self._look_up(peer)
        try:
            transfer = self.node.pair_addresses(peer, *request.columns)
            transfer.post(request.writes, request.notification)
        except (memferry.InvalidKeyError, memferry.RevokedError):
            if look_up:
                raise
            return self.start(request, look_up=True)
        except _CONNECTION_ENDED:
            self._forget(peer)
            raise
        deadline = time.monotonic() + self._timeout + transfer.length * _SECONDS_PER_BYTE
        return Attempt(request, peer, transfer, deadline, look_up)

    def wait(self, attempt: Attempt, blocking: bool) -> bool:
        """Returns `True` once the transfer has succeeded. Without `blocking`, it returns `False` while the transfer runs.

        If this raises, the transfer no longer touches memory.
        """
        try:
            if attempt.transfer.wait(max(attempt.deadline - time.monotonic(), 0) if blocking else 0):
                return True
        except memferry.RevokedError:
            # The peer may have registered the same addresses anew.
            if attempt.is_up_to_date:
                raise
            again = self.start(attempt.request, look_up=True)
            attempt.peer, attempt.transfer, attempt.is_up_to_date = again.peer, again.transfer, True
            return self.wait(attempt, blocking)
        except _CONNECTION_ENDED:
            self._forget(attempt.peer)
            raise
        if not blocking and time.monotonic() < attempt.deadline:
            return False
        self._abort(attempt)
        raise memferry.WaitTimeoutError(f"it has not finished within MC_TRANSFER_TIMEOUT, {self._timeout} s")

    def _abort(self, attempt: Attempt) -> None:
        """Returns when the transfer has stopped, because the caller will then reuse its memory."""
        attempt.transfer.cancel()
        try:
            if not attempt.transfer.wait(_CANCEL_TIMEOUT):
                _logger.warning(
                    "%s does not answer; closing the connection to end a transfer", attempt.peer.name
                )
                self._forget(attempt.peer)
                attempt.peer.close()
                attempt.transfer.wait(None)
        except memferry.Error:
            # A cancelled transfer ends with an error.
            pass


def _with_advice(error: Exception, address: str) -> Exception:
    """The failure to reach a peer, with its likeliest cure."""
    if isinstance(error, memferry.AccessDeniedError):
        return type(error)(f"{error}; give every process the same MEMFERRY_TOKEN")
    return type(error)(
        f"{error}; if {address} runs the real Mooncake, which memferry's stand-in cannot talk to, "
        "start it with `memferry run --as mooncake`"
    )


def _is_ipv6(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).version == 6
    except ValueError:
        return False


def _listening_address(target: str) -> str:
    """Mooncake also takes an IPv6 address and a port without brackets."""
    host, _, port = target.rpartition(":")
    return f"[{host}]:{port}" if ":" in host and _is_ipv6(host) else target


def host_of(name: str) -> str:
    """The host in a name. Any port is dropped, because in Mooncake's peer-to-peer mode the engine chooses it."""
    if _is_ipv6(name):
        return f"[{name}]"
    return name[: name.index("]") + 1] if "]" in name else name.partition(":")[0]


def configured_timeout() -> float:
    text = os.environ.get("MC_TRANSFER_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    if not text.strip().isdecimal() or not int(text):
        raise memferry.InvalidArgumentError(
            f"MC_TRANSFER_TIMEOUT is {text!r}, not a positive number of seconds"
        )
    return int(text)

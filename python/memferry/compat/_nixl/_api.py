"""`nixl._api`: NIXL's agent, on a memferry worker. The names of methods and parameters are NIXL's."""

import logging
import os
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NoReturn

import memferry
from memferry._native import Node, Peer
from memferry.compat import _notifications
from memferry.compat._nixl import _bindings as nixlBind
from memferry.compat._nixl import _descriptors, _errors, _huge_pages, _storage
from memferry.compat._nixl._bindings import DEFAULT_COMM_PORT
from memferry.compat._nixl._descriptors import MEMORY_TYPES, as_bytes, nixlRegDList, nixlXferDList, require
from memferry.compat._nixl._handles import nixl_prepped_dlist_handle, nixl_xfer_handle

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

_logger = logging.getLogger("memferry")

nixl_backend_handle = int

# The backends that memferry answers to. Ray asks for the second on AWS.
_MEMORY_BACKENDS = ["UCX", "LIBFABRIC"]
_MEMORY_KINDS = (nixlBind.DRAM_SEG, nixlBind.VRAM_SEG)
_WRITES = {"READ": False, "WRITE": True}
# How the real NIXL's metadata starts.
_REAL_METADATA = b"nixlSerDes|"

_Name = str | bytes


class nixl_thread_sync_t(Enum):
    """How NIXL locks an agent. Any thread may call the stand-in's, whatever the mode."""

    NIXL_THREAD_SYNC_NONE = nixlBind.NIXL_THREAD_SYNC_NONE
    NIXL_THREAD_SYNC_STRICT = nixlBind.NIXL_THREAD_SYNC_STRICT
    NIXL_THREAD_SYNC_RW = nixlBind.NIXL_THREAD_SYNC_RW
    NIXL_THREAD_SYNC_DEFAULT = nixlBind.NIXL_THREAD_SYNC_DEFAULT


class nixl_agent_config:
    """The settings of an agent. The stand-in ignores those about threads and locks."""

    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Sequence[str] = ("UCX",),
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if not isinstance(sync_mode, nixl_thread_sync_t | None):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t, or None, and is {sync_mode!r}")
        self.enable_pthread = enable_prog_thread
        self.enable_listen = enable_listen_thread
        self.port = listen_port
        self.capture_telemetry = capture_telemetry
        self.num_threads = num_threads
        self.backends = list(backends)
        self.sync_mode = sync_mode

    def __repr__(self) -> str:
        return f"nixl_agent_config(backends={self.backends}, capture_telemetry={self.capture_telemetry})"

    def _for_bindings(self) -> nixlBind.nixlAgentConfig:
        default = nixlBind.NIXL_THREAD_SYNC_STRICT if self.enable_listen else nixlBind.NIXL_THREAD_SYNC_NONE
        sync_mode = default if self.sync_mode is None else self.sync_mode.value
        return nixlBind.nixlAgentConfig(
            self.enable_pthread, self.enable_listen, self.port, sync_mode, self.capture_telemetry
        )


def _collects_telemetry(config: nixl_agent_config) -> bool:
    """NIXL_TELEMETRY_ENABLE, if it is set, overrides the configuration."""
    switch = os.environ.get("NIXL_TELEMETRY_ENABLE", "").lower()
    return switch in ("y", "yes", "on", "true", "enable", "1") if switch else config.capture_telemetry


def _unsupported(method: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_arguments: object, **_keywords: object) -> NoReturn:
        raise _errors.nixlNotSupportedError(f"memferry's stand-in for NIXL has no {method}: {advice}")

    return refuse


_NO_EXCHANGE = "pass get_agent_metadata() to add_remote_agent by means of your own"
_NO_DEVICE_API = "kernels cannot start transfers"


class nixl_agent:
    """Registers memory and moves it to and from other agents that run on memferry. Any thread may call it."""

    def __init__(
        self, agent_name: str, nixl_conf: nixl_agent_config | None = None, instantiate_all: bool = False
    ) -> None:
        config = nixl_conf or nixl_agent_config()
        self.agent = nixlBind.nixlAgent(agent_name, config._for_bindings())
        self.name = agent_name
        self.backends: dict[str, nixl_backend_handle] = {}
        self.notifs: dict[str, list[bytes]] = {}
        self.nixl_mems = MEMORY_TYPES
        self._num_threads = config.num_threads
        self._has_telemetry = _collects_telemetry(config)
        self._header = _notifications.header(agent_name)
        # The node is started when the first backend is created.
        self._started_node: Node | None = None
        # Once the agent has memory or peers, it can no longer be handed to the real NIXL.
        self._is_in_use = False
        # The added agents, by name. This is read without the lock.
        self._peers: dict[str, Peer] = {}
        # Reentrant, because Ray calls the agent from `__del__`.
        self._lock = threading.RLock()

        others = [backend for backend in config.backends if backend not in _MEMORY_BACKENDS]
        if others:
            self._hand_to_real_nixl(others, config.backends)
        else:
            for backend in config.backends:
                self.create_backend(backend)

    def __repr__(self) -> str:
        return f"nixl_agent({self.name!r}, backends={list(self.backends)}, peers={len(self._peers)})"

    # Backends

    def create_backend(self, backend: str, initParams: Mapping[str, str] | None = None) -> None:
        """UCX's parameters are ignored. Any backend that is not for memory makes this an agent of the real NIXL."""
        if backend in self.backends:
            raise _errors.nixlInvalidParamError(f"the agent already has the backend {backend}")
        if backend not in _MEMORY_BACKENDS:
            self._hand_to_real_nixl([backend], list(self.backends))
            self.create_backend(backend, dict(initParams or {}))
            return
        if backend == "LIBFABRIC":
            _logger.warning(
                "memferry has no libfabric, so between hosts it uses RDMA verbs or TCP, and not EFA"
            )
        try:
            self._started_node = self._started_node or Node(self.name, **_notifications.SETTINGS)
        except memferry.Error as error:
            raise _errors.nixlBackendError(str(error)) from None
        self.backends[backend] = len(self.backends) + 1
        _logger.info("NIXL agent %s runs on memferry %s", self.name, memferry.__version__)

    def _hand_to_real_nixl(self, storage_backends: list[str], backends: list[str]) -> None:
        """From here on, the real agent's methods hide those of this class."""
        for backend in storage_backends:
            _storage.require_plugin(backend)
        if self._is_in_use:
            raise _errors.nixlNotSupportedError(
                f"the backend {storage_backends[0]} takes the real NIXL, but this agent already uses memferry; "
                "create the backend before any memory or peer is added, or in an agent of its own"
            )
        if any(backend in _MEMORY_BACKENDS for backend in backends):
            _logger.warning(
                "NIXL agent %s has the backend %s, so all of it runs on the real NIXL",
                self.name,
                storage_backends[0],
            )
        real = _storage.real_agent(self.name, self.agent.config, self._num_threads, backends)
        vars(self).update(_storage.public_members(real), _started_node=None)

    def _node(self, backends: Sequence[str] = ()) -> Node:
        for backend in backends:
            if backend not in self.backends:
                raise KeyError(backend)
        if self._started_node is None:
            raise _errors.nixlBackendError("the agent has no backend: call create_backend('UCX')")
        self._is_in_use = True
        return self._started_node

    @property
    def plugin_list(self) -> list[str]:
        return self.get_plugin_list()

    def get_plugin_list(self) -> list[str]:
        return sorted({*_MEMORY_BACKENDS, *_storage.plugins()})

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        if backend in _MEMORY_BACKENDS:
            return [kind.name for kind in _MEMORY_KINDS]
        return list(_storage.plugin_agent().get_plugin_mem_types(backend)) if _storage.plugin_agent() else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        if backend in _MEMORY_BACKENDS or not _storage.plugin_agent():
            return {}
        return dict(_storage.plugin_agent().get_plugin_params(backend))

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.get_plugin_mem_types(backend) if backend in self.backends else []

    def get_backend_params(self, backend: str) -> dict[str, str]:
        """memferry has settings, and no parameters."""
        return {}

    # Descriptors

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList | None:
        return _descriptors.convert(nixlRegDList, descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList | None:
        return _descriptors.convert(nixlXferDList, descs, mem_type)

    def get_serialized_descs(self, descs: Any) -> bytes:
        return pickle.dumps(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:
        return _descriptors.deserialize(serialized_descs)

    # Memory

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        descs = require(nixlRegDList, reg_list, mem_type)
        if descs.kind not in _MEMORY_KINDS:
            raise _errors.nixlNotFoundError(
                f"{descs.kind.name} needs a storage backend, such as POSIX, which takes the real NIXL"
            )
        try:
            self._node(backends).register(descs.kind, descs.numbers)
        except memferry.Error as error:
            raise _errors.nixlBackendError(str(error)) from None
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """Returns when no transfer touches the memory any more. Peers' unfinished ones fail."""
        descs = require(nixlRegDList, dereg_list)
        try:
            self._node(backends).deregister(descs.kind, descs.numbers)
        except memferry.Error as error:
            raise _errors.translate(error) from None

    # Peers

    def get_agent_metadata(self) -> bytes:
        """It holds a secret: whoever has it can read and write the registered memory."""
        try:
            return self._node().metadata()
        except memferry.Error as error:
            raise _errors.translate(error) from None

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        """It always includes the connection's details, whatever `inc_conn_info` says."""
        descs = require(nixlRegDList, descs)
        try:
            return self._node(backends).partial_metadata(descs.kind, descs.numbers)
        except memferry.Error as error:
            raise _errors.translate(error) from None

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Gives its name. Adding an agent again keeps the connection, and brings its memory up to date."""
        metadata = bytes(metadata)
        if metadata.startswith(_REAL_METADATA):
            raise _errors.made_by_real_nixl("the metadata comes")
        with self._lock:
            peer = self._load(metadata)
            if peer.name == self.name:
                raise _errors.nixlInvalidParamError(f"the metadata has this agent's own name, {self.name}")
            self._peers[peer.name] = peer
        return peer.name.encode()

    def _load(self, metadata: bytes) -> Peer:
        try:
            return self._node().load(metadata, self._peers)
        except memferry.Error as error:
            raise _errors.translate(error) from None

    def remove_remote_agent(self, agent: _Name) -> None:
        """The connection stays, because the other agent may be using it."""
        with self._lock:
            self._peers.pop(_as_text(agent), None)

    def check_remote_metadata(self, agent: _Name, descs: nixlXferDList | None = None) -> bool:
        try:
            peer = self._peer(agent)
        except _errors.nixlNotFoundError:
            return False
        return descs is None or peer.covers(descs.kind, descs.numbers)

    def make_connection(self, remote_agent: _Name, backends: Sequence[str] = ()) -> None:
        """Adding the agent has already begun to connect."""
        self._node(backends)
        self._peer(remote_agent)

    def _peer(self, agent: _Name) -> Peer:
        name = _as_text(agent)
        if peer := self._peers.get(name):
            return peer
        if name == self.name:
            return self._load(self.get_agent_metadata())
        raise _errors.nixlNotFoundError(f"agent {name} has not been added, or has been removed or lost")

    def _check_current(self, peer: Peer) -> None:
        if self._peers.get(peer.name) is not peer and peer.name != self.name:
            raise _errors.nixlNotFoundError(
                f"agent {peer.name} has been removed or lost since this was prepared; prepare it again"
            )

    def _failure(self, error: memferry.Error, peer: Peer | None) -> Exception:
        """NIXL forgets a peer that has gone, and its callers ask `check_remote_metadata` to find that out."""
        failure = _errors.translate(error)
        if peer and isinstance(failure, _errors.nixlRemoteDisconnectError):
            with self._lock:
                if self._peers.get(peer.name) is peer:
                    del self._peers[peer.name]
            return _errors.nixlRemoteDisconnectError(f"agent {peer.name} is lost: {error}")
        return failure

    # Transfers

    def prep_xfer_dlist(
        self, agent_name: _Name, xfer_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixl_prepped_dlist_handle:
        """Besides descriptors, it takes an Nx5 array, whose rows also have a stride and a count."""
        width = _descriptors.STRIDED_WIDTH
        if _descriptors.is_ndarray(xfer_list) and xfer_list.shape[1:] == (width,):
            if mem_type is None:
                raise ValueError("strided descriptors need a mem_type")
            kind, numbers = MEMORY_TYPES[mem_type], _descriptors.flatten(xfer_list, width)
        else:
            descs = require(nixlXferDList, xfer_list, mem_type)
            kind, numbers, width = descs.kind, descs.numbers, _descriptors.WIDTH
        node = self._node(backends)
        peer = None if _as_text(agent_name) in ("", "NIXL_INIT_AGENT") else self._peer(agent_name)
        if not numbers:
            raise _errors.nixlNotFoundError("there are no descriptors to prepare")
        try:
            return nixl_prepped_dlist_handle(node.prepare(peer, kind, numbers, width), peer)
        except memferry.InvalidArgumentError as error:
            # NIXL has this one exception for any list that it cannot prepare.
            raise _errors.nixlNotFoundError(str(error)) from None
        except memferry.Error as error:
            raise self._failure(error, peer) from None

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        """The whole request is one batch, and so on a GPU one launch."""
        writes = _WRITES[operation]
        self._node(backends)
        ours, theirs, peer = local_xfer_side.blocks(), remote_xfer_side.blocks(), remote_xfer_side.peer
        if peer is None or local_xfer_side.peer is not None:
            raise _errors.nixlInvalidParamError(
                "the first list must be a local one, and the second an agent's"
            )
        self._check_current(peer)
        try:
            transfer = ours.pair(local_indices, theirs, remote_indices)
        except memferry.Error as error:
            raise self._failure(error, peer) from None
        return nixl_xfer_handle(transfer, peer, writes, self._notification(notif_msg))

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: _Name,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        writes = _WRITES[operation]
        ours, theirs = require(nixlXferDList, local_descs), require(nixlXferDList, remote_descs)
        node, peer = self._node(backends), self._peer(remote_agent)
        if ours.isEmpty() and theirs.isEmpty():
            raise _errors.nixlNotFoundError("there are no descriptors to transfer")
        try:
            transfer = node.pair_descriptors(peer, ours.kind, ours.numbers, theirs.kind, theirs.numbers)
        except memferry.Error as error:
            raise self._failure(error, peer) from None
        if not writes and ours.kind == nixlBind.DRAM_SEG:
            _huge_pages.ask_for(ours.numbers[0 :: _descriptors.WIDTH], ours.numbers[1 :: _descriptors.WIDTH])
        return nixl_xfer_handle(transfer, peer, writes, self._notification(notif_msg))

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes | str = b"") -> str:
        """Gives "DONE" or "PROC", and raises on failure. A finished transfer can be posted again."""
        self._check_current(handle.peer)
        try:
            return handle.post(self._notification(notif_msg))
        except memferry.Error as error:
            raise self._failure(error, handle.peer) from None

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """Gives "DONE" or "PROC", and raises on failure."""
        try:
            return handle.state()
        except memferry.Error as error:
            raise self._failure(error, handle.peer) from None

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlBind.nixlXferTelemetry:
        if not self._has_telemetry:
            raise _errors.nixlNoTelemetryError("capture_telemetry or NIXL_TELEMETRY_ENABLE switches it on")
        try:
            return handle.telemetry()
        except memferry.Error as error:
            raise self._failure(error, handle.peer) from None

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        return next(iter(self.backends))

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        """Cancels the transfer. Once this has returned, it touches no memory; if it still might, this raises."""
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    # Notifications

    def _notification(self, message: bytes | str) -> bytes | None:
        return self._header + as_bytes(message) if message else None

    def send_notif(
        self, remote_agent_name: _Name, notif_msg: bytes | str, backend: str | None = None
    ) -> None:
        self._node([backend] if backend else [])
        try:
            self._peer(remote_agent_name).notify(self._header + as_bytes(notif_msg))
        except memferry.Error as error:
            raise _errors.translate(error) from None

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """By sender, in the order of their arrival."""
        try:
            arrived = self._node(backends).notifications()
        except memferry.Error as error:
            raise _errors.translate(error) from None
        by_sender: dict[str, list[bytes]] = {}
        for sender, message in map(_notifications.split, arrived):
            by_sender.setdefault(sender, []).append(message)
        return by_sender

    def update_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """Adds the new notifications to `notifs`, and gives that."""
        with self._lock:
            for sender, messages in self.get_new_notifs(backends).items():
                self.notifs.setdefault(sender, []).extend(messages)
            return self.notifs

    def check_remote_xfer_done(
        self,
        remote_agent_name: str,
        lookup_tag: bytes,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        """Takes the agent's oldest notification that starts with the tag, or that contains it."""
        with self._lock:
            messages = self.update_notifs(backends).get(remote_agent_name, [])
            for index, message in enumerate(messages):
                if message.startswith(lookup_tag) if tag_is_prefix else lookup_tag in message:
                    del messages[index]
                    return True
        return False

    query_memory = _unsupported("query_memory", "only storage backends answer it")
    estimate_xfer_cost = _unsupported("estimate_xfer_cost", "`memferry bench` measures it")
    send_local_metadata = _unsupported("send_local_metadata", _NO_EXCHANGE)
    send_partial_agent_metadata = _unsupported("send_partial_agent_metadata", _NO_EXCHANGE)
    fetch_remote_metadata = _unsupported("fetch_remote_metadata", _NO_EXCHANGE)
    invalidate_local_metadata = _unsupported("invalidate_local_metadata", _NO_EXCHANGE)
    get_remote_descs = _unsupported("get_remote_descs", _NO_DEVICE_API)
    prep_mem_view = _unsupported("prep_mem_view", _NO_DEVICE_API)
    release_mem_view = _unsupported("release_mem_view", _NO_DEVICE_API)


def _as_text(name: _Name) -> str:
    return name.decode() if isinstance(name, bytes) else name

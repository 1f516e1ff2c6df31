"""Handing an agent to the real NIXL, for files and object stores, which memferry does not reach."""

import functools
import importlib
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from memferry.compat._nixl import _bindings
from memferry.compat._nixl._descriptors import DescriptorList
from memferry.compat._nixl._errors import nixlNotFoundError


@functools.cache
def _real_api() -> ModuleType | None:
    """The stand-in hides the name `nixl`, but the real code is in `nixl_cu12` or `nixl_cu13`."""
    packages = ["nixl_cu13", "nixl_cu12"]
    if torch := sys.modules.get("torch"):
        packages.insert(0, f"nixl_cu{str(torch.version.cuda).partition('.')[0]}")
    for package in packages:
        try:
            return importlib.import_module(f"{package}._api")
        except ImportError as error:
            # A broken NIXL must not keep memory from moving.
            if error.name != package:
                logging.getLogger("memferry").warning("%s cannot be imported: %s", package, error)
    return None


@functools.cache
def plugin_agent() -> Any:
    """A real agent with no backend, to ask about plugins, or `None` if NIXL is not installed."""
    api = _real_api()
    return api and api.nixl_agent("memferry-plugins", api.nixl_agent_config(backends=[]))


def plugins() -> list[str]:
    """The plugins of the real NIXL, or none if it is not installed."""
    return list(plugin_agent().get_plugin_list()) if plugin_agent() else []


def require_plugin(backend: str) -> None:
    if backend not in plugins():
        lack = "which has no such plugin" if plugin_agent() else "which is not installed"
        raise nixlNotFoundError(
            f"memferry's stand-in for NIXL moves only memory, as the backend UCX; "
            f"the backend {backend} takes the real NIXL, {lack}"
        )


def real_agent(name: str, config: _bindings.nixlAgentConfig, num_threads: int, backends: list[str]) -> Any:
    api = _real_api()
    assert api, "require_plugin has found it"
    settings = api.nixl_agent_config(
        enable_prog_thread=config.useProgThread,
        enable_listen_thread=config.useListenThread,
        listen_port=config.listenPort,
        capture_telemetry=config.captureTelemetry,
        num_threads=num_threads,
        backends=backends,
        sync_mode=api.nixl_thread_sync_t[config.syncMode.name],
    )
    return _forwarded(api.nixl_agent)(name, settings)


def public_members(agent: Any) -> dict[str, Any]:
    """The real agent's attributes, with methods that take the stand-in's lists and raise its exceptions."""
    members = {name: getattr(agent, name) for name in dir(agent) if not name.startswith("_")}
    return {name: _forwarded(member) if callable(member) else member for name, member in members.items()}


def _forwarded(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*map(_for_real, arguments), **{key: _for_real(keywords[key]) for key in keywords})
        except Exception as error:
            if type(error).__name__ not in _bindings.__all__:
                raise
            raise getattr(_bindings, type(error).__name__)(*error.args) from error

    return call


def _for_real(argument: Any) -> Any:
    api = _real_api()
    if not (api and isinstance(argument, DescriptorList)):
        return argument
    descs = [argument[index] for index in range(argument.descCount())]
    return getattr(api.nixlBind, type(argument).__name__)(getattr(api.nixlBind, argument.kind.name), descs)

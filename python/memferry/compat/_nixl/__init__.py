"""The stand-in for NIXL. Its modules and names are NIXL's, because callers import them as `nixl`."""

from memferry.compat._nixl import _api, _bindings, _utils, logging
from memferry.compat._nixl._api import (
    DEFAULT_COMM_PORT,
    nixl_agent,
    nixl_agent_config,
    nixl_backend_handle,
    nixl_prepped_dlist_handle,
    nixl_thread_sync_t,
    nixl_xfer_handle,
)

__all__ = [
    "DEFAULT_COMM_PORT",
    "_api",
    "_bindings",
    "_utils",
    "logging",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]


def __getattr__(name: str) -> object:
    """NIXL's package also has every public name of its submodules."""
    for module in (_bindings, _utils, logging):
        if not name.startswith("_") and name in vars(module):
            return vars(module)[name]
    raise AttributeError(f"memferry's stand-in for NIXL has no nixl.{name}")

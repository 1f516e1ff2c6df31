"""Stand-ins for the Python APIs of NIXL and Mooncake, which run their callers on memferry unchanged.

`memferry run --as nixl,mooncake -- COMMAND` switches them on from outside, and `install` from code.
"""

import importlib
import os
import sys
from pathlib import Path
from typing import Literal

from memferry._errors import InvalidArgumentError

__all__ = ["install"]

# A directory for each library, with one module that has the library's name. `memferry run` has this path too.
_SHIMS = Path(__file__).resolve().with_name("_shims")
# For each library, a module whose `__name__` shows whether the stand-in or the real one was imported.
_MAIN_MODULES = {"nixl": "nixl._api", "mooncake": "mooncake.engine"}


def install(*libraries: Literal["nixl", "mooncake"]) -> None:
    """Makes importing these libraries give memferry's stand-ins, here and in processes that are started from here.

    Call it before anything imports them. It changes `sys.path` and `PYTHONPATH`, and cannot be undone.
    """
    if not libraries:
        raise InvalidArgumentError("name the libraries to stand in for: 'nixl', 'mooncake' or both")
    for library in libraries:
        if library not in _MAIN_MODULES:
            raise InvalidArgumentError(
                f"there is no stand-in for {library!r}, only for 'nixl' and 'mooncake'"
            )
        provider = getattr(sys.modules.get(_MAIN_MODULES[library]), "__name__", "")
        if sys.modules.get(library) and not provider.startswith(__name__):
            raise InvalidArgumentError(
                f"the real {library} has already been imported; call install first, "
                f"or start the program with `memferry run --as {library}`"
            )
    for library in libraries:
        shim = str(_SHIMS / library)
        sys.path[:] = [shim, *(entry for entry in sys.path if entry != shim)]
        inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
        os.environ["PYTHONPATH"] = os.pathsep.join([shim, *(entry for entry in inherited if entry != shim)])
    importlib.invalidate_caches()

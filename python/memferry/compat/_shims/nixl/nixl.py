"""With this directory on the path, `nixl` and its submodules are memferry's stand-in."""

import importlib
import runpy
import sys
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[1] / "find_memferry.py"))

for submodule in ["._api", "._bindings", "._utils", ".logging", ""]:
    sys.modules[f"nixl{submodule}"] = importlib.import_module(f"memferry.compat._nixl{submodule}")

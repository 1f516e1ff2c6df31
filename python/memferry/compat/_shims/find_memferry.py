"""Imports the memferry that this file is part of, if the running Python has none.

`memferry run` may be installed apart from the program that it starts, as pipx does. memferry needs no other package, so
it can be loaded from where it is. The wheel for Python 3.11 also loads in later versions, but that for 3.10 only in 3.10.
"""

import importlib.util
import sys
from pathlib import Path

if "memferry" not in sys.modules and importlib.util.find_spec("memferry") is None:
    spec = importlib.util.spec_from_file_location("memferry", Path(__file__).parents[2] / "__init__.py")
    assert spec and spec.loader
    sys.modules["memferry"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["memferry"])

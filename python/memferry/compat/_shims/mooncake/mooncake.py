"""With this directory on the path, `mooncake.engine` is memferry's stand-in.

The rest of the package, such as its store, stays the real one where that is installed.
"""

import importlib
import importlib.util
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

here = Path(__file__).resolve().parent
runpy.run_path(str(here.with_name("find_memferry.py")))
engine = importlib.import_module("memferry.compat._mooncake.engine")

elsewhere = [entry for entry in sys.path if Path(entry).resolve().parent.name != here.parent.name]
spec = PathFinder.find_spec("mooncake", elsewhere) or ModuleSpec("mooncake", None, is_package=True)
package = importlib.util.module_from_spec(spec)
vars(package)["engine"] = engine
sys.modules.update({"mooncake": package, "mooncake.engine": engine})
if spec.loader:
    spec.loader.exec_module(package)

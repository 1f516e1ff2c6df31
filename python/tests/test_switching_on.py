"""`memferry run --as` and `compat.install`."""

import importlib.metadata
import importlib.util
import subprocess
import sys
import venv

import memferry
import memferry.compat
import pytest
from conftest import run, run_python

RUN = [sys.executable, "-m", "memferry", "run"]
# Prints, for each library, whether it is a stand-in.
REPORT = """
import importlib
for name in ("nixl._api", "mooncake.engine"):
    try:
        print(importlib.import_module(name).__name__.startswith("memferry."))
    except ImportError:
        print(False)
"""
IN_A_CHILD = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {REPORT!r}], check=True)"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--as", "nixl"], "True False"),
        (["--as", "mooncake"], "False True"),
        (["--as", "nixl,mooncake"], "True True"),
        ([], "False False"),
    ],
)
def test_run_switches_on_what_is_named_in_grandchildren_too(flags, expected):
    assert run(*RUN, *flags, "--", sys.executable, "-c", IN_A_CHILD).stdout.split() == expected.split()


def test_run_preloads_libucp_only_if_that_is_named_and_keeps_the_python_path():
    show = ["--", "sh", "-c", 'echo "$LD_PRELOAD"; echo "$PYTHONPATH"']
    preload, path = run(
        *RUN, "--as", "nixl", "--", *RUN, "--as", "nixl", *show, PYTHONPATH="/mine"
    ).stdout.splitlines()
    assert "libucp" not in preload and path.endswith("/nixl:/mine") and path.count(":") == 1
    preload, path = run(*RUN, "--as", "ucx,nixl", *show, PYTHONPATH="").stdout.splitlines()
    assert "libucp" in preload and path.endswith("/nixl")


def test_run_reaches_a_python_that_has_neither_memferry_nor_the_libraries(tmp_path):
    venv.create(tmp_path)
    use = "import nixl, mooncake.engine; print(nixl.nixl_agent('a').name, mooncake.engine.TransferEngine().get_rpc_port())"
    assert run(*RUN, "--as", "nixl,mooncake", "--", tmp_path / "bin/python", "-c", use).stdout == "a 0\n"


def test_run_names_the_choices_for_an_unknown_library():
    refused = subprocess.run(
        [*RUN, "--as", "nccl", "--", "true"], capture_output=True, text=True, check=False
    )
    assert refused.returncode and "ucx, nixl, mooncake" in refused.stderr


def test_install_holds_here_and_in_children_and_may_be_repeated():
    install = "import memferry.compat; memferry.compat.install('nixl', 'mooncake')\n"
    assert run_python(install + REPORT + install + IN_A_CHILD).stdout.split() == ["True"] * 4


def test_install_refuses_what_it_cannot_do():
    with pytest.raises(memferry.InvalidArgumentError, match="no stand-in for 'ucx'"):
        memferry.compat.install("ucx")
    run_python("""
        import memferry.compat, pytest, sys, types
        sys.modules["nixl"] = types.ModuleType("nixl")
        with pytest.raises(memferry.InvalidArgumentError, match="the real nixl has already been imported"):
            memferry.compat.install("nixl")
    """)


@pytest.mark.skipif(not importlib.util.find_spec("mooncake"), reason="the real Mooncake is not installed")
def test_the_rest_of_mooncake_stays_the_real_one():
    code = "import mooncake.mooncake_config as config, mooncake; print(config.__name__, mooncake.engine.__name__)"
    names = run(*RUN, "--as", "mooncake", "--", sys.executable, "-c", code).stdout.split()
    assert names == ["mooncake.mooncake_config", "memferry.compat._mooncake.engine"]


def test_the_wheel_provides_neither_name():
    providers = importlib.metadata.packages_distributions()
    assert "memferry" not in providers.get("nixl", []) + providers.get("mooncake", [])

"""Setting up network namespaces, as root of a user namespace."""

import ctypes
import os
import subprocess

CLONE_NEWNET = 0x40000000


def shell(*commands: str) -> None:
    environment = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    for command in commands:
        subprocess.run(command.split(), env=environment, check=True)


def enter_new_network() -> None:
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        raise OSError("cannot make a network namespace")

"""Keeping serving stacks off the network: Ray and vLLM report usage and probe for clouds unless they are told not to."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

_QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
# Brings loopback up, which `ip` would do, but not every host has that.
_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def quiet_environment(home: Path) -> dict[str, str]:
    """The variables that switch all that off, with an empty directory as the home."""
    # Even with its statistics off, Ray asks the metadata addresses of clouds unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return _QUIET | {"HOME": str(home)}


def isolated(command: Sequence[object]) -> list[str]:
    """The command, in a network namespace of its own that has only loopback."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, sys.executable, "-c", _LOOPBACK_UP, *map(str, command)]

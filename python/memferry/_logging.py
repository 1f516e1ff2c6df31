"""Passes the library's logs to the logger `memferry`."""

import logging
import os
import select
import threading
from collections.abc import Mapping

from memferry import _native

_logger = logging.getLogger("memferry")
_lock = threading.RLock()
_is_listening = False

_LEVELS = {
    **dict.fromkeys(["off", "none"], logging.CRITICAL),
    **dict.fromkeys(["error", "fatal"], logging.ERROR),
    **dict.fromkeys(["warn", "warning", "diag"], logging.WARNING),
    "info": logging.INFO,
}


def deliver() -> None:
    with _lock:
        for level, message in _native.take_logs():
            _logger.log(level, "%s", message)


def _listen(descriptor: int) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    while poller.poll():
        deliver()


def start(settings: Mapping[str, object] | None) -> None:
    """Starts the log thread and sets the level. Each new worker calls this, so importing starts no thread."""
    global _is_listening
    with _lock:
        if not _is_listening:
            _is_listening = True
            descriptor = _native.log_descriptor()
            threading.Thread(target=_listen, args=(descriptor,), name="memferry-logs", daemon=True).start()
    level = (settings or {}).get("log_level") or os.getenv("MEMFERRY_LOG_LEVEL") or os.getenv("UCX_LOG_LEVEL")
    if level:
        _logger.setLevel(_LEVELS.get(str(level).strip(" \t\r\n\"'").lower(), logging.DEBUG))
        if not _logger.hasHandlers():
            _logger.addHandler(logging.StreamHandler())


def _reset_after_fork() -> None:
    global _lock, _is_listening
    _lock, _is_listening = threading.RLock(), False


os.register_at_fork(after_in_child=_reset_after_fork)

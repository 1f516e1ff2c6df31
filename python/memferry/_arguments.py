"""Checks of arguments, for the classes that are written in Python. Each error names the argument, and not its value."""

import binascii
import operator
from collections.abc import Mapping
from typing import Any

from memferry._errors import InvalidKeyError


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"argument '{name}': expected {expected}, not {type(value).__name__}")


def check_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise wrong_type(name, f"a memferry.{expected.__name__}", value)


def check_named_tensors(tensors: object) -> None:
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise wrong_type("tensors", "a mapping from strings to tensors, such as model.state_dict()", tensors)


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise wrong_type(name, "an integer", value) from None


def key_bytes(key: object, source: str) -> bytes:
    """The bytes of a key that came from the class `source`, as bytes or as text."""
    if not isinstance(key, str | bytes | bytearray | memoryview):
        raise wrong_type("key", f"the bytes or text of {source}.key()", key)
    given = key.encode(errors="replace") if isinstance(key, str) else bytes(key)
    # A key in bytes starts with "MF", which hexadecimal text cannot.
    if given.startswith(b"MF"):
        return given
    try:
        return binascii.unhexlify(given.strip())
    except ValueError:
        raise InvalidKeyError(
            f"this is not the key of a {source}: it is not from {source}.key() or key_text()"
        ) from None

"""Notifications that carry a name. NIXL and Mooncake tell a receiver who notified, even if it never heard of them."""

# The worker's settings. NIXL and Mooncake keep notifications until they are collected. Ray never collects them,
# so under memferry's usual budget its transfers would eventually stall.
SETTINGS = {"receive_budget": "inf"}

_LENGTH_SIZE = 4


def header(name: str) -> bytes:
    """What goes before each message under this name."""
    encoded = name.encode()
    return len(encoded).to_bytes(_LENGTH_SIZE, "little") + encoded


def split(notification: bytes) -> tuple[str, bytes]:
    """The name and the message."""
    end = _LENGTH_SIZE + int.from_bytes(notification[:_LENGTH_SIZE], "little")
    return notification[_LENGTH_SIZE:end].decode(errors="replace"), notification[end:]

"""`nixl._utils`: raw host memory, which NIXL's tests and examples use."""

import ctypes

# What O_DIRECT needs, for those who hand the memory to a storage backend.
_ALIGNMENT = 4096

_libc = ctypes.CDLL(None)
_libc.memalign.restype = ctypes.c_void_p
_libc.memalign.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]


def malloc_passthru(size: int) -> int:
    """The address of `size` new bytes, or 0."""
    return _libc.memalign(_ALIGNMENT, size) or 0


def free_passthru(address: int) -> None:
    """Frees what `malloc_passthru` gave."""
    _libc.free(address)


def ba_buf(address: int, size: int) -> None:
    """Fills the memory with the byte 0xba."""
    ctypes.memset(address, 0xBA, size)


def verify_transfer(first: int, second: int, size: int) -> None:
    """Raises `AssertionError` unless the same bytes are at both addresses."""
    if ctypes.string_at(first, size) != ctypes.string_at(second, size):
        raise AssertionError(f"the {size} bytes at {first:#x} differ from those at {second:#x}")

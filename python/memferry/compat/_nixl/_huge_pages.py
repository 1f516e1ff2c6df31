"""Asking for huge pages beneath host memory that a read is about to fill.

Ray reads each object into fresh tensors, and faulting in their small pages takes twice as long as the copy.
"""

import ctypes
import mmap
from collections.abc import Sequence

from memferry._slabs import HUGE_PAGE

# A range of this length holds a whole huge page wherever it starts.
_MIN_LENGTH = 2 * HUGE_PAGE

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def ask_for(addresses: Sequence[int], lengths: Sequence[int]) -> None:
    """Only pages that lie wholly within a range are advised, so the read takes no more memory than without."""
    if max(lengths) < _MIN_LENGTH:
        return
    for address, length in zip(addresses, lengths, strict=True):
        if length >= _MIN_LENGTH:
            skipped = -address % HUGE_PAGE
            # A kernel without huge pages refuses, which does no harm.
            _madvise(address + skipped, (length - skipped) // HUGE_PAGE * HUGE_PAGE, mmap.MADV_HUGEPAGE)

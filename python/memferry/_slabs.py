"""Host memory for tensors that are about to be received.

The kernel takes longer to supply and zero fresh pages than a transfer takes to fill them. So received tensors lie in
*slabs* of huge pages, and a slab whose tensors have all been freed is kept for a while, for the next transfer.
"""

import collections
import contextlib
import mmap
import queue
import threading
import time
import weakref

HUGE_PAGE = 2 << 20


class SlabPool:
    """Any thread may call it. It never holds more memory than was once in use at the same time."""

    def __init__(self, keep_seconds: float = 10.0) -> None:
        """A slab that nobody has taken again is unmapped after `keep_seconds`, or at most twice that."""
        self._keep_seconds = keep_seconds
        # The garbage collector may free a slab on a thread that holds the lock. So `_free` takes no lock: it only
        # appends to `_idle` and to `_wakeups`.
        self._lock = threading.Lock()
        # Each slab with the time when it was freed, the oldest first. Dropping one unmaps it.
        self._idle: collections.deque[tuple[mmap.mmap, float]] = collections.deque()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sweeper: threading.Thread | None = None

    def take(self, length: int) -> memoryview:
        """At least `length` bytes, with any contents. The slab comes back when the view is garbage-collected."""
        length += -length % HUGE_PAGE
        with self._lock:
            if self._sweeper is None:
                self._sweeper = threading.Thread(target=self._sweep, name="memferry-slabs", daemon=True)
                self._sweeper.start()
            slab = self._reuse(length) or self._map(length)
        view = memoryview(slab)
        weakref.finalize(view, self._free, slab).atexit = False
        return view

    def _reuse(self, length: int) -> mmap.mmap | None:
        for index in reversed(range(len(self._idle))):
            slab, _ = self._idle[index]
            if len(slab) == length:
                del self._idle[index]
                return slab
        return None

    def _map(self, length: int) -> mmap.mmap:
        """Unmaps as many idle bytes first, so that slabs of lengths which never come again do not pile up."""
        unmapped = 0
        while self._idle and unmapped < length:
            unmapped += len(self._idle.popleft()[0])
        slab = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
        # A kernel without huge pages refuses the advice.
        with contextlib.suppress(OSError):
            slab.madvise(mmap.MADV_HUGEPAGE)
        return slab

    def _free(self, slab: mmap.mmap) -> None:
        self._idle.append((slab, time.monotonic()))
        if self._wakeups.empty():
            self._wakeups.put(None)

    def _sweep(self) -> None:
        while True:
            self._wakeups.get()
            while self._idle:
                time.sleep(self._keep_seconds)
                with self._lock:
                    while self._idle and time.monotonic() - self._idle[0][1] >= self._keep_seconds:
                        self._idle.popleft()

"""The host memory into which the Ray transport receives."""

import io
import time
import weakref

import pytest
from memferry._slabs import HUGE_PAGE, SlabPool


def take(pool, length):
    """A view, and a reference to its slab that dies when the slab is unmapped."""
    view = pool.take(length)
    return view, weakref.ref(view.obj)


def test_a_slab_is_reused_only_after_it_was_freed():
    pool = SlabPool()
    first, first_slab = take(pool, HUGE_PAGE + 1)
    assert len(first) == 2 * HUGE_PAGE
    second = pool.take(2 * HUGE_PAGE)
    assert second.obj is not first_slab()
    del first
    assert pool.take(2 * HUGE_PAGE).obj is first_slab()


def test_a_new_length_displaces_as_many_idle_bytes():
    pool = SlabPool()
    views, slabs = zip(*(take(pool, HUGE_PAGE) for _ in range(4)), strict=True)
    del views
    pool.take(3 * HUGE_PAGE)
    assert sum(slab() is not None for slab in slabs) == 1


def test_idle_slabs_are_unmapped_without_any_call():
    pool = SlabPool(keep_seconds=0.01)
    for _ in range(2):
        slab, deadline = take(pool, 1)[1], time.monotonic() + 30
        while slab() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
        assert slab() is None


def test_tensors_in_slabs_are_aligned_apart_and_outlive_their_neighbours():
    torch = pytest.importorskip("torch")
    from memferry import _tensors

    pool = SlabPool()
    metas = [
        ((3,), torch.int8),
        ((), torch.float64),
        ((0, 2), torch.int32),
        ((300, 1001), torch.bfloat16),
    ] * 20
    metas.insert(30, ((5 << 20,), torch.uint8))

    def filled(value_of):
        parts = _tensors.Destination(metas, [_tensors.Form("cpu")] * len(metas), pool).parts()
        return [part.fill_(value_of(index)) for index, part in enumerate(parts)]

    parts = filled(int)
    assert [(part.shape, part.dtype) for part in parts] == metas
    assert all(part.eq(index).all() and part.data_ptr() % 64 == 0 for index, part in enumerate(parts))

    kept = parts[3][1:]
    torch.save(parts[0], saved := io.BytesIO())
    assert saved.tell() < 4096
    del parts
    filled(lambda _: 0)
    assert kept.eq(3).all()


def test_a_slab_that_a_peer_could_still_write_is_not_reused(worker):
    torch = pytest.importorskip("torch")
    from memferry import _tensors

    pool = SlabPool()

    def buffers():
        return _tensors.Destination([((HUGE_PAGE,), torch.uint8)], [_tensors.Form("cpu")], pool).buffers

    first = buffers()
    address, region = first[0].data_ptr(), worker.register_all(first)
    first.clear()
    assert buffers()[0].data_ptr() != address
    region.revoke().wait()
    assert buffers()[0].data_ptr() == address

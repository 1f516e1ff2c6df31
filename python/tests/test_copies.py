"""`Worker.copy`, between a worker's own regions in host memory."""

import asyncio
import gc

import memferry
import pytest


def test_blocks_spans_and_views(worker):
    source, destination = worker.register(b"aaAAbbBBccCC"), worker.register_all([bytearray(6), bytearray(4)])
    batch = memferry.Batch().blocks(source.view(row_size=2, row_stride=4), [2, 0], destination, [0, 2], 2)
    batch.spans(source, [2, 10], destination.view(part=1, offset=1), [0, 1], [1, 2])
    done = worker.copy(batch).wait(10)
    assert (done.length, done.path, done.buffer) == (7, "in-process", None)
    assert destination.revoke().wait(10).buffer == [b"cc\0\0aa", b"\0ACC"]


def test_the_rights_of_peers_do_not_bind_the_owner_and_a_batch_keeps_both_regions(worker):
    target = bytearray(3)
    batch = memferry.Batch().whole(
        worker.register(bytearray(b"abc"), "write"), worker.register(target, "read")
    )
    gc.collect()

    async def copy():
        return await worker.copy(batch)

    assert asyncio.run(copy()).length == 3 and target == b"abc"


def test_within_one_region(worker):
    region = worker.register(bytearray(b"ab.."))
    worker.copy(memferry.Batch().blocks(region, [0, 1], region, [3, 2], 1)).wait(10)
    assert region.read() == b"abba"


def test_whole_follows_the_strides_of_both_sides(worker):
    numpy = pytest.importorskip("numpy")
    source, destination = numpy.arange(12).reshape(3, 4), numpy.zeros((3, 5), int)
    worker.copy(
        memferry.Batch().whole(worker.register(source[:, 1:3]), worker.register(destination[:, 3:]))
    ).wait(10)
    assert destination.tolist() == [[0, 0, 0, 1, 2], [0, 0, 0, 5, 6], [0, 0, 0, 9, 10]]
    with pytest.raises(memferry.InvalidArgumentError, match="cannot be copied whole"):
        memferry.Batch().whole(worker.register(source), worker.register(source.copy().T))


def test_an_empty_batch_is_done(worker):
    assert worker.copy(memferry.Batch()).wait(10).length == 0


def test_mistakes_move_nothing(worker):
    source, destination = worker.register(b"abcd"), worker.register(bytearray(4))
    with memferry.Worker() as other:
        foreign, peer = other.register(bytearray(4)), worker.connect(other.address())
        for submit, first, second, ids, error in [
            (worker.copy, source, destination, [0, 2], memferry.OutOfBoundsError),
            (worker.copy, destination, source, [0, 1], memferry.AccessDeniedError),
            (worker.copy, source, foreign, [0, 1], memferry.InvalidArgumentError),
            (worker.copy, source, peer.open(foreign.key()), [0, 1], memferry.InvalidArgumentError),
            (peer.put, source, destination, [0, 1], memferry.InvalidArgumentError),
        ]:
            with pytest.raises(error):
                submit(memferry.Batch().blocks(first, [0, 1], second, ids, 2)).wait(10)
        assert destination.read() == foreign.read() == bytes(4)
    with pytest.raises(TypeError, match="for Worker.copy a Region"):
        memferry.Batch().whole(source, bytearray(4))
    with pytest.raises(memferry.InvalidArgumentError, match="4 bytes"):
        memferry.Batch().whole(source, worker.register(bytearray(5)))


def test_a_revoked_destination_is_refused(worker):
    source, destination = worker.register(b"abcd"), worker.register(bytearray(4))
    batch = memferry.Batch().whole(source, destination)
    worker.copy(batch).wait(10)
    destination.revoke().wait(10)
    with pytest.raises(memferry.RevokedError):
        worker.copy(batch).wait(10)
    with pytest.raises(memferry.RevokedError):
        memferry.Batch().whole(source, destination)

"""Regions of arrays that are not contiguous, checked against NumPy's own assignment."""

import itertools
import math
import zlib

import memferry
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

# Each gives an array of the shape (2, 3, 4) in a base of 512 elements.
LAYOUTS = {
    "contiguous": lambda base: base[5:29].reshape(2, 3, 4),
    "column": lambda base: base[1:48:2].reshape(2, 3, 4),
    "rows": lambda base: base[:42].reshape(2, 3, 7)[..., 2:6],
    "box": lambda base: base.reshape(8, 8, 8)[1:3, 2:5, 3:7],
    "sparse box": lambda base: base.reshape(4, 8, 16)[::2, 1:7:2, 1:13:3],
    "transposed": lambda base: base[:24].reshape(4, 3, 2).T,
    "transposed box": lambda base: base.reshape(8, 8, 8)[1:5, 2:5, 3:5].T,
    "reversed": lambda base: base[:24].reshape(2, 3, 4)[:, ::-1],
    "reversed box": lambda base: base.reshape(8, 8, 8)[1:3, 4:1:-1, 3:7],
}


def order_of(name):
    return next((order for order in ["transposed", "reversed"] if order in name), "C")


def numbered(dtype="i4"):
    return (np.arange(512) % 251 + 1).astype(dtype)


@pytest.fixture(params=["sm", "tcp"])
def sides(request):
    """The local worker, the remote one, and the endpoint from the first to the second."""
    with (
        memferry.Worker(transports=request.param) as local,
        memferry.Worker(transports=request.param) as remote,
    ):
        yield local, remote, local.connect(remote.address())


@pytest.fixture
def peer(worker):
    return worker.connect(worker.address())


@pytest.mark.parametrize("dtype", ["u1", "i4"])
@pytest.mark.parametrize("direction", ["get", "put"])
def test_whole_copies_the_elements_alone_or_refuses(sides, direction, dtype):
    local, remote, peer = sides
    for source_name, destination_name in itertools.product(LAYOUTS, repeat=2):
        base, expected = np.zeros(512, dtype), np.zeros(512, dtype)
        source, destination = LAYOUTS[source_name](numbered(dtype)), LAYOUTS[destination_name](base)
        ours, theirs = (destination, source) if direction == "get" else (source, destination)
        owned = remote.register(theirs)
        regions = local.register(ours), peer.open(owned.key())
        if order_of(source_name) == order_of(destination_name):
            assert getattr(peer, direction)(memferry.Batch().whole(*regions)).wait().length == source.nbytes
            LAYOUTS[destination_name](expected)[...] = source
        else:
            with pytest.raises(memferry.InvalidArgumentError, match="register contiguous copies"):
                memferry.Batch().whole(*regions)
        assert np.array_equal(base, expected), (source_name, destination_name)


@pytest.mark.parametrize("name", LAYOUTS)
def test_get_into_and_put_from_move_the_first_elements_or_refuse(sides, name):
    _, remote, peer = sides
    most = {"contiguous": 24, "column": 24, "rows": 24, "box": 12, "sparse box": 4}
    most |= {"transposed": 4, "transposed box": 4, "reversed": 0, "reversed box": 0}
    for count in [0, 4, 12, 24]:
        base, expected = numbered(), numbered()
        array, data = LAYOUTS[name](base), -np.arange(count, dtype="i4")
        region = remote.register_all([bytearray(1), array])
        theirs = peer.open(region.key()).view(part=1)
        if count <= most[name]:
            assert np.array_equal(
                peer.get_into(np.empty_like(data), theirs).wait().buffer, array.flat[:count]
            )
            peer.put_from(data, theirs).wait()
            LAYOUTS[name](expected).flat[:count] = data
        else:
            for operation in [peer.get_into, peer.put_from]:
                with pytest.raises(memferry.InvalidArgumentError, match=r"view\(part=1, offset=0\)"):
                    operation(data, theirs)
        assert np.array_equal(base, expected), count


def test_whole_takes_many_axes_and_mixed_parts(worker, peer):
    shape = (3, 4, 3, 4, 3)
    source, base = np.arange(1, math.prod(shape) + 1).reshape(shape), np.zeros(shape, int)
    corner = np.s_[::2, 1:, ::2, 1:, ::2]
    flat, column = np.zeros(3, int), np.arange(6)[::2]
    theirs = worker.register_all([source[corner].copy(), b"", column, b"x"])
    ours = worker.register_all([base[corner], bytearray(), flat, byte := bytearray(1)])
    peer.get(memferry.Batch().whole(ours, peer.open(theirs.key()))).wait()
    assert np.array_equal(base[corner], source[corner]) and np.count_nonzero(base) == source[corner].size
    assert flat.tolist() == [0, 2, 4] and byte == b"x"


def test_arrays_that_repeat_elements_pair_only_with_their_like(worker, peer):
    for repeat in [
        lambda base: np.lib.stride_tricks.as_strided(base, (5, 6), (0, base.itemsize)),
        lambda base: sliding_window_view(base, 3, writeable=True),
    ]:
        source, destination = np.arange(6), np.zeros(6, int)
        region = worker.register(repeat(source))
        theirs = peer.open(region.key())
        peer.get(memferry.Batch().whole(worker.register(repeat(destination)), theirs)).wait()
        assert np.array_equal(destination, source)
        with pytest.raises(memferry.InvalidArgumentError, match="repeats its elements"):
            memferry.Batch().whole(worker.register(repeat(destination).copy()), theirs)


def test_what_does_not_agree_is_named(worker, peer):
    region = worker.register(np.zeros((2, 4))[:, :3])
    theirs = peer.open(region.key())
    for ours, words in [
        ([np.zeros((3, 4))[:, :2]], "different shapes"),
        ([np.zeros(7)], "56 bytes of elements here but 48"),
        ([np.zeros(6), np.zeros(6)], "2 parts"),
    ]:
        with pytest.raises(memferry.InvalidArgumentError, match=words):
            memferry.Batch().whole(worker.register_all(ours), theirs)
    with pytest.raises(memferry.OutOfBoundsError, match="to include its gaps"):
        peer.put_from(np.ones(7), theirs)
    with pytest.raises(memferry.InvalidArgumentError, match="evenly spaced"):
        peer.put_from(np.ones(4), theirs)


def test_explicit_offsets_address_the_bytes_in_memory(worker, peer):
    base, flat = np.arange(6), np.zeros(5, int)
    region, ours = worker.register(base[::-2]), worker.register(flat)
    theirs = peer.open(region.key())
    assert theirs.lengths == region.lengths == [40]
    assert peer.get_into(np.zeros(5, int), theirs.view(offset=0)).wait().buffer.tolist() == [1, 2, 3, 4, 5]
    rows = theirs.view(row_size=8, row_stride=24)
    assert peer.get_into(np.zeros(2, int), rows).wait().buffer.tolist() == [1, 4]
    peer.get(memferry.Batch().spans(ours, [0], theirs, [8], [16]).blocks(ours, [4], theirs, [3], 8)).wait()
    assert flat.tolist() == [2, 3, 0, 0, 4]
    assert peer.atomic(theirs.view(offset=0), "add", 1).wait().previous == 1


def test_atomics_and_writes_spare_the_gaps(worker, peer):
    base = np.zeros(8, "i4")
    region = worker.register(base[::2])
    theirs = peer.open(region.key())
    peer.atomic(theirs, "add", 7, size=4).wait()
    with pytest.raises(memferry.InvalidArgumentError, match="name the word"):
        peer.atomic(theirs, "swap", 1 << 40)
    with pytest.raises(memferry.InvalidArgumentError, match="pass offset=0"):
        region.write(np.ones(4, "i4"))
    assert base.tolist() == [7, 0, 0, 0, 0, 0, 0, 0]
    region.write(np.full(3, 2, "i4"), offset=0)
    region.write(np.ones(1, "i4"))
    assert base.tolist() == [1, 2, 2, 0, 0, 0, 0, 0]
    transposed = worker.register(base.reshape(2, 4).T)
    transposed.write(transposed.read())
    assert base.tolist() == [1, 2, 2, 0, 0, 0, 0, 0]


def test_a_lease_carries_the_strides(worker, peer):
    lease = worker.register(np.arange(6)[1::2]).lease()
    assert peer.get_into(np.zeros(3, int), peer.open(lease.key())).wait().buffer.tolist() == [1, 3, 5]


def test_only_strided_regions_have_a_key_of_their_own_form(worker, peer):
    assert worker.register_all([np.zeros((3, 1)).T, np.zeros((0, 4))[:, ::2]]).key().startswith(b"MFky")
    key = worker.register(np.zeros(6)[::2]).key()
    for index in range(len(key)):
        for damaged in [key[:index], key[:index] + bytes([key[index] ^ 1]) + key[index + 1 :]]:
            with pytest.raises(memferry.InvalidKeyError):
                peer.open(damaged)

    def with_checksum(body):
        return body + zlib.crc32(body).to_bytes(4, "little")

    with pytest.raises(memferry.VersionMismatchError):
        peer.open(with_checksum(key[:4] + b"\2" + key[5:-4]))
    # The last byte of the body is the stride, which then no longer fits the part.
    with pytest.raises(memferry.InvalidKeyError):
        peer.open(with_checksum(key[:-5] + b"\x40"))

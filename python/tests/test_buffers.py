"""What can be a buffer, on the host."""

import array
import ctypes
import gc
import mmap
import weakref

import memferry
import numpy as np
import pytest

torch = pytest.importorskip("torch")
RANDOM = np.random.default_rng(0)


class OnlyDlpack:
    def __init__(self, array, legacy=False):
        self.array, self.legacy = array, legacy

    def __dlpack__(self, **options):
        if self.legacy and options:
            raise TypeError("unexpected keyword")
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("size", [24, 300_000])
@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "int64", "complex64"]
)
def test_pytorch_dtypes_arrive_bit_for_bit(echo, dtype, size):
    source = torch.frombuffer(bytearray(RANDOM.bytes(size)), dtype=getattr(torch, dtype))
    destination = torch.empty_like(source)
    got = echo(source, destination)
    assert got.buffer is destination and got.length == size
    assert torch.equal(destination.view(torch.uint8), source.view(torch.uint8))


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float8_e4m3fn", "datetime64[s]", "U3", "i4,f8", ">i2", "bool"]
)
def test_numpy_dtypes_arrive_bit_for_bit(echo, dtype):
    pytest.importorskip("ml_dtypes")
    source = np.frombuffer(RANDOM.bytes(120), dtype=dtype)
    assert echo(source, np.empty_like(source)).buffer.tobytes() == source.tobytes()


def test_every_protocol_is_a_source_and_a_destination(echo):
    def raw(data):
        owner = ctypes.create_string_buffer(data, len(data))
        return memferry.RawBuffer(ctypes.addressof(owner), len(data), owner=owner), owner

    def filled(buffer, data):
        memoryview(buffer)[:] = data
        return buffer, buffer

    makers = [
        raw,
        lambda data: (buffer := bytearray(data), buffer),
        lambda data: (buffer := array.array("d", data), buffer),
        lambda data: (buffer := memoryview(bytearray(b"x" + data))[1:], buffer),
        lambda data: filled(mmap.mmap(-1, len(data)), data),
        lambda data: filled(memferry.SharedBuffer(len(data)), data),
        lambda data: (OnlyDlpack(buffer := np.frombuffer(bytearray(data), "f4").reshape(2, -1)), buffer),
        lambda data: (OnlyDlpack(buffer := np.frombuffer(bytearray(data), "f8"), legacy=True), buffer),
    ]
    for make in makers:
        data = RANDOM.bytes(64)
        destination, beneath = make(bytes(64))
        echo(make(data)[0], destination)
        assert bytes(beneath) == data


def test_scalars_parameters_and_empty_arrays(echo, worker):
    assert echo(np.float64(1.5), torch.zeros((), dtype=torch.float64)).buffer == 1.5
    assert echo(torch.nn.Parameter(torch.ones(3)), np.zeros(3, "f4")).buffer.tolist() == [1, 1, 1]
    assert echo(np.array(7), np.array(0)).buffer == 7
    assert worker.register_all([b"", np.zeros((0, 3))[:, ::2], torch.zeros(3, 0).T]).lengths == [0, 0, 0]


def test_jax_is_a_source_but_no_destination(echo, worker):
    jnp = pytest.importorskip("jax.numpy")
    source = jnp.arange(100, dtype=jnp.bfloat16) * 3
    assert echo(source, torch.zeros(100, dtype=torch.bfloat16)).buffer.tolist() == source.tolist()
    with pytest.raises(memferry.AccessDeniedError, match="read-only"):
        worker.recv(source)


def test_a_strided_array_registers_the_span_beneath(worker):
    cache = torch.arange(2 * 3 * 4, dtype=torch.int16).reshape(2, 3, 4)
    whole = cache.numpy().tobytes()
    assert worker.register(cache.permute(2, 0, 1)).read() == whole
    assert worker.register(cache[:, 1, 1:3]).read() == whole[10:38]
    assert worker.register(cache.numpy()[::-1, :, ::-1]).read() == whole
    assert worker.register(OnlyDlpack(cache.numpy().T)).read() == whole
    assert worker.register(cache[0, 0].expand(5, 4)).lengths == [8]


@pytest.mark.parametrize(
    ("buffer", "cure"),
    [
        (torch.zeros(3, 4).T, "contiguous"),
        (np.zeros(8)[::2], "contiguous"),
        (np.zeros(8)[::-1], "contiguous"),
        (torch.zeros(4).expand(2, 4), "contiguous"),
        (memoryview(bytearray(8))[::2], "contiguous"),
        (torch.zeros(2, dtype=torch.complex64).conj(), "resolve_conj"),
        (torch.zeros(3, device="meta"), "cpu or cuda"),
        (torch.zeros(3).to_sparse(), "plain tensors"),
        (np.array([None, 1]), "serialise"),
        (memferry.RawBuffer(-1, 8), "valid memory"),
    ],
)
def test_what_cannot_move_exactly_is_refused_with_the_cure(worker, buffer, cure):
    for operation in [worker.connect(worker.address()).send, worker.recv]:
        with pytest.raises(memferry.InvalidArgumentError, match=cure):
            operation(buffer)


def test_read_only_memory_is_no_destination(worker):
    frozen = np.zeros(4)
    frozen.flags.writeable = False
    for buffer in [
        b"1234",
        frozen,
        OnlyDlpack(frozen),
        memferry.RawBuffer(frozen.ctypes.data, 8, writable=False),
    ]:
        with pytest.raises(memferry.AccessDeniedError, match="use a bytearray"):
            worker.recv(buffer)
        with pytest.raises(memferry.AccessDeniedError, match="access='read'"):
            worker.register(buffer, "write")
        with pytest.raises(memferry.AccessDeniedError):
            worker.register(buffer).write(b"x")
    for nothing in ["text", [1, 2], None, 7]:
        with pytest.raises(TypeError, match="no buffer"):
            worker.recv(nothing)


def test_a_buffer_lives_exactly_as_long_as_it_is_used(worker):
    peer, source = worker.connect(worker.address()), np.full(1 << 20, 7, "u1")
    alive = weakref.ref(source)
    peer.send(source)
    del source
    gc.collect()
    assert alive() is not None
    assert (worker.recv(np.zeros(1 << 20, "u1")).wait().buffer == 7).all()
    peer.flush().wait()
    while alive() is not None:
        worker.wait(0.01)

    region = worker.register(source := np.ones(8))
    alive = weakref.ref(source)
    del source
    assert region.revoke().wait().buffer.sum() == 8
    assert alive() is None


def test_memory_stays_in_place_whatever_is_done_to_its_object(worker):
    resizable, tensor = bytearray(8), torch.full((1 << 20,), 3, dtype=torch.uint8)
    receive, region = worker.recv(resizable), worker.register(tensor)
    with pytest.raises(BufferError):
        resizable.clear()
    tensor.data = torch.zeros(1, dtype=torch.uint8)
    assert region.read() == bytes([3]) * (1 << 20)
    receive.cancel()
    with pytest.raises(memferry.CancelledError):
        receive.wait()
    resizable.clear()


def test_what_would_silently_mean_something_else_is_refused(worker):
    numpy = pytest.importorskip("numpy")
    peer, region = worker.connect(worker.address()), worker.register(bytearray(64))
    theirs = peer.open(region.key())
    for ids, words in [
        (b"\0\1", "how wide"),
        ([True, False], "booleans"),
        ((True, False), "booleans"),
        ({0, 1}, "a set"),
        (numpy.array(1), "single numbers"),
    ]:
        with pytest.raises(memferry.InvalidArgumentError, match=words):
            memferry.Batch().blocks(region, ids, theirs, [2, 3], 8)
    with_objects = memoryview(numpy.zeros(2, [("a", "i8"), ("b", "O")]))
    for buffer, words in [(numpy.ma.array([1], mask=[True]), "mask"), (with_objects, "Python objects")]:
        with pytest.raises(memferry.InvalidArgumentError, match=words):
            peer.send(buffer)
    with pytest.raises(memferry.OutOfBoundsError):
        region.read(0, 1 << 63)
    with pytest.raises(TypeError, match="callable"):
        worker.set_handler(1, None)
    with pytest.raises(TypeError, match="StateDict"):
        worker.register_all({"a": b"a"})

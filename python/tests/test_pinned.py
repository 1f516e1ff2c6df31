"""Pinned host memory and `pin=True`, on the simulated driver."""

import pytest
from conftest import run_python
from test_simulated_gpu import PRELUDE

PINNING = """
import logging, mmap, weakref
SIZE = 1 << 20
DATA = bytes(range(256)) * (SIZE // 256)
gpu = memferry.DeviceBuffer(SIZE)
gpu.write(DATA)
on_gpu = worker.register(gpu)
warnings = []
logging.getLogger("memferry").addFilter(lambda record: warnings.append(record.getMessage()))

def heap():
    return mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE)

def host_alloc():
    "A view of memory from cudaHostAlloc, as NumPy has of a tensor with pin_memory."
    address = ctypes.c_uint64()
    assert not cuda.cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(SIZE + 64), 0)
    return memoryview((ctypes.c_ubyte * (SIZE + 64)).from_address(address.value)).cast("B")[64:]

def is_pinned(array):
    address = ctypes.c_uint64(memferry._native.address_of(memoryview(array)))
    return not cuda.cuMemHostGetDevicePointer_v2(ctypes.byref(ctypes.c_uint64()), address, 0)

def offload(region):
    done = worker.copy(memferry.Batch().whole(on_gpu, region)).wait(10)
    assert region.read() == DATA
    return done.path
"""

SCRIPTS = {
    "the application's pinned memory is reached directly, as a region and as a message": """
assert offload(worker.register(host_alloc())) == "in-process"
assert offload(worker.register(heap())) == "staged"
array, back = host_alloc(), memferry.DeviceBuffer(SIZE)
for origin, target in [(gpu, array), (array, back)]:
    send = peer.send(origin)
    assert other.recv(target).wait(10).path == send.wait(10).path == "in-process"
assert back.read() == DATA
""",
    "pin leaves alone what the application has pinned": """
array = host_alloc()
worker.register(array, pin=True).revoke().wait(10)
assert is_pinned(array) and not warnings
""",
    "revoking unpins": """
array = heap()
region = worker.register(array, pin=True)
assert is_pinned(array) and offload(region) == "in-process"
revocation = region.revoke()
assert revocation.wait(10).buffer is array and not is_pinned(array)
array.close()
""",
    "dropping unpins every part, also if a peer has the region open": """
arrays = [heap(), heap()]
region = other.register_all(arrays, pin=True)
theirs = peer.open(region.key())
assert peer.put_from(gpu, theirs.view(part=1)).wait(10).path == "in-process"
assert all(map(is_pinned, arrays)) and arrays[1][:] == DATA
del region
assert not any(map(is_pinned, arrays))
""",
    "the array lives for as long as it is pinned": """
array = heap()
region, alive = worker.register(array, pin=True), weakref.ref(array)
del array
gc.collect()
assert offload(region) == "in-process" and is_pinned(alive())
del region
worker.progress()
assert alive() is None and cuda.memferry_sim_calls(b"cuMemHostUnregister") == 1
""",
    "regions and requests share the pin of their array": """
array = heap()
first, second = other.register(array, pin=True), worker.register(array, pin=True)
first.revoke().wait(10)
assert offload(second) == "in-process"
send = peer.send(memoryview(array)[4096:])
second.revoke().wait(10)
assert is_pinned(array)
assert other.recv(gpu).wait(10).path == send.wait(10).path == "in-process"
assert not is_pinned(array) and not warnings
""",
    "past the limit it warns and works unpinned": """
with memferry.Worker(pin_limit=SIZE) as worker:
    on_gpu, arrays = worker.register(gpu), [heap(), heap()]
    first, second = (worker.register(array, pin=True) for array in arrays)
    assert len(warnings) == 1 and "pin_limit" in warnings[0], warnings
    assert [offload(first), offload(second)] == ["in-process", "staged"]
    first.revoke().wait(10)
    assert offload(worker.register(arrays[1], pin=True)) == "in-process"
""",
    "a registration that fails leaves nothing pinned": """
array = heap()
try:
    worker.register_all([array, None], pin=True)
except TypeError:
    assert not is_pinned(array)
else:
    raise AssertionError("None was registered")
""",
    "a copy follows the streams of both its regions": """
import threading
idle = ctypes.c_void_p()
assert not cuda.cuStreamCreate(ctypes.byref(idle), 1)
for value, streams in enumerate([(stream, stream), (stream, idle), (idle, stream)], 1):
    origin, target = (worker.register(Array(one, on.value)) for one, on in zip([source, destination], streams))
    fill_late(source, value, stream.value)
    threading.Timer(0.1, cuda.memferry_sim_hold_streams, [False]).start()
    before = marks()
    worker.copy(memferry.Batch().whole(origin, target)).wait(10)
    assert marks() == before + len({on.value for on in streams}) and target.read() == bytes([value]) * 100
before = marks()
worker.copy(memferry.Batch().whole(origin, target), stream=None).wait(10)
assert marks() == before
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_on_the_simulated_driver(simulated_driver, name):
    run_python(PRELUDE + PINNING + SCRIPTS[name], MEMFERRY_CUDA_LIBRARY=simulated_driver)


def test_without_a_gpu_pinning_warns_and_the_region_works():
    code = """
        import memferry
        with memferry.Worker() as worker:
            target = worker.register(bytearray(3), pin=True)
            worker.copy(memferry.Batch().whole(worker.register(b"abc"), target)).wait(10)
            assert target.read() == b"abc"
    """
    assert "was not pinned" in run_python(code, MEMFERRY_CUDA_LIBRARY="no-such-driver.so").stderr

"""GPU buffers and streams on the simulated driver, through the protocols that need no framework."""

import pytest
from conftest import run_python

PRELUDE = """
import ctypes, gc, os, memferry
cuda = ctypes.CDLL(os.environ["MEMFERRY_CUDA_LIBRARY"])
worker, other = memferry.Worker(), memferry.Worker()
peer = worker.connect(other.address())
source, destination = memferry.DeviceBuffer(100), memferry.DeviceBuffer(100)
context, stream = ctypes.c_void_p(), ctypes.c_void_p()
assert not (cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxPushCurrent_v2(context))
assert not cuda.cuStreamCreate(ctypes.byref(stream), 1)

class Array:
    "Like an array whose producer has a stream."
    def __init__(self, buffer, stream):
        self.buffer = buffer
        self.__cuda_array_interface__ = buffer.__cuda_array_interface__ | {"stream": stream}

def fill_late(buffer, value, stream):
    cuda.memferry_sim_hold_streams(True)
    address = ctypes.c_uint64(buffer.__cuda_array_interface__["data"][0])
    assert not cuda.cuMemsetD8Async(address, value, ctypes.c_size_t(100), ctypes.c_void_p(stream))

def marks():
    return cuda.memferry_sim_calls(b"cuStreamQuery")
"""

SCRIPTS = {
    "a send follows the array's stream": """
fill_late(source, 7, stream.value)
before, send = marks(), peer.send(Array(source, stream.value))
assert marks() == before + 1 and not send.is_finished()
cuda.memferry_sim_hold_streams(False)
other.recv(destination).wait()
assert destination.read() == bytes([7]) * 100
""",
    "a default stream is that of the array's GPU on a thread with no context": """
fill_late(destination, 9, 1)
cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
peer.send(b"abc")
before, receive = marks(), other.recv(Array(destination, 1))
assert marks() == before + 1
cuda.memferry_sim_hold_streams(False)
receive.wait()
assert destination.read(0, 4) == b"abc\\t"
""",
    "a batch follows its regions' streams when it is submitted, unless told not to": """
theirs = other.register(destination)
batch = memferry.Batch().whole(worker.register(Array(source, stream.value)), peer.open(theirs.key()))
for options, followed in [({}, 1), ({"stream": None}, 0), ({"stream": stream.value}, 1)]:
    before = marks()
    assert peer.put(batch, **options).wait().path == "in-process" and marks() == before + followed
fill_late(source, 5, stream.value)
put = peer.put(batch)
cuda.memferry_sim_hold_streams(False)
put.hold_stream(stream.value, timeout=60)
put.wait()
assert theirs.read() == bytes([5]) * 100
""",
    "whole follows the strides of arrays on the GPU": """
def columns(buffer, stride):
    array = Array(buffer, None)
    array.__cuda_array_interface__ |= {"shape": (4, 2), "strides": (stride, 1)}
    return array
source.write(bytes(range(1, 101)))
theirs = other.register(columns(source, 10))
peer.get(memferry.Batch().whole(worker.register(columns(destination, 3)), peer.open(theirs.key()))).wait()
assert destination.read() == bytes([1, 2, 0, 11, 12, 0, 21, 22, 0, 31, 32]) + bytes(89)
""",
    "attributes and advice": """
attributes = memferry.Attributes.of(source)
assert (attributes.kind, attributes.gpu, attributes.export) == ("device", 0, "ipc_handle")
assert memferry.advise(source, "read_mostly") == "the memory is not managed"
address = ctypes.c_uint64()
assert not cuda.cuMemAllocManaged(ctypes.byref(address), ctypes.c_size_t(4096), 1)
managed = memferry.RawBuffer(address.value, 4096)
assert memferry.advise(managed, "prefetch", 0, stream=stream.value) is None
try:
    peer.send(memferry.RawBuffer(attributes.address, 1 << 20)).wait()
except memferry.BadPointerError:
    pass
else:
    raise AssertionError("it ran past its allocation")
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_on_the_simulated_driver(simulated_driver, name):
    run_python(PRELUDE + SCRIPTS[name], MEMFERRY_CUDA_LIBRARY=simulated_driver)

"""Finds the integers of ids, offsets, lengths and checksums, on the host or on a GPU."""

import array
import functools
import math
import operator
import sys
from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple

from memferry import _streams
from memferry._buffers import is_torch_tensor, layout_of
from memferry._errors import InvalidArgumentError


class GpuArray(NamedTuple):
    """Contiguous signed integers of 32 or 64 bits, in GPU memory."""

    address: int
    length: int
    item_size: int
    owner: object
    stream_source: _streams.Source | None


def _has_ids_on_gpu(values: Any) -> bool:
    if is_torch_tensor(values):
        torch = sys.modules["torch"]
        return bool(values.is_cuda and values.dtype in (torch.int32, torch.int64))
    return getattr(values, "__cuda_array_interface__", {}).get("typestr") in ("<i4", "<i8")


def _gpu_array(values: Any) -> GpuArray | None:
    layout = layout_of(values)
    if layout.strides is not None and not layout.is_packed(layout.steps()):
        return None
    length = math.prod(layout.shape)
    return GpuArray(layout.address, length, layout.item_size, layout.owner, layout.stream_source)


@functools.lru_cache(maxsize=256)
def _current_torch_stream(found: _streams.Stream) -> Any:
    """PyTorch's object for the current stream, which takes longer to make than a kernel to launch."""
    return sys.modules["torch"].cuda.current_stream(found[1])


def for_snapshot(values: Any) -> tuple[GpuArray, _streams.Stream] | None:
    """The array and its current stream, if a kernel on that stream can read the ids."""
    if getattr(values, "ndim", 1) == 0 or not _has_ids_on_gpu(values):
        return None
    if is_torch_tensor(values):
        return _tensor_for_snapshot(values)
    found = _gpu_array(values)
    stream = found.stream_source() if found and found.stream_source else None
    return (found, stream) if found and stream else None


def _tensor_for_snapshot(tensor: Any) -> tuple[GpuArray, _streams.Stream] | None:
    tensor = tensor.resolve_neg().contiguous()
    source = _streams.of_torch(tensor.get_device())
    if not (stream := source()):
        return None
    # If another stream allocated the tensor, PyTorch could otherwise reuse its memory before our kernel has run.
    tensor.record_stream(_current_torch_stream(stream))
    return GpuArray(tensor.data_ptr(), tensor.numel(), tensor.element_size(), tensor, source), stream


def in_place(values: Any) -> GpuArray:
    """The ids or count of a prepared batch, which its kernels read where they are."""
    if not (_has_ids_on_gpu(values) and (found := _gpu_array(values))):
        raise InvalidArgumentError(
            "a prepared batch reads its ids and count where they are, "
            "so they must be contiguous int32 or int64 arrays on a GPU"
        )
    return found


def integers_on_host(values: Any) -> Any:
    """Converts integers to a host buffer. An array on a GPU is copied, which waits for its stream."""
    if getattr(values, "ndim", 1) == 0 or isinstance(values, int):
        raise InvalidArgumentError("ids, offsets and lengths are lists or arrays, not single numbers")
    if is_torch_tensor(values):
        if values.is_floating_point() or values.is_complex() or values.dtype is sys.modules["torch"].bool:
            raise InvalidArgumentError(f"ids, offsets and lengths must be integers, not {values.dtype}")
        values = values.cpu()
        # Tensor.numpy() needs NumPy, which PyTorch does not.
        return values.numpy() if "numpy" in sys.modules else array.array("q", values.flatten().tolist())
    if (cupy := sys.modules.get("cupy")) and isinstance(values, cupy.ndarray):
        return values.get()
    if hasattr(values, "__array__"):
        return values.__array__()
    if hasattr(values, "__cuda_array_interface__"):
        raise InvalidArgumentError(
            "this GPU array has no way to the host, and only block ids can stay on the GPU: "
            "contiguous int32 or int64, whose __cuda_array_interface__ names a stream"
        )
    if isinstance(values, AbstractSet):
        raise InvalidArgumentError("ids, offsets and lengths pair by their order, and a set has none")
    values = list(values)
    if any(isinstance(value, bool) for value in values):
        raise InvalidArgumentError("ids, offsets and lengths must be integers, not a mask of booleans")
    return array.array("q", values)


def checksum_bytes(values: Any) -> bytes:
    """Checksums as 8 little-endian bytes each. Signed integers count by their bits, as PyTorch would hold them."""
    if isinstance(values, list | tuple):
        numbers = [operator.index(value) for value in values]
        if any(not -(1 << 63) <= number < 1 << 64 for number in numbers):
            raise InvalidArgumentError("a checksum has 64 bits")
        return array.array("Q", [number % (1 << 64) for number in numbers]).tobytes()
    if is_torch_tensor(values) or hasattr(values, "__cuda_array_interface__"):
        values = integers_on_host(values)
    try:
        view = memoryview(values)
    except TypeError:
        raise TypeError(f"expected True or the checksums to expect, not {type(values).__name__}") from None
    is_bytes = isinstance(view.obj, bytes | bytearray) and view.nbytes % 8 == 0
    if not (is_bytes or (view.itemsize == 8 and view.format.lstrip("<=@") in "qQlL")):
        raise InvalidArgumentError("checksums are 64-bit integers, or the bytes of an array of those")
    return view.tobytes()

"""Finds the memory of an array, without copying it or importing any framework."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from memferry import _native, _streams
from memferry._arguments import as_integer
from memferry._errors import AccessDeniedError, InvalidArgumentError

# Values of DLPack's DLDeviceType.
_DLPACK_HOST = (1, 3)
_DLPACK_CUDA = (2, 13)
# `Py_TPFLAGS_HAVE_GC`: the objects of a type with this flag can refer to others, and so be part of a cycle.
_HAS_GC = 1 << 14
_HOLDS_OBJECTS = "the array holds Python objects, which mean nothing elsewhere; serialise them"
_MASKED = "the array has a mask; move its data and its mask apart"


@dataclass(frozen=True, repr=False)
class RawBuffer:
    """`length` bytes at `address`, on the host or a GPU.

    The memory must stay valid while a request or region uses it; `owner` is kept alive for that long. It has no
    current stream, so pass `stream=` where order matters.
    """

    address: int
    length: int
    writable: bool = True
    owner: object = None

    def __post_init__(self) -> None:
        for name in ("address", "length"):
            object.__setattr__(self, name, as_integer(name, getattr(self, name)))

    def __repr__(self) -> str:
        # The owner's own text may be huge, or include this one.
        owner = "None" if self.owner is None else f"<{type(self.owner).__name__}>"
        return f"RawBuffer(address={self.address:#x}, length={self.length}, writable={self.writable}, owner={owner})"


class Layout(NamedTuple):
    """Where an array's elements are."""

    address: int
    shape: Sequence[int]
    # Strides in bytes, or `None` if the array is C-contiguous.
    strides: Sequence[int] | None
    item_size: int
    writable: bool
    is_host: bool
    # The object that keeps the memory allocated and at this address.
    owner: object
    stream_source: _streams.Source | None = None
    # The application's object that `owner` keeps alive, if any. A framework's storage keeps none.
    referent: object = None

    def steps(self) -> list[tuple[int, int]]:
        """The stride and the size of each dimension that has more than one element, from the first."""
        strides = self.strides
        if strides is None:
            strides = [self.item_size * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return [(stride, size) for stride, size in zip(strides, self.shape, strict=True) if size != 1]

    def is_packed(self, steps: Sequence[tuple[int, int]]) -> bool:
        """Whether these dimensions, the last running fastest, leave no gap and do not overlap."""
        expected = self.item_size
        for stride, size in reversed(steps):
            if stride != expected:
                return 0 in self.shape
            expected *= size
        return True


def is_torch_tensor(value: object) -> bool:
    """This does not import PyTorch: a program that has not imported it has no tensors."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def _of_torch(torch: Any, tensor: Any) -> Layout:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InvalidArgumentError(
            "the tensor is sparse, nested or quantised; move the plain tensors beneath it"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidArgumentError(
            "the tensor is a lazy conjugate or negation; call resolve_conj().resolve_neg()"
        )
    if not (tensor.is_cuda or tensor.is_cpu):
        raise InvalidArgumentError(f"the tensor is on the device {tensor.device}; move it to cpu or cuda")
    if tensor.numel() and not tensor.data_ptr():
        raise InvalidArgumentError("the tensor has no memory of its own; of a DTensor, pass to_local()")
    source = None
    if tensor.is_cuda:
        source = _streams.of_torch(tensor.get_device())
    elif torch.cuda.is_initialized() and tensor.is_pinned():
        # A copy with non_blocking=True may still be writing or reading the pinned tensor.
        source = _streams.of_torch_in_use
    size = tensor.element_size()
    strides = None if tensor.is_contiguous() else [stride * size for stride in tensor.stride()]
    return Layout(
        tensor.data_ptr(), tensor.shape, strides, size, True, tensor.is_cpu, tensor.untyped_storage(), source
    )


def _of_memoryview(view: memoryview) -> Layout:
    # In a struct format, field names stand between colons. Skip them, since they may contain an "O".
    if any("O" in types for types in view.format.split(":")[::2]):
        raise InvalidArgumentError(_HOLDS_OBJECTS)
    strides = None if view.c_contiguous else view.strides
    address = _native.address_of(view if view.ndim else view.cast("B"))
    return Layout(
        address, view.shape or (), strides, view.itemsize, not view.readonly, True, view, None, view.obj
    )


def _of_interface(buffer: Any, interface: dict[str, Any], is_host: bool) -> Layout:
    if interface.get("mask") is not None:
        raise InvalidArgumentError(_MASKED)
    (address, read_only), shape = interface["data"], interface["shape"]
    size = getattr(buffer, "itemsize", None) or int(interface["typestr"][2:])
    source = None
    if "stream" in interface:
        gpu = _native.Attributes.of(address).gpu

        def source() -> _streams.Stream | None:
            stream = buffer.__cuda_array_interface__["stream"]
            return None if stream is None else (stream, gpu)

    return Layout(
        address, shape, interface.get("strides"), size, not read_only, is_host, buffer, source, buffer
    )


def _of_dlpack(buffer: Any) -> Layout:
    device, gpu = buffer.__dlpack_device__()
    if device not in _DLPACK_HOST + _DLPACK_CUDA:
        raise InvalidArgumentError(
            f"the array is on DLPack device {device}; move it to the host or a CUDA GPU"
        )
    stream = {"stream": _streams.LEGACY} if device in _DLPACK_CUDA else {}

    def export() -> Any:
        try:
            return buffer.__dlpack__(max_version=(1, 0), **stream)
        except TypeError:
            return buffer.__dlpack__(**stream)

    def source() -> _streams.Stream:
        # Under DLPack, each export makes the stream that we name wait for the producer's stream.
        export()
        return _streams.LEGACY, gpu

    capsule = export()
    address, shape, strides, bits, writable = _native.read_capsule(capsule)
    if bits % 8:
        raise InvalidArgumentError(f"the array has elements of {bits} bits; view it as bytes")
    size = bits // 8
    strides = None if strides is None else [stride * size for stride in strides]
    return Layout(
        address,
        shape,
        strides,
        size,
        writable,
        not stream,
        (buffer, capsule),
        source if stream else None,
        buffer,
    )


def _of_jax(buffer: Any) -> Layout:
    if len(buffer.devices()) > 1:
        raise InvalidArgumentError("the array is sharded; pass the data of each of its addressable_shards")
    # JAX has no current stream, and its arrays never change.
    return _of_dlpack(buffer.block_until_ready())._replace(writable=False, stream_source=None)


def layout_of(buffer: Any) -> Layout:
    if isinstance(buffer, bytes | bytearray | memoryview):
        return _of_memoryview(memoryview(buffer))
    if (torch := sys.modules.get("torch")) and isinstance(buffer, torch.Tensor):
        return _of_torch(torch, buffer)
    if (cupy := sys.modules.get("cupy")) and isinstance(buffer, cupy.ndarray):
        source = _streams.of_cupy(buffer.device.id)
        return Layout(
            buffer.data.ptr, buffer.shape, buffer.strides, buffer.itemsize, True, False, buffer.data, source
        )
    if (jax := sys.modules.get("jax")) and isinstance(buffer, jax.Array):
        return _of_jax(buffer)
    if isinstance(buffer, RawBuffer):
        if not (0 <= buffer.address < 1 << 64 and 0 <= buffer.length < 1 << 64):
            raise InvalidArgumentError(f"{buffer.length} bytes at {buffer.address:#x} cannot be valid memory")
        return Layout(
            buffer.address, (buffer.length,), None, 1, buffer.writable, False, buffer, None, buffer.owner
        )
    if getattr(getattr(buffer, "dtype", None), "hasobject", False):
        raise InvalidArgumentError(_HOLDS_OBJECTS)
    if (masked := sys.modules.get("numpy.ma")) and isinstance(buffer, masked.MaskedArray):
        raise InvalidArgumentError(_MASKED)
    if interface := getattr(buffer, "__cuda_array_interface__", None):
        return _of_interface(buffer, interface, is_host=False)
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError):
        # NumPy exports no buffer of bfloat16, fp8 or dates.
        if interface := getattr(buffer, "__array_interface__", None):
            return _of_interface(buffer, interface, is_host=True)
        if hasattr(buffer, "__dlpack__"):
            return _of_dlpack(buffer)
        raise TypeError(
            f"{type(buffer).__name__} is no buffer: pass an array, a tensor, a bytes-like object or a RawBuffer"
        ) from None
    return _of_memoryview(view)


def describe(
    buffer: Any, exact: bool, writes: bool
) -> tuple[int, int, bool, bool, object, bool, _streams.Source | None, list[tuple[int, int]] | None]:
    """The span of memory that a buffer covers. With `exact`, the buffer must be C-contiguous.

    It returns the address, the length, whether the memory is writable, whether it is known to be on the host, its
    owner, whether the owner could refer back to a region or request, its stream source, and its axes. The axes are
    `None` for a C-contiguous buffer. Otherwise they are the size and stride of each axis, the fastest first, starting
    with the bytes of one element.
    """
    if type(buffer) is bytearray or (type(buffer) is bytes and not writes):
        # Small messages are mostly these, and making a layout would take as long as sending one.
        view = memoryview(buffer)
        return _native.address_of(view), len(view), not view.readonly, True, view, False, None, None
    layout = layout_of(buffer)
    if writes and not layout.writable:
        raise AccessDeniedError(
            f"this {type(buffer).__name__} is read-only, so nothing can be received into it; "
            "use a bytearray, or a writable NumPy, PyTorch or CuPy array"
        )
    address, length = layout.address, layout.item_size * math.prod(layout.shape)
    axes = None
    if layout.strides is not None and length and not layout.is_packed(steps := layout.steps()):
        if exact:
            cure = "receive into a contiguous one and copy from it" if writes else "pass a contiguous copy"
            raise InvalidArgumentError(
                f"the array is not contiguous, so its bytes are not its elements in order; {cure}, "
                "or register it and name its blocks"
            )
        address += sum(stride * (size - 1) for stride, size in steps if stride < 0)
        length = layout.item_size + sum(abs(stride) * (size - 1) for stride, size in steps)
        axes = [(layout.item_size, 1), *((size, stride) for stride, size in reversed(steps))]
    may_be_in_cycle = type(layout.referent).__flags__ & _HAS_GC != 0
    return (
        address,
        length,
        layout.writable,
        layout.is_host,
        layout.owner,
        may_be_in_cycle,
        layout.stream_source,
        axes,
    )

"""Lists of descriptors, and making them of tuples, arrays and tensors without importing any framework."""

import io
import logging
import pickle
import sys
from array import array
from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TypeVar

from memferry._buffers import is_torch_tensor
from memferry.compat._nixl._errors import made_by_real_nixl, nixlNotFoundError

if TYPE_CHECKING:
    from typing_extensions import Self

_logger = logging.getLogger("memferry")

# An address, a length and a device.
WIDTH = 3
# The same, and a stride and a count.
STRIDED_WIDTH = 5


class nixl_mem_t(IntEnum):
    """The kinds of memory."""

    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4


MEMORY_TYPES = {
    "DRAM": nixl_mem_t.DRAM_SEG,
    "VRAM": nixl_mem_t.VRAM_SEG,
    "FILE": nixl_mem_t.FILE_SEG,
    "BLOCK": nixl_mem_t.BLK_SEG,
    "OBJ": nixl_mem_t.OBJ_SEG,
    "cpu": nixl_mem_t.DRAM_SEG,
    "cuda": nixl_mem_t.VRAM_SEG,
}


def is_ndarray(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def flatten(table: Any, width: int) -> "array[int]":
    """The numbers of a NumPy array that has a row for each descriptor."""
    if table.ndim != 2 or table.shape[1] != width or table.dtype not in ("uint64", "int64"):
        raise ValueError(
            f"descriptors need an Nx{width} array of uint64 or int64, not {table.shape} of {table.dtype}"
        )
    return array("q", table.tobytes())


class DescriptorList:
    """Descriptors of one kind of memory. Like NIXL's, it has no `len`, and is true even when it is empty."""

    __slots__ = ("kind", "numbers")
    # How many items each of its tuples has.
    FIELDS = WIDTH

    def __init__(self, type: nixl_mem_t, descs: Any = 0) -> None:
        self.kind = type
        if isinstance(descs, (list, tuple)):
            self.numbers = array("q", self._numbers_of(descs))
        elif isinstance(descs, int):
            self.numbers = array("q", [0]) * (WIDTH * descs)
        else:
            self.numbers = flatten(descs, WIDTH)

    @staticmethod
    def _numbers_of(descs: Sequence[tuple[Any, ...]]) -> list[int]:
        """A tuple of the wrong length raises `ValueError`."""
        return [number for address, length, device in descs for number in (address, length, device)]

    def _place(self, index: int) -> slice:
        if not 0 <= index < self.descCount():
            raise IndexError(f"there is no descriptor {index} in a list of {self.descCount()}")
        return slice(index * WIDTH, (index + 1) * WIDTH)

    def getType(self) -> nixl_mem_t:
        return self.kind

    def descCount(self) -> int:
        return len(self.numbers) // WIDTH

    def isEmpty(self) -> bool:
        return not self.numbers

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(self.numbers[self._place(index)])

    def __setitem__(self, index: int, desc: tuple[Any, ...]) -> None:
        self.numbers[self._place(index)] = type(self)(self.kind, [desc]).numbers

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and (self.kind, self.numbers) == (other.kind, other.numbers)

    def append(self, desc: tuple[Any, ...]) -> None:
        self.numbers += type(self)(self.kind, [desc]).numbers

    def addDesc(self, desc: tuple[Any, ...]) -> None:
        self.append(desc)

    def index(self, desc: tuple[Any, ...]) -> int:
        for index in range(self.descCount()):
            if self[index][:WIDTH] == desc[:WIDTH]:
                return index
        raise nixlNotFoundError(f"{desc} is not in the list")

    def remDesc(self, index: int) -> None:
        del self.numbers[self._place(index)]

    def clear(self) -> None:
        del self.numbers[:]

    def print(self) -> None:
        print(self)

    def __repr__(self) -> str:
        descs = [self[index] for index in range(self.descCount())]
        return f"{type(self).__name__}({self.kind.name}, {descs})"

    @classmethod
    def of_tensors(cls, tensors: Sequence[Any]) -> "Self | None":
        """A descriptor for each tensor, or `None` unless all are contiguous and on one device."""
        device = tensors[0].device
        if not all(tensor.device == device and tensor.is_contiguous() for tensor in tensors):
            _logger.error("descriptors can be made only of contiguous tensors that are on one device")
            return None
        kind = nixl_mem_t.DRAM_SEG if device.type == "cpu" else nixl_mem_t.VRAM_SEG
        rest = (device.index or 0, "")[: cls.FIELDS - 2]
        return cls(kind, [(tensor.data_ptr(), tensor.nbytes, *rest) for tensor in tensors])


class nixlXferDList(DescriptorList):
    """What to transfer: tuples of an address, a length and a device."""

    __slots__ = ()


class nixlRegDList(DescriptorList):
    """What to register: tuples of an address, a length, a device and a label, which only storage backends read."""

    __slots__ = ("labels",)
    FIELDS = WIDTH + 1

    def __init__(self, type: nixl_mem_t, descs: Any = 0) -> None:
        super().__init__(type, descs)
        has_labels = isinstance(descs, (list, tuple))
        self.labels = [desc[WIDTH] for desc in descs] if has_labels else [""] * self.descCount()

    @staticmethod
    def _numbers_of(descs: Sequence[tuple[Any, ...]]) -> list[int]:
        return [number for address, length, device, _ in descs for number in (address, length, device)]

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        numbers = super().__getitem__(index)
        return (*numbers, as_bytes(self.labels[index]))

    def __setitem__(self, index: int, desc: tuple[Any, ...]) -> None:
        super().__setitem__(index, desc)
        self.labels[index] = desc[WIDTH]

    def append(self, desc: tuple[Any, ...]) -> None:
        super().append(desc)
        self.labels.append(desc[WIDTH])

    def remDesc(self, index: int) -> None:
        super().remDesc(index)
        del self.labels[index]

    def clear(self) -> None:
        super().clear()
        self.labels.clear()

    def trim(self) -> nixlXferDList:
        """The same ranges, to transfer."""
        trimmed = nixlXferDList(self.kind)
        trimmed.numbers += self.numbers
        return trimmed


def as_bytes(text: bytes | str) -> bytes:
    return text.encode() if isinstance(text, str) else text


_List = TypeVar("_List", nixlXferDList, nixlRegDList)


def convert(wanted: type[_List], descs: Any, mem_type: str | None) -> _List | None:
    """As NIXL does, it logs what is wrong with an input of the wrong shape, and gives `None`."""
    if isinstance(descs, wanted):
        return descs
    if isinstance(descs, (list, tuple)):
        if isinstance(descs[0], tuple):
            if mem_type is not None and len(descs[0]) == wanted.FIELDS:
                return wanted(MEMORY_TYPES[mem_type], descs)
        elif is_torch_tensor(descs[0]):
            return wanted.of_tensors(descs)
    elif is_ndarray(descs):
        if mem_type is not None and descs.shape[1:] == (WIDTH,):
            return wanted(MEMORY_TYPES[mem_type], descs)
    elif is_torch_tensor(descs):
        return wanted.of_tensors([descs])
    elif type(descs).__name__ == wanted.__name__:
        raise made_by_real_nixl("the descriptors come")
    _logger.error("%s", _refusal(wanted, descs))
    return None


def _refusal(wanted: type[DescriptorList], descs: object) -> str:
    return (
        f"cannot make a {wanted.__name__} of this {type(descs).__name__}: pass contiguous tensors, "
        f"or a mem_type and either tuples of {wanted.FIELDS} or an Nx{WIDTH} array"
    )


def require(wanted: type[_List], descs: Any, mem_type: str | None = None) -> _List:
    """Like `convert`, for calls that cannot go on without the list."""
    converted = convert(wanted, descs, mem_type)
    if converted is None:
        raise TypeError(_refusal(wanted, descs))
    return converted


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("nixl"):
            raise made_by_real_nixl("the descriptors come")
        return super().find_class(module, name)


def deserialize(serialized: bytes) -> Any:
    """Unpickles, as NIXL does, but names the cause if the peer runs the real library."""
    return _Unpickler(io.BytesIO(serialized)).load()

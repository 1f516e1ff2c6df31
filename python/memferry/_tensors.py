"""Taking PyTorch tensors of any layout apart into contiguous ones, and putting them together again."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from memferry._errors import InvalidArgumentError
from memferry._native import Batch, Region, RemoteRegion
from memferry._slabs import HUGE_PAGE, SlabPool

# Neighbouring host tensors share a slab up to this size, so one that is kept holds at most this much of the others.
_MAX_SHARED_SLAB_BYTES = 2 * HUGE_PAGE
# Fewer bytes than these would waste most of a slab, and come from PyTorch's allocator.
_MIN_SLAB_BYTES = HUGE_PAGE // 2
# PyTorch aligns its own host tensors to this.
_ALIGNMENT = 64

# A shape and a type of elements.
Meta = tuple[Sequence[int], Any]


class Sparse(NamedTuple):
    """What a sparse tensor is made of."""

    layout: Any
    shape: Sequence[int]
    # Its indices, and then its values.
    parts: list[Meta]
    is_coalesced: bool


class Form(NamedTuple):
    """What a receiver needs to rebuild a tensor, besides its shape and type."""

    # "cpu" or "cuda". A receiver uses its own current GPU.
    device: str
    sparse: Sparse | None = None


# Shared by all dense tensors, so that thousands of them pickle quickly.
_ON_HOST, _ON_GPU = Form("cpu"), Form("cuda")


def _sparse_parts(tensor: Any) -> list[Any]:
    if tensor.layout is torch.sparse_coo:
        # The public accessors refuse a tensor that is not coalesced.
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    raise InvalidArgumentError(f"a tensor has the layout {tensor.layout}; pass the plain tensors beneath it")


def _plain(tensor: Any) -> Any:
    """A contiguous tensor with no lazy conjugation or negation. It is a copy only where that is needed."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def metas_of(tensors: Sequence[Any]) -> list[Meta]:
    """Ray pickles this list three times for each transfer, so equal entries share one tuple."""
    known: dict[Meta, Meta] = {}
    metas = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    return [known.setdefault(meta, meta) for meta in metas]


def take_apart(tensors: Sequence[Any]) -> tuple[list[Form], list[Any]]:
    """A form for each tensor, and all their parts in order. Registering the parts refuses those that cannot move."""
    forms, parts = [], []
    for tensor in tensors:
        form = _ON_GPU if tensor.is_cuda else _ON_HOST
        if tensor.layout is torch.strided:
            forms.append(form)
            parts.append(_plain(tensor))
            continue
        own = [_plain(part) for part in _sparse_parts(tensor)]
        is_coalesced = tensor.layout is torch.sparse_coo and tensor.is_coalesced()
        forms.append(Form(form.device, Sparse(tensor.layout, tensor.shape, metas_of(own), is_coalesced)))
        parts += own
    return forms, parts


class Destination:
    """Memory for the parts that `take_apart` gave. Host parts share slabs, so there are few `buffers` to register."""

    def __init__(self, metas: Sequence[Meta], forms: Sequence[Form], pool: SlabPool) -> None:
        # Tensors, of which each is a slab or one part.
        self.buffers: list[Any] = []
        # The slabs, by their index in `buffers`.
        self._slabs: dict[int, memoryview] = {}
        self._pool = pool
        self._metas: list[Meta] = []
        # For each part: the index of its buffer, and its offset and size there in bytes.
        self._places: dict[int, tuple[int, int, int]] = {}
        # For each host part of the next slab: its index, offset and size.
        slots: list[tuple[int, int, int]] = []
        end = 0
        for meta, form in zip(metas, forms, strict=True):
            for shape, dtype in form.sparse.parts if form.sparse else [meta]:
                part, size = len(self._metas), math.prod(shape) * dtype.itemsize
                self._metas.append((shape, dtype))
                if form.device != "cpu" or not size:
                    self._add_tensor(part, form.device)
                    continue
                if end + size > _MAX_SHARED_SLAB_BYTES:
                    self._add_slab(slots, end)
                    slots, end = [], 0
                slots.append((part, end, size))
                end += size + -size % _ALIGNMENT
        self._add_slab(slots, end)

    def _add_tensor(self, part: int, device: str) -> None:
        shape, dtype = self._metas[part]
        tensor = torch.empty(shape, dtype=dtype, device=device)
        self._places[part] = (len(self.buffers), 0, tensor.nbytes)
        self.buffers.append(tensor)

    def _add_slab(self, slots: list[tuple[int, int, int]], length: int) -> None:
        if length < _MIN_SLAB_BYTES:
            for part, _, _ in slots:
                self._add_tensor(part, "cpu")
            return
        for part, offset, size in slots:
            self._places[part] = (len(self.buffers), offset, size)
        slab = self._slabs[len(self.buffers)] = self._pool.take(length)
        # A region of the view itself would hold another view of the slab, and so not keep it out of the pool.
        self.buffers.append(torch.frombuffer(slab, dtype=torch.uint8))

    def batch(self, ours: Region, theirs: RemoteRegion) -> Batch:
        """Pairs `ours`, the region of the `buffers`, with the region of the source's parts."""
        batch, views = Batch(), [ours.view(part=index) for index in range(len(self.buffers))]
        for part, (buffer, offset, size) in self._places.items():
            if size:
                batch.spans(views[buffer], [offset], theirs.view(part=part), [0], [size])
        return batch

    def parts(self) -> list[Any]:
        """The parts, as tensors. Each has a storage of its own, so that saving or pickling it leaves its neighbours out."""
        parts = []
        for part, (shape, dtype) in enumerate(self._metas):
            index, offset, size = self._places[part]
            if slab := self._slabs.get(index):
                flat = torch.frombuffer(slab, dtype=dtype, count=size // dtype.itemsize, offset=offset)
                parts.append(flat if len(shape) == 1 else flat.resize_(shape))
            else:
                parts.append(self.buffers[index])
        return parts


def check_targets(forms: Sequence[Form], targets: Sequence[Any]) -> None:
    """Raises unless copying the parts' bytes into these gives the tensors. Ray has checked shapes and types."""
    for index, (form, target) in enumerate(zip(forms, targets, strict=True)):
        if form.sparse:
            raise InvalidArgumentError(
                f"tensor {index} is sparse, so it cannot have a target buffer or device"
            )
        if not target.is_contiguous():
            raise InvalidArgumentError(f"target buffer {index} is not contiguous")


def assemble(forms: Sequence[Form], parts: Sequence[Any]) -> list[Any]:
    """Rebuilds the tensors that `take_apart` was given. The dense ones are contiguous."""
    remaining = iter(parts)
    return [_sparse_tensor(form.sparse, remaining) if form.sparse else next(remaining) for form in forms]


def _sparse_tensor(sparse: Sparse, remaining: Iterator[Any]) -> Any:
    parts = list(islice(remaining, len(sparse.parts)))
    if sparse.layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(
            *parts, sparse.shape, is_coalesced=sparse.is_coalesced, check_invariants=False
        )
    return torch.sparse_compressed_tensor(
        *parts, sparse.shape, layout=sparse.layout, device=parts[0].device, check_invariants=False
    )

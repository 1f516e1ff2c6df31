"""Taking PyTorch tensors of any layout apart into contiguous ones, and putting them together again."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from memferry._errors import InvalidArgumentError
from memferry._slabs import HUGE_PAGE, SlabPool

# Neighbouring host tensors share a slab up to this size, so one that is kept holds at most this much of the others.
_SHARED_SLAB = 2 * HUGE_PAGE
# Fewer bytes than these would waste most of a slab, and come from PyTorch's allocator.
_LEAST_IN_SLAB = HUGE_PAGE // 2
# That of PyTorch's own tensors.
_ALIGNMENT = 64

# A shape and a type of elements.
Meta = tuple[Sequence[int], Any]
# A host part's index among all parts, its offset in its slab, and the count, shape and type of its elements.
_Slot = tuple[int, int, int, Sequence[int], Any]


class Sparse(NamedTuple):
    """What a sparse tensor is made of."""

    layout: Any
    shape: Sequence[int]
    # Its indices, and then its values.
    parts: list[Meta]
    is_coalesced: bool


class Form(NamedTuple):
    """What it takes, beside its shape and type, to make a tensor again."""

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
    """The tensor itself if its bytes are its elements in order, and otherwise a copy of which that holds."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def metas_of(tensors: Sequence[Any]) -> list[Meta]:
    """Equal ones are one object, of plain tuples, because Ray pickles this list three times for each transfer."""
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


def empty_parts(metas: Sequence[Meta], forms: Sequence[Form], pool: SlabPool) -> list[Any]:
    """Room for what `take_apart` gave."""
    parts: list[Any] = []
    # The host parts that have no memory yet, and the bytes that they take together.
    slots: list[_Slot] = []
    length = 0
    for meta, form in zip(metas, forms, strict=True):
        for shape, dtype in form.sparse.parts if form.sparse else [meta]:
            count = math.prod(shape)
            if form.device != "cpu" or not count:
                parts.append(torch.empty(shape, dtype=dtype, device=form.device))
                continue
            size = count * dtype.itemsize
            if length + size > _SHARED_SLAB:
                _allocate(parts, slots, length, pool)
                slots, length = [], 0
            slots.append((len(parts), length, count, shape, dtype))
            parts.append(None)
            length += size + -size % _ALIGNMENT
    _allocate(parts, slots, length, pool)
    return parts


def _allocate(parts: list[Any], slots: list[_Slot], length: int, pool: SlabPool) -> None:
    """Each tensor gets a storage of its own, so that saving or pickling it leaves its neighbours out."""
    if length < _LEAST_IN_SLAB:
        for index, _, _, shape, dtype in slots:
            parts[index] = torch.empty(shape, dtype=dtype, device="cpu")
        return
    slab = pool.take(length)
    for index, offset, count, shape, dtype in slots:
        flat = torch.frombuffer(slab, dtype=dtype, count=count, offset=offset)
        parts[index] = flat if len(shape) == 1 else flat.resize_(shape)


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
    """The tensors again, of which dense ones are contiguous."""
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

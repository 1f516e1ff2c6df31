"""Moving a model's weights in one batch."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, Literal

from memferry._arguments import check_named_tensors, check_type, key_bytes
from memferry._buffers import layout_of
from memferry._errors import InvalidArgumentError, InvalidKeyError, VersionMismatchError
from memferry._native import Batch, Endpoint, Region, Worker

_MAGIC = b"MFsd"
_VERSION = 1


def _describe(name: str, tensor: Any) -> tuple[list[Any], tuple[int, int]]:
    """The tensor's type, shape and strides, which must agree for a byte copy, and its address and length."""
    try:
        layout = layout_of(tensor)
    except (InvalidArgumentError, TypeError) as error:
        raise InvalidArgumentError(f"{name}: {error}") from None
    count = math.prod(layout.shape)
    steps = layout.steps() if count else []
    if not layout.is_packed(sorted(steps, reverse=True)):
        raise InvalidArgumentError(f"{name} has gaps or overlaps in memory; make it contiguous")
    code = layout.owner.format if isinstance(layout.owner, memoryview) else "B"
    dtype = str(getattr(tensor, "dtype", "uint8" if code == "B" else code)).removeprefix("torch.")
    signature = [dtype, list(layout.shape), [stride for stride, _ in steps]]
    return signature, (layout.address, count * layout.item_size)


def _abbreviate(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class StateDict:
    """Named tensors, such as `model.state_dict()`, registered under one key.

    The tensors are used where they are, so updates in place are seen and a put changes the model. One that is
    replaced, as `model.to(...)` does, needs a new `StateDict`. As with `Worker.register`, peers that have the key can
    write them unless `access` is `"read"`.
    """

    def __init__(
        self,
        worker: Worker,
        tensors: Mapping[str, Any],
        access: Literal["read", "write", "read_write"] | None = None,
    ) -> None:
        check_type("worker", worker, Worker)
        check_named_tensors(tensors)
        self._signatures: dict[str, list[Any]] = {}
        # For each name, the first part that has the tensor's memory. Tied weights share one part.
        self._parts: dict[str, int] = {}
        spans: dict[tuple[int, int], int] = {}
        for part, (name, tensor) in enumerate(tensors.items()):
            self._signatures[name], span = _describe(name, tensor)
            self._parts[name] = spans.setdefault(span, part) if span[1] else part
        self.region: Region = worker.register_all(tensors.values(), access)

    def key(self) -> bytes:
        """The bytes for a peer's `batch`: the region's key, and each tensor's name, type and layout."""
        manifest = json.dumps([self.region.key().hex(), self._signatures, list(self._parts.values())])
        return _MAGIC + bytes([_VERSION]) + zlib.compress(manifest.encode(), 1)

    def key_text(self) -> str:
        """The key as text, for JSON. It is just as secret."""
        return self.key().hex()

    def __repr__(self) -> str:
        return f"StateDict(tensors={len(self._signatures)}, region={self.region!r})"

    def batch(self, peer: Endpoint, key: bytes | str, *, strict: bool = True) -> Batch:
        """Pairs our tensors by name with those behind the peer's key, for `peer.put` or `peer.get`. Keep it.

        Types, shapes and strides must agree, and so must which weights are tied. Unless `strict` is false, the sets of
        names must too.
        """
        check_type("peer", peer, Endpoint)
        region_key, signatures, parts = _open(key_bytes(key, "StateDict"))
        if self._signatures and signatures and self._signatures.keys().isdisjoint(signatures):
            raise InvalidArgumentError(
                f"no name is on both sides: we have {_abbreviate(set(self._signatures))}, "
                f"and the peer has {_abbreviate(set(signatures))}"
            )
        for side, lacking in [
            ("the peer lacks", self._signatures.keys() - signatures.keys()),
            ("only the peer has", signatures.keys() - self._signatures.keys()),
        ]:
            if lacking and strict:
                raise InvalidArgumentError(
                    f"{side} {_abbreviate(lacking)}; pass strict=False to move the rest"
                )
        theirs, batch, lengths = peer.open(region_key), Batch(), self.region.lengths
        # The first name that was paired with each of our parts, and with each of theirs.
        names_here: dict[int, str] = {}
        names_there: dict[int, str] = {}
        for name, signature in self._signatures.items():
            if name not in parts:
                continue
            if signature != signatures[name]:
                raise InvalidArgumentError(
                    f"{name} has the type, shape and strides {signature} here, but {signatures[name]} at the peer"
                )
            our_part, their_part = self._parts[name], parts[name]
            here, there = names_here.setdefault(our_part, name), names_there.setdefault(their_part, name)
            if here != there:
                raise InvalidArgumentError(
                    f"{name} is tied to {there if here == name else here} on one side only; "
                    "tie them on both, or leave one out"
                )
            if here == name:
                views = self.region.view(part=our_part), theirs.view(part=their_part)
                batch.spans(views[0], [0], views[1], [0], [lengths[our_part]])
        return batch


def _open(key: bytes) -> tuple[bytes, dict[str, list[Any]], dict[str, int]]:
    if key[:4] != _MAGIC or len(key) < 5:
        raise InvalidKeyError("these bytes are not the key of a StateDict")
    if key[4] != _VERSION:
        raise VersionMismatchError(f"the key has version {key[4]}, and this memferry {_VERSION}")
    try:
        region_key, signatures, parts = json.loads(zlib.decompress(key[5:]))
        return bytes.fromhex(region_key), signatures, dict(zip(signatures, parts, strict=True))
    except (zlib.error, ValueError):
        raise InvalidKeyError("the key of the StateDict is damaged or cut short") from None

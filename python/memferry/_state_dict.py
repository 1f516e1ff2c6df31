"""Moving a model's weights in one batch."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, Literal

from memferry._buffers import layout_of
from memferry._errors import InvalidArgumentError, InvalidKeyError, VersionMismatchError
from memferry._native import Batch, Endpoint, Region, Worker

_MAGIC = b"MFsd"
_VERSION = 1


def _signature(name: str, tensor: Any) -> list[Any]:
    """What must agree for a copy of the bytes to be a copy of the tensor: the type, the shape and the strides."""
    try:
        layout = layout_of(tensor)
    except (InvalidArgumentError, TypeError) as error:
        raise InvalidArgumentError(f"{name}: {error}") from None
    steps = layout.steps() if math.prod(layout.shape) else []
    if not layout.is_packed(sorted(steps, reverse=True)):
        raise InvalidArgumentError(f"{name} has gaps or overlaps in memory; make it contiguous")
    dtype = str(getattr(tensor, "dtype", "uint8")).removeprefix("torch.")
    return [dtype, list(layout.shape), [stride for stride, _ in steps]]


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class StateDict:
    """Named tensors, such as `model.state_dict()`, registered under one key.

    The tensors are used where they are, so updates in place are seen and a put changes the model. One that is
    replaced, as `model.to(...)` does, needs a new `StateDict`.
    """

    def __init__(
        self,
        worker: Worker,
        tensors: Mapping[str, Any],
        access: Literal["read", "write", "read_write"] | None = None,
    ) -> None:
        self._signatures = {name: _signature(name, tensor) for name, tensor in tensors.items()}
        self.region: Region = worker.register_all(tensors.values(), access)

    def key(self) -> bytes:
        """The bytes for a peer's `batch`: the region's key, and each tensor's name, type and layout."""
        manifest = json.dumps([self.region.key().hex(), self._signatures])
        return _MAGIC + bytes([_VERSION]) + zlib.compress(manifest.encode(), 1)

    def batch(self, peer: Endpoint, key: bytes, *, strict: bool = True) -> Batch:
        """Pairs our tensors by name with those behind the peer's key, for `peer.put` or `peer.get`. Keep it.

        Types, shapes and strides must agree. Unless `strict` is false, so must the sets of names.
        """
        region_key, signatures = _open(key)
        for side, lacking in [
            ("the peer lacks", self._signatures.keys() - signatures.keys()),
            ("only the peer has", signatures.keys() - self._signatures.keys()),
        ]:
            if lacking and strict:
                raise InvalidArgumentError(f"{side} {_some(lacking)}; pass strict=False to move the rest")
        theirs, parts = peer.open(region_key), {name: part for part, name in enumerate(signatures)}
        batch, lengths = Batch(), self.region.lengths
        for part, (name, signature) in enumerate(self._signatures.items()):
            if name not in parts:
                continue
            if signature != signatures[name]:
                raise InvalidArgumentError(
                    f"{name} has the type, shape and strides {signature} here, but {signatures[name]} at the peer"
                )
            batch.spans(self.region.view(part=part), [0], theirs.view(part=parts[name]), [0], [lengths[part]])
        return batch


def _open(key: bytes) -> tuple[bytes, dict[str, list[Any]]]:
    if key[:4] != _MAGIC or len(key) < 5:
        raise InvalidKeyError("these bytes are not the key of a StateDict")
    if key[4] != _VERSION:
        raise VersionMismatchError(f"the key has version {key[4]}, and this memferry {_VERSION}")
    try:
        region_key, signatures = json.loads(zlib.decompress(key[5:]))
        return bytes.fromhex(region_key), signatures
    except (zlib.error, ValueError):
        raise InvalidKeyError("the key of the StateDict is damaged or cut short") from None

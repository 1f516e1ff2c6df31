"""The trainer's side. Each rank offers its shards where they are, and rank 0 has vLLM's workers pull them."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed
from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

import memferry
from memferry._ranks import all_gather
from memferry.vllm import _BACKEND

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["MemferryTrainerInitInfo"]


@dataclass
class MemferryTrainerInitInfo(TrainerInitInfo):  # type: ignore[misc]
    """`group` is the process group of all the trainer's ranks. By default it is the world, if there is one."""

    backend: ClassVar[str] = _BACKEND

    group: Any = None


def _offset_of(meta: Any, rank: int) -> list[int]:
    """Where the rank's piece starts. Each axis of the mesh cuts as `torch.chunk` does."""
    offset, sizes = [0] * len(meta.shape), list(meta.shape)
    if meta.placements:
        position, below = meta.owners.index(rank), len(meta.owners)
        for placement, count in zip(meta.placements, meta.mesh_shape or [below], strict=True):
            below //= count
            if (axis := getattr(placement, "dim", None)) is not None:
                chunk = -(-sizes[axis] // count)
                start = min(position // below % count * chunk, sizes[axis])
                offset[axis] += start
                sizes[axis] = min(chunk, sizes[axis] - start)
    return offset


class MemferryTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """Every rank makes one, and calls `send_weights` after each step. Its worker takes its settings from the environment."""

    init_info_cls = MemferryTrainerInitInfo

    def __init__(self, init_info: MemferryTrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=init_info.is_sender, rank=init_info.rank)
        self._group, self._worker = init_info.group, memferry.Worker()
        self._weights: memferry.Weights | None = None
        # The name, address and strides of each tensor of `_weights`, to notice when the source replaces one.
        self._places: list[object] = []
        # Our address and key, until the other ranks have them.
        self._new_source: list[str] | None = None
        # Each rank's address and key.
        self._sources: dict[int, list[str]] = {}
        self._vllm_has_sources = False

    @classmethod
    def trainer_init(cls, init_info: MemferryTrainerInitInfo, *, client: Any, source: Any = None) -> "Self":
        if source is None:
            raise memferry.InvalidArgumentError("the memferry backend needs a WeightSource")
        engine = cls(init_info, client, source)
        metadata = [[it.name, str(it.dtype).removeprefix("torch."), list(it.shape)] for it in source.metadata]
        engine._on_sender(lambda: client.init_weight_transfer_engine({"metadata": metadata}))
        return engine

    def send_weights(self) -> None:
        """Returns on every rank when vLLM has the weights, or raises on every rank."""
        self._on_all_ranks(self._refresh_weights)
        for rank, source in enumerate(self._gather(self._new_source)):
            if source:
                self._sources[rank], self._vllm_has_sources = source, False
        self._new_source = None
        self._on_sender(self._update)

    def _refresh_weights(self) -> None:
        """Makes new `Weights`, unless the source gives the same memory as last time."""
        is_local = self.source.implements_iter_local()
        tensors = dict(self.source.iter_local() if is_local else self.source.iter_full())
        if torch.cuda.is_initialized():
            # A peer's get does not wait for our streams.
            torch.cuda.current_stream().synchronize()
        places: list[object] = [(name, it.data_ptr(), it.stride()) for name, it in tensors.items()]
        if self._weights and places == self._places:
            return
        shards = {
            meta.name: memferry.Shard(
                tensors[meta.name].detach(),
                shape=meta.shape,
                offset=_offset_of(meta, self.rank) if is_local else [0] * len(meta.shape),
            )
            for meta in self.source.metadata
            if meta.name in tensors and tensors[meta.name].numel()
        }
        self._weights, self._places = memferry.Weights(self._worker, shards, "read"), places
        self._new_source = [
            base64.b64encode(it).decode() for it in (self._worker.address(), self._weights.key())
        ]

    def _update(self) -> None:
        sources = [] if self._vllm_has_sources else list(self._sources.values())
        # If this update fails, the next one sends the sources again.
        self._vllm_has_sources = False
        self.client.start_weight_update()
        self.client.update_weights({"sources": sources})
        self.client.finish_weight_update()
        self._vllm_has_sources = True

    def _on_sender(self, action: Callable[[], object]) -> None:
        """Rank 0 acts, and the others wait for that."""
        self._on_all_ranks(action if self.is_sender else lambda: None)

    def _on_all_ranks(self, action: Callable[[], object]) -> None:
        """If the action raises on any rank, this raises on all, so that none is left waiting in a collective."""
        try:
            action()
        except Exception as error:
            self._gather(repr(error))
            raise
        for rank, failure in enumerate(self._gather(None)):
            if failure:
                raise memferry.Error(f"vLLM's weight update failed at rank {rank}: {failure}")

    def _gather(self, value: object) -> list[Any]:
        is_alone = self._group is None and not torch.distributed.is_initialized()
        return [value] if is_alone else all_gather(self._group, value)

    def shutdown(self) -> None:
        self._weights = None
        self._worker.close()


WeightTransferTrainerFactory.register_engine(_BACKEND, MemferryTrainerEngine)

"""The engine in each of vLLM's workers. It pulls its own slices from the trainer's ranks into its live parameters.

Only vLLM uses this module, and it may change in any release.
"""

import base64
import logging
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import (
    ParamMeta,
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.model_loader.reload import check_plannable, finish_reload, plan_loads, start_reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

import memferry
from memferry.vllm._destinations import shards_of

# Tensors that cannot be written in place go through `load_weights`, in groups of about this many bytes.
_GROUP_BYTES = 1 << 30
_FLOATS = {torch.float32, torch.bfloat16, torch.float16}

_log = logging.getLogger("memferry")


@dataclass
class MemferryInitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    """The name, type and whole shape of each of the trainer's tensors."""

    metadata: list[tuple[str, str, list[int]]]


@dataclass
class MemferryUpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    """The address and key of each of the trainer's ranks, in base64. Without any, those of the last update hold."""

    sources: list[tuple[str, str]] = field(default_factory=list, repr=False)


class MemferryEngine(WeightTransferEngine):  # type: ignore[misc]
    """Receives weights in one vLLM worker. Its memferry worker takes its settings from the environment."""

    init_info_cls = MemferryInitInfo
    update_info_cls = MemferryUpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._worker: memferry.Worker | None = None
        self._metadata: list[Any] = []
        self._reset()

    def _reset(self) -> None:
        # The live tensors, and the names of the parameters that they are part of.
        self._weights: memferry.Weights | None = None
        self._written: set[str] = set()
        # The metadata of the tensors that go through `load_weights`.
        self._indirect: list[Any] = []
        self._sources: list[tuple[memferry.Endpoint, bytes]] = []
        self._plan: memferry.Plan | None = None

    def _live_worker(self) -> memferry.Worker:
        if self._worker is None:
            raise memferry.ClosedError("the weight transfer engine is not initialised")
        return self._worker

    def init_transfer_engine(self, init_info: MemferryInitInfo) -> None:
        self.shutdown()
        self._metadata = [
            ParamMeta(name, getattr(torch, dtype), tuple(shape)) for name, dtype, shape in init_info.metadata
        ]
        self._worker = memferry.Worker()

    def start_weight_update(self) -> None:
        worker = self._live_worker()
        start_reload(self.model)
        # vLLM can say where tensors go only during a reload. Its answer holds for every later one.
        if self._weights is None:
            self._weights = memferry.Weights(worker, self._find_destinations(), "read")

    def _find_destinations(self) -> dict[str, list[memferry.Shard]]:
        try:
            check_plannable(self.model)
        except RuntimeError as error:
            _log.warning(f"slow path: every worker gets all tensors whole. vLLM says: {error}")
            self._indirect = self._metadata
            return {}
        load_plan, shards, self._indirect = plan_loads(self.model, self._metadata), {}, []
        for meta in self._metadata:
            pairs = load_plan.get_dest(meta.name)
            if pairs is None or any(
                tensor.dtype != meta.dtype and not {tensor.dtype, meta.dtype} <= _FLOATS
                for _, tensor in pairs
            ):
                self._indirect.append(meta)
            elif pairs:
                shards[meta.name] = [
                    shard for box, live in pairs for shard in shards_of(box, live, meta.shape)
                ]
                for write in load_plan.entries[meta.name].writes:
                    self._written.add(f"{write.module}.{write.tensor}" if write.module else write.tensor)
        return shards

    def receive_weights(self, update_info: MemferryUpdateInfo) -> None:
        worker = self._live_worker()
        if self._weights is None:
            raise memferry.InvalidArgumentError("no weight update has been started")
        if update_info.sources:
            decoded = [[base64.b64decode(text) for text in source] for source in update_info.sources]
            self._plan, self._sources = None, [(worker.connect(address), key) for address, key in decoded]
        self._plan = self._plan or self._weights.pull(self._sources)
        self._plan.run().wait()
        for name in self._written:
            mark_loaded(self.model, name)
        group, length = [], 0
        for meta in self._indirect:
            group.append(meta)
            length += math.prod(meta.shape) * meta.dtype.itemsize
            if length >= _GROUP_BYTES or meta is self._indirect[-1]:
                self._load_whole(worker, group)
                group, length = [], 0

    def _load_whole(self, worker: memferry.Worker, group: list[Any]) -> None:
        tensors = {meta.name: torch.empty(meta.shape, dtype=meta.dtype, device=self.device) for meta in group}
        memferry.Weights(worker, tensors, "read").pull(self._sources).run().wait()
        self.model.load_weights(tensors.items())

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        self._reset()
        if self._worker:
            self._worker.close()
            self._worker = None

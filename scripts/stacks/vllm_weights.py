"""Check the weight engine against vLLM 0.36's own classes, on the CPU. Start it with `check.py vllm-weights`.

Two ranks train a small Llama in fp32 under FSDP2. Two others hold vLLM's Llama in bf16 with tensor parallelism, and its
engine from vLLM's factory. After each step their parameters must be what vLLM's loader makes of a checkpoint of that step.
It runs with direct reload, where the load plan is used, and with layerwise reload, where it cannot be.

No server and no forward pass runs, because only vLLM's GPU worker has weight transfer. Three things are replaced: the
engine's device synchronisation, the CPU platform's demand for Triton, and its repacking of linear weights, which would
drop the parameters.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed
import transformers

RANKS, STEPS, TIMEOUT = 2, 2, 600


def build_model() -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=251,
        hidden_size=256,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=1,
        max_position_embeddings=128,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


class Client:
    """The four calls that a trainer makes to vLLM. As over HTTP, their arguments travel as JSON."""

    def __init__(self, pipes: list[Connection]) -> None:
        self.pipes = pipes

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> list[Any]:
            for pipe in self.pipes:
                pipe.send(json.dumps([method, arguments]))
            return [pipe.recv() for pipe in self.pipes]

        return call


class Server:
    """What vLLM's GPU worker does with an engine."""

    def __init__(self, rank: int, directory: Path) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.engine.arg_utils import EngineArgs
        from vllm.model_executor.layers import utils

        torch.accelerator.synchronize = lambda: None
        utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: None
        arguments = EngineArgs(
            model=str(directory),
            dtype="bfloat16",
            tensor_parallel_size=RANKS,
            enforce_eager=True,
            skip_tokenizer_init=True,
            weight_transfer_config={"backend": "memferry"},
        )
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            self.config = arguments.create_engine_config()
        self.context = set_current_vllm_config(self.config)
        self.context.__enter__()
        init_distributed_environment(RANKS, rank, f"file://{directory}/servers", rank, "gloo")
        ensure_model_parallel_initialized(RANKS, 1)
        self.model = self._load()
        self.addresses = [it.data_ptr() for it in self.model.parameters()]
        self.engine = WeightTransferEngineFactory.create_engine(
            self.config.weight_transfer_config, self.config, torch.device("cpu"), self.model
        )

    def _load(self) -> Any:
        from vllm.model_executor.model_loader import get_model

        # Layers register their names there, and refuse to do so twice.
        self.config.compilation_config.static_forward_context.clear()
        return get_model(vllm_config=self.config)

    def init_weight_transfer_engine(self, info: dict[str, Any]) -> None:
        self.engine.init_transfer_engine(self.engine.parse_init_info(info))

    def start_weight_update(self) -> None:
        self.engine.start_weight_update()

    def update_weights(self, info: dict[str, Any]) -> None:
        self.engine.update_weights(info)

    def finish_weight_update(self) -> None:
        self.engine.finish_weight_update()

    def differences(self) -> int:
        """How many parameters are not the checkpoint's."""
        assert self.addresses == [it.data_ptr() for it in self.model.parameters()], "a parameter has moved"
        pairs = zip(self.model.parameters(), self._load().parameters(), strict=True)
        return sum(not torch.equal(*pair) for pair in pairs)

    def routes(self) -> tuple[int, str]:
        """How many tensors go through `load_weights`, and the plan of the others."""
        return len(self.engine._indirect), str(self.engine._plan)


def serve(rank: int, directory: Path, pipe: Connection) -> None:
    server = Server(rank, directory)
    while call := pipe.recv():
        method, arguments = json.loads(call)
        pipe.send(getattr(server, method)(*arguments))
    server.engine.shutdown()


def train(rank: int, directory: Path, pipes: list[Connection], is_direct: bool) -> None:
    from memferry.vllm.trainer import MemferryTrainerInitInfo
    from torch.distributed.fsdp import fully_shard
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

    torch.distributed.init_process_group("gloo", f"file://{directory}/trainers", rank=rank, world_size=RANKS)
    model, whole, client = build_model(), build_model(), Client(pipes)
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (RANKS,)), reshard_after_forward=True)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    engine = WeightTransferTrainerFactory.trainer_init(
        MemferryTrainerInitInfo(rank=rank), client=client, source=ModuleSource(model)
    )
    for step in range(STEPS):
        tokens = torch.randint(251, (4, 16))
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        whole.load_state_dict({name: it.full_tensor() for name, it in model.state_dict().items()})
        if rank == 0:
            whole.save_pretrained(directory)
            stale = client.differences()
        engine.send_weights()
        if rank == 0:
            assert all(stale) and not any(client.differences()), "the parameters are not the checkpoint's"
            print(f"step {step}: {stale} parameters were stale, and now none is", flush=True)
    if rank == 0:
        for indirect, plan in client.routes():
            assert bool(indirect) != is_direct, f"{indirect} tensors went through load_weights"
            print(f"{indirect} tensors through load_weights, and a {plan}", flush=True)
        for pipe in pipes:
            pipe.send(None)
    torch.distributed.barrier()
    engine.shutdown()
    torch.distributed.destroy_process_group()


def passes(is_direct: bool) -> bool:
    print(f"== {'direct' if is_direct else 'layerwise'} reload", flush=True)
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_RELOAD_MODE": "direct" if is_direct else "layerwise"}
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        build_model().save_pretrained(directory := Path(name))
        ours, theirs = zip(*(spawn.Pipe() for _ in range(RANKS)), strict=True)
        processes = [
            spawn.Process(target=serve, args=(rank, directory, theirs[rank])) for rank in range(RANKS)
        ]
        processes += [
            spawn.Process(target=train, args=(rank, directory, ours, is_direct)) for rank in range(RANKS)
        ]
        for process in processes:
            process.start()
        running = processes
        while running and not any(process.exitcode for process in processes):
            if not multiprocessing.connection.wait([process.sentinel for process in running], TIMEOUT):
                break
            running = [process for process in running if process.is_alive()]
        for process in running:
            process.kill()
            process.join()
        return all(process.exitcode == 0 for process in processes)


if __name__ == "__main__":
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    sys.exit(0 if passes(is_direct=True) and passes(is_direct=False) else 1)

"""Weight sync: a Llama trains in fp32 under FSDP2, and after each step goes straight into tensor-parallel bf16 replicas.

    python examples/weight_sync.py [--replicas N] [--transports tcp]

It needs PyTorch and Transformers, and runs on the CPU. The trainer and each replica have process groups of their own, and
share only keys. A replica fuses its projections, as inference servers do, and checks that it gives the trainer's logits.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import memferry
import torch
import torch.distributed
import torch.multiprocessing
from torch.nn import functional

STEPS = 4
# The ranks of the trainer, and of each replica.
RANKS = 2
VOCABULARY, HIDDEN, FEED_FORWARD, LAYERS, HEADS, KV_HEADS = 256, 128, 352, 2, 4, 2
HEAD = HIDDEN // HEADS
# The model learns this file, byte by byte.
TEXT = torch.tensor(list(Path(__file__).read_bytes()[:4096])).view(-1, 64)


def train(
    rank: int, worker: memferry.Worker, contacts: list[tuple[bytes, bytes]], inboxes: list[Any], idle: Any
) -> None:
    import transformers
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=FEED_FORWARD,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        tie_word_embeddings=True,
    )
    model, mesh = transformers.LlamaForCausalLM(config), torch.distributed.init_device_mesh("cpu", (RANKS,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)

    weights = memferry.Weights(worker, model.state_dict())
    plan = weights.push([(worker.connect(address), key) for address, key in contacts])
    if rank == 0:
        print(plan)
    for step in range(1, STEPS + 1):
        batch = TEXT[rank::RANKS]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        # A push writes the replicas' live weights, so none may be answering.
        idle.wait()
        run = plan.run(version=step, delta=True).wait()
        with torch.no_grad():
            logits = model(TEXT[:1]).logits[0]
        if rank == 0:
            print(f"step {step}: loss {loss.item():.3f}, and rank 0 sent {run.length} bytes", flush=True)
            for inbox in inboxes:
                inbox.put(logits.tolist())


class Replica:
    """One tensor-parallel rank of a Llama. `shards` says where its tensors lie in the trainer's."""

    def __init__(self, rank: int) -> None:
        self.rank, self.shards = rank, dict[str, memferry.Shard]()
        self.embedding = self.whole("model.embed_tokens", VOCABULARY, HIDDEN)
        self.norm = self.whole("model.norm", HIDDEN)
        self.layers = [self.layer(f"model.layers.{index}.") for index in range(LAYERS)]

    def layer(self, prefix: str) -> list[Any]:
        attention, mlp = prefix + "self_attn.", prefix + "mlp."
        return [
            self.whole(prefix + "input_layernorm", HIDDEN),
            self.fused_rows(attention, q_proj=HIDDEN, k_proj=KV_HEADS * HEAD, v_proj=KV_HEADS * HEAD),
            self.columns(attention + "o_proj", HIDDEN),
            self.whole(prefix + "post_attention_layernorm", HIDDEN),
            self.fused_rows(mlp, gate_proj=FEED_FORWARD, up_proj=FEED_FORWARD),
            self.columns(mlp + "down_proj", FEED_FORWARD),
        ]

    def whole(self, name: str, *shape: int) -> Any:
        tensor = torch.zeros(shape, dtype=torch.bfloat16)
        self.shards[name + ".weight"] = memferry.Shard(tensor, shape=shape, offset=[0] * len(shape))
        return tensor

    def fused_rows(self, prefix: str, **heights: int) -> Any:
        fused = torch.zeros(sum(heights.values()) // RANKS, HIDDEN, dtype=torch.bfloat16)
        views = fused.split([height // RANKS for height in heights.values()])
        for (name, height), view in zip(heights.items(), views, strict=True):
            shard = memferry.Shard(view, shape=(height, HIDDEN), offset=(self.rank * len(view), 0))
            self.shards[prefix + name + ".weight"] = shard
        return fused

    def columns(self, name: str, width: int) -> Any:
        tensor = torch.zeros(HIDDEN, width // RANKS, dtype=torch.bfloat16)
        shard = memferry.Shard(tensor, shape=(HIDDEN, width), offset=(0, self.rank * width // RANKS))
        self.shards[name + ".weight"] = shard
        return tensor

    def logits(self, tokens: Any) -> Any:
        angles = torch.outer(torch.arange(len(tokens)), 10_000 ** (-torch.arange(0, HEAD, 2) / HEAD)).repeat(
            1, 2
        )

        def rotate(heads: Any) -> Any:
            first, second = heads.chunk(2, -1)
            return heads * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

        def normed(hidden: Any, weight: Any) -> Any:
            return functional.rms_norm(hidden, [HIDDEN], weight, eps=1e-6)

        def summed(partial: Any) -> Any:
            torch.distributed.all_reduce(partial)
            return partial

        hidden = self.embedding[tokens].float()
        for layer in self.layers:
            first_norm, qkv, output, second_norm, gate_up, down = (weight.float() for weight in layer)
            heads = (normed(hidden, first_norm) @ qkv.T).unflatten(1, (-1, HEAD)).transpose(0, 1)
            query, key, value = heads.split([HEADS // RANKS, KV_HEADS // RANKS, KV_HEADS // RANKS])
            attended = functional.scaled_dot_product_attention(
                rotate(query), rotate(key), value, is_causal=True, enable_gqa=True
            )
            hidden += summed(attended.transpose(0, 1).flatten(1) @ output.T)
            gate, up = (normed(hidden, second_norm) @ gate_up.T).chunk(2, -1)
            hidden += summed(functional.silu(gate) * up @ down.T)
        return normed(hidden, self.norm.float()) @ self.embedding.float().T


def serve(rank: int, worker: memferry.Worker, trainers: list[Any], inbox: Any, idle: Any) -> None:
    replica = Replica(rank)
    weights = memferry.Weights(worker, replica.shards)
    for trainer in trainers:
        trainer.put((worker.address(), weights.key()))
    errors = []
    for step in range(1, STEPS + 1):
        idle.wait()
        weights.wait_version(step)
        logits, expected = replica.logits(TEXT[0]), torch.tensor(inbox.get())
        errors.append(float((logits - expected).norm() / expected.norm()))
    # Rounding the weights to bf16 accounts for this much, and a step changes the logits far more.
    assert max(errors) < 0.01, errors
    if rank == 0:
        print(f"a replica gave the trainer's logits after each step, within {max(errors):.2%}\n", end="")


def play(process: int, transports: str, directory: str, inboxes: list[Any], idle: Any) -> None:
    """Group 0 is the trainer. The inboxes and the barrier stand in for an RL framework's control plane."""
    torch.set_num_threads(1)
    group, rank = divmod(process, RANKS)
    torch.distributed.init_process_group("gloo", f"file://{directory}/{group}", rank=rank, world_size=RANKS)
    with memferry.Worker(transports=transports) as worker:
        if group == 0:
            train(rank, worker, [inboxes[rank].get() for _ in inboxes[RANKS:]], inboxes[RANKS:], idle)
        else:
            serve(rank, worker, inboxes[:RANKS], inboxes[process], idle)
        idle.wait()
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument(
        "--transports", default="all", help="with tcp, the replicas relay, and patches are sent"
    )
    options, spawn = parser.parse_args(), torch.multiprocessing.get_context("spawn")
    processes = RANKS * (1 + options.replicas)
    inboxes = [spawn.Queue() for _ in range(processes)]
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(
            play, (options.transports, directory, inboxes, spawn.Barrier(processes)), processes
        )


if __name__ == "__main__":
    main()

"""Weight sync: rank 0 trains, and after each step puts its weights straight into the other ranks' models.

    torchrun --standalone --nproc-per-node 3 examples/weight_sync.py

It needs PyTorch, and uses GPUs if there are any. Each inference rank checks that it answers as the trainer does.
"""

import os
import sys
from typing import Any

import memferry
import torch
import torch.distributed

STEPS = 5
# Tags.
ANSWER, IDLE = 1, 2


def build_model(seed: int, device: Any) -> Any:
    torch.manual_seed(seed)
    layer = torch.nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=256, dropout=0.0, batch_first=True)
    return torch.nn.TransformerEncoder(layer, num_layers=4).to(device)


def answer(model: Any, question: Any) -> Any:
    with torch.no_grad():
        return model.eval()(question).contiguous()


def train(
    worker: memferry.Worker,
    servers: list[memferry.Endpoint],
    batches: list[memferry.Batch],
    model: Any,
    question: Any,
) -> None:
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in range(STEPS):
        optimiser.zero_grad()
        loss = (model.train()(question) - question.roll(1, dims=1)).square().mean()
        loss.backward()
        optimiser.step()
        # A put knows nothing of a server's streams, so it waits for the server's word that the weights are unused.
        for server in servers:
            worker.recv(bytearray(), IDLE, peer=server).wait()
        # These follow the optimiser's kernels on our own stream, with no synchronize.
        puts = [server.put(batch) for server, batch in zip(servers, batches, strict=True)]
        done = [put.wait() for put in puts]
        for server in servers:
            server.send(answer(model, question), ANSWER).wait()
        print(
            f"step {step}: loss {loss.item():.4f}, {done[0].length} bytes to {len(servers)} ranks by {done[0].path}"
        )


def serve(worker: memferry.Worker, trainer: memferry.Endpoint, model: Any, question: Any) -> None:
    stream = torch.cuda.current_stream() if question.is_cuda else None
    for step in range(STEPS):
        trainer.send(b"", IDLE, stream=stream).wait()
        # The trainer sends this once the weights have landed.
        expected = worker.recv(torch.empty_like(question), ANSWER, peer=trainer).wait().buffer
        if not torch.allclose(answer(model, question), expected, atol=1e-5):
            sys.exit(f"step {step}: this rank does not answer as the trainer does")
    print(
        f"rank {torch.distributed.get_rank()} answered as the trainer did after each of {STEPS} steps\n",
        end="",
    )


def main() -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        sys.exit(__doc__)
    torch.distributed.init_process_group("gloo")
    rank, device = torch.distributed.get_rank(), torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(
            device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        )
    model = build_model(rank, device)
    question = torch.randn(8, 16, 64, generator=torch.Generator().manual_seed(0)).to(device)

    with memferry.Worker() as worker:
        peers = memferry.connect_ranks(worker)
        weights, keys = memferry.StateDict(worker, model.state_dict()), [b""] * len(peers)
        torch.distributed.all_gather_object(keys, weights.key())
        if rank == 0:
            batches = [weights.batch(peer, key) for peer, key in zip(peers[1:], keys[1:], strict=True)]
            train(worker, peers[1:], batches, model, question)
        else:
            serve(worker, peers[0], model, question)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()

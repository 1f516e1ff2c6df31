"""Plans between shardings: what they move, what they refuse, and the versions that they leave."""

import array
import asyncio
import contextlib
import gc
import re
import sys
import zlib
from pathlib import Path

import memferry
import pytest
from conftest import run_python
from memferry import Shard, Weights

torch = pytest.importorskip("torch")
from weights_cases import check_seed

TESTS = str(Path(__file__).parent)


@contextlib.contextmanager
def workers(count, **settings):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(memferry.Worker(**settings)) for _ in range(count)]


@pytest.fixture
def side(worker):
    """Makes another worker's `Weights`, which last for the test, and gives our endpoint to it and their key."""
    kept = []

    def make(tensors, access=None):
        other = memferry.Worker()
        kept.append((other, Weights(other, tensors, access)))
        return worker.connect(other.address()), kept[-1][1].key()

    make.weights = lambda index: kept[index][1]
    yield make
    for other, _ in kept:
        other.close()


def rows(whole, start, stop):
    return Shard(whole[start:stop], shape=whole.shape, offset=(start, *[0] * (whole.ndim - 1)))


@pytest.mark.parametrize(
    ("transports", "direction"),
    [("all", "pull"), ("all", "push"), ("tcp", "pull"), ("tcp", "push"), ("tcp", "delta")],
)
def test_random_shardings_match_pytorch(transports, direction):
    with workers(4, transports=transports) as team:
        for seed in range(25):
            printed = check_seed(seed, team, direction, scale=200 if seed % 8 == 0 else 1)
            assert ("by tcp" if transports == "tcp" else "by in-process") in printed


@pytest.mark.parametrize("direction", ["push", "delta"])
def test_random_shardings_match_pytorch_through_relays(direction):
    with workers(6, transports="tcp") as team:
        for seed in range(6):
            assert "relayed by" in check_seed(seed, team, direction, scale=200 if seed % 3 == 0 else 1)


def test_random_shardings_match_pytorch_on_the_simulated_gpu(simulated_driver):
    code = f"""
        import sys, memferry
        sys.path.insert(0, {TESTS!r})
        from weights_cases import check_seed
        pairs = [("simulated", "simulated"), ("simulated", "cpu"), ("cpu", "simulated")]
        for transports, direction in [("all", "pull"), ("all", "push"), ("tcp", "pull"), ("tcp", "delta")]:
            team = [memferry.Worker(transports=transports) for _ in range(5 if direction == "delta" else 4)]
            for seed in range(9):
                check_seed(seed, team, direction, pairs[seed % 3])
    """
    run_python(code, MEMFERRY_CUDA_LIBRARY=simulated_driver)


def test_every_16_bit_value_and_its_neighbours_round_as_in_pytorch(worker, side):
    high = torch.arange(1 << 16, dtype=torch.int64)
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    wide = (high[:, None] << 16 | low).to(torch.int32).view(torch.float32)
    narrow = high.to(torch.int16)
    for source in [wide, narrow.view(torch.bfloat16), narrow.view(torch.float16)]:
        for dtype in [torch.float32, torch.bfloat16, torch.float16]:
            ours, expected = torch.zeros_like(source, dtype=dtype), source.to(dtype)
            Weights(worker, {"w": ours}).pull([side({"w": source})]).run().wait()
            assert torch.equal(ours.isnan(), expected.isnan())
            assert torch.equal(*(it[~expected.isnan()].view(torch.uint8) for it in (ours, expected)))


def test_a_plan_says_what_moves_and_spreads_replicas(worker, side):
    big, small = torch.randn(512, 256), {f"norm{index}": torch.randn(256) for index in range(8)}
    source = {"big": big, **small}
    ours = {name: torch.zeros_like(tensor, dtype=torch.bfloat16) for name, tensor in source.items()}
    plan = Weights(worker, ours).pull([side(source), side(source)])
    line = "130.0 KiB in 5 boxes, float32 to bfloat16, by in-process"
    assert str(plan) == f"pull of 260.0 KiB\n  from peer 0: {line}\n  from peer 1: {line}"
    assert plan.run().wait().length == 260 << 10
    assert all(torch.equal(ours[name], tensor.bfloat16()) for name, tensor in source.items())


def test_stacked_experts_and_transposed_views(worker, side):
    stack, ours = torch.randn(4, 6, 5), [torch.zeros(5, 6) for _ in range(2)]
    shards = [Shard(ours[index].T, shape=stack.shape, offset=(2 + index, 0, 0)) for index in range(2)]
    Weights(worker, {"experts": shards}).pull([side({"experts": stack})]).run().wait()
    assert torch.equal(torch.stack(ours).mT, stack[2:])


def test_tied_weights_move_once(worker, side):
    source, ours = torch.randn(4, 4), torch.zeros(4, 4)
    tied = Weights(worker, {"embed": ours, "head": ours})
    for version, names in enumerate([["embed", "head"], ["head"]], 1):
        ours.zero_()
        assert tied.pull([side(dict.fromkeys(names, source))]).run().wait().length == 64
        assert torch.equal(ours, source) and tied.version == version
    with pytest.raises(memferry.InvalidArgumentError, match="head is tied to embed at the destination"):
        tied.pull([side({"embed": source, "head": source.clone()})])
    untied = {"embed": torch.zeros(4, 4), "head": torch.zeros(4, 4)}
    assert tied.push([side(untied)]).run().wait().length == 128
    assert torch.equal(untied["head"], source)


def test_bad_plans_name_the_tensor_and_the_range(worker, side):
    whole = torch.zeros(8, 4)
    ours = Weights(worker, {"w": whole})
    for make, sources, words in [
        (ours.pull, [{"w": rows(whole, 0, 3)}, {"w": rows(whole, 5, 8)}], "no source holds w[3:5, 0:4]"),
        (ours.pull, [{"v": whole}], "no source holds w[0:8, 0:4]"),
        (ours.pull, [], "no source holds w"),
        (ours.pull, [{"w": whole.T}], "w has the whole shape (8, 4) here, but (4, 8) at peer 0"),
        (
            ours.push,
            [{"w": whole}, {"w": whole[1:]}],
            "w has the whole shape (8, 4) here, but (7, 4) at peer 1",
        ),
        (ours.pull, [{"w": whole.int()}], "w[0:8, 0:4] would move from int32 to float32"),
        (ours.push, [{"w": whole[0].expand(8, 4)}], "w[0:8, 0:4] is broadcast"),
        (ours.push, [{"module.w": whole}], "no destination has w"),
    ]:
        with pytest.raises(memferry.InvalidArgumentError, match=re.escape(words)):
            make([side(tensors) for tensors in sources])
    with pytest.raises(memferry.AccessDeniedError, match="peer 0"):
        ours.push([side({"w": whole}, "read")])
    with pytest.raises(memferry.AccessDeniedError, match="read-only"):
        Weights(worker, {"w": b"abc"}).pull([])
    peer, key = side({"w": whole})
    info = zlib.decompress(key[5:]).split(b"\n")[0]
    malformed = [key[:5] + zlib.compress(first + b"\n4") for first in [b"3", info]]
    for bad in [b"", key[:-3], worker.register(whole).key(), *malformed]:
        with pytest.raises(memferry.InvalidKeyError):
            ours.pull([(peer, bad)])
    with pytest.raises(TypeError, match="list of pairs"):
        ours.pull((peer, key))
    with pytest.raises(memferry.InvalidArgumentError, match="only a push"):
        ours.pull([(peer, key)]).run(delta=True)
    with pytest.raises(memferry.InvalidArgumentError, match="version is 0"):
        ours.pull([(peer, key)]).run(version=0)


def test_a_push_refuses_a_name_that_no_destination_has(worker, side):
    one, tied = torch.ones(2), torch.ones(2)
    ours = Weights(worker, {"embed": tied, "head": tied, "layer.wieght": one})
    stage = side({"embed": torch.zeros(2), "layer.weight": torch.zeros(2), "norm": torch.zeros(2)})
    with pytest.raises(
        memferry.InvalidArgumentError, match=r"has layer.wieght \(.* layer.weight\).*strict=False"
    ):
        ours.push([stage])
    plan = ours.push([stage], strict=False)
    assert str(plan).endswith("only at peer 0: layer.weight and 1 more\n  only here: layer.wieght")
    assert plan.run().wait().length == 8 and side.weights(0).version is None
    # The stages of a pipeline each have some of the names.
    assert ours.push([stage, side({"layer.wieght": torch.zeros(2)})]).run().wait().length == 16


def test_bad_arguments_say_what_is_expected(worker, side):
    tensors, invalid = {"w": torch.zeros(2)}, memferry.InvalidArgumentError
    weights, (peer, key) = Weights(worker, tensors), side({"w": torch.zeros(2)})
    run = weights.push([(peer, key)]).run().wait()
    with memferry.Worker() as other:
        for call, kind, words in [
            (lambda: Weights(None, tensors), TypeError, "expected a memferry.Worker, not NoneType"),
            (lambda: Weights(worker, tensors, ""), invalid, "the access is ''"),
            (lambda: Weights(worker, {"w": Shard(b"", shape=4, offset=[0])}), TypeError, "integers, not 4"),
            (
                lambda: Weights(worker, {"w": Shard(b"", shape=[-4], offset=[0])}),
                invalid,
                "w: the whole shape",
            ),
            (lambda: weights.pull(None), TypeError, "list of pairs"),
            (lambda: weights.pull([(peer, weights)]), TypeError, "Weights.key(), not Weights"),
            (lambda: weights.push([(peer, key)] * 2), invalid, "peers 0 and 1 have the same key"),
            (lambda: weights.push([(peer, key)], strict="no"), TypeError, "strict must be True or False"),
            (
                lambda: Weights(other, tensors).pull([(peer, key)]),
                invalid,
                "peer 0 belongs to another worker",
            ),
            (lambda: weights.wait_version("3"), TypeError, "a version is an integer, not '3'"),
            (lambda: weights.wait_version(1 << 48), invalid, "from 0 to 2^48 - 1"),
            (lambda: weights.wait_version(1, float("nan")), invalid, "the timeout is nan"),
            (lambda: run.wait(-1), invalid, "the timeout is -1"),
            (lambda: run.wait(-(10**400)), invalid, "the timeout is -inf"),
            (lambda: run.hold_stream(1 << 70, 1), invalid, "'stream': a handle must be from 0 to 2^64 - 1"),
            (lambda: run.wait("1"), TypeError, "a number of seconds, not '1'"),
            (lambda: run.hold_stream(1, None), TypeError, "a number of seconds, not None"),
        ]:
            with pytest.raises(kind, match=re.escape(words)):
                call()


@pytest.mark.parametrize("direction", ["pull", "push"])
def test_a_refused_run_changes_nothing(worker, side, direction):
    ours = Weights(worker, {"w": torch.zeros(2)})
    plan = getattr(ours, direction)([side({"w": torch.zeros(2)})])
    destination = ours if direction == "pull" else side.weights(0)
    for version in range(3):
        for options in [
            {"stream": "x"},
            {"stream": 1 << 70},
            {"version": 1.5},
            {"version": True},
            {"version": 0},
            {"delta": "no"},
        ]:
            with pytest.raises((TypeError, memferry.InvalidArgumentError)):
                plan.run(**options)
            assert destination.version == version
        assert plan.run().wait().version == version + 1


def test_a_closed_connection_fails_only_its_own_peer(worker, side):
    pairs = [side({"w": torch.zeros(2)}) for _ in range(2)]
    plan = Weights(worker, {"w": torch.ones(2)}).push(pairs)
    plan.run().wait()
    pairs[0][0].close().wait()
    run = plan.run()
    with pytest.raises(memferry.ClosedError, match="failed for peer 0:"):
        run.wait()
    assert [side.weights(index).version for index in range(2)] == [1, 2]


def test_versions_go_on_from_plan_to_plan(worker, side, caplog):
    ours = Weights(worker, {"w": torch.zeros(2)})
    first, second, restarted = (side({"w": torch.zeros(2)}) for _ in range(3))
    plans = [ours.push([first]), ours.push([second])]
    assert [plan.run().wait().version for plan in plans * 2] == [1, 1, 2, 2]
    assert ours.push([first]).run().wait().version == 3
    assert plans[0].run().wait().version == 4
    assert ours.push([restarted]).run().wait().version == side.weights(2).version == 5
    assert [ours.pull([first]).run(version=it).wait().version for it in [None, None, 9, None]] == [
        1,
        2,
        9,
        10,
    ]
    assert not caplog.text
    # A restarted trainer cannot know the number.
    Weights(worker, {"w": torch.zeros(2)}).push([first]).run().wait()
    assert "takes peer 0 from version 4 back to 1" in caplog.text


def test_a_pull_goes_on_from_a_pushed_version(worker):
    source, destination = (Weights(worker, {"w": torch.zeros(2)}) for _ in range(2))
    itself = worker.connect(worker.address())
    source.push([(itself, destination.key())]).run(version=7).wait()
    assert destination.pull([(itself, source.key())]).run().wait().version == 8


@pytest.mark.parametrize("timeout", [float("inf"), 10**400], ids=["inf", "too large for a float"])
def test_a_push_can_be_waited_for_with_an_infinite_timeout(worker, timeout):
    source, destination = (memferry.Weights(worker, {"w": torch.zeros(2)}) for _ in range(2))
    source.push([(worker.connect(worker.address()), destination.key())]).run().wait(timeout)
    assert destination.wait_version(1, timeout) == 1


def test_a_rank_whose_shards_are_all_empty_does_not_wait_for_a_version(worker, side):
    whole = torch.randn(2, 4)
    ranks = [side({"w": rows(torch.zeros(2, 4), rank, rank + 1)}) for rank in range(3)]
    Weights(worker, {"w": whole}).push(ranks).run(version=5).wait()
    assert [side.weights(rank).wait_version(5, timeout=0) for rank in range(3)] == [5] * 3


def test_buffers_without_a_dtype_have_the_type_of_their_format(worker, side):
    source, ours = side({"w": array.array("f", [1, 2])}), torch.zeros(2, dtype=torch.bfloat16)
    with pytest.raises(memferry.InvalidArgumentError, match="from float32 to int32"):
        Weights(worker, {"w": array.array("i", [0, 0])}).pull([source])
    Weights(worker, {"w": ours}).pull([source]).run().wait()
    assert ours.tolist() == [1, 2]


def test_bad_shards_name_the_tensor(worker):
    part = torch.zeros(2, 4)
    for value, words in [
        (Shard(part, shape=(3, 4), offset=(2, 0)), "w: the shard [2:4, 0:4] lies outside"),
        (Shard(part, shape=(3, 4), offset=(-1, 0)), "lies outside"),
        (Shard(part, shape=(8,), offset=(0,)), "other axes"),
        ([rows(part, 0, 1), rows(part.T, 0, 1)], "w: its shards disagree"),
        ([part], "w: expected a tensor"),
        (3, "w: int is no buffer"),
    ]:
        with pytest.raises((memferry.InvalidArgumentError, TypeError), match=re.escape(words)):
            Weights(worker, {"w": value})


def test_dtensors_hold_what_pytorch_says(worker, side):
    """Each rank of a fake process group cuts its own shard with PyTorch's code, and pushes it."""
    from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, distribute_tensor
    from torch.distributed.tensor import Shard as Along
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    placements = [
        [Along(0), Along(0)],
        [Along(1), Along(0)],
        [Replicate(), Along(1)],
        [Replicate(), Replicate()],
        [_StridedShard(0, split_factor=2), Along(0)],
        [_StridedShard(0, split_factor=2), Replicate()],
    ]
    cases = {f"{size} {it}": (torch.randn(size, 5), it) for it in placements for size in [1, 7, 12]}
    ours = {name: torch.zeros_like(whole) for name, (whole, _) in cases.items()}
    destination, sent = side(ours), 0
    for rank in range(6):
        assert side.weights(0).version is None or rank == 0
        torch.distributed.init_process_group("fake", rank=rank, world_size=6, store=FakeStore())
        try:
            mesh = DeviceMesh("cpu", torch.arange(6).view(3, 2))
            shards = {
                name: distribute_tensor(whole, mesh, it, src_data_rank=None)
                for name, (whole, it) in cases.items()
            }
            sent += Weights(worker, shards).push([destination]).run().wait().length
            with pytest.raises(memferry.InvalidArgumentError, match="redistribute"):
                Weights(worker, {"w": DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])})
        finally:
            torch.distributed.destroy_process_group()
    assert side.weights(0).version == 1 and sent == sum(tensor.nbytes for tensor in ours.values())
    assert all(torch.equal(ours[name], whole) for name, (whole, _) in cases.items())


def test_a_run_does_not_compare_the_tensors_of_its_sources(worker, side, monkeypatch):
    """Comparing lists makes no Python call, so the next test would not notice."""
    whole = torch.randn(8, 4)
    plan = Weights(worker, {"w": whole.clone()}).pull([side({"w": rows(whole, it, it + 4)}) for it in [0, 4]])
    monkeypatch.setattr("memferry._weights.copies.Selection.__eq__", lambda *_: pytest.fail("it compared"))
    assert [plan.run().wait().version for _ in range(2)] == [1, 2]


def test_a_run_does_no_python_work_for_each_tensor(worker, side):
    def calls_in_a_run(count):
        source, ours = torch.randn(count, 8), torch.zeros(count, 8, dtype=torch.bfloat16)
        weights = Weights(worker, {str(index): row for index, row in enumerate(ours)})
        plan, calls = weights.pull([side({str(index): row for index, row in enumerate(source)})]), []
        gc.collect()
        sys.setprofile(lambda *event: calls.append(event))
        try:
            plan.run().wait()
        finally:
            sys.setprofile(None)
        assert torch.equal(ours, source.bfloat16())
        return len(calls)

    assert calls_in_a_run(3000) < calls_in_a_run(1) + 100


def test_runs_can_be_awaited_and_queue_up(worker, side):
    source, theirs = torch.randn(1 << 20), torch.zeros(1 << 20)
    pull = Weights(worker, {"w": torch.zeros(1 << 20)}).pull([side({"w": source})])
    push = Weights(worker, {"w": source}).push([side({"w": theirs})])

    async def main():
        for _ in range(2):
            runs = await asyncio.gather(*(plan.run() for plan in [pull, push] * 3))
            assert [run.length for run in runs] == [source.nbytes] * 6

    asyncio.run(main())
    assert torch.equal(theirs, source) and side.weights(1).version == 6


def test_a_version_needs_every_sender(worker, side):
    whole = torch.randn(8, 4)
    destination, replica = side({"w": torch.zeros(8, 4)}), side.weights(0)
    top, bottom, both = (
        Weights(worker, {"w": rows(whole, *ends)}).push([destination]) for ends in [(0, 3), (3, 8), (0, 8)]
    )
    assert replica.version == 0
    top.run(version=7).wait()
    assert replica.version is None
    with pytest.raises(memferry.WaitTimeoutError, match=re.escape("w[3:8, 0:4] is not at version 7")):
        replica.wait_version(7, timeout=0.01)
    bottom.run(version=7)
    assert replica.wait_version(7, timeout=30) == 7
    bottom.run().wait()
    assert replica.version is None
    # As from a trainer that was restarted from a checkpoint.
    both.run(version=3).wait()
    assert replica.version == 3


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


def test_dropped_weights_fail_their_peers(worker, no_garbage_collection):
    with memferry.Worker() as other:
        peer, ours = worker.connect(other.address()), Weights(worker, {"w": torch.ones(4)})
        key = Weights(other, {"w": torch.zeros(4)}).key()
        with pytest.raises(memferry.RevokedError, match="failed for peer 0"):
            ours.push([(peer, key)]).run().wait(30)
        with pytest.raises(memferry.RevokedError, match="failed for peer 0"):
            ours.pull([(peer, key)]).run().wait(30)
        assert ours.version is None


def test_runs_follow_and_hold_streams_on_the_simulated_driver(simulated_driver):
    from test_simulated_gpu import PRELUDE

    script = """
theirs = memferry.Weights(other, {"w": destination})
plan = memferry.Weights(worker, {"w": Array(source, stream.value)}).push([(peer, theirs.key())])
# The first run is made by the background thread, and the second by this one.
for value in [1, 2]:
    fill_late(source, value, stream.value)
    run = plan.run()
    try:
        run.wait(0.1)
    except memferry.WaitTimeoutError:
        cuda.memferry_sim_hold_streams(False)
    else:
        raise AssertionError("it did not wait for the stream")
    run.hold_stream(stream.value, timeout=60)
    assert not cuda.cuStreamSynchronize(stream)
    assert destination.read() == bytes([value]) * 100 and run.wait().version == theirs.version == value
"""
    run_python(PRELUDE + script, MEMFERRY_CUDA_LIBRARY=simulated_driver)


def test_a_vllm_destination_with_interleaved_rows(worker, side):
    from memferry.vllm._destinations import shards_of

    whole, live = torch.randn(2, 16, 5), torch.zeros(3, 2, 2, 5)
    # As from a loader that swaps the two inner axes of rows that it views as 3 x 2 x 2.
    shards = list(shards_of([(1, 2), (4, 16), (0, 5)], live.transpose(1, 2), whole.shape))
    Weights(worker, {"w": shards}).pull([side({"w": whole})]).run().wait()
    assert torch.equal(live, whole[1, 4:].view(3, 2, 2, 5).transpose(1, 2))


def test_a_vllm_trainer_rank_that_cannot_offer_its_shards_fails_every_rank():
    """vLLM's base classes are stubs, and the ranks are threads."""
    code = """
        import sys, threading, types, torch
        from concurrent.futures import ThreadPoolExecutor
        from unittest.mock import Mock

        base = Mock(TrainerInitInfo=object, TrainerWeightTransferEngine=types.SimpleNamespace)
        sys.modules["vllm.distributed.weight_transfer.base"] = base
        sys.modules["vllm.distributed.weight_transfer.factory"] = Mock()
        from memferry.vllm.trainer import MemferryTrainerEngine

        barrier, gathered, client = threading.Barrier(2, timeout=10), [None, None], Mock()
        meta = types.SimpleNamespace(name="w", shape=(2,), placements=None)
        tensors = [{"w": torch.zeros(2)}, {"w": torch.zeros(3)}]

        def engine(rank):
            def allgather(value):
                barrier.wait()
                gathered[rank] = value
                barrier.wait()
                return list(gathered)

            info = Mock(rank=rank, is_sender=rank == 0, group=Mock(allgather=allgather))
            return MemferryTrainerEngine(info, client, Mock(metadata=[meta], iter_local=tensors[rank].items))

        engines = [engine(rank) for rank in range(2)]

        def errors():
            with ThreadPoolExecutor(2) as pool:
                return [it.exception() for it in [pool.submit(one.send_weights) for one in engines]]

        first, second = map(str, errors())
        assert "failed at rank 1" in first and "lies outside" in first and "lies outside" in second, first
        tensors[1]["w"] = torch.zeros(2)
        # vLLM gets both keys once, including the one that rank 0 made for the failed update.
        for count in [2, 0]:
            assert errors() == [None, None]
            assert len(client.update_weights.call_args.args[0]["sources"]) == count
    """
    run_python(code)

"""Pushes over TCP between processes: relays, patches, and peers that die or stop in mid-run."""

import contextlib
import functools
import hashlib
import os
import signal
import threading
import time
from unittest import mock

import memferry
import pytest
from memferry import Shard, Weights
from memferry._weights.fan_out import Chain
from remote import Raised

numpy = pytest.importorskip("numpy")

SHAPE = (8192, 1024)
LENGTH = 2 * SHAPE[0] * SHAPE[1]


@functools.cache
def model(seed):
    return numpy.random.default_rng(seed).random(SHAPE, "float32") + 0.5


def digest(array):
    return hashlib.sha256(array.astype("float16").tobytes()).digest()


@functools.cache
def digest_of_model(seed):
    return digest(model(seed))


class Node:
    """A trainer in fp32, or a replica in fp16 whose rows have gaps between them."""

    def __init__(self, is_trainer=False, transports="tcp", access=None):
        self.worker = memferry.Worker(transports=transports)
        self.memory = model(0).copy() if is_trainer else numpy.zeros((SHAPE[0], SHAPE[1] + 8), "float16")
        self.array = self.memory[:, : SHAPE[1]]
        self.weights = Weights(self.worker, {"w": self.array}, access)

    def contact(self):
        return self.worker.address(), self.weights.key()

    def plan_for(self, contacts):
        self.plan = self.weights.push([(self.worker.connect(address), key) for address, key in contacts])

    def start(self, seed, **options):
        self.array[:] = model(seed)
        self.run = self.plan.run(**options)
        return self.run

    def push(self, seed):
        self.start(seed).wait(60)

    def begin_push(self, seed):
        self.start(seed)

    def version(self):
        return self.weights.version

    def wait_version(self, version):
        """The digest of the weights at that version."""
        assert (
            self.weights.wait_version(version, timeout=60) == version and not self.memory[:, SHAPE[1] :].any()
        )
        return digest(self.array)

    def stop_amid(self):
        """Arranges for this process to stop soon after a run has changed its first element.

        The run may finish before the process stops.
        """

        def watch(before):
            while self.array[0, 0] == before:
                time.sleep(0.0002)
            os.kill(os.getpid(), signal.SIGSTOP)

        threading.Thread(target=watch, args=[self.array[0, 0]], daemon=True).start()


@pytest.fixture
def node():
    made = []

    def make(*arguments, **options):
        made.append(Node(*arguments, **options))
        return made[-1]

    yield make
    for one in made:
        one.worker.close()


def trainer_of(node, replicas, **options):
    trainer = node(True, **options)
    trainer.plan_for([replica.contact() for replica in replicas])
    return trainer


@contextlib.contextmanager
def paused_halfway(trainer, peer, seed, **options):
    """Starts a run that goes in chunks, and pauses it just before it sends `peer` the middle one.

    That blocks this process's background thread, for all peers, until the `with` block ends.
    """
    reached, released, copy = threading.Event(), threading.Event(), Chain._copy

    async def copy_once_released(chain, subplan, chunk):
        if (subplan.index, chunk) == (peer, len(chain._replicas.chunks) // 2):
            reached.set()
            released.wait(60)
        return await copy(chain, subplan, chunk)

    with mock.patch.object(Chain, "_copy", copy_once_released):
        run = trainer.start(seed, **options)
        assert reached.wait(60)
    try:
        yield run
    finally:
        released.set()


def test_replicas_relay_so_that_one_model_leaves_the_trainer(node):
    replicas = [node() for _ in range(4)]
    trainer = trainer_of(node, replicas)
    routes = [line.rpartition(", ")[2] for line in str(trainer.plan).splitlines()[1:]]
    assert routes == ["by tcp", *(f"relayed by peer {index}" for index in range(3))]
    for version in [1, 2]:
        assert trainer.start(version).wait(60).length == LENGTH
        assert {replica.wait_version(version) for replica in replicas} == {digest_of_model(version)}
    peers = [trainer.worker.connect(replica.worker.address()) for replica in replicas]
    assert sum(row.sent_bytes for peer in peers for row in peer.counters()) < 2.02 * LENGTH


def test_a_relay_that_cannot_be_read_is_passed_over_with_a_warning(node, caplog):
    replicas = [node(access="write"), node()]
    assert trainer_of(node, replicas).start(1).wait(60).length == 2 * LENGTH
    assert replicas[1].wait_version(1) == digest_of_model(1)
    assert "peer 1 cannot get weights from peer 0" in caplog.text


def test_within_a_host_nothing_is_relayed_or_patched(node):
    replicas = [node(transports="all") for _ in range(2)]
    trainer = trainer_of(node, replicas, transports="all")
    assert [trainer.start(1, delta=True).wait(60).length for _ in range(3)] == [2 * LENGTH] * 3


@pytest.mark.parametrize("on_other_threads", [False, True])
def test_a_delta_is_small_exact_and_corrects_itself(node, monkeypatch, on_other_threads):
    if on_other_threads:
        # As the long chunks of a large model are.
        monkeypatch.setattr("memferry._weights.background._MAX_INLINE", 0)
    replicas, random = [node(), node()], numpy.random.default_rng(1)
    trainer = trainer_of(node, replicas)

    def step(share, delta=True):
        trainer.array[random.random(SHAPE) < share] += 1
        run = trainer.plan.run(delta=delta).wait(60)
        assert {replica.wait_version(run.version) for replica in replicas} == {digest(trainer.array)}
        return run.length / LENGTH

    assert step(0) == 1
    assert 0 < step(0.02) < 2 / 15
    assert step(0) < 0.001
    replicas[0].array[1000, 7] += 1
    assert 0.005 < step(0) < 0.02
    replicas[0].array[:] = 0
    assert 1 <= step(0.02) < 1.1
    assert step(1) == 1
    assert step(0.02, delta=False) == step(0.02) == 1
    assert step(0.02) < 2 / 15


def test_a_delta_after_a_cancelled_run_is_whole(node):
    replica = node()
    trainer = trainer_of(node, [replica])
    trainer.start(1, delta=True).wait(60)
    with paused_halfway(trainer, peer=0, seed=2, delta=True) as run:
        assert replica.version() is None
        run.cancel()
    with pytest.raises(memferry.CancelledError):
        run.wait(60)
    with pytest.raises(memferry.Error, match="version 2 failed"):
        replica.wait_version(2)
    assert trainer.start(2, delta=True).wait(60).length == LENGTH
    assert replica.wait_version(3) == digest_of_model(2)


@pytest.mark.parametrize("victim", [0, 1, 2], ids=["first relay", "second relay", "leaf"])
def test_a_replica_that_stops_or_dies_in_mid_run_holds_up_no_other(node, remote, victim):
    replicas = [remote(Node) if index == victim else node() for index in range(3)]
    trainer, others = trainer_of(node, replicas), replicas[:victim] + replicas[victim + 1 :]

    def start_and_stop_it(version):
        with paused_halfway(trainer, victim, version) as run:
            replicas[victim].stop()
        assert {replica.wait_version(version) for replica in others} == {digest_of_model(version)}
        # The other replicas have their weights before the trainer hears of it.
        while "pending=1," not in repr(run):
            time.sleep(0.001)
        with pytest.raises(memferry.WaitTimeoutError, match=f"pending for peer {victim}$"):
            run.wait(0.3)
        return run

    trainer.push(1)
    start_and_stop_it(2).cancel()
    # When it resumes, what it still had to send or receive of version 2 must spoil nobody's version 3.
    run = trainer.start(3)
    assert {replica.wait_version(3) for replica in others} == {digest_of_model(3)}
    replicas[victim].resume()
    run.wait(60)
    assert {replica.wait_version(3) for replica in replicas} == {digest_of_model(3)}

    run = start_and_stop_it(4)
    replicas[victim].kill()
    for version, failing in [(4, run), (5, None)]:
        failing = failing or trainer.start(version)
        with pytest.raises(memferry.PeerLostError, match=f"failed for peer {victim}:"):
            failing.wait(60)
        assert list(failing.failures) == [victim]
        assert {replica.wait_version(version) for replica in others} == {digest_of_model(version)}


def test_a_relay_that_is_killed_while_it_passes_chunks_on(node, remote):
    replicas = [remote(Node), node(), node()]
    trainer = trainer_of(node, replicas)
    run = trainer.start(1)
    while not replicas[1].array[0, 0]:
        time.sleep(0.0002)
    replicas[0].kill()
    assert {replica.wait_version(1) for replica in replicas[1:]} == {digest_of_model(1)}
    while not run.is_finished():
        time.sleep(0.01)
    assert set(run.failures) <= {0}


@pytest.mark.parametrize("transports", ["tcp", "all"])
def test_a_trainer_that_dies_in_mid_run_leaves_the_weights_mixed(node, remote, transports):
    with pytest.raises(Raised, match="PeerLostError: the run of version 2 lost its sender"):
        for _ in range(5):
            replica, trainer = remote(Node, False, transports), remote(Node, True, transports)
            trainer.plan_for([replica.contact()])
            trainer.push(1)
            # The stopped replica keeps the run from finishing before the trainer dies.
            replica.stop_amid()
            trainer.begin_push(2)
            replica.await_stop()
            trainer.kill()
            replica.resume()
            # This should raise. If the replica stopped too late, its weights are whole, and the loop tries again.
            assert replica.wait_version(2) == digest_of_model(2)
    assert replica.version() is None
    restarted = trainer_of(node, [replica], transports=transports)
    assert restarted.start(7, delta=True).wait(60).length == LENGTH
    assert replica.wait_version(1) == digest_of_model(7)


def test_a_pull_whose_source_dies_leaves_the_weights_mixed(node, remote):
    source, ours = remote(Node, True), node()
    address, key = source.contact()
    shard = Weights(ours.worker, {"w": Shard(ours.array[:100], shape=SHAPE, offset=(5, 0))})
    plan = shard.pull([(ours.worker.connect(address), key)])
    assert plan.run().wait(60).version == shard.version == 1
    source.stop()
    run = plan.run()
    source.kill()
    with pytest.raises(memferry.PeerLostError):
        run.wait(60)
    assert shard.version is None


def test_a_dead_replica_on_this_host_holds_up_no_other(node, remote):
    victim, other = remote(Node, False, "all"), node(transports="all")
    trainer = trainer_of(node, [victim, other], transports="all")
    trainer.push(1)
    victim.stop()
    run = trainer.start(2)
    assert other.wait_version(2) == digest_of_model(2)
    victim.kill()
    with pytest.raises(memferry.PeerLostError, match="failed for peer 0:"):
        run.wait(60)
    with pytest.raises(memferry.PeerLostError, match="failed for peer 0:"):
        trainer.push(3)
    assert other.wait_version(3) == digest_of_model(3) and "which will fail" in str(trainer.plan)


def test_replicas_on_this_host_share_one_cast_and_leave_a_stopped_one_behind(node, remote, monkeypatch):
    monkeypatch.setattr("memferry._weights.cast_once._SLOT_SIZE", 1 << 20)
    replicas = [remote(Node, False, "all") for _ in range(3)]
    trainer, (victim, *others) = trainer_of(node, replicas, transports="all"), replicas
    peer = trainer.worker.connect(others[0].contact()[0])
    for version in [1, 2]:
        assert trainer.start(version).wait(60).length == 3 * LENGTH
        assert {replica.wait_version(version) for replica in replicas} == {digest_of_model(version)}
    assert "mapped" in {row.path for row in peer.counters()}

    # The slot that it was copying is reused before it resumes.
    victim.stop_amid()
    run = trainer.start(3)
    assert {replica.wait_version(3) for replica in others} == {digest_of_model(3)}
    victim.await_stop()
    victim.resume()
    run.wait(60)
    assert victim.wait_version(3) == digest_of_model(3)

    victim.stop()
    run = trainer.start(4)
    victim.kill()
    with pytest.raises(memferry.PeerLostError, match="failed for peer 0:"):
        run.wait(60)
    assert {replica.wait_version(4) for replica in others} == {digest_of_model(4)}
    trainer.start(5).cancel()
    trainer.start(6)
    assert {replica.wait_version(6) for replica in others} == {digest_of_model(6)}

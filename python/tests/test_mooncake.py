"""The stand-in for Mooncake: what the differential test cannot compare, such as guarantees that Mooncake lacks."""

import ctypes
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from memferry.compat._mooncake.engine import TransferEngine
from mooncake_side import POOL_BYTES, Side, pool_of

STAND_IN = "memferry.compat._mooncake"
WHOLE = [(0, 0, POOL_BYTES)]

on_each_link = pytest.mark.parametrize("transports", ["all", "tcp"])


class Busy(Side):
    def hold_the_gil_until_written(self):
        """`PyDLL` keeps the GIL during a call, and a peer ends this one by writing a free lock over the pool's start."""
        ctypes.PyDLL(None).pthread_spin_lock(ctypes.c_void_p(self.base))


def connected(remote, transports="all", kind=Side):
    """An engine here, and one in another process. Each has registered its pool, and knows the other's name."""
    here, there = Side(1, STAND_IN), remote(kind, 2, MEMFERRY_TRANSPORTS=transports)
    assert here.register() == there.register() == 0
    here.meet("there", there.introduction())
    there.meet("here", here.introduction())
    return here, there


@on_each_link
def test_a_dozen_threads_write_at_once(remote, transports):
    here, there = connected(remote, transports)
    threads, size = 12, 1024
    blocks = range(0, POOL_BYTES, size)

    def write_share(index):
        copies = [(offset, offset, size) for offset in blocks[index::threads]]
        return {here.batch("there", "write", copies) for _ in range(30)}

    with ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(write_share, range(threads))) == [{0}] * threads
    assert there.contents() == pool_of(1).tobytes()
    assert there.processor_share() < 0.05


@pytest.mark.parametrize("way", ["batch", "arrays", "awaited"])
def test_a_peer_reaches_only_what_is_registered(remote, way, caplog):
    here, there = connected(remote)
    there.unregister()
    there.register([(0, 1000), (2000, 1000)])
    write = getattr(here, way)
    for outside in [(0, 1500, 1), (0, 500, 501), (0, 999, 1002), (0, 2000, 2**62)]:
        assert write("there", "write", [(0, 0, 10), outside]) == -1
    assert "not within a range that the peer registered" in caplog.text
    assert there.contents() == pool_of(2).tobytes()

    # The engine notices by itself that the same addresses were registered anew.
    assert write("there", "write", [(0, 0, 10)]) == 0
    there.unregister()
    there.register([(0, 1000)])
    assert write("there", "write", [(10, 10, 990)]) == 0
    assert there.contents()[:1000] == here.contents()[:1000]


@on_each_link
def test_nothing_is_written_after_unregistering(remote, transports):
    here, there = connected(remote, transports)
    assert there.batch("here", "write", WHOLE) == 0
    here.fill(0)
    there.begin("batch_until_it_fails", "here", "write", WHOLE)
    while not here.pool[0]:
        time.sleep(0)
    assert here.unregister() == 0
    here.fill(0)
    assert there.finish() == -1
    assert not here.pool.any()


@on_each_link
def test_a_dead_peer_is_an_error(remote, transports):
    here, there = connected(remote, transports)
    assert here.probe("there") == 0
    there.stop()
    batch_id = here.engine.batch_transfer_async_read(*here.columns("there", WHOLE))
    assert here.engine.transfer_check_status(batch_id) == 0
    there.kill()
    assert here.engine.get_batch_transfer_status([batch_id]) == -1
    assert here.batch("there", "write", WHOLE) == -1
    assert here.probe("there") < 0


@on_each_link
def test_a_stopped_peer_times_out_and_writes_nothing_late(remote, transports, monkeypatch, caplog):
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "1")
    here, there = connected(remote, transports)
    while here.probe("there"):
        pass
    there.stop()
    assert here.batch("there", "read", WHOLE) == -1
    assert "MC_TRANSFER_TIMEOUT" in caplog.text
    here.fill(0)
    there.resume()
    while here.batch("there", "read", [(0, 0, 1)]):
        pass
    assert here.pool[0] and not here.pool[1:].any()


def test_an_owner_that_holds_the_gil_still_serves(remote):
    here, there = connected(remote, kind=Busy)
    free = ctypes.c_int()
    ctypes.CDLL(None).pthread_spin_init(ctypes.byref(free), 0)
    here.pool[:4] = list(bytes(free))
    there.fill(255)
    there.begin("hold_the_gil_until_written")
    time.sleep(0.2)
    assert here.batch("there", "write", [(0, 0, 4)]) == 0
    there.finish()


def test_beyond_loopback_it_needs_a_token_and_says_so(caplog):
    assert TransferEngine().initialize("0.0.0.0", "P2PHANDSHAKE", "rdma", "") == -1
    assert "MEMFERRY_TOKEN" in caplog.text and "listen_without_token" in caplog.text.lower()


def test_a_peer_needs_the_same_token(remote, monkeypatch, caplog):
    there = remote(Side, 2, MEMFERRY_TOKEN="the right one")
    there.register()
    for token, code in [("a wrong one", -1), ("the right one", 0)]:
        monkeypatch.setenv("MEMFERRY_TOKEN", token)
        here = Side(1, STAND_IN)
        here.register()
        here.meet("there", there.introduction())
        assert here.batch("there", "read", WHOLE) == code
    assert "the same MEMFERRY_TOKEN" in caplog.text


@pytest.mark.usefixtures("real_mooncake")
def test_a_peer_on_the_real_library_is_refused(remote, monkeypatch, caplog):
    monkeypatch.setenv("MEMFERRY_CONNECT_TIMEOUT", "3")
    here, real = Side(1, STAND_IN), remote(Side, 2, real=True)
    assert here.register() == real.register() == 0
    here.meet("real", real.introduction())
    real.meet("here", here.introduction())
    assert here.batch("real", "write", WHOLE) == -1
    assert "runs the real Mooncake" in caplog.text
    assert real.batch("here", "write", WHOLE) == -1
    assert (here.contents(), real.contents()) == (pool_of(1).tobytes(), pool_of(2).tobytes())


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1:12345"])
def test_the_host_may_be_a_name_or_have_a_port(host):
    engine = TransferEngine()
    assert engine.initialize(host, "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.send_probe(f"{host.partition(':')[0]}:{engine.get_rpc_port()}") == 0


def test_an_engine_that_is_collected_leaves_no_thread():
    def threads():
        return len(list(Path("/proc/self/task").iterdir()))

    Side(1, STAND_IN)
    gc.collect()
    before = threads()
    sides = [Side(1, STAND_IN) for _ in range(5)]
    assert threads() > before
    sides.clear()
    while threads() > before:
        time.sleep(0.01)


def test_bad_input_names_its_cause(caplog):
    side = Side(1, STAND_IN)
    side.meet("itself", side.introduction())
    for call, cause in [
        (lambda: TransferEngine().initialize("127.0.0.1", "etcd://127.0.0.1:1", "tcp", ""), "P2PHANDSHAKE"),
        (lambda: TransferEngine().register_memory(side.base, 8), "not initialised"),
        (lambda: side.engine.register_memory(0, 8), "null"),
        (lambda: side.engine.transfer_sync_write("nonsense", 8, 8, 8), "host:port"),
        (lambda: side.batch("itself", "write", WHOLE), "registered here"),
        (lambda: side.engine.transfer_check_status(7), "no batch 7"),
    ]:
        assert call() == -1 and cause in caplog.records[-1].message
    with pytest.raises(ValueError, match="TransferOpcode"):
        side.engine.batch_transfer_sync(*side.columns("itself", WHOLE), "write")
    assert not hasattr(side.engine, "batch_transfer_sync_write_pages")
    with pytest.raises(AttributeError, match="stand-in for Mooncake has no TransferEngine.get_engine"):
        side.engine.get_engine()

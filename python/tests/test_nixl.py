"""The stand-in for NIXL: what the differential test cannot compare, such as guarantees that NIXL lacks."""

import gc
import importlib.util
import mmap
import os
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
from conftest import run_python
from memferry.compat._nixl import _bindings as bindings
from memferry.compat._nixl._api import nixl_agent, nixl_agent_config
from nixl_side import POOL_BYTES, Side, finish, pool_of
from remote import Raised

STAND_IN = "memferry.compat._nixl"
WHOLE = [(0, POOL_BYTES, 0)]

needs_real_nixl = pytest.mark.skipif(
    not importlib.util.find_spec("nixl_cu13"), reason="nixl-cu13 is not installed"
)
on_each_link = pytest.mark.parametrize("transports", ["all", "tcp"])


def registered(side):
    side.register()
    return side


def local_pair():
    """Two agents in this process, of which the first has added the second."""
    here, there = registered(Side("here", 1, STAND_IN)), registered(Side("there", 2, STAND_IN))
    here.add(there.introduction())
    return here, there


def connected(remote, transports="all"):
    """An agent here, and one in another process. Each has added the other."""
    here = registered(Side("here", 1, STAND_IN))
    there = registered(remote(Side, "there", 2, MEMFERRY_TRANSPORTS=transports))
    here.add(there.introduction())
    there.add(here.introduction())
    return here, there


@pytest.mark.parametrize(
    "layout", ["a row for each layer", "a row for each block", "a triple for each block"]
)
def test_ids_count_through_every_layout_of_a_paged_cache(layout):
    layers, pages, size = 4, 512, 256
    stride, layer_bytes = 2 * size, POOL_BYTES // layers
    rows = {
        "a row for each layer": [(layer * layer_bytes, size, 0, stride, pages) for layer in range(layers)],
        "a row for each block": [(page * stride, size, 0, layer_bytes, layers) for page in range(pages)],
        "a triple for each block": [(block * stride, size, 0) for block in range(layers * pages)],
    }[layout]
    strided = [row if len(row) == 5 else (*row, size, 1) for row in rows]
    starts = numpy.array([start + i * step for start, _, _, step, count in strided for i in range(count)])
    here, there = local_pair()
    here.prepare("ours", "", rows)
    here.prepare("theirs", "there", rows)
    random = numpy.random.default_rng(3)
    ours, theirs = (
        (numpy.arange(layers)[:, None] * pages + random.permutation(pages)[:300]).ravel() for _ in range(2)
    )
    expected = here.pool.copy()
    expected[starts[ours, None] + numpy.arange(size)] = there.pool[starts[theirs, None] + numpy.arange(size)]
    here.make("read", "READ", "ours", ours, "theirs", theirs)
    assert here.run("read") == ("DONE", len(ours) * size)
    assert here.contents() == expected.tobytes()


def test_pages_that_adjoin_on_both_sides_are_one_copy():
    here, _there = local_pair()
    pages = [(page * 4096, 4096, 0) for page in range(POOL_BYTES // 4096)]
    here.prepare("ours", "", pages)
    here.prepare("theirs", "there", pages)
    here.make("read", "READ", "ours", [*range(100), *range(150, 200)], "theirs", range(50, 200))
    here.run("read")
    telemetry = here.agent.get_xfer_telemetry(here.handles["read"])
    assert (telemetry.descCount, telemetry.totalBytes) == (2, 150 * 4096)
    assert 0 < telemetry.postDuration <= telemetry.xferDuration


def test_tensors_are_descriptors():
    torch = pytest.importorskip("torch")
    reader, owner = nixl_agent("reader"), nixl_agent("owner")
    theirs = [torch.arange(6.0), torch.ones(2, 3, dtype=torch.bfloat16)]
    ours = [torch.zeros_like(tensor) for tensor in theirs]
    registration = owner.register_memory(theirs)
    assert all(reader.register_memory(tensor) for tensor in ours)
    name = reader.add_remote_agent(owner.get_agent_metadata())
    descs = pickle.loads(pickle.dumps(owner.get_xfer_descs(theirs)))
    assert descs == registration.trim() and list(descs)[1] == (theirs[1].data_ptr(), 12, 0)
    handle = reader.initialize_xfer("READ", reader.get_xfer_descs(ours), descs, name, "text")
    reader.transfer(handle)
    finish(reader, handle)
    assert all(map(torch.equal, ours, theirs))
    assert owner.check_remote_xfer_done("reader", b"te") and not owner.check_remote_xfer_done("reader", b"")
    assert reader.get_xfer_descs(theirs[1].t()) is None


def has_huge_page_advice(address):
    for first, end, flags in re.findall(
        r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$",
        Path("/proc/self/smaps").read_text(),
        re.DOTALL | re.MULTILINE,
    ):
        if int(first, 16) <= address < int(end, 16):
            return "hg" in flags.split()
    raise LookupError(f"{address:#x} is not mapped")


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the kernel has no huge pages"
)
def test_only_the_destination_of_a_large_read_asks_for_huge_pages():
    size, agent = 8 << 20, nixl_agent("alone")
    memory = numpy.frombuffer(mmap.mmap(-1, 3 * size, flags=mmap.MAP_PRIVATE), "uint8")
    starts = [memory.ctypes.data + index * size for index in range(3)]
    agent.register_memory([(starts[0], 3 * size, 0, "")], "DRAM")
    first, second, third = (agent.get_xfer_descs([(start + 1, size - 1, 0)], "DRAM") for start in starts)
    agent.initialize_xfer("READ", second, first, "alone")
    agent.initialize_xfer("WRITE", third, first, "alone")
    assert [has_huge_page_advice(start + size // 2) for start in starts] == [False, True, False]
    assert not has_huge_page_advice(starts[1])


def test_an_agent_transfers_to_itself():
    side = registered(Side("alone", 1, STAND_IN))
    side.initialize("copy", "WRITE", [(0, 100, 0)], "alone", [(5000, 100, 0)], b"done")
    side.run("copy")
    assert side.contents()[5000:5100] == side.contents()[:100]
    assert side.notifications_until("alone", b"done") == {"alone": [b"done"]}


def test_the_latest_metadata_counts_in_whatever_order_it_is_added():
    here, there = registered(Side("here", 1, STAND_IN)), Side("there", 2, STAND_IN)
    there.register([(0, 100), (100, 100)])
    old = there.introduction()
    there.deregister([(0, 100), (100, 100)])
    there.register([(0, 100)])
    new = there.introduction()
    there.register([(200, 100), (300, 100)])
    partial = there.agent.get_partial_agent_metadata(there.registrations([(200, 100)])), new[1]
    for introduction in (old, partial, new, old):
        here.add(introduction)
    known = [here.knows("there", [(offset, 100, 0)]) for offset in range(0, 400, 100)]
    assert known == [True, False, True, False]
    here.initialize("read", "READ", [(0, 100, 0)], "there", [(0, 100, 0)])
    assert here.run("read") == ("DONE", 100)


def test_a_range_that_is_registered_twice_lasts_until_it_is_deregistered_twice():
    here, there = local_pair()
    here.initialize("read", "READ", WHOLE, "there", WHOLE)
    there.register()
    there.deregister()
    assert here.run("read") == ("DONE", POOL_BYTES)
    there.deregister()
    with pytest.raises(bindings.nixlBackendError, match="revoked"):
        here.run("read")
    assert here.knows("there")


def test_deregistered_memory_of_our_own_is_refused():
    here, _there = local_pair()
    here.prepare("ours", "", WHOLE)
    here.prepare("theirs", "there", WHOLE)
    here.make("read", "READ", "ours", [0], "theirs", [0])
    here.deregister()
    with pytest.raises(bindings.nixlBackendError, match="revoked"):
        here.run("read")
    with pytest.raises(bindings.nixlNotFoundError, match="registered here"):
        here.make("again", "READ", "ours", [0], "theirs", [0])
    assert here.contents() == pool_of(1).tobytes()


@on_each_link
def test_nothing_is_written_after_a_release(remote, transports):
    here, there = connected(remote, transports)
    # Over TCP every transfer needs the owner. On one host only a region's first does, so there it must be this one.
    if transports == "tcp":
        here.initialize("early", "READ", WHOLE, "there", WHOLE)
        here.run("early")
    there.stop()
    here.initialize("read", "READ", WHOLE, "there", WHOLE, b"late")
    assert here.post("read") == "PROC"
    with pytest.raises(bindings.nixlRepostActiveError, match="in progress"):
        here.post("read")
    try:
        here.release("read")
    except bindings.nixlRepostActiveError:
        there.resume()
        with pytest.raises(bindings.nixlCancelledError):
            finish(here.agent, here.handles["read"])
        here.release("read")
    here.fill(0)
    there.resume()
    here.initialize("later", "READ", [(0, 1, 0)], "there", [(0, 1, 0)], b"last")
    here.run("later")
    assert b"late" not in there.notifications_until("here", b"last")["here"]
    assert not here.pool[1:].any()


@on_each_link
def test_nothing_is_written_after_deregistering(remote, transports):
    here, there = connected(remote, transports)
    there.initialize("write", "WRITE", WHOLE, "here", WHOLE, b"written")
    there.begin("run_until_it_fails", "write")
    here.notifications_until("there", b"written")
    here.deregister()
    here.fill(0)
    with pytest.raises(Raised, match="nixlBackendError.*revoked"):
        there.finish()
    assert not here.pool.any()


@on_each_link
def test_deregistering_does_not_wait_for_a_stopped_reader_that_is_idle(remote, transports):
    owner = registered(remote(Side, "owner", 1, MEMFERRY_TRANSPORTS=transports))
    reader = registered(remote(Side, "reader", 2))
    reader.add(owner.introduction())
    reader.initialize("read", "READ", WHOLE, "owner", WHOLE)
    reader.run("read")
    reader.stop()
    owner.begin("deregister")
    assert owner.has_answered_within(10)
    owner.finish()
    reader.resume()
    assert reader.outcome("run", "read") == "nixlBackendError"


@on_each_link
def test_a_dead_peer_is_an_error_and_its_successor_is_reached(remote, transports):
    here, there = connected(remote, transports)
    introduction = there.introduction()
    there.stop()
    here.initialize("read", "READ", WHOLE, "there", WHOLE)
    assert here.post("read") == "PROC"
    there.kill()
    with pytest.raises(bindings.nixlRemoteDisconnectError, match="agent there is lost"):
        finish(here.agent, here.handles["read"])
    assert not here.knows("there")
    here.release("read")

    # SGLang adds the same metadata again.
    with pytest.raises(bindings.nixlRemoteDisconnectError):
        here.add(introduction)
        here.initialize("read", "READ", WHOLE, "there", WHOLE)
        here.run("read")

    here.add(registered(remote(Side, "there", 3, MEMFERRY_TRANSPORTS=transports)).introduction())
    here.initialize("read", "READ", WHOLE, "there", WHOLE)
    here.run("read")
    assert here.contents() == pool_of(3).tobytes()


@on_each_link
def test_notifications_that_nobody_collects_stall_nothing_and_an_idle_owner_rests(remote, transports):
    here, there = connected(remote, transports)
    # Together they are over memferry's usual budget of 64 MiB.
    count, message = 5000, bytes(16 << 10)
    here.initialize("read", "READ", [(0, 8, 0)], "there", [(0, 8, 0)], message)
    for _ in range(count):
        here.run("read")
    assert there.processor_share() < 0.05
    here.notify("there", b"last")
    assert len(there.notifications_until("here", b"last")["here"]) == count + 1


def test_a_transfer_whose_handle_is_collected_runs_to_its_end(remote):
    here, there = connected(remote)
    here.initialize("write", "WRITE", WHOLE, "there", WHOLE, b"landed")
    here.post("write")
    here.handles.clear()
    gc.collect()
    there.notifications_until("here", b"landed")
    assert there.contents() == here.contents()


def test_threads_post_while_another_adds_the_peer_again(remote):
    here, there = connected(remote)
    threads, share, is_over = 8, POOL_BYTES // 8, threading.Event()

    def read_share(index):
        for _ in range(100):
            here.initialize(index, "READ", [(index * share, share, 0)], "there", [(index * share, share, 0)])
            assert here.run(index) == ("DONE", share)

    def add_again():
        while not is_over.is_set():
            there.register([(0, 1)])
            here.add(there.introduction())
            there.deregister([(0, 1)])

    with ThreadPoolExecutor(threads + 1) as pool:
        adding = pool.submit(add_again)
        try:
            list(pool.map(read_share, range(threads)))
        finally:
            is_over.set()
        adding.result()
    assert here.contents() == there.contents()


class Forking(Side):
    def fails_in_a_child(self, handle):
        """Whether running it in a child of `fork` raises, and names that as the cause."""
        if not (child := os.fork()):
            try:
                self.run(handle)
            except bindings.nixlRemoteDisconnectError as error:
                os._exit("fork" not in str(error))
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0


def test_a_child_of_fork_gets_errors_and_harms_nothing(remote):
    owner, forking = registered(Side("owner", 1, STAND_IN)), registered(remote(Forking, "forking", 2))
    forking.add(owner.introduction())
    forking.initialize("read", "READ", WHOLE, "owner", WHOLE)
    assert forking.fails_in_a_child("read")
    assert forking.run("read") == ("DONE", POOL_BYTES)


def test_bad_input_names_its_cause():
    here, there = local_pair()
    agent, metadata = here.agent, there.agent.get_agent_metadata()
    here.prepare("small", "", [(0, 8, 0, 8, 4)])
    here.prepare("large", "there", [(0, 16, 0, 16, 4)])
    for call, error, cause in [
        (lambda: agent.add_remote_agent(b"junk"), bindings.nixlMismatchError, "not the metadata"),
        (lambda: agent.add_remote_agent(metadata[:-9]), bindings.nixlMismatchError, "damaged or cut short"),
        (
            lambda: agent.add_remote_agent(agent.get_agent_metadata()),
            bindings.nixlInvalidParamError,
            "own name",
        ),
        (lambda: agent.register_memory([(0, 8, 0, "")], "DRAM"), bindings.nixlBackendError, "null"),
        (
            lambda: agent.register_memory([(0, 8, 3, "")], "FILE"),
            bindings.nixlNotFoundError,
            "storage backend",
        ),
        (lambda: agent.register_memory([(8, 8, 0, "")]), TypeError, "mem_type"),
        (
            lambda: here.make(0, "READ", "small", [4], "large", [0]),
            bindings.nixlInvalidParamError,
            "local index 4",
        ),
        (
            lambda: here.make(0, "READ", "small", [0], "large", [0]),
            bindings.nixlInvalidParamError,
            "has 8 bytes",
        ),
        (lambda: here.prepare(0, "", [(0, 8, 0, 4, 2)]), bindings.nixlNotFoundError, "stride"),
        (lambda: here.prepare(0, "", [(0, 8, 0, 2**63, 3)]), bindings.nixlNotFoundError, "registered here"),
        (
            lambda: here.prepare(0, "there", [(1, POOL_BYTES, 0)]),
            bindings.nixlNotFoundError,
            "peer registered",
        ),
        (
            lambda: agent.fetch_remote_metadata("there"),
            bindings.nixlNotSupportedError,
            "fetch_remote_metadata",
        ),
        (lambda: agent.agent.postXferReq, AttributeError, "nixlAgent.postXferReq"),
        (
            lambda: nixl_agent("bare", nixl_agent_config(backends=[])).get_new_notifs(),
            bindings.nixlBackendError,
            "create_backend",
        ),
    ]:
        with pytest.raises(error, match=cause):
            call()


@needs_real_nixl
def test_a_peer_on_the_real_library_is_refused(remote):
    real = remote(Side, "real", 2, "nixl_cu13", real=True)
    agent = nixl_agent("here")
    for call, argument in [
        (agent.add_remote_agent, real.introduction()[0]),
        (agent.deserialize_descs, real.serialized(WHOLE)),
    ]:
        with pytest.raises(bindings.nixlMismatchError, match="from the real NIXL.*memferry run --as nixl"):
            call(argument)


STORAGE_PRELUDE = """
import memferry.compat, numpy, os, pytest, sys
memferry.compat.install("nixl")
from nixl._api import nixl_agent, nixl_agent_config, nixlBind
"""


@needs_real_nixl
def test_files_go_to_the_real_library(tmp_path):
    run_python(
        STORAGE_PRELUDE
        + """
agent = nixl_agent("store", nixl_agent_config(backends=[]))
assert "POSIX" in agent.get_plugin_list()
agent.create_backend("POSIX")
page = numpy.full(4096, 7, "uint8")
memory = agent.register_memory(nixlBind.nixlRegDList(nixlBind.DRAM_SEG, [(page.ctypes.data, 4096, 0, "")]))
file = agent.register_memory([(0, 4096, os.open(os.environ["FILE"], os.O_RDWR | os.O_CREAT), "")], "FILE")
handle = agent.initialize_xfer("WRITE", memory.trim(), file.trim(), "store")
state = agent.transfer(handle)
while state == "PROC":
    state = agent.check_xfer_state(handle)
with pytest.raises(nixlBind.nixlNotFoundError):
    agent.initialize_xfer("WRITE", memory.trim(), file.trim(), "nobody")

busy = nixl_agent("busy")
busy.register_memory([(page.ctypes.data, 4096, 0, "")], "DRAM")
with pytest.raises(nixlBind.nixlNotSupportedError, match="already uses memferry"):
    busy.create_backend("POSIX")
""",
        FILE=str(tmp_path / "page"),
    )
    assert (tmp_path / "page").read_bytes() == bytes([7]) * 4096


def test_without_the_real_library_files_get_a_clear_error():
    run_python(
        STORAGE_PRELUDE
        + """
sys.modules.update(nixl_cu12=None, nixl_cu13=None)
assert nixl_agent("store").get_plugin_list() == ["LIBFABRIC", "UCX"]
for call in (lambda: nixl_agent("store").create_backend("POSIX"), lambda: nixl_agent("store", nixl_agent_config(backends=["POSIX"]))):
    with pytest.raises(nixlBind.nixlNotFoundError, match="POSIX takes the real NIXL, which is not installed"):
        call()
"""
    )

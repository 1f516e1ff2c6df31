"""An agent with a pool of bytes, which tests drive by offsets so that the same calls suit any process."""

import importlib
import time
import zlib

import numpy
from remote import processor_share

POOL_BYTES = 1 << 20


def pool_of(seed, size=POOL_BYTES):
    return numpy.random.default_rng(seed).integers(1, 256, size, dtype="uint8")


def finish(agent, handle):
    while (state := agent.check_xfer_state(handle)) == "PROC":
        time.sleep(0)
    return state


class WithPool:
    """What tests ask of a side that has a `pool`."""

    def contents(self):
        return self.pool.tobytes()

    def checksum(self):
        return zlib.crc32(self.pool)

    def fill(self, value):
        self.pool[:] = value

    def processor_share(self):
        return processor_share()


class Side(WithPool):
    """Handles are named by the caller. Rows are an offset, a length, a device, and perhaps a stride and a count."""

    def __init__(self, name, seed, package="nixl"):
        """`package` is where the library is imported from."""
        api = importlib.import_module(f"{package}._api")
        self.agent = api.nixl_agent(name, api.nixl_agent_config(capture_telemetry=True))
        self.pool = pool_of(seed)
        self.bases = {"": self.pool.ctypes.data, name: self.pool.ctypes.data}
        self.handles = {}

    def absolute(self, owner, rows):
        return [(self.bases.get(owner, 0) + offset, *rest) for offset, *rest in rows]

    def registrations(self, ranges):
        return self.agent.get_reg_descs([(*row, 0, "") for row in self.absolute("", ranges)], "DRAM")

    def register(self, ranges=((0, POOL_BYTES),)):
        return self.agent.register_memory(self.registrations(ranges)).descCount()

    def deregister(self, ranges=((0, POOL_BYTES),)):
        return self.agent.deregister_memory(self.registrations(ranges))

    def introduction(self):
        return self.agent.get_agent_metadata(), self.bases[""]

    def add(self, introduction):
        metadata, base = introduction
        name = self.agent.add_remote_agent(metadata)
        self.bases[name.decode()] = base
        return name

    def remove(self, name):
        return self.agent.remove_remote_agent(name)

    def knows(self, name, rows=None):
        descs = rows and self.agent.get_xfer_descs(self.absolute(name, rows), "DRAM")
        return self.agent.check_remote_metadata(name, descs)

    def serialized(self, rows):
        return self.agent.get_serialized_descs(self.agent.get_xfer_descs(self.absolute("", rows), "DRAM"))

    def prepare(self, handle, owner, rows, as_array=True):
        descs = self.absolute(owner, rows)
        if as_array:
            descs = numpy.array(descs, dtype="uint64")
        else:
            descs = self.agent.get_xfer_descs(descs, "cpu")
            descs = self.agent.deserialize_descs(self.agent.get_serialized_descs(descs))
        self.handles[handle] = self.agent.prep_xfer_dlist(owner, descs, "DRAM")

    def make(self, handle, operation, ours, our_ids, theirs, their_ids, notification=b""):
        lists = self.handles[ours], self.handles[theirs]
        self.handles[handle] = self.agent.make_prepped_xfer(
            operation, lists[0], our_ids, lists[1], their_ids, notif_msg=notification
        )

    def initialize(self, handle, operation, our_rows, owner, their_rows, notification=b""):
        ours = self.agent.get_xfer_descs(self.absolute("", our_rows), "DRAM")
        theirs = self.agent.get_xfer_descs(self.absolute(owner, their_rows), "DRAM")
        self.handles[handle] = self.agent.initialize_xfer(operation, ours, theirs, owner, notification)

    def post(self, handle, notification=b""):
        return self.agent.transfer(self.handles[handle], notification)

    def state(self, handle):
        return self.agent.check_xfer_state(self.handles[handle])

    def run(self, handle, notification=b""):
        """Gives the final state, and how many bytes the telemetry counts."""
        self.post(handle, notification)
        state = finish(self.agent, self.handles[handle])
        return state, self.agent.get_xfer_telemetry(self.handles[handle]).totalBytes

    def run_until_it_fails(self, handle):
        while True:
            self.run(handle)

    def release(self, handle):
        self.agent.release_xfer_handle(self.handles[handle])
        del self.handles[handle]

    def release_list(self, handle):
        self.agent.release_dlist_handle(self.handles.pop(handle))

    def notify(self, name, message):
        return self.agent.send_notif(name, notif_msg=message)

    def notifications_until(self, sender, last):
        collected = {}
        while last not in collected.get(sender, []):
            for name, messages in self.agent.get_new_notifs().items():
                collected.setdefault(name, []).extend(messages)
            time.sleep(0)
        return collected

"""An engine with a pool of bytes, which tests drive by offsets so that the same calls suit any process."""

import importlib
import time

import numpy
from nixl_side import POOL_BYTES, WithPool, pool_of


class Side(WithPool):
    """Peers have names. A copy is our offset, the peer's offset and a length."""

    def __init__(self, seed, package="mooncake"):
        """`package` is where the library is imported from."""
        engine = importlib.import_module(f"{package}.engine")
        self.module, self.engine = engine, engine.TransferEngine()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        self.pool = pool_of(seed)
        self.base = self.pool.ctypes.data
        self.peers = {}

    def introduction(self):
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.base

    def meet(self, name, introduction):
        self.peers[name] = introduction

    def register(self, ranges=((0, POOL_BYTES),)):
        addresses, lengths = [self.base + offset for offset, _ in ranges], [length for _, length in ranges]
        if len(ranges) == 1:
            return self.engine.register_memory(addresses[0], lengths[0])
        return self.engine.batch_register_memory(addresses, lengths)

    def unregister(self, offsets=(0,)):
        if len(offsets) == 1:
            return self.engine.unregister_memory(self.base + offsets[0])
        return self.engine.batch_unregister_memory([self.base + offset for offset in offsets])

    def columns(self, name, copies):
        target, base = self.peers[name]
        ours, theirs = [self.base + copy[0] for copy in copies], [base + copy[1] for copy in copies]
        return target, ours, theirs, [copy[2] for copy in copies]

    def one(self, name, direction, copies):
        target, (ours,), (theirs,), (length,) = self.columns(name, copies[:1])
        return getattr(self.engine, f"transfer_sync_{direction}")(target, ours, theirs, length)

    def batch(self, name, direction, copies):
        return getattr(self.engine, f"batch_transfer_sync_{direction}")(*self.columns(name, copies))

    def arrays(self, name, direction, copies):
        target, *columns = self.columns(name, copies)
        arrays = [numpy.array(column, dtype="uint64") for column in columns]
        return getattr(self.engine, f"batch_transfer_sync_{direction}_arrays")(target, *arrays)

    def uneven(self, name, direction, copies):
        target, ours, theirs, lengths = self.columns(name, copies)
        return getattr(self.engine, f"batch_transfer_sync_{direction}")(target, ours, theirs, lengths[1:])

    def awaited(self, name, direction, copies):
        """A failure may show at the start or at the end."""
        batch_id = getattr(self.engine, f"batch_transfer_async_{direction}")(*self.columns(name, copies))
        return self.engine.get_batch_transfer_status([batch_id]) if batch_id else -1

    def polled(self, name, direction, copies):
        """Mooncake's `transfer_check_status` looks only at the first copy of a batch."""
        batch_id = getattr(self.engine, f"batch_transfer_async_{direction}")(*self.columns(name, copies[:1]))
        while batch_id and not (status := self.engine.transfer_check_status(batch_id)):
            time.sleep(0)
        return 0 if batch_id and status == 1 else -1

    def notifying(self, name, direction, copies, message):
        opcode, notify = getattr(self.module, direction.title()), self.module.TransferNotify("test", message)
        return self.engine.batch_transfer_sync(*self.columns(name, copies), opcode, notify)

    def batch_until_it_fails(self, name, direction, copies):
        while not (code := self.batch(name, direction, copies)):
            pass
        return code

    def notifications(self, count):
        collected = []
        while len(collected) < count:
            collected += [(notify.name, notify.msg) for notify in self.engine.get_notifies()]
            time.sleep(0)
        return collected

    def probe(self, name):
        return self.engine.send_probe(self.peers[name][0])

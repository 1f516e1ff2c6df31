//! The calls that create, query and wait for streams.

use crate::machine::Machine;
use crate::memory::Accessor;
use crate::out::Out;
use crate::status::{INVALID_VALUE, require};
use crate::streams::{Work, resolve};

entry_points! {
    fn cuStreamCreate(Machine { ids, contexts, streams, .. }, stream: Out<u64>, _flags: u32) {
        stream.set(streams.create(contexts.current()?.handle(), ids))
    }

    fn cuStreamGetCtx(Machine { contexts, streams, .. }, stream: u64, context: Out<u64>) {
        context.set(streams.context_of(stream, contexts)?)
    }

    fn cuStreamGetId(Machine { contexts, .. }, stream: u64, id: Out<u64>) {
        id.set(resolve(stream, contexts)?)
    }

    fn cuStreamQuery(Machine { contexts, memory, streams, .. }, stream: u64) {
        streams.query(stream, contexts, memory)
    }

    fn cuStreamSynchronize(Machine { contexts, memory, streams, .. }, stream: u64) {
        streams.finish(stream, contexts, memory)
    }

    fn cuStreamDestroy_v2(Machine { contexts, memory, streams, .. }, stream: u64) {
        streams.destroy(stream, contexts, memory)
    }

    fn cuStreamWaitValue32_v2(
        Machine { contexts, memory, streams, .. },
        stream: u64,
        address: u64,
        at_least: u32,
        _flags: u32,
    ) {
        require(address.is_multiple_of(4), INVALID_VALUE)?;
        memory.translate(address, 4, Accessor::Driver).ok_or(INVALID_VALUE)?;
        streams.get(stream, contexts)?.enqueue(Work::Wait { address, at_least })
    }

    fn cuStreamWriteValue32_v2(
        Machine { contexts, memory, streams, .. },
        stream: u64,
        address: u64,
        value: u32,
        _flags: u32,
    ) {
        require(address.is_multiple_of(4), INVALID_VALUE)?;
        memory.translate(address, 4, Accessor::Driver).ok_or(INVALID_VALUE)?;
        streams.get(stream, contexts)?.enqueue(Work::Write { address, value })
    }
}

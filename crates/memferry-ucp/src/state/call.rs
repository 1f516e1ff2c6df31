//! The parameters of one operation, taken from a `ucp_request_param_t` or from the arguments of a legacy function.

use std::sync::Arc;

use super::completion::{Completion, ResultKind};
use crate::abi::*;
use crate::context::workers::CoreWorker;
use crate::ffi::args::{Handle, Out};
use crate::memory::datatype::{BYTES, TypedBuffer};
use crate::memory::handle::MemoryHandle;

/// A message of up to this length is usually copied, so registering its memory handle would gain nothing.
const WORTH_REGISTERING: usize = 2 << 10;

pub(crate) type Params = Fields<ucp_request_param_t>;

/// The buffer argument of an operation. Only C can make one, so it stands for UCP's contract about that buffer.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct BufferArg(Pointer);

/// The buffer and count arguments of an operation.
#[derive(Clone, Copy)]
pub(crate) struct Items {
    pub(crate) buffer: BufferArg,
    pub(crate) count: usize,
}

impl Items {
    #[inline]
    pub(crate) fn address(self) -> Pointer {
        self.buffer.0
    }
}

/// The optional parameters of one call. A pointer is null if the program gave none.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    /// The `op_attr_mask`, which includes the `UCP_OP_ATTR_FLAG_*` bits.
    pub(crate) attributes: u32,
    /// The flags that are specific to the operation, such as `UCP_AM_SEND_FLAG_*`.
    pub(crate) flags: u32,
    /// Memory that the program provides for the request, instead of a request from the pool.
    pub(crate) request: Pointer,
    pub(crate) callback: Option<Callback>,
    pub(crate) user_data: Pointer,
    pub(crate) result_kind: ResultKind,
    /// Where to write the tag and length, or the length, if the operation completes within the call.
    pub(crate) result_out: Pointer,
    pub(crate) datatype: u64,
    pub(crate) memory_handle: Handle<MemoryHandle>,
    pub(crate) is_host: bool,
}

impl Call {
    #[inline(always)]
    pub(crate) fn new(params: &Params, result_kind: ResultKind) -> Self {
        // SAFETY: the `memh` field holds a memory handle that the program has not unmapped.
        let memory_handle: Handle<MemoryHandle> =
            unsafe { Handle::at(params.memh().get().unwrap_or_default()) };
        let memory_type = memory_handle.get().map(MemoryHandle::memory_type).or(params.memory_type().get());
        Self {
            attributes: params.mask(),
            flags: params.flags().get().unwrap_or(0),
            request: params.request().get().unwrap_or_default(),
            callback: params.cb().get().flatten(),
            user_data: params.user_data().get().unwrap_or_default(),
            result_kind,
            result_out: params.recv_info().get().unwrap_or_default(),
            datatype: params.datatype().get().unwrap_or(BYTES),
            memory_handle,
            is_host: memory_type == Some(UCS_MEMORY_TYPE_HOST),
        }
    }

    /// The parameters of a function from `ucp_compat.h`.
    ///
    /// A legacy callback lacks only the last argument of a current one, which C's calling conventions let it ignore.
    #[inline]
    pub(crate) fn legacy(datatype: u64, callback: Option<Callback>, result_kind: ResultKind) -> Self {
        Self { datatype, callback, ..Self::new(&Params::NONE, result_kind) }
    }

    #[inline]
    pub(crate) fn has(&self, attribute: u32) -> bool {
        self.attributes & attribute != 0
    }

    #[inline]
    pub(crate) fn typed(&self, items: Items) -> TypedBuffer {
        // SAFETY: the items have the call's datatype, and the program keeps them until the operation has completed.
        unsafe { TypedBuffer::new(items.address(), items.count, self.datatype, self.is_host) }
    }

    /// Makes the call's handle of host memory, if any, a region of the worker. A NIC then registers that memory once, and
    /// not for each message. The core does the same for GPU memory by itself.
    #[inline(always)]
    pub(crate) fn register_handle(&self, items: Items, worker: &Arc<CoreWorker>) {
        let Some(handle) = self.memory_handle.get() else { return };
        std::hint::cold_path();
        if self.is_host
            && self.typed(items).contiguous().is_some_and(|memory| memory.len() > WORTH_REGISTERING)
        {
            // The message works without the region too.
            let _ = handle.region_in(worker);
        }
    }

    /// Writes the result of an operation that completed within the call, if the program asked for it.
    #[inline]
    pub(crate) fn write_result(&self, completion: &Completion) {
        // SAFETY: `result_out` is null, or points to the type that goes with the kind of result.
        unsafe {
            match self.result_kind {
                ResultKind::StatusOnly => {}
                ResultKind::TagAndLength => Out::at(self.result_out).set(completion.info),
                ResultKind::Length => Out::at(self.result_out).set(completion.info.length),
            }
        }
    }
}

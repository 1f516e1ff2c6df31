//! The parameters of one operation, from a `ucp_request_param_t` or from an older call's arguments.

use crate::abi::*;
use crate::datatype::{BYTES, Place};
use crate::ffi::{Handle, Out};
use crate::memory::Mapped;
use crate::request::Ending;

pub(crate) type Params = Fields<ucp_request_param_t>;

/// What an operation tells its callback, beside the status.
#[derive(Clone, Copy)]
pub(crate) enum Tells {
    Nothing,
    TagAndLength,
    Length,
}

/// The pointers are null where the program gave none.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    /// The `UCP_OP_ATTR_FLAG_*` are in here.
    pub(crate) attributes: u32,
    pub(crate) flags: u32,
    /// Space of the program's own, in place of a request from the pool.
    pub(crate) request: Pointer,
    pub(crate) callback: Option<Callback>,
    pub(crate) user_data: Pointer,
    pub(crate) tells: Tells,
    /// Where that goes if the operation ends at once.
    pub(crate) told_at: Pointer,
    pub(crate) datatype: u64,
    pub(crate) mapped: Handle<Mapped>,
    is_host: bool,
}

impl Call {
    #[inline(always)]
    pub(crate) fn new(params: &Params, tells: Tells) -> Self {
        // SAFETY: the field is a memory handle.
        let mapped: Handle<Mapped> = unsafe { Handle::at(params.memh().get().unwrap_or_default()) };
        let memory_type = mapped.get().map(|mapped| mapped.memory_type).or(params.memory_type().get());
        Self {
            attributes: params.mask(),
            flags: params.flags().get().unwrap_or(0),
            request: params.request().get().unwrap_or_default(),
            callback: params.cb().get().flatten(),
            user_data: params.user_data().get().unwrap_or_default(),
            tells,
            told_at: params.recv_info().get().unwrap_or_default(),
            datatype: params.datatype().get().unwrap_or(BYTES),
            mapped,
            is_host: memory_type == Some(UCS_MEMORY_TYPE_HOST),
        }
    }

    /// An older callback lacks only the last argument, which C's calling conventions let it ignore.
    #[inline]
    pub(crate) fn old(datatype: u64, callback: Option<Callback>, tells: Tells) -> Self {
        Self { datatype, callback, ..Self::new(&Params::NONE, tells) }
    }

    #[inline]
    pub(crate) fn has(&self, attribute: u32) -> bool {
        self.attributes & attribute != 0
    }

    #[inline]
    pub(crate) fn place(&self, items: Items) -> Place {
        // SAFETY: the items are of the call's datatype, and the program keeps them until the operation has ended.
        unsafe { Place::new(items.0.0, items.1, self.datatype, self.is_host) }
    }

    #[inline]
    pub(crate) fn tell(&self, ending: &Ending) {
        // SAFETY: it is null, or the program wants just this written there.
        unsafe {
            match self.tells {
                Tells::Nothing => {}
                Tells::TagAndLength => Out::at(self.told_at).set(ending.info),
                Tells::Length => Out::at(self.told_at).set(ending.info.length),
            }
        }
    }
}

/// The buffer argument of an operation.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Buffer(Pointer);

impl Buffer {
    pub(crate) fn pointer(self) -> Pointer {
        self.0
    }
}

/// A buffer, and the count that came with it.
pub(crate) type Items = (Buffer, usize);

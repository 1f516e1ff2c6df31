//! `ucp_dt_*`.

use crate::abi::*;
use crate::ffi::args::{Handle, Out};
use crate::ffi::guard::{guard_status, guard_void};
use crate::ffi::status::Status;
use crate::memory::datatype::{self, GenericDatatype, TypedBuffer};

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(
    callbacks: Handle<ucp_generic_dt_ops_t>,
    context: Pointer,
    out: Out<u64>,
) -> Status {
    guard_status(|| {
        out.set(GenericDatatype::create(*callbacks, context));
        Ok(())
    })
}

/// Ignores a datatype that is not generic, because Open MPI destroys its contiguous ones too.
#[unsafe(no_mangle)]
extern "C" fn ucp_dt_destroy(datatype: u64) {
    if datatype::is_generic(datatype) {
        // SAFETY: the datatype came from `ucp_dt_create_generic`, and the program gives it up.
        guard_void(|| drop(unsafe { GenericDatatype::handle(datatype).into_box() }));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_query(datatype: u64, attributes: Fields<ucp_datatype_attr_t>) -> Status {
    guard_status(|| {
        if !attributes.packed_size().is_selected() {
            return Ok(());
        }
        let (address, count) = (attributes.buffer().get(), attributes.count().get().unwrap_or(1));
        // SAFETY: the fields describe the program's buffer. Without one, only a contiguous size is computed, which reads
        // no memory.
        let buffer = unsafe { TypedBuffer::new(address.unwrap_or_default(), count, datatype, false) };
        if address.is_none() && buffer.item_size().is_none() {
            return Err(Status::invalid("this datatype's size needs a buffer"));
        }
        attributes.packed_size().set(buffer.packed_size()?);
        Ok(())
    })
}

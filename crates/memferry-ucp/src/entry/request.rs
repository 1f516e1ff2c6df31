//! `ucp_request_*`, and the functions that test a request of one kind.

use std::ffi::{c_char, c_int};

use super::locked::with_worker;
use crate::abi::*;
use crate::context::PRODUCT;
use crate::ffi::args::{Handle, Out};
use crate::ffi::guard::{guard_status, guard_void};
use crate::ffi::status::Status;
use crate::memory::buffer::memory_type_at;
use crate::ops::finish;
use crate::state::request::Request;
use crate::state::worker::Worker;

/// A buffer of this size holds any description that `ucp_request_query` writes.
pub(super) const MAX_DESCRIPTION: usize = 64;

#[unsafe(no_mangle)]
extern "C" fn ucp_request_free(request: Option<Request>) {
    guard_void(|| request.map_or((), Request::free));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_release(request: Option<Request>) {
    guard_void(|| request.map_or((), Request::release));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: Handle<Worker>, request: Option<Request>) {
    with_worker(worker, |worker| {
        if let Some(request) = request {
            finish::cancel_receive(worker, request);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_check_status(request: Request) -> Status {
    request.status()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_is_completed(request: Request) -> c_int {
    (request.status() != Status::IN_PROGRESS).into()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_request_test(request: Request, out: Out<ucp_tag_recv_info_t>) -> Status {
    request.test(|info| out.set(info))
}

/// Takes any kind of request, and writes the information only for a tag receive.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_test(request: Request, out: Out<ucp_tag_recv_info_t>) -> Status {
    request.test(|info| {
        if request.is_tag_receive() {
            out.set(info);
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: Request, out: Out<usize>) -> Status {
    request.test(|info| out.set(info.length))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_query(request: Request, attributes: Fields<ucp_request_attr_t>) -> Status {
    guard_status(|| {
        let _lock = request.lock();
        attributes.status().set(request.status().0);
        if attributes.mem_type().is_selected() {
            attributes.mem_type().set(memory_type_at(request.buffer().cast())?);
        }
        if let Some(destination) = attributes.debug_string().get() {
            let size = attributes.debug_string_size().get().filter(|&size| size > 0);
            let size =
                size.ok_or_else(|| Status::invalid("a request's description needs the size of its buffer"))?;
            let path = request.path().map(|path| format!(", by {path}")).unwrap_or_default();
            let mut text: Vec<_> =
                format!("{PRODUCT}{path}").bytes().take(size - 1).map(|byte| byte as c_char).collect();
            text.push(0);
            // SAFETY: the program's buffer has `size` bytes, and the text with its terminator has no more.
            unsafe { text.as_ptr().copy_to(destination, text.len()) };
        }
        Ok(())
    })
}

//! `ucp_device_*`: transfers that a GPU kernel starts. memferry does not support them, but NIXL links against them.

use crate::abi::Pointer;
use crate::ffi::status::Status;

fn refuse() -> Status {
    Status::unsupported("transfers that start on the GPU (ucp_device_*)")
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_local_mem_list_create(_params: Pointer, _list: Pointer) -> Status {
    refuse()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_remote_mem_list_create(_params: Pointer, _list: Pointer) -> Status {
    refuse()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_init(_worker: Pointer, _params: Pointer, _counter: Pointer) -> Status {
    refuse()
}

/// There is nothing to read, because creating a counter always fails.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_read(_worker: Pointer, _params: Pointer, _counter: Pointer) -> u64 {
    refuse();
    0
}

/// There is nothing to release, because creating a list always fails.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_mem_list_release(_list: Pointer) {}

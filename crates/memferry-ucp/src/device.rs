//! The calls that prepare transfers for kernels to start, which memferry does not have.

use crate::abi::Pointer;
use crate::status::Status;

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

/// No counter can have been made.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_read(_worker: Pointer, _params: Pointer, _counter: Pointer) -> u64 {
    refuse();
    0
}

/// No list can have been made.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_mem_list_release(_list: Pointer) {}

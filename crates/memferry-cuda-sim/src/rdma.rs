//! The GPUDirect RDMA calls. No NIC can reach simulated memory, so there is no dma-buf and nothing to flush.

use crate::status::{INVALID_VALUE, NOT_SUPPORTED, require};

entry_points! {
    fn cuMemGetHandleForAddressRange(machine, _handle: *mut i32, _address: u64, _size: usize, _kind: i32, _flags: u64) {
        machine.current().and(Err(NOT_SUPPORTED))
    }

    fn cuPointerSetAttribute(machine, _value: *const u32, attribute: i32, address: u64) {
        require(attribute == 6 && !machine.memory.is_pageable(address), INVALID_VALUE)
    }

    fn cuFlushGPUDirectRDMAWrites(machine, _target: i32, _scope: i32) {
        machine.current().map(drop)
    }
}

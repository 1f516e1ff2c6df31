//! The calls that prepare GPU memory for a NIC. No NIC takes part.

use memferry_cuda::{Allocation, Allocator, DeviceMemory};

use crate::context;

memferry_testkit::cases![fn(), plain_memory_is_registrable_and_has_a_dma_buf_where_the_gpu_says_so];

fn plain_memory_is_registrable_and_has_a_dma_buf_where_the_gpu_says_so() {
    let allocation = Allocation::new(context(), Allocator::Plain, 2 << 20).unwrap();
    let memory = DeviceMemory::containing(allocation.address()).unwrap().unwrap();
    assert!(memory.registrable);
    context().keep_copies_synchronous(allocation.address()).unwrap();
    context().flush_remote_writes().unwrap();
    let exported = context().dma_buf(&memory.range);
    assert_eq!(exported.is_ok(), context().gpu().has_dma_buf(), "{exported:?}");
}

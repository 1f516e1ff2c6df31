//! What every [`Device`] must do.

use memferry_testkit::{Twin, assert_bytes, cuda as application, in_own_process, pattern, suite, wait_for};

use super::cuda::{CudaDevice, Pointee, attributes_of};
use super::fixture::{in_primary_context, on_simulated_gpu};
use super::{CopyList, CopyQueue, Device, DeviceAllocation, GpuAllocation};
use crate::protocol::export::{Exported, Handle};
use crate::sys::blocking::MayBlock;
use crate::sys::memfd::Mapping;

suite! {
    [
        bytes_survive_the_way_to_the_gpu_and_back,
        an_allocation_that_does_not_fit_fails_and_harms_nothing,
        a_queue_runs_its_copies_in_order_and_reaches_pinned_memory,
        another_process_reads_and_writes_through_an_import,
        a_handle_that_names_nothing_is_refused,
        each_context_has_its_own_id_and_is_seen_to_die,
    ]
    simulated_cuda => on_simulated_gpu(),
    #[ignore = "it needs an NVIDIA GPU"]
    cuda => on_real_gpu(),
}

fn on_real_gpu(rule: fn(CudaDevice)) {
    in_own_process(&[], || in_primary_context(rule));
}

/// What the rules need of a back end, beyond the trait.
trait Backend: Device {
    fn export(self, allocation: &DeviceAllocation) -> Exported;

    /// Another context on the same GPU, and a call that destroys it.
    fn create_sibling(self) -> (Self, impl FnOnce());
}

fn describe(allocation: &DeviceAllocation) -> GpuAllocation {
    let pointee = Pointee::at(allocation.address()).unwrap();
    let attributes = attributes_of(allocation.address(), &pointee).unwrap();
    let Pointee::Device(memory) = pointee else { panic!("it is not GPU memory") };
    GpuAllocation::described(attributes, memory).unwrap()
}

impl Backend for CudaDevice {
    fn export(self, allocation: &DeviceAllocation) -> Exported {
        let described = describe(allocation);
        described.fetch_handles(self, MAY_BLOCK);
        let (extent, handle) = described.export().unwrap().clone();
        Exported { gpu: self.uuid(), handle, extents: vec![extent], fabric_handles: Vec::new() }
    }

    fn create_sibling(self) -> (Self, impl FnOnce()) {
        let context = application::create_context(0);
        let _current = application::enter(context);
        (Self::any().unwrap(), move || application::destroy_context(context))
    }
}

const MAY_BLOCK: &MayBlock = &MayBlock::OUTSIDE_LOCK;
const SIZE: usize = 2 << 20;

fn allocate(device: impl Device, bytes: &[u8]) -> DeviceAllocation {
    let allocation = device.allocate(bytes.len() as u64, false, MAY_BLOCK).unwrap();
    write(device, allocation.address(), bytes);
    allocation
}

fn write(device: impl Device, address: u64, bytes: &[u8]) {
    // SAFETY: the rules name only memory that they hold.
    unsafe { device.copy(bytes.as_ptr() as u64, address, bytes.len() as u64, MAY_BLOCK) }.unwrap();
}

fn read(device: impl Device, address: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    // SAFETY: as in `write`.
    unsafe { device.copy(address, bytes.as_mut_ptr() as u64, length as u64, MAY_BLOCK) }.unwrap();
    bytes
}

fn next_token(queue: &mut CopyQueue<usize>) -> usize {
    let (token, result) = wait_for(|| {
        if let Some(need) = queue.take_need() {
            queue.supply(need.fetch());
        }
        queue.poll()
    });
    result.map(|()| token).unwrap()
}

fn bytes_survive_the_way_to_the_gpu_and_back(device: impl Backend) {
    assert!((SIZE as u64).is_multiple_of(device.granularity(false)));
    let mut expected = pattern(0, SIZE);
    let (first, second) = (allocate(device, &expected), allocate(device, &pattern(1, SIZE)));
    // SAFETY: both allocations have those bytes.
    unsafe { device.copy(second.address() + 3, first.address() + 5, 1000, MAY_BLOCK) }.unwrap();
    expected[5..1005].copy_from_slice(&pattern(1, SIZE)[3..1003]);
    assert_bytes(&read(device, first.address(), SIZE), &expected);
}

fn an_allocation_that_does_not_fit_fails_and_harms_nothing(device: impl Backend) {
    assert!(device.allocate(1 << 60, false, MAY_BLOCK).is_err());
    assert_eq!(read(device, allocate(device, b"fine").address(), 4), b"fine");
}

fn a_queue_runs_its_copies_in_order_and_reaches_pinned_memory(device: impl Backend) {
    const HALF: u64 = SIZE as u64 / 2;
    let host = Mapping::zeroed("test", SIZE as u64, MAY_BLOCK).unwrap();
    // SAFETY: the mapping is dropped after the result.
    let pinned = unsafe { device.pin(host.address()..host.address() + SIZE as u64, MAY_BLOCK) }.unwrap();
    let (bytes, on_host) = (pattern(0, SIZE), device.address_of(&pinned, MAY_BLOCK).unwrap());
    let (source, middle) = (allocate(device, &bytes), allocate(device, &vec![0; SIZE]));
    device.load_kernel(MAY_BLOCK).unwrap();

    // Each step swaps the halves of what the one before it wrote.
    let mut queue = device.queue(50);
    for (token, [from, to]) in
        [[source.address(), middle.address()], [middle.address(), on_host]].into_iter().enumerate()
    {
        let mut list = CopyList::default();
        list.push_span(from, to + HALF, HALF);
        list.push_span(from + HALF, to, HALF);
        // SAFETY: the memory is held until the tokens have come back.
        unsafe { queue.submit(list, token) };
    }
    assert_eq!([(); 2].map(|()| next_token(&mut queue)), [0, 1]);
    assert!(queue.is_idle());
    // SAFETY: the mapping has that many bytes, and the GPU has finished with them.
    assert_bytes(unsafe { std::slice::from_raw_parts(host.address() as *const u8, SIZE) }, &bytes);
}

fn another_process_reads_and_writes_through_an_import(device: impl Backend) {
    let twin = Twin::start();
    if twin.first {
        let allocation = allocate(device, &pattern(0, SIZE));
        twin.send(&postcard::to_stdvec(&device.export(&allocation)).unwrap());
        twin.meet();
        return assert_bytes(&read(device, allocation.address(), SIZE), &pattern(1, SIZE));
    }
    let exported: Exported = postcard::from_bytes(&twin.recv()).unwrap();
    assert_eq!(exported.gpu, device.uuid());
    let import = device.import(&exported, 0, None, None, MAY_BLOCK).unwrap();
    assert_bytes(&read(device, import.address(), SIZE), &pattern(0, SIZE));
    write(device, import.address(), &pattern(1, SIZE));
    drop(import);
    twin.meet();
}

fn a_handle_that_names_nothing_is_refused(device: impl Backend) {
    let allocation = allocate(device, &pattern(0, SIZE));
    let window = allocation.address()..allocation.address() + SIZE as u64;
    // The last two come without the descriptor that they take.
    for handle in [Handle::Ipc([0; 64]), Handle::Pool([0; 64]), Handle::Chunks { window }] {
        let exported = Exported { handle, ..device.export(&allocation) };
        let refusal = device.import(&exported, 0, None, None, MAY_BLOCK).err().unwrap();
        assert!(!refusal.into_cause().is_empty());
    }
}

fn each_context_has_its_own_id_and_is_seen_to_die(device: impl Backend) {
    let (first, destroy) = device.create_sibling();
    assert!(first.is_alive() && first.id() != device.id());
    assert_eq!((first.uuid(), first.pci_address()), (device.uuid(), device.pci_address()));
    destroy();
    assert!(device.is_alive() && !first.is_alive() && first.allocate(8, false, MAY_BLOCK).is_err());
    assert_ne!(device.create_sibling().0.id(), first.id());
}

#[test]
fn a_nic_may_read_but_not_write_a_gpu_that_has_no_flush() {
    let library = memferry_testkit::sim::library();
    let environment =
        [("MEMFERRY_CUDA_LIBRARY", library.as_os_str()), ("MEMFERRY_SIM_RDMA_FLUSH", "0".as_ref())];
    in_own_process(&environment, || {
        in_primary_context(|device| {
            let allocation = allocate(device, &[0; 8]);
            let prepare = |will_write| device.prepare_for_nic(&describe(&allocation), will_write, MAY_BLOCK);
            prepare(false).unwrap();
            assert!(prepare(true).unwrap_err().to_string().contains("flush"));
        })
    });
}

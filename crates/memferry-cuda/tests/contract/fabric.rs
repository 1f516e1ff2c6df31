//! NVML and fabric handles, on a machine with or without them.

use memferry_cuda::{Allocation, Allocator, DeviceMemory, clique_of, gpus, status, try_imex};

use crate::context;

memferry_testkit::cases![
    fn(),
    nvml_knows_the_gpu_by_its_uuid,
    a_chunk_has_a_fabric_handle_only_where_imex_works
];

fn nvml_knows_the_gpu_by_its_uuid() {
    let gpu = &gpus().unwrap()[0];
    let answer = clique_of(gpu);
    assert!(answer.as_ref().err().is_none_or(|none| none.cause.starts_with("the GPU")), "{answer:?}");
    assert_eq!(gpu.pci_address().unwrap().split([':', '.']).count(), 4);
}

fn a_chunk_has_a_fabric_handle_only_where_imex_works() {
    // There is no context yet.
    let imex = try_imex(&gpus().unwrap()[0]);
    let refusal = imex.as_ref().err().map(|error| error.status());
    assert!(matches!(refusal, None | Some(Some(status::NOT_PERMITTED | status::NOT_SUPPORTED))), "{imex:?}");
    let allocation = Allocation::new(context(), Allocator::Vmm, 1).unwrap();
    let chunk = DeviceMemory::containing(allocation.address()).unwrap().unwrap();
    let works = [chunk.on_fabric, chunk.fabric_handle().is_ok(), Allocation::on_fabric(context(), 1).is_ok()];
    assert_eq!((works, chunk.exportable), ([imex.is_ok(); 3], true));
}

//! Between a GPU and host memory, and between a worker's own regions.

mod interruptions;
mod own_regions;
mod pinned;
mod pinning;

use memferry::{Buffer, Memory, Path, Slice};
use memferry_testkit::{Case, Gpu, cuda, sim};

use crate::pages::Pages;
use crate::support::{KIB, Kind, Placement, Setup, Side, framed};

/// The kernel copies these. Among GPUs it would take over a hundred blocks of threads for them.
const SHORT_BLOCKS: Pages = Pages { parts: 2, blocks: 1000, rows: 2, row_size: 576 };
/// The copy engines take these, in three batches, none of which ends with a part or a block.
const LONG_BLOCKS: Pages = Pages { parts: 3, blocks: 30, rows: 3, row_size: 32 * KIB + 16 };
const BATCHES_OF_LONG_BLOCKS: u64 = 3;

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for gpu in [Gpu::Simulated, Gpu::Real] {
        for placement in [Placement::Processes, Placement::OneProcess] {
            let setup = Setup { placement, kinds: [Kind::Pinned, Kind::Cuda] };
            let mut scenarios = [pinned::CASES, interruptions::CASES].concat();
            scenarios.extend(pinned::SIMULATED.iter().filter(|_| gpu == Gpu::Simulated));
            let case = |(name, scenario)| setup.case(gpu, &format!("bus::{name}"), scenario);
            cases.extend(scenarios.into_iter().map(case));
        }
        cases.extend(
            [interruptions::deaths(gpu), own_regions::cases(gpu), pinning::cases(gpu)].into_iter().flatten(),
        );
    }
    cases.extend([own_regions::cases, pinning::cases].into_iter().flat_map(|cases| cases(Gpu::Absent)));
    cases
}

/// The path on which a GPU reaches pinned memory directly.
fn direct_path(side: &Side) -> Path {
    if side.setup.placement == Placement::OneProcess { Path::InProcess } else { Path::CudaIpc }
}

/// How often this process has launched the kernel, and how many batches it has given the copy engines. Only the
/// simulated driver counts them.
fn launches_and_batches() -> Option<[u64; 2]> {
    sim::is_active().then(|| [c"cuLaunchKernel", c"cuMemcpyBatchAsync"].map(sim::calls))
}

fn address(buffer: &impl Buffer) -> u64 {
    buffer.memory().as_ptr() as u64
}

/// Heap memory at an odd address, which shares no page with any other allocation.
fn on_own_pages(bytes: &[u8]) -> Slice<Vec<u8>> {
    const MARGIN: usize = 64 * KIB + 1;
    Slice::new(framed(bytes, MARGIN), MARGIN..MARGIN + bytes.len()).unwrap()
}

/// Heap memory that the application has page-locked with `cuMemHostRegister`.
struct Registered(Slice<Vec<u8>>);

impl Registered {
    fn new(bytes: &[u8]) -> Self {
        let (buffer, _current) = (on_own_pages(bytes), cuda::enter(cuda::primary(0)));
        cuda::register_host(address(&buffer), bytes.len());
        Self(buffer)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let _current = cuda::enter(cuda::primary(0));
        cuda::unregister_host(address(&self.0));
    }
}

// SAFETY: the inner buffer upholds the contract.
unsafe impl Buffer for Registered {
    fn memory(&self) -> Memory {
        self.0.memory()
    }

    fn memory_mut(&mut self) -> Option<Memory> {
        self.0.memory_mut()
    }
}

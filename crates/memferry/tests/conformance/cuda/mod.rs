//! What is particular to GPU memory.

mod advice;
mod allocators;
mod anywhere;
mod attributes;
mod bursts;
mod drivers;
mod events;
mod fabric;
mod gpu_ids;
mod manual;
mod prepared;
mod reclaiming;
mod replays;
mod several_gpus;
mod simulated;
mod streams;
mod waiting;

use memferry::{CudaStream, Path};
use memferry_testkit::{Case, Gpu, assert_bytes, cuda, pattern, sim};

use crate::support::{Kind, Placement, Scenario, Setup, Side, contents};

const SETUP: Setup = Setup { placement: Placement::Processes, kinds: [Kind::Cuda; 2] };

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for gpu in [Gpu::Simulated, Gpu::Real] {
        let mut scenarios: Vec<&[(&str, Scenario)]> = vec![
            anywhere::CASES,
            attributes::CASES,
            allocators::CASES,
            streams::CASES,
            bursts::CASES,
            replays::ON_ANY_GPU,
        ];
        if gpu == Gpu::Simulated {
            scenarios.extend([simulated::CASES, reclaiming::CASES, replays::CASES]);
        }
        cases
            .extend(scenarios.into_iter().flatten().map(|&(name, scenario)| SETUP.case(gpu, name, scenario)));
        let over_tcp = Setup { placement: Placement::Loopback, ..SETUP };
        let needs_no_mapping = streams::CASES.iter().filter(|(name, _)| !name.ends_with("eviction"));
        cases.extend(needs_no_mapping.map(|&(name, scenario)| over_tcp.case(gpu, name, scenario)));
        cases.extend(
            [advice::cases, events::cases, gpu_ids::cases, manual::cases, prepared::cases, reclaiming::cases]
                .into_iter()
                .flat_map(|cases| cases(gpu)),
        );
    }
    cases.extend(several_gpus::cases());
    cases.extend(drivers::cases());
    cases.extend(fabric::cases());
    cases.extend(waiting::cases());
    cases
}

/// Receives `pattern(seed, size)` by CUDA IPC.
fn receive(side: &Side, seed: u64, size: usize) {
    let got = side.worker.recv(side.poisoned(size), 1).wait().unwrap();
    assert_eq!(got.path, Path::CudaIpc);
    assert_bytes(&contents(&got.buffer), &pattern(seed, size));
}

fn opens() -> u64 {
    sim::calls(c"cuIpcOpenMemHandle_v2")
}

fn open_mappings() -> u64 {
    sim::imports() as u64
}

/// A new stream of the current context, as the application and as memferry know it.
pub(crate) fn new_stream() -> (cuda::Stream, CudaStream) {
    let stream = cuda::Stream::create();
    // SAFETY: the stream is never destroyed.
    let handle = unsafe { CudaStream::from_raw(stream.as_raw()) };
    (stream, handle)
}

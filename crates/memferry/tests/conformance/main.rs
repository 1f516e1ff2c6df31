//! The conformance suite: every scenario, between every pair of memory kinds, in every placement.
//!
//! Cases named `host::` have no CUDA driver, `sim::` the simulated one, and `gpu::` a real GPU.

mod connections;
mod cuda;
mod failures;
mod host;
mod messages;
mod one_sided;
mod requests;
mod support;

use std::process::ExitCode;

use memferry_testkit::Gpu;
use support::{Kind, Placement, Scenario, Setup};

fn main() -> ExitCode {
    use Kind::{Cuda, Heap, Managed, Pool, Shared, Vmm};
    use Placement::{FirstDenied, OneProcess, Processes, Sandboxed, SecondDenied};

    let mut cases = Vec::new();
    let mut add = |gpu, placement, first, second| {
        let setup = Setup { placement, kinds: [first, second] };
        let lethal = if placement == OneProcess { &[] } else { failures::CASES };
        for &(name, scenario) in [messages::CASES, one_sided::CASES, lethal].into_iter().flatten() {
            cases.push(setup.case(gpu, name, scenario));
        }
    };
    for (first, second) in [(Heap, Heap), (Heap, Shared), (Shared, Heap), (Shared, Shared)] {
        for placement in [Processes, Sandboxed, OneProcess] {
            add(Gpu::Absent, placement, first, second);
        }
    }
    add(Gpu::Absent, FirstDenied, Heap, Heap);
    add(Gpu::Absent, SecondDenied, Heap, Heap);
    for gpu in [Gpu::Simulated, Gpu::Real] {
        for (first, second) in [(Cuda, Cuda), (Cuda, Heap), (Heap, Cuda), (Cuda, Shared), (Shared, Cuda)] {
            add(gpu, Processes, first, second);
        }
        for (first, second) in [(Cuda, Pool), (Vmm, Cuda), (Pool, Managed)] {
            add(gpu, Processes, first, second);
        }
        for (first, second) in [(Cuda, Cuda), (Heap, Cuda), (Cuda, Shared)] {
            add(gpu, OneProcess, first, second);
        }
    }

    let mut add_once = |gpu, kind, scenarios: &[(&str, Scenario)]| {
        let setup = Setup { placement: Processes, kinds: [kind; 2] };
        cases.extend(scenarios.iter().map(|&(name, scenario)| setup.case(gpu, name, scenario)));
    };
    for scenarios in [connections::CASES, requests::CASES, host::CASES] {
        add_once(Gpu::Absent, Heap, scenarios);
    }
    add_once(Gpu::Simulated, Cuda, cuda::anywhere::CASES);
    add_once(Gpu::Real, Cuda, cuda::anywhere::CASES);
    add_once(Gpu::Simulated, Cuda, cuda::simulated::CASES);
    cases.extend(cuda::two_gpus::cases());
    memferry_testkit::run(cases)
}

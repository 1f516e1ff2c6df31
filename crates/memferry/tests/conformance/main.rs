//! The conformance suite: every scenario, between every pair of memory kinds, in every placement.
//!
//! Cases named `host::` have no CUDA driver, `sim::` the simulated one, and `gpu::` a real GPU.

mod connections;
mod cuda;
mod failures;
mod host;
mod leases;
mod messages;
mod one_sided;
mod requests;
mod support;

use std::process::ExitCode;

use memferry_testkit::Gpu;
use support::{Kind, Placement, Scenario, Setup};

fn main() -> ExitCode {
    use Kind::{Cuda, Heap, Shared};
    use Placement::{FirstDenied, OneProcess, Processes, Sandboxed, SecondDenied};

    let mut cases = Vec::new();
    let mut add = |gpu, placement, kinds: [Kind; 2]| {
        let setup = Setup { placement, kinds };
        let harmless = [messages::CASES, one_sided::CASES, leases::CASES].into_iter().flatten();
        let mut singly = if placement == OneProcess { Vec::new() } else { failures::CASES.to_vec() };
        if gpu == Gpu::Absent || kinds == [Cuda; 2] {
            singly.extend(harmless);
        } else {
            cases.push(setup.series(
                gpu,
                "every_scenario",
                harmless.map(|&(_, scenario)| scenario).collect(),
            ));
        }
        cases.extend(singly.into_iter().map(|(name, scenario)| setup.case(gpu, name, scenario)));
    };
    for kinds in [[Heap, Heap], [Heap, Shared], [Shared, Heap], [Shared, Shared]] {
        for placement in [Processes, Sandboxed, OneProcess] {
            add(Gpu::Absent, placement, kinds);
        }
    }
    add(Gpu::Absent, FirstDenied, [Heap, Heap]);
    add(Gpu::Absent, SecondDenied, [Heap, Heap]);
    for gpu in [Gpu::Simulated, Gpu::Real] {
        for first in Kind::ALL {
            for kinds in Kind::ALL.map(|second| [first, second]) {
                if !kinds.iter().all(|kind| matches!(kind, Heap | Shared)) {
                    add(gpu, Processes, kinds);
                }
            }
            add(gpu, OneProcess, [first, Cuda]);
        }
        add(gpu, OneProcess, [Cuda, Shared]);
    }

    let mut add_once = |gpu, kind, scenarios: &[(&str, Scenario)]| {
        let setup = Setup { placement: Processes, kinds: [kind; 2] };
        cases.extend(scenarios.iter().map(|&(name, scenario)| setup.case(gpu, name, scenario)));
    };
    for scenarios in [connections::CASES, requests::CASES, host::CASES] {
        add_once(Gpu::Absent, Heap, scenarios);
    }
    cases.extend(cuda::cases());
    memferry_testkit::run(cases)
}

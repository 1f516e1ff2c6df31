//! The conformance suite: every scenario, between every pair of memory kinds, in every placement.
//!
//! Cases named `host::` have no CUDA driver, `sim::` the simulated one, and `gpu::` a real GPU.

mod atomics;
mod bus;
mod bytes;
mod callbacks;
mod checksums;
mod connections;
mod containers;
mod copy_threads;
mod cuda;
mod encryption;
mod exhaustion;
mod failures;
mod floods;
mod forks;
mod host;
mod hostile;
mod isolation;
mod lanes;
mod leases;
mod listeners;
mod messages;
mod metrics;
mod one_sided;
mod pages;
mod placement;
mod proxy;
mod quiescing;
mod rdma;
mod requests;
mod routes;
mod scale;
mod settings;
mod sharing;
mod short_cuts;
mod signals;
mod silence;
mod small_pieces;
mod strided_keys;
mod support;
mod survival;
mod tcp;
mod tensors;
mod texts;

use std::process::ExitCode;

use memferry_testkit::Gpu;
use support::{Kind, Placement, Setup};

/// The cases for each pair of memory kinds would spend a third of their time faulting in their own test data. This has
/// `malloc` use huge pages, and keep what is freed.
const FEW_PAGE_FAULTS: &str =
    "glibc.malloc.hugetlb=1:glibc.malloc.trim_threshold=0x40000000:glibc.malloc.mmap_threshold=0x1000000";

fn main() -> ExitCode {
    use Kind::{ClosedVmm, Cuda, Heap, Managed, OpenPool, Pinned, Pool, Shared, Vmm};
    use Placement::{
        Containers, Encrypted, Fabric, FirstDenied, Loopback, Network, OneProcess, Processes, Rdma,
        Sandboxed, SecondDenied, Threaded,
    };

    let mut cases = Vec::new();
    let mut add = |gpu, placement, kinds: [Kind; 2]| {
        let setup = Setup { placement, kinds };
        let harmless = [messages::CASES, one_sided::CASES, leases::CASES, atomics::CASES, bytes::CASES]
            .into_iter()
            .flatten();
        let mut singly = if placement == OneProcess { Vec::new() } else { failures::CASES.to_vec() };
        let mut series = None;
        if gpu == Gpu::Absent || kinds == [Cuda; 2] {
            singly.extend(survival::CASES.iter().filter(|_| placement != OneProcess));
            singly.extend(harmless);
        } else {
            series =
                Some(setup.series(gpu, "every_scenario", harmless.map(|&(_, scenario)| scenario).collect()));
        }
        let singly = singly.into_iter().map(|(name, scenario)| setup.case(gpu, name, scenario));
        cases
            .extend(series.into_iter().chain(singly).map(|case| case.env("GLIBC_TUNABLES", FEW_PAGE_FAULTS)));
    };
    for kinds in [[Heap, Heap], [Heap, Shared], [Shared, Heap], [Shared, Shared]] {
        for placement in [Processes, Sandboxed, OneProcess, Network] {
            add(Gpu::Absent, placement, kinds);
        }
    }
    add(Gpu::Absent, FirstDenied, [Heap, Heap]);
    add(Gpu::Absent, SecondDenied, [Heap, Heap]);
    for placement in [Loopback, Threaded, Encrypted] {
        add(Gpu::Absent, placement, [Heap, Heap]);
    }
    add(Gpu::Absent, Rdma, [Heap, Heap]);
    add(Gpu::Absent, Rdma, [Shared, Shared]);
    for kinds in [[Cuda, Cuda], [Pinned, Cuda], [Heap, Vmm], [Managed, Pinned]] {
        add(Gpu::Simulated, Rdma, kinds);
    }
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
        // Over TCP neither side learns anything from the other's kind, so each need be on each side only once.
        for (index, first) in Kind::ALL.into_iter().enumerate() {
            let placement = if gpu == Gpu::Real { Loopback } else { Network };
            add(gpu, placement, [first, Kind::ALL[(index + 3) % Kind::ALL.len()]]);
        }
        add(gpu, Loopback, [Cuda, Cuda]);
        add(gpu, Network, [Cuda, Cuda]);
        add(gpu, Threaded, [Cuda, Vmm]);
        add(gpu, Encrypted, [Heap, Cuda]);
    }
    for kinds in [[Vmm, Vmm], [Cuda, OpenPool], [OpenPool, Managed], [Pool, ClosedVmm], [Pinned, Vmm]] {
        add(Gpu::Simulated, Fabric, kinds);
    }
    for kinds in [[Cuda, Cuda], [Cuda, Vmm], [Vmm, OpenPool], [Shared, Cuda]] {
        add(Gpu::Simulated, Containers, kinds);
    }

    let mut add_once = |placement, scenarios| cases.extend(Setup::on_the_host(&[placement], scenarios));
    for scenarios in [connections::CASES, requests::CASES, host::CASES, bytes::ON_THE_HOST] {
        add_once(Processes, scenarios);
    }
    add_once(Network, requests::CASES);
    add_once(Network, bytes::ON_THE_HOST);
    add_once(Network, connections::ON_ANY_LINK);
    for scenarios in [requests::CASES, bytes::ON_THE_HOST, connections::ON_ANY_LINK] {
        add_once(Rdma, scenarios);
    }
    for scenarios in [requests::CASES, bytes::ON_THE_HOST, connections::ON_ANY_LINK, tcp::CASES] {
        add_once(Encrypted, scenarios);
    }
    for placement in [Loopback, Threaded] {
        add_once(placement, tcp::CASES);
        add_once(placement, tcp::UNENCRYPTED);
    }
    cases.extend(
        [
            containers::cases,
            encryption::cases,
            lanes::cases,
            listeners::cases,
            rdma::cases,
            routes::cases,
            settings::cases,
        ]
        .into_iter()
        .flat_map(|cases| cases()),
    );
    cases.extend(
        [
            callbacks::cases,
            checksums::cases,
            exhaustion::cases,
            floods::cases,
            forks::cases,
            hostile::cases,
            isolation::cases,
            metrics::cases,
            quiescing::cases,
            scale::cases,
            sharing::cases,
            short_cuts::cases,
            signals::cases,
            silence::cases,
            strided_keys::cases,
            tensors::cases,
            texts::cases,
        ]
        .into_iter()
        .flat_map(|cases| cases()),
    );
    cases.extend(
        [bus::cases, copy_threads::cases, cuda::cases, small_pieces::cases]
            .into_iter()
            .flat_map(|cases| cases()),
    );
    memferry_testkit::run(cases)
}

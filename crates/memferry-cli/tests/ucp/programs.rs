//! Our own C programs, for the parts of UCP's contract that `ucx_perftest` and Open MPI do not exercise.

use memferry_testkit::{Case, Gpu};

use crate::{IN_USE, compile, in_folder, succeeded};

const SOURCES: &[(&str, &str)] = &[
    ("tags.c", include_str!("tags.c")),
    ("active.c", include_str!("active.c")),
    ("one_sided.c", include_str!("one_sided.c")),
    ("allocated.c", include_str!("allocated.c")),
    ("small_puts.c", include_str!("small_puts.c")),
    ("gpu_eager.c", include_str!("gpu_eager.c")),
    ("order.c", include_str!("order.c")),
    ("connections.c", include_str!("connections.c")),
    ("endpoints.c", include_str!("endpoints.c")),
    ("contract.c", include_str!("contract.c")),
    ("stopped_peers.c", include_str!("stopped_peers.c")),
    ("unreceived.c", include_str!("unreceived.c")),
    ("gpu.c", include_str!("gpu.c")),
];

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (file, source) in SOURCES.iter().copied() {
        let gpus: &[_] = if file.starts_with("gpu") { &[Gpu::Simulated, Gpu::Real] } else { &[Gpu::Absent] };
        for name in source.lines().filter_map(|line| line.strip_prefix("CASE(")?.strip_suffix(") {")) {
            for (&gpu, link) in gpus.iter().flat_map(|gpu| [(gpu, "shm"), (gpu, "tcp")]) {
                let case = Case::new(gpu, &format!("{link}::{name}"), move || {
                    compile("cc", file, "-lucp -ldl -pthread");
                    let output = in_folder(&format!("./memferry run -v ./program {name}")).output();
                    assert_eq!(succeeded(output.unwrap()).matches(IN_USE).count(), 2);
                });
                let case = if link == "tcp" { case.env("UCX_TLS", "tcp,cuda_copy") } else { case };
                cases.push(case.needs("/usr/include/ucp/api/ucp.h", "libucx-dev"));
            }
        }
    }
    cases
}

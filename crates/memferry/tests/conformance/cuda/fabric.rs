//! Two simulated hosts, which share GPU memory only within one NVLink clique.

use memferry::{Attributes, Buffer, ErrorKind, Export, Path, Worker};
use memferry_testkit::{Apart, Case, Gpu, Twin, sim};

use crate::placement::{OWN_NETWORK, SECOND_HOST, on_fabric};
use crate::support::{Kind, MIB, Warnings, allocate, assert_says, eventually, trade};

type Variables = &'static [(&'static str, &'static str)];

/// Variables for both, and for the second alone; then the words that explain TCP, and whether they are a warning.
const FALLBACKS: [(&str, Variables, Variables, &str, bool); 8] = [
    ("another_clique", &[], &[("MEMFERRY_SIM_CLIQUE", "2")], "different cliques", false),
    ("another_cluster", &[], &[("MEMFERRY_SIM_CLUSTER", "8")], "different NVLink clusters", false),
    ("a_zero_uuid", &[("MEMFERRY_SIM_CLUSTER", "0")], &[], "in no multi-node NVLink domain", false),
    (
        "a_gpu_still_joining",
        &[],
        &[("MEMFERRY_SIM_FABRIC_STATE", "2")],
        "in no multi-node NVLink domain",
        false,
    ),
    ("no_imex", &[], &[("MEMFERRY_SIM_IMEX", "0")], "IMEX does not work", true),
    ("the_switch_off", &[], &[("UCX_CUDA_IPC_ENABLE_MNNVL", "n")], "NVLink is switched off", false),
    ("cuda_ipc_off", &[], &[("UCX_SHM_DEVICES", "^cuda")], "CUDA IPC is switched off", false),
    (
        "the_switch_on_in_vain",
        &[("MEMFERRY_MNNVL", "yes")],
        &[("MEMFERRY_SIM_CLIQUE", "2")],
        "different cliques",
        true,
    ),
];

pub(super) fn cases() -> Vec<Case> {
    let case = |name: &str, body: Box<dyn FnOnce() + Send>| {
        on_fabric(Case::new(Gpu::Simulated, &format!("fabric::{name}"), body))
    };
    let mut cases = vec![
        case("net_devices_leave_ipc_between_hosts", Box::new(net_devices_leave_ipc_between_hosts)).isolated(),
        case(
            "net_devices_and_the_switch_leave_local_ipc",
            Box::new(net_devices_and_the_switch_leave_local_ipc),
        )
        .isolated(),
        case("a_failed_import_falls_back", Box::new(a_failed_import_falls_back)),
    ];
    for (name, both, second, words, warns) in FALLBACKS {
        let case = case(&format!("{name}_means_tcp"), Box::new(move || falls_back(second, words, warns)));
        cases.push(both.iter().fold(case, |case, (name, value)| case.env(name, value)));
    }
    cases
}

fn net_devices_leave_ipc_between_hosts() {
    let twin = Twin::start_apart(OWN_NETWORK, &SECOND_HOST);
    assert_eq!(
        Attributes::of(allocate(Kind::Vmm, &[0]).memory().as_ptr()).unwrap().export,
        Some(Export::Fabric)
    );
    for devices in ["cable", "mlx5_0:1", "^cuda"] {
        let worker = Worker::builder().set("UCX_NET_DEVICES", devices).build().unwrap();
        let peer = worker.connect(twin.exchange(worker.address())).unwrap();
        let paths = [Kind::Vmm, Kind::OpenPool, Kind::Cuda, Kind::Heap]
            .map(|kind| trade(&worker, &peer, kind, 5 * MIB));
        assert_eq!(paths, [Path::CudaIpc, Path::CudaIpc, Path::GpuStaged, Path::Tcp]);
        twin.meet();
    }
    eventually(|| sim::imports() == 0);
}

fn net_devices_and_the_switch_leave_local_ipc() {
    let twin = Twin::start();
    for (name, value) in
        [("UCX_NET_DEVICES", "mlx5_0:1"), ("UCX_NET_DEVICES", "^cuda"), ("UCX_CUDA_IPC_ENABLE_MNNVL", "no")]
    {
        let worker = Worker::builder().set(name, value).strict(true).build().unwrap();
        let peer = worker.connect(twin.exchange(worker.address())).unwrap();
        assert_eq!(
            [Kind::Cuda, Kind::Vmm, Kind::OpenPool].map(|kind| trade(&worker, &peer, kind, MIB)),
            [Path::CudaIpc; 3]
        );
        twin.meet();
    }
}

fn falls_back(second: Variables, words: &str, warns: bool) {
    let twin = Twin::start_apart(Apart::default(), &[&SECOND_HOST, second].concat());
    let (log, worker) = (
        Warnings::capture_from(tracing::Level::INFO),
        Worker::builder().set("explain", "y").build().unwrap(),
    );
    let peer = worker.connect(twin.exchange(worker.address())).unwrap();
    assert_eq!(
        [Kind::Vmm, Kind::Vmm, Kind::Cuda].map(|kind| trade(&worker, &peer, kind, 5 * MIB)),
        [Path::Tcp; 3]
    );
    let count = |level| {
        log.lines()
            .iter()
            .filter(|line| line.contains(level) && line.contains("by tcp") && line.contains(words))
            .count()
    };
    assert_eq!((count("INFO"), count("WARN")), (2, usize::from(warns)), "{:?}", log.lines());
    assert_eq!(sim::calls(c"cuMemImportFromShareableHandle") + sim::calls(c"cuIpcOpenMemHandle_v2"), 0);
    twin.meet();

    let strict = Worker::builder().strict(true).build().unwrap();
    let send = strict.connect(twin.exchange(strict.address())).unwrap().send(allocate(Kind::Vmm, &[1; 8]), 1);
    let failures = [strict.recv(allocate(Kind::Vmm, &[0; 8]), 1).wait().err(), send.wait().err()];
    assert_eq!(
        failures
            .iter()
            .flatten()
            .inspect(|failure| assert_says(&failure.error, ErrorKind::SlowPath, words))
            .count(),
        2 * usize::from(warns)
    );
    twin.meet();
}

fn a_failed_import_falls_back() {
    const NOT_PERMITTED: i32 = 800;
    let (twin, worker, warnings) =
        (Twin::start_apart(Apart::default(), &SECOND_HOST), Worker::new().unwrap(), Warnings::capture());
    let peer = worker.connect(twin.exchange(worker.address())).unwrap();
    sim::fail(c"cuMemImportFromShareableHandle", NOT_PERMITTED, u32::MAX);
    twin.meet();
    assert_eq!(trade(&worker, &peer, Kind::Vmm, 5 * MIB), Path::Tcp);
    assert!(
        matches!(&warnings.lines()[..], [line] if line.contains("NOT_PERMITTED")),
        "{:?}",
        warnings.lines()
    );
    twin.meet();
}

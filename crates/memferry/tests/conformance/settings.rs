//! Settings: how they are read, and what they do.

use memferry::diagnostics::{self, Capabilities, DeviceClass, Inventory};
use memferry::{Access, Batch, ErrorKind, Path, Worker, WorkerBuilder};
use memferry_testkit::{Case, Gpu, Twin, pattern, sim};

use crate::support::{KIB, Kind, MIB, Warnings, allocate, assert_says, trade};

memferry_testkit::cases![
    fn(),
    transports_follow_ucx_grammar,
    device_lists_apply_to_their_own_class,
    mistakes_get_the_nearest_valid_name_or_value,
    sizes_are_read_as_people_type_them,
    the_threshold_can_be_anything,
    switching_a_transport_off_changes_the_path_and_warns,
    strict_mode_on_one_side_fails_a_slow_path_for_both,
    the_caches_can_be_switched_off,
    counters_follow_each_path,
    capability_bits_are_fixed,
];

pub(crate) fn cases() -> Vec<Case> {
    let case = |name: &str, body: fn()| Case::new(Gpu::Simulated, &format!("settings::{name}"), body);
    let environment = [
        ("UCX_TLS", " 'RC,sm,Self'\r"),
        ("UCX_RNDV_THRESH", "nonsense"),
        ("MEMFERRY_RENDEZVOUS_THRESHOLD", "\"8 KiB\"\r\n"),
        ("MEMFERRY_STRICT", "yes"),
        ("MEMFERRY_TOKEN", "sesame"),
        ("MEMFERRY_GPU_SHARE", ""),
        ("MEMFERRY_GPU_STAGGING", "1G"),
        ("UCX_TSL", "tcp"),
        ("MEMFERRY_TLS", "tcp"),
        ("UCX_MAX_RNDV_RAILS", "1"),
    ];
    let ranked = environment
        .into_iter()
        .fold(case("the_environment_ranks", the_environment_ranks), |case, (name, value)| {
            case.env(name, value)
        });
    CASES.iter().map(|&(name, body)| case(name, body)).chain([ranked]).collect()
}

fn with(name: &str, value: &str) -> WorkerBuilder {
    Worker::builder().set(name, value)
}

fn inventory(settings: &WorkerBuilder) -> Inventory {
    diagnostics::inventory(settings).unwrap()
}

/// The transports that are not switched off.
fn enabled(settings: &WorkerBuilder) -> String {
    let is_on = |device: &diagnostics::Device| {
        device.unavailable.as_ref().is_none_or(|why| !why.cause.contains("switched off"))
    };
    let mut transports: Vec<_> =
        inventory(settings).devices.into_iter().filter(is_on).map(|device| device.transport).collect();
    transports.dedup();
    transports.join(" ")
}

fn transports_follow_ucx_grammar() {
    for (list, expected) in [
        ("all", "self posix cma cuda_ipc cuda_copy tcp"),
        ("tcp", "tcp"),
        ("mm", "posix"),
        ("sysv,", "posix"),
        (" \"SM, Cuda \"\r", "posix cma cuda_ipc cuda_copy"),
        ("rc,ud,shm,self,gdr_copy", "self posix cma"),
        ("^cuda_ipc,cma", "self posix cuda_copy tcp"),
        ("^ posix", "self posix cma cuda_ipc cuda_copy tcp"),
        ("^sm,ib", "self cuda_ipc cuda_copy tcp"),
        ("\\tcp,\\cuda_copy", "cuda_copy tcp"),
        ("self,tcp:aux", "self"),
        ("^ud,ud:aux,tcp:aux,cuda", "self posix cma tcp"),
    ] {
        assert_eq!(enabled(&with("UCX_TLS", list)), expected, "{list}");
    }
    assert_eq!(
        inventory(&with("UCX_TLS", "xpmem,tcp")).notes,
        ["transports=xpmem,tcp: passing over xpmem, which memferry lacks"]
    );
    assert!(inventory(&with("UCX_TLS", "^rc")).notes.is_empty());
}

fn device_lists_apply_to_their_own_class() {
    for (name, list, expected) in [
        ("UCX_NET_DEVICES", "^cuda,memory", "self posix cma cuda_ipc cuda_copy tcp"),
        ("UCX_SHM_DEVICES", "memory", "self posix cma cuda_copy tcp"),
        ("UCX_SHM_DEVICES", "^memory", "self cuda_ipc cuda_copy tcp"),
        ("UCX_ACC_DEVICES", "^cuda", "self posix cma cuda_ipc tcp"),
        ("UCX_SELF_DEVICES", "^all", "posix cma cuda_ipc cuda_copy tcp"),
    ] {
        assert_eq!(enabled(&with(name, list)), expected, "{name}={list}");
    }
    assert!(!enabled(&with("UCX_NET_DEVICES", "^all")).contains("tcp"));
    let notes = inventory(&with("shm_devices", "memroy,cuda")).notes;
    assert!(
        matches!(&notes[..], [note] if note.contains("`memroy`") && note.ends_with("`memory`")),
        "{notes:?}"
    );
}

fn mistakes_get_the_nearest_valid_name_or_value() {
    for (name, value, words) in [
        ("transprots", "tcp", "did you mean `transports`?"),
        ("UCX_TLS", "tpc,sm", "did you mean `tcp`?"),
        ("UCX_TLS", "cuda-ipc,sm", "did you mean `cuda_ipc`?"),
        ("UCX_TLS", "rc,ud,sm,^cuda_ipc", "did you mean `^cuda_ipc`, or `rc,ud,sm`?"),
        ("UCX_TLS", "^rc,^tcp", "did you mean `^rc,tcp`?"),
        ("UCX_TLS", "all,tcp", "stand alone"),
        ("UCX_TLS", "srd,cuda", "add `rc`, `tcp`"),
        ("UCX_NET_DEVICES", "lo,^eth0", "did you mean `^eth0`, or `lo`?"),
        ("mnnvl", "tyr", "did you mean `try`?"),
        ("strict", "ture", "did you mean `true`?"),
        ("log_level", "debgu", "did you mean `debug`?"),
        ("gpu_staging", "8 mibs", "did you mean `8MiB`?"),
        ("gpu_staging", "-1", "such as 8K"),
        ("gpu_staging", "1.2.3", "such as 8K"),
        ("UCX_RNDV_THRESH", "atuo", "did you mean `auto`?"),
        ("UCX_RNDV_THRESH", "8,192", "one size"),
        ("connect_timeout", "0", "at least 1ms"),
        ("gpu_share", "101", "1 to 100"),
    ] {
        assert_says(&with(name, value).build().unwrap_err(), ErrorKind::InvalidArgument, words);
    }
    let unlike_any = with("strict", "maybe").build().unwrap_err().to_string();
    assert!(unlike_any.ends_with("expected one of yes, no"), "{unlike_any}");
}

/// Two workers of this process, connected.
fn pair(settings: WorkerBuilder) -> (Worker, Worker, memferry::Endpoint) {
    let (sender, receiver) = (settings.clone().build().unwrap(), settings.build().unwrap());
    let peer = sender.connect(receiver.address()).unwrap();
    (sender, receiver, peer)
}

fn paths_of<const N: usize>(settings: WorkerBuilder, sizes: [usize; N]) -> [Path; N] {
    let (_sender, receiver, peer) = pair(settings);
    sizes.map(|size| {
        let (send, got) = (peer.send(pattern(1, size), 1), receiver.recv(vec![0u8; size], 1).wait().unwrap());
        assert!(got.buffer == pattern(1, size) && send.wait().unwrap().path == got.path);
        got.path
    })
}

fn sizes_are_read_as_people_type_them() {
    for text in [
        "8192",
        "8K",
        "8kb",
        "8 KiB",
        " '8k'\r",
        "8192 B",
        "0.0078125M",
        "intra:8K,inter:1M",
        "INTER:auto, intra:8k",
    ] {
        assert_eq!(
            paths_of(with("UCX_RNDV_THRESH", text), [8191, 8192]),
            [Path::Inline, Path::InProcess],
            "{text}"
        );
    }
}

fn the_threshold_can_be_anything() {
    assert_eq!(paths_of(with("UCX_RNDV_THRESH", "0"), [1]), [Path::InProcess]);
    let sizes = [64 * KIB - 16, 64 * KIB - 15, 3 * MIB];
    assert_eq!(paths_of(with("UCX_RNDV_THRESH", "inf"), sizes), [Path::Inline; 3]);
    assert_eq!(
        paths_of(with("UCX_RNDV_THRESH", "inf").set("transports", "tcp"), sizes),
        [Path::TcpInline; 3]
    );
}

fn the_environment_ranks() {
    let warnings = Warnings::capture();
    let settings = Worker::builder().set("strict", "on").strict(false);
    let found = inventory(&settings).settings;
    let of = |name| {
        found.iter().find(|setting| setting.name == name).map(|it| (&it.value[..], &it.origin[..])).unwrap()
    };
    assert_eq!(of("transports"), ("RC,sm,Self", "UCX_TLS"));
    assert_eq!(of("rendezvous_threshold"), ("8 KiB", "MEMFERRY_RENDEZVOUS_THRESHOLD"));
    assert_eq!((of("strict"), of("gpu_share")), (("false", "builder"), ("100", "default")));
    assert!(!format!("{found:?} {:?}", Worker::builder().token("sesame")).contains("sesame"));

    assert_eq!(paths_of(settings, [8191, 8192]), [Path::Inline, Path::InProcess]);
    let (lines, words) = (
        warnings.lines(),
        [
            "did you mean MEMFERRY_GPU_STAGING?",
            "did you mean UCX_TLS?",
            "did you mean MEMFERRY_TRANSPORTS?",
            "passing over RDMA",
        ],
    );
    assert!(
        lines.len() == 4 && words.iter().all(|words| lines.iter().any(|line| line.contains(words))),
        "{lines:?}"
    );
}

fn switching_a_transport_off_changes_the_path_and_warns() {
    let (twin, warnings) = (Twin::start(), Warnings::capture());
    for (transports, kind, path, words) in [
        ("tcp", Kind::Cuda, Path::Tcp, None),
        ("tcp,cuda", Kind::Cuda, Path::CudaIpc, None),
        ("^cma", Kind::Heap, Path::Staged, Some("`cma`")),
        ("^cuda_ipc", Kind::Cuda, Path::Staged, Some("`cuda_ipc`")),
        ("^cuda_copy", Kind::Pool, Path::Staged, Some("`cuda_copy`")),
    ] {
        let (before, worker) = (warnings.lines().len(), with("transports", transports).build().unwrap());
        let peer = worker.connect(twin.exchange(worker.address())).unwrap();
        assert_eq!([(); 3].map(|()| trade(&worker, &peer, kind, MIB)), [path; 3]);
        let new = warnings.lines().split_off(before);
        assert!(
            new.len() == words.iter().len()
                && new.iter().zip(words).all(|(line, words)| line.contains(words)),
            "{new:?}"
        );
        twin.meet();
    }
    for settings in [with("transports", "^self"), with("transports", "tcp").strict(true)] {
        let worker = settings.build().unwrap();
        let itself = worker.connect(worker.address()).unwrap();
        assert_eq!(
            [Kind::Heap, Kind::Cuda].map(|kind| trade(&worker, &itself, kind, MIB)),
            [Path::Staged; 2]
        );
    }
}

fn strict_mode_on_one_side_fails_a_slow_path_for_both() {
    let twin = Twin::start();
    let worker = Worker::builder().strict(twin.first).build().unwrap();
    let peer = worker.connect(twin.exchange(worker.address())).unwrap();
    let (send, got) =
        (peer.send(allocate(Kind::Pool, &[1; 8]), 1), worker.recv(allocate(Kind::Pool, &[0; 8]), 1));
    for error in [got.wait().unwrap_err().error, send.wait().unwrap_err().error] {
        assert_says(&error, ErrorKind::SlowPath, "allocate one side with cudaMalloc");
    }
    assert_eq!(trade(&worker, &peer, Kind::Cuda, MIB), Path::CudaIpc);
    twin.meet();
}

fn the_caches_can_be_switched_off() {
    let twin = Twin::start();
    let kept = allocate(Kind::Cuda, &[1; 8]);
    let ask = || {
        let before = sim::calls(c"cuPointerGetAttributes");
        memferry::Attributes::of(kept.memory().as_ptr()).unwrap();
        sim::calls(c"cuPointerGetAttributes") - before
    };
    assert_eq!(ask(), 0);
    let worker = with("UCX_MEMTYPE_CACHE", "n").set("UCX_CUDA_IPC_CACHE", "n").build().unwrap();
    assert_eq!(ask(), 1);
    let peer = worker.connect(twin.exchange(worker.address())).unwrap();
    let send = peer.send(kept, 1);
    assert_eq!(worker.recv(allocate(Kind::Cuda, &[0; 8]), 1).wait().unwrap().path, Path::CudaIpc);
    assert_eq!(sim::imports(), 0);
    send.wait().unwrap();

    drop(with("UCX_CUDA_IPC_CACHE_MAX_SIZE", "1G").build().unwrap());
    assert_eq!(
        (trade(&worker, &peer, Kind::Cuda, MIB), sim::imports()),
        (Path::CudaIpc, 0),
        "it is still off"
    );

    for (name, value, mapped) in
        [("UCX_CUDA_IPC_CACHE_MAX_REGIONS", "2", 2), ("UCX_CUDA_IPC_CACHE_MAX_SIZE", "3M", 3)]
    {
        drop(with("UCX_CUDA_IPC_CACHE", "y").set(name, value).build().unwrap());
        let sends = [(); 5].map(|()| peer.send(allocate(Kind::Cuda, &pattern(1, MIB)), 1));
        (0..5).for_each(|_| drop(worker.recv(allocate(Kind::Cuda, &pattern(2, MIB)), 1).wait().unwrap()));
        let _buffers = sends.map(|send| send.wait().unwrap());
        assert_eq!(sim::imports(), mapped, "{name}");
        twin.meet();
    }
    twin.meet();
}

fn counters_follow_each_path() {
    let twin = Twin::start();
    for (transports, [small, large]) in
        [("all", [Path::Inline, Path::Mapped]), ("tcp", [Path::TcpInline, Path::Tcp])]
    {
        let worker = with("transports", transports).build().unwrap();
        let peer = worker.connect(twin.exchange(worker.address())).unwrap();
        let region = worker.register(allocate(Kind::Shared, &[0; 100]), Access::ReadWrite).unwrap();
        let batch = Batch::new().whole(&region, &peer.open(&twin.exchange(region.key())).unwrap());
        [8, 9, MIB].into_iter().for_each(|size| _ = trade(&worker, &peer, Kind::Shared, size));
        [peer.get(&batch, None), peer.put(&batch, None), peer.put(&batch, None)]
            .into_iter()
            .for_each(|it| _ = it.wait().unwrap());
        let (mib, counters) = (MIB as u64, peer.counters());
        let figures = counters
            .iter()
            .map(|it| (it.path, [it.sent, it.received].map(|tally| (tally.transfers, tally.bytes))));
        assert_eq!(
            figures.collect::<Vec<_>>(),
            [(small, [(2, 17); 2]), (large, [(3, mib + 200), (2, mib + 100)])]
        );
        twin.meet();
        peer.close().wait().unwrap();
        assert_eq!(peer.counters(), counters);
    }
}

fn capability_bits_are_fixed() {
    let flags = [
        Capabilities::MESSAGES,
        Capabilities::HOST_MEMORY,
        Capabilities::GPU_MEMORY,
        Capabilities::INTER_NODE,
    ];
    assert_eq!((flags.map(Capabilities::bits), size_of::<Capabilities>()), ([1, 2, 4, 8], 8));
    let devices = inventory(&Worker::builder()).devices;
    let ipc = devices.iter().find(|device| device.transport == "cuda_ipc").unwrap();
    assert_eq!((ipc.class, ipc.capabilities), (DeviceClass::SharedMemory, Capabilities::GPU_MEMORY));
}

//! Two processes on one host, apart in each combination of namespaces.

use std::path::PathBuf;

use memferry::{Access, ErrorKind, Filter, Path, Worker};
use memferry_testkit::namespaces::{ADDRESSES, INTERFACE, ip};
use memferry_testkit::{Apart, Case, Gpu, Twin, sim};

use crate::placement::EVERY_NAMESPACE;
use crate::support::{
    A_WHILE, Kind, MIB, Warnings, allocate, assert_says, fails, meet_at_listener, refusal, trade,
};

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for bits in 0..32 {
        let [pid, ipc, mount, network, has_directory] = [0, 1, 2, 3, 4].map(|bit| bits >> bit & 1 == 1);
        let words = ["pid", "ipc", "mount", "network", "with_a_directory"].into_iter().enumerate();
        let name: String =
            words.filter(|(bit, _)| bits >> bit & 1 == 1).map(|(_, word)| format!("_{word}")).collect();
        for gpu in [Gpu::Simulated, Gpu::Real] {
            let body =
                move || each_kind_takes_the_best_path(Apart { pid, ipc, mount, network }, has_directory);
            cases.push(Case::new(gpu, &format!("containers::apart{name}"), body));
        }
    }
    cases.extend([
        Case::new(
            Gpu::Simulated,
            "containers::silence_holds_only_what_is_mapped",
            silence_holds_only_what_is_mapped,
        ),
        Case::new(
            Gpu::Simulated,
            "containers::where_ipc_fails_it_is_tried_seldom",
            where_ipc_fails_it_is_tried_seldom,
        ),
        Case::new(
            Gpu::Absent,
            "containers::strict_mode_refuses_tcp_within_a_host",
            strict_mode_refuses_tcp_within_a_host,
        ),
        Case::new(Gpu::Absent, "containers::no_socket_file_is_left_behind", no_socket_file_is_left_behind),
    ]);
    cases.into_iter().map(Case::isolated).collect()
}

/// The first process makes it, and removes it, which fails unless it is empty.
struct Directory(PathBuf, bool);

impl Directory {
    fn shared_with(twin: &Twin) -> Self {
        let name = format!("/tmp/memferry-test-{:016x}", fastrand::u64(..));
        if twin.first {
            std::fs::create_dir(&name).unwrap();
        }
        let theirs = String::from_utf8(twin.exchange(name.as_bytes())).unwrap();
        Self(if twin.first { name } else { theirs }.into(), twin.first)
    }

    fn worker(&self) -> Worker {
        Worker::builder().token("shared").set("socket_dir", self.0.display()).build().unwrap()
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        if self.1 {
            std::fs::remove_dir(&self.0).unwrap();
        }
    }
}

fn each_kind_takes_the_best_path(apart: Apart, has_directory: bool) {
    use Path::{CudaIpc, GpuStaged, Inline, Mapped, ProcessVm, Staged, Tcp, TcpInline};
    let (twin, warnings) = (Twin::start_apart(apart, &[]), Warnings::capture());
    let (directory, has_socket) = (Directory::shared_with(&twin), has_directory || !apart.network);
    // The first process sees into the second's PID namespace, and one side is enough. Yama may deny it both.
    let is_restricted =
        std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.trim() == "3");
    let by_kernel = if is_restricted { Staged } else { ProcessVm };
    let expected = match has_socket {
        true => [Inline, by_kernel, Mapped, CudaIpc, CudaIpc, GpuStaged],
        false => [TcpInline, Tcp, Tcp, CudaIpc, GpuStaged, GpuStaged],
    };
    for at_listener in [false, true] {
        let worker = if has_directory {
            directory.worker()
        } else {
            Worker::builder().token("shared").build().unwrap()
        };
        let peer = match at_listener {
            true => meet_at_listener(&twin, &worker, if apart.network { ADDRESSES[0] } else { "127.0.0.1" }),
            false => worker.connect(twin.exchange(worker.address())).unwrap(),
        };
        let kinds = [
            (Kind::Heap, 8),
            (Kind::Heap, MIB),
            (Kind::Shared, MIB),
            (Kind::Cuda, MIB),
            (Kind::Vmm, MIB),
            (Kind::Pool, MIB),
        ];
        assert_eq!(
            kinds.map(|(kind, size)| trade(&worker, &peer, kind, size)),
            expected,
            "{:?}",
            warnings.lines()
        );
        twin.meet();
    }
    let about_the_link = warnings
        .lines()
        .iter()
        .filter(|line| line.contains("no Unix socket") && line.contains("SOCKET_DIR"))
        .count();
    assert_eq!(about_the_link, usize::from(!has_socket));
    twin.meet();
}

fn where_ipc_fails_it_is_tried_seldom() {
    const INVALID_HANDLE: i32 = 400;
    let (twin, worker, warnings) =
        (Twin::start_apart(EVERY_NAMESPACE, &[]), Worker::new().unwrap(), Warnings::capture());
    let peer = worker.connect(twin.exchange(worker.address())).unwrap();
    sim::fail(c"cuIpcOpenMemHandle_v2", INVALID_HANDLE, u32::MAX);
    twin.meet();
    assert_eq!([(); 20].map(|()| trade(&worker, &peer, Kind::Cuda, MIB)), [Path::Tcp; 20]);
    assert!((1..20).contains(&sim::calls(c"cuIpcOpenMemHandle_v2")));
    assert_eq!(
        warnings
            .lines()
            .iter()
            .filter(|line| line.contains("by tcp") && line.contains("INVALID_HANDLE"))
            .count(),
        1
    );
    twin.meet();
}

fn strict_mode_refuses_tcp_within_a_host() {
    let twin = Twin::start_apart(EVERY_NAMESPACE, &[]);
    let worker = Worker::builder().strict(twin.first).build().unwrap();
    assert_says(
        &refusal(&worker, twin.exchange(worker.address())),
        ErrorKind::SlowPath,
        "MEMFERRY_SOCKET_DIR",
    );
    twin.meet();
    let content = Worker::builder().strict(true).set("transports", "^shm").build().unwrap();
    let peer = content.connect(twin.exchange(content.address())).unwrap();
    assert_eq!(trade(&content, &peer, Kind::Heap, MIB), Path::Tcp);
    twin.meet();
}

fn no_socket_file_is_left_behind() {
    let mut twin = Twin::start_apart(EVERY_NAMESPACE, &[]);
    let directory = Directory::shared_with(&twin);
    let (worker, files) = (directory.worker(), || std::fs::read_dir(&directory.0).unwrap().count());
    twin.meet();
    if !twin.first {
        twin.await_death();
    }
    drop(directory.worker());
    assert_eq!(files(), 2, "those of live workers stay");
    twin.kill();
    drop((worker, directory.worker()));
    assert_eq!(files(), 0);

    for (path, words) in [
        ("/no/such/directory".to_owned(), "No such file"),
        (format!("/tmp{}", "/../tmp".repeat(10)), "64 bytes"),
    ] {
        assert_says(
            &Worker::builder().set("socket_dir", path).build().unwrap_err(),
            ErrorKind::System,
            words,
        );
    }
}

fn silence_holds_only_what_is_mapped() {
    let (mut twin, worker) = (Twin::start_apart(EVERY_NAMESPACE, &[]), Worker::new().unwrap());
    let peer = worker.connect(twin.exchange(worker.address())).unwrap();
    let [on_host, on_gpu] =
        [Kind::Heap, Kind::Cuda].map(|kind| worker.register(allocate(kind, &[1; 8]), Access::Read).unwrap());
    let _theirs = [&on_host, &on_gpu].map(|region| peer.open(&twin.exchange(region.key())).unwrap());
    peer.flush().wait().unwrap();
    twin.meet();
    if !twin.first {
        ip(&format!("address flush dev {INTERFACE}"));
        twin.meet();
        twin.await_death();
    }
    twin.meet();
    for (socket, ..) in crate::tcp::sockets() {
        rustix::net::sockopt::set_tcp_user_timeout(socket, 100).unwrap();
    }
    let receive = || worker.recv(vec![0u8], Filter::any().peer(&peer));
    let (early, send, flush, held) = (receive(), peer.send(vec![0u8; MIB], 1), peer.flush(), on_gpu.revoke());
    assert_says(&early.wait().unwrap_err().error, ErrorKind::PeerLost, "network");
    fails(receive().wait(), ErrorKind::PeerLost);
    fails(send.wait(), ErrorKind::PeerLost);
    fails(flush.wait(), ErrorKind::PeerLost);
    on_host.revoke().wait().unwrap();
    assert!(!held.wait_timeout(A_WHILE) && held.held_up_by() == [peer.clone()]);
    twin.kill();
}

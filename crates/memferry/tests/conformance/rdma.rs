//! What is particular to RDMA. Each case has Soft-RoCE devices of its own, and workers that pose as two hosts.

use std::process::Command;

use memferry::diagnostics::{self, Question};
use memferry::{
    Access, Atomic, Attributes, Batch, Endpoint, ErrorKind, MemoryKind, Path, SharedBuffer, Worker,
    WorkerBuilder,
};
use memferry_testkit::namespaces::{ip, tool};
use memferry_testkit::{Case, Gpu, assert_bytes, pattern};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, UnshareFlags, capabilities, set_capabilities, unshare_unsafe};

use crate::support::{
    KIB, Kind, MIB, POISON, Warnings, allocate, assert_says, contents, fails, raw, refusal,
};

memferry_testkit::cases![
    fn(),
    a_large_transfer_is_striped_over_the_devices_that_are_allowed,
    adjacent_blocks_share_a_work_request,
    nothing_stays_registered_after_its_message_or_region,
    atomics_by_rdma_and_by_mapping_exclude_each_other,
    a_port_that_is_down_or_lacks_the_gid_leaves_tcp_and_is_named,
    ports_that_cannot_reach_each_other_are_passed_over,
    a_low_locked_memory_limit_is_named_at_each_fall,
    a_queue_pair_error_fails_both_sides_by_name,
    a_program_that_asks_for_rdma_alone_gets_nothing_else,
];

pub(crate) fn cases() -> Vec<Case> {
    let on_host = CASES.iter().map(|&(name, body)| Case::new(Gpu::Absent, &format!("rdma::{name}"), body));
    let name = "rdma::gpu_memory_that_cannot_be_registered_is_staged_with_the_reason";
    let on_gpu =
        Case::new(Gpu::Simulated, name, gpu_memory_that_cannot_be_registered_is_staged_with_the_reason);
    on_host.chain([on_gpu]).map(Case::in_guest).collect()
}

fn run(mut command: Command, arguments: &str) {
    assert!(command.args(arguments.split(' ')).status().unwrap().success(), "{arguments}");
}

/// A device on an interface of the same name that leads nowhere, so that it reaches only itself.
struct Nic(String);

impl Nic {
    fn new(index: u8) -> Self {
        let ([.., high, low], name) =
            (std::process::id().to_be_bytes(), format!("r{}x{index}", std::process::id()));
        ip(&format!("link add {name} up type dummy"));
        ip(&format!("address add 10.{}.{low}.1/24 dev {name}", high % 64 * 4 + index));
        run(tool("rdma"), &format!("link add {name} type rxe netdev {name}"));
        Self(name)
    }

    fn packets(&self) -> usize {
        let counter = std::fs::read_to_string(format!(
            "/sys/class/infiniband/{}/ports/1/hw_counters/sent_pkts",
            self.0
        ));
        counter.unwrap().trim().parse().unwrap()
    }
}

fn host(name: &str, nics: &[&Nic]) -> WorkerBuilder {
    let devices: Vec<_> = nics.iter().map(|nic| format!("{}:1", nic.0)).collect();
    Worker::builder().set("host_id", name).set("net_devices", format!("lo,{}", devices.join(",")))
}

struct Pair {
    local: Worker,
    remote: Worker,
    peer: Endpoint,
}

impl Pair {
    fn of(local: WorkerBuilder, remote: WorkerBuilder) -> Self {
        let (local, remote) = (local.build().unwrap(), remote.build().unwrap());
        let peer = local.connect(remote.address()).unwrap();
        peer.flush().wait().unwrap();
        Self { local, remote, peer }
    }

    fn on(nics: &[&Nic]) -> Self {
        Self::of(host("local", nics), host("remote", nics))
    }

    /// Checks the bytes.
    fn send(&self, kind: Kind, size: usize) -> Path {
        let send = self.peer.send(allocate(kind, &pattern(1, size)), 1);
        let got = self.remote.recv(allocate(kind, &vec![POISON; size]), 1).wait().unwrap();
        assert_bytes(&contents(&got.buffer), &pattern(1, size));
        assert_eq!(send.wait().unwrap().path, got.path);
        got.path
    }
}

#[track_caller]
fn assert_warned(warnings: &Warnings, words: &[&str]) {
    let lines = warnings.lines();
    assert!(lines.iter().any(|line| words.iter().all(|word| line.contains(word))), "{lines:#?}");
}

fn a_large_transfer_is_striped_over_the_devices_that_are_allowed() {
    let nics = [0, 1].map(Nic::new);
    // A packet has at most 1 KiB.
    for (allowed, size, shares) in
        [(&[0, 1][..], 4 * MIB, [2, 2]), (&[1], 4 * MIB, [0, 4]), (&[0, 1], MIB - 1, [1, 0])]
    {
        let pair = Pair::on(&allowed.iter().map(|&index| &nics[index]).collect::<Vec<_>>());
        let before = nics.each_ref().map(Nic::packets);
        assert_eq!(pair.send(Kind::Heap, size), Path::Rdma);
        assert_eq!([0, 1].map(|index| (nics[index].packets() - before[index]) / KIB), shares);
    }
}

fn adjacent_blocks_share_a_work_request() {
    let nic = Nic::new(0);
    let Pair { local, remote, peer } = Pair::on(&[&nic]);
    let (ours, theirs) = (
        local.register(pattern(1, 16 * KIB), Access::Read).unwrap(),
        remote.register(vec![0u8; 16 * KIB], Access::Write).unwrap(),
    );
    let (opened, ids) = (peer.open(theirs.key()).unwrap(), Vec::from_iter(0..1024));
    let before = nic.packets();
    peer.put(&Batch::new().blocks(&ours, &ids, &opened, &ids, 16), None).wait().unwrap();
    assert!(nic.packets() - before < 100, "each block went in a packet of its own");
    assert_bytes(&theirs.revoke().wait().unwrap().buffer, &pattern(1, 16 * KIB));
}

fn pinned_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

fn nothing_stays_registered_after_its_message_or_region() {
    const SIZE: usize = 256 * KIB;
    let nic = Nic::new(0);
    let Pair { local, remote, peer } = Pair::on(&[&nic]);
    let (at_rest, mut address) = (pinned_kib(), std::ptr::null_mut());
    for seed in 0..3 {
        let flags = if seed == 0 { MapFlags::PRIVATE } else { MapFlags::PRIVATE | MapFlags::FIXED };
        // SAFETY: it replaces only our own pages, which no request has.
        unsafe {
            address = mmap_anonymous(address, SIZE, ProtFlags::READ | ProtFlags::WRITE, flags).unwrap();
            std::slice::from_raw_parts_mut(address.cast(), SIZE).copy_from_slice(&pattern(seed, SIZE));
        }
        let send = peer.send(raw(address as u64, SIZE), 1);
        assert_bytes(&remote.recv(vec![0u8; SIZE], 1).wait().unwrap().buffer, &pattern(seed, SIZE));
        assert_eq!((send.wait().unwrap().path, pinned_kib()), (Path::Rdma, at_rest));
    }
    let [ours, theirs] =
        [&local, &remote].map(|worker| worker.register(vec![0u8; SIZE], Access::ReadWrite).unwrap());
    let batch = Batch::new().whole(&ours, &peer.open(theirs.key()).unwrap());
    peer.get(&batch, None).wait().unwrap();
    let in_use = pinned_kib();
    peer.put(&batch, None).wait().unwrap();
    assert!(in_use >= at_rest + 2 * SIZE / KIB && pinned_kib() == in_use);
    theirs.revoke().wait().unwrap();
    fails(peer.put(&batch, None).wait(), ErrorKind::Revoked);
    ours.revoke().wait().unwrap();
    assert_eq!(pinned_kib(), at_rest);

    let source = remote.register(vec![0u8; SIZE], Access::Read).unwrap();
    fails(
        peer.get_into(raw(4096, SIZE), &peer.open(source.key()).unwrap(), None).wait(),
        ErrorKind::BadPointer,
    );
}

fn atomics_by_rdma_and_by_mapping_exclude_each_other() {
    let nic = Nic::new(0);
    let Pair { remote: owner, peer: by_rdma, local: _local } = Pair::on(&[&nic]);
    let neighbour = host("remote", &[&nic]).build().unwrap();
    let by_memory = neighbour.connect(owner.address()).unwrap();
    let word = owner.register(SharedBuffer::new(8).unwrap(), Access::ReadWrite).unwrap();
    let add = |peer: &Endpoint, theirs: &memferry::RemoteRegion| {
        peer.atomic(theirs, Atomic::Add(1u64)).wait().unwrap()
    };
    let [over_rdma, in_process] = [&by_rdma, &by_memory].map(|peer| peer.open(word.key()).unwrap());
    let count = std::thread::scope(|scope| {
        let slow = scope
            .spawn(|| (0..200).for_each(|_| assert_eq!(add(&by_rdma, &over_rdma).path, Path::RdmaInline)));
        200 + std::iter::from_fn(|| {
            (!slow.is_finished()).then(|| assert_eq!(add(&by_memory, &in_process).path, Path::InProcess))
        })
        .count()
    });
    assert_eq!(add(&by_rdma, &over_rdma).previous, count as u64);
}

fn a_port_that_is_down_or_lacks_the_gid_leaves_tcp_and_is_named() {
    let (warnings, [good, bad]) = (Warnings::capture(), [0, 1].map(Nic::new));
    let pair = Pair::of(host("local", &[&good]).set("UCX_IB_GID_INDEX", 9), host("remote", &[&good]));
    assert_eq!(pair.send(Kind::Heap, MIB), Path::Tcp);
    assert_warned(&warnings, &["slow path", "no GID 9, which ib_gid_index=9 names"]);

    ip(&format!("link set {} down", bad.0));
    assert_eq!(Pair::on(&[&bad, &good]).send(Kind::Heap, MIB), Path::Rdma);
    assert_warned(&warnings, &["RDMA goes without", &bad.0, "DOWN"]);
    assert_eq!(
        Pair::of(host("local", &[&good]), host("remote", &[&bad])).send(Kind::Heap, 8),
        Path::TcpInline
    );
    assert_warned(&warnings, &["slow path", "the peer reports", &bad.0, "DOWN"]);
    let (strict, remote) = (
        host("local", &[&bad]).set("strict", true).build().unwrap(),
        host("remote", &[&good]).build().unwrap(),
    );
    assert_says(&refusal(&strict, remote.address()), ErrorKind::SlowPath, "DOWN");
    let links = diagnostics::inventory(&host("local", &[&bad])).unwrap().devices;
    assert!(links.iter().any(|port| port.name.starts_with(&bad.0)
        && port.unavailable.as_ref().is_some_and(|why| why.cause.contains("DOWN"))));
}

fn ports_that_cannot_reach_each_other_are_passed_over() {
    let (warnings, [one, other, shared]) = (Warnings::capture(), [0, 1, 2].map(Nic::new));
    assert_eq!(
        Pair::of(host("local", &[&one, &shared]), host("remote", &[&other, &shared]))
            .send(Kind::Heap, 2 * MIB),
        Path::Rdma
    );
    assert_warned(&warnings, &["RDMA goes without", &one.0, "no packet passes"]);
    assert_eq!(Pair::of(host("local", &[&one]), host("remote", &[&other])).send(Kind::Heap, MIB), Path::Tcp);
    assert_warned(&warnings, &["slow path", "no packet passes"]);
}

fn a_low_locked_memory_limit_is_named_at_each_fall() {
    let (warnings, nic) = (Warnings::capture(), Nic::new(0));
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
    // Both sides are in this process: their links take 1.3 MiB, and their staging 16.
    for (limit, size, path, fall) in [
        (64 * KIB, 8, Path::TcpInline, "a connection goes by TCP"),
        (2 * MIB, MIB, Path::Tcp, "memory moves by tcp"),
        (18 * MIB, 17 * MIB, Path::RdmaStaged, "memory moves by rdma-staged"),
    ] {
        setrlimit(Resource::Memlock, Rlimit { current: Some(limit as u64), maximum: None }).unwrap();
        assert_eq!(Pair::on(&[&nic]).send(Kind::Heap, size), path);
        assert_warned(&warnings, &[fall, &format!("limit is {} KiB: raise `ulimit -l`", limit / KIB)]);
    }
}

fn a_queue_pair_error_fails_both_sides_by_name() {
    for (index, is_bulk) in [(0, true), (1, false)] {
        let nic = Nic::new(index);
        let Pair { local, remote, peer } = Pair::on(&[&nic]);
        let region = remote.register(vec![0u8; MIB / 2], Access::Read).unwrap();
        let theirs = peer.open(region.key()).unwrap();
        let buffer = peer.get_into(vec![0u8; MIB / 2], &theirs, None).wait().unwrap().buffer;
        let back = remote.connect(local.address()).unwrap();
        let waiting = back.read(vec![0u8]);
        ip(&format!("address flush dev {}", nic.0));
        let error = match is_bulk {
            true => peer.get_into(buffer, &theirs, None).wait().unwrap_err().error,
            false => peer.flush().wait().unwrap_err().error,
        };
        assert_says(&error, ErrorKind::PeerLost, "a queue pair failed");
        assert_says(&waiting.wait().unwrap_err().error, ErrorKind::PeerLost, "a queue pair failed");
        region.revoke().wait().unwrap();
    }
}

fn a_program_that_asks_for_rdma_alone_gets_nothing_else() {
    let nic = Nic::new(0);
    let only_rdma = || host("local", &[&nic]).set("UCX_TLS", "rc");
    assert_eq!(Pair::of(only_rdma(), host("local", &[&nic])).send(Kind::Heap, 8), Path::RdmaInline);
    assert_eq!(
        Pair::of(host("local", &[&nic]).set("UCX_TLS", "^ib"), host("remote", &[&nic])).send(Kind::Heap, 8),
        Path::TcpInline
    );
    let (local, remote) =
        (only_rdma().set("ib_gid_index", 9).build().unwrap(), host("remote", &[&nic]).build().unwrap());
    assert_says(&refusal(&local, remote.address()), ErrorKind::Unreachable, "RDMA does not work");
    let without_nic = host("remote", &[&nic]).set("net_devices", "lo").build().unwrap();
    assert_says(&refusal(&local, without_nic.address()), ErrorKind::Unreachable, "only TCP reaches");
}

fn gpu_memory_that_cannot_be_registered_is_staged_with_the_reason() {
    let (warnings, nic) = (Warnings::capture(), Nic::new(0));
    let why_not_direct = |registrable| {
        let mut memory = Attributes::new(MemoryKind::Device);
        memory.registrable = registrable;
        let question = Question::new(memory.clone(), memory, diagnostics::Placement::Network);
        let answer = diagnostics::explain(&host("local", &[&nic]), &question).unwrap().remove(0);
        answer.rejected.into_iter().find(|(path, _)| *path == Path::Rdma).map(|(_, why)| why.cause)
    };
    assert!(why_not_direct(true).unwrap().contains("software"));
    assert_eq!((Pair::on(&[&nic]).send(Kind::Cuda, MIB), warnings.lines().len()), (Path::RdmaStaged, 0));

    // Now the peer-memory module seems to be there, so registering is tried.
    // SAFETY: it does not unshare the table of descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    run(tool("mount"), "--make-rprivate /sys");
    run(tool("mount"), "-t tmpfs modules /sys/module");
    std::fs::create_dir("/sys/module/nvidia_peermem").unwrap();
    assert!(
        why_not_direct(true).is_none() && why_not_direct(false).unwrap().contains("this kind of GPU memory")
    );
    assert_eq!(Pair::on(&[&nic]).send(Kind::Cuda, MIB), Path::RdmaStaged);
    assert_warned(&warnings, &["by rdma-staged", "cuMemGetHandleForAddressRange", "cannot register"]);
}

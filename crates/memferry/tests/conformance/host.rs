//! What is particular to host memory.

use memferry::{Access, Batch, ErrorKind, Memory, Path, RawBuffer, SharedBuffer, Span, Worker};
use memferry_testkit::{assert_bytes, pattern};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

use crate::support::{MIB, Scenario, Side, Warnings, deny_process_vm, eventually, fails, peek};

memferry_testkit::cases![
    Scenario,
    a_denial_in_mid_connection_falls_back_and_warns_once,
    process_vm_can_be_switched_off,
    a_batch_of_mixed_memory_reports_its_slowest_path,
    a_raw_pointer_into_a_shared_buffer_is_mapped,
    shared_buffers_are_unmapped_when_revoked_or_freed,
    a_pointer_that_faults_fails_its_request,
    more_shared_buffers_than_a_socket_holds_are_all_mapped,
    offsets_past_four_gibibytes_are_exact,
];

fn a_denial_in_mid_connection_falls_back_and_warns_once(side: &mut Side) {
    let (warnings, region) = (Warnings::capture(), side.register(&pattern(1, MIB)));
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    for (denied, path) in [
        (None, Path::ProcessVm),
        (Some(true), Path::ProcessVm),
        (Some(false), Path::Staged),
        (None, Path::Staged),
    ] {
        if denied == Some(side.first) {
            deny_process_vm();
        }
        side.twin.meet();
        if side.first {
            let got = side.peer.get_into(vec![0u8; MIB], &theirs, None).wait().unwrap();
            assert_eq!((got.path, warnings.lines().len()), (path, usize::from(path == Path::Staged)));
            assert_bytes(&got.buffer, &pattern(1, MIB));
        }
        side.twin.meet();
    }
    assert!(warnings.lines().iter().all(|line| line.contains("process_vm") && line.contains("allow_ptrace")));
}

fn process_vm_can_be_switched_off(side: &mut Side) {
    let worker = Worker::builder().process_vm(false).allow_ptrace(true).build().unwrap();
    let send = worker.connect(side.twin.exchange(worker.address())).unwrap().send(pattern(1, MIB), 1);
    let got = worker.recv(vec![0u8; MIB], 1).wait().unwrap();
    assert_eq!((got.path, send.wait().unwrap().path), (Path::Staged, Path::Staged));
    assert_bytes(&got.buffer, &pattern(1, MIB));
}

fn a_batch_of_mixed_memory_reports_its_slowest_path(side: &mut Side) {
    use crate::support::{Kind, allocate};
    let parts = [(Kind::Shared, MIB), (Kind::Heap, 0), (Kind::Heap, 1000), (Kind::Shared, 10)];
    let source = side
        .worker
        .register_all(parts.map(|(kind, size)| allocate(kind, &pattern(1, size))).into(), Access::Read)
        .unwrap();
    let pool = side.worker.register_all(parts.map(|(_, size)| vec![0u8; size]).into(), Access::Read).unwrap();
    let theirs = side.peer.open(&side.twin.exchange(source.key())).unwrap();
    assert_eq!(
        side.peer.get(&Batch::new().whole(&pool, &theirs), None).wait().unwrap().path,
        Path::ProcessVm
    );
    parts
        .iter()
        .enumerate()
        .for_each(|(part, (_, size))| assert_bytes(&peek(&pool, part), &pattern(1, *size)));
    side.twin.meet();
}

fn a_raw_pointer_into_a_shared_buffer_is_mapped(side: &mut Side) {
    let mut shared = SharedBuffer::new(2 * MIB).unwrap();
    shared.copy_from_slice(&pattern(1, 2 * MIB));
    // SAFETY: the buffer outlives the request, and nothing writes it.
    let send = side.peer.send(unsafe { RawBuffer::new(Memory::new(shared[777..].as_ptr(), MIB)) }, 1);
    let got = side.worker.recv(vec![0u8; MIB], 1).wait().unwrap();
    assert_eq!((got.path, send.wait().unwrap().path), (Path::Mapped, Path::Mapped));
    assert_bytes(&got.buffer, &shared[777..][..MIB]);
}

fn shared_buffers_are_unmapped_when_revoked_or_freed(side: &mut Side) {
    let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().matches("memferry-buffer").count();
    if side.first {
        let theirs = side.open();
        side.peer.get_into(vec![0u8; MIB], &theirs, None).wait().unwrap();
        assert_eq!(mappings(), 1);
        side.twin.meet();
        side.twin.meet();
        assert_eq!(mappings(), 0, "the revocation has finished");
        side.twin.meet();
        for _ in 0..2 {
            assert_eq!(side.worker.recv(vec![0u8; MIB], 1).wait().unwrap().path, Path::Mapped);
        }
        assert_eq!(mappings(), 1);
        side.twin.meet();
        eventually(|| mappings() == 0);
    } else {
        let region = side.worker.register(SharedBuffer::new(MIB).unwrap(), Access::Read).unwrap();
        side.twin.send(region.key());
        side.twin.meet();
        let mut buffer = region.revoke().wait().unwrap().buffer;
        side.twin.meet();
        side.twin.meet();
        for _ in 0..2 {
            buffer = side.peer.send(buffer, 1).wait().unwrap().buffer;
        }
        side.twin.meet();
    }
}

/// Zeros that take no memory until they are written.
pub(crate) fn sparse(length: usize) -> RawBuffer {
    let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: a new mapping, which is never unmapped.
    unsafe {
        RawBuffer::new(Memory::new(
            mmap_anonymous(std::ptr::null_mut(), length, rights, flags).unwrap().cast(),
            length,
        ))
    }
}

/// Two mebibytes, of which the second faults.
pub(crate) fn half_unreadable() -> RawBuffer {
    use memferry::Buffer;
    let broken = sparse(2 * MIB);
    // SAFETY: the pages are of that mapping, and only the kernel will touch them.
    unsafe { mprotect(broken.memory().as_ptr().add(MIB).cast_mut().cast(), MIB, MprotectFlags::empty()) }
        .unwrap();
    broken
}

fn a_pointer_that_faults_fails_its_request(side: &mut Side) {
    let sends = (side.peer.send(half_unreadable(), 1), side.peer.send(pattern(1, MIB), 1));
    fails(side.worker.recv(vec![0u8; 2 * MIB], 1).wait(), ErrorKind::BadPointer);
    assert_bytes(&side.worker.recv(vec![0u8; MIB], 1).wait().unwrap().buffer, &pattern(1, MIB));
    fails(sends.0.wait(), ErrorKind::BadPointer);
    sends.1.wait().unwrap();
}

fn offsets_past_four_gibibytes_are_exact(side: &mut Side) {
    const FAR: u64 = 5 << 30;
    let region = side.worker.register(sparse(FAR as usize + MIB), Access::ReadWrite).unwrap();
    region.write(0, FAR, &pattern(1, 4096)).unwrap();
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    let batch = Batch::new()
        .spans(&region, &theirs, [Span { local: FAR + 8192, remote: FAR, length: 4096 }])
        .blocks(&region, &[FAR / 4096 + 1], &theirs, &[FAR / 4096], 4096);
    assert_eq!(side.peer.get(&batch, None).wait().unwrap().path, Path::ProcessVm);
    let mut landed = vec![0; 8192];
    region.read(0, FAR + 4096, &mut landed).unwrap();
    assert_bytes(&landed, &pattern(1, 4096).repeat(2));
    side.twin.meet();
}

fn more_shared_buffers_than_a_socket_holds_are_all_mapped(side: &mut Side) {
    const PARTS: usize = 900;
    if side.first {
        let pool = side.worker.register_all(vec![vec![0u8; 8]; PARTS], Access::Read).unwrap();
        let done = side.peer.get(&Batch::new().whole(&pool, &side.open()), None).wait().unwrap();
        assert_eq!((done.path, peek(&pool, PARTS - 1)), (Path::Mapped, vec![1; 8]));
        return side.twin.meet();
    }
    let mut buffers: Vec<_> = (0..PARTS).map(|_| SharedBuffer::new(8).unwrap()).collect();
    buffers[PARTS - 1].fill(1);
    let region = side.worker.register_all(buffers, Access::Read).unwrap();
    side.twin.send(region.key());
    side.twin.meet();
}

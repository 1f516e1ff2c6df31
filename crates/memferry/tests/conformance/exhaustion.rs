//! Running out of things, and going on afterwards.

use std::fs::File;

use memferry::{Access, Batch, DeviceBuffer, ErrorKind, Path, SharedBuffer, Worker};
use memferry_cuda::status;
use memferry_testkit::{Case, Gpu, Twin, assert_bytes, cuda, namespaces, pattern, sim};
use rustix::process::Resource;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::support::Placement::{Loopback, Processes};
use crate::support::{
    A_WHILE, Kind, MIB, Scenario, Setup, Side, assert_says, contents, limit, open_descriptors, raw, refusal,
    trade,
};

memferry_testkit::cases![Scenario, without_descriptors, without_host_memory];

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Setup::on_the_host(&[Processes, Loopback], CASES);
    cases.push(Case::new(Gpu::Absent, "dev_shm_is_not_needed", dev_shm_is_not_needed).isolated());
    for gpu in [Gpu::Simulated, Gpu::Real] {
        for placement in [Processes, Loopback] {
            let (setup, name) =
                (Setup { placement, kinds: [Kind::Cuda; 2] }, "a_sticky_cuda_error_spares_host_traffic");
            cases.push(setup.case(gpu, name, a_sticky_cuda_error_spares_host_traffic).alone());
        }
    }
    let unexportable = Setup { placement: Processes, kinds: [Kind::Pool; 2] };
    cases.push(unexportable.case(Gpu::Simulated, "without_gpu_memory", without_gpu_memory));
    cases
}

/// The first process has none left, and then one more at a time, until a connection can be made either way.
fn without_descriptors(side: &mut Side) {
    let other = Worker::new().unwrap();
    let listener = other.listen("127.0.0.1:0").unwrap();
    let address = side.twin.exchange(listener.local_address().to_string().as_bytes());
    let connect = || other.connect(&address).and_then(|peer| Ok(peer.flush().wait()?));
    if !side.first {
        side.twin.meet();
        // The buffer's descriptor cannot arrive.
        trade(&side.worker, &side.peer, Kind::Shared, MIB);
        let impatient = Worker::builder().set("connect_timeout", "300ms").build().unwrap();
        assert_eq!(refusal(&impatient, &address).kind(), ErrorKind::Unreachable);
        side.twin.meet();
        side.twin.meet();
        Worker::new().unwrap().connect(&address).unwrap().flush().wait().unwrap();
        return side.twin.meet();
    }
    limit(Resource::Nofile, Some(open_descriptors() as u64 + 64));
    let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    side.twin.meet();
    trade(&side.worker, &side.peer, Kind::Heap, MIB);
    assert_says(&SharedBuffer::new(1).unwrap_err(), ErrorKind::System, "Too many open files");
    assert_says(&Worker::new().unwrap_err(), ErrorKind::System, "Too many open files");
    assert_says(&connect().unwrap_err(), ErrorKind::System, "ulimit -n");
    side.twin.meet();
    while let Err(error) = connect() {
        assert!(matches!(error.kind(), ErrorKind::System | ErrorKind::Unreachable), "{error:?}");
        hoard.pop().expect("descriptors leak");
    }
    drop(hoard);
    side.twin.meet();
    side.twin.meet();
}

fn without_host_memory(side: &mut Side) {
    const SIZE: usize = 128 * MIB;
    let bytes = pattern(1, SIZE);
    if !side.first {
        let mut shared = SharedBuffer::new(SIZE).unwrap();
        shared.copy_from_slice(&bytes);
        side.twin.meet();
        let write = side.peer.write(bytes);
        side.peer.send(shared, 1).wait().unwrap();
        assert!(!write.wait_timeout(A_WHILE), "there is no room to set it aside");
        side.twin.meet();
        write.wait().unwrap();
    } else {
        let buffer = vec![0u8; SIZE];
        let pages: u64 =
            std::fs::read_to_string("/proc/self/statm").unwrap().split(' ').next().unwrap().parse().unwrap();
        // With room for exactly one of malloc's arenas of 64 MiB, a new thread could leave none for anything else.
        limit(Resource::As, Some(pages * rustix::param::page_size() as u64 + SIZE as u64 / 4));
        side.twin.meet();
        assert_says(&SharedBuffer::new(SIZE).unwrap_err(), ErrorKind::System, "Cannot allocate memory");
        let mut got = side.worker.recv(buffer, 1).wait().unwrap();
        assert_ne!(got.path, Path::Mapped);
        assert_bytes(&got.buffer, &bytes);
        side.twin.meet();
        got.buffer.fill(0);
        assert_bytes(&side.peer.read_exact(got.buffer).wait().unwrap().buffer, &bytes);
        limit(Resource::As, None);
    }
    trade(&side.worker, &side.peer, Kind::Shared, MIB);
}

fn dev_shm_is_not_needed() {
    // SAFETY: this does not unshare the table of descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    assert!(
        namespaces::tool("mount")
            .args("-t tmpfs -o size=4k tiny /dev/shm".split(' '))
            .status()
            .unwrap()
            .success()
    );
    let (twin, worker) = (Twin::start(), Worker::builder().process_vm(false).build().unwrap());
    let peer = worker.connect(twin.exchange(worker.address())).unwrap();
    assert_eq!(trade(&worker, &peer, Kind::Shared, 16 * MIB), Path::Mapped);
    assert_eq!(trade(&worker, &peer, Kind::Heap, 16 * MIB), Path::Staged);
    twin.meet();
}

fn without_gpu_memory(side: &mut Side) {
    let (mut source, mut destination) = (side.buffer(&pattern(1, MIB)), side.poisoned(MIB));
    for (failures, path) in [(u32::MAX, Path::Staged), (0, Path::GpuStaged)] {
        sim::fail(c"cuMemAlloc_v2", status::OUT_OF_MEMORY, failures);
        if failures > 0 {
            assert_says(&DeviceBuffer::new(0, MIB).unwrap_err(), ErrorKind::Cuda, "OUT_OF_MEMORY");
        }
        side.twin.meet();
        let send = side.peer.send(source, 1);
        let got = side.worker.recv(destination, 1).wait().unwrap();
        assert_eq!(got.path, path);
        assert_bytes(&contents(&got.buffer), &pattern(1, MIB));
        (source, destination) = (send.wait().unwrap().buffer, got.buffer);
    }
}

fn a_sticky_cuda_error_spares_host_traffic(side: &mut Side) {
    let (region, spare) = (side.register(&pattern(1, MIB)), side.poisoned(MIB));
    let theirs = side.peer.open(&side.twin.exchange(region.key())).unwrap();
    let batch = Batch::new().blocks(&region, &[0, 1], &theirs, &[0, 1], 4096);
    side.peer.get(&batch, None).wait().unwrap();
    side.twin.meet();
    let is_named = |error| assert_says(&error, ErrorKind::Cuda, "CUDA_ERROR_ILLEGAL_ADDRESS");
    if side.first {
        let _current = cuda::enter(cuda::primary(0));
        cuda::Stream::create().fault();
        is_named(side.peer.get(&batch, None).wait().unwrap_err().error);
        is_named(side.peer.get_into(spare, &theirs, None).wait().unwrap_err().error);
        side.twin.meet();
    } else {
        side.twin.meet();
        is_named(side.peer.get_into(vec![0u8; MIB], &theirs, None).wait().unwrap_err().error);
    }
    for kind in [Kind::Heap, Kind::Shared] {
        let (bytes, source) = (pattern(2, MIB), SharedBuffer::new(MIB).unwrap());
        let send = side
            .peer
            .send(raw(if kind == Kind::Heap { bytes.as_ptr() } else { source.as_ptr() } as u64, MIB), 1);
        let got = side.worker.recv(vec![1u8; MIB], 1).wait().unwrap();
        assert_bytes(&got.buffer, if kind == Kind::Heap { &bytes } else { &source });
        send.wait().unwrap();
    }
    drop((batch, theirs));
    region.revoke().wait().unwrap();
    side.worker.register(vec![0u8], Access::Read).unwrap();
}

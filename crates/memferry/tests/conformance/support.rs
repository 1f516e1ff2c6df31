//! The two sides of a scenario, and their memory.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use memferry::{
    Access, Buffer, DeviceBuffer, Endpoint, Error, ErrorKind, Event, Failure, Filter, Memory, Path,
    RawBuffer, Region, RemoteRegion, SharedBuffer, Slice, Worker, WorkerBuilder,
};
use memferry_cuda::DeviceMemory;
use memferry_testkit::cuda::{self, Block, Source};
use memferry_testkit::{Case, Gpu, Twin, assert_bytes, pattern, rdma};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

pub(crate) use crate::placement::Placement;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
/// What destinations hold before a transfer.
pub(crate) const POISON: u8 = 0xa5;
/// Long enough for a request that wrongly finishes to have done so. No test relies on anything being quick.
pub(crate) const A_WHILE: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Heap,
    Shared,
    Pinned,
    Cuda,
    Vmm,
    OpenPool,
    /// These three cannot be exported.
    Pool,
    ClosedVmm,
    Managed,
}

impl Kind {
    pub(crate) const ALL: [Self; 9] = {
        use Kind::*;
        [Heap, Shared, Pinned, Cuda, Vmm, OpenPool, Pool, ClosedVmm, Managed]
    };

    pub(crate) fn is_host(self) -> bool {
        matches!(self, Self::Heap | Self::Shared | Self::Pinned)
    }
}

pub(crate) type Scenario = fn(&mut Side);
pub(crate) type Any = Box<dyn Buffer + Sync>;

#[derive(Clone, Copy)]
pub(crate) struct Setup {
    pub(crate) placement: Placement,
    pub(crate) kinds: [Kind; 2],
}

impl Setup {
    /// Each scenario on each placement, in heap memory.
    pub(crate) fn on_the_host(placements: &[Placement], scenarios: &[(&str, Scenario)]) -> Vec<Case> {
        let setups = placements.iter().map(|&placement| Self { placement, kinds: [Kind::Heap; 2] });
        setups
            .flat_map(|it| {
                scenarios.iter().map(move |&(name, scenario)| it.case(Gpu::Absent, name, scenario))
            })
            .collect()
    }

    pub(crate) fn case(self, gpu: Gpu, name: &str, scenario: Scenario) -> Case {
        self.series(gpu, name, vec![scenario])
    }

    /// One case for many scenarios, each with new workers. On a real GPU, starting a process is most of the cost.
    pub(crate) fn series(self, gpu: Gpu, name: &str, scenarios: Vec<Scenario>) -> Case {
        let [first, second] = self.kinds;
        let name = format!("{:?}::{first:?}_{second:?}::{name}", self.placement).to_lowercase();
        let play_all =
            move |twin| drop(scenarios.iter().fold(twin, |twin, &scenario| self.play(twin, scenario)));
        let case = self.placement.prepare(Case::new(gpu, &name, move || match self.placement {
            Placement::OneProcess => std::thread::scope(|scope| {
                for twin in Twin::pair() {
                    scope.spawn(|| play_all(twin));
                }
            }),
            placement => play_all(placement.start_twin()),
        }));
        if self.placement != Placement::Rdma || gpu != Gpu::Simulated {
            return case;
        }
        // A real NIC cannot reach a simulated GPU, and only for Soft-RoCE is staging no slow path.
        if rdma::listed_devices().is_some() {
            return case.in_guest();
        }
        let is_direct = self.kinds.iter().all(|&kind| kind.is_host() || kind == Kind::Cuda);
        case.env("MEMFERRY_STRICT", is_direct.to_string())
    }

    fn play(self, twin: Twin, scenario: Scenario) -> Twin {
        if self.placement.denies_process_vm(twin.first) {
            deny_process_vm();
        }
        let worker = Worker::new().unwrap();
        // Both dial at once.
        let peer = worker.connect(twin.exchange(worker.address())).unwrap();
        peer.flush().wait().unwrap();
        twin.meet();
        let mut side = Side { first: twin.first, worker, peer, twin, setup: self, alone: false };
        scenario(&mut side);
        if !side.alone {
            side.twin.meet();
        }
        side.twin
    }
}

/// One side of a scenario. Both run the same function. As a rule the first starts transfers: it gets,
/// puts and receives.
pub(crate) struct Side {
    pub(crate) first: bool,
    pub(crate) worker: Worker,
    pub(crate) peer: Endpoint,
    pub(crate) twin: Twin,
    pub(crate) setup: Setup,
    alone: bool,
}

impl Side {
    pub(crate) fn kind(&self) -> Kind {
        self.setup.kinds[usize::from(!self.first)]
    }

    /// Memory of this side's kind with these bytes.
    pub(crate) fn buffer(&self, bytes: &[u8]) -> Any {
        allocate(self.kind(), bytes)
    }

    pub(crate) fn poisoned(&self, length: usize) -> Any {
        self.buffer(&vec![POISON; length])
    }

    /// The same, in the middle of a larger allocation, at an odd address.
    pub(crate) fn framed(&self, bytes: &[u8], margin: usize) -> Slice<Any> {
        Slice::new(self.buffer(&framed(bytes, margin)), margin..margin + bytes.len()).unwrap()
    }

    pub(crate) fn register(&self, bytes: &[u8]) -> Region<Any> {
        self.worker.register(self.buffer(bytes), Access::ReadWrite).unwrap()
    }

    /// Registers these bytes and sends the key.
    pub(crate) fn share(&self, bytes: &[u8]) -> Region<Any> {
        let region = self.register(bytes);
        self.twin.send(region.key());
        region
    }

    pub(crate) fn open(&self) -> RemoteRegion {
        self.peer.open(&self.twin.recv()).unwrap()
    }

    pub(crate) fn kill_second(&mut self) {
        self.alone = true;
        self.twin.kill();
    }

    /// A new worker on each side, connected to the other's.
    pub(crate) fn reconnect(&mut self, settings: WorkerBuilder) {
        self.twin.meet();
        self.worker = settings.build().unwrap();
        self.peer = self.worker.connect(self.twin.exchange(self.worker.address())).unwrap();
        self.peer.flush().wait().unwrap();
        self.twin.meet();
    }

    /// Waits until the peer touches nothing any more, and gives the reason why it left.
    pub(crate) fn departure(&self) -> Error {
        loop {
            for event in self.worker.events() {
                match event {
                    Event::Left(peer, why) if peer == self.peer => return why,
                    _ => {}
                }
            }
            self.worker.wait(None);
        }
    }

    pub(crate) fn next_notification(&self) -> Vec<u8> {
        loop {
            match &mut self.worker.notifications()[..] {
                [] => drop(self.worker.wait(None)),
                [one] if one.peer == self.peer => return std::mem::take(&mut one.bytes),
                several => panic!("expected one notification from the peer, not {several:?}"),
            }
        }
    }

    /// The path of a get, put or long message that the first side starts.
    pub(crate) fn path(&self, bytes: usize) -> Path {
        self.setup.placement.path(self.setup.kinds, bytes)
    }

    /// The same for a batch of many small pieces.
    pub(crate) fn path_of_small_pieces(&self, bytes: usize) -> Path {
        match self.path(bytes) {
            Path::ProcessVm => Path::Staged,
            path => path,
        }
    }

    /// The path of a message from the second side to the first.
    pub(crate) fn message_path(&self, bytes: usize) -> Path {
        if self.is_inline(bytes) { self.inline_path() } else { self.rendezvous_path(bytes) }
    }

    /// The same if it is not inline.
    pub(crate) fn rendezvous_path(&self, bytes: usize) -> Path {
        let has_gpu = !self.setup.kinds.iter().all(|kind| kind.is_host());
        match self.path(bytes) {
            Path::Rdma if has_gpu && bytes <= 8 * KIB => Path::RdmaStaged,
            path => path,
        }
    }

    pub(crate) fn inline_path(&self) -> Path {
        match self.setup.placement {
            Placement::Rdma => Path::RdmaInline,
            placement if placement.has_tcp_link() => Path::TcpInline,
            _ => Path::Inline,
        }
    }

    pub(crate) fn is_inline(&self, bytes: usize) -> bool {
        bytes == 0 || (self.setup.kinds[1].is_host() && bytes <= 32 * KIB)
    }
}

pub(crate) fn framed(bytes: &[u8], margin: usize) -> Vec<u8> {
    [&vec![POISON; margin], bytes, &vec![POISON; margin]].concat()
}

/// Memory from a framework's allocator, as another crate would wrap it.
pub(crate) struct Foreign(pub(crate) Block);

// SAFETY: the allocation stays in place until it is dropped.
unsafe impl Buffer for Foreign {
    fn memory(&self) -> Memory {
        Memory::new(self.0.address as *const u8, self.0.size)
    }

    fn memory_mut(&mut self) -> Option<Memory> {
        Some(self.memory())
    }
}

/// The memory must outlive every request that is given this.
pub(crate) fn raw(address: u64, length: usize) -> RawBuffer {
    // SAFETY: the scenarios keep their memory for that long.
    unsafe { RawBuffer::new(Memory::new(address as *const u8, length)) }
}

pub(crate) fn allocate(kind: Kind, bytes: &[u8]) -> Any {
    allocate_on(0, kind, bytes)
}

pub(crate) fn allocate_on(gpu: i32, kind: Kind, bytes: &[u8]) -> Any {
    let foreign = |source| {
        let _current = cuda::enter(cuda::primary(gpu));
        Box::new(Foreign(Block::new(source, bytes.len())))
    };
    let mut buffer: Any = match kind {
        Kind::Heap => Box::new(vec![0u8; bytes.len()]),
        Kind::Shared => Box::new(SharedBuffer::new(bytes.len()).unwrap()),
        Kind::Pinned => foreign(Source::Pinned),
        Kind::Cuda => Box::new(DeviceBuffer::new(gpu as u32, bytes.len()).unwrap()),
        Kind::Vmm => foreign(Source::Vmm),
        Kind::OpenPool => foreign(Source::ExportablePool),
        Kind::Pool => foreign(Source::DefaultPool),
        Kind::ClosedVmm => foreign(Source::UnexportableVmm),
        Kind::Managed => foreign(Source::Managed),
    };
    overwrite(&mut buffer, bytes);
    buffer
}

pub(crate) fn overwrite(buffer: &mut impl Buffer, bytes: &[u8]) {
    let memory = buffer.memory_mut().unwrap();
    assert_eq!(memory.len(), bytes.len());
    // SAFETY: both ranges have that length.
    unsafe { copy(memory, bytes.as_ptr(), memory.as_ptr().cast_mut()) };
}

pub(crate) fn contents(buffer: &impl Buffer) -> Vec<u8> {
    let (memory, mut bytes) = (buffer.memory(), vec![0; buffer.memory().len()]);
    // SAFETY: both ranges have that length.
    unsafe { copy(memory, memory.as_ptr(), bytes.as_mut_ptr()) };
    bytes
}

unsafe fn copy(memory: Memory, from: *const u8, to: *mut u8) {
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        match DeviceMemory::containing(memory.as_ptr() as u64).unwrap() {
            Some(device) => {
                device.context().unwrap().copy(from as u64, to as u64, memory.len() as u64).unwrap()
            }
            None => from.copy_to(to, memory.len()),
        }
    }
}

/// The bytes of a region's part, while it stays registered.
pub(crate) fn peek<B: Send>(region: &Region<B>, part: usize) -> Vec<u8> {
    let mut bytes = vec![0; region.lengths()[part] as usize];
    region.read(part, 0, &mut bytes).unwrap();
    bytes
}

pub(crate) fn block(id: usize, size: usize) -> Range<usize> {
    id * size..(id + 1) * size
}

/// Each side sends the other memory of its kind. It gives the path by which the other's came, and checks the bytes.
pub(crate) fn trade(worker: &Worker, peer: &Endpoint, kind: Kind, size: usize) -> Path {
    let send = peer.send(allocate(kind, &pattern(1, size)), 1);
    let got = worker.recv(allocate(kind, &vec![POISON; size]), Filter::tag(1).peer(peer)).wait().unwrap();
    assert_bytes(&contents(&got.buffer), &pattern(1, size));
    send.wait().unwrap();
    got.path
}

/// The first process listens at `host`, and the second connects to it there.
pub(crate) fn meet_at_listener(twin: &Twin, worker: &Worker, host: &str) -> Endpoint {
    if !twin.first {
        return worker.connect(twin.recv()).unwrap();
    }
    let listener = worker.listen(&format!("{host}:0")).unwrap();
    twin.send(format!("{host}:{}", listener.local_address().port()).as_bytes());
    next_to_join(worker)
}

pub(crate) fn next_to_join(worker: &Worker) -> Endpoint {
    loop {
        match &worker.events()[..] {
            [] => drop(worker.wait(None)),
            [Event::Joined(peer)] => return peer.clone(),
            events => panic!("expected one peer to join, not {events:?}"),
        }
    }
}

/// Why a connection that cannot be made fails, whether that is known at once or only later.
pub(crate) fn refusal(worker: &Worker, address: impl AsRef<[u8]>) -> Error {
    worker.connect(address).and_then(|peer| Ok(peer.flush().wait()?)).unwrap_err()
}

#[track_caller]
pub(crate) fn assert_says(error: &Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// Checks the kind of a failure, and gives back its buffer.
#[track_caller]
pub(crate) fn fails<T: Debug, B>(result: Result<T, Failure<B>>, kind: ErrorKind) -> B {
    let failure = result.unwrap_err();
    assert_eq!(failure.kind(), kind, "{failure}");
    failure.buffer
}

/// Waits for something that another thread or process does unasked. If it never happens, the case hangs.
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The threads that map memory, register it with a NIC or make long copies exit once they have been idle for a moment.
pub(crate) fn await_exit_of_helper_threads() {
    eventually(|| {
        let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let mut names = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("comm")).ok());
        !names.any(|name| name.starts_with("memferry-"))
    });
}

pub(crate) fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// A line of `/proc/self/maps`. Only the inode tells files apart: addresses are reused, and adjacent mappings merge.
#[derive(Debug, PartialEq)]
pub(crate) struct Mapping {
    pub(crate) address: u64,
    pub(crate) file_offset: u64,
    pub(crate) inode: u64,
}

/// This process's mappings of the files that have this name.
pub(crate) fn mappings(name: &str) -> Vec<Mapping> {
    let parse = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let (start, _end) = fields[0].split_once('-').unwrap();
        Mapping {
            address: u64::from_str_radix(start, 16).unwrap(),
            file_offset: u64::from_str_radix(fields[2], 16).unwrap(),
            inode: fields[4].parse().unwrap(),
        }
    };
    std::fs::read_to_string("/proc/self/maps")
        .unwrap()
        .lines()
        .filter(|line| line.contains(name))
        .map(parse)
        .collect()
}

/// The mappings of links, without the links in `known`.
///
/// Tests cannot count on how many links there are: when two workers dial each other at once, the link of the call that
/// loses is unmapped a moment after the connection is up.
pub(crate) fn links_other_than(known: &[Mapping]) -> Vec<Mapping> {
    let mut links = mappings("memferry-link");
    links.retain(|link| known.iter().all(|old| old.inode != link.inode));
    links
}

/// Sets the soft limit, to the hard one for `None`.
pub(crate) fn limit(resource: Resource, value: Option<u64>) {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: value.or(maximum), maximum }).unwrap();
}

/// In every thread of this process, as a container's profile would.
pub(crate) fn deny_process_vm() {
    // qemu-user lacks seccomp, but also the calls that it is meant to deny.
    // SAFETY: the call is given no ranges, so it touches no memory.
    if unsafe { libc::process_vm_readv(libc::getpid(), std::ptr::null(), 0, std::ptr::null(), 0, 0) } < 0 {
        return;
    }
    let calls = BTreeMap::from(
        [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev].map(|call| (call, Vec::new())),
    );
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(
        calls,
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        architecture,
    );
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

/// Collects this process's warnings.
#[derive(Clone, Default)]
pub(crate) struct Warnings(Arc<Mutex<Vec<u8>>>);

impl Warnings {
    pub(crate) fn capture() -> Self {
        Self::capture_from(tracing::Level::WARN)
    }

    pub(crate) fn capture_from(level: tracing::Level) -> Self {
        let warnings = Self::default();
        let writer = warnings.clone();
        tracing_subscriber::fmt().with_max_level(level).with_writer(move || writer.clone()).init();
        warnings
    }

    pub(crate) fn lines(&self) -> Vec<String> {
        String::from_utf8_lossy(&self.0.lock().unwrap()).lines().map(str::to_owned).collect()
    }

    /// How many lines have these words.
    pub(crate) fn count(&self, words: &str) -> usize {
        self.lines().iter().filter(|line| line.contains(words)).count()
    }
}

impl std::io::Write for Warnings {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

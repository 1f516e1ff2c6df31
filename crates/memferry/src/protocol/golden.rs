//! Pins the wire: one of everything that two workers exchange, against the bytes in `golden.txt`.
//!
//! Those bytes are what the first release of wire version 2 encodes. Variants and fields are encoded by position, so
//! reordering them breaks the wire, and only this test would notice. A line of the file never changes within a version.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::budget::Account;
use super::export::{Exported, Extent, Handle};
use super::frame::*;
use super::handshake::*;
use super::ids::Ids;
use super::matrices::{Element, Elements, Matrices};
use super::placement::{Handles, Membership, Mnnvl, Site, Switches};
use super::rails::{Cost, Fabric, Gid, PairId, PairStep, PortInfo, Rail, Step, Window};
use super::sealed::{Address, Key, WorkerLocation};
use super::select::{GpuClass, Origin, PathKind};
use super::shape::{Blocks, Direction, Layout, Run, Shape};
use super::signal::Signal;
use super::update::{Operation, Update};
use super::{decode, encode};
use crate::error::{Error, ErrorKind};

const WORKER: u128 = 0x0123_4567_89ab_cdef_0fed_cba9_8765_4321;
const REGION: u128 = 0xf1e2_d3c4_b5a6_9788_7968_5a4b_3c2d_1e0f;
const PLACE: Place = Place { region: REGION, part: 3 };
const EXTENT: Extent = Extent { name: 0x1122_3344_5566, base: 0x7f00_0000_0000, size: 2 << 20 };
const LABEL: JobLabel = JobLabel { number: 300, from_initiator: true };
const COST: Cost = Cost { distance: 300, turn: 5, crosses_sockets: true };
const READ_ONLY: Rights = Rights { read: true, write: false };
const TRANSCRIPT: Transcript = Transcript { nonces: [[1; 16], [2; 16]], binding: None };

/// Each sample's name and bytes.
#[derive(Default)]
struct Samples(Vec<(String, Vec<u8>)>);

impl Samples {
    /// Adds a sample, once `recode` has shown that decoding it loses nothing.
    fn add(&mut self, name: &str, bytes: Vec<u8>, recode: impl Fn(&[u8]) -> Vec<u8>) {
        assert_eq!(recode(&bytes), bytes, "{name} changes when it is decoded");
        self.0.push((name.to_owned(), bytes));
    }

    fn frame(&mut self, name: &str, frame: Frame) {
        self.add(&format!("frame.{name}"), frame.encode(), |bytes| Frame::decode(bytes).unwrap().encode());
    }

    /// Adds a list of values that appear inside frames or letters.
    fn values<T: Serialize + DeserializeOwned>(&mut self, name: &str, values: impl Into<Vec<T>>) {
        let recode = |bytes: &[u8]| encode(&decode::<Vec<T>>(bytes).unwrap(), Vec::new());
        self.add(&format!("values.{name}"), encode(&values.into(), Vec::new()), recode);
    }

    fn letter<T: Serialize + DeserializeOwned>(
        &mut self,
        name: &str,
        secret: &Secret,
        writer: Writer,
        content: T,
    ) {
        let write = |content: &T| secret.write(writer, &TRANSCRIPT, content);
        let recode = |bytes: &[u8]| write(&secret.read(writer, &TRANSCRIPT, bytes).unwrap());
        self.add(&format!("handshake.{name}"), write(&content), recode);
    }
}

fn error(kind: ErrorKind) -> WireError {
    WireError::from(&Error::new(kind, "why"))
}

fn buffer(backing: Backing) -> BufferInfo {
    BufferInfo { address: 0x7f00_0000_1000, length: 70_000, backing }
}

fn on_gpu(origin: Origin, handle: Option<Handle>) -> Backing {
    let (handles, membership) = (
        Handles { ipc: true, descriptor: false, fabric: false },
        Membership { clique: Some(([3; 16], 900)), has_imex: false },
    );
    let export = |handle| Exported {
        gpu: [4; 16],
        handle,
        extents: vec![EXTENT],
        fabric_handles: vec![[5; 64].into()],
    };
    let class = GpuClass { context: 4097, origin, handles, is_registrable: true, membership };
    Backing::Gpu(Arc::new(GpuBacking { class, export: handle.map(export) }))
}

fn copy_request(direction: Direction) -> CopyRequest {
    let run = Run { offsets: [16, 4096], length: 512 };
    let layout = |offset, ids: [u32; 2]| {
        let ids = Arc::new(Ids::new(ids.to_vec()));
        Layout { offset, block_stride: 8192, row_size: 128, row_stride: 256, ids }
    };
    let blocks = Blocks { size: 1024, layouts: [layout(1, [7, 70_000]), layout(2, [9, 0])] };
    let item = |target, shape| CopyItem { target, memory: buffer(Backing::Heap), shape };
    let items = vec![
        item(Target::Offer(11), Shape::One(run)),
        item(Target::Region(PLACE), Shape::Runs([run, run].into())),
        item(Target::Region(PLACE), Shape::Blocks(Arc::new(blocks))),
    ];
    CopyRequest { job: 300, direction, kind: PathKind::ProcessVm, priority: -2, items }
}

fn add_frames(all: &mut Samples) {
    use Frame::*;
    let vm_rights = super::placement::VmRights { read: true, write: false };
    let inline = || Body::Inline(b"payload".to_vec().into());
    let offer = Body::Offer {
        offer: 11,
        memory: buffer(Backing::Heap),
        late: true,
        throttled: false,
        eager: true,
        priority: 3,
    };
    let info = RegionInfo { rights: READ_ONLY, parent_serial: Some(12), parts: vec![buffer(Backing::Heap)] };
    let update = Update { operation: Operation::SwapIf(41), operand: 42, is_wide: true };
    let (targets, costs) = (vec![Target::Offer(11)], vec![Cost::default(), COST]);
    let windows = WindowRequest { job: 300, direction: Direction::Put, targets, costs, stripes: false };
    let window = Window { rights: READ_ONLY, keys: vec![(Rail([1, 2]), 0xabcd_ef01)] };

    all.frame("vm_rights", VmRights(vm_rights));
    all.frame("message", Message { tag: u64::MAX, header: None, body: inline() });
    all.frame("active_message", Message { tag: 7, header: Some(b"header".to_vec().into()), body: offer });
    all.frame("bytes", Bytes { stream: 5, body: inline() });
    all.frame("ready", Ready { offer: 11, outcome: Err(error(ErrorKind::Cuda)) });
    all.frame("withdraw", Withdraw { offer: 11 });
    all.frame("settle", Settle { offer: 11, outcome: Ok(Some(PathKind::Mapped)) });
    all.frame("notify", Notify(b"landed".to_vec().into()));
    all.frame("flush", Flush);
    all.frame("flushed", Flushed);
    all.frame("credit", Credit { account: Account::Active, amount: 1 << 24 });
    all.frame("heartbeat", Heartbeat);
    all.frame("open", Open(REGION));
    all.frame("opened", Opened { region: REGION, info: Some(info) });
    all.frame("revoke", Revoke { region: REGION, serial: Some(12), extents: vec![EXTENT.name, 5] });
    all.frame("confirm", Confirm { operation: 13 });
    all.frame("confirmed", Confirmed { operation: 13 });
    all.frame("released", Released(REGION));
    all.frame("atomic", Atomic { operation: 13, place: PLACE, offset: 64, update });
    all.frame("fetched", Fetched { operation: 13, outcome: Ok(41) });
    all.frame("forget_segment", ForgetSegment { export: 14 });
    all.frame("ask_descriptor", AskDescriptor { question: 15, extent: EXTENT });
    all.frame("descriptor_sent", DescriptorSent { question: 15, refusal: Some("freed".to_owned()) });
    all.frame("unmap", Unmap { extents: vec![EXTENT.name] });
    all.frame("copy", Copy(copy_request(Direction::Get)));
    all.frame("share", Share { claim: 63, urgent: true, request: copy_request(Direction::Put) });
    all.frame("abort", Abort { job: 300 });
    all.frame("copied", Copied { job: 300, outcome: Err(JobError::Refused(Some("denied".to_owned()))) });
    all.frame("copy_failed", Copied { job: 300, outcome: Err(JobError::Failed(error(ErrorKind::Revoked))) });
    all.frame("slot_filled", SlotFilled { label: LABEL, slot: 7, length: 65_536 });
    all.frame("slot_free", SlotFree { slot: 7 });
    all.frame(
        "gpu_slot_filled",
        GpuSlotFilled { label: LABEL, slot: 16, ranges: vec![buffer(Backing::Heap)] },
    );
    all.frame("gpu_slot_free", GpuSlotFree { slot: 16 });
    all.frame("rdma", Rdma(Step::Link(17)));
    all.frame("open_windows", OpenWindows(windows));
    all.frame("windows", Windows { job: 300, outcome: Ok(vec![window]) });
    all.frame("slots", Slots { address: 0x7f00_0000_2000, key: 0xabcd_ef01 });
    all.frame("ping", Ping);
    all.frame("pong", Pong);
    all.frame("lane_closed", LaneClosed { lane: 3, sent: 1 << 40, is_answer: true });
    let [reached_at, port] = ["192.0.2.1:7000", "[2001:db8::1]:4001"].map(|port| port.parse().unwrap());
    all.frame("ports", Ports { reached_at, ports: vec![port] });
    all.frame("lane_opened", LaneOpened { lane: 3 });
    all.frame("unneeded", Unneeded);
    all.frame("kept", Kept);
    all.frame("await_signal", AwaitSignal { operation: 300, region: PLACE.region, signal: 5 });
    all.frame("set_signal", SetSignal { operation: 300, region: PLACE.region, signal: 5 });
    all.frame("signalled", Signalled { operation: 300, outcome: Ok(()) });
    let shape = Shape::One(Run { offsets: [1, 2], length: 3 });
    all.frame("sum", Sum { operation: 300, items: vec![(PLACE, shape)] });
    all.frame("summed", Summed { operation: 300, outcome: Ok(7u64.to_le_bytes().to_vec().into()) });
    all.frame("abandon", Abandon { operation: 300 });
    all.frame(
        "accessed",
        Accessed { kind: PathKind::Rdma, direction: Direction::Put, transfers: 3, bytes: 300 },
    );
    all.frame("demand", Demand { offer: 11 });
    all.frame("supply", Supply { offer: 11, bytes: Some(vec![1, 2, 3].into()) });
}

/// Every variant of the enums inside frames.
fn add_values(all: &mut Samples) {
    use ErrorKind::{
        AccessDenied, BadPointer, Cancelled, Cuda, OutOfBounds, Protocol, Revoked, SlowPath, System,
    };
    use Operation::{Add, And, Or, Swap, SwapIf, Xor};
    use PathKind::{CudaIpc, GpuStaged, InProcess, Mapped, ProcessVm, Rdma, RdmaStaged, Staged, Tcp};
    all.values("paths", [InProcess, CudaIpc, GpuStaged, Mapped, ProcessVm, Staged, Rdma, RdmaStaged, Tcp]);
    let kinds = [Protocol, OutOfBounds, AccessDenied, Revoked, Cancelled, BadPointer, Cuda, System, SlowPath];
    all.values("errors", kinds.map(error));
    all.values("accounts", [Account::Tagged, Account::Bytes, Account::Active, Account::Notifications]);
    all.values("atomics", [Add, And, Or, Xor, Swap, SwapIf(1)]);
    all.values("mnnvl", [Mnnvl::No, Mnnvl::Try, Mnnvl::Yes]);
    all.values("handles", [Handles { ipc: false, descriptor: true, fabric: false }]);
    all.values("host_backings", [Backing::Heap, Backing::Shared { export: 14, offset: 4096 }]);
    all.values("pinned_backing", [Backing::Pinned { context: 4097 }]);
    all.values("gpu_backing_again", [Backing::GpuAgain(EXTENT.name)]);
    all.values("gpu_backing_closed", [on_gpu(Origin::Other, None)]);
    all.values("gpu_backing_ipc", [on_gpu(Origin::Plain, Some(Handle::Ipc([6; 64])))]);
    all.values("gpu_backing_pool", [on_gpu(Origin::Pool, Some(Handle::Pool([7; 64])))]);
    all.values(
        "gpu_backing_chunks",
        [on_gpu(Origin::Other, Some(Handle::Chunks { window: 1 << 40..1 << 41 }))],
    );

    {
        use Element::{Bf16, Bits8, Bits16, Bits32, Bits64, F16, F32};
        all.values("elements", [Bits8, Bits16, Bits32, Bits64, F16, Bf16, F32]);
        let elements = [Elements { kind: F32, step: 4 }, Elements { kind: Bf16, step: 6 }];
        let matrices =
            Matrices { origins: vec![[8, 16]], rows: 3, columns: 5, row_strides: [20, 32], elements };
        all.values("matrices", [Shape::Matrices(Arc::new(matrices))]);
    }

    let port = |fabric| {
        let gid = Gid { fabric, bytes: [8; 16], prefix: 120 };
        PortInfo {
            gid,
            lid: 500,
            pkey: 0x8001,
            needs_grh: true,
            mtu: 5,
            max_message: 1 << 30,
            max_reads: 16,
            queue_pairs: 2,
            flush_byte: (1 << 40, 77),
            cost: COST,
        }
    };
    let ports = [Fabric::InfiniBand, Fabric::RoceV1, Fabric::RoceV2].map(port).into();
    let pair = PairId { rail: Rail([1, 2]), index: 3 };
    let steps = [
        Step::Ports { ports, reaches_gpus: true, sequence: 70_000 },
        Step::Pair(pair, PairStep::Created(17)),
        Step::Pair(pair, PairStep::Connected),
        Step::Pair(pair, PairStep::Passed),
        Step::Pair(pair, PairStep::Failed("no room".to_owned())),
        Step::Link(19),
        Step::Switch,
        Step::GiveUp("no route".to_owned()),
    ];
    all.values("rdma_steps", steps);
}

fn location() -> WorkerLocation {
    let site = Site::new(Some("host".to_owned()), Some("network".to_owned()));
    WorkerLocation { worker: WORKER, site, offers_shm: true }
}

/// Only the switch with this index is on.
fn switches(on: usize) -> Switches {
    let [to_itself, shm, process_vm, tcp, rdma, cuda_ipc, gpu_staging, strict, encrypt] =
        std::array::from_fn(|index| index == on);
    Switches {
        to_itself,
        shm,
        process_vm,
        tcp,
        rdma,
        cuda_ipc,
        gpu_staging,
        mnnvl: Mnnvl::Yes,
        strict,
        encrypt,
    }
}

fn add_handshake(all: &mut Samples) {
    let info = WorkerInfo {
        location: location(),
        process: ProcessInfo { incarnation: 0x0102_0304_0506_0708, probe_address: 0x1234_5678_9000 },
        switches: switches(1),
        receive_budget: 64 << 20,
        answer_timeout: Some(2000),
        io_threads: 8,
        features: Features::EXTRA_LANES,
        host: "gpu-7".parse().unwrap(),
        pid: 4711,
        name: "decode-3".parse().unwrap(),
    };
    let (secret, link_id) = (Secret::new(b"token"), [9; 16]);
    all.values("switches", std::array::from_fn::<_, 9, _>(switches));
    all.add("handshake.greeting", greeting(&TRANSCRIPT.nonces[0]), |bytes| {
        greeting(&read_greeting(bytes).unwrap().unwrap())
    });
    all.letter("ask_address", &secret, Writer::Caller, Request::Address);
    all.letter("lane", &secret, Writer::Caller, Request::Lane { link_id });
    all.letter(
        "hello",
        &secret,
        Writer::Caller,
        Request::Hello { info: info.into(), link_id, separate: true },
    );
    all.letter(
        "address",
        &secret,
        Writer::Listener,
        Answer::Address { location: location(), salt: [10; 16] },
    );
    all.letter("lane_kept", &secret, Writer::Listener, Answer::LaneKept);
    all.letter("welcome", &secret, Writer::Listener, Answer::Welcome(info.into()));
    all.letter("busy", &secret, Writer::Listener, Answer::Busy);
    all.letter("tcp_is_off", &secret, Writer::Listener, Answer::TcpIsOff);
    all.letter("too_slow", &secret, Writer::Listener, Answer::TooSlow);
    all.letter("lane_lost", &secret, Writer::Listener, Answer::LaneLost);
    all.letter("extra_lane", &secret, Writer::Caller, Request::ExtraLane { link_id, number: 300 });
    let in_tls = Transcript { nonces: [nonce([1; 16], true), [2; 16]], binding: Some([3; 32]) };
    all.add("handshake.in_tls", secret.write(Writer::Caller, &in_tls, &Request::Address), <[u8]>::to_vec);
    all.letter(
        "for_listener_address",
        &secret.for_listener_address(&[10; 16]),
        Writer::Caller,
        Request::Address,
    );
}

fn samples() -> Vec<(String, Vec<u8>)> {
    let mut all = Samples::default();
    add_frames(&mut all);
    add_values(&mut all);
    add_handshake(&mut all);
    for (name, signal) in [
        ("signal.doorbell", Signal::Doorbell),
        ("signal.segment", Signal::Segment { export: 14, offset: 4096, length: 8 }),
        ("signal.descriptor", Signal::Descriptor(15)),
        ("signal.goodbye", Signal::Goodbye),
    ] {
        all.add(name, signal.encode(), |bytes| Signal::decode(bytes).unwrap().encode());
    }
    let ports = ["192.0.2.1:4000", "[2001:db8::1]:4001"].map(|port| port.parse().unwrap()).into();
    let address = Address { location: location(), ports, secret: [11; 16] };
    all.add("address", address.seal(), |bytes| Address::unseal(bytes).unwrap().seal());
    let key = Key { worker: WORKER, region: REGION, lengths: vec![1, 1 << 40] };
    all.add("key", key.seal(), |bytes| Key::unseal(bytes).unwrap().seal());
    all.0
}

fn lines() -> Vec<String> {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    samples().iter().map(|(name, bytes)| format!("{name} {}", hex(bytes))).collect()
}

#[test]
fn everything_is_encoded_as_wire_version_2_has_it() {
    let (lines, golden) = (lines(), include_str!("golden.txt"));
    let changed: Vec<_> = lines.iter().zip(golden.lines()).filter(|(line, golden)| line != golden).collect();
    assert!(changed.is_empty(), "{changed:#?}\nThe samples now are:\n{}\n", lines.join("\n"));
    assert_eq!(lines.len(), golden.lines().count());
}

#[test]
fn every_frame_and_signal_has_a_sample() {
    let samples = samples();
    let frame_exists: fn(&[u8]) -> bool = |bytes| Frame::decode(bytes).is_ok();
    for (prefix, exists) in [("frame.", frame_exists), ("signal.", |bytes| Signal::decode(bytes).is_some())] {
        for code in 0..0x80 {
            // Zeros are a valid value of every field, so some number of them completes any variant.
            let is_variant = (0..128).any(|zeros| exists(&[vec![code], vec![0; zeros]].concat()));
            let has_sample = samples.iter().any(|(name, bytes)| name.starts_with(prefix) && bytes[0] == code);
            assert_eq!(is_variant, has_sample, "{prefix}{code}");
        }
    }
}

//! The movers of two workers, joined by a real link and driven by one thread. Nothing above the movers is there, so a test
//! starts and cancels each side of a job itself.

use std::sync::Arc;

use memferry_testkit::{pattern, wait_for};
use rustix::process::getpid;

use super::{Job, Leg, Movers, Piece, TABLE};
use crate::cx::Cx;
use crate::cx::fixture::new_cx;
use crate::device::Gpu;
use crate::events::{Event, JobId, Launcher, PathFailure};
use crate::link::Medium;
use crate::link::fixture::{attach, next_frame, shm_links, tcp_links, worker_info};
use crate::memory::Local;
use crate::memory::fixture::TestBuffer;
use crate::nic::fixture::listed_port;
use crate::peer_id::PeerIndex;
use crate::protocol::frame::{Frame, JobError, JobLabel, Rights, Target};
use crate::protocol::ids::Ids;
use crate::protocol::placement::VmRights;
use crate::protocol::select::PathKind;
use crate::protocol::shape::{Blocks, Direction, Layout, Run, Shape, Side};
use crate::sys::process::{OtherProcess, own_info};

/// Each worker's index for the other.
pub(super) const PEER: PeerIndex = 0;
/// The size of a worker's staging pool on the GPU.
pub(super) const GPU_POOL: usize = 2 << 20;

pub(super) enum Wiring {
    Shm,
    Tcp,
    /// With I/O threads.
    ThreadedTcp,
    /// With I/O threads too.
    EncryptedTcp,
    /// On the port that `listed_port` gives.
    Rdma,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Heap,
    Shared,
    OnGpu,
}

impl Kind {
    pub(super) fn allocate(self, bytes: &[u8]) -> TestBuffer {
        match self {
            Self::Heap => TestBuffer::heap(bytes),
            Self::Shared => TestBuffer::shared(bytes),
            Self::OnGpu => TestBuffer::on_gpu(Gpu::any().unwrap(), bytes),
        }
    }
}

/// One worker.
pub(super) struct Node {
    pub(super) cx: Cx,
    pub(super) movers: Movers,
    /// Every `Event::JobDone` so far.
    pub(super) done: Vec<(JobId, Result<(), JobError>)>,
    pub(super) failure: Option<PathFailure>,
    /// The buffers that the peer may name, each as the offer with its index.
    targets: Vec<Arc<Local>>,
}

impl Node {
    /// One round of progress.
    pub(super) fn turn(&mut self) {
        self.turn_keeping(|_| false);
    }

    /// Like `turn`, but returns the chosen frames instead of handling them.
    pub(super) fn turn_keeping(&mut self, is_kept: fn(&Frame) -> bool) -> Vec<Frame> {
        let mut kept = Vec::new();
        self.cx.links.check_sockets_next_round();
        self.cx.links.begin_round(&mut self.cx.events);
        while self.cx.links[PEER].closing().is_none()
            && let Some(frame) = next_frame(&mut self.cx.links[PEER])
        {
            if is_kept(&frame) { kept.push(frame) } else { self.handle_frame(frame) }
        }
        let Self { cx, movers, .. } = self;
        if cx.links[PEER].placement.over_tcp {
            movers.poll_peer(PEER, cx);
        }
        movers.poll(cx);
        cx.events.collect_blocking_calls();
        cx.copy_queues.poll(&mut cx.events);
        while let Some(event) = self.cx.events.pop() {
            self.handle_event(event);
        }
        self.cx.links[PEER].flush(&mut self.cx.events);
        kept
    }

    fn handle_frame(&mut self, frame: Frame) {
        let Self { cx, movers, targets, .. } = self;
        let handled = match frame {
            Frame::VmRights(_) => Ok(()),
            Frame::ForgetSegment { .. } | Frame::Unmap { .. } => {
                cx.mappings.handle_frame(PEER, frame, &mut cx.links, &mut cx.events)
            }
            Frame::OpenWindows(request) => {
                let buffer = |target: &Target| match *target {
                    Target::Offer(index) => {
                        (targets[index as usize].clone(), Rights { read: true, write: true })
                    }
                    Target::Region(_) => panic!("there are no regions"),
                };
                let buffers = request.targets.iter().map(buffer).collect();
                movers.of_kind(PathKind::Rdma).open_windows(PEER, request, Ok(buffers), cx)
            }
            frame => movers.handle_frame(PEER, frame, cx),
        };
        handled.unwrap();
    }

    fn handle_event(&mut self, event: Event) {
        let Self { cx, movers, .. } = self;
        match event {
            Event::JobDone(job, outcome) => self.done.push((job, outcome)),
            Event::PathFailed(_, failure) => self.failure = Some(failure),
            Event::MoverUnblocked(kind, token) => movers.of_kind(kind).handle_unblocked(token, cx),
            Event::Launched(Launcher::Mover(kind, token), result) => {
                movers.of_kind(kind).handle_launch(token, result, cx)
            }
            Event::QueueSupplied { context } => cx.copy_queues.handle_supplies(context, &mut cx.events),
            Event::Mappings(event) => cx.mappings.handle_event(event, &mut cx.links, &mut cx.events),
            Event::CloseMayAdvance(_)
            | Event::Deregistered(_)
            | Event::LanesWanted(..)
            | Event::SegmentMapped(_) => {}
            _ => panic!("an event that no mover causes"),
        }
    }
}

/// Two connected workers. The first starts the copies.
pub(super) fn connected(wiring: &Wiring) -> [Node; 2] {
    let io_threads = if let Wiring::ThreadedTcp | Wiring::EncryptedTcp = wiring { "3" } else { "0" };
    let devices = if let Wiring::Rdma = wiring { listed_port().name() } else { "lo".to_owned() };
    let pool = GPU_POOL.to_string();
    let settings = [("gpu_staging", &*pool), ("io_threads", io_threads), ("net_devices", &devices)];
    let contexts = [(); 2].map(|()| new_cx(&settings));
    let mut peers = contexts.each_ref().map(|cx| cx.worker).into_iter().rev();
    let media = match wiring {
        Wiring::Shm => shm_links().map(Medium::Shm),
        _ => tcp_links(matches!(wiring, Wiring::EncryptedTcp)).map(Medium::Tcp),
    };
    let mut media = media.into_iter();
    let mut nodes = contexts.map(|mut cx| {
        let (mut info, mut movers) = (worker_info(), Movers::new());
        info.location.worker = peers.next().unwrap();
        info.switches.rdma = matches!(wiring, Wiring::Rdma);
        attach(&mut cx.links, media.next().unwrap(), info, &mut cx.events);
        // The peer's buffers are in this process, which `process_vm_*` reaches like any other.
        cx.links[PEER].process = Some(OtherProcess { pid: getpid(), info: own_info().unwrap() });
        cx.links[PEER].placement.own_vm = VmRights { read: true, write: true };
        movers.iter_mut().for_each(|mover| mover.add_peer(PEER, &mut cx));
        Node { cx, movers, done: Vec::new(), failure: None, targets: Vec::new() }
    });
    run_until(&mut nodes, |nodes| nodes.iter().all(|node| !node.cx.links[PEER].is_paused()));
    assert_eq!(nodes[0].cx.links[PEER].placement.over_rdma, matches!(wiring, Wiring::Rdma));
    nodes
}

#[track_caller]
pub(super) fn run_until(nodes: &mut [Node; 2], mut is_over: impl FnMut(&mut [Node; 2]) -> bool) {
    wait_for(|| {
        nodes.iter_mut().for_each(Node::turn);
        is_over(nodes).then_some(())
    });
}

/// The form of a copy's shape.
#[derive(Clone, Copy)]
pub(super) enum Form {
    One,
    Runs,
    Blocks,
}

/// About this many bytes in blocks at odd offsets, each side in an order of its own and with gaps. It returns the shape,
/// its runs, and a length that holds them on either side.
fn scatter(form: Form, bytes: usize, random: &mut fastrand::Rng) -> (Shape, Vec<Run>, usize) {
    let count = if let Form::One = form { 1 } else { random.usize(2..70) };
    let (size, slots) = (bytes.div_ceil(count) as u64, count as u32 + u32::from(count > 1));
    let layouts = [3, 8].map(|gap| {
        let mut ids: Vec<_> = (0..slots).collect();
        random.shuffle(&mut ids);
        let ids = Arc::new(Ids::new(ids[..count].to_vec()));
        Layout { offset: gap, block_stride: size + gap, row_size: size, row_stride: size, ids }
    });
    let offsets =
        |block: usize| layouts.each_ref().map(|it| it.offset + u64::from(it.ids[block]) * it.block_stride);
    let runs: Vec<_> = (0..count).map(|block| Run { offsets: offsets(block), length: size }).collect();
    let shape = match form {
        Form::One => Shape::One(runs[0]),
        Form::Runs => Shape::Runs(runs[..].into()),
        Form::Blocks => Shape::Blocks(Arc::new(Blocks { size, layouts })),
    };
    (shape, runs, (u64::from(slots) * (size + 8) + 16) as usize)
}

/// A copy between a new buffer of each worker.
pub(super) struct TestCopy {
    pub(super) buffers: [TestBuffer; 2],
    /// The index of the buffer that is written, what that holds at first, and what it holds after the copy.
    pub(super) destination: usize,
    pub(super) before: Vec<u8>,
    pub(super) after: Vec<u8>,
    pub(super) is_in_regions: bool,
    kind: PathKind,
    /// The first worker's leg and job, and the second's if it has a part.
    legs: Vec<Leg>,
    pub(super) jobs: Vec<JobId>,
}

impl TestCopy {
    pub(super) fn new(
        nodes: &mut [Node; 2],
        (kind, memory): (PathKind, [Kind; 2]),
        (direction, form, bytes): (Direction, Form, usize),
    ) -> Self {
        let seed = nodes[1].targets.len() as u64;
        let (shape, runs, length) = scatter(form, bytes, &mut fastrand::Rng::with_seed(seed));
        let mut contents = [0, 1].map(|side| pattern(2 * seed + side, length));
        let buffers = [0, 1].map(|side| memory[side].allocate(&contents[side]));
        let (source, destination) = (direction.source() as usize, direction.source().other() as usize);
        let mut after = contents[destination].clone();
        for Run { offsets, length } in &runs {
            let range = |side: usize| offsets[side] as usize..(offsets[side] + length) as usize;
            after[range(destination)].copy_from_slice(&contents[source][range(source)]);
        }

        nodes[1].targets.push(buffers[1].local.clone());
        let info = nodes[1].cx.describe(PEER, &buffers[1].local);
        let remotes = [Arc::new(nodes[0].cx.resolve(PEER, info).unwrap()), buffers[0].as_remote()];
        wait_for(|| (!remotes[0].is_being_mapped()).then_some(()));
        if let (Some(link), Some(_)) = (nodes[0].cx.links[PEER].shm(), remotes[0].segment()) {
            link.make_room_for_descriptor();
        }
        let (target, bytes) = (Target::Offer(seed), shape.measure().unwrap().bytes);
        let leg = |side: Side| {
            let (local, remote) = (side.of(&buffers).local.clone(), side.of(&remotes).clone());
            Leg {
                side,
                direction,
                priority: 0,
                pieces: vec![Piece { local, remote, target, shape: shape.clone(), bytes }],
            }
        };
        let mut legs = vec![leg(Side::Initiator)];
        if let PathKind::Staged | PathKind::GpuStaged | PathKind::RdmaStaged | PathKind::Tcp = kind {
            legs.push(leg(Side::Target));
        }
        let (before, is_in_regions) = (std::mem::take(&mut contents[destination]), seed % 2 == 1);
        Self { buffers, destination, before, after, is_in_regions, kind, legs, jobs: Vec::new() }
    }

    /// Starts its jobs, under new numbers.
    pub(super) fn start(&mut self, nodes: &mut [Node; 2]) {
        let (kind, is_in_regions) = (self.kind, self.is_in_regions);
        self.jobs.clear();
        for (Node { cx, movers, .. }, leg) in nodes.iter_mut().zip(&self.legs) {
            let (id, from_initiator) = (cx.fresh_id(), leg.side == Side::Initiator);
            self.jobs.push(id);
            let label = JobLabel { number: self.jobs[0], from_initiator };
            if !from_initiator {
                movers.of_kind(kind).handle_copy_request(PEER, label.number);
            }
            movers
                .start(Job { id, peer: PEER, label, kind, leg, is_in_regions, kept: None, summing: None }, cx)
                .unwrap();
        }
    }

    pub(super) fn cancel(&self, nodes: &mut [Node; 2], side: usize) {
        let (Node { cx, movers, .. }, on_gpu) = (&mut nodes[side], self.legs[side].gpu().is_some());
        let row = TABLE.iter().position(|row| (row.runs)(self.kind, on_gpu)).unwrap();
        movers.all[row].cancel(self.jobs[side], cx);
    }

    /// How the job that touches this side's buffer has ended, if it has. It may end only once.
    pub(super) fn outcome(&self, nodes: &[Node; 2], side: usize) -> Option<Result<(), JobError>> {
        let side = side.min(self.jobs.len() - 1);
        let mut outcomes = nodes[side].done.iter().filter(|(job, _)| *job == self.jobs[side]);
        let first = outcomes.next().map(|(_, outcome)| outcome.clone());
        assert!(outcomes.next().is_none(), "a job was done twice");
        first
    }

    pub(super) fn is_done(&self, nodes: &[Node; 2]) -> bool {
        [0, 1].into_iter().all(|side| self.outcome(nodes, side).is_some())
    }

    /// Waits for its end, and checks that it moved its bytes and no others.
    #[track_caller]
    pub(super) fn finish(&self, nodes: &mut [Node; 2]) {
        run_until(nodes, |nodes| self.is_done(nodes));
        (0..2).for_each(|side| self.outcome(nodes, side).unwrap().unwrap());
        memferry_testkit::assert_bytes(&self.buffers[self.destination].contents(), &self.after);
    }
}

//! Movers carry bulk data. They copy what they are told to: the parts above them have checked it.
//!
//! A new mover needs a module of its own and a row in [`TABLE`].

mod convert;
mod cpu;
mod gather;
mod gpu;
mod leg;
mod packer;
mod peer_access;
mod rdma;
mod staged;
mod tcp;

use std::sync::Arc;

pub(crate) use self::gpu::{KeptLaunch, SummingLaunch, add_copies};
pub(crate) use self::leg::{Leg, Piece};
use crate::cx::Cx;
use crate::error::{Error, Result};
use crate::events::{Deregistered, JobId};
use crate::memory::Local;
use crate::peer_id::PeerIndex;
use crate::protocol::fair_queue::Flow;
use crate::protocol::frame::{Frame, JobError, JobLabel, Rights, WindowRequest};
use crate::protocol::select::PathKind;

/// A turn is charged at least this many bytes, because even a tiny copy takes time.
const MIN_CHARGE: u64 = 16 << 10;

/// Our side of one leg of a transfer.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub(crate) id: JobId,
    pub(crate) peer: PeerIndex,
    /// How our frames and segments name the job to the peer.
    pub(crate) label: JobLabel,
    pub(crate) kind: PathKind,
    pub(crate) leg: &'a Leg,
    /// Our buffers are parts of regions, so what is set up for them is worth keeping.
    pub(crate) is_in_regions: bool,
    /// Holds the launch from an earlier run of the same batch, or else takes this job's launch for the next run.
    pub(crate) kept: Option<&'a Arc<KeptLaunch>>,
    /// Where to leave a launch that also makes checksums. It is set only if our kernel copies the whole transfer.
    pub(crate) summing: Option<&'a Arc<SummingLaunch>>,
}

impl Job<'_> {
    pub(crate) fn flow(&self) -> Flow {
        self.leg.flow(self.peer)
    }
}

/// The buffers that a [`WindowRequest`] names, each with what the peer may do to it.
pub(crate) type WindowBuffers = Result<Vec<(Arc<Local>, Rights)>>;

/// A way of copying. It is called for each job, never for each block, and no call may block.
///
/// A job that has started ends in exactly one `Event::JobDone`, after which the mover touches none of its memory.
/// Until then, the caller holds our buffers, and keeps the peer from taking its own back.
pub(crate) trait Mover: Send {
    /// After an error nothing was begun, and no event follows.
    fn start(&mut self, job: Job<'_>, cx: &mut Cx) -> Result<(), JobError>;

    /// Ends a job as soon as that is safe. Its `JobDone` may have any outcome.
    fn cancel(&mut self, id: JobId, cx: &mut Cx);

    /// Whether the job cannot finish unless the peer goes on with its half.
    fn needs_peer(&self, _id: JobId) -> bool {
        false
    }

    /// Whether [`poll`](Self::poll) has anything to do.
    fn has_work(&self) -> bool {
        false
    }

    /// Does a bounded amount of the work that only the processor drives.
    fn poll(&mut self, _cx: &mut Cx) {}

    /// Serves the sockets or queue pairs of a peer on the network, and returns whether anything moved.
    fn poll_peer(&mut self, _peer: PeerIndex, _cx: &mut Cx) -> bool {
        false
    }

    /// Asks to be woken for whatever `poll_peer` would find.
    fn arm(&mut self, _peer: PeerIndex) {}

    /// Takes one of the frames that its row in the table claims. An error ends the connection.
    fn handle_frame(&mut self, _peer: PeerIndex, _frame: Frame, _cx: &mut Cx) -> Result<()> {
        Ok(())
    }

    /// A copy that it queued on a GPU under this token is over.
    fn handle_launch(&mut self, _token: u64, _result: Result<()>, _cx: &mut Cx) {}

    /// A task that it gave to the copy threads under this token is over.
    fn handle_task(&mut self, _token: u64, _outcome: Result<(), JobError>, _cx: &mut Cx) {}

    /// A blocking call or an import that it started under this token is over.
    fn handle_unblocked(&mut self, _token: u64, _cx: &mut Cx) {}

    /// The peer has asked for a copy under this number. A job follows unless that is refused.
    fn handle_copy_request(&mut self, _peer: PeerIndex, _number: u64) {}

    /// These buffers are the parts of a new region, until `deregister` is called on them for all peers.
    fn add_region(&mut self, _parts: &[Arc<Local>], _: Rights, _is_writable: bool) {}

    /// The region with these parts is being revoked. The application may free their memory before `deregister` is called.
    fn begin_revocation(&mut self, _parts: &[Arc<Local>]) {}

    /// Lets the peer's NICs reach these buffers.
    fn open_windows(
        &mut self,
        _peer: PeerIndex,
        _: WindowRequest,
        _: WindowBuffers,
        _cx: &mut Cx,
    ) -> Result<()> {
        Err(Error::protocol("it asks for RDMA windows, but there is no RDMA"))
    }

    /// Whether the peer's NICs may still reach this buffer.
    fn has_window(&self, _peer: PeerIndex, _buffer: &Arc<Local>) -> bool {
        false
    }

    /// Undoes what it set up for buffers that go back to the application, for one peer or for all. It returns true if
    /// that takes time, and then reports `Event::Deregistered`.
    fn deregister(&mut self, _: Option<PeerIndex>, _: &[Arc<Local>], _: Deregistered, _cx: &mut Cx) -> bool {
        false
    }

    fn add_peer(&mut self, _peer: PeerIndex, _cx: &mut Cx) {}

    /// The connection has begun to close. Its jobs have been cancelled, and must end without the peer's help.
    fn close_peer(&mut self, _peer: PeerIndex, _cx: &mut Cx) {}

    /// Whether `close_peer` has left work under way, at whose end `Event::CloseMayAdvance` follows.
    fn is_closing(&self, _peer: PeerIndex) -> bool {
        false
    }

    /// The peer has detached, and its index will be reused.
    fn remove_peer(&mut self, _peer: PeerIndex, _cx: &mut Cx) {}

    /// Looks at deadlines and idle resources, and returns whether it needs another sweep.
    fn sweep(&mut self, _cx: &mut Cx) -> bool {
        false
    }

    /// Frees what it keeps. The worker has no connections left.
    fn shut_down(&mut self, _cx: &mut Cx) {}

    /// Visits the sockets on which it sends bulk data to a peer, for tests that forge or cut them.
    #[cfg(any(test, fuzzing))]
    fn visit_sockets(&self, _peer: PeerIndex, _visit: &mut dyn FnMut(&mut crate::link::TcpChannel)) {}
}

struct Row {
    new: fn() -> Box<dyn Mover>,
    /// Whether it runs this kind of path, given whether a GPU of ours makes the copy.
    runs: fn(PathKind, bool) -> bool,
    takes: fn(&Frame) -> bool,
}

const TABLE: [Row; 6] = {
    use PathKind::{CudaIpc, GpuStaged, InProcess, Mapped, ProcessVm, Rdma, RdmaStaged, Staged, Tcp};
    [
        Row {
            new: || Box::new(cpu::CpuMover::default()),
            runs: |kind, on_gpu| !on_gpu && matches!(kind, InProcess | Mapped | ProcessVm),
            takes: |_| false,
        },
        Row {
            new: || Box::new(gpu::GpuMover::default()),
            runs: |kind, on_gpu| on_gpu && matches!(kind, InProcess | Mapped | CudaIpc),
            takes: |_| false,
        },
        Row {
            new: || Box::new(staged::StagedMover::<staged::HostSlots>::default()),
            runs: |kind, _| matches!(kind, Staged | RdmaStaged),
            takes: |frame| {
                matches!(frame, Frame::SlotFilled { .. } | Frame::SlotFree { .. } | Frame::Slots { .. })
            },
        },
        Row {
            new: || Box::new(staged::StagedMover::<staged::GpuSlots>::default()),
            runs: |kind, on_gpu| on_gpu && kind == GpuStaged,
            takes: |frame| matches!(frame, Frame::GpuSlotFilled { .. } | Frame::GpuSlotFree { .. }),
        },
        Row {
            new: || Box::new(tcp::TcpMover::default()),
            runs: |kind, _| kind == Tcp,
            takes: |frame| matches!(frame, Frame::LaneClosed { .. }),
        },
        Row {
            new: || Box::new(rdma::RdmaMover::default()),
            runs: |kind, _| kind == Rdma,
            takes: |frame| matches!(frame, Frame::Rdma(_) | Frame::Windows { .. }),
        },
    ]
};

fn row_for(kind: PathKind, on_gpu: bool) -> Option<usize> {
    TABLE.iter().position(|row| (row.runs)(kind, on_gpu))
}

/// A mover's row in the table.
#[derive(Clone, Copy)]
pub(crate) struct MoverId(usize);

/// One of each mover.
pub(crate) struct Movers {
    all: [Box<dyn Mover>; TABLE.len()],
    /// A bit for each mover that has ever had a job. The others need not be asked whether they have work.
    used: u32,
}

impl Movers {
    pub(crate) fn new() -> Self {
        Self { all: TABLE.map(|row| (row.new)()), used: 0 }
    }

    /// Starts a job on the mover that runs it.
    pub(crate) fn start(&mut self, job: Job<'_>, cx: &mut Cx) -> Result<MoverId, JobError> {
        let on_gpu = job.leg.copying_gpu(job.kind).is_some();
        let Some(index) = row_for(job.kind, on_gpu) else {
            return Err(JobError::refused(format_args!("{:?} does not apply to this memory", job.kind)));
        };
        self.used |= 1 << index;
        self.all[index].start(job, cx)?;
        Ok(MoverId(index))
    }

    pub(crate) fn get(&mut self, id: MoverId) -> &mut dyn Mover {
        &mut *self.all[id.0]
    }

    /// The mover that an event or frame about this kind of path is for. Where two run it, that is the one for GPUs.
    pub(crate) fn of_kind(&mut self, kind: PathKind) -> &mut dyn Mover {
        let index = row_for(kind, true).or_else(|| row_for(kind, false));
        &mut *self.all[index.expect("every kind of path has a row in the table")]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &dyn Mover> {
        self.all.iter().map(|mover| &**mover)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Box<dyn Mover>> {
        self.all.iter_mut()
    }

    pub(crate) fn handle_frame(&mut self, peer: PeerIndex, frame: Frame, cx: &mut Cx) -> Result<()> {
        match TABLE.iter().position(|row| (row.takes)(&frame)) {
            Some(index) => self.all[index].handle_frame(peer, frame, cx),
            None => Err(Error::protocol("no mover takes one of its frames")),
        }
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.used != 0 && (0..TABLE.len()).any(|index| self.is_runnable(index))
    }

    fn is_runnable(&self, index: usize) -> bool {
        self.used & 1 << index != 0 && self.all[index].has_work()
    }

    pub(crate) fn poll_peer(&mut self, peer: PeerIndex, cx: &mut Cx) -> bool {
        self.all.iter_mut().fold(false, |busy, mover| busy | mover.poll_peer(peer, cx))
    }

    pub(crate) fn poll(&mut self, cx: &mut Cx) {
        for index in 0..TABLE.len() {
            if self.is_runnable(index) {
                self.all[index].poll(cx);
            }
        }
    }
}

#[cfg(test)]
mod fixture;
#[cfg(test)]
mod suite;

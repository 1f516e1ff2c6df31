//! What a worker's modules report to the engine.
//!
//! A module never calls one in a higher layer. It pushes an [`Event`], which the engine dispatches before the worker is
//! unlocked. A module also says here when it wants to run again, and starts its blocking calls from here.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::peer_id::{ByteStreamId, PeerId, PeerIndex};
use crate::protocol::frame::{JobError, Target};
use crate::protocol::sealed::RegionId;
use crate::protocol::select::PathKind;
use crate::requests::{Report, RequestKey};
use crate::sys::blocking::{BlockingThread, MayBlock};
use crate::sys::poll::Flag;

/// The time between two sweeps, while any module asks for them.
pub(crate) const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) type JobId = u64;
pub(crate) type TransferId = u64;

pub(crate) enum Event {
    /// The connection has its link.
    Connected(PeerIndex),
    /// The connection has begun to close, so everything on it must stop.
    Closing(PeerIndex),
    /// Nothing more will be read from a connection that is closing.
    InputEnded(PeerIndex),
    /// Something that a closing connection waits for may be over. A stale one is harmless.
    CloseMayAdvance(PeerIndex),
    /// A mover cannot go on with this connection.
    PathFailed(PeerIndex, PathFailure),
    /// The TCP mover could use this many lanes on the connection.
    LanesWanted(PeerIndex, usize),
    /// The memory of a link has been made for the caller that has waited longest for its answer.
    LinkMemoryCreated,
    /// The blocking call that a connection waited for after its handshake is over.
    LinkPrepared(PeerId),
    /// The link of a removed connection has been freed, so the requests to close it may finish.
    LinkFreed(PeerId),

    /// A request that waited for its frame to enter the link has finished.
    Sent(RequestKey, Result<Report>),
    Mappings(MappingEvent),
    /// The mapping thread has mapped, or failed to map, a shared buffer of this peer's.
    SegmentMapped(PeerId),
    /// The stream, kernel or table that the copy queue of this context lacked has been fetched.
    QueueSupplied {
        context: u64,
    },
    /// A copy on a GPU is over.
    Launched(Launcher, Result<()>),
    /// The application's work on a stream is over.
    StreamPassed(Dependent, Result<()>),

    /// A blocking call or an import has finished, which the mover of this kind of path started under this token.
    MoverUnblocked(PathKind, u64),
    /// A copy thread has finished the task that the mover of this kind of path started under this token.
    TaskDone(PathKind, u64, Result<(), JobError>),
    /// The GPU thread has fetched the handles by which the peer maps this job's buffers.
    HandlesFetched(JobId),
    /// A mover touches nothing of this job any more.
    JobDone(JobId, Result<(), JobError>),
    TransferDone(TransferOwner, TransferOutcome),
    /// A copy that a peer asked for is over, so these buffers of ours need no longer be held for it.
    CopyServed(PeerIndex, Vec<Target>),
    /// The data of a get or put has landed, so its notification may go. The request finishes when that has.
    Landed {
        peer: PeerIndex,
        request: RequestKey,
        report: Report,
        notification: Vec<u8>,
    },
    /// A batch of gathered puts has finished, so the next may start.
    GatheredPutsDone(PeerIndex),
    /// The gets, puts and atomics ahead of this flush have finished.
    OperationsFlushed(PeerIndex, RequestKey),
    /// No NIC can reach these buffers any more.
    Deregistered(Deregistered),
    /// The GPU thread has updated the word of this atomic.
    AtomicApplied(u64),
    /// The GPU thread has copied this operation's block ids to the host.
    IdsFetched(u64),
    /// The GPU thread has copied the payload of this offer to the host. The connection is not removed before that.
    OfferDownloaded(PeerIndex, u64),
    /// A step of a checksum job has finished. `thread` is the index of the checksum thread that ran it, if one did.
    SumAdvanced {
        job: u64,
        thread: Option<usize>,
    },
    /// The import or the blocking call that this prepared batch waited for is over.
    PreparedUnblocked(u64),
    /// No launch of this prepared batch touches its memory any more.
    PreparedStopped(u64),

    /// A call on a blocking thread panicked.
    Panicked,
}

pub(crate) enum PathFailure {
    /// The path cannot be set up, and no other is allowed.
    Unavailable(Error),
    /// The peer broke the protocol.
    Violation(Error),
    /// A socket for bulk data has ended. The link may know better why.
    SocketLost(Error),
    /// An RDMA operation failed, and nobody knows what of it has landed or still may.
    RdmaBroke(Error),
}

/// A blocking call of `Mappings` is over.
pub(crate) enum MappingEvent {
    /// The extents of this import that take no descriptor have been mapped.
    Opened { import: u64 },
    /// The extent whose descriptor answered this `AskDescriptor` has been mapped.
    OpenedByDescriptor { peer: PeerId, question: u64 },
    /// The oldest descriptor that the peer asked for has been made.
    DescriptorMade(PeerId),
    /// The memory of a region that the peer revoked has been unmapped.
    RegionUnmapped(PeerId, RegionId),
    /// The shared buffers of a region that the peer revoked have been unmapped.
    SegmentsUnmapped(PeerId, RegionId),
    /// All of a closing peer's memory has been unmapped.
    PeerUnmapped(PeerId),
}

/// The module that queued a copy on a GPU, with a token of its choice.
#[derive(Clone, Copy)]
pub(crate) enum Launcher {
    Mover(PathKind, u64),
    ShortFetch(usize),
    Upload(usize),
    Sum(u64),
}

/// What waits for the application's work on a stream.
#[derive(Clone, Copy)]
pub(crate) enum Dependent {
    Operation(u64),
    Signal(u64),
    Send { to: PeerId, offer: u64 },
    Receive { request: RequestKey, dependency: u64 },
    Read { from: ByteStreamId, number: u64 },
}

/// The module that started a transfer, and what it needs to know when the transfer has finished.
#[derive(Clone, Copy)]
pub(crate) enum TransferOwner {
    /// A get or a put.
    Operation(u64),
    /// The payload of a message, on its way into a receive. `offer` is `None` if it came inline.
    Receive { request: RequestKey, report: Report, offer: Option<u64> },
    /// Bytes of a peer's byte stream. If `is_aside`, they are an unread write that is being buffered in our memory.
    /// Otherwise they are moving into a read. `number` is that of the write, or of the move.
    ByteStream { from: ByteStreamId, number: u64, is_aside: bool },
}

pub(crate) struct TransferOutcome {
    /// The slowest kind of path that it took, or `None` if nothing came from or went to the peer.
    pub(crate) result: Result<Option<PathKind>>,
    /// The peer was shown our buffers so that it could map them.
    pub(crate) peer_may_have_mapped: bool,
    /// Some of the bytes passed through staging memory or a socket.
    pub(crate) was_copied_twice: bool,
    /// It failed only because its ids are on a GPU, and its route needs them on the host.
    pub(crate) needs_ids_on_host: bool,
}

impl TransferOutcome {
    /// An outcome with this result, and every flag false.
    pub(crate) fn of(result: Result<Option<PathKind>>) -> Self {
        Self { result, peer_may_have_mapped: false, was_copied_twice: false, needs_ids_on_host: false }
    }
}

/// The region or offer whose buffers have been deregistered from the NICs.
#[derive(Clone, Copy)]
pub(crate) enum Deregistered {
    Region(RegionId),
    Offer(PeerId, u64),
}

/// What a descriptor in the service thread's poller belongs to. A stale token is harmless: its reader finds nothing.
#[derive(Clone, Copy)]
pub(crate) enum Token {
    /// The flag with which other threads wake the service thread.
    Alarm,
    /// The listeners, and the sockets whose handshake is not over.
    Acceptor,
    /// The poller of the TCP sockets and NICs.
    Network,
    Peer(PeerIndex),
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        match token {
            Token::Alarm => 0,
            Token::Acceptor => 1,
            Token::Network => 2,
            Token::Peer(peer) => 3 + peer as u64,
        }
    }
}

impl From<u64> for Token {
    fn from(token: u64) -> Self {
        match token {
            0 => Self::Alarm,
            1 => Self::Acceptor,
            2 => Self::Network,
            _ => Self::Peer(token as PeerIndex - 3),
        }
    }
}

/// When a module wants to run again without being prompted by a descriptor.
#[derive(Clone, Copy)]
pub(crate) enum Wakeup {
    /// At once: there may be work that no doorbell will announce.
    Poll = 1,
    /// Within a millisecond, to try again what could not be done.
    Retry = 2,
    /// At the next sweep, a fraction of a second away.
    Sweep = 4,
}

/// The result of a blocking call, which is there once the call's event has come.
pub(crate) struct Pending<T>(Arc<Mutex<Option<T>>>);

impl<T> Pending<T> {
    pub(crate) fn take(&self) -> Option<T> {
        self.0.lock().take()
    }

    /// Whether `take` would give the result.
    pub(crate) fn is_ready(&self) -> bool {
        self.0.lock().is_some()
    }
}

/// Where blocking threads leave their events.
struct Inbox {
    events: Mutex<Vec<Event>>,
    has_events: AtomicBool,
    alarm: Arc<Flag>,
}

pub(crate) struct Events {
    queue: VecDeque<Event>,
    /// A bit for each `Wakeup` that is wanted.
    wakeups: u8,
    /// A sweep is already due at some time, so that asking for another need not wake anybody.
    is_sweep_scheduled: bool,
    /// Blocking calls whose events have not been queued yet.
    blocking_calls: usize,
    inbox: Arc<Inbox>,
}

impl Events {
    /// `alarm` wakes the service thread.
    pub(crate) fn new(alarm: Arc<Flag>) -> Self {
        let inbox = Arc::new(Inbox { events: Mutex::default(), has_events: AtomicBool::new(false), alarm });
        Self { queue: VecDeque::new(), wakeups: 0, is_sweep_scheduled: false, blocking_calls: 0, inbox }
    }

    pub(crate) fn push(&mut self, event: Event) {
        self.queue.push_back(event);
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Event> {
        self.queue.pop_front()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[inline]
    pub(crate) fn request(&mut self, wakeup: Wakeup) {
        if !(matches!(wakeup, Wakeup::Sweep) && self.is_sweep_scheduled) {
            self.wakeups |= wakeup as u8;
        }
    }

    pub(crate) fn is_requested(&self, wakeup: Wakeup) -> bool {
        self.wakeups & wakeup as u8 != 0
    }

    #[inline]
    pub(crate) fn is_any_requested(&self) -> bool {
        self.wakeups != 0
    }

    /// Returns whether it had been requested.
    pub(crate) fn take_request(&mut self, wakeup: Wakeup) -> bool {
        let was_requested = self.is_requested(wakeup);
        self.wakeups &= !(wakeup as u8);
        was_requested
    }

    pub(crate) fn set_sweep_scheduled(&mut self, is_scheduled: bool) {
        self.is_sweep_scheduled = is_scheduled;
    }

    /// Makes a call on a blocking thread, and then reports `then`.
    pub(crate) fn run_blocking<T: Send + 'static>(
        &mut self,
        thread: &'static BlockingThread,
        then: Event,
        call: impl FnOnce(&MayBlock) -> T + Send + 'static,
    ) -> Pending<T> {
        self.blocking_calls += 1;
        let result = Arc::new(Mutex::new(None));
        let inbox = self.inbox.clone();
        let pending = Pending(result.clone());
        thread.run(move |may_block| {
            let outcome = catch_unwind(AssertUnwindSafe(move || {
                let value = call(may_block);
                *result.lock() = Some(value);
            }));
            inbox.events.lock().push(if outcome.is_ok() { then } else { Event::Panicked });
            inbox.has_events.store(true, Release);
            inbox.alarm.set();
        });
        pending
    }

    /// Reports `then` once a blocking thread has finished the calls that it has been given so far.
    pub(crate) fn push_after_queued_calls(&mut self, thread: &'static BlockingThread, then: Event) {
        self.run_blocking(thread, then, |_| ());
    }

    #[inline]
    pub(crate) fn has_blocking_calls(&self) -> bool {
        self.blocking_calls > 0
    }

    /// Queues the events of the blocking calls that are over, and returns whether there were any.
    pub(crate) fn collect_blocking_calls(&mut self) -> bool {
        if !self.inbox.has_events.load(Acquire) || !self.inbox.has_events.swap(false, Acquire) {
            return false;
        }
        let mut events = self.inbox.events.lock();
        self.blocking_calls -= events.len();
        self.queue.extend(events.drain(..));
        true
    }
}

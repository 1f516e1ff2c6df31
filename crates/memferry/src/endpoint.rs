//! One worker's connection to another.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crate::batch::Plan;
use crate::buffer::read_only;
use crate::engine::{Core, Heading, Peer, Started};
use crate::error::Result;
use crate::memory::Local;
use crate::protocol::frame::MAX_ATTACHMENT;
use crate::protocol::sealed::{Key, WorkerId};
use crate::protocol::shape::Direction;
use crate::{Batch, Buffer, Error, ErrorKind, Memory, RemoteRegion, Request, View};

struct Inner {
    core: Arc<Core>,
    peer: Peer,
    serial: u64,
    worker: WorkerId,
    /// Set before the engine lets go of `peer`, which it may then use for another connection.
    ended: OnceLock<Error>,
}

/// A connection to a worker. Clones are cheap and compare equal.
///
/// The connection lasts until either side [closes](Self::close) it, drops its worker or dies. After that
/// every request on it fails with the same error, and connecting again gives a different endpoint.
#[derive(Clone)]
pub struct Endpoint(Arc<Inner>);

impl Endpoint {
    /// Sends a tagged message. Messages from one sender match receives in the order they were sent.
    ///
    /// A small one from host memory finishes once it is on its way; any other once it has been received. Do
    /// not rely on the former: two peers that both wait for a send before they receive can deadlock.
    #[inline]
    pub fn send<B: Buffer>(&self, buffer: B, tag: u64) -> Request<B> {
        self.send_as(buffer, tag, Ok(Heading::Plain))
    }

    /// Like [`send`](Self::send), but finishes only after a receive has matched the message.
    pub fn send_sync<B: Buffer>(&self, buffer: B, tag: u64) -> Request<B> {
        self.send_as(buffer, tag, Ok(Heading::Synchronous))
    }

    /// Sends a message to the peer's [handler](crate::Worker::set_handler) for `id`. The header, of at most
    /// 1 MiB, is copied.
    pub fn send_active<B: Buffer>(&self, payload: B, id: u64, header: &[u8]) -> Request<B> {
        self.send_as(payload, id, attachment("header", header).map(Heading::Active))
    }

    #[inline]
    fn send_as<B: Buffer>(&self, buffer: B, tag: u64, heading: Result<Heading>) -> Request<B> {
        let started = heading.and_then(|heading| self.start_send(buffer.memory(), tag, heading));
        Request::new(self.core(), started, buffer)
    }

    fn start_send(&self, memory: Memory, tag: u64, heading: Heading) -> Result<Started> {
        let local = Local::inspect(memory)?;
        self.core().lock().send(self, local, tag, heading)
    }

    /// Opens one of the peer's regions by its [key](crate::Region::key). This never blocks: a damaged key
    /// fails here, a stale one fails the requests that use it.
    pub fn open(&self, key: &[u8]) -> Result<RemoteRegion> {
        let key = Key::unseal(key)?;
        if key.worker != self.0.worker {
            let message =
                "the key is for another worker's region; if the peer restarted, ask it for a new key";
            return Err(Error::new(ErrorKind::InvalidKey, message));
        }
        self.core().lock().open_region(self, key.region)?;
        Ok(RemoteRegion::new(self.clone(), key))
    }

    /// Copies the batch from the peer's regions into ours. Then, only if all of it has landed, it gives the
    /// peer the notification, of at most 1 MiB.
    ///
    /// The peer's application takes no part. Gets and puts are unordered unless a [fence](Self::fence)
    /// parts them, and are not ordered against either side's CUDA streams.
    pub fn get(&self, batch: &Batch, notify: Option<&[u8]>) -> Request {
        Request::new(self.core(), self.transfer(Direction::Get, batch.plan(), None, notify), ())
    }

    /// Copies the batch from our regions into the peer's, and is otherwise like [`get`](Self::get). It
    /// finishes when the data has landed.
    pub fn put(&self, batch: &Batch, notify: Option<&[u8]>) -> Request {
        Request::new(self.core(), self.transfer(Direction::Put, batch.plan(), None, notify), ())
    }

    /// A [get](Self::get) that fills one buffer, which need not be registered.
    pub fn get_into<'a, B: Buffer>(
        &self,
        mut buffer: B,
        from: impl Into<View<'a, RemoteRegion>>,
        notify: Option<&[u8]>,
    ) -> Request<B> {
        let memory = buffer.memory_mut().ok_or_else(read_only);
        let started =
            memory.and_then(|memory| self.transfer_one(Direction::Get, memory, from.into(), notify));
        Request::new(self.core(), started, buffer)
    }

    /// A [put](Self::put) of one buffer, which need not be registered.
    pub fn put_from<'a, B: Buffer>(
        &self,
        buffer: B,
        to: impl Into<View<'a, RemoteRegion>>,
        notify: Option<&[u8]>,
    ) -> Request<B> {
        Request::new(
            self.core(),
            self.transfer_one(Direction::Put, buffer.memory(), to.into(), notify),
            buffer,
        )
    }

    fn transfer_one(
        &self,
        direction: Direction,
        memory: Memory,
        remote: View<'_, RemoteRegion>,
        notify: Option<&[u8]>,
    ) -> Result<Started> {
        let local = Local::inspect(memory)?.into_shared();
        self.transfer(direction, Batch::single(memory.length, remote).plan(), Some(local), notify)
    }

    fn transfer(
        &self,
        direction: Direction,
        plan: Result<&Arc<Plan>>,
        buffer: Option<Arc<Local>>,
        notify: Option<&[u8]>,
    ) -> Result<Started> {
        let (plan, notify) = (plan?, notify.map(|bytes| attachment("notification", bytes)).transpose()?);
        if plan.peer.is_some_and(|peer| peer != self.serial()) {
            self.live_peer()?;
            return Err(Error::invalid("the remote region was opened on another endpoint"));
        }
        self.core().lock().submit(self, direction, plan.clone(), buffer, notify)
    }

    /// Gives the peer a [notification](crate::Worker::notifications) of at most 1 MiB. It does not wait for
    /// earlier gets and puts unless a [fence](Self::fence) follows them.
    pub fn notify(&self, bytes: &[u8]) -> Request {
        self.put(&Batch::new(), Some(bytes))
    }

    /// Makes later gets, puts and notifications start only after the earlier ones have finished, whether or
    /// not they succeeded.
    pub fn fence(&self) {
        self.core().lock().fence(self);
    }

    /// Finishes when the connection is made, all earlier gets, puts and notifications have finished, and all
    /// earlier messages are on their way. Their own requests tell whether they succeeded.
    pub fn flush(&self) -> Request {
        let started = self.core().lock().flush(self);
        Request::new(self.core(), started, ())
    }

    /// Ends the connection for both sides. Pending requests fail with [`ErrorKind::Closed`]; messages and
    /// notifications whose requests had finished are still delivered. The request finishes when the peer
    /// has let go of all our memory, or died.
    pub fn close(&self) -> Request {
        let started = self.core().lock().close(self);
        Request::new(self.core(), Ok(started), ())
    }

    pub(crate) fn new(core: Arc<Core>, peer: Peer, worker: WorkerId) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        Self(Arc::new(Inner { core, peer, serial, worker, ended: OnceLock::new() }))
    }

    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.0.core
    }

    /// Unique in the process.
    pub(crate) fn serial(&self) -> u64 {
        self.0.serial
    }

    pub(crate) fn worker(&self) -> WorkerId {
        self.0.worker
    }

    /// The engine's slot for the connection. It may hold another by now.
    pub(crate) fn slot(&self) -> Peer {
        self.0.peer
    }

    /// The connection, unless it has begun to end. The answer holds while the engine is locked.
    #[inline]
    pub(crate) fn live_peer(&self) -> Result<Peer> {
        self.0.ended.get().map_or(Ok(self.0.peer), |error| Err(error.clone()))
    }

    pub(crate) fn mark_ended(&self, error: Error) {
        let _ = self.0.ended.set(error);
    }
}

fn attachment(what: &str, bytes: &[u8]) -> Result<Vec<u8>> {
    if bytes.len() > MAX_ATTACHMENT {
        let length = bytes.len();
        return Err(Error::invalid(format!(
            "the {what} has {length} bytes, and the limit is {MAX_ATTACHMENT}"
        )));
    }
    Ok(bytes.to_vec())
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        self.serial() == other.serial()
    }
}

impl Eq for Endpoint {}

impl Hash for Endpoint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.serial().hash(state);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({:08x})", self.0.worker as u32)
    }
}

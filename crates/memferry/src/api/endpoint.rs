//! One worker's connection to another.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::{inspect, stream};
use crate::error::Result;
use crate::link::{MAX_IN_ONE_LINE, MAX_TAGGED};
use crate::memory::{Local, read_only};
use crate::messaging::{MessageKind, NewMessage};
use crate::peer_id::{ByteStreamId, PeerId};
use crate::protocol::frame::MAX_ATTACHMENT;
use crate::protocol::sealed::{self, Key};
use crate::protocol::shape::Direction;
use crate::protocol::update::Update;
use crate::requests::{Report, RequestKey, Started};
use crate::rma::{Action, NewOperation, Options, Plan};
use crate::runtime::Runtime;
use crate::sys::blocking::MayBlock;
use crate::{
    Atomic, Batch, Buffer, Counters, CudaStream, Done, Error, Fetched, GpuBatch, Memory, Metrics, Path,
    PeerInfo, PreparedBatch, RemoteRegion, Request, Transfer, View, Word,
};

/// A connection to a worker. Clones are cheap and compare equal.
///
/// The connection lasts until either side [closes](Self::close) it, drops its worker or dies. After that
/// every request on it fails with the same error, and connecting again gives a different endpoint.
#[derive(Clone)]
pub struct Endpoint {
    runtime: ManuallyDrop<Arc<Runtime>>,
    id: PeerId,
    after: Option<CudaStream>,
    /// The value of an `i8`, widened to a word. Storing one byte would stall the wider loads that move a `Received`.
    priority: isize,
}

impl Endpoint {
    /// The same connection, on which each operation, fence and flush starts after the work that is queued on the stream
    /// at the time of the call. Neither the host nor the device blocks for that.
    ///
    /// Messages still match in the order they were sent. A message whose stream is slow delays no other operation.
    #[must_use]
    pub fn after(&self, stream: CudaStream) -> Self {
        Self { runtime: self.runtime.clone(), after: Some(stream), ..*self }
    }

    /// The same connection, on which gets, puts and sends have this priority instead of 0.
    ///
    /// Where transfers with one peer compete, the bytes of a higher priority move first. Between peers, a positive
    /// priority gets eight times the share of priority 0, and priority 0 eight times that of a negative one. Priorities
    /// change neither the order in which messages match nor the effect of a [fence](Self::fence).
    #[must_use]
    pub fn with_priority(&self, priority: i8) -> Self {
        Self { runtime: self.runtime.clone(), priority: priority.into(), ..*self }
    }

    /// Sends a tagged message. Messages from one sender match receives in the order they were sent.
    ///
    /// A small message from host memory finishes as soon as it is on its way, unless the peer already holds its
    /// `receive_budget` of unreceived messages. Any other finishes once it has been received, so two peers that both
    /// wait for a send before they receive can deadlock. Within the setting `gpu_eager_limit`, which is 0 by default, a
    /// message from GPU memory needs no receive either.
    #[inline(always)]
    pub fn send<B: Buffer>(&self, buffer: B, tag: u64) -> Request<Done<B>> {
        let memory @ Memory { length, .. } = buffer.memory();
        // SAFETY: we hold the buffer.
        if let Some(path) = unsafe { self.try_send_inline(memory, tag) } {
            return Request::finished(Done::untimed(buffer, length, path));
        }
        match self.start_send(memory, tag) {
            Ok(Started::Finished(Report { path, .. })) => {
                Request::finished(Done::untimed(buffer, length, path))
            }
            Ok(Started::Pending(key)) => Request::on(self, Ok(key), buffer),
            Err(error) => Request::on(self, Err(error), buffer),
        }
    }

    /// The fast path of [`send`](Self::send), which finishes within the call. It is for libucp, and may change in any
    /// release.
    ///
    /// # Safety
    ///
    /// The memory must be readable.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn try_send_inline(&self, memory: Memory, tag: u64) -> Option<Path> {
        if !Local::is_plainly_host(memory) {
            return None;
        }
        // SAFETY: the caller vouches for the memory, and it is on the host.
        unsafe { self.try_send(tag, memory.address, memory.length) }
    }

    /// Sends a small message inline, without a request, or returns `None` if it must take the general path. The
    /// arguments are scalars because copying a struct would cost as much as the message.
    ///
    /// # Safety
    ///
    /// The bytes must be readable by the processor.
    #[inline(always)]
    unsafe fn try_send(&self, tag: u64, address: u64, length: u64) -> Option<Path> {
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            if length <= MAX_IN_ONE_LINE {
                self.try_send_up_to::<MAX_IN_ONE_LINE>(tag, address, length)
            } else {
                self.try_send_up_to::<MAX_TAGGED>(tag, address, length)
            }
        }
    }

    /// `try_send`, compiled for messages of up to `LIMIT` bytes. Those that fit one cache line of the ring need none of its
    /// arithmetic for longer records.
    ///
    /// # Safety
    ///
    /// As for `try_send`.
    #[inline(never)]
    unsafe fn try_send_up_to<const LIMIT: u64>(&self, tag: u64, address: u64, length: u64) -> Option<Path> {
        if length > LIMIT || self.after.is_some() {
            return None;
        }
        let mut guard = self.runtime.lock().ok()?;
        let engine = &mut *guard;
        // SAFETY: the caller vouches for the bytes.
        let path = unsafe { engine.messaging.try_send(self.id, tag, address, length, &mut engine.cx) };
        guard.unlock_after_small_message();
        path
    }

    fn start_send(&self, memory: Memory, tag: u64) -> Result<Started> {
        let local = inspect(memory)?;
        if !local.is_on_gpu()
            // SAFETY: we hold the buffer, and it is on the host.
            && let Some(path) = unsafe { self.try_send(tag, local.address, local.length) }
        {
            return Ok(Started::Finished(Report::moved(local.length, path)));
        }
        self.post(local, tag, MessageKind::Plain).map(Started::Pending)
    }

    fn post(&self, mut local: Local, tag: u64, kind: MessageKind) -> Result<RequestKey> {
        if local.is_on_gpu() && self.goes_through_host(local.length, &kind) {
            // SAFETY: the caller holds the buffer.
            local = Local::owning(unsafe { local.to_vec(&MayBlock::OUTSIDE_LOCK) }?);
        }
        local.fetch_handles(&MayBlock::OUTSIDE_LOCK);
        let after = stream::event_after(self.after)?;
        self.runtime
            .lock()?
            .send(self.id, NewMessage { local, tag, kind, after, priority: self.priority as i8 })
    }

    /// Whether a message from GPU memory is copied to the host within its call, so that it can go inline.
    ///
    /// On shared memory, a short tagged message is an eager offer instead. A receive that is posted in time then gets it from GPU
    /// to GPU, and a stream of those is several times as fast.
    fn goes_through_host(&self, length: u64, kind: &MessageKind) -> bool {
        if length >= self.runtime.gpu_rendezvous_threshold || self.after.is_some() {
            return false;
        }
        match kind {
            MessageKind::Plain | MessageKind::Eager { .. } => {
                !self.runtime.with(|engine| engine.cx.links.is_on_shared_memory(self.id))
            }
            MessageKind::Synchronous => false,
            MessageKind::Active { .. } | MessageKind::Bytes => true,
        }
    }

    /// Like [`send`](Self::send), but a message from host memory that is shorter than `limit` or the
    /// `rendezvous_threshold` finishes without a receive. It waits while half of the peer's `receive_budget` is in use.
    /// This is for libucp, and may change in any release.
    #[doc(hidden)]
    pub fn send_eager<B: Buffer>(&self, buffer: B, tag: u64, limit: usize) -> Request<Done<B>> {
        self.send_as(buffer, tag, Ok(MessageKind::Eager { limit: limit as u64 }))
    }

    /// Like [`send`](Self::send), but finishes only after a receive has matched the message.
    pub fn send_sync<B: Buffer>(&self, buffer: B, tag: u64) -> Request<Done<B>> {
        self.send_as(buffer, tag, Ok(MessageKind::Synchronous))
    }

    /// Sends a message to the peer's [handler](crate::Worker::set_handler) for `id`. The header, of at most 1 MiB, is
    /// copied. The request stays pending while the peer holds its `receive_budget` of unhandled active messages.
    pub fn send_active<B: Buffer>(&self, payload: B, id: u64, header: &[u8]) -> Request<Done<B>> {
        self.send_active_as(payload, id, header, false)
    }

    /// Like [`send_active`](Self::send_active). If `is_synchronous`, the message never goes inline, and so finishes only
    /// once the handler has received or dropped it. It is for libucp, and may change in any release.
    #[doc(hidden)]
    pub fn send_active_as<B: Buffer>(
        &self,
        payload: B,
        id: u64,
        header: &[u8],
        is_synchronous: bool,
    ) -> Request<Done<B>> {
        let kind = attachment("header", header).map(|header| MessageKind::Active { header, is_synchronous });
        self.send_as(payload, id, kind)
    }

    /// Appends to the connection's byte stream, which keeps the order of bytes and no boundaries between writes.
    ///
    /// A write from host memory finishes without waiting for a read, while the peer holds less than 256 MiB unread.
    /// One from GPU memory finishes once it has been read, unless it is within the setting `gpu_eager_limit`.
    pub fn write<B: Buffer>(&self, buffer: B) -> Request<Done<B>> {
        self.write_on(0, buffer)
    }

    /// Reads the next bytes of the peer's [writes](Self::write): as many as have arrived and fit, and at least one.
    /// Reads are served in order. Once the connection has ended and all that arrived has been read, reads fail.
    pub fn read<B: Buffer>(&self, buffer: B) -> Request<Done<B>> {
        self.read_items(buffer, 1)
    }

    /// A [read](Self::read) that fills the whole buffer.
    pub fn read_exact<B: Buffer>(&self, buffer: B) -> Request<Done<B>> {
        let length = buffer.memory().length;
        self.read_items(buffer, length.max(1))
    }

    /// A [read](Self::read) that takes whole items of `size` bytes, and at least one.
    pub fn read_items<B: Buffer>(&self, buffer: B, size: u64) -> Request<Done<B>> {
        self.read_items_on(0, buffer, size)
    }

    /// [`write`](Self::write) on one of many byte streams. The public calls use number 0. It is for libucp, and may
    /// change in any release.
    #[doc(hidden)]
    pub fn write_on<B: Buffer>(&self, number: u32, buffer: B) -> Request<Done<B>> {
        self.send_as(buffer, number.into(), Ok(MessageKind::Bytes))
    }

    /// [`read_items`](Self::read_items) on the byte stream with this number. It is for libucp, and may change in any release.
    #[doc(hidden)]
    pub fn read_items_on<B: Buffer>(&self, number: u32, mut buffer: B, size: u64) -> Request<Done<B>> {
        let started = buffer.memory_mut().ok_or_else(read_only).and_then(inspect).and_then(|local| {
            if size == 0 || !local.length.is_multiple_of(size) {
                let length = local.length;
                return Err(Error::invalid(format!(
                    "items of {size} bytes do not divide a buffer of {length}"
                )));
            }
            let after = stream::event_after(self.after)?;
            self.runtime.lock()?.read(ByteStreamId { sender: self.id, number }, local, size, after)
        });
        Request::on(self, started, buffer)
    }

    /// How many bytes are left of the peer's oldest unread write, or 0 if there is none or a read is pending. It makes
    /// no [progress](crate::Worker::progress).
    pub fn readable(&self) -> u64 {
        self.readable_on(0)
    }

    /// [`readable`](Self::readable) for the byte stream with this number. It is for libucp, and may change in any release.
    #[doc(hidden)]
    pub fn readable_on(&self, number: u32) -> u64 {
        self.runtime.with(|engine| engine.messaging.readable(ByteStreamId { sender: self.id, number }))
    }

    /// Whether any of the byte streams is [readable](Self::readable_on). It is for libucp, and may change in any release.
    #[doc(hidden)]
    pub fn has_unread_bytes(&self) -> bool {
        self.runtime.with(|engine| engine.messaging.has_unread_bytes(self.id))
    }

    fn send_as<B: Buffer>(&self, buffer: B, tag: u64, kind: Result<MessageKind>) -> Request<Done<B>> {
        let started = inspect(buffer.memory()).and_then(|local| self.post(local, tag, kind?));
        Request::on(self, started, buffer)
    }

    /// Opens one of the peer's regions by its [key](crate::Region::key), as bytes or text. This never blocks: a
    /// damaged key fails here, a stale one fails the requests that use it.
    pub fn open(&self, key: &[u8]) -> Result<RemoteRegion> {
        let key = sealed::from_either_form(key);
        let has_strides = Key::has_strides(&key);
        let key = Key::unseal(&key)?;
        self.runtime.lock()?.open_region(self.id, &key)?;
        Ok(RemoteRegion::new(self.clone(), key, has_strides))
    }

    /// Copies the batch from the peer's regions into ours. If all of it lands, the peer then gets the notification, of
    /// at most 1 MiB.
    ///
    /// The peer's application takes no part. Gets and puts are unordered unless a [fence](Self::fence) separates them.
    /// They can start [after](Self::after) one of our CUDA streams, and follow the peer's by a [signal](Transfer).
    pub fn get(&self, batch: &Batch, notify: Option<&[u8]>) -> Request {
        self.transfer().get(batch, notify)
    }

    /// Copies the batch from our regions into the peer's, and is otherwise like [`get`](Self::get). It
    /// finishes when the data has landed.
    pub fn put(&self, batch: &Batch, notify: Option<&[u8]>) -> Request {
        self.transfer().put(batch, notify)
    }

    /// Begins a get or put that has signals or checksums.
    pub fn transfer(&self) -> Transfer<'_> {
        Transfer::new(self)
    }

    /// Maps the peer's memory for a get that runs on the application's stream, and that a CUDA graph can capture. The
    /// request's buffer is the prepared batch.
    ///
    /// The peer's side must be GPU memory that we can map, and ours pinned memory or that of the ids' context. For any
    /// other path, and for a get through a [lease](crate::Lease), the request fails and says why.
    pub fn prepare_get(&self, batch: &GpuBatch) -> Request<Done<PreparedBatch>> {
        PreparedBatch::prepare(&self.runtime, Ok(self.clone()), Direction::Get, batch)
    }

    /// Like [`prepare_get`](Self::prepare_get), for a put.
    pub fn prepare_put(&self, batch: &GpuBatch) -> Request<Done<PreparedBatch>> {
        PreparedBatch::prepare(&self.runtime, Ok(self.clone()), Direction::Put, batch)
    }

    /// The paths that a get of the batch would try first, or a put if `is_put`. It is `None` until the peer has described
    /// its regions. It is for the Python package, and may change in any release.
    #[doc(hidden)]
    pub fn preview(&self, batch: &Batch, is_put: bool) -> Result<Option<Vec<Path>>> {
        let (plan, direction) = (batch.plan()?, if is_put { Direction::Put } else { Direction::Get });
        self.runtime.lock()?.preview(self.id, plan, direction)
    }

    /// A [get](Self::get) that fills one buffer, which need not be registered.
    #[inline(always)]
    pub fn get_into<'a, B: Buffer>(
        &self,
        mut buffer: B,
        from: impl Into<View<'a, RemoteRegion>>,
        notify: Option<&[u8]>,
    ) -> Request<Done<B>> {
        let from = from.into();
        if let Some(memory) = buffer.memory_mut().filter(|_| notify.is_none())
            // SAFETY: we hold the buffer, which may be written.
            && let Some(path) = unsafe { self.try_get(memory, from) }
        {
            return Request::finished(Done::untimed(buffer, memory.length, path));
        }
        self.transfer().get_into(buffer, from, notify)
    }

    /// A [put](Self::put) of one buffer, which need not be registered.
    #[inline(always)]
    pub fn put_from<'a, B: Buffer>(
        &self,
        buffer: B,
        to: impl Into<View<'a, RemoteRegion>>,
        notify: Option<&[u8]>,
    ) -> Request<Done<B>> {
        let (memory, to) = (buffer.memory(), to.into());
        if notify.is_none()
            // SAFETY: we hold the buffer.
            && let Some(path) = unsafe { self.try_land_put(memory, to) }
        {
            return Request::finished(Done::untimed(buffer, memory.length, path));
        }
        self.transfer().put_from(buffer, to, notify)
    }

    /// Updates the word at the start of the view, and returns its previous value. The key must allow reading and
    /// writing, and the word must be aligned to its size in its owner's memory. An atomic is ordered like a
    /// [put](Self::put).
    ///
    /// The update is atomic with respect to every other atomic on that word, from any peer. In host memory that
    /// includes the owner's own atomic instructions; in GPU memory it does not include the owner's kernels.
    #[inline(always)]
    pub fn atomic<'a, W: Word>(
        &self,
        at: impl Into<View<'a, RemoteRegion>>,
        atomic: Atomic<W>,
    ) -> Request<Fetched<W>> {
        let at = at.into();
        match self.try_atomic(at, atomic) {
            Some(fetched) => Request::finished(fetched),
            None => Request::on(self, self.start_atomic(atomic.update(), at), ()),
        }
    }

    #[inline(never)]
    fn start_atomic(&self, update: Update, at: View<'_, RemoteRegion>) -> Result<RequestKey> {
        let batch = Batch::single(update.width(), at);
        self.submit(Direction::Put, batch.plan()?, None, Action::Atomic(update), Options::default())
    }

    pub(super) fn submit(
        &self,
        direction: Direction,
        plan: &Arc<Plan>,
        buffer: Option<Arc<Local>>,
        action: Action,
        options: Options,
    ) -> Result<RequestKey> {
        let after = stream::event_after(self.after)?;
        self.runtime.lock()?.submit(NewOperation {
            endpoint: self.id,
            direction,
            plan: plan.clone(),
            buffer,
            action,
            options,
            after,
            priority: self.priority as i8,
        })
    }

    /// Gives the peer a [notification](crate::Worker::notifications) of at most 1 MiB. It does not wait for
    /// earlier gets and puts unless a [fence](Self::fence) follows them. It stays pending while the peer holds its
    /// `receive_budget` of notifications.
    pub fn notify(&self, bytes: &[u8]) -> Request {
        self.put(&Batch::new(), Some(bytes))
    }

    /// Makes later gets, puts, atomics and notifications start only after the earlier ones have finished, whether or
    /// not they succeeded. It fails only if the stream given to [`after`](Self::after) cannot be followed.
    pub fn fence(&self) -> Result<()> {
        if let after @ Some(_) = stream::event_after(self.after)? {
            // An empty put that waits for the stream puts the stream's work in front of the fence. Its error can be
            // ignored: if the peer has left, later requests report that.
            let started = self.runtime.lock()?.submit(NewOperation {
                endpoint: self.id,
                direction: Direction::Put,
                plan: Arc::default(),
                buffer: None,
                action: Action::Copy,
                options: Options::default(),
                after,
                priority: 0,
            });
            drop(Request::<Done>::new(&self.runtime, started, ()));
        }
        self.runtime.lock()?.fence(self.id);
        Ok(())
    }

    /// Finishes when the connection is made, all earlier gets, puts, atomics and notifications have finished, and all
    /// earlier messages have reached the peer's worker. Their own requests tell whether they succeeded.
    ///
    /// If a send or write is waiting to be received, because of its size or the peer's budget, only its envelope has
    /// reached the peer. Wait for its own request before you [close](Self::close).
    pub fn flush(&self) -> Request {
        // An empty put that waits for the stream makes the flush cover the stream's work.
        match self.after.map(|_| self.put(&Batch::new(), None)) {
            Some(put) if put.pending().is_none() => return put,
            put => drop(put),
        }
        let started = self.runtime.lock().and_then(|mut engine| engine.flush(self.id));
        Request::on(self, started, ())
    }

    /// Ends the connection for both sides. Pending requests fail with [`Closed`](crate::ErrorKind::Closed). Messages
    /// and notifications whose requests had finished are still delivered, but stream bytes that we have not read are
    /// dropped. The request finishes when the peer has released all our memory, or died.
    pub fn close(&self) -> Request {
        let started = self.runtime.lock().map(|mut engine| engine.close(self.id));
        Request::on(self, started, ())
    }

    /// What this connection has moved so far, for each path that it has used. The peer's own gets and puts are counted
    /// in [`Metrics::served`] instead. The counters remain after the connection ends.
    pub fn counters(&self) -> Vec<Counters> {
        self.runtime.with(|engine| engine.cx.links.metrics_of(self.id).counters)
    }

    /// This connection's share of the [worker's metrics](crate::Worker::metrics). Once the connection has ended, only
    /// `counters` and `served` remain.
    pub fn metrics(&self) -> Metrics {
        self.runtime.with(|engine| engine.metrics_of(self.id))
    }

    /// The peer's host, pid and name. It is `None` until the connection has been made, which a [flush](Self::flush) waits
    /// for, and remains after the connection ends.
    pub fn peer_info(&self) -> Option<PeerInfo> {
        self.runtime.with(|engine| engine.cx.links.peer_info(self.id))
    }

    #[inline]
    pub(crate) fn new(runtime: Arc<Runtime>, id: PeerId) -> Self {
        Self { runtime: ManuallyDrop::new(runtime), id, after: None, priority: 0 }
    }

    #[inline]
    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    #[inline]
    pub(super) fn follows_a_stream(&self) -> bool {
        self.after.is_some()
    }

    #[inline]
    pub(crate) fn id(&self) -> PeerId {
        self.id
    }
}

/// Copies a header or a notification, after checking its length. `what` names it in the error.
pub(super) fn attachment(what: &str, bytes: &[u8]) -> Result<Vec<u8>> {
    if bytes.len() > MAX_ATTACHMENT {
        let length = bytes.len();
        return Err(Error::invalid(format!(
            "the {what} has {length} bytes, and the limit is {MAX_ATTACHMENT}"
        )));
    }
    Ok(bytes.to_vec())
}

/// Moves the `Arc` out before dropping it. Dropping a field in place takes its address, which would keep a whole
/// `Received` out of registers.
impl Drop for Endpoint {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used after `drop`.
        drop(unsafe { ManuallyDrop::take(&mut self.runtime) });
    }
}

impl PartialEq for Endpoint {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Endpoint {}

impl Hash for Endpoint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({})", self.id.serial())
    }
}

//! The owner of connections, regions and matching queues.

use std::collections::HashMap;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;

use super::{inspect, listener, stream};
use crate::engine::Engine;
use crate::error::Result;
use crate::memory::{Local, read_only};
use crate::peer_id::PeerId;
use crate::peers::Loopback;
use crate::protocol::matching::Pattern;
use crate::protocol::sealed::{self, Address};
use crate::protocol::shape::Direction;
use crate::requests::Started;
use crate::rma::{Action, Options};
use crate::runtime::{Guard, Runtime};
use crate::settings::Settings;
use crate::sys::blocking::MayBlock;
use crate::sys::process;
use crate::{
    Access, Batch, BlockIds, Buffer, Checksums, CudaStream, Done, Endpoint, Envelope, Error, Failure, Filter,
    GpuBatch, Listener, Memory, Message, Metrics, Outcome, Pinned, PreparedBatch, Received, Region, Request,
    View, WorkerBuilder,
};
use crate::{device, logging};

/// How long dropping a worker waits for the GPU memory that it held to be released.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

type Handler = Arc<dyn Fn(Message) + Send + Sync>;

/// Bytes from [`Endpoint::notify`], or from a get or put whose data has landed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Notification {
    /// The sender.
    pub peer: Endpoint,
    /// The bytes that the peer sent.
    pub bytes: Vec<u8>,
}

/// A change in a worker's connections.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A connection was made, by either side.
    Joined(Endpoint),
    /// A connection has ended, and the peer can no longer touch our memory. The error gives the reason.
    Left(Endpoint, Error),
}

/// Connects to other workers, receives their messages and registers memory for them. Any thread may call it.
///
/// A thread that waits or polls drives the worker itself. At other times a service thread answers peers, and
/// sleeps when there is nothing to do.
///
/// Dropping the worker closes its connections and fails its pending requests. It waits for as long as the network is
/// still accepting what was sent, and one second for peers to release our memory. Buffers that a stopped peer could
/// still touch stay held after that, so a program that frees such memory by itself needs
/// [`shut_down`](Self::shut_down).
pub struct Worker {
    runtime: Arc<Runtime>,
    address: Vec<u8>,
    /// The handlers of active messages, by id. The one under `None` takes the ids that have no handler of their own.
    handlers: Mutex<HashMap<Option<u64>, Handler>>,
    /// Held while handlers run, so that they run one at a time and in order.
    dispatching: Mutex<()>,
    /// A handler has asked that no more run in this call.
    are_handlers_interrupted: AtomicBool,
    /// `None` once the worker is closing.
    service: Mutex<Option<JoinHandle<()>>>,
    is_closed: AtomicBool,
}

impl Worker {
    /// Starts a worker with the settings of the environment. It does not initialise CUDA.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Settings for a new worker.
    pub fn builder() -> WorkerBuilder {
        WorkerBuilder::new()
    }

    pub(crate) fn start(settings: Settings) -> Result<Self> {
        let runtime = Runtime::new(settings, &MayBlock::OUTSIDE_LOCK)?;
        Ok(Self::around(runtime.clone(), Some(runtime.start_service()?)))
    }

    /// Wraps a runtime. Only tests have no service thread.
    pub(crate) fn around(runtime: Arc<Runtime>, service: Option<JoinHandle<()>>) -> Self {
        let address = runtime.with(|engine| engine.peers.address().seal());
        Self {
            runtime,
            address,
            handlers: Mutex::default(),
            dispatching: Mutex::default(),
            are_handlers_interrupted: AtomicBool::new(false),
            service: Mutex::new(service),
            is_closed: AtomicBool::new(false),
        }
    }

    /// The bytes with which other workers [connect](Self::connect), from any host. They contain a secret: whoever has
    /// them is trusted.
    pub fn address(&self) -> &[u8] {
        &self.address
    }

    /// The [address](Self::address) as text, for JSON or a command line. It is just as secret.
    pub fn address_text(&self) -> String {
        sealed::to_text(&self.address)
    }

    /// The `name` setting, if it was given. It is for the Python package, and may change in any release.
    #[doc(hidden)]
    pub fn name(&self) -> Option<String> {
        Some(self.with_engine(|engine| engine.cx.settings.name.to_string())).filter(|name| !name.is_empty())
    }

    /// Connects to a worker by its [address](Self::address), as bytes or text, or by the `"host:port"` of its
    /// [listener](Self::listen).
    /// This never blocks, and the endpoint can be used at once. If the connection is not made within the
    /// `connect_timeout`, its requests fail. A failure that is known at once is returned instead.
    ///
    /// Connecting by address gives two workers a single connection, whichever of them connects and however often. A
    /// worker may connect to itself. Each call with a `host:port` makes a separate connection, as with sockets.
    pub fn connect(&self, address: impl AsRef<[u8]>) -> Result<Endpoint> {
        let (given, bytes) = (address.as_ref(), sealed::from_either_form(address.as_ref()));
        let id = match listener::host_and_port(given) {
            Some(name) => listener::connect(&self.runtime, name)?,
            None if Address::is_sealed(&bytes) => {
                self.runtime.connect(Address::unseal(&bytes)?, &MayBlock::OUTSIDE_LOCK)?
            }
            None => {
                return Err(listener::not_host_and_port(given, "a memferry worker address or a host:port"));
            }
        };
        Ok(self.endpoint(id))
    }

    /// Lets workers connect at `"host:port"`. Port 0 takes any free one. A connection from this host is upgraded to
    /// shared memory and CUDA IPC.
    ///
    /// Callers must have this worker's [token](WorkerBuilder::token). Without one, only a loopback address is
    /// allowed, unless the setting `listen_without_token` is on.
    pub fn listen(&self, address: &str) -> Result<Listener> {
        Listener::open(&self.runtime, address)
    }

    /// Receives the oldest message that the filter accepts, or the next one to come.
    #[inline(always)]
    pub fn recv<'a, B: Buffer>(&self, mut buffer: B, filter: impl Into<Filter<'a>>) -> Request<Received<B>> {
        match self.start_receive(buffer.memory_mut(), filter.into()) {
            Ok(Started::Finished(report)) => {
                Request::finished(Received::assemble(self.runtime.clone(), report, buffer))
            }
            Ok(Started::Pending(key)) => Request::new(&self.runtime, Ok(key), buffer),
            Err(error) => Request::new(&self.runtime, Err(error), buffer),
        }
    }

    #[inline(always)]
    fn start_receive(&self, memory: Option<Memory>, filter: Filter<'_>) -> Result<Started> {
        if filter.peer.is_some_and(|peer| !Arc::ptr_eq(peer.runtime(), &self.runtime)) {
            return Err(Error::invalid("the filter names an endpoint of another worker"));
        }
        match memory.ok_or_else(read_only)? {
            // SAFETY: the caller holds the buffer, and it is on the host.
            memory if filter.after.is_none() && Local::is_plainly_host(memory) => unsafe {
                self.receive_on_host(memory.address, memory.length, &filter.pattern())
            },
            memory => self.receive_anywhere(memory, filter),
        }
    }

    /// # Safety
    ///
    /// The bytes must be writable by the processor, and be held by the request.
    unsafe fn receive_on_host(&self, address: u64, length: u64, pattern: &Pattern) -> Result<Started> {
        let mut engine = self.runtime.lock()?;
        // SAFETY: the caller vouches for the bytes.
        match unsafe { engine.try_receive(pattern, address, length) } {
            Some(report) => {
                engine.unlock_after_small_message();
                Ok(Started::Finished(report))
            }
            None => engine.receive_on_host(address, length, pattern).map(Started::Pending),
        }
    }

    fn receive_anywhere(&self, memory: Memory, filter: Filter<'_>) -> Result<Started> {
        match (inspect(memory)?, stream::event_after(filter.after)?) {
            // SAFETY: the caller holds the buffer, and it is on the host.
            (local, None) if !local.is_on_gpu() => unsafe {
                self.receive_on_host(local.address, local.length, &filter.pattern())
            },
            (local, after) => {
                self.runtime.lock()?.receive(local, filter.pattern(), after).map(Started::Pending)
            }
        }
    }

    /// Describes the message that a receive would take now, and leaves it in place.
    pub fn probe<'a>(&self, filter: impl Into<Filter<'a>>) -> Option<Envelope> {
        let pattern = filter.into().pattern();
        self.with_engine_caught_up(|engine| {
            engine
                .messaging
                .probe(pattern, &mut engine.cx)
                .map(|arrival| Envelope::of(&self.runtime, arrival))
        })
    }

    /// Takes the message that a receive would take now, to receive it once its length is known.
    pub fn claim<'a>(&self, filter: impl Into<Filter<'a>>) -> Option<Message> {
        let filter = filter.into();
        let message = Message::new(
            &self.runtime,
            self.with_engine_caught_up(|engine| {
                engine.messaging.claim_probed(filter.pattern(), &mut engine.cx)
            })?,
        );
        Some(match filter.after {
            Some(stream) => message.after(stream),
            None => message,
        })
    }

    /// Sets the handler of [active messages](Endpoint::send_active) for `id`. Messages that arrived earlier have been
    /// kept, and go to it too.
    ///
    /// Handlers run only inside [`progress`](Self::progress) and [`wait`](Self::wait), one at a time and in the
    /// order of arrival. They may call the library.
    pub fn set_handler(&self, id: u64, handler: impl Fn(Message) + Send + Sync + 'static) {
        self.install_handler(Some(id), Arc::new(handler));
    }

    /// Sets the handler for every id that has none. It is for libucp, and may change in any release.
    #[doc(hidden)]
    pub fn set_default_handler(&self, handler: impl Fn(Message) + Send + Sync + 'static) {
        self.install_handler(None, Arc::new(handler));
    }

    fn install_handler(&self, id: Option<u64>, handler: Handler) {
        // The old handler is dropped only after the locks are released, because its captures may call the worker.
        let _replaced =
            self.runtime.generation.is_current().then(|| self.handlers.lock().insert(id, handler));
        self.with_engine(|engine| engine.messaging.accept_active(id, &mut engine.cx));
    }

    /// Registers a buffer, so that batches can name it and peers that are given its key can reach it.
    pub fn register<B: Buffer>(&self, mut buffer: B, access: Access) -> Result<Region<B>, Failure<B>> {
        let parts = [describe(&mut buffer)];
        Region::register(&self.runtime, buffer, &parts, access, None)
    }

    /// Like [`register`](Self::register), but the key depends only on `id` and the length, so one key can name the same
    /// memory in several workers. The id must be random and secret, and not in use in this worker. It is for libucp, and
    /// may change in any release.
    #[doc(hidden)]
    pub fn register_as<B: Buffer>(
        &self,
        id: u128,
        mut buffer: B,
        access: Access,
    ) -> Result<Region<B>, Failure<B>> {
        let parts = [describe(&mut buffer)];
        Region::register(&self.runtime, buffer, &parts, access, Some(id))
    }

    /// Registers many buffers under one key, as the [parts](crate::View::part) of one region.
    pub fn register_all<B: Buffer>(
        &self,
        mut buffers: Vec<B>,
        access: Access,
    ) -> Result<Region<Vec<B>>, Failure<Vec<B>>> {
        let parts: Vec<_> = buffers.iter_mut().map(describe).collect();
        Region::register(&self.runtime, buffers, &parts, access, None)
    }

    /// Copies between this worker's own regions: from the first of each pair in the batch to the second.
    ///
    /// With a stream, the copy follows the work that is queued on it, as with [`Endpoint::after`]. Copies are unordered
    /// among themselves. Revoking a source waits for the copy, and revoking a destination fails it.
    ///
    /// No byte may be both a source and a destination. Within one call that adds to the batch, that is refused where it is
    /// cheap to see, and otherwise the bytes that arrive are unspecified.
    pub fn copy(&self, batch: &Batch, after: Option<CudaStream>) -> Request {
        match self.loopback_for(batch, after) {
            Ok(endpoint) => endpoint.put(batch, None),
            Err(error) => Request::new(&self.runtime, Err(error), ()),
        }
    }

    /// A [copy](Self::copy) that makes and checks [checksums](crate::Transfer::checksums).
    pub fn copy_with_checksums(
        &self,
        batch: &Batch,
        checksums: &Checksums,
        after: Option<CudaStream>,
    ) -> Request {
        match self.loopback_for(batch, after) {
            Ok(endpoint) => endpoint.transfer().checksums(checksums).put(batch, None),
            Err(error) => Request::new(&self.runtime, Err(error), ()),
        }
    }

    /// Makes and checks the checksums of blocks where they lie, as a transfer of those blocks would. With a stream, it
    /// follows the work that is queued on it.
    pub fn sum_blocks<'a, B: Send + 'static>(
        &self,
        blocks: impl Into<View<'a, Region<B>>>,
        ids: &BlockIds,
        block_size: u64,
        checksums: &Checksums,
        after: Option<CudaStream>,
    ) -> Request {
        let batch = Batch::in_place(blocks.into(), ids, block_size);
        let started = self.loopback_for(&batch, after).and_then(|endpoint| {
            checksums.0.check_plan(batch.plan()?)?;
            let options = Options { checksums: Some(checksums.0.clone()), ..Options::default() };
            endpoint.submit(Direction::Put, batch.plan()?, None, Action::Sum, options)
        });
        Request::new(&self.runtime, started, ())
    }

    /// Like [`Endpoint::prepare_put`], for a [copy](Self::copy) between our own GPU memory and pinned memory.
    pub fn prepare_copy(&self, batch: &GpuBatch) -> Request<Done<PreparedBatch>> {
        PreparedBatch::prepare(&self.runtime, self.loopback_for(&batch.layout, None), Direction::Put, batch)
    }

    /// The worker's connection to itself, on which a batch of its own regions runs.
    fn loopback_for(&self, batch: &Batch, after: Option<CudaStream>) -> Result<Endpoint> {
        let (plan, ours) =
            (batch.plan()?, self.runtime.loopback(Loopback::Private, &MayBlock::OUTSIDE_LOCK)?);
        if plan.peer.is_some_and(|named| named != ours) {
            return Err(Error::invalid(
                "a copy is between this worker's own regions; use get or put for a peer's",
            ));
        }
        let endpoint = self.endpoint(ours);
        Ok(after.map_or_else(|| endpoint.clone(), |stream| endpoint.after(stream)))
    }

    /// Page-locks a host buffer, so that copies between it and a GPU run at the speed of the bus. Do it before
    /// registering the buffer, and once: it takes about 50 ms for each GiB.
    ///
    /// In a process that has no CUDA context, this creates one on the first GPU. If there is no GPU, or the process would
    /// exceed its `pin_limit`, a warning says so and the buffer works unpinned.
    pub fn pin<B: Buffer>(&self, buffer: B) -> Pinned<B> {
        let limit = self.with_engine(|engine| engine.cx.settings.pin_limit);
        Pinned::new(buffer, limit.unwrap_or_else(|| process::physical_memory() / 2))
    }

    /// The connections that are open or being made, by either side, oldest first.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        self.with_engine(|engine| engine.endpoints()).into_iter().map(|id| self.endpoint(id)).collect()
    }

    /// A snapshot of what the worker has moved and what it holds. It takes time in proportion to the worker's connections,
    /// regions and mappings, during which the worker does nothing else.
    pub fn metrics(&self) -> Metrics {
        self.with_engine(|engine| engine.metrics())
    }

    /// Takes the notifications that have arrived.
    pub fn notifications(&self) -> Vec<Notification> {
        let arrived =
            self.with_engine_caught_up(|engine| engine.messaging.take_notifications(&mut engine.cx));
        arrived
            .into_iter()
            .map(|it| Notification { peer: self.endpoint(it.sender), bytes: it.bytes })
            .collect()
    }

    /// Takes the events that have happened. The latest 65,536 are kept.
    #[inline]
    pub fn events(&self) -> Vec<Event> {
        let event = |(id, left)| match left {
            None => Event::Joined(self.endpoint(id)),
            Some(why) => Event::Left(self.endpoint(id), why),
        };
        let events =
            self.runtime.with(|engine| engine.peers.has_changes().then(|| engine.peers.take_changes()));
        events.map_or_else(Vec::new, |events| events.into_iter().map(event).collect())
    }

    /// Makes [`finished`](Self::finished) report `token` when the request has finished, so that thousands of requests
    /// need not be polled one by one. Watching a request again replaces its token.
    #[inline]
    pub fn watch<T: Outcome>(&self, request: &Request<T>, token: u64) -> Result<()> {
        match request.pending() {
            Some((runtime, _)) if !std::ptr::eq(runtime, &*self.runtime) => {
                Err(Error::invalid("the request belongs to another worker"))
            }
            pending => {
                self.runtime.lock()?.cx.requests.watch(pending.map(|(_, key)| key), token);
                Ok(())
            }
        }
    }

    /// Takes the tokens of the [watched](Self::watch) requests that have finished, in the order they finished.
    pub fn finished(&self) -> Vec<u64> {
        let mut tokens = Vec::new();
        self.finished_into(&mut tokens);
        tokens
    }

    /// Appends what [`finished`](Self::finished) would return, for a loop that cannot afford to allocate.
    #[inline]
    pub fn finished_into(&self, tokens: &mut Vec<u64>) {
        self.runtime.with(|engine| {
            if !engine.cx.requests.has_tokens() {
                engine.catch_up();
            }
            engine.cx.requests.take_tokens(tokens)
        })
    }

    /// Does a bounded amount of work without blocking, and runs handlers. Returns true if there was any work, or any
    /// [news](Self::wait) since the last call. After false, there is nothing new to check for.
    #[inline]
    pub fn progress(&self) -> bool {
        self.progress_and(|_| ())
    }

    /// Makes progress, and calls `then` before it unlocks the worker.
    #[inline(always)]
    pub(super) fn progress_and(&self, then: impl FnOnce(&mut Engine)) -> bool {
        let (busy, has_active) = self.runtime.with(
            #[inline(always)]
            |engine| {
                let busy = engine.poll() | engine.has_news_since_last_poll();
                then(engine);
                (busy, engine.messaging.active_count() > 0)
            },
        );
        (has_active && self.run_handlers()) || busy
    }

    /// Waits for news, then runs handlers. It returns false if `timeout` passed first.
    ///
    /// News is a message, write, notification or event that arrived, or a pending request that finished, since this
    /// or [`arm`](Self::arm) last reported some. It is reported once, so one thread should own this loop.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        let has_news = |engine: &mut Guard<'_>| engine.take_news() || self.is_closed.load(Relaxed);
        let news = self.runtime.with(|engine| engine.wait_until(timeout, has_news));
        self.run_handlers() || news
    }

    /// Prepares to sleep on the worker's [descriptor](AsFd), for an event loop of your own that cannot call
    /// [`wait`](Self::wait). After true, the descriptor becomes readable at the next news. After false, there already
    /// is news: handle it, and arm again.
    #[must_use = "sleeping after false would miss news"]
    pub fn arm(&self) -> bool {
        self.runtime.arm_descriptor()
    }

    /// Drops the worker, and returns only when no peer can read or write its memory any more.
    ///
    /// A peer that has no copy under way does not hold this up, even if it is stopped. One that was stopped in the
    /// middle of a copy does, until it resumes or dies, and a warning names it. So does any stopped peer on a network
    /// link that was given GPU memory to map, since nothing shows what its GPU is doing.
    pub fn shut_down(self) {
        self.runtime.shut_down();
    }

    /// Does what dropping the worker does, while other threads may be in its calls. From then on `wait` never blocks.
    /// Only the first call waits, and for no stopped peer once `is_exiting` returns true. It is for the Python package,
    /// and may change in any release.
    #[doc(hidden)]
    pub fn close(&self, is_exiting: fn() -> bool) {
        self.is_closed.store(true, Relaxed);
        self.runtime.clean_up(|engine| engine.cx.requests.add_news());
        let service = self.service.lock().take();
        self.stop(service, is_exiting);
    }

    /// Lets peers send another `receive_budget` of tagged messages and writes, however many wait here already. An
    /// application calls it when it can do nothing until more arrives. It is for libucp, and may change in any release.
    #[doc(hidden)]
    pub fn lend_credit(&self) {
        self.runtime.with(|engine| engine.lend_credit());
    }

    /// Makes the handler that calls this the last one of its `progress` or `wait`. The remaining messages count as news.
    /// It is for the Python package, and may change in any release.
    #[doc(hidden)]
    pub fn interrupt_handlers(&self) {
        self.are_handlers_interrupted.store(true, Relaxed);
    }

    fn stop(&self, service: Option<JoinHandle<()>>, is_exiting: fn() -> bool) {
        // Without a service thread it is closed already, or was made by a test that shuts it down itself.
        let Some(service) = service else { return };
        if !self.runtime.generation.is_current() {
            // A child of `fork` has no service thread. Dropping the handle would detach whichever thread has reused its
            // id.
            return std::mem::forget(service);
        }
        if self.runtime.shut_down_for_drop(is_exiting) {
            let _ = service.join();
            // Unlocking drops the buffers that the service thread left behind.
            drop(self.runtime.lock());
            device::finish_releases(RELEASE_TIMEOUT, &MayBlock::OUTSIDE_LOCK);
        }
        logging::flush(&MayBlock::OUTSIDE_LOCK);
    }

    pub(super) fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    fn endpoint(&self, id: PeerId) -> Endpoint {
        Endpoint::new(self.runtime.clone(), id)
    }

    /// `Runtime::with`, for a closure that borrows several fields of the engine at once, which a guard does not allow.
    fn with_engine<T: Default>(&self, call: impl FnOnce(&mut Engine) -> T) -> T {
        self.runtime.with(|engine| call(engine))
    }

    /// Like `with_engine`, after taking in everything that peers had sent before the call.
    fn with_engine_caught_up<T: Default>(&self, call: impl FnOnce(&mut Engine) -> T) -> T {
        self.runtime.with(|engine| {
            engine.catch_up();
            call(engine)
        })
    }

    fn run_handlers(&self) -> bool {
        let Some(_dispatching) = self.dispatching.try_lock() else { return false };
        // Handle only the messages that have already arrived, or handlers that answer each other would never let the
        // caller return.
        let count = self.runtime.with(|engine| engine.messaging.active_count());
        for _ in 0..count {
            let Some(arrival) = self.with_engine(|engine| engine.messaging.next_active(&mut engine.cx))
            else {
                break;
            };
            let message = Message::new(&self.runtime, arrival);
            let handlers = self.handlers.lock();
            let handler =
                handlers.get(&Some(message.envelope().tag)).or_else(|| handlers.get(&None)).cloned();
            drop(handlers);
            if let Some(handler) = handler {
                handler(message);
            }
            if self.are_handlers_interrupted.load(Relaxed) {
                self.are_handlers_interrupted.store(false, Relaxed);
                self.with_engine(|engine| engine.cx.requests.add_news());
                break;
            }
        }
        count > 0
    }
}

/// The buffer's memory, and whether it is writable.
fn describe(buffer: &mut impl Buffer) -> (Memory, bool) {
    buffer.memory_mut().map_or_else(|| (buffer.memory(), false), |memory| (memory, true))
}

/// The descriptor to poll after [`Worker::arm`]. Do not read from it.
impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.runtime.news_descriptor()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let service = self.service.get_mut().take();
        self.stop(service, || false);
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({:08x})", self.runtime.id as u32)
    }
}

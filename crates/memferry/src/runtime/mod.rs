//! What runs a worker: the lock around its engine, the threads that wait on it, and its service thread.

mod attention;
mod guard;
mod service;
mod sleeper;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::lock_api::Mutex;

use self::attention::{Attention, Mode};
pub(crate) use self::guard::Guard;
use crate::device::{self, cuda};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::link::ShmLink;
use crate::logging;
use crate::memory::{catalog, imports};
use crate::peer_id::PeerId;
use crate::peers::Loopback;
use crate::protocol::sealed::{Address, WorkerId};
use crate::requests::{Report, RequestKey};
use crate::settings::Settings;
use crate::sys::biased_lock::BiasedLock;
use crate::sys::blocking::MayBlock;
use crate::sys::fork::Generation;
use crate::sys::poll::Flag;
use crate::sys::process;
use crate::topology;

/// How long a drop waits for peers to detach, and how long `shut_down` waits before it warns of one that holds it up.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// What the worker's lock guards.
struct State {
    engine: Engine,
    attention: Attention,
}

/// What a worker's handles and its service thread share.
pub(crate) struct Runtime {
    pub(crate) id: WorkerId,
    pub(crate) generation: Generation,
    /// See [`Settings::gpu_rendezvous_threshold`]. A send needs it before it locks.
    pub(crate) gpu_rendezvous_threshold: u64,
    state: Mutex<BiasedLock, State>,
    /// The futex on which threads sleep that wait for any news. It changes only under the lock.
    wake_ups: AtomicU32,
    /// The descriptor on which an application's event loop sleeps.
    news_flag: Flag,
}

impl Runtime {
    pub(crate) fn new(settings: Settings, may_block: &MayBlock) -> Result<Arc<Self>> {
        crate::sys::blocking::report_panics_to(logging::report_panic);
        let interfaces = topology::interfaces();
        apply_to_process(&settings, may_block)?;
        // Load the driver now. Whether a host buffer is page-locked is asked under the lock, where that would take too
        // long.
        cuda::has_driver();
        device::ProfilerRange::attach_profiler();
        let names: Vec<_> = interfaces.iter().map(|interface| interface.name.as_str()).collect();
        settings.notes(&names).into_iter().for_each(logging::warn_if_new);
        let engine = Engine::new(settings, interfaces)?;
        Ok(Arc::new(Self {
            id: engine.cx.worker,
            generation: Generation::current(),
            gpu_rendezvous_threshold: engine.cx.settings.gpu_rendezvous_threshold(),
            state: Mutex::new(State { engine, attention: Attention::default() }),
            wake_ups: AtomicU32::new(0),
            news_flag: Flag::new()?,
        }))
    }

    pub(crate) fn start_service(self: &Arc<Self>) -> Result<JoinHandle<()>> {
        let thread = std::thread::Builder::new().name("memferry".into());
        let runtime = self.clone();
        let service = process::with_signals_blocked(|| thread.spawn(move || service::run(&runtime)));
        service.map_err(|cause| Error::system("start the service thread", cause))
    }

    /// Fails in a child of `fork`. The engine is never dropped there either, since the service thread's `Arc` is never
    /// dropped.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<Guard<'_>> {
        self.generation.check()?;
        Ok(Guard::for_application(self))
    }

    /// Locks for a thread of ours, which must neither drop the application's buffers nor wait for the log.
    pub(crate) fn lock_for_service(&self) -> Guard<'_> {
        Guard::for_service(self)
    }

    /// Runs a call that has no way to fail under the lock. In a child of `fork` it warns, and returns the default.
    #[inline(always)]
    pub(crate) fn with<T: Default>(&self, call: impl FnOnce(&mut Guard<'_>) -> T) -> T {
        match self.lock() {
            Ok(mut engine) => call(&mut engine),
            Err(error) => {
                warn_of_inherited_worker(error);
                T::default()
            }
        }
    }

    /// Runs a drop's clean-up under the lock. A child of `fork` cannot avoid such drops, so there this silently does
    /// nothing.
    pub(crate) fn clean_up(&self, call: impl FnOnce(&mut Guard<'_>)) {
        if let Ok(mut engine) = self.lock() {
            call(&mut engine);
        }
    }

    pub(crate) fn connect(&self, address: Address, may_block: &MayBlock) -> Result<PeerId> {
        match address.location.worker == self.id {
            true => self.loopback(Loopback::Public, may_block),
            false => self.lock()?.connect(address),
        }
    }

    /// A connection of the worker to itself, which works at once.
    pub(crate) fn loopback(&self, kind: Loopback, may_block: &MayBlock) -> Result<PeerId> {
        if let Some(id) = self.lock()?.find_loopback(kind)? {
            return Ok(id);
        }
        let link = ShmLink::loopback(may_block)?;
        self.lock()?.add_loopback(kind, link)
    }

    #[inline]
    pub(crate) fn has_finished(&self, request: RequestKey) -> bool {
        self.lock().map_or(true, |engine| engine.cx.requests.is_finished(request))
    }

    #[inline(always)]
    pub(crate) fn wait_for(&self, request: RequestKey) -> Result<Report> {
        let mut engine = self.lock()?;
        engine.wait_for_request(request, None);
        engine.cx.take_result(request)
    }

    /// Counts the error of an operation that failed before it had a request, and returns it with the peer named.
    #[cold]
    pub(crate) fn note_refusal(&self, peer: PeerId, error: Error) -> Error {
        let Ok(mut engine) = self.lock() else { return error };
        engine.cx.requests.statistics.count_failure(peer, error.kind());
        engine.cx.links.name_peer_in(error, peer)
    }

    /// Makes the next news set the descriptor. Returns false, and leaves it unarmed, if there is news already.
    pub(crate) fn arm_descriptor(&self) -> bool {
        self.with(|engine| {
            engine.attention_mut().is_descriptor_armed = false;
            self.news_flag.clear();
            engine.catch_up();
            engine.leave_to_service();
            let is_armed = !engine.take_news();
            engine.attention_mut().is_descriptor_armed = is_armed;
            is_armed
        })
    }

    pub(crate) fn news_descriptor(&self) -> BorrowedFd<'_> {
        self.news_flag.as_fd()
    }

    /// Closes every connection, and waits for as long as it takes until no peer can touch our memory.
    pub(crate) fn shut_down(&self) {
        let Ok(mut engine) = self.lock() else { return };
        engine.begin_shutdown(Error::worker_dropped());
        let is_quiesced = |engine: &mut Guard<'_>| engine.try_quiesce_all().is_empty();
        if engine.poll_until(None, Some(SHUTDOWN_TIMEOUT), is_quiesced) {
            return;
        }
        for peer in engine.try_quiesce_all() {
            log!(
                WARN,
                "a worker's shutdown waits for {}, which may be in the middle of a copy; it goes on when \
                 that peer resumes or dies",
                engine.cx.links.label(peer),
            );
        }
        engine.poll_until(None, None, is_quiesced);
    }

    /// Closes every connection, and returns whether the service thread has stopped. It gives up once the network has
    /// taken nothing of what we sent for `SHUTDOWN_TIMEOUT`.
    pub(crate) fn shut_down_for_drop(&self, is_exiting: fn() -> bool) -> bool {
        let Ok(mut engine) = self.lock() else { return false };
        engine.begin_shutdown(Error::worker_dropped());
        engine.call_service();
        let mut undelivered = engine.cx.links.undelivered();
        while !engine.wait_until(Some(SHUTDOWN_TIMEOUT), |engine| engine.attention().service == Mode::Stopped)
        {
            let before = std::mem::replace(&mut undelivered, engine.cx.links.undelivered());
            // The application may free its buffers when this returns, and never asked the peer to copy them. A
            // process that is exiting has no further use for that memory.
            if engine.has_claimed_shares() && !is_exiting() {
                warn_once!("dropping a worker waits for a peer that was stopped while it copied our memory");
            } else if undelivered >= before {
                if undelivered > 0 {
                    log!(
                        WARN,
                        "a worker was dropped with {undelivered} bytes that its peers do not take; if the process \
                         exits now, they are lost"
                    );
                }
                return false;
            }
        }
        true
    }
}

#[cold]
fn warn_of_inherited_worker(error: Error) {
    warn_once!("{error}");
    logging::flush(&MayBlock::OUTSIDE_LOCK);
}

/// Applies the settings that hold for the whole process. Only those that were given replace an earlier worker's.
fn apply_to_process(settings: &Settings, may_block: &MayBlock) -> Result<()> {
    let is_given = |name| settings.quote(name).is_some();
    if let Some(level) = settings.log_level.filter(|_| is_given("log_level")) {
        logging::set_level(level);
    }
    let count = if settings.gpu_mapping_cache { settings.idle_gpu_mappings } else { 0 };
    imports::limit_idle(
        (is_given("gpu_mapping_cache") || is_given("idle_gpu_mappings")).then_some(count),
        is_given("idle_gpu_bytes").then_some(settings.idle_gpu_bytes),
        may_block,
    );
    if is_given("attribute_cache") {
        catalog::set_enabled(settings.attribute_cache);
    }
    if settings.allow_ptrace { process::allow_tracing() } else { Ok(()) }
}

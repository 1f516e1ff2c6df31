//! Telling peers our ranges when they ask, for callers that know nothing of a peer but its `host:port`.
//!
//! A question is an empty message whose tag has the top bit set. The answer is two messages with that bit clear: the
//! length of the metadata, and the metadata.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

use memferry::{Buffer, Endpoint, Envelope, Filter, Listener, Worker};
use parking_lot::RwLock;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;

use super::registry::Registry;
use crate::errors::{OrRaise, raise};
use crate::waiting::{self, wait_without_gil};
use crate::worker_handle::WorkerHandle;

const QUESTION: u64 = 1 << 63;
/// The metadata of ten million ranges is shorter.
const MAX_ANSWER: u64 = 1 << 30;

/// A port, and a thread that answers there whatever the application and the GIL are doing. Dropping it ends both.
pub(super) struct Directory {
    _listener: Listener,
    stop: OwnedFd,
}

impl Directory {
    pub(super) fn start(
        listener: Listener,
        worker: &Arc<Worker>,
        registry: &Arc<RwLock<Registry>>,
    ) -> io::Result<Self> {
        let stop = eventfd(0, EventfdFlags::CLOEXEC)?;
        let descriptors = [worker.as_fd().try_clone_to_owned()?, stop.try_clone()?];
        // While it sleeps, the thread must not keep the worker from being closed.
        let (worker, registry) = (Arc::downgrade(worker), Arc::downgrade(registry));
        waiting::spawn("memferry-ranges", move || serve(&worker, &registry, &descriptors))?;
        Ok(Self { _listener: listener, stop })
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // Writing to an eventfd fails only if its counter would overflow.
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
    }
}

fn serve(worker: &Weak<Worker>, registry: &Weak<RwLock<Registry>>, [news, stop]: &[OwnedFd; 2]) {
    while let (Some(worker), Some(registry)) = (worker.upgrade(), registry.upgrade()) {
        let is_armed = worker.arm();
        answer_questions(&worker, &registry);
        drop((worker, registry));
        if is_armed {
            let mut watched = [PollFd::new(news, PollFlags::IN), PollFd::new(stop, PollFlags::IN)];
            let has_failed = poll(&mut watched, None).is_err_and(|cause| cause != Errno::INTR);
            if has_failed || !watched[1].revents().is_empty() {
                return;
            }
        }
    }
}

fn answer_questions(worker: &Worker, registry: &RwLock<Registry>) {
    while let Some(question) = worker.claim(Filter::tag(QUESTION).mask(QUESTION)) {
        let Envelope { peer, tag, .. } = question.envelope();
        let answer = registry.read().metadata("", &[]).encode();
        // Sends that are dropped run to their end, and the asker notices a failure by itself.
        drop(peer.send(vec![answer.len() as u64], tag & !QUESTION));
        drop(peer.send(answer, tag & !QUESTION));
    }
}

/// Gives the peer's metadata, or raises `WaitTimeoutError` after `timeout` seconds.
pub(super) fn ask(py: Python<'_>, handle: &WorkerHandle, peer: &Endpoint, timeout: f64) -> PyResult<Vec<u8>> {
    static QUESTIONS_ASKED: AtomicU64 = AtomicU64::new(0);
    let (tag, began) = (QUESTIONS_ASKED.fetch_add(1, Relaxed), Instant::now());
    let filter = Filter::tag(tag).peer(peer);
    py.detach(|| drop(peer.send(Vec::<u8>::new(), tag | QUESTION)));
    let length = receive(py, handle, vec![0u64], filter, timeout)?[0];
    if length > MAX_ANSWER {
        return Err(raise("ProtocolError", format!("the peer announced {length} bytes of metadata")));
    }
    let time_left = (timeout - began.elapsed().as_secs_f64()).max(0.0);
    receive(py, handle, vec![0u8; length as usize], filter, time_left)
}

fn receive<B: Buffer + Sync>(
    py: Python<'_>,
    handle: &WorkerHandle,
    buffer: B,
    filter: Filter<'_>,
    timeout: f64,
) -> PyResult<B> {
    let worker = handle.worker()?;
    let request = py.detach(move || worker.recv(buffer, filter));
    if !wait_without_gil(py, Some(timeout), |slice| request.wait_timeout(slice))? {
        return Err(raise("WaitTimeoutError", "the peer has not said in time what it has registered"));
    }
    Ok(py.detach(|| request.wait()).or_raise()?.buffer)
}

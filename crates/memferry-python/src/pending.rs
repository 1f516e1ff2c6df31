//! A request of the core that any number of threads and event loops wait for.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use memferry::{CudaStream, Error};
use parking_lot::RwLock;

use crate::inbox::{Awaiters, Inbox};
use crate::outcomes::{Summarise, Summary};

/// A `memferry::Request` with its outcome type erased.
pub(crate) trait AnyRequest: Send + Sync {
    fn wait(&self, timeout: Duration) -> bool;
    fn peek(&self) -> bool;
    fn poll(&mut self, waker: &Waker) -> Poll<Result<Summary, Error>>;
    fn cancel(&self);
    fn held_up_by(&self) -> Vec<memferry::Endpoint>;
    fn watch(&self, worker: &memferry::Worker, token: u64) -> Result<(), Error>;
    fn hold(&self, stream: CudaStream, timeout: Duration) -> Result<(), Error>;
}

impl<T: Summarise<Buffer: Sync>> AnyRequest for memferry::Request<T> {
    fn wait(&self, timeout: Duration) -> bool {
        if timeout.is_zero() { self.is_finished() } else { self.wait_timeout(timeout) }
    }

    fn peek(&self) -> bool {
        memferry::Request::peek(self)
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<Summary, Error>> {
        Future::poll(Pin::new(self), &mut Context::from_waker(waker)).map(|ending| Ok(ending?.summary()))
    }

    fn cancel(&self) {
        memferry::Request::cancel(self);
    }

    fn held_up_by(&self) -> Vec<memferry::Endpoint> {
        memferry::Request::held_up_by(self)
    }

    fn watch(&self, worker: &memferry::Worker, token: u64) -> Result<(), Error> {
        worker.watch(self, token)
    }

    fn hold(&self, stream: CudaStream, timeout: Duration) -> Result<(), Error> {
        stream.wait_for(self, timeout)
    }
}

/// No method takes the GIL. Those that may block need it released.
pub(crate) struct SharedRequest {
    /// Threads share the lock while they sleep on the request. Taking the result and setting a waker need it alone.
    request: RwLock<Box<dyn AnyRequest>>,
    result: OnceLock<Result<Summary, Error>>,
    awaiters: Arc<Awaiters>,
}

impl SharedRequest {
    pub(crate) fn new<T: Summarise<Buffer: Sync>>(request: memferry::Request<T>) -> Self {
        Self { request: RwLock::new(Box::new(request)), result: OnceLock::new(), awaiters: Arc::default() }
    }

    /// The result, once `wait` or `notify` has seen the request finish. By then the core has dropped the buffer.
    pub(crate) fn result(&self) -> Option<&Result<Summary, Error>> {
        self.result.get()
    }

    pub(crate) fn with<T>(&self, call: impl FnOnce(&dyn AnyRequest) -> T) -> T {
        let result = call(&**self.request.read());
        // An event loop that found the lock taken could not set its waker, so whoever held the lock polls for it.
        if !self.awaiters.is_empty() {
            self.try_poll();
        }
        result
    }

    /// Returns whether the request has finished within the timeout.
    pub(crate) fn wait(&self, timeout: Duration) -> bool {
        if self.result().is_none() && self.with(|request| request.wait(timeout)) {
            // The request has finished, so every thread that sleeps on it is about to release the lock.
            self.poll(&mut **self.request.write());
        }
        self.result().is_some()
    }

    /// Returns whether the request has finished. If not, `inbox` receives `token` when it does.
    pub(crate) fn notify(&self, inbox: &Inbox, token: u64) -> bool {
        if self.result().is_none() {
            self.try_poll();
        }
        if self.result().is_none() {
            self.awaiters.add(inbox, token);
            // The request may have finished, or the lock have come free, before the inbox was added.
            self.try_poll();
        }
        self.result().is_some()
    }

    fn try_poll(&self) {
        if let Some(mut request) = self.request.try_write() {
            self.poll(&mut **request);
        }
    }

    /// Takes the result, or else has the awaiters woken when there is one.
    fn poll(&self, request: &mut dyn AnyRequest) {
        if self.result().is_none()
            && let Poll::Ready(result) = request.poll(&self.awaiters.clone().into())
        {
            self.result.get_or_init(|| result);
        }
        if self.result().is_some() {
            self.awaiters.wake_all();
        }
    }
}

//! Which threads are driving a worker, and which sleep until it has news.

use crate::engine::Engine;

/// What the service thread is doing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Mode {
    /// Asleep until a descriptor wakes it.
    #[default]
    Parked,
    /// The application is polling, so peers ring no doorbells. It takes over within a tick or two if that stops.
    Watching,
    /// Awake, or about to be, or waiting for a timer.
    Driving,
    Stopped,
}

#[derive(Default)]
pub(super) struct Attention {
    pub(super) service: Mode,
    /// The application's threads that are polling in a wait, and those that are asleep in one.
    pub(super) spinning: u32,
    pub(super) asleep: u32,
    /// An event loop sleeps on the worker's descriptor.
    pub(super) is_descriptor_armed: bool,
    /// `Requests::news` when the sleepers were last woken.
    pub(super) news_at_last_wake: u64,
    /// `Requests::news` when `Worker::wait` or `Worker::arm` last reported news.
    pub(super) news_at_last_wait: u64,
    /// `Requests::news` when `Worker::progress` last reported news.
    pub(super) news_at_last_progress: u64,
}

impl Attention {
    /// Whether any thread, future or stream relies on somebody else to drive the worker.
    pub(super) fn has_sleepers(&self, engine: &Engine) -> bool {
        self.asleep > 0 || self.is_descriptor_armed || engine.cx.requests.is_any_awaited()
    }

    pub(super) fn needs_service(&self, engine: &Engine) -> bool {
        match self.service {
            Mode::Parked => engine.has_own_work(),
            Mode::Watching => engine.has_own_work() && self.has_sleepers(engine),
            Mode::Driving | Mode::Stopped => false,
        }
    }

    pub(super) fn call_service(&mut self, engine: &Engine) {
        if self.service != Mode::Stopped {
            self.service = Mode::Driving;
            engine.cx.alarm.set();
        }
    }
}

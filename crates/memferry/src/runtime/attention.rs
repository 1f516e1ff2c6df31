//! Which threads are driving a worker, and which sleep until it has news.

use crate::engine::Engine;

/// What the service thread is doing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Mode {
    /// Asleep until a descriptor wakes it.
    #[default]
    Parked,
    /// The application is polling, so peers ring no doorbells. The service thread takes over within a tick or two if
    /// that stops.
    Watching,
    /// Awake, or about to be, or waiting for a timer.
    Driving,
    Stopped,
}

#[derive(Default)]
pub(super) struct Attention {
    pub(super) service: Mode,
    /// The application's threads that are polling in a wait, and those that are asleep until there is any news.
    pub(super) spinning: u32,
    pub(super) asleep: u32,
    /// `Activity::polls` when a thread, future or stream last began to rely on the service thread.
    pub(super) polls_at_hand_over: u64,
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

    /// Whether somebody has begun to rely on the service thread since `Activity::polls` was at this count.
    pub(super) fn has_handed_over_since(&self, polls: u64, engine: &Engine) -> bool {
        self.polls_at_hand_over >= polls && self.has_sleepers(engine)
    }

    /// The application's polls since `Activity::polls` was at this count, leaving out those that a hand-over followed.
    pub(super) fn polls_since(&self, polls: u64, engine: &Engine) -> u64 {
        let start = if self.has_handed_over_since(polls, engine) { self.polls_at_hand_over } else { polls };
        engine.activity.polls - start
    }

    pub(super) fn needs_service(&self, engine: &Engine) -> bool {
        match self.service {
            Mode::Parked => engine.has_own_work(),
            Mode::Watching => {
                engine.has_own_work() && self.has_handed_over_since(engine.activity.polls, engine)
            }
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

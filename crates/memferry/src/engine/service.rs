//! The thread that reads a worker's sockets, and drives it while the application does not.

use std::time::{Duration, Instant};

use super::core::Guard;
use super::{Core, Engine, Peer};
use crate::link::Wake;
use crate::sys::poll::Poller;

/// How often it checks that the application is still polling, and looks at timers.
const TICK: Duration = Duration::from_millis(1);
/// An application that polls less often than this is not driving the worker.
const DRIVING_POLL_INTERVAL: Duration = Duration::from_micros(20);
/// Fewer than these may be a single call.
const MIN_POLLS: u64 = 8;
/// After serving a peer it polls on for this long, because more usually follows.
const LINGER: Duration = Duration::from_micros(50);
/// A GPU rings no doorbell, and a nap can take as long as a large batch. So it polls for a launch of ours this
/// long before it naps, and afterwards lingers for as long as the launches kept it busy, up to a tick.
const SPIN_ON_LAUNCH: Duration = Duration::from_millis(5);
const GPU_POLL_INTERVAL: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Mode {
    /// Asleep until a descriptor wakes it.
    #[default]
    Parked,
    /// The application is polling, so peers ring no doorbells. It takes over within a tick or two.
    Watching,
    /// Awake, or about to be, or waiting for a timer.
    Driving,
    Stopped,
}

/// What a descriptor in the poller belongs to. A stale token is harmless: its reader finds nothing.
#[derive(Clone, Copy)]
pub(super) enum Token {
    Alarm,
    /// The listeners, and sockets that have not said hello yet.
    Door,
    /// The poller of the TCP links.
    Network,
    Connection(Peer),
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        match token {
            Token::Alarm => 0,
            Token::Door => 1,
            Token::Network => 2,
            Token::Connection(peer) => 3 + peer as u64,
        }
    }
}

/// The engine's counters when the service thread last went to sleep.
struct Glance {
    at: Instant,
    polls: u64,
    urgent: u64,
    was_driven: bool,
}

impl Glance {
    fn of(engine: &Engine, was_driven: bool) -> Self {
        Self {
            at: Instant::now(),
            polls: engine.attention.polls,
            urgent: engine.attention.urgent,
            was_driven,
        }
    }

    fn application_drives(&self, engine: &Engine) -> bool {
        let expected_polls = (self.at.elapsed().as_nanos() / DRIVING_POLL_INTERVAL.as_nanos()) as u64;
        // On one processor, an application may have had no chance since the last look.
        let is_too_soon_to_tell = self.was_driven && expected_polls < MIN_POLLS;
        let has_polled = engine.attention.polls - self.polls >= expected_polls.max(MIN_POLLS);
        !engine.has_sleepers() && (engine.attention.spinning > 0 || has_polled || is_too_soon_to_tell)
    }
}

/// A stretch of work for peers, which goes on from one tick to the next.
struct Spell {
    /// When the first and the latest launch were seen running.
    launches: Option<(Instant, Instant)>,
    last_work: Instant,
}

impl Spell {
    fn goes_on(&mut self, engine: &Engine, now: Instant) -> bool {
        if engine.has_launches() {
            self.launches.get_or_insert((now, now)).1 = now;
            return now - self.last_work < SPIN_ON_LAUNCH;
        }
        self.launches.take_if(|(first, latest)| now - *latest > (*latest - *first).min(TICK));
        self.launches.is_some()
    }
}

impl Engine {
    /// Deals with the descriptors that are ready, and with whatever is due.
    pub(super) fn attend_to(&mut self, tokens: Vec<u64>) {
        let timers_are_due = std::mem::take(&mut self.has_timers);
        for token in tokens {
            match token {
                0 => self.on_alarm(),
                1 => self.answer_door(),
                2 => self.network.is_armed = false,
                _ => self.read_signals(token as Peer - 3),
            }
        }
        if timers_are_due {
            self.answer_door();
            self.advance_dials();
            self.check_deaths();
            self.retry_after_unmapping();
        }
        self.sweep_if_due();
        self.network.look_next_time();
    }

    pub(super) fn stop_if_done(&mut self) -> bool {
        let is_done = self.shut_down && self.connections.is_empty() && self.on_gpu == 0;
        if is_done {
            self.finish_shutdown();
            self.attention.service = Mode::Stopped;
            self.requests.news += 1;
        }
        is_done
    }
}

pub(super) fn run(core: &Core, poller: &Poller) {
    let (mut timeout, mut glance) = (None, Glance::of(&core.lock_for_service(), false));
    let mut spell = Spell { launches: None, last_work: glance.at };
    loop {
        let tokens = poller.wait(timeout);
        let mut engine = core.lock_for_service();
        let was_watching = engine.attention.service == Mode::Watching;
        engine.attention.service = Mode::Driving;
        engine.attend_to(tokens);
        let is_driven = glance.application_drives(&engine);
        (engine.attention.service, timeout) = if is_driven {
            let quiet = was_watching && glance.urgent == engine.attention.urgent;
            watch(&mut engine, quiet)
        } else {
            drive(&mut engine, &mut spell)
        };
        if engine.stop_if_done() {
            return;
        }
        glance = Glance::of(&engine, is_driven);
        timeout = timeout.or(engine.next_sweep.map(|due| due.saturating_duration_since(glance.at)));
    }
}

fn watch(engine: &mut Engine, quiet: bool) -> (Mode, Option<Duration>) {
    engine.attention.left_over = false;
    let quiet = !engine.progress() && quiet && !engine.has_own_work();
    if quiet && !engine.arm_links(Wake::Urgent) && !engine.has_own_work() {
        (Mode::Parked, None)
    } else {
        (Mode::Watching, Some(TICK))
    }
}

fn drive(engine: &mut Guard<'_>, spell: &mut Spell) -> (Mode, Option<Duration>) {
    let (began, urgent, news) = (Instant::now(), engine.attention.urgent, engine.requests.news);
    let had_sleepers = engine.has_sleepers();
    loop {
        let (busy, now) = (engine.progress(), Instant::now());
        if busy {
            spell.last_work = now;
        }
        // A thread that has just been woken may need this processor.
        let woke_somebody = had_sleepers && engine.requests.news != news;
        let lingers = engine.attention.urgent != urgent && now - spell.last_work.max(began) <= LINGER;
        let expects_more =
            (spell.goes_on(engine, now) | lingers) && (!woke_somebody || engine.has_launches());
        if !busy && !expects_more {
            break;
        }
        if now - began > TICK {
            return (Mode::Driving, Some(Duration::ZERO));
        }
        if busy || engine.is_contended() {
            let polls = engine.attention.polls;
            engine.make_way(false);
            let is_back = engine.attention.spinning > 0 || engine.attention.polls - polls >= MIN_POLLS;
            if is_back && !engine.has_sleepers() {
                return (Mode::Watching, Some(TICK));
            }
        }
    }
    engine.attention.left_over = false;
    let level = if engine.has_sleepers() { Wake::Always } else { Wake::Urgent };
    if engine.arm_links(level) {
        (Mode::Driving, Some(Duration::ZERO))
    } else if engine.on_gpu > 0 {
        (Mode::Driving, Some(GPU_POLL_INTERVAL))
    } else if engine.has_timers {
        (Mode::Driving, Some(TICK))
    } else {
        (Mode::Parked, None)
    }
}

//! The thread that reads a worker's sockets, and drives the worker while the application does not.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use super::attention::Mode;
use super::{Guard, Runtime};
use crate::engine::Activity;
use crate::events::Wakeup;
use crate::link::Wake;

/// How often the service thread checks that the application is still polling, and retries what could not be done.
const TICK: Duration = Duration::from_millis(1);
/// The same check while some threads sleep and others poll. If the polling stops, the sleepers wait up to two of these.
const TICK_WITH_SLEEPERS: Duration = Duration::from_micros(250);
/// An application that polls less often than this is not driving the worker.
const DRIVING_POLL_INTERVAL: Duration = Duration::from_micros(20);
/// Fewer polls than these may all come from a single call.
const MIN_POLLS: u64 = 8;
/// After serving a peer, the thread polls on for this long, because more usually follows.
const LINGER: Duration = Duration::from_micros(50);
/// A GPU rings no doorbell, and a nap can take as long as a large batch. So the thread polls for a launch of ours this
/// long before it naps, and afterwards lingers for as long as the launches kept it busy, up to a tick.
const SPIN_ON_LAUNCH: Duration = Duration::from_millis(5);
const GPU_POLL_INTERVAL: Duration = Duration::from_micros(50);
/// After this many submissions by the application, the thread leaves the GPU alone for one `GPU_POLL_INTERVAL`. By
/// finishing each copy before the next is submitted, it would keep a stream of short ones from ever sharing a launch.
const SUBMISSIONS_PER_NAP: u64 = 4;
/// The pause after a panic, so that one which repeats does not take a core.
const PAUSE_AFTER_PANIC: Duration = Duration::from_millis(200);

/// The service thread's next mode, and for how long it may sleep.
type Next = (Mode, Option<Duration>);

struct Service {
    /// When the thread last went to sleep, and the engine's counts at that time.
    slept_at: Instant,
    activity: Activity,
    /// The application was driving the worker then.
    was_driven: bool,
    last_work: Instant,
    /// When the first and the latest launch of a run of them were seen running.
    launches: Option<(Instant, Instant)>,
}

pub(super) fn run(runtime: &Runtime) {
    let poller = runtime.lock_for_service().cx.poller.clone();
    let now = Instant::now();
    let mut service = Service {
        slept_at: now,
        activity: Activity::default(),
        was_driven: false,
        last_work: now,
        launches: None,
    };
    let mut timeout = None;
    loop {
        let tokens = poller.wait(timeout);
        timeout = match catch_unwind(AssertUnwindSafe(|| {
            service.take_turn(&mut runtime.lock_for_service(), tokens)
        })) {
            Ok(ControlFlow::Continue(timeout)) => timeout,
            Ok(ControlFlow::Break(())) => return,
            Err(_) => {
                // The thread goes on, since peers and pending requests depend on an orderly close.
                let _ =
                    catch_unwind(AssertUnwindSafe(|| runtime.lock_for_service().fail("its service thread")));
                std::thread::sleep(PAUSE_AFTER_PANIC);
                Some(Duration::ZERO)
            }
        };
    }
}

impl Service {
    /// Continues with how long the thread may sleep, or breaks once the worker has shut down.
    fn take_turn(&mut self, engine: &mut Guard<'_>, tokens: Vec<u64>) -> ControlFlow<(), Option<Duration>> {
        let was_watching = engine.attention().service == Mode::Watching;
        engine.attention_mut().service = Mode::Driving;
        engine.handle_wakeup(tokens);
        engine.schedule_sweep();
        let is_driven = self.is_driven_by_application(engine);
        let (mode, timeout) = match is_driven {
            true => watch(engine, was_watching && self.activity.urgent == engine.activity.urgent),
            false => self.drive(engine),
        };
        if engine.finish_shutdown() {
            engine.attention_mut().service = Mode::Stopped;
            engine.cx.requests.add_news();
            return ControlFlow::Break(());
        }
        engine.attention_mut().service = mode;
        (self.slept_at, self.activity, self.was_driven) = (Instant::now(), engine.activity, is_driven);
        let until_sweep = engine.schedule_sweep().map(|due| due.saturating_duration_since(self.slept_at));
        ControlFlow::Continue(timeout.or(until_sweep))
    }

    fn is_driven_by_application(&self, engine: &Guard<'_>) -> bool {
        let expected_polls = (self.slept_at.elapsed().as_nanos() / DRIVING_POLL_INTERVAL.as_nanos()) as u64;
        let (attention, polls_before) = (engine.attention(), self.activity.polls);
        // On one processor, the application may have had no chance to poll since the last look.
        let is_too_soon_to_tell = self.was_driven
            && expected_polls < MIN_POLLS
            && !attention.has_handed_over_since(polls_before, engine);
        let has_polled = attention.polls_since(polls_before, engine) >= expected_polls.max(MIN_POLLS);
        attention.spinning > 0 || has_polled || is_too_soon_to_tell
    }

    /// Makes progress until there is no more work, a tick has passed, or the application is back.
    fn drive(&mut self, engine: &mut Guard<'_>) -> Next {
        let began = Instant::now();
        let Activity { urgent, gpu_submissions, .. } = engine.activity;
        let news = engine.cx.requests.news();
        let had_sleepers = engine.has_sleepers();
        loop {
            let (busy, now) = (engine.progress(), Instant::now());
            if busy {
                self.last_work = now;
            }
            let has_launches = !engine.cx.copy_queues.is_idle();
            // A thread that has just been woken may need this processor.
            let woke_somebody = had_sleepers && engine.cx.requests.news() != news;
            let lingers = engine.activity.urgent != urgent && now - self.last_work.max(began) <= LINGER;
            let expects_more =
                (self.spins_for_gpu(has_launches, now) | lingers) && (!woke_somebody || has_launches);
            if !busy && !expects_more {
                break;
            }
            if now - began > TICK {
                return (Mode::Driving, Some(Duration::ZERO));
            }
            if busy || engine.is_contended() {
                let polls = engine.activity.polls;
                engine.yield_lock(false);
                let attention = engine.attention();
                if attention.spinning > 0 || attention.polls_since(polls, engine) >= MIN_POLLS {
                    return watching(engine);
                }
                let submissions = engine.activity.gpu_submissions - gpu_submissions;
                if submissions >= SUBMISSIONS_PER_NAP && !engine.has_sleepers() {
                    return (Mode::Watching, Some(GPU_POLL_INTERVAL));
                }
            }
        }
        engine.cx.events.take_request(Wakeup::Poll);
        let level = if engine.has_sleepers() { Wake::Always } else { Wake::Urgent };
        if engine.arm(level) {
            (Mode::Driving, Some(Duration::ZERO))
        } else if engine.has_gpu_work() {
            (Mode::Driving, Some(GPU_POLL_INTERVAL))
        } else if engine.cx.events.is_requested(Wakeup::Retry) {
            (Mode::Driving, Some(TICK))
        } else {
            (Mode::Parked, None)
        }
    }

    /// See `SPIN_ON_LAUNCH`.
    fn spins_for_gpu(&mut self, has_launches: bool, now: Instant) -> bool {
        if has_launches {
            self.launches.get_or_insert((now, now)).1 = now;
            return now - self.last_work < SPIN_ON_LAUNCH;
        }
        self.launches.take_if(|(first, latest)| now - *latest > (*latest - *first).min(TICK));
        self.launches.is_some()
    }
}

/// Stands by while the application drives. It parks once a whole tick has brought nothing urgent, unless there are
/// sleepers, for whom nobody would drive the worker if the application stopped polling.
fn watch(engine: &mut Guard<'_>, was_quiet: bool) -> Next {
    engine.cx.events.take_request(Wakeup::Poll);
    let is_quiet = !engine.progress() && was_quiet && !engine.has_own_work() && !engine.has_sleepers();
    if is_quiet && !engine.arm(Wake::Urgent) && !engine.has_own_work() {
        (Mode::Parked, None)
    } else {
        watching(engine)
    }
}

fn watching(engine: &Guard<'_>) -> Next {
    (Mode::Watching, Some(if engine.has_sleepers() { TICK_WITH_SLEEPERS } else { TICK }))
}

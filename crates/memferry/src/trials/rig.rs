//! Workers on one thread, joined by real links, that do nothing until they are told to take a step.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::events::Event;
use crate::runtime::Runtime;
use crate::sys::blocking::MayBlock;
use crate::{Endpoint, Worker};

/// A worker that stops waits for its I/O thread, which a busy machine can hold up for any number of steps.
const TIME_TO_STOP: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wiring {
    /// Shared memory, with copies made by one side.
    #[cfg(test)]
    Direct,
    Staged,
    Tcp,
    /// Encrypted, and with an I/O thread, which does not wait to be told.
    ThreadedTls,
}

impl Wiring {
    pub(super) fn is_tcp(self) -> bool {
        matches!(self, Self::Tcp | Self::ThreadedTls)
    }
}

pub(super) struct Rig {
    pub(super) workers: Vec<Worker>,
    pub(super) runtimes: Vec<Arc<Runtime>>,
    /// `endpoints[from][to]`, which is `None` from a worker to itself.
    pub(super) endpoints: Vec<Vec<Option<Endpoint>>>,
}

impl Rig {
    pub(super) fn new(count: usize, wiring: Wiring) -> Self {
        let transports = if wiring.is_tcp() { "tcp" } else { "shm" };
        let settings = [
            ("transports", transports),
            ("net_devices", "lo"),
            ("receive_budget", "4K"),
            ("log_level", "off"),
            ("copy_threads", "0"),
            ("io_threads", if wiring == Wiring::ThreadedTls { "1" } else { "0" }),
            ("encrypt", if wiring == Wiring::ThreadedTls { "yes" } else { "no" }),
        ];
        let builder =
            settings.into_iter().fold(Worker::builder(), |builder, (name, value)| builder.set(name, value));
        let runtimes: Vec<_> = (0..count)
            .map(|_| Runtime::new(builder.resolve().unwrap(), &MayBlock::OUTSIDE_LOCK).unwrap())
            .collect();
        if wiring == Wiring::Staged || wiring.is_tcp() {
            (1..).zip(&runtimes).for_each(|(incarnation, runtime)| {
                runtime.with(|engine| engine.peers.pose_as_process(incarnation))
            });
        }
        let workers: Vec<_> = runtimes.iter().map(|runtime| Worker::around(runtime.clone(), None)).collect();
        let mut rig = Self { workers, runtimes, endpoints: vec![vec![None; count]; count] };
        // Connecting a pair in the second direction finds the existing connection.
        for (from, to) in
            (0..count).flat_map(|from| (0..count).map(move |to| (from, to))).filter(|(a, b)| a != b)
        {
            let endpoint = rig.workers[from].connect(rig.workers[to].address()).unwrap();
            let flush = endpoint.flush();
            while !flush.peek() {
                rig.step(from);
                rig.step(to);
            }
            flush.wait().unwrap();
            rig.endpoints[from][to] = Some(endpoint);
        }
        rig
    }

    /// Has the first of two workers, which made their connection, open a bulk lane to the second.
    pub(super) fn open_bulk_lane(&self) {
        self.runtimes[0].with(|engine| engine.cx.events.push(Event::LanesWanted(0, 2)));
        while self.runtimes.iter().any(|runtime| runtime.with(|engine| engine.count_lanes(0)) < 2) {
            self.step(0);
            self.step(1);
        }
    }

    pub(super) fn endpoint(&self, from: usize, to: usize) -> &Endpoint {
        self.endpoints[from][to].as_ref().unwrap()
    }

    /// Runs one round of progress, and returns true if there was anything to do.
    pub(super) fn step(&self, worker: usize) -> bool {
        self.runtimes[worker].with(|engine| engine.step())
    }

    /// Shuts every worker down, and asserts that they all stop, whatever state they were in.
    pub(super) fn shut_down(&self) {
        let stopped = || {
            self.runtimes
                .iter()
                .filter(|runtime| runtime.with(|engine| engine.step_towards_shutdown()))
                .count()
        };
        let began = Instant::now();
        while stopped() < self.runtimes.len() {
            assert!(began.elapsed() < TIME_TO_STOP, "a worker does not stop");
        }
    }
}

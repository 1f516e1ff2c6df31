//! Workers on one thread, joined by real links, that do nothing until they are told to take a step.

use std::sync::Arc;

use crate::runtime::Runtime;
use crate::sys::blocking::MayBlock;
use crate::{Endpoint, Worker};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wiring {
    /// Shared memory, with copies made by one side.
    #[cfg(test)]
    Direct,
    Staged,
    Tcp,
}

pub(super) struct Rig {
    pub(super) workers: Vec<Worker>,
    pub(super) runtimes: Vec<Arc<Runtime>>,
    /// `endpoints[from][to]`, which is `None` from a worker to itself.
    pub(super) endpoints: Vec<Vec<Option<Endpoint>>>,
}

impl Rig {
    pub(super) fn new(count: usize, wiring: Wiring) -> Self {
        let transports = if wiring == Wiring::Tcp { "tcp" } else { "shm" };
        let settings = [
            ("transports", transports),
            ("net_devices", "lo"),
            ("receive_budget", "4K"),
            ("log_level", "off"),
            ("copy_threads", "0"),
        ];
        let builder =
            settings.into_iter().fold(Worker::builder(), |builder, (name, value)| builder.set(name, value));
        let runtimes: Vec<_> = (0..count)
            .map(|_| Runtime::new(builder.resolve().unwrap(), &MayBlock::OUTSIDE_LOCK).unwrap())
            .collect();
        if matches!(wiring, Wiring::Staged | Wiring::Tcp) {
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
        assert!((0..100_000).any(|_| stopped() == self.runtimes.len()), "a worker does not stop");
    }
}

//! The first process of a benchmark. It times each case, and verifies the bytes in one repetition before and
//! one after.

use std::time::{Duration, Instant};

use anyhow::Result;
use memferry::{Batch, Checksums, Path};

use super::case::{Case, IdsOn, Test, WINDOW};
use super::control::{Control, Instruction};
use super::fixture::Fixture;
use super::gpu_driven::GpuDriven;
use super::memory::{Expectation, fresh_seed};
use super::messages::MessageLoop;

const MIN_SAMPLES: usize = 5;
/// Messages are timed in rounds of at least this long, so that reading the clock and filling the window
/// do not count.
const LATENCY_ROUND: Duration = Duration::from_micros(200);
const STREAM_ROUND: Duration = Duration::from_millis(10);

pub(super) struct Measurement {
    pub(super) path: Path,
    /// For each round or batch, the seconds that one message or batch took. Sorted.
    pub(super) samples: Vec<f64>,
    /// The time of the first message or batch, which includes any one-time set-up.
    pub(super) first: Duration,
    /// For each batch, how long the submitting call took. Sorted.
    pub(super) submissions: Vec<Duration>,
    pub(super) verified: bool,
}

pub(super) struct Leader {
    control: Control,
}

/// Draws distinct block ids.
struct IdSampler(Vec<u32>);

impl IdSampler {
    fn draw(&mut self, count: usize) -> &[u32] {
        for index in 0..count {
            let other = fastrand::usize(index..self.0.len());
            self.0.swap(index, other);
        }
        &self.0[..count]
    }
}

/// A case in progress.
pub(super) struct Trial<'a> {
    leader: &'a mut Leader,
    /// Declared before `fixture` so that it is dropped first, because its batch uses the regions there.
    gpu_driven: Option<GpuDriven>,
    fixture: Fixture,
    /// The seeds of our source data and of the peer's.
    seeds: [u64; 2],
    samplers: [IdSampler; 2],
    pub(super) path: Path,
    first: Option<Duration>,
    submissions: Vec<Duration>,
}

impl Leader {
    pub(super) fn start(mut control: Control, [ours, theirs]: [Option<usize>; 2]) -> Result<Self> {
        control.ask::<()>(&Instruction::Pin { cpu: theirs })?;
        super::pin(ours)?;
        Ok(Self { control })
    }

    pub(super) fn prepare(&mut self, case: &Case) -> Result<Trial<'_>> {
        let seeds = [fresh_seed(case), fresh_seed(case)];
        let mut fixture = Fixture::new(&self.control.worker, *case, true, seeds[0])?;
        let instruction = Instruction::Prepare { case: *case, seed: seeds[1], key: fixture.key() };
        let key: Option<Vec<u8>> = self.control.ask(&instruction)?;
        fixture.theirs = key.map(|key| self.control.peer.open(&key)).transpose()?;
        let samplers = [(); 2].map(|()| IdSampler((0..case.slots() as u32).collect()));
        let mut gpu_driven = (case.ids == IdsOn::Gpu).then(|| GpuDriven::new(case)).transpose()?;
        let path = match gpu_driven.as_mut().filter(|_| case.graph) {
            Some(gpu_driven) => gpu_driven.capture(&self.control.peer, &fixture)?,
            None => Path::Inline,
        };
        Ok(Trial {
            leader: self,
            gpu_driven,
            fixture,
            seeds,
            samplers,
            path,
            first: None,
            submissions: Vec::new(),
        })
    }

    pub(super) fn measure(&mut self, case: &Case, duration: Duration) -> Result<Measurement> {
        let mut trial = self.prepare(case)?;
        let right_before = trial.checked_repetition()?;
        let mut samples = if case.test.is_batch() {
            trial.time_batches(duration)?
        } else {
            trial.time_messages(duration)?
        };
        samples.sort_by(f64::total_cmp);
        let verified = trial.checked_repetition()? && right_before;
        let Trial { path, first, mut submissions, .. } = trial;
        submissions.sort();
        Ok(Measurement { path, samples, first: first.unwrap_or_default(), submissions, verified })
    }
}

impl Trial<'_> {
    pub(super) fn checked_repetition(&mut self) -> Result<bool> {
        let Case { test, count, .. } = self.fixture.case;
        self.leader.control.ask::<()>(&Instruction::Poison)?;
        self.fixture.destination.as_ref().map(|buffer| buffer.poison()).transpose()?;
        let time = if test.is_batch() { self.batch()? } else { self.rounds(1, 1)?[0] };
        self.first.get_or_insert(time);
        let [ours, theirs] =
            self.samplers.each_ref().map(|sampler| sampler.0[..count as usize].iter().copied());
        let mut right = true;
        // Check the peer's side first: once it has answered, its puts to us have landed.
        if !self.fixture.case.is_pulled() {
            let blocks = theirs.clone().zip(ours.clone()).collect();
            right &= self
                .leader
                .control
                .ask::<bool>(&Instruction::Check(Expectation { seed: self.seeds[0], blocks }))?;
        }
        if let Some(buffer) = &self.fixture.destination {
            right &= buffer.holds(Expectation { seed: self.seeds[1], blocks: ours.zip(theirs).collect() })?;
        }
        Ok(right)
    }

    fn time_batches(&mut self, duration: Duration) -> Result<Vec<f64>> {
        let (start, mut samples) = (Instant::now(), Vec::new());
        while samples.len() < MIN_SAMPLES || start.elapsed() < duration {
            samples.push(self.batch()?.as_secs_f64());
        }
        Ok(samples)
    }

    /// Times one batch of freshly drawn blocks, from handing over their ids to completion.
    fn batch(&mut self) -> Result<Duration> {
        let (Case { test, size, count, graph, checksum, .. }, peer) =
            (self.fixture.case, &self.leader.control.peer);
        let (pool, theirs) = self.fixture.pools()?;
        let [our_ids, their_ids] = self.samplers.each_mut().map(|sampler| sampler.draw(count as usize));
        if let Some(gpu_driven) = &self.gpu_driven {
            gpu_driven.upload([our_ids, their_ids])?;
        }

        let start = Instant::now();
        let batch = match &self.gpu_driven {
            Some(gpu_driven) if graph => {
                gpu_driven.replay()?;
                self.submissions.push(start.elapsed());
                let time = gpu_driven.synchronize().map(|()| start.elapsed());
                return gpu_driven.check().and(time);
            }
            Some(gpu_driven) => gpu_driven.batch(&self.fixture)?,
            None => Batch::new().blocks(pool, our_ids, theirs, their_ids, size),
        };
        let transfer = if checksum { peer.transfer().checksums(&Checksums::new()) } else { peer.transfer() };
        let request = if test == Test::Get { transfer.get(&batch, None) } else { transfer.put(&batch, None) };
        self.submissions.push(start.elapsed());
        self.path = request.wait()?.path;
        Ok(start.elapsed())
    }

    fn time_messages(&mut self, duration: Duration) -> Result<Vec<f64>> {
        let (mut messages, long_enough, trips) = match self.fixture.case.test {
            Test::Latency => (1, LATENCY_ROUND, 2.0),
            _ => (WINDOW, STREAM_ROUND, 1.0),
        };
        // Double the round until it is long enough. Take the faster of two rounds, since the first includes
        // waking the peer.
        let round = loop {
            match self.rounds(2, messages)?.into_iter().min().unwrap_or(long_enough) {
                round if round >= long_enough => break round,
                _ => messages *= 2,
            }
        };
        let rounds = (duration.div_duration_f64(round) as u64).max(MIN_SAMPLES as u64);
        Ok(self
            .rounds(rounds, messages)?
            .iter()
            .map(|round| round.as_secs_f64() / messages as f64 / trips)
            .collect())
    }

    fn rounds(&mut self, rounds: u64, messages: u64) -> Result<Vec<Duration>> {
        self.leader.control.ask::<()>(&Instruction::Play { rounds, messages })?;
        let message_loop = MessageLoop::new(&self.leader.control, &self.fixture);
        let round = |_| {
            let start = Instant::now();
            self.path = message_loop.lead(messages, || Ok(()))?;
            Ok(start.elapsed())
        };
        (0..rounds).map(round).collect()
    }

    /// Runs one round, and calls `tick` as each message or round trip finishes.
    pub(super) fn run_round(&mut self, messages: u64, tick: impl FnMut() -> Result<()>) -> Result<()> {
        self.leader.control.ask::<()>(&Instruction::Play { rounds: 1, messages })?;
        self.path = MessageLoop::new(&self.leader.control, &self.fixture).lead(messages, tick)?;
        Ok(())
    }
}

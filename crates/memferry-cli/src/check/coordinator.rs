//! Rank 0's part in the check: it gathers the ranks, has them measured in pairs, and waits for none beyond the timeout.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use memferry::{Endpoint, Event, Worker};
use serde_json::Value;

use super::launcher::Job;
use super::profile::Profile;
use super::protocol::{Answer, Effort, Order, Outcome, decode, send};
use super::report::{Report, Row, name_ranks};
use super::schedule::{self, Pair};
use crate::memory_kind::Kind;

/// How long the order to exit may take to reach the ranks.
const DISMISSAL_TIMEOUT: Duration = Duration::from_secs(2);
/// A measurement takes this many figures, each for the duration of its effort.
const FIGURES: u32 = 3;

pub(super) struct Coordinator {
    worker: Worker,
    size: usize,
    timeout: Duration,
    /// `endpoints`, `ranks` and `profiles` have an entry for each rank that has joined.
    endpoints: BTreeMap<usize, Endpoint>,
    ranks: HashMap<Endpoint, usize>,
    profiles: BTreeMap<usize, Profile>,
    /// Each host's inventory, by its id.
    inventories: BTreeMap<String, Value>,
    rows: Vec<Row>,
    /// Each warning, with the ranks that had it.
    warnings: BTreeMap<String, BTreeSet<usize>>,
}

impl Coordinator {
    pub(super) fn new(worker: Worker, size: usize, timeout: Duration) -> Self {
        Self {
            worker,
            size,
            timeout,
            endpoints: BTreeMap::new(),
            ranks: HashMap::new(),
            profiles: BTreeMap::new(),
            inventories: BTreeMap::new(),
            rows: Vec::new(),
            warnings: BTreeMap::new(),
        }
    }

    /// Waits until every rank has joined.
    pub(super) fn gather(&mut self) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        while self.profiles.len() < self.size {
            let Some(answers) = self.receive(deadline)? else {
                let missing = (0..self.size).filter(|rank| !self.profiles.contains_key(rank));
                bail!("{} did not join within {:?}", name_ranks(missing), self.timeout);
            };
            ensure!(answers.is_empty(), "a rank has answered before it was asked");
        }
        Ok(())
    }

    fn admit(&mut self, peer: Endpoint, mut profile: Profile) -> Result<()> {
        let Profile { rank, job_size, .. } = profile;
        ensure!(
            job_size == self.size,
            "rank {rank} is of a job with {job_size} ranks, and rank 0 of one with {}",
            self.size
        );
        ensure!(!self.profiles.contains_key(&rank), "two processes claim to be rank {rank}");
        let inventory = profile.inventory.take();
        self.inventories.entry(profile.host_id.clone()).or_insert(inventory);
        self.endpoints.insert(rank, peer.clone());
        self.ranks.insert(peer, rank);
        self.profiles.insert(rank, profile);
        Ok(())
    }

    /// Waits for news, admits the ranks that greet, and returns the others' answers. Returns `None` at the deadline, and
    /// fails if a rank has gone.
    fn receive(&mut self, deadline: Instant) -> Result<Option<Vec<(usize, Answer)>>> {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else { return Ok(None) };
        self.worker.wait(Some(left));
        // The events are taken first, so that a rank's greeting is seen before its departure.
        let (events, mut answers) = (self.worker.events(), Vec::new());
        for notification in self.worker.notifications() {
            match decode(&notification.bytes)? {
                Answer::Hello(profile) => self.admit(notification.peer, *profile)?,
                answer => answers.extend(self.ranks.get(&notification.peer).map(|&rank| (rank, answer))),
            }
        }
        for event in events {
            if let Event::Left(peer, why) = event
                && let Some(rank) = self.ranks.get(&peer)
            {
                bail!("rank {rank} on {} has gone: {why}", self.profiles[rank].host_name);
            }
        }
        Ok(Some(answers))
    }

    /// Gives each of these ranks its order, and waits for all the answers.
    fn ask(&mut self, orders: Vec<(usize, Order)>, patience: Duration) -> Result<BTreeMap<usize, Answer>> {
        for (rank, order) in &orders {
            send(&self.endpoints[rank], order)?;
        }
        let (deadline, mut answers) = (Instant::now() + patience, BTreeMap::new());
        while answers.len() < orders.len() {
            let Some(more) = self.receive(deadline)? else {
                let late: BTreeSet<_> =
                    orders.iter().map(|(rank, _)| *rank).filter(|rank| !answers.contains_key(rank)).collect();
                bail!(
                    "{} did not finish a measurement within {patience:?}; if that is only slow, raise --timeout",
                    name_ranks(late)
                );
            };
            answers.extend(more);
        }
        Ok(answers)
    }

    /// Runs the schedule for host memory, and then for GPU memory. A pair that fails stops no other.
    pub(super) fn measure(&mut self, effort: Effort) -> Result<()> {
        let everyone = schedule::rounds(&self.ranks_by_host(|_| true));
        let with_gpus = schedule::rounds(&self.ranks_by_host(|profile| profile.usable_gpu().is_some()));
        // The bar is drawn only on a terminal.
        let progress = ProgressBar::new((everyone.len() + with_gpus.len()) as u64);
        for (memory, rounds) in [(Kind::Host, everyone), (Kind::Cuda, with_gpus)] {
            for pairs in rounds {
                self.run_round(&pairs, memory, effort)?;
                progress.inc(1);
            }
        }
        Ok(())
    }

    fn ranks_by_host(&self, takes_part: fn(&Profile) -> bool) -> Vec<Vec<usize>> {
        let mut hosts: HashMap<&str, Vec<usize>> = HashMap::new();
        for profile in self.profiles.values().filter(|profile| takes_part(profile)) {
            hosts.entry(&profile.host_id).or_default().push(profile.rank);
        }
        let mut hosts: Vec<_> = hosts.into_values().collect();
        hosts.sort();
        hosts
    }

    fn run_round(&mut self, pairs: &[Pair], memory: Kind, effort: Effort) -> Result<()> {
        let orders = pairs.as_flattened().iter().map(|&rank| (rank, Order::Prepare)).collect();
        let mut prepared = self.ask(orders, self.timeout)?;
        let mut orders = Vec::new();
        for &[leader, follower] in pairs {
            for (rank, partner) in [(leader, follower), (follower, leader)] {
                let partner = match prepared.remove(&partner) {
                    Some(Answer::Prepared(Ok(address))) => address,
                    Some(Answer::Prepared(Err(error))) => {
                        bail!("rank {partner} cannot start a worker: {error}")
                    }
                    _ => bail!("rank {partner} has answered out of turn"),
                };
                orders.push((rank, Order::Measure { partner, leads: rank == leader, memory, effort }));
            }
        }
        let mut measured = self.ask(orders, self.timeout + FIGURES * effort.duration)?;
        for pair in pairs {
            let [ours, theirs] = pair.map(|rank| self.take_outcome(rank, &mut measured));
            let profiles = pair.map(|rank| &self.profiles[&rank]);
            self.rows.push(Row::new(profiles, memory, [ours?, theirs?], effort.size));
        }
        Ok(())
    }

    fn take_outcome(&mut self, rank: usize, answers: &mut BTreeMap<usize, Answer>) -> Result<Outcome> {
        let outcome = answers.remove(&rank).and_then(|answer| match answer {
            Answer::Measured(outcome) => Some(outcome),
            _ => None,
        });
        let mut outcome = outcome.with_context(|| format!("rank {rank} has answered out of turn"))?;
        for warning in outcome.warnings.drain(..) {
            self.warnings.entry(warning).or_default().insert(rank);
        }
        Ok(outcome)
    }

    /// Takes what has been found so far. `interruption` is why the check did not get to its end.
    pub(super) fn report(
        &mut self,
        job: &Job,
        effort: Effort,
        interruption: Option<anyhow::Error>,
    ) -> Report {
        let mut rows = std::mem::take(&mut self.rows);
        rows.sort_by_key(|row| (row.memory != Kind::Host, row.between_hosts, row.ranks));
        Report {
            launcher: job.launcher.name(),
            effort,
            profiles: std::mem::take(&mut self.profiles),
            inventories: std::mem::take(&mut self.inventories),
            rows,
            warnings: std::mem::take(&mut self.warnings),
            interruption: interruption.map(|error| format!("{error:#}")),
        }
    }

    /// Tells the ranks to exit, and closes their connections.
    pub(super) fn dismiss(self, failure: Option<String>) {
        let (order, deadline) = (Order::Exit { failure }, Instant::now() + DISMISSAL_TIMEOUT);
        let told = self.endpoints.values().filter(|rank| send(rank, &order).is_ok());
        for flush in told.map(Endpoint::flush).collect::<Vec<_>>() {
            let _ = flush.wait_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}

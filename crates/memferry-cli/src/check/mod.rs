//! `memferry check`: checks and measures the paths between the ranks of a job.
//!
//! The [`launcher`] says which rank this is, and at a [`meeting`] every rank learns the address of the [`coordinator`],
//! which rank 0 runs. Each rank then serves it as a [`member`]. The coordinator has pairs of ranks run cases of `bench`,
//! by a [`schedule`], and prints a [`report`] with [`advice`].

mod advice;
mod coordinator;
mod launcher;
mod meeting;
mod member;
mod ports;
mod profile;
mod protocol;
mod report;
mod schedule;
mod warnings;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use memferry::Worker;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::coordinator::Coordinator;
use self::launcher::Job;
use self::meeting::{Meeting, Store};
use self::member::Member;
use self::protocol::Effort;
use crate::bench::{parse_seconds, parse_size};
use crate::output::{AlreadyReported, print_error};

#[derive(Args)]
pub(crate) struct Options {
    /// Prints one JSON object, which also has each host's versions, settings and inventory, and no secret.
    #[arg(long)]
    json: bool,

    /// The bytes of each get and put, from 4K to 1G. Each rank needs up to 16 times as much memory.
    #[arg(long, value_parser = parse_transfer_size, default_value = "16M")]
    size: u64,

    /// How long each figure is measured.
    #[arg(long, value_parser = parse_seconds, default_value = "0.2")]
    seconds: Duration,

    /// How long to wait for a rank that has not started, or does not answer.
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, default_value = "120")]
    timeout: Duration,

    /// A directory that all ranks share, in case the launcher cannot introduce them [default: ~/.cache/memferry]
    #[arg(long)]
    directory: Option<PathBuf>,
}

fn parse_transfer_size(text: &str) -> Result<u64, String> {
    let size = Some(parse_size(text)?).filter(|size| (4 << 10..=1 << 30).contains(size));
    size.ok_or_else(|| "expected a size from 4K to 1G".to_owned())
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let job = Job::from_environment()?;
    take_part(&job, options).with_context(|| format!("rank {} on {}", job.rank, profile::host_name()))
}

fn take_part(job: &Job, options: &Options) -> Result<()> {
    // The store comes first, since it may be an inherited descriptor whose number a later one could take.
    let store = Store::of(job);
    warnings::collect();
    if job.rank == 0 {
        return coordinate(job, store, options);
    }
    let mut meeting = Meeting::attend(job, store, options.directory.as_deref());
    let member = Member::new(job, control_worker(options)?)?;
    let coordinator =
        meeting.reach_rank_0(options.timeout, |address, patience| member.connect(address, patience))?;
    let failure = member.serve(&coordinator)?;
    meeting.leave();
    match failure {
        None => Ok(()),
        // Rank 0 has printed the failure, but a launcher may keep each host's output apart.
        Some(failure) if job.local_rank == 0 => Err(anyhow::Error::msg(failure)),
        Some(_) => Err(anyhow::Error::msg(AlreadyReported)),
    }
}

fn coordinate(job: &Job, store: Result<Option<Store>>, options: &Options) -> Result<()> {
    // The coordinator has a connection to every rank. If the limit cannot be raised, the ranks left out are named.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let worker = control_worker(options)?;
    let member = Member::new(job, control_worker(options)?)?;
    let to_coordinator = member.connect(&worker.address_text(), options.timeout)?;
    let own_member = std::thread::Builder::new().spawn(move || member.serve(&to_coordinator))?;

    let mut meeting = Meeting::host(job, store, options.directory.as_deref(), worker.address_text())?;
    let mut coordinator = Coordinator::new(worker, job.size, options.timeout);
    let gathered = coordinator.gather().map_err(|error| meeting.explain(error));
    meeting.withdraw_address();
    let effort = Effort { size: options.size, duration: options.seconds };
    let interruption = gathered.and_then(|()| coordinator.measure(effort)).err();

    // A launcher ends every rank as soon as one fails, so the others hear of a failure only after it is printed.
    let report = coordinator.report(job, effort, interruption);
    let (printed, failure) = (report.print(options.json), report.failure());
    failure.iter().for_each(|failure| print_error(failure));
    coordinator.dismiss(failure.clone());
    drop(own_member.join());
    meeting.leave();
    failure.map_or(printed, |_| Err(anyhow::Error::msg(AlreadyReported)))
}

/// A worker for orders and answers. It keeps to TCP, so that a fault of the paths under test can still be reported.
fn control_worker(options: &Options) -> Result<Worker> {
    // Half of the timeout, so that a stopped rank is reported before the partner that waits for it times out too.
    let silence = (options.timeout.as_secs() / 2).clamp(2, 3600);
    let settings = Worker::builder().set("transports", "tcp").set("answer_timeout", format!("{silence}s"));
    Ok(settings.strict(false).build()?)
}

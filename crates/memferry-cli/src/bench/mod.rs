//! `memferry bench`. The first process leads, and the second does what it is told over a control channel.

mod case;
mod control;
mod fixture;
mod follower;
mod leader;
mod memory;
mod messages;
mod options;
mod report;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_setaffinity};

use self::control::Control;
use self::leader::Leader;
pub(crate) use self::options::Options;
pub(crate) use self::report::OutputClosed;
use self::report::Report;

pub(crate) fn run(options: &Options) -> Result<()> {
    options.check()?;
    if let Some(address) = &options.listen {
        return follower::serve(Control::accept(address)?);
    }
    let gpu = options.may_use_gpu().then(|| memferry_cuda::gpus().map(|gpus| gpus.into_iter().next()));
    let cases = options.cases(matches!(gpu, Some(Ok(Some(_)))))?;
    let gpu = match gpu {
        Some(Err(error)) if cases.iter().any(case::Case::uses_gpu) => {
            return Err(error).context("CUDA memory needs a GPU");
        }
        gpu => gpu.and_then(Result::ok).flatten(),
    };

    let control = options.connect.as_deref().map_or_else(Control::spawn_peer, Control::connect)?;
    let mut leader = Leader::start(control, options.cpus)?;
    let mut report = Report::begin(options.json, cases.len(), gpu)?;
    let mut verified = true;
    for case in &cases {
        report.announce(case);
        let measurement = leader.measure(case, options.duration()).with_context(|| case.to_string())?;
        report.add(case, &measurement)?;
        verified &= measurement.verified;
    }
    ensure!(verified, "some bytes arrived wrong");
    Ok(())
}

pub(crate) fn serve_parent() -> Result<()> {
    follower::serve(Control::of_parent()?)
}

/// Threads that start later, such as a worker's, inherit this.
fn pin(cpu: Option<usize>) -> Result<()> {
    let Some(cpu) = cpu else { return Ok(()) };
    ensure!(cpu < CpuSet::MAX_CPU, "there is no processor {cpu}");
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).with_context(|| format!("cannot run on processor {cpu}"))
}

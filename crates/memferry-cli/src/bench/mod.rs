//! `memferry bench`. The first process leads, and the second does what it is told over a control channel.

mod case;
mod control;
mod fixture;
mod follower;
mod gpu_driven;
mod leader;
mod memory;
mod messages;
mod options;
mod pair;
pub(crate) mod perftest;
mod report;

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};

use self::control::Control;
use self::leader::Leader;
pub(crate) use self::options::{Options, parse_seconds, parse_size};
pub(crate) use self::pair::{Figures, Pair};
use self::report::Report;
use crate::Installation;
use crate::link::Link;

pub(crate) fn run(installation: &Installation, options: &Options) -> Result<()> {
    options.check()?;
    if let Some(address) = &options.listen {
        return follower::serve(Control::accept(options.link, address)?);
    }
    let gpu = options.may_use_gpu().then(|| memferry_cuda::gpus().map(|gpus| gpus.into_iter().next()));
    let cases = options.cases(matches!(gpu, Some(Ok(Some(_)))))?;
    let gpu = match gpu {
        Some(Err(error)) if cases.iter().any(case::Case::uses_gpu) => {
            return Err(error).context("CUDA memory needs a GPU");
        }
        gpu => gpu.and_then(Result::ok).flatten(),
    };

    let control = match &options.connect {
        Some(address) => Control::connect(options.link, address)?,
        None => Control::spawn_peer(installation, options.link)?,
    };
    let connecting = control.connecting;
    let mut leader = Leader::start(control, options.cpus.map_or([None; 2], |cpus| cpus.map(Some)))?;
    let mut report = Report::begin(options.json, cases.len(), gpu, connecting)?;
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

pub(crate) fn serve_parent(link: Option<Link>) -> Result<()> {
    follower::serve(Control::of_parent(link)?)
}

/// Pins every thread of this process to a processor, including the worker's own.
fn pin(cpu: Option<usize>) -> Result<()> {
    let Some(cpu) = cpu else { return Ok(()) };
    ensure!(cpu < CpuSet::MAX_CPU, "there is no processor {cpu}");
    let mut set = CpuSet::new();
    set.set(cpu);
    for task in std::fs::read_dir("/proc/self/task")? {
        let thread = task?.file_name().to_str().and_then(|id| Pid::from_raw(id.parse().ok()?));
        match sched_setaffinity(thread, &set) {
            Ok(()) | Err(Errno::SRCH) => {}
            Err(cause) => return Err(cause).with_context(|| format!("cannot run on processor {cpu}")),
        }
    }
    Ok(())
}

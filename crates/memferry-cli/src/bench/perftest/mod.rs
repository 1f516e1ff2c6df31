//! `memferry perftest`: the cases of `bench`, chosen and reported as `ucx_perftest` does its UCP tests.

mod options;
mod table;
mod timing;

use anyhow::{Context, Result, ensure};
use memferry::{Worker, diagnostics};

pub(crate) use self::options::Options;
use self::options::Run;
use self::table::Table;
use self::timing::Timing;
use super::control::Control;
use super::follower;
use super::leader::Leader;
use crate::{Installation, output};

pub(crate) fn run(installation: &Installation, options: &Options) -> Result<()> {
    let [ours, theirs] = options.cpus()?;
    if options.server.is_none() && !options.loopback {
        super::pin(ours)?;
        return follower::serve(Control::accept(None, &listening_address(options)?)?);
    }
    let runs = options.runs()?;
    let is_simulated =
        || memferry_cuda::gpus().is_ok_and(|gpus| gpus.iter().any(|gpu| output::is_simulated(&gpu.name)));
    if runs.iter().any(|run| run.case.uses_gpu()) && is_simulated() {
        eprintln!("the GPU is simulated, so these figures say nothing of speed");
    }
    let control = match &options.server {
        Some(host) if host.contains(':') => Control::connect(None, &format!("[{host}]:{}", options.port))?,
        Some(host) => Control::connect(None, &format!("{host}:{}", options.port))?,
        None => Control::spawn_peer(installation, None)?,
    };
    let (mut leader, table) = (Leader::start(control, [ours, theirs])?, Table::new(options));
    for (index, run) in runs.iter().enumerate() {
        measure(&mut leader, run, &table, index == 0).with_context(|| run.to_string())?;
    }
    Ok(())
}

/// The server's address. A client can make the server allocate memory, so it listens beyond loopback only with
/// a token or `listen_without_token`.
fn listening_address(options: &Options) -> Result<String> {
    let opens = |setting: &diagnostics::Setting| match setting.name {
        "token" => setting.origin != "default",
        "listen_without_token" => {
            ["yes", "y", "on", "true", "1"].contains(&setting.value.to_lowercase().as_str())
        }
        _ => false,
    };
    let is_open = diagnostics::settings(&Worker::builder())?.iter().any(opens);
    if !is_open {
        eprintln!("only this host can connect; for others, set the same MEMFERRY_TOKEN on both sides");
    }
    let hosts = if options.ipv6 { ["[::1]", "[::]"] } else { ["127.0.0.1", "0.0.0.0"] };
    Ok(format!("{}:{}", hosts[usize::from(is_open)], options.port))
}

fn measure(leader: &mut Leader, run: &Run, table: &Table<'_>, is_first: bool) -> Result<()> {
    let mut trial = leader.prepare(&run.case)?;
    ensure!(trial.checked_repetition()?, "some bytes arrived wrong");
    table.begin(run, trial.path, is_first)?;
    trial.run_round(run.warm_up, || Ok(()))?;
    let mut timing = Timing::start(run);
    trial.run_round(run.iterations, || timing.tick().map_or(Ok(()), |row| table.add_interim(run, &row)))?;
    let row = timing.finish();
    ensure!(trial.checked_repetition()?, "some bytes arrived wrong");
    table.add_final(run, &row)
}

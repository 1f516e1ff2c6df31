//! The `memferry` command.

mod bench;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Moves host and GPU memory between processes.
#[derive(Parser)]
#[command(name = "memferry", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measures transfers between two processes, and checks their bytes.
    Bench(bench::Options),
    /// Runs a program, optionally with hooks that report its CUDA allocations.
    Run(run::Options),
    /// The second process of `bench`, which talks to the first on its standard input.
    #[command(hide = true)]
    BenchPeer,
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    let log = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    log.with_writer(std::io::stderr).without_time().with_target(false).init();
    let result = match command {
        Command::Bench(options) => bench::run(&options),
        Command::Run(options) => run::run(&options).map(drop),
        Command::BenchPeer => bench::serve_parent(),
    };
    let is_closed_pipe = |error: &anyhow::Error| error.downcast_ref::<bench::OutputClosed>().is_some();
    match result {
        Err(error) if !is_closed_pipe(&error) => {
            eprintln!("memferry: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

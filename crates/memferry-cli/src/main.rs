//! The `memferry` command.

mod bench;
mod explain;
mod info;
mod memory_kind;
mod output;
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
    /// Shows the GPUs, links, devices and settings, and why any is unavailable.
    Info(info::Options),
    /// Shows the path that a transfer would take, and why each faster one loses.
    Explain(explain::Options),
    /// Runs a program, optionally with hooks that report its CUDA allocations.
    Run(run::Options),
    /// The second process of `bench`, which talks to the first on its standard input.
    #[command(hide = true)]
    BenchPeer {
        #[arg(long)]
        link: Option<bench::Link>,
    },
}

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Bench(options) => bench::run(&options),
        Command::Info(options) => info::run(&options),
        Command::Explain(options) => explain::run(&options),
        Command::Run(options) => run::run(&options).map(drop),
        Command::BenchPeer { link } => bench::serve_parent(link),
    };
    let is_closed_pipe = |error: &anyhow::Error| error.downcast_ref::<output::OutputClosed>().is_some();
    match result {
        Err(error) if !is_closed_pipe(&error) => {
            eprintln!("memferry: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

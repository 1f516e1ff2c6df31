//! `memferry run`: becomes another program, with memferry's libraries in place.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::Installation;

const HOOKS: &str = "libmemferry_hooks.so";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Preload hooks that report the program's CUDA allocations to memferry. MEMFERRY_HOOKS_LOG names a file in
    /// which to list them.
    #[arg(long)]
    hooks: bool,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The program replaces this process, so its signals and its exit status are the caller's to see.
pub(crate) fn run(installation: &Installation, Options { hooks, command }: &Options) -> Result<Infallible> {
    let (program, arguments) = command.split_first().context("there is no program to run")?;
    let mut command = Command::new(program);
    if *hooks {
        let mut preload = find_hooks(installation)?.into_os_string();
        if let Some(others) = std::env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
            preload = [others, preload].join(":".as_ref());
        }
        command.env("LD_PRELOAD", preload);
    }
    Err(command.args(arguments).exec()).with_context(|| format!("cannot run {}", program.display()))
}

fn find_hooks(Installation { libraries, .. }: &Installation) -> Result<PathBuf> {
    let path = libraries.iter().map(|directory| directory.join(HOOKS)).find(|place| place.exists());
    let path = path
        .with_context(|| format!("{HOOKS} is in none of {libraries:?}; `cargo build --release` builds it"))?;
    let separates = |byte: &u8| b": ".contains(byte);
    ensure!(
        !path.as_os_str().as_encoded_bytes().iter().any(separates),
        "LD_PRELOAD cannot name {}, because the path has a space or a colon",
        path.display()
    );
    Ok(path)
}

//! `memferry run`: executes another program, with memferry's libraries preloaded.

mod open_mpi;
mod wheels;

use std::convert::Infallible;
use std::env::var_os;
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::Installation;

const HOOKS: [&str; 1] = ["libmemferry_hooks.so"];
/// The file names of our libucp: the installed one, and the one that Cargo builds.
const UCP: [&str; 2] = ["libucp.so.0", "libucp.so"];

type Variables = Vec<(&'static str, OsString)>;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Make each process say when it starts to use memferry's libucp, and at the end what it moved by which path.
    #[arg(short, long)]
    verbose: bool,
    /// Preload hooks that report the program's CUDA allocations to memferry. MEMFERRY_HOOKS_LOG names a file in
    /// which to list them.
    #[arg(long)]
    hooks: bool,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The program replaces this process, so the caller sees its signals and exit status directly.
pub(crate) fn run(installation: &Installation, options: &Options) -> Result<Infallible> {
    let (program, arguments) = options.command.split_first().context("there is no program to run")?;
    let mut variables = vec![
        ("LD_PRELOAD", preload(installation, options.hooks)?),
        ("MEMFERRY_UCP_ALIASES", wheels::aliases(installation, &options.command)),
    ];
    variables.extend(options.verbose.then(|| ("MEMFERRY_LOG_LEVEL", "info".into())));
    let mut command = Command::new(program);
    command.args(open_mpi::forwarding(program, arguments, &variables)).args(arguments);
    variables.extend(open_mpi::defaults());
    Err(command.envs(variables).exec()).with_context(|| format!("cannot run {}", program.display()))
}

/// A preloaded library takes precedence over every search path, even `RPATH`. The user's preloads stay first, as a
/// sanitizer's must.
fn preload(installation: &Installation, with_hooks: bool) -> Result<OsString> {
    let ucp = find(installation, &UCP)?;
    let hooks = with_hooks.then(|| find(installation, &HOOKS)).transpose()?;
    let theirs = var_os("LD_PRELOAD").unwrap_or_default();
    let is_ours = |path: &PathBuf| *path == ucp || Some(path) == hooks.as_ref();
    let theirs: Vec<_> = std::env::split_paths(&theirs).filter(|path| path != "" && !is_ours(path)).collect();
    Ok(std::env::join_paths(theirs.into_iter().chain([ucp]).chain(hooks))?)
}

fn find(Installation { libraries, .. }: &Installation, names: &[&str]) -> Result<PathBuf> {
    let places = libraries.iter().flat_map(|directory| names.iter().map(|name| directory.join(name)));
    // If the command is installed beside UCX, the directory also has UCX's library of the same name.
    let is_ours = |path: &PathBuf| {
        std::fs::read(path).is_ok_and(|bytes| bytes.windows(8).any(|word| word == b"MEMFERRY"))
    };
    let path = places.into_iter().find(is_ours).with_context(|| {
        format!("memferry's {} is in none of {libraries:?}; `cargo build --release` builds it", names[0])
    })?;
    let separates = |byte: &u8| b": ".contains(byte);
    ensure!(
        !path.as_os_str().as_encoded_bytes().iter().any(separates),
        "LD_PRELOAD cannot name {}, because the path has a space or a colon",
        path.display()
    );
    Ok(std::path::absolute(path)?)
}

/// Finds a program as a shell would.
fn locate(program: impl AsRef<Path>) -> Option<PathBuf> {
    let (program, path) = (program.as_ref(), var_os("PATH").unwrap_or_default());
    let runs = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    match program.components().count() {
        1 => std::env::split_paths(&path).map(|directory| directory.join(program)).find(runs),
        _ => Some(program.to_owned()).filter(runs),
    }
}

//! `memferry run`: executes another program, with memferry's libraries preloaded.

mod open_mpi;
mod stand_ins;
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

/// A library that memferry can stand in for.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Library {
    /// libucp, for MPI, UCXX and whatever else is built on UCX.
    Ucx,
    /// NIXL's Python API, for vLLM, SGLang, Ray, verl and LMCache.
    Nixl,
    /// Mooncake's Python TransferEngine.
    Mooncake,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to stand in for, in the program and all its children, with commas between.
    #[arg(long = "as", value_name = "LIBRARIES", value_delimiter = ',', default_value = "ucx")]
    libraries: Vec<Library>,
    /// Make each process say when it starts to use memferry, and under libucp at the end what it moved by which path.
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
    let is_ucx = options.libraries.contains(&Library::Ucx);
    let mut variables = Variables::new();
    let preloads = chosen([(is_ucx, &UCP[..]), (options.hooks, &HOOKS[..])]);
    if !preloads.is_empty() {
        variables.push(("LD_PRELOAD", preload(installation, &preloads)?));
    }
    if is_ucx {
        variables.push(("MEMFERRY_UCP_ALIASES", wheels::aliases(installation, &options.command)));
    }
    let packages = chosen([
        (options.libraries.contains(&Library::Nixl), "nixl"),
        (options.libraries.contains(&Library::Mooncake), "mooncake"),
    ]);
    if !packages.is_empty() {
        variables.push(("PYTHONPATH", stand_ins::python_path(installation, &packages)?));
    }
    variables.extend(options.verbose.then(|| ("MEMFERRY_LOG_LEVEL", "info".into())));
    let mut command = Command::new(program);
    command.args(open_mpi::forwarding(program, arguments, &variables)).args(arguments);
    if is_ucx {
        variables.extend(open_mpi::defaults());
    }
    Err(command.envs(variables).exec()).with_context(|| format!("cannot run {}", program.display()))
}

fn chosen<T>(choices: [(bool, T); 2]) -> Vec<T> {
    choices.into_iter().filter_map(|(is_chosen, choice)| is_chosen.then_some(choice)).collect()
}

/// A preloaded library takes precedence over every search path, even `RPATH`. The user's preloads stay first, as a
/// sanitizer's must.
fn preload(installation: &Installation, libraries: &[&[&str]]) -> Result<OsString> {
    let ours: Vec<_> = libraries.iter().map(|names| find(installation, names)).collect::<Result<_>>()?;
    let inherited = var_os("LD_PRELOAD").unwrap_or_default();
    let theirs = std::env::split_paths(&inherited).filter(|path| path != "" && !ours.contains(path));
    Ok(std::env::join_paths(theirs.chain(ours.iter().cloned()))?)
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
